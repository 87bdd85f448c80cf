"""Detects the rows of a CSV table that are totals or subtotals of other rows."""

import contextlib
import math
import re
from collections.abc import Callable

import pyarrow as pa
from numpy import ndarray

from streamkm_connectors.formats.cell_types import CellType, TableProfile, classify_cell
from streamkm_connectors.formats.delimited import CsvDecoder
from streamkm_connectors.formats.numbers import is_missing, parse_candidates

TOTALS_REASON = "it is a row of totals"
_TOTAL_LABEL = re.compile(
    r"\W*((grand|sub)\W?)?(tota+l\w{0,2}|sum|summ[ae]|somm[ae]|suma|gesamt\w*|razem|итого|всего|合[計计]|総計)\b",
    re.IGNORECASE,
)
#: The relative tolerance for a sum of rounded numbers.
_SUM_TOLERANCE = 1e-3


def find_total_rows(
    decoder: CsvDecoder,
    lines: pa.Array,
    line_numbers: ndarray,
    footer_indices: range,
    get_head_lines: Callable[[], list[str]],
) -> list[int]:
    """Return the indices of the `lines` that are totals. Outside `footer_indices`, a total must be labelled as one.

    `line_numbers` has each line's number in the file, and `get_head_lines` returns the file's first lines.
    """
    dialect = decoder.dialect
    total_indices: list[int] = []
    for index in sorted({*decoder.find_subtotal_candidates(lines), *footer_indices}):
        with contextlib.suppress(ValueError):
            cells = dialect.split_line(lines[index].as_py().decode())
            if not (_has_label_or_empty_cell(cells) if index in footer_indices else _has_total_label(cells)):
                continue
            first_total = next((earlier for earlier in total_indices if earlier in footer_indices), index)
            rows = dialect.parse_rows(get_head_lines()[: line_numbers[first_total] - 1])
            if _is_total(cells, [row.cells for row in rows if row.start >= dialect.header_line_count]):
                total_indices.append(index)
    return total_indices


def _has_label_or_empty_cell(cells: list[str]) -> bool:
    return not {CellType.EMPTY, CellType.TEXT}.isdisjoint(map(classify_cell, cells)) or _has_total_label(cells)


def _has_total_label(cells: list[str]) -> bool:
    return any(map(_TOTAL_LABEL.match, cells))


def _is_total(cells: list[str], records: list[list[str]]) -> bool:
    """Return whether the row `cells` is a total of a table that starts with `records`."""
    records = [
        row for row in records if len(row) == len(cells) and not (_has_total_label(row) and any(map(is_missing, row)))
    ]
    if len(records) < 2:
        return False
    column_types = TableProfile.from_rows(records, len(cells)).column_types
    cell_types = list(map(classify_cell, cells))
    complete_columns = [j for j in range(len(cells)) if not any(is_missing(row[j]) for row in records)]
    has_missing_value = any(is_missing(cells[j]) for j in complete_columns)
    unseen_cells = [cell for j, cell in enumerate(cells) if cell not in (row[j] for row in records)]
    labels = list(filter(_TOTAL_LABEL.match, unseen_cells))
    # A record of the shop "Total Wine" also has a date or other text. The row "Total March" does not.
    has_one_text_cell = sum(cell_type in (CellType.CODE, CellType.TEXT) for cell_type in cell_types) == 1
    has_clear_label = any(
        has_one_text_cell or not re.search(r"\w", _TOTAL_LABEL.sub("", label, count=1)) for label in labels
    )
    # The types of the columns in which this row, unlike every record, is empty or has text.
    violated_types = {column_types[j] for j in complete_columns if cell_types[j] in (CellType.EMPTY, CellType.TEXT)}
    violated_types &= {CellType.NUMBER, CellType.CODE}
    has_unseen_text = CellType.TEXT in map(classify_cell, unseen_cells)
    sums = [
        (_parse_number(cell), [_parse_number(row[j]) for row in records])
        for j, cell in enumerate(cells)
        if cell_types[j] == column_types[j] in (CellType.NUMBER, CellType.QUANTITY)
    ]
    sums = [(value, column) for value, column in sums if sum(map(bool, column)) > 1]
    exact_sum_count = sum(
        math.isclose(value, sum(column), rel_tol=_SUM_TOLERANCE) and value not in column for value, column in sums
    )
    exceeds_sum = any(value >= sum(column) > max(column) and min(column) >= 0 for value, column in sums)
    if has_clear_label or (labels and exact_sum_count):
        return bool(has_missing_value or exceeds_sum or exact_sum_count)
    if exact_sum_count > len(sums) / 2:
        return bool(violated_types or has_unseen_text)
    # A missing number would not suffice here, since one column can equal its sum by chance.
    if exact_sum_count and CellType.CODE in violated_types:
        return True
    return bool(violated_types and has_unseen_text and (exact_sum_count or (exceeds_sum and has_missing_value)))


def _parse_number(cell: str) -> float:
    """Return the value of `cell`, or 0 if it is not a finite number."""
    number = next(iter(parse_candidates(cell).values()), 0.0)
    return number if math.isfinite(number) else 0.0
