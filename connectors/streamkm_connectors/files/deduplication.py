"""Prevents a replay from duplicating the rows that a crashed run wrote after its last snapshot."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy import ndarray

#: Uncommitted rows are forgotten after this many new rows, plus this many for each uncommitted row.
_MIN_WINDOW_ROWS = 10_000
_WINDOW_ROWS_PER_UNCOMMITTED_ROW = 10
_FIRST_FIELD = re.compile(rb'(?:"(?:[^"\\]|\\.)*"|[^,\t"])*')


@dataclass(frozen=True)
class RowIdentity:
    """How the rows of an output file are delimited and identified."""

    #: Whether a row may contain line breaks between quotes, as in CSV.
    is_quoted: bool
    #: Whether the first field identifies a row. Otherwise the entire row does.
    by_first_field: bool

    def split_rows(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        row = b""
        for line in lines:
            row += line
            if not (self.is_quoted and row.count(b'"') % 2):
                yield row
                row = b""

    def hash_row(self, row: bytes) -> int:
        first_field = _FIRST_FIELD.match(row) if self.by_first_field else None
        return int.from_bytes(hashlib.blake2b(first_field[0] if first_field else row, digest_size=8).digest())


class ReplayDeduplicator:
    """A multiset of the hashes of uncommitted rows. It is false when empty.

    The hashes are dropped once more than `remaining_row_count` new rows have been written.
    """

    def __init__(self, identity: RowIdentity, row_hashes: Iterable[int] = (), remaining_row_count: int = 0) -> None:
        self._identity = identity
        self._hash_counts = Counter(row_hashes)
        self.remaining_row_count = remaining_row_count

    def __bool__(self) -> bool:
        return bool(self._hash_counts)

    @property
    def uncommitted_row_hashes(self) -> ndarray:
        return np.fromiter(self._hash_counts.elements(), np.uint64)

    def add_file(self, path: Path, offset: int) -> None:
        """Register the rows of `path` after the byte `offset` as uncommitted."""
        with path.open("rb") as file:
            file.seek(offset)
            self._hash_counts.update(map(self._identity.hash_row, self._identity.split_rows(file)))
        self.remaining_row_count = _MIN_WINDOW_ROWS + _WINDOW_ROWS_PER_UNCOMMITTED_ROW * self._hash_counts.total()

    def drop_duplicates(self, data: bytes) -> bytes:
        """Return the encoded rows in `data` that have not been written yet."""
        new_rows = []
        for row in self._identity.split_rows(line + b"\n" for line in data.split(b"\n")[:-1]):
            row_hash = self._identity.hash_row(row)
            count = self._hash_counts.pop(row_hash, 0)
            if count > 1:
                self._hash_counts[row_hash] = count - 1
            elif not count:
                new_rows.append(row)
        self.remaining_row_count -= len(new_rows)
        if self.remaining_row_count < 0:
            self._hash_counts.clear()
        return b"".join(new_rows)
