"""Checks the arrays and tables of a stored struct against its annotations. msgspec checks all other fields."""

import functools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, get_args, get_origin

import msgspec
import numpy as np
from numpy.typing import DTypeLike

#: A fixed size, the name of a size, or None for any size.
Dimension = int | str | None


class Array:
    """Annotates an array, or a table if `dtype` is structured.

    Dimensions with the same name have the same size, within one struct and the structs nested in it.
    """

    def __init__(self, dtype: DTypeLike, *shape: Dimension) -> None:
        self.dtype = np.dtype(dtype)
        self.shape = shape


@dataclass(frozen=True)
class Length:
    """Annotates a list whose length is the named dimension."""

    dimension: str


def validate_arrays(struct: msgspec.Struct) -> None:
    """Raise `msgspec.ValidationError`, with the path, at the first array or column that differs from its annotation."""
    _validate_struct(struct, "$", {})


def describe_key_mismatch(actual: Collection[Any], expected: Collection[str], noun: str) -> str | None:
    """Return a message that names the missing and the unknown keys, or None if there are none."""
    missing = [f"`{key}`" for key in expected if key not in actual]
    unknown = [f"`{key}`" for key in actual if key not in expected]
    problems = {"missing": missing, "unknown": unknown}
    return "; ".join(f"{problem} {noun} {', '.join(keys)}" for problem, keys in problems.items() if keys) or None


def _validate_struct(struct: msgspec.Struct, path: str, outer_sizes: dict[str, int]) -> None:
    sizes = dict(outer_sizes)
    for name, declaration in _get_checked_fields(type(struct)).items():
        value, field_path = getattr(struct, name), f"{path}.{name}"
        if value is None:
            continue
        if isinstance(declaration, Array):
            _validate_array(value, declaration.dtype, declaration.shape, field_path, sizes)
        elif isinstance(declaration, Length):
            _validate_shape((len(value),), (declaration.dimension,), field_path, sizes)
        else:
            for child, child_path in _iter_structs(value, field_path):
                _validate_struct(child, child_path, sizes)


def _iter_structs(value: Any, path: str) -> Iterator[tuple[msgspec.Struct, str]]:
    if isinstance(value, msgspec.Struct):
        yield value, path
    else:
        for key, element in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _iter_structs(element, f"{path}[{key}]")


def _validate_array(
    value: Any, dtype: np.dtype, shape: tuple[Dimension, ...], path: str, sizes: dict[str, int]
) -> tuple[int, ...]:
    """Validate an array, or each column of a table. Return its shape, without that of a subarray `dtype`."""
    if dtype.names is None:
        if not (isinstance(value, np.ndarray) and value.dtype == dtype.base):
            actual = f"an array of {value.dtype}" if isinstance(value, np.ndarray) else f"`{type(value).__name__}`"
            raise msgspec.ValidationError(f"Expected an array of {dtype.base}, got {actual} - at `{path}`")
        _validate_shape(value.shape, (*shape, *dtype.shape), path, sizes)
        return value.shape[: len(shape)]
    if not isinstance(value, dict):
        raise msgspec.ValidationError(f"Expected a table, got `{type(value).__name__}` - at `{path}`")
    if mismatch := describe_key_mismatch(value, dtype.names, "column"):
        raise msgspec.ValidationError(f"Table has {mismatch} - at `{path}`")
    table_shape: Any = shape
    for name in dtype.names:  # the first column fixes the shape of the others
        table_shape = _validate_array(value[name], dtype[name], table_shape, f"{path}.{name}", sizes)
    return tuple(table_shape)


def _validate_shape(actual: tuple[int, ...], shape: tuple[Dimension, ...], path: str, sizes: dict[str, int]) -> None:
    """Compare `actual` with the declared `shape`, and add the dimensions that it names first to `sizes`."""
    is_valid = len(actual) == len(shape)
    for size, dimension in zip(actual, shape, strict=False):
        expected = sizes.setdefault(dimension, size) if isinstance(dimension, str) else dimension
        is_valid &= expected is None or expected == size
    if not is_valid:
        dimensions = (f"{each}={sizes[each]}" if each in sizes else str(each).replace("None", "any") for each in shape)
        raise msgspec.ValidationError(f"Expected shape ({', '.join(dimensions)}), got {actual} - at `{path}`")


@functools.cache
def _get_checked_fields(struct_type: type[msgspec.Struct]) -> dict[str, Array | Length | None]:
    """Return the declaration of each annotated field, and None for each field whose nested structs have any."""
    fields: dict[str, Array | Length | None] = {}
    for field in msgspec.structs.fields(struct_type):
        if get_origin(field.type) is Annotated:
            fields[field.name] = get_args(field.type)[1]
        elif _has_checked_fields(field.type, f"{struct_type.__name__}.{field.name}"):
            fields[field.name] = None
    return fields


def _has_checked_fields(annotation: Any, field_name: str) -> bool:
    if annotation is np.ndarray:
        raise TypeError(f"{field_name} must be declared as Annotated[ndarray, Array(dtype, *shape)]")
    if isinstance(annotation, type) and issubclass(annotation, msgspec.Struct):
        return bool(_get_checked_fields(annotation))
    return any(_has_checked_fields(argument, field_name) for argument in get_args(annotation))
