"""Sources for a path, a glob pattern, a named pipe or standard input."""

import logging
import sys
import time
from pathlib import Path
from typing import Any

from streamkm_connectors.errors import InputError
from streamkm_connectors.files.cursor import Cursor, FileReplacedError, get_signature
from streamkm_connectors.files.discovery import FileDiscovery, find_matching_paths
from streamkm_connectors.files.open_file import OpenFile, has_json_suffix, is_idle
from streamkm_connectors.files.streams import open_pipe
from streamkm_connectors.files.text_options import TextOptions
from streamkm_connectors.files.text_reader import TextReader
from streamkm_connectors.protocols import Batch, Source

log = logging.getLogger(__name__)

_POLL_INTERVAL_SECONDS = 0.05
#: The interval between scans for new files. It is extended so that scanning takes at most a tenth of the time.
_MIN_SCAN_INTERVAL_SECONDS = 0.25
#: The number of followed files that stay open. Appends to the others are detected by the next scan.
_MAX_OPEN_FILES = 64


def open_file_source(
    pattern: str, saved: dict[str, Any], options: TextOptions, follow: bool = False, may_defer_last_line: bool = False
) -> Source:
    """Return a `PipeSource` if `pattern` is `-` or names a pipe, and otherwise a `FileSource` with these arguments."""
    paths = find_matching_paths(pattern, required=not (follow and saved.get("files")))
    if pattern == "-" or (len(paths) == 1 and not paths[0].is_file()):
        return PipeSource(paths[0] if paths else None, options)
    return FileSource(pattern, saved, options, follow, may_defer_last_line)


class PipeSource(Source):
    """The named pipe at `path`, or standard input if `path` is None. It cannot be replayed."""

    acknowledges_on_commit = False

    def __init__(self, path: Path | None, options: TextOptions) -> None:
        self._file = None if path is None else path.open("rb")
        read_chunk = open_pipe((self._file or sys.stdin).fileno(), 2 * _POLL_INTERVAL_SECONDS)
        self._cursor = Cursor("stdin" if path is None else path.name)
        self._reader = TextReader(read_chunk, self._cursor, options, None if path is None else has_json_suffix(path))

    def read(self, limit: int) -> Batch | None:
        previous_skipped_count = self._reader.skipped_count
        batch = self._reader.read(limit)
        self.skipped_count += self._reader.skipped_count - previous_skipped_count
        self.delete_count = self._reader.delete_count
        self.exhausted = batch is None and self._reader.is_done
        return batch

    def position(self) -> dict[str, Any]:
        return {"pipe": self._cursor.offset}

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


