"""Novelty: the distance from a value to the nearest that its channel has had, as a fraction of the channel's range.

Each channel keeps an occupancy grid, whose range doubles when a value falls outside it. A bin holds the number of
epochs for which it is still remembered.
"""

from typing import Any

import numpy as np

from streamkm.kernels.jit import jit_inline, jit_internal

BIN_COUNT = 256
GRID = np.dtype(
    [
        ("origin", np.float64),
        ("bin_width", np.float64),  # 0 before the first value
        ("minimum", np.float64),
        ("maximum", np.float64),
        ("previous", np.float64),
        ("mean_step", np.float64),  # the mean absolute difference between consecutive values
        ("bins", np.uint8, (BIN_COUNT,)),
    ]
)
#: The channels of a feature: its value, its level and its slow level.
CHANNEL_COUNT = 3
EPOCH_COUNT = 3
#: A range is at least this fraction of the value.
MIN_RELATIVE_RANGE = 0.01
_MIN_RANGE = 1e-9


@jit_inline
def compute_novelty(grid: Any, value: float) -> float:
    """Return the novelty of `value`, from 0 to 1. One mean step is deducted, so that a random walk is not novel."""
    if not grid.bin_width:
        return 0.0
    gap = max(value - grid.maximum, grid.minimum - value)
    if gap <= 0:
        index = min(int((value - grid.origin) / grid.bin_width), BIN_COUNT - 1)
        offset = 0
        while offset < BIN_COUNT and not (
            grid.bins[min(index + offset, BIN_COUNT - 1)] or grid.bins[max(index - offset, 0)]
        ):
            offset += 1
        gap = (offset - 1) * grid.bin_width
    if gap <= grid.mean_step:
        return 0.0
    value_range = max(grid.maximum - grid.minimum, _MIN_RANGE + MIN_RELATIVE_RANGE * abs(value))
    return min((gap - grid.mean_step) / value_range, 1.0)


@jit_internal
def _extend_grid(grid: Any, value: float) -> None:
    """Merge pairs of bins until the grid covers `value`."""
    bins = grid.bins
    half = BIN_COUNT // 2
    if not grid.bin_width:
        grid.bin_width = (_MIN_RANGE + MIN_RELATIVE_RANGE * abs(value)) / BIN_COUNT
        grid.origin = value - half * grid.bin_width
        grid.minimum = grid.maximum = grid.previous = value
        grid.mean_step = 0.0
        for index in range(BIN_COUNT):
            bins[index] = 0
    while not grid.origin <= value < grid.origin + BIN_COUNT * grid.bin_width:
        for index in range(half):
            bins[index] = max(bins[2 * index], bins[2 * index + 1])
        is_below = value < grid.origin
        for index in range(half):
            bins[half + index] = bins[index] * is_below
            bins[index] *= not is_below
        grid.origin -= BIN_COUNT * grid.bin_width * is_below
        grid.bin_width *= 2


@jit_inline
def add_to_grid(grid: Any, value: float, rate: float) -> None:
    """Mark `value` as seen. `rate` is the smoothing factor of the mean step."""
    if not grid.origin <= value < grid.origin + BIN_COUNT * grid.bin_width:
        _extend_grid(grid, value)
    grid.bins[min(int((value - grid.origin) / grid.bin_width), BIN_COUNT - 1)] = EPOCH_COUNT
    grid.minimum = min(grid.minimum, value)
    grid.maximum = max(grid.maximum, value)
    grid.mean_step += rate * (abs(value - grid.previous) - grid.mean_step)
    grid.previous = value


@jit_internal
def end_epoch(grid: Any) -> None:
    """Forget the bins that have had no value for `EPOCH_COUNT` epochs, and zoom in on the rest."""
    bins = grid.bins
    first, last = BIN_COUNT, -1
    for index in range(BIN_COUNT):
        if bins[index]:
            bins[index] -= 1
        if bins[index]:
            first, last = min(first, index), index
    if last < 0:
        grid.bin_width = 0.0
        return
    grid.minimum = max(grid.minimum, grid.origin + first * grid.bin_width)
    grid.maximum = min(grid.maximum, grid.origin + (last + 1) * grid.bin_width)
    factor = BIN_COUNT // 2 // (last - first + 1)
    if factor > 1 and BIN_COUNT * grid.bin_width > factor * (_MIN_RANGE + MIN_RELATIVE_RANGE * abs(grid.maximum)):
        for index in range(BIN_COUNT):
            bins[index] = bins[first + index] if first + index <= last else 0
        for index in range(BIN_COUNT - 1, -1, -1):
            bins[index] = bins[index // factor]
        grid.origin += first * grid.bin_width
        grid.bin_width /= factor
