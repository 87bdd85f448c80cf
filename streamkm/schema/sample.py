"""The stored form of the inference sample, which is a list of `Columns`, one for each batch.

A column whose values were removed keeps its name and has Arrow's null type.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy import ndarray
from streamkm_connectors.protocols import Batch, Columns, FieldSelector, PendingRecords

from streamkm.schema.keys import format_keys
from streamkm.schema.options import SchemaOptions
from streamkm.schema.redaction import is_pseudonym, pseudonymize_column, redact_record


def count_records(sample: list[Columns]) -> int:
    return sum(columns.record_count for columns in sample)


def decode_as_text(batch: Batch) -> Columns:
    """Decode every field of `batch` for schema inference."""
    return dataclasses.replace(batch.decode(lambda _: "text"), record_count=len(batch))


def redact_columns(columns: Columns, is_retained: Callable[[str], bool]) -> Columns:
    """Return `columns` without the values of each field for which `is_retained` is false."""
    values = {
        name: column if is_retained(name) else pa.nulls(columns.record_count) for name, column in columns.values.items()
    }
    return dataclasses.replace(columns, values=values)


def is_redacted(name: str, columns: Columns) -> bool:
    return name in columns.values and pa.types.is_null(columns.values[name].type)


def redact_excluded(columns: Columns, options: SchemaOptions) -> Columns:
    """Return `columns` without the values of the excluded fields that have no role."""
    return redact_columns(columns, lambda name: not options.is_excluded(name) or options.has_role(name))


def redact_restored(columns: Columns, options: SchemaOptions) -> Columns:
    """Apply the exclusions of `options` to `columns` from a snapshot, whose run may have had fewer exclusions."""
    if not options.exclude:
        return columns
    columns = redact_excluded(columns, options)
    for name, column in columns.values.items():
        if options.is_pseudonymized(name) and not is_redacted(name, columns):
            keys = format_keys(column)
            is_hashed = pa.array([key is not None and is_pseudonym(key) for key in keys.to_pylist()], pa.bool_())
            columns.values[name] = pc.if_else(is_hashed, keys, pseudonymize_column(keys, options.salt))
    if columns.pending:
        records = [redact_record(msgspec.json.decode(text), options.exclude) for text in columns.pending.records]
        columns.pending = dataclasses.replace(columns.pending, records=list(map(msgspec.json.encode, records)))
    return columns


def serialize_pending(batch: Batch, columns: Columns) -> PendingRecords:
    """Return what the result rows of `batch` need in addition to its decoded `columns`."""
    rows = np.arange(len(batch))
    valid_rows = np.delete(rows, list(columns.errors))
    records = dict(zip(valid_rows.tolist(), batch.get_records(valid_rows), strict=True))
    texts = [msgspec.json.encode(records.get(row, {}), enc_hook=str) for row in rows.tolist()]
    return PendingRecords(batch.get_positions(rows).to_pylist(), texts, batch.generation)


class RestoredBatch(Batch):
    """Records that were pending when a snapshot was written."""

    def __init__(self, columns: Columns, pending: PendingRecords) -> None:
        self.generation = pending.generation
        self._columns = columns
        self._pending = pending

    def __len__(self) -> int:
        return self._columns.record_count

    def decode(self, selector: FieldSelector) -> Columns:
        values = {name: column for name, column in self._columns.values.items() if selector(name)}
        return dataclasses.replace(self._columns, values=values, pending=None)

    def get_positions(self, rows: ndarray) -> pa.Array:
        return pa.array(self._pending.positions, pa.string()).take(rows)

    def get_raw_text(self, row: int) -> str:
        return self._pending.records[row].decode()

    def get_records(self, rows: ndarray) -> list[dict[str, Any]]:
        return [msgspec.json.decode(self._pending.records[row]) for row in rows.tolist()]