class FileSource(Source):
    """Reads the files that match `pattern` in name order, from the position `saved`.

    If `follow` is true, it then reads new files, and appends to any file. If `may_defer_last_line` is true, a later run
    will resume the source, so a last line that may be incomplete is left for that run.
    """

    acknowledges_on_commit = False

    def __init__(
        self,
        pattern: str,
        saved: dict[str, Any],
        options: TextOptions,
        follow: bool = False,
        may_defer_last_line: bool = False,
    ) -> None:
        self.live = follow
        self.has_backlog = not follow
        self._options = options
        self._may_defer_last_line = may_defer_last_line
        self._discovery = FileDiscovery(pattern, saved.get("files", {}), options)
        #: Both lists are in read order.
        self._open_files: list[OpenFile] = []
        self._queued_cursors = self._discovery.scan()
        self._next_scan_time = time.monotonic() + _MIN_SCAN_INTERVAL_SECONDS
        self._total_size = self._queued_size = sum(map(self._get_file_size, self._queued_cursors))
        self._check_missing_files()
        self.exhausted = not (follow or self._queued_cursors)

    def _get_file_size(self, cursor: Cursor) -> int:
        path = self._discovery.paths[cursor]
        return path.stat().st_size if path.exists() else 0

    def _check_missing_files(self) -> None:
        """Detect replaced files, and set `replays`: a missing file may have had records after the snapshot."""
        paths = self._discovery.paths
        latest_cursors = {cursor.original_path: cursor for cursor in paths if cursor.offset}
        missing_cursors = [cursor for cursor in latest_cursors.values() if cursor in self._discovery.missing_cursors]
        new_paths = {paths[cursor] for cursor in self._queued_cursors if not cursor.offset}
        for cursor in missing_cursors:
            if paths[cursor] in new_paths and not self.live:
                raise FileReplacedError(cursor.name)
            if paths[cursor] in new_paths:
                log.warning("%s was replaced since the last run; reading the new file from its start", cursor.name)
        self.is_replayable = all(cursor.eof_signature and paths[cursor] not in new_paths for cursor in missing_cursors)

    def read(self, limit: int) -> Batch | None:
        for file in list(self._open_files):
            batch = self._read_file(file, limit)
            if batch is not None or (file in self._open_files and not file.is_at_end):
                return batch
        if self.live and time.monotonic() > self._next_scan_time and not self._queued_cursors:
            self._scan_files()
        if self._queued_cursors:
            self._open_next_file()
        elif self.live:
            time.sleep(_POLL_INTERVAL_SECONDS)
        else:
            self.exhausted = True
        return None

    def _read_file(self, file: OpenFile, limit: int) -> Batch | None:
        reader = file.reader
        previous_skipped_count, previous_delete_count = reader.skipped_count, reader.delete_count
        batch = file.read(limit)
        self.skipped_count += reader.skipped_count - previous_skipped_count
        self.delete_count += reader.delete_count - previous_delete_count
        if batch is None and file.is_at_end and file.follow and self._is_superseded(file):
            file.follow = False  # The next read then returns an unterminated last line.
        elif batch is None and (reader.is_done or file.is_truncated):
            self._finish_file(file)
        return batch

    def _is_superseded(self, file: OpenFile) -> bool:
        """Return whether `file` is idle and a later file exists."""
        return is_idle(file.stat) and bool(file is not self._open_files[-1] or self._queued_cursors)

    def _finish_file(self, file: OpenFile) -> None:
        self._open_files.remove(file)
        file.finish()
        self._next_scan_time = 0.0
        if file.cursor.has_deferred_line and not self.live:
            log.warning(
                "%s:%d has no line break and may be incomplete; the next run will read it",
                file.cursor.name,
                file.cursor.line_number,
            )

    def _scan_files(self) -> None:
        start_time = time.monotonic()
        open_cursors = {file.cursor for file in self._open_files}
        self._queued_cursors = [cursor for cursor in self._discovery.scan(open_cursors) if cursor not in open_cursors]
        self._next_scan_time = start_time + max(_MIN_SCAN_INTERVAL_SECONDS, 10 * (time.monotonic() - start_time))

    def _open_next_file(self) -> None:
        cursor = self._queued_cursors.pop(0)
        path = self._discovery.paths[cursor]
        self._queued_size -= self._get_file_size(cursor)
        if len(self._open_files) >= _MAX_OPEN_FILES:
            self._finish_file(self._open_files[0])
        try:
            file = OpenFile(path, cursor, self._options, self.live, self._may_defer_last_line and not self.live)
        except FileReplacedError as error:
            if error.is_prefix and str(path) != cursor.original_path:  # It is a copy of a part that was already read.
                cursor.eof_signature = get_signature(path.stat())
            elif not self.live:
                raise
        except FileNotFoundError, InputError:
            # A followed file may be in the middle of a rename or a write. The next scan retries it.
            if not self.live or (path.exists() and is_idle(path.stat())):
                raise
        else:
            if self.live and file.stat.st_ino != cursor.inode:
                file.close()
            else:
                self._open_files.append(file)

    def position(self) -> dict[str, Any]:
        return {"files": self._discovery.get_state()}

    def get_progress(self) -> float | None:
        if self.live:
            return None
        return 1 - (self._queued_size + sum(file.unread_size for file in self._open_files)) / (self._total_size or 1)

    def close(self) -> None:
        for file in self._open_files:
            file.close()
