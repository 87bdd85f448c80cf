"""Reads a Parquet file as batches."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy import ndarray

from streamkm_connectors.arrow_types import is_numeric_list
from streamkm_connectors.errors import InputError
from streamkm_connectors.files.cursor import Cursor, FileReplacedError
from streamkm_connectors.files.fingerprint import compute_fingerprint
from streamkm_connectors.formats.encode import encode_json
from streamkm_connectors.formats.text import format_positions
from streamkm_connectors.protocols import Batch, Columns, FieldSelector, FieldType

_TICKS_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
_FOOTER_FINGERPRINT_BYTES = 65_536


class ParquetReader:
    """Reads `path` from `cursor`, whose `offset` counts rows and whose `head_fingerprint` covers the file's footer."""

    skipped_count = delete_count = 0

    def __init__(self, path: Path, cursor: Cursor) -> None:
        self._cursor = cursor
        with path.open("rb") as raw_file:
            raw_file.seek(max(0, path.stat().st_size - _FOOTER_FINGERPRINT_BYTES))
            fingerprint = compute_fingerprint(raw_file.read())
        if cursor.offset and cursor.head_fingerprint != fingerprint:
            raise FileReplacedError(cursor.name)
        try:
            file = pq.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False)
        except pa.ArrowException as error:
            raise InputError(f"{cursor.name} is not a complete Parquet file: {error}") from None
        cursor.head_fingerprint = fingerprint
        self.row_count = file.metadata.num_rows
        group_starts = np.cumsum([0] + [file.metadata.row_group(i).num_rows for i in range(file.num_row_groups)])
        # If every row was read, this is one past the last group.
        first_group = int(group_starts.searchsorted(cursor.offset, side="right")) - 1
        self._skip_row_count = cursor.offset - int(group_starts[first_group])
        batch_size = max(256, min(32_768, 2_000_000 // max(1, file.metadata.num_columns)))
        self._batches = file.iter_batches(batch_size, range(first_group, file.num_row_groups), use_threads=False)
        # Arrow decodes the next batch without the GIL while the current one is scored.
        self._pool = ThreadPoolExecutor(1)
        self._prefetched_batch = self._pool.submit(next, self._batches, None)
        self._unread_rows = pa.table({})
        self._partition_values = _parse_partition_values(path)

    @property
    def is_done(self) -> bool:
        return self._cursor.offset >= self.row_count

    def read(self, limit: int) -> Batch | None:
        """Return up to `limit` rows, or None at the end of the file."""
        cursor = self._cursor
        while not len(self._unread_rows) and not self.is_done:
            try:
                table = pa.table(self._prefetched_batch.result())
            except (pa.ArrowException, OSError) as error:
                raise InputError(f"{cursor.name} is corrupt after row {cursor.offset}: {error}") from None
            self._prefetched_batch = self._pool.submit(next, self._batches, None)
            for name, value in self._partition_values.items():
                if name not in table.column_names:
                    table = table.append_column(name, pa.repeat(pa.scalar(value, pa.string()), len(table)))
            self._unread_rows = table.slice(min(self._skip_row_count, len(table)))
            self._skip_row_count = max(0, self._skip_row_count - len(table))
        if not len(self._unread_rows):
            return None
        batch = TableBatch(self._unread_rows.slice(0, limit), cursor.name, cursor.offset + 1)
        self._unread_rows = self._unread_rows[limit:]
        cursor.offset += len(batch)
        return batch


def _parse_partition_values(path: Path) -> dict[str, str | None]:
    """Return the Hive partition columns in the parent directories of `path`, as in `region=west/day=5`."""
    directories = itertools.takewhile(lambda name: "=" in name, reversed(path.absolute().parent.parts))
    pairs = [map(unquote, name.split("=", 1)) for name in directories]
    return {name: None if value == "__HIVE_DEFAULT_PARTITION__" else value for name, value in reversed(pairs)}


class TableBatch(Batch):
    """The rows of `table`, whose positions start at `name:first_number`."""

    def __init__(self, table: pa.Table, name: str, first_number: int) -> None:
        self._table = table
        self._name = name
        self._first_number = first_number

    def __len__(self) -> int:
        return len(self._table)

    def decode(self, selector: FieldSelector) -> Columns:
        table = self._table
        while any(pa.types.is_struct(column.type) for column in table.schema):
            table = table.flatten()
        values = {
            name: _convert_column(column.combine_chunks(), read_as)
            for name, column in zip(table.column_names, table.columns, strict=True)
            if (read_as := selector(name))
        }
        return Columns(values, field_names=table.column_names)

    def get_positions(self, rows: ndarray) -> pa.Array:
        return format_positions(self._name, self._first_number + rows)

    def get_raw_text(self, row: int) -> str:
        return encode_json(self.get_records(np.array([row]))[0]).decode()

    def get_records(self, rows: ndarray) -> list[dict[str, Any]]:
        table = self._table.take(rows)
        columns = [_cast_temporal_to_text(column.combine_chunks()) for column in table.columns]
        return list(pa.table(columns, table.column_names).to_pylist())


def _cast_temporal_to_text(values: pa.Array) -> pa.Array:
    """Cast the temporal parts of `values` to text, because Python's `datetime` types cannot hold nanoseconds."""
    data_type = _replace_temporal_types(values.type)
    return values if data_type == values.type else values.cast(data_type)


def _replace_temporal_types(data_type: pa.DataType) -> pa.DataType:
    """Return `data_type` with each temporal type, at any depth, replaced by the string type."""
    if pa.types.is_struct(data_type):
        return pa.struct(field.with_type(_replace_temporal_types(field.type)) for field in data_type)
    if pa.types.is_map(data_type):
        return pa.map_(_replace_temporal_types(data_type.key_type), _replace_temporal_types(data_type.item_type))
    if pa.types.is_list(data_type) or pa.types.is_large_list(data_type):
        value_type = _replace_temporal_types(data_type.value_type)
        return data_type if value_type == data_type.value_type else pa.list_(value_type)
    return pa.string() if pa.types.is_temporal(data_type) else data_type


def _convert_column(values: pa.Array, read_as: FieldType) -> pa.Array:
    """Return `values` as numbers, timestamps, vectors or text. Durations become seconds."""
    if read_as == "vector" and is_numeric_list(values.type):
        return values
    types = pa.types
    if types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if types.is_duration(values.type):
        return pc.divide(values.cast(pa.int64()).cast(pa.float64(), safe=False), _TICKS_PER_SECOND[values.type.unit])
    predicates = (
        types.is_integer,
        types.is_floating,
        types.is_decimal,
        types.is_boolean,
        types.is_timestamp,
        types.is_date,
    )
    if any(predicate(values.type) for predicate in predicates):
        return values
    try:
        return values.cast(pa.string())
    except pa.ArrowException:
        cells = _cast_temporal_to_text(values).to_pylist()
        return pa.array(
            [None if cell is None else encode_json(cell).decode().strip('"') for cell in cells], pa.string()
        )
