"""Reads batches from a source and decodes them into blocks."""

import dataclasses
from concurrent.futures import Future, ThreadPoolExecutor

from streamkm_connectors.protocols import Batch, Columns, PendingRecords, Source

from streamkm.pipeline.accounting import RecordLossError
from streamkm.pipeline.event_time import build_time_decoder, infer_time_decoder
from streamkm.schema.inference_buffer import SchemaInferenceBuffer
from streamkm.schema.options import SchemaOptions, merge_exclusions, redact_batch
from streamkm.schema.resume import apply_exclusions, resume_schema
from streamkm.schema.sample import RestoredBatch
from streamkm.schema.schema import Block, DecodedBatch, Schema

#: The maximum number of records, and of values, in a batch.
_MAX_BATCH_RECORDS = 32_768
_MAX_BATCH_VALUES = 2_000_000
#: A smaller batch takes less time to decode than to hand to another thread.
_MIN_PREFETCH_RECORDS = 1024


class Reader:
    """Decodes the batches of `source`. The first ones pass through a `SchemaInferenceBuffer`.

    While the source has a backlog, each later batch is decoded on another thread and returned by the next read.
    A source with several partitions is asked to merge them by the schema's event time.

    `schema`, `record_count` and `stored_sample` are the state of a resumed job. The reader updates the list
    `stored_sample` in place, so that snapshots contain it.
    """

    def __init__(
        self,
        source: Source,
        options: SchemaOptions,
        schema: Schema | None = None,
        record_count: int = 0,
        stored_sample: list[Columns] | None = None,
    ) -> None:
        self.source = source
        self._options = options
        self._schema = schema
        self._record_count = record_count
        self._needs_resume = schema is not None
        self._executor = ThreadPoolExecutor(1)
        self._prefetched: tuple[Batch, Future[DecodedBatch]] | None = None
        #: The restored schema with this run's new exclusions, until a block has delivered them to the job.
        self._undelivered_schema: Schema | None = None
        self._buffer: SchemaInferenceBuffer | None = None
        if schema is not None and (purged := apply_exclusions(schema, options)) is not schema:
            # The job stores this object in every snapshot before the first block.
            schema.units, schema.error_tokens = purged.units, purged.error_tokens
            schema = self._undelivered_schema = purged
        if schema is not None and stored_sample:
            self._options = _inherit_options(options, schema)
        if schema is None or stored_sample:
            stored_sample = [] if stored_sample is None else stored_sample
            self._buffer = SchemaInferenceBuffer(self._options, stored_sample, schema, self._build_block)
        #: The number of records that were restored or read from the source, and of those in returned blocks.
        self._input_count = self.pending_count
        self._output_count = 0
        self._read_error: Exception | None = None
        self._had_backlog = True
        self._is_in_event_time_order = not source.is_multi_partition
        if self._buffer or (schema and schema.time) or options.time:
            source.merge_by_event_time(lambda sample: infer_time_decoder(sample, self._options, schema))

    @property
    def is_in_event_time_order(self) -> bool:
        """Whether the last read's blocks are as ordered as one partition is. False in an unmerged backlog."""
        return self._is_in_event_time_order

    @property
    def is_buffering(self) -> bool:
        """Whether any record is waiting for schema inference."""
        return self._buffer is not None and self._buffer.pending_count > 0

    @property
    def pending_count(self) -> int:
        """The number of records that were read from the source, or restored, and are in no returned block yet."""
        return self._prefetched_count + (0 if self._buffer is None else self._buffer.pending_count)

    @property
    def _prefetched_count(self) -> int:
        return 0 if self._prefetched is None else len(self._prefetched[0])

    def read(self, limit: float) -> list[Block]:
        """Return the next blocks, if any are ready. Reads no further than the next `limit` records to be returned."""
        try:
            blocks = self._read_into_buffer(self._buffer, limit) if self._buffer else self._read_with_schema(limit)
        except Exception as error:
            self._read_error = error
            raise
        return self._check_counts(blocks)

    def drain(self) -> list[Block]:
        """Return the prefetched block, if any. The source's position then matches the returned blocks."""
        return self._check_counts(self._take_prefetched())

    def flush(self) -> list[Block]:
        """Return the blocks of all pending records, inferring the schema from however few there are.

        If a run with new exclusions has had no records, this returns an empty block with the updated schema.
        """
        blocks = self._take_prefetched() if self._buffer is None else self._buffer.flush()
        if self._undelivered_schema is not None and self._undelivered_schema.features:
            blocks.append(
                self._build_block(self._undelivered_schema, RestoredBatch(Columns({}), PendingRecords([], [], "")))
            )
        return self._check_counts(blocks)

    def _check_counts(self, blocks: list[Block]) -> list[Block]:
        """Count `blocks` as returned, and raise `RecordLossError` unless every other record is pending.

        If a failed read discarded its batch, that read's error is raised instead, so that no commit follows it.
        """
        self._output_count += sum(len(block.batch) for block in blocks)
        if self._input_count != self._output_count + self.pending_count:
            raise self._read_error or RecordLossError(
                f"internal error: {self._input_count:,} records were read, but {self._output_count:,} were decoded"
                f" and {self.pending_count:,} are pending."
                " The source position was not committed, so a rerun reads them again"
            )
        return blocks

    def _read_with_schema(self, limit: float) -> list[Block]:
        assert self._schema is not None
        prefetched_count = self._prefetched_count
        max_count = min(_MAX_BATCH_RECORDS, _MAX_BATCH_VALUES // len(self._schema.features), limit - prefetched_count)
        batch = self._read_batch(int(max_count)) if prefetched_count < limit else None
        if not batch:
            return self._take_prefetched()
        if self._needs_resume:
            self._set_final_schema(resume_schema(self._schema, batch, self._options))
        if not (self.source.has_backlog and _MIN_PREFETCH_RECORDS <= prefetched_count + len(batch) < limit):
            return [*self._take_prefetched(), self._build_block(self._schema, batch)]
        future = self._executor.submit(self._schema.decode_batch, batch)
        blocks = self._take_prefetched()
        self._prefetched = batch, future
        return blocks

    def _take_prefetched(self) -> list[Block]:
        if self._prefetched is None or self._schema is None:
            return []
        batch, future = self._prefetched
        self._prefetched = None
        return [self._build_block(self._schema, batch, future.result())]

    def _read_batch(self, limit: int) -> Batch | None:
        source = self.source
        batch = source.read(limit)
        # `has_backlog` is already false for the last batch of a backlog.
        is_backlog = source.has_backlog or self._had_backlog
        self._is_in_event_time_order = source.is_merged or not (source.is_multi_partition and is_backlog)
        self._had_backlog = source.has_backlog
        self._input_count += len(batch or ())
        return batch and redact_batch(batch, self._options, self._schema)

    def _read_into_buffer(self, buffer: SchemaInferenceBuffer, limit: float) -> list[Block]:
        batch = self._read_batch(int(min(buffer.remaining_capacity, limit)))
        blocks = buffer.add(batch) if batch else []
        if buffer.is_final:
            assert buffer.schema is not None
            self._set_final_schema(buffer.schema)
            self._buffer = None
        return blocks

    def _set_final_schema(self, schema: Schema) -> None:
        self._schema = schema
        self._needs_resume = False
        time_decoder = build_time_decoder(schema)
        self.source.merge_by_event_time(time_decoder and (lambda _: time_decoder))

    def _build_block(self, schema: Schema, batch: Batch, decoded: DecodedBatch | None = None) -> Block:
        block = schema.build_block(batch, self._record_count if self.source.is_ordered else None, decoded)
        self._record_count += len(batch)
        self._undelivered_schema = None
        return block


def _inherit_options(options: SchemaOptions, schema: Schema) -> SchemaOptions:
    """Return `options` with those that produced the provisional `schema`, so that inference continues as it began."""
    options = dataclasses.replace(options, exclude=merge_exclusions(options, schema), key=options.key or schema.key)
    if schema.has_explicit_features and not options.features:
        categorical = options.categorical or schema.categorical
        return dataclasses.replace(options, features=schema.fields, categorical=categorical)
    return options
