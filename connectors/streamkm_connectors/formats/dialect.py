"""Infers the dialect of a CSV file from its first lines: the delimiter, the header and the decimal marks."""

import contextlib
import copy
import csv
import itertools
import logging
import re
from collections import Counter
from dataclasses import dataclass

import msgspec

from streamkm_connectors.errors import InputError
from streamkm_connectors.formats.cell_types import CellType, TableProfile
from streamkm_connectors.formats.numbers import infer_column_marks, is_missing, parse_candidates
from streamkm_connectors.formats.text import MAX_RECORD_BYTES
from streamkm_connectors.protocols import MAX_FIELDS

log = logging.getLogger(__name__)
csv.field_size_limit(MAX_RECORD_BYTES)

SAMPLE_LINE_COUNT = 200
#: A quoted value may span this many lines.
MAX_LINES_PER_RECORD = 100
UNCLOSED_QUOTE_REASON = "a quote is not closed"
_MAX_HEADER_ROWS = 8
#: An irregularity, such as a short row, is part of the dialect if this fraction of the sampled records has it.
_MIN_IRREGULAR_FRACTION = 0.02
_DECIMAL_COMMA_NUMBER = re.compile(r"-?(\d+|\d{1,3}(\.\d{3})+)(,\d+)?")
_TWO_FIELDS = re.compile(r"(?!-0,)[^,]+,(?!0\d)\d+")


class Dialect(msgspec.Struct, forbid_unknown_fields=True):
    """The format of a CSV file. Snapshots store it under the encoded names."""

    delimiter: str
    names: list[str]
    #: The number of lines before the first record: any titles, and the header.
    header_line_count: int = msgspec.field(name="skip")
    decimal_marks: dict[str, str] = msgspec.field(name="marks")
    #: The number of fields in a line. It differs from the number of `names` if lines have trailing delimiters.
    field_count: int = msgspec.field(name="width")
    #: The minimum number of fields in a line, if the file omits trailing empty cells.
    min_field_count: int | None = msgspec.field(default=None, name="least")
    #: Whether a backslash escapes a quote inside a quoted value.
    has_backslash_escapes: bool = msgspec.field(default=False, name="escaped")
    #: Whether lines that start with `#` are comments.
    has_comments: bool = msgspec.field(default=False, name="comments")
    #: Whether the last cell is empty in nearly every record.
    is_last_cell_empty: bool = msgspec.field(default=False, name="ends_empty")

    def split_line(self, line: str) -> list[str]:
        return _split_line(line, self.delimiter, self.has_backslash_escapes)

    def parse_rows(self, lines: list[str]) -> list[Row]:
        return _parse_rows(lines, self.delimiter, self.has_backslash_escapes)

    def is_header(self, cells: list[str]) -> bool:
        """Return whether `cells` has most of the field names, as the second header of concatenated exports does."""
        names = {name.casefold() for name in self.names}
        match_count = len(names.intersection(map(str.casefold, cells)))
        return bool(self.header_line_count) and match_count > max(1, len(names) / 2)

    def with_header(self, header: list[str]) -> Dialect:
        """Return the dialect of the rows that follow a repeated `header`."""
        return copy.replace(self, names=_build_unique_names(header), field_count=len(header), min_field_count=None)

    def infer_decimal_marks(self, lines: list[str]) -> dict[str, str]:
        """Return the decimal mark of each column, from the file's first `lines` up to any repeated header."""
        rows = self.parse_rows(lines[self.header_line_count :])
        records = itertools.takewhile(lambda cells: not self.is_header(cells), (row.cells for row in rows))
        columns = map(list, itertools.zip_longest(*records, fillvalue=""))
        return infer_column_marks(dict(zip(self.names, columns, strict=False)), self.delimiter)


@dataclass(frozen=True)
class Row:
    """The `cells` in the lines with indices from `start` up to, but excluding, `stop`."""

    start: int
    stop: int
    cells: list[str]

    @property
    def is_comment(self) -> bool:
        return self.cells[0].startswith("#")


def _split_line(line: str, delimiter: str, has_backslash_escapes: bool) -> list[str]:
    """Return the stripped cells of `line`, or raise `ValueError` with the reject reason."""
    line = line.strip("\r\n ")
    if '" ' in line:  # The csv module accepts spaces before an opening quote, but not after a closing one.
        line = re.sub(rf'" +(?={re.escape(delimiter)})', '"', line)
    escape = "\\" if has_backslash_escapes else None
    try:
        cells = next(csv.reader([line], delimiter=delimiter, strict=True, skipinitialspace=True, escapechar=escape))
    except csv.Error:
        raise ValueError(UNCLOSED_QUOTE_REASON if '"' in line else "it contains an unquoted line break") from None
    return [cell.strip() for cell in cells]


