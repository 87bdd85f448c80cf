"""Classifies a field from a sample of its values: a measure, a counter, a code, a label or a time."""

import itertools
import re
from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy import ndarray
from streamkm_connectors.formats.numbers import (
    DIMENSIONLESS,
    AmbiguousNumber,
    NumberFormat,
    cast_to_string,
    get_unit,
    is_missing,
    parse_numbers,
    parse_with_unit,
)
from streamkm_connectors.protocols import Columns

from streamkm.schema import name_keywords as keywords
from streamkm.schema.names import split_words
from streamkm.schema.omissions import Omission
from streamkm.schema.time_detection import MAX_EPOCH_SECONDS, MIN_EPOCH_SECONDS, compute_date_span, is_time_of_day
from streamkm.schema.times import SECONDS_PER_DAY, SPREADSHEET_DAY_RANGE
from streamkm.schema.vector_fields import find_modal_length, parse_lists

#: The minimum share of a vector field's values that are lists of the modal length.
_MIN_VECTOR_SHARE = 0.8
_COMPOUND_ID = r"(user|customer|account|order|device|session|transaction|merchant|client|product|card|event)id$"
_PANDAS_INDEX = r"column0|Unnamed: 0|__index_level_\d+__"
_COMPACT_DATE = r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d(\d{4}|\d{6}|\d{9})?"
_CODE_PATTERNS = {Omission.ZERO_PADDED_CODE: r'^(=")?0\d{2,}"?$', Omission.PHONE_NUMBER: r"^\+\d[\d ]{8,}$"}
#: The number of distinct values that is needed to characterize a field's distribution.
_MIN_DISTINCT_COUNT = 8
#: The maximum number of distinct words, such as `ERR`, that are inferred to denote a missing number.
_MAX_ERROR_TOKENS = 3
_PAGE_BYTES = 4096


@dataclass(frozen=True)
class FieldProfile:
    omission: Omission | None = None
    """Why the field is not a feature, or None if it is one."""
    warning: str = ""
    """What the user should verify. It quotes values only if the field is a feature."""
    number_format: NumberFormat = field(default_factory=NumberFormat)
    vector_length: int = 0
    omission_text: str = ""
    """A more detailed text for `omission`, if there is one."""

    def describe_omission(self) -> str:
        return self.omission_text or str(self.omission)


def collect_texts(name: str, sample: list[Columns]) -> pa.ChunkedArray:
    """Return the non-empty values of the field `name` in `sample`, as strings."""
    chunks = [cast_to_string(columns.values[name]) for columns in sample if name in columns.values]
    texts = pa.chunked_array(chunks, pa.string()).drop_null()
    return texts.filter(pc.not_equal(texts, ""))


def collect_chunks(name: str, sample: list[Columns]) -> list[tuple[pa.Array, str]]:
    """Return the values and the decimal mark of the field `name` for each batch of `sample` that has it."""
    return [(columns.values[name], columns.decimal_marks.get(name, "")) for columns in sample if name in columns.values]


def profile_field(name: str, sample: list[Columns], missing_tokens: frozenset[str] = frozenset()) -> FieldProfile:
    """Classify the field `name`. `missing_tokens` are the user's additional strings for a missing value."""
    chunks = collect_chunks(name, sample)
    if any(pa.types.is_temporal(chunk.type) for chunk, _ in chunks):
        return FieldProfile(Omission.TIMESTAMP)
    texts = collect_texts(name, sample).combine_chunks()
    if length := _infer_vector_length(texts):
        return FieldProfile(vector_length=length)
    parent = name.rpartition(".")[0]
    has_parent = "." in name and any(parent in columns.values for columns in sample)
    if has_parent and not profile_field(parent, sample).omission:
        return FieldProfile(Omission.NESTED_IN_NUMBER)
    number_format = NumberFormat(missing_tokens=missing_tokens)
    if any(pa.types.is_string(chunk.type) for chunk, _ in chunks):
        number_format = _infer_number_format(texts, missing_tokens)
    results = [
        parse_numbers(pa.concat_arrays([chunk for chunk, _ in group]), replace(number_format, decimal_mark=mark))
        for (_, mark), group in itertools.groupby(chunks, key=lambda pair: (pair[0].type, pair[1]))
    ]
    values = np.concatenate([np.empty(0), *(numbers[~np.isnan(numbers)] for numbers, _ in results)])
    errors = [error for _, chunk_errors in results for error in chunk_errors.values()]
    text_count = sum(not isinstance(error, AmbiguousNumber) for error in errors)
    number_count = len(values) + len(errors) - text_count
    if not number_count:
        return FieldProfile(Omission.TEXT if text_count else Omission.EMPTY)
    if text_count > max(number_count / 4, min(2, number_count - 1)):
        return FieldProfile(
            Omission.MIXED,
            "is omitted, although most of its values are numbers" if number_count > text_count else "",
            omission_text=f"{Omission.MIXED} {number_count / (number_count + text_count):.0%} numbers",
        )
    if number_format.unit and is_time_of_day(name, sample):
        return FieldProfile(Omission.TIME_OF_DAY)
    for omission, pattern in _CODE_PATTERNS.items():
        if pc.sum(pc.match_substring_regex(texts, pattern)).as_py() > number_count / 2:
            return FieldProfile(omission)
    values = values[np.isfinite(values)]
    if not len(values) or number_format.unit:
        return FieldProfile(number_format=number_format)
    return replace(_NumericField(name, values, sample).classify(), number_format=number_format)


