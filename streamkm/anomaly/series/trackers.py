"""What kind of feature a column is: a counter, autocorrelated or independent, and whether it is stuck."""

from typing import Any

import numpy as np

from streamkm.kernels.jit import jit_inline

TRACKER = np.dtype(
    [
        ("count", np.float64),
        ("previous", np.float64),  # the last value as it came, and its time
        ("previous_time", np.float64),
        ("mean", np.float64),  # of the values or, for a counter, of the rates
        ("variance", np.float64),
        ("covariance", np.float64),  # at lag 1
        ("previous_deviation", np.float64),
        ("rise_count", np.float32),  # decayed
        ("fall_count", np.float32),
        ("repeat_count", np.float32),  # of the last value, in a row
        ("max_repeat_count", np.float32),  # decayed
        ("is_counter", np.bool_),
        ("is_autocorrelated", np.bool_),
        ("is_routed", np.bool_),  # whether the series scorer is responsible for it
        ("is_stuck", np.bool_),
        ("has_stuck_changed", np.bool_),  # until the change has been reported
    ],
    align=True,
)

MEMORY = 2048
#: Deviations are winsorized at this many standard deviations, so that one outlier cannot hide a correlation.
WINSOR_LIMIT = 6.0
MIN_WINSOR_COUNT = 16
#: A counter has risen at least this often, and falls, when it is reset, at most this fraction as often.
MIN_RISE_COUNT = 12
MAX_FALL_FRACTION = 0.03
#: An intermittent feature changes in less than this share of its records.
MAX_INTERMITTENT_SHARE = 0.25
#: A feature can be stuck only after this many values.
_MIN_STUCK_HISTORY = 64
_REPEAT_DECAY = 1 - 1 / (16 * MEMORY)


@jit_inline
def compute_observation(tracker: Any, value: float, time: float) -> float:
    """Return `value` or, for a counter, its rate per second (per record without times). A reset gives NaN."""
    if not tracker.is_counter:
        return value
    seconds = time - tracker.previous_time if time == time else 1.0
    return (value - tracker.previous) / seconds if seconds > 0 and value >= tracker.previous else np.nan


@jit_inline
def update_tracker(tracker: Any, value: float, time: float, is_shifted: bool) -> None:
    """Take a value that is not NaN. The moments leave out the values of a shift."""
    observation = compute_observation(tracker, value, time)
    if tracker.count:
        tracker.rise_count = tracker.rise_count * (1 - 1 / MEMORY) + (value > tracker.previous)
        tracker.fall_count = tracker.fall_count * (1 - 1 / MEMORY) + (value < tracker.previous)
    tracker.previous = value
    tracker.previous_time = time
    if observation == observation and not is_shifted:
        tracker.count += 1
        rate = 1 / min(tracker.count, MEMORY)
        deviation = observation - tracker.mean
        limit = WINSOR_LIMIT * WINSOR_LIMIT * tracker.variance
        if deviation * deviation > limit > 0 and tracker.count > MIN_WINSOR_COUNT:
            deviation = np.copysign(np.sqrt(limit), deviation)
        tracker.mean += rate * deviation
        deviation *= 1 - rate
        tracker.variance += rate * (deviation * deviation - tracker.variance)
        tracker.covariance += rate * (deviation * tracker.previous_deviation - tracker.covariance)
        tracker.previous_deviation = deviation


@jit_inline
def update_repeats(tracker: Any, value: float, settings: Any) -> bool:
    """Count repeats of the previous value, before `update_tracker`. Return whether `is_stuck` has changed."""
    if value == tracker.previous and tracker.count:
        tracker.repeat_count += 1
        limit = max(settings.incidents.stuck_count, settings.incidents.silence_factor * tracker.max_repeat_count)
        has_varied = tracker.count - tracker.repeat_count > max(_MIN_STUCK_HISTORY, tracker.max_repeat_count)
        if tracker.is_stuck or tracker.repeat_count < limit or not has_varied:
            return False
    else:
        tracker.max_repeat_count = max(tracker.max_repeat_count * _REPEAT_DECAY, tracker.repeat_count)
        tracker.repeat_count = 0
        if not tracker.is_stuck:
            return False
    tracker.is_stuck = not tracker.is_stuck
    tracker.has_stuck_changed = True
    return True


@jit_inline
def review_counter(tracker: Any) -> bool:
    """Decide whether the feature is a counter. Return whether that has changed, which restarts its moments."""
    tolerance = MAX_FALL_FRACTION * (2 if tracker.is_counter else 1)
    has_risen = tracker.is_counter or tracker.rise_count >= MIN_RISE_COUNT
    is_counter = has_risen and tracker.fall_count <= tolerance * tracker.rise_count
    if is_counter == tracker.is_counter:
        return False
    tracker.is_counter = is_counter
    tracker.count = 1
    tracker.mean = tracker.variance = tracker.covariance = tracker.previous_deviation = 0.0
    tracker.mean = 0.0 if is_counter else tracker.previous
    return True


@jit_inline
def exceeds_autocorrelation(tracker: Any, limit: float, is_above: bool) -> bool:
    """Return whether the lag-1 correlation is significantly above `limit`, with hysteresis if it `is_above` already."""
    if not tracker.variance > 0:
        return is_above
    distance = 1 - tracker.covariance / tracker.variance
    if is_above:
        return distance < 1 - limit + min(limit / 2, 1 - limit)
    return distance < (1 - limit) * (1 - 2 / np.sqrt(min(tracker.count, MEMORY) + 4))


@jit_inline
def is_intermittent(tracker: Any) -> bool:
    """Return whether the feature mostly repeats its last value, as a count of rare errors does."""
    change_count = tracker.rise_count + tracker.fall_count
    return tracker.variance > 0 and change_count < MAX_INTERMITTENT_SHARE * min(tracker.count, MEMORY)
