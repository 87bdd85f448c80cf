"""The centroids of normal traffic: `StreamKMeans` that leaves out alerts, and calibrates the distances to them."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy import ndarray

from streamkm.anomaly.config import PARAMETERS, Policy, build_settings
from streamkm.anomaly.results import ALERT, CENSORED, IN_SHIFT, LOCAL, POPULATION, RESULT
from streamkm.anomaly.scoring.calibration import CALIBRATOR, MIN_TAIL_COUNT, compute_surprisals, fit_calibrator
from streamkm.anomaly.scoring.distance_to_measure import (
    DISTANCE_LEVELS,
    INDEX_LANE,
    MIN_SQUARED_DISTANCE,
    PADDING_LANE,
    SHARE_LANE,
    TILE_SIZE,
    Population,
    compute_all_statistics,
    measure_rows,
)
from streamkm.anomaly.scoring.groups import Groups
from streamkm.anomaly.step import CALIBRATOR_COUNT
from streamkm.cluster.batch.global_kmeans import fit_global_kmeans
from streamkm.cluster.batch.points import Points, count_distinct_rows
from streamkm.cluster.stream.category_counts import count_categories
from streamkm.cluster.stream.centroids import PackedCentroids
from streamkm.cluster.stream.recent import CAPACITY
from streamkm.cluster.stream.scaling import (
    apply_scaling,
    build_scaling,
    compute_stretch,
    convert_scaling,
    fit_scaling,
    get_scaled_width,
)
from streamkm.cluster.stream.stream_kmeans import StreamKMeans, convert_to_points, fit_centroids
from streamkm.kernels.scaling import CATEGORY_COLUMN_COUNT, Scaling

#: Each distance to measure reaches for at least this many records.
_MIN_REACHED_COUNT = 2
#: The least range of a log distance. Without it, rounding would alert on constant data.
_MIN_RANGE = 0.02
_ZERO_LOG_DISTANCE = math.log(2 * MIN_SQUARED_DISTANCE) / 2
#: The sample that gives the levels if all distances are zero: one scaled unit is then a usual distance.
_UNIT_LOG_DISTANCES = (-0.5, 0.0, 0.5, 0.5)
#: The trial fit uses at most this many rows.
_MAX_TRIAL_ROW_COUNT = 8192
#: The bounds on the number of records from which the levels are estimated again.
_MIN_HISTORY_SIZE = 512
_MAX_HISTORY_SIZE = 8192


def pack_population(scaling: Scaling, centers: ndarray, shares: ndarray, count: float, levels: ndarray) -> Population:
    """Lay out centroids with these `shares` of `count` records for the kernels."""
    columns, order = PackedCentroids.from_centers(centers)
    lanes = np.zeros((3, columns.shape[1]), np.float32)
    lanes[SHARE_LANE, : len(centers)] = shares
    lanes[INDEX_LANE] = np.arange(columns.shape[1])
    lanes[PADDING_LANE, len(centers) :] = np.inf
    min_mass = _MIN_REACHED_COUNT / max(count, 1)
    levels["local_mass"] = min(0.99, max(PARAMETERS.population.local_mass, min_mass))
    levels["global_mass"] = min(0.99, max(PARAMETERS.population.global_mass, min_mass))
    return Population(scaling, columns, order, lanes, np.ascontiguousarray(centers), levels)


def measure(population: Population, raw: ndarray) -> tuple[ndarray, ndarray]:
    """Return a `RESULT` with the label and the distances of each row, and the scaled rows."""
    results = np.zeros(len(raw), RESULT)
    z = np.empty((len(raw), population.centers.shape[1]))
    squares = np.zeros((TILE_SIZE, population.columns.shape[1]), np.float32)
    measure_rows(np.require(raw, np.float64, ["C", "W"]), 0, len(raw), population, z, squares, results)
    return results, z


def _get_distances(results: ndarray) -> ndarray:
    return np.column_stack([results["local_distance"], results["global_distance"]])


def _sort_distances(log_distances: ndarray) -> ndarray:
    """Sort `log_distances`. Zero distances, as of a mostly constant feature, have no scale, and are omitted."""
    ordered = np.sort(log_distances)
    positive = ordered[ordered > _ZERO_LOG_DISTANCE]
    return positive if len(positive) >= MIN_TAIL_COUNT else np.array(_UNIT_LOG_DISTANCES)


def find_remote_rows(results: ndarray) -> ndarray:
    """Return whether each row is among a few whose global distances lie beyond a wide gap."""
    parameters = PARAMETERS.population
    distances = results["global_distance"]
    ordered = np.sort(distances[distances > _ZERO_LOG_DISTANCE])
    top = ordered[-1 - int(parameters.max_remote_share * len(ordered)) :]
    if len(top) < 2:
        return np.zeros(len(results), bool)
    # In an exponential tail, the spacing below the n largest values is about its scale over n.
    scale = (top[0] - np.median(ordered)) / np.log(0.5 / parameters.max_remote_share)
    chance_gaps = PARAMETERS.scoring.censoring_margin * scale / np.arange(len(top) - 1, 0, -1)
    wide = np.flatnonzero(np.diff(top) > np.maximum(np.log(parameters.remote_gap), chance_gaps))
    return distances > top[wide[0]] if len(wide) else np.zeros(len(results), bool)


def _get_quantile(ordered: ndarray, probability: float) -> float:
    return float(ordered[int(probability * (len(ordered) - 1))])


@dataclass
class PopulationModel(StreamKMeans):
    policy: Policy = field(default_factory=Policy)
    results: ndarray = field(default_factory=lambda: np.zeros(CAPACITY, RESULT))
    """One for each row of `recent`."""
    distances: ndarray = field(default_factory=lambda: np.empty((0, 2), np.float32))
    """The local and the global log distance of the latest records that were not censored."""
    levels: ndarray = field(default_factory=lambda: np.ones(1, DISTANCE_LEVELS))
    calibrators: ndarray = field(default_factory=lambda: np.zeros(CALIBRATOR_COUNT, CALIBRATOR))
    groups: Groups = field(default_factory=lambda: Groups.empty(0))
    is_masked: ndarray = field(default_factory=lambda: np.zeros(0, bool))
    """For each numeric feature, whether another scorer is responsible for it, so that the centroids ignore it."""
    is_sequential: bool = False
    """Whether the records belong to series, for which the drift test's assumption of independence fails."""

    def __post_init__(self) -> None:
        #: A batch fit uses global k-means, and gives centroids to remote rows that are enough for a segment.
        self.is_batch_fit = False
        #: The rows that the last fit omitted as remote.
        self.remote_rows = self.recent.raw[:0]
        self._pad_to_features()
        super().__post_init__()
        if self.kmeans is None:
            self._publish_placeholder()

    @property
    def numeric_count(self) -> int:
        return len(self.features) - self.categorical_count

    @property
    def scaling(self) -> Scaling:
        """The scaling of all features, masked or not."""
        return self.packed.scaling if self.kmeans is None else self.kmeans.scaling

    def fit_batch(self, raw: ndarray, category_names: dict[float, str]) -> None:
        """Fit by global k-means, which is slower and better than the fits of the warm-up."""
        self.is_batch_fit = True
        self.fit(raw, category_names)
        self.is_batch_fit = False

    def set_mask(self, is_masked: ndarray) -> None:
        if not np.array_equal(is_masked, self.is_masked):
            has_unmasked = (self.is_masked & ~is_masked).any()
            self.is_masked = is_masked
            if self.is_ready and has_unmasked:  # the centroids know nothing current of such a feature
                self.fit(self.recent.raw[self._get_scaling_mask()], self.recent.category_names)
            elif self.is_ready:
                self._publish()
                self.recalibrate()

    def get_baseline_mask(self, rows: slice) -> ndarray:
        """Return whether each of some rows of `recent` is neither censored, suppressed nor part of a shift."""
        results = self.results[rows]
        is_baseline: ndarray = (results["flags"] & (CENSORED | IN_SHIFT) == 0) & (results["suppression"] == 0)
        return is_baseline

    def recalibrate(self) -> None:
        """Calibrate on the recent records, as the current centroids measure them."""
        if self.kmeans is not None and self._get_scaling_mask().any():
            rows = self.recent.get_latest_rows()
            self._calibrate(
                _get_distances(measure(self.packed, self.recent.raw[rows[self._get_scaling_mask()[rows]]])[0])
            )

    def extend_features(self, features: Sequence[Hashable]) -> None:
        super().extend_features(features)
        if self.kmeans is None:
            self._pad_to_features()
            self._publish_placeholder()

    def _pad_to_features(self) -> None:
        self.is_masked = np.pad(self.is_masked, (0, self.numeric_count - len(self.is_masked)))
        extra_count = CATEGORY_COLUMN_COUNT * self.categorical_count + self.numeric_count - self.groups.centers.shape[1]
        if extra_count:
            centers = np.pad(self.groups.centers, [(0, 0), (0, extra_count)], constant_values=np.nan)
            self.groups = self.groups._replace(centers=centers)

    def _mask_scaling(self, scaling: Scaling) -> Scaling:
        if not self.is_masked.any():
            return scaling
        return scaling._replace(numeric=np.where(self.is_masked, np.nan, scaling.numeric))

    def select_training_rows(self, raw: ndarray, rng: np.random.Generator) -> ndarray:
        """Calibrate on a trial fit, again without its extreme rows if there are any, and return the normal rows."""
        surprisals, is_remote = self._run_trial(raw, np.ones(len(raw), bool), rng)
        self.remote_rows = raw[is_remote]
        is_extreme = is_remote | (surprisals > self.policy.threshold + PARAMETERS.scoring.censoring_margin)
        if is_extreme.any():
            surprisals = self._run_trial(raw, ~is_extreme, rng)[0]
        is_segment = is_remote & (self.is_batch_fit and is_remote.mean() > PARAMETERS.population.segment_share)
        normal: ndarray = raw[is_segment | (surprisals <= max(self.policy.threshold, np.median(surprisals)))]
        return normal

    def _run_trial(self, raw: ndarray, is_used: ndarray, rng: np.random.Generator) -> tuple[ndarray, ndarray]:
        """Cluster every other used row, and calibrate on the rest, since a fit is closer to its own rows.

        Return the population term of every row, and whether it is remote.
        """
        rows = raw[is_used]
        scaling = self._mask_scaling(fit_scaling(raw, is_used, count_categories(rows[:, : self.categorical_count])))
        stride = max(2, len(rows) // _MAX_TRIAL_ROW_COUNT)
        trial = fit_centroids(convert_to_points(apply_scaling(rows[::stride], scaling)), self.clusterer.n_clusters, rng)
        counts = np.bincount(trial.labels, minlength=len(trial.centers))
        results = measure(
            pack_population(scaling, trial.centers, counts / counts.sum(), len(trial.labels), self.levels), raw
        )[0]
        held_out = np.delete(results[is_used], np.s_[::stride]) if len(rows) > 1 else results
        self._calibrate(_get_distances(held_out[:: 1 + len(held_out) // int(PARAMETERS.scoring.memory)]))
        surprisals = np.empty(len(raw))
        compute_surprisals(
            self.calibrators, POPULATION, self._compute_statistics(_get_distances(results))[POPULATION], surprisals
        )
        return surprisals, find_remote_rows(results)

    def _calibrate(self, distances: ndarray) -> None:
        """Estimate the levels from `distances`, and fit the calibrators to the statistics that these then give."""
        self.distances = distances[-_MAX_HISTORY_SIZE:]
        self._update_levels(distances)
        settings = build_settings(self.policy)
        statistics = self._compute_statistics(distances)
        for term in POPULATION, LOCAL:
            fit_calibrator(
                self.calibrators,
                term,
                statistics[term],
                settings["population"]["tail"].copy(),
                settings["scoring"]["memory"][0],
            )

    def _compute_statistics(self, distances: ndarray) -> ndarray:
        statistics = np.empty((2, len(distances)))
        compute_all_statistics(np.ascontiguousarray(distances), self.levels, statistics)
        return statistics

    def _update_levels(self, distances: ndarray) -> None:
        """Standardize the log `distances`, and weigh the local one by how compact the clusters are."""
        parameters = PARAMETERS.population
        local, global_ = map(_sort_distances, distances.T)
        levels = self.levels[0]
        local_tail = _get_quantile(local, parameters.local_quantile)
        levels["local_median"] = _get_quantile(local, 0.5)
        levels["global_median"] = _get_quantile(global_, 0.5)
        local_range = levels["local_range"] = max(local_tail - levels["local_median"], _MIN_RANGE)
        global_tail = _get_quantile(global_, parameters.global_quantile)
        levels["global_range"] = max(global_tail - levels["global_median"], _MIN_RANGE)
        remoteness = np.exp(_get_quantile(global_, parameters.local_quantile) - local_tail) / 2 - 1
        segment_weight = min(parameters.max_segment_weight, max(0.0, remoteness))
        segment_weight /= 1 + (local_range / parameters.segment_range) ** 6
        levels["local_weight"] = (
            parameters.local_weight * (1 + segment_weight) / (1 + (local_range / parameters.diffuse_range) ** 3)
        )

    def _fit_centers(self, points: Points, rng: np.random.Generator) -> ndarray:
        if self.is_batch_fit:
            return fit_global_kmeans(points, count_distinct_rows(points, self.clusterer.n_clusters)).centers
        return fit_centroids(points, self.clusterer.n_clusters, rng).centers

    def _get_learned_mask(self, rows: slice) -> ndarray:
        results = self.results[rows]
        is_learned: ndarray = (results["flags"] & (ALERT | IN_SHIFT) == 0) & (results["suppression"] == 0)
        return is_learned

    def _get_scaling_mask(self) -> ndarray:
        return super()._get_scaling_mask() & (self.results["flags"] & (CENSORED | IN_SHIFT) == 0)

    def _get_drift_rows(self) -> ndarray:
        if not (self.is_sequential or self.is_masked.any()):
            return self.recent.raw
        return np.where(
            np.append([False] * self.categorical_count, self.is_masked | self.is_sequential), np.nan, self.recent.raw
        )

    def _scale(self, raw: ndarray, scaling: Scaling) -> ndarray:
        return apply_scaling(raw, self._mask_scaling(scaling))

    def _scale_vectors(self, scaling: Scaling, raw: ndarray, previous: Scaling | None) -> Scaling:
        return scaling  # a long vector is one feature here, its distance from its own clusters

    def _learn_step(self, rows: slice, z: ndarray, has_drifted: bool) -> None:
        self.recent.labels[rows] = self.results["label"][rows]
        super()._learn_step(rows, z, has_drifted)
        results = self.results[rows][self.get_baseline_mask(rows)]
        self.distances = np.concatenate([self.distances, _get_distances(results)])[-_MAX_HISTORY_SIZE:]
        count = self.recent.count
        is_due = has_drifted or (count.bit_count() == 1 and count <= 2 * _MAX_HISTORY_SIZE)
        if is_due and len(self.distances) >= _MIN_HISTORY_SIZE and not self._ends_in_shift(rows):
            self._calibrate(self.distances[-max(_MIN_HISTORY_SIZE, 3 * count // 4) :])

    def _rescale_if_due(self, rows: slice, has_drifted: bool) -> bool:
        if self._ends_in_shift(rows):
            return False
        scaling = self._get_kmeans().scaling
        has_new_feature = super()._rescale_if_due(rows, has_drifted)
        if not self._get_kmeans().scaling.has_same_numeric_scaling(scaling):
            self.recalibrate()
        return has_new_feature

    def _ends_in_shift(self, rows: slice) -> bool:
        """During a shift the baseline is frozen, or the records just before it would widen its scales."""
        return bool(self.results["flags"][rows.stop - 1] & IN_SHIFT)

    def _set_scaling(self, scaling: Scaling) -> None:
        previous = self._get_kmeans().scaling
        super()._set_scaling(scaling)
        self.groups.table["scatter"] *= compute_stretch(self.groups.centers, previous, scaling)
        self.groups.centers[:] = convert_scaling(self.groups.centers, previous, scaling)

    def _publish(self) -> None:
        self._pad_to_features()
        super()._publish()
        centroids = self._get_centroids()
        count = float(self._get_kmeans().learner.state.counters["decayed_count"])
        scaling = self._mask_scaling(centroids.scaling)
        self.packed = pack_population(scaling, centroids.centers, centroids.shares, count, self.levels)

    def _publish_placeholder(self) -> None:
        """Before the first fit, the kernels get one centroid, and a scaling under which every number is missing."""
        counts = count_categories(np.empty((0, self.categorical_count)))
        scaling = build_scaling(np.full((2, self.numeric_count), np.nan), counts)
        self.packed = pack_population(scaling, np.zeros((1, get_scaled_width(scaling))), np.ones(1), 1, self.levels)
