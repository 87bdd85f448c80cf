"""Buffers a byte stream, indexes its line breaks, and keeps a cursor at the first unconsumed byte."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
from numpy import ndarray

from streamkm_connectors.files.cursor import Cursor, FileReplacedError
from streamkm_connectors.files.fingerprint import compute_fingerprint
from streamkm_connectors.files.streams import ChunkReader

#: The sizes of the two fingerprinted ranges: at the start of the file, and just before the cursor.
_HEAD_FINGERPRINT_BYTES = 16_384
_TAIL_FINGERPRINT_BYTES = 1024


class LineBuffer:
    """The bytes from `read_chunk`. `data[start:]` is unconsumed, and begins at `cursor.offset` in the stream."""

    def __init__(self, read_chunk: ChunkReader, cursor: Cursor) -> None:
        self.read_chunk = read_chunk
        self.cursor = cursor
        self.data = b""
        self.start = 0
        #: The offset in `data` after each line break.
        self.line_ends: ndarray = np.empty(0, np.int32)
        self.is_eof = False
        #: The number of consecutive calls to `poll` that got no bytes.
        self.idle_poll_count = 0
        #: The first consumed bytes of the stream.
        self.head = b""
        self._tail = b""

    @property
    def newline(self) -> bytes:
        return bytes([self.cursor.newline])

    @property
    def unconsumed_size(self) -> int:
        return len(self.data) - self.start

    @property
    def unconsumed_line_ends(self) -> ndarray:
        return self.line_ends[self.line_ends.searchsorted(self.start, side="right") :]

    @property
    def partial_line_size(self) -> int:
        """The number of unconsumed bytes after the last line break."""
        return len(self.data) - max(self.start, int(self.line_ends[-1]) if len(self.line_ends) else 0)

    @property
    def has_only_partial_line(self) -> bool:
        return 0 < self.unconsumed_size == self.partial_line_size

    def fill(self) -> bool:
        """Append the next chunk and discard the consumed bytes. Return whether any bytes arrived."""
        chunk = self.read_chunk()
        self.is_eof = chunk is None
        if chunk:
            self.set_data(self.data[self.start :] + chunk)
        return bool(chunk)

    def fill_to_size(self, size: int) -> None:
        """Read until `data` has `size` bytes, or no more are available."""
        while len(self.data) < size and self.fill():
            pass

    def poll(self) -> None:
        """Fill the buffer and update `idle_poll_count`."""
        self.idle_poll_count = 0 if self.fill() else self.idle_poll_count + 1

    def set_data(self, data: bytes) -> None:
        """Replace the buffered bytes with `data`, all unconsumed."""
        self.data = data
        self.start = 0
        self._index_line_ends()

    def set_newline(self, newline: bytes) -> None:
        self.cursor.newline = ord(newline)
        self._index_line_ends()

    def _index_line_ends(self) -> None:
        line_breaks = np.flatnonzero(np.frombuffer(self.data, np.uint8) == self.cursor.newline)
        self.line_ends = (line_breaks + 1).astype(np.int32)

    def slice_lines(self, offsets: ndarray) -> pa.Array:
        """Return the bytes between consecutive int32 `offsets` as a binary array, without a copy."""
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(self.data)]
        return pa.Array.from_buffers(pa.binary(), len(offsets) - 1, buffers)

    def consume(self, stop: int, line_count: int | None = None) -> None:
        """Advance the cursor to the offset `stop` in `data`, and update its fingerprints.

        `line_count` defaults to the number of line breaks that are consumed.
        """
        cursor = self.cursor
        if line_count is None:
            line_count = int(self.unconsumed_line_ends.searchsorted(stop, side="right"))
        if len(self.head) < _HEAD_FINGERPRINT_BYTES and len(self.head) == cursor.offset:
            self.head += self.data[self.start : min(stop, self.start + _HEAD_FINGERPRINT_BYTES - len(self.head))]
            cursor.head_fingerprint = compute_fingerprint(self.head)
            cursor.head_size = len(self.head)
        self._tail += self.data[max(self.start, stop - _TAIL_FINGERPRINT_BYTES) : stop]
        self._tail = self._tail[-_TAIL_FINGERPRINT_BYTES:]
        cursor.tail_fingerprint = compute_fingerprint(self._tail)
        cursor.tail_size = len(self._tail)
        cursor.offset += stop - self.start
        cursor.line_number += line_count
        self.start = stop

    def skip_line(self) -> None:
        """Consume the current line, one chunk at a time, so that its length does not bound the memory use."""
        while not (self.is_eof or len(self.unconsumed_line_ends)):
            self.consume(len(self.data))
            self.fill()
        line_ends = self.unconsumed_line_ends
        self.consume(int(line_ends[0]) if len(line_ends) else len(self.data))

    def verify_head(self) -> None:
        """Raise `FileReplacedError` unless the start of the stream matches the cursor's fingerprint."""
        self.fill_to_size(self.cursor.head_size)
        self.head = self.data[: self.cursor.head_size]
        if compute_fingerprint(self.head) != self.cursor.head_fingerprint:
            raise FileReplacedError(self.cursor.name)

    def seek_to_cursor(self, seek: Callable[[int], None] | None) -> None:
        """Discard the bytes before the cursor, and raise `FileReplacedError` unless they match its fingerprint.

        `seek` moves the stream to an offset. If it is None, the stream is read up to the cursor.
        """
        cursor = self.cursor
        tail_start = cursor.offset - cursor.tail_size
        if seek:
            seek(tail_start)
            self.data = b""
            self.is_eof = False
            tail_start = 0
        while len(self.data) < tail_start + cursor.tail_size:
            discarded_size = min(tail_start, len(self.data))
            self.data = self.data[discarded_size:]
            tail_start -= discarded_size
            if not self.fill():
                break
        self._tail = self.data[tail_start : tail_start + cursor.tail_size]
        if compute_fingerprint(self._tail) != cursor.tail_fingerprint:
            raise FileReplacedError(cursor.name, is_prefix=len(self._tail) < cursor.tail_size)
        self.set_data(self.data[tail_start + cursor.tail_size :])
        if self._tail[-1] != cursor.newline and self.data[:1].strip():
            self._rewind_to_line_start()

    def _rewind_to_line_start(self) -> None:
        """Make the last line unconsumed again: it was read without a line break, and has grown since."""
        line = self._tail[self._tail.rfind(self.cursor.newline) + 1 :]
        if len(line) < len(self._tail):
            self.set_data(line + self.data)
            self._tail = self._tail[: -len(line)]
            self.cursor.offset -= len(line)
            self.head = self.head[: self.cursor.offset]
