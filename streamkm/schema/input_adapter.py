"""Decodes the dicts, data frames and arrays that are passed to a detector."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pyarrow as pa
from numpy import ndarray
from streamkm_connectors.formats.numbers import get_conversion_factor, parse_number

from streamkm.errors import InputError
from streamkm.kernels.distance import MAX_MAGNITUDE
from streamkm.schema.categories import hash_category
from streamkm.schema.columns import (
    Column,
    build_cells,
    get_frame_columns,
    get_record_columns,
    has_cells,
    to_frame,
    validate_record,
)
from streamkm.schema.composite_keys import decode_key_column, format_key
from streamkm.schema.decoder import Decoder, find_empty_rows
from streamkm.schema.features import Features, has_out_of_range, validate_times
from streamkm.schema.keys import encode_key
from streamkm.schema.names import iterate_nested
from streamkm.schema.records import NOT_GIVEN, Records
from streamkm.schema.redaction import pseudonymize, pseudonymize_column
from streamkm.schema.schema import Schema, coalesce
from streamkm.schema.times import ISO, get_argument_offsets, parse_time
from streamkm.schema.timezones import load_timezone, localize_time, localize_times

#: A record's feature values as float64 bytes, its time, its UTC offset, and its key as UTF-8.
PackedRecord = tuple[bytes, float, float, bytes]

_PLAIN_NUMBER_TYPES = float, int, bool


class InputAdapter:
    """Passes Python objects to a `Decoder`, and tracks the features that learning adds.

    The first `categorical_count` of `features` are categorical. Names match exactly and values must be numbers,
    unless the instance is built with `from_schema`. The fast paths are optimizations that equal the decoder.

    `key` is one field name, which may be a tuple, or a list of names for a composite key. `timezone` is an IANA name.
    """

    def __init__(
        self,
        features: Sequence[Hashable],
        categorical_count: int,
        time: Hashable | None = None,
        key: Hashable | list[Any] | None = None,
        cosine: bool = False,
        schema: Schema | None = None,
        timezone: str | None = None,
    ) -> None:
        self.features = Features(features)
        self.categorical = self.features.names[:categorical_count]
        self.time = time
        self.key = key
        names = key if isinstance(key, list) else [] if key is None else [key]
        self.key_names: list[Any] = list(dict.fromkeys(names))
        if key is not None and not self.key_names:
            raise InputError("key must be a field name or a non-empty list of field names, not []")
        self._is_key_composite = len(self.key_names) > 1
        self._pseudonymized_fields = schema.pseudonymized_fields if schema else []
        self._zone = None if timezone is None else load_timezone(timezone)
        self.cosine = cosine
        self.schema = schema
        #: The length of each long vector, which is one feature.
        self.vector_lengths: dict[Hashable, int] = {}
        #: Whether a dict of numbers can be packed without any conversion.
        self.is_plain = not categorical_count and time is None and key is None and schema is None
        self._time_format = (schema and schema.time_format) or ISO
        #: The last dict that was packed and its result, since a scored record is usually learned next.
        self._cache: tuple[dict[Any, Any], Features | None, PackedRecord | None] = {}, None, None
        #: The format of each numeric feature, if all are scalars that need no conversion unless they are text.
        self._scalar_formats = (
            {name: schema.get_number_format(name) for name in schema.numeric}
            if schema and _has_plain_scalars(schema)
            else None
        )

    @classmethod
    def from_schema(cls, schema: Schema) -> InputAdapter:
        """Decode records as a run with `schema` does: names in any letter case or nested, and numbers as text too."""
        key = schema.key_fields or schema.key
        return cls(schema.features, len(schema.categorical), schema.time, key, schema.cosine, schema, schema.timezone)

    def pack_record(self, x: Mapping[Any, Any], labels: dict[float, str]) -> PackedRecord | None:
        """Return the record `x` packed, or None if it needs `decode_one`. Adds its categories to `labels`.

        Without a schema, `x` must be a dict of exactly the known fields, and the caller checks the range of the values.
        """
        if self.schema is not None:
            return self._pack_with_schema(self.schema, x, labels) or self._pack_with_decoder(x, labels)
        if type(x) is not dict:
            return None
        cached, features, packed = self._cache
        try:
            # Equal datetimes can differ in their offsets.
            if features is self.features and x == cached and x.get(self.time) is cached.get(self.time):
                return packed
        except TypeError, ValueError:  # an array, or pandas' NA, has no truth value
            return None
        packed = self._pack_values(x.copy(), labels)
        if packed and not self.categorical:
            self._cache = x.copy(), self.features, packed
        return packed

    def decode_one(self, x: Mapping[Any, Any], t: Any = None, widen: bool = False) -> Records:
        """Decode the record `x`. `t` overrides its time field. If `widen` is true, unknown keys become features."""
        labels: dict[float, str] = {}
        packed = None
        if self.schema is not None:
            packed = self._pack_with_schema(self.schema, x, labels)
        elif type(x) is dict:  # an unknown key makes the fast path decline
            present = {
                name: value for name, value in x.items() if value is not None or name not in self.features.indices
            }
            packed = self._pack_values(dict.fromkeys(self.features.names, math.nan) | present, labels)
        if packed is None or has_out_of_range(matrix := np.frombuffer(packed[0]).reshape(1, -1).copy()):
            return self._decode_record(x, t, widen)
        _, time, utc_offset, key = packed
        if t is None and self.time is not None:
            times, utc_offsets = np.array([time]), np.array([utc_offset]) if utc_offset else NOT_GIVEN
        else:
            times, utc_offsets = self._decode_time_argument(t, 1)
        keys = None if self.key is None else pa.array([key or None], pa.string())
        return Records(matrix, times, labels, keys=keys, utc_offsets=utc_offsets)

    def decode_many(self, X: Any, t: Any = None, widen: bool = False) -> Records:
        """Decode the array or data frame `X`, with `t` and `widen` as for `decode_one`."""
        widen = widen and self.schema is None
        frame = to_frame(X)
        if frame is None:
            if self.key is not None or self.categorical:
                role = "categorical features" if self.key is None else "a key"
                raise InputError(f"a detector with {role} takes dicts and data frames, not arrays")
            return self._accept_matrix(*self.features.read(X, widen=widen), t)
        if self.is_plain and (converted := self.features.convert_float_frame(frame, widen)):
            return self._accept_matrix(*converted, t)
        return self._decode(self._get_frame_columns(frame, widen), len(frame), t, widen)

    def _decode_time_argument(self, t: Any, row_count: int) -> tuple[ndarray, ndarray]:
        """Return the times and the UTC offsets of `row_count` records for the argument `t`, which may be None."""
        if t is None:
            return NOT_GIVEN, NOT_GIVEN
        times = validate_times(t, row_count)
        return localize_times(times, get_argument_offsets(t, times), self._zone)

    def _accept_matrix(self, matrix: ndarray, features: Features, t: Any) -> Records:
        """Validate a `matrix` that already has one column for each of `features`."""
        times, utc_offsets = self._decode_time_argument(t, len(matrix))
        if features.names:
            features.validate_range(matrix)
        for row in find_empty_rows(matrix) if self.schema else ():
            raise self._build_error(row, len(matrix), None)
        if matrix.size:
            self.features = features
        return Records(matrix, times, utc_offsets=utc_offsets)

    def _decode_record(self, x: Mapping[Any, Any], t: Any, widen: bool) -> Records:
        validate_record(x)
        names = list(x.keys())  # a pandas row iterates over its values
        roles = [name for name in (*self.key_names, self.time) if name is not None]
        widen = widen and self.schema is None
        if self.schema is not None:
            columns = _match_nested(self.schema, get_record_columns(x, names))
        else:
            if not self.categorical:
                self.features.validate_overlap([name for name in names if name not in roles], is_required=not widen)
            columns = get_record_columns(
                x, [name for name in names if widen or name in roles or self.features.has_field(name)]
            )
        return self._decode({name: build_cells([None]) for name in roles} | columns, 1, t, widen)

    def _get_frame_columns(self, frame: nw.DataFrame[Any], widen: bool) -> dict[Any, Column]:
        if self.schema is not None:
            return _match_nested(self.schema, get_frame_columns(frame, dict.fromkeys(frame.columns)))
        roles = {name: name for name in (*self.key_names, self.time) if name in frame.columns}
        names = [name for name in frame.columns if name not in roles]
        fields = self.features.match_columns(names, widen, is_required=len(frame) > 0 and not self.categorical) | roles
        return {fields[name]: column for name, column in get_frame_columns(frame, fields).items()}

    def _decode(self, columns: dict[Any, Column], row_count: int, t: Any, widen: bool) -> Records:
        """Decode `columns`, and raise for the first invalid row. Only valid input adds features."""
        schema = self.schema
        time = self.time if t is None else None
        if schema is None:
            decoder = Decoder(
                self.features,
                self.categorical,
                self.vector_lengths,
                self.key_names,
                time,
                timezone=self._zone,
                cosine=self.cosine,
            )
            columns = columns if t is None else {name: each for name, each in columns.items() if name != self.time}
        else:
            decoder = replace(schema.decoder, time=time, time_format=self._time_format, timezone=self._zone)
            columns = columns | {
                name: pseudonymize_column(decode_key_column(columns[name]), schema.key_salt or b"")
                for name in self._pseudonymized_fields
                if name in columns
            }
        result = decoder.decode(columns, row_count, widen=widen)
        if len(result.rows) < row_count:
            row = int(np.setdiff1d(np.arange(row_count), result.rows)[0])
            raise self._build_error(row, row_count, result.errors.get(row))
        records = result.records
        if t is not None:
            times, utc_offsets = self._decode_time_argument(t, row_count)
            records = replace(records, times=times, utc_offsets=utc_offsets)
        if widen and records.raw.size:
            self.features = result.features
            self.vector_lengths |= {name: matrix.shape[1] for name, matrix in records.vectors.items()}
        return records

    def _build_error(self, row: int, row_count: int, error: str | None) -> InputError:
        error = error or f"it has no value for any of the features {list(self.features.names)}"
        return InputError(f"{'the record' if row_count == 1 else f'row {row}'} is invalid: {error}")

    def _pack_with_decoder(self, x: Mapping[Any, Any], labels: dict[float, str]) -> PackedRecord:
        records = self._decode_record(x, None, False)
        labels |= records.category_names
        time = float(records.times[0]) if len(records.times) else math.nan
        utc_offset = float(records.utc_offsets[0]) if len(records.utc_offsets) else 0.0
        key = b"" if records.keys is None else encode_key(records.keys[0].as_py())
        return records.raw.tobytes(), time, utc_offset, key

    def _pack_with_schema(self, schema: Schema, x: Mapping[Any, Any], labels: dict[float, str]) -> PackedRecord | None:
        """The fast path for a dict with valid scalar values, no duplicate fields and at least one feature."""
        if self._scalar_formats is None or type(x) is not dict:
            return None
        found: dict[str, Any] = {}
        for name, value in iterate_nested(x):
            if value is not None and (resolved := schema.resolve_name(name)) is not None:
                if resolved in found or isinstance(value, dict):
                    return None
                found[resolved] = value
        values: dict[str, Any] = {
            name: found.get(name) for name in (*schema.categorical, schema.time, *self.key_names) if name
        }
        has_number = False
        for name, number_format in self._scalar_formats.items():
            value = found.get(name, math.nan)
            value = parse_number(value, number_format) if type(value) is str else value
            if not isinstance(value, _PLAIN_NUMBER_TYPES) or abs(value) > MAX_MAGNITUDE:
                return None
            has_number = has_number or value == value
            values[name] = value
        for name in self._pseudonymized_fields:
            values[name] = pseudonymize(values[name], schema.key_salt or b"")
        packed = self._pack_values(values, labels)
        has_value = has_number or any(not math.isnan(values[name]) for name in schema.categorical)
        return packed if has_value else None

    def _pack_values(self, values: dict[Any, Any], labels: dict[float, str]) -> PackedRecord | None:
        """Pack `values`, which this modifies, or return None unless they are valid and exactly the known fields."""
        for name in self.categorical:
            values[name] = hash_category(name, values.get(name), labels)
        time, utc_offset = math.nan, 0.0
        if self.time is not None:
            try:
                time, utc_offset = parse_time(values.pop(self.time, None), self._time_format)
            except ValueError:
                return None
            if utc_offset or self._zone:
                time, utc_offset = localize_time(time, utc_offset, self._zone)
        if self._is_key_composite:
            key = encode_key(format_key([values.pop(name, None) for name in self.key_names]))
        else:
            key = encode_key(values.pop(self.key_names[0], None)) if self.key_names else b""
        record = self.features.try_pack(values)
        return (record, time, utc_offset, key) if record else None


def _has_plain_scalars(schema: Schema) -> bool:
    is_scaled = any(get_conversion_factor("", unit) != 1 for unit in schema.units.values())
    return not (schema.vector_lengths or schema.cosine or schema.missing_tokens or schema.time_of_day or is_scaled)


def _match_nested(schema: Schema, columns: dict[Any, Column]) -> dict[Any, Column]:
    """Return `columns`, with dict values flattened to dotted names, under the names of `schema`."""
    flat: dict[str, Column] = {}

    def add(name: str, column: Column) -> None:
        if has_cells(column) and (dicts := [cell for cell in column if isinstance(cell, dict)]):
            for child in dict.fromkeys(child for cell in dicts for child in cell):
                add(
                    f"{name}.{child}",
                    build_cells(cell.get(child) if isinstance(cell, dict) else None for cell in column),
                )
            if schema.get_read_type(name) != "number":  # only there is an object an error rather than a missing value
                column = build_cells(None if isinstance(cell, dict) else cell for cell in column)
        flat[name] = coalesce(flat[name], column) if name in flat else column

    for name, column in columns.items():
        add(str(name), column)
    return schema.match_columns(flat)
