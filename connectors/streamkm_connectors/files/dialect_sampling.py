"""Infers a CSV source's dialect from its first lines, and refines the decimal marks as a live source grows."""

import codecs
import copy

import pyarrow as pa

from streamkm_connectors.errors import InputError
from streamkm_connectors.files.line_buffer import LineBuffer
from streamkm_connectors.files.streams import CHUNK_BYTES
from streamkm_connectors.files.text_options import TextOptions
from streamkm_connectors.formats.dialect import SAMPLE_LINE_COUNT, Dialect, sniff_dialect
from streamkm_connectors.formats.text import TOO_LONG_REASON

#: A sample of this size is complete, however few lines it has.
SUFFICIENT_SAMPLE_BYTES = CHUNK_BYTES // 2


class DialectSampler:
    """Updates the decimal marks of `dialect` until they are those that the complete file would give.

    `sample` has the lines that were consumed so far, or is None if the marks are final.
    """

    def __init__(self, dialect: Dialect, sample: list[str] | None) -> None:
        self.dialect = dialect
        self._sample = sample

    @classmethod
    def from_header(cls, buffer: LineBuffer, text: bytes, options: TextOptions) -> DialectSampler:
        """Sniff the dialect from `text`, the start of `buffer`, and consume the lines before the first record."""
        name = buffer.cursor.name
        lines = _split_sample_lines(buffer, text)
        if not lines:
            raise InputError(f"{name}:1: {TOO_LONG_REASON}")
        sample = _decode_lines(lines)
        dialect = sniff_dialect(sample, name, options.delimiter, options.header_line)
        if any("\ufffd" in field_name for field_name in dialect.names):
            raise InputError(f"the header of {name} is not UTF-8 text; pass --encoding, such as cp1252")
        header_size = sum(len(line) + 1 for line in lines[: dialect.header_line_count])
        buffer.consume(min(buffer.start + header_size, len(buffer.data)), dialect.header_line_count)
        return cls(dialect, sample[: dialect.header_line_count] if _can_sample_grow(buffer, sample, text) else None)

    @classmethod
    def from_saved_dialect(cls, buffer: LineBuffer, saved_dialect: Dialect) -> DialectSampler:
        """Resume with `buffer` at the start of the file. If the saved marks came from few lines, infer them again."""
        dialect = copy.copy(saved_dialect)
        line_number = buffer.cursor.line_number
        if line_number > SAMPLE_LINE_COUNT:
            return cls(dialect, None)
        while len(buffer.line_ends) < SAMPLE_LINE_COUNT and len(buffer.data) < SUFFICIENT_SAMPLE_BYTES:
            if not buffer.fill():
                break
        text = get_sample_text(buffer)
        sample = _decode_lines(_split_sample_lines(buffer, text))
        dialect.decimal_marks = dialect.infer_decimal_marks(sample)
        return cls(dialect, sample[: line_number - 1] if _can_sample_grow(buffer, sample, text) else None)

    def add_lines(self, lines: pa.Array, is_eof: bool) -> None:
        """Extend the sample with `lines`. The marks are inferred again when it doubles, and when it is complete."""
        sample = self._sample
        if sample is None:
            return
        previous_count = len(sample)
        sample += _decode_lines(lines[: SAMPLE_LINE_COUNT - previous_count].to_pylist())
        if len(sample) == SAMPLE_LINE_COUNT or is_eof:
            self.stop()
        if self._sample is None or len(sample).bit_length() > previous_count.bit_length():
            self.dialect.decimal_marks = self.dialect.infer_decimal_marks(sample)

    def stop(self) -> None:
        self._sample = None


def get_sample_text(buffer: LineBuffer) -> bytes:
    """Return the first chunk in `buffer`, without a byte-order mark."""
    return buffer.data[:CHUNK_BYTES].removeprefix(codecs.BOM_UTF8)


def _split_sample_lines(buffer: LineBuffer, text: bytes) -> list[bytes]:
    *lines, remainder = text.split(buffer.newline, SAMPLE_LINE_COUNT)
    return [*lines, remainder] if buffer.is_eof and len(lines) < SAMPLE_LINE_COUNT else lines


def _decode_lines(lines: list[bytes]) -> list[str]:
    return [line.decode(errors="replace") for line in lines]


def _can_sample_grow(buffer: LineBuffer, sample: list[str], text: bytes) -> bool:
    return len(sample) < SAMPLE_LINE_COUNT and not buffer.is_eof and len(text) < SUFFICIENT_SAMPLE_BYTES
