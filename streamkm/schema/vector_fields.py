"""Fields whose value is a list of numbers, such as an embedding."""

import re
from collections.abc import Hashable, Iterable
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy import ndarray
from streamkm_connectors.arrow_types import is_numeric_list

#: A vector up to this length is expanded into one feature for each coordinate. A longer one is a single feature.
MAX_EXPANDED_LENGTH = 16
_COORDINATE_NAME = re.compile(r"(.*)\[(\d+)\]", re.DOTALL)
_JSON_DECODER = msgspec.json.Decoder(list[float])
_FLOAT_LIST = pa.list_(pa.float64())


def get_coordinate_names(name: Hashable, length: int) -> list[str]:
    """Return the feature names of the `length` coordinates of the vector `name`."""
    return [f"{name}[{index}]" for index in range(length)]


def parse_coordinate_name(name: Hashable) -> tuple[str, int] | None:
    """Return the vector and the index that the feature `name` denotes, or None if it is not a coordinate."""
    match = _COORDINATE_NAME.fullmatch(name) if isinstance(name, str) else None
    return (match[1], int(match[2])) if match else None


def get_vector_lengths(names: Iterable[Hashable]) -> dict[str, int]:
    """Return the length of each vector whose coordinates are among the feature `names`."""
    return {vector: index + 1 for vector, index in filter(None, map(parse_coordinate_name, names))}


def is_vector(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, ndarray) and value.ndim == 1)


def is_vector_column(column: pa.Array | ndarray) -> bool:
    """Return whether the first non-null value of `column` is a vector."""
    if isinstance(column, ndarray):
        return column.dtype == object and is_vector(next((cell for cell in column if cell is not None), None))
    return is_numeric_list(column.type) and column.null_count < len(column)


def parse_lists(column: pa.Array | ndarray) -> tuple[pa.Array, list[int]]:
    """Return `column` as Arrow lists of numbers, and the rows that hold anything else. Strings are parsed as JSON."""
    if not isinstance(column, ndarray) and is_numeric_list(column.type):
        return column, []
    lists = []
    invalid_rows = []
    for row, cell in enumerate(column if isinstance(column, ndarray) else column.cast(pa.string()).to_pylist()):
        try:
            lists.append(_parse_list(cell))
        except TypeError, ValueError, OverflowError:
            lists.append(None)
            invalid_rows.append(row)
    return pa.array(lists, _FLOAT_LIST), invalid_rows


def _parse_list(cell: Any) -> list[float] | ndarray | None:
    if cell is None or isinstance(cell, str):
        return _JSON_DECODER.decode(cell) if cell else None
    array = np.asarray(cell)
    if array.ndim != 1 or array.dtype.kind not in "biufO":
        raise TypeError(f"expected a list of numbers, not {type(cell).__name__}")
    return array.astype(np.float64)


def find_modal_length(lists: pa.Array) -> int:
    """Return the most common length among `lists`, or 0 if all are null."""
    lengths = pc.list_value_length(lists).drop_null().to_numpy()
    return int(np.bincount(lengths).argmax()) if len(lengths) else 0


def parse_vectors(column: pa.Array | ndarray, length: int | None) -> tuple[ndarray, dict[int, str]]:
    """Return `column` as a matrix, with NaN rows where missing or invalid, and an error message for each invalid row.

    If `length` is None, the most common length is expected.
    """
    lists, invalid_rows = parse_lists(column)
    length = find_modal_length(lists) if length is None else length
    errors = dict.fromkeys(invalid_rows, "is not a list of numbers")
    lengths = pc.list_value_length(lists).to_numpy(zero_copy_only=False)
    is_valid = lengths == length
    if is_valid.all():
        numbers = lists.flatten().to_numpy(zero_copy_only=False)
        return np.array(numbers, np.float64).reshape(len(column), length), errors
    for row in np.flatnonzero(~is_valid & (lengths >= 0)).tolist():
        errors[row] = f"has {lengths[row]:.0f} numbers, and {length} were expected"
    matrix = np.full((len(column), length), np.nan)
    matrix[is_valid] = lists.filter(is_valid).flatten().to_numpy(zero_copy_only=False).reshape(is_valid.sum(), length)
    return matrix, errors
