"""Converts dicts, arrays and data frames of numbers to matrices with one column for each feature. NaN is missing."""

import functools
import math
import operator
import struct
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from numpy import ndarray

from streamkm.errors import InputError
from streamkm.kernels.distance import MAX_MAGNITUDE, find_first_invalid_row
from streamkm.schema.columns import (
    Column,
    get_float_matrix,
    get_frame_columns,
    get_record_columns,
    is_null,
    to_frame,
    validate_record,
)
from streamkm.schema.vector_fields import (
    get_coordinate_names,
    get_vector_lengths,
    is_vector,
    is_vector_column,
    parse_coordinate_name,
    parse_vectors,
)

MAX_FEATURES = 10_000
_FLOAT_DTYPES = np.dtype(np.float32), np.dtype(np.float64)
_NON_NUMERIC_TYPES = str, bytes, complex
_MAX_LISTED_NAMES = 6


class Features:
    """An immutable ordered set of feature `names`, with the methods that arrange values in that order."""

    def __init__(self, names: Iterable[Hashable] = ()) -> None:
        self.names = tuple(names)
        if len(self.names) > MAX_FEATURES:
            raise InputError(f"{len(self.names):,} features are more than the limit of {MAX_FEATURES:,}")
        self.indices = {name: index for index, name in enumerate(self.names)}
        self._pack = struct.Struct(f"{len(self.names)}d").pack
        self._get_values = _build_getter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def __reduce__(self) -> tuple[Any, ...]:
        return Features, (self.names,)

    @functools.cached_property
    def vector_lengths(self) -> dict[str, int]:
        """The length of each vector whose coordinates are features."""
        return get_vector_lengths(self.names)

    @functools.cached_property
    def _coordinate_indices(self) -> dict[str, tuple[Any, Any]]:
        """For each such vector, the indices of its coordinates in the vector and among the features."""
        pairs: dict[str, list[tuple[int, int]]] = {}
        for index, name in enumerate(self.names):
            if coordinate := parse_coordinate_name(name):
                pairs.setdefault(coordinate[0], []).append((coordinate[1], index))
        return {
            name: (_to_indexer([i for i, _ in each]), _to_indexer([j for _, j in each])) for name, each in pairs.items()
        }

    def has_field(self, name: Hashable) -> bool:
        """Return whether `name` is a feature, or a vector whose coordinates are features."""
        return name in self.indices or str(name) in self.vector_lengths

    def extend(self, names: Iterable[Hashable]) -> Features:
        """Return these features followed by the new ones among `names`."""
        new_names = [name for name in names if name not in self.indices]
        return Features([*self.names, *new_names]) if new_names else self

    def extend_with_columns(self, columns: Mapping[Any, ndarray]) -> Features:
        """Like `extend`, for decoded `columns`. A two-dimensional column adds one feature for each coordinate."""
        names: list[Hashable] = []
        for name, values in columns.items():
            if values.ndim == 1:
                names.append(name)
            elif str(name) not in self.vector_lengths:
                names += get_coordinate_names(name, values.shape[1])
        return self.extend(names)

    def stack(self, columns: Mapping[Any, ndarray], row_count: int) -> ndarray:
        """Return the feature matrix for decoded `columns`. A two-dimensional column holds a vector's coordinates."""
        has_vectors = any(values.ndim == 2 for values in columns.values())
        matrix = np.empty((row_count, len(self.names)), order="C" if has_vectors else "F")
        is_missing = np.ones(len(self.names), bool)
        for name, values in columns.items():
            if values.ndim == 1:
                target = self.indices.get(name)
            elif name in self.indices:
                raise InputError(f"feature {name!r} is a list, but the model expects a number")
            else:
                source, target = self._coordinate_indices.get(str(name), (slice(0), None))
                values = values[:, source]
            if target is not None:
                matrix[:, target] = values
                is_missing[target] = False
        if is_missing.any():
            matrix[:, is_missing] = np.nan
        return matrix

    def pack(self, x: Mapping[Any, Any], require_overlap: bool = False) -> bytes:
        """Return the record `x` as float64 bytes, without unknown keys. `require_overlap`: see `validate_overlap`."""
        if type(x) is dict:  # a defaultdict would create values
            try:
                return self._pack(*self._get_values(x))
            except KeyError, struct.error, OverflowError:
                pass
        return self._convert_record(x, False, require_overlap)[0]

    def try_pack(self, x: Mapping[Any, Any]) -> bytes | None:
        """Like `pack`, but return None unless `x` is a plain dict of numbers whose keys are exactly the features."""
        try:
            return self._pack(*self._get_values(x)) if type(x) is dict and len(x) == len(self.names) else None
        except KeyError, struct.error, OverflowError:
            return None

    def read_record(self, x: Mapping[Any, Any]) -> tuple[ndarray, Features]:
        """Return the record `x` as a matrix of one row, and the features extended with its new keys."""
        packed, features = (packed, self) if (packed := self.try_pack(x)) else self._convert_record(x, True, False)
        return np.frombuffer(packed).reshape(1, -1).copy(), features

    def _convert_record(self, x: Mapping[Any, Any], widen: bool, require_overlap: bool) -> tuple[bytes, Features]:
        validate_record(x)
        names = x.keys()  # a pandas row iterates over its values
        self.validate_overlap(names, require_overlap)
        if any(is_vector(x[name]) for name in names):
            columns = get_record_columns(x, [name for name in names if widen or self.has_field(name)])
            matrix, features = self._convert_columns(columns, 1, widen)
            return matrix.tobytes(), features
        features = self.extend(names) if widen else self
        values = [_require_float(x[name], name) if name in x else math.nan for name in features.names]
        return features._pack(*values), features

    def validate_overlap(self, names: Collection[Hashable], is_required: bool) -> None:
        """Raise an `InputError` if a record has keys, `names`, of which none is a feature.

        A sparse record may have only new keys, so this applies only if `is_required` is true, or if the features are
        the columns of an array, which no name can refer to.
        """
        is_disjoint = len(names) and self.names and not any(map(self.has_field, names))
        if is_disjoint and (is_required or self.names == tuple(range(len(self)))):
            raise InputError(f"the record has none of the model's features, {_format_features(self.names)}")

    def match_columns(self, names: Sequence[Hashable], widen: bool, is_required: bool) -> dict[Any, Hashable]:
        """Map each of a frame's column `names` that is to be read to its field.

        Features from an array match by position. If `is_required` is true, it is an error that no column matches.
        """
        known = {name: name for name in names if self.has_field(name)}
        if names and self.names and not known:
            if self.names == tuple(range(len(names))):
                return dict(zip(names, self.names, strict=True))
            if is_required and not widen:
                raise InputError(f"the frame has none of the model's features: {list(self.names)}")
        return {name: name for name in names} if widen else known

    def read(self, X: Any, *, widen: bool = False) -> tuple[ndarray, Features]:
        """Return the records `X` as a float matrix, without a copy if it already is one, and the matrix's features.

        If `widen` is true, new columns become features.
        """
        if type(X) is ndarray and X.shape[1:] == (len(self.names) or -1,) and X.dtype in _FLOAT_DTYPES:
            return X, self
        if hasattr(X, "tocsr"):
            return self._convert_array(X.toarray(), widen)
        frame = to_frame(X)
        if frame is None:
            return self._convert_array(X, widen)
        return self.convert_float_frame(frame, widen) or self._convert_frame(frame, widen)

    def convert_float_frame(self, frame: nw.DataFrame[Any], widen: bool) -> tuple[ndarray, Features] | None:
        """The fast path for a `frame` whose columns are the features, in order and with one float dtype; else None."""
        names = tuple(frame.columns)
        is_match = names == self.names or (widen and not self.names)
        matrix = get_float_matrix(frame) if is_match else None
        return None if matrix is None else (matrix, self if self.names else Features(names))

    def _convert_frame(self, frame: nw.DataFrame[Any], widen: bool) -> tuple[ndarray, Features]:
        fields = self.match_columns(frame.columns, widen, is_required=len(frame) > 0)
        columns = {fields[name]: column for name, column in get_frame_columns(frame, fields).items()}
        return self._convert_columns(columns, len(frame), widen)

    def _convert_columns(self, columns: dict[Any, Column], row_count: int, widen: bool) -> tuple[ndarray, Features]:
        decoded = {}
        for name, column in columns.items():
            if not is_vector_column(column):
                decoded[name] = convert_to_floats(column, name)
                continue
            decoded[name], errors = parse_vectors(column, self.vector_lengths.get(str(name)))
            for row, error in errors.items():
                raise InputError(f"feature {name!r}{_format_row(row, row_count)} {error}")
        features = self.extend_with_columns(decoded) if widen else self
        return features.stack(decoded, row_count), features

    def _convert_array(self, X: Any, widen: bool) -> tuple[ndarray, Features]:
        try:
            matrix = np.asarray(np.ma.filled(X.astype(float), np.nan) if np.ma.isMaskedArray(X) else X)
        except ValueError as error:
            raise InputError(f"the rows do not form a matrix: {error}") from None
        if matrix.shape == (0,):
            return np.empty((0, len(self))), self
        if matrix.dtype == object and matrix.ndim < 2:
            description = f"a {type(X).__name__}" + (f" of {type(matrix[0]).__name__}" if matrix.ndim else "")
            raise InputError(f"expected an array or an eager data frame, not {description}")
        if matrix.ndim != 2 or not matrix.shape[1]:
            raise InputError(f"expected an array of shape (records, features), not {matrix.shape}")
        features = self if self.names or not (widen and len(matrix)) else Features(range(matrix.shape[1]))
        if features.names and matrix.shape[1] != len(features):
            raise InputError(
                f"expected {len(features)} features, {_format_features(features.names)},"
                f" not an array of shape {matrix.shape}"
            )
        if matrix.dtype.kind not in "biuf":
            cells = np.asarray(X, dtype=object)
            names = features.names or range(matrix.shape[1])
            matrix = np.column_stack([convert_to_floats(cells[:, j], name) for j, name in enumerate(names)])
        elif matrix.dtype not in _FLOAT_DTYPES:
            matrix = matrix.astype(np.float64)
        return matrix, features

    def validate_range(self, matrix: ndarray) -> None:
        """Raise an `InputError` if a value of `matrix` is infinite, or so large that distances would overflow."""
        if has_out_of_range(matrix):
            i = find_first_invalid_row(matrix)
            j = int(np.argmax(np.abs(matrix[i].astype(float)) > MAX_MAGNITUDE))
            raise InputError(
                f"feature {self.names[j]!r} is {matrix[i, j]}{_format_row(i, len(matrix))};"
                f" values must lie within ±{MAX_MAGNITUDE:g}"
            )


