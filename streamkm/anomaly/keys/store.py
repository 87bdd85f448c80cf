"""The state of all keys and series, kept within `key_memory`."""

from dataclasses import dataclass, field

import numpy as np
from numpy import ndarray

from streamkm.anomaly.config import PARAMETERS
from streamkm.anomaly.keys.scorer import CONSTANT_IN_KEY, IGNORED, KEY_SPECIFIC, SHARED, KeyStatistics
from streamkm.anomaly.keys.table import KeyRows, KeyTable
from streamkm.anomaly.series.state import SeriesTable
from streamkm.schema.feature_mapping import FeatureMapping, reindex_array

_MIN_SLOT_COUNT = 16
#: A full table evicts this share of its keys, the longest idle, so that eviction is rare.
_EVICTED_SHARE = 1 / 8
#: A feature's role is decided once this many values have come from keys that had one already.
_MIN_REVISIT_COUNT = 32
_CONSTANT_VARIANCE_SHARE = 1e-6


@dataclass
class KeyStore:
    table: KeyTable
    statistics: KeyStatistics
    series: SeriesTable
    names: dict[int, str] = field(default_factory=dict)
    """The text of each key that has a series, by its hash. Other keys are known only by their hashes."""
    evicted_count: int = 0
    spilled_count: int = 0
    """The keys that are kept outside the table, in Spark's state store."""

    @classmethod
    def empty(cls, numeric_count: int, categorical_count: int) -> KeyStore:
        return cls(
            KeyTable.empty(1, numeric_count, categorical_count),
            KeyStatistics.empty(numeric_count, categorical_count),
            SeriesTable.empty(1, numeric_count, has_profiles=False),
        )

    @property
    def counts(self) -> dict[str, int]:
        return {
            "known": self.table.key_count + self.spilled_count,
            "followed": len(self.names),
            "evicted": self.evicted_count,
        }

    def can_add_series(self, memory: int) -> bool:
        """Series may take half of `memory`, which includes the copy that a snapshot needs."""
        return self.series.features.shape[1] > 0 and len(self.names) < self._get_max_series_count(memory)

    def make_room(self, memory: int) -> list[int]:
        """Grow the full table, or else evict keys. Return the hashes of the evicted keys that had a series."""
        table = self.table
        series_size = sum(array.nbytes for array in self.series) if self.names else 0
        max_slot_count = max(_MIN_SLOT_COUNT, (memory // 2 - series_size) // table.slot_size)
        if table.key_count + 1 < max_slot_count:
            slot_count = min(max_slot_count, max(_MIN_SLOT_COUNT, 3 * len(table.keys) // 2))
            self.table = KeyTable.from_rows(*table.get_rows(), slot_count)
            return []
        kept_count = int((1 - _EVICTED_SHARE) * (max_slot_count - 1))
        is_evicted = np.ones(table.key_count, bool)
        is_evicted[np.argsort(table.get_rows()[0]["last_record"], kind="stable")[-kept_count:]] = False
        self.evicted_count += int(is_evicted.sum())
        return self.remove_keys(is_evicted, max_slot_count)

    def remove_keys(self, is_removed: ndarray, slot_count: int = 0) -> list[int]:
        """Remove keys by a mask over the used slots. Return the hashes of those that had a series."""
        keys, moments, seen = self.table.get_rows()
        removed = keys[is_removed & (keys["series"] > 0)]
        self.series.write_rows(removed["series"], self._build_empty_series())
        hashes: list[int] = removed["hash"].tolist()
        for key_hash in hashes:
            del self.names[key_hash]
        self.table = KeyTable.from_rows(keys[~is_removed], moments[~is_removed], seen[~is_removed], slot_count)
        if not self.names and len(self.series.rows) > 1:
            self.series = SeriesTable(*(array[:1].copy() for array in self.series))
        return hashes

    def add_keys(self, rows: KeyRows) -> None:
        """Insert the keys in `rows`, none of which is in the table or has a series."""
        if len(rows.keys):
            joined = KeyRows(*map(np.concatenate, zip(self.table.get_rows(), rows, strict=True)))
            self.table = KeyTable.from_rows(*joined)

    def merge_from(self, other: KeyStore, prefers_other_series: bool = False) -> None:
        """Take each key of which `other` has had more records, and its shared statistics if it has had more in all.

        Series cannot be merged: they stay this store's, unless `prefers_other_series`.
        """
        if prefers_other_series:
            self.table, other.table = other.table, self.table
            self.series, self.names = other.series, other.names
        rows = other.table.get_rows()
        own_keys = self.table.keys[self.table.find_slots(rows.keys["hash"].copy())]
        newer = rows.select((rows.keys["count"] > own_keys["count"]) & (own_keys["series"] == 0))
        newer.keys["series"] = 0
        self.remove_keys(np.isin(self.table.get_rows().keys["hash"], newer.keys["hash"]))
        self.add_keys(newer)
        if other.statistics.gaps["count"] >= self.statistics.gaps["count"]:
            self.statistics = other.statistics

    def spill_keys(self, resident_count: int) -> KeyRows:
        """Remove and return all keys except those with a series and the `resident_count` most recently used."""
        rows = self.table.get_rows()
        candidates = np.flatnonzero(rows.keys["series"] == 0)
        is_spilled = np.zeros(len(rows.keys), bool)
        is_spilled[candidates[np.argsort(-rows.keys["last_record"][candidates])[resident_count:]]] = True
        spilled = rows.select(is_spilled)
        self.remove_keys(is_spilled)
        self.spilled_count += len(spilled.keys)
        return spilled

    def restore_keys(self, rows: KeyRows) -> None:
        """Insert `rows`, which `spill_keys` has returned."""
        self.add_keys(rows)
        self.spilled_count -= len(rows.keys)

    def add_series(self, key_hash: int, name: str, memory: int) -> int:
        """Give a known key a series, and return its index."""
        rows = self.series.rows
        if len(self.names) + 1 == len(rows):
            count = max(len(rows) + 1, min(3 * len(rows) // 2, 1 + self._get_max_series_count(memory)))
            self.series = self.series.resize(count, self.series.has_profiles)
        index = 1 + int(np.argmin(self.series.rows["key_hash"][1:]))
        self.series.rows["key_hash"][index] = key_hash
        self.table.keys["series"][self.table.find_slots(np.array([key_hash], np.uint64))] = index
        self.names[key_hash] = name
        return index

    def add_profiles(self) -> None:
        self.series = self.series.resize(len(self.series.rows), has_profiles=True)

    def forget_moments(self, is_forgotten: ndarray) -> None:
        """Reset the moments of some numeric features, since they have shifted for all keys."""
        for moments in self.table.moments, self.statistics.pooled, self.statistics.category_moments:
            moments[..., is_forgotten] = np.zeros((), moments.dtype)

    def update_roles(self) -> None:
        """Decide how each numeric feature is scored, from the share of its variance that lies within keys."""
        pooled, roles = self.statistics.pooled[-1], self.statistics.roles
        within, total = pooled["within_variance"], pooled["variance"]
        is_known = pooled["revisit_count"] >= _MIN_REVISIT_COUNT
        limit = PARAMETERS.keys.key_specific_share * np.where(roles == KEY_SPECIFIC, 2, 1)
        trackers = self.series.trackers[0]
        min_covariance = PARAMETERS.series.trend_autocorrelation * trackers["variance"]
        is_trend = trackers["is_counter"] | (trackers["covariance"] > min_covariance)
        roles[:] = np.select(
            [is_known & (within < _CONSTANT_VARIANCE_SHARE * total), is_known & (within < limit * total), is_trend],
            [CONSTANT_IN_KEY, KEY_SPECIFIC, IGNORED],
            SHARED,
        )

    def reindex_features(self, mapping: FeatureMapping) -> None:
        numeric, categorical = mapping.numeric, mapping.categorical
        with_last = np.append(categorical, len(self.statistics.category_codes))
        table = KeyTable.empty(len(self.table.keys), len(numeric), len(categorical))
        reindex_array(self.table.moments, table.moments, None, numeric)
        reindex_array(self.table.seen, table.seen, None, with_last)
        self.table = table._replace(keys=self.table.keys, buckets=self.table.buckets)
        old, new = self.statistics, KeyStatistics.empty(len(numeric), len(categorical))
        new.gaps[:] = old.gaps
        reindex_array(old.roles, new.roles, numeric)
        reindex_array(old.pooled, new.pooled, with_last, numeric)
        reindex_array(old.category_codes, new.category_codes, categorical)
        reindex_array(old.category_moments, new.category_moments, categorical, None, numeric)
        reindex_array(old.new_category_rates, new.new_category_rates, with_last)
        reindex_array(old.calibrators, new.calibrators, np.append(numeric, len(old.roles)))
        self.statistics = new
        self.series = self.series.reindex_features(numeric)

    def _build_empty_series(self) -> SeriesTable:
        return SeriesTable.empty(1, self.series.trackers.shape[1], self.series.has_profiles)

    def _get_max_series_count(self, memory: int) -> int:
        return memory // 4 // int(sum(array[0].nbytes for array in self.series))
