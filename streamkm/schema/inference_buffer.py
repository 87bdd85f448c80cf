"""Buffers the first records of a source, and repeats schema inference each time that their number doubles."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator

import numpy as np
from streamkm_connectors.protocols import Batch, Columns

from streamkm import defaults
from streamkm.errors import InputError
from streamkm.schema.diagnostics import log_key_suggestion, log_schema, log_warnings
from streamkm.schema.inference import ALL_RECORDS_EMPTY, infer_schema
from streamkm.schema.options import SchemaOptions
from streamkm.schema.sample import (
    RestoredBatch,
    count_records,
    decode_as_text,
    redact_columns,
    redact_excluded,
    redact_restored,
    serialize_pending,
)
from streamkm.schema.schema import Block, Schema

log = logging.getLogger(__name__)

#: The schema is final after this many records.
INFERENCE_SAMPLE_SIZE = 512


class SchemaInferenceBuffer:
    """Holds records until a schema exists for them. A failed inference is retried; only the final one raises.

    The complete sample exists only in memory. `stored_sample`, which snapshots contain, is kept equal to it except
    that a record with a result has only its features, id, key and time. It is emptied once the schema is final.
    `schema` is the result of the latest inference, and `build_block` decodes a batch.
    """

    def __init__(
        self,
        options: SchemaOptions,
        stored_sample: list[Columns],
        schema: Schema | None,
        build_block: Callable[[Schema, Batch], Block],
    ) -> None:
        if schema is not None and options.timezone not in (None, schema.timezone):
            schema = dataclasses.replace(schema, timezone=options.timezone)
        self.schema = schema
        self.is_final = False
        self._has_suggested_key = False
        self._options = options
        self._build_block = build_block
        self._restored_schema = schema
        self._sample = [redact_restored(columns, options) for columns in stored_sample]
        self._stored_sample = stored_sample
        self._pending: list[Batch] = [
            RestoredBatch(columns, columns.pending) for columns in self._sample if columns.pending
        ]
        self._update_stored_sample(0)

    @property
    def pending_count(self) -> int:
        return sum(map(len, self._pending))

    @property
    def remaining_capacity(self) -> int:
        """The number of records until the next inference."""
        record_count = count_records(self._sample)
        return max(defaults.FIRST_RESULT_RECORD_COUNT, 1 << record_count.bit_length()) - record_count

    def add(self, batch: Batch) -> list[Block]:
        """Add a `batch` of at most `remaining_capacity` records, and return the blocks that can now be decoded."""
        is_inference_due = len(batch) >= self.remaining_capacity
        columns = redact_excluded(decode_as_text(batch), self._options)
        self._sample.append(columns)
        self._pending.append(batch)
        if count_records(self._sample) >= INFERENCE_SAMPLE_SIZE:
            self._update_stored_sample(len(self._stored_sample))  # a snapshot may follow a failed inference
            blocks = self.flush()
            self.is_final = True
            self._stored_sample.clear()
            return blocks
        with contextlib.suppress(InputError):
            if is_inference_due:
                return self._infer_schema()
            if self.schema and self.schema.features and len(self._pending) == 1:
                blocks = self._decode_pending(self.schema)
                self._update_stored_sample(len(self._stored_sample))
                return blocks
        columns.pending = serialize_pending(batch, columns)
        self._update_stored_sample(len(self._stored_sample))
        return []

    def flush(self) -> list[Block]:
        """Return the blocks of all pending records, inferring the schema however small the sample is."""
        blocks = self._infer_schema() if self._pending else []
        if self.schema is not None:
            log_warnings(self.schema)
            if self._options.has_key_history and not self._has_suggested_key:
                self._has_suggested_key = log_key_suggestion(self.schema, self._sample)
        return blocks

    def _infer_schema(self) -> list[Block]:
        record_count = count_records(self._sample)
        schema = infer_schema(self._sample, self._options, self._describe_first_error(), self._restored_schema)
        schema.monitor.is_provisional = record_count < INFERENCE_SAMPLE_SIZE
        blocks = self._decode_pending(schema)
        if self.schema is None or not schema.decodes_like(self.schema):
            if self.schema is not None:
                log.info("the inferred schema changed after %d records", record_count)
                earlier = [schema.decode_columns(columns).records for columns in self._sample[: -len(blocks)]]
                blocks[0] = dataclasses.replace(blocks[0], replay_records=earlier)
            log_schema(schema)
        self.schema = schema
        self._update_stored_sample(0)
        return blocks

    def _decode_pending(self, schema: Schema) -> list[Block]:
        for batch, columns in self._iterate_pending():
            for row, error in sorted(schema.decode_columns(columns).ambiguous_values.items()):
                raise InputError(format_row_error(batch, row, error))
        blocks = [self._build_block(schema, batch) for batch in self._pending]
        for _, columns in self._iterate_pending():
            columns.pending = None
        self._pending = []
        return blocks

    def _update_stored_sample(self, start: int) -> None:
        """Rebuild the stored sample from the batch at index `start`."""
        pending_start = max(start, len(self._sample) - len(self._pending))
        processed = map(self._redact_processed, self._sample[start:pending_start])
        self._stored_sample[start:] = [*processed, *self._sample[pending_start:]]

    def _redact_processed(self, columns: Columns) -> Columns:
        stored = redact_columns(columns, lambda name: self.schema is not None and self.schema.is_stored_field(name))
        stored.errors = dict.fromkeys(columns.errors, "it was rejected")  # a source's message may quote the record
        return stored

    def _iterate_pending(self) -> Iterator[tuple[Batch, Columns]]:
        return zip(self._pending, self._sample[len(self._sample) - len(self._pending) :], strict=True)

    def _describe_first_error(self) -> str:
        for batch, columns in self._iterate_pending():
            for row, error in columns.errors.items():
                return format_row_error(batch, row, error)
        return ALL_RECORDS_EMPTY


def format_row_error(batch: Batch, row: int, error: str) -> str:
    """Return `error` prefixed with the source position of `row` in `batch`."""
    return f"{batch.get_positions(np.array([row]))[0]}: {error}"
