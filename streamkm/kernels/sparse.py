"""K-means kernels for rows in compressed sparse row (CSR) format.

Distances use the expansion |x|^2 + |c|^2 - 2 x.c. Centroids are stored transposed, with shape (features, k), so each
nonzero value of a row needs one contiguous pass over the centroids.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from streamkm.kernels.distance import INVALID_LABEL, MAX_MAGNITUDE
from streamkm.kernels.jit import jit_inline, jit_kernel, jit_no_alloc, jit_per_record
from streamkm.kernels.simd import as_index, view_as_row


class CsrRows(NamedTuple):
    """The row offsets, column indices and nonzero values of a SciPy CSR matrix."""

    indptr: ndarray
    indices: ndarray
    values: ndarray


class CenterSums(NamedTuple):
    """Centroids stored as unnormalized sums, so that an online update writes only a record's nonzero features."""

    sums: ndarray  # (features, k)
    weights: ndarray  # (k,)
    squared_norms: ndarray  # (k,): the squared norm of each sum
    dot_products: ndarray  # (k,): scratch buffer


@jit_inline
def _compute_dot_products(rows: CsrRows, i: int, columns: ndarray, out: ndarray) -> float:
    """Write the sparse-dense products of row `i` and `columns` to `out`, and return the row's squared norm.

    A feature whose index is past the end of `columns` is treated as 0 in every centroid.
    """
    for c in range(len(out)):
        out[c] = 0.0
    squared_norm = 0.0
    for n in range(rows.indptr[i], rows.indptr[i + 1]):
        value = rows.values[n]
        squared_norm += value * value
        if rows.indices[n] < len(columns):
            center_values = columns[np.uintp(rows.indices[n])]
            for c in range(len(out)):
                out[c] += value * center_values[c]
    return squared_norm


@jit_kernel
def fill_labels(
    rows: CsrRows, transposed_centers: ndarray, squared_norms: ndarray, labels: ndarray, squared_errors: ndarray
) -> None:
    """Lloyd's assignment step: fill `labels` and `squared_errors`, given the centroids and their `squared_norms`."""
    dot_products = np.empty(len(squared_norms))
    for i in range(len(labels)):
        row_squared_norm = _compute_dot_products(rows, i, transposed_centers, dot_products)
        label = 0
        best = np.inf
        for c in range(len(dot_products)):
            if squared_norms[c] - 2 * dot_products[c] < best:
                best = squared_norms[c] - 2 * dot_products[c]
                label = c
        labels[i] = label
        squared_errors[i] = max(0.0, row_squared_norm + best)


@jit_no_alloc
def update_sums(rows: CsrRows, weights: ndarray, old_labels: ndarray, new_labels: ndarray, sums: ndarray) -> None:
    """Incrementally update the cluster `sums` for the rows whose label changed. An old label of -1 means unassigned."""
    for i in range(len(new_labels)):
        if old_labels[i] != new_labels[i]:
            for n in range(rows.indptr[i], rows.indptr[i + 1]):
                sums[rows.indices[n], new_labels[i]] += weights[i] * rows.values[n]
                if old_labels[i] >= 0:
                    sums[rows.indices[n], old_labels[i]] -= weights[i] * rows.values[n]


@jit_no_alloc
def update_centers(
    sums: ndarray, scales: ndarray, transposed_centers: ndarray, squared_norms: ndarray, squared_shifts: ndarray
) -> None:
    """Lloyd's update step: set the centroids to `sums * scales`, and add to `squared_norms` and `squared_shifts`.

    A centroid whose scale is 0 is left unchanged.
    """
    for j in range(len(sums)):
        for c in range(len(scales)):
            value = sums[j, c] * scales[c] if scales[c] else transposed_centers[j, c]
            squared_shifts[c] += (value - transposed_centers[j, c]) ** 2
            squared_norms[c] += value * value
            transposed_centers[j, c] = value


