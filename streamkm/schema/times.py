"""Parsing of event times and their UTC offsets, and inference of their format."""

import contextlib
import math
import re
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy import ndarray
from streamkm_connectors.formats.numbers import cast_to_string, is_missing, parse_candidates, parse_numbers

from streamkm.errors import InputError
from streamkm.schema.columns import is_null
from streamkm.schema.timezones import NAIVE, compute_utc_offsets

EPOCH = "epoch"
ISO = "iso"
SPREADSHEET = "spreadsheet"
SECONDS_PER_DAY = 86_400
#: The years 2000 to 2050 as spreadsheet serial dates.
SPREADSHEET_DAY_RANGE = 36_526, 55_000
#: 1970-01-01 as a spreadsheet serial date.
_SPREADSHEET_UNIX_EPOCH = 25_569
_MIN_EPOCH_MILLISECONDS = 1e11
_DATE_FORMATS = [
    *(f"%Y{sep}%m{sep}%d" for sep in "/.-"),
    *(
        pattern
        for sep in "/.-"
        for year in "Yy"
        for pattern in (f"%d{sep}%m{sep}%{year}", f"%m{sep}%d{sep}%{year}")
        if pattern[:3] != "%m."
    ),
    *(f"%y{sep}%m{sep}%d" for sep in ".-"),
    *(f"%d{sep}%{month}{sep}%{year}" for sep in " -/" for month in "bB" for year in "Yy"),
    *(f"%{month} %d{comma} %Y" for month in "bB" for comma in (",", "")),
    "%a, %d %b %Y",
]
_TIME_OF_DAY_FORMATS = [
    *("", "%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%H.%M.%S"),
    *("%I:%M %p", "%I:%M:%S %p", "%H:%M:%S %z", "%H:%M:%S %Z"),
]
_DATE_TIME_SEPARATOR = re.compile(r"(?:,? (?:@ |at |- )?|T|(?<=/\d{4}):)(?=\d\d?:\d\d)")
#: Formats without separators, by length.
_COMPACT_FORMATS = {12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S", 17: "%Y%m%d%H%M%S%f"}
_COMPACT_TIME = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d[0-2]\d[0-5]\d([0-5]\d(\d{3})?)?")
_TIME_OF_DAY = re.compile(r"(\d\d?)[:.]([0-5]\d)(?:(?<=:\d\d)|[:.]([0-5]\d(?:\.\d+)?)) ?([AaPp][Mm])?")
_ISO_OFFSET = re.compile(r"(Z|[+-]\d\d:?(\d\d)?)$")
_MAX_ISO_OFFSET_LENGTH = len("+00:00")
#: `strptime` returns a naive time for these, whether the format has `%Z` or the literal text.
_UTC_DESIGNATOR = re.compile(r"\dZ$|\b(UTC|GMT)\b")
_NUMBER_TYPES = float, int
_MISSING_TIME = math.nan, NAIVE


class ParsedTimes(NamedTuple):
    times: ndarray
    """Unix times in seconds, with NaN where missing. A naive time is parsed as UTC."""
    utc_offsets: ndarray | float
    """The offset in seconds that each time states, or that all of them state. It is `NAIVE` for a naive time."""
    errors: dict[int, str]
    """An error message for each invalid row."""


def infer_time_format(field: str, cells: list[str]) -> str:
    """Infer the date format of `cells`, the first values of `field`. The time of day may be in any common format."""
    cells = list(dict.fromkeys(cell.strip() for cell in cells if not is_missing(cell)))
    if not cells:
        raise InputError(f"the time field {field!r} is empty in the first records")
    if sum(map(bool, map(_COMPACT_TIME.fullmatch, cells))) > 0.9 * len(cells):
        return _COMPACT_FORMATS[len(next(filter(_COMPACT_TIME.fullmatch, cells)))]
    if sum(bool(parse_candidates(cell)) and ":" not in cell for cell in cells) > len(cells) / 2:
        min_day, max_day = SPREADSHEET_DAY_RANGE
        if all(min_day <= number < max_day for cell in cells for number in parse_candidates(cell).values()):
            raise InputError(
                f"the time field {field!r} is ambiguous: {cells[0]!r} could be seconds or a spreadsheet serial date;"
                f" give --time-format {EPOCH} or --time-format {SPREADSHEET}"
            )
        return ISO if all(len(cell) == 8 and _parse_iso(cell)[0] > 0 for cell in cells) else EPOCH
    if np.isfinite([_parse_iso(cell)[0] for cell in cells]).mean() > 0.5:
        return ISO
    probe_cells = cells[:: 1 + len(cells) // 4]
    candidates = [pattern for pattern in _DATE_FORMATS if np.isfinite(_parse_cells(probe_cells, pattern)[0]).any()]
    results = {pattern: _parse_cells(cells, pattern)[0] for pattern in candidates}
    max_parsed_count = max((np.isfinite(times).sum() for times in results.values()), default=0)
    if max_parsed_count <= len(cells) / 2:
        raise InputError(
            f"the time field {field!r} has the value {cells[0]!r} in an unknown format; give --time-format"
        )
    best, *ties = [pattern for pattern, times in results.items() if np.isfinite(times).sum() == max_parsed_count]
    for alternative in ties:
        if not np.array_equal(results[best], results[alternative], equal_nan=True):
            raise InputError(
                f"the time field {field!r} is ambiguous: {cells[0]!r} could be {best} or {alternative};"
                f" give --time-format with the correct format"
            )
    return best


def parse_times(values: pa.Array, time_format: str) -> tuple[ndarray, dict[int, str]]:
    """Return the times and the errors of `parse_times_with_offsets`."""
    times, _, errors = parse_times_with_offsets(values, time_format)
    return times, errors


def parse_times_with_offsets(values: pa.Array, time_format: str) -> ParsedTimes:
    """Parse `values`, which are timestamps, or numbers or text in `time_format`."""
    if pa.types.is_temporal(values.type):
        times = _convert_timestamps(values)
        return ParsedTimes(times, _compute_column_offsets(times, getattr(values.type, "tz", None)), {})
    is_compact = pa.types.is_integer(values.type) and time_format in _COMPACT_FORMATS.values()
    if pa.types.is_large_string(values.type) or pa.types.is_string_view(values.type) or is_compact:
        values = values.cast(pa.string())
    if time_format in (EPOCH, SPREADSHEET) or not pa.types.is_string(values.type):
        times, errors = parse_numbers(values)
        errors |= dict.fromkeys(np.flatnonzero(np.isinf(times)).tolist(), "is infinite")
        if time_format == SPREADSHEET:
            return ParsedTimes((times - _SPREADSHEET_UNIX_EPOCH) * SECONDS_PER_DAY, NAIVE, errors)
        # The ranges of seconds, milliseconds, microseconds and nanoseconds are disjoint between 1973 and 5138.
        scales = 1000.0 ** np.digitize(np.abs(times), [_MIN_EPOCH_MILLISECONDS, 1e14, 1e17])
        return ParsedTimes(times / scales, 0.0, errors)
    if time_format == ISO:
        with contextlib.suppress(pa.ArrowInvalid):
            return _cast_iso_times(values)
    encoded = pc.dictionary_encode(values.fill_null(""))
    cells = encoded.dictionary.to_pylist()
    codes = encoded.indices.to_numpy()
    times, offsets = (each[codes] for each in _parse_cells([cell.strip() for cell in cells], time_format))
    errors = {
        row: f"is {cells[codes[row]]!r:.60}, which is not a time in the format {time_format}"
        for row in np.flatnonzero(np.isnan(times)).tolist()
        if not is_missing(cells[codes[row]])
    }
    return ParsedTimes(times, offsets, errors)


def parse_time(value: Any, time_format: str) -> tuple[float, float]:
    """Return the time and the offset of the Python object `value`, as in `ParsedTimes`, or raise a `ValueError`."""
    if isinstance(value, _NUMBER_TYPES) and abs(value) < _MIN_EPOCH_MILLISECONDS and time_format != SPREADSHEET:
        return float(value), 0.0
    if isinstance(value, str):
        if time_format == ISO and (parsed := _parse_iso(value)) is not _MISSING_TIME:
            return parsed
    elif is_null(value):
        return _MISSING_TIME
    elif isinstance(value, datetime):
        return _convert_datetime(value)
    try:
        times, offsets, errors = parse_times_with_offsets(pa.array([value]), time_format)
    except pa.ArrowException, OverflowError:
        raise ValueError(f"is {value!r:.60}, which is not a time") from None
    if errors:
        raise ValueError(errors[0])
    return float(times[0]), float(np.ravel(offsets)[0])


def get_argument_offsets(t: Any, times: ndarray) -> ndarray | float:
    """Return the offsets, as in `ParsedTimes`, that the argument `t` states. `times` are its values in seconds."""
    if isinstance(t, _NUMBER_TYPES):
        return 0.0
    values = np.asarray(t)
    if values.dtype.kind == "M":  # the conversion drops the zone of a Polars or Arrow column
        data_type = getattr(t, "dtype", getattr(t, "type", None))
        return _compute_column_offsets(times, getattr(data_type, "time_zone", None) or getattr(data_type, "tz", None))
    if values.dtype.kind != "O":
        return 0.0
    return np.array(
        [_get_offset(value) if isinstance(value, datetime) and not is_null(value) else 0.0 for value in values.ravel()]
    )


def parse_times_of_day(values: pa.Array) -> ndarray:
    """Return `values` as seconds since midnight, with NaN for a cell that is not a time of day."""
    encoded = pc.dictionary_encode(cast_to_string(values).fill_null(""))
    return np.array(list(map(_parse_time_of_day, encoded.dictionary.to_pylist())), float)[encoded.indices.to_numpy()]


def _parse_time_of_day(cell: str) -> float:
    match = _TIME_OF_DAY.fullmatch(cell.strip())
    if match is None or int(match[1]) > 24:
        return math.nan
    hour = int(match[1]) % 12 + 12 * (match[4].lower() == "pm") if match[4] else int(match[1])
    return 3600 * hour + 60 * int(match[2]) + float(match[3] or 0)


def _convert_timestamps(values: pa.Array) -> ndarray:
    microseconds = values.cast(pa.timestamp("us", getattr(values.type, "tz", None)), safe=False).cast(pa.int64())
    return microseconds.to_numpy(zero_copy_only=False) / 1e6


def _compute_column_offsets(times: ndarray, zone_name: str | None) -> ndarray | float:
    """Return the offsets of the `times` of a timestamp column whose type has the zone `zone_name`."""
    if zone_name is None:
        return NAIVE
    try:
        zone = pa.scalar(0, pa.timestamp("s", zone_name)).as_py().tzinfo
    except pa.ArrowException, KeyError, ValueError:  # the values are UTC, and so are valid in an unknown zone too
        return 0.0
    fixed_offset = zone.utcoffset(None)
    return compute_utc_offsets(times, zone) if fixed_offset is None else float(fixed_offset.total_seconds())


def _cast_iso_times(values: pa.Array) -> ParsedTimes:
    """Parse ISO 8601 text in bulk. Raises `ArrowInvalid` unless all `values` are naive or all have an offset."""
    first = values.drop_null()[:1].to_pylist()
    # A failing cast is much slower than a successful one, so the first value selects the type.
    match = _ISO_OFFSET.search(first[0], len("1970-01-01")) if first else None
    times = _convert_timestamps(values.cast(pa.timestamp("us", "UTC" if match else None)))
    if match is None:
        return ParsedTimes(times, NAIVE, {})
    if pc.all(pc.ends_with(values, match[0])).as_py():
        return ParsedTimes(times, _parse_iso_offset(match[0]), {})
    suffixes = pc.dictionary_encode(pc.utf8_slice_codeunits(values.fill_null("Z"), -_MAX_ISO_OFFSET_LENGTH))
    offsets = np.array(list(map(_parse_iso_offset, suffixes.dictionary.to_pylist())))
    return ParsedTimes(times, offsets[suffixes.indices.to_numpy()], {})


def _parse_iso_offset(suffix: str) -> float:
    """Return the offset at the end of `suffix`, which is the end of an ISO 8601 time."""
    match = _ISO_OFFSET.search(suffix)
    return _parse_iso(f"1970-01-01T00{match[0]}")[1] if match else 0.0


def _get_offset(value: datetime) -> float:
    offset = value.utcoffset()
    return NAIVE if offset is None else offset.total_seconds()


def _convert_datetime(value: datetime, is_utc: bool = False) -> tuple[float, float]:
    """Return the time and the offset of `value`. If `is_utc` is true, its text had a UTC designator."""
    if value.tzinfo is UTC:
        return value.timestamp(), 0.0
    if value.tzinfo:
        return value.timestamp(), _get_offset(value)
    return value.replace(tzinfo=UTC).timestamp(), 0.0 if is_utc else NAIVE


def _parse_iso(cell: str) -> tuple[float, float]:
    text = cell.removesuffix(" UTC")
    try:
        return _convert_datetime(datetime.fromisoformat(text), text != cell)
    except ValueError:
        return _MISSING_TIME


def _parse_cells(cells: list[str], date_format: str) -> ndarray:
    """Return two rows: the time and the offset of each of `cells`."""
    has_hour = "%H" in date_format or "%I" in date_format
    suffixes = [] if date_format == ISO else [""] if has_hour else _TIME_OF_DAY_FORMATS
    patterns = [f"{date_format} {suffix}".strip() for suffix in suffixes]
    parsed: list[float] = []
    for cell in cells:
        normalized = _DATE_TIME_SEPARATOR.sub(" ", cell, count=1) if len(suffixes) > 1 else cell
        for pattern in patterns:
            try:
                parsed += _convert_datetime(datetime.strptime(normalized, pattern), bool(_UTC_DESIGNATOR.search(cell)))
            except ValueError:
                continue
            patterns.insert(0, patterns.pop(patterns.index(pattern)))  # the next cell likely has the same format
            break
        else:
            parsed += _parse_iso(cell)
    return np.array(parsed).reshape(-1, 2).T
