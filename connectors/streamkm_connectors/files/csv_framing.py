"""Frames CSV: records that span lines, repeated headers and rows of totals."""

import numpy as np
import pyarrow as pa
from numpy import ndarray

from streamkm_connectors.files.dialect_sampling import DialectSampler
from streamkm_connectors.files.framing import Framer, LineWindow, find_oversized_lines
from streamkm_connectors.files.line_buffer import LineBuffer
from streamkm_connectors.formats.delimited import CsvDecoder
from streamkm_connectors.formats.dialect import UNCLOSED_QUOTE_REASON, Dialect
from streamkm_connectors.formats.text import TextBatch
from streamkm_connectors.formats.totals import TOTALS_REASON, find_total_rows

#: Unlabelled totals are searched for in the file's last `_FOOTER_ROW_COUNT` rows, which include any footer text,
#: provided that fewer than `_MAX_FOOTER_BYTES` follow the batch.
_FOOTER_ROW_COUNT = 6
_MAX_FOOTER_BYTES = 2048


class CsvFramer(Framer):
    """Frames records in the dialect of `sampler`, which it feeds. `decimal` overrides the inferred decimal marks."""

    decoder: CsvDecoder

    def __init__(
        self, buffer: LineBuffer, may_defer_last_line: bool, sampler: DialectSampler, decimal: str | None
    ) -> None:
        super().__init__(buffer, may_defer_last_line)
        self._sampler = sampler
        self._decimal = decimal
        self._set_dialect(sampler.dialect)

    def _set_dialect(self, dialect: Dialect) -> None:
        self._buffer.cursor.dialect = dialect
        self.decoder = CsvDecoder(dialect, self._decimal)

    def _frame_records(self, window: LineWindow) -> TextBatch | None:
        """Consume the first records in `window` up to a repeated header, or else that header."""
        buffer = self._buffer
        boundaries, unclosed_lines = self._find_record_boundaries(window)
        if len(boundaries) < 2:
            return None
        lines = buffer.slice_lines(window.offsets[boundaries])
        if header := self.decoder.find_repeated_header(lines):
            header_index, header_cells = header
            if header_index == 0:
                buffer.consume(int(window.offsets[boundaries[1]]))
                self._set_dialect(self.decoder.dialect.with_header(header_cells))
                self._sampler.stop()
                return None
            lines = lines[:header_index]
            boundaries = boundaries[: header_index + 1]
        line_numbers = buffer.cursor.line_number + boundaries[:-1]
        buffer.consume(int(window.offsets[boundaries[-1]]))
        self._sampler.add_lines(lines, buffer.is_eof)
        return self._validate_records(lines, line_numbers, np.isin(boundaries[:-1], unclosed_lines))

    def _find_record_boundaries(self, window: LineWindow) -> tuple[ndarray, list[int]]:
        """Return the line indices in `window` that delimit records, and those of lines with an unclosed quote."""
        if self._buffer.data.find(b'"', self._buffer.start, window.offsets[-1]) < 0:
            return np.arange(len(window.offsets))[: window.max_record_count + 1], []
        is_continuation, unclosed_lines, resolved_count = self.decoder.find_multiline_records(
            self._buffer.slice_lines(window.offsets), window.is_final
        )
        boundaries = np.append(np.flatnonzero(~is_continuation[:resolved_count]), resolved_count)
        return boundaries[: window.max_record_count + 1], unclosed_lines

    def _validate_records(self, lines: pa.Array, line_numbers: ndarray, is_unclosed: ndarray) -> TextBatch:
        """Return a batch of the non-blank `lines`, with a reject reason for each one that is not a record."""
        is_blank = self.decoder.find_blank_lines(lines)
        self.skipped_count += int(is_blank.sum())
        if is_blank.any():
            lines, line_numbers, is_unclosed = lines.filter(~is_blank), line_numbers[~is_blank], is_unclosed[~is_blank]
        errors = dict.fromkeys(np.flatnonzero(is_unclosed).tolist(), UNCLOSED_QUOTE_REASON)
        errors |= find_oversized_lines(lines)
        if len(lines):
            footer = self._find_footer_indices(len(lines))
            totals = find_total_rows(self.decoder, lines, line_numbers, footer, self._get_head_lines)
            errors |= dict.fromkeys(totals, TOTALS_REASON)
        return self._build_batch(lines, line_numbers, errors)

    def _find_footer_indices(self, line_count: int) -> range:
        """Return which of the `line_count` lines that were just consumed are among the last rows of the source."""
        buffer = self._buffer
        if buffer.unconsumed_size >= _MAX_FOOTER_BYTES:
            return range(0)
        if not buffer.is_eof and not buffer.idle_poll_count:
            buffer.fill()
        if not buffer.is_eof:
            return range(0)
        remaining_count = sum(bool(line.strip()) for line in buffer.data[buffer.start :].split(buffer.newline))
        return range(max(0, line_count - _FOOTER_ROW_COUNT + remaining_count), line_count)

    def _get_head_lines(self) -> list[str]:
        return self._buffer.head.decode(errors="replace").split(self._buffer.newline.decode())[:-1]

    def _is_complete_record(self, line: bytes) -> bool:
        return False  # Its last cell may be truncated.
