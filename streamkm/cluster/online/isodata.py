"""An online version of ISODATA (Ball and Hall, 1965)."""

from dataclasses import dataclass
from datetime import timedelta

import numpy as np
from numpy import ndarray

from streamkm.cluster.batch.lloyd import run_lloyd
from streamkm.cluster.batch.points import check_count
from streamkm.cluster.batch.separation import MERGE_SEPARATION, MIN_SHAPE_RECORDS, PointGroup, compute_separations
from streamkm.cluster.online.core import DEFAULT_MAX_STEP_SIZE, OnlineKMeans
from streamkm.cluster.online.coreset import Coreset, compute_coreset_size, compute_sampling_budget
from streamkm.cluster.online.learner import Learner, LearnerSettings
from streamkm.cluster.online.reseed import MIN_REQUESTED_IMPROVEMENT
from streamkm.errors import InputError
from streamkm.kernels.distance import compute_pairwise_squared_distances
from streamkm.kernels.nearest import assign_labels

#: The default minimum weight of a cluster, as a fraction of the mean cluster weight.
_MIN_RELATIVE_WEIGHT = 0.05
#: A cluster is isolated if it is this many standard deviations from all others.
_ISOLATION_DISTANCE = 12.0
#: An isolated cluster needs only this fraction of the total weight, and this many coreset points.
_MIN_ISOLATED_WEIGHT_FRACTION = 0.0005
_MIN_ISOLATED_POINTS = 4


@dataclass(frozen=True)
class IsodataLimits:
    """The bounds and thresholds of `ISODATA`, with the defaults of the bounds resolved."""

    min_clusters: int
    max_clusters: int
    min_size: float | None
    max_spread: float | None
    min_distance: float | None


class ISODATA(OnlineKMeans):
    """Mini-batch k-means that adapts the number of clusters by dropping, splitting and merging them.

    Parameters
    ----------
    n_clusters
        The initial number of clusters.
    half_life
        The age at which a record's weight has decayed to half: in records, or in event time once `t` is given.
        None disables the decay.
    seed
        The random seed for the k-means++ initialization and for the sampling of the coreset.
    auto_reseed
        Whether to search a coreset of the stream periodically for centers with a lower error. Clusters are dropped,
        split and merged in either case.
    min_size
        A cluster with less weight is dropped. A value below 1 is a fraction of the total weight, and any other is an
        absolute weight. The default is 5% of the mean cluster weight, or 0.05% of the total weight for a cluster
        that is far from all others.
    max_spread
        A cluster with a larger RMS radius is split along its principal direction. By default a cluster is split if
        it has subclusters that are 4 pooled standard deviations apart.
    min_distance
        Two clusters are merged if their centers are closer than this. The default is 3.6 pooled standard deviations.
    min_clusters, max_clusters
        The bounds on the number of clusters. The defaults are half and twice `n_clusters`.
    metric
        "euclidean" or "cosine". With "cosine", records and centers are normalized to unit norm.

    References
    ----------
    .. [1] G. H. Ball and D. J. Hall, "ISODATA, a novel method of data analysis and pattern classification", Stanford
       Research Institute, 1965.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> model = ISODATA(n_clusters=2)
    >>> model.learn_many(rng.normal(size=(3000, 2)) + rng.choice([0, 20, 40], (3000, 1)))
    >>> len(model.cluster_ids), model.events[-1]["type"]
    (3, 'split')
    """

    _supports_sparse = False  # the split and merge criteria need a dense coreset

    def __init__(
        self,
        n_clusters: int = 8,
        half_life: float | timedelta | None = None,
        seed: int | None = 0,
        auto_reseed: bool = True,
        min_size: float | None = None,
        max_spread: float | None = None,
        min_distance: float | None = None,
        min_clusters: int | None = None,
        max_clusters: int | None = None,
        metric: str = "euclidean",
    ) -> None:
        self.min_size = min_size
        self.max_spread = max_spread
        self.min_distance = min_distance
        self.min_clusters = min_clusters
        self.max_clusters = max_clusters
        super().__init__(n_clusters, half_life, seed, auto_reseed, DEFAULT_MAX_STEP_SIZE, metric)

    def _build_learner(self, settings: LearnerSettings) -> Learner:
        k = settings.n_clusters
        min_clusters = (k + 1) // 2 if self.min_clusters is None else self.min_clusters
        max_clusters = 2 * k if self.max_clusters is None else self.max_clusters
        check_count(min_clusters, "min_clusters")
        check_count(max_clusters, "max_clusters")
        if not min_clusters <= k <= max_clusters:
            raise InputError(
                f"n_clusters must be between min_clusters={min_clusters} and max_clusters={max_clusters}, not {k}"
            )
        for name in ("min_size", "max_spread", "min_distance"):
            if not (getattr(self, name) or 0) >= 0:
                raise InputError(f"{name} must be non-negative, not {getattr(self, name)!r}")
        limits = IsodataLimits(min_clusters, max_clusters, self.min_size, self.max_spread, self.min_distance)
        return IsodataLearner(settings, limits)


