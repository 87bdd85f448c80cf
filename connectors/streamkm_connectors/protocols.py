"""The interfaces that the pipeline requires of sources, batches and sinks."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import pyarrow as pa
from numpy import ndarray

#: The maximum number of field names that are tracked.
MAX_FIELDS = 10_000
FieldType = Literal["number", "text", "vector"]
#: Maps a field's name in the source to the type to decode it as, or to None to skip the field.
FieldSelector = Callable[[str], FieldType | None]


@dataclass
class PendingRecords:
    """The data besides field values that result rows need, so that a snapshot can store records that are pending."""

    positions: list[str]
    records: list[bytes]
    """Each record as JSON."""
    generation: str


@dataclass
class Columns:
    """A decoded batch: one array for each dotted field name, with one value per record. Numbers may still be text."""

    values: dict[str, pa.Array]
    #: The error message for each record that could not be decoded, by its index in the batch.
    errors: dict[int, str] = field(default_factory=dict)
    #: The decimal mark of each text field for which the source knows it.
    decimal_marks: dict[str, str] = field(default_factory=dict)
    #: The name of every field in the batch, selected or not.
    field_names: Sequence[str] = ()
    #: The text fields whose values are unquoted integers in the source.
    integer_fields: frozenset[str] = frozenset()
    #: The number of records. Only the reader sets it, for the schema inference sample, which outlives its batches.
    record_count: int = 0
    pending: PendingRecords | None = None


class Batch(abc.ABC):
    """Consecutive records, not yet decoded."""

    #: Distinguishes records that have equal positions, as in the successive files of a log rotation.
    generation: str = ""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def decode(self, selector: FieldSelector) -> Columns:
        """Decode the fields for which `selector` returns a type."""

    @abc.abstractmethod
    def get_positions(self, rows: ndarray) -> pa.Array:
        """Return the source position, as text, of the records at the indices `rows`."""

    @abc.abstractmethod
    def get_raw_text(self, row: int) -> str:
        """Return the undecoded text of the record at the index `row`."""

    @abc.abstractmethod
    def get_records(self, rows: ndarray) -> list[dict[str, Any]]:
        """Return the records at the indices `rows` as dicts."""

    def get_message_keys(self, rows: ndarray) -> list[bytes | None]:
        """Return the message key, or None, of the records at the indices `rows`."""
        return [None] * len(rows)


class EventTimeDecoder(NamedTuple):
    """How a source obtains the event times of its records."""

    selector: FieldSelector
    """The selector with which the pipeline will decode the records, so that the source can reuse its own result."""
    decode_times: Callable[[Columns, int], ndarray]
    """Given the selected columns and their length, returns each record's Unix time, or NaN if it has none."""


#: Given consecutive records of one partition, returns the decoder of their event time, or None if it finds none.
EventTimeResolver = Callable[[Batch], EventTimeDecoder | None]


