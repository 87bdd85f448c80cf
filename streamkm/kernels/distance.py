"""Exact squared Euclidean distances in float64.

A feature that is NaN in either operand contributes 0 to the distance (the partial distance, without rescaling).
The *squared error* of a row is its squared distance to its assigned centroid.
"""

from typing import Any

import numpy as np
from numpy import ndarray

from streamkm.kernels.jit import jit_inline, jit_internal, jit_no_alloc, jit_per_record
from streamkm.kernels.simd import (
    REGISTER_LANES,
    WIDE_LANES,
    fma,
    load_f64x4,
    load_narrow_vector,
    load_wide_vector,
    reduce_sum,
    select_less,
    splat,
    sqrt,
    store_vector,
    view_as_row,
    zero_f64x4,
)
from streamkm.kernels.threads import parallel_for

#: The maximum magnitude of a valid value. A sum of squares of larger values could overflow.
MAX_MAGNITUDE = 1e100
#: The label of a row with a value that is infinite or exceeds `MAX_MAGNITUDE`.
INVALID_LABEL = -1
#: A squared distance is smaller than another only if their ratio is below this. Otherwise they differ by rounding.
TIE_RATIO = 1 - 1e-13


@jit_no_alloc
def _compute_column_checksums(rows: ndarray, checksums: ndarray) -> None:
    """Fill the zeroed `checksums` with a weighted sum of each column of `rows`. A sum of 0 becomes infinity."""
    for i in range(len(rows)):
        coefficient = np.sin(i + 1.0)  # No two distinct subsets of these coefficients have the same sum.
        for j in range(len(checksums)):
            checksums[j] += coefficient * rows[i, j]
    for j in range(len(checksums)):
        checksums[j] = checksums[j] if checksums[j] else np.inf


def compute_column_order(rows: ndarray) -> ndarray:
    """Return a canonical permutation of the columns of `rows`, determined by their values, with zero columns last.

    Summation order determines rounding, and rounding breaks ties. A computation in this order is therefore
    invariant to the order of the input features.
    """
    checksums = np.zeros(rows.shape[1])
    _compute_column_checksums(rows, checksums)
    return checksums.argsort(kind="stable")


@jit_inline
def clamp_nonnegative(vector: Any) -> Any:
    """Return `vector` with its negative and NaN lanes set to 0."""
    zero = splat(vector, 0)
    return select_less(zero, vector, vector, zero)


@jit_inline
def compute_squared_distance(a: ndarray, i: int, b: ndarray, c: int) -> float:
    """Return the squared Euclidean distance between `a[i]` and `b[c]`."""
    sums = zero_f64x4()
    for j in range(0, a.shape[1], 4):
        difference = load_f64x4(a, i, j) - load_f64x4(b, c, j)
        sums = sums + clamp_nonnegative(difference * difference)
    return reduce_sum(sums)


@jit_inline
def is_valid_row(rows: ndarray, i: int) -> bool:
    """Return whether no value of `rows[i]` exceeds `MAX_MAGNITUDE`. NaN is valid."""
    excess = zero_f64x4()
    for j in range(0, rows.shape[1], 4):
        values = load_f64x4(rows, i, j)
        excess = excess + clamp_nonnegative(values * values - MAX_MAGNITUDE * MAX_MAGNITUDE)
    return reduce_sum(excess) == 0


@jit_internal
def find_two_nearest(rows: ndarray, i: int, centers: ndarray) -> tuple[int, float, float]:
    """Brute-force search: return the label of `rows[i]` and the squared distances to its two nearest `centers`.

    A tie goes to the lowest index. An invalid row gets `INVALID_LABEL`.
    """
    if not is_valid_row(rows, i):
        return INVALID_LABEL, np.inf, np.inf
    label = 0
    best = np.inf
    second_best = np.inf
    for c in range(len(centers)):
        distance = compute_squared_distance(rows, i, centers, c)
        second_best = min(second_best, max(best, distance))
        if distance < best * TIE_RATIO:
            label = c
            best = distance
    return label, best, second_best