class IsodataLearner(Learner):
    """A `Learner` whose reviews also drop, split and merge clusters."""

    review_interval_factor = 0.25

    def __init__(self, settings: LearnerSettings, limits: IsodataLimits) -> None:
        self.limits = limits
        super().__init__(settings)

    def _get_target_cluster_count(self) -> int:
        return max(self.limits.min_clusters, len(self.state.ids))

    def _compute_coreset_parameters(self, feature_count: int) -> tuple[int, int]:
        # Estimating a cluster's shape needs more coreset points and more sampled records than estimating its mean.
        max_clusters = self.limits.max_clusters
        return compute_coreset_size(2 * max_clusters), compute_sampling_budget(32 * max_clusters)

    def _is_review_due(self) -> bool:
        return self.schedule.is_due(self.state) or super()._is_review_due()

    def reseed(self, from_scratch: bool) -> bool:
        previous_event_count = self.events.total_count
        self.state.close_step()
        self._restructure_clusters()
        is_at_bound = self._is_at_cluster_bound()
        self._try_reseed(MIN_REQUESTED_IMPROVEMENT, allow_swaps=is_at_bound, from_scratch=from_scratch and is_at_bound)
        self._restructure_clusters()
        self.schedule.schedule_next_review(self.state, self.review_interval_factor)
        return self.events.total_count > previous_event_count

    def _improve_centers(self) -> None:
        self._restructure_clusters()
        if self.settings.auto_reseed or len(self.state.ids) < self.limits.min_clusters:
            self._try_reseed(self._compute_min_improvement(), allow_swaps=self._is_at_cluster_bound())

    def _is_at_cluster_bound(self) -> bool:
        """Return whether the cluster count equals `min_clusters` or `max_clusters`.

        Between the bounds a swap would only revert a split or a merge, and the model would oscillate.
        """
        return len(self.state.ids) in (self.limits.min_clusters, self.limits.max_clusters)

    def _restructure_clusters(self) -> None:
        """Apply one drop, split or merge at a time until none applies, at most `2 * max_clusters` times."""
        unsplittable_ids: set[int] = set()  # already tested for a split, or created by a merge in this review
        for _ in range(2 * self.limits.max_clusters):
            if not self.state.coreset.weights.any():
                return
            all_points, labels = self._prune_and_label_coreset()
            if self._try_drop(all_points, labels):
                continue
            groups = {label: all_points[labels == label] for label in np.unique(labels).tolist()}
            if not (
                self._try_split(groups, unsplittable_ids)
                or self._try_merge(groups, unsplittable_ids)
                or self._try_split_isolated(groups)
            ):
                return

    def _prune_and_label_coreset(self) -> tuple[PointGroup, ndarray]:
        """Remove the coreset's zero-weight points. Return the remaining points and their labels."""
        coreset = self.state.coreset = Coreset(self.state.coreset.samples[self.state.coreset.weights > 0])
        points = coreset.to_points(self.state.centers)
        within_point_variances = coreset.scatter / coreset.weights / points.rows.shape[1]
        return PointGroup(points, within_point_variances), assign_labels(points.rows, self.state.centers)

    def _compute_min_weight(self) -> float:
        """Return `min_size`, or its default, as an absolute weight."""
        min_size = self.limits.min_size
        total_weight = float(self.state.counters["total_weight"])
        if min_size is None:
            return total_weight * _MIN_RELATIVE_WEIGHT / len(self.state.ids)
        return min_size * total_weight if min_size < 1 else min_size

    def _compute_sample_weight(self) -> float:
        """Return the weight that one sampled record represents in the coreset."""
        counters = self.state.counters
        return float(counters["total_weight"] / min(counters["decayed_count"], counters["sampling_budget"]))

    def _try_drop(self, all_points: PointGroup, labels: ndarray) -> bool:
        """Drop the smallest cluster that is below the minimum weight and not isolated. Return whether one was."""
        weights = np.bincount(labels, all_points.points.weights, len(self.state.ids))
        candidates = (c for c in weights.argsort(kind="stable").tolist() if weights[c] < self._compute_min_weight())
        label = next((c for c in candidates if not self._is_isolated(all_points, labels, c)), None)
        if len(weights) <= self.limits.min_clusters or label is None:
            return False
        if weights[label] < weights.sum() * _MIN_RELATIVE_WEIGHT / len(weights):
            # The residual points of an expired cluster would inflate the variance of the cluster that inherits them.
            self.state.coreset = Coreset(self.state.coreset.samples[labels != label])
        self._replace_clusters("drop", [label], [])
        return True

    def _is_isolated(self, group: PointGroup, labels: ndarray, label: int) -> bool:
        """Return whether the points of `group` with `label` form a valid cluster that is far from all others."""
        is_member = labels == label
        weight = group.points.weights[is_member].sum()
        if self.limits.min_size is None:
            min_weight = _MIN_ISOLATED_WEIGHT_FRACTION * group.weight
        else:
            min_weight = self._compute_min_weight()
        if weight < min_weight or is_member.sum() < _MIN_ISOLATED_POINTS or is_member.all():
            return False
        cluster = group[is_member]
        other_clusters = (group[labels == other_label] for other_label in np.unique(labels[~is_member]).tolist())
        return all(
            np.linalg.norm(cluster.mean - other.mean) > _ISOLATION_DISTANCE * cluster.rms_radius
            and compute_separations([cluster, other])[0, 1] > _ISOLATION_DISTANCE
            for other in other_clusters
        )

    def _try_split_isolated(self, groups: dict[int, PointGroup]) -> bool:
        """Split a small isolated subcluster from one of `groups`. Return whether one was split.

        `_try_split` cannot find such a subcluster, because the variance estimates trim outliers.
        """
        for label, group in groups.items() if len(self.state.ids) < self.limits.max_clusters else ():
            is_outlying = group.find_remote_points(_ISOLATION_DISTANCE)
            if self._is_isolated(group, is_outlying, True):
                self._replace_clusters("split", [label], [group[~is_outlying].mean, group[is_outlying].mean])
                return True
        return False

    def _try_split(self, groups: dict[int, PointGroup], unsplittable_ids: set[int]) -> bool:
        """Split the widest of `groups` that meets the split criterion. Return whether one was split.

        The id of each cluster that is tested is added to `unsplittable_ids`.
        """
        limits = self.limits
        min_child_weight = 1.5 * self._compute_min_weight()
        if len(self.state.ids) >= limits.max_clusters:
            return False
        for label in sorted(groups, key=lambda c: -groups[c].rms_radius):
            group = groups[label]
            cluster_id = self.state.ids[label]
            if cluster_id in unsplittable_ids:
                continue
            unsplittable_ids.add(cluster_id)
            if limits.max_spread is None:
                mask = group.find_separated_subset(min_child_weight, self._compute_sample_weight())
            else:
                mask = group.bisect_points() if group.rms_radius > limits.max_spread else None
            if mask is None:
                continue
            children = [group[mask], group[~mask]]
            distance = np.linalg.norm(children[0].mean - children[1].mean)
            if min(child.weight for child in children) >= min_child_weight and distance >= (limits.min_distance or 0):
                self._replace_clusters("split", [label], [child.mean for child in children])
                return True
        return False

    def _try_merge(self, groups: dict[int, PointGroup], unsplittable_ids: set[int]) -> bool:
        """Merge the closest pair of `groups` that meets the merge criterion. Return whether a pair was merged.

        The id of the merged cluster is added to `unsplittable_ids`.
        """
        limits = self.limits
        min_pair_weight = MIN_SHAPE_RECORDS * self._compute_sample_weight()
        if len(self.state.ids) <= limits.min_clusters or len(groups) < 2:
            return False
        labels = list(groups)
        clusters = list(groups.values())
        weights = np.array([cluster.weight for cluster in clusters])
        means = np.array([cluster.mean for cluster in clusters])
        squared_distances = compute_pairwise_squared_distances(means, means)
        # Distances are divided by the merge threshold, so a pair below 1 is a candidate.
        if limits.min_distance is None:
            has_min_weight = np.add.outer(weights, weights) >= min_pair_weight
            relative_distances = np.where(has_min_weight, compute_separations(clusters) / MERGE_SEPARATION, np.inf)
        elif limits.min_distance:
            relative_distances = np.sqrt(squared_distances) / limits.min_distance
        else:
            return False
        np.fill_diagonal(relative_distances, np.inf)
        candidate_count = np.count_nonzero(relative_distances < 1)
        for pair_index in relative_distances.argsort(axis=None, kind="stable")[:candidate_count]:
            i, j = divmod(int(pair_index), len(clusters))
            if i < j and self._is_merge_stable(clusters[i], clusters[j]):
                mean = np.average(means[[i, j]], axis=0, weights=weights[[i, j]])
                unsplittable_ids.update(self._replace_clusters("merge", [labels[i], labels[j]], [mean]))
                return True
        return False

    def _is_merge_stable(self, first: PointGroup, second: PointGroup) -> bool:
        """Return whether the union of `first` and `second` would not be split again. True if `min_distance` is set."""
        if self.limits.min_distance is not None:
            return True
        union = first | second
        if self.limits.max_spread is not None:
            return union.rms_radius <= 0.9 * self.limits.max_spread
        return union.find_separated_subset(1.5 * self._compute_min_weight(), self._compute_sample_weight()) is None

    def _replace_clusters(self, event_type: str, parent_labels: list[int], child_centers: list[ndarray]) -> list[int]:
        """Replace the clusters at `parent_labels` by new ones at `child_centers`, and return the new ids.

        All centers are then refined by Lloyd's algorithm on the coreset.
        """
        state = self.state
        parent_ids = [state.ids[label] for label in parent_labels]
        child_ids = state.allocate_ids(len(child_centers))
        initial_centers = np.vstack([np.delete(state.centers, parent_labels, axis=0), *child_centers])
        ids = [cluster_id for cluster_id in state.ids if cluster_id not in parent_ids] + child_ids
        state.replace_centers(run_lloyd(state.coreset.to_points(initial_centers), initial_centers, 10).centers, ids)
        self.emit_event(event_type, parent_ids + child_ids, parents=parent_ids, children=child_ids)
        return child_ids
