"""The change-point test: a CUSUM of clipped scores, which finds shifts and times the rebaseline.

References
----------
Page (1954), Continuous inspection schemes.
"""

from typing import Any

import numpy as np

from streamkm.anomaly.results import ALERT, ALERTS_PAUSED, IN_SHIFT, QUIET, SHIFT_ENDED
from streamkm.kernels.jit import jit_inline

CHANGE = np.dtype(
    [
        ("cusum", np.float64),
        ("record_count", np.int64),  # since the CUSUM was last 0, which estimates the change point
        ("seconds", np.float64),  # the same in event time
        ("relearning_count", np.int64),  # the records that are still to be learned unconditionally
        ("quiet_count", np.int64),  # 1 at an alert, and one more for each record after it; 0 before the first
        ("is_shifted", np.bool_),
    ],
    align=True,
)
#: The CUSUM is capped at this multiple of its limit, so that the end of a long shift is found as soon as a short one's.
MAX_CUSUM_FACTOR = 1.25


@jit_inline
def update_change(change: Any, score: float, flags: int, seconds: float, settings: Any) -> int:
    """Add a record that came `seconds` after the last of its scope. Return its `flags`, with those of the test."""
    if flags & ALERT:
        change.quiet_count = 1
    elif change.quiet_count:
        flags |= ALERTS_PAUSED if change.quiet_count == 1 else 0
        flags |= QUIET if change.quiet_count == settings.incidents.series_quiet_count else 0
        change.quiet_count += 1
    if change.relearning_count:
        change.relearning_count -= 1
        return flags
    excess = score - settings.policy.threshold + settings.change.reference_margin
    increment = min(max(excess, -settings.policy.max_decrement), settings.change.max_increment)
    change.cusum = min(max(change.cusum + increment, 0.0), MAX_CUSUM_FACTOR * settings.change.limit)
    if change.cusum > 0:
        change.seconds += seconds if change.record_count else 0.0
        change.record_count += 1
        change.is_shifted |= change.cusum >= settings.change.limit
    else:
        flags |= SHIFT_ENDED if change.is_shifted else 0
        reset_change(change)
    return flags | (IN_SHIFT if change.is_shifted else 0)


@jit_inline
def compute_shift_evidence(change: Any, surprisal: float, settings: Any) -> float:
    """Return the evidence that a shift of independent records adds to a record with this `surprisal`.

    It grows with the logarithm of the shift's length, and is negligible for a record far below the threshold.
    """
    relevance = min(1.0, surprisal / settings.policy.threshold) ** 4
    return relevance * np.log1p(change.record_count / settings.change.limit)


@jit_inline
def is_rebaseline_due(change: Any, is_timed: bool, is_autocorrelated: bool, settings: Any) -> bool:
    policy = settings.policy
    if not change.is_shifted or change.cusum < settings.change.limit:
        return False
    if is_autocorrelated and change.record_count >= policy.series_rebaseline_count:
        return True
    if not is_timed:
        return change.record_count >= policy.untimed_rebaseline_count
    has_lasted = change.seconds >= policy.rebaseline_seconds and change.record_count >= policy.min_rebaseline_count
    return has_lasted or change.record_count >= policy.timed_rebaseline_count


@jit_inline
def reset_change(change: Any) -> None:
    change.cusum = change.seconds = 0.0
    change.record_count = 0
    change.is_shifted = False
