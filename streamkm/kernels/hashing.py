"""The 64-bit hash of a key's text. Snapshots store these hashes, so the function must never change."""

from typing import Any

import numpy as np
from numpy import ndarray

from streamkm.kernels.jit import jit_inline, jit_no_alloc

_FNV_OFFSET = np.uint64(0xCBF29CE484222325)
_FNV_PRIME = np.uint64(0x100000001B3)
_MIXER = np.uint64(0xD6E8FEB86659FD93)
_HALF_WIDTH = np.uint64(32)
_SPACE, _MINUS, _POINT, _ZERO, _NINE = b" -.09"


@jit_inline
def _strip_zero_decimals(text: Any, start: int, stop: int) -> int:
    """Return the end of the text without the ".0" of a whole number."""
    point = stop - 1
    while point > start and text[point] == _ZERO:
        point -= 1
    if point <= start or point == stop - 1 or text[point] != _POINT:
        return stop
    for index in range(start + (text[start] == _MINUS), point):
        if not _ZERO <= text[index] <= _NINE:
            return stop
    return point


@jit_inline
def hash_text(text: Any, start: int, stop: int) -> np.uint64:
    """Return the mixed FNV-1a hash of some bytes without surrounding space, or 0 if none remain."""
    while start < stop and text[start] <= _SPACE:
        start += 1
    while start < stop and text[stop - 1] <= _SPACE:
        stop -= 1
    if start == stop:
        return np.uint64(0)
    value = _FNV_OFFSET
    for index in range(start, _strip_zero_decimals(text, start, stop)):
        value = (value ^ np.uint64(text[index])) * _FNV_PRIME
    value = (value ^ (value >> _HALF_WIDTH)) * _MIXER
    return max(value ^ (value >> _HALF_WIDTH), np.uint64(1))


@jit_no_alloc
def hash_texts(text: ndarray, offsets: ndarray, out: ndarray) -> None:
    for i in range(len(out)):
        out[i] = hash_text(text, offsets[i], offsets[i + 1])
