"""Exact nearest-centroid search by a fused distance and argmin in float32, with a float64 fallback.

Each SIMD lane holds one row. Centroids are ranked by the expansion |c|^2 - 2 x.c, relative to the mean centroid. If
the two best candidates of a row are within the rounding error bound of each other, the row is searched again with
exact distances. The labels therefore equal those of `find_two_nearest` for any dtype, memory layout, offset and CPU.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from streamkm.kernels import quantized_search
from streamkm.kernels.distance import clamp_nonnegative, find_two_nearest
from streamkm.kernels.jit import jit_inline, jit_internal, jit_kernel
from streamkm.kernels.simd import (
    REGISTER_LANES,
    WIDE_LANES,
    fma,
    load_f64x4,
    load_wide_vector,
    reduce_sum,
    select_less,
    splat,
    sqrt,
    store_f64x4,
    store_vector,
    transpose_block,
    zero_f64x4,
)
from streamkm.kernels.threads import parallel_for

#: The unit roundoff of float32.
_EPSILON = 2.0**-24
#: Squares above this value or below its reciprocal are outside the safe range of float32.
_MAX_SQUARE = 1e30
#: With fewer rows, preparing the workspace costs more than the float32 search saves.
_MIN_SIMD_ROWS = 4
_NO_BOUNDS = np.empty((0, 2))


class Workspace(NamedTuple):
    """The precomputed centroid terms and the scratch buffers of the float32 search."""

    origin: ndarray  # (1, d), in the dtype of the rows
    coefficients: ndarray  # (k padded to a multiple of 4, d): -2 (centroid - origin)
    squared_norms: ndarray  # (padded k,): |centroid - origin|^2, infinite for padding entries
    tile: ndarray  # (d, WIDE_LANES): the current rows minus the origin, transposed
    row_indices: ndarray  # (WIDE_LANES,): the indices of the current rows
    labels: ndarray  # (1, WIDE_LANES): their labels, or -1 where float32 is ambiguous
    bounds: ndarray  # (2, WIDE_LANES): upper bounds for the nearest centroid; lower bounds for all other centroids


@jit_kernel
def allocate_workspace(origin: ndarray, k: int) -> Workspace:
    """Return an uninitialized workspace for `k` centroids. `origin` is a (1, d) buffer in the dtype of the rows."""
    d = origin.shape[1]
    padded_k = (k + 3) // 4 * 4
    return Workspace(
        origin,
        np.empty((padded_k, d), np.float32),
        np.empty(padded_k, np.float32),
        np.empty((d, WIDE_LANES), np.float32),
        np.empty(WIDE_LANES, np.intp),
        np.empty((1, WIDE_LANES), np.int32),
        np.empty((2, WIDE_LANES), np.float32),
    )


@jit_internal
def load_centers(workspace: Workspace, centers: ndarray) -> None:
    """Precompute in `workspace` the origin and the terms of the distance expansion that depend only on `centers`."""
    origin = workspace.origin
    coefficients = workspace.coefficients
    squared_norms = workspace.squared_norms
    k, d = centers.shape
    stride = 1 + k // 32  # A sample is sufficient, since the origin only needs to be near the centroids.
    for j in range(0, d, 4):
        sums = zero_f64x4()
        for c in range(0, k, stride):
            sums = sums + load_f64x4(centers, c, j)
        store_f64x4(origin, 0, j, sums / ((k + stride - 1) // stride))
    for c in range(len(squared_norms)):
        sums = zero_f64x4()
        for j in range(0, d, 4):
            difference = load_f64x4(centers, min(c, k - 1), j) - load_f64x4(origin, 0, j)
            store_f64x4(coefficients, c, j, difference * -2.0)
            sums = sums + difference * difference
        squared_norms[c] = reduce_sum(sums) if c < k else np.inf


@jit_inline
def _load_tile(rows: ndarray, workspace: Workspace) -> None:
    """Transpose `rows[workspace.row_indices]` minus the origin into `workspace.tile`."""
    origin = workspace.origin
    tile = workspace.tile
    row_indices = workspace.row_indices
    d = rows.shape[1]
    if d >= 4 and rows.strides[1] == rows.itemsize:
        for lane in range(0, WIDE_LANES, REGISTER_LANES):
            for j in range(0, d, 4):
                transpose_block(tile, rows, row_indices, lane, min(j, d - 4), origin)
    else:
        for j in range(d):
            offset = origin[0, j]
            for r in range(WIDE_LANES):
                tile[j, r] = rows[np.uintp(row_indices[r]), j] - offset


@jit_inline
def _update_top_two(value: Any, c: int, top_two: Any) -> Any:
    """Branch-free top-2 selection: return `top_two`, the (best, second-best, label) vectors, updated with `value`."""
    best, second_best, label = top_two
    larger = select_less(value, best, best, value)
    return (
        select_less(value, best, value, best),
        select_less(second_best, larger, second_best, larger),
        select_less(value, best, splat(value, c), label),
    )


@jit_internal
def _search_tile(
    tile: ndarray, coefficients: ndarray, squared_norms: ndarray, labels: ndarray, bounds: ndarray, needs_bounds: bool
) -> None:
    """Fused float32 distance and argmin for `tile`. Fill `labels`, with -1 if ambiguous, and `bounds` if requested."""
    d = len(tile)
    row_squares = zero = splat(load_wide_vector(tile, 0, 0), 0)
    for j in range(d):
        row_squares = fma(load_wide_vector(tile, j, 0), load_wide_vector(tile, j, 0), row_squares)
    top_two = zero + np.inf, zero + np.inf, zero
    for c in range(0, len(squared_norms), 4):  # Unrolled: eight accumulator registers hide the multiply-add latency.
        s0, s1 = splat(zero, squared_norms[c]), splat(zero, squared_norms[c + 1])
        s2, s3 = splat(zero, squared_norms[c + 2]), splat(zero, squared_norms[c + 3])
        for j in range(d):
            x = load_wide_vector(tile, j, 0)
            s0 = fma(x, splat(x, coefficients[c, j]), s0)
            s1 = fma(x, splat(x, coefficients[c + 1, j]), s1)
            s2 = fma(x, splat(x, coefficients[c + 2, j]), s2)
            s3 = fma(x, splat(x, coefficients[c + 3, j]), s3)
        top_two = _update_top_two(s1, c + 1, _update_top_two(s0, c, top_two))
        top_two = _update_top_two(s3, c + 3, _update_top_two(s2, c + 2, top_two))
    best, second_best, label = top_two
    # The rounding error of a sum is at most (d + 4) eps (|c|^2 + 2 |x| |c|), and a centroid at squared distance D has
    # |c| <= |x| + sqrt(D). The error is thus below (d + 4) eps (5 |x|^2 + 3 D). One more |x|^2 covers `row_squares`.
    relative_error = (d + 4) * _EPSILON
    slack = row_squares * (6 * relative_error) + 1 / _MAX_SQUARE
    upper = (best + row_squares) * (1 + 3 * relative_error) + slack
    second_distance = select_less(second_best, zero + _MAX_SQUARE, second_best + row_squares, zero + _MAX_SQUARE)
    lower = second_distance * (1 - 3 * relative_error) - slack
    # NaN fails both comparisons, as does any row whose norm is large enough to overflow a relevant sum.
    proven_label = select_less(row_squares, zero + _MAX_SQUARE, select_less(upper, lower, label, zero - 1), zero - 1)
    store_vector(labels, 0, 0, proven_label)
    if needs_bounds:
        store_vector(bounds, 0, 0, sqrt(clamp_nonnegative(upper)))
        store_vector(bounds, 1, 0, sqrt(clamp_nonnegative(lower)))


@jit_internal
def label_tile(rows: ndarray, centers: ndarray, workspace: Workspace, row_count: int, needs_bounds: bool) -> None:
    """Search in float32, then exactly where ambiguous, for the first `row_count` of `workspace.row_indices`.

    Fill `workspace.labels`, and `workspace.bounds` if `needs_bounds`.
    """
    row_indices = workspace.row_indices
    labels = workspace.labels
    bounds = workspace.bounds
    for r in range(row_count, WIDE_LANES):
        row_indices[r] = row_indices[0]
    _load_tile(rows, workspace)
    _search_tile(workspace.tile, workspace.coefficients, workspace.squared_norms, labels, bounds, needs_bounds)
    label_bits = 0
    for r in range(WIDE_LANES):
        label_bits |= labels[0, r]
    if label_bits < 0:
        for r in range(row_count):
            if labels[0, r] < 0:
                labels[0, r], best, second_best = find_two_nearest(rows, row_indices[r], centers)
                bounds[0, r] = np.sqrt(best) * (1 + 4 * _EPSILON) + 1e-37
                bounds[1, r] = min(np.sqrt(second_best), 1e38) * (1 - 4 * _EPSILON)


@jit_internal
def _label_all_tiles(rows: ndarray, centers: ndarray, workspace: Workspace, labels: ndarray, bounds: ndarray) -> None:
    """Apply `label_tile` to consecutive tiles of `rows`. Fill `labels`, and `bounds` unless it is empty."""
    load_centers(workspace, centers)
    for start in range(0, len(rows), WIDE_LANES):
        row_count = min(WIDE_LANES, len(rows) - start)
        for r in range(WIDE_LANES):
            workspace.row_indices[r] = start + r
        label_tile(rows, centers, workspace, row_count, len(bounds) > 0)
        for r in range(row_count):
            labels[np.uintp(start + r)] = workspace.labels[0, r]
        for r in range(row_count if len(bounds) else 0):
            bounds[start + r, 0] = workspace.bounds[0, r]
            bounds[start + r, 1] = workspace.bounds[1, r]


@jit_kernel
def _fill_labels(rows: ndarray, centers: ndarray, labels: ndarray, bounds: ndarray) -> None:
    """Serial kernel of `assign_labels`: brute-force search for very few `rows`, and float32 search otherwise."""
    if len(rows) < _MIN_SIMD_ROWS and not len(bounds):
        for i in range(len(rows)):
            labels[i] = find_two_nearest(rows, i, centers)[0]
    else:
        workspace = allocate_workspace(np.empty((1, rows.shape[1]), rows.dtype), len(centers))
        _label_all_tiles(rows, centers, workspace, labels, bounds)


def estimate_row_cost(centers: ndarray) -> int:
    """Return the approximate cost of labeling one row against `centers`, in multiply-adds."""
    return (len(centers) + 8) * (centers.shape[1] + 4)


def assign_labels(rows: ndarray, centers: ndarray, bounds: ndarray = _NO_BOUNDS) -> ndarray:
    """Return the index of the nearest of `centers` for each of `rows`, or `INVALID_LABEL` for an invalid row.

    If `bounds` of shape (rows, 2) is given, column 0 receives an upper bound on the distance to the nearest centroid,
    and column 1 a lower bound on the distance to every other centroid.
    """
    if not len(bounds) and quantized_search.is_applicable(len(rows), *centers.shape):
        quantized = quantized_search.quantize_centers(centers, quantized_search.compute_origin(centers, rows.dtype))
        if quantized is not None:
            return quantized_search.search_rows(rows, np.arange(len(rows)), quantized)
    labels = np.empty(len(rows), np.int32)
    parallel_for(
        lambda chunk: _fill_labels(rows[chunk], centers, labels[chunk], bounds[chunk]),
        len(rows),
        estimate_row_cost(centers),
    )
    return labels
