"""Helpers that read and write a snapshot as plain data, without the stored schema."""

import hashlib
import struct

from scenarios import FORMAT_DIRECTORIES, read_fixture

from streamkm.checkpoint import container


def read_format_2_data(name):
    return container.decode_plain(read_fixture(FORMAT_DIRECTORIES[1], name))


def convert_to_plain_data(snapshot):
    return container.decode_plain(container.encode(snapshot))


def decode_data(data, version=container.FORMAT_VERSION):
    """Write plain `data` as a snapshot of format `version`, which must be at least 2, and decode that."""
    version_bytes, body = struct.pack("<I", version), container.encode(data)[44:]
    return container.decode(b"streamkm" + version_bytes + hashlib.sha256(version_bytes + body).digest() + body)
