"""One shard of a job. An executor runs it through the same `Runner` as `streamkm run`."""

import dataclasses
import threading
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from streamkm_connectors.formats.json_lines import JsonDecoder
from streamkm_connectors.protocols import Batch, Sink, Source

from streamkm.anomaly.keys.store import KeyStore
from streamkm.checkpoint.jobs import decode_job
from streamkm.errors import InputError
from streamkm.pipeline.checkpoint import Checkpointer, Interval
from streamkm.pipeline.factory import ModelFactory
from streamkm.pipeline.job import Job
from streamkm.pipeline.rejects import RejectHandler
from streamkm.pipeline.results import build_output_schema
from streamkm.pipeline.runner import Runner
from streamkm.pipeline.statistics import RunStatistics
from streamkm.schema.inference_buffer import INFERENCE_SAMPLE_SIZE
from streamkm.spark.config import JobConfig
from streamkm.spark.payloads import PayloadSink
from streamkm.spark.routing import assign_shards, build_text_batch


class _RoutedSource(Source):
    """The next records of a shard. After them the source is exhausted if `is_final`, and otherwise stops the run."""

    is_ordered = False

    def __init__(self, routed: pa.Table, is_final: bool, is_backlog: bool) -> None:
        # In a backlog, one partition's records may end long before another's, and its keys then only appear silent.
        self.is_multi_partition = is_backlog and pc.count_distinct(routed["origin"]).as_py() > 1
        self.stop_event = threading.Event()
        self._remaining = routed
        self._is_final = is_final
        self._decoder = JsonDecoder()

    def read(self, limit: int) -> Batch | None:
        routed = self._remaining[:limit]
        self._remaining = self._remaining[limit:]
        self.has_backlog = len(self._remaining) > 0
        if not self.has_backlog:
            self.exhausted = self._is_final
            self.stop_event.set()
        return build_text_batch(routed, self._decoder) if len(routed) else None

    def position(self) -> dict[str, Any]:
        return {}


@dataclasses.dataclass
class Shard:
    config: JobConfig
    job: Job
    index: int | None = None
    """None if the job has a shared model, and the driver is running its first records."""

    @classmethod
    def from_seed(cls, config: JobConfig, seed: bytes, index: int, shard_count: int) -> Shard:
        """Create a shard from `seed`, the snapshot that all shards start from, without the other shards' keys."""
        seed_job = decode_job(seed)
        detector = seed_job.detector
        assert detector is not None
        detector.forget_incidents()
        detector.keys.remove_keys(assign_shards(detector.keys.table.get_rows().keys["hash"], shard_count) != index)
        detector.refresh()
        statistics = RunStatistics(events_sent=detector.events.total_count)
        return cls.from_job(config, Job(detector, seed_job.schema, statistics=statistics, salt=seed_job.salt), index)

    @classmethod
    def from_job(cls, config: JobConfig, job: Job, index: int) -> Shard:
        """Create a shard that resumes `job` under the policy of `config`."""
        shard = cls(config, job, index)
        if job.detector and job.schema:
            job.detector.set_policy(shard._build_factory().resolve_policy(job.schema))
        return shard

    @property
    def keys(self) -> KeyStore | None:
        detector = self.job.detector
        return None if detector is None or detector.key is None else detector.keys

    def process_records(
        self, routed: pa.Table, is_final: bool = False, is_backlog: bool = False
    ) -> list[pa.RecordBatch]:
        """Score and learn the sorted records in `routed`. Return the payloads of their results.

        `is_final` means that no records follow, and `is_backlog` that the query is behind its source.
        """
        config = self.config
        payloads: list[pa.RecordBatch] = []
        sinks: dict[str, Sink] = {stream: PayloadSink(stream, payloads, self.index) for stream in config.streams}
        has_error = routed["error"].is_valid().to_numpy()
        self._reject_unroutable(routed.filter(has_error), sinks.get("rejects"))
        source = _RoutedSource(routed.filter(~has_error), is_final, is_backlog)
        factory = self._build_factory()
        checkpoints = Checkpointer(self.job, source, sinks, Interval())
        runner = Runner(checkpoints, config.schema_options, factory.create_model, config.max_rejects, source.stop_event)
        runner.output_schema = build_output_schema(factory.is_alerting, config.with_record)
        try:
            runner.run()
        except InputError:
            # Schema inference may still succeed once more records have arrived.
            can_retry = (
                self.job.schema is None
                and sum(columns.record_count for columns in self.job.inference_sample) < INFERENCE_SAMPLE_SIZE
            )
            if is_final or not can_retry:
                raise
        if self.job.detector is not None:  # shards receive no labels, so they need not store their alerts
            self.job.detector.feedback.alerts.clear()
        return payloads

    def _build_factory(self) -> ModelFactory:
        return dataclasses.replace(ModelFactory.from_job(self.job), policy=self.config.policy)

    def _reject_unroutable(self, routed: pa.Table, sink: Sink | None) -> None:
        """Reject `routed` outside the runner: all records with no key reach one shard, and would exceed its limit."""
        self.job.statistics.read += len(routed)
        self.job.statistics.rejects += len(routed)
        if len(routed):
            RejectHandler(sink).write_rejects(
                build_text_batch(routed, JsonDecoder()), dict(enumerate(routed["error"].to_pylist()))
            )
