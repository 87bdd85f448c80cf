"""The detector's model: it drives the compiled path over records, and handles the rare events in Python."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from numpy import ndarray

from streamkm.anomaly import step
from streamkm.anomaly.buffers import allocate_buffers, build_input_buffers
from streamkm.anomaly.config import Policy, build_settings
from streamkm.anomaly.feedback.examples import build_examples, describe_alerts
from streamkm.anomaly.feedback.feedback import Feedback
from streamkm.anomaly.incidents.incident import Trigger
from streamkm.anomaly.incidents.machine import IncidentMachine, Subject
from streamkm.anomaly.keys.scorer import SHARED
from streamkm.anomaly.keys.store import KeyStore
from streamkm.anomaly.population import PopulationModel
from streamkm.anomaly.rebaseline import rebaseline_population
from streamkm.anomaly.reporter import Reporter
from streamkm.anomaly.scores import Reasons, ScoreBatch, build_reasons
from streamkm.anomaly.scoring.combiner import build_prior_weights
from streamkm.anomaly.scoring.distance_to_measure import measure_rows
from streamkm.anomaly.series.event_time import FIRST_GAP_COUNT, is_silent_after
from streamkm.anomaly.vectors import VectorFeatures
from streamkm.anomaly.view import DetectorView
from streamkm.cluster.online.core import OnlineKMeans
from streamkm.cluster.online.events import EventLog
from streamkm.cluster.stream.recent import CAPACITY
from streamkm.defaults import FIRST_RESULT_RECORD_COUNT
from streamkm.kernels.jit import get_entry_point
from streamkm.schema.feature_mapping import FeatureMapping
from streamkm.schema.keys import hash_keys
from streamkm.schema.records import Records

#: `score_batch` scores this many records at a time, to bound its memory.
_SCORED_CHUNK_SIZE = 4096


def build_stream() -> ndarray:
    stream = np.zeros(1, step.STREAM)
    stream["watermark"]["time"] = stream["watermark"]["peak"] = np.nan
    stream["incident_deadline"] = np.inf
    stream["is_ordered"] = stream["is_watching_keys"] = stream["has_population"] = True
    return stream


def _process_rows(*arguments: Any) -> tuple[int, int]:
    result: tuple[int, int] = get_entry_point(step.process_rows, *arguments)(*arguments)
    return result


def _wrap_key(key: bytes) -> pa.Array | None:
    return pa.array([key], pa.string()) if key else None


@dataclass
class AnomalyModel:
    population: PopulationModel
    keys: KeyStore
    feedback: Feedback
    time: Hashable | None = None
    """The names of the fields with the event time and with the key."""
    key: Any = None
    timezone: str | None = None
    stream: ndarray = field(default_factory=build_stream)
    utc_offsets: ndarray = field(default_factory=lambda: np.zeros(CAPACITY))
    """One for each of the population's recent records."""
    incidents: IncidentMachine = field(default_factory=IncidentMachine)
    vectors: VectorFeatures = field(default_factory=VectorFeatures)

    def __post_init__(self) -> None:
        self._pending: list[Records] = []
        self._buffers: step.Buffers
        #: The record counts at which the open step ends, and at which Python next has work.
        self._step_end: int
        self._next_stop: float
        self._rebind(has_new_shape=True)

    @classmethod
    def create(
        cls, clusterer: OnlineKMeans, policy: Policy, seed: int | None, categorical: Sequence[Hashable]
    ) -> AnomalyModel:
        population = PopulationModel.create(clusterer, seed, categorical)
        population.policy = policy
        return cls(population, KeyStore.empty(0, len(categorical)), Feedback.empty(len(categorical)))

    def __getstate__(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in dataclasses.fields(self)} | {"_pending": self._pending}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._rebind(has_new_shape=True)

    @property
    def clusters(self) -> PopulationModel:
        return self.population

    @property
    def policy(self) -> Policy:
        return self.population.policy

    @property
    def key_names(self) -> list[Any]:
        return self.key if isinstance(self.key, list) else [] if self.key is None else [self.key]

    @property
    def events(self) -> EventLog:
        return self.population.events

    @property
    def is_ready(self) -> bool:
        return self.population.is_ready

    @property
    def threshold(self) -> float:
        return math.inf if self.population.centroids is None else self._threshold

    @property
    def out_of_order_counts(self) -> dict[str, int]:
        """The records whose event time was far behind the watermark, or far ahead of it."""
        watermark = self.stream["watermark"][0]
        return {"late": int(watermark["late_count"]), "early": int(watermark["early_count"])}

    def build_view(self) -> DetectorView | None:
        return DetectorView.from_detector(self)

    def forget_incidents(self) -> None:
        """Drop all incidents, since none of them has been reported."""
        self.incidents = IncidentMachine()

    def discard_pending(self) -> None:
        """Give no scores to the first records."""
        self._pending = []

    def configure(self, *, is_ordered: bool | None = None, is_watching_keys: bool | None = None) -> None:
        """Say whether the order of the records means anything, and whether a key may be reported as silent."""
        for name, value in ("is_ordered", is_ordered), ("is_watching_keys", is_watching_keys):
            if value is not None:
                self.stream[name] = value

    def set_policy(self, policy: Policy) -> None:
        has_less_memory = policy.key_memory < self.policy.key_memory
        self.population.policy = policy
        if has_less_memory and self.keys.table.key_count:
            self._make_room()
        self._rebind(has_new_shape=True)

    def set_time_field(self, name: Hashable | None) -> None:
        if name is not None:
            self.population.enable_event_time()
        if name != self.time:
            self.time = name
            self._rebind(has_new_shape=True)

    def set_key_field(self, name: Any) -> None:
        self.key = name
        self._rebind()

    def extend_features(self, features: Sequence[Hashable]) -> None:
        """Use `features`, which are the current ones followed by any new numeric ones."""
        population = self.population
        if len(features) > len(population.features):
            count = population.categorical_count
            self._reindex_features(FeatureMapping.from_features(population.features, count, features, count))
            self._pending = [records.pad_features(len(features)) for records in self._pending]
            population.extend_features(features)
            self._rebind(has_new_shape=True)

    def migrate_to(self, target: AnomalyModel) -> AnomalyModel:
        """Return a model with the features and the key of the untrained `target`, and all that this one can pass on."""
        old, new = self.population, target.population
        if old.can_extend_to(new) and target.key == self.key:
            self.extend_features(new.features)
            self.set_time_field(target.time)
            self.set_policy(new.policy)
            return self
        mapping = old.map_features_to(new)
        new.groups.next_id[:] = old.groups.next_id
        if (recent := old.get_recent_records_for(new)) is not None:
            target.configure(is_ordered=False)
            target.feed(recent)
            target.flush()
        new.continue_from(old)
        self._reindex_features(mapping)
        self.incidents.keep_features(new.features)
        if target.key != self.key:
            self.keys = KeyStore.empty(new.numeric_count, new.categorical_count)
        self.population, self.time, self.key = new, target.time, target.key
        self.vectors.keep_features(new.features)
        self.utc_offsets = target.utc_offsets
        self._update_routes()
        self._rebind(has_new_shape=True)
        return self

    def follow(self, learner: AnomalyModel) -> None:
        """Take the learned state of `learner`, as a replica does. Event time, series and incidents stay."""
        self.population, self.feedback, self.vectors = learner.population, learner.feedback, learner.vectors
        self.utc_offsets = learner.utc_offsets
        if self.key is not None:
            self.keys.merge_from(learner.keys)
        self._rebind(has_new_shape=True)

    def score_batch(self, records: Records) -> ScoreBatch:
        """Score `records` without changing the model. A series takes them as its next values."""
        return self._score(records, is_explained=False)[0]

    def explain(self, records: Records) -> list[Reasons]:
        centroids = self.population.centroids
        if centroids is None:
            return [[] for _ in range(len(records))]
        batch, buffers = self._score(records, is_explained=True)
        nearest_ids = batch.segments[0].records.nearest_ids
        return build_reasons(buffers.details, centroids, records.category_names, self.time is not None, nearest_ids)

    def explain_rows(self, records: Records) -> tuple[ndarray, ndarray]:
        """Return the `RESULT` and the `DETAIL` values of each of `records`, without changing the model."""
        buffers = self._score(records, is_explained=True)[1]
        return buffers.results, buffers.details

    def label_record(self, records: Records, label: bool) -> str:
        """Take a verdict on the one record in `records`."""
        buffers = self._score(records, is_explained=True)[1]
        example = build_examples(buffers.results, buffers.times + buffers.utc_offsets)
        describe_alerts(example, buffers.raw, buffers.times, buffers.details)
        return self.feedback.label_record(buffers.raw, example, label)

    def score_packed(self, record: bytes, time: float, utc_offset: float, key: bytes) -> float:
        """Return the score of a packed record, or NaN if it has a value that is out of range."""
        self._apply_feedback()
        score: float = self._score_record(record, time, utc_offset, key, 0, step.SCORE)[0]
        return score

    def learn_packed(self, record: bytes, time: float, utc_offset: float, key: bytes) -> bool:
        """Learn a packed record whose category names are in `recent`. Return False if it needs `feed` instead."""
        recent = self.population.recent
        if recent.count < FIRST_RESULT_RECORD_COUNT:
            return False
        self._apply_feedback()
        row = recent.count % CAPACITY
        events = self._learn_record(record, time, utc_offset, key, row, step.LEARN)[1]
        if events & (step.INVALID | step.TABLE_FULL):
            return False
        recent.count += 1
        if events or recent.count >= self._next_stop:
            records = Records(recent.raw[row : row + 1], category_names=recent.category_names, keys=_wrap_key(key))
            self._finish_rows(records, slice(row, row + 1), events & ~step.INCIDENT_WORK, step.LEARN)
        return True

    def feed(self, records: Records, learn: bool = True) -> ScoreBatch:
        """Score `records` in order, and learn them. Return the scores that are due: the very first come late.

        Without `learn`, keys, series and incidents are still followed, but what all records share stays as it is.
        """
        records = self.vectors.convert(records, self.population, learn=learn or bool(self.stream["is_ordered"][0]))
        mode = step.LEARN if learn else step.FOLLOW
        parts = []
        start = 0
        while start < len(records):
            self._apply_feedback()
            chunk = records[start : start + self.population.remaining_capacity]
            parts += self._feed_chunk(chunk, mode)
            start += len(chunk)
        return ScoreBatch.concatenate(parts or [self._build_empty_batch()])

    def flush(self) -> ScoreBatch:
        """Return the scores that are still due, from a fit on however few records there are."""
        if self._pending:
            self.population.fit_recent()
            self._rebind()
        return self._release_pending()

    def reseed(self) -> bool:
        self._add_to_background()
        is_changed = self.population.reseed()
        self._rebind()
        return is_changed

    def is_silent_after(self, seconds: float) -> bool | None:
        """Return whether a gap of `seconds` from now on is a silence, or None if the event times give no pace."""
        watermarks, paces = self.stream["watermark"].copy(), self.keys.series.rows["pace"][:1].copy()
        if paces["gap_count"][0] < FIRST_GAP_COUNT:
            return None
        return is_silent_after(watermarks, paces, seconds, self._settings)

    def begin_silence(self, seconds: float, has_rejects: bool) -> None:
        """Report that a live source has given no valid record for `seconds` of wall-clock time."""
        start_time = float(self.stream["watermark"]["time"][0])
        subject = Subject(Trigger(int(self.stream["record_count"][0]), None, start_time + seconds), 0, None, 0, 0)
        self.incidents.begin_silence(subject, start_time, "rejects" if has_rejects else "silence")

    def learn_means(self, means: ndarray, counts: ndarray, record_count: int) -> None:
        """Learn `record_count` records that were scored elsewhere, from the scaled means of groups of them."""
        self._add_to_background()
        self.population.learn_means(means, counts, record_count)
        self._rebind()

    def suppress_remote_rows(self, remote_rows: ndarray) -> None:
        """Stop the clusters among the `remote_rows` of a first fit from alerting, unless keys can tell them apart."""
        if self.key is None:
            self.feedback.set_initial_rules(remote_rows, self.population)

    def refresh(self) -> None:
        """Take up a change that was made directly to one of the parts."""
        self._rebind(has_new_shape=True)

    def _build_empty_batch(self) -> ScoreBatch:
        return ScoreBatch.from_results(Records.empty(), None, self.population.results[:0], math.inf)

    def _score(self, records: Records, is_explained: bool) -> tuple[ScoreBatch, step.Buffers]:
        """Return the scores, and the buffers: those of all `records` if `is_explained`, else of the last chunk."""
        self._apply_feedback()
        records = self.vectors.convert(records, self.population, learn=False)
        state, mode = self._state, step.SCORE
        if len(records) > 1 and (self.keys.names or state.series.rows[0]["is_active"]):
            copies = {name: getattr(state.series, name).copy() for name in ("rows", "trackers", "features")}
            state, mode = state._replace(series=state.series._replace(**copies)), step.FORECAST
        parts = []
        chunk_size = max(1, len(records)) if is_explained else _SCORED_CHUNK_SIZE
        for start in range(0, max(1, len(records)), chunk_size):
            chunk = records[start : start + chunk_size]
            buffers = build_input_buffers(chunk, state.population, has_times=self.time is not None)
            measure_rows(buffers.raw, 0, len(chunk), state.population, buffers.z, buffers.squares, buffers.results)
            _process_rows(state, buffers, 0, len(chunk), mode, is_explained)
            parts.append(ScoreBatch.from_results(chunk, self.population.centroids, buffers.results, self._threshold))
        return ScoreBatch.concatenate(parts), buffers

    def _feed_chunk(self, records: Records, mode: int) -> list[ScoreBatch]:
        """Process at most `remaining_capacity` records."""
        population, buffers = self.population, self._buffers
        first = population.recent.append(records, population.categorical_count).start
        stop = first + len(records)
        population.recent.count -= len(records)
        buffers.utc_offsets[first:stop] = records.utc_offsets if len(records.utc_offsets) else 0
        buffers.results["key_hash"][first:stop] = 0 if records.keys is None else hash_keys(records.keys)
        parts = []
        row = first
        measured_against = None
        while row < stop:
            state = self._state
            if state.population is not measured_against:
                measured_against = state.population
                measure_rows(buffers.raw, row, stop, state.population, buffers.z, buffers.squares, buffers.results)
            next_row, events = _process_rows(state, buffers, row, stop, mode, False)
            population.recent.count += next_row - row
            part = records[row - first : next_row - first]
            parts.append(self._finish_rows(part, slice(row, next_row), events, mode))
            buffers, row = self._buffers, next_row
            stop = min(stop, row + population.remaining_capacity) if row < stop else stop
        if row < first + len(records):  # a rebaseline has ended the step early
            parts += self._feed_chunk(records[row - first :], mode)
        return parts

    def _finish_rows(self, records: Records, rows: slice, events: int, mode: int) -> ScoreBatch:
        """Report the rows that the kernel has just processed. `events` are those of the last, or of the next."""
        population = self.population
        is_early = population.recent.count <= FIRST_RESULT_RECORD_COUNT and mode == step.LEARN
        reporter = Reporter(self, records, self._buffers, rows)
        if is_early and not population.is_ready:
            self._pending.append(dataclasses.replace(records, raw=records.raw.copy()))  # the caller may reuse its array
            batch = self._build_empty_batch()
        else:
            batch = reporter.report()
        if events:
            self._handle_events(events, reporter, mode)
        is_step_end = population.recent.count >= self._step_end
        if is_step_end and len(records) and (mode == step.LEARN or population.is_ready):
            self._advance(mode == step.LEARN)
        elif is_step_end:
            self._step_end = population.recent.count + population.remaining_capacity
        if self._pending and population.recent.count >= FIRST_RESULT_RECORD_COUNT:
            batch = self._release_pending()
        number, self.stream["incident_deadline"] = self.incidents.next_deadlines
        records_left = number - int(self.stream["record_count"][0]) + 1
        self._next_stop = min(self._step_end, population.recent.count + records_left)
        return batch

    def _release_pending(self) -> ScoreBatch:
        """Score the first records against a fit on themselves, without the keys' state, which has learned them."""
        parts = [self._build_empty_batch()]
        number = int(self.stream["record_count"][0]) - sum(map(len, self._pending))
        for records in self._pending:
            buffers = build_input_buffers(records, self._state.population, has_times=self.time is not None)
            stream = self.stream.copy()
            stream[["is_keyed", "is_ordered", "record_count"]] = False, False, number
            series = self.keys.series._replace(rows=self.keys.series.rows.copy())
            state = self._state._replace(scoring=self._state.scoring._replace(stream=stream), series=series)
            measure_rows(buffers.raw, 0, len(records), state.population, buffers.z, buffers.squares, buffers.results)
            _process_rows(state, buffers, 0, len(records), step.FOLLOW, False)
            parts.append(Reporter(self, records, buffers, slice(0, len(records)), number).report())
            number += len(records)
        self._pending = []
        return ScoreBatch.concatenate(parts)

    def _handle_events(self, events: int, reporter: Reporter, mode: int) -> None:
        keys, memory = self.keys, self.policy.key_memory
        if events & step.TABLE_FULL:
            self._make_room()
            self._rebind()
            return
        reporter.report_series_events(events)
        if events & step.PROMOTION:
            subject = reporter.get_last_subject(is_for_key=True)
            index = keys.add_series(subject.key_hash, subject.key or "", memory)
            watermark = self.stream["watermark"][0]
            keys.series.rows[["heard_time", "heard_skipped"]][index] = watermark["time"], watermark["skipped"]
        if events & step.NEEDS_PROFILES:
            keys.add_profiles()
        if events & step.REBASELINE:
            subject = reporter.get_last_subject()
            levels = self.incidents.end_shift(subject)
            details: dict[str, Any] = {"groups": []} | (levels[0] if levels else {})
            if subject.key_hash:
                self.population.emit_event("adopt", [], **details, key=subject.key)
            else:
                self._add_to_background()
                rebaseline_population(self, details, learn=mode == step.LEARN)
        if events & (step.PROMOTION | step.NEEDS_PROFILES | step.REBASELINE):
            self._rebind()

    def _make_room(self) -> None:
        """Resize the key table within `key_memory`, and close the incidents of the series that this evicts."""
        trigger = Trigger(int(self.stream["record_count"][0]), None, float(self.stream["watermark"]["time"][0]))
        for key_hash in self.keys.make_room(self.policy.key_memory):
            self.incidents.release_evicted_key(key_hash, trigger)

    def _advance(self, learn: bool) -> None:
        """End a step, or fit during the warm-up."""
        population = self.population
        if learn:
            self._add_to_background()
        if learn and not population.is_ready:
            self._update_routes()
        was_ready = population.is_ready
        population.advance(learn)
        if population.is_ready and not was_ready:
            self.suppress_remote_rows(population.remote_rows)
        if learn and population.is_ready:
            self._update_routes()
        self._rebind()

    def _add_to_background(self) -> None:
        """Add the open step to the background sample. It must be followed by the end of that step."""
        population = self.population
        if population.is_ready:
            rows = population.recent.get_rows_since(population.step_start)
            kept = rows.start + np.flatnonzero(population.get_baseline_mask(rows))
            times, raw = self._buffers.times[kept], population.recent.raw[kept]
            examples = build_examples(population.results[kept], times + self.utc_offsets[kept])
            is_alert = examples["group"] > 0
            alerts = examples[is_alert]
            describe_alerts(alerts, raw[is_alert], times[is_alert])
            examples[is_alert] = alerts
            self.feedback.background.append(raw, examples)

    def _update_routes(self) -> None:
        """Mask the features in the population for which the key scorer or the stream's series is responsible."""
        series = self.keys.series
        if series.rows[0]["change"]["is_shifted"]:
            return
        if self.key is not None:
            self.keys.update_roles()
            is_masked = self.keys.statistics.roles != SHARED
        else:
            is_masked = series.trackers[0]["is_routed"].copy()
            if not series.calibrators[0, 0]["tail_slope"]:  # the series gives no terms yet
                is_masked &= self.population.is_masked | (not self.stream["has_population"][0])
        is_all_masked = bool(is_masked.all() and len(is_masked)) and not self.population.categorical_count
        self.stream["has_population"] = not is_all_masked
        self.population.is_sequential = is_all_masked or bool(self.keys.names)
        self.population.set_mask(is_masked & (not is_all_masked))

    def _apply_feedback(self) -> None:
        feedback = self.feedback
        if feedback.unfitted_count and self.is_ready and feedback.is_refit_due(self.population.recent.count):
            feedback.refit(self.population, self.key is not None)
        if feedback.version != self._feedback_version:
            self._rebind()

    def _reindex_features(self, mapping: FeatureMapping) -> None:
        self.keys.reindex_features(mapping)
        self.feedback.reindex_features(mapping)

    def _rebind(self, has_new_shape: bool = False) -> None:
        """Collect the parts' current arrays for the kernels. `has_new_shape` is for a new policy or new features."""
        population, keys, feedback, stream = self.population, self.keys, self.feedback, self.stream
        packed = population.packed
        if has_new_shape:
            self._settings = build_settings(self.policy)
            self._threshold = self.policy.threshold
            self._filters = self.policy.build_filters(population.features[population.categorical_count :])
        if has_new_shape or self._buffers.squares.shape[1] != packed.columns.shape[1]:
            times = population.recent.times if self.time is not None else np.full(CAPACITY, np.nan)
            self._buffers = allocate_buffers(population.recent.raw, times, self.utc_offsets, population.results, packed)
            self._scoring_buffers = build_input_buffers(Records(np.zeros((1, len(population.features)))), packed, False)
        is_keyed = self.key is not None
        stream["is_keyed"], stream["is_ready"] = is_keyed, population.is_ready
        stream["has_fitted_weights"] = feedback.weights is not None
        stream["series_count"] = len(keys.names)
        stream["can_promote"] = is_keyed and keys.can_add_series(self.policy.key_memory)
        weights = (
            build_prior_weights(population.numeric_count, is_keyed) if feedback.weights is None else feedback.weights
        )
        scoring = step.Scoring(self._settings, stream, population.calibrators, weights, self._filters)
        rules = feedback.pack_rules(population)
        self._state = step.State(scoring, packed, population.groups, rules, keys.series, keys.table, keys.statistics)
        self._feedback_version = feedback.version
        self._next_stop = 0
        self._step_end = population.recent.count + population.remaining_capacity
        for name in "_score_record", "_learn_record":
            vars(self).pop(name, None)

    def _bind_record_kernel(self, buffers: step.Buffers) -> Callable[..., Any]:
        return functools.partial(
            get_entry_point(step.process_record, self._state, buffers, b"", 0.0, 0.0, b"", 0, 0), self._state, buffers
        )

    @functools.cached_property
    def _score_record(self) -> Callable[..., Any]:
        """The kernel holds the GIL, so threads can share its buffers."""
        return self._bind_record_kernel(self._scoring_buffers)

    @functools.cached_property
    def _learn_record(self) -> Callable[..., Any]:
        return self._bind_record_kernel(self._buffers)