def has_out_of_range(matrix: ndarray) -> bool:
    """Return whether any value of `matrix` is infinite or exceeds the largest supported magnitude."""
    return bool(find_first_invalid_row(matrix.T if matrix.flags.fnc else matrix) >= 0)


def convert_to_float(value: Any) -> float | None:
    """Return the Python object `value` as a float, NaN if it is null, or None if it is not a number. Text is not."""
    if isinstance(value, _NON_NUMERIC_TYPES):
        return None
    try:
        return float(value)
    except OverflowError:
        return math.inf
    except TypeError, ValueError:
        return math.nan if is_null(value) else None


def convert_to_floats(column: Column, name: Hashable) -> ndarray:
    """Return `column` as a numeric array, or raise an `InputError` that names the feature `name`."""
    values = column if isinstance(column, ndarray) else column.to_numpy(zero_copy_only=False)
    if values.dtype.kind in "biuf":
        return values
    if values.dtype.kind in "mM":
        raise InputError(f"feature {name!r} holds dates or durations, not numbers")
    return np.array([_require_float(value, name, row, len(values)) for row, value in enumerate(values)], np.float64)


def _require_float(value: Any, name: Hashable, row: int = 0, row_count: int = 1) -> float:
    number = convert_to_float(value)
    if number is None:
        raise InputError(f"feature {name!r} is {value!r:.60}{_format_row(row, row_count)}, which is not a number")
    return number


