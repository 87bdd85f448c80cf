"""The read position in a file, with the fingerprints that identify the file under any name."""

import os
from typing import Any

import msgspec

from streamkm_connectors.errors import InputError
from streamkm_connectors.formats.dialect import Dialect

#: A file's inode, size and modification time.
type Signature = list[int]


def get_signature(stat: os.stat_result) -> Signature:
    return [stat.st_ino, stat.st_size, stat.st_mtime_ns]


class Cursor(msgspec.Struct, eq=False, forbid_unknown_fields=True):
    """A position in a file's text, after decompression and transcoding. Snapshots store it under the encoded names."""

    #: The file's name in record positions.
    name: str = ""
    #: The number of earlier files that had that name.
    rotation_count: int = msgspec.field(default=0, name="rotations")
    offset: int = 0
    line_number: int = msgspec.field(default=1, name="line")
    newline: int = ord("\n")
    #: None for JSON and Parquet.
    dialect: Dialect | None = None
    #: The fingerprint of the first `head_size` bytes.
    head_fingerprint: bytes = msgspec.field(default=b"", name="head")
    head_size: int = 0
    #: The fingerprint of the `tail_size` bytes before `offset`.
    tail_fingerprint: bytes = msgspec.field(default=b"", name="tail")
    tail_size: int = 0
    inode: int = 0
    #: The file's signature when it was last read to its end.
    eof_signature: Signature | None = msgspec.field(default=None, name="seen")
    #: Whether an unterminated last line was deferred at that time.
    has_deferred_line: bool = msgspec.field(default=False, name="holding")
    #: The path under which the file was discovered.
    original_path: str = msgspec.field(default="", name="origin")
    #: When it was discovered, in nanoseconds since the epoch.
    discovery_time_ns: int = msgspec.field(default=0, name="since")

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Cursor:
        """Restore a cursor from the result of `to_state`."""
        return msgspec.convert(state, cls)

    def to_state(self) -> dict[str, Any]:
        """Return a deep copy as plain data."""
        state: dict[str, Any] = msgspec.to_builtins(self, builtin_types=[bytes])
        return state


class FileReplacedError(InputError):
    """The content of the file `name` does not match the fingerprints in its cursor."""

    def __init__(self, name: object, is_prefix: bool = False) -> None:
        super().__init__(
            f"{name} has been replaced or modified since the snapshot, whose position refers to different content."
            " Restore the original file, or pass --reset-source to keep the model and read this file from its start"
        )
        #: Whether the file starts like the original, but ends before the cursor.
        self.is_prefix = is_prefix
