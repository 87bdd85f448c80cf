"""A coreset of a stream: a bounded set of weighted micro-clusters.

Micro-clusters are merged by Ward's criterion (Ward, "Hierarchical grouping to optimize an objective function", 1963).
"""

import functools

import numpy as np
from numpy import ndarray

from streamkm.cluster.batch.points import Points
from streamkm.kernels.distance import compute_column_order
from streamkm.kernels.merge import absorb_close_samples, find_merge_partners, gather_submatrix, merge_partners
from streamkm.kernels.nearest import assign_labels
from streamkm.kernels.threads import parallel_for

#: A coreset point absorbs a row whose squared distance is at most this multiple of its mean squared radius.
_ABSORPTION_FACTOR = 2.0
#: The target maximum of multiply-adds for comparing one point with the other points of its cell.
_MAX_COMPARISON_COST = 4096


def compute_coreset_size(k: int) -> int:
    """Return the target number of coreset points for `k` clusters."""
    return max(256, 8 * k)


def compute_sampling_budget(k: int, feature_count: int = 1) -> int:
    """Return the stream length up to which nearly every record is sampled into the coreset.

    A sampled row is compared with all points of its cluster, so a small `k` and a large `feature_count` lower it.
    """
    return max(512, 16 * k, min(4096, 2**24 * k // (compute_coreset_size(k) * max(feature_count, 1))))


class Coreset:
    """Weighted points that approximate a stream.

    Each row of `samples` holds a point's features (NaN if missing), its weight, and its scatter: the weighted sum of
    squared distances from the point to the records merged into it.
    """

    def __init__(self, samples: ndarray) -> None:
        self.samples = samples

    @classmethod
    def from_rows(cls, rows: ndarray, weights: ndarray) -> Coreset:
        """Return a coreset with one point of zero scatter for each of `rows`."""
        return cls(np.column_stack([rows, weights, np.zeros(len(rows))]))

    def __len__(self) -> int:
        return len(self.samples)

    @functools.cached_property
    def rows(self) -> ndarray:
        return self.samples[:, :-2].copy()

    @functools.cached_property
    def weights(self) -> ndarray:
        return self.samples[:, -2].copy()

    @property
    def scatter(self) -> ndarray:
        return self.samples[:, -1]

    def impute_rows(self, centers: ndarray) -> ndarray:
        """Return `rows` with each missing value imputed from the nearest of `centers`."""
        is_missing = np.isnan(self.rows)
        return (
            np.where(is_missing, centers[assign_labels(self.rows, centers)], self.rows)
            if is_missing.any()
            else self.rows
        )

    def to_points(self, centers: ndarray) -> Points:
        """Return the weighted points, with missing values imputed from `centers`."""
        return Points(self.impute_rows(centers), self.weights)

    def _assign_cells(self, centers: ndarray) -> tuple[ndarray, int]:
        """Return each point's cell index, and the cell count.

        A cell is a cluster of `centers`. Large clusters are subdivided to reduce the number of pairs to compare.
        """
        labels = assign_labels(self.rows, centers)
        feature_count = int(centers.any(axis=0).sum())
        cells_per_cluster = min(8, len(self) * (feature_count + 32) // (len(centers) * _MAX_COMPARISON_COST))
        if cells_per_cluster < 2:
            return labels, len(centers)
        pivots = Coreset(self.samples[-cells_per_cluster:]).impute_rows(centers)
        return labels * cells_per_cluster + assign_labels(self.rows, pivots), len(centers) * cells_per_cluster

    def compress(self, centers: ndarray, size: int) -> Coreset:
        """Return a new coreset of at most 1.25 times `size` points, by merges within each cluster of `centers`."""
        cells, cell_count = self._assign_cells(centers)
        order = cells.argsort(kind="stable")
        order = order[self.weights[order] > 1e-300]
        offsets = cells[order].searchsorted(np.arange(cell_count + 1))
        feature_order = compute_column_order(centers)
        rows = np.empty((len(order), len(feature_order)))
        gather_submatrix(self.samples, order, feature_order, rows)
        statistics = self.samples[order, -2:]  # weight and scatter
        cost_per_cell = 4 * len(feature_order) * (len(rows) / cell_count) ** 2
        parallel_for(
            lambda chunk: absorb_close_samples(
                rows, statistics, offsets[chunk.start : chunk.stop + 1], _ABSORPTION_FACTOR
            ),
            cell_count,
            cost_per_cell,
        )
        point_count = np.count_nonzero(statistics[:, 0])
        partners = np.empty(len(rows), np.intp)
        costs = np.empty(len(rows))

        def find_partners(chunk: slice) -> None:
            find_merge_partners(rows, statistics, offsets[chunk.start : chunk.stop + 1], partners, costs)

        while point_count > size + size // 4:
            parallel_for(find_partners, cell_count, cost_per_cell)
            candidates = costs.argsort(kind="stable")[: min(point_count - size, point_count // 2)]
            point_count -= merge_partners(rows, statistics, partners, candidates, costs[candidates[-1]])
        remaining_indices = np.flatnonzero(statistics[:, 0])
        samples = np.empty((len(remaining_indices), len(feature_order) + 2))
        gather_submatrix(rows, remaining_indices, feature_order.argsort(), samples)
        samples[:, -2:] = statistics[remaining_indices]
        return Coreset(samples)
