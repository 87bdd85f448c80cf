"""The serialized form of a key that a shard spills to Spark's state store.

An entry is a header followed by the key's fields, packed and little-endian. The layout is declared here, and is
mapped to the live dtypes field by field, so a change to those cannot change how an entry is read.
"""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from streamkm.anomaly.keys.table import KeyRows, KeyTable
from streamkm.errors import SnapshotError
from streamkm.spark.key_state_migrations import build_unversioned_dtype, migrate_unversioned_entries

#: Increase this with any change to the fields below, and add the previous layout to `key_state_migrations`.
FORMAT_VERSION = 1
#: The stored fields of each array of `KeyRows`. `series` and `next_slot` are indices into live tables, and not stored.
STORED_FIELDS: dict[str, list[Any]] = {
    "keys": [
        ("hash", "<u8"),
        ("last_record", "<i8"),
        ("count", "<i8"),
        ("last_time", "<f8"),
        ("last_gap", "<f4"),
        ("mean_gap", "<f4"),
        ("regular_share", "<f4"),
        ("evidence", "<f4"),
        ("recent_count", "<f4"),
        ("burst_counts", "<f4", (3,)),
    ],
    "moments": [("mean", "<f8"), ("variance", "<f8"), ("previous", "<f8"), ("count", "<f4"), ("step_ratio", "<f4")],
    "seen": [("bits", "<u8", (2, 2)), ("usual", "<f8"), ("lead", "<f4")],
}
#: A versioned entry starts with this. An unversioned entry starts with its key's hash, which is never zero.
_MARKER = bytes(8)
_HEADER = struct.Struct("<8sHII")  # marker, format version, numeric feature count, categorical feature count


def encode_keys(rows: KeyRows) -> list[bytes]:
    """Return the entry of each key in `rows`."""
    counts = rows.moments.shape[1], rows.seen.shape[1] - 1
    entries = np.zeros(len(rows.keys), _build_dtype(*counts))
    entries["header"] = _HEADER.pack(_MARKER, FORMAT_VERSION, *counts)
    for array_name, fields in STORED_FIELDS.items():
        for field_name, *_ in fields:
            entries[array_name][field_name] = getattr(rows, array_name)[field_name]
    return list(entries.view(f"V{entries.itemsize}").tolist())


def decode_keys(entries: Sequence[bytes], numeric_count: int, category_codes: np.ndarray) -> KeyRows:
    """Decode `entries`, of any released version, for a model with these features and `category_codes`.

    Raises `SnapshotError` if an entry has an unknown version, other feature counts or the wrong length.
    """
    categorical_count = len(category_codes)
    rows = KeyRows(*KeyTable.empty(len(entries) + 1, numeric_count, categorical_count)[:3]).select(
        np.arange(len(entries))
    )
    header = _HEADER.pack(_MARKER, FORMAT_VERSION, numeric_count, categorical_count)
    is_versioned = np.array([entry.startswith(_MARKER) for entry in entries], bool)
    for selection, dtype, expected_header in (
        (is_versioned, _build_dtype(numeric_count, categorical_count), header),
        (~is_versioned, build_unversioned_dtype(numeric_count, categorical_count), b""),
    ):
        selected = [entries[index] for index in np.flatnonzero(selection).tolist()]
        for entry in selected:
            if len(entry) != dtype.itemsize or not entry.startswith(expected_header):
                raise SnapshotError(_describe_mismatch(entry, dtype.itemsize, numeric_count, categorical_count))
        stored: Any = np.frombuffer(b"".join(selected), dtype)
        if not expected_header:
            stored = migrate_unversioned_entries(stored, category_codes)
        for array_name, fields in STORED_FIELDS.items():
            for field_name, *_ in fields:
                getattr(rows, array_name)[field_name][selection] = stored[array_name][field_name]
    return rows


def _build_dtype(numeric_count: int, categorical_count: int) -> np.dtype:
    return np.dtype(
        [
            ("header", f"V{_HEADER.size}"),
            ("keys", STORED_FIELDS["keys"]),
            ("moments", STORED_FIELDS["moments"], (numeric_count,)),
            ("seen", STORED_FIELDS["seen"], (categorical_count + 1,)),
        ]
    )


def _describe_mismatch(entry: bytes, expected_length: int, numeric_count: int, categorical_count: int) -> str:
    subject = "a key in Spark's state store"
    features = f"{numeric_count} numeric and {categorical_count} categorical features"
    if entry.startswith(_MARKER) and len(entry) >= _HEADER.size:
        _, version, *counts = _HEADER.unpack_from(entry)
        if version != FORMAT_VERSION:
            return f"{subject} has format {version}, and this release reads up to {FORMAT_VERSION}; upgrade streamkm"
        if counts != [numeric_count, categorical_count]:
            return (
                f"{subject} has {counts[0]} numeric and {counts[1]} categorical features, but its shard has {features};"
                " restart with the original fields, or use a new state"
            )
    return (
        f"{subject} has {len(entry)} bytes, expected {expected_length} for {features};"
        " it is damaged or was written with other features, so use a new state"
    )
