"""Classifies CSV cells by type, to distinguish a table's records from its header and title rows."""

import enum
import re
from collections import Counter
from dataclasses import dataclass

from streamkm_connectors.formats.numbers import is_missing, parse_with_unit

_PROFILE_ROW_COUNT = 20


class CellType(enum.IntEnum):
    """`EMPTY` is false. When a column has two types equally often, the greater one is its type."""

    EMPTY = 0
    NUMBER = 1
    #: A number with a unit.
    QUANTITY = 2
    #: Other text that contains a digit, such as a date or an id.
    CODE = 3
    TEXT = 4


def classify_cell(cell: str) -> CellType:
    if is_missing(cell):
        return CellType.EMPTY
    interpretations, unit = parse_with_unit(cell)
    if interpretations:
        return CellType.QUANTITY if unit else CellType.NUMBER
    return CellType.CODE if re.search(r"\d", cell) else CellType.TEXT


@dataclass(frozen=True)
class TableProfile:
    """The cell types of a table's typical record."""

    #: The most frequent type of the non-empty cells in each column.
    column_types: list[CellType]
    #: The mean number of non-empty cells in a record.
    mean_value_count: float

    @classmethod
    def from_rows(cls, rows: list[list[str]], field_count: int) -> TableProfile:
        """Profile the `rows` that have `field_count` cells, starting in their middle to avoid titles and headers."""
        complete = [cells for cells in rows if len(cells) == field_count]
        sample = [list(map(classify_cell, cells)) for cells in complete[len(complete) // 2 :][:_PROFILE_ROW_COUNT]]
        counters = (Counter(filter(None, column)) for column in zip(*sample, strict=True))
        column_types = [
            max(counts, key=lambda cell_type: (counts[cell_type], cell_type), default=CellType.EMPTY)
            for counts in counters
        ]
        return cls(column_types, sum(bool(cell_type) for row in sample for cell_type in row) / max(1, len(sample)))

    def match_row(self, cells: list[str]) -> RowMatch:
        """Compare the types of `cells` with those of their columns."""
        pairs = [(classify_cell(cell), expected) for cell, expected in zip(cells, self.column_types, strict=False)]
        typed = [(actual, expected) for actual, expected in pairs if actual and expected and expected != CellType.TEXT]
        in_numeric_columns = [actual == expected for actual, expected in typed if expected != CellType.CODE]
        in_code_columns = [actual != CellType.TEXT for actual, expected in typed if expected == CellType.CODE]
        return RowMatch(
            number_count=in_numeric_columns.count(True),
            non_number_count=in_numeric_columns.count(False),
            code_count=in_code_columns.count(True),
            non_code_count=in_code_columns.count(False),
            is_populated=sum(bool(actual) for actual, _ in pairs) > self.mean_value_count / 2,
        )

    @property
    def is_all_text(self) -> bool:
        return set(self.column_types) <= {CellType.EMPTY, CellType.TEXT}


@dataclass(frozen=True)
class RowMatch:
    """How the non-empty cells of one row compare with a `TableProfile`."""

    #: In the numeric columns, the cells that have and do not have the column's type.
    number_count: int
    non_number_count: int
    #: In the columns of dates or ids, the cells that have and do not have a digit.
    code_count: int
    non_code_count: int
    #: Whether the row has more than half as many values as a typical record.
    is_populated: bool

    @property
    def is_record(self) -> bool:
        return (
            self.is_populated
            and self.number_count > self.non_number_count
            and self.non_code_count <= self.code_count + self.number_count // 3
        )

    @property
    def is_header_candidate(self) -> bool:
        return self.non_number_count >= self.number_count and self.non_number_count + self.non_code_count > 0
