"""Online k-means on sparse records, in time proportional to their non-zero values.

A center initialized from one document is far from all other documents, so the first center that averages two would
attract every record. The first records are therefore buffered, and clustered in batch each time their count doubles.

Weights decay by forward decay: new weights are scaled up instead of old ones down (Cormode, Shkapenyuk, Srivastava
and Xu, "Forward decay: a practical time decay model for streaming systems", 2009).
"""

import functools
import math
import struct
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
from numpy import ndarray

from streamkm.cluster.batch import sparse as batch
from streamkm.cluster.batch.points import build_zero_vector_error
from streamkm.cluster.batch.sparse import SparsePoints
from streamkm.cluster.online.learner import LearnerSettings
from streamkm.errors import InputError
from streamkm.kernels import sparse
from streamkm.kernels.distance import INVALID_LABEL, MAX_MAGNITUDE
from streamkm.kernels.jit import bind_arrays

#: When the forward decay weight reaches this, all weights are divided by it to prevent overflow.
_MAX_FORWARD_DECAY_WEIGHT = 1e30
_MAX_LLOYD_ITERATIONS = 10
#: Reinitialization renumbers the clusters, so it must reduce the error to below this fraction of the current one.
_MAX_REINITIALIZATION_ERROR_RATIO = 0.999


@functools.lru_cache(maxsize=4096)
def _get_pack_function(value_count: int) -> Callable[..., bytes]:
    """Return a function that packs `value_count` feature indices and then as many values, all as float64."""
    return struct.Struct(f"{2 * value_count}d").pack


