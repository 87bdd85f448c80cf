"""Reviews: when to search the coreset for better centers, and the search itself."""

from dataclasses import dataclass

import numpy as np
from numpy import ndarray

from streamkm.cluster.batch.global_kmeans import fit_global_kmeans
from streamkm.cluster.batch.lloyd import build_clustering, run_lloyd
from streamkm.cluster.batch.local_search import TRIAL_ITERATIONS, run_swap_search
from streamkm.cluster.batch.points import count_distinct_rows
from streamkm.cluster.batch.seeding import add_centers
from streamkm.cluster.online.state import ClusterState
from streamkm.kernels.nearest import assign_labels, estimate_row_cost

#: An automatic reseed must reduce the error by this fraction. Less could be the coreset's sampling noise.
MIN_AUTO_IMPROVEMENT = 0.004
#: A requested reseed accepts any reduction that exceeds rounding error.
MIN_REQUESTED_IMPROVEMENT = 1e-9
#: A review is triggered early if the mean error exceeds that of the last review by this factor.
_ERROR_INCREASE_FACTOR = 1.1
#: The number of multiply-adds that a review may spend on failed swaps.
_SWAP_COST_BUDGET = 8_000_000
#: The interval between expensive reviews is multiplied by this.
_EXPENSIVE_INTERVAL_FACTOR = 4
#: With at least this many features, the swap trials of a review are limited, unless the error has increased.
_MIN_HIGH_DIMENSIONAL_FEATURES = 128
#: The limit is one trial for this many learned records per coreset point.
_RECORDS_PER_TRIAL = 8
#: The limit always allows trials worth this many multiply-adds, at one pass over the coreset per trial.
_MIN_TRIAL_COST_BUDGET = 60_000_000


@dataclass
class ReviewSchedule:
    """Schedules a review each time the decayed record count has doubled, or sooner if the error increases."""

    #: The record count from which an error increase triggers a review.
    earliest_review: int = 0
    #: The record count at which a review is due in any case.
    latest_review: int = 0
    #: The mean error after the last review.
    baseline_error: float = 0.0

    def is_due(self, state: ClusterState) -> bool:
        record_count = state.counters["record_count"]
        return record_count >= self.latest_review or (
            record_count >= self.earliest_review and self.has_error_increased(state)
        )

    def has_error_increased(self, state: ClusterState) -> bool:
        return state.mean_error > _ERROR_INCREASE_FACTOR * self.baseline_error

    def compute_max_trials(self, state: ClusterState) -> float:
        """Return the maximum number of swap trials for a review of `state`, which may be infinite."""
        if self.has_error_increased(state) or not _is_high_dimensional(state):
            return np.inf
        trial_count = float(state.counters["decayed_count"] / (_RECORDS_PER_TRIAL * state.coreset_size))
        return max(trial_count, _MIN_TRIAL_COST_BUDGET / (state.coreset_size * _compute_search_cost(state.centers)))

    def schedule_next_review(self, state: ClusterState, interval_factor: float) -> None:
        """Schedule the next review after about `interval_factor` times the decayed record count of `state`."""
        record_count = int(state.counters["record_count"])
        decayed_count = state.counters["decayed_count"]
        coreset_size = state.coreset_size
        if coreset_size * _compute_search_cost(state.centers) > _SWAP_COST_BUDGET or _is_high_dimensional(state):
            interval_factor *= _EXPENSIVE_INTERVAL_FACTOR
        min_interval = max(min(coreset_size, record_count / 16), min(decayed_count / 8, 16 * coreset_size))
        max_interval = interval_factor * max(decayed_count, min(record_count, 8 * coreset_size))
        self.earliest_review = record_count + int(min_interval)
        self.latest_review = record_count + int(min(max_interval, 1024 * coreset_size))
        self.baseline_error = state.mean_error
        if _is_high_dimensional(state):
            # With few records per cluster, the training error underestimates the error on new records. Uncorrected,
            # that would trigger the next review immediately.
            records_per_cluster = max(2.0, decayed_count / len(state.ids))
            self.baseline_error *= (records_per_cluster + 1) / (records_per_cluster - 1)


def _is_high_dimensional(state: ClusterState) -> bool:
    """Return whether a review of `state` costs so much more than learning that its work must be limited."""
    feature_count = int(state.centers.any(axis=0).sum())
    return (
        feature_count >= _MIN_HIGH_DIMENSIONAL_FEATURES
        and state.coreset_size * (len(state.ids) + 8) * feature_count > _SWAP_COST_BUDGET / 2
    )


def _compute_search_cost(centers: ndarray) -> int:
    """Return the cost of one nearest-center search. Unseen features are excluded, as they must not affect results."""
    return estimate_row_cost(np.empty((len(centers), np.count_nonzero(centers.any(axis=0)))))


def find_better_centers(
    state: ClusterState,
    k: int,
    rng: np.random.Generator,
    min_improvement: float,
    max_trials: float,
    allow_swaps: bool,
    from_scratch: bool,
) -> ndarray | None:
    """Return up to `k` centers that reduce the coreset error by the fraction `min_improvement`, or None.

    The search adds any missing centers to the current ones and runs Lloyd's algorithm. If `allow_swaps` is true, a
    local search of at most `max_trials` swaps follows. If `from_scratch` is true, an unlimited local search starts
    from the better of that result and global k-means. A result with added centers is always returned.
    """
    coreset = state.coreset
    if not coreset.weights.any():
        return None
    points, feature_order = coreset.to_points(state.centers).reorder_columns()
    centers = state.centers.take(feature_order, axis=1)
    current = build_clustering(points, centers, assign_labels(points.rows, centers))
    added_centers = add_centers(points, current.errors.copy(), np.zeros(max(0, k - len(centers))), rng)
    best = run_lloyd(points, np.concatenate([centers, added_centers]), TRIAL_ITERATIONS)
    if from_scratch:
        if count_distinct_rows(points, len(best.centers)) == len(best.centers):
            best = min(best, fit_global_kmeans(points, len(best.centers)), key=lambda clustering: clustering.inertia)
        best = run_lloyd(points, run_swap_search(points, best, rng, 24).centers)
    elif allow_swaps:
        max_no_improvement = min(4, 1 + _SWAP_COST_BUDGET // (len(points) * _compute_search_cost(best.centers)))
        tolerance = min(min_improvement, MIN_AUTO_IMPROVEMENT) / 4
        best = run_swap_search(points, best, rng, max_no_improvement, tolerance, max_trials)
    current_error = current.inertia + coreset.scatter.sum()
    is_better = len(added_centers) > 0 or current.inertia - best.inertia > min_improvement * current_error
    return best.centers.take(feature_order.argsort(), axis=1) if is_better else None