@jit_per_record
def find_nearest_to_record(centers: ndarray, record: bytes) -> int:
    """Brute-force search: return the label of `record`, which is packed float64 values, or `INVALID_LABEL`."""
    return find_two_nearest(view_as_row(record), 0, centers)[0]


@jit_no_alloc
def find_first_invalid_row(rows: ndarray) -> int:
    """Return the index of the first row with a value that is infinite or exceeds `MAX_MAGNITUDE`, or -1."""
    for i in range(len(rows)):
        if not is_valid_row(rows, i):
            return i
    return -1


@jit_no_alloc
def _fill_squared_errors(rows: ndarray, centers: ndarray, labels: ndarray, out: ndarray) -> None:
    """Serial kernel of `compute_squared_errors`."""
    for i in range(len(rows)):
        out[i] = compute_squared_distance(rows, i, centers, labels[i])


def compute_squared_errors(rows: ndarray, centers: ndarray, labels: ndarray) -> ndarray:
    """Return the squared Euclidean distance from each `rows[i]` to `centers[labels[i]]`."""
    out = np.empty(len(rows))
    parallel_for(
        lambda chunk: _fill_squared_errors(rows[chunk], centers, labels[chunk], out[chunk]),
        len(rows),
        16 * (rows.shape[1] + 8),
    )
    return out


