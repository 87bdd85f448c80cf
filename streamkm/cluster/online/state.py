"""The state of a dense online estimator: the kernels' arrays, and the cluster ids that users see."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray

from streamkm.cluster.batch.points import Points
from streamkm.cluster.online.coreset import Coreset
from streamkm.kernels import online_update
from streamkm.kernels.distance import (
    compute_column_order,
    compute_pairwise_squared_distances,
    compute_squared_errors,
    find_nearest_to_record,
)
from streamkm.kernels.jit import bind_arrays
from streamkm.kernels.nearest import assign_labels
from streamkm.kernels.online_update import CENTERS, COUNTERS_DTYPE, ERROR, MISSING_WEIGHTS, WEIGHT, ClusterArrays

#: Between reviews, at least this many sampled rows accumulate before the coreset is compressed.
_MIN_PENDING_SAMPLES = 1024


class ClusterState:
    """Centers, their statistics and the coreset. A label is a center's row index, and `ids[label]` is its id."""

    def __init__(self, arrays: ClusterArrays, ids: list[int], next_id: int, coreset_size: int) -> None:
        self.next_id = next_id
        self.coreset_size = coreset_size
        self._set_arrays(arrays, ids)

    @classmethod
    def from_centers(cls, centers: ndarray, coreset_size: int, max_step_size: int) -> ClusterState:
        """Return a state whose `centers` have zero weight.

        The coreset's buffer has the capacity for the pending samples plus one step of `max_step_size` records.
        """
        k, d = centers.shape
        counters = np.zeros(1, COUNTERS_DTYPE)
        counters["forward_decay_weight"] = 1.0
        counters["event_time"] = np.nan
        table = np.zeros((3, k, d))
        table[CENTERS] = centers
        capacity = coreset_size + max(_MIN_PENDING_SAMPLES, coreset_size) + max_step_size
        arrays = ClusterArrays(counters, table, np.zeros((3, k)), np.zeros((capacity, d + 2)))
        return cls(arrays, list(range(k)), k, coreset_size)

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy through the constructor, so that the copy's views refer to the copied arrays."""
        return ClusterState, (self.arrays, self.ids, self.next_id, self.coreset_size)

    def _set_arrays(self, arrays: ClusterArrays, ids: list[int]) -> None:
        self.arrays = arrays
        self.ids = ids
        self.counters = arrays.counters[0]
        self.centers: ndarray = arrays.feature_stats[CENTERS]
        self.weights: ndarray = arrays.totals[WEIGHT]
        #: None if every id equals its label.
        self._id_by_label = None if ids == list(range(len(ids))) else np.array(ids, np.int32)
        for name in "predict_record", "learn_record":  # the cached kernels are bound to the previous arrays
            vars(self).pop(name, None)

    @functools.cached_property
    def predict_record(self) -> Callable[[bytes], int]:
        """The kernel that returns the label of a packed record, bound to the centers."""
        return bind_arrays(find_nearest_to_record, (self.centers,), b"")

    @functools.cached_property
    def learn_record(self) -> Callable[[bytes, float, float], int]:
        """The kernel that learns a packed record with a weight and a time, bound to the arrays."""
        return bind_arrays(online_update.learn_record, self.arrays, b"", 1.0, 0.0)

    def get_cluster_ids(self, labels: ndarray) -> ndarray:
        return labels if self._id_by_label is None else self._id_by_label[labels]

    def allocate_ids(self, count: int) -> list[int]:
        """Return `count` cluster ids that have never been used."""
        self.next_id += count
        return list(range(self.next_id - count, self.next_id))

    @property
    def mean_error(self) -> float:
        """The weighted mean squared distance of the records from their centers."""
        return float(self.counters["total_error"] / (self.counters["total_weight"] or 1.0))

    @property
    def rms_radii(self) -> ndarray:
        """The root mean squared distance of each cluster's records from its center."""
        return np.sqrt(self.arrays.totals[ERROR] / np.where(self.weights > 0, self.weights, 1.0))

    @property
    def coreset(self) -> Coreset:
        """The coreset, including pending samples, as a view of the kernels' buffer."""
        return Coreset(self.arrays.samples[: int(self.counters["sample_count"])])

    @coreset.setter
    def coreset(self, coreset: Coreset) -> None:
        self.arrays.samples[: len(coreset)] = coreset.samples
        self.counters["sample_count"] = len(coreset)

    def close_step(self) -> None:
        """Apply the pending center updates and the decay, and compress the coreset if its buffer is full."""
        online_update.close_step(self.arrays)
        self.compress_coreset(max(_MIN_PENDING_SAMPLES, self.coreset_size))

    def compress_coreset(self, max_excess: int) -> None:
        """Compress the coreset if it exceeds `coreset_size` by more than `max_excess` points and more than 25%."""
        if self.counters["sample_count"] > self.coreset_size + max(max_excess, self.coreset_size // 4):
            self.coreset = self.coreset.compress(self.centers, self.coreset_size)

    def replace_centers(self, centers: ndarray, ids: list[int]) -> None:
        """Set `centers` and `ids`, and recompute their weights and errors from the coreset. No step may be open."""
        order = np.argsort(ids)
        coreset = self.coreset
        table = np.zeros((3, *centers.shape))
        totals = np.zeros((3, len(centers)))
        table[CENTERS] = centers[order]
        labels = assign_labels(coreset.rows, table[CENTERS])
        point_errors = compute_squared_errors(coreset.rows, table[CENTERS], labels) * coreset.weights + coreset.scatter
        totals[WEIGHT] = np.bincount(labels, coreset.weights, len(centers))
        totals[ERROR] = np.bincount(labels, point_errors, len(centers))
        missing_rows, missing_columns = np.nonzero(np.isnan(coreset.rows))
        np.add.at(table[MISSING_WEIGHTS], (labels[missing_rows], missing_columns), coreset.weights[missing_rows])
        self._set_arrays(ClusterArrays(self.arrays.counters, table, totals, self.arrays.samples), sorted(ids))
        self.counters["total_weight"] = totals[WEIGHT].sum()
        self.counters["total_error"] = totals[ERROR].sum()

    def match_ids(self, centers: ndarray) -> list[int]:
        """Return ids for `centers` by greedy matching to the current centers, closest pairs first.

        Unmatched centers get new ids. A minimum-cost assignment would be worse: to shorten the move of one center,
        it shifts the ids along a chain of centers that have not moved.
        """
        feature_order = compute_column_order(centers)
        distances = compute_pairwise_squared_distances(
            centers.take(feature_order, axis=1), self.centers.take(feature_order, axis=1)
        ).copy()
        ids = np.full(len(centers), -1)
        while np.isfinite(distances).any():
            old_labels = distances.argmin(axis=1)
            is_mutual = distances.argmin(axis=0)[old_labels] == np.arange(len(old_labels))
            new_labels = np.flatnonzero(is_mutual & (ids < 0))
            ids[new_labels] = np.array(self.ids)[old_labels[new_labels]]
            distances[new_labels] = np.inf
            distances[:, old_labels[new_labels]] = np.inf
        ids[ids < 0] = self.allocate_ids(int((ids < 0).sum()))
        return list(ids.tolist())

    def extend_features(self, feature_count: int) -> None:
        """Append features that are missing in all earlier records, so that there are `feature_count` in total."""
        counters, table, totals, samples = self.arrays
        previous_count = table.shape[2]
        added_count = feature_count - previous_count
        table = np.pad(table, [(0, 0), (0, 0), (0, added_count)])
        table[MISSING_WEIGHTS, :, previous_count:] = totals[WEIGHT, :, None]
        samples = np.ascontiguousarray(np.insert(samples, [previous_count] * added_count, np.nan, axis=1))
        self._set_arrays(ClusterArrays(counters, table, totals, samples), self.ids)

    def transform_coordinates(self, transform: Callable[[ndarray], ndarray]) -> None:
        """Apply `transform` to the centers and the coreset, and rescale the scatter to match. No step may be open."""
        coreset = self.coreset
        centers = transform(self.centers)
        old_points = Points(coreset.impute_rows(self.centers), coreset.weights)
        coreset.samples[:, :-2] = transform(coreset.rows)
        # `coreset.rows` is cached, so the transformed rows are read through a new view.
        new_points = Points(self.coreset.impute_rows(centers), coreset.weights)
        coreset.samples[:, -1] *= new_points.variance / old_points.variance if old_points.variance else 1.0
        self.replace_centers(centers, self.ids)
