"""Centroid initialization, and the addition of centroids to an existing solution.

The main method is greedy k-means++ (Arthur and Vassilvitskii, k-means++: the advantages of careful seeding, 2007).
"""

import numpy as np
from numpy import ndarray

from streamkm.cluster.batch.points import Points
from streamkm.kernels.distance import (
    compute_gains,
    compute_pairwise_squared_distances,
    compute_squared_errors,
    update_squared_errors,
)
from streamkm.kernels.nearest import assign_labels
from streamkm.kernels.threads import parallel_for

#: Candidates evaluated per new centroid. Each uses one SIMD lane, so 16 cost little more than one.
_CANDIDATE_COUNT = 16
#: High-dimensional rows are seeded from a sketch of `_SKETCH_FEATURES` columns,
#: if rows * features * centroids exceeds `_MIN_SKETCH_COST`.
_SKETCH_FEATURES = 64
_MIN_SKETCH_COST = 10**7
#: Candidates evaluated per new centroid when several centroids are added in one round.
_BATCH_CANDIDATE_COUNT = 4


def sample_indices(weights: ndarray, sample_size: int, rng: np.random.Generator) -> ndarray:
    """Stratified sampling: return `sample_size` indices, with probabilities proportional to `weights`.

    One index is drawn from each of `sample_size` equal intervals of the cumulative weight.
    """
    cumulative = weights.cumsum()
    targets = (np.arange(sample_size) + rng.random(sample_size)) * (cumulative[-1] / sample_size)
    return cumulative.searchsorted(np.minimum(targets, np.nextafter(cumulative[-1], 0)), side="right")


def init_random(points: Points, k: int, rng: np.random.Generator) -> ndarray:
    """Forgy initialization: return `k` rows of `points`, sampled by weight without replacement."""
    return points.take(rng.choice(len(points), k, replace=False, p=points.weights / points.weights.sum()))


def add_centers(points: Points, squared_errors: ndarray, min_gains: ndarray, rng: np.random.Generator) -> ndarray:
    """Return up to one new centroid per entry of `min_gains` by greedy k-means++, and update `squared_errors` in place.

    Each is the best of a few rows sampled in proportion to weighted squared error. The search stops when the best
    candidate does not reduce the inertia by more than its entry of `min_gains`.
    """
    if len(min_gains) > 1 and _is_expensive(points, len(min_gains)):
        return _add_center_batch(points, squared_errors, min_gains, rng)
    centers = np.empty((len(min_gains), points.rows.shape[1]))
    for c, min_gain in enumerate(min_gains):
        sampling_weights = squared_errors * points.weights
        if not sampling_weights.any():
            return centers[:c]
        candidates = points.take(sample_indices(sampling_weights, _CANDIDATE_COUNT, rng))
        gains = compute_gains(points.rows, points.weights, squared_errors, candidates)
        if gains.max() <= min_gain:
            return centers[:c]
        centers[c] = candidates[gains.argmax()]
        _update_errors_in_parallel(points, centers, c, squared_errors)
    return centers


def _is_expensive(points: Points, center_count: int) -> bool:
    """Return whether `points` is too large and high-dimensional to add `center_count` centroids one at a time."""
    return points.rows.shape[1] >= 2 * _SKETCH_FEATURES and center_count * points.rows.size > _MIN_SKETCH_COST


