"""K-means for sparse matrices, with a run time proportional to the number of nonzero values."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy import ndarray

from streamkm.cluster.batch.lloyd import Clustering
from streamkm.cluster.batch.points import build_zero_vector_error
from streamkm.cluster.batch.seeding import sample_indices
from streamkm.errors import InputError
from streamkm.kernels import sparse
from streamkm.kernels.distance import MAX_MAGNITUDE
from streamkm.kernels.sparse import CsrRows
from streamkm.kernels.threads import parallel_for
from streamkm.schema.features import validate_weights

#: The maximum size of the centroid matrix, which is dense.
MAX_CENTER_VALUES = 1 << 28
#: Candidates evaluated per new centroid in greedy k-means++.
_CANDIDATE_COUNT = 8


def is_sparse(X: Any) -> bool:
    """Return whether `X` is a SciPy sparse matrix or array, without importing SciPy."""
    return hasattr(X, "tocsr")


def check_center_size(k: int, feature_count: int) -> None:
    """Raise `InputError` if `k` centroids of `feature_count` features exceed `MAX_CENTER_VALUES`."""
    if k * feature_count > MAX_CENTER_VALUES:
        raise InputError(
            f"{k:,} clusters of {feature_count:,} features exceed the limit of {MAX_CENTER_VALUES:,} centroid values"
        )


@dataclass(frozen=True)
class SparsePoints:
    """The sparse counterpart of `Points`."""

    matrix: Any
    """A float64 CSR matrix with no duplicate column index in any row."""
    weights: ndarray
    is_spherical: bool = False

    @classmethod
    def from_matrix(cls, X: Any, weights: Any = None, is_spherical: bool = False) -> SparsePoints:
        """Validate the sparse matrix `X` and its `weights`. If `is_spherical`, normalize the rows to unit length."""
        if X.ndim != 2 or X.dtype.kind not in "biuf":
            raise InputError(f"X must be a 2-D matrix of real numbers, but has shape {X.shape} and dtype {X.dtype}")
        matrix = X.tocsr().astype(np.float64, copy=False)
        if is_spherical or not matrix.has_canonical_format:
            matrix = matrix.copy()
            matrix.sum_duplicates()
        if matrix.nnz and not (matrix.data.min() >= -MAX_MAGNITUDE and matrix.data.max() <= MAX_MAGNITUDE):
            offset = int(np.argmin(np.abs(matrix.data) <= MAX_MAGNITUDE))
            row_index = matrix.indptr.searchsorted(offset, side="right") - 1
            raise InputError(
                f"feature {matrix.indices[offset]} is {matrix.data[offset]} in row {row_index}; "
                f"it must be finite, with a magnitude of at most {MAX_MAGNITUDE:g}"
            )
        points = cls(matrix, validate_weights(weights, matrix.shape[0]), is_spherical)
        if is_spherical:
            norms = np.sqrt(points.assign_labels(np.zeros((0, 1)), np.zeros(1))[1])
            if not norms.all():
                raise build_zero_vector_error(int(norms.argmin()))
            matrix.data /= norms.repeat(np.diff(matrix.indptr))
        return points

    def __len__(self) -> int:
        return len(self.weights)

    def __getitem__(self, indices: Any) -> SparsePoints:
        return SparsePoints(self.matrix[indices], self.weights[indices], self.is_spherical)

    @property
    def feature_count(self) -> int:
        return int(self.matrix.shape[1])

    @property
    def rows(self) -> CsrRows:
        return CsrRows(self.matrix.indptr, self.matrix.indices, self.matrix.data)

    def assign_labels(self, transposed_centers: ndarray, squared_norms: ndarray) -> tuple[ndarray, ndarray]:
        """Return the labels and squared errors for `transposed_centers`, given the centroids' `squared_norms`."""
        labels = np.empty(len(self), np.int32)
        squared_errors = np.empty(len(self))
        offsets, column_indices, values = self.rows

        def assign_chunk(chunk: slice) -> None:
            rows = CsrRows(offsets[chunk.start :], column_indices, values)
            sparse.fill_labels(rows, transposed_centers, squared_norms, labels[chunk], squared_errors[chunk])

        parallel_for(assign_chunk, len(self), 8 * (len(squared_norms) + 16) * (1 + self.matrix.nnz / max(1, len(self))))
        return labels, squared_errors

    def build_clustering(self, centers: ndarray, n_iter: int = 0) -> Clustering:
        """Assign the rows to `centers`, and return the resulting `Clustering`."""
        labels, squared_errors = self.assign_labels(np.ascontiguousarray(centers.T), np.square(centers).sum(axis=1))
        inertia = float(np.einsum("i,i", squared_errors, self.weights))
        return Clustering(centers, labels, inertia, n_iter, squared_errors)