def _transpose_and_pad(points: ndarray, lane_count: int = WIDE_LANES) -> ndarray:
    """Return `points` with one point per column, padded to a multiple of `lane_count` with points at infinity."""
    columns = np.full((points.shape[1], -(-len(points) // lane_count) * lane_count), np.inf)
    columns[:, : len(points)] = points.T
    return columns


@jit_inline
def _compute_lane_distances(rows: ndarray, i: int, columns: ndarray, start: int) -> Any:
    """Return the squared distances from `rows[i]` to the `WIDE_LANES` points at `start` in `columns`.

    `columns` comes from `_transpose_and_pad`, and must not contain NaN.
    """
    sums = splat(load_wide_vector(columns, 0, start), 0)
    for j in range(len(columns)):
        value = rows[i, j]
        if value == value:
            difference = load_wide_vector(columns, j, start) - value
            sums = fma(difference, difference, sums)
    return sums


@jit_no_alloc
def _fill_pairwise_distances(rows: ndarray, columns: ndarray, out: ndarray) -> None:
    """Serial kernel of `compute_pairwise_squared_distances`."""
    for i in range(len(rows)):
        for start in range(0, columns.shape[1], WIDE_LANES):
            store_vector(out, i, start, _compute_lane_distances(rows, i, columns, start))


def compute_pairwise_squared_distances(rows: ndarray, points: ndarray) -> ndarray:
    """Return the matrix of squared Euclidean distances from each of `rows` to each of `points`."""
    columns = _transpose_and_pad(points)
    out = np.empty((len(rows), columns.shape[1]))
    parallel_for(lambda chunk: _fill_pairwise_distances(rows[chunk], columns, out[chunk]), len(rows), 4 * columns.size)
    return out[:, : len(points)]


@jit_no_alloc
def _fill_group_distances(
    points: ndarray, weights: ndarray, group_sizes: ndarray, columns: ndarray, out: ndarray
) -> None:
    """Serial kernel of `sum_distances_by_group`. `out` has one row per group."""
    for start in range(0, columns.shape[1], WIDE_LANES):
        group_start = 0
        for group in range(len(group_sizes)):
            sums = splat(load_wide_vector(out, 0, start), 0)
            for i in range(group_start, group_start + group_sizes[group]):
                sums = sums + sqrt(_compute_lane_distances(points, i, columns, start)) * weights[i]
            store_vector(out, group, start, sums)
            group_start += group_sizes[group]


def sum_distances_by_group(rows: ndarray, points: ndarray, weights: ndarray, group_sizes: ndarray) -> ndarray:
    """Return the weighted sums of unsquared Euclidean distances from each of `rows` to each group of `points`.

    The groups are consecutive runs of `points`, with the lengths in `group_sizes`.
    """
    out = np.empty((len(rows), len(group_sizes)))

    def fill_chunk(chunk: slice) -> None:
        columns = _transpose_and_pad(rows[chunk])
        sums = np.empty((len(group_sizes), columns.shape[1]))
        _fill_group_distances(points, weights, group_sizes, columns, sums)
        out[chunk] = sums[:, : chunk.stop - chunk.start].T

    parallel_for(fill_chunk, len(rows), 4 * len(points) * (points.shape[1] + 8))
    return out


@jit_inline
def _add_gain(gains: Any, distances: Any, squared_errors: ndarray, weights: ndarray, i: int) -> Any:
    """Return `gains` plus the contribution of row `i`, which is 0 if `i` is past the last row."""
    if i < len(squared_errors):
        return gains + clamp_nonnegative(splat(gains, squared_errors[i]) - distances) * weights[i]
    return gains


@jit_no_alloc
def _accumulate_gains(rows: ndarray, weights: ndarray, squared_errors: ndarray, columns: ndarray, out: ndarray) -> None:
    """Serial kernel of `compute_gains`. It adds to `out[0]`."""
    last_row = len(rows) - 1
    for start in range(0, columns.shape[1], REGISTER_LANES):
        gains = load_narrow_vector(out, 0, start)
        for i in range(0, len(rows), 4):  # Unrolled: four rows share each load and hide the multiply-add latency.
            indices = i, min(i + 1, last_row), min(i + 2, last_row), min(i + 3, last_row)
            s0 = s1 = s2 = s3 = splat(gains, 0)
            for j in range(len(columns)):
                column = load_narrow_vector(columns, j, start)
                d0, d1 = column - rows[np.uintp(indices[0]), j], column - rows[np.uintp(indices[1]), j]
                d2, d3 = column - rows[np.uintp(indices[2]), j], column - rows[np.uintp(indices[3]), j]
                s0, s1, s2, s3 = fma(d0, d0, s0), fma(d1, d1, s1), fma(d2, d2, s2), fma(d3, d3, s3)
            gains = _add_gain(gains, s0, squared_errors, weights, i)
            gains = _add_gain(gains, s1, squared_errors, weights, i + 1)
            gains = _add_gain(gains, s2, squared_errors, weights, i + 2)
            gains = _add_gain(gains, s3, squared_errors, weights, i + 3)
        store_vector(out, 0, start, gains)


def compute_gains(rows: ndarray, weights: ndarray, squared_errors: ndarray, candidates: ndarray) -> ndarray:
    """Return the *gain* of each of `candidates`: the guaranteed reduction in inertia from adding it as a centroid.

    This is the bound of fast global k-means (Likas, Vlassis and Verbeek, 2003), and the criterion of greedy k-means++.
    """
    columns = _transpose_and_pad(candidates, REGISTER_LANES)
    block_size = 2048 if len(rows) > 16_384 else 512
    out = np.zeros((-(-len(rows) // block_size), columns.shape[1]))

    def accumulate_blocks(blocks: slice) -> None:
        for b in range(blocks.start, blocks.stop):
            block = slice(b * block_size, (b + 1) * block_size)
            _accumulate_gains(rows[block], weights[block], squared_errors[block], columns, out[b : b + 1])

    parallel_for(accumulate_blocks, len(out), 4 * block_size * columns.size)
    return out.sum(axis=0)[: len(candidates)]


@jit_no_alloc
def update_squared_errors(rows: ndarray, centers: ndarray, c: int, squared_errors: ndarray) -> None:
    """The D^2 update of k-means++: limit each of `squared_errors` to the row's squared distance to `centers[c]`."""
    for i in range(len(rows)):
        squared_errors[i] = min(squared_errors[i], compute_squared_distance(rows, i, centers, c))
