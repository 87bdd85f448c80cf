"""The drift test: two-sample tests of each window of records against a reference, in a hierarchy of regions.

The centroids are frozen as cells, and bisected recursively into regions, so that a cluster of any size is about one
region. Each region's share of the records and its feature means are tested. Alerts count too, since the records of a
new cluster all alert.

References
----------
Laurent and Massart (2000), Adaptive estimation of a quadratic functional by model selection.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy import ndarray

from streamkm.cluster.batch.points import Points
from streamkm.cluster.batch.separation import PointGroup
from streamkm.cluster.stream.centroids import CentroidModel
from streamkm.cluster.stream.drift_moments import MAX_DEVIATION, add_moments, compute_mean_shifts
from streamkm.cluster.stream.scaling import apply_scaling, sum_by_feature
from streamkm.kernels.nearest import assign_labels
from streamkm.kernels.scaling import Scaling

#: A shorter window finds a change sooner, but only a larger one.
WINDOW_SIZE = 1024
#: Tests start when the reference has the minimum size, and it grows to the maximum.
_MIN_REFERENCE_SIZE = 2 * WINDOW_SIZE
_MAX_REFERENCE_SIZE = 16 * WINDOW_SIZE
#: A window with a statistic above this fraction of its limit is not added to the reference.
_MAX_REFERENCE_STRENGTH = 0.7
#: A region has at least this share of the records, and is tested only with at least this many.
_MIN_REGION_SHARE = 0.04
_MIN_REGION_COUNT = 24
#: Minus the logarithm of the significance level of a test of means: about one window in a million.
_MEAN_TEST_SURPRISAL = 14.0
#: The limit of the test of a region's share, in standard errors.
_SHARE_TEST_LIMIT = 6.0
#: A drift event names at most this many features, each with at least this fraction of the first one's evidence.
_MAX_NAMED_FEATURE_COUNT = 5
_MIN_NAMED_FRACTION = 0.25
#: A region's limit is estimated from at most this many of its records.
_MAX_LIMIT_ROW_COUNT = 256


@dataclass(frozen=True)
class DriftStatistics:
    """The comparison of the last window with the reference."""

    strength: float = 0.0
    """The largest ratio of a test statistic to its limit."""
    error_ratio: float = 1.0
    share_change: float = 0.0
    shifts: ndarray = field(default_factory=lambda: np.empty(0))


@dataclass(frozen=True)
class DriftResult:
    cells: ndarray
    """Whether each cell is in the region that changed most."""
    evidence: ndarray
    """For each scaled column, its squared change in standard errors."""
    share_before: float
    share_now: float


@dataclass
class DriftMonitor:
    scaling: Scaling
    cells: ndarray
    regions: ndarray
    """A row for each region, with 1 for its cells. The first is the whole space."""
    reference: ndarray
    """Count, sum and sum of squares for each cell and column. The last column is the distance to the cell."""
    window: ndarray
    limits: ndarray
    """The critical value of each region's test of means. It is empty until the reference is large enough."""
    statistics: DriftStatistics

    @classmethod
    def from_centroids(cls, model: CentroidModel, statistics: DriftStatistics) -> DriftMonitor:
        """Return a monitor with an empty reference, whose cells are the centroids of `model`."""
        cells = model.centers
        reference, window = np.zeros((2, 3, len(cells), cells.shape[1] + 1))
        regions = _build_regions(cells, model.shares)
        return cls(model.scaling, cells, regions, reference, window, np.empty(0), statistics)

    def scale_rows(self, raw: ndarray) -> ndarray:
        """Return `raw` in the scaling of the cells, without the features that have been added since."""
        return apply_scaling(raw[:, : len(self.scaling.unseen) + len(self.scaling.center)], self.scaling)

    def update(self, z: ndarray, recent: ndarray) -> DriftResult | None:
        """Add the scaled rows `z`, and test the window if it is full. `recent` holds the latest raw rows."""
        self._add_rows(z)
        if _count_records(self.window) < WINDOW_SIZE:
            return None
        result = self._test_window() if len(self.limits) else None
        is_suspect = len(self.limits) and self.statistics.strength >= _MAX_REFERENCE_STRENGTH
        if _count_records(self.reference) < _MAX_REFERENCE_SIZE and not is_suspect:
            self.reference += self.window
        self.window[:] = 0
        if not len(self.limits) and _count_records(self.reference) >= _MIN_REFERENCE_SIZE:
            self._set_limits(self.scale_rows(recent))
        return result

    def _add_rows(self, z: ndarray) -> None:
        moments = np.zeros((3, *self.cells.shape))
        distances = np.zeros((3, len(self.cells)))
        add_moments(z, self.cells, assign_labels(z, self.cells), moments, distances)
        self.window[:, :, :-1] += moments
        self.window[:, :, -1] += distances

    def _set_limits(self, z: ndarray) -> None:
        labels = assign_labels(z, self.cells)
        deviations = np.nan_to_num(np.clip(z - self.cells[labels], -MAX_DEVIATION, MAX_DEVIATION))
        values = np.column_stack([self.cells[labels] + deviations, np.linalg.norm(deviations, axis=1)])
        self.limits = np.array(
            [_compute_limit(values[region[labels] > 0][-_MAX_LIMIT_ROW_COUNT:]) for region in self.regions]
        )

    def _test_window(self) -> DriftResult | None:
        before = self.regions @ self.reference
        now = self.regions @ self.window
        shifts, squares = np.zeros((2, *now.shape[1:]))
        compute_mean_shifts(before, now, _MIN_REGION_COUNT, shifts, squares)
        mean_ratios = squares.sum(axis=1) / self.limits

        count_before = _count_records(self.reference)
        count_now = _count_records(self.window)
        shares_before = _get_counts(before) / count_before
        shares_now = _get_counts(now) / count_now
        # The arcsine transform gives every share the same standard error.
        effect_sizes = 2 * (np.arcsin(np.sqrt(shares_now)) - np.arcsin(np.sqrt(shares_before)))
        share_ratios = effect_sizes**2 / (1 / count_before + 1 / count_now) / _SHARE_TEST_LIMIT**2

        cell_changes = _get_counts(self.window) / count_now - _get_counts(self.reference) / count_before
        self.statistics = DriftStatistics(
            strength=float(max(mean_ratios.max(), share_ratios.max())),
            error_ratio=(_compute_mean_error(self.window) + 1e-9) / (_compute_mean_error(self.reference) + 1e-9),
            share_change=float(np.abs(cell_changes).sum() / 2),
            shifts=shifts[0, :-1],
        )
        if self.statistics.strength <= 1:
            return None
        # When one region's share rises the others' fall, so a rise is preferred as the cause.
        index = int(np.argmax(np.maximum(mean_ratios, share_ratios * np.where(effect_sizes > 0, 1.0, 0.5))))
        evidence = squares[index if mean_ratios[index] > 1 else 0, :-1]
        return DriftResult(self.regions[index] > 0, evidence, float(shares_before[index]), float(shares_now[index]))


