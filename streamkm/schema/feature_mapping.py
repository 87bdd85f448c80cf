"""Maps a model's features to their indices before a change of features."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy import ndarray

#: The index of a feature that did not exist before.
NEW = -1


@dataclass(frozen=True)
class FeatureMapping:
    categorical: ndarray
    """For each categorical feature, its index among the previous categorical features."""
    numeric: ndarray
    """For each numeric feature, its index among the previous numeric features."""
    previous_categorical_count: int

    @classmethod
    def from_features(
        cls, old: Sequence[Hashable], old_categorical_count: int, new: Sequence[Hashable], new_categorical_count: int
    ) -> FeatureMapping:
        def find_indices(previous_names: Sequence[Hashable], names: Sequence[Hashable]) -> ndarray:
            indices = {name: index for index, name in enumerate(previous_names)}
            return np.array([indices.get(name, NEW) for name in names], np.intp)

        return cls(
            find_indices(old[:old_categorical_count], new[:new_categorical_count]),
            find_indices(old[old_categorical_count:], new[new_categorical_count:]),
            old_categorical_count,
        )

    @property
    def sources(self) -> ndarray:
        """For each feature, its index among all the previous features."""
        return np.append(
            self.categorical, np.where(self.numeric == NEW, NEW, self.previous_categorical_count + self.numeric)
        )

    def reindex_rows(self, raw: ndarray) -> ndarray:
        """Convert the rows `raw` to the current features. New features are NaN."""
        return reindex_array(raw, np.full((len(raw), len(self.sources)), np.nan), None, self.sources)


def reindex_array(old: ndarray, out: ndarray, *indices: ndarray | None) -> ndarray:
    """Fill `out` from `old`. For each leading axis, `indices` has the source indices, or None for the identity."""
    axes = [np.arange(length) if each is None else each for length, each in zip(out.shape, indices, strict=False)]
    out[np.ix_(*(np.flatnonzero(each != NEW) for each in axes))] = old[np.ix_(*(each[each != NEW] for each in axes))]
    return out
