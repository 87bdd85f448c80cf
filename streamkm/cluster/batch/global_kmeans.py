"""Global k-means: Likas, Vlassis and Verbeek, "The global k-means clustering algorithm" (2003)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy import ndarray

from streamkm.cluster.batch.coreset import build_coreset
from streamkm.cluster.batch.kdtree import compute_bucket_centers
from streamkm.cluster.batch.lloyd import Clustering, build_clustering, run_lloyd
from streamkm.cluster.batch.local_search import TRIAL_ITERATIONS, refine_with_hartigan, run_swap_search
from streamkm.cluster.batch.points import Points, check_k, count_distinct_rows, read_points
from streamkm.cluster.batch.seeding import add_centers
from streamkm.errors import InputError
from streamkm.kernels.distance import compute_gains
from streamkm.kernels.nearest import assign_labels

METHODS = ("auto", "exact", "fast", "kdtree")
#: The maximum row count of each method whose run time is quadratic in the row count.
MAX_ROWS = {"exact": 20_000, "fast": 200_000}
#: For an input with at most this many values, random swap with Hartigan's method takes milliseconds.
_MAX_RANDOM_SWAP_VALUES = 2048
#: With more rows per cluster, one row has a negligible effect on its centroid, so Hartigan's method is skipped.
_MAX_HARTIGAN_ROWS_PER_CLUSTER = 256

#: Maps a solution with k centroids to a solution with k + 1.
IncrementStep = Callable[[Clustering], Clustering]


@dataclass(frozen=True, repr=False)
class GlobalClustering(Clustering):
    """The result of `global_kmeans`: the solution for k clusters, and the solutions for every smaller k.

    Parameters
    ----------
    centers, labels, inertia, n_iter, errors
        The solution for k clusters, as in `Clustering`.
    inertias : ndarray of shape (k,)
        The inertia with 1, 2, ..., k clusters.
    solutions : list of ndarray
        The centroids for 1, 2, ..., k clusters.

    References
    ----------
    .. [1] A. Likas, N. Vlassis and J. J. Verbeek, "The global k-means clustering algorithm",
       Pattern Recognition 36(2), 2003.

    Examples
    --------
    >>> from streamkm import global_kmeans
    >>> result = global_kmeans([[0.0], [1.0], [10.0], [11.0]], 2)
    >>> [sorted(centers.ravel().tolist()) for centers in result.solutions]
    [[5.5], [0.5, 10.5]]
    """

    inertias: ndarray
    solutions: list[ndarray]


def global_kmeans(
    X: Any, k: int, method: str = "auto", weights: Any = None, metric: str = "euclidean"
) -> GlobalClustering:
    """Cluster `X` by global k-means, which adds one centroid at a time. The result is deterministic.

    Parameters
    ----------
    X : array-like or data frame of shape (n_rows, n_features)
        The rows to cluster. All values must be finite.
    k : int
        The number of clusters, at most the number of distinct rows of positive weight.
    method : {"auto", "exact", "fast", "kdtree"}, default="auto"
        How each new centroid is initialized.

        - "exact" tries every row. It accepts at most 20,000 rows.
        - "fast" uses the row with the largest guaranteed reduction in inertia. It accepts at most 200,000 rows.
        - "kdtree" applies the same criterion to the bucket means of a k-d tree.
        - "auto" applies it to a few sampled rows, and then relocates the least useful centroids by local search.
          For a large input, it searches a coreset [2]_ and finishes on all rows.
    weights : array-like of shape (n_rows,), optional
        The non-negative weight of each row. The default is 1.
    metric : {"euclidean", "cosine"}, default="euclidean"
        With "cosine", rows and centroids are normalized to unit length.

    Returns
    -------
    GlobalClustering
        The solution for `k` clusters, with the centroids and the inertia for every smaller k.

    Raises
    ------
    InputError
        If a parameter is invalid, or `X` has a missing or infinite value.

    References
    ----------
    .. [1] A. Likas, N. Vlassis and J. J. Verbeek, "The global k-means clustering algorithm",
       Pattern Recognition 36(2), 2003.
    .. [2] O. Bachem, M. Lucic and A. Krause, "Practical coreset constructions for machine learning", 2017.

    Examples
    --------
    >>> from streamkm import global_kmeans
    >>> global_kmeans([[0.0], [1.0], [10.0], [11.0]], 3).inertias.tolist()
    [101.0, 1.0, 0.5]
    """
    if method not in METHODS:
        raise InputError(f"method must be one of {', '.join(METHODS)}, not {method!r}")
    points = read_points(X, weights, metric)
    check_k(points, k)
    if len(points) > MAX_ROWS.get(method, len(points)):
        raise InputError(
            f"method={method!r} accepts at most {MAX_ROWS[method]:,} rows, but X has {len(points):,}; use method='auto'"
        )
    return fit_global_kmeans(points, k, method)


def fit_global_kmeans(points: Points, k: int, method: str = "auto", refine_every_k: bool = False) -> GlobalClustering:
    """Run `global_kmeans` on validated `points`. If `refine_every_k`, run swap search for every smaller k too."""
    rng = np.random.default_rng(0)
    search_points = points
    coreset_size = max(8192, 64 * k)
    if method == "auto" and len(points) > 2 * coreset_size:
        sample = build_coreset(points, k, coreset_size, rng)
        search_points = sample if count_distinct_rows(sample, k) == k else points
    if method == "auto":
        add_cluster = _build_auto_step(search_points, k, rng, refine_every_k)
    else:
        add_cluster = _build_likas_step(search_points, k, method)
    best = run_lloyd(search_points, search_points.take([0]))
    solutions = []
    inertias = []
    while len(best.centers) < k:
        solutions.append(best.centers)
        inertias.append(best.inertia)
        best = add_cluster(best)
    if search_points is not points:
        inertias = [
            build_clustering(points, centers, assign_labels(points.rows, centers)).inertia for centers in solutions
        ]
        best = _refine_on_all_rows(points, best.centers)
    all_inertias = np.array([*inertias, best.inertia])
    return GlobalClustering(**vars(best), inertias=all_inertias, solutions=[*solutions, best.centers])


def _build_likas_step(points: Points, k: int, method: str) -> IncrementStep:
    """Return the step of `method` "exact", "fast" or "kdtree", as defined by Likas, Vlassis and Verbeek."""
    bucket_centers = compute_bucket_centers(points, 2 * k) if method == "kdtree" else None
    candidates = np.unique(points.take(points.weights > 0), axis=0) if bucket_centers is None else bucket_centers

    def add_cluster(previous: Clustering) -> Clustering:
        new_centers = candidates
        if method != "exact":
            blocks = np.array_split(candidates, 1 + len(candidates) // 1024)
            gains = np.concatenate(
                [compute_gains(points.rows, points.weights, previous.errors, block) for block in blocks]
            )
            new_centers = candidates[[gains.argmax()]]
        runs = (run_lloyd(points, np.vstack([previous.centers, center])) for center in new_centers)
        return min(runs, key=lambda run: run.inertia)

    return add_cluster


def _build_auto_step(points: Points, k: int, rng: np.random.Generator, refine_every_k: bool) -> IncrementStep:
    """Return the step of method "auto": one greedy k-means++ step, Lloyd's iteration, then local search."""

    def add_cluster(previous: Clustering) -> Clustering:
        new_centers = add_centers(points, previous.errors.copy(), np.zeros(1), rng)
        if not len(new_centers):
            raise InputError(
                f"k={k} is too large: with k={len(previous.centers)}, the remaining squared distances round to zero"
            )
        best = run_lloyd(points, np.concatenate([previous.centers, new_centers]), TRIAL_ITERATIONS)
        center_count = len(best.centers)
        if points.rows.size <= _MAX_RANDOM_SWAP_VALUES and center_count <= 16:
            return refine_with_hartigan(points, best, rng, min(4 * center_count * center_count, 400))
        if center_count == k:
            best = run_lloyd(points, run_swap_search(points, best, rng, 12).centers)
            has_small_clusters = len(points) <= _MAX_HARTIGAN_ROWS_PER_CLUSTER * k
            return refine_with_hartigan(points, best, rng, 0) if has_small_clusters else best
        return run_lloyd(points, run_swap_search(points, best, rng, 2).centers, 30) if refine_every_k else best

    return add_cluster


def _refine_on_all_rows(points: Points, centers: ndarray) -> Clustering:
    """Run Lloyd's algorithm from `centers` until the shifts are negligible relative to the within-cluster variance."""
    first_iteration = run_lloyd(points, centers, 1)
    mean_squared_error = first_iteration.inertia / points.weights.sum()
    tol = 1e-6 * len(centers) * mean_squared_error / (points.variance or 1.0)
    return run_lloyd(points, first_iteration.centers, 100, tol)