def describe_drift(result: DriftResult, monitor: DriftMonitor, model: CentroidModel, recent: ndarray) -> dict[str, Any]:
    """Return the fields of a drift event: the clusters of the region's `recent` rows, and the features that shifted."""
    is_inside = result.cells[assign_labels(monitor.scale_rows(recent), monitor.cells)]
    labels = model.assign(recent[is_inside])[0]
    evidence = sum_by_feature(result.evidence, len(model.category_counts))
    top = np.argsort(-evidence, kind="stable")[:_MAX_NAMED_FEATURE_COUNT]
    return {
        "clusters": np.unique(model.ids[labels]).tolist(),
        "features": [model.features[j] for j in top if evidence[j] >= _MIN_NAMED_FRACTION * evidence[top[0]] > 0],
        "share_before": round(result.share_before, 4),
        "share_now": round(result.share_now, 4),
    }


def _build_regions(cells: ndarray, shares: ndarray) -> ndarray:
    """Bisect the cells recursively, while the halves can have the minimum share."""
    regions = []
    stack = [np.arange(len(cells))]
    while stack:
        members = stack.pop()
        regions.append(np.isin(np.arange(len(cells)), members))
        if len(members) > 1 and shares[members].sum() >= 2 * _MIN_REGION_SHARE:
            left = PointGroup(Points(cells[members], shares[members] + 1e-9), np.zeros(len(members))).bisect_points()
            stack += [] if left is None else [members[left], members[~left]]
    return np.array(regions, float)


def _get_counts(moments: ndarray) -> ndarray:
    """Return the record count of each cell or region."""
    return moments[0, :, -1]


def _count_records(moments: ndarray) -> float:
    return float(_get_counts(moments).sum())


def _compute_mean_error(moments: ndarray) -> float:
    return float(moments[2, :, -1].sum()) / _count_records(moments)


def _compute_limit(values: ndarray) -> float:
    """Return the Laurent-Massart bound on a sum of squared z-scores, for columns correlated as those of `values`."""
    is_estimable = len(values) >= _MIN_REGION_COUNT
    values = values[:, values.std(axis=0) > 1e-9 if is_estimable else values.any(axis=0)]
    n, d = len(values), max(1, values.shape[1])
    squares, largest = float(d * d), float(d)  # the eigenvalues' sum of squares and maximum, for identical columns
    if is_estimable and values.size:
        standardized = (values - values.mean(axis=0)) / (values.std(axis=0) + 1e-9)
        spectrum = np.linalg.eigvalsh(standardized.T @ standardized if d < n else standardized @ standardized.T) / n
        # Subtract the sampling bias for independent columns.
        squares = max(d, float((spectrum**2).sum()) - d * d / n)
        largest = min(squares**0.5, max(1.0, spectrum[-1] - (1 + (d / n) ** 0.5) ** 2 + 1))
    return d + 2 * (squares * _MEAN_TEST_SURPRISAL) ** 0.5 + 2 * largest * _MEAN_TEST_SURPRISAL