def wrap_like_input(X: Any, values: ndarray, name: str) -> Any:
    """Return `values` unchanged if `X` is an array. For a frame, return a series `name` with its library and index."""
    frame = to_frame(X)
    if frame is None:
        return values
    if frame.implementation.is_pandas_like():
        return nw.get_native_namespace(frame).Series(values, index=X.index, name=name)
    return nw.new_series(name, values, backend=frame.implementation).to_native()


def validate_weights(w: Any, row_count: int) -> ndarray:
    """Return the weights `w`, which are None, a scalar or one for each row, as a validated array."""
    weights = _broadcast_to_rows(1.0 if w is None else w, row_count, "weight")
    if w is not None and row_count and not (weights.min() >= 0 and weights.max() <= MAX_MAGNITUDE):
        row = int(np.argmin((weights >= 0) & (weights <= MAX_MAGNITUDE)))
        raise InputError(f"weights must be finite and non-negative, but the weight of row {row} is {weights[row]}")
    return weights


def validate_times(t: Any, row_count: int) -> ndarray:
    """Return the argument `t`, numbers or dates, as one time for each row. Dates become seconds, and missing is NaN."""
    values = np.asarray(t)
    if values.dtype.kind == "M":
        values = (values - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    elif values.dtype.kind == "O":
        values = np.reshape([_convert_to_seconds(value) for value in values.ravel()], values.shape)
    times = _broadcast_to_rows(values, row_count, "time")
    if np.isinf(times).any():
        raise InputError(f"the time of row {np.argmax(np.isinf(times))} is infinite")
    return times


def _convert_to_seconds(value: Any) -> float:
    if not hasattr(value, "timestamp") or is_null(value):
        return _require_float(value, "t")
    return (value - value.__class__(1970, 1, 1)).total_seconds() if value.tzinfo is None else value.timestamp()


def _broadcast_to_rows(values: Any, row_count: int, quantity: str) -> ndarray:
    try:
        array = np.array(values, dtype=np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"each {quantity} must be a number: {error}") from None
    if array.shape not in ((), (row_count,)):
        raise InputError(f"expected one {quantity} for each of {row_count} rows, not shape {array.shape}")
    return array if array.ndim else np.full(row_count, array)


def _build_getter(names: tuple[Hashable, ...]) -> Callable[[Any], tuple[Any, ...]]:
    """Like `itemgetter`, but the result is a tuple for any number of `names`."""
    if len(names) == 1:
        return lambda x: (x[names[0]],)
    return operator.itemgetter(*names) if names else lambda _: ()


def _to_indexer(indices: list[int]) -> slice | list[int]:
    """Return consecutive `indices` as a slice, which NumPy copies faster."""
    start, stop = indices[0], indices[-1] + 1
    return slice(start, stop) if indices == list(range(start, start + len(indices))) else indices


def _format_row(row: int, row_count: int) -> str:
    return f" in row {row}" if row_count > 1 else ""


def _format_features(names: Sequence[Hashable]) -> str:
    return str(list(names)) if len(names) <= _MAX_LISTED_NAMES else f"{names[0]!r} to {names[-1]!r}"
