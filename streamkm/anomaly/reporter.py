"""Turns the kernel's results for some records into alerts, and feeds them and the series events to the incidents."""

import functools
import math
from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy import ndarray

from streamkm.anomaly import step
from streamkm.anomaly.feedback.examples import build_examples, describe_alerts
from streamkm.anomaly.incidents.incident import Trigger
from streamkm.anomaly.incidents.machine import Subject
from streamkm.anomaly.results import ALERT, IN_SHIFT, INCIDENT_FLAGS, IS_SERIES, SUPPRESSION_REASONS
from streamkm.anomaly.scores import Alert, ScoreBatch, build_reasons, build_terms
from streamkm.schema.keys import normalize_key
from streamkm.schema.records import Records

if TYPE_CHECKING:
    from streamkm.anomaly.model import AnomalyModel


#: A gap is reported as rejects if at least this many rejected records came just before its end.
MIN_REJECT_COUNT = 5


class Reporter:
    """For the `records` that are at `rows` of `buffers`, and of which the first has the number `first_number`."""

    def __init__(
        self, model: AnomalyModel, records: Records, buffers: step.Buffers, rows: slice, first_number: int | None = None
    ) -> None:
        self._model = model
        self._machine = model.incidents
        self._records = records
        self._buffers = buffers
        self._first_row = rows.start
        self._results = buffers.results[rows]
        self._times = buffers.times[rows]
        record_count = int(model.stream["record_count"][0])
        self._first_number = record_count - len(records) if first_number is None else first_number
        #: The first row at which a deadline may still be handled.
        self._next_row = 0
        #: Whether the gap before the only record was reported while it lasted, by wall-clock time.
        self._is_gap_reported = False

    def report(self) -> ScoreBatch:
        model, results = self._model, self._results
        batch = ScoreBatch.from_results(self._records, model.population.centroids, results, model.threshold)
        if not len(results):
            return batch
        if batch.suppressions.any():
            counts = Counter(SUPPRESSION_REASONS[each] or "" for each in batch.suppressions[batch.suppressions > 0])
            model.feedback.suppressed_counts = dict(counts + Counter(model.feedback.suppressed_counts))
        if self._machine.store.stream_incidents:
            first = self._build_subjects(np.zeros(1, np.intp), np.zeros(1, bool))[0]
            self._is_gap_reported = self._machine.end_silence(first) and len(results) == 1
        rows = np.flatnonzero(results["flags"] & INCIDENT_FLAGS)
        if len(rows):
            self._report_rows(rows, batch.alerts)
        self._expire_until(len(results) - 1)
        return batch

    def get_last_subject(self, is_for_key: bool = False) -> Subject:
        """Return the last record, as evidence about its series or, if `is_for_key`, about its key."""
        return self._build_subjects(np.array([len(self._results) - 1]), self._results["series"][-1:] + is_for_key > 0)[
            0
        ]

    def report_series_events(self, events: int) -> None:
        """Report the silences and stuck values that the last record has shown."""
        model, machine = self._model, self._machine
        subject = self.get_last_subject()
        stream_subject = subject._replace(key_hash=0, key=None)
        watermark, table = model.stream["watermark"][0], model.keys.series
        if events & step.GAP_STARTED:
            rejects = self._records.reject_counts
            has_rejects = bool(len(rejects) and rejects[-1] >= MIN_REJECT_COUNT)
            machine.suspected_gap = None if self._is_gap_reported else (subject.trigger, has_rejects)
        if events & step.STREAM_SILENCE and machine.suspected_gap is not None:
            trigger, has_rejects = machine.suspected_gap
            ending = stream_subject._replace(trigger=trigger)
            machine.begin_silence(ending, float(watermark["silence_start"]), "rejects" if has_rejects else "silence")
            machine.end_silence(ending)
        if events & step.KEY_SILENCE:
            series = table.rows[model.stream["silent_series"][0]]
            key_hash = int(series["key_hash"])
            usual_gap = float(series["pace"]["usual_gap"])
            silent = Subject(subject.trigger, key_hash, model.keys.names[key_hash], subject.elapsed, usual_gap)
            machine.begin_silence(silent, float(series["heard_time"]))
        index = self._results["series"][-1]
        if events & step.KEY_RETURNED:
            series = table.rows[index]
            if not series["is_silent"]:
                machine.begin_silence(subject, float(series["heard_time"]))
            machine.end_silence(subject)
            series["is_silent"] = False
            series["heard_time"], series["heard_skipped"] = watermark["time"], watermark["skipped"]
        if events & step.STUCK_CHANGED:
            trackers = table.trackers[index]
            features = model.population.features[model.population.categorical_count :]
            for j in np.flatnonzero(trackers["has_stuck_changed"] & trackers["is_stuck"]).tolist():
                machine.set_stuck(
                    subject, features[j], float(trackers["previous"][j]), int(trackers["repeat_count"][j])
                )
            if not trackers["is_stuck"].any():
                machine.clear_stuck(subject)
            trackers["has_stuck_changed"] = False

    def _report_rows(self, rows: ndarray, alerts_out: ndarray) -> None:
        results, machine = self._results[rows], self._machine
        flags = results["flags"]
        is_alert = flags & ALERT > 0
        # A key without a series has its own incident for each alert, unless the whole stream has shifted.
        is_for_key = (results["series"] > 0) | (is_alert & (flags & IN_SHIFT == 0))
        flags = np.where(is_for_key & (results["series"] == 0), flags & (0xFF ^ IS_SERIES), flags)
        subjects = self._build_subjects(rows, is_for_key)
        alerts = iter(self._build_alerts(rows[is_alert]) if is_alert.any() else ())
        for row, subject, row_flags, score in zip(
            rows.tolist(), subjects, flags.tolist(), results["score"].tolist(), strict=True
        ):
            self._expire_until(row)
            if not row_flags & ALERT:
                machine.add_normal_record(subject, row_flags)
                continue
            reasons, terms, group, sequence_number = next(alerts)
            incident = machine.add_alert(subject, row_flags, score, reasons)
            extent = incident.describe_extent(subject.trigger) if incident and incident.is_case else ""
            alerts_out[row] = Alert(reasons, terms, group, sequence_number, incident.id if incident else 0, extent)

    def _build_alerts(self, rows: ndarray) -> list[tuple[Any, ...]]:
        model, records, buffers = self._model, self._records, self._buffers
        results, times = self._results[rows], self._times[rows]
        raw, details = buffers.raw[self._first_row + rows], buffers.details[self._first_row + rows]
        examples = build_examples(results, times + buffers.utc_offsets[self._first_row + rows])
        describe_alerts(examples, raw, times, details)
        first_sequence_number = model.feedback.alerts.append(raw, examples)
        assert model.population.centroids is not None
        nearest_ids = {name: ids[rows] for name, ids in records.nearest_ids.items()}
        is_timed = model.time is not None
        reasons = build_reasons(details, model.population.centroids, records.category_names, is_timed, nearest_ids)
        numbers = range(first_sequence_number, first_sequence_number + len(rows))
        return list(zip(reasons, build_terms(results), results["group"].tolist(), numbers, strict=True))

    def _build_triggers(self, rows: ndarray) -> list[Trigger]:
        numbers = (self._first_number + rows).tolist()
        ids = numbers if self._records.ids is None else self._records.ids.take(rows).to_pylist()
        return list(map(Trigger, numbers, ids, self._times[rows].tolist(), strict=True))

    def _build_subjects(self, rows: ndarray, is_for_key: ndarray) -> list[Subject]:
        results, keys = self._results[rows], self._records.keys
        key_hashes = np.where(is_for_key, results["key_hash"], 0).tolist()
        texts = [None] * len(rows) if keys is None else keys.take(rows).to_pylist()
        names = [normalize_key(text) if key_hash else None for key_hash, text in zip(key_hashes, texts, strict=True)]
        times = results["elapsed"].tolist(), results["usual_gap"].tolist()
        return list(map(Subject, self._build_triggers(rows), key_hashes, names, *times, strict=True))

    @functools.cached_property
    def _elapsed(self) -> ndarray:
        return np.maximum.accumulate(self._results["elapsed"])

    def _expire_until(self, last_row: int) -> None:
        """Handle the deadlines that come by `last_row`, each at the first record that reaches it."""
        while True:
            number, elapsed = self._machine.next_deadlines
            row = max(self._next_row, number - self._first_number)
            if elapsed < math.inf and elapsed <= self._elapsed[last_row]:
                row = min(row, max(self._next_row, int(self._elapsed.searchsorted(elapsed))))
            if row > last_row:
                self._next_row = last_row + 1
                return
            self._machine.expire(self._build_triggers(np.array([int(row)]))[0], float(self._elapsed[int(row)]))
            self._next_row = int(row) + 1
