"""The key table: a chained hash table whose slots hold the state of each key."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from streamkm.anomaly.keys.moments import MOMENTS
from streamkm.kernels.jit import jit_inline, jit_no_alloc, to_int
from streamkm.kernels.simd import prefetch_row

BURST_SCALE_COUNT = 3
KEY = np.dtype(
    [
        ("hash", np.uint64),
        ("last_record", np.int64),  # the stream's record count at its latest record, for eviction
        ("count", np.int64),
        ("last_time", np.float64),  # its latest event time or, without times, record number
        ("last_gap", np.float32),
        ("mean_gap", np.float32),
        ("regular_share", np.float32),  # of its gaps that were like the one before
        ("evidence", np.float32),  # the decayed sum of its records' excess surprisal, and their decayed count
        ("recent_count", np.float32),
        ("burst_counts", np.float32, (BURST_SCALE_COUNT,)),
        ("series", np.int32),  # its row in the series table, or 0
        ("next_slot", np.int32),  # in its bucket
    ],
    align=True,
)
#: The categories of a categorical feature that have moments and a bit of their own. Later ones share the bits.
CATEGORY_SLOT_COUNT = 128
#: The categories of one feature, or the hours of the day, that a key has had.
SEEN = np.dtype(
    [
        ("bits", np.uint64, (2, CATEGORY_SLOT_COUNT // 64)),  # in the current span of records, and in the one before
        ("usual", np.float64),  # the leader of a running majority vote, and its lead
        ("lead", np.float32),
    ],
    align=True,
)


class KeyRows(NamedTuple):
    """The state of some keys, with one row for each."""

    keys: ndarray
    moments: ndarray
    seen: ndarray

    def select(self, rows: ndarray) -> KeyRows:
        return KeyRows(*(array[rows] for array in self))


class KeyTable(NamedTuple):
    """Slot 0 stays empty, and stands for an unknown key."""

    keys: ndarray  # (slots,) of KEY
    moments: ndarray  # (slots, numeric features) of MOMENTS
    seen: ndarray  # (slots, categorical features + 1) of SEEN; the last is for the hour
    buckets: ndarray  # the first slot of each of a power of two of buckets, and then the number of used slots

    @classmethod
    def empty(cls, slot_count: int, numeric_count: int, categorical_count: int) -> KeyTable:
        buckets = np.zeros((1 << (slot_count - 1).bit_length()) + 1, np.int32)
        buckets[-1] = 1
        moments = np.zeros((slot_count, numeric_count), MOMENTS)
        return cls(np.zeros(slot_count, KEY), moments, np.zeros((slot_count, categorical_count + 1), SEEN), buckets)

    @classmethod
    def from_rows(cls, keys: ndarray, moments: ndarray, seen: ndarray, slot_count: int = 0) -> KeyTable:
        """Return a table with these keys, and with at least `slot_count` slots."""
        table = cls.empty(max(slot_count, len(keys) + 1), moments.shape[1], seen.shape[1] - 1)
        for array, rows in zip(table, (keys, moments, seen), strict=False):
            array[1 : len(keys) + 1] = rows
        table.buckets[-1] = len(keys) + 1
        _link_all(table.keys, table.buckets)
        return table

    @property
    def key_count(self) -> int:
        return int(self.buckets[-1]) - 1

    @property
    def slot_size(self) -> int:
        """In bytes, with its share of the buckets."""
        return int(self.keys.itemsize + self.moments[0].nbytes + self.seen[0].nbytes + 2 * self.buckets.itemsize)

    def get_rows(self) -> KeyRows:
        """Return views of the used slots."""
        used = slice(1, self.key_count + 1)
        return KeyRows(self.keys[used], self.moments[used], self.seen[used])

    def find_slots(self, hashes: ndarray) -> ndarray:
        slots = np.empty(len(hashes), np.int64)
        _find_all(self.keys, self.buckets, hashes, slots)
        return slots


@jit_inline
def _get_bucket(buckets: ndarray, key_hash: np.uint64) -> np.int64:
    return np.int64(key_hash & np.uint64(len(buckets) - 2))


@jit_inline
def find_slot(keys: ndarray, buckets: ndarray, key_hash: np.uint64) -> int:
    """Return a key's slot, or 0."""
    slot = buckets[_get_bucket(buckets, key_hash)]
    while slot and keys[slot].hash != key_hash:
        slot = keys[slot].next_slot
    return to_int(slot)


@jit_inline
def prefetch_key(table: KeyTable, next_hash: np.uint64, later_hash: np.uint64) -> None:
    """Start to load the state of two coming keys. With many keys, memory latency is most of the cost."""
    prefetch_row(table.buckets, _get_bucket(table.buckets, later_hash))
    slot = table.buckets[_get_bucket(table.buckets, next_hash)]
    prefetch_row(table.keys, slot)
    prefetch_row(table.moments, slot)
    prefetch_row(table.seen, slot)


@jit_inline
def _link(keys: ndarray, buckets: ndarray, slot: int) -> None:
    bucket = _get_bucket(buckets, keys[slot].hash)
    keys[slot].next_slot = buckets[bucket]
    buckets[bucket] = slot


@jit_inline
def insert_key(keys: ndarray, buckets: ndarray, key_hash: np.uint64) -> int:
    """Give a new key the next slot. Return 0 if the table is full."""
    slot = to_int(buckets[-1])
    if slot >= len(keys):
        return 0
    buckets[-1] += 1
    keys[slot].hash = key_hash
    _link(keys, buckets, slot)
    return slot


@jit_no_alloc
def _link_all(keys: ndarray, buckets: ndarray) -> None:
    for slot in range(1, buckets[-1]):
        _link(keys, buckets, slot)


@jit_no_alloc
def _find_all(keys: ndarray, buckets: ndarray, hashes: ndarray, out: ndarray) -> None:
    for i in range(len(hashes)):
        out[i] = find_slot(keys, buckets, hashes[i])
