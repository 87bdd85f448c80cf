"""The transformation from the user's units to the space in which distances are measured.

A raw row holds a key for each categorical feature, and then the numeric features. A scaled row holds
`CATEGORY_COLUMN_COUNT` values for each categorical feature, which are its rarity and a code derived from its key, and
then the numeric features. A known category has its code key in the scaling, and an unknown one uses its own key.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from streamkm.kernels.distance import clamp_nonnegative
from streamkm.kernels.jit import jit_inline, jit_no_alloc
from streamkm.kernels.simd import load_f64x4, reduce_sum, select_less, splat, sqrt, store_f64x4

CATEGORY_COLUMN_COUNT = 5
#: Scaled values are linear up to this and grow as a fourth root beyond it, so that no feature dominates a distance.
KNEE = 6.0
_MAX_Z_SCORE = 1e30


class Scaling(NamedTuple):
    numeric: ndarray  # (2, numeric features): the center and the inverse scale; NaN while unknown
    rarities: ndarray  # (3, known categories): their sorted keys, their rarities and their code keys
    unseen: ndarray  # for each categorical feature, the rarity of a value that is not known

    @property
    def center(self) -> ndarray:
        return self.numeric[0]

    @property
    def inverse_scale(self) -> ndarray:
        return self.numeric[1]

    @property
    def category_keys(self) -> ndarray:
        return self.rarities[0]

    def has_same_numeric_scaling(self, other: Scaling) -> bool:
        """Return whether `other` scales the numeric features identically."""
        return self.numeric is other.numeric or np.array_equal(self.numeric, other.numeric, equal_nan=True)


@jit_inline
def _look_up_category(key: float, rarities: ndarray, unseen_rarity: float) -> tuple[float, float]:
    """Return the rarity and the code key of the category `key`."""
    low = 0
    high = rarities.shape[1]
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if rarities[0, middle] < key else (low, middle)
    is_known = low < rarities.shape[1] and rarities[0, low] == key
    return (rarities[1, low], rarities[2, low]) if is_known else (unseen_rarity, key)


@jit_inline
def scale_row(raw: ndarray, i: int, scaling: Scaling, out: ndarray, n: int) -> None:
    numeric = scaling.numeric
    categorical_count = len(scaling.unseen)
    for f in range(categorical_count):
        rarity, key = _look_up_category(raw[i, f], scaling.rarities, scaling.unseen[f])
        out[n, f * CATEGORY_COLUMN_COUNT] = rarity if key == key else np.nan
        for slot in range(1, CATEGORY_COLUMN_COUNT):  # one byte of the key each, with variance 1/4
            out[n, f * CATEGORY_COLUMN_COUNT + slot] = (
                (((np.int64(key) >> 8 * slot) & 255) - 127.5) / 148 if key == key else np.nan
            )
    for j in range(0, numeric.shape[1], 4):
        z = (load_f64x4(raw, i, categorical_count + j) - load_f64x4(numeric, 0, j)) * load_f64x4(numeric, 1, j)
        if reduce_sum(clamp_nonnegative(z * z - KNEE * KNEE)) > 0:
            zero = splat(z, 0)
            knee = splat(z, KNEE)
            size = select_less(z, zero, zero - z, z)
            compressed = (
                sqrt(sqrt(select_less(size, zero + _MAX_Z_SCORE, size, zero + _MAX_Z_SCORE) / KNEE)) * (4 * KNEE)
                - 3 * KNEE
            )
            z = select_less(knee, size, select_less(z, zero, zero - compressed, compressed), z)
        store_f64x4(out, n, categorical_count * CATEGORY_COLUMN_COUNT + j, z)


@jit_no_alloc
def scale_rows(raw: ndarray, scaling: Scaling, out: ndarray) -> None:
    for i in range(len(raw)):
        scale_row(raw, i, scaling, out, i)


@jit_inline
def unscale_value(z: float, scaling: Scaling, j: int) -> float:
    """Return the value of numeric feature `j` whose scaled value is `z`."""
    if abs(z) > KNEE:
        z = np.sign(z) * KNEE * ((abs(z) + 3 * KNEE) / (4 * KNEE)) ** 4.0
    return scaling.numeric[0, j] + z / scaling.numeric[1, j]


@jit_no_alloc
def unscale_rows(values: ndarray, scaling: Scaling) -> None:
    """Convert the scaled numeric features in `values` in place."""
    for i in range(len(values)):
        for j in range(values.shape[1]):
            values[i, j] = unscale_value(values[i, j], scaling, j)