def _parse_rows(lines: list[str], delimiter: str, has_backslash_escapes: bool) -> list[Row]:
    """Return the valid, non-empty rows in `lines`. A row may extend to the next line with unbalanced quotes."""
    quote_counts = (line.count('"') - has_backslash_escapes * line.count('\\"') for line in lines)
    closing_lines = dict(itertools.pairwise(index for index, count in enumerate(quote_counts) if count % 2))
    rows = []
    start = 0
    while start < len(lines):
        for stop in start + 1, min(closing_lines.get(start, start), start + MAX_LINES_PER_RECORD) + 1:
            with contextlib.suppress(ValueError):
                cells = _split_line("\n".join(lines[start:stop]), delimiter, has_backslash_escapes)
                rows.append(Row(start, stop, cells))
                break
        else:
            stop = start + 1
        start = stop
    return [row for row in rows if any(row.cells)]


def sniff_dialect(lines: list[str], name: str, delimiter: str | None, header_line: int | None) -> Dialect:
    """Infer the dialect from the first `lines` of the file `name`. `delimiter` and `header_line` override inference.

    The delimiter is the one that gives the most rows of equal width. The header is the row with the most names above
    the first record.
    """
    escape_options = [False, True] if any('\\"' in line for line in lines) else [False]
    candidates = {
        syntax: _parse_rows(lines, *syntax) for syntax in itertools.product(delimiter or ",;\t|", escape_options)
    }
    best = max(candidates, key=lambda syntax: _score_delimiter(candidates[syntax], syntax[0]))
    if delimiter is None:
        best = best if _score_delimiter(candidates[best], best[0]) >= 0.3 * len(candidates[best]) else (",", False)
        best = (";", False) if best[0] == "," and _is_single_decimal_comma_column(lines, name) else best
    rows = candidates[best]
    field_count = _find_modal_field_count(rows)[0]
    if field_count > MAX_FIELDS:
        raise InputError(f"{name} has {field_count:,} fields, more than the limit of {MAX_FIELDS:,}")
    profile = TableProfile.from_rows([row.cells for row in rows], field_count)
    if header_line is None:
        header = _find_header(rows, profile, name)
    elif (header := next((row for row in rows if row.start == header_line - 1), None)) is None and header_line:
        raise InputError(
            f"--header-line: line {header_line} of {name} is empty, or not among its first {SAMPLE_LINE_COUNT} lines"
        )
    dialect = Dialect(
        best[0], _build_unique_names([""] * field_count), 0, {}, field_count, has_backslash_escapes=best[1]
    )
    if header is not None:
        _apply_header(dialect, header, rows, profile)
    dialect.decimal_marks = dialect.infer_decimal_marks(lines)
    return dialect


def _find_modal_field_count(rows: list[Row]) -> tuple[int, int]:
    """Return the most frequent field count in `rows`, and its frequency. Comments count only if no other row exists."""
    counts = Counter(len(row.cells) for row in rows if not row.is_comment) or Counter(len(row.cells) for row in rows)
    return max(counts.items(), key=lambda pair: pair[::-1], default=(1, 0))


def _score_delimiter(rows: list[Row], delimiter: str) -> float:
    field_count, row_count = _find_modal_field_count(rows)
    # A comma may be a decimal mark, so another delimiter wins with a similar row count.
    return 0 if field_count < 2 else row_count * (0.7 if delimiter == "," else 1)


def _apply_header(dialect: Dialect, header: Row, rows: list[Row], profile: TableProfile) -> None:
    """Set the attributes of `dialect` that depend on `header`. Rows of units or types below it are skipped too."""
    below = [row for row in rows if row.start > header.start]
    subheaders = list(itertools.takewhile(lambda row: _is_subheader(row, profile), below[:_MAX_HEADER_ROWS]))
    if len(subheaders) == len(below):
        subheaders = []
    records = below[len(subheaders) :]
    cells = _get_header_cells(header, dialect.field_count)
    first_cells = [row.cells[0] for row in records]
    lacks_name = len(cells) == dialect.field_count - 1 and all(row.cells[-1] for row in records[:_MAX_HEADER_ROWS])
    if lacks_name and len(set(first_cells)) == len(first_cells) and _is_first_column_unnamed(cells, profile):
        cells = ["", *cells]
    dialect.names = _build_unique_names(cells)
    dialect.header_line_count = [header, *subheaders][-1].stop
    has_leading_comments = any(row.is_comment for row in rows if row.start < dialect.header_line_count)
    dialect.has_comments = has_leading_comments and not any(
        row.is_comment and profile.match_row(row.cells).is_record for row in records
    )
    short_lengths = [
        len(row.cells) for row in records if len(row.cells) < len(cells) and profile.match_row(row.cells).is_record
    ]
    has_trailing_empty_cells = any(len(row.cells) == len(cells) and not row.cells[-1] for row in records)
    if len(short_lengths) >= max(2, _MIN_IRREGULAR_FRACTION * len(records)) and not has_trailing_empty_cells:
        dialect.min_field_count = min(short_lengths)
    empty_last_count = sum(not row.cells[-1] for row in records)
    dialect.is_last_cell_empty = empty_last_count > (1 - _MIN_IRREGULAR_FRACTION) * len(records)


