"""The kernels of the drift test."""

import numpy as np
from numpy import ndarray

from streamkm.kernels.distance import clamp_nonnegative
from streamkm.kernels.jit import jit_no_alloc
from streamkm.kernels.simd import load_f64x4, reduce_sum, select_less, splat, store_f64x4, zero_f64x4

#: A value's deviation from its cell is clipped to this, so that one outlier cannot move a mean.
MAX_DEVIATION = 4.0


@jit_no_alloc
def add_moments(z: ndarray, cells: ndarray, labels: ndarray, moments: ndarray, distances: ndarray) -> None:
    """Add each row to its cell's count, sum and sum of squares: for each column, and for its distance to the cell."""
    for i in range(len(z)):
        c = labels[i]
        squares = zero = zero_f64x4()
        limit = splat(zero, MAX_DEVIATION)
        one = splat(zero, 1)
        for j in range(0, z.shape[1], 4):
            cell = load_f64x4(cells, c, j)
            delta = load_f64x4(z, i, j) - cell
            delta = select_less(limit, delta, limit, select_less(delta, zero - limit, zero - limit, delta))
            is_present = select_less(delta, limit + 1, one, zero)
            value = select_less(delta, limit + 1, cell + delta, zero)
            store_f64x4(moments[0], c, j, load_f64x4(moments[0], c, j) + is_present)
            store_f64x4(moments[1], c, j, load_f64x4(moments[1], c, j) + value)
            store_f64x4(moments[2], c, j, load_f64x4(moments[2], c, j) + value * value)
            squares = squares + clamp_nonnegative(delta * delta)
        distances[0, c] += 1
        distances[1, c] += np.sqrt(reduce_sum(squares))
        distances[2, c] += reduce_sum(squares)


@jit_no_alloc
def compute_mean_shifts(reference: ndarray, window: ndarray, min_count: int, shifts: ndarray, squares: ndarray) -> None:
    """For each region and column, write the change of the mean and the square of Welch's t statistic."""
    for r in range(squares.shape[0]):
        for j in range(squares.shape[1]):
            n0 = reference[0, r, j]
            n1 = window[0, r, j]
            if min(n0, n1) >= min_count:
                mean0 = reference[1, r, j] / n0
                mean1 = window[1, r, j] / n1
                variance0 = max(0.0, reference[2, r, j] / n0 - mean0 * mean0)
                # With the larger variance, a few outliers in the window are not taken for a shift.
                variance1 = max(variance0, window[2, r, j] / n1 - mean1 * mean1)
                shifts[r, j] = mean1 - mean0
                squares[r, j] = shifts[r, j] ** 2 / (variance0 / n0 + variance1 / n1 + 1e-9)
