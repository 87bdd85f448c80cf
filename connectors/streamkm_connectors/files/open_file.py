"""An input file that is open for reading."""

import os
import time
from pathlib import Path

from streamkm_connectors.files.cursor import Cursor, get_signature
from streamkm_connectors.files.parquet import ParquetReader
from streamkm_connectors.files.streams import CHUNK_BYTES, COMPRESSION_BY_SUFFIX, open_compressed
from streamkm_connectors.files.text_options import TextOptions
from streamkm_connectors.files.text_reader import TextReader
from streamkm_connectors.files.workbook import WORKBOOK_SUFFIXES, open_workbook
from streamkm_connectors.protocols import Batch

#: A file that has not been modified for this long is assumed not to be in the middle of a write.
_IDLE_SECONDS = 60
_OVERLAP_BYTES = 1024
_IS_JSON_BY_SUFFIX = {".json": True, ".jsonl": True, ".ndjson": True, ".csv": False, ".tsv": False}


def has_json_suffix(path: Path) -> bool | None:
    """Return True if a suffix of `path` names JSON, False if it names CSV, and None if none names a text format."""
    suffixes = (suffix.lower() for suffix in reversed(path.suffixes))
    return next((_IS_JSON_BY_SUFFIX[suffix] for suffix in suffixes if suffix in _IS_JSON_BY_SUFFIX), None)


def is_idle(stat: os.stat_result) -> bool:
    """Return whether the file that `stat` describes has not been modified recently."""
    return time.time() - stat.st_mtime > _IDLE_SECONDS


class OpenFile:
    """The file at `path`, positioned at `cursor`. Raises `FileReplacedError` if its content does not match `cursor`.

    If `follow` is true, the end of the file is not the end of the stream. If `may_defer_last_line` is true, a later run
    can read an unterminated last line.
    """

    def __init__(
        self, path: Path, cursor: Cursor, options: TextOptions, follow: bool, may_defer_last_line: bool
    ) -> None:
        self.cursor = cursor
        self.follow = follow
        #: Whether the file was truncated while open, even if it has since grown past the read offset.
        self.is_truncated = False
        self._file = path.open("rb")
        self._read_offset = 0
        self._overlap = b""
        self._is_drained = False
        self._signature = get_signature(self.stat)
        try:
            self.reader = self._build_reader(path, options, may_defer_last_line)
        except BaseException:
            self.close()
            raise

    def _build_reader(self, path: Path, options: TextOptions, may_defer_last_line: bool) -> TextReader | ParquetReader:
        suffix = path.suffix.lower()
        if suffix == ".parquet" or os.pread(self._file.fileno(), 5, 0) == b"PAR1\x15":
            return ParquetReader(path, self.cursor)
        workbook = open_workbook(path) if suffix in WORKBOOK_SUFFIXES else None
        is_plain_text = suffix not in COMPRESSION_BY_SUFFIX and workbook is None
        if workbook is not None:
            options = TextOptions(",", header_line=options.header_line)
        read_chunk = workbook or (self._read_chunk if is_plain_text else open_compressed(self._file, path))
        may_be_growing = is_plain_text and not is_idle(self.stat) and self.cursor.eof_signature != self._signature
        reader = TextReader(
            read_chunk, self.cursor, options, has_json_suffix(path), may_defer_last_line and may_be_growing
        )
        if self.cursor.offset:
            reader.resume(self._seek if is_plain_text else None)
        return reader

    @property
    def stat(self) -> os.stat_result:
        return os.fstat(self._file.fileno())

    @property
    def unread_size(self) -> float:
        """The approximate number of bytes that remain."""
        if isinstance(self.reader, ParquetReader):
            return self.stat.st_size * (1 - self.cursor.offset / (self.reader.row_count or 1))
        return max(0, self.stat.st_size - (self._read_offset or (0 if self._file.closed else self._file.tell())))

    @property
    def is_at_end(self) -> bool:
        """Whether the last `read` that returned None did so because no bytes were available."""
        return self.reader.is_done or (self._is_drained and (self.follow or self.is_truncated))

    def _seek(self, offset: int) -> None:
        self._read_offset = offset
        self._overlap = b""

    def _read_chunk(self) -> bytes | None:
        """Return the next chunk. Each read overlaps the previous one, which detects a truncation between the two."""
        stat = self.stat
        size = min(CHUNK_BYTES, max(0, stat.st_size - self._read_offset))
        data = os.pread(self._file.fileno(), len(self._overlap) + size, self._read_offset - len(self._overlap))
        self.is_truncated |= not data.startswith(self._overlap)
        chunk = b"" if self.is_truncated else data[len(self._overlap) :]
        self._is_drained = not chunk
        if not chunk:
            self._signature = get_signature(stat)
            return b"" if self.follow or self.is_truncated else None
        self._read_offset += len(chunk)
        self._overlap = data[-_OVERLAP_BYTES:]
        return chunk

    def read(self, limit: int) -> Batch | None:
        return self.reader.read(limit)

    def finish(self) -> None:
        """Record in the cursor that the file was read to its end, and close it."""
        self.cursor.eof_signature = None if self.is_truncated else self._signature
        self.cursor.has_deferred_line = isinstance(self.reader, TextReader) and self.reader.has_only_partial_line
        self.close()

    def close(self) -> None:
        self._file.close()
