"""Reads a text file or a pipe as batches: detects its format, or resumes it at a cursor, and runs the framer."""

import codecs
from collections.abc import Callable

from streamkm_connectors.errors import InputError
from streamkm_connectors.files.csv_framing import CsvFramer
from streamkm_connectors.files.cursor import Cursor
from streamkm_connectors.files.dialect_sampling import SUFFICIENT_SAMPLE_BYTES, DialectSampler, get_sample_text
from streamkm_connectors.files.framing import Framer
from streamkm_connectors.files.json_framing import JsonFramer
from streamkm_connectors.files.json_unwrapping import JsonUnwrapper
from streamkm_connectors.files.line_buffer import LineBuffer
from streamkm_connectors.files.magic_numbers import check_magic_number
from streamkm_connectors.files.streams import ChunkReader, transcode_to_utf8
from streamkm_connectors.files.text_options import TextOptions
from streamkm_connectors.formats.dialect import SAMPLE_LINE_COUNT
from streamkm_connectors.formats.text import TextBatch

_NEWLINE_SAMPLE_BYTES = 65_536
#: On resuming, this many bytes beyond the fingerprinted head are read, so that a JSON document is recognized.
_JSON_LOOKAHEAD_BYTES = 16


class TextReader:
    """Reads CSV or JSON from `read_chunk`, and advances `cursor` past each batch.

    `is_json` is None if the content must determine the format. If `may_defer_last_line` is true, an unterminated last
    line is left for a later run, unless it is provably complete.
    """

    def __init__(
        self,
        read_chunk: ChunkReader,
        cursor: Cursor,
        options: TextOptions,
        is_json: bool | None,
        may_defer_last_line: bool = False,
    ) -> None:
        if options.encoding:
            read_chunk = transcode_to_utf8(read_chunk, options.encoding, cursor.name)
        self._buffer = LineBuffer(read_chunk, cursor)
        self._unwrapper = JsonUnwrapper(self._buffer)
        self._options = options
        self._is_json = is_json
        self._may_defer_last_line = may_defer_last_line
        #: None until the format is known.
        self._framer: Framer | None = None

    @property
    def is_done(self) -> bool:
        return self._framer is not None and self._framer.is_done

    @property
    def has_only_partial_line(self) -> bool:
        return self._buffer.has_only_partial_line

    @property
    def skipped_count(self) -> int:
        return self._framer.skipped_count if self._framer else 0

    @property
    def delete_count(self) -> int:
        return self._framer.delete_count if self._framer else 0

    def resume(self, seek: Callable[[int], None] | None) -> None:
        """Move to the cursor, or raise `FileReplacedError`. `seek` is None unless the file is stored uncompressed."""
        buffer = self._buffer
        buffer.fill_to_size(buffer.cursor.head_size + _JSON_LOOKAHEAD_BYTES)
        self._unwrap_json()
        buffer.verify_head()
        dialect = buffer.cursor.dialect
        sampler = DialectSampler.from_saved_dialect(buffer, dialect) if dialect else None
        buffer.seek_to_cursor(None if self._unwrapper.is_active or self._options.encoding else seek)
        self._framer = self._build_framer(sampler)

    def read(self, limit: int) -> TextBatch | None:
        """Return up to `limit` records, or None if no complete one is available."""
        self._framer = self._framer or self._detect_format()
        if self._framer is None:
            return None
        self._unwrapper.flush_log()
        batch = self._framer.read_batch(limit)
        if batch is None and not self._buffer.is_eof:
            self._buffer.fill()
            batch = self._framer.read_batch(limit)
        return batch

    def _unwrap_json(self) -> bool:
        """Convert a JSON document to lines. Return False if a live source must send more bytes first."""
        return self._is_json is False or self._unwrapper.unwrap()

    def _detect_format(self) -> Framer | None:
        """Return the framer for the content, or None if a live source must send more bytes first."""
        buffer = self._buffer
        buffer.poll()
        if not self._unwrap_json():
            return None
        text = get_sample_text(buffer)
        _check_is_utf8_text(text, buffer.cursor.name)
        if _has_cr_newlines(text):
            buffer.set_newline(b"\r")
        is_json = self._unwrapper.is_active or (
            text.lstrip().startswith(b"{") if self._is_json is None else self._is_json
        )
        has_enough_lines = len(buffer.line_ends) >= self._get_min_line_count(is_json) and text.strip()
        if not (has_enough_lines or buffer.is_eof or len(text) >= SUFFICIENT_SAMPLE_BYTES):
            return None
        buffer.consume(len(codecs.BOM_UTF8) if buffer.data.startswith(codecs.BOM_UTF8) else 0)
        return self._build_framer(None if is_json else DialectSampler.from_header(buffer, text, self._options))

    def _get_min_line_count(self, is_json: bool) -> int:
        """Return how many lines format detection needs. For an idle live CSV source, a header and a record suffice."""
        if is_json:
            return 1
        return 1 + (self._options.header_line or 1) if self._buffer.idle_poll_count >= 2 else SAMPLE_LINE_COUNT

    def _build_framer(self, sampler: DialectSampler | None) -> Framer:
        if sampler is None:
            return JsonFramer(self._buffer, self._may_defer_last_line)
        return CsvFramer(self._buffer, self._may_defer_last_line, sampler, self._options.decimal)


def _check_is_utf8_text(text: bytes, name: str) -> None:
    """Raise `InputError` if `text`, the start of the file `name`, is an unsupported format or UTF-16."""
    check_magic_number(text, name)
    if b"\0" in text[:4] or text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise InputError(f"{name} is not UTF-8 text; if it is UTF-16, pass --encoding utf-16")


def _has_cr_newlines(text: bytes) -> bool:
    sample = text[:_NEWLINE_SAMPLE_BYTES]
    return sample.count(b"\r") > 2 * sample.count(b"\n") + text.endswith(b"\r")
