"""Exact nearest-centroid search for high-dimensional rows, by 8-bit scalar quantization and exact reranking.

Quantizing a row x to x' and a centroid c to c' changes their dot product by at most |x - x'| |c| + |x'| |c - c'|
(Cauchy-Schwarz). Every centroid that could be the nearest within this bound is reranked by its exact distance, so the
labels equal those of `find_two_nearest`.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from streamkm.kernels import int8_dot_product
from streamkm.kernels.distance import TIE_RATIO, compute_squared_distance, find_two_nearest
from streamkm.kernels.int8_dot_product import (
    BLOCK_CENTERS,
    BLOCK_ROWS,
    MAX_CENTER_CODE,
    MAX_ROW_CODE,
    ZERO_POINT,
    multiply_block,
    store_codes,
)
from streamkm.kernels.jit import jit_inline, jit_internal, jit_kernel
from streamkm.kernels.simd import (
    VECTOR_LANES,
    fma,
    is_any_less_equal,
    load_vector,
    reduce_min,
    reduce_sum,
    select_less,
    splat,
    store_vector,
)
from streamkm.kernels.threads import parallel_for

_TILE_ROWS = 48
#: Norms above this value or below its reciprocal are outside the safe range of float32.
_MAX_NORM = 1e12
#: Added to each relative quantization error, to cover the rounding error of the float32 arithmetic.
_FLOAT32_TOLERANCE = 2e-4
#: With more features, an int32 accumulator could overflow.
_MAX_FEATURES = 60_000
#: Indices of a quantized vector's statistics: the quantization step, the norm, and the norm of the quantization error.
SCALE, NORM, ERROR_NORM = range(3)
#: Centroids also store their squared norm, which is infinite for padding entries.
SQUARED_NORM = 3


def is_applicable(row_count: int, k: int, d: int) -> bool:
    """Return whether quantized search is faster than float32 search for `k` centroids and `d` features."""
    return (
        int8_dot_product.IS_AVAILABLE
        and row_count >= 2 * _TILE_ROWS
        and k >= int8_dot_product.MIN_CENTERS
        and 96 <= d <= _MAX_FEATURES
    )


class QuantizedCenters(NamedTuple):
    """Centroids in the layout of `multiply_block`."""

    centers: ndarray  # (k, d): the exact centroids, for reranking
    origin: ndarray  # (d,), in the dtype of the rows: subtracted from rows and centroids before quantization
    packed_codes: ndarray  # (blocks, padded d / 4, BLOCK_CENTERS * 4) of int8
    corrections: ndarray  # (padded k,): the terms that cancel the zero point of the row codes
    stats: ndarray  # (4, padded k)


class RowCache(NamedTuple):
    """Quantized rows that are reused between searches. A cache with no rows disables caching."""

    codes: ndarray
    stats: ndarray  # (rows, 3): a scale of 0 marks a row that is not quantized yet

    @classmethod
    def from_shape(cls, n: int, d: int) -> RowCache:
        return cls(np.empty((n, -(-d // VECTOR_LANES) * VECTOR_LANES), np.uint8), np.zeros((n, 3), np.float32))


_NO_CACHE = RowCache.from_shape(0, 0)
_NO_BOUNDS = np.empty((0, 2))
_LabelAndBounds = tuple[int, float, float]


@jit_inline
def _quantize_vector(vector: ndarray, codes: ndarray, stats: ndarray, r: int, max_code: int) -> None:
    """Symmetric scalar quantization of `vector[0]` to [-`max_code`, `max_code`], into `codes[r]` and `stats[r]`."""
    zero = negated_max = squares = squared_errors = splat(load_vector(vector, 0, 0), 0)
    for j in range(0, vector.shape[1], VECTOR_LANES):
        values = load_vector(vector, 0, j)
        negated_abs = select_less(values, zero, values, zero - values)
        negated_max = select_less(negated_abs, negated_max, negated_abs, negated_max)
        squares = fma(values, values, squares)
    norm = np.sqrt(reduce_sum(squares))
    stats[r, NORM] = norm
    stats[r, SCALE] = scale = max(-reduce_min(negated_max), 1 / _MAX_NORM**2) / max_code
    inverse_scale = 1 / scale if norm < _MAX_NORM else 0.0
    for j in range(0, vector.shape[1], VECTOR_LANES):
        values = load_vector(vector, 0, j) if inverse_scale else zero
        residual = values - store_codes(codes, r, j, values * inverse_scale) * scale
        squared_errors = fma(residual, residual, squared_errors)
    stats[r, ERROR_NORM] = np.sqrt(reduce_sum(squared_errors)) + _FLOAT32_TOLERANCE * norm + 1 / _MAX_NORM**1.5


@jit_kernel
def _pack_centers(quantized: QuantizedCenters) -> None:
    """Quantize `quantized.centers`, and fill the packed codes, corrections and statistics."""
    k, d = quantized.centers.shape
    padded_d = 4 * quantized.packed_codes.shape[1]
    vector = np.zeros((1, padded_d), np.float32)
    codes = np.empty((1, padded_d), np.uint8)
    stats = np.empty((1, 3), np.float32)
    words = codes.view(np.uint32)[0]
    packed_words = quantized.packed_codes.view(np.uint32)
    for c in range(k):
        for j in range(d):
            vector[0, j] = quantized.centers[c, j] - quantized.origin[j]
        _quantize_vector(vector, codes, stats, 0, MAX_CENTER_CODE)
        code_sum = np.int32(0)
        for j in range(padded_d):
            code_sum += np.int32(codes[0, j]) - np.int32(ZERO_POINT)
        quantized.corrections[c] = -ZERO_POINT * code_sum
        for w in range(len(words)):
            packed_words[c // BLOCK_CENTERS, w, c % BLOCK_CENTERS] = words[w] ^ np.uint32(0x80808080)
        for stat in range(3):
            quantized.stats[stat, c] = stats[0, stat]
        quantized.stats[SQUARED_NORM, c] = stats[0, NORM] ** 2


def quantize_centers(centers: ndarray, origin: ndarray) -> QuantizedCenters | None:
    """Quantize `centers` relative to `origin`. Return None if they are too far from it for float32."""
    k, d = centers.shape
    block_count = -(-k // BLOCK_CENTERS)
    stats = np.zeros((4, block_count * BLOCK_CENTERS), np.float32)
    stats[SQUARED_NORM] = np.inf
    packed_codes = np.zeros((block_count, -(-d // VECTOR_LANES) * VECTOR_LANES // 4, 4 * BLOCK_CENTERS), np.int8)
    quantized = QuantizedCenters(centers, origin, packed_codes, np.zeros(block_count * BLOCK_CENTERS, np.int32), stats)
    _pack_centers(quantized)
    return quantized if stats[NORM].max() < _MAX_NORM else None


def compute_origin(centers: ndarray, dtype: np.dtype) -> ndarray:
    """Return the mean of a strided sample of `centers`, as `dtype`."""
    origin: ndarray = centers[:: 1 + len(centers) // 32].mean(axis=0).astype(dtype)
    return origin


@jit_internal
def _rerank_exactly(
    rows: ndarray, i: int, quantized: QuantizedCenters, products: ndarray, row_stats: ndarray, r: int
) -> _LabelAndBounds:
    """Return the label of `rows[i]` and its two distance bounds, as defined by `assign_labels`.

    The candidates are the centroids whose lower bound does not exceed the smallest upper bound.
    `products[r]` holds the row's quantized dot products, and is overwritten with the lower bounds.
    """
    norm = row_stats[r, NORM]
    if not 1 / _MAX_NORM < norm < _MAX_NORM:
        return find_two_nearest(rows, i, quantized.centers)[0], np.inf, 0.0
    center_stats = quantized.stats
    zero = splat(load_vector(products, r, 0), 0)
    min_upper = infinity = min_pruned = zero + np.inf
    for c in range(0, products.shape[1], VECTOR_LANES):
        center_norms = load_vector(center_stats, NORM, c)
        estimate = load_vector(center_stats, SQUARED_NORM, c) - load_vector(products, r, c) * load_vector(
            center_stats, SCALE, c
        ) * (2 * row_stats[r, SCALE])
        max_error = center_norms * (center_norms * _FLOAT32_TOLERANCE + 2 * row_stats[r, ERROR_NORM]) + load_vector(
            center_stats, ERROR_NORM, c
        ) * (2 * (norm + row_stats[r, ERROR_NORM]))
        lower = estimate - max_error
        store_vector(products, r, c, lower)
        min_upper = select_less(estimate + max_error, min_upper, estimate + max_error, min_upper)
    threshold = reduce_min(min_upper)
    thresholds = zero + threshold
    label = -1
    best = second_best = np.inf
    for start in range(0, products.shape[1], VECTOR_LANES):
        lower = load_vector(products, r, start)
        pruned = select_less(thresholds, lower, lower, infinity)
        min_pruned = select_less(pruned, min_pruned, pruned, min_pruned)
        if is_any_less_equal(lower, thresholds):
            for c in range(start, start + VECTOR_LANES):
                if products[r, c] > threshold:
                    continue
                if label >= 0 and best == np.inf:  # Deferred, since a single candidate needs no exact distance.
                    best = compute_squared_distance(rows, i, quantized.centers, label)
                distance = compute_squared_distance(rows, i, quantized.centers, c) if label >= 0 else np.inf
                second_best = min(second_best, max(best, distance))
                if label < 0 or distance < best * TIE_RATIO:
                    label = c
                    best = distance
    squared_norm = np.float64(norm) ** 2
    best = min(best, threshold + squared_norm * (1 + _FLOAT32_TOLERANCE))
    second_best = min(second_best, reduce_min(min_pruned) + squared_norm * (1 - _FLOAT32_TOLERANCE))
    return label, np.sqrt(max(best, 0.0)) * (1 + _FLOAT32_TOLERANCE), np.sqrt(max(second_best, 0.0))


@jit_kernel
def _search_tiles(
    rows: ndarray, row_indices: ndarray, quantized: QuantizedCenters, cache: RowCache, labels: ndarray, bounds: ndarray
) -> None:
    """Label `rows[row_indices]` one tile at a time: quantize, multiply by all centroid blocks, then rerank."""
    padded_d = 4 * quantized.packed_codes.shape[1]
    vector = np.zeros((1, padded_d), np.float32)
    codes = np.zeros((_TILE_ROWS, padded_d), np.uint8)
    stats = np.empty((_TILE_ROWS, 3), np.float32)
    products = np.empty((_TILE_ROWS, len(quantized.corrections)), np.float32)
    for start in range(0, len(row_indices), _TILE_ROWS):
        row_count = min(_TILE_ROWS, len(row_indices) - start)
        for r in range(row_count):
            i = row_indices[start + r]
            if len(cache.codes) and cache.stats[i, SCALE]:
                _copy_quantized_row(cache.codes, cache.stats, i, codes, stats, r)
                continue
            row = rows[i]
            for j in range(len(row)):
                vector[0, j] = row[j] - quantized.origin[j]
            _quantize_vector(vector, codes, stats, r, MAX_ROW_CODE)
            if len(cache.codes):
                _copy_quantized_row(codes, stats, r, cache.codes, cache.stats, i)
        for block in range(len(quantized.packed_codes)):
            for r in range(0, row_count, BLOCK_ROWS):
                multiply_block(codes, r, quantized.packed_codes, block, quantized.corrections, products)
        for r in range(row_count):
            labels[start + r], upper, lower = _rerank_exactly(
                rows, row_indices[start + r], quantized, products, stats, r
            )
            if len(bounds):
                bounds[row_indices[start + r], 0] = upper
                bounds[row_indices[start + r], 1] = lower


@jit_inline
def _copy_quantized_row(
    source_codes: ndarray, source_stats: ndarray, i: int, target_codes: ndarray, target_stats: ndarray, r: int
) -> None:
    """Copy row `i` of the source arrays to row `r` of the target arrays."""
    source = source_codes[i]
    target = target_codes[r]
    for j in range(len(source)):
        target[j] = source[j]
    for stat in range(3):
        target_stats[r, stat] = source_stats[i, stat]


def search_rows(
    rows: ndarray,
    row_indices: ndarray,
    quantized: QuantizedCenters,
    cache: RowCache = _NO_CACHE,
    bounds: ndarray = _NO_BOUNDS,
) -> ndarray:
    """Return the labels of `rows[row_indices]`. If `bounds` is given, fill `bounds[row_indices]` as `assign_labels`."""
    labels = np.empty(len(row_indices), np.int32)
    item_cost = (len(quantized.corrections) // 2 + 32) * rows.shape[1]
    parallel_for(
        lambda chunk: _search_tiles(rows, row_indices[chunk], quantized, cache, labels[chunk], bounds),
        len(row_indices),
        item_cost,
    )
    return labels
