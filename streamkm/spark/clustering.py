"""K-means over a Spark frame, with each Lloyd iteration as one map and reduce."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy import ndarray
from pyspark.sql import DataFrame, functions

from streamkm.cluster.batch.coreset import build_coreset
from streamkm.cluster.batch.global_kmeans import fit_global_kmeans
from streamkm.cluster.batch.kmeans import resolve_initial_centers
from streamkm.cluster.batch.lloyd import build_clustering, compute_cluster_sums
from streamkm.cluster.batch.points import Points, check_count, check_k, is_cosine, read_points
from streamkm.errors import InputError
from streamkm.kernels.distance import compute_squared_errors, update_squared_errors
from streamkm.kernels.lloyd import ClusterSums, update_centers
from streamkm.kernels.nearest import assign_labels
from streamkm.spark.frames import BlockMatrix, cache_matrix, quote_column, resolve_features
from streamkm.spark.payloads import add_cluster_sums

#: An executor merges and reduces its coresets whenever it holds this many.
_MAX_BUFFERED_CORESETS = 16


@dataclass(frozen=True)
class SparkClustering:
    """The result of `kmeans`. Pass it to `transform` to label the rows of a frame.

    Attributes
    ----------
    features : list of str
        The columns that were clustered.
    centers : ndarray of shape (k, n_features)
        The centroids.
    inertia : float
        The sum of the squared distances from the rows to their nearest centroids.
    n_iter : int
        The number of Lloyd iterations.
    metric : {"euclidean", "cosine"}
        The distance metric.
    """

    features: list[str]
    centers: ndarray
    inertia: float
    n_iter: int
    metric: str = "euclidean"


def kmeans(
    frame: DataFrame,
    k: int,
    features: Sequence[str] | None = None,
    init: Any = None,
    max_iter: int = 20,
    tol: float = 1e-4,
    metric: str = "euclidean",
) -> SparkClustering:
    """Cluster a Spark frame by Lloyd's algorithm [1]_.

    From the same `init`, the result equals that of `streamkm.kmeans` up to rounding.

    Parameters
    ----------
    frame : pyspark.sql.DataFrame
        The rows to cluster. All feature values must be finite.
    k : int
        The number of clusters.
    features : sequence of str, optional
        The columns to cluster, each a number or an array of numbers. The default is all such columns.
    init : array-like of shape (k, n_features), optional
        The initial centroids. By default, global k-means [2]_ computes them from a coreset of each partition.
    max_iter : int, default=20
        The maximum number of iterations, each of which is one Spark job.
    tol : float, default=1e-4
        Iteration stops when the sum of the squared centroid shifts is at most `tol` times the mean feature variance.
    metric : {"euclidean", "cosine"}, default="euclidean"
        With "cosine", rows and centroids are normalized to unit length.

    Returns
    -------
    SparkClustering
        The centroids, inertia and iteration count.

    References
    ----------
    .. [1] S. P. Lloyd, "Least squares quantization in PCM", IEEE Transactions on Information Theory 28(2), 1982.
    .. [2] A. Likas, N. Vlassis and J. J. Verbeek, "The global k-means clustering algorithm",
       Pattern Recognition 36(2), 2003.

    Examples
    --------
    >>> import streamkm.spark
    >>> frame = spark.createDataFrame([(0.0,), (1.0,), (10.0,), (11.0,)], ["x"])  # doctest: +SKIP
    >>> result = streamkm.spark.kmeans(frame, 2)  # doctest: +SKIP
    >>> sorted(result.centers[:, 0].tolist())  # doctest: +SKIP
    [0.5, 10.5]
    """
    check_count(k, "k")
    check_count(max_iter, "max_iter")
    names = resolve_features(frame, features)
    selected = frame.select(*map(quote_column, names))
    feature_count = read_points(selected.limit(1).toArrow()).rows.shape[1]
    with cache_matrix(selected, feature_count, functools.partial(_read_rows, metric, feature_count)) as matrix:
        summary = dataclasses.replace(_build_distributed_coreset(matrix, k), is_spherical=is_cosine(metric))
        check_k(summary, k)
        initial_centers = (
            fit_global_kmeans(summary, k).centers if init is None else resolve_initial_centers(summary, k, init)
        )
        tolerance = tol * _compute_mean_variance(summary)
        result = run_distributed_lloyd(matrix, initial_centers, max_iter, tolerance, summary.is_spherical)
    return SparkClustering(names, *result, metric)


def _read_rows(metric: str, feature_count: int, table: pa.Table) -> ndarray:
    rows = read_points(table, None, metric).rows
    if rows.shape[1] != feature_count:
        raise InputError(f"some rows have {rows.shape[1]} values, but the first row has {feature_count}")
    return rows


def _compute_mean_variance(points: Points) -> float:
    return float(np.average((points.rows - points.mean()) ** 2, axis=0, weights=points.weights).mean())


def _build_distributed_coreset(matrix: BlockMatrix, k: int) -> Points:
    """Return the union of a coreset of each partition, sized to total a few hundred rows for each cluster."""
    partition_count = matrix.frame.select(functions.spark_partition_id()).distinct().count()
    partition_size = max(4 * k, max(16_384, 256 * k) // max(1, partition_count))

    def summarize_partition(blocks: Iterator[Points]) -> tuple[ndarray, ndarray] | None:
        rng = np.random.default_rng(0)
        coresets = list[Points]()

        def reduce_points(points: Points, size: int) -> Points:
            return build_coreset(points, k, size, rng) if len(points) > size else points

        for block in blocks:
            coresets.append(reduce_points(block, partition_size))
            if len(coresets) == _MAX_BUFFERED_CORESETS:
                coresets = [reduce_points(_concatenate_points(coresets), 2 * partition_size)]
        if not coresets:
            return None
        merged = reduce_points(_concatenate_points(coresets), partition_size)
        return merged.rows, merged.weights

    partition_coresets = [Points(*arrays) for arrays in matrix.map_partitions(summarize_partition)]
    if not partition_coresets:
        raise InputError("the frame has no rows to cluster")
    return _concatenate_points(partition_coresets)


def _concatenate_points(parts: list[Points]) -> Points:
    return Points(np.vstack([part.rows for part in parts]), np.concatenate([part.weights for part in parts]))


def run_distributed_lloyd(
    matrix: BlockMatrix, initial_centers: ndarray, max_iter: int, tolerance: float, is_spherical: bool = False
) -> tuple[ndarray, float, int]:
    """Return the centroids, inertia and iteration count that `streamkm.kmeans` would reach from `initial_centers`.

    Iteration stops when the sum of the squared centroid shifts is at most `tolerance`.
    """
    centers = np.array(initial_centers, np.float64, order="C")
    origin = centers[:1].copy()
    n_iter = 0
    shift = np.inf
    while True:
        results = matrix.map_partitions(functools.partial(_compute_partition_sums, centers, origin))
        inertia = float(sum(partition_inertia for _, partition_inertia in results))
        if n_iter == max_iter or shift <= tolerance:
            return centers, inertia, n_iter
        sums = add_cluster_sums(partition_sums for partition_sums, _ in results)
        assert sums is not None
        previous_centers = centers.copy()
        n_iter += 1
        shift = update_centers(sums, centers, np.zeros(len(centers) + 1), is_spherical)[0]
        relocated: list[int] = []
        for empty_cluster in np.flatnonzero(sums.counts[0] == 0).tolist():
            candidates = matrix.map_partitions(
                functools.partial(_find_farthest_row, previous_centers, centers, relocated)
            )
            squared_error, row = max(candidates, key=lambda candidate: candidate[0])
            if squared_error > 0:
                centers[empty_cluster] = row
                shift = np.inf
                relocated = [*relocated, empty_cluster]
        if shift == 0:
            return centers, inertia, n_iter


def _compute_partition_sums(
    centers: ndarray, origin: ndarray, blocks: Iterator[Points]
) -> tuple[ClusterSums, float] | None:
    """Return the per-cluster sums and the inertia of `blocks`, or None if there are none."""
    total = None
    inertias = []
    for block in blocks:
        sums, labels = compute_cluster_sums(block, centers, origin)
        inertias.append(build_clustering(block, centers, labels).inertia)
        total = add_cluster_sums([total, sums])
    return None if total is None else (total, sum(inertias))


def _find_farthest_row(
    previous_centers: ndarray, centers: ndarray, relocated: list[int], blocks: Iterator[Points]
) -> tuple[float, ndarray] | None:
    """Return the largest squared error in `blocks` and its row, or None if there are no blocks.

    Rows are labeled by `previous_centers`, and measured against `centers`, including those with `relocated` indices.
    """
    candidates = []
    for block in blocks:
        squared_errors = compute_squared_errors(block.rows, centers, assign_labels(block.rows, previous_centers))
        for cluster in relocated:
            update_squared_errors(block.rows, centers, cluster, squared_errors)
        candidates.append((squared_errors.max(), block.rows[squared_errors.argmax()].copy()))
    return max(candidates, key=lambda candidate: candidate[0], default=None)
