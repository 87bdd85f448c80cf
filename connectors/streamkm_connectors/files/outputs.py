"""Selects and opens the sink for an output path."""

import sys
from pathlib import Path

import pyarrow as pa

from streamkm_connectors.errors import UsageError
from streamkm_connectors.files.deduplication import RowIdentity
from streamkm_connectors.files.parquet_sink import ParquetSink
from streamkm_connectors.files.sink import FileSink, OutputFormat, ResumeOptions, StreamSink
from streamkm_connectors.formats.encode import encode_csv, encode_json_lines
from streamkm_connectors.protocols import Sink

_DELIMITER_BY_SUFFIX = {".csv": ",", ".tsv": "\t"}
_JSON_SUFFIXES = ".jsonl", ".ndjson", ".json", ".log", ".txt", ""


def open_file_sink(destination: str, schema: pa.Schema, resumption: ResumeOptions) -> Sink:
    """Return a sink for rows of `schema`, in the format that the suffix of `destination` names."""
    if destination in ("-", "/dev/stdout"):
        return StreamSink("standard output", sys.stdout.buffer)
    path = Path(destination)
    suffix = path.suffix.lower()
    if path.is_dir():
        raise UsageError(f"{path} is a directory; specify a file")
    if path.exists() and not path.is_file():
        return StreamSink(destination, path.open("wb"))
    if suffix not in (*_DELIMITER_BY_SUFFIX, *_JSON_SUFFIXES, ".parquet"):
        raise UsageError(f"cannot tell the format of {path}; use the suffix .jsonl, .csv, .tsv or .parquet")
    path.parent.mkdir(parents=True, exist_ok=True)
    if suffix == ".parquet":
        return ParquetSink(path, schema, resumption)
    first_field = schema.names[0]
    identity = _select_row_identity(first_field, suffix in _DELIMITER_BY_SUFFIX, resumption)
    if suffix not in _DELIMITER_BY_SUFFIX:
        return FileSink(
            path, OutputFormat(encode_json_lines, b"", b'{"%s":' % first_field.encode(), identity), resumption
        )
    delimiter = _DELIMITER_BY_SUFFIX[suffix]
    if (resumption.saved or resumption.is_replica) and path.exists() and not resumption.overwrite:
        with path.open(errors="replace") as file:  # A file that an earlier release created keeps its columns.
            names = [name for name in file.readline().rstrip("\n").split(delimiter) if name in schema.names]
        schema = pa.schema([schema.field(name) for name in names]) if names else schema
    header = encode_csv([], schema, delimiter, include_header=True)
    prefix = (first_field + delimiter).encode()
    output_format = OutputFormat(lambda rows: encode_csv(rows, schema, delimiter), header, prefix, identity)
    return FileSink(path, output_format, resumption)


def _select_row_identity(first_field: str, is_quoted: bool, resumption: ResumeOptions) -> RowIdentity | None:
    """Return how replayed rows are recognized, or None if they cannot be.

    An alert id is derived from its record. A record id identifies a row only if the source replays the same records.
    """
    if first_field == "alert_id" or (first_field == "id" and resumption.is_replayable):
        return RowIdentity(is_quoted, by_first_field=True)
    return RowIdentity(is_quoted, by_first_field=False) if resumption.is_replayable or resumption.is_replica else None
