"""Byte streams over pipes, compressed files and text encodings other than UTF-8."""

import codecs
import io
import os
import select
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa

from streamkm_connectors.errors import InputError

CHUNK_BYTES = 8 << 20
COMPRESSION_BY_SUFFIX = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
#: Returns the next chunk of a stream, `b""` if no bytes are available yet, or None at the end of the stream.
type ChunkReader = Callable[[], bytes | None]


def open_pipe(descriptor: int, timeout: float) -> ChunkReader:
    """Return a reader of the file `descriptor` that waits up to `timeout` seconds for a chunk's first byte."""

    def read_chunk() -> bytes | None:
        chunk = b""
        while len(chunk) < CHUNK_BYTES // 8 and select.select([descriptor], [], [], 0 if chunk else timeout)[0]:
            data = os.read(descriptor, CHUNK_BYTES // 8)
            if not data:
                return chunk or None
            chunk += data
        return chunk

    return read_chunk


def open_compressed(file: io.BufferedReader, path: Path) -> ChunkReader:
    """Return a reader that decompresses `file` with the codec that the suffix of `path` names."""
    stream = pa.input_stream(file, COMPRESSION_BY_SUFFIX[path.suffix.lower()])

    def read_chunk() -> bytes | None:
        try:
            return stream.read(CHUNK_BYTES) or None
        except OSError as error:
            raise InputError(f"{path} cannot be decompressed to its end: {error}") from None

    return read_chunk


def transcode_to_utf8(read_chunk: ChunkReader, encoding: str, name: str) -> ChunkReader:
    """Return a reader that converts the chunks of the file `name` from `encoding` to UTF-8."""
    decoder = codecs.getincrementaldecoder(encoding)()

    def read_utf8_chunk() -> bytes | None:
        chunk = read_chunk()
        try:
            return None if chunk is None else decoder.decode(chunk).encode()
        except UnicodeError as error:
            raise InputError(f"{name} is not {encoding} text ({error}); set --encoding to its encoding") from None

    return read_utf8_chunk
