"""The population scorer: a record's distance to the measure that the weighted centroids define.

The distance to measure is the root mean squared distance to the nearest centroids that together hold a given mass.
The global mass finds anomalies that are frequent enough to have a centroid. The local mass finds records just outside
a small, remote segment.

References
----------
Chazal, Cohen-Steiner and Mérigot (2011), Geometric inference for probability measures.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from streamkm.anomaly.results import BY_POPULATION
from streamkm.cluster.stream.centroids import compute_centroid_distances
from streamkm.kernels.jit import jit_inline, jit_internal, jit_no_alloc
from streamkm.kernels.scaling import CATEGORY_COLUMN_COUNT, Scaling, scale_row, unscale_value
from streamkm.kernels.simd import (
    VECTOR_LANES,
    as_index,
    load_vector,
    reduce_min,
    reduce_sum,
    select_less,
    splat,
    store_vector,
)

#: For each of the two log distances: its mass, its median, and its range from there to a high quantile.
DISTANCE_LEVELS = np.dtype(
    [
        ("local_mass", np.float64),
        ("local_median", np.float64),
        ("local_range", np.float64),
        ("local_weight", np.float64),
        ("global_mass", np.float64),
        ("global_median", np.float64),
        ("global_range", np.float64),
    ]
)
#: The rows of `Population.lanes`: each centroid's share, its index, and infinity in the padding.
SHARE_LANE, INDEX_LANE, PADDING_LANE = range(3)
#: This many rows go through each stage together, so that the latencies of the stages overlap.
TILE_SIZE = 16
#: Added to each squared distance, so that its logarithm is finite.
MIN_SQUARED_DISTANCE = 1e-6
#: Map a standardized log distance into the calibrator's range.
#: A feature with this share of a squared distance is one of its main causes.
_MAIN_SHARE = 0.2
_STATISTIC_OFFSET = 1.0
_STATISTIC_SCALE = 0.3
_MAX_LINEAR_Z = 15.0


class Population(NamedTuple):
    """The centroids of the last complete step. `columns` and `order` are those of `PackedCentroids`."""

    scaling: Scaling  # with a NaN center for each feature that is masked
    columns: ndarray
    order: ndarray
    lanes: ndarray
    centers: ndarray
    levels: ndarray  # one DISTANCE_LEVELS


@jit_inline
def _sum_nearest(population: Population, squares: ndarray, row: int, result: Any) -> None:
    """Sum `squares[row]` over the nearest centroids, in order of distance, until they hold each of the masses."""
    lanes = population.lanes
    levels = population.levels[0]
    width = population.columns.shape[1]
    zero = splat(load_vector(lanes, 0, 0), 0)
    minimum = infinity = zero + np.inf
    for start in range(0, width, VECTOR_LANES):
        distances = load_vector(squares, row, start) + load_vector(lanes, PADDING_LANE, start)
        store_vector(squares, row, start, distances)
        minimum = select_less(distances, minimum, distances, minimum)
    radius = reduce_min(minimum)
    minimum = infinity
    for start in range(0, width, VECTOR_LANES):
        indexes = load_vector(lanes, INDEX_LANE, start)
        indexes = select_less(zero + radius, load_vector(squares, row, start), infinity, indexes)
        minimum = select_less(indexes, minimum, indexes, minimum)
    result.label = reduce_min(minimum)
    result.distance = np.sqrt(np.float64(radius))
    local_sum = global_sum = mass = 0.0
    while mass < levels.global_mass and radius < np.inf:
        shares = zero
        minimum = infinity
        edge = splat(zero, radius)
        for start in range(0, width, VECTOR_LANES):
            distances = load_vector(squares, row, start)
            shares = shares + select_less(edge, distances, zero, load_vector(lanes, SHARE_LANE, start))
            outside = select_less(edge, distances, distances, infinity)
            minimum = select_less(outside, minimum, outside, minimum)
        new_mass = np.float64(reduce_sum(shares))
        local_sum += radius * max(0.0, min(new_mass, levels.local_mass) - mass)
        global_sum += radius * (min(new_mass, levels.global_mass) - mass)
        mass = new_mass
        radius = reduce_min(minimum)
    result.local_distance = np.log(local_sum / levels.local_mass + MIN_SQUARED_DISTANCE) / 2
    result.global_distance = np.log(global_sum / levels.global_mass + MIN_SQUARED_DISTANCE) / 2


@jit_no_alloc
def measure_rows(
    raw: ndarray, start: int, stop: int, population: Population, z: ndarray, squares: ndarray, results: ndarray
) -> None:
    """Scale the rows from `start` to `stop` into `z`, and write their labels and distances into `results`."""
    for first in range(start, stop, TILE_SIZE):
        count = min(TILE_SIZE, stop - first)
        for row in range(count):
            scale_row(raw, as_index(first + row), population.scaling, z, as_index(first + row))
        for row in range(count):
            compute_centroid_distances(z, as_index(first + row), population, squares, row)
        for row in range(count):
            _sum_nearest(population, squares, row, results[as_index(first + row)])


@jit_inline
def _convert_to_statistic(z: float) -> float:
    if z > _MAX_LINEAR_Z:
        z = _MAX_LINEAR_Z + np.log1p(z - _MAX_LINEAR_Z)
    return _STATISTIC_OFFSET + _STATISTIC_SCALE * z


@jit_inline
def compute_statistics(local_distance: float, global_distance: float, levels: Any) -> tuple[float, float]:
    """Return the statistics of the population term and of the local term."""
    local_z = (local_distance - levels.local_median) / levels.local_range
    z = (global_distance - levels.global_median) / levels.global_range
    if local_z > 1:
        z = max(z, levels.local_weight * (local_z - 1))
    return _convert_to_statistic(z), _convert_to_statistic(2 * local_z)


@jit_no_alloc
def compute_all_statistics(distances: ndarray, levels: ndarray, out: ndarray) -> None:
    for i in range(len(distances)):
        out[0, i], out[1, i] = compute_statistics(distances[i, 0], distances[i, 1], levels[0])


@jit_inline
def _find_weighted_median(centers: ndarray, weights: ndarray, j: int) -> float:
    """Return the median of column `j` of `centers`, with the weights in row 0 of `weights`."""
    median, lowest_cost = np.nan, np.inf
    for c in range(len(centers)):
        cost = 0.0
        for other in range(len(centers)):
            cost += weights[0, other] * abs(centers[other, j] - centers[c, j])
        if cost < lowest_cost:
            median, lowest_cost = centers[c, j], cost
    return median


@jit_inline
def _estimate_usual_values(
    population: Population, z: ndarray, i: int, min_square: float, expected: ndarray, weights: ndarray, details: ndarray
) -> None:
    """Give each number that differs from `expected` by `min_square` its median, given the row's other features.

    The nearest centroids lie at the edge of normal traffic, so their mean is not what a reader would call usual.
    """
    centers = population.centers
    code_width = len(population.scaling.unseen) * CATEGORY_COLUMN_COUNT
    lowest = np.inf
    for c in range(len(centers)):
        square = 0.0
        for j in range(centers.shape[1]):
            if (z[i, j] - expected[j]) ** 2 < (min_square if j >= code_width else np.inf):
                square += (z[i, j] - centers[c, j]) ** 2
        weights[0, c] = square
        lowest = min(lowest, weights[0, c])
    variance = np.exp(2 * population.levels[0].global_median)
    for c in range(len(centers)):
        weights[0, c] = population.lanes[SHARE_LANE, c] * np.exp((lowest - weights[0, c]) / variance)
    for j in range(code_width, centers.shape[1]):
        if (z[i, j] - expected[j]) ** 2 >= min_square:
            median = _find_weighted_median(centers, weights, j)
            if (z[i, j] - expected[j]) * (expected[j] - median) > 0:
                detail = details[j - code_width + len(population.scaling.unseen)]
                detail.expected = unscale_value(median, population.scaling, j - code_width)
                detail.change = detail.value - detail.expected


@jit_internal
def explain_distance(
    population: Population, z: ndarray, i: int, result: Any, squares: ndarray, expected: ndarray, details: ndarray
) -> float:
    """Compare row `i` with the mean of its nearest centroids, and weigh each feature by its squared difference.

    The mean is over the local mass if the row is far even from that, and otherwise over the global mass. Return the sum
    of the weights.
    """
    levels = population.levels[0]
    centers = population.centers
    compute_centroid_distances(z, as_index(i), population, squares, 0)
    is_isolated = result.local_distance > levels.local_median + levels.local_range
    mass = remaining = levels.local_mass if is_isolated else levels.global_mass
    for j in range(centers.shape[1]):
        expected[j] = 0.0
    for _ in range(len(centers)):
        nearest = 0
        for c in range(len(centers)):
            nearest = c if squares[0, c] < squares[0, nearest] else nearest
        share = min(remaining, population.lanes[SHARE_LANE, nearest])
        squares[0, nearest] = np.inf
        for j in range(centers.shape[1]):
            expected[j] += centers[nearest, j] * (share / mass)
        remaining -= share
        if remaining <= 0:
            break

    total = 0.0
    categorical_count = len(population.scaling.unseen)
    code_width = categorical_count * CATEGORY_COLUMN_COUNT
    for j in range(centers.shape[1]):
        square = (z[i, j] - expected[j]) ** 2
        if square == square:
            detail = details[j // CATEGORY_COLUMN_COUNT if j < code_width else j - code_width + categorical_count]
            detail.weight += square
            detail.baseline = BY_POPULATION
            total += square
            if j >= code_width:
                detail.expected = unscale_value(expected[j], population.scaling, j - code_width)
                detail.change = detail.value - detail.expected
    _estimate_usual_values(population, z, i, _MAIN_SHARE * total, expected, squares, details)
    return total
