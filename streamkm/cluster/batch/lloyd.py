"""Lloyd's algorithm (Lloyd, 1982) for dense rows, from given initial centroids."""

from dataclasses import dataclass

import numpy as np
from numpy import ndarray

from streamkm.cluster.batch.high_dimensional import IncrementalAssigner
from streamkm.cluster.batch.points import Points
from streamkm.kernels import quantized_search
from streamkm.kernels.distance import compute_squared_errors, update_squared_errors
from streamkm.kernels.lloyd import ClusterSums, reassign_rows, update_centers, update_labels
from streamkm.kernels.nearest import estimate_row_cost
from streamkm.kernels.threads import parallel_for

_MAX_PARTITIONS = 16
#: The minimum cost of one partition of the rows, in multiply-adds.
_MIN_PARTITION_COST = 4_000_000


@dataclass(frozen=True, repr=False)
class Clustering:
    """The result of `kmeans`.

    Parameters
    ----------
    centers : ndarray of shape (k, n_features)
        The centroids.
    labels : ndarray of shape (n_rows,)
        The index in `centers` of each row's nearest centroid.
    inertia : float
        The weighted sum of `errors`, which is the k-means objective.
    n_iter : int
        The number of Lloyd iterations that were run.
    errors : ndarray of shape (n_rows,)
        The squared Euclidean distance from each row to its centroid.

    References
    ----------
    .. [1] S. P. Lloyd, "Least squares quantization in PCM", IEEE Transactions on Information Theory 28(2), 1982.

    Examples
    --------
    >>> from streamkm import kmeans
    >>> result = kmeans([[0.0], [1.0], [10.0], [11.0]], 2, init=[[0.0], [10.0]])
    >>> result.labels.tolist(), result.errors.tolist(), result.inertia
    ([0, 0, 1, 1], [0.25, 0.25, 0.25, 0.25], 1.0)
    """

    centers: ndarray
    labels: ndarray
    inertia: float
    n_iter: int
    errors: ndarray

    def __repr__(self) -> str:
        return f"{type(self).__name__}(k={len(self.centers)}, inertia={self.inertia:.6g}, n_iter={self.n_iter})"


def build_clustering(points: Points, centers: ndarray, labels: ndarray, n_iter: int = 0) -> Clustering:
    """Return the `Clustering` of `points` for the given `centers` and `labels`, with its squared errors and inertia."""
    squared_errors = compute_squared_errors(points.rows, centers, labels)
    # `einsum` is used because the rounding of a BLAS dot product depends on the thread count.
    return Clustering(centers, labels, float(np.einsum("i,i", squared_errors, points.weights)), n_iter, squared_errors)


def run_lloyd(points: Points, initial_centers: ndarray, max_iter: int = 300, tol: float = 0.0) -> Clustering:
    """Run at most `max_iter` Lloyd iterations from `initial_centers`.

    Stop when the sum of the squared centroid shifts is at most `tol` times the mean feature variance.
    """
    centers = np.array(initial_centers, np.float64, order="C")
    n = len(points)
    total_cost = n * estimate_row_cost(centers)
    is_quantized = quantized_search.is_applicable(n, *centers.shape)
    partition_count = (
        1 if is_quantized else max(1, min(_MAX_PARTITIONS, total_cost // _MIN_PARTITION_COST, n // (4 * len(centers))))
    )
    labels = np.full(n, -1, np.int32)
    margins = np.zeros(n)
    margin_decrements = np.zeros(len(centers) + 1)
    stats = ClusterSums.from_shape(points.take([int(np.argmax(points.weights))]), partition_count, len(centers))
    kernel_args = points.rows, points.weights, centers, margin_decrements, labels, margins, stats
    shift_tolerance = tol * points.variance if tol else 0.0

    assigner = IncrementalAssigner(points.rows, centers) if is_quantized else None

    def run_assignment_step() -> None:
        if assigner is not None:
            changed_indices = assigner.update_labels(centers, labels)
            reassign_rows(points.rows, points.weights, changed_indices, assigner.labels, labels, stats)
        elif partition_count == 1:
            update_labels(*kernel_args, 0, 1)
        else:
            parallel_for(
                lambda chunk: update_labels(*kernel_args, chunk.start, chunk.stop),
                partition_count,
                total_cost / partition_count,
            )

    run_assignment_step()
    n_iter = 0
    while n_iter < max_iter:
        n_iter += 1
        squared_shift, empty_count = update_centers(stats, centers, margin_decrements, points.is_spherical)
        if empty_count and _relocate_empty_clusters(points, centers, labels, stats.counts.sum(axis=0) == 0):
            squared_shift = np.inf
            margins[:] = 0
        if squared_shift > 0:
            run_assignment_step()
        if squared_shift <= shift_tolerance:
            break
    return build_clustering(points, centers, labels, n_iter)


def compute_cluster_sums(points: Points, centers: ndarray, origin: ndarray) -> tuple[ClusterSums, ndarray]:
    """Assign `points` to `centers`. Return the per-cluster sums relative to `origin`, in one partition, and labels."""
    stats = ClusterSums.from_shape(origin, 1, len(centers))
    labels = np.full(len(points), -1, np.int32)
    margin_decrements = np.zeros(len(centers) + 1)
    update_labels(points.rows, points.weights, centers, margin_decrements, labels, np.zeros(len(points)), stats, 0, 1)
    return stats, labels


def _relocate_empty_clusters(points: Points, centers: ndarray, labels: ndarray, is_empty: ndarray) -> bool:
    """Move each centroid in the mask `is_empty` to the row with the largest weighted squared error, if it is positive.

    Return whether any centroid was moved.
    """
    squared_errors = compute_squared_errors(points.rows, centers, labels)
    has_relocated = False
    for c in np.flatnonzero(is_empty).tolist():
        farthest = np.argmax(squared_errors * points.weights)
        if squared_errors[farthest] * points.weights[farthest] > 0:
            centers[c] = points.rows[farthest]
            has_relocated = True
            update_squared_errors(points.rows, centers, c, squared_errors)
    return has_relocated
