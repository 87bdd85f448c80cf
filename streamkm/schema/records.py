"""The input of every model: a matrix of rows, with their times, ids and keys."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy import ndarray

#: Passed for absent weights, which are then all 1, or for absent times.
NOT_GIVEN = np.empty(0)
#: Replaces an infinite value in a source, so that the record alerts.
INFINITE = 1e100


@dataclass(frozen=True)
class Records:
    raw: ndarray
    """A row for each record: the code of each categorical feature, then the numbers in the user's units."""
    times: ndarray = field(default_factory=lambda: NOT_GIVEN)
    """Event times in seconds, NaN where missing. It is empty if the records have none."""
    category_names: dict[float, str] = field(default_factory=dict)
    """The text of each category key in `raw`."""
    ids: Any = None
    """An Arrow array, if the records have ids."""
    keys: Any = None
    """An Arrow string array, if the records have keys."""
    vectors: Mapping[Hashable, ndarray] = field(default_factory=dict)
    """The rows of each long vector. Its column in `raw` is reserved for its distance from normal traffic."""
    nearest_ids: Mapping[Hashable, ndarray] = field(default_factory=dict)
    """For each long vector whose distances are in `raw`, the ids of the nearest typical records."""
    utc_offsets: ndarray = field(default_factory=lambda: NOT_GIVEN)
    """The seconds by which each record's local time is ahead of UTC. It is empty if all are 0."""
    reject_counts: ndarray = field(default_factory=lambda: NOT_GIVEN)
    """The number of consecutive rejected records just before each record. It is empty if all are 0."""

    @classmethod
    def empty(cls) -> Records:
        return cls(np.empty((0, 0)))

    def pad_features(self, feature_count: int) -> Records:
        """Return the records with missing values appended, so that they have `feature_count` features."""
        padding = [(0, 0), (0, feature_count - self.raw.shape[1])]
        return replace(self, raw=np.pad(self.raw, padding, constant_values=np.nan))

    def __len__(self) -> int:
        return len(self.raw)

    def __getitem__(self, rows: slice | ndarray) -> Records:
        return Records(
            self.raw[rows],
            self.times[rows] if len(self.times) else NOT_GIVEN,
            self.category_names,
            _take_rows(self.ids, rows),
            _take_rows(self.keys, rows),
            {name: each[rows] for name, each in self.vectors.items()},
            {name: each[rows] for name, each in self.nearest_ids.items()},
            self.utc_offsets[rows] if len(self.utc_offsets) else NOT_GIVEN,
            self.reject_counts[rows] if len(self.reject_counts) else NOT_GIVEN,
        )


def _take_rows(values: Any, rows: slice | ndarray) -> Any:
    return None if values is None else values[rows] if isinstance(rows, slice) else values.take(rows)