def _infer_vector_length(texts: pa.Array) -> int:
    """Return the length of the lists of numbers in `texts`, or 0 unless nearly all have one length."""
    if not (len(texts) and pc.any(pc.starts_with(texts, "[")).as_py()):
        return 0
    lists = parse_lists(texts)[0]
    length = find_modal_length(lists)
    match_count = pc.sum(pc.equal(pc.list_value_length(lists), length)).as_py() or 0
    return length if match_count >= _MIN_VECTOR_SHARE * len(texts) else 0


def _infer_number_format(texts: pa.Array, missing_tokens: frozenset[str]) -> NumberFormat:
    """Infer the error tokens and the unit, which is the first one of the most common dimension."""
    is_plain = pc.match_substring_regex(texts, r"^[-+\d.,]+$")
    cell_counts = Counter(cell for cell in texts.filter(pc.invert(is_plain)).to_pylist() if not is_missing(cell))
    unit_counts: Counter[str] = Counter()
    word_counts: Counter[str] = Counter()
    for cell, count in cell_counts.items():
        candidates, unit = parse_with_unit(cell)
        if candidates:
            unit_counts[unit] += count
        else:
            word_counts[cell.strip().lower()] += count
    plain_count = (pc.sum(is_plain).as_py() or 0) + unit_counts.pop("", 0)
    dimension_counts = Counter(get_unit(unit).dimension for unit in unit_counts.elements())
    dimension, unit_count = dimension_counts.most_common(1)[0] if dimension_counts else (DIMENSIONLESS, 0)
    has_unit = not plain_count if dimension == DIMENSIONLESS else unit_count > plain_count / 4
    unit = next((unit for unit in unit_counts if get_unit(unit).dimension == dimension), "") if has_unit else ""
    has_error_tokens = (
        len(word_counts) <= _MAX_ERROR_TOKENS
        and word_counts.total() > max(2, (plain_count + unit_count) / 4)
        and len(pc.unique(texts)) >= _MIN_DISTINCT_COUNT + len(word_counts)
    )
    return NumberFormat(unit=unit, missing_tokens=missing_tokens.union(word_counts if has_error_tokens else ()))


