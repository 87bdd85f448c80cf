"""Normalization and hashing of entity keys, such as card numbers and host names."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy import ndarray
from streamkm_connectors.formats.numbers import cast_to_string

from streamkm.kernels.hashing import hash_texts
from streamkm.schema.categories import INTEGRAL_FLOAT, normalize_category

_ASCII_PADDING = "".join(map(chr, range(ord(" ") + 1)))


def normalize_key(value: Any) -> str | None:
    """Return the canonical text of the key `value`, or None if it is missing. Equal hashes imply equal text."""
    if type(value) is not str:
        return normalize_category(value)
    text = value.strip(_ASCII_PADDING)
    match = INTEGRAL_FLOAT.fullmatch(text)
    return match[1] if match else text or None


def encode_key(value: Any) -> bytes:
    """Return UTF-8 bytes with the hash of the key `value`. Strings are left for the hash kernel to normalize."""
    text = value if type(value) is str else str(value) if type(value) is int else normalize_key(value) or ""
    return text.encode(errors="replace")


def format_keys(values: pa.Array) -> pa.Array:
    """Return the key column `values` as strings. Floats are normalized: integers with nulls often become floats."""
    if not pa.types.is_floating(values.type):
        return cast_to_string(values)
    encoded = pc.dictionary_encode(values)
    return pa.array(map(normalize_key, encoded.dictionary.to_pylist()), pa.string()).take(encoded.indices)


def hash_keys(texts: pa.Array) -> ndarray:
    """Return the 64-bit hash of each key in `texts`, and 0 for a missing key."""
    texts = texts.fill_null("") if texts.null_count else texts
    _, offset_buffer, data = texts.buffers()
    hashes = np.zeros(len(texts), np.uint64)
    if data is not None and len(texts):
        offsets = np.frombuffer(offset_buffer, np.int32, len(texts) + 1, 4 * texts.offset).copy()
        hash_texts(np.frombuffer(data, np.uint8)[offsets[0] : offsets[-1]].copy(), offsets - offsets[0], hashes)
    return hashes
