"""The rows that executors return: serialized rows of the result streams, and small values for the driver."""

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame
from streamkm_connectors.formats.encode import Rows, encode_json_lines, truncate_row
from streamkm_connectors.protocols import Sink

from streamkm.checkpoint.container import decode_plain, encode
from streamkm.kernels.lloyd import ClusterSums

#: `kind` is the name of a result stream, or of a type of message for the driver.
PAYLOAD_SCHEMA = "kind string, key binary, value binary"
#: With its key, a larger row could exceed Kafka's message size limit, which would fail the query on every restart.
_MAX_ROW_BYTES = 900_000


def build_payloads(kind: str, values: list[bytes], keys: list[bytes] | None = None) -> pa.RecordBatch:
    key_array = pa.nulls(len(values), pa.binary()) if keys is None else pa.array(keys, pa.binary())
    value_array = pa.array(values, pa.binary())
    return pa.record_batch({"kind": pa.repeat(kind, len(values)), "key": key_array, "value": value_array})


class PayloadSink(Sink):
    """Appends its rows to `payloads` as JSON. With a `shard_index`, each row gets a `shard` field."""

    uses_message_keys = True

    def __init__(self, kind: str, payloads: list[pa.RecordBatch], shard_index: int | None = None) -> None:
        self._kind = kind
        self._payloads = payloads
        self._prefix = b"{" if shard_index is None else b'{"shard":%d,' % shard_index

    def write(self, rows: Rows) -> None:
        self.write_keyed(rows, None)

    def write_keyed(self, rows: Rows, keys: list[bytes] | None) -> None:
        lines = encode_json_lines(rows).split(b"\n")[:-1]
        values = [truncate_row(self._prefix + line[1:], _MAX_ROW_BYTES) for line in lines]
        self._payloads.append(build_payloads(self._kind, values, keys))


def select_kind(frame: DataFrame, kind: str) -> DataFrame:
    """Return the keys and values of the payloads in `frame` that have this `kind`."""
    return frame.where(frame["kind"] == kind).select("key", "value")


@contextlib.contextmanager
def persist_frame(frame: DataFrame) -> Iterator[DataFrame]:
    """Cache `frame` for the duration of the context."""
    try:
        yield frame.persist()
    finally:
        frame.unpersist()


def coalesce_batches(batches: Iterable[pa.RecordBatch], min_rows: int) -> Iterator[pa.Table]:
    """Combine `batches` into tables. Each except the last has at least `min_rows` rows."""
    buffered: list[pa.RecordBatch] = []
    for batch in batches:
        buffered.append(batch)
        if sum(map(len, buffered)) >= min_rows:
            yield pa.Table.from_batches(buffered)
            buffered = []
    if sum(map(len, buffered)):
        yield pa.Table.from_batches(buffered)


def collect_values(frame: DataFrame) -> list[Any]:
    """Return the decoded values of the payloads in `frame`, in partition order."""
    return [decode_plain(data) for data in frame.toArrow()["value"].to_pylist()]


def map_partitions(frame: DataFrame, function: Callable[[Iterator[pa.RecordBatch]], Any]) -> list[Any]:
    """Apply `function` to each partition of `frame`. Return the results other than None, in partition order."""

    def encode_result(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        result = function(batches)
        yield build_payloads("result", [] if result is None else [encode(result)])

    return collect_values(frame.mapInArrow(encode_result, PAYLOAD_SCHEMA))


def add_cluster_sums(parts: Iterable[Any]) -> ClusterSums | None:
    """Add up the per-cluster sums in `parts`, in order, skipping None. Return None if there are none.

    All must have the same origin. A part may be a plain list, as `collect_values` returns it.
    """
    total = None
    for origin, *arrays in filter(None, parts):
        total = ClusterSums(origin, *(arrays if total is None else map(operator.add, total[1:], arrays, strict=True)))
    return total
