"""The key scorer: a record against its key's and its category's moments, and its key's evidence, bursts and categories.

Each numeric feature is calibrated apart, so that a heavy-tailed one cannot take the alert rate from the others.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from streamkm.anomaly.keys.moments import (
    MIN_COUNT,
    MOMENTS,
    POOLED,
    POOLED_MEMORY,
    predict_value,
    update_moments,
    update_pooled,
)
from streamkm.anomaly.keys.table import BURST_SCALE_COUNT, CATEGORY_SLOT_COUNT, KeyTable
from streamkm.anomaly.results import (
    BURST,
    BY_CATEGORY,
    BY_HOURS,
    BY_KEY,
    BY_PACE,
    BY_POPULATION,
    CATEGORY,
    EVIDENCE,
    KEY,
    NEW_CATEGORY,
)
from streamkm.anomaly.scoring.calibration import CALIBRATOR, add_censored_statistic, compute_surprisal
from streamkm.anomaly.series.event_time import DAY_SECONDS, REGULAR_SHARE, REGULAR_TOLERANCE
from streamkm.anomaly.series.scorer import get_hour
from streamkm.anomaly.series.state import HOUR_COUNT
from streamkm.kernels.jit import jit_inline, jit_internal, to_int

#: The gaps between the records of one key, over all keys.
POOLED_GAPS = np.dtype([("count", np.float64), ("mean", np.float64), ("regular_share", np.float64)])
#: Keys whose record counts have the same bit length are of one age.
AGE_COUNT = 12
#: For keys of one age: their decayed count of records, and of those with a category that was new to the key.
NEW_CATEGORY_RATE = np.dtype([("record_count", np.float64), ("new_count", np.float64)])
#: How a numeric feature is scored: against its key and category, against its key alone, or not at all.
SHARED, KEY_SPECIFIC, CONSTANT_IN_KEY, IGNORED = range(4)

#: The rows of the workspace, with one value for each numeric feature.
KEY_MEAN, KEY_SPREAD, KEY_STATISTIC, KEY_SURPRISAL = range(4)
CATEGORY_MEAN, CATEGORY_FEATURE, CATEGORY_STATISTIC, CATEGORY_SURPRISAL = range(4, 8)
#: For each categorical feature and the hour: its slot, and the surprisal of its being new, or 0.
SLOTS, NEW_SURPRISALS = 8, 9
#: The last row: the gap before the record, the burst statistic, and the decay of the evidence.
KEY_SUMMARY = 10
GAP, BURST_STATISTIC, EVIDENCE_DECAY = range(3)

#: The time constants of the burst counts, in usual gaps between a key's records.
BURST_SCALES = (1 / 64, 1 / 4, 2.0)
#: Added to a burst's expected count, so that two records at one time are not infinitely surprising.
MIN_EXPECTED_COUNT = 0.05
#: A key forgets a category after between one and two spans of this many records.
CATEGORY_SPAN = 256
#: The weight of the evidence is set so that one record with full excess adds this many times that excess.
EVIDENCE_GAIN = 4.0
_PROBE_COUNT = 16
#: A key becomes a series after this many regular gaps, or this many autocorrelated values.
_MIN_REGULAR_COUNT = 12
_MIN_AUTOCORRELATED_COUNT = 32
#: Dates are regular by chance, so they make a series only if this share of all gaps is, and each key has its own level.
_DAILY_REGULAR_SHARE = 0.95


class KeyStatistics(NamedTuple):
    """What the keys have in common."""

    gaps: ndarray  # one POOLED_GAPS
    roles: ndarray  # (numeric features,) of int8
    pooled: ndarray  # (categorical features + 1, numeric features) of POOLED: within categories, and last within keys
    category_codes: ndarray  # (categorical features, CATEGORY_SLOT_COUNT); 0 in a free slot
    category_moments: ndarray  # (categorical features, CATEGORY_SLOT_COUNT, numeric features) of MOMENTS
    new_category_rates: ndarray  # (categorical features + 1, AGE_COUNT) of NEW_CATEGORY_RATE
    calibrators: ndarray  # (numeric features + 1, 2): of the key and the category term; last, of bursts

    @classmethod
    def empty(cls, numeric_count: int, categorical_count: int) -> KeyStatistics:
        return cls(
            np.zeros(1, POOLED_GAPS),
            np.zeros(numeric_count, np.int8),
            np.zeros((categorical_count + 1, numeric_count), POOLED),
            np.zeros((categorical_count, CATEGORY_SLOT_COUNT)),
            np.zeros((categorical_count, CATEGORY_SLOT_COUNT, numeric_count), MOMENTS),
            np.zeros((categorical_count + 1, AGE_COUNT), NEW_CATEGORY_RATE),
            np.zeros((numeric_count + 1, 2), CALIBRATOR),
        )


@jit_inline
def _find_category_slot(codes: ndarray, feature: int, code: float) -> int:
    """Return the category's slot, or the free slot that it would get, or -1."""
    for probe in range(_PROBE_COUNT):
        slot = (to_int(code) + probe) % CATEGORY_SLOT_COUNT
        if codes[feature, slot] == code or not codes[feature, slot]:
            return slot
    return -1


