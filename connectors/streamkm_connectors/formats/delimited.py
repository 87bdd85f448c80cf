"""Decodes CSV and other delimited text."""

import contextlib
import itertools
import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy import ndarray

from streamkm_connectors.formats.dialect import MAX_LINES_PER_RECORD, Dialect
from streamkm_connectors.formats.numbers import AMBIGUOUS_MARK
from streamkm_connectors.formats.text import Decoder, get_data_buffer, get_line_starts
from streamkm_connectors.protocols import Columns, FieldSelector

#: The search for a repeated header uses this many of the longest field names.
_MAX_SEARCHED_NAMES = 16
#: A two-byte line prefix is rare if about this fraction of a batch, or less, has it.
_RARE_PREFIX_FRACTION = 0.05
_ASCII_LOWERCASE_BIT = 0x20
_NULL_VALUES = ["", "NA", "N/A", "n/a", "NaN", "nan", "null", "NULL", "None", "none"]
#: Two adjacent cells that may be one number, split at an unquoted thousands separator.
_SPLIT_NUMBER = re.compile(r"\D{0,2}[1-9]\d{0,2},\d{3}(\.\d+)?")


class CsvDecoder(Decoder):
    """Decodes lines in `dialect`. `decimal` overrides its decimal marks."""

    def __init__(self, dialect: Dialect, decimal: str | None) -> None:
        self.dialect = dialect
        self.decimal = decimal
        self.padding_bytes += b'"' + dialect.delimiter.encode()
        trailing_unnamed = itertools.takewhile(
            lambda pair: pair[1] == f"column{pair[0]}", reversed(list(enumerate(dialect.names)))
        )
        # A line may omit trailing unnamed columns, unless the file has no header.
        optional_count = len(list(trailing_unnamed)) if dialect.header_line_count else 0
        self._min_field_count = dialect.min_field_count or len(dialect.names) - optional_count

    def decode_bulk(self, lines: pa.Array, selector: FieldSelector) -> pa.Table:
        selected = {name: read_as for name in self.dialect.names if (read_as := selector(name))}
        if self.dialect.field_count != len(self.dialect.names) or not selected:
            raise pa.ArrowInvalid
        marks = {
            name: self.decimal or self.dialect.decimal_marks.get(name) or "."
            for name, read_as in selected.items()
            if read_as == "number"
        }
        known_marks = set(marks.values()) - {AMBIGUOUS_MARK}
        text_types = dict.fromkeys(selected, pa.string())
        table = None
        if marks and len(known_marks) <= 1:
            numeric_types = {
                name: pa.int64() if mark == AMBIGUOUS_MARK else pa.float64() for name, mark in marks.items()
            }
            try:
                table = self._read_table(lines, text_types | numeric_types, max(known_marks, default="."))
            except pa.ArrowInvalid:  # Numbers that Arrow cannot convert are read as text below.
                if self._has_wrong_field_count(lines):
                    raise
        return _trim_text_columns(self._read_table(lines, text_types, ".") if table is None else table)

    def _has_wrong_field_count(self, lines: pa.Array) -> bool:
        """Return True if the delimiter count proves that `lines` cannot be parsed, which saves a second attempt."""
        data = np.frombuffer(get_data_buffer(lines), np.uint8)
        excess = np.count_nonzero(data == ord(self.dialect.delimiter)) - len(lines) * (self.dialect.field_count - 1)
        return bool(excess < 0 or (excess > 0 and not self.dialect.has_backslash_escapes and ord('"') not in data))

    def _read_table(self, lines: pa.Array, column_types: dict[str, pa.DataType], decimal_mark: str) -> pa.Table:
        data = get_data_buffer(lines)
        escape_char = self.dialect.has_backslash_escapes and "\\"
        return pyarrow.csv.read_csv(
            data,
            pyarrow.csv.ReadOptions(column_names=self.dialect.names, use_threads=len(data) > 1 << 20),
            pyarrow.csv.ParseOptions(
                delimiter=self.dialect.delimiter, escape_char=escape_char, newlines_in_values=True
            ),
            pyarrow.csv.ConvertOptions(
                column_types=column_types,
                include_columns=list(column_types),
                null_values=_NULL_VALUES,
                decimal_point=decimal_mark,
            ),
        )

    def _parse_fields(self, line: str) -> dict[str, str]:
        """Return the cells of `line` by name, or raise `ValueError` with the reject reason."""
        cells = self.dialect.split_line(line)
        names = self.dialect.names
        reason = f"it has {len(cells)} fields, and {len(names)} were expected"
        if len(cells) > max(len(names), self.dialect.field_count) and self.dialect.delimiter == ",":
            splits = [j for j in range(len(cells) - 1) if _SPLIT_NUMBER.fullmatch(",".join(cells[j : j + 2]))]
            if len(splits) == 1 and len(cells) == len(names) + 1 and (cells[-1] or self.dialect.is_last_cell_empty):
                cells[splits[0] : splits[0] + 2] = [cells[splits[0]] + cells[splits[0] + 1]]
            elif splits:
                raise ValueError(f"{reason}; a number that contains a comma must be quoted")
        if len(cells) < self._min_field_count or any(cells[len(names) :]):
            raise ValueError(reason)
        return dict(zip(names, cells, strict=False))

    def decode_line(self, line: str, selector: FieldSelector) -> dict[str, str | None]:
        return {name: cell for name, cell in self._parse_fields(line).items() if selector(name)}

    def decode_record(self, line: str) -> dict[str, Any]:
        try:
            return self._parse_fields(line)
        except ValueError:  # Arrow accepts some stray quotes that the csv module rejects.
            return {"raw": line.rstrip("\r\n")}

    def add_metadata(self, columns: Columns) -> None:
        columns.field_names = self.dialect.names
        columns.decimal_marks = self.dialect.decimal_marks

    def find_blank_lines(self, lines: pa.Array) -> ndarray:
        """Return a mask of the `lines` that are blank or comments."""
        is_blank = super().find_blank_lines(lines)
        if self.dialect.has_comments:
            is_blank |= pc.starts_with(lines, "#").to_numpy(zero_copy_only=False)
        return is_blank

    def find_repeated_header(self, lines: pa.Array) -> tuple[int, list[str]] | None:
        """Return the index and the cells of the first of `lines` that is a header, or None."""
        if not self.dialect.header_line_count:
            return None
        names = sorted(self.dialect.names, key=len)[-_MAX_SEARCHED_NAMES:]
        rows = _find_unusual_prefixes(lines, self.dialect.names)
        pattern = rf'(?:^|[\s,;|"]|\b)(?:{"|".join(map(re.escape, names))})(?:[\s,;|"]|$)'
        counts = pc.count_substring_regex(lines.take(rows), pattern, ignore_case=True).to_numpy() if len(rows) else rows
        for row in rows[counts >= 2].tolist():
            with contextlib.suppress(ValueError):
                cells = self.dialect.split_line(lines[row].as_py().decode().removeprefix("\ufeff"))
                if self.dialect.is_header(cells) and not (self.dialect.has_comments and cells[0].startswith("#")):
                    return row, cells
        return None

    def find_subtotal_candidates(self, lines: pa.Array) -> list[int]:
        """Return the indices of the `lines` that have both a word for "total" and an empty cell."""
        delimiter = self.dialect.delimiter
        rows = _find_unusual_prefixes(lines, ["total", "subtotal", delimiter + "T", delimiter + "S", delimiter * 2])
        escaped = re.escape(delimiter)
        for pattern in (r"(?i)tota+l|sum|gesamt", rf"(^|{escaped})({escaped}|\s*$)") if len(rows) else ():
            rows = rows[pc.match_substring_regex(lines.take(rows), pattern).to_numpy(zero_copy_only=False)]
        return list(rows.tolist())

    def find_multiline_records(self, lines: pa.Array, is_final: bool) -> tuple[ndarray, list[int], int]:
        """Find the quoted values that span `lines`. An unclosed quote invalidates only the line that it is on.

        Returns a mask of the lines that continue the previous one, the indices of the lines with an unclosed quote, and
        the number of leading lines that are resolved. Unless `is_final`, the others depend on lines yet to be read.
        """
        is_continuation = np.zeros(len(lines), bool)
        unclosed_lines = list[int]()
        quote_counts = pc.count_substring(lines, '"').to_numpy()
        if self.dialect.has_backslash_escapes:
            quote_counts = quote_counts - pc.count_substring(lines, '\\"').to_numpy()
        unbalanced_lines = np.flatnonzero(quote_counts % 2).tolist()

        def count_fields(start: int, stop: int) -> int:
            try:
                return len(
                    self.dialect.split_line(get_data_buffer(lines[start:stop]).to_pybytes().decode(errors="replace"))
                )
            except ValueError:
                return 0

        valid_counts = {self.dialect.field_count, *range(self._min_field_count, len(self.dialect.names) + 1)}
        for opening, closing in zip(unbalanced_lines, [*unbalanced_lines[1:], len(lines)], strict=False):
            if is_continuation[opening] or count_fields(opening, opening + 1):
                continue
            if closing - opening < MAX_LINES_PER_RECORD and (
                closing == opening + 1 or count_fields(opening + 1, opening + 2) != self.dialect.field_count
            ):
                if closing == len(lines) and not is_final:
                    return is_continuation, unclosed_lines, opening
                if closing < len(lines) and count_fields(opening, closing + 1) in valid_counts:
                    is_continuation[opening + 1 : closing + 1] = True
                    continue
            unclosed_lines.append(opening)
        return is_continuation, unclosed_lines, len(lines)