def init_centers(points: SparsePoints, k: int, rng: np.random.Generator, use_kmeans_plus_plus: bool = True) -> ndarray:
    """Return `k` initial centroids: by greedy k-means++ on a sample if `use_kmeans_plus_plus`, or else random rows.

    k-means++ returns fewer than `k` if the sample has fewer distinct rows.
    """
    check_center_size(k, points.feature_count)
    if not use_kmeans_plus_plus:
        indices = rng.choice(len(points), k, replace=False, p=points.weights / points.weights.sum())
        return np.asarray(points.matrix[indices].toarray())
    sample_size = max(4096, 16 * k)
    sample = points
    if len(points) > sample_size:
        indices, counts = np.unique(sample_indices(points.weights, sample_size, rng), return_counts=True)
        sample = SparsePoints(points.matrix[indices], counts.astype(float))
    squared_errors = np.full(len(sample), np.inf)
    scratch = np.zeros((points.feature_count, _CANDIDATE_COUNT))
    selected: list[int] = []
    sampling_weights = sample.weights
    while len(selected) < k and sampling_weights.any():
        if selected:
            candidates = sample_indices(sampling_weights, _CANDIDATE_COUNT, rng)
        else:
            candidates = sample_indices(sampling_weights, 1, rng).repeat(_CANDIDATE_COUNT)
        selected.append(sparse.select_best_candidate(sample.rows, sample.weights, squared_errors, candidates, scratch))
        sampling_weights = squared_errors * sample.weights
    return np.asarray(sample.matrix[selected].toarray())


def run_lloyd(points: SparsePoints, initial_centers: ndarray, max_iter: int = 300, tol: float = 0.0) -> Clustering:
    """Run Lloyd's algorithm from `initial_centers`. `max_iter` and `tol` have the same meaning as for dense points."""
    k = len(initial_centers)
    transposed_centers = np.array(initial_centers.T, np.float64, order="C")
    sums = np.zeros_like(transposed_centers)
    previous_labels = np.full(len(points), -1, np.int32)
    squared_norms = np.einsum("jc,jc->c", transposed_centers, transposed_centers)
    labels, squared_errors = points.assign_labels(transposed_centers, squared_norms)
    shift_tolerance = tol * _compute_mean_variance(points) if tol else 0.0
    n_iter = 0
    while n_iter < max_iter and (labels != previous_labels).any():
        n_iter += 1
        _relocate_empty_clusters(labels, squared_errors * points.weights, k)
        sparse.update_sums(points.rows, points.weights, previous_labels, labels, sums)
        previous_labels = labels
        cluster_weights = np.bincount(labels, points.weights, k)
        divisors = np.sqrt(np.einsum("jc,jc->c", sums, sums)) if points.is_spherical else cluster_weights
        squared_norms, squared_shifts = np.zeros((2, k))
        scales = np.divide(1, divisors, out=np.zeros(k), where=(cluster_weights > 0) & (divisors > 0))
        sparse.update_centers(sums, scales, transposed_centers, squared_norms, squared_shifts)
        labels, squared_errors = points.assign_labels(transposed_centers, squared_norms)
        if squared_shifts.sum() <= shift_tolerance:
            break
    inertia = float(np.einsum("i,i", squared_errors, points.weights))
    return Clustering(transposed_centers.T, labels, inertia, n_iter, squared_errors)


def _relocate_empty_clusters(labels: ndarray, weighted_errors: ndarray, k: int) -> None:
    """Modify `labels` to assign each empty cluster one of the rows with the largest positive `weighted_errors`."""
    empty_clusters = np.flatnonzero(np.bincount(labels, minlength=k) == 0)
    if len(empty_clusters):
        farthest = np.argsort(-weighted_errors, kind="stable")[: len(empty_clusters)]
        farthest = farthest[weighted_errors[farthest] > 0]
        labels[farthest] = empty_clusters[: len(farthest)]


def _compute_mean_variance(points: SparsePoints) -> float:
    """Return the unweighted mean feature variance of `points`."""
    matrix = points.matrix
    means = np.bincount(matrix.indices, matrix.data, points.feature_count) / len(points)
    return (
        float(np.einsum("i,i", matrix.data, matrix.data) / len(points) - np.einsum("i,i", means, means))
        / points.feature_count
    )