def _is_subheader(row: Row, profile: TableProfile) -> bool:
    match = profile.match_row(row.cells)
    return match.is_header_candidate and not match.number_count and not match.code_count


def _is_first_column_unnamed(cells: list[str], profile: TableProfile) -> bool:
    """Return whether the header `cells` lacks the name of R's row names, and not that of a last column of notes."""
    types = profile.column_types
    return not (types[-1] == CellType.TEXT and types[0] == CellType.CODE and len(cells) > 1)


def _get_header_cells(row: Row, field_count: int) -> list[str]:
    """Return the cells of `row`, without a leading directive such as `#fields`."""
    return row.cells[1:] if row.is_comment and len(row.cells) == field_count + 1 else row.cells


def _is_single_decimal_comma_column(lines: list[str], name: str) -> bool:
    """Return whether `lines` is one named column of numbers such as `12,5`.

    Raises `InputError` if every line could also be two integers.
    """
    first_line, *other_lines = [line.strip() for line in lines if line.strip()] or [""]
    values = [line for line in other_lines if not is_missing(line)]
    has_single_name = "," not in first_line and not parse_candidates(first_line)
    if not (has_single_name and "," in "".join(values) and all(map(_DECIMAL_COMMA_NUMBER.fullmatch, values))):
        return False
    if all(map(_TWO_FIELDS.fullmatch, values)):
        raise InputError(
            f"{name} may be one column with decimal commas or two columns under a title, as in {values[0]!r};"
            " pass --delimiter ';' for one column, or --delimiter , for two"
        )
    return True


def _find_header(rows: list[Row], profile: TableProfile, name: str) -> Row | None:
    """Return the highest-ranked of the `rows` above the first record. A tie in the file `name` logs a warning."""
    field_count = len(profile.column_types)
    ranks: dict[int, tuple[int, ...]] = {}
    blank_line_count = 0
    for index, row in enumerate(rows):
        blank_line_count += row.start - (rows[index - 1].stop if index else 0)
        cells = _get_header_cells(row, field_count)
        match = profile.match_row(cells)
        has_numeric_names = not ranks and _is_name_sequence(
            [cell for cell in cells if cell.isdecimal()], match.number_count
        )
        if len(cells) >= min(field_count, 2) and match.is_record and not has_numeric_names:
            break
        name_count = len(list(filter(None, cells)))
        if len(cells) > field_count / 2 and (has_numeric_names or match.is_header_candidate or profile.is_all_text):
            is_too_wide = len(cells) > field_count and all(
                len(later.cells) != len(cells) for later in rows[index + 1 :]
            )
            has_plausible_width = field_count / 2 < name_count and not (is_too_wide and name_count > field_count)
            score = name_count - 2 * match.number_count * (not has_numeric_names)
            # Among rows of equal score, one above a blank line is the less likely header.
            ranks[index] = has_plausible_width, not row.is_comment, score, cells != row.cells, blank_line_count
    best = [rows[index] for index, rank in ranks.items() if rank == max(ranks.values())]
    if len(best) > 1 and best[0].cells != best[1].cells and not (best[0].is_comment or profile.is_all_text):
        first, second = (row.start + 1 for row in best[:2])
        log.warning("%s: using line %d as the header; if it is line %d, pass --header-line", name, first, second)
    return best[0] if best else None


def _is_name_sequence(cells: list[str], min_count: int) -> bool:
    """Return whether `cells` has at least `min_count` consecutive years, or column numbers from 0 as pandas writes."""
    first = int(cells[0]) if len(cells) >= max(3, min_count) else -1
    return (first == 0 or 1900 < first < 2100) and cells == [str(first + j) for j in range(len(cells))]


def _build_unique_names(cells: list[str]) -> list[str]:
    """Return field names for the header `cells`. An empty cell becomes `columnN`, and a duplicate gets a suffix."""
    names: dict[str, None] = {}
    duplicate_counts: Counter[str] = Counter()
    for j, cell in enumerate(cells):
        name = base_name = re.sub(r"\s*[\r\n]\s*", " ", cell.removeprefix("# ") if j == 0 else cell) or f"column{j}"
        while name in names:
            duplicate_counts[base_name] += 1
            name = f"{base_name}_{1 + duplicate_counts[base_name]}"
        names[name] = None
    return list(names)
