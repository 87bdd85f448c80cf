"""Decodes named columns into `Records`, whether they come from a dict, a data frame or a source's batch."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import tzinfo
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy import ndarray
from streamkm_connectors.formats.numbers import AmbiguousNumber, NumberFormat, format_number_error, parse_numbers

from streamkm.kernels.distance import MAX_MAGNITUDE
from streamkm.schema.categories import hash_category
from streamkm.schema.columns import Column, has_cells, is_numeric_type, to_arrow, to_cells
from streamkm.schema.composite_keys import decode_key_column, join_key_columns
from streamkm.schema.features import Features, convert_to_float, convert_to_floats, has_out_of_range
from streamkm.schema.records import INFINITE, NOT_GIVEN, Records
from streamkm.schema.times import ISO, ParsedTimes, parse_time, parse_times_of_day, parse_times_with_offsets
from streamkm.schema.timezones import localize_times
from streamkm.schema.vector_fields import MAX_EXPANDED_LENGTH, is_vector_column, parse_vectors

#: An error message for each invalid row.
type RowErrors = dict[int, str]


@dataclass(frozen=True)
class SourceRules:
    """The rules that apply to a source's records, and to Python objects that are decoded with a source's schema.

    Numbers may be text, infinity is a large value, and a record with no feature value is dropped. Without these
    rules, as documented for the estimators, text or infinity raises an `InputError` and a record may be empty.
    """

    get_number_format: Callable[[str, str], NumberFormat]
    """Returns a field's format, given its name and the decimal mark that the source reports."""
    fields: Sequence[str]
    """The feature fields, with each vector under its own name."""
    primary_indices: Sequence[int] = ()
    """If a record has a value for one of these features, its invalid values are missing instead of rejecting it."""
    normalizes_rows: bool = False
    """Whether the numeric features together form one vector that is scaled to unit length."""


class DecodedTimes(NamedTuple):
    """The `times` and `utc_offsets` of `Records`, and the errors."""

    times: ndarray
    utc_offsets: ndarray
    errors: RowErrors


@dataclass(frozen=True)
class DecodeResult:
    records: Records
    """The valid records."""
    rows: ndarray
    """Their indices in the input. A row that is neither here nor in `errors` has no feature value."""
    errors: RowErrors
    ignored_values: RowErrors
    """The first invalid value of each valid record that has one."""
    ambiguous_values: RowErrors
    """The invalid values that `--decimal` would make valid."""
    features: Features
    """The columns of `records.raw`."""


