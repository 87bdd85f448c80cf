"""Detection of the event time field in a sample of records."""

import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy import ndarray
from streamkm_connectors.formats.numbers import cast_to_string
from streamkm_connectors.protocols import Columns

from streamkm.errors import InputError
from streamkm.schema import name_keywords
from streamkm.schema.names import split_words
from streamkm.schema.times import EPOCH, ISO, SECONDS_PER_DAY, infer_time_format, parse_times, parse_times_of_day

_MAX_TIME_LENGTH = 50
_PROBE_SIZE = 32
#: The minimum share of records that have an event time, and of its increments that are not negative.
_MIN_VALID_SHARE = 0.9
#: Numbers are detected as times only from 1989 to 2103, since the unit of a smaller number is unknown.
MIN_EPOCH_SECONDS = 0.6e9
MAX_EPOCH_SECONDS = 4.2e9
#: A date has a year, or a day and a month.
_DATE_LIKE = re.compile(r"\d+\D+\d+\D+\d|\d{8}|[a-zA-Z]{3}\D*\d+\D+\d")


class _TimeField(NamedTuple):
    name: str
    time_format: str
    times: ndarray


def detect_time_field(names: list[str], sample: list[Columns]) -> tuple[str, str] | None:
    """Return the name and format of the only one of `names` with increasing dates. Duplicate fields count as one."""
    fields = [field for name in names if (field := _parse_time_field(name, sample))]
    if not fields or any(
        np.nanmax(np.abs(np.diff(other.times) - np.diff(fields[0].times))) > 1 for other in fields[1:]
    ):
        return None
    return fields[0].name, fields[0].time_format


def find_constant_time_field(names: list[str], sample: list[Columns]) -> str | None:
    """Return the first of `names` that has one date in all of `sample`."""
    fields = filter(None, (_parse_dates(name, sample) for name in names))
    return next((field.name for field in fields if np.nanmin(field.times) == np.nanmax(field.times)), None)


def detect_time_of_day_field(date_field: str, time_format: str, names: list[str], sample: list[Columns]) -> str | None:
    """If `date_field` has dates without times, return the only one of `names` that has times of day."""
    dates = np.concatenate([parse_times(chunk, time_format)[0] for chunk in get_chunks(date_field, sample)])
    matches = [name for name in names if name != date_field and is_time_of_day(name, sample)]
    return matches[0] if len(matches) == 1 and not (dates[np.isfinite(dates)] % SECONDS_PER_DAY).any() else None


def is_time_of_day(name: str, sample: list[Columns]) -> bool:
    """Return whether the field `name` holds times of day rather than durations."""
    chunks = get_chunks(name, sample)
    words = split_words(name)
    first_cell = next(
        (cell for chunk in chunks for cell in cast_to_string(chunk[:_PROBE_SIZE]).to_pylist() if cell), ""
    )
    if len(first_cell) > _MAX_TIME_LENGTH or not name_keywords.DURATIONS.isdisjoint(words):
        return False
    seconds = np.concatenate(list(map(parse_times_of_day, chunks)))
    valid = seconds[np.isfinite(seconds)]
    if len(valid) < max(1, _MIN_VALID_SHARE * len(seconds)):
        return False
    increments = np.diff(valid)
    is_monotonic = max((increments >= 0).sum(), (increments <= 0).sum()) >= _MIN_VALID_SHARE * len(increments)
    return bool(is_monotonic or valid.max() > SECONDS_PER_DAY / 2 or not name_keywords.TIMES.isdisjoint(words))


def compute_date_span(sample: list[Columns]) -> float | None:
    """Return the seconds that `sample` spans, or None if it has no field of dates."""
    fields = (_parse_time_field(name, sample) for name in sample[0].values)
    dates = (field.times for field in fields if field and field.time_format != EPOCH)
    return next((float(np.nanmax(times) - np.nanmin(times)) for times in dates), None)


def get_chunks(name: str, sample: list[Columns]) -> list[pa.Array]:
    """Return the values of the field `name` in each batch of `sample`, with nulls where a batch lacks the field."""
    return [columns.values.get(name, pa.nulls(columns.record_count, pa.string())) for columns in sample]


def _parse_time_field(name: str, sample: list[Columns]) -> _TimeField | None:
    """Return None unless the field `name` holds increasing dates."""
    if (field := _parse_dates(name, sample)) is None:
        return None
    valid = _select_plausible(field.times)
    is_increasing = valid[-1] > valid[0] and (np.diff(valid) >= 0).mean() >= _MIN_VALID_SHARE
    return field if is_increasing else None


def _select_plausible(times: ndarray) -> ndarray:
    return times[(times > MIN_EPOCH_SECONDS) & (times < MAX_EPOCH_SECONDS)]


def _parse_dates(name: str, sample: list[Columns]) -> _TimeField | None:
    """Return None unless the field `name` holds dates."""
    chunks = get_chunks(name, sample)
    is_temporal = any(pa.types.is_temporal(chunk.type) for chunk in chunks)
    cells = [cell for chunk in chunks for cell in cast_to_string(chunk).to_pylist()]
    first_cell = next((cell for cell in cells if cell), "")
    if not (is_temporal or (len(first_cell) < _MAX_TIME_LENGTH and _DATE_LIKE.search(first_cell))):
        return None
    try:
        time_format = ISO if is_temporal else infer_time_format(name, cells)
    except InputError:
        return None
    if time_format == EPOCH and name_keywords.TIMES.isdisjoint(split_words(name)):
        return None
    times = np.concatenate([parse_times(chunk, time_format)[0] for chunk in chunks])
    has_dates = len(_select_plausible(times)) >= max(2, _MIN_VALID_SHARE * len(times))
    return _TimeField(name, time_format, times) if has_dates else None
