"""Local search that improves a k-means solution by relocating centroids.

A *swap* removes a centroid and inserts one at a row (Kanungo et al., A local search approximation algorithm for k-means
clustering, 2004). Here insertions are chosen by greedy k-means++, and removals by their cost in inertia.
"""

import numpy as np
from numpy import ndarray

from streamkm.cluster.batch.lloyd import Clustering, run_lloyd
from streamkm.cluster.batch.points import Points
from streamkm.cluster.batch.seeding import add_centers, sample_indices
from streamkm.kernels.distance import compute_pairwise_squared_distances
from streamkm.kernels.hartigan import run_hartigan_with_swaps
from streamkm.kernels.nearest import assign_labels

#: The number of Lloyd iterations after which a trial is evaluated.
TRIAL_ITERATIONS = 12
#: A swap is not tried if its insertion gain is below this fraction of its removal cost.
_MIN_GAIN_RATIO = 0.15


def refine_with_hartigan(points: Points, initial: Clustering, rng: np.random.Generator, swap_count: int) -> Clustering:
    """Run Hartigan's method from `initial` and after each of `swap_count` random swaps. Return the best solution.

    Its single-row transfers can improve a solution that is a fixed point of Lloyd's iteration.
    """
    centers = initial.centers.copy()
    swaps = rng.integers([len(centers), len(points)], size=(swap_count, 2))
    run_hartigan_with_swaps(points.take(slice(None)), points.weights, centers, swaps)
    return min(initial, run_lloyd(points, centers), key=lambda run: run.inertia)


def run_swap_search(
    points: Points,
    best: Clustering,
    rng: np.random.Generator,
    max_no_improvement: int,
    min_relative_change: float = 0.0,
    max_trials: float = np.inf,
) -> Clustering:
    """Improve `best` by swaps, until `max_no_improvement` consecutive single swaps fail or `max_trials` have run.

    A swap fails if it does not reduce the inertia significantly. Several centroids are swapped per trial while that
    succeeds, so a poor initial solution needs few trials. A trial that changes the inertia by less than the fraction
    `min_relative_change` counts as a failed single swap.
    """
    k = len(best.centers)
    if k < 2 or not max_no_improvement or max_trials < 1:
        return best
    swap_count = max(1, k // (16 if max_trials == np.inf else 8))
    failure_count = 0
    min_gains = _MIN_GAIN_RATIO * np.sort(_estimate_removal_costs(points, best.centers))
    while failure_count < max_no_improvement and max_trials >= 1:
        new_centers = add_centers(points, best.errors.copy(), min_gains[:swap_count], rng)
        if not len(new_centers):
            swap_count = 1
            failure_count = failure_count + 2
            continue
        if failure_count > 2 and failure_count % 2:  # After repeated greedy failures, diversify by plain D^2 sampling.
            new_centers = points.take(sample_indices(best.errors * points.weights, 1, rng))
        max_trials -= 1
        swap_count = len(new_centers)
        centers = np.concatenate([best.centers, new_centers])
        removal_costs = _estimate_removal_costs(points, centers)[:k]
        first_rank = min(k - 1, int(rng.random() * failure_count))
        removed_indices = _select_removals(best.centers, np.roll(removal_costs.argsort(), -first_rank), swap_count)
        trial = run_lloyd(points, np.delete(centers, removed_indices, axis=0)[:k], TRIAL_ITERATIONS)
        if abs(trial.inertia - best.inertia) < min_relative_change * best.inertia:
            swap_count = 1
            failure_count = failure_count + 1
        elif trial.inertia < best.inertia * (1 - 0.002 / k):
            swap_count = min(swap_count + swap_count // 2, k // 4 + 1)
            failure_count = 0
            min_gains = _MIN_GAIN_RATIO * np.sort(_estimate_removal_costs(points, trial.centers))
        elif swap_count > 1:
            swap_count //= 2
        else:
            failure_count += 1
        best = min(best, trial, key=lambda run: run.inertia)
    return best


def _estimate_removal_costs(points: Points, centers: ndarray) -> ndarray:
    """Estimate, for each of `centers`, the inertia added by reassigning its points to their second-nearest centroid."""
    # The slack of the bounds grows with the feature count, and a feature with no values yet must not affect the result.
    is_nonzero = centers.any(axis=0)
    rows = points.rows
    bounds = np.empty((len(points), 2))
    if is_nonzero.any() and not is_nonzero.all():
        rows = rows.compress(is_nonzero, axis=1)
        centers = centers.compress(is_nonzero, axis=1)
    labels = assign_labels(rows, centers, bounds)
    np.square(bounds, out=bounds)
    return np.bincount(labels, (bounds[:, 1] - bounds[:, 0]) * points.weights, len(centers))


def _select_removals(centers: ndarray, order: ndarray, removal_count: int) -> list[int]:
    """Return up to `removal_count` centroid indices from the start of `order`.

    The nearest neighbor of each selected centroid is skipped, because it receives that centroid's points.
    """
    if removal_count == 1:
        return [order[0]]
    selected: list[int] = []
    excluded: set[int] = set()
    candidates = order[: 3 * removal_count]
    for c, distances in zip(candidates, compute_pairwise_squared_distances(centers[candidates], centers), strict=True):
        if c not in excluded and len(selected) < removal_count:
            selected.append(c)
            distances[c] = np.inf
            excluded.add(int(distances.argmin()))
    return selected