@dataclass(frozen=True)
class Decoder:
    """Decodes columns for `features`, of which `categorical` are the first."""

    features: Features
    categorical: Sequence[Hashable] = ()
    vector_lengths: Mapping[Hashable, int] = field(default_factory=dict)
    """The length of each known vector. A vector is one feature if its name is in `features`."""
    key_names: Sequence[Hashable] = ()
    time: Hashable | None = None
    time_of_day: Hashable | None = None
    time_format: str = ISO
    timezone: tzinfo | None = None
    """The zone of naive times. It also overrides the offset that a time states."""
    is_time_optional: bool = False
    """Whether an invalid time is missing rather than an error."""
    cosine: bool = False
    """Whether vectors are scaled to unit length."""
    source_rules: SourceRules | None = None

    def decode(
        self,
        columns: Mapping[Hashable, Column],
        row_count: int,
        *,
        widen: bool = False,
        decimal_marks: Mapping[str, str] | None = None,
        source_errors: RowErrors | None = None,
    ) -> DecodeResult:
        """Decode `columns`, which are keyed by the model's field names. Changes nothing.

        If `widen` is true, unknown columns become features. `decimal_marks` and `source_errors` come from the source.
        """
        rules = self.source_rules
        values: dict[Hashable, ndarray] = {}
        labels: dict[float, str] = {}
        vectors: dict[Hashable, ndarray] = {}
        value_errors: list[tuple[Hashable, RowErrors]] = []
        roles = *self.key_names, self.time
        for name in rules.fields if rules else (name for name in columns if name not in roles):
            column = columns.get(name)
            errors: RowErrors = {}
            if name in self.categorical:
                if column is not None:
                    values[name] = _decode_categories(name, column, labels)
            elif (name in self.vector_lengths) if rules else is_vector_column(column):
                matrix, errors, is_whole = self._decode_vectors(name, pa.nulls(row_count) if column is None else column)
                if is_whole:
                    vectors[name] = matrix
                values[name] = matrix[:, 0] * 0 + 1 if is_whole else matrix  # 1, or NaN if the vector is missing
            elif rules is None:
                values[name] = convert_to_floats(column, name)
            elif column is not None:
                decimal_mark = (decimal_marks or {}).get(str(name), "")
                values[name], errors = _parse_numbers(column, rules.get_number_format(str(name), decimal_mark))
            if errors:
                value_errors.append((name, errors))
        features = self.features.extend_with_columns(values) if widen else self.features
        matrix = features.stack(values, row_count)
        record_errors: list[tuple[str, RowErrors]] = []
        if rules is None:
            features.validate_range(matrix)
        else:
            if rules.normalizes_rows:
                record_errors.append(("it", _validate_vectors(matrix[:, len(self.categorical) :], True, False)))
            value_errors += _clip_infinities(matrix, features)
        times, utc_offsets, time_errors = self.decode_times(columns)
        record_errors.append((repr(self.time), time_errors))
        records = Records(
            matrix, times, labels, keys=self.decode_keys(columns), vectors=vectors, utc_offsets=utc_offsets
        )
        return self._select_valid(records, features, dict(source_errors or {}), value_errors, record_errors)

    def decode_keys(self, columns: Mapping[Hashable, Column]) -> pa.Array | None:
        """Return the key of each row as text, or None if `columns` lack every key field."""
        parts = {name: decode_key_column(columns[name]) for name in self.key_names if name in columns}
        first = next(iter(parts.values()), None)
        if first is None or len(self.key_names) == 1:
            return first
        return join_key_columns(
            [parts[name] if name in parts else pa.nulls(len(first), pa.string()) for name in self.key_names]
        )

    def decode_times(self, columns: Mapping[Hashable, Column]) -> DecodedTimes:
        """Return the event time of each row, or no times if `columns` lack the time field."""
        if self.time is None or self.time not in columns:
            return DecodedTimes(NOT_GIVEN, NOT_GIVEN, {})
        times, utc_offsets, errors = _parse_times(columns[self.time], self.time_format)
        if self.time_of_day is not None and self.time_of_day in columns:
            column = columns[self.time_of_day]
            times = times + parse_times_of_day(_encode_texts(column) if has_cells(column) else to_arrow(column))
        if self.is_time_optional:
            times, errors = np.where(np.isinf(times), np.nan, times), {}
        return DecodedTimes(*localize_times(times, utc_offsets, self.timezone), errors)

    def _decode_vectors(self, name: Hashable, column: Column) -> tuple[ndarray, RowErrors, bool]:
        """Return the vectors of the field `name`, the errors, and whether each vector is a single feature."""
        expanded_length = None if name in self.vector_lengths else self.features.vector_lengths.get(str(name))
        matrix, errors = parse_vectors(
            column if has_cells(column) else to_arrow(column), self.vector_lengths.get(name, expanded_length)
        )
        if name in self.vector_lengths:
            is_whole = name in self.features.indices
        else:
            is_whole = expanded_length is None and matrix.shape[1] > MAX_EXPANDED_LENGTH
        if is_whole or self.source_rules:  # otherwise the coordinates are independent numeric features
            errors = _validate_vectors(matrix, self.cosine, is_whole) | errors
        return matrix, errors, is_whole

    def _select_valid(
        self,
        records: Records,
        features: Features,
        errors: RowErrors,
        value_errors: list[tuple[Hashable, RowErrors]],
        record_errors: list[tuple[str, RowErrors]],
    ) -> DecodeResult:
        """Drop the rejected and the empty rows of `records`. A row is reported with its first error."""
        rules = self.source_rules
        ignored: RowErrors = {}
        ambiguous: RowErrors = {}
        if value_errors:
            has_primary = ~np.isnan(records.raw[:, list(rules.primary_indices if rules else ())]).all(axis=1)
            for name, row_errors in value_errors:
                for row, error in row_errors.items():
                    if row not in errors:
                        (ignored if has_primary[row] else errors).setdefault(row, f"{name!r} {error}")
                        if isinstance(error, AmbiguousNumber):
                            ambiguous.setdefault(row, f"{name!r} {error}")
        for subject, row_errors in record_errors:
            for row, error in row_errors.items():
                if row not in errors:
                    errors[row] = f"{subject} {error}"
                    ignored.pop(row, None)
                    if isinstance(error, AmbiguousNumber):
                        ambiguous.setdefault(row, errors[row])
        rows = np.arange(len(records))
        if dropped := [*errors, *(find_empty_rows(records.raw) if rules else ())]:
            rows = np.delete(rows, dropped)
            records = records[rows]
        if rules and not records.raw.flags.c_contiguous:
            records = replace(records, raw=np.ascontiguousarray(records.raw))
        return DecodeResult(records, rows, errors, ignored, ambiguous, features)


