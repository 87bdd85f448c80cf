"""A ring buffer of the latest records, in the user's units."""

from dataclasses import dataclass, field

import numpy as np
from numpy import ndarray

from streamkm.schema.records import Records

#: A power of two. A larger buffer gives better refits after a change, and larger snapshots.
CAPACITY = 2048


@dataclass
class RecentRecords:
    """Record n is at row n % `CAPACITY`. Steps end on multiples of a power of two, so no step wraps around."""

    raw: ndarray
    times: ndarray
    labels: ndarray
    """The index of each record's nearest centroid when it arrived."""
    count: int = 0
    category_names: dict[float, str] = field(default_factory=dict)

    @classmethod
    def empty(cls, feature_count: int) -> RecentRecords:
        return cls(np.full((CAPACITY, feature_count), np.nan), np.full(CAPACITY, np.nan), np.zeros(CAPACITY, np.int32))

    def get_rows_since(self, record_number: int) -> slice:
        start = record_number % CAPACITY
        return slice(start, start + self.count - record_number)

    def get_latest_rows(self, count: int = CAPACITY) -> ndarray:
        """Return the rows of at most `count` of the latest records, oldest first."""
        return np.arange(self.count - min(count, self.count, CAPACITY), self.count) % CAPACITY

    def append(self, records: Records, categorical_count: int) -> slice:
        """Store `records`, and return their rows."""
        self.count += len(records)
        rows = self.get_rows_since(self.count - len(records))
        self.raw[rows] = records.raw
        self.times[rows] = records.times if len(records.times) else np.nan
        if categorical_count:
            self.category_names |= select_category_names(records.raw[:, :categorical_count], records.category_names)
        return rows


def select_category_names(codes: ndarray, names: dict[float, str]) -> dict[float, str]:
    """Return the entries of `names` for the category codes in `codes`."""
    return {code: names[code] for code in np.unique(codes).tolist() if code in names}
