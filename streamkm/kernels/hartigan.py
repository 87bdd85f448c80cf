"""Hartigan's method for k-means (Hartigan, Clustering Algorithms, 1975).

A row is transferred to another cluster whenever that reduces the inertia, including the effect of the transfer on
both centroids.
"""

import numpy as np
from numpy import ndarray

from streamkm.kernels.distance import compute_squared_distance, find_two_nearest
from streamkm.kernels.jit import jit_inline, jit_internal, jit_kernel
from streamkm.kernels.simd import load_f64x4, store_f64x4

_MAX_PASSES = 12
_RELATIVE_TOLERANCE = 1e-9


@jit_inline
def _update_mean(rows: ndarray, i: int, weight: float, centers: ndarray, cluster_weights: ndarray, c: int) -> None:
    """Add `rows[i]` to the running mean `centers[c]`, or remove it if `weight` is negative."""
    cluster_weights[c] += weight
    for j in range(0, rows.shape[1], 4):
        center = load_f64x4(centers, c, j)
        store_f64x4(centers, c, j, center + (load_f64x4(rows, i, j) - center) * (weight / cluster_weights[c]))


@jit_internal
def _run_hartigan(
    rows: ndarray, weights: ndarray, centers: ndarray, labels: ndarray, cluster_weights: ndarray
) -> float:
    """Run Hartigan's method on `centers` in place, and return the inertia of the last pass.

    `labels` and `cluster_weights` are scratch buffers.
    """
    for c in range(len(centers)):
        cluster_weights[c] = 0
    for i in range(len(rows)):
        labels[i] = find_two_nearest(rows, i, centers)[0]
    for i in range(len(rows)):
        if weights[i] > 0:
            _update_mean(rows, i, weights[i], centers, cluster_weights, labels[i])
    inertia = 0.0
    for _ in range(_MAX_PASSES):
        inertia = 0.0
        has_changed = False
        for i in range(len(rows)):
            weight = weights[i]
            source = labels[i]
            distance = compute_squared_distance(rows, i, centers, source)
            inertia += weight * distance
            if not 0 < weight < cluster_weights[source] * (1 - _RELATIVE_TOLERANCE):
                continue
            target = source
            min_cost = (
                distance * cluster_weights[source] / (cluster_weights[source] - weight) * (1 - _RELATIVE_TOLERANCE)
            )
            for c in range(len(centers)):
                cost = compute_squared_distance(rows, i, centers, c) * cluster_weights[c]
                if cost < min_cost * (cluster_weights[c] + weight) and c != source:
                    target = c
                    min_cost = cost / (cluster_weights[c] + weight)
            if target != source:
                _update_mean(rows, i, -weight, centers, cluster_weights, source)
                _update_mean(rows, i, weight, centers, cluster_weights, target)
                labels[i] = target
                has_changed = True
        if not has_changed:
            break
    return inertia


@jit_inline
def _copy_row(source: ndarray, i: int, target: ndarray, c: int) -> None:
    """Copy `source[i]` to `target[c]`."""
    for j in range(source.shape[1]):
        target[c, j] = source[i, j]


@jit_kernel
def run_hartigan_with_swaps(rows: ndarray, weights: ndarray, centers: ndarray, swaps: ndarray) -> None:
    """Optimize `centers` in place by Hartigan's method and random swap (Fränti and Kivijärvi, 2000).

    Each (centroid index, row index) pair in `swaps` is one trial: the centroid is replaced by the row, Hartigan's
    method is run again, and the result is accepted if its inertia is lower.
    """
    labels = np.empty(len(rows), np.intp)
    cluster_weights = np.empty(len(centers))
    trial_centers = np.empty(centers.shape)
    best_inertia = _run_hartigan(rows, weights, centers, labels, cluster_weights)
    for trial in range(len(swaps)):
        for c in range(len(centers)):
            _copy_row(centers, c, trial_centers, c)
        _copy_row(rows, swaps[trial, 1], trial_centers, swaps[trial, 0])
        inertia = _run_hartigan(rows, weights, trial_centers, labels, cluster_weights)
        if inertia < best_inertia:
            best_inertia = inertia
            for c in range(len(centers)):
                _copy_row(trial_centers, c, centers, c)
