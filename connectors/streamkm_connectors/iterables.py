"""Connectors for Python objects: a source over an iterable of dicts, and a sink that calls a function per row."""

import itertools
import queue
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from streamkm_connectors.formats.encode import encode_json, encode_json_lines
from streamkm_connectors.formats.json_lines import JsonDecoder, parse_record
from streamkm_connectors.formats.text import TextBatch, format_positions
from streamkm_connectors.protocols import Batch, Sink, Source

_READ_TIMEOUT_SECONDS = 0.1
_MAX_PREFETCHED_RECORDS = 8192


def batch_of(records: Iterable[Mapping[str, Any]], name: str = "record", first: int = 1) -> Batch:
    """Build a batch from dicts, for `Source.read` to return.

    Parameters
    ----------
    records : iterable of mapping
        The records. Nested mappings become fields with dotted names.
    name : str, default="record"
        The prefix of the positions that alerts and rejects report, which have the form `name:number`.
    first : int, default=1
        The number of the first record. The others are numbered consecutively.

    Returns
    -------
    Batch
        The records, not yet decoded into columns.

    Examples
    --------
    >>> batch = batch_of([{"amount": 12.5}, {"amount": 7}], name="payments", first=17)
    >>> len(batch)
    2
    """
    return _build_batch([encode_json(record) for record in records], name, first, JsonDecoder())


def _build_batch(lines: list[bytes], name: str, first_number: int, decoder: JsonDecoder) -> Batch:
    array = pa.array([line + b"\n" for line in lines], pa.binary())
    return TextBatch(array, decoder, lambda rows: format_positions(name, first_number + np.asarray(rows)), {}, "")


class IterableSource(Source):
    """A source over `records`. It cannot be replayed, so its position is only a record count.

    A background thread consumes the iterable, so that a record's results do not wait for the next record.
    """

    def __init__(self, records: Iterable[Mapping[str, Any]]) -> None:
        self._queue: queue.Queue[bytes | BaseException] = queue.Queue(_MAX_PREFETCHED_RECORDS)
        self._decoder = JsonDecoder()
        self._record_count = 0
        #: The exception that ended the iteration: `StopIteration`, or an error for `read` to raise.
        self._final_exception: BaseException | None = None
        self._is_closed = False
        threading.Thread(target=self._enqueue_records, args=(records,), daemon=True).start()

    def _enqueue_records(self, records: Iterable[Mapping[str, Any]]) -> None:
        try:
            for record in itertools.takewhile(lambda _: not self._is_closed, records):
                self._queue.put(encode_json(record))
            raise StopIteration
        except BaseException as exception:
            self._queue.put(exception)

    def read(self, limit: int) -> Batch | None:
        if self._final_exception is not None:
            raise self._final_exception
        lines: list[bytes] = []
        while len(lines) < limit and self._final_exception is None:
            try:
                item = self._queue.get(block=not lines, timeout=_READ_TIMEOUT_SECONDS)
            except queue.Empty:
                break
            if isinstance(item, bytes):
                lines.append(item)
            else:
                self._final_exception = item
        self.exhausted = isinstance(self._final_exception, StopIteration)
        first_number = self._record_count + 1
        self._record_count += len(lines)
        return _build_batch(lines, "record", first_number, self._decoder) if lines else None

    def position(self) -> dict[str, Any]:
        return {"iterable": self._record_count}

    def close(self) -> None:
        self._is_closed = True
        while not self._queue.empty():  # Unblocks the background thread.
            self._queue.get()


class FunctionSink(Sink):
    """A sink that calls `callback` with each row, as a dict."""

    def __init__(self, callback: Callable[[dict[str, Any]], object]) -> None:
        self._callback = callback

    def write(self, rows: pa.Table | list[dict[str, Any]]) -> None:
        for row in (
            rows if isinstance(rows, list) else map(parse_record, encode_json_lines(rows).decode().split("\n")[:-1])
        ):
            self._callback(row)