@jit_kernel
def select_best_candidate(
    rows: CsrRows, weights: ndarray, squared_errors: ndarray, candidates: ndarray, scratch: ndarray
) -> int:
    """One step of greedy k-means++: return the row index in `candidates` that minimizes the inertia as a new centroid.

    `squared_errors` is updated for that centroid. `scratch` has shape (features, candidates) and must be all zeros.
    """
    squared_norms = np.zeros(len(candidates))
    for c, i in enumerate(candidates):
        for n in range(rows.indptr[i], rows.indptr[i + 1]):
            scratch[rows.indices[n], c] = rows.values[n]
            squared_norms[c] += rows.values[n] ** 2
    distances = np.empty((len(squared_errors), len(candidates)))
    inertias = np.zeros(len(candidates))
    for i in range(len(squared_errors)):
        row_squared_norm = _compute_dot_products(rows, i, scratch, distances[i])
        for c in range(len(candidates)):
            distances[i, c] = min(
                squared_errors[i], max(0.0, row_squared_norm + squared_norms[c] - 2 * distances[i, c])
            )
            inertias[c] += weights[i] * distances[i, c]
    for c, i in enumerate(candidates):
        for n in range(rows.indptr[i], rows.indptr[i + 1]):
            scratch[rows.indices[n], c] = 0.0
    best = inertias.argmin()
    for i in range(len(squared_errors)):
        squared_errors[i] = distances[i, best]
    squared_errors[candidates[best]] = 0.0
    return candidates[best]


@jit_inline
def _find_nearest(state: CenterSums, is_spherical: bool) -> int:
    """Return the index of the nearest centroid of positive weight, given a row's `state.dot_products`."""
    label = 0
    best = np.inf
    for c in range(len(state.weights)):
        if state.weights[c] > 0:
            divisor = np.sqrt(state.squared_norms[c]) if is_spherical else state.weights[c]
            distance = (state.squared_norms[c] / divisor - 2 * state.dot_products[c]) / divisor
            if distance < best:
                best = distance
                label = c
    return label


@jit_inline
def _learn_row(rows: CsrRows, i: int, weight: float, state: CenterSums, is_spherical: bool) -> int:
    """Add row `i` to the sum of its nearest centroid. Return its label, or `INVALID_LABEL` for an invalid row."""
    squared_norm = _compute_dot_products(rows, i, state.sums, state.dot_products)
    if not squared_norm <= MAX_MAGNITUDE * MAX_MAGNITUDE or (is_spherical and not squared_norm):
        return INVALID_LABEL
    c = _find_nearest(state, is_spherical)
    scale = weight / np.sqrt(squared_norm) if is_spherical else weight
    for n in range(rows.indptr[i], rows.indptr[i + 1] if weight else 0):
        state.sums[np.uintp(rows.indices[n]), c] += scale * rows.values[n]
    state.squared_norms[c] += scale * (2 * state.dot_products[c] + scale * squared_norm)
    state.weights[c] += weight
    return c


@jit_no_alloc
def learn_rows(rows: CsrRows, weights: ndarray, state: CenterSums, is_spherical: bool, labels: ndarray) -> None:
    """Sequential k-means (MacQueen, 1967): update the nearest centroid after each row, and fill `labels`.

    A row with weight 0 is labeled but not learned.
    """
    for i in range(len(labels)):
        labels[i] = _learn_row(rows, i, weights[i], state, is_spherical)


@jit_per_record
def learn_record(
    sums: ndarray,
    weights: ndarray,
    squared_norms: ndarray,
    dot_products: ndarray,
    offsets: ndarray,
    record: bytes,
    weight: float,
    is_spherical: bool,
) -> int:
    """Sequential k-means update with one `record`. Return its label, or `INVALID_LABEL` if it is invalid.

    `record` packs the feature indices and then the values, all as float64. `offsets` is a scratch buffer of two
    integers, of which the first must be 0.
    """
    row = view_as_row(record)[0]
    offsets[1] = len(row) // 2
    rows = CsrRows(offsets, row[: offsets[1]], row[offsets[1] :])
    return _learn_row(rows, as_index(0), weight, CenterSums(sums, weights, squared_norms, dot_products), is_spherical)
