"""Keeps each shard in Spark's state store between batches, and reports its status to the driver."""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.sql.streaming.stateful_processor import StatefulProcessor, StatefulProcessorHandle

from streamkm.anomaly.keys.store import KeyStore
from streamkm.checkpoint.container import encode
from streamkm.checkpoint.jobs import decode_job, encode_job
from streamkm.spark.config import JobConfig
from streamkm.spark.key_state import decode_keys, encode_keys
from streamkm.spark.payloads import build_payloads, coalesce_batches
from streamkm.spark.routing import merge_by_event_time
from streamkm.spark.shard import Shard

#: A shard's snapshot holds this many of its most recently used keys, in addition to the followed keys.
MAX_RESIDENT_KEYS = 16_384
#: A shard reports this many of its latest incident updates, and of its keys with the most alerts.
_MAX_REPORTED_ITEMS = 100
_OUTPUT_BATCH_ROWS = 10_000


@dataclasses.dataclass
class ShardProcessor(StatefulProcessor):
    """Runs one batch of a shard.

    The shard's snapshot is rewritten after each batch, so it holds only the resident keys. Every other key is spilled
    to a separate entry, which is read when the key's next record arrives.
    """

    config: JobConfig
    seed: bytes = dataclasses.field(repr=False)
    """The snapshot that a shard with no state starts from."""
    shard_count: int
    min_backlog_size: int
    """A batch with at least this many records for one shard is treated as part of a backlog."""
    max_resident_keys: int = dataclasses.field(default_factory=lambda: MAX_RESIDENT_KEYS)

    def init(self, handle: StatefulProcessorHandle) -> None:
        # These names and schemas are stored in Spark's checkpoint.
        self._snapshot = handle.getValueState("shard", "snapshot binary")
        self._spilled_keys = handle.getMapState("keys", "hash long", "past binary")

    def handleInputRows(self, key: Any, rows: Iterator[Any], timerValues: Any) -> Iterator[Any]:
        routed = pa.Table.from_pandas(pd.concat(rows).astype({"time": float}), preserve_index=False)
        shard = self._load_shard(routed["shard"][0].as_py())
        initial_counts = shard.job.statistics.counts
        if shard.keys is not None and shard.keys.spilled_count:
            self._restore_keys(shard.keys, np.unique(routed["hash"]))
            assert shard.job.detector is not None
            shard.job.detector.refresh()
        payloads = shard.process_records(merge_by_event_time(routed), is_backlog=len(routed) >= self.min_backlog_size)
        if shard.keys is not None:
            self._spill_keys(shard.keys)
        self._snapshot.update((encode_job(shard.job),))
        payloads.append(build_payloads("status", [encode(_build_status(shard, initial_counts))]))
        if shard.job.schema is not None:
            payloads.append(build_payloads("model", [_encode_for_driver(shard)], [f"{shard.index:09}".encode()]))
        for table in coalesce_batches(payloads, _OUTPUT_BATCH_ROWS):
            yield table.combine_chunks().to_pandas()

    def _load_shard(self, index: int) -> Shard:
        if stored := self._snapshot.get():
            return Shard.from_job(self.config, decode_job(bytes(stored[0])), index)
        return Shard.from_seed(self.config, self.seed, index, self.shard_count)

    def _restore_keys(self, keys: KeyStore, hashes: np.ndarray) -> None:
        absent_hashes = hashes[(hashes != 0) & (keys.table.find_slots(hashes.view(np.uint64)) == 0)]
        values = (self._spilled_keys.getValue((key_hash,)) for key_hash in absent_hashes.tolist())
        entries = [bytes(value[0]) for value in values if value is not None]
        keys.restore_keys(decode_keys(entries, len(keys.statistics.roles), keys.statistics.category_codes))

    def _spill_keys(self, keys: KeyStore) -> None:
        rows = keys.spill_keys(self.max_resident_keys)
        for key_hash, entry in zip(rows.keys["hash"].view(np.int64).tolist(), encode_keys(rows), strict=True):
            self._spilled_keys.updateValue((key_hash,), (entry,))

    def close(self) -> None:
        pass


def _build_status(shard: Shard, initial_counts: dict[str, int]) -> dict[str, Any]:
    """Return the shard's record counts since `initial_counts`, its totals, and its latest incidents and key alerts."""
    statistics = shard.job.statistics
    counts = {name: count - initial_counts[name] for name, count in statistics.counts.items()}
    status: dict[str, Any] = {"shard": shard.index, "counts": counts, "totals": {}, "incidents": [], "key_alerts": {}}
    detector = shard.job.detector
    if detector is None or detector.population.centroids is None:
        return status
    incident_store = detector.incidents.store
    open_incidents = (incident for incident in incident_store.incidents.values() if incident.is_announced)
    # The driver stores these names, and adds up the counts into the `View` fields of the same names.
    totals = {
        "open_counts": dict(Counter(incident.counted_as for incident in open_incidents)),
        "incident_counts": dict(incident_store.opened_counts),
        "out_of_order_counts": detector.out_of_order_counts,
        "event_counts": dict(detector.events.counts),
    }
    if detector.key is not None:
        totals["key_counts"] = detector.keys.counts
    return status | {
        "totals": totals,
        "incidents": [row | {"shard": shard.index} for row in list(incident_store.rows)[-_MAX_REPORTED_ITEMS:]],
        "key_alerts": dict(Counter(statistics.key_alerts).most_common(_MAX_REPORTED_ITEMS)),
    }


def _encode_for_driver(shard: Shard) -> bytes:
    """Remove the keys, incidents and buffered records from `shard`, and return its snapshot. It is then unusable."""
    if shard.keys is not None:
        shard.keys.remove_keys(np.ones(shard.keys.table.key_count, bool))
        shard.keys.spilled_count = 0
    if shard.job.detector is not None:
        shard.job.detector.forget_incidents()
    shard.job.inference_sample = []
    return encode_job(shard.job)
