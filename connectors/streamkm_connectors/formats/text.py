"""The decoding that CSV and JSON share: lines are decoded in bulk, and individually only near an invalid one."""

import abc
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy import ndarray

from streamkm_connectors.arrow_types import is_numeric_list
from streamkm_connectors.formats.numbers import cast_to_string
from streamkm_connectors.protocols import Batch, Columns, FieldSelector

MAX_RECORD_BYTES = 4 << 20
TOO_LONG_REASON = f"it is longer than the limit of {MAX_RECORD_BYTES >> 20} MiB"
NOT_UTF8_REASON = "it is not UTF-8 text; if the file has another encoding, pass --encoding"
#: Lines that fail in bulk are bisected until at most this many remain, and are then decoded individually.
_MAX_INDIVIDUAL_LINES = 48


def get_data_buffer(lines: pa.Array) -> pa.Buffer:
    """Return the concatenated bytes of the binary array `lines`, without a copy."""
    offsets = np.frombuffer(lines.buffers()[1], np.int32)
    start = offsets[lines.offset]
    stop = offsets[lines.offset + len(lines)]
    return lines.buffers()[2].slice(start, stop - start)


def get_line_starts(lines: pa.Array) -> tuple[ndarray, ndarray]:
    """Return the data buffer of the binary array `lines` as bytes, and the offset of each line in it."""
    starts = np.frombuffer(lines.buffers()[1], np.int32)[lines.offset :][: len(lines)]
    return np.frombuffer(lines.buffers()[2], np.uint8), starts


class Decoder(abc.ABC):
    """Decodes lines of one text format. A `selector` returns how a field is read, or None if it is not needed."""

    #: A line that consists of these bytes is blank.
    padding_bytes = b" \t\n\f\r"

    def find_blank_lines(self, lines: pa.Array) -> ndarray:
        """Return a mask of the blank `lines`. The first byte rules out nearly all others."""
        data, starts = get_line_starts(lines)
        is_blank = np.isin(data[starts], list(self.padding_bytes))
        if is_blank.any():
            pattern = "^[" + "".join(rf"\x{byte:02x}" for byte in self.padding_bytes) + "]*$"
            matches = pc.match_substring_regex(lines.filter(is_blank), pattern)
            is_blank[is_blank] = matches.to_numpy(zero_copy_only=False)
        return is_blank

    def decode(self, lines: pa.Array, selector: FieldSelector) -> Columns:
        """Return the selected fields of `lines`, a binary array whose items each end in a line break."""
        try:
            lines.cast(pa.string())  # Validates the UTF-8.
            table = self.decode_bulk(lines, selector)
            if table.num_rows == len(lines):
                return Columns(dict(zip(table.column_names, _get_contiguous_columns(table), strict=False)))
        except pa.ArrowException:
            pass
        if len(lines) > _MAX_INDIVIDUAL_LINES:
            middle = len(lines) // 2
            first, second = self.decode(lines[:middle], selector), self.decode(lines[middle:], selector)
            return _concatenate_columns(first, middle, second, len(lines) - middle)
        rows = []
        errors = {}
        for index, line in enumerate(lines.to_pylist()):
            try:
                rows.append(self.decode_line(line.decode(), selector))
            except ValueError as error:
                errors[index] = NOT_UTF8_REASON if isinstance(error, UnicodeError) else str(error)
                rows.append({})
        names = dict.fromkeys(name for row in rows for name in row)
        return Columns({name: pa.array([row.get(name) for row in rows], pa.string()) for name in names}, errors)

    @abc.abstractmethod
    def decode_bulk(self, lines: pa.Array, selector: FieldSelector) -> pa.Table:
        """Return the selected fields of all `lines`. Raise an Arrow error if any line needs `decode_line`."""

    @abc.abstractmethod
    def decode_line(self, line: str, selector: FieldSelector) -> dict[str, str | None]:
        """Return the selected fields of `line` as text, or raise `ValueError` with the reject reason."""

    @abc.abstractmethod
    def decode_record(self, line: str) -> dict[str, Any]:
        """Return all fields of `line`, or its text under the key `raw` if it cannot be parsed."""

    @abc.abstractmethod
    def add_metadata(self, columns: Columns) -> None:
        """Set the field names, decimal marks and other properties of the source on `columns`."""


