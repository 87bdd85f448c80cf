"""The driver's work for each batch of a query: it writes the results, and then saves a snapshot."""

import abc
import dataclasses
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, SparkSession
from streamkm_connectors.kafka.settings import parse_url

from streamkm.checkpoint import control
from streamkm.checkpoint.directory import CheckpointDirectory
from streamkm.checkpoint.jobs import decode_job
from streamkm.pipeline.job import Job
from streamkm.schema.diagnostics import log_schema
from streamkm.spark.payloads import collect_values, persist_frame, select_kind

#: `streamkm trust` may briefly hold the lock of the state directory.
_LOCK_TIMEOUT_SECONDS = 60


def read_query_id(spark: SparkSession, checkpoint_path: str) -> str:
    """Return the id of the query that owns `checkpoint_path`, or an empty string if there is no checkpoint yet."""
    try:
        return str(spark.read.json(f"{checkpoint_path}/metadata").collect()[0]["id"])
    except AnalysisException:
        return ""


@dataclasses.dataclass
class Driver(abc.ABC):
    state_path: Path
    checkpoint_path: str
    sink_urls: dict[str, str]
    """The Kafka URL of each result stream."""
    sink_options: dict[str, str] = dataclasses.field(repr=False)
    """The options of Spark's Kafka sink, which may contain credentials."""
    _query_id: str = dataclasses.field(default="", init=False)

    def handle_batch(self, frame: DataFrame, batch_id: int) -> None:
        """The `foreachBatch` callback. A replayed batch may have its results written again, but is learned once."""
        self._query_id = self._query_id or read_query_id(frame.sparkSession, self.checkpoint_path)
        with CheckpointDirectory(self.state_path, _LOCK_TIMEOUT_SECONDS) as directory, persist_frame(frame):
            row_count = frame.count()  # Spark's state store advances only if every batch is fully evaluated
            job = directory.load()
            last_batch_ids = job.sources.get("spark", {})
            if batch_id > last_batch_ids.get(self._query_id, -1):
                if row_count:
                    self._process_batch(job, frame, row_count)
                job.sources["spark"] = last_batch_ids | {self._query_id: batch_id}
                directory.save(job)
            control.serve_requests(self.state_path, job, lambda: directory.save(job))

    @abc.abstractmethod
    def _process_batch(self, job: Job, frame: DataFrame, row_count: int) -> None:
        """Write the results of `frame`, which has `row_count` rows, and update `job`."""

    def _write_streams(self, payloads: DataFrame, streams: Iterable[str]) -> None:
        """Write the `payloads` of each of `streams` that has a URL."""
        for stream in filter(self.sink_urls.__contains__, streams):
            servers, topics = parse_url(self.sink_urls[stream])
            destination = {"kafka.bootstrap.servers": servers, "topic": topics[0]}
            select_kind(payloads, stream).write.format("kafka").options(**destination | self.sink_options).save()


class ShardedDriver(Driver):
    """Receives the payloads of the shards. It stores their totals, and the first shard's model without its keys."""

    def _process_batch(self, job: Job, frame: DataFrame, row_count: int) -> None:
        self._write_streams(frame, self.sink_urls)
        assert job.detector is not None
        incidents = list(job.detector.incidents.store.rows)
        models = select_kind(frame, "model").sort("key").limit(1).toArrow().to_pylist()
        if models and (job.schema is None or int(models[0]["key"]) <= min(job.statistics.shards, default=math.inf)):
            _copy_shard_model(job, decode_job(models[0]["value"]))
        for status in collect_values(select_kind(frame, "status")):
            job.statistics.add_counts(status["counts"])
            if status["totals"]:
                job.statistics.shards[status["shard"]] = status["totals"]
            job.statistics.key_alerts |= status["key_alerts"]
            incidents = [row for row in incidents if row.get("shard") != status["shard"]] + status["incidents"]
        job.statistics.truncate_key_alerts()
        job.detector.incidents.store.rows.clear()
        job.detector.incidents.store.rows.extend(incidents)
        population = job.detector.population
        population.external_count = max(0, job.statistics.scored - population.recent.count)


def _copy_shard_model(job: Job, shard_job: Job) -> None:
    """Give `job` the model, schema and history of `shard_job`. It keeps its totals over all shards."""
    if job.schema is None and shard_job.schema is not None:
        log_schema(shard_job.schema)
    job.model = shard_job.model
    job.schema = shard_job.schema
    totals: dict[str, Any] = job.statistics.counts
    job.statistics = dataclasses.replace(
        shard_job.statistics, shards=job.statistics.shards, key_alerts=job.statistics.key_alerts, **totals
    )
