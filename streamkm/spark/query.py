"""Configures the source, sinks and checkpoint of a streaming query, and starts it."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.streaming.query import StreamingQuery
from streamkm_connectors.kafka.settings import parse_url

from streamkm.errors import UsageError
from streamkm.pipeline.job import Job
from streamkm.spark.config import JobConfig
from streamkm.spark.driver import Driver, ShardedDriver, read_query_id
from streamkm.spark.metrics import QueryMetrics
from streamkm.spark.payloads import PAYLOAD_SCHEMA
from streamkm.spark.routing import ROUTED_SCHEMA, Router, build_partition_label, select_messages
from streamkm.spark.shared import SharedDriver
from streamkm.spark.store import ShardProcessor

#: The default limits on the messages in a batch. A shard holds its messages in memory.
_MAX_SHARED_BATCH_SIZE = 5_000_000
_MAX_BATCH_SIZE_PER_SHARD = 250_000
_ROCKSDB_PROVIDER = "org.apache.spark.sql.execution.streaming.state.RocksDBStateStoreProvider"


class QueryBuilder:
    def __init__(
        self,
        spark: SparkSession,
        source_url: str,
        state_path: Path,
        sink_urls: Mapping[str, str | None],
        checkpoint_path: str | None,
        kafka_options: Mapping[str, str] | None,
        trigger: Mapping[str, Any] | None,
        metrics_address: int | str | None,
    ) -> None:
        self.spark = spark
        self.servers, self.topics = parse_url(source_url)
        self.state_path = state_path.absolute()
        self.sink_urls = {stream: url for stream, url in sink_urls.items() if url and parse_url(url)}
        self.checkpoint_path = checkpoint_path or str(self.state_path / "spark")
        self.kafka_options = dict(kafka_options or {})
        self.trigger = trigger
        self.metrics_address = metrics_address

    def resume_job(self, job: Job) -> None:
        """Record the topics in `job`, and start after any offsets that a single-machine run has reached.

        Raises `UsageError` for a checkpoint with which `job` would lose its shards or learn its topics again.
        """
        stored_topics = set(job.sources.get("spark_topics", ()))
        has_shards = "spark_shards" in job.sources
        would_reread = bool(stored_topics & set(self.topics)) and "startingOffsets" not in self.kafka_options
        query_ids = job.sources.get("spark")
        if (
            query_ids
            and (has_shards or would_reread)
            and read_query_id(self.spark, self.checkpoint_path) not in query_ids
        ):
            alternative = "use a new state" if has_shards else 'set the option "startingOffsets"'
            raise UsageError(
                f"the checkpoint {self.checkpoint_path} does not belong to the snapshot in {self.state_path};"
                f" pass the original checkpoint, or {alternative}"
            )
        job.sources["spark_topics"] = sorted({*stored_topics, *self.topics})
        positions = job.sources.get("kafka", {})
        if all(topic in positions for topic in self.topics):
            self.kafka_options.setdefault(
                "startingOffsets", json.dumps({topic: positions[topic]["offsets"] for topic in self.topics})
            )

    def start_shared(self, config: JobConfig) -> StreamingQuery:
        """Start a query in which all executors share one model."""
        return self._start(self._read_messages(_MAX_SHARED_BATCH_SIZE), SharedDriver(*self._driver_arguments, config))

    def start_sharded(self, router: Router, seed: bytes) -> StreamingQuery:
        """Start a query with the shards of `router`. A shard with no state starts from the snapshot `seed`."""
        shard_count = router.shard_count
        batch_size = int(self.kafka_options.get("maxOffsetsPerTrigger", _MAX_BATCH_SIZE_PER_SHARD * shard_count))
        routed = self._read_messages(batch_size).mapInArrow(router, ROUTED_SCHEMA)
        # The name of the grouping column is stored in Spark's checkpoint.
        shards = routed.withColumn("label", build_partition_label(routed, shard_count)).groupBy("label")
        processor = ShardProcessor(router.config, seed, shard_count, batch_size // shard_count // 2)
        payloads = shards.transformWithStateInPandas(processor, PAYLOAD_SCHEMA, "Append", "None")
        settings = {
            "spark.sql.shuffle.partitions": str(shard_count),
            "spark.sql.streaming.stateStore.providerClass": _ROCKSDB_PROVIDER,
            "spark.sql.streaming.stateStore.rocksdb.changelogCheckpointing.enabled": "true",
        }
        with _override_settings(self.spark, settings):
            return self._start(payloads, ShardedDriver(*self._driver_arguments))

    @property
    def _driver_arguments(self) -> tuple[Path, str, dict[str, str], dict[str, str]]:
        sink_options = {name: value for name, value in self.kafka_options.items() if name.startswith("kafka.")}
        return self.state_path, self.checkpoint_path, self.sink_urls, sink_options

    def _read_messages(self, batch_size: int) -> DataFrame:
        defaults = {
            "kafka.bootstrap.servers": self.servers,
            "kafka.isolation.level": "read_committed",
            "subscribe": ",".join(self.topics),
            "startingOffsets": "earliest",
            "maxOffsetsPerTrigger": str(batch_size),
        }
        return select_messages(self.spark.readStream.format("kafka").options(**defaults | self.kafka_options).load())

    def _start(self, frame: DataFrame, driver: Driver) -> StreamingQuery:
        writer = frame.writeStream.foreachBatch(driver.handle_batch).option("checkpointLocation", self.checkpoint_path)
        writer = writer.trigger(**self.trigger) if self.trigger else writer
        if self.metrics_address is None:
            return writer.start()
        with contextlib.ExitStack() as on_failure:
            metrics = QueryMetrics(self.state_path, str(self.metrics_address))
            on_failure.callback(metrics.close)
            query = writer.start()
            on_failure.pop_all()
        metrics.attach_query(query)
        return query


@contextlib.contextmanager
def _override_settings(spark: SparkSession, settings: dict[str, str]) -> Iterator[None]:
    """Apply `settings` for the duration of the context. A query keeps the settings with which it was started."""
    previous_values = {name: spark.conf.get(name, None) for name in settings}
    try:
        for name, value in settings.items():
            spark.conf.set(name, value)
        yield
    finally:
        for name, previous_value in previous_values.items():
            if previous_value is None:
                spark.conf.unset(name)
            else:
                spark.conf.set(name, previous_value)
