"""The types that all stored structs share."""

from typing import Annotated, Any

import msgspec
from numpy import float64, ndarray

from streamkm.checkpoint.validation import Array

#: A structured array as one array for each field, so that neither field order nor padding is part of the format.
#: A nested dtype is a nested table.
Table = dict[str, Any]
Vector = Annotated[ndarray, Array(float64, None)]
Matrix = Annotated[ndarray, Array(float64, None, None)]


class Struct(msgspec.Struct, forbid_unknown_fields=True):
    """The base of every stored struct."""


class Events(Struct):
    recent: list[dict[str, Any]]
    counts: dict[str, int]
