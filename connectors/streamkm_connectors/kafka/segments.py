"""The columnar form in which records wait to be merged. It includes their decoded fields, so they are parsed once."""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy import ndarray

from streamkm_connectors.formats.text import Decoder, TextBatch, format_unambiguously
from streamkm_connectors.kafka.client import PartitionBatch
from streamkm_connectors.kafka.messages import MessageBatch
from streamkm_connectors.protocols import Columns, FieldSelector

#: Distinguishes the column of a decoded field from the other columns of a segment.
_FIELD_PREFIX = "field."


@dataclass(frozen=True)
class Segment:
    """A sequence of records."""

    table: pa.Table
    """The `line`, the `position` and any `error` of each record, and its decoded fields."""
    messages: ndarray
    """The client library's message object of each record."""

    @classmethod
    def from_batch(cls, batch: MessageBatch, partition_batches: list[PartitionBatch]) -> Segment:
        """Return the records of `batch`, which was built from `partition_batches`."""
        messages = np.fromiter(itertools.chain.from_iterable(fetched.messages for fetched in partition_batches), object)
        positions = batch.get_positions(np.arange(len(batch)))
        table = pa.table(
            {"line": batch.lines, "position": positions, "error": _encode_errors(batch.errors, len(batch))}
        )
        return cls(table, messages[batch.message_indices])

    @classmethod
    def concatenate(cls, segments: list[Segment]) -> Segment:
        """Join `segments`. A field that one of them lacks is null there, and a field of two types becomes text."""
        tables = [segment.table for segment in segments]
        try:
            table = pa.concat_tables(tables, promote_options="default")
        except pa.ArrowTypeError:
            table = pa.concat_tables(_convert_mixed_fields(tables), promote_options="default")
        return cls(table, np.concatenate([segment.messages for segment in segments]))

    def __len__(self) -> int:
        return len(self.messages)

    def __getitem__(self, rows: slice) -> Segment:
        return Segment(self.table[rows], self.messages[rows])

    @property
    def payload_bytes(self) -> int:
        return int(self.table["line"].nbytes)

    def take(self, rows: ndarray) -> Segment:
        """Return a copy of the records at the indices `rows`."""
        return Segment(self.table.take(rows), self.messages[rows])

    def replace_columns(self, columns: Columns) -> Segment:
        """Return these records with the fields and the errors of `columns`."""
        arrays = {
            "line": self.table["line"],
            "position": self.table["position"],
            "error": _encode_errors(columns.errors, len(self)),
        }
        fields = {_FIELD_PREFIX + name: values for name, values in columns.values.items()}
        return Segment(pa.table(arrays | fields), self.messages)

    def get_array(self, name: str) -> pa.Array:
        column = self.table[name]
        return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()

    def get_errors(self) -> dict[int, str]:
        errors = self.get_array("error")
        rows = np.flatnonzero(errors.is_valid().to_numpy(zero_copy_only=False))
        return dict(zip(rows.tolist(), errors.drop_null().to_pylist(), strict=True))

    def get_columns(self, decoder: Decoder) -> Columns:
        """Return the fields that `decoder` has decoded."""
        names = [name for name in self.table.column_names if name.startswith(_FIELD_PREFIX)]
        columns = Columns({name.removeprefix(_FIELD_PREFIX): self.get_array(name) for name in names}, self.get_errors())
        decoder.add_metadata(columns)
        return columns


def _encode_errors(errors: dict[int, str], row_count: int) -> pa.Array:
    return pa.array(map(errors.get, range(row_count)), pa.string()) if errors else pa.nulls(row_count, pa.string())


def _convert_mixed_fields(tables: list[pa.Table]) -> list[pa.Table]:
    """Return `tables` with text in each column whose type differs among them."""
    types_by_name = defaultdict(set)
    for table in tables:
        for field in table.schema:
            types_by_name[field.name].add(field.type)
    return [
        pa.table(
            {
                name: format_unambiguously(column.combine_chunks()) if len(types_by_name[name]) > 1 else column
                for name, column in zip(table.column_names, table.columns, strict=True)
            }
        )
        for table in tables
    ]


class SegmentQueue:
    """A FIFO queue of records. Its length is their number."""

    def __init__(self) -> None:
        self._segments = deque[Segment]()
        self._record_count = 0

    def __len__(self) -> int:
        return self._record_count

    def append(self, segment: Segment) -> None:
        self._segments.append(segment)
        self._record_count += len(segment)

    def peek(self, record_count: int) -> list[Segment]:
        """Return the first `record_count` records, or all if there are fewer."""
        segments = []
        for segment in self._segments:
            if record_count <= 0:
                break
            segments.append(segment if len(segment) <= record_count else segment[:record_count])
            record_count -= len(segment)
        return segments

    def pop(self, record_count: int) -> list[Segment]:
        """Remove and return the first `record_count` records."""
        segments = self.peek(record_count)
        for segment in segments:
            if len(head := self._segments.popleft()) > len(segment):
                self._segments.appendleft(head[len(segment) :])
            self._record_count -= len(segment)
        return segments


class MergedBatch(TextBatch):
    """The records of `segment` as a batch.

    `decoded` is a selector and its result. `decoder` parses the lines only for another selector.
    """

    def __init__(
        self,
        segment: Segment,
        decoder: Decoder,
        generation: str,
        get_key: Callable[[Any], bytes | None],
        decoded: tuple[FieldSelector, Columns] | None = None,
    ) -> None:
        messages = segment.messages
        super().__init__(
            segment.get_array("line"),
            decoder,
            segment.get_array("position").take,
            segment.get_errors(),
            generation,
            lambda rows: list(map(get_key, messages[rows])),
        )
        self._decoded = decoded

    def decode(self, selector: FieldSelector) -> Columns:
        return self._decoded[1] if self._decoded and self._decoded[0] == selector else super().decode(selector)
