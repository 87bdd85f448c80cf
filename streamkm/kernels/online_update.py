"""The online k-means update: each record moves its nearest centroid with a learning rate of 1 / count.

Weighted residuals accumulate in the `RESIDUAL_SUMS` layer of `ClusterArrays.feature_stats`. They are applied after
each record (SGD; Bottou and Bengio, 1995) or when the step closes (mini-batch; Sculley, 2010).

Exponential forgetting uses forward decay (Cormode, Shkapenyuk, Srivastava and Xu, 2009). Within a step, existing
weights are not modified. New records are multiplied by the growing `forward_decay_weight` instead, and closing the
step divides all weights by it.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from streamkm.kernels.distance import INVALID_LABEL, MAX_MAGNITUDE, clamp_nonnegative, find_two_nearest
from streamkm.kernels.jit import jit_inline, jit_no_alloc, jit_per_record
from streamkm.kernels.simd import as_index, load_f64x4, reduce_sum, select_less, store_f64x4, view_as_row, zero_f64x4

#: The dtype of `ClusterArrays.counters`, a one-element array of the scalars that the kernels read and write.
COUNTERS_DTYPE = np.dtype(
    [
        (name, np.float64)
        for name in (
            "half_life",
            "is_per_record",  # 1 if the centroids are updated after each record
            "sampling_budget",  # approximate coreset rows added each time the total weight grows by a factor of e
            "rng_state",  # state of the sampler's linear congruential generator
            "record_count",  # records learned, without decay
            "step_end",  # record count at which the step closes
            "forward_decay_weight",  # multiplier for the weight of a new record
            "decayed_count",  # records learned, decayed by the half-life
            "total_weight",  # total weight, decayed by the half-life
            "total_error",  # total weighted squared error, decayed by the half-life
            "sample_count",  # rows in the coreset
            "event_time",  # current event time, or NaN before the first timestamp
            "ahead_count",  # consecutive records more than one half-life after the event time
            "min_ahead_time",  # earliest timestamp of those records
            "behind_count",  # consecutive records more than one half-life before the event time
            "support_count",  # records consistent with the event time since its last jump
        )
    ]
)
#: Layers of `ClusterArrays.feature_stats`, each of shape (k, d).
CENTERS, RESIDUAL_SUMS, MISSING_WEIGHTS = range(3)
#: Rows of `ClusterArrays.totals`, each of shape (k,).
WEIGHT, ERROR, PATH_LENGTH = range(3)
#: A step also closes when the forward decay weight exceeds this, which takes an eighth of a half-life.
_MAX_DECAY_WEIGHT = 2.0**0.125
#: A time jump of more than one half-life is accepted after this many consecutive records confirm it.
_MIN_JUMP_RECORDS = 3
#: The maximum decay per record. Weights never reach 0, so a centroid keeps its position until it gets new records.
_MAX_HALF_LIVES = 60.0


class ClusterArrays(NamedTuple):
    """The state of an online estimator, as arrays that the kernels update in place."""

    counters: ndarray  # (1,) of COUNTERS_DTYPE
    feature_stats: ndarray  # (3, k, d): centroids; weighted residual sums of the step; weight of the missing values
    totals: ndarray  # (3, k): weight; weighted squared error; centroid path length since the labels were computed
    samples: ndarray  # (capacity, d + 2): the coreset's points, each followed by its weight and its scatter


@jit_inline
def _advance_event_time(counters: Any, timestamp: float) -> float:
    """Advance the event time to `timestamp`, ignoring outlying timestamps, and return the elapsed half-lives.

    Until the first timestamp that is not NaN, each record counts as one time unit.
    """
    if counters.event_time != counters.event_time:
        counters.event_time = timestamp
        return 0.0 if timestamp == timestamp else 1 / counters.half_life
    elapsed = (timestamp - counters.event_time) / counters.half_life
    if elapsed > 1:
        counters.min_ahead_time = min(counters.min_ahead_time, timestamp) if counters.ahead_count else timestamp
        counters.ahead_count = counters.ahead_count + 1
        counters.behind_count = 0
        if counters.ahead_count < _MIN_JUMP_RECORDS:
            return 0.0
        elapsed = (counters.min_ahead_time - counters.event_time) / counters.half_life
        counters.event_time = counters.min_ahead_time
        counters.ahead_count = 0
        counters.support_count = _MIN_JUMP_RECORDS
        return min(elapsed, _MAX_HALF_LIVES)
    if elapsed < -1:
        counters.ahead_count = 0
        counters.behind_count = counters.behind_count + 1
        # If more records contradict the event time than have supported it, the event time is the outlier.
        if counters.behind_count > max(counters.support_count, _MIN_JUMP_RECORDS):
            counters.event_time = timestamp
            counters.support_count = counters.behind_count
            counters.behind_count = 0
    elif elapsed == elapsed:
        counters.ahead_count = 0
        counters.behind_count = 0
        counters.support_count = counters.support_count + 1
        if elapsed > 0:
            counters.event_time = timestamp
            return elapsed
    return 0.0


@jit_inline
def _apply_residuals(feature_stats: ndarray, cluster_weight: float, c: int) -> float:
    """Running mean update of centroid `c`: add its residual sums, reset them, and return the squared shift.

    Each feature's sum is divided by the part of `cluster_weight` for which that feature was not missing.
    """
    centers = feature_stats[CENTERS]
    residual_sums = feature_stats[RESIDUAL_SUMS]
    missing_weights = feature_stats[MISSING_WEIGHTS]
    squares = zero = zero_f64x4()
    for j in range(0, centers.shape[1], 4):
        observed_weight = zero + cluster_weight - load_f64x4(missing_weights, c, j)
        shift = select_less(zero, observed_weight, load_f64x4(residual_sums, c, j) / observed_weight, zero)
        store_f64x4(centers, c, j, load_f64x4(centers, c, j) + shift)
        store_f64x4(residual_sums, c, j, zero)
        squares = squares + shift * shift
    return reduce_sum(squares)


@jit_inline
def _accumulate_residual(rows: ndarray, i: int, weight: float, feature_stats: ndarray, c: int) -> float:
    """Add the weighted residual of `rows[i]` to the sums of centroid `c`, and return the row's squared error."""
    centers = feature_stats[CENTERS]
    residual_sums = feature_stats[RESIDUAL_SUMS]
    squares = nan_check = zero = zero_f64x4()
    for j in range(0, rows.shape[1], 4):
        residual = load_f64x4(rows, i, j) - load_f64x4(centers, c, j)
        square = clamp_nonnegative(residual * residual)
        store_f64x4(
            residual_sums,
            c,
            j,
            load_f64x4(residual_sums, c, j) + select_less(zero - np.inf, residual, residual, zero) * weight,
        )
        squares = squares + square
        nan_check = nan_check + residual
    if np.isnan(reduce_sum(nan_check)):
        for j in range(rows.shape[1]):
            feature_stats[MISSING_WEIGHTS, c, j] += weight if np.isnan(rows[i, j]) else 0.0
    return reduce_sum(squares)


