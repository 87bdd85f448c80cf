"""A sink for a Parquet file. Parquet cannot be appended to, so rows are staged in a side file until the run ends."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.ipc
import pyarrow.parquet as pq

from streamkm_connectors.files.durability import sync_directory
from streamkm_connectors.files.sink import ResumeOptions, build_conflict_error, open_locked, write_all
from streamkm_connectors.formats.encode import Rows, convert_to_table
from streamkm_connectors.protocols import Sink

log = logging.getLogger(__name__)

_ROW_GROUP_SIZE = 1 << 17
#: The metadata key for the total number of rows that the job had written when it created the file.
_ROW_COUNT_KEY = b"streamkm.rows"


class ParquetSink(Sink):
    """Appends rows to a pending Arrow IPC stream beside `path`, which `finish` merges into the Parquet file."""

    def __init__(self, path: Path, schema: pa.Schema, resumption: ResumeOptions) -> None:
        self.path = path
        self._schema = schema
        self._resumption = resumption
        self._pending_path = path.with_name(f"_{path.name}.pending")
        self._pending_file = open_locked(self._pending_path, path)
        self._row_count = 0
        #: Whether the Parquet file exists, and its rows are kept.
        self._is_appending = False
        try:
            self._resume_file(resumption)
        except BaseException:
            self.close()
            raise

    @property
    def _pending_size(self) -> int:
        return os.fstat(self._pending_file.fileno()).st_size

    def _resume_file(self, resumption: ResumeOptions) -> None:
        saved = resumption.saved
        self._is_appending = self._check_existing_file()
        if saved is None and not resumption.is_replica:
            self._pending_file.truncate(0)
            return
        if saved is not None and "rows" not in saved:
            self._migrate_spool(saved["length"])
        elif saved is not None:
            self._row_count = saved["rows"]
            metadata = (pq.read_metadata(self.path).metadata or {}) if self._is_appending else {}
            is_merged = metadata.get(_ROW_COUNT_KEY) == b"%d" % self._row_count
            if is_merged and saved["length"]:  # The last run stopped between the merge and its snapshot.
                self._pending_file.truncate(0)
            elif self._pending_size < saved["length"]:
                log.warning(
                    "%s is missing or truncated; its pending rows for %s are lost", self._pending_path, self.path
                )
            elif resumption.is_replayable:
                self._pending_file.truncate(saved["length"])
        self._pending_file.truncate(max((end_offset for _, end_offset in self._read_pending_batches()), default=0))
        self._schema = self._get_pending_schema()

    def _check_existing_file(self) -> bool:
        """Return whether there is a file to append to. An unrelated file raises, or is deleted under `overwrite`."""
        resumption = self._resumption
        if not (self.path.exists() and self.path.stat().st_size):
            return False
        try:
            is_same_schema = set(pq.read_schema(self.path).names) <= set(self._schema.names)
        except pa.ArrowException:
            is_same_schema = False
        if is_same_schema and (resumption.saved is not None or resumption.is_replica):
            return True
        if not resumption.overwrite:
            raise build_conflict_error(self.path, resumption.saved)
        self.path.unlink()
        return False

    def _migrate_spool(self, length: int) -> None:
        """Rebuild the file from the first `length` bytes of the spool, which has all rows under snapshot format 1."""
        spool_path = self.path.with_name(f".{self.path.name}.spool")
        if spool_path.exists():
            self._pending_file.truncate(0)
            with spool_path.open("rb") as spool:
                while data := spool.read(min(1 << 24, length - spool.tell())):
                    write_all(self._pending_file, data, self.path)
            self._is_appending = False
            self._merge_pending_rows()
            spool_path.unlink()
        self._pending_file.truncate(0)

    def _read_pending_batches(self) -> Iterator[tuple[pa.RecordBatch, int]]:
        """Yield each complete pending batch, with the offset of its end."""
        with pa.OSFile(str(self._pending_path)) as file:
            try:
                for batch in pyarrow.ipc.open_stream(file):
                    yield batch, file.tell()
            except pa.ArrowInvalid, OSError:  # The file is empty, or a crash left a partial batch at its end.
                return

    def _get_pending_schema(self) -> pa.Schema:
        return next((batch.schema for batch, _ in self._read_pending_batches()), self._schema)

    def write(self, rows: Rows) -> None:
        table = convert_to_table(rows, self._schema)
        messages = []
        if not self._pending_size:
            self._schema = table.schema
            messages.append(table.schema.serialize())
        messages += [batch.serialize() for batch in table.select(self._schema.names).cast(self._schema).to_batches()]
        write_all(self._pending_file, b"".join(messages), self.path)
        self._row_count += len(table)

    def flush(self) -> Any:
        os.fsync(self._pending_file.fileno())
        return {"length": self._pending_size, "rows": self._row_count}

    def finish(self) -> None:
        self._is_appending = self._is_appending and self._check_existing_file()
        if self._pending_size or not self._is_appending:
            self._merge_pending_rows()
            self.has_changed_since_flush = True

    def _merge_pending_rows(self) -> None:
        """Atomically replace the Parquet file with one that includes the pending rows."""
        schema = self._get_pending_schema()
        if self._is_appending:  # The file keeps its columns. One whose type has changed, as an id's can, becomes text.
            schema = pa.schema(
                [
                    column if column.type == schema.field(column.name).type else (column.name, pa.string())
                    for column in pq.read_schema(self.path)
                ]
            )
        schema = schema.with_metadata({_ROW_COUNT_KEY: b"%d" % self._row_count})
        temporary_path = self._pending_path.with_suffix(".tmp")
        with temporary_path.open("wb") as file:
            with pq.ParquetWriter(file, schema) as writer:
                unwritten = schema.empty_table()
                for batch in self._read_all_batches():
                    unwritten = pa.concat_tables([unwritten, pa.table(batch).select(schema.names).cast(schema)])
                    # Row groups have a fixed size, so that the file does not depend on the batch sizes.
                    while len(unwritten) >= _ROW_GROUP_SIZE:
                        writer.write_table(unwritten[:_ROW_GROUP_SIZE].combine_chunks())
                        unwritten = unwritten[_ROW_GROUP_SIZE:]
                writer.write_table(unwritten.combine_chunks())
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(self.path)
        sync_directory(self.path.parent)
        self._pending_file.truncate(0)
        self._is_appending = True

    def _read_all_batches(self) -> Iterator[pa.RecordBatch]:
        if self._is_appending:
            yield from pq.ParquetFile(self.path).iter_batches()
        yield from (batch for batch, _ in self._read_pending_batches())

    def close(self) -> None:
        if not self._pending_size:
            self._pending_path.unlink(missing_ok=True)
        self._pending_file.close()
