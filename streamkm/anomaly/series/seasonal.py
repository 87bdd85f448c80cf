"""Seasonal profiles: the median of a feature's means in the same time slot of the last three days, or weeks."""

import numpy as np
from numpy import ndarray

from streamkm.anomaly.series.event_time import DAY_SECONDS
from streamkm.kernels.jit import jit_inline

#: A slot is at least as long as the gap between two records, and divides a day.
SLOT_LENGTHS = (300, 600, 900, 1800, 3600, 7200, 14_400, 28_800, DAY_SECONDS)
MAX_DAY_SLOT_COUNT = DAY_SECONDS // SLOT_LENGTHS[0]
#: A profile has the slots of a day, and then those of a week.
PROFILE_ROW_COUNT = 8 * MAX_DAY_SLOT_COUNT
#: The median of three periods ignores one unusual day. The newest comes first, and an unknown one is NaN.
PERIOD_COUNT = 3


@jit_inline
def choose_slot_length(usual_gap: float) -> int:
    for length in SLOT_LENGTHS:
        if length >= 0.9 * usual_gap:
            return length
    return DAY_SECONDS


@jit_inline
def get_profile_rows(slot: int, slot_length: int) -> tuple[int, int]:
    """Return the daily and the weekly row of `slot`, which counts from 1970."""
    day_slot_count = DAY_SECONDS // slot_length
    return slot % day_slot_count, MAX_DAY_SLOT_COUNT + slot % (7 * day_slot_count)


@jit_inline
def get_seasonal_value(profiles: ndarray, row: int, j: int) -> float:
    """Return the median of the periods that are known in `profiles[row, j]`, or NaN."""
    a, b, c = profiles[row, j, 0], profiles[row, j, 1], profiles[row, j, 2]
    if c == c:
        return np.float64(max(min(a, b), min(max(a, b), c)))
    return np.float64(a + b) / 2 if b == b else np.float64(a)


@jit_inline
def push_seasonal_value(profiles: ndarray, row: int, j: int, value: float) -> None:
    profiles[row, j, 2] = profiles[row, j, 1]
    profiles[row, j, 1] = profiles[row, j, 0]
    profiles[row, j, 0] = value
