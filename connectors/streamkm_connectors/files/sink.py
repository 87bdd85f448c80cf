"""Sinks for text files and standard output. A file is append-only, and may be rotated at any time."""

import contextlib
import fcntl
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from streamkm_connectors.errors import InputError, StreamKMError
from streamkm_connectors.files.deduplication import ReplayDeduplicator, RowIdentity
from streamkm_connectors.files.durability import sync_directory
from streamkm_connectors.files.fingerprint import compute_fingerprint
from streamkm_connectors.files.rotation import find_rotated_files
from streamkm_connectors.files.streams import COMPRESSION_BY_SUFFIX
from streamkm_connectors.formats.encode import Rows, encode_json_lines
from streamkm_connectors.protocols import Sink

_FINGERPRINT_BYTES = 256
_SCAN_BLOCK_BYTES = 1 << 16
#: A replica deduplicates against this many bytes at the end of the file.
_REPLICA_LOOKBACK_BYTES = 1 << 24


@dataclass(frozen=True)
class ResumeOptions:
    """How a sink treats an existing output file."""

    #: The result of the sink's `flush` in the last snapshot.
    saved: Any = None
    overwrite: bool = False
    #: Whether the source will replay every record that it returned after that snapshot.
    is_replayable: bool = False
    #: Whether the run writes no snapshots, and appends to the output of any earlier run.
    is_replica: bool = False


def open_locked(path: Path, name: object) -> BinaryIO:
    """Open `path` for appending, with an exclusive lock. `name` is the output's name in the error message."""
    file = path.open("a+b", buffering=0)
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise InputError(f"another run is writing to {name}; use a separate file for each run") from None
    sync_directory(path.parent)
    return file


def write_all(file: BinaryIO, data: bytes, name: object) -> None:
    """Write `data` to `file` unbuffered, retrying partial writes. `name` is the output's name in the error message."""
    remaining = memoryview(data)
    try:
        while remaining:
            remaining = remaining[os.write(file.fileno(), remaining) :]
    except BrokenPipeError:
        raise
    except OSError as error:
        raise StreamKMError(f"cannot write to {name}: {error.strerror}") from None


def build_conflict_error(path: Path, saved: Any) -> InputError:
    """Return the error for an existing file at `path` that the sink state `saved` does not describe."""
    if saved is None:
        return InputError(f"{path} already exists; remove it, specify another file, or pass --overwrite")
    return InputError(f"{path} is not as the last run left it; move it, or pass --overwrite")


class StreamSink(Sink):
    """Writes JSON Lines to standard output, a pipe or a device."""

    def __init__(self, name: str, file: BinaryIO) -> None:
        self.name = name
        self.file = file

    def write(self, rows: Rows) -> None:
        write_all(self.file, encode_json_lines(rows), self.name)


@dataclass(frozen=True)
class OutputFormat:
    """How rows are written to a text file."""

    encode: Callable[[Rows], bytes]
    #: Written with the first rows, so that a run that fails early leaves an empty file.
    header: bytes
    #: The bytes that every file in this format starts with.
    prefix: bytes
    #: None if a replayed row cannot be distinguished from a new one.
    row_identity: RowIdentity | None


