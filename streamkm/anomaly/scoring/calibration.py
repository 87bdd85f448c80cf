"""The tail calibrator, which turns a statistic into a surprisal: minus the logarithm of its p-value.

The p-value comes from a decayed histogram of earlier values. Beyond a high quantile it follows an exponential tail
(peaks over threshold). Statistics are logarithms of distances, so that is a Pareto tail of the distance, whose index
is estimated from the spacing of two high quantiles.

References
----------
Pickands (1975), Statistical inference using extreme order statistics.
Siffer, Fouque, Termier and Largouët (2017), Anomaly detection in streams with extreme value theory.
"""

from typing import Any

import numpy as np
from numpy import ndarray

from streamkm.kernels.jit import jit_inline, jit_internal, jit_no_alloc

BIN_COUNT = 256
BINS_PER_UNIT = 32
CALIBRATOR = np.dtype(
    [
        ("count", np.int64),  # the values added so far
        ("fitted_count", np.int64),
        ("anchor", np.int64),  # the bin at whose lower edge the exponential tail starts
        ("tail_slope", np.float64),  # in surprisal per bin; 0 until the first fit
        ("far_slope", np.float64),  # the same, from `FAR_SURPRISAL` above the anchor on
        ("censored_credit", np.float64),  # how many censored values may still be added
        ("histogram", np.float32, (BIN_COUNT,)),
        ("surprisals", np.float32, (BIN_COUNT + 1,)),  # at each bin's lower edge, up to `anchor`
    ],
    align=True,
)

MIN_FIT_COUNT = 16
MAX_FIT_INTERVAL = 128
#: The tail holds at least this many values, unless they are more than this share of all.
MIN_TAIL_COUNT = 6
MAX_TAIL_SHARE = 0.3
#: A young calibrator remembers this multiple of its count, since its first values came from a poorer model.
MEMORY_PER_VALUE = 2
#: Surprisal rises by at most this much over one bin. Otherwise a frequent value in the top bin could alert.
MAX_BIN_RISE = 0.625
FAR_SURPRISAL = 4.0
#: The scale below the tail is estimated between twice and this many times the tail's probability.
_BODY_SPAN = 16
_MAX_CENSORED_CREDIT = 2.0


@jit_inline
def compute_surprisal(calibrator: Any, statistic: float) -> float:
    position = max(statistic, 0.0) * BINS_PER_UNIT
    if not position < calibrator.anchor:
        excess = (position - calibrator.anchor) * calibrator.tail_slope
        if excess > FAR_SURPRISAL:
            excess = FAR_SURPRISAL + (excess - FAR_SURPRISAL) * calibrator.far_slope / calibrator.tail_slope
        return calibrator.surprisals[calibrator.anchor] + excess
    index = int(position)
    lower = calibrator.surprisals[index]
    return lower + (position - index) * (calibrator.surprisals[index + 1] - lower)


@jit_inline
def _find_upper_quantile(histogram: Any, count: float) -> float:
    """Return the position, in bins, above which `histogram` has `count` values."""
    for index in range(BIN_COUNT - 1, -1, -1):
        if histogram[index] >= count and histogram[index] > 0:
            return index + 1 - count / histogram[index]
        count -= histogram[index]
    return 0.0


