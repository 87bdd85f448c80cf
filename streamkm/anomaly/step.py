"""The compiled path of a record: event time, scorers, combiner, threshold, suppression, change-point test, learning.

`process_rows` returns to Python only at the rare events that need it.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from streamkm.anomaly.keys.scorer import KeyStatistics, explain_key, learn_key, learn_shared, score_key
from streamkm.anomaly.keys.table import KeyTable, find_slot, insert_key, prefetch_key
from streamkm.anomaly.results import (
    ALERT,
    CENSORED,
    EVIDENCE,
    INCIDENT_FLAGS,
    IS_SERIES,
    LOCAL,
    NOT_SUPPRESSED,
    POPULATION,
    SERIES,
    TERM_COUNT,
)
from streamkm.anomaly.scoring.calibration import add_censored_statistic, compute_surprisal
from streamkm.anomaly.scoring.change import compute_shift_evidence, is_rebaseline_due, reset_change, update_change
from streamkm.anomaly.scoring.combiner import STATISTIC_SCALE, combine_terms, compute_linear_sum
from streamkm.anomaly.scoring.distance_to_measure import Population, compute_statistics, explain_distance, measure_rows
from streamkm.anomaly.scoring.groups import Groups, assign_group, is_detached
from streamkm.anomaly.scoring.suppression import PackedRules, find_suppression
from streamkm.anomaly.series.event_time import (
    GAP_SUSPECTED,
    REGULAR_SHARE,
    SILENCE_CONFIRMED,
    WATERMARK,
    add_gap,
    advance_watermark,
    count_active_seconds,
    get_silence_limit,
    is_regular,
)
from streamkm.anomaly.series.learner import (
    MAX_REFRESH_INTERVAL,
    MIN_REFRESH_INTERVAL,
    STANDBY_COUNT,
    learn_series,
    move_lightest_centroid,
    refresh_series,
    review_routes,
    update_embedding,
)
from streamkm.anomaly.series.scorer import explain_series, score_series
from streamkm.anomaly.series.state import SeriesTable
from streamkm.anomaly.series.trackers import update_repeats, update_tracker
from streamkm.kernels.distance import is_valid_row
from streamkm.kernels.hashing import hash_text
from streamkm.kernels.jit import jit_inline, jit_inline_always, jit_no_alloc, jit_per_record, to_int
from streamkm.kernels.simd import view_as_row

#: The modes. Each does what the one before does, and more.
SCORE = 0  # changes nothing
FORECAST = 1  # moves the embeddings on, so that the rows are taken as consecutive values
FOLLOW = 2  # updates event time, keys, series and groups, as a replica does
LEARN = 3  # also updates what all keys share

#: The events at which `process_rows` returns, as bits.
TABLE_FULL = 1  # the record was not processed
INVALID = 2  # nor here
PROMOTION = 4
GAP_STARTED = 8
STREAM_SILENCE = 16
KEY_SILENCE = 32
KEY_RETURNED = 64
STUCK_CHANGED = 128
REBASELINE = 256
NEEDS_PROFILES = 512
#: Only from `process_record`: the record may change an incident.
INCIDENT_WORK = 1024

#: The rows of `Scoring.calibrators`, after the population and the local term.
COMBINER = 2
CALIBRATOR_COUNT = 3

STREAM = np.dtype(
    [
        ("record_count", np.int64),
        ("series_count", np.int64),  # of keys
        ("watermark", WATERMARK),
        ("shift_elapsed", np.float64),  # the watermark's `elapsed` at the last record of the stream's own scope
        ("incident_deadline", np.float64),  # the `elapsed` at which an incident is next due to change
        ("silent_series", np.int64),  # at a `KEY_SILENCE`
        ("is_keyed", np.bool_),
        ("is_ordered", np.bool_),  # False if the order of the records means nothing
        ("is_ready", np.bool_),
        ("has_population", np.bool_),  # whether the population scorer has any feature
        ("has_fitted_weights", np.bool_),
        ("can_promote", np.bool_),
        ("is_watching_keys", np.bool_),  # whether a key without records may be reported as silent
    ],
    align=True,
)
#: The watermark follows a jump after this many records in a row: more with many keys, of which some may be skewed.
MIN_RUN_LIMIT = 3
MAX_RUN_LIMIT = 64
_PREFETCH_DISTANCE = 3


class Scoring(NamedTuple):
    settings: ndarray  # one element, from `build_settings`
    stream: ndarray  # one STREAM
    calibrators: ndarray
    weights: ndarray
    filters: ndarray


class State(NamedTuple):
    scoring: Scoring
    population: Population
    groups: Groups
    rules: PackedRules
    series: SeriesTable
    keys: KeyTable
    key_statistics: KeyStatistics


class Buffers(NamedTuple):
    """The inputs and outputs, with one row for each record, and then the workspaces."""

    raw: ndarray
    times: ndarray
    utc_offsets: ndarray
    results: ndarray  # with `key_hash` as an input
    z: ndarray
    details: ndarray  # written only for explained records
    squares: ndarray
    series_work: ndarray
    key_work: ndarray
    vector: ndarray  # as long as a scaled row and the terms together


@jit_inline
def _update_event_time(stream: Any, table: SeriesTable, s: int, time: float, utc_offset: float, settings: Any) -> int:
    """Advance the watermark, note that series `s` has been heard from, and check one other series for silence."""
    watermark = stream.watermark
    run_limit = min(max(MIN_RUN_LIMIT, stream.series_count // 2), MAX_RUN_LIMIT)
    outcome = advance_watermark(
        watermark, table.rows[0].pace, time, utc_offset, stream.record_count, run_limit, settings
    )
    events = GAP_STARTED * (outcome == GAP_SUSPECTED) | STREAM_SILENCE * (outcome == SILENCE_CONFIRMED)
    if s:
        series = table.rows[s]
        gap = watermark.time - series.heard_time - (watermark.skipped - series.heard_skipped)
        is_silence = gap > 0 and add_gap(series.pace, series.heard_time + watermark.utc_offset, gap, 0, settings)
        events |= KEY_RETURNED if series.is_silent or (is_silence and stream.is_watching_keys) else 0
        if not events & KEY_RETURNED:  # otherwise Python first needs the start of the silence
            series.heard_time, series.heard_skipped = watermark.time, watermark.skipped
    other = stream.record_count % len(table.rows)
    series = table.rows[other]
    if series.key_hash and other != s and stream.is_watching_keys and not series.is_silent:
        gap = watermark.time - series.heard_time - (watermark.skipped - series.heard_skipped)
        limit = get_silence_limit(series.pace, settings)
        if gap > limit and count_active_seconds(series.pace, series.heard_time + watermark.utc_offset, gap) > limit:
            series.is_silent = True
            stream.silent_series = other
            events |= KEY_SILENCE
    return events


@jit_inline_always
def _explain(state: State, buffers: Buffers, i: int, slot: int) -> None:
    """Write `details[i]`: what each feature contributed to the score, and what was expected of it."""
    result, details = buffers.results[i], buffers.details[i]
    feature_count = buffers.raw.shape[1]
    for column in range(len(details)):
        detail = details[column]
        detail.value = buffers.raw[i, column] if column < feature_count else np.nan
        detail.expected = np.nan
        detail.change = detail.weight = detail.baseline = 0
    if result.main_term >= SERIES:
        numeric_details = details[feature_count - state.series.trackers.shape[1] :]
        explain_series(state.series, result.series, result.main_term, buffers.series_work, numeric_details)
        return
    contributions = buffers.vector[buffers.z.shape[1] :]
    for term in range(SERIES):
        weight = max(state.scoring.weights[term], 0.0) if result.main_term < 0 else 1.0 * (term == result.main_term)
        contributions[term] = weight * result.terms[term] if result.terms[term] > 0 else 0.0
    total = explain_distance(state.population, buffers.z, i, result, buffers.squares, buffers.vector, details)
    is_keyed = state.scoring.stream[0].is_keyed
    if is_keyed:
        for column in range(feature_count):
            details[column].weight *= (contributions[POPULATION] + contributions[LOCAL]) / total if total else 0.0
        explain_key(state.keys, state.key_statistics, slot, buffers.key_work, contributions, details)


@jit_inline_always
def _follow_series(table: SeriesTable, s: int, stream: Any, values: ndarray, time: float, settings: Any) -> int:
    """Update the trackers of series `s`, and its own pace."""
    series = table.rows[s]
    step = time - series.previous_time
    if step > 0:
        usual = series.usual_step if series.usual_step else step
        series.usual_step = usual + min(max(step - usual, -usual / 2), usual / 2) / MIN_REFRESH_INTERVAL
    series.previous_time = time
    can_stick = s > 0 or (not stream.is_keyed and (series.is_fully_routed or is_regular(series.pace)))
    events = 0
    for j in range(len(values)):
        if values[j] == values[j]:
            tracker = table.trackers[s, j]
            if (can_stick or tracker.is_stuck) and update_repeats(tracker, values[j], settings):
                events = STUCK_CHANGED
            update_tracker(tracker, values[j], time, series.change.is_shifted)
    return events


@jit_inline_always
def _process_row(state: State, buffers: Buffers, i: int, mode: int, is_explained: bool) -> int:
    scoring, table, keys = state.scoring, state.series, state.keys
    settings, stream = scoring.settings[0], scoring.stream[0]
    threshold = settings.policy.threshold
    result = buffers.results[i]
    terms = result.terms
    values = buffers.raw[i]
    numbers = values[len(values) - table.trackers.shape[1] :]
    time = buffers.times[i]
    local_time = time + buffers.utc_offsets[i]
    is_following = mode >= FOLLOW and stream.is_ordered

    slot = find_slot(keys.keys, keys.buckets, result.key_hash) if result.key_hash else 0
    if is_following and result.key_hash and not slot:
        slot = insert_key(keys.keys, keys.buckets, result.key_hash)
        if not slot:
            return TABLE_FULL
    s = result.series = to_int(keys.keys[slot].series)
    series = table.rows[s]
    events = 0
    if is_following and time == time:
        events = _update_event_time(stream, table, s, time, buffers.utc_offsets[i], settings)
    has_clock = stream.watermark.time == stream.watermark.time
    now = time if time == time else stream.watermark.time if has_clock else float(stream.record_count)
    result.elapsed = stream.watermark.elapsed if has_clock else stream.record_count
    result.usual_gap = keys.keys[slot].mean_gap if s else state.key_statistics.gaps[0].mean

    if not stream.is_keyed:
        result.usual_gap = series.pace.usual_gap

    for term in range(TERM_COUNT):
        terms[term] = np.nan
    is_standby = series.count < STANDBY_COUNT and table.features.shape[1] > 0
    has_series = s > 0 or (stream.is_ordered and not stream.is_keyed and (series.is_active or is_standby))
    if has_series:
        score_series(table, s, numbers, time, local_time, buffers.series_work, terms, settings)
    is_shared = not s or terms[SERIES] != terms[SERIES]  # whether the scorers of all records apply
    statistics = compute_statistics(result.local_distance, result.global_distance, state.population.levels[0])
    linear_sum = np.nan
    if is_shared and stream.has_population:
        terms[POPULATION] = compute_surprisal(scoring.calibrators[POPULATION], statistics[POPULATION])
        terms[LOCAL] = compute_surprisal(scoring.calibrators[LOCAL], statistics[LOCAL])
    if has_series:
        relevance = min(1.0, settings.scoring.provisional_factor + series.count / STANDBY_COUNT / 2)
        if not series.is_routed and is_shared and stream.has_population:  # smoothing must not blame a normal record
            relevance *= settings.series.secondary_weight * min(
                1.0, terms[POPULATION] / settings.series.relevant_surprisal
            )
        for term in range(SERIES, TERM_COUNT):
            terms[term] *= relevance
    shift_evidence = 0.0
    if stream.has_population and series.change.is_shifted and not stream.is_keyed:
        terms[EVIDENCE] = shift_evidence = compute_shift_evidence(series.change, terms[POPULATION], settings)
    if is_shared and stream.is_keyed:
        score_key(keys, state.key_statistics, slot, values, now, local_time, buffers.key_work, terms, settings)
    if is_shared and (stream.has_population or stream.is_keyed):
        linear_sum = compute_linear_sum(
            terms, buffers.raw, buffers.z, i, local_time, scoring.weights, stream.has_fitted_weights, buffers.vector[:0]
        )
    surprisal = combine_terms(result, linear_sum, scoring.calibrators[COMBINER], series.is_routed, settings)
    if not stream.is_ready and result.main_term < SERIES:
        result.score *= settings.scoring.provisional_factor

    flags = CENSORED if result.score > threshold + settings.scoring.censoring_margin else 0
    is_regular_key = slot and state.key_statistics.gaps[0].regular_share > REGULAR_SHARE
    flags |= IS_SERIES if s or is_regular_key or (series.is_fully_routed and not stream.is_keyed) else 0
    result.group = result.suppression = 0
    if result.score > threshold or is_explained:
        _explain(state, buffers, i, slot)
    if result.score > threshold:
        result.suppression = find_suppression(
            state.rules, scoring.filters, buffers.raw, i, result.key_hash, buffers.details[i], settings
        )
        if result.suppression == NOT_SUPPRESSED:
            flags |= ALERT
        else:
            result.score = threshold
    result.flags = flags
    if mode < FOLLOW:
        if mode == FORECAST and has_series:
            update_embedding(table, s, buffers.series_work, settings)
            _follow_series(table, s, stream, numbers, time, settings)
        return 0

    stream.record_count += 1
    is_attack = False
    if flags & ALERT:
        levels = state.population.levels[0]
        group = state.groups.table[
            assign_group(state.groups, buffers.z, i, result, levels, stream.record_count - 1, settings)
        ]
        result.group = group.id
        if result.main_term < SERIES and stream.is_ready:
            is_attack = is_detached(group, result, levels, settings)
            flags |= CENSORED if is_attack else 0
    seconds = min(time - series.previous_time, series.usual_step) if s else result.elapsed - stream.shift_elapsed
    stream.shift_elapsed = stream.shift_elapsed if s else result.elapsed
    score = result.score - shift_evidence * (result.main_term < 0) if result.suppression == NOT_SUPPRESSED else 0.0
    result.flags = update_change(series.change, score, flags, seconds if seconds > 0 else 0.0, settings)

    # A run of alerts may be the start of a shift, which would otherwise raise the calibration above itself.
    is_in_run = series.change.is_shifted or series.change.cusum > 2 * settings.change.max_increment
    is_excluded = result.suppression != NOT_SUPPRESSED or is_in_run or is_attack
    if mode == LEARN and is_shared and not is_excluded:
        tail = settings.population.tail
        for term in range((LOCAL + 1) * stream.has_population):
            add_censored_statistic(scoring.calibrators[term], statistics[term], np.float64(terms[term]), tail, settings)
        if stream.is_keyed:
            learn_shared(keys, state.key_statistics, slot, values, buffers.key_work, terms, settings)
        if stream.is_ready and linear_sum == linear_sum and (stream.is_keyed or stream.has_fitted_weights):
            statistic = STATISTIC_SCALE * linear_sum
            add_censored_statistic(
                scoring.calibrators[COMBINER], statistic, surprisal, settings.combiner_tail, settings
            )
    if is_following and slot:
        keys.keys[slot].last_record = stream.record_count
        if is_shared:
            is_due = learn_key(
                keys, state.key_statistics, slot, values, now, time == time, buffers.key_work, terms, settings
            )
            events |= PROMOTION if is_due and not s and stream.can_promote else 0
        else:
            keys.keys[slot].count += 1
            keys.keys[slot].last_time = now

    if is_rebaseline_due(series.change, has_clock, s > 0 or (series.is_fully_routed and has_series), settings):
        events |= REBASELINE
        if has_series:
            move_lightest_centroid(table, s, buffers.series_work, np.inf, settings)
        if s:  # for the stream, Python first needs the change point
            reset_change(series.change)
        series.change.relearning_count = settings.change.relearning_record_count
    if is_following:
        if has_series:
            learn_series(table, s, local_time, result.score, buffers.series_work, settings)
        events |= _follow_series(table, s, stream, numbers, time, settings)
        count = series.count if s else stream.record_count
        if count >= series.next_refresh or (series.change.relearning_count and count % MIN_REFRESH_INTERVAL == 0):
            interval = min(max(count // 4, 1), MAX_REFRESH_INTERVAL)
            series.next_refresh = count + interval
            review_routes(table, s, s > 0 or is_regular(series.pace), settings)
            if has_series:
                refresh_series(table, s, interval, buffers.series_work, settings)
                events |= NEEDS_PROFILES if series.is_active and has_clock and not table.profiles.shape[1] else 0
    return events


@jit_no_alloc
def process_rows(
    state: State, buffers: Buffers, start: int, stop: int, mode: int, is_explained: bool
) -> tuple[int, int]:
    """Process rows that `measure_rows` has measured, until one has an event. Return the next row, and those events."""
    results = buffers.results
    for i in range(start, stop):
        if i + 2 * _PREFETCH_DISTANCE < stop and results[i].key_hash:
            prefetch_key(
                state.keys, results[i + _PREFETCH_DISTANCE].key_hash, results[i + 2 * _PREFETCH_DISTANCE].key_hash
            )
        events = _process_row(state, buffers, i, mode, is_explained)
        if events:
            return i + (events != TABLE_FULL), events
    return stop, 0


@jit_per_record
def process_record(
    state: State, buffers: Buffers, record: bytes, time: float, utc_offset: float, key: bytes, i: int, mode: int
) -> tuple[float, int]:
    """Process one packed record in row `i`. Return its score and its events."""
    values = view_as_row(record)
    if not is_valid_row(values, 0):
        return np.nan, INVALID
    for j in range(values.shape[1]):
        buffers.raw[i, j] = values[0, j]
    buffers.times[i] = time
    buffers.utc_offsets[i] = utc_offset
    buffers.results[i].key_hash = hash_text(key, 0, len(key))
    measure_rows(buffers.raw, i, i + 1, state.population, buffers.z, buffers.squares, buffers.results)
    events = process_rows(state, buffers, i, i + 1, mode, mode < 0)[1]  # a literal would compile it again
    result = buffers.results[i]
    has_work = result.flags & INCIDENT_FLAGS or result.elapsed >= state.scoring.stream[0].incident_deadline
    return result.score, events | (INCIDENT_WORK if has_work else 0)
