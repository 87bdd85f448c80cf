"""Assigns each record to a shard: one processor that receives all records of a subset of the keys, in time order."""

import dataclasses
import functools
import zlib
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy import ndarray
from pyspark.sql import Column, DataFrame, functions
from streamkm_connectors.formats.json_lines import JsonDecoder
from streamkm_connectors.formats.text import TextBatch
from streamkm_connectors.kafka.messages import MessageDecoder
from streamkm_connectors.kafka.registry import SchemaRegistryClient

from streamkm.schema.inference import infer_routing_schema
from streamkm.schema.inference_buffer import INFERENCE_SAMPLE_SIZE
from streamkm.schema.keys import hash_keys
from streamkm.schema.options import redact_batch
from streamkm.schema.sample import decode_as_text
from streamkm.schema.schema import Schema
from streamkm.spark.config import JobConfig
from streamkm.spark.frames import quote_column

#: A record in the shuffle. `origin` (topic and partition) and `offset` identify its message, and `record_index` is its
#: index within that message. `error` is the reason to reject it, if any.
ROUTED_SCHEMA = (
    "shard long, hash long, time double, origin string, offset long, record_index long,"
    " position string, key binary, line binary, error string"
)
_POSITION_PATTERN = r"^(?P<origin>row|[^:]+:\d+):(?P<offset>\d+):?(?P<record_index>\d*)$"
_HASH_SHIFT = np.uint64(32)
_LABEL_CANDIDATES_PER_SHARD = 32

_get_registry = functools.cache(SchemaRegistryClient)


def select_messages(frame: DataFrame) -> DataFrame:
    """Return the messages of a `frame` from Spark's Kafka source, or any other frame's rows as numbered JSON."""
    if {"topic", "partition", "offset", "key", "value"} <= set(frame.columns):
        origin = functions.concat_ws(":", "topic", "partition").alias("origin")
        return frame.where(frame["value"].isNotNull()).select("value", "key", origin, "offset")
    record = functions.struct(*map(quote_column, frame.columns))
    return frame.select(
        functions.to_json(record, {"ignoreNullFields": "false"}).cast("binary").alias("value"),
        functions.lit(None).cast("binary").alias("key"),
        functions.lit("row").alias("origin"),
        functions.monotonically_increasing_id().alias("offset"),
    )


def parse_messages(messages: pa.Table, registry_url: str | None) -> TextBatch:
    """Return the records in `messages`, which has the columns of `select_messages`."""
    values = messages["value"].combine_chunks().cast(pa.binary())
    origins = messages["origin"].combine_chunks()
    get_keys = functools.cache(messages["key"].to_pylist)
    return MessageDecoder(_get_registry(registry_url)).build_batch(
        values, origins, messages["offset"].to_numpy(), get_keys
    )


def assign_shards(key_hashes: ndarray, shard_count: int) -> ndarray:
    """Return the shard index of each key. It uses the hash's upper bits, since the key table uses the lower ones."""
    return ((key_hashes >> _HASH_SHIFT) % np.uint64(shard_count)).astype(np.int64)


def build_partition_label(frame: DataFrame, shard_count: int) -> Column:
    """Map the column `shard` to labels that Spark's hash partitioner sends to `shard_count` distinct partitions."""
    partition = functions.pmod(functions.hash("id"), functions.lit(shard_count)).alias("partition")
    candidates = frame.sparkSession.range(_LABEL_CANDIDATES_PER_SHARD * shard_count)
    labels = candidates.groupBy(partition).min("id").sort("partition").collect()
    return functions.array(*(functions.lit(row[1]).cast("long") for row in labels))[functions.col("shard")]


@dataclasses.dataclass(frozen=True)
class Router:
    """Converts messages to rows of `ROUTED_SCHEMA`. If `schema` is None, each partition infers its key and time."""

    config: JobConfig
    schema: Schema | None
    shard_count: int

    def __call__(self, message_batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        schema = self.schema
        for messages in filter(len, message_batches):
            batch = parse_messages(pa.table(messages), self.config.registry_url)
            if len(batch):
                schema = schema or self._infer_routing_schema(batch)
                yield self._route_batch(batch, schema)

    def _infer_routing_schema(self, batch: TextBatch) -> Schema:
        """Return a schema in which only the key and the time field matter. Each shard infers its features."""
        options = self.config.schema_options
        sample = decode_as_text(
            TextBatch(batch.lines[:INFERENCE_SAMPLE_SIZE], batch.decoder, batch.get_positions, {}, "")
        )
        return infer_routing_schema(sample, options)

    def _route_batch(self, batch: TextBatch, schema: Schema) -> pa.RecordBatch:
        rows = np.arange(len(batch))
        keys, times, errors = schema.decode_routing_fields(redact_batch(batch, self.config.schema_options, schema))
        hashes = np.zeros(len(batch), np.uint64) if keys is None else hash_keys(keys)
        positions = batch.get_positions(rows)
        origins, offsets, record_indices = pc.extract_regex(positions, _POSITION_PATTERN).flatten()
        errors = errors | batch.errors
        error_column = np.full(len(batch), None)
        error_column[list(errors)] = list(errors.values())
        return pa.record_batch(
            {
                "shard": assign_shards(hashes, self.shard_count) if schema.key else self._assign_by_partition(origins),
                "hash": hashes.view(np.int64),
                "time": pa.array(times if len(times) else np.full(len(batch), np.nan), from_pandas=True),
                "origin": origins,
                "offset": offsets.cast(pa.int64()),
                "record_index": pc.utf8_lpad(record_indices, 1, "0").cast(pa.int64()),
                "position": positions,
                "key": pa.array(batch.get_message_keys(rows), pa.binary()),
                "line": batch.lines,
                "error": pa.array(error_column, pa.string()),
            }
        )

    def _assign_by_partition(self, origins: pa.Array) -> ndarray:
        encoded = pc.dictionary_encode(origins)
        partitions = (origin.partition(":") for origin in encoded.dictionary.to_pylist())
        hashes = [zlib.crc32(topic.encode()) + int(partition or 0) for topic, _, partition in partitions]
        return np.array(hashes, np.int64)[encoded.indices.to_numpy()] % self.shard_count


def merge_by_event_time(routed: pa.Table) -> pa.Table:
    """Sort `routed` so that Kafka partitions are merged by event time, and each keeps its offset order."""
    table = routed.sort_by([("origin", "ascending"), ("offset", "ascending"), ("record_index", "ascending")])
    origins = pc.dictionary_encode(table["origin"].combine_chunks()).indices.to_numpy()
    times = table["time"].fill_null(-np.inf).to_numpy()
    partition_times = np.split(times, 1 + np.flatnonzero(np.diff(origins)))
    watermarks = np.concatenate(list(map(np.maximum.accumulate, partition_times)))
    return table.take(np.lexsort((table["offset"].to_numpy(), watermarks)))


def build_text_batch(routed: pa.Table, decoder: JsonDecoder) -> TextBatch:
    """Return the records of `routed`, which has `ROUTED_SCHEMA`."""
    positions = routed["position"].combine_chunks().cast(pa.string())
    lines = routed["line"].combine_chunks().cast(pa.binary())
    return TextBatch(lines, decoder, positions.take, {}, "", lambda rows: routed["key"].take(rows).to_pylist())
