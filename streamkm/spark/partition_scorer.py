"""Scores one partition against the shared model. An executor runs it through the same `Runner` as `streamkm run`."""

import dataclasses
import sys
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
from streamkm_connectors.protocols import Batch, Sink, Source

from streamkm.checkpoint.container import encode
from streamkm.pipeline.checkpoint import Checkpointer, Interval
from streamkm.pipeline.job import Job, Model
from streamkm.pipeline.reader import Reader
from streamkm.pipeline.results import build_output_schema
from streamkm.pipeline.runner import Runner
from streamkm.schema.options import SchemaOptions, redact_batch
from streamkm.schema.schema import Block, Schema
from streamkm.spark.config import JobConfig
from streamkm.spark.payloads import PayloadSink, build_payloads
from streamkm.spark.routing import parse_messages
from streamkm.spark.shared_model import SummingModel

#: The result streams that executors produce. The driver produces the events.
EXECUTOR_STREAMS = "alerts", "output", "rejects"
#: The driver enforces `max_rejects` on its sample, so that the outcome does not depend on the partitioning.
_NO_REJECT_LIMIT = 1.0


@dataclasses.dataclass(frozen=True)
class PartitionScorer:
    """Yields the payloads of a partition's results, and then a "sums" payload with its record counts and sums."""

    model: Model
    schema: Schema
    config: JobConfig

    def __call__(self, message_batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        model = SummingModel(self.model)
        job = Job(model, self.schema)
        options = self.config.schema_options
        # Without a sink, the runner would log every reject. The driver logs only those of its sample.
        streams = {"rejects", *self.config.streams}.intersection(EXECUTOR_STREAMS)
        # One run for each Arrow batch bounds the results that are held in memory.
        for messages in filter(len, message_batches):
            payloads: list[pa.RecordBatch] = []
            sinks: dict[str, Sink] = {stream: PayloadSink(stream, payloads) for stream in streams}
            source = _SingleBatchSource(parse_messages(pa.table(messages), self.config.registry_url))
            checkpoints = Checkpointer(job, source, sinks, Interval())
            reader = _FixedSchemaReader(source, options, self.schema)
            runner = Runner(checkpoints, options, lambda _: model, _NO_REJECT_LIMIT, reader=reader)
            runner.output_schema = build_output_schema(not self.schema.clustering, self.config.with_record)
            runner.has_history = False
            runner.run()
            yield from payloads
        yield build_payloads("sums", [encode({"sums": model.sums, "counts": job.statistics.counts})])


class _SingleBatchSource(Source):
    is_ordered = False

    def __init__(self, batch: Batch) -> None:
        self._batch = batch

    def read(self, limit: int) -> Batch | None:
        """Return the whole batch regardless of `limit`. Spark has already bounded its size."""
        self.exhausted = True
        return self._batch

    def position(self) -> dict[str, Any]:
        return {}


class _FixedSchemaReader(Reader):
    """Decodes with the driver's `schema`. Adapting it to each partition would make results depend on partitioning."""

    def __init__(self, source: Source, options: SchemaOptions, schema: Schema) -> None:
        super().__init__(source, options, schema)
        self._fixed_schema = schema
        self._schema_options = options

    def read(self, limit: float) -> list[Block]:
        batch = self.source.read(sys.maxsize)
        schema = self._fixed_schema
        return [schema.build_block(redact_batch(batch, self._schema_options, schema), None)] if batch else []
