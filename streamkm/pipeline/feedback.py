"""Reads analysts' verdicts from a second source, beside the records."""

import contextlib
import logging
import queue
import threading
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from streamkm_connectors.formats.numbers import cast_to_string
from streamkm_connectors.protocols import Batch, Source

from streamkm.anomaly.feedback.feedback import Feedback
from streamkm.errors import InputError
from streamkm.schema.labels import parse_label
from streamkm.schema.names import normalize_name

log = logging.getLogger(__name__)

_FIELDS = "alert_id", "label"
_BATCH_SIZE = 1024
_MAX_QUEUED_BATCHES = 16

#: Opens the verdict source at a saved position. If the flag is true it is followed, otherwise read to its end.
SourceFactory = Callable[[dict[str, Any], bool], contextlib.AbstractContextManager[Source]]


class Verdict(NamedTuple):
    position: str
    alert_id: str
    label: bool


class _Checksum(NamedTuple):
    """The number of verdicts read so far and their CRC-32, which reveals an edit anywhere in a file."""

    verdict_count: int = 0
    crc: int = 0

    def extend(self, verdicts: list[Verdict]) -> _Checksum:
        data = "".join(f"{verdict.alert_id}\0{verdict.label:d}" for verdict in verdicts).encode()
        return _Checksum(self.verdict_count + len(verdicts), zlib.crc32(data, self.crc))


@dataclass(frozen=True)
class VerdictBatch:
    position: dict[str, Any]
    """The state from which a later run resumes after this batch."""
    verdicts: list[Verdict] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    is_reread: bool = False
    """Whether the verdicts come from an edited file, so that most of them have been applied already."""


class FeedbackReader(contextlib.AbstractContextManager["FeedbackReader"]):
    """Reads verdicts on a background thread.

    The first call of `poll` returns all that the source holds, so those verdicts precede every record.
    """

    def __init__(self, open_source: SourceFactory, position: dict[str, Any], follow: bool) -> None:
        self._open_source = open_source
        self._position = position
        self._checksum = _Checksum(*position.get("checksum", ()))
        #: `None` marks the end of the verdicts that were there at the start.
        self._queue: queue.Queue[VerdictBatch | Exception | None] = queue.Queue(_MAX_QUEUED_BATCHES)
        self._closed = threading.Event()
        self._has_caught_up = False
        self._thread = threading.Thread(target=self._run, args=(follow,), daemon=True)
        self._thread.start()

    def _run(self, follow: bool) -> None:
        try:
            if "files" in self._position:
                self._resume_files()
            else:
                self._enqueue_new_verdicts(follow=False)
            self._queue.put(None)
            if follow:
                self._enqueue_new_verdicts(follow=True)
        except Exception as error:
            self._queue.put(error)

    def _resume_files(self) -> None:
        """Read the appended verdicts, and then the latest verdict on each alert if the files were edited."""
        batches = list(self._read_batches({}, follow=False))
        verdicts = [verdict for batch in batches for verdict in batch.verdicts]
        is_edited = _Checksum().extend(verdicts[: self._checksum.verdict_count]) != self._checksum
        errors = []
        try:
            self._enqueue_new_verdicts(follow=False)
        except InputError:  # the files are readable, so it is the saved position that no longer applies
            is_edited = True
            self._position = batches[-1].position
            errors = [error for batch in batches for error in batch.errors]
        self._checksum = _Checksum().extend(verdicts)
        latest = {verdict.alert_id: verdict for verdict in verdicts if is_edited}
        self._queue.put(VerdictBatch(self._get_resume_state(), list(latest.values()), errors, is_reread=True))

    def _enqueue_new_verdicts(self, follow: bool) -> None:
        for batch in self._read_batches(self._position, follow):
            self._position = batch.position
            self._checksum = self._checksum.extend(batch.verdicts)
            self._queue.put(VerdictBatch(self._get_resume_state(), batch.verdicts, batch.errors))

    def _get_resume_state(self) -> dict[str, Any]:
        return self._position | {"checksum": list(self._checksum)}

    def _read_batches(self, position: dict[str, Any], follow: bool) -> Iterator[VerdictBatch]:
        """Yield the batches after `position`, and then an empty one with the final position."""
        with self._open_source(position, follow) as source:
            while not (source.exhausted or self._closed.is_set()):
                if batch := source.read(_BATCH_SIZE):
                    yield _parse_verdicts(batch, source.position())
            yield VerdictBatch(source.position())

    def poll(self) -> Iterator[VerdictBatch]:
        """Yield the batches that have arrived. Only the first call blocks."""
        while not (self._has_caught_up and self._queue.empty()):
            item = self._queue.get()
            if item is None:
                self._has_caught_up = True
            elif isinstance(item, Exception):
                raise item
            else:
                yield item

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        while self._thread.is_alive():
            with contextlib.suppress(queue.Empty):
                self._queue.get(timeout=0.05)


def _parse_verdicts(batch: Batch, source_position: dict[str, Any]) -> VerdictBatch:
    columns = batch.decode(lambda name: "text" if normalize_name(name) in _FIELDS else None)
    texts = {normalize_name(name): cast_to_string(values).to_pylist() for name, values in columns.values.items()}
    positions = batch.get_positions(np.arange(len(batch))).to_pylist()
    alert_ids, label_texts = (texts.get(name, [None] * len(batch)) for name in _FIELDS)
    result = VerdictBatch(source_position)
    for row, (position, alert_id, label_text) in enumerate(zip(positions, alert_ids, label_texts, strict=True)):
        label = parse_label(label_text or "")
        if alert_id and label is not None and row not in columns.errors:
            result.verdicts.append(Verdict(position, alert_id, label))
        else:
            reason = "its label is neither true nor false" if alert_id else "it has no alert_id"
            result.errors.append(f"{position}: {columns.errors.get(row, reason)}")
    return result


def apply_verdicts(batch: VerdictBatch, feedback: Feedback) -> None:
    """Give the verdicts of `batch` to `feedback`, and log their outcomes."""
    verdicts: Iterable[Verdict] = batch.verdicts
    if batch.is_reread:
        verdicts = (verdict for verdict in verdicts if feedback.get_label(verdict.alert_id) != verdict.label)
    outcomes = [(feedback.label_alert(verdict.alert_id, verdict.label), verdict.position) for verdict in verdicts]
    for error in batch.errors:
        feedback.labels.count_outcome("unreadable")
        log.warning("the verdict at %s", error)
    if unknown := [position for outcome, position in outcomes if outcome == "unknown"]:
        log.warning("%d of the verdicts are for unknown alerts, as at %s", len(unknown), unknown[0])
    if counts := Counter(outcome for outcome, _ in outcomes):
        log.info("verdicts: %s", ", ".join(f"{count:,} {outcome}" for outcome, count in counts.items()))