class FileSink(Sink):
    """Appends rows to the text file at `path`, except those that a crashed run has already written."""

    def __init__(self, path: Path, output_format: OutputFormat, resumption: ResumeOptions) -> None:
        self.path = path
        self._format = output_format
        self._file = open_locked(path, path)
        self._deduplicator = ReplayDeduplicator(output_format.row_identity or RowIdentity(False, False))
        #: While a replay reproduces the file's uncommitted bytes exactly, the offset that it has reached.
        self._replay_offset: int | None = None
        #: The state of the file when that replay began.
        self._replay_end_state: dict[str, Any] = {}
        try:
            self._resume_file(resumption)
        except BaseException:
            self._file.close()
            raise

    @property
    def _size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def _read_bytes(self, offset: int, size: int) -> bytes:
        return os.pread(self._file.fileno(), size, offset)

    def _resume_file(self, resumption: ResumeOptions) -> None:
        saved = resumption.saved
        is_same_file = saved is not None and _matches_state(self.path, saved)
        is_same_format = self._format.prefix.startswith(self._read_bytes(0, len(self._format.prefix)))
        if self._size and not (is_same_format and (is_same_file or resumption.is_replica)):
            if resumption.overwrite:
                self._file.truncate(0)
            elif saved is None or not is_same_format:
                raise build_conflict_error(self.path, saved)
        self._truncate_partial_row()
        if self._format.row_identity is None:
            return
        if resumption.is_replica:
            self._deduplicator.add_file(self.path, max(0, self._size - _REPLICA_LOOKBACK_BYTES))
        elif saved is not None:
            self._find_uncommitted_rows(saved, is_same_file)

    def _truncate_partial_row(self) -> None:
        """Remove the bytes after the last line break, which a crash in the middle of a write leaves."""
        stop = self._size
        while stop:
            start = max(0, stop - _SCAN_BLOCK_BYTES)
            index = self._read_bytes(start, stop - start).rfind(b"\n")
            stop = start + index + 1
            if index >= 0:
                break
        if stop < self._size:
            self._file.truncate(stop)

    def _find_uncommitted_rows(self, saved: dict[str, Any], is_same_file: bool) -> None:
        """Register the rows that were written after the state `saved`, in this file and in its rotations."""
        assert self._format.row_identity is not None
        self._deduplicator = ReplayDeduplicator(
            self._format.row_identity, map(int, saved.get("awaited", ())), saved.get("patience", 0)
        )
        for path in find_rotated_files(self.path) if not (is_same_file and saved["length"]) else ():
            if path.suffix not in COMPRESSION_BY_SUFFIX and path.stat().st_mtime >= saved["time"]:
                self._deduplicator.add_file(path, saved["length"] if _matches_state(path, saved) else 0)
        committed_size = saved["length"] if is_same_file else 0
        if self._deduplicator:
            self._deduplicator.add_file(self.path, committed_size)
        elif committed_size < self._size:
            self._replay_offset = committed_size
            self._replay_end_state = self._get_state(self._size)

    def _handle_rotation(self) -> None:
        """After a copy and truncation, register the copy's unreplayed rows. After a rename, reopen `path`."""
        if self._replay_offset is not None and self._size < self._replay_end_state["length"]:
            for path in find_rotated_files(self.path):
                if _matches_state(path, self._replay_end_state):
                    self._deduplicator.add_file(path, self._replay_offset)
            self._replay_offset = None
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(self.path.stat(), os.fstat(self._file.fileno())):
                return
        self._switch_to_row_hashes()
        os.fsync(self._file.fileno())
        self._file.close()
        self._file = open_locked(self.path, self.path)

    def _switch_to_row_hashes(self) -> None:
        """Stop comparing the replay byte by byte, and deduplicate the remaining uncommitted rows by hash."""
        if self._replay_offset is not None:
            self._deduplicator.add_file(Path(f"/dev/fd/{self._file.fileno()}"), self._replay_offset)
            self._replay_offset = None

    def write(self, rows: Rows) -> None:
        self._append_bytes(self._format.encode(rows))

    def _append_bytes(self, data: bytes) -> None:
        self._handle_rotation()
        if self._replay_offset is not None:
            expected = data if self._replay_offset else self._format.header + data
            existing = self._read_bytes(self._replay_offset, len(expected))
            if existing and expected.startswith(existing):
                next_offset = self._replay_offset + len(existing)
                self._replay_offset = next_offset if next_offset < self._size else None
                data = expected[len(existing) :]
            else:
                self._switch_to_row_hashes()
        if self._deduplicator:
            data = self._deduplicator.drop_duplicates(data)
        write_all(self._file, data if self._size else self._format.header + data, self.path)

    def flush(self) -> Any:
        self._handle_rotation()
        os.fsync(self._file.fileno())
        state = self._get_state(self._size if self._replay_offset is None else self._replay_offset)
        if self._deduplicator:
            state["awaited"] = self._deduplicator.uncommitted_row_hashes
            state["patience"] = self._deduplicator.remaining_row_count
        return state

    def _get_state(self, length: int) -> dict[str, Any]:
        """Return the stored state that identifies the file's first `length` bytes.

        `proof` is the fingerprint of their end. Any file that has later rows was modified at or after `time`.
        """
        tail = self._read_bytes(max(0, length - _FINGERPRINT_BYTES), min(_FINGERPRINT_BYTES, length))
        return {"length": length, "proof": compute_fingerprint(tail), "time": os.fstat(self._file.fileno()).st_mtime}

    def finish(self) -> None:
        if not self._size:
            self._append_bytes(b"")

    def close(self) -> None:
        self._file.close()


def _matches_state(path: Path, state: dict[str, Any]) -> bool:
    """Return whether the file at `path` starts with the content that the sink's `state` describes."""
    length = state["length"]
    expected: bytes = state["proof"]
    with path.open("rb") as file:
        file.seek(max(0, length - _FINGERPRINT_BYTES))
        return compute_fingerprint(file.read(min(_FINGERPRINT_BYTES, length))) == expected
