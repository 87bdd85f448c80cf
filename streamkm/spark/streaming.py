"""Structured Streaming queries from Kafka to Kafka."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pyspark.sql import SparkSession
from pyspark.sql.streaming.query import StreamingQuery

from streamkm import defaults
from streamkm.anomaly.detector import CentroidDetector, copy_detector_parts
from streamkm.checkpoint.directory import CheckpointDirectory
from streamkm.checkpoint.files import write_atomically
from streamkm.checkpoint.jobs import encode_job
from streamkm.cluster.online.core import OnlineKMeans
from streamkm.cluster.stream.model import ClusterModel
from streamkm.cluster.stream.stream_kmeans import StreamKMeans
from streamkm.errors import InputError
from streamkm.pipeline.factory import ModelFactory
from streamkm.pipeline.job import Job
from streamkm.schema.options import SchemaOptions, format_key_option
from streamkm.spark.config import JobConfig, has_key_field, resolve_schema_options, resolve_shard_count
from streamkm.spark.query import QueryBuilder
from streamkm.spark.routing import Router
from streamkm.spark.validation import apply_settings, validate_sharding

#: The snapshot that shards start from. It never changes, so a replay of the first batch is not learned twice.
_SEED_FILE_NAME = "seed.skm"


def run(
    spark: SparkSession,
    source: str,
    state: str | os.PathLike[str],
    alerts: str,
    *,
    incidents: str | None = None,
    output: str | None = None,
    events: str | None = None,
    rejects: str | None = None,
    detector: CentroidDetector | None = None,
    features: Sequence[str] = (),
    exclude: Sequence[str] = (),
    id: str | None = None,
    time: str | None = None,
    time_format: str | None = None,
    key: str | list[str] | None = None,
    shards: int | None = None,
    with_record: bool = False,
    schema_registry: str | None = None,
    decimal: str | None = None,
    missing: Sequence[str] = (),
    max_rejects: float | None = None,
    metrics: int | str | None = None,
    checkpoint: str | None = None,
    options: Mapping[str, str] | None = None,
    trigger: Mapping[str, Any] | None = None,
) -> StreamingQuery:
    """Start a streaming query that detects anomalies, as `streamkm run` does.

    With `key`, `time`, `incidents` or `shards`, the job runs in shards. Otherwise all executors share one model.

    Parameters
    ----------
    spark : pyspark.sql.SparkSession
        The session, which may use Spark Connect.
    source : str
        The Kafka URL of the input, such as "kafka://host:9092/payments".
    state : str or path-like
        The driver's snapshot directory. If it has a snapshot, the query resumes from it.
    alerts : str
        The Kafka URL to which alerts are written.
    incidents, output, events, rejects : str, optional
        The Kafka URLs of the other result streams.
    detector : CentroidDetector, optional
        Supplies the settings of a new model. On a restart, its policies, such as the alert rate, take effect.
    features, exclude : sequence of str, optional
        The fields to use as features, and the fields to omit from the model and the results. By default, the features
        are inferred from the first records.
    id, time : str, optional
        The fields with each record's id and event time.
    time_format : str, optional
        The format of `time`, as for `--time-format`. By default it is inferred.
    key : str or list of str, optional
        The field that identifies an entity, such as a card. Each record is compared with the history of its key.
    shards : int, optional
        The number of shards, which cannot change on a restart. The default is 4 with a key, and otherwise 1.
    with_record : bool, default=False
        Whether each `output` row includes its input record.
    schema_registry : str, optional
        The URL of the schema registry for Avro or Protobuf messages, including any credentials.
    decimal : {".", ","}, optional
        The decimal separator of numbers that arrive as text. By default it is inferred.
    missing : sequence of str, optional
        The numbers or words that denote a missing value.
    max_rejects : float, optional
        Fail the query if more than this share, from 0 to 1, of the last 1,000 records is rejected.
    metrics : int or str, optional
        The port, or "host:port", at which Prometheus metrics are served.
    checkpoint : str, optional
        Spark's checkpoint directory, which all nodes must share. The default is "spark" under `state`.
    options : mapping of str to str, optional
        The options of Spark's Kafka source. Those that start with "kafka." also apply to its sink.
    trigger : mapping, optional
        The keyword arguments of `DataStreamWriter.trigger`.

    Returns
    -------
    pyspark.sql.streaming.StreamingQuery
        The started query.

    Raises
    ------
    InputError
        If an argument is invalid, or conflicts with the snapshot in `state`.

    Examples
    --------
    >>> import streamkm.spark
    >>> source, alerts = "kafka://localhost:9092/payments", "kafka://localhost:9092/alerts"
    >>> query = streamkm.spark.run(spark, source, "state", alerts, trigger={"availableNow": True})  # doctest: +SKIP
    >>> query.awaitTermination()  # doctest: +SKIP
    """
    sink_urls = {"alerts": alerts, "incidents": incidents, "output": output, "events": events, "rejects": rejects}
    builder = QueryBuilder(spark, source, Path(state), sink_urls, checkpoint, options, trigger, metrics)
    new_job = Job.from_model(*copy_detector_parts(detector or CentroidDetector()))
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
    with CheckpointDirectory(builder.state_path) as directory:
        job = _load_job(directory, new_job)
        schema_options = resolve_schema_options(requested, new_job, job)
        apply_settings(job, None if detector is None else ModelFactory.from_job(new_job), schema_options)
        factory = ModelFactory.from_job(job)
        factory.validate_time_field(job, schema_options.time)
        streams = tuple(builder.sink_urls)
        config = JobConfig(schema_options, factory.policy, streams, schema_registry, max_rejects, with_record)
        router = None
        if shards is not None or incidents or schema_options.key or schema_options.time or _requires_shards(job):
            validate_sharding(job, shards, schema_options)
            shard_count = resolve_shard_count(
                job.sources.get("spark_shards", shards), has_key_field(job, schema_options)
            )
            router = Router(config, job.schema, shard_count)
        else:
            _validate_shared_half_life(job)
        builder.resume_job(job)
        seed_path = builder.state_path / _SEED_FILE_NAME
        if router is not None and "spark_shards" not in job.sources:
            write_atomically(seed_path, encode_job(job))
            job.sources["spark_shards"] = router.shard_count
        directory.save(job)
    return builder.start_shared(config) if router is None else builder.start_sharded(router, seed_path.read_bytes())


def cluster(
    spark: SparkSession,
    source: str,
    state: str | os.PathLike[str],
    output: str,
    clusterer: OnlineKMeans,
    *,
    events: str | None = None,
    rejects: str | None = None,
    features: Sequence[str] = (),
    exclude: Sequence[str] = (),
    categorical: Sequence[str] = (),
    id: str | None = None,
    with_record: bool = False,
    schema_registry: str | None = None,
    decimal: str | None = None,
    missing: Sequence[str] = (),
    max_rejects: float | None = None,
    metrics: int | str | None = None,
    checkpoint: str | None = None,
    options: Mapping[str, str] | None = None,
    trigger: Mapping[str, Any] | None = None,
) -> StreamingQuery:
    """Start a streaming query that assigns each record to a cluster, as `streamkm cluster` does.

    All executors share one model.

    Parameters
    ----------
    spark, source, state
        As for `run`.
    output : str
        The Kafka URL to which each record's cluster is written.
    clusterer : SGDKMeans, MiniBatchKMeans or ISODATA
        Supplies the settings of the model. Its half-life must be a number of records.
    categorical : sequence of str, optional
        The fields to use as categorical features.
    events, rejects, features, exclude, id, with_record, schema_registry, decimal, missing, max_rejects
        As for `run`.
    metrics, checkpoint, options, trigger
        As for `run`.

    Returns
    -------
    pyspark.sql.streaming.StreamingQuery
        The started query.

    Raises
    ------
    InputError
        If an argument is invalid, or conflicts with the snapshot in `state`.

    Examples
    --------
    >>> import streamkm.spark
    >>> source, output = "kafka://localhost:9092/embeddings", "kafka://localhost:9092/clusters"
    >>> clusterer = streamkm.MiniBatchKMeans(3, metric="cosine")
    >>> query = streamkm.spark.cluster(spark, source, "state", output, clusterer)  # doctest: +SKIP
    """
    sink_urls = {"output": output, "events": events, "rejects": rejects}
    builder = QueryBuilder(spark, source, Path(state), sink_urls, checkpoint, options, trigger, metrics)
    if not isinstance(clusterer, OnlineKMeans):
        raise InputError(f"clusterer must be one of streamkm's estimators, not {type(clusterer).__name__}")
    categorical = list(dict.fromkeys([categorical] if isinstance(categorical, str) else categorical))
    new_job = Job.from_model(ClusterModel(StreamKMeans.create(clusterer, defaults.SEED, categorical)))
    requested = SchemaOptions(features, exclude, id=id, decimal=decimal, missing=missing)
    with CheckpointDirectory(builder.state_path) as directory:
        job = _load_job(directory, new_job)
        schema_options = resolve_schema_options(requested, new_job, job)
        apply_settings(job, ModelFactory.from_job(new_job), schema_options)
        streams = tuple(builder.sink_urls)
        config = JobConfig(
            schema_options, ModelFactory.from_job(job).policy, streams, schema_registry, max_rejects, with_record
        )
        _validate_shared_half_life(job)
        builder.resume_job(job)
        directory.save(job)
    return builder.start_shared(config)


def _load_job(directory: CheckpointDirectory, new_job: Job) -> Job:
    """Return the job in `directory`, or `new_job` if there is none. A job with no schema takes the new job's model."""
    if not directory.newest:
        return new_job
    stored = directory.load_committed()
    return stored if stored.schema else dataclasses.replace(stored, model=new_job.model, schema=new_job.schema)


def _requires_shards(job: Job) -> bool:
    """Return whether `job` has run in shards, or comes from one machine with a key or an explicit time field."""
    if "spark" in job.sources or "spark_shards" in job.sources or job.schema is None:
        return "spark_shards" in job.sources
    return bool(job.schema.key or (job.schema.time and not job.schema.is_time_inferred))


def _validate_shared_half_life(job: Job) -> None:
    if ModelFactory.from_job(job).uses_event_time:
        raise InputError("the half-life of a shared model must be a number of records, but it is in event time")
