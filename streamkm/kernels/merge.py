"""Compression of the online coreset by agglomerative merging with Ward's criterion (Ward, 1963).

Sample i is the point `points[i]`. Its weight is `moments[i, 0]`, and its scatter, the weighted sum of squared distances
from its merged records to the point, is `moments[i, 1]`. A sample that is merged into another gets weight 0.

Samples are sorted by cluster, and group g is `range(group_starts[g], group_starts[g + 1])`. Only samples in the same
group are compared, so the cost per sample is a small multiple of the feature count, independent of k.
"""

import numpy as np
from numpy import ndarray

from streamkm.kernels.distance import compute_squared_distance
from streamkm.kernels.jit import jit_internal, jit_no_alloc


@jit_no_alloc
def gather_submatrix(source: ndarray, row_indices: ndarray, column_indices: ndarray, out: ndarray) -> None:
    """Copy the submatrix of `source` at `row_indices` and `column_indices` to the leading columns of `out`."""
    for i in range(len(row_indices)):
        for j in range(len(column_indices)):
            out[i, j] = source[np.uintp(row_indices[i]), np.uintp(column_indices[j])]


@jit_internal
def _compute_ward_cost(points: ndarray, moments: ndarray, a: int, b: int) -> float:
    """Return Ward's criterion: the increase in scatter from merging samples `a` and `b`."""
    return (
        compute_squared_distance(points, a, points, b)
        * moments[a, 0]
        * (moments[b, 0] / (moments[a, 0] + moments[b, 0]))
    )


@jit_internal
def _merge_samples(points: ndarray, moments: ndarray, a: int, b: int) -> None:
    """Merge sample `b` into `a` as a weighted mean. A feature that is NaN in one sample takes the other's value."""
    moments[a, 1] += moments[b, 1] + _compute_ward_cost(points, moments, a, b)
    moments[a, 0] += moments[b, 0]
    fraction = moments[b, 0] / moments[a, 0]
    for j in range(points.shape[1]):
        old = points[a, j]
        new = points[b, j]
        points[a, j] = new if old != old else old if new != new else old + (new - old) * fraction
    moments[b, 0] = moments[b, 1] = 0.0


@jit_no_alloc
def absorb_close_samples(points: ndarray, moments: ndarray, group_starts: ndarray, max_ratio: float) -> None:
    """Leader clustering: merge each sample with no scatter into the nearest earlier sample, if it is close enough.

    Their squared distance must be at most `max_ratio` times the earlier sample's scatter per unit of weight.
    """
    for group in range(len(group_starts) - 1):
        start = write_index = group_starts[group]
        for b in range(start, group_starts[group + 1]):
            a = start
            min_distance = np.inf
            for candidate in range(start, write_index):
                distance = compute_squared_distance(points, candidate, points, b)
                if distance < min_distance:
                    a = candidate
                    min_distance = distance
            if write_index > start and moments[b, 1] == 0 and min_distance * moments[a, 0] <= max_ratio * moments[a, 1]:
                _merge_samples(points, moments, a, b)
                continue
            for j in range(points.shape[1]):  # Compacting the unmerged samples shortens the scan above.
                points[write_index, j] = points[b, j]
            weight = moments[b, 0]
            scatter = moments[b, 1]
            moments[b, 0] = 0.0
            moments[write_index, 0] = weight
            moments[write_index, 1] = scatter
            write_index += 1


@jit_no_alloc
def find_merge_partners(
    points: ndarray, moments: ndarray, group_starts: ndarray, partners: ndarray, costs: ndarray
) -> None:
    """For each sample, write to `partners` the earlier sample with the lowest Ward cost, and to `costs` that cost."""
    for group in range(len(group_starts) - 1):
        for b in range(group_starts[group], group_starts[group + 1]):
            partners[b] = b
            costs[b] = np.inf
            for a in range(group_starts[group], b if moments[b, 0] > 0 else 0):
                if moments[a, 0] > 0:
                    cost = _compute_ward_cost(points, moments, a, b)
                    if cost < costs[b]:
                        partners[b] = a
                        costs[b] = cost


@jit_no_alloc
def merge_partners(points: ndarray, moments: ndarray, partners: ndarray, order: ndarray, max_cost: float) -> int:
    """Merge each sample in `order` into its partner, and return the number of merges.

    A merge changes later costs, so each merge after the first is skipped if its Ward cost now exceeds `max_cost`.
    """
    merge_count = 0
    for b in order:
        a = partners[b]
        while moments[a, 0] == 0:
            a = partners[a]
        if a != b and (merge_count == 0 or _compute_ward_cost(points, moments, a, b) <= max_cost):
            _merge_samples(points, moments, a, b)
            merge_count += 1
    return merge_count
