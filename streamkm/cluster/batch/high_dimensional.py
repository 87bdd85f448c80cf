"""Lloyd's assignment step for high-dimensional rows: quantized search, pruned by Hamerly's bounds (Hamerly, 2010)."""

import numpy as np
from numpy import ndarray

from streamkm.kernels import quantized_search
from streamkm.kernels.distance import TIE_RATIO, compute_squared_errors
from streamkm.kernels.nearest import assign_labels

#: Excluding stationary centroids from a search is faster if they reach both this count and this fraction of k.
_MIN_STATIONARY_COUNT = 256
_MIN_STATIONARY_FRACTION = 0.25
#: Columns of the bounds: an upper bound on the distance to the assigned centroid, and a lower bound for all others.
_UPPER, _LOWER = range(2)


class IncrementalAssigner:
    """Maintains the exact `labels` of `rows` as the centroids move, searching only rows whose label may change."""

    def __init__(self, rows: ndarray, centers: ndarray) -> None:
        self.labels = np.zeros(len(rows), np.int32)
        self._rows = rows
        self._origin = quantized_search.compute_origin(centers, rows.dtype)
        self._cache = quantized_search.RowCache.from_shape(*rows.shape)
        self._previous_centers = centers[:0]
        self._bounds = np.zeros((len(rows), 2))

    def update_labels(self, centers: ndarray, old_labels: ndarray) -> ndarray:
        """Update `self.labels` for `centers`, and return the indices at which they differ from `old_labels`."""
        indices = np.arange(len(old_labels))
        if len(self._previous_centers):
            squared_shifts = compute_squared_errors(
                centers, self._previous_centers, np.arange(len(centers), dtype=np.int32)
            )
            shifts = np.sqrt(squared_shifts) / TIE_RATIO
            previous_lower = self._bounds[:, _LOWER].copy()
            self._bounds[:, _UPPER] += shifts[self.labels]
            self._bounds[:, _LOWER] -= shifts.max()
            indices = np.flatnonzero(self._bounds[:, _UPPER] >= self._bounds[:, _LOWER])
            is_stationary = (centers == self._previous_centers).all(axis=1)
            min_stationary_count = max(_MIN_STATIONARY_COUNT, _MIN_STATIONARY_FRACTION * len(centers))
            if min_stationary_count <= is_stationary.sum() < len(centers):
                indices = self._search_moved_centers(indices, centers, is_stationary, previous_lower[indices])
        self.labels[indices] = self._search_rows(indices, centers)
        self._previous_centers = centers.copy()
        return np.flatnonzero(self.labels != old_labels)

    def _search_rows(self, indices: ndarray, centers: ndarray) -> ndarray:
        """Return the labels of the rows at `indices` among `centers`, and reset their bounds."""
        quantized = quantized_search.quantize_centers(centers, self._origin)
        if quantized is None:
            self._bounds[indices] = np.inf, 0.0
            return assign_labels(self._rows[indices], centers)
        return quantized_search.search_rows(self._rows, indices, quantized, self._cache, self._bounds)

    def _search_moved_centers(
        self, indices: ndarray, centers: ndarray, is_stationary: ndarray, previous_lower: ndarray
    ) -> ndarray:
        """Search the rows at `indices` among the centroids that moved. Return the indices that need a full search.

        The distance to another stationary centroid is unchanged: it is at least `previous_lower`, and at least the
        previous distance to the assigned centroid.
        """
        moved_centers = np.flatnonzero(~is_stationary)
        candidate_labels = self.labels.copy()
        candidate_labels[indices] = moved_centers[self._search_rows(indices, centers[moved_centers])]
        has_stationary_center = is_stationary[self.labels[indices]]
        current = np.where(
            has_stationary_center, np.sqrt(compute_squared_errors(self._rows, centers, self.labels)[indices]), np.inf
        )
        candidate = np.sqrt(compute_squared_errors(self._rows, centers, candidate_labels)[indices])
        best = np.minimum(current, candidate)
        second_best = np.maximum(current, candidate)
        self.labels[indices] = np.where(candidate < current, candidate_labels[indices], self.labels[indices])
        self._bounds[indices, _UPPER] = best / TIE_RATIO
        self._bounds[indices, _LOWER] = np.minimum(
            np.minimum(self._bounds[indices, _LOWER], previous_lower), second_best
        )
        is_resolved = (has_stationary_center | (best < previous_lower * TIE_RATIO)) & (best < second_best * TIE_RATIO)
        unresolved_indices: ndarray = indices[~is_resolved]
        return unresolved_indices
