"""Online k-means on validated rows: initialization, steps and reviews.

A *step* is a mini-batch. Closing it applies the pending center updates and the decay of older weights. A *review* is
a periodic search of the coreset for centers with a lower error.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy import ndarray

from streamkm.cluster.batch.lloyd import run_lloyd
from streamkm.cluster.batch.points import Points
from streamkm.cluster.batch.seeding import init_kmeans_plus_plus
from streamkm.cluster.online.coreset import Coreset, compute_coreset_size, compute_sampling_budget
from streamkm.cluster.online.events import EventLog
from streamkm.cluster.online.reseed import (
    MIN_AUTO_IMPROVEMENT,
    MIN_REQUESTED_IMPROVEMENT,
    ReviewSchedule,
    find_better_centers,
)
from streamkm.cluster.online.state import ClusterState
from streamkm.kernels.nearest import assign_labels
from streamkm.kernels.online_update import learn_rows
from streamkm.schema.records import NOT_GIVEN

_NO_BOUNDS = np.empty((0, 2))


@dataclass(frozen=True)
class LearnerSettings:
    """The hyperparameters of a learner."""

    n_clusters: int
    #: Infinite if weights do not decay.
    half_life: float
    #: Whether a center is updated after each record (SGD), instead of at the end of each step (mini-batch).
    is_sequential: bool
    max_step_size: int
    auto_reseed: bool
    #: The seed of all random generators.
    entropy: int

    @property
    def warm_up_size(self) -> int:
        """The number of records that the final initialization uses."""
        return max(96, 3 * self.n_clusters)


def compute_step_size(record_count: int) -> int:
    """Return the largest power of two that is at most a quarter of `record_count`, and at least 1.

    Steps start small so that a low-rate stream also updates the centers.
    """
    return 1 << max(0, record_count.bit_length() - 3)


class Learner:
    """Updates a `ClusterState` from dense rows. NaN is a missing value."""

    #: The interval between reviews, as a multiple of the decayed record count.
    review_interval_factor = 1.0

    def __init__(self, settings: LearnerSettings) -> None:
        self.settings = settings
        self.events = EventLog()
        self.state = self._build_state(np.empty((0, 0)))
        self.schedule = ReviewSchedule()
        #: The first records, each followed by its weight and its time. None after the warm-up.
        self.warm_up_buffer: ndarray | None = np.empty((0, 2))
        #: For each feature, whether it has been missing in every record so far.
        self.is_feature_unseen = np.empty(0, bool)
        #: Whether the warm-up is complete and every feature has had a value, so that records can go to the kernel.
        self.is_initialized = False
        #: The record count when the last step was closed.
        self._step_start = 0
        #: The decay applied to older weights since the start of `learn_step`.
        self._decay_factor = 1.0

    @property
    def record_count(self) -> int:
        return int(self.state.counters["record_count"])

    def learn(self, rows: ndarray, weights: ndarray = NOT_GIVEN, times: ndarray = NOT_GIVEN) -> None:
        """Learn `rows` in order. `weights` and `times` have one value per row, or are empty."""
        if rows.shape[1] > len(self.is_feature_unseen):
            self.extend_features(rows.shape[1])
        start = (
            0 if self.warm_up_buffer is None else self._learn_warm_up_rows(self.warm_up_buffer, rows, weights, times)
        )
        self._update_centers(rows[start:], weights[start:], times[start:])
        self.is_initialized = self.warm_up_buffer is None and not self.is_feature_unseen.any()

    def learn_step(self, rows: ndarray, weights: ndarray, times: ndarray, labels: ndarray) -> float:
        """Learn `rows` as one step, and return the factor by which older weights decayed.

        `labels` holds the index of each row's nearest center in the current state.
        """
        self._decay_factor = 1.0
        learned_count = 0
        for i in np.isnan(rows[:, self.is_feature_unseen]).argmin(axis=0) if not self.is_initialized else ():
            self._initialize_unseen_features(rows[i : i + 1])
        self.is_initialized = not self.is_feature_unseen.any()
        if not self.settings.is_sequential and len(rows) <= self.settings.max_step_size:
            self.state.counters["step_end"] = self.record_count + len(rows)
            learned_count = learn_rows(rows, weights, times, labels, _NO_BOUNDS, self.state.arrays)[0]
            self.close_step()
        if learned_count < len(rows):
            self.learn(rows[learned_count:], weights[learned_count:], times[learned_count:])
            self.flush_step()
        return self._decay_factor

    def learn_means(self, means: ndarray, counts: ndarray) -> None:
        """Learn groups of records from their `means` and `counts`.

        Older weights decay as much as they would if the records were learned individually.
        """
        self.flush_step()
        elapsed_half_lives = max(0.0, counts.sum() - len(counts)) / self.settings.half_life
        self.state.counters["forward_decay_weight"] = 2 ** min(elapsed_half_lives, 60)
        self.state.close_step()
        self.learn(means, counts)
        self.flush_step()

    def close_step(self) -> None:
        """Apply the open step, run a review if one is due, and set the end of the next step."""
        state = self.state
        self._step_start = self.record_count
        self._decay_factor /= float(state.counters["forward_decay_weight"])
        state.close_step()
        if self.warm_up_buffer is None and self._is_review_due():
            self._run_review()
        step_size = (
            min(self.settings.max_step_size, compute_step_size(self.record_count)) if self.warm_up_buffer is None else 1
        )
        state.counters["step_end"] = (self.record_count // step_size + 1) * step_size

    def flush_step(self) -> None:
        """Close the open step if it is not empty, so that the centers reflect every record."""
        if self._step_start != self.record_count:
            self.close_step()

    def reseed(self, from_scratch: bool) -> bool:
        """Search for better centers now, accepting any improvement. Return whether the centers were replaced.

        If `from_scratch` is true, the search also starts from a global k-means solution.
        """
        self.state.close_step()
        has_changed = self._try_reseed(MIN_REQUESTED_IMPROVEMENT, from_scratch=from_scratch)
        self.schedule.schedule_next_review(self.state, self.review_interval_factor)
        return has_changed

    def reset_from_coreset(self, coreset: Coreset, record_count: int, centers: ndarray) -> None:
        """Replace the state by `centers` and a `coreset` of `record_count` records.

        Each center inherits the id of the nearest current center.
        """
        previous_state = self.state
        ids = previous_state.match_ids(centers) if previous_state.ids else previous_state.allocate_ids(len(centers))
        self.state = self._build_state(centers)
        self.state.next_id = previous_state.next_id
        self.state.coreset = coreset.compress(centers, self.state.coreset_size)
        self.state.replace_centers(centers, ids)
        self.state.counters["record_count"] = self.state.counters["decayed_count"] = record_count
        self.warm_up_buffer = None
        self.is_feature_unseen = np.isnan(coreset.rows).all(axis=0)
        self.is_initialized = not self.is_feature_unseen.any()
        self.schedule.schedule_next_review(self.state, self.review_interval_factor)
        self.close_step()

    def transform_coordinates(self, transform: Callable[[ndarray], ndarray]) -> None:
        """Map the centers and the coreset to new coordinates. `transform` maps a matrix of rows."""
        self.state.close_step()
        self.state.transform_coordinates(transform)
        self.schedule.baseline_error = self.state.mean_error

    def _learn_warm_up_rows(self, buffer: ndarray, rows: ndarray, weights: ndarray, times: ndarray) -> int:
        """Append `rows` to the warm-up `buffer`, and return how many of them were learned.

        The centers are reinitialized from the buffer at geometrically spaced sizes, and last when it is full.
        """
        k = self.settings.n_clusters
        capacity = self.settings.warm_up_size
        previous_size = len(buffer)
        rows = rows[: capacity - previous_size]
        weights = weights[: len(rows)] if len(weights) else np.ones(len(rows))
        times = times[: len(rows)] if len(times) else np.full(len(rows), np.nan)
        buffer = np.concatenate([buffer, np.column_stack([rows, weights, times])])
        self.warm_up_buffer = buffer
        size = len(buffer)
        shift = max(0, size.bit_length() - 3) if size > 16 else 0  # rounds `size` down to 3 significant bits
        init_size = size if size == capacity else max(size >> shift << shift, k if size >= k else 0)
        if init_size <= previous_size:
            return 0
        init_rows = np.ascontiguousarray(buffer[:init_size, :-2])
        self._initialize_centers(init_rows, buffer[:init_size, -2].copy())
        self._update_centers(init_rows, buffer[:init_size, -2].copy(), buffer[:init_size, -1].copy())
        if init_size == capacity:
            self.warm_up_buffer = None
            self.schedule.schedule_next_review(self.state, self.review_interval_factor)
        return init_size - previous_size

    def _initialize_centers(self, rows: ndarray, weights: ndarray) -> None:
        """Replace the state by centers from k-means++ and Lloyd's algorithm on `rows`, with mean imputation."""
        is_missing = np.isnan(rows)
        self.is_feature_unseen = is_missing.all(axis=0)
        if is_missing.any():
            rows = np.where(is_missing, np.nansum(rows, axis=0) / np.maximum((~is_missing).sum(axis=0), 1), rows)
        points, feature_order = Points(rows, weights if weights.any() else np.ones(len(rows))).reorder_columns()
        clustering = run_lloyd(points, init_kmeans_plus_plus(points, self.settings.n_clusters, self._create_rng(0)), 5)
        # Numbering clusters by first appearance keeps most ids stable across reinitializations.
        first_row_indices = np.full(len(clustering.centers), len(rows))
        np.minimum.at(first_row_indices, clustering.labels, np.arange(len(rows)))
        centers = clustering.centers[first_row_indices.argsort(kind="stable")]
        self.state = self._build_state(centers.take(feature_order.argsort(), axis=1))
        self.state.counters["step_end"] = len(rows)

    def _build_state(self, centers: ndarray) -> ClusterState:
        settings = self.settings
        coreset_size, sampling_budget = self._compute_coreset_parameters(int(centers.any(axis=0).sum()))
        state = ClusterState.from_centers(centers, coreset_size, max(settings.max_step_size, settings.warm_up_size))
        state.counters["half_life"] = settings.half_life
        state.counters["is_per_record"] = settings.is_sequential
        state.counters["sampling_budget"] = sampling_budget
        state.counters["rng_state"] = settings.entropy
        return state

    def _update_centers(self, rows: ndarray, weights: ndarray, times: ndarray) -> None:
        """Assign and learn `rows` in blocks that do not cross a step boundary."""
        start = 0
        max_block_size = len(rows)
        while start < len(rows):
            state = self.state
            stop = start + max(1, min(max_block_size, int(state.counters["step_end"]) - self.record_count))
            if not self.is_initialized and self.is_feature_unseen.any():
                stop = start + self._initialize_unseen_features(rows[start:stop])
            block = rows[start:stop]
            bounds = np.empty((len(block), 2)) if self.settings.is_sequential else _NO_BOUNDS
            labels = assign_labels(block, state.centers, bounds)
            learned_count, is_step_complete = learn_rows(
                block, weights[start:stop], times[start:stop], labels, bounds, state.arrays
            )
            if is_step_complete:
                self.close_step()
            start = start + learned_count
            # A short half-life closes steps early, which discards the labels of the rest of the block.
            max_block_size = max(2 * learned_count, 16) if learned_count < len(block) else 2 * max_block_size + 16

    def _initialize_unseen_features(self, rows: ndarray) -> int:
        """Set each unseen feature that is present in `rows[0]` to that value in all centers.

        Return the index of the next row with a value for an unseen feature, or `len(rows)` if there is none.
        """
        is_new = self.is_feature_unseen & ~np.isnan(rows[0])
        self.state.centers[:, is_new] = rows[0, is_new]
        self.is_feature_unseen = self.is_feature_unseen & ~is_new
        has_unseen_feature = ~np.isnan(rows[:, self.is_feature_unseen]).all(axis=1)
        return int(has_unseen_feature.argmax()) if has_unseen_feature.any() else len(rows)

    def extend_features(self, feature_count: int) -> None:
        """Append unseen features, so that there are `feature_count` in total."""
        previous_count = len(self.is_feature_unseen)
        added_count = feature_count - previous_count
        self.is_feature_unseen = np.append(self.is_feature_unseen, np.ones(added_count, bool))
        self.is_initialized = False
        self.state.extend_features(feature_count)
        if self.warm_up_buffer is not None:
            self.warm_up_buffer = np.insert(self.warm_up_buffer, [previous_count] * added_count, np.nan, axis=1)

    def _is_review_due(self) -> bool:
        if (
            len(self.state.ids) < self._get_target_cluster_count()
            and self.state.mean_error > self.schedule.baseline_error
        ):
            return True  # the warm-up had fewer distinct rows than clusters
        return self.settings.auto_reseed and self.schedule.is_due(self.state)

    def _run_review(self) -> None:
        self.state.compress_coreset(self.state.coreset_size // 2)
        self._improve_centers()
        self.schedule.schedule_next_review(self.state, self.review_interval_factor)

    def _improve_centers(self) -> None:
        self._try_reseed(self._compute_min_improvement(), self.schedule.compute_max_trials(self.state))

    def _compute_min_improvement(self) -> float:
        # With decay, the centers overfit the few effective records, so the error reduction is overestimated.
        overfit = len(self.state.ids) / self.state.counters["decayed_count"] if self.settings.half_life < np.inf else 0
        return MIN_AUTO_IMPROVEMENT + overfit

    def _try_reseed(
        self, min_improvement: float, max_trials: float = np.inf, allow_swaps: bool = True, from_scratch: bool = False
    ) -> bool:
        """Replace the centers by the result of `find_better_centers`, if any. Return whether they were replaced."""
        rng = self._create_rng(self.record_count)
        k = self._get_target_cluster_count()
        centers = find_better_centers(self.state, k, rng, min_improvement, max_trials, allow_swaps, from_scratch)
        if centers is not None:
            self.state.replace_centers(centers, self.state.match_ids(centers))
            self.emit_event("reseed", self.state.ids)
        return centers is not None

    def _get_target_cluster_count(self) -> int:
        return self.settings.n_clusters

    def _compute_coreset_parameters(self, feature_count: int) -> tuple[int, int]:
        """Return the coreset's size and its sampling budget."""
        k = self.settings.n_clusters
        return compute_coreset_size(k), compute_sampling_budget(k, feature_count)

    def _create_rng(self, record_count: int) -> np.random.Generator:
        """Return a generator that depends only on `settings.entropy` and `record_count`, so it needs no saved state."""
        return np.random.default_rng([self.settings.entropy, record_count])

    def emit_event(self, event_type: str, cluster_ids: list[int], **details: Any) -> None:
        """Add an event about `cluster_ids` at the current record count."""
        self.events.emit_event(event_type, self.record_count, cluster_ids, **details)

    def restore_state(
        self, state: ClusterState, schedule: ReviewSchedule, warm_up_buffer: ndarray | None, is_feature_unseen: ndarray
    ) -> None:
        """Restore the state of a learner that had the same settings."""
        self.state = state
        self.schedule = schedule
        self.warm_up_buffer = warm_up_buffer
        self.is_feature_unseen = is_feature_unseen
        self.is_initialized = warm_up_buffer is None and not is_feature_unseen.any()
