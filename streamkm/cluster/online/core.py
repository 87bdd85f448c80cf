"""The base class of `SGDKMeans`, `MiniBatchKMeans` and `ISODATA`."""

import inspect
import math
from collections.abc import Hashable, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy import ndarray
from river import base

from streamkm.cluster.batch.points import (
    build_zero_vector_error,
    check_count,
    compute_row_norms,
    is_cosine,
    normalize_rows,
)
from streamkm.cluster.batch.sparse import SparsePoints, is_sparse
from streamkm.cluster.online.display import render_clusters_html
from streamkm.cluster.online.learner import Learner, LearnerSettings
from streamkm.cluster.online.model import SerializableModel
from streamkm.cluster.online.sparse import SparseLearner
from streamkm.errors import InputError
from streamkm.kernels.distance import INVALID_LABEL
from streamkm.kernels.nearest import assign_labels
from streamkm.schema.features import Features, to_frame, validate_times, validate_weights, wrap_like_input
from streamkm.schema.records import NOT_GIVEN

if TYPE_CHECKING:
    from streamkm.checkpoint.stored import Snapshot

#: The maximum number of records in a step, for the estimators that have no `batch_size` parameter.
DEFAULT_MAX_STEP_SIZE = 1024

_NUMBER_TYPES = float, int
#: A dense model converts a sparse matrix to dense chunks of about this many values.
_DENSE_CHUNK_VALUE_COUNT = 1 << 22


def derive_entropy(seed: int | None) -> int:
    """Return the integer that seeds a model's generators: derived from `seed`, or random if `seed` is None."""
    return int(np.random.SeedSequence(seed).generate_state(1)[0])


