"""Converts a JSON document, which is an array or an object that holds tables, to JSON Lines."""

import codecs
import json
import logging
import re
from collections.abc import Iterator

import msgspec

from streamkm_connectors.errors import InputError
from streamkm_connectors.files.line_buffer import LineBuffer
from streamkm_connectors.files.streams import ChunkReader
from streamkm_connectors.formats.documents import Document, extract_tables
from streamkm_connectors.formats.json_tables import Table
from streamkm_connectors.formats.text import MAX_RECORD_BYTES, NOT_UTF8_REASON

log = logging.getLogger(__name__)

#: The start of a JSON array, or of an object that spans lines.
_MULTILINE_JSON_START = re.compile(rb"(\xef\xbb\xbf)?\s*(\[\s*[{\]]|\{[ \t]*[\r\n])")
_OBJECT_START = re.compile(rb"(\xef\xbb\xbf)?\s*\{")
_NEXT_OBJECT_START = re.compile(rb"[\r\n]\{")
_ELEMENT_SEPARATOR = re.compile(r"[\s,\[\]\ufeff]*")
#: An object that holds all the records is parsed in memory, up to this size.
_MAX_DOCUMENT_BYTES = 256 << 20
_MAX_LOGGED_TABLES = 10
#: A live source's first object gets a warning if its tables have this many records. Fewer are likely line items.
_MIN_REPORTED_LIVE_RECORDS = 32


class JsonUnwrapper:
    """Replaces the content of `buffer` with one record per line, if that content is a JSON document."""

    def __init__(self, buffer: LineBuffer) -> None:
        self._buffer = buffer
        #: Whether the content was replaced, so that offsets in the buffer differ from those in the file.
        self.is_active = False
        self._log_messages: list[tuple[int, str]] = []

    def unwrap(self) -> bool:
        """Convert the buffer if it starts a document. Return False if a live source must send more bytes to decide."""
        buffer = self._buffer
        if self.is_active:
            return True
        while _may_be_single_object(buffer.data) and buffer.fill():
            pass
        if _may_be_single_object(buffer.data):
            document, lines = _parse_document(buffer.data)
            if document and lines and buffer.is_eof:
                buffer.set_data(lines)
                self.is_active = True
                self._queue_table_messages(document)
                return True
            is_undecided = bool(lines) and buffer.idle_poll_count < 2 if document else not buffer.data.endswith(b"}\n")
            if is_undecided and not buffer.is_eof:
                return False
            if document and len(document.records) >= _MIN_REPORTED_LIVE_RECORDS:
                self._queue_live_document_warning(document)
        if _MULTILINE_JSON_START.match(buffer.data):
            chunks = _split_elements(buffer.data, buffer.read_chunk, buffer.cursor.name)
            buffer.read_chunk = lambda: next(chunks, None)
            self.is_active = True
            buffer.set_data(b"")
            buffer.fill()
        return True

    def flush_log(self) -> None:
        """Log which tables are read. `unwrap` does not, since it also runs when a file is only being identified."""
        for level, message in self._log_messages:
            log.log(level, "%s: %s", self._buffer.cursor.name, message)
        self._log_messages.clear()

    def _queue_table_messages(self, document: Document) -> None:
        if len(document.tables) > 1:
            self._log_messages.append((logging.INFO, f"reading the tables {_describe_tables(document.tables)}"))
        if document.omitted_tables:
            record_count = sum(len(table.records) for table in document.omitted_tables)
            message = (
                f"omitting {record_count:,} of its objects, which are not in a table with the fields of"
                f" {_describe_tables(document.tables[:1])}: {_describe_tables(document.omitted_tables)};"
                " to read them, write them to a separate file"
            )
            self._log_messages.append((logging.WARNING, message))

    def _queue_live_document_warning(self, document: Document) -> None:
        message = (
            f"the source is live, so its JSON object is one record, and the {len(document.records):,} records"
            f" in {_describe_tables(document.tables)} are not read; read it from a file, without --follow"
        )
        self._log_messages.append((logging.WARNING, message))


def _may_be_single_object(data: bytes) -> bool:
    """Return whether `data` starts an object, and no later line starts another."""
    match = _OBJECT_START.match(data)
    return bool(match and len(data) <= _MAX_DOCUMENT_BYTES and not _NEXT_OBJECT_START.search(data, match.end()))


def _parse_document(data: bytes) -> tuple[Document | None, bytes]:
    """Return the tables of the object in `data`, or None if it is incomplete or invalid, and their JSON Lines."""
    try:
        document = extract_tables(json.loads(data.decode("utf-8-sig")))
        return document, msgspec.json.Encoder().encode_lines(document.records)
    except ValueError, RecursionError:
        return None, b""


def _describe_tables(tables: list[Table]) -> str:
    """Return the paths and record counts of `tables`, for the log."""
    listed = ", ".join(f"{table.path or '.'!r} ({len(table.records):,})" for table in tables[:_MAX_LOGGED_TABLES])
    unlisted_count = len(tables) - _MAX_LOGGED_TABLES
    return listed + (f" and {unlisted_count:,} more" if unlisted_count > 0 else "")


def _split_elements(first_chunk: bytes, read_chunk: ChunkReader, name: str) -> Iterator[bytes]:
    """Yield chunks that have one line for each element of a JSON array, or each of a sequence of objects."""
    utf8_decoder = codecs.getincrementaldecoder("utf-8")()
    json_decoder = json.JSONDecoder()
    chunk: bytes | None = first_chunk
    text = ""
    element_count = 0
    while True:
        try:
            text += utf8_decoder.decode(chunk or b"")
        except UnicodeError:
            raise InputError(f"{name}: {NOT_UTF8_REASON}") from None
        lines = []
        start = 0
        syntax_error = None
        while (start := _ELEMENT_SEPARATOR.match(text, start).end()) < len(text):  # type: ignore[union-attr]
            try:
                stop = json_decoder.raw_decode(text, start)[1]
            except (ValueError, RecursionError) as error:
                syntax_error = getattr(error, "msg", "it is nested too deeply")
                break
            lines.append(text[start:stop].replace("\n", " ").replace("\r", " ") + "\n")
            start = stop
        text = text[start:]
        element_count += len(lines)
        yield "".join(lines).encode()
        if syntax_error is not None and (chunk is None or len(text) > MAX_RECORD_BYTES):
            raise InputError(
                f"{name}: element {element_count + 1} is not valid JSON or is too long ({syntax_error}), and an array"
                " cannot be parsed past such an error; correct the element, or write one object per line"
            )
        if chunk is None:
            return
        chunk = read_chunk()
