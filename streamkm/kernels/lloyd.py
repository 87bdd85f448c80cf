"""Lloyd's iteration with Hamerly's bounds (Hamerly, Making k-means even faster, 2010).

Each row has a *margin*: a lower bound on the distance to its second-nearest centroid minus the distance to its assigned
centroid. Centroid shifts decrease the margin, and a row is searched again only when its margin is not positive.
Cluster sums are updated incrementally, for the rows whose labels change.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from streamkm.kernels.jit import jit_inline, jit_kernel, jit_no_alloc
from streamkm.kernels.nearest import Workspace, allocate_workspace, label_tile, load_centers
from streamkm.kernels.simd import WIDE_LANES, as_index, load_f64x4, reduce_sum, store_f64x4, zero_f64x4


class ClusterSums(NamedTuple):
    """Per-cluster sufficient statistics of each partition of the rows.

    Partitions are reduced in index order, so the result does not depend on thread scheduling.
    """

    origin: ndarray  # (1, d): subtracted from each row before summation, to preserve precision at large offsets
    sums: ndarray  # (partitions, k, d)
    weights: ndarray  # (partitions, k)
    counts: ndarray  # (partitions, k): rows of positive weight

    @classmethod
    def from_shape(cls, origin: ndarray, partition_count: int, k: int) -> ClusterSums:
        """Return zeroed statistics relative to `origin`."""
        sums = np.zeros((partition_count, k, origin.shape[1]))
        return cls(origin, sums, np.zeros((partition_count, k)), np.zeros((partition_count, k), np.int64))


@jit_inline
def _accumulate_row(rows: ndarray, i: int, weight: float, stats: ClusterSums, partition: int, c: int) -> None:
    """Add `rows[i]` to the statistics of cluster `c`, or remove it if `weight` is negative."""
    sums = stats.sums[partition]
    for j in range(0, rows.shape[1], 4):
        store_f64x4(
            sums, c, j, load_f64x4(sums, c, j) + (load_f64x4(rows, i, j) - load_f64x4(stats.origin, 0, j)) * weight
        )
    stats.weights[partition, c] += weight
    stats.counts[partition, c] += (weight > 0) - (weight < 0)


@jit_inline
def _reassign_row(
    rows: ndarray, i: int, weight: float, labels: ndarray, new_label: int, stats: ClusterSums, partition: int
) -> None:
    """Set `labels[i]` to `new_label`, and transfer the row between the clusters in `stats`."""
    if new_label != labels[i]:
        if labels[i] >= 0:
            _accumulate_row(rows, i, -weight, stats, partition, labels[i])
        _accumulate_row(rows, i, weight, stats, partition, new_label)
        labels[i] = new_label


@jit_no_alloc
def _update_partition(
    rows: ndarray,
    weights: ndarray,
    centers: ndarray,
    margin_decrements: ndarray,
    labels: ndarray,
    margins: ndarray,
    stats: ClusterSums,
    partition: int,
    workspace: Workspace,
) -> None:
    """Hamerly's assignment step for one `partition`. Rows that fail the bound test are searched a tile at a time."""
    n = len(rows)
    partition_count = len(stats.sums)
    i = n * partition // partition_count
    stop = n * (partition + 1) // partition_count
    while i < stop:
        pending_count = 0
        while i < stop and pending_count < WIDE_LANES:
            margins[i] -= margin_decrements[np.uintp(labels[i] + 1)]
            workspace.row_indices[np.uintp(pending_count)] = i
            pending_count += not margins[i] > 0
            i += 1
        if pending_count:
            label_tile(rows, centers, workspace, pending_count, True)
        for r in range(pending_count):
            row_index = workspace.row_indices[r]
            label = workspace.labels[0, r]
            margins[row_index] = workspace.bounds[1, r] - workspace.bounds[0, r]
            _reassign_row(rows, row_index, weights[row_index], labels, label, stats, partition)


@jit_no_alloc
def reassign_rows(
    rows: ndarray, weights: ndarray, row_indices: ndarray, new_labels: ndarray, labels: ndarray, stats: ClusterSums
) -> None:
    """Copy `new_labels` to `labels` at `row_indices`, and incrementally update `stats`, which has one partition."""
    for r in range(len(row_indices)):
        _reassign_row(
            rows, row_indices[r], weights[row_indices[r]], labels, new_labels[row_indices[r]], stats, as_index(0)
        )


@jit_kernel
def update_labels(
    rows: ndarray,
    weights: ndarray,
    centers: ndarray,
    margin_decrements: ndarray,
    labels: ndarray,
    margins: ndarray,
    stats: ClusterSums,
    start: int,
    stop: int,
) -> None:
    """Hamerly's assignment step: update `labels`, `margins` and `stats` for the partitions in `range(start, stop)`.

    On the first call, `labels` must be -1 and `margins` 0. `margin_decrements[c + 1]` is an upper bound on how much
    the last centroid update decreased the margin of a row in cluster `c`.
    """
    workspace = allocate_workspace(np.empty((1, rows.shape[1]), rows.dtype), len(centers))
    load_centers(workspace, centers)
    for partition in range(start, stop):
        _update_partition(rows, weights, centers, margin_decrements, labels, margins, stats, partition, workspace)


@jit_inline
def _compute_mean(stats: ClusterSums, c: int, j: int, cluster_weight: float) -> Any:
    """Return features `j` to `j + 3` of the mean of cluster `c`, reduced over all partitions."""
    sums = zero_f64x4()
    for partition in range(len(stats.sums)):
        sums = sums + load_f64x4(stats.sums[partition], c, j)
    return load_f64x4(stats.origin, 0, j) + sums / cluster_weight


@jit_no_alloc
def update_centers(
    stats: ClusterSums, centers: ndarray, margin_decrements: ndarray, is_spherical: bool
) -> tuple[float, int]:
    """Lloyd's update step: set each of `centers` to its cluster's mean, normalized if `is_spherical`.

    Fill `margin_decrements` for `update_labels`. Return the sum of the squared shifts and the number of empty clusters.
    """
    squared_shift = 0.0
    empty_count = 0
    max_shift = 0.0
    second_max_shift = 0.0
    for c in range(len(centers)):
        cluster_weight = 0.0
        row_count = 0
        for partition in range(len(stats.sums)):
            cluster_weight += stats.weights[partition, c]
            row_count += stats.counts[partition, c]
        squares = zero_f64x4()
        if row_count == 0 or cluster_weight <= 0:
            empty_count += 1
        else:
            mean_squares = zero_f64x4()
            for j in range(0, centers.shape[1] * is_spherical, 4):
                mean_squares = mean_squares + _compute_mean(stats, c, j, cluster_weight) * _compute_mean(
                    stats, c, j, cluster_weight
                )
            norm = np.sqrt(reduce_sum(mean_squares)) or 1.0
            for j in range(0, centers.shape[1], 4):
                mean = _compute_mean(stats, c, j, cluster_weight) / norm
                difference = mean - load_f64x4(centers, c, j)
                squares = squares + difference * difference
                store_f64x4(centers, c, j, mean)
        squared_shift += reduce_sum(squares)
        shift = margin_decrements[c + 1] = np.sqrt(reduce_sum(squares))
        second_max_shift = max(second_max_shift, min(max_shift, shift))
        max_shift = max(max_shift, shift)
    for c in range(len(centers)):
        margin_decrements[c + 1] += second_max_shift if margin_decrements[c + 1] == max_shift else max_shift
    return squared_shift, empty_count
