"""The moments of a numeric feature within a group, such as a key or a category, with empirical Bayes shrinkage.

A group with few records borrows its mean and its variance from all groups, as in a one-way random effects model.
"""

from typing import Any

import numpy as np
from numpy import ndarray

from streamkm.cluster.stream.scaling import CONSTANT_SCALE
from streamkm.kernels.jit import jit_inline, jit_no_alloc

MOMENTS = np.dtype(
    [
        ("mean", np.float64),
        ("variance", np.float64),
        ("previous", np.float64),
        ("count", np.float32),
        ("step_ratio", np.float32),  # the mean squared step over the variance: 2 * (1 - lag-1 autocorrelation)
    ]
)
#: The moments of one feature over all the groups of one grouping.
POOLED = np.dtype(
    [
        ("count", np.float64),
        ("mean", np.float64),
        ("variance", np.float64),
        ("revisit_count", np.float64),  # of the values whose group had one already
        ("within_variance", np.float64),
        ("step_ratio", np.float64),
    ]
)

POOLED_MEMORY = 8192
#: Fewer values than this give no usable variance.
MIN_COUNT = 4
#: Pooled moments learn a deviation of at most this many standard deviations.
POOLED_HUBER_LIMIT = 10.0
#: A group borrows at most this multiple of its own variance, since groups may differ in scale by orders of magnitude.
MAX_BORROWED_FACTOR = 16.0


@jit_inline
def _floor_variance(variance: float, mean: float) -> float:
    return variance if variance > 0 else (CONSTANT_SCALE * (abs(mean) if mean else 1.0)) ** 2


@jit_inline
def predict_value(moments: Any, pooled: Any, settings: Any) -> tuple[float, float]:
    """Return the mean and the standard deviation of the group's next value."""
    if not moments.count:
        return pooled.mean, np.sqrt(_floor_variance(pooled.variance, pooled.mean))
    borrowed = pooled.within_variance if pooled.revisit_count >= MIN_COUNT else pooled.variance
    if moments.count >= MIN_COUNT and moments.variance > 0:
        borrowed = min(borrowed, MAX_BORROWED_FACTOR * moments.variance)
    prior_count = settings.keys.prior_count
    variance = (moments.variance * (moments.count - 1) + prior_count * borrowed) / (moments.count - 1 + prior_count)
    variance = _floor_variance(variance, moments.mean)
    offset = moments.mean - pooled.mean
    between_variance = max(pooled.variance - pooled.within_variance, offset * offset)
    shrinkage = variance / (moments.count * between_variance + variance)
    return moments.mean - shrinkage * offset, np.sqrt(variance * (1 + (1 - shrinkage) / moments.count))


@jit_no_alloc
def predict_values(moments: ndarray, pooled: ndarray, settings: ndarray, out: ndarray) -> None:
    for j in range(len(moments)):
        out[j, 0], out[j, 1] = predict_value(moments[j], pooled[j], settings[0])


@jit_inline
def update_moments(moments: Any, value: float, limit: float, memory: float) -> None:
    """Learn `value`, with its deviation clipped to `limit`."""
    deviation = value - moments.mean
    count = min(moments.count + 1, memory)
    if moments.count:
        limit = limit if moments.count > MIN_COUNT else np.inf
        deviation = min(max(deviation, -limit), limit)
        step_square = min((value - moments.previous) ** 2, 2 * limit * limit)
        step_variance = moments.step_ratio * moments.variance
        step_variance += (step_square - step_variance) / (count - 1)
        square = deviation * deviation * moments.count / (moments.count + 1)
        moments.variance += (square - moments.variance) / (count - 1)
        if moments.variance > 0:
            moments.step_ratio = step_variance / moments.variance
    moments.mean += deviation / count
    moments.count = count
    moments.previous = value


@jit_inline
def _update_variance(variance: float, square: float, count: float) -> float:
    if count > MIN_COUNT and variance > 0:
        square = min(square, POOLED_HUBER_LIMIT**2 * variance)
    return variance + max(1 / POOLED_MEMORY, min(1.0, 3 / (count + 2))) * (square - variance)


@jit_inline
def update_pooled(pooled: Any, moments: Any, value: float) -> None:
    """Learn `value`, before its group's `moments` do. Early values are forgotten fast, in case they were outliers."""
    pooled.count += 1
    deviation = value - pooled.mean
    if pooled.count > MIN_COUNT:
        limit = POOLED_HUBER_LIMIT * np.sqrt(_floor_variance(pooled.variance, pooled.mean))
        deviation = min(max(deviation, -limit), limit)
    pooled.mean += deviation * max(1 / POOLED_MEMORY, 2 / (pooled.count + 1))
    if pooled.count > 1:
        pooled.variance = _update_variance(pooled.variance, deviation * deviation, pooled.count - 1)
    if moments.count:
        pooled.revisit_count += 1
        square = (value - moments.mean) ** 2 * moments.count / (moments.count + 1)
        pooled.within_variance = _update_variance(pooled.within_variance, square, pooled.revisit_count)
    if moments.variance > 0:
        rate = max(1 / POOLED_MEMORY, 2 / (pooled.revisit_count + 1))
        pooled.step_ratio += rate * (moments.step_ratio - pooled.step_ratio)
