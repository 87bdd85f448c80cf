"""The layouts in which earlier releases spilled keys to Spark's state store. They must never change."""

import numpy as np

from streamkm.checkpoint.migrations.format_2 import Data
from streamkm.checkpoint.migrations.keys_from_format_2 import migrate_key_rows

# Release 0.2.0 stored three aligned C structs with no header.
_KEY_STRUCT = [
    ("hash", "<u8"),
    ("touched", "<i8"),
    ("count", "<i8"),
    ("last", "<f8"),
    ("last_gap", "<f4"),
    ("log_gap", "<f4"),
    ("haste", "<f4"),
    ("steady", "<f4"),
    ("evidence", "<f4"),
    ("lately", "<f4"),
    ("leaning", "<f4"),
    ("source", "<i4"),
    ("chain", "<i4"),
    ("padding", "V4"),
]
_LEVEL_STRUCT = [("mean", "<f8"), ("variance", "<f8"), ("last", "<f8"), ("count", "<f4"), ("steps", "<f4")]
_HABIT_STRUCT = [("seen", "<u8"), ("seen_before", "<u8"), ("usual", "<f8"), ("lead", "<f4"), ("padding", "V4")]


def build_unversioned_dtype(numeric_count: int, categorical_count: int) -> np.dtype:
    """Return the dtype of an entry that release 0.2.0 wrote for a model with the given numbers of features."""
    return np.dtype(
        [
            ("keys", _KEY_STRUCT),
            ("levels", _LEVEL_STRUCT, (numeric_count,)),
            ("habits", _HABIT_STRUCT, (categorical_count + 1,)),
        ]
    )


def migrate_unversioned_entries(entries: np.ndarray, category_codes: np.ndarray) -> Data:
    """Return the tables of the current format for `entries` of release 0.2.0."""
    return migrate_key_rows(entries["keys"], entries["levels"], entries["habits"], category_codes)