def _get_contiguous_columns(table: pa.Table) -> list[pa.Array]:
    return list(table.combine_chunks().to_batches()[0].columns) if len(table) else []


def _concatenate_columns(first: Columns, first_count: int, second: Columns, second_count: int) -> Columns:
    """Concatenate two results of `first_count` and `second_count` rows. A field of two types becomes text."""
    values = {}
    for name in first.values | second.values:
        head = first.values[name] if name in first.values else pa.nulls(first_count, second.values[name].type)
        tail = second.values[name] if name in second.values else pa.nulls(second_count, head.type)
        parts = [head, tail] if head.type == tail.type else [format_unambiguously(head), format_unambiguously(tail)]
        values[name] = pa.concat_arrays(parts)
    return Columns(values, first.errors | {first_count + row: reason for row, reason in second.errors.items()})


def format_unambiguously(values: pa.Array) -> pa.Array:
    """Return `values` as text. A float with three decimals gets a fourth, so that 1.234 cannot be read as 1234."""
    if is_numeric_list(values.type):
        encoded = [None if value is None else msgspec.json.encode(value) for value in values.to_pylist()]
        return pa.array(encoded, pa.string())
    text = cast_to_string(values)
    return pc.replace_substring_regex(text, r"(\.\d{3})$", r"\10") if pa.types.is_floating(values.type) else text


class TextBatch(Batch):
    """A batch with one record in each of `lines`.

    `get_positions` and `get_message_keys` take row indices. `errors` has the reject reasons of the lines that are
    already known to be invalid, by row index.
    """

    def __init__(
        self,
        lines: pa.Array,
        decoder: Decoder,
        get_positions: Callable[[ndarray], pa.Array],
        errors: dict[int, str],
        generation: str,
        get_message_keys: Callable[[ndarray], list[bytes | None]] | None = None,
    ) -> None:
        self.lines = lines
        self.decoder = decoder
        self.errors = errors
        self.generation = generation
        self._get_positions = get_positions
        self._get_message_keys = get_message_keys

    def __len__(self) -> int:
        return len(self.lines)

    def decode(self, selector: FieldSelector) -> Columns:
        if not self.errors:
            columns = self.decoder.decode(self.lines, selector)
        else:
            all_rows = np.arange(len(self))
            valid_rows = np.delete(all_rows, list(self.errors))
            decoded = self.decoder.decode(self.lines.take(valid_rows), selector) if len(valid_rows) else Columns({})
            indices = pa.array(valid_rows.searchsorted(all_rows), mask=~np.isin(all_rows, valid_rows))
            errors = self.errors | {int(valid_rows[row]): reason for row, reason in decoded.errors.items()}
            columns = Columns({name: values.take(indices) for name, values in decoded.values.items()}, errors)
        self.decoder.add_metadata(columns)
        return columns

    def get_positions(self, rows: ndarray) -> pa.Array:
        return self._get_positions(rows)

    def get_message_keys(self, rows: ndarray) -> list[bytes | None]:
        return self._get_message_keys(rows) if self._get_message_keys else super().get_message_keys(rows)

    def get_raw_text(self, row: int) -> str:
        return str(self.lines[row].as_py().rstrip(b"\r\n").decode(errors="backslashreplace"))

    def get_records(self, rows: ndarray) -> list[dict[str, Any]]:
        return [self.decoder.decode_record(line.decode()) for line in self.lines.take(rows).to_pylist()]


def format_positions(prefix: str | pa.Array, numbers: ndarray) -> pa.Array:
    """Return the position `prefix:number` for each of `numbers`."""
    return pc.binary_join_element_wise(prefix, pa.array(numbers).cast(pa.string()), ":")
