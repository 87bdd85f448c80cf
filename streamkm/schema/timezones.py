"""Conversion between local times and Unix times, for one time or for an array of times. All values are seconds."""

import bisect
import difflib
import math
import zoneinfo
from collections.abc import Callable
from datetime import datetime, timedelta, tzinfo

import numpy as np
from numpy import ndarray

from streamkm.errors import UsageError
from streamkm.schema.records import NOT_GIVEN

#: The UTC offset of a naive time, which is one that states no offset. Its value is parsed as if it were UTC.
NAIVE = math.nan
#: No zone changes its offset twice within this interval.
_MIN_TRANSITION_INTERVAL = 86_400
#: The years 2 to 9998, which `datetime` can represent in any zone.
_MIN_TIME, _MAX_TIME = -62_104_060_800, 253_370_764_800
_NAIVE_EPOCH = datetime(1970, 1, 1)
_ZERO_OFFSET = timedelta()


def load_timezone(name: str) -> zoneinfo.ZoneInfo:
    """Return the time zone with the IANA `name`, or raise a `UsageError`."""
    try:
        return zoneinfo.ZoneInfo(name)
    except zoneinfo.ZoneInfoNotFoundError, ValueError, TypeError, OSError:
        names = {each.casefold(): each for each in zoneinfo.available_timezones()}
    if not names:
        hint = "no time zone database is installed; install the tzdata package"
    elif similar := difflib.get_close_matches(str(name).casefold(), names, 1):
        hint = f"did you mean {names[similar[0]]!r}?"
    else:
        hint = "expected an IANA name, such as 'Europe/Berlin'"
    raise UsageError(f"the timezone {name!r} is unknown; {hint}")


def localize_time(time: float, utc_offset: float, zone: tzinfo | None) -> tuple[float, float]:
    """Return the Unix time and the UTC offset of a parsed `time` that states `utc_offset`, which may be `NAIVE`.

    `zone` overrides the offset, and a naive time is a local time in it. A missing time has the offset 0.
    """
    if zone is None or time != time:
        return time, utc_offset if utc_offset == utc_offset and time == time else 0.0
    if utc_offset != utc_offset:
        time -= _get_offset_at_local_time(time, zone)
    return time, _get_offset_at_unix_time(time, zone)


def localize_times(times: ndarray, utc_offsets: ndarray | float, zone: tzinfo | None) -> tuple[ndarray, ndarray]:
    """Like `localize_time`, for `times` with one offset each or one for all. The offsets are empty if all are 0."""
    if zone is not None:
        if (is_naive := np.isnan(utc_offsets)).any():
            times = times - is_naive * _map_offsets(_get_offset_at_local_time, times, zone)
        utc_offsets = compute_utc_offsets(times, zone)
    elif isinstance(utc_offsets, float) and not abs(utc_offsets) > 0:
        return times, NOT_GIVEN
    offsets = np.where(np.isnan(times + utc_offsets), 0.0, utc_offsets)
    return times, offsets if offsets.any() else NOT_GIVEN


def compute_utc_offsets(times: ndarray, zone: tzinfo) -> ndarray:
    """Return the UTC offset of `zone` at each of the Unix `times`."""
    return _map_offsets(_get_offset_at_unix_time, times, zone)


def _get_offset_at_unix_time(time: float, zone: tzinfo) -> float:
    return (datetime.fromtimestamp(_clip_time(time), zone).utcoffset() or _ZERO_OFFSET).total_seconds()


def _get_offset_at_local_time(time: float, zone: tzinfo) -> float:
    """In a repeated or a skipped hour, this is the offset before the transition."""
    return (zone.utcoffset(_NAIVE_EPOCH + timedelta(0, _clip_time(time))) or _ZERO_OFFSET).total_seconds()


def _clip_time(time: float) -> int:
    return math.floor(time) if _MIN_TIME < time < _MAX_TIME else _MAX_TIME if time > 0 else _MIN_TIME


def _map_offsets(get_offset: Callable[[float, tzinfo], float], times: ndarray, zone: tzinfo) -> ndarray:
    """Return `get_offset` for each of `times`, with a few calls for each day rather than one for each time.

    Arrow's kernels are not used because they can have another zone database than the path for one record.
    """
    days = np.floor(np.clip(np.nan_to_num(times), _MIN_TIME, _MAX_TIME) / _MIN_TRANSITION_INTERVAL)
    distinct_days = np.unique(days, sorted=True)
    pieces = [
        piece
        for start in (distinct_days.astype(np.int64) * _MIN_TRANSITION_INTERVAL).tolist()
        for piece in _find_constant_pieces(get_offset, start, zone)
    ]
    starts, offsets = np.array(pieces, np.float64).reshape(-1, 2).T
    return offsets[np.searchsorted(starts[1:], times, "right")]


def _find_constant_pieces(
    get_offset: Callable[[float, tzinfo], float], start: int, zone: tzinfo
) -> list[tuple[int, float]]:
    """Return the first second and the offset of each period of constant offset in the day that begins at `start`."""
    seconds = range(start, start + _MIN_TRANSITION_INTERVAL)
    first, last = get_offset(seconds[0], zone), get_offset(seconds[-1], zone)
    if first == last:
        return [(start, first)]
    index = bisect.bisect_left(seconds, True, key=lambda second: get_offset(second, zone) == last)
    return [(start, first), (seconds[index], last)]
