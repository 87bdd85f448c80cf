"""Frames JSON Lines: one record per line."""

import numpy as np

from streamkm_connectors.files.framing import Framer, LineWindow, find_oversized_lines
from streamkm_connectors.files.line_buffer import LineBuffer
from streamkm_connectors.formats.debezium import unwrap_change_events
from streamkm_connectors.formats.json_lines import JsonDecoder, parse_record
from streamkm_connectors.formats.text import TextBatch


class JsonFramer(Framer):
    """Drops blank lines and Debezium deletes, and unwraps the other change events."""

    def __init__(self, buffer: LineBuffer, may_defer_last_line: bool) -> None:
        super().__init__(buffer, may_defer_last_line)
        self.decoder = JsonDecoder()

    def _frame_records(self, window: LineWindow) -> TextBatch:
        offsets = window.offsets[: window.max_record_count + 1]
        lines = self._buffer.slice_lines(offsets)
        line_numbers = self._buffer.cursor.line_number + np.arange(len(lines))
        self._buffer.consume(int(offsets[-1]))
        is_dropped = self.decoder.find_blank_lines(lines)
        self.skipped_count += int(is_dropped.sum())
        lines, is_delete = unwrap_change_events(lines)
        if is_delete is not None:
            self.delete_count += int(is_delete.sum())
            is_dropped |= is_delete
        if is_dropped.any():
            lines, line_numbers = lines.filter(~is_dropped), line_numbers[~is_dropped]
        return self._build_batch(lines, line_numbers, find_oversized_lines(lines))

    def _is_complete_record(self, line: bytes) -> bool:
        try:
            parse_record(line.decode(errors="replace"))
        except ValueError:
            return False
        return True