class SparseLearner:
    """Stores each center as a weighted sum, so that a record updates only the features that it contains."""

    def __init__(self, settings: LearnerSettings, is_spherical: bool) -> None:
        self.settings = settings
        #: Whether records and centers are normalized to unit norm.
        self.is_spherical = is_spherical
        #: The index of each feature, by name.
        self.feature_indices: dict[Hashable, int] = {}
        self.record_count = 0
        #: The latest event time, or NaN before the first.
        self.clock = math.nan
        #: The factor that a new record's weight is multiplied by, instead of decaying all older weights.
        self.forward_decay_weight = 1.0
        #: The packed records of the warm-up, and their weights multiplied by `forward_decay_weight`.
        self.warm_up_records: list[bytes] = []
        self.warm_up_weights: list[float] = []
        k = settings.n_clusters
        self.set_state(np.zeros((0, k)), np.zeros(k), np.zeros(k))

    def set_state(self, sums: ndarray, weights: ndarray, squared_norms: ndarray) -> None:
        """Set each cluster's column of `sums`, its entry in `weights`, and the squared norm of its sum."""
        self.state = sparse.CenterSums(sums, weights, squared_norms, np.zeros(len(weights)))
        vars(self).pop("_learn_record", None)  # the cached kernel is bound to the previous arrays

    @functools.cached_property
    def _learn_record(self) -> Callable[[bytes, float, bool], int]:
        return bind_arrays(sparse.learn_record, (*self.state, np.zeros(2, np.intp)), b"", 1.0, True)

    @property
    def warm_up_size(self) -> int:
        """The number of records in the last batch fit, which is a power of two."""
        return max(2048, 1 << (32 * self.settings.n_clusters).bit_length())

    @property
    def ids(self) -> list[int]:
        """The ids of the clusters with non-zero weight."""
        return list(np.flatnonzero(self.state.weights).tolist())

    @property
    def centers(self) -> ndarray:
        """The dense centers, with one row for each of `ids`."""
        ids = self.ids
        divisors = np.sqrt(self.state.squared_norms) if self.is_spherical else self.state.weights
        centers: ndarray = (self.state.sums[: len(self.feature_indices), ids] / divisors[ids]).T
        return centers

    def predict_one(self, x: Mapping[Any, Any]) -> int:
        """Return the id of the cluster nearest to `x`. An unknown feature is zero in every center."""
        return self._assign_and_update(
            self._pack_record(x, [self.feature_indices.get(name, math.inf) for name in x]), 0.0, x
        )

    def learn_one(self, x: Mapping[Any, Any], weight: float, time: float) -> None:
        """Learn `x`, adding its unknown features. `time` is NaN if the record has no event time."""
        try:
            record = self._pack_record(x, list(map(self.feature_indices.__getitem__, x)))
        except KeyError:
            self.predict_one(x)  # validates `x`, because an invalid record must not add features
            self._add_features([name for name in x if name not in self.feature_indices])
            record = self._pack_record(x, list(map(self.feature_indices.__getitem__, x)))
        has_decay = self.settings.half_life != math.inf
        decay_weight = float(self._compute_decay_weights(1, time)[0]) if has_decay else self.forward_decay_weight
        self._assign_and_update(record, weight * decay_weight, x)
        self.record_count += 1
        if self.record_count <= self.warm_up_size:
            self._buffer_warm_up_records([record], [weight * decay_weight])
        if decay_weight != self.forward_decay_weight or time == time:
            self._advance_clock(decay_weight, time)

    def _pack_record(self, x: Mapping[Any, Any], indices: list[Any]) -> bytes:
        try:
            return _get_pack_function(len(indices))(*indices, *x.values())
        except struct.error, OverflowError:
            raise self._build_input_error(x) from None

    def _assign_and_update(self, record: bytes, weight: float, x: Mapping[Any, Any]) -> int:
        """Add `record`, the packed form of `x`, to its nearest center and return the id. A `weight` of 0 adds none."""
        label = self._learn_record(record, weight, self.is_spherical)
        if label == INVALID_LABEL:
            raise self._build_input_error(x)
        return label

    def _build_input_error(self, x: Mapping[Any, Any]) -> InputError:
        """Return the error for the first invalid value of `x`, or for a zero vector if all values are valid."""
        for name, value in x.items():
            if not (isinstance(value, int | float | np.number) and -MAX_MAGNITUDE <= value <= MAX_MAGNITUDE):
                return InputError(f"feature {name!r} is {value!r:.60}; in a sparse record it must be a finite number")
        return build_zero_vector_error()

    def _read_points(self, X: Any, weights: Any) -> SparsePoints:
        points = SparsePoints.from_matrix(X, weights, self.is_spherical)
        if self.feature_indices and points.feature_count != len(self.feature_indices):
            raise InputError(f"expected {len(self.feature_indices)} features, not a matrix of shape {X.shape}")
        return points

    def predict_many(self, X: Any) -> ndarray:
        """Return the id of the nearest cluster for each row of the sparse matrix `X`."""
        points = self._read_points(X, None)
        ids = np.array(self.ids or [0], np.int32)
        centers = self.centers if self.ids else np.zeros((1, 0))
        return ids[points.build_clustering(centers).labels]

    def learn_many(self, X: Any, weights: Any, times: ndarray) -> None:
        """Learn the rows of the sparse matrix `X` in order. `times` has one value per row, or is empty."""
        points = self._read_points(X, weights)
        if len(points) and not self.feature_indices:
            self._add_features(list(range(points.feature_count)))
        start = 0
        while start < len(points):
            # A block ends at the next batch fit, or before the forward decay weight reaches its maximum.
            is_warming_up = self.record_count < self.warm_up_size
            max_block_size = self._next_fit_size - self.record_count if is_warming_up else len(points)
            decay_weights = self._compute_decay_weights(
                min(max_block_size, len(points) - start), times[start:] if len(times) else math.nan
            )
            stop = start + max(1, int(decay_weights.searchsorted(_MAX_FORWARD_DECAY_WEIGHT)))
            block_weights = points.weights[start:stop] * decay_weights[: stop - start]
            rows = sparse.CsrRows(points.rows.indptr[start : stop + 1], points.rows.indices, points.rows.values)
            sparse.learn_rows(rows, block_weights, self.state, self.is_spherical, np.empty(stop - start, np.int32))
            self.record_count += stop - start
            if self.record_count <= self.warm_up_size:
                spans = map(slice, rows.indptr[:-1].tolist(), rows.indptr[1:].tolist(), strict=True)
                records = [np.append(rows.indices[span], rows.values[span]).tobytes() for span in spans]
                self._buffer_warm_up_records(records, block_weights.tolist())
            self._advance_clock(decay_weights[stop - start - 1], np.fmax.reduce(times[start:stop], initial=math.nan))
            start = stop

    def _compute_decay_weights(self, record_count: int, times: Any) -> ndarray:
        """Return the forward decay weights of the next `record_count` records, given an array or a scalar `times`.

        Until an event time has been given, each record advances time by 1.
        """
        times = np.broadcast_to(times, record_count) if np.ndim(times) == 0 else times[:record_count]
        if np.isnan(times).all():
            elapsed_times = np.arange(1.0, record_count + 1) * math.isnan(self.clock)
        else:
            clocks = np.fmax.accumulate(np.append(self.clock, times))
            elapsed_times = np.nan_to_num(clocks[1:] - clocks[np.isnan(clocks).argmin()])
        decay_weights: ndarray = self.forward_decay_weight * 2 ** np.minimum(
            elapsed_times / self.settings.half_life, 200
        )
        return decay_weights

    def _advance_clock(self, decay_weight: float, time: float) -> None:
        """Store `time` and `decay_weight`, and rescale the state if `decay_weight` has reached its maximum."""
        self.clock = float(np.fmax(self.clock, time))
        self.forward_decay_weight = float(decay_weight)
        if decay_weight >= _MAX_FORWARD_DECAY_WEIGHT:
            sums, weights, squared_norms, _ = self.state
            # A cluster whose weight underflowed to zero would lose its center.
            min_scales = np.divide(1e-100, weights, out=np.ones_like(weights), where=weights > 0)
            scales = np.maximum(1 / decay_weight, min_scales)
            self.set_state(sums * scales, weights * scales, squared_norms * scales**2)
            self.warm_up_weights = [weight / decay_weight for weight in self.warm_up_weights]
            self.forward_decay_weight = 1.0

    def _add_features(self, names: list[Hashable]) -> None:
        feature_count = len(self.feature_indices) + len(names)
        batch.check_center_size(self.settings.n_clusters, feature_count)
        self.feature_indices |= zip(names, range(len(self.feature_indices), feature_count), strict=True)
        sums, weights, squared_norms, _ = self.state
        if feature_count > len(sums):
            added_capacity = max(feature_count - len(sums), len(sums) // 2)
            self.set_state(np.pad(sums, [(0, added_capacity), (0, 0)]), weights, squared_norms)

    @property
    def _next_fit_size(self) -> int:
        """The record count at which the warm-up records are next clustered in batch."""
        return 1 << self.record_count.bit_length()

    def _buffer_warm_up_records(self, records: list[bytes], weights: list[float]) -> None:
        """Buffer `records`, which are already counted, and run a batch fit if the count is a power of two."""
        self.warm_up_records += records
        self.warm_up_weights += weights
        if self.record_count & (self.record_count - 1) == 0 and any(self.warm_up_weights):
            self._fit_warm_up_records()
        if self.record_count == self.warm_up_size:
            self.warm_up_records = []
            self.warm_up_weights = []

    def _fit_warm_up_records(self) -> None:
        """Replace the state by the result of Lloyd's algorithm on the buffered records."""
        import scipy.sparse

        k = self.settings.n_clusters
        indices, values = np.hstack([np.frombuffer(record).reshape(2, -1) for record in self.warm_up_records])
        offsets = np.cumsum([0, *(len(record) // 16 for record in self.warm_up_records)])
        matrix = scipy.sparse.csr_matrix(
            (values, indices.astype(np.int32), offsets), (self.record_count, len(self.feature_indices))
        )
        points = SparsePoints.from_matrix(matrix, self.warm_up_weights, self.is_spherical)
        rng = np.random.default_rng([self.settings.entropy, self.record_count])
        best = batch.run_lloyd(points, batch.init_centers(points, k, rng), _MAX_LLOYD_ITERATIONS)
        if len(self.ids) == k:
            current = batch.run_lloyd(points, self.centers, _MAX_LLOYD_ITERATIONS)
            best = best if best.inertia < _MAX_REINITIALIZATION_ERROR_RATIO * current.inertia else current
        labels = best.labels
        sums = np.zeros_like(self.state.sums)
        sparse.update_sums(points.rows, points.weights, np.full(len(labels), -1, np.int32), labels, sums)
        self.set_state(sums, np.bincount(labels, points.weights, k), np.einsum("jc,jc->c", sums, sums))
