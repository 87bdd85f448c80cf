"""Adapters that present dicts and data frames as named columns, without interpreting their values."""

from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pyarrow as pa
from numpy import ndarray
from streamkm_connectors.arrow_types import is_numeric_list

from streamkm.errors import InputError

#: An Arrow array, a numeric NumPy array, or a NumPy array of Python objects ("cells") in which None is null.
type Column = pa.Array | ndarray

#: The `repr` of each pandas and Polars dtype whose columns convert to a NumPy matrix in one call.
_FLOAT_DTYPE_NAMES = repr(np.dtype(np.float32)), repr(np.dtype(np.float64)), "Float32", "Float64"
_BOOL_TYPES = bool, np.bool_
_NUMERIC_CHECKS = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal, pa.types.is_null


def is_null(value: Any) -> bool:
    """Return whether `value` is None, NaN, NaT or pandas' NA."""
    if value is None or type(value).__name__ == "NAType":
        return True
    is_unequal = value != value
    return isinstance(is_unequal, _BOOL_TYPES) and bool(is_unequal)


def is_numeric_type(data_type: pa.DataType) -> bool:
    return any(check(data_type) for check in _NUMERIC_CHECKS)


def has_cells(column: Column) -> bool:
    """Return whether `column` holds Python objects."""
    return isinstance(column, ndarray) and column.dtype == object


def build_cells(values: Iterable[Any]) -> ndarray:
    return np.fromiter((None if is_null(value) else value for value in values), object)


def to_cells(column: Column) -> ndarray:
    if has_cells(column):
        return column
    return build_cells(column.tolist())


def to_arrow(column: Column) -> pa.Array:
    """Return `column`, which must not hold Python objects, as an Arrow array."""
    return pa.array(column, from_pandas=True) if isinstance(column, ndarray) else column


def validate_record(x: Any) -> None:
    if not hasattr(x, "keys"):
        raise InputError(f"a record must be a dict of features, not {type(x).__name__}")


def get_record_columns(x: Mapping[Any, Any], names: Collection[Hashable]) -> dict[Any, Column]:
    """Return the fields `names` of the record `x` as columns of length 1."""
    return dict(zip(names, build_cells(x[name] for name in names).reshape(-1, 1), strict=True))


def to_frame(X: Any) -> nw.DataFrame[Any] | None:
    """Return `X` as a Narwhals frame, or None if it is not an eager data frame."""
    if isinstance(X, ndarray):
        return None
    try:
        frame = nw.from_native(X, eager_only=True, pass_through=True)
    except nw.exceptions.DuplicateError as error:
        raise InputError(f"feature names must be unique. {error}") from None
    return frame if isinstance(frame, nw.DataFrame) else None


def get_float_matrix(frame: nw.DataFrame[Any]) -> ndarray | None:
    """Return `frame` as a matrix, usually without a copy, or None unless all its columns have one float dtype."""
    if not (frame.implementation.is_pandas() or frame.implementation.is_polars()):
        return None
    dtypes = set(frame.to_native().dtypes)
    return frame.to_native().to_numpy() if len(dtypes) == 1 and repr(dtypes.pop()) in _FLOAT_DTYPE_NAMES else None


def get_frame_columns(frame: nw.DataFrame[Any], names: Collection[Any]) -> dict[Any, Column]:
    """Return the columns `names` of `frame`."""
    numeric = _get_numeric_columns(frame, names)
    return {name: numeric[name] if name in numeric else _convert_series(frame.get_column(name)) for name in names}


def _get_numeric_columns(frame: nw.DataFrame[Any], names: Collection[Any]) -> dict[Any, ndarray]:
    """Return those of the columns `names` that pandas or Polars converts to NumPy exactly, and faster than to Arrow."""
    native = frame.to_native()
    if frame.implementation.is_polars():
        return {
            series.name: series.to_numpy()
            for series in native.get_columns()
            if series.name in names
            and (series.dtype.is_float() or (series.dtype.is_integer() and not series.has_nulls()))
        }
    columns: dict[Any, ndarray] = {}
    if frame.implementation.is_pandas():
        all_names = frame.columns
        indices_by_dtype: dict[Any, list[int]] = {}
        for index, dtype in enumerate(native.dtypes):
            if isinstance(dtype, np.dtype) and dtype.kind in "biuf" and all_names[index] in names:
                indices_by_dtype.setdefault(dtype, []).append(index)
        for indices in indices_by_dtype.values():
            columns |= zip((all_names[index] for index in indices), native.iloc[:, indices].to_numpy().T, strict=True)
    return columns


def _convert_series(series: nw.Series[Any]) -> Column:
    try:
        column = None if series.dtype == nw.Object else series.to_arrow()
    except pa.ArrowException, TypeError, ValueError, OverflowError:  # a pandas column of mixed objects
        column = None
    if column is None:
        return build_cells(series.to_list())
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if pa.types.is_dictionary(column.type):
        column = column.cast(pa.string()) if _is_text(column.type.value_type) else column.dictionary_decode()
    if _is_text(column.type):
        return column.cast(pa.string())
    is_supported = is_numeric_type(column.type) or pa.types.is_temporal(column.type) or is_numeric_list(column.type)
    return column if is_supported else to_cells(column)


def _is_text(data_type: pa.DataType) -> bool:
    return pa.types.is_string(data_type) or pa.types.is_large_string(data_type) or pa.types.is_string_view(data_type)