@jit_inline
def _get_age(count: int) -> int:
    age = 0
    while count >> age and age < AGE_COUNT - 1:
        age += 1
    return age


@jit_inline
def _has_seen(seen: Any, bit: int) -> bool:
    return bool((seen.bits[0, bit // 64] | seen.bits[1, bit // 64]) >> np.uint64(bit % 64) & np.uint64(1))


@jit_inline
def _get_burst_count(key: Any, scale: int, gap: float, usual_gap: float) -> float:
    return key.burst_counts[scale] * np.exp(-gap / (BURST_SCALES[scale] * usual_gap))


@jit_internal
def score_key(
    table: KeyTable,
    statistics: KeyStatistics,
    slot: int,
    values: ndarray,
    now: float,
    local_time: float,
    work: ndarray,
    terms: Any,
    settings: Any,
) -> None:
    """Write the key terms of a record with these feature `values`. `now` is its event time, or else its number."""
    key = table.keys[slot]
    categorical_count = len(statistics.category_codes)
    age = _get_age(key.count)
    for feature in range(categorical_count + 1):
        seen = table.seen[slot, feature]
        value = values[feature] if feature < categorical_count else local_time
        work[SLOTS, feature] = -1
        work[NEW_SURPRISALS, feature] = np.nan
        if value != value:
            continue
        if feature < categorical_count:
            bit = work[SLOTS, feature] = _find_category_slot(statistics.category_codes, feature, value)
            is_new = not _has_seen(seen, int(bit) if bit >= 0 else to_int(value) % CATEGORY_SLOT_COUNT)
        else:  # the hours beside a usual one are usual too
            hour = get_hour(value)
            work[SLOTS, feature] = hour
            is_new = True
            for neighbor in range(hour - 1, hour + 2):
                is_new &= not _has_seen(seen, neighbor % HOUR_COUNT)
        rate = statistics.new_category_rates[feature, age]
        surprisal = np.log((rate.record_count + 2) / (rate.new_count + 1)) if is_new else 0.0
        work[NEW_SURPRISALS, feature] = surprisal
        if key.count and not surprisal <= terms[NEW_CATEGORY]:
            terms[NEW_CATEGORY] = surprisal

    largest_key = largest_category = 0.0
    key_term_count = category_term_count = 0
    for j in range(len(statistics.roles)):
        value, role = values[categorical_count + j], statistics.roles[j]
        pooled = statistics.pooled[categorical_count, j]
        work[KEY_SURPRISAL, j] = work[CATEGORY_SURPRISAL, j] = np.nan
        mean, spread = predict_value(table.moments[slot, j], pooled, settings)
        work[KEY_MEAN, j], work[KEY_SPREAD, j] = mean, spread
        if value != value or role == IGNORED or pooled.count <= MIN_COUNT:
            continue
        if role == CONSTANT_IN_KEY and (not table.moments[slot, j].count or value == table.moments[slot, j].previous):
            continue
        work[KEY_STATISTIC, j] = np.log1p(abs(value - mean) / spread)
        work[KEY_SURPRISAL, j] = compute_surprisal(statistics.calibrators[j, 0], work[KEY_STATISTIC, j])
        largest_key = max(largest_key, work[KEY_SURPRISAL, j])
        key_term_count += 1
        if role != SHARED:
            continue
        best_feature, best_variance = -1, pooled.variance
        for feature in range(categorical_count):
            within_variance = statistics.pooled[feature, j].within_variance
            if work[SLOTS, feature] >= 0 and 0 < within_variance < best_variance:
                best_feature, best_variance = feature, within_variance
        moments = table.moments[0, j]  # an empty group, for which the prediction is that of all records
        if best_feature >= 0:
            moments = statistics.category_moments[best_feature, int(work[SLOTS, best_feature]), j]
        mean, spread = predict_value(moments, statistics.pooled[best_feature, j], settings)
        work[CATEGORY_MEAN, j], work[CATEGORY_FEATURE, j] = mean, best_feature
        work[CATEGORY_STATISTIC, j] = np.log1p(abs(value - mean) / spread)
        work[CATEGORY_SURPRISAL, j] = compute_surprisal(statistics.calibrators[j, 1], work[CATEGORY_STATISTIC, j])
        largest_category = max(largest_category, work[CATEGORY_SURPRISAL, j])
        category_term_count += 1
    if key_term_count:  # the Bonferroni correction for taking the largest
        terms[KEY] = max(0.0, largest_key - np.log(key_term_count))
    if category_term_count:
        terms[CATEGORY] = max(0.0, largest_category - np.log(category_term_count))

    usual_gap = statistics.gaps[0].mean
    gap = work[KEY_SUMMARY, GAP] = max(0.0, now - key.last_time) if key.count else np.inf
    work[KEY_SUMMARY, EVIDENCE_DECAY] = ratio = 0.0
    if key.count and usual_gap > 0:
        own_gap = (key.mean_gap * (key.count - 1) + usual_gap) / key.count
        for scale in range(BURST_SCALE_COUNT):
            observed = _get_burst_count(key, scale, gap, usual_gap)
            expected = BURST_SCALES[scale] * usual_gap / own_gap + MIN_EXPECTED_COUNT
            if observed > expected:  # the log-likelihood ratio of a Poisson count
                ratio = max(ratio, observed * np.log(observed / expected) - observed + expected)
        decay = work[KEY_SUMMARY, EVIDENCE_DECAY] = 0.5 ** (gap / (settings.keys.evidence_half_life * usual_gap))
        relevance = min(1.0, _get_own_surprisal(terms) / settings.policy.threshold)
        terms[EVIDENCE] = EVIDENCE_GAIN * relevance * key.evidence * decay / np.sqrt(1 + key.recent_count * decay)
    work[KEY_SUMMARY, BURST_STATISTIC] = np.log1p(ratio)
    terms[BURST] = compute_surprisal(statistics.calibrators[-1, 0], work[KEY_SUMMARY, BURST_STATISTIC])


@jit_inline
def _get_own_surprisal(terms: Any) -> float:
    """Return the mean of the key and the category term, as far as they apply."""
    if terms[KEY] != terms[KEY]:
        return 0.0
    return (terms[KEY] + terms[CATEGORY]) / 2 if terms[CATEGORY] == terms[CATEGORY] else np.float64(terms[KEY])


@jit_internal
def learn_shared(
    table: KeyTable, statistics: KeyStatistics, slot: int, values: ndarray, work: ndarray, terms: Any, settings: Any
) -> None:
    """Learn the record in `work` into what the keys have in common. It must come before `learn_key`."""
    key = table.keys[slot]
    tail = settings.scoring.tail
    categorical_count = len(statistics.category_codes)
    for feature in range(categorical_count + 1):
        if work[NEW_SURPRISALS, feature] == work[NEW_SURPRISALS, feature] and slot:
            rate = statistics.new_category_rates[feature, _get_age(key.count)]
            decay = 1 - 1 / settings.scoring.memory
            rate.record_count = rate.record_count * decay + 1
            rate.new_count = rate.new_count * decay + (work[NEW_SURPRISALS, feature] > 0)
        if feature < categorical_count and work[SLOTS, feature] >= 0:
            statistics.category_codes[feature, int(work[SLOTS, feature])] = values[feature]
    for j in range(len(statistics.roles)):
        value = values[categorical_count + j]
        if value != value:
            continue
        update_pooled(statistics.pooled[categorical_count, j], table.moments[slot, j], value)
        for column, row in enumerate((KEY_STATISTIC, CATEGORY_STATISTIC)):
            if work[row + 1, j] == work[row + 1, j]:
                add_censored_statistic(
                    statistics.calibrators[j, column], work[row, j], work[row + 1, j], tail, settings
                )
        for feature in range(categorical_count * (statistics.roles[j] == SHARED)):
            if work[SLOTS, feature] >= 0:
                moments = statistics.category_moments[feature, int(work[SLOTS, feature]), j]
                pooled = statistics.pooled[feature, j]
                limit = settings.keys.huber_limit * predict_value(moments, pooled, settings)[1]
                update_pooled(pooled, moments, value)
                update_moments(moments, value, limit, POOLED_MEMORY)
    statistic = work[KEY_SUMMARY, BURST_STATISTIC]
    add_censored_statistic(statistics.calibrators[-1, 0], statistic, np.float64(terms[BURST]), tail, settings)


@jit_internal
def learn_key(
    table: KeyTable,
    statistics: KeyStatistics,
    slot: int,
    values: ndarray,
    now: float,
    is_timed: bool,
    work: ndarray,
    terms: Any,
    settings: Any,
) -> bool:
    """Learn the record in `work` into its key. Return whether the key should become a series.

    A value that is extreme for everyone is left out, so that a key cannot make it normal by repeating it.
    """
    key = table.keys[slot]
    parameters = settings.keys
    categorical_count = len(statistics.category_codes)
    for feature in range(categorical_count + 1):
        if work[NEW_SURPRISALS, feature] != work[NEW_SURPRISALS, feature]:
            continue
        seen = table.seen[slot, feature]
        bit = int(work[SLOTS, feature]) if work[SLOTS, feature] >= 0 else to_int(values[feature]) % CATEGORY_SLOT_COUNT
        for word in range(CATEGORY_SLOT_COUNT // 64 * (key.count % CATEGORY_SPAN == 0)):
            seen.bits[1, word] = seen.bits[0, word]
            seen.bits[0, word] = 0
        seen.bits[0, bit // 64] |= np.uint64(1) << np.uint64(bit % 64)
        value = values[feature] if feature < categorical_count else float(bit)
        seen.usual = value if seen.lead <= 0 else seen.usual
        seen.lead = min(seen.lead + (1 if value == seen.usual else -0.25), CATEGORY_SPAN // 8)

    is_autocorrelated = has_shared_feature = False
    max_step_ratio = 2 * (1 - settings.series.min_autocorrelation)
    for j in range(len(statistics.roles)):
        value, moments = values[categorical_count + j], table.moments[slot, j]
        has_shared_feature |= statistics.roles[j] == SHARED
        if (
            value != value
            or work[CATEGORY_SURPRISAL, j] > settings.policy.threshold + settings.scoring.censoring_margin
        ):
            continue
        update_moments(moments, value, parameters.huber_limit * work[KEY_SPREAD, j], parameters.memory)
        if statistics.roles[j] < CONSTANT_IN_KEY and moments.count >= _MIN_AUTOCORRELATED_COUNT:
            is_common = statistics.pooled[categorical_count, j].step_ratio < 1.5 * max_step_ratio
            is_certain = moments.count >= parameters.memory and moments.step_ratio < max_step_ratio / 2
            is_autocorrelated |= 0 < moments.step_ratio < max_step_ratio and (is_common or is_certain)

    gaps = statistics.gaps[0]
    gap, decay = work[KEY_SUMMARY, GAP], work[KEY_SUMMARY, EVIDENCE_DECAY]
    excess = _get_own_surprisal(terms) - parameters.evidence_reference
    key.evidence = key.evidence * decay + min(max(excess, 0.0), parameters.max_evidence)
    key.recent_count = key.recent_count * decay + 1
    for scale in range(BURST_SCALE_COUNT):
        key.burst_counts[scale] = 1 + (_get_burst_count(key, scale, gap, gaps.mean) if gaps.mean > 0 else 0.0)
    max_gap = settings.incidents.silence_gaps * gaps.mean if gaps.mean else np.inf
    if key.count:
        is_regular = is_timed and abs(gap - key.last_gap) < REGULAR_TOLERANCE * gap
        key.regular_share += (is_regular - key.regular_share) / min(key.count, _MIN_AUTOCORRELATED_COUNT)
        key.mean_gap += (min(gap, max_gap) - key.mean_gap) / min(key.count, parameters.memory)
        key.last_gap = gap
        gaps.count += 1
        rate = max(1 / POOLED_MEMORY, 2 / (gaps.count + 1))
        gaps.mean += rate * (min(gap, max_gap) - gaps.mean)
        gaps.regular_share += rate * (is_regular - gaps.regular_share) * (key.count > 1)
    key.last_time = key.last_time if key.count and 0 < key.last_time - now < max_gap else now
    key.count += 1
    is_regular = key.count > _MIN_REGULAR_COUNT and key.regular_share > REGULAR_SHARE
    is_daily_sensor = gaps.regular_share > _DAILY_REGULAR_SHARE and not has_shared_feature
    return is_autocorrelated or (is_regular and (gap < DAY_SECONDS or is_daily_sensor))


@jit_internal
def explain_key(
    table: KeyTable,
    statistics: KeyStatistics,
    slot: int,
    work: ndarray,
    contributions: ndarray,
    details: ndarray,
) -> None:
    """Add each key term's entry of `contributions` to the weights of the features that gave it."""
    key = table.keys[slot]
    categorical_count = len(statistics.category_codes)
    total = 0.0
    for j in range(len(statistics.roles)):
        for row in KEY_SURPRISAL, CATEGORY_SURPRISAL:
            total += work[row, j] ** 4 if work[row, j] == work[row, j] else 0.0
    scale = (contributions[KEY] + contributions[CATEGORY] + contributions[EVIDENCE]) / total if total else 0.0
    for j in range(len(statistics.roles)):
        detail = details[categorical_count + j]
        if work[KEY_SURPRISAL, j] != work[KEY_SURPRISAL, j]:
            continue
        is_by_category = work[CATEGORY_SURPRISAL, j] > work[KEY_SURPRISAL, j] + 1
        is_by_category |= (
            work[CATEGORY_SURPRISAL, j] == work[CATEGORY_SURPRISAL, j] and not table.moments[slot, j].count
        )
        category_power = work[CATEGORY_SURPRISAL, j] ** 4
        weight = scale * (work[KEY_SURPRISAL, j] ** 4 + (category_power if category_power == category_power else 0.0))
        if weight >= detail.weight / 2:
            detail.expected = work[CATEGORY_MEAN if is_by_category else KEY_MEAN, j]
            detail.change = detail.value - detail.expected
            detail.baseline = BY_KEY if table.moments[slot, j].count else BY_POPULATION
            if is_by_category:
                detail.category_feature = work[CATEGORY_FEATURE, j]
                detail.baseline = BY_CATEGORY if detail.category_feature >= 0 else BY_POPULATION
        detail.weight += weight

    newest = -1
    for feature in range(categorical_count + 1):
        if work[NEW_SURPRISALS, feature] > (work[NEW_SURPRISALS, newest] if newest >= 0 else 0.0):
            newest = feature
    if newest >= 0 and contributions[NEW_CATEGORY]:
        detail = details[newest if newest < categorical_count else len(details) - 2]
        detail.weight += contributions[NEW_CATEGORY]
        detail.value = detail.value if newest < categorical_count else work[SLOTS, newest]
        detail.expected = table.seen[slot, newest].usual
        detail.baseline = BY_KEY if newest < categorical_count else BY_HOURS
    if key.count:
        detail = details[len(details) - 1]
        detail.weight = contributions[BURST]
        detail.value = work[KEY_SUMMARY, GAP]
        detail.expected = key.mean_gap if key.count > MIN_COUNT else statistics.gaps[0].mean
        detail.baseline = BY_PACE
