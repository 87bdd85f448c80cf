"""Weighted points, the input of every batch algorithm, and their validation."""

import functools
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy import ndarray

from streamkm.errors import InputError
from streamkm.kernels.distance import MAX_MAGNITUDE, compute_column_order, compute_squared_errors
from streamkm.kernels.merge import gather_submatrix
from streamkm.kernels.threads import parallel_for
from streamkm.schema.features import Features, validate_weights


@dataclass(frozen=True)
class Points:
    """A dense matrix of `rows` with one entry of `weights` per row."""

    rows: ndarray
    weights: ndarray
    is_spherical: bool = False
    """Whether the rows have unit length, in which case the centroids are normalized too."""

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, indices: Any) -> Points:
        return Points(self.take(indices), self.weights[indices], self.is_spherical)

    def take(self, indices: Any) -> ndarray:
        """Return a C-ordered float64 copy of `rows[indices]`, which is the layout of centroids."""
        return np.array(self.rows[indices], np.float64, order="C")

    def reorder_columns(self) -> tuple[Points, ndarray]:
        """Return the points with their columns in canonical order, and that permutation. Its `argsort` inverts it."""
        order = compute_column_order(self.rows)
        rows = np.empty(self.rows.shape)
        gather_submatrix(np.ascontiguousarray(self.rows, np.float64), np.arange(len(rows)), order, rows)
        return Points(rows, self.weights, self.is_spherical), order

    def mean(self) -> ndarray:
        """Return the weighted mean, summed relative to the first row to preserve precision at large offsets."""
        return self.rows[0] + self.weights @ (self.rows - self.rows[0].astype(float)) / self.weights.sum()

    @functools.cached_property
    def variance(self) -> float:
        """The unweighted mean feature variance, estimated from a strided sample of at most 4,096 rows."""
        sample = self.take(slice(None, None, 1 + len(self) // 4096))
        sample_mean = sample.mean(axis=0, keepdims=True)
        return (
            float(compute_squared_errors(sample, sample_mean, np.zeros(len(sample), np.int32)).mean()) / sample.shape[1]
        )


def is_cosine(metric: str) -> bool:
    """Return whether `metric` is "cosine". Raise `InputError` if it is not a supported metric."""
    if metric not in ("euclidean", "cosine"):
        raise InputError(f"metric must be 'euclidean' or 'cosine', not {metric!r}")
    return metric == "cosine"


def build_zero_vector_error(row_index: int | None = None) -> InputError:
    """Return the error for a zero vector under the cosine metric. `row_index` is None for a single record."""
    subject = "the record" if row_index is None else f"row {row_index}"
    return InputError(f"{subject} is a zero vector, which cannot be normalized for metric='cosine'")


def compute_row_norms(rows: ndarray) -> ndarray:
    """Return the Euclidean norm of each of `rows`, ignoring missing values."""
    norms: ndarray = np.sqrt(compute_squared_errors(rows, np.zeros((1, rows.shape[1])), np.zeros(len(rows), np.int32)))
    return norms


def normalize_rows(rows: ndarray) -> ndarray:
    """Return `rows` scaled to unit length. Raise `InputError` for a zero vector."""
    norms = compute_row_norms(rows)
    if not norms.all():
        raise build_zero_vector_error(int(norms.argmin()) if len(rows) > 1 else None)
    normalized: ndarray = rows / norms[:, None].astype(rows.dtype)
    return normalized


def read_points(X: Any, weights: Any = None, metric: str = "euclidean") -> Points:
    """Validate the array or data frame `X` and its `weights`. The rows are normalized if `metric` is "cosine"."""
    is_spherical = is_cosine(metric)
    rows, features = Features().read(X, widen=True)
    if not rows.size:
        raise InputError("there are no rows to cluster")
    invalid_chunks: list[slice] = []

    def check_chunk(chunk: slice) -> None:
        if not (float(rows[chunk].max()) <= MAX_MAGNITUDE and float(rows[chunk].min()) >= -MAX_MAGNITUDE):
            invalid_chunks.append(chunk)

    parallel_for(check_chunk, len(rows), 16 * rows.shape[1])
    if invalid_chunks:
        features.validate_range(rows)
        i, j = np.argwhere(np.isnan(rows))[0]
        raise InputError(f"feature {features.names[j]!r} is missing in row {i}; impute it, or use an online estimator")
    row_weights = validate_weights(weights, len(rows))
    if not row_weights.any():
        raise InputError("all weights are zero")
    return Points(normalize_rows(rows) if is_spherical else rows, row_weights, is_spherical)


def check_count(value: Any, name: str, minimum: int = 1) -> None:
    """Raise `InputError` unless `value`, the value of the parameter `name`, is an integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < minimum:
        raise InputError(f"{name} must be an integer of at least {minimum}, not {value!r}")


def count_distinct_rows(points: Points, limit: int) -> int:
    """Return the number of distinct rows of positive weight in `points`, capped at `limit`."""
    seen: set[bytes] = set()
    start = 0
    block_size = 2 * limit
    while start < len(points) and len(seen) < limit:
        block = points[start : start + block_size]
        rows = block.rows[block.weights > 0] + 0.0  # Adding zero converts -0.0 to 0.0.
        seen.update(rows.view(f"V{rows.shape[1] * 8}").ravel().tolist())
        start = start + block_size
        block_size = min(2 * block_size, 65_536)
    return min(len(seen), limit)


def check_k(points: Points, k: Any) -> None:
    """Raise `InputError` unless `k` is a positive integer and `points` has at least `k` distinct rows."""
    check_count(k, "k")
    distinct_count = count_distinct_rows(points, k)
    if distinct_count < k:
        raise InputError(f"k={k} is more than the {distinct_count} distinct rows of positive weight")
