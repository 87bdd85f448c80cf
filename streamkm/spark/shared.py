"""The driver of the shared mode, in which all executors score with one model and record order does not matter.

Executors score every record, and return sums for each point of the model's coreset. The driver learns a bounded
sample of each batch record by record, which updates the threshold, scaling, groups and drift statistics. It learns
the remaining records from the sums. Neither step depends on how the batch is partitioned.
"""

import dataclasses
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession, functions

from streamkm.pipeline.factory import ModelFactory
from streamkm.pipeline.job import Job, Model
from streamkm.pipeline.rejects import RejectHandler
from streamkm.pipeline.results import ResultBuilder
from streamkm.pipeline.runner import apply_schema, record_history, write_events
from streamkm.schema.diagnostics import log_schema
from streamkm.schema.inference import infer_schema
from streamkm.schema.inference_buffer import INFERENCE_SAMPLE_SIZE
from streamkm.schema.options import redact_batch
from streamkm.schema.resume import resume_schema
from streamkm.schema.sample import decode_as_text
from streamkm.schema.schema import Block, Schema
from streamkm.spark.config import JobConfig
from streamkm.spark.driver import Driver
from streamkm.spark.partition_scorer import EXECUTOR_STREAMS, PartitionScorer
from streamkm.spark.payloads import (
    PAYLOAD_SCHEMA,
    PayloadSink,
    add_cluster_sums,
    collect_values,
    persist_frame,
    select_kind,
)
from streamkm.spark.routing import Router, merge_by_event_time, parse_messages
from streamkm.spark.shard import Shard
from streamkm.spark.shared_model import learn_means, learn_sample

#: The expected number of messages in the driver's sample of a batch.
_SAMPLE_SIZE = 4096
#: The columns that define a total order of the messages, and their Spark types.
_ORDER_COLUMNS = {"offset": "long", "origin": "string"}


@dataclasses.dataclass
class SharedDriver(Driver):
    config: JobConfig = dataclasses.field(repr=False)

    def _process_batch(self, job: Job, frame: DataFrame, row_count: int) -> None:
        remaining = frame
        while row_count and (job.inference_sample or (job.schema is None and row_count < INFERENCE_SAMPLE_SIZE)):
            messages = remaining.sort(*_ORDER_COLUMNS).limit(_SAMPLE_SIZE).toArrow()
            self._process_on_driver(job, messages, frame.sparkSession)
            last = (functions.lit(messages[name][-1].as_py()).cast(dtype) for name, dtype in _ORDER_COLUMNS.items())
            remaining = frame.where(functions.struct(*_ORDER_COLUMNS) > functions.struct(*last))
            row_count -= len(messages)
        if row_count:
            self._process_on_executors(job, remaining, row_count)

    def _process_on_driver(self, job: Job, messages: pa.Table, spark: SparkSession) -> None:
        """Run `messages` as on one machine, until the schema is final. Some may stay pending in the snapshot."""
        if routed := list(Router(self.config, job.schema, 1)(iter(messages.to_batches()))):
            payloads = Shard(self.config, job).process_records(merge_by_event_time(pa.Table.from_batches(routed)))
            self._write_local_payloads(spark, payloads, list(self.sink_urls))

    def _process_on_executors(self, job: Job, frame: DataFrame, row_count: int) -> None:
        sample = self._read_sample(job, frame, row_count)
        model = job.stored_model
        assert model is not None
        is_warming_up = not model.is_ready
        if is_warming_up:  # the executors need a model to score with
            _learn_sample(job, model, sample)
        self._check_rejects(job, model, sample)
        scorer = PartitionScorer(model, sample.schema, self.config)
        with persist_frame(frame.mapInArrow(scorer, PAYLOAD_SCHEMA)) as payloads:
            self._write_streams(payloads, EXECUTOR_STREAMS)
            partition_results = collect_values(select_kind(payloads, "sums"))
        _learn_sums(model, partition_results, len(sample.rows))
        if not is_warming_up:
            _learn_sample(job, model, sample)
        for result in partition_results:
            job.statistics.add_counts(result["counts"])
        self._write_events(job, frame.sparkSession)

    def _read_sample(self, job: Job, frame: DataFrame, row_count: int) -> Block:
        """Sample `frame` by a hash of the offsets, and update the schema of `job` from the first sampled messages."""
        is_sampled = functions.pmod(functions.xxhash64("origin", "offset"), functions.lit(row_count)) < _SAMPLE_SIZE
        messages = frame.where(is_sampled).toArrow().sort_by([(name, "ascending") for name in _ORDER_COLUMNS])
        schema = self._resolve_schema(job.schema, messages[:INFERENCE_SAMPLE_SIZE])
        apply_schema(job, schema, ModelFactory.from_job(job).create_model)
        batch = redact_batch(parse_messages(messages, self.config.registry_url), self.config.schema_options, schema)
        return _sort_by_event_time(schema.build_block(batch, None))

    def _resolve_schema(self, stored_schema: Schema | None, messages: pa.Table) -> Schema:
        options = self.config.schema_options
        batch = redact_batch(parse_messages(messages, self.config.registry_url), options, stored_schema)
        if stored_schema is not None:
            return resume_schema(stored_schema, batch, options)
        schema = infer_schema([decode_as_text(batch)], options)
        log_schema(schema)
        return schema

    def _check_rejects(self, job: Job, model: Model, sample: Block) -> None:
        """Raise an `InputError` if `sample` has too many rejects. Log them if they have no sink."""
        rejects = RejectHandler(None, self.config.max_rejects, job.statistics.scored)
        rejects.check_block(sample)
        if "rejects" not in self.sink_urls:
            rejects.write_rejects(sample.batch, sample.errors)
        if model.build_view() is None:
            rejects.check_at_end()

    def _write_events(self, job: Job, spark: SparkSession) -> None:
        payloads: list[pa.RecordBatch] = []
        sink = PayloadSink("events", payloads)
        sink.uses_message_keys = False  # these events have no Kafka message key
        write_events(job, sink if "events" in self.sink_urls else None)
        self._write_local_payloads(spark, payloads, ["events"])

    def _write_local_payloads(self, spark: SparkSession, payloads: list[pa.RecordBatch], streams: list[str]) -> None:
        if payloads:
            self._write_streams(spark.createDataFrame(pa.Table.from_batches(payloads)), streams)


def _sort_by_event_time(block: Block) -> Block:
    if not len(block.records.times):
        return block
    order = np.argsort(block.records.times, kind="stable")
    return dataclasses.replace(block, rows=block.rows[order], records=block.records[order])


def _learn_sample(job: Job, model: Model, sample: Block) -> None:
    """Learn `sample`, and add it to the history of `job`. The executors write and count its results."""
    for block, scores in learn_sample(model, sample):
        record_history(job.statistics, ResultBuilder(block, scores))


def _learn_sums(model: Model, partition_results: list[Any], sample_size: int) -> None:
    """Learn the executors' sums, weighted to exclude the `sample_size` records that are learned individually."""
    scored_count = sum(result["counts"]["scored"] for result in partition_results)
    total = add_cluster_sums(result["sums"] for result in partition_results)
    unsampled_count = scored_count - sample_size
    if unsampled_count > 0 and total is not None:
        is_nonempty = total.weights[0] > 0
        weights = total.weights[0, is_nonempty]
        means = total.origin + total.sums[0, is_nonempty] / weights[:, None]
        learn_means(model, means, weights * unsampled_count / scored_count, unsampled_count)
