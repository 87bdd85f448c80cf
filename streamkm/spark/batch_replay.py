"""Runs the streaming detector over the historical records in a Spark frame."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import pyarrow as pa
from pyspark.sql import DataFrame, functions

from streamkm.anomaly.detector import CentroidDetector, copy_detector_parts
from streamkm.checkpoint.jobs import encode_job
from streamkm.errors import InputError
from streamkm.pipeline.factory import ModelFactory
from streamkm.pipeline.job import Job
from streamkm.pipeline.results import RESULT_SCHEMAS
from streamkm.schema.inference import infer_schema
from streamkm.schema.inference_buffer import INFERENCE_SAMPLE_SIZE
from streamkm.schema.options import SchemaOptions, format_key_option, redact_batch, validate_schema_options
from streamkm.schema.sample import decode_as_text
from streamkm.spark.config import JobConfig, has_key_field, resolve_schema_options, resolve_shard_count
from streamkm.spark.payloads import PAYLOAD_SCHEMA, coalesce_batches, select_kind
from streamkm.spark.routing import (
    ROUTED_SCHEMA,
    Router,
    build_partition_label,
    parse_messages,
    select_messages,
)
from streamkm.spark.shard import Shard

_CHUNK_ROWS = 200_000
_SPARK_TYPES = {pa.string(): "string", pa.int64(): "long", pa.float64(): "double", pa.bool_(): "boolean"}


@dataclasses.dataclass(frozen=True)
class Replay:
    """The result of `replay`.

    Attributes
    ----------
    output, alerts, incidents, events, rejects : pyspark.sql.DataFrame
        The rows of each result stream, with nested values as JSON text. All five read from one cached frame.
    """

    output: DataFrame
    alerts: DataFrame
    incidents: DataFrame
    events: DataFrame
    rejects: DataFrame


def replay(
    frame: DataFrame,
    detector: CentroidDetector | None = None,
    *,
    features: Sequence[str] = (),
    exclude: Sequence[str] = (),
    id: str | None = None,
    time: str | None = None,
    key: str | list[str] | None = None,
    shards: int | None = None,
    schema_registry: str | None = None,
    time_format: str | None = None,
    decimal: str | None = None,
    missing: Sequence[str] = (),
    max_rejects: float | None = None,
) -> Replay:
    """Score and learn the rows of a Spark frame in shards and in time order, as `streamkm run` does with a stream.

    Parameters
    ----------
    frame : pyspark.sql.DataFrame
        Records, or messages from Spark's Kafka reader.
    detector : CentroidDetector, optional
        The detector that each shard starts from. It is not modified.
    id : str, optional
        The field with each record's id, by which the results can be joined to `frame`.
    features, exclude, time, key, shards, schema_registry, time_format, decimal, missing, max_rejects
        As for `run`.

    Returns
    -------
    Replay
        A frame for each result stream. The shards run when one of them is first evaluated.

    Examples
    --------
    >>> import streamkm.spark
    >>> frame = spark.range(1000).selectExpr("id", "id % 10 AS card", "sin(id) AS amount")  # doctest: +SKIP
    >>> streamkm.spark.replay(frame, id="id", key="card", shards=1).output.count()  # doctest: +SKIP
    1000
    """
    job = Job.from_model(*copy_detector_parts(detector or CentroidDetector()))
    requested = SchemaOptions(
        features,
        exclude,
        id=id,
        time=time,
        key=format_key_option(key),
        time_format=time_format,
        decimal=decimal,
        missing=missing,
    )
    options = resolve_schema_options(requested, job, job)
    validate_schema_options(options, job.schema)
    factory = ModelFactory.from_job(job)
    factory.validate_time_field(job, options.time)
    config = JobConfig(options, factory.policy, tuple(RESULT_SCHEMAS), schema_registry, max_rejects)
    shard_count = resolve_shard_count(shards, has_key_field(job, options))
    messages = select_messages(frame)
    schema = job.schema
    if schema is None:  # inferring it on the driver reports an unknown field before any executor runs
        sample = redact_batch(
            parse_messages(messages.limit(INFERENCE_SAMPLE_SIZE).toArrow(), schema_registry), options, None
        )
        if not len(sample):
            raise InputError("the frame has no records")
        schema = infer_schema([decode_as_text(sample)], options)
    seed = encode_job(job)

    def run_shard(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        shard = None
        for table, next_table in itertools.pairwise(itertools.chain(coalesce_batches(batches, _CHUNK_ROWS), [None])):
            assert table is not None
            shard = shard or Shard.from_seed(config, seed, table["shard"][0].as_py(), shard_count)
            yield from shard.process_records(table, is_final=next_table is None)

    routed = messages.mapInArrow(Router(config, schema, shard_count), ROUTED_SCHEMA)
    partitioned = routed.repartition(shard_count, build_partition_label(routed, shard_count))
    order = functions.asc_nulls_last("time"), "offset", "origin", "record_index"
    payloads = partitioned.sortWithinPartitions(*order).mapInArrow(run_shard, PAYLOAD_SCHEMA).persist()
    return Replay(**{stream: _parse_stream(payloads, stream) for stream in RESULT_SCHEMAS})


def _parse_stream(payloads: DataFrame, stream: str) -> DataFrame:
    text = functions.col("value").cast("string")
    columns = [f"`{field.name}` {_SPARK_TYPES[field.type]}" for field in RESULT_SCHEMAS[stream]]
    row = functions.from_json(text, ", ".join(["shard long", *columns]))
    if stream == "events":  # an event's other fields depend on its type
        row = row.withField("details", text)
    return select_kind(payloads, stream).select(row.alias("row")).select("row.*")