def find_empty_rows(matrix: ndarray) -> list[int]:
    """Return the rows of `matrix` in which every value is missing."""
    candidates = np.flatnonzero(np.isnan(matrix[:, 0]))
    return list(candidates[np.isnan(matrix[candidates]).all(axis=1)].tolist())


def _decode_categories(name: Hashable, column: Column, labels: dict[float, str]) -> ndarray:
    if has_cells(column) or is_vector_column(column):
        return np.array([hash_category(name, cell, labels) for cell in to_cells(column)], np.float64)
    encoded = pc.dictionary_encode(to_arrow(column), null_encoding="encode")
    codes = np.array([hash_category(name, value, labels) for value in encoded.dictionary.to_pylist()], np.float64)
    return codes[encoded.indices.to_numpy()]


def _parse_numbers(column: Column, number_format: NumberFormat) -> tuple[ndarray, RowErrors]:
    """Parse a `column` of numbers, text, or both."""
    if not has_cells(column):
        column = to_arrow(column)
        if (
            pa.types.is_floating(data_type := column.type)
            or pa.types.is_string(data_type)
            or is_numeric_type(data_type)
        ):
            return parse_numbers(column, number_format)
    cells = to_cells(column)
    floats = [convert_to_float(cell) for cell in cells]
    numbers = np.array(parse_numbers(pa.array(floats, pa.float64()), number_format)[0])
    errors = {row: format_number_error(cells[row]) for row, number in enumerate(floats) if number is None}
    if text_rows := [row for row in errors if isinstance(cells[row], str)]:
        numbers[text_rows], text_errors = parse_numbers(_encode_texts(cells[text_rows]), number_format)
        errors = {row: error for row, error in errors.items() if not isinstance(cells[row], str)}
        errors |= {text_rows[index]: error for index, error in text_errors.items()}
    return numbers, errors


def _parse_times(column: Column, time_format: str) -> ParsedTimes:
    if not (has_cells(column) or is_vector_column(column)):
        return parse_times_with_offsets(to_arrow(column), time_format)
    times, utc_offsets = np.full((2, len(column)), math.nan)
    errors = {}
    for row, cell in enumerate(to_cells(column)):
        try:
            times[row], utc_offsets[row] = parse_time(cell, time_format)
        except ValueError as error:
            errors[row] = str(error)
    return ParsedTimes(times, utc_offsets, errors)


def _encode_texts(cells: ndarray) -> pa.Array:
    return pa.array([None if cell is None else str(cell).encode(errors="replace") for cell in cells], pa.string())


def _validate_vectors(matrix: ndarray, normalize: bool, require_complete: bool) -> RowErrors:
    """Set invalid rows of `matrix` to NaN and return their errors. If `normalize`, scale the rest to unit length."""
    is_missing = np.isnan(matrix)
    is_present = ~is_missing.all(axis=1)
    is_invalid = (np.abs(matrix) > MAX_MAGNITUDE).any(axis=1) | (require_complete & is_present & is_missing.any(axis=1))
    errors = dict.fromkeys(np.flatnonzero(is_invalid).tolist(), "has a coordinate that is missing or out of range")
    matrix[is_invalid] = np.nan
    if normalize:
        # Contiguous rows are summed in the same order whatever the size of the batch.
        filled = np.ascontiguousarray(np.where(is_missing, 0.0, matrix) if is_missing.any() else matrix)
        norms = np.sqrt(np.vecdot(filled, filled))
        zero_rows = np.flatnonzero(is_present & ~is_invalid & (norms == 0)).tolist()
        errors |= dict.fromkeys(zero_rows, "is a zero vector, which cannot be normalized")
        matrix /= np.where(norms > 0, norms, math.nan)[:, None]
    return errors


def _clip_infinities(matrix: ndarray, features: Features) -> list[tuple[Hashable, RowErrors]]:
    """Replace infinities in `matrix` with a value that alerts, and other out-of-range values with NaN and an error."""
    if not has_out_of_range(matrix):
        return []
    matrix[:] = np.where(np.isinf(matrix), np.copysign(INFINITE, matrix), matrix)
    is_too_large = np.abs(matrix) > MAX_MAGNITUDE
    errors = [
        (features.names[j], {row: f"is {matrix[row, j]}, which is beyond ±{MAX_MAGNITUDE:g}"})
        for row, j in np.argwhere(is_too_large).tolist()
    ]
    matrix[is_too_large] = np.nan
    return errors
