"""Bounded, decayed counts of the values of a categorical feature, and the rarity that follows from them."""

from dataclasses import dataclass, field

import numpy as np
from numpy import ndarray

#: Beyond this many values of one feature, the rarest are evicted and count as unseen.
MAX_CATEGORIES = 4096
#: A value is evicted when its count has decayed below this.
_MIN_COUNT = 0.01
#: A value has a rarity once its surprisal exceeds this, which is a probability of 5%.
_MIN_RARE_SURPRISAL = 3.0
#: Scaled units for each further unit of surprisal, so that one value in a thousand has a rarity of about 8.
_RARITY_SLOPE = 2.0


@dataclass(frozen=True)
class CategoryCounts:
    """The count of each value of one feature, decayed by the half-life."""

    keys: ndarray = field(default_factory=lambda: np.empty(0))
    counts: ndarray = field(default_factory=lambda: np.empty(0))
    code_keys: ndarray = field(default_factory=lambda: np.empty(0))
    """For each value, the key whose bytes give its scaled coordinates. It is fixed when the value is first counted."""
    evicted_count: float = 0.0
    """The sum of the counts of the evicted values."""

    def add_step(self, learned: ndarray, alerting: ndarray, decay: float = 1.0) -> CategoryCounts:
        """Return the counts multiplied by `decay`, plus the keys of one step.

        A key in `alerting` counts once for each step: enough to learn a long tail, too little to learn an attack.
        """
        new_keys = np.concatenate([learned, np.unique(alerting)])
        new_keys = new_keys[~np.isnan(new_keys)]
        keys, inverse = np.unique(np.concatenate([self.keys, new_keys]), return_inverse=True)
        counts = np.bincount(inverse, np.concatenate([self.counts * decay, np.ones(len(new_keys))])).astype(float)
        code_keys = keys.copy()
        code_keys[inverse[: len(self.keys)]] = self.code_keys
        is_kept = counts >= _MIN_COUNT
        if len(keys) > MAX_CATEGORIES:
            is_kept[np.argsort(-counts, kind="stable")[MAX_CATEGORIES:]] = False
        evicted_count = self.evicted_count * decay + float(counts[~is_kept].sum())
        return CategoryCounts(keys[is_kept], counts[is_kept], code_keys[is_kept], evicted_count)

    def compute_rarities(self) -> tuple[ndarray, float]:
        """Return the rarity of each known value and of an unseen one, in scaled units.

        Rarity grows with the surprisal of drawing any value that rare, so no value is rare in a field of ids.
        An unseen value has the probability of all values seen once (the Good-Turing estimate).
        """
        ordered = np.sort(self.counts)
        cumulative = np.append(0, ordered.cumsum()) + self.evicted_count
        tails = cumulative[ordered.searchsorted(np.append(np.maximum(self.counts, 1), 1), side="right")]
        surprisals = -np.log((tails + 0.5) / (cumulative[-1] + 0.5))
        rarities = _RARITY_SLOPE * np.maximum(0, surprisals - _MIN_RARE_SURPRISAL)
        return rarities[:-1], float(rarities[-1]) + (1.0 if rarities[-1] else 0.0)

    def get_most_frequent(self, count: int) -> ndarray:
        """Return the keys of the `count` most frequent values, in descending order of frequency."""
        return self.keys[np.argsort(-self.counts, kind="stable")[:count]]


def count_categories(keys: ndarray) -> tuple[CategoryCounts, ...]:
    """Return the counts of each column of `keys`."""
    return tuple(CategoryCounts().add_step(column, np.empty(0)) for column in keys.T)