@jit_internal
def _fit(calibrator: Any, tail: Any, memory: float) -> None:
    histogram = calibrator.histogram
    added_count = calibrator.count - calibrator.fitted_count
    decay = 1 - added_count / min(memory, MEMORY_PER_VALUE * calibrator.count)
    calibrator.fitted_count = calibrator.count
    total = 0.0
    for index in range(BIN_COUNT):
        histogram[index] *= decay
        total += histogram[index]

    max_tail_count = min(MAX_TAIL_SHARE * total, max(MIN_TAIL_COUNT, tail.probability * total))
    anchor = BIN_COUNT
    tail_count = 0.0
    while anchor > 1 and tail_count + histogram[anchor - 1] <= max_tail_count:
        anchor -= 1
        tail_count += histogram[anchor]
    wide_count = min(MAX_TAIL_SHARE * total, tail.span * max_tail_count)
    spacing = _find_upper_quantile(histogram, max_tail_count / 2) - _find_upper_quantile(histogram, wide_count)
    scale = spacing / np.log(2 * wide_count / max_tail_count)
    if tail.max_scale_ratio < np.inf and _BODY_SPAN * max_tail_count < total / 2:
        spacing = _find_upper_quantile(histogram, 2 * max_tail_count) - _find_upper_quantile(
            histogram, _BODY_SPAN * max_tail_count
        )
        scale = min(scale, tail.max_scale_ratio * spacing / np.log(_BODY_SPAN / 2))
    scale = min(max(scale / BINS_PER_UNIT, tail.min_scale), tail.max_scale)
    calibrator.anchor = anchor
    calibrator.tail_slope = 1 / (scale * BINS_PER_UNIT)

    calibrator.far_slope = 1 / ((tail.far_scale if tail.far_scale else scale) * BINS_PER_UNIT)
    remaining = total
    for index in range(anchor):
        remaining -= histogram[index]
        surprisal = np.log((total + 1) / (max(remaining, max_tail_count / 2) + 1))
        calibrator.surprisals[index + 1] = min(surprisal, calibrator.surprisals[index] + MAX_BIN_RISE)


@jit_inline
def add_statistic(calibrator: Any, statistic: float, tail: Any, memory: float) -> None:
    """Count `statistic`, and refit once the count has grown enough."""
    calibrator.histogram[int(min(max(statistic, 0.0) * BINS_PER_UNIT, BIN_COUNT - 1))] += 1
    calibrator.count += 1
    interval = min(MAX_FIT_INTERVAL, calibrator.fitted_count // 4)
    if calibrator.count >= max(MIN_FIT_COUNT, calibrator.fitted_count + interval):
        _fit(calibrator, tail, memory)


@jit_inline
def admit_statistic(calibrator: Any, surprisal: float, settings: Any) -> bool:
    """Return whether to learn a value. A token bucket limits the rate of those far above the threshold."""
    credit = calibrator.censored_credit + settings.scoring.censored_share * settings.policy.alert_rate
    calibrator.censored_credit = min(credit, _MAX_CENSORED_CREDIT)
    if surprisal > settings.policy.threshold + settings.scoring.censoring_margin:
        if calibrator.censored_credit < 1:
            return False
        calibrator.censored_credit -= 1
    return True


@jit_internal
def add_censored_statistic(calibrator: Any, statistic: float, surprisal: float, tail: Any, settings: Any) -> None:
    if admit_statistic(calibrator, surprisal, settings):
        add_statistic(calibrator, statistic, tail, settings.scoring.memory)


@jit_internal
def reset_calibrator(calibrator: Any) -> None:
    calibrator.count = calibrator.fitted_count = calibrator.anchor = 0
    calibrator.tail_slope = 0.0
    for index in range(BIN_COUNT):
        calibrator.histogram[index] = 0


@jit_no_alloc
def fit_calibrator(calibrators: ndarray, index: int, statistics: ndarray, tails: ndarray, memory: float) -> None:
    """Replace what `calibrators[index]` has learned by `statistics`. `tails` has one element."""
    calibrator = calibrators[index]
    reset_calibrator(calibrator)
    for statistic in statistics:
        add_statistic(calibrator, statistic, tails[0], memory)
    if 0 < calibrator.count < MIN_FIT_COUNT:
        _fit(calibrator, tails[0], memory)


@jit_no_alloc
def compute_surprisals(calibrators: ndarray, index: int, statistics: ndarray, out: ndarray) -> None:
    for i in range(len(statistics)):
        out[i] = compute_surprisal(calibrators[index], statistics[i])
