"""An immutable set of centroids with their scaling, which assigns records to clusters."""

import functools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from streamkm.cluster.stream.category_counts import CategoryCounts
from streamkm.cluster.stream.scaling import apply_scaling, invert_scaling
from streamkm.kernels.distance import compute_column_order, compute_pairwise_squared_distances
from streamkm.kernels.jit import jit_inline, jit_no_alloc
from streamkm.kernels.scaling import CATEGORY_COLUMN_COUNT, Scaling
from streamkm.kernels.simd import VECTOR_LANES, as_index, fma, load_vector, splat, store_vector
from streamkm.kernels.threads import parallel_for

#: The number of centroids whose distances are accumulated together.
BLOCK_SIZE = 3 * VECTOR_LANES
#: A centroid's category is decoded among this many of the most frequent categories.
_DECODED_CATEGORY_COUNT = 32


class PackedCentroids(NamedTuple):
    """Centroids in the memory layout of `compute_centroid_distances`."""

    columns: ndarray  # (scaled columns, k padded to a multiple of BLOCK_SIZE) of float32, with the rows in `order`
    order: ndarray

    @classmethod
    def from_centers(cls, centers: ndarray) -> PackedCentroids:
        order = compute_column_order(centers)
        columns = np.zeros((centers.shape[1], -(-len(centers) // BLOCK_SIZE) * BLOCK_SIZE), np.float32)
        columns[:, : len(centers)] = centers.T[order]
        return cls(columns, order)


@jit_inline
def _add_column(z: ndarray, i: int, packed: Any, column: int, start: int, sums: Any) -> Any:
    value = np.float32(z[i, as_index(packed.order[as_index(column)])])
    if value != value:
        return sums
    a = load_vector(packed.columns, column, start) - value
    b = load_vector(packed.columns, column, start + VECTOR_LANES) - value
    c = load_vector(packed.columns, column, start + 2 * VECTOR_LANES) - value
    return fma(a, a, sums[0]), fma(b, b, sums[1]), fma(c, c, sums[2])


@jit_inline
def compute_centroid_distances(z: ndarray, i: int, packed: Any, out: ndarray, out_row: int) -> None:
    """Write the squared distances from scaled row `i` to every centroid. A missing value adds nothing.

    Scaled values are of order 1, so float32 is precise enough.
    """
    column_count = len(packed.order)
    zero = splat(load_vector(out, out_row, 0), 0)
    for start in range(0, packed.columns.shape[1], BLOCK_SIZE):
        even = odd = zero, zero, zero  # two sets of sums hide the latency of the multiply-add
        for column in range(1, column_count, 2):
            even = _add_column(z, i, packed, column - 1, start, even)
            odd = _add_column(z, i, packed, column, start, odd)
        if column_count % 2:
            even = _add_column(z, i, packed, column_count - 1, start, even)
        store_vector(out, out_row, start, even[0] + odd[0])
        store_vector(out, out_row, start + VECTOR_LANES, even[1] + odd[1])
        store_vector(out, out_row, start + 2 * VECTOR_LANES, even[2] + odd[2])


@jit_no_alloc
def _assign_rows(
    z: ndarray, packed: PackedCentroids, cluster_count: int, squares: ndarray, labels: ndarray, distances: ndarray
) -> None:
    for i in range(len(z)):
        compute_centroid_distances(z, as_index(i), packed, squares, as_index(0))
        label = 0
        minimum = squares[0, 0]
        for c in range(1, cluster_count):
            if squares[0, c] < minimum:
                label = c
                minimum = squares[0, c]
        labels[i] = label
        distances[i] = np.sqrt(np.float64(minimum))


@dataclass(frozen=True, eq=False)
class CentroidModel:
    """The state of a model after one learning step. Each step publishes a new instance."""

    features: tuple[Hashable, ...]
    scaling: Scaling
    centers: ndarray
    """In scaled units."""
    shares: ndarray
    """Each cluster's fraction of the learned weight."""
    ids: ndarray
    category_counts: tuple[CategoryCounts, ...]
    """One entry for each categorical feature."""
    category_names: Mapping[float, str]
    path_lengths: ndarray
    """The total distance that each centroid has moved."""
    record_count: int
    is_ready: bool
    """False for a provisional fit during the warm-up."""

    def __deepcopy__(self, _: object) -> CentroidModel:
        return self

    @functools.cached_property
    def packed(self) -> PackedCentroids:
        return PackedCentroids.from_centers(self.centers)

    def assign(self, raw: ndarray) -> tuple[ndarray, ndarray]:
        """Return the index of each row's nearest centroid, and its distance in scaled units."""
        labels = np.empty(len(raw), np.int32)
        distances = np.empty(len(raw))
        packed = self.packed

        def assign_slice(rows: slice) -> None:
            squares = np.zeros((1, packed.columns.shape[1]), np.float32)
            z = apply_scaling(raw[rows], self.scaling)
            _assign_rows(z, packed, len(self.centers), squares, labels[rows], distances[rows])

        parallel_for(assign_slice, len(raw), 2 * self.centers.size)
        return labels, distances

    def decode_categories(self, z: ndarray) -> ndarray:
        """Return, for each point of `z` and each categorical feature, the frequent category nearest in code, or NaN."""
        keys = np.full((len(z), len(self.category_counts)), np.nan)
        for feature, counts in enumerate(self.category_counts):
            frequent = counts.get_most_frequent(_DECODED_CATEGORY_COUNT)
            if len(frequent):
                raw = np.full((len(frequent), len(self.features)), np.nan)
                raw[:, feature] = frequent
                columns = np.s_[:, feature * CATEGORY_COLUMN_COUNT + 1 : (feature + 1) * CATEGORY_COLUMN_COUNT]
                codes = apply_scaling(raw, self.scaling)[columns]
                keys[:, feature] = frequent[compute_pairwise_squared_distances(z[columns].copy(), codes).argmin(axis=1)]
        return keys

    def convert_to_records(self, z: ndarray) -> list[dict[Any, Any]]:
        """Return the scaled points `z` as records in the user's units."""
        numbers = invert_scaling(z, self.scaling)
        rows = zip(
            self.decode_categories(z).tolist(),
            np.where(np.isnan(numbers), np.array(None), numbers).tolist(),
            strict=True,
        )
        return [
            dict(zip(self.features, [*map(self.category_names.get, keys), *values], strict=True))
            for keys, values in rows
        ]
