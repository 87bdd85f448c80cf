"""Detects a long-format table: one value column, and label columns that identify the series of each record."""

import itertools
import math
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy import ndarray
from streamkm_connectors.formats.numbers import cast_to_string
from streamkm_connectors.protocols import Columns

from streamkm.schema.omissions import KEY_LIKE_OMISSIONS, Omission
from streamkm.schema.sample import count_records, is_redacted
from streamkm.schema.schema import Schema
from streamkm.schema.time_detection import find_constant_time_field, get_chunks

_MIN_RECORD_COUNT = 32
#: Every subset of this many label fields is tested.
_MAX_LABEL_FIELDS = 6
#: Sampling is regular if this share of the intervals differs from the median by at most this fraction of it.
_MIN_REGULAR_SHARE = 0.8
_MAX_JITTER = 0.25
#: Series that are too many to repeat within the sample must cover this share of the product of their labels.
_MIN_GRID_COVERAGE = 0.75


class SeriesKey(NamedTuple):
    """The options that separate the series of a long-format table."""

    key_fields: list[str]
    time: str | None
    """The time field, if the schema has none because the whole sample has one timestamp."""


def find_series_key(schema: Schema, sample: list[Columns]) -> SeriesKey | None:
    """Return the smallest extension of the key of `schema` that splits `sample` into regularly sampled series.

    Returns None if there is none, if the key needs no extension, or unless `schema` has exactly one numeric feature.
    """
    if len(schema.numeric) != 1 or schema.vector_lengths:
        return None
    labels = [*schema.categorical, *schema.get_omitted_fields(*KEY_LIKE_OMISSIONS)]
    sample = [columns for columns in sample if not any(is_redacted(name, columns) for name in labels)]
    if count_records(sample) < _MIN_RECORD_COUNT:
        return None
    constant_time = None
    if schema.time:
        times = np.concatenate([_decode_times(schema, columns) for columns in sample])
    elif constant_time := find_constant_time_field(
        schema.get_omitted_fields(*KEY_LIKE_OMISSIONS, Omission.TIMESTAMP), sample
    ):
        times = np.zeros(count_records(sample))
    else:
        return None
    rows = np.argsort(times, stable=True)[: np.isfinite(times).sum()]
    if len(rows) < _MIN_RECORD_COUNT:
        return None
    codes = {name: _encode_field(name, sample)[rows] for name in [*schema.key_names, *labels]}
    # A field with a value of its own in most records identifies the record, not its series.
    labels = [name for name in labels if 1 < len(np.unique(codes[name])) <= len(rows) / 2][:_MAX_LABEL_FIELDS]
    duplicate_counts = {}
    for size in range(len(labels) + 1):
        for extension in itertools.combinations(labels, size):
            key_codes = [codes[name] for name in (*schema.key_names, *extension)]
            intervals = _compute_intervals(times[rows], key_codes)
            has_evidence = len(intervals) >= len(rows) / 2 or _is_grid(key_codes, len(rows) - len(intervals))
            if has_evidence and _is_regular(intervals):
                duplicate_counts[extension] = int((intervals == 0).sum())
    best = min(duplicate_counts, key=duplicate_counts.__getitem__, default=())
    key_fields = [name for name in schema.monitor.seen_fields if name in (*schema.key_names, *best)]
    return SeriesKey(key_fields, constant_time) if best else None


def _decode_times(schema: Schema, columns: Columns) -> ndarray:
    times = schema.decoder.decode_times(schema.match_columns(columns.values)).times
    return np.where(np.isfinite(times), times, np.nan) if len(times) else np.full(columns.record_count, np.nan)


def _encode_field(name: str, sample: list[Columns]) -> ndarray:
    """Return an integer for each record of `sample` that identifies its value of the field `name`."""
    texts = pa.concat_arrays(list(map(cast_to_string, get_chunks(name, sample))))
    return np.asarray(pc.dictionary_encode(texts, null_encoding="encode").indices)


def _compute_intervals(times: ndarray, key_codes: list[ndarray]) -> ndarray:
    """Return the intervals between the successive `times` of each combination of `key_codes`."""
    order = np.lexsort([times, *key_codes])
    is_same_series = np.ones(len(times) - 1, bool)
    for codes in key_codes:
        is_same_series &= np.diff(codes[order]) == 0
    return np.diff(times[order])[is_same_series]


def _is_regular(intervals: ndarray) -> bool:
    if not len(intervals):
        return True
    period = np.median(intervals)
    return bool(period > 0 and (np.abs(intervals - period) <= _MAX_JITTER * period).mean() >= _MIN_REGULAR_SHARE)


def _is_grid(key_codes: list[ndarray], series_count: int) -> bool:
    """Return whether `series_count` series cover most combinations of two or more fields with `key_codes`."""
    sizes = [size for codes in key_codes if (size := len(np.unique(codes))) > 1]
    return len(sizes) > 1 and series_count >= _MIN_GRID_COVERAGE * math.prod(sizes)