def _add_center_batch(points: Points, squared_errors: ndarray, min_gains: ndarray, rng: np.random.Generator) -> ndarray:
    """Like `add_centers`, but from one sample of candidates. A candidate close to one with a higher gain is skipped."""
    sampling_weights = squared_errors * points.weights
    if not sampling_weights.any():
        return points.take(slice(0))
    sample_size = max(_CANDIDATE_COUNT, _BATCH_CANDIDATE_COUNT * len(min_gains))
    indices = np.unique(sample_indices(sampling_weights, sample_size, rng))
    gains = compute_gains(points.rows, points.weights, squared_errors, points.take(indices))
    ranking = np.argsort(-gains, kind="stable")[: 2 * len(min_gains)]
    candidates = points.take(indices[ranking])
    is_close = compute_pairwise_squared_distances(candidates, candidates) < squared_errors[indices[ranking], None] / 2
    is_redundant = np.tril(is_close, -1).any(axis=1)
    selected = np.flatnonzero(~is_redundant)[: len(min_gains)]
    centers: ndarray = candidates[selected[gains[ranking[selected]] > min_gains[: len(selected)]]]
    if len(centers):
        np.minimum(
            squared_errors,
            compute_squared_errors(points.rows, centers, assign_labels(points.rows, centers)),
            out=squared_errors,
        )
    return centers


def init_kmeans_plus_plus(points: Points, k: int, rng: np.random.Generator) -> ndarray:
    """Return `k` initial centroids by greedy k-means++, or fewer if `points` has fewer distinct rows."""
    if _is_expensive(points, k):
        centers = _init_from_sketch(points, k, rng)
        if len(centers) == k:
            return centers
    first_center = points.take(sample_indices(points.weights, 1, rng))
    squared_errors = np.full(len(points), np.inf)
    _update_errors_in_parallel(points, first_center, 0, squared_errors)
    return np.concatenate([first_center, add_centers(points, squared_errors, np.zeros(k - 1), rng)])


def _init_from_sketch(points: Points, k: int, rng: np.random.Generator) -> ndarray:
    """Return up to `k` rows, selected by batched k-means++ on a CountSketch of a sample of `points`.

    The sketch multiplies each feature by a random sign, and adds it to one of `_SKETCH_FEATURES` columns.
    """
    n, d = points.rows.shape
    sample_size = max(1024, min(8 * k, k + 4096))
    indices = np.arange(n)
    weights = points.weights
    if n > sample_size:
        # A lightweight coreset (Bachem, Lucic and Krause, 2018): half of the probability is proportional to the
        # squared distance from the mean, so that a small remote cluster is not missed.
        mean = points.take(slice(None, None, 1 + n // 256)).mean(axis=0, keepdims=True)
        weighted_distances = compute_squared_errors(points.rows, mean, np.zeros(n, np.int32)) * weights
        sampling_weights = weights / weights.sum() + weighted_distances / (weighted_distances.sum() or 1.0)
        indices, counts = np.unique(sample_indices(sampling_weights, sample_size, rng), return_counts=True)
        weights = weights[indices] * counts / sampling_weights[indices]
    signs = rng.choice(np.array([-1, 1], points.rows.dtype), d)
    signed_rows = (points.rows[indices] - points.rows[indices[0]]) * signs
    sketch = np.zeros((len(indices), _SKETCH_FEATURES), points.rows.dtype)
    for start in range(0, d, _SKETCH_FEATURES):
        sketch[:, : d - start] += signed_rows[:, start : start + _SKETCH_FEATURES]
    sketch_points = Points(sketch, weights)
    centers = sketch_points.take(sample_indices(weights, 1, rng))
    squared_errors = compute_squared_errors(sketch, centers, np.zeros(len(sketch_points), np.int32))
    while len(centers) < k and (squared_errors * weights).any():
        # Batches are small at the start and at the end, where a good centroid is hardest to select.
        batch_size = 1 + min(len(centers), k - len(centers)) // 4
        new_centers = _add_center_batch(sketch_points, squared_errors, np.full(batch_size, -1.0), rng)
        centers = np.concatenate([centers, new_centers])
    return points.take(indices[assign_labels(centers, sketch.astype(float))])


def _update_errors_in_parallel(points: Points, centers: ndarray, c: int, squared_errors: ndarray) -> None:
    """Run `update_squared_errors` for the new centroid `centers[c]` on the thread pool."""
    parallel_for(
        lambda chunk: update_squared_errors(points.rows[chunk], centers, c, squared_errors[chunk]),
        len(squared_errors),
        16 * (centers.shape[1] + 8),
    )
