"""The bytes of a snapshot: a version and a checksum, a manifest, and a section for each large array.

A section is written straight from its array's memory. See docs/snapshots.md.
"""

import hashlib
import io
import struct
from collections.abc import Iterator
from typing import Any, BinaryIO

import msgspec
import numpy as np

from streamkm.checkpoint.migrations import migrate_to_current_format
from streamkm.checkpoint.stored import Snapshot
from streamkm.checkpoint.validation import validate_arrays
from streamkm.errors import DamagedSnapshotError, SnapshotError

FORMAT_VERSION = 3
_MAGIC = b"streamkm"
_HEADER = struct.Struct("<8sI32s")  # magic, format version, SHA-256 of the version and the body
_LENGTH = struct.Struct("<Q")
#: MessagePack extension types: an array with its bytes, and an array with the offset of its section.
_INLINE_ARRAY = 1
_SECTION_ARRAY = 2
#: An array of at least this many bytes is stored in a section.
_SECTION_BYTES = 1 << 16
#: Sections start at multiples of this from the start of the file.
_ALIGNMENT = 64

Buffer = bytes | bytearray | memoryview


def _padding(length: int) -> bytes:
    return bytes(-length % _ALIGNMENT)


def _new_digest(version: int) -> Any:
    return hashlib.sha256(struct.pack("<I", version))


class Encoded:
    """An encoded snapshot that has not been written. It references the large arrays in `content`."""

    def __init__(self, content: Any) -> None:
        self._arrays: list[np.ndarray] = []
        #: The total size of those arrays, in bytes.
        self.size = 0
        manifest = msgspec.msgpack.encode(content, enc_hook=self._pack)
        self._front = _LENGTH.pack(len(manifest)) + manifest

    def _pack(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if not (isinstance(value, np.ndarray) and value.dtype.kind in "biuf"):
            raise SnapshotError(f"a {type(value).__name__} cannot be saved in a snapshot")
        if value.nbytes < _SECTION_BYTES:
            return _extension(_INLINE_ARRAY, value, value.tobytes())
        place = _extension(_SECTION_ARRAY, value, self.size)
        self._arrays.append(value)
        self.size += value.nbytes + len(_padding(value.nbytes))
        return place

    def detach(self) -> None:
        """Copy the mutable arrays, so that the model can be updated while the snapshot is written."""
        self._arrays = [array.copy() if array.flags.writeable else array for array in self._arrays]

    def _body(self) -> Iterator[Buffer]:
        yield self._front
        yield _padding(_HEADER.size + len(self._front))
        for array in self._arrays:
            yield np.ascontiguousarray(array).data.cast("B")
            yield _padding(array.nbytes)

    def write_to(self, file: BinaryIO) -> None:
        """Write the snapshot to an empty file."""
        digest = _new_digest(FORMAT_VERSION)
        file.write(bytes(_HEADER.size))
        for part in self._body():
            digest.update(part)
            file.write(part)
        file.seek(0)
        file.write(_HEADER.pack(_MAGIC, FORMAT_VERSION, digest.digest()))


def _extension(code: int, array: np.ndarray, content: bytes | int) -> msgspec.msgpack.Ext:
    return msgspec.msgpack.Ext(code, msgspec.msgpack.encode([array.dtype.str, array.shape, content]))


def encode(content: Any) -> bytes:
    """Serialize a `Snapshot`, or any plain data with arrays."""
    file = io.BytesIO()
    Encoded(content).write_to(file)
    return file.getvalue()


def decode(data: Buffer, name: object = "the snapshot") -> Snapshot:
    """Return the snapshot in `data`, of any format. Raise `SnapshotError` if it differs from its format's schema."""
    version = _checked_version(data, name)
    try:
        snapshot: Snapshot = _manifest(data, Snapshot) if version == FORMAT_VERSION else _migrate(data, version)
        validate_arrays(snapshot)
    except msgspec.DecodeError as error:
        raise SnapshotError(f"{name} is not a valid snapshot of format {version}: {error}") from None
    return snapshot


def _migrate(data: Buffer, version: int) -> Snapshot:
    content = _unpacked(memoryview(data)[_HEADER.size :], b"", Any) if version == 1 else _manifest(data, Any)
    try:
        content = migrate_to_current_format(content, version)
    except KeyError as error:
        raise msgspec.ValidationError(f"Object missing required field `{error.args[0]}`") from error
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        raise msgspec.ValidationError(f"A value has the wrong type or shape: {error}") from error
    # Without `builtin_types`, a string would be accepted as base64 for a `bytes` field.
    return msgspec.convert(content, Snapshot, builtin_types=(bytes,))


def decode_plain(data: Buffer) -> Any:
    """Deserialize plain data with arrays, in the current format."""
    _checked_version(data, "a message")
    return _manifest(data, Any)


def _checked_version(data: Buffer, name: object) -> int:
    if len(data) < _HEADER.size or data[: len(_MAGIC)] != _MAGIC:
        raise DamagedSnapshotError(f"{name} is damaged or is not a streamkm snapshot")
    _, version, digest = _HEADER.unpack_from(data)
    found = _new_digest(version)
    found.update(memoryview(data)[_HEADER.size :])
    if digest != found.digest():
        raise DamagedSnapshotError(f"{name} is damaged: its checksum does not match")
    if version > FORMAT_VERSION:
        raise SnapshotError(
            f"{name} has format {version}, and this release reads up to {FORMAT_VERSION}; upgrade streamkm"
        )
    return int(version)


def _manifest(data: Buffer, kind: Any) -> Any:
    start = _HEADER.size + _LENGTH.size
    stop = start + _LENGTH.unpack_from(data, _HEADER.size)[0]
    view = memoryview(data)
    return _unpacked(view[start:stop], view[stop + len(_padding(stop)) :], kind)


def _unpacked(manifest: Buffer, sections: Buffer, kind: Any) -> Any:
    def unpack(code: int, description: memoryview) -> np.ndarray:
        dtype, shape, content = msgspec.msgpack.decode(description)
        if code == _INLINE_ARRAY:
            return np.frombuffer(content, dtype).reshape(shape).copy()
        # A view would keep the whole file in memory for as long as any one array lives.
        return np.frombuffer(sections, dtype, int(np.prod(shape)), content).reshape(shape).copy()

    return msgspec.msgpack.decode(manifest, type=kind, ext_hook=unpack)