def _trim_text_columns(table: pa.Table) -> pa.Table:
    """Strip the text columns of `table`. Raise for a quote after a space, which Arrow treats as a literal character."""
    for index, column in enumerate(table.schema):
        if pa.types.is_string(column.type):
            text = pc.utf8_trim_whitespace(table.column(index))
            if pc.any(pc.starts_with(text, '"')).as_py():
                raise pa.ArrowInvalid
            table = table.set_column(index, column.name, text)
    return table


def _find_unusual_prefixes(lines: pa.Array, words: list[str]) -> ndarray:
    """Return the indices of the `lines` whose first two bytes start one of `words`, or are rare and not numeric."""
    data, starts = get_line_starts(lines)
    starts = starts + (data[starts] == ord('"'))
    first, second = (data.take(starts + offset, mode="clip") | _ASCII_LOWERCASE_BIT for offset in (0, 1))
    prefixes = first.astype(np.intp) << 8 | second
    lowercase_bits = _ASCII_LOWERCASE_BIT << 8 | _ASCII_LOWERCASE_BIT
    word_prefixes = [int.from_bytes(word.encode()[:2]) | lowercase_bits for word in words]
    is_rare = np.bincount(prefixes)[prefixes] <= 2 + _RARE_PREFIX_FRACTION * len(lines)
    return np.flatnonzero((is_rare & ~np.isin(first, list(b"0123456789-"))) | np.isin(prefixes, word_prefixes))