@jit_inline
def _sample_row(rows: ndarray, i: int, weight: float, sensitivity: float, counters: Any, samples: ndarray) -> None:
    """Sensitivity sampling: append `rows[i]` to `samples` with a probability proportional to `sensitivity`.

    The stored weight is `weight` divided by that probability, which keeps the coreset unbiased.
    """
    counters.rng_state = (np.int64(counters.rng_state) * 1664525 + 1013904223) & 0xFFFFFFFF
    probability = counters.sampling_budget * sensitivity
    n = int(counters.sample_count)
    d = rows.shape[1]
    if counters.rng_state < probability * 2.0**32:
        for j in range(d):
            samples[n, j] = rows[i, j]
        samples[n, d] = weight / min(probability, 1.0)
        samples[n, d + 1] = 0.0
        counters.sample_count += 1


@jit_inline
def _learn_row(rows: ndarray, i: int, weight: float, timestamp: float, c: int, state: ClusterArrays) -> bool:
    """Online k-means update of cluster `c` with `rows[i]`. Return whether the step must be closed."""
    counters = state.counters[0]
    totals = state.totals
    if counters.half_life < np.inf:
        counters.forward_decay_weight *= 2.0 ** min(_advance_event_time(counters, timestamp), _MAX_HALF_LIVES)
    counters.record_count += 1
    if weight > 0:
        weight *= counters.forward_decay_weight
        error = weight * _accumulate_residual(rows, i, weight, state.feature_stats, c)
        totals[WEIGHT, c] += weight
        totals[ERROR, c] += error
        counters.decayed_count += counters.forward_decay_weight
        counters.total_weight += weight
        counters.total_error += error
        # Half of the sampling budget is divided equally among the clusters, and half in proportion to squared error.
        sensitivity = weight / (totals[WEIGHT, c] * totals.shape[1]) + error / (counters.total_error + 1e-300)
        # Rounding to float32 discards the low-order bits, which depend on the order of the features.
        _sample_row(rows, i, weight, np.float64(np.float32(sensitivity)) / 2, counters, state.samples)
        if counters.is_per_record:
            totals[PATH_LENGTH, c] += np.sqrt(_apply_residuals(state.feature_stats, totals[WEIGHT, c], c))
    return counters.record_count >= counters.step_end or counters.forward_decay_weight > _MAX_DECAY_WEIGHT


