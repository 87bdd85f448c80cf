"""Splits the lines in a buffer into batches of complete records."""

import abc
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy import ndarray

from streamkm_connectors.files.fingerprint import compute_fingerprint
from streamkm_connectors.files.line_buffer import LineBuffer
from streamkm_connectors.formats.dialect import MAX_LINES_PER_RECORD
from streamkm_connectors.formats.text import MAX_RECORD_BYTES, TOO_LONG_REASON, Decoder, TextBatch, format_positions

#: The reject row of an oversized line has this many of its first bytes.
_OVERSIZED_LINE_PREFIX_BYTES = 4096


@dataclass(frozen=True)
class LineWindow:
    """The unconsumed lines from which the next batch is taken."""

    #: The boundaries of the lines in the buffer. Lines beyond `max_record_count` are lookahead for quoted values.
    offsets: ndarray
    max_record_count: int
    #: Whether no later line can continue a record that starts in the window.
    is_final: bool


class Framer(abc.ABC):
    """Takes batches of records from `buffer`. Subclasses define where a record ends, and which lines are none.

    If `may_defer_last_line` is true, an unterminated last line is left unconsumed unless it is provably complete.
    """

    decoder: Decoder

    def __init__(self, buffer: LineBuffer, may_defer_last_line: bool) -> None:
        self._buffer = buffer
        self._may_defer_last_line = may_defer_last_line
        self.skipped_count = 0
        self.delete_count = 0

    @property
    def is_done(self) -> bool:
        buffer = self._buffer
        return buffer.is_eof and (
            not buffer.unconsumed_size or (buffer.has_only_partial_line and self._should_defer_last_line())
        )

    def read_batch(self, limit: int) -> TextBatch | None:
        """Consume and return up to `limit` of the buffered records, or None if there is no complete one."""
        buffer = self._buffer
        line_ends = buffer.unconsumed_line_ends
        is_oversized = buffer.partial_line_size > MAX_RECORD_BYTES
        if is_oversized and not len(line_ends):
            return self._reject_oversized_line()
        if buffer.is_eof and buffer.partial_line_size and not self._should_defer_last_line():
            line_ends = np.append(line_ends, len(buffer.data))
        if not len(line_ends):
            return None
        # One batch is decoded while the previous one is scored, so equal sizes keep both threads busy.
        if limit < len(line_ends) < 2 * limit:
            limit = (len(line_ends) + 1) // 2
        max_line_count = limit + MAX_LINES_PER_RECORD
        offsets = np.append(buffer.start, line_ends[:max_line_count]).astype(np.int32)
        is_final = is_oversized or (buffer.is_eof and len(line_ends) <= max_line_count)
        return self._frame_records(LineWindow(offsets, limit, is_final))

    @abc.abstractmethod
    def _frame_records(self, window: LineWindow) -> TextBatch | None:
        """Consume and return the first records in `window`, which has at least one line."""

    @abc.abstractmethod
    def _is_complete_record(self, line: bytes) -> bool:
        """Return whether the content of an unterminated `line` proves that it is complete."""

    def _should_defer_last_line(self) -> bool:
        if not self._may_defer_last_line:
            return False
        line = self._buffer.data[len(self._buffer.data) - self._buffer.partial_line_size :]
        return bool(line.strip()) and not self._is_complete_record(line)

    def _reject_oversized_line(self) -> TextBatch:
        buffer = self._buffer
        prefix = buffer.data[buffer.start : buffer.start + _OVERSIZED_LINE_PREFIX_BYTES]
        line_number = buffer.cursor.line_number
        buffer.skip_line()
        return self._build_batch(pa.array([prefix], pa.binary()), np.array([line_number]), {0: TOO_LONG_REASON})

    def _build_batch(self, lines: pa.Array, line_numbers: ndarray, errors: dict[int, str]) -> TextBatch:
        name = self._buffer.cursor.name
        return TextBatch(
            lines,
            self.decoder,
            lambda rows: format_positions(name, line_numbers[rows]),
            errors,
            self._compute_generation(),
        )

    def _compute_generation(self) -> str:
        """Distinguish the file from earlier ones of the same name, by its lines up to its first record.

        The rotation count would not work: a replay may observe fewer rotations than the original run did.
        """
        cursor = self._buffer.cursor
        if not cursor.rotation_count:
            return "0"
        line_count = 1 + (cursor.dialect.header_line_count if cursor.dialect else 0)
        first_lines = self._buffer.head.split(self._buffer.newline, line_count)[:line_count]
        return compute_fingerprint(b"".join(first_lines)).hex()


def find_oversized_lines(lines: pa.Array) -> dict[int, str]:
    """Return the reject reason of each of `lines` that exceeds `MAX_RECORD_BYTES`, by index."""
    return dict.fromkeys(
        np.flatnonzero(pc.binary_length(lines).to_numpy() > MAX_RECORD_BYTES).tolist(), TOO_LONG_REASON
    )
