"""Detects fields that appear or disappear, which usually indicates a change in the producer."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pyarrow.compute as pc
from numpy import ndarray
from streamkm_connectors.formats.numbers import cast_to_string, is_missing
from streamkm_connectors.protocols import MAX_FIELDS, Columns

log = logging.getLogger(__name__)

#: The maximum number of new fields that are logged.
_MAX_WARNINGS = 50
#: A feature has disappeared when it is missing from this many consecutive records.
_MIN_MISSING_RUN = 256


@dataclass
class FieldMonitor:
    seen_fields: list[str] = field(default_factory=list)
    """The name of every field seen so far."""
    empty_fields: list[str] = field(default_factory=list)
    """Fields that were omitted as empty and have had no value since."""
    appeared_count: int = 0
    """The number of fields that are not read and have appeared, or received a first value, since inference."""
    disappeared_features: list[str] = field(default_factory=list)
    """Features that have disappeared."""
    missing_run_lengths: dict[str, int] = field(default_factory=dict)
    """For each feature that the last record lacked, the number of consecutive records without it."""

    def __post_init__(self) -> None:
        self._seen_names = set(self.seen_fields)
        #: New fields are expected while the schema is provisional, and are not reported.
        self.is_provisional = False

    def detect_new_fields(self, columns: Columns, resolve_name: Callable[[str], str | None]) -> None:
        """Log the fields of `columns` that are new or newly non-empty. `resolve_name` is None for unread fields."""
        if self.is_provisional:
            return
        for name in columns.field_names if not self._seen_names.issuperset(columns.field_names) else ():
            if name not in self._seen_names and len(self.seen_fields) < MAX_FIELDS:
                self.seen_fields.append(name)
                self._seen_names.add(name)
                self.appeared_count += resolve_name(name) is None
                if resolve_name(name) is None and self.appeared_count <= _MAX_WARNINGS:
                    log.warning("a new field, %.120r, has appeared; it is not a feature of this model", name)
        for name in [name for name in self.empty_fields if name in columns.values]:
            if not all(map(is_missing, pc.unique(cast_to_string(columns.values[name])).to_pylist())):
                self.empty_fields.remove(name)
                self.appeared_count += 1
                log.warning("%.120r was empty and now has values; add it to --features to use it", name)

    def detect_missing_features(self, features: list[str], matrix: ndarray) -> None:
        """Log each of `features`, the columns of `matrix`, on its first long run of missing values."""
        if not len(matrix):
            return
        previous_runs = self.missing_run_lengths
        self.missing_run_lengths = {}
        # A long run contains one of these rows, or continues from the previous block.
        has_missing = np.isnan(matrix[::_MIN_MISSING_RUN]).any(axis=0) | np.isnan(matrix[-1])
        for j in np.flatnonzero(has_missing):
            name = features[j]
            present_rows = np.flatnonzero(~np.isnan(matrix[:, j]))
            run_lengths = np.diff([-1 - previous_runs.get(name, 0), *present_rows.tolist(), len(matrix)]) - 1
            self.missing_run_lengths[name] = int(run_lengths[-1])
            if run_lengths.max() >= _MIN_MISSING_RUN and name not in self.disappeared_features:
                self.disappeared_features.append(name)
                log.warning(
                    "the feature %r has had no value in %d consecutive records; it is treated as missing",
                    name,
                    _MIN_MISSING_RUN,
                )