class OnlineKMeans(SerializableModel, base.Clusterer):
    """Validates user input and converts it to matrices, which a `Learner` or a `SparseLearner` learns."""

    #: Whether a center is updated after each record, instead of at the end of each step.
    _is_sequential: ClassVar[bool] = False
    #: Whether the model switches to a `SparseLearner` if its first input is a sparse matrix.
    _supports_sparse: ClassVar[bool] = True
    _restored_attributes = "_features", "_learner", "_sparse_learner", "_is_cosine", "_has_fast_path"

    def __init__(
        self,
        n_clusters: int,
        half_life: float | timedelta | None,
        seed: int | None,
        auto_reseed: bool,
        max_step_size: int,
        metric: str,
        sparse: bool = False,
    ) -> None:
        check_count(n_clusters, "n_clusters")
        check_count(max_step_size, "batch_size")
        if seed is not None:
            check_count(seed, "seed", 0)
        self.n_clusters = n_clusters
        self.half_life = half_life
        self.seed = seed
        self.auto_reseed = auto_reseed
        self.metric = metric
        self._is_cosine = is_cosine(metric)
        settings = LearnerSettings(
            n_clusters,
            _parse_half_life(half_life),
            self._is_sequential,
            max_step_size,
            auto_reseed,
            derive_entropy(seed),
        )
        self._features = Features()
        self._learner = self._build_learner(settings)
        self._set_sparse_learner(SparseLearner(settings, self._is_cosine) if sparse else None)

    def _set_sparse_learner(self, learner: SparseLearner | None) -> None:
        #: If not None, it holds the whole learned state, and `_learner` stays untrained.
        self._sparse_learner = learner
        #: Whether a record can be passed to the dense kernel without normalization.
        self._has_fast_path = learner is None and not self._is_cosine

    def _build_learner(self, settings: LearnerSettings) -> Learner:
        return Learner(settings)

    def __setattr__(self, name: str, value: Any) -> None:
        is_frozen = name[0] != "_" and "_learner" in vars(self) and name in inspect.signature(type(self)).parameters
        if is_frozen and getattr(self, name, value) != value:
            raise AttributeError(
                f"{name} cannot change after construction; use clone({{{name!r}: {value!r}}}) to create a new model"
            )
        super().__setattr__(name, value)

    def learn_one(self, x: Mapping[Any, Any], w: float = 1.0, t: Any = None) -> None:
        """Update the model with one record.

        Parameters
        ----------
        x
            Feature values by name. An absent key, None or NaN is a missing value; in a sparse model an absent key is
            zero. An unknown key becomes a new feature.
        w
            The sample weight, finite and non-negative.
        t
            The event time, as a number or a date. Once it is given, `half_life` is measured in the unit of `t`.
            Dates are converted to seconds.

        Examples
        --------
        >>> from streamkm import SGDKMeans
        >>> model = SGDKMeans(n_clusters=1)
        >>> model.learn_one({"amount": 10})
        >>> model.learn_one({"amount": 50}, w=3)
        >>> model.centers
        {0: {'amount': 40.0}}
        """
        learner = self._learner
        if (
            learner.is_initialized
            and self._has_fast_path
            and isinstance(w, _NUMBER_TYPES)
            and (t is None or isinstance(t, _NUMBER_TYPES))
        ):
            record = self._features.try_pack(x)
            try:
                status = (
                    learner.state.learn_record(record, w, math.nan if t is None else t) if record else INVALID_LABEL
                )
            except TypeError, OverflowError:  # `w` or `t` overflows a float; the general path raises the InputError
                status = INVALID_LABEL
            if status != INVALID_LABEL:
                if status:
                    learner.close_step()
                return
        if self._sparse_learner is None:
            self._learn_rows(*self._features.read_record(x), w, t)
        else:
            weight = w if w == 1 else validate_weights(w, 1)[0]
            self._sparse_learner.learn_one(
                _convert_to_dict(x), float(weight), math.nan if t is None else validate_times(t, 1)[0]
            )

    def learn_many(self, X: Any, w: Any = None, t: Any = None) -> None:
        """Update the model with a batch of records. The result equals that of calling `learn_one` on each row.

        Parameters
        ----------
        X
            An array, a data frame or a sparse matrix, with one row per record. The columns of a frame are matched by
            name, and those of an array are in the order of `features`.
        w
            One sample weight per row, or one for all rows. The default is 1.
        t
            One event time per row, or one for all rows. See `learn_one`.

        Examples
        --------
        >>> from streamkm import SGDKMeans
        >>> model = SGDKMeans(n_clusters=2)
        >>> model.learn_many([[0], [100], [4]], w=[1, 1, 3])
        >>> model.cluster_centers_.tolist()
        [[3.0], [100.0]]
        """
        if is_sparse(X) and self._sparse_learner is None and not self.n_records and self._supports_sparse:
            self._set_sparse_learner(SparseLearner(self._learner.settings, self._is_cosine))
        if self._sparse_learner is not None:
            X = _convert_to_sparse(X)
            self._sparse_learner.learn_many(X, w, NOT_GIVEN if t is None else validate_times(t, X.shape[0]))
        elif is_sparse(X):
            self._learn_sparse_as_dense(X, w, t)
        else:
            self._learn_rows(*self._features.read(X, widen=True), w, t)

    def _learn_sparse_as_dense(self, X: Any, w: Any, t: Any) -> None:
        points = SparsePoints.from_matrix(X, w, self._is_cosine)
        times = None if t is None else validate_times(t, len(points))
        chunk_row_count = 1 + _DENSE_CHUNK_VALUE_COUNT // max(1, points.feature_count)
        for start in range(0, len(points), chunk_row_count):
            rows = slice(start, start + chunk_row_count)
            self.learn_many(points.matrix[rows].toarray(), points.weights[rows], None if times is None else times[rows])

    def _learn_rows(self, rows: ndarray, features: Features, w: Any, t: Any) -> None:
        weights = NOT_GIVEN if w is None else validate_weights(w, len(rows))
        times = NOT_GIVEN if t is None else validate_times(t, len(rows))
        features.validate_range(rows)
        if rows.size:
            rows = normalize_rows(rows) if self._is_cosine else rows
            self._features = features
            self._learner.learn(rows, weights, times)

    def predict_one(self, x: Mapping[Any, Any]) -> int:
        """Return the id of the cluster nearest to one record, or 0 if the model is untrained.

        Parameters
        ----------
        x
            Feature values by name. Missing values and unknown keys do not contribute to the distance.

        Examples
        --------
        >>> from streamkm import SGDKMeans
        >>> model = SGDKMeans(n_clusters=2)
        >>> model.learn_one({"amount": 1, "age": 20})
        >>> model.learn_one({"amount": 100, "age": 60})
        >>> model.predict_one({"amount": 90})
        1
        """
        if self._sparse_learner is not None:
            return self._sparse_learner.predict_one(_convert_to_dict(x))
        state = self._learner.state
        record = self._features.pack(x)
        if self._is_cosine:
            return int(self.predict_many(np.frombuffer(record).reshape(1, -1).copy())[0]) if state.ids else 0
        label = state.predict_record(record)
        if label == INVALID_LABEL:
            self._features.validate_range(np.frombuffer(record).reshape(1, -1))
        return state.ids[label] if state.ids else 0

    def predict_many(self, X: Any) -> Any:
        """Return the id of the nearest cluster for each row: a series for a data frame, and otherwise an array.

        Parameters
        ----------
        X
            An array, a data frame or a sparse matrix, with one row per record.

        Examples
        --------
        >>> from streamkm import SGDKMeans
        >>> model = SGDKMeans(n_clusters=2)
        >>> model.learn_many([[0, 0], [10, 10]])
        >>> model.predict_many([[9, 8], [1, 2]]).tolist()
        [1, 0]
        """
        state = self._learner.state
        if self._sparse_learner is not None:
            return self._sparse_learner.predict_many(_convert_to_sparse(X))
        if is_sparse(X) and state.ids and X.shape[1:] == (len(self.features),):
            return state.get_cluster_ids(
                SparsePoints.from_matrix(X, None, self._is_cosine).build_clustering(self._dense_centers).labels
            )
        rows = self._features.read(X)[0]
        if self._is_cosine and state.ids and not (norms := compute_row_norms(rows)).all():
            raise build_zero_vector_error(int(norms.argmin()) if len(rows) > 1 else None)
        # Cosine centers have unit norm, so the nearest one does not depend on the row's norm.
        labels = assign_labels(rows, self._dense_centers) if state.ids else np.zeros(len(rows), np.int32)
        if len(labels) and labels[labels.argmin()] == INVALID_LABEL:
            self._features.validate_range(rows)
        return wrap_like_input(X, state.get_cluster_ids(labels), "cluster")

    @property
    def _dense_centers(self) -> ndarray:
        """The centers of `_learner`, normalized to unit norm if the metric is cosine."""
        centers = self._learner.state.centers
        if not (self._is_cosine and centers.size):
            return centers
        norms = compute_row_norms(centers)[:, None]
        unit_centers: ndarray = centers / np.where(norms > 0, norms, 1.0)
        return unit_centers

    def reseed(self) -> bool:
        """Run global k-means on the coreset of all learned records, including those of the open step.

        The new centers replace the current ones only if their error is lower, and each inherits the id of the nearest
        current center. A sparse model has no coreset and is left unchanged.

        Returns
        -------
        bool
            Whether the centers were replaced.

        Examples
        --------
        >>> from streamkm import SGDKMeans
        >>> model = SGDKMeans(n_clusters=3, auto_reseed=False)
        >>> model.learn_many([[0], [1], [2]] * 50 + [[100], [200]] * 50)
        >>> model.reseed()
        True
        >>> sorted(model.cluster_centers_.round().ravel().tolist())
        [1.0, 100.0, 200.0]
        """
        return self._sparse_learner is None and self._learner.reseed(from_scratch=True)

    @property
    def features(self) -> tuple[Hashable, ...]:
        """Feature names in order of first appearance. The columns of an array are named 0, 1, 2 and so on."""
        return self._features.names if self._sparse_learner is None else tuple(self._sparse_learner.feature_indices)

    @property
    def n_records(self) -> int:
        """The number of records learned."""
        return self._learner.record_count if self._sparse_learner is None else self._sparse_learner.record_count

    @property
    def cluster_ids(self) -> list[int]:
        """The ids of the current clusters, in ascending order."""
        return list(self._learner.state.ids) if self._sparse_learner is None else self._sparse_learner.ids

    @property
    def cluster_centers_(self) -> ndarray:
        """The centers, with rows in the order of `cluster_ids` and columns in the order of `features`.

        A feature that has been missing in every record is NaN.
        """
        if self._sparse_learner is not None:
            return self._sparse_learner.centers
        return np.where(self._learner.is_feature_unseen, np.nan, self._dense_centers)

    @property
    def cluster_weights_(self) -> ndarray:
        """The total weight of each cluster's records, decayed by `half_life`."""
        if self._sparse_learner is not None:
            return (
                self._sparse_learner.state.weights[self._sparse_learner.ids] / self._sparse_learner.forward_decay_weight
            )
        state = self._learner.state
        return state.weights / state.counters["forward_decay_weight"]

    @property
    def centers(self) -> dict[int, dict[Any, float]]:
        """The centers as `{cluster id: {feature: value}}`, without the features that are NaN."""
        return {
            cluster_id: {name: value for name, value in zip(self.features, center, strict=True) if value == value}
            for cluster_id, center in zip(self.cluster_ids, self.cluster_centers_.tolist(), strict=True)
        }

    @property
    def events(self) -> list[dict[str, Any]]:
        """The latest 1,000 "reseed", "split", "merge" and "drop" events, oldest first."""
        return list(self._learner.events.recent_events)

    def _build_snapshot(self) -> Snapshot:
        from streamkm.checkpoint.clusterers import build_clusterer_snapshot

        return build_clusterer_snapshot(self)

    def _restore_snapshot(self, snapshot: Snapshot) -> None:
        from streamkm.checkpoint.clusterers import restore_clusterer

        restore_clusterer(self, snapshot)

    def _repr_html_(self) -> str:
        return render_clusters_html(type(self).__name__, self.n_records, self.centers, self.cluster_weights_)


def _parse_half_life(half_life: float | timedelta | None) -> float:
    """Return `half_life` as a float: seconds for a timedelta, and infinity for None."""
    value = half_life.total_seconds() if isinstance(half_life, timedelta) else half_life
    if not (value is None or (isinstance(value, int | float | np.number) and value > 0)):
        raise InputError(f"half_life must be a positive number, a timedelta or None, not {half_life!r}")
    return float(value or math.inf)


def _convert_to_dict(x: Any) -> Mapping[Any, Any]:
    if type(x) is not dict and not hasattr(x, "keys"):
        raise InputError(f"a record must be a dict of features, not {type(x).__name__}")
    return x if type(x) is dict else dict(x)


def _convert_to_sparse(X: Any) -> Any:
    if is_sparse(X):
        return X
    if to_frame(X) is not None:
        raise InputError("X is a data frame, but a sparse model accepts only dicts, arrays and sparse matrices")
    import scipy.sparse

    return scipy.sparse.csr_matrix(np.asarray(X, float))


def build_untrained_learner(template: OnlineKMeans) -> Learner:
    """Return a new learner with the settings of `template` and none of its learned state."""
    return template._build_learner(template._learner.settings)
