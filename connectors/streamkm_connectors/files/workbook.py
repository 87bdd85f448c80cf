"""Converts a spreadsheet workbook to CSV."""

import csv
import io
import logging
from pathlib import Path
from typing import Any

from streamkm_connectors.errors import InputError
from streamkm_connectors.files.streams import CHUNK_BYTES, ChunkReader

log = logging.getLogger(__name__)

WORKBOOK_SUFFIXES = ".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"
_MAX_WORKBOOK_BYTES = 100 << 20
_HEADER_SEARCH_ROWS = 20


def open_workbook(path: Path) -> ChunkReader | None:
    """Return the longest sheet of `path`, and every sheet with the same header, as one CSV stream.

    Returns None if the file has a workbook's suffix but not its magic number.
    """
    from python_calamine import CalamineError, CalamineWorkbook

    with path.open("rb") as file:
        if file.read(2) not in (b"PK", b"\xd0\xcf"):
            return None
    if path.stat().st_size > _MAX_WORKBOOK_BYTES:
        raise InputError(
            f"{path} exceeds the limit of {_MAX_WORKBOOK_BYTES >> 20} MiB for a workbook; export it as CSV"
        )
    try:
        workbook = CalamineWorkbook.from_path(path)
        sheets = [sheet for sheet in map(workbook.get_sheet_by_name, workbook.sheet_names) if sheet.height]
    except CalamineError as error:
        raise InputError(f"{path} cannot be read as a workbook: {error}") from None
    rows_by_sheet = {sheet.name: sheet.to_python(skip_empty_area=False) for sheet in sheets}
    header = _find_header(max(rows_by_sheet.values(), key=len, default=[]))
    text = io.StringIO()
    for name, rows in rows_by_sheet.items():
        if _find_header(rows) != header:
            log.warning("%s: omitting the sheet %r, whose header differs from the longest sheet's", path.name, name)
            continue
        for row in rows[rows.index(header) + 1 if text.tell() else 0 :]:
            csv.writer(text).writerow(repr(cell).removesuffix(".0") if type(cell) is float else cell for cell in row)
    data = io.BytesIO(text.getvalue().encode())
    return lambda: data.read(CHUNK_BYTES) or None


def _find_header(rows: list[list[Any]]) -> list[Any]:
    """Return the first of the leading `rows` that has the most non-empty cells."""
    return max(rows[:_HEADER_SEARCH_ROWS], key=lambda row: sum(cell != "" for cell in row), default=[])