@jit_no_alloc
def learn_rows(
    rows: ndarray, weights: ndarray, timestamps: ndarray, labels: ndarray, bounds: ndarray, state: ClusterArrays
) -> tuple[int, bool]:
    """Apply the online k-means update to `rows`, stopping early if the step must be closed.

    Return the number of rows learned, and whether the step must be closed. `weights` and `timestamps` may be empty.
    With SGD the centroids move between rows, so a precomputed entry of `labels` is used only if `bounds` and the
    triangle inequality prove that it is still correct.
    """
    path_lengths = state.totals[PATH_LENGTH]
    max_path_length = 0.0
    for c in range(len(path_lengths)):
        path_lengths[c] = 0.0
    for i in range(len(rows)):
        c = as_index(labels[i])
        if len(bounds) and not bounds[i, 1] - bounds[i, 0] > path_lengths[c] + max_path_length:
            c = find_two_nearest(rows, i, state.feature_stats[CENTERS])[0]
        weight = weights[i] if len(weights) else 1.0
        timestamp = timestamps[i] if len(timestamps) else np.nan
        if _learn_row(rows, i, weight, timestamp, c, state):
            return i + 1, True
        max_path_length = max(max_path_length, path_lengths[c])
    return len(rows), False


@jit_per_record
def learn_record(
    counters: ndarray,
    feature_stats: ndarray,
    totals: ndarray,
    samples: ndarray,
    record: bytes,
    weight: float,
    timestamp: float,
) -> int:
    """Apply the online k-means update to one `record` of packed float64 values.

    Return 1 if the step must be closed, 0 if not, or `INVALID_LABEL` if `record`, `weight` or `timestamp` is invalid.
    """
    row = view_as_row(record)
    c = find_two_nearest(row, 0, feature_stats[CENTERS])[0]
    if c == INVALID_LABEL or not 0 <= weight <= MAX_MAGNITUDE or abs(timestamp) == np.inf:
        return INVALID_LABEL
    return int(
        _learn_row(row, as_index(0), weight, timestamp, c, ClusterArrays(counters, feature_stats, totals, samples))
    )


@jit_no_alloc
def close_step(state: ClusterArrays) -> None:
    """Apply the pending mini-batch update, and renormalize all weights to a forward decay weight of 1."""
    counters = state.counters[0]
    feature_stats = state.feature_stats
    totals = state.totals
    samples = state.samples
    decay = 1 / counters.forward_decay_weight
    d = feature_stats.shape[2]
    for c in range(totals.shape[1]):
        if not counters.is_per_record:
            _apply_residuals(feature_stats, totals[WEIGHT, c], c)
        totals[PATH_LENGTH, c] = 0.0
        if decay < 1:
            totals[WEIGHT, c] *= decay
            totals[ERROR, c] *= decay
            for j in range(d):
                feature_stats[MISSING_WEIGHTS, c, j] *= decay
    if decay < 1:
        for i in range(int(counters.sample_count)):
            samples[i, d] *= decay
            samples[i, d + 1] *= decay
        counters.decayed_count *= decay
        counters.total_weight *= decay
        counters.total_error *= decay
        counters.forward_decay_weight = 1.0
