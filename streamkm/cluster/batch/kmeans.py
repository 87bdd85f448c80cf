"""Batch k-means: parameter validation, initialization and restarts of Lloyd's algorithm."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy import ndarray

from streamkm.cluster.batch import sparse
from streamkm.cluster.batch.kdtree import compute_bucket_centers
from streamkm.cluster.batch.lloyd import Clustering, run_lloyd
from streamkm.cluster.batch.points import Points, check_count, check_k, is_cosine, normalize_rows, read_points
from streamkm.cluster.batch.seeding import init_kmeans_plus_plus, init_random
from streamkm.errors import InputError
from streamkm.schema.features import MAX_FEATURES, Features, to_frame

_RANDOMIZED_INITIALIZERS: dict[str, Callable[[Points, int, np.random.Generator], ndarray]] = {
    "k-means++": init_kmeans_plus_plus,
    "random": init_random,
}


def kmeans(
    X: Any,
    k: int,
    init: Any = "k-means++",
    n_init: int = 1,
    max_iter: int = 300,
    tol: float = 1e-4,
    weights: Any = None,
    seed: int | None = 0,
    metric: str = "euclidean",
) -> Clustering:
    """Cluster `X` by Lloyd's algorithm [1]_. For dense input, Hamerly's bounds [2]_ skip most distance computations.

    Parameters
    ----------
    X : array-like, data frame or sparse matrix of shape (n_rows, n_features)
        The rows to cluster. All values must be finite.
    k : int
        The number of clusters, at most the number of rows of positive weight. For dense `X`, only distinct rows count.
    init : {"k-means++", "random", "kdtree"} or array-like of shape (k, n_features), default="k-means++"
        The initial centroids: greedy k-means++ [3]_, random rows, the bucket means of a k-d tree (dense `X` only), or
        the given values. If both `X` and `init` are data frames, their columns are matched by name.
    n_init : int, default=1
        The number of runs for "k-means++" and "random". The run with the lowest inertia is returned.
    max_iter : int, default=300
        The maximum number of iterations of each run.
    tol : float, default=1e-4
        A run stops when the sum of the squared centroid shifts is at most `tol` times the mean feature variance.
    weights : array-like of shape (n_rows,), optional
        The non-negative weight of each row. The default is 1.
    seed : int or None, default=0
        The random seed of the initialization. With None, the result is not reproducible.
    metric : {"euclidean", "cosine"}, default="euclidean"
        With "cosine", rows and centroids are normalized to unit length (spherical k-means [4]_).

    Returns
    -------
    Clustering
        The centroids, labels, inertia and iteration count.

    Raises
    ------
    InputError
        If a parameter is invalid, or `X` has a missing or infinite value.

    References
    ----------
    .. [1] S. P. Lloyd, "Least squares quantization in PCM", IEEE Transactions on Information Theory 28(2), 1982.
    .. [2] G. Hamerly, "Making k-means even faster", SIAM International Conference on Data Mining, 2010.
    .. [3] D. Arthur and S. Vassilvitskii, "k-means++: the advantages of careful seeding", SODA, 2007.
    .. [4] I. S. Dhillon and D. S. Modha, "Concept decompositions for large sparse text data using clustering",
       Machine Learning 42, 2001.

    Examples
    --------
    >>> from streamkm import kmeans
    >>> result = kmeans([[0.0], [1.0], [10.0], [11.0]], 2)
    >>> sorted(result.centers.ravel().tolist()), result.inertia
    ([0.5, 10.5], 1.0)
    """
    check_count(n_init, "n_init")
    check_count(max_iter, "max_iter")
    if not tol >= 0:
        raise InputError(f"tol must be non-negative, not {tol!r}")
    if sparse.is_sparse(X):
        sparse_points = sparse.SparsePoints.from_matrix(X, weights, is_cosine(metric))
        runs = (
            sparse.run_lloyd(sparse_points, centers, max_iter, tol)
            for centers in _generate_sparse_initializations(sparse_points, k, init, n_init, seed)
        )
        return min(runs, key=lambda run: run.inertia)
    points = read_points(X, weights, metric)
    check_k(points, k)
    if isinstance(init, str) and init in _RANDOMIZED_INITIALIZERS:
        rng = np.random.default_rng(seed)
        initializations = [_RANDOMIZED_INITIALIZERS[init](points, k, rng) for _ in range(n_init)]
    else:
        frame = to_frame(X)
        if frame is not None and to_frame(init) is not None:
            init = Features(frame.columns).read(init)[0]
        initializations = [resolve_initial_centers(points, k, init)]
    return min((run_lloyd(points, centers, max_iter, tol) for centers in initializations), key=lambda run: run.inertia)


def _generate_sparse_initializations(
    points: sparse.SparsePoints, k: int, init: Any, n_init: int, seed: int | None
) -> Iterator[ndarray]:
    """Yield `k` initial centroids for each run. They contain duplicates if there are fewer than `k` distinct rows."""
    check_count(k, "k")
    if np.count_nonzero(points.weights) < k:
        raise InputError(f"k={k} is more than the {np.count_nonzero(points.weights)} rows of positive weight")
    if not isinstance(init, str):
        yield _read_init_array(init, k, points.feature_count, points.is_spherical)
        return
    if init not in _RANDOMIZED_INITIALIZERS:
        raise InputError(
            f"for a sparse matrix, init must be 'k-means++', 'random' or an array of centroids, not {init!r}"
        )
    rng = np.random.default_rng(seed)
    for _ in range(n_init):
        centers = sparse.init_centers(points, k, rng, use_kmeans_plus_plus=init != "random")
        yield centers[np.arange(k) % len(centers)]


def _read_init_array(init: Any, k: int, feature_count: int, is_spherical: bool) -> ndarray:
    """Return `init` as a validated matrix of shape (`k`, `feature_count`), with normalized rows if `is_spherical`."""
    centers = (
        np.array(init.toarray() if sparse.is_sparse(init) else init, float)
        if feature_count > MAX_FEATURES
        else read_points(init).rows
    )
    if centers.shape != (k, feature_count):
        raise InputError(f"init must have shape {(k, feature_count)}, not {centers.shape}")
    return normalize_rows(centers) if is_spherical else centers


def resolve_initial_centers(points: Points, k: int, init: Any) -> ndarray:
    """Return the initial centroids for an `init` that is "kdtree" or an array of `k` centroids."""
    if not isinstance(init, str):
        return _read_init_array(init, k, points.rows.shape[1], points.is_spherical)
    if init not in ("kdtree", "kd-tree"):
        raise InputError(f"init must be 'k-means++', 'random', 'kdtree' or an array of centroids, not {init!r}")
    return compute_bucket_centers(points, k)
