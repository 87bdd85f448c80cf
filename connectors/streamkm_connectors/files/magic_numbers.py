"""Identifies unsupported file formats by their magic numbers."""

from streamkm_connectors.errors import InputError

_CONVERSION_HINT = "convert it to CSV, JSON Lines or Parquet"
#: The description and the remedy for each format, by its magic number.
_DESCRIPTIONS = {
    b"PK\x03\x04": "a zip archive; unzip it, or if it is a workbook, rename it to *.xlsx",
    b"\xd0\xcf\x11\xe0": "a legacy Office file; if it is a workbook, rename it to *.xls",
    b"\x1f\x8b": "compressed with gzip; rename it to *.gz, or decompress it",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; rename it to *.zst, or decompress it",
    b"BZh91AY": "compressed with bzip2; rename it to *.bz2, or decompress it",
    b"\xfd7zXZ": "compressed with xz; decompress it",
    b"\x04\x22\x4d\x18": "compressed with lz4; decompress it",
    b"7z\xbc\xaf": "a 7z archive; extract it",
    b"Rar!\x1a": "a RAR archive; extract it",
    b"PAR1": "Parquet, which can only be read from a regular file with no outer compression",
    b"ARROW1": f"an Arrow IPC (Feather) file; {_CONVERSION_HINT}",
    b"\xff\xff\xff\xff": f"an Arrow IPC stream; {_CONVERSION_HINT}",
    b"Obj\x01": f"an Avro file; {_CONVERSION_HINT}",
    b"ORC\n": f"an ORC file; {_CONVERSION_HINT}",
    b"SQLite format": f"an SQLite database; {_CONVERSION_HINT}",
    b"\x89HDF": f"an HDF5 file; {_CONVERSION_HINT}",
    b"\x93NUMPY": f"a NumPy file; {_CONVERSION_HINT}",
    b"\x80\x04\x95": f"a Python pickle; {_CONVERSION_HINT}",
    b"\x80\x05\x95": f"a Python pickle; {_CONVERSION_HINT}",
    b"%PDF-": f"a PDF document; {_CONVERSION_HINT}",
    b"<?xml": f"XML; {_CONVERSION_HINT}",
    b"<!DOCTYPE": f"an HTML page; {_CONVERSION_HINT}",
    b"<!doctype": f"an HTML page; {_CONVERSION_HINT}",
    b"<html": f"an HTML page; {_CONVERSION_HINT}",
}
_TAR_MAGIC_RANGE = slice(257, 262)


def check_magic_number(head: bytes, name: str) -> None:
    """Raise `InputError` if `head`, the first bytes of the file `name`, identifies an unsupported format."""
    for magic_number, description in _DESCRIPTIONS.items():
        if head.startswith(magic_number):
            raise InputError(f"{name} is {description}")
    if head[_TAR_MAGIC_RANGE] == b"ustar":
        raise InputError(f"{name} is a tar archive; extract it")
