"""The life cycle of k-means on a stream: warm-up, learning steps, rescaling and drift tests."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, Self

import numpy as np
from numpy import ndarray

from streamkm.cluster.batch.lloyd import Clustering, run_lloyd
from streamkm.cluster.batch.local_search import TRIAL_ITERATIONS, run_swap_search
from streamkm.cluster.batch.points import Points
from streamkm.cluster.batch.seeding import init_kmeans_plus_plus
from streamkm.cluster.online.core import OnlineKMeans, build_untrained_learner, derive_entropy
from streamkm.cluster.online.coreset import Coreset
from streamkm.cluster.online.events import EventLog
from streamkm.cluster.online.learner import Learner, compute_step_size
from streamkm.cluster.stream.category_counts import count_categories
from streamkm.cluster.stream.centroids import CentroidModel
from streamkm.cluster.stream.drift import DriftMonitor, DriftStatistics, describe_drift
from streamkm.cluster.stream.recent import CAPACITY, RecentRecords, select_category_names
from streamkm.cluster.stream.scaled_kmeans import ScaledKMeans
from streamkm.cluster.stream.scaling import apply_scaling, fit_scaling, scale_jointly
from streamkm.kernels.scaling import Scaling
from streamkm.schema.feature_mapping import NEW, FeatureMapping
from streamkm.schema.records import NOT_GIVEN, Records
from streamkm.schema.vector_fields import MAX_EXPANDED_LENGTH, get_coordinate_names, get_vector_lengths

#: Fewer records give no usable scaling.
FIRST_FIT_RECORD_COUNT = 16
#: The warm-up lasts this many records, or this many for each centroid if that is more.
MIN_WARM_UP_RECORD_COUNT = 512
_WARM_UP_RECORDS_PER_CENTROID = 4
#: Longer steps are faster, and follow the stream later.
MAX_STEP_SIZE = CAPACITY // 2
#: The most records between two checks of the scaling, unless there is drift.
_RESCALE_INTERVAL = 64 * MAX_STEP_SIZE
#: Drift triggers a re-seed, so scheduled ones can be this many times rarer than in an estimator.
_REVIEW_INTERVAL_FACTOR = 3
#: With fewer rows than this for each centroid, a swap search only fits noise.
_MIN_ROWS_PER_CENTROID_FOR_SWAPS = 5


def convert_to_points(z: ndarray) -> Points:
    """Return scaled rows for the batch algorithms, with the median where a value is missing."""
    return Points(np.nan_to_num(z), np.ones(len(z)))


def fit_centroids(points: Points, k: int, rng: np.random.Generator) -> Clustering:
    """Run k-means++, a few Lloyd iterations and a short swap search."""
    max_no_improvement = 2 if len(points) >= _MIN_ROWS_PER_CENTROID_FOR_SWAPS * k else 0
    points, order = points.reorder_columns()
    fit = run_lloyd(points, init_kmeans_plus_plus(points, k, rng), TRIAL_ITERATIONS)
    fit = run_swap_search(points, fit, rng, max_no_improvement)
    return replace(fit, centers=fit.centers.take(order.argsort(), axis=1))


def build_stream_learner(clusterer: OnlineKMeans) -> Learner:
    """Return an untrained learner with the settings of `clusterer`."""
    learner = build_untrained_learner(clusterer)
    learner.review_interval_factor *= _REVIEW_INTERVAL_FACTOR
    return learner


@dataclass
class StreamKMeans:
    """k-means in robustly scaled coordinates.

    During the warm-up, a provisional model is fitted each time the record count doubles. After it, records are
    assigned with the centroids of the last complete step, and learned when their own step is complete.
    """

    clusterer: OnlineKMeans
    """An untrained estimator, which gives the learner's settings."""
    seed: int | None
    entropy: int
    """The seed as a number, also if `seed` is None."""
    features: tuple[Hashable, ...]
    categorical_count: int
    """The number of categorical features, which come first in `features`."""
    recent: RecentRecords
    events: EventLog = field(default_factory=EventLog)
    is_timed: bool = False
    """Whether the half-life is in event time."""
    external_count: int = 0
    """The records that are not counted in `recent`, such as those that Spark executors have summed."""
    kmeans: ScaledKMeans | None = None
    drift_monitor: DriftMonitor | None = None
    """None during the warm-up."""
    step_start: int = 0
    """The number of the first record of the open step."""

    def __post_init__(self) -> None:
        self.centroids: CentroidModel | None = None
        if self.kmeans is not None:
            self._publish()

    @classmethod
    def create(cls, clusterer: OnlineKMeans, seed: int | None, categorical: Sequence[Hashable]) -> Self:
        count = len(categorical)
        return cls(clusterer, seed, derive_entropy(seed), tuple(categorical), count, RecentRecords.empty(count))

    @property
    def record_count(self) -> int:
        return self.recent.count + self.external_count

    @property
    def is_ready(self) -> bool:
        """Whether the warm-up is over."""
        return self.drift_monitor is not None

    @property
    def warm_up_count(self) -> int:
        """The length of the warm-up: a power of two."""
        for_centroids = 1 << (_WARM_UP_RECORDS_PER_CENTROID * self.clusterer.n_clusters - 1).bit_length()
        return min(CAPACITY, max(MIN_WARM_UP_RECORD_COUNT, for_centroids))

    @property
    def remaining_capacity(self) -> int:
        """The number of records that may be appended to `recent` before `advance` must be called."""
        count = self.recent.count
        if not self.is_ready:
            return max(FIRST_FIT_RECORD_COUNT, 1 << count.bit_length()) - count
        size = min(MAX_STEP_SIZE, compute_step_size(self.step_start))
        return (self.step_start // size + 1) * size - count

    def enable_event_time(self) -> None:
        """Count the half-life in event time, if it is a duration."""
        self.is_timed |= isinstance(self.clusterer.half_life, timedelta)

    def get_category_names(self) -> dict[float, str]:
        """Return the text of each category that is counted or recent."""
        return {**({} if self.kmeans is None else self.kmeans.category_names), **self.recent.category_names}

    def emit_event(self, event_type: str, clusters: list[int], **details: Any) -> None:
        self.events.emit_event(event_type, self.record_count, clusters, **details)

    def advance(self, learn: bool = True) -> None:
        """Fit or learn, once `remaining_capacity` records have been appended. Without `learn`, only test for drift."""
        if self.is_ready:
            self.close_step(learn)
        else:
            self.fit_recent()

    def fit_recent(self) -> None:
        """Fit on all records of the warm-up so far."""
        count = self.recent.count
        self.fit(self.recent.raw[:count], self.recent.category_names, is_final=count >= self.warm_up_count)

    def fit(self, raw: ndarray, category_names: dict[float, str], is_final: bool = True) -> None:
        """Replace the centroids by a batch fit on `raw`. Cluster ids go to the nearest new centroids."""
        rng = np.random.default_rng([self.entropy, self.recent.count])
        raw = self.select_training_rows(raw, rng)
        counts = count_categories(raw[:, : self.categorical_count])
        scaling = self._scale_vectors(fit_scaling(raw, np.ones(len(raw), bool), counts), raw, None)
        z = self._scale(raw, scaling)
        centers = self._fit_centers(convert_to_points(z), rng)
        learner = build_stream_learner(self.clusterer)
        if self.kmeans is not None:
            self._set_scaling(scaling)
            learner.state = self.kmeans.learner.state
        learner.reset_from_coreset(Coreset.from_rows(z, np.ones(len(z))), len(z), centers)
        names = select_category_names(scaling.category_keys, category_names)
        self.kmeans = ScaledKMeans(learner, scaling, counts, names, np.zeros(len(learner.state.ids)))
        self.step_start = self.recent.count
        if is_final:
            self._restart_drift_monitor(self.kmeans.build_model(self.features, self.record_count, True))
        self._publish()

    def close_step(self, learn: bool = True) -> None:
        """Test the open step for drift, and learn it."""
        recent = self.recent
        if self.step_start == recent.count:
            return
        rows = recent.get_rows_since(self.step_start)
        self.step_start = recent.count
        z = self._scale(recent.raw[rows], self._get_kmeans().scaling)
        has_drifted = self._test_for_drift(rows, z)
        has_new_feature = False
        if learn:
            self._learn_step(rows, z, has_drifted)
            has_new_feature = self._rescale_if_due(rows, has_drifted)
        if has_drifted or has_new_feature:
            self._restart_drift_monitor(self._get_centroids())
        if self.categorical_count:
            codes = recent.raw[:, : self.categorical_count]
            recent.category_names = select_category_names(codes, recent.category_names)

    def reseed(self) -> bool:
        """Search for better centroids now. Return whether any were found."""
        if not self.is_ready:
            return False
        self.close_step()  # its labels are valid only for the current centroids
        is_changed = self._get_kmeans().learner.reseed(from_scratch=True)
        self._finish_update()
        return is_changed

    def learn_means(self, means: ndarray, counts: ndarray, record_count: int) -> None:
        """Learn `record_count` records that were assigned elsewhere, from the scaled means of groups of them."""
        if self.is_ready:
            self.close_step()
            self._get_kmeans().learner.learn_means(means, counts)
            self._finish_update()
            self.external_count += record_count

    def replace_centers(self, centers: ndarray) -> None:
        """Move the centroids to `centers`, which are in scaled units."""
        state = self._get_kmeans().learner.state
        state.replace_centers(centers, state.ids)
        self._finish_update()

    def extend_features(self, features: Sequence[Hashable]) -> None:
        """Use `features`, which are the current ones followed by new numeric ones."""
        count = len(features) - len(self.features)
        if count:
            self.features = tuple(features)
            self.recent.raw = np.pad(self.recent.raw, [(0, 0), (0, count)], constant_values=np.nan)
            if self.kmeans is not None:
                self.kmeans.append_features(count)
                self._publish()

    def can_extend_to(self, target: StreamKMeans) -> bool:
        """Return whether the features of `target` are the current ones, followed by any new numeric ones."""
        is_prefix = target.features[: len(self.features)] == self.features
        return is_prefix and target.categorical_count == self.categorical_count

    def map_features_to(self, target: StreamKMeans) -> FeatureMapping:
        return FeatureMapping.from_features(
            self.features, self.categorical_count, target.features, target.categorical_count
        )

    def get_recent_records_for(self, target: StreamKMeans) -> Records | None:
        """Return the recent records with the features of `target`, or None if they lack too many to be learned."""
        mapping = self.map_features_to(target)
        if NEW in mapping.categorical or (mapping.sources == NEW).all():
            return None
        rows = self.recent.get_latest_rows()
        return Records(mapping.reindex_rows(self.recent.raw[rows]), self.recent.times[rows], self.recent.category_names)

    def continue_from(self, previous: StreamKMeans) -> None:
        """Take over the record count and the event log of a model with other features."""
        self.external_count = previous.record_count - self.recent.count
        self.events = previous.events
        self.emit_event("reseed", [] if self.centroids is None else self.centroids.ids.tolist())

    def select_training_rows(self, raw: ndarray, rng: np.random.Generator) -> ndarray:
        """Return the rows of `raw` that a batch fit uses."""
        return raw

    def _fit_centers(self, points: Points, rng: np.random.Generator) -> ndarray:
        # Which centroids a seed gives depends on the draws that this fit on half of the rows takes from `rng`.
        fit_centroids(convert_to_points(points.rows[::2]), self.clusterer.n_clusters, rng)
        return fit_centroids(points, self.clusterer.n_clusters, rng).centers

    def _get_learned_mask(self, rows: slice) -> ndarray:
        """Return whether each of some rows of `recent` is learned."""
        return np.ones(rows.stop - rows.start, bool)

    def _get_scaling_mask(self) -> ndarray:
        """Return whether each row of `recent` counts in a rescaling."""
        return np.arange(CAPACITY) < self.recent.count

    def _get_drift_rows(self) -> ndarray:
        """Return the rows of `recent` as the drift test sees them."""
        return self.recent.raw

    def _scale(self, raw: ndarray, scaling: Scaling) -> ndarray:
        """Return rows as the learner sees them."""
        return apply_scaling(raw, scaling)

    def _scale_vectors(self, scaling: Scaling, raw: ndarray, previous: Scaling | None) -> Scaling:
        """Give the coordinates of each long vector one scale."""
        numeric = self.features[self.categorical_count :]
        lengths = get_vector_lengths(numeric)
        is_cosine = self.clusterer.metric == "cosine"
        columns = [slice(None)] if is_cosine and not lengths else []
        for name, length in lengths.items():
            first = get_coordinate_names(name, 1)[0]
            if first in numeric and (is_cosine or length > MAX_EXPANDED_LENGTH):
                columns.append(slice(numeric.index(first), numeric.index(first) + length))
        return scale_jointly(scaling, raw, columns, previous)

    def _test_for_drift(self, rows: slice, z: ndarray) -> bool:
        monitor, centroids = self.drift_monitor, self._get_centroids()
        assert monitor is not None
        raw = self._get_drift_rows()
        if (
            self.categorical_count
            or raw is not self.recent.raw
            or not monitor.scaling.has_same_numeric_scaling(centroids.scaling)
        ):
            z = monitor.scale_rows(raw[rows])
        drift = monitor.update(z, raw)
        if drift is not None:
            self.emit_event("drift", **describe_drift(drift, monitor, centroids, raw))
        return drift is not None

    def _learn_step(self, rows: slice, z: ndarray, has_drifted: bool) -> None:
        """Learn one step. Rows that are not learned have weight 0, so that time passes for them too."""
        kmeans, recent = self._get_kmeans(), self.recent
        learner = kmeans.learner
        is_learned = self._get_learned_mask(rows)
        times = recent.times[rows].copy() if self.is_timed else NOT_GIVEN
        decay = learner.learn_step(z, is_learned.astype(float), times, recent.labels[rows].copy())
        kmeans.count_categories(recent.raw[rows], is_learned, decay, recent.category_names)
        if has_drifted and learner.settings.auto_reseed and not learner.reseed(from_scratch=False):
            learner.emit_event("reseed", self._get_centroids().ids.tolist(), changed=False)
        self._finish_update()

    def _rescale_if_due(self, rows: slice, has_drifted: bool) -> bool:
        """Update the scaling from the recent records. Return whether a feature got its first scale."""
        kmeans, recent = self._get_kmeans(), self.recent
        is_unscaled = np.isnan(kmeans.scaling.center)
        has_appeared = (is_unscaled & ~np.isnan(recent.raw[rows][-1, self.categorical_count :])).any()
        interval = min(_RESCALE_INTERVAL, 2 * compute_step_size(recent.count))
        if not (has_drifted or has_appeared or recent.count % interval == 0):
            return False
        mask = self._get_scaling_mask()
        if mask.sum() < self.warm_up_count / 2:
            return False
        scaling = fit_scaling(recent.raw, mask, kmeans.category_counts, kmeans.scaling)
        scaling = self._scale_vectors(scaling, recent.raw, kmeans.scaling)
        if not scaling.has_same_numeric_scaling(kmeans.scaling):
            self._set_scaling(scaling)
            self._publish()
        return bool(np.isnan(kmeans.scaling.center).sum() < is_unscaled.sum())

    def _set_scaling(self, scaling: Scaling) -> None:
        self._get_kmeans().set_scaling(scaling)

    def _finish_update(self) -> None:
        """Forward the learner's events, and publish its centroids."""
        kmeans, previous = self._get_kmeans(), self._get_centroids()
        for event in kmeans.learner.events.drain_events():
            self.events.add({**event, "records": self.record_count})
        kmeans.add_movement(previous.centers, previous.ids.tolist())
        self._publish()

    def _publish(self) -> None:
        self.centroids = self._get_kmeans().build_model(self.features, self.record_count, self.is_ready)

    def _restart_drift_monitor(self, centroids: CentroidModel) -> None:
        statistics = DriftStatistics() if self.drift_monitor is None else self.drift_monitor.statistics
        self.drift_monitor = DriftMonitor.from_centroids(centroids, statistics)

    def _get_kmeans(self) -> ScaledKMeans:
        assert self.kmeans is not None
        return self.kmeans

    def _get_centroids(self) -> CentroidModel:
        assert self.centroids is not None
        return self.centroids