class Source(abc.ABC):
    """The base class of record sources. A subclass implements `read` and `position`, and usually `resume`.

    Attributes
    ----------
    exhausted
        Whether every record has been read. `read` sets it. A live source ends only if it is configured to.
    live
        Whether the source may wait for records that do not exist yet.

    Examples
    --------
    >>> import streamkm
    >>> class ListSource(streamkm.Source):
    ...     live = False
    ...
    ...     def __init__(self, records):
    ...         self.records = records
    ...
    ...     def resume(self, positions):
    ...         self.offset = positions.get("list", 0)
    ...
    ...     def read(self, limit):
    ...         start = self.offset
    ...         self.offset = min(start + limit, len(self.records))
    ...         self.exhausted = self.offset == len(self.records)
    ...         return streamkm.batch_of(self.records[start : self.offset], "list", start)
    ...
    ...     def position(self):
    ...         return {"list": self.offset}
    >>> streamkm.run(ListSource([{"amount": 50 + i * 37 % 11} for i in range(100)])).n_records
    100
    """

    exhausted = False
    live = True
    #: Whether a rerun reads the same records in the same order, so that a record's index can serve as its id.
    is_ordered = True
    #: Whether more records are known to be available, so that the next read will not block.
    has_backlog = False
    #: Whether the backlog interleaves several partitions, each ordered by time independently of the others.
    is_multi_partition = False
    #: Whether the last batch is part of a merge of all partitions by event time.
    is_merged = False
    #: Whether `commit` lets the upstream system discard records. If so, reading pauses until a commit is complete.
    acknowledges_on_commit = True
    #: The number of empty rows and tombstones, which do not count as records.
    skipped_count = 0
    #: The number of change events for deleted rows, which do not count as records either.
    delete_count = 0
    #: Whether a restart from the initial position delivers all the same records again.
    is_replayable = False
    #: Why the source is currently unreadable, or None.
    error_message: str | None = None

    def resume(self, positions: dict[str, Any]) -> None:  # noqa: B027
        """Restore the read position. `streamkm.run` calls this before any other method.

        Parameters
        ----------
        positions
            What `position` returned for the last snapshot, or an empty dict if there is no snapshot.
        """

    @abc.abstractmethod
    def read(self, limit: int) -> Batch | None:
        """Return the next batch, or None if no record arrived within a short timeout.

        Parameters
        ----------
        limit
            The maximum number of records in the batch.
        """

    @abc.abstractmethod
    def position(self) -> dict[str, Any]:
        """Return plain data from which a new source resumes after the last batch, under a key for this source type."""

    def merge_by_event_time(self, resolve_time: EventTimeResolver | None) -> None:  # noqa: B027
        """Merge the partitions by event time from now on, if the source has several and is able to.

        Parameters
        ----------
        resolve_time
            Finds the event time in a sample of records. None means that they have none, and ends the merge.
        """

    def close(self) -> None:  # noqa: B027
        """Release all resources. It is called whether the run succeeded or failed."""

    def commit(self, receipt: str) -> None:  # noqa: B027
        """Acknowledge to the upstream system that a snapshot stores the current position.

        Parameters
        ----------
        receipt
            The checkpoint id of that snapshot if the commit is transactional, and otherwise an empty string.
        """

    def finish(self) -> None:  # noqa: B027
        """Handle the end of the run. It is called after the final commit."""

    def get_progress(self) -> float | None:
        """Return the fraction of the source that has been read, or None if its size is unknown."""
        return None

    def get_lag(self) -> dict[tuple[str, int], int]:
        """Return the number of unread offsets, by topic and partition."""
        return {}


class Sink(abc.ABC):
    """The base class of destinations for one result stream. A subclass implements `write`, and usually `flush`.

    Examples
    --------
    >>> import streamkm
    >>> class CountingSink(streamkm.Sink):
    ...     def resume(self, saved):
    ...         self.row_count = saved or 0
    ...
    ...     def write(self, rows):
    ...         self.row_count += len(rows)
    ...
    ...     def flush(self):
    ...         return self.row_count
    >>> sink = CountingSink()
    >>> detector = streamkm.run([{"amount": 50 + i * 37 % 11} for i in range(100)], output=sink)
    >>> sink.row_count
    100
    """

    #: The key under which a snapshot stores the return value of `flush`.
    state_key = ""
    #: Whether `finish` has changed the value that `flush` would return.
    has_changed_since_flush = False
    #: Whether rows must be passed to `write_keyed` instead of `write`.
    uses_message_keys = False
    #: Why deliveries are currently failing, or None.
    error_message: str | None = None
    #: The number of rows that the receiver has permanently refused.
    refused_count = 0

    @property
    def undelivered_count(self) -> int:
        """The number of rows that were written but are not yet delivered."""
        return 0

    def resume(self, saved: Any) -> None:  # noqa: B027
        """Restore the sink's state. `streamkm.run` calls this before any other method.

        Parameters
        ----------
        saved
            What `flush` returned for the last snapshot, or None if there is no snapshot.
        """

    @abc.abstractmethod
    def write(self, rows: pa.Table | list[dict[str, Any]]) -> None:
        """Start delivering `rows` immediately. Blocking here applies backpressure to the source.

        Parameters
        ----------
        rows
            An Arrow table for the `output` stream, and a list of dicts for every other stream.
        """

    def write_keyed(self, rows: pa.Table | list[dict[str, Any]], keys: list[bytes]) -> None:
        """Write `rows`, each with its message key in `keys`."""
        self.write(rows)

    def wait_for_capacity(self) -> None:  # noqa: B027
        """Block while too many rows are undelivered. If this raises, a snapshot is still written."""

    def flush(self) -> Any:
        """Make all written rows durable, or raise. Return plain data from which a new sink resumes."""
        return None

    def finish(self) -> None:  # noqa: B027
        """Handle the successful end of the run. No write follows."""

    def close(self) -> None:  # noqa: B027
        """Release all resources. It is called whether the run succeeded or failed."""