class _NumericField:
    """The name and the finite values of a numeric field, with the heuristics that classify it."""

    def __init__(self, name: str, values: ndarray, sample: list[Columns]) -> None:
        self.name = name
        self.words = split_words(name)
        self.values = values
        self.sample = sample
        self.distinct = np.unique(values)
        self.increments = np.diff(values)
        self.is_integral = bool((values == np.floor(values)).all())
        self.is_increasing = len(self.distinct) > 2 and len(values) >= 5 and (self.increments >= 0).mean() >= 0.98
        self.is_flag = set(self.distinct.tolist()) <= {-1, 0, 1}
        self.has_measure_name = self._has_word(keywords.MEASURES)

    def classify(self) -> FieldProfile:
        if self._is_label():
            return FieldProfile(Omission.LABEL, "is classified as a label and omitted")
        if self.is_flag:
            is_id = self.words[-1] in keywords.IDS and self.words[0] not in ("is", "has")
            return FieldProfile(Omission.ID if is_id else None)
        if len(self.distinct) > 2 and (profile := self._classify_time()) is not None:
            return profile
        if self._is_row_counter():
            return FieldProfile(Omission.ROW_COUNTER)
        if self.is_integral and (omission := self._classify_by_name()):
            return FieldProfile(omission)
        if self.is_integral and self._has_code_distribution():
            return FieldProfile(Omission.CODE, "is classified as a code and omitted")
        return FieldProfile(warning=self._describe_sentinel())

    def _has_word(self, words: frozenset[str]) -> bool:
        return not words.isdisjoint(self.words)

    def _is_label(self) -> bool:
        if self.has_measure_name or not self.is_integral or len(self.distinct) > 4 * _MIN_DISTINCT_COUNT:
            return False
        if self.is_flag:
            return self._has_word(keywords.LABELS) and (self.words == ["y"] or "y" not in self.words)
        return self.words[-1] == "label" or self.words == ["class"]

    def _is_row_counter(self) -> bool:
        if not self.is_integral or len(self.distinct) <= 2:
            return False
        if len(self.distinct) == len(self.values) and re.fullmatch(_PANDAS_INDEX, self.name):
            return True
        is_monotonic = len(self.increments) >= 4 and abs(np.sign(self.increments).mean()) >= 0.96
        return bool(is_monotonic and (np.abs(self.increments) == 1).mean() >= 0.7)

    def _classify_by_name(self) -> Omission | None:
        suffix = self.words[-1]
        has_number_suffix = suffix in keywords.NUMBER_SUFFIXES
        if (
            suffix in keywords.IDS
            or re.search(_COMPOUND_ID, suffix)
            or (suffix in keywords.SEQUENCES and self.is_increasing)
            or (has_number_suffix and self.distinct[0] >= 10_000)
            or self.name.lower().startswith("id.")
        ):
            return Omission.ID
        if len(self.words) == 1 and suffix in keywords.DATE_PARTS and (self.increments >= 0).mean() >= 0.9:
            return Omission.DATE_PART
        if self.has_measure_name or self.distinct[0] < 0 or self._has_word(keywords.OUTCOMES):
            return None
        has_code_suffix = suffix in keywords.CODE_SUFFIXES or (
            has_number_suffix and self._has_word(keywords.CODE_SUFFIXES)
        )
        # Small values under a name such as `card` are more likely counts.
        is_code = (has_code_suffix and np.median(self.values) >= 100) or not keywords.CODES.isdisjoint(self.words[-2:])
        return Omission.CODE if is_code else None

    def _has_code_distribution(self) -> bool:
        """A measure that covers all leading digits at one digit count would also have values with other counts."""
        min_digits, max_digits = (len(f"{value:.0f}") for value in self.distinct[[0, -1]])
        if self.has_measure_name or self.distinct[0] < 10_000:
            return False
        leading_digits = {f"{value:.0f}"[0] for value in self.distinct}
        covers_range = len(leading_digits) >= _MIN_DISTINCT_COUNT and len(self.values) >= 4 * _MIN_DISTINCT_COUNT
        return min_digits >= 15 or (min_digits == max_digits and covers_range)

    def _classify_time(self) -> FieldProfile | None:
        """Return None unless the field is a timestamp or an elapsed time."""
        if self.is_integral and all(re.fullmatch(_COMPACT_DATE, f"{value:.0f}") for value in self.distinct):
            return FieldProfile(Omission.TIMESTAMP)
        if self.has_measure_name or self._has_word(keywords.DURATIONS):
            return None
        has_time_name = self._has_word(keywords.TIMES) or self.words[-1].endswith(("time", "date", "stamp"))
        low, high = np.quantile(self.values, [0.05, 0.95])
        rates = (
            rate for rate in (1, 1e3, 1e6, 1e9) if MIN_EPOCH_SECONDS * rate < low <= high < MAX_EPOCH_SECONDS * rate
        )
        ticks_per_second = next(rates, None)
        if ticks_per_second and high < 1.5 * low and (has_time_name or self._tracks_dates(1 / ticks_per_second)):
            return FieldProfile(Omission.TIMESTAMP, "" if has_time_name else "is classified as a timestamp and omitted")
        has_date_name = has_time_name or self._has_word(keywords.DATES)
        is_serial_date = SPREADSHEET_DAY_RANGE[0] < low <= high < SPREADSHEET_DAY_RANGE[1]
        if is_serial_date and (has_date_name or self._tracks_dates(SECONDS_PER_DAY, default=False)):
            return FieldProfile(Omission.TIMESTAMP)
        starts_at_zero = 0 <= self.values[0] <= 2 * np.abs(self.increments).mean()
        has_clock_name = has_time_name and (self.words != ["t"] or starts_at_zero)
        if self.is_increasing and (has_clock_name or self._has_word(keywords.ELAPSED_TIMES)):
            return FieldProfile(Omission.CLOCK)
        return None

    def _tracks_dates(self, seconds_per_unit: float, default: bool = True) -> bool:
        """Return whether the values increase at the rate of the sample's dates.

        Increasing values give `default` if the sample has no dates.
        """
        is_memory_size = not (self.values % _PAGE_BYTES).any() and (self.values % 1000).any()
        if not self.is_increasing or is_memory_size:
            return False
        span = compute_date_span(self.sample)
        if span is None:
            return default
        return bool(0.5 * span <= np.ptp(self.values) * seconds_per_unit <= 2 * span + SECONDS_PER_DAY)

    def _describe_sentinel(self) -> str:
        """Return a warning if the minimum looks like a logger's sentinel for a missing value, such as -999."""
        minimum = self.distinct[0]
        if (
            len(self.distinct) < _MIN_DISTINCT_COUNT
            or minimum >= 0
            or minimum % 1
            or (self.values == minimum).sum() < 3
        ):
            return ""
        if self.distinct[1] - minimum > 10 * np.diff(self.distinct[1:]).mean() and self.distinct[1] > minimum / 2:
            return (
                f"has the frequent value {minimum:.0f}; if that denotes a missing value, give --missing={minimum:.0f}"
            )
        return ""
