"""Feature hashing of categorical values, so that they share one float matrix with the numeric features."""

import functools
import hashlib
import math
import re
import unicodedata
from collections.abc import Hashable
from typing import Any

import numpy as np

from streamkm.schema.columns import is_null

_MAX_LABEL_LENGTH = 200
#: An integer that is formatted as a float, such as `7.0`.
INTEGRAL_FLOAT = re.compile(r"(-?\d+)\.0+", re.ASCII)


def normalize_category(value: Any) -> str | None:
    """Return the canonical text of `value`, which is equal for 7, 7.0 and "7", or None if `value` is missing."""
    if is_null(value):
        return None
    if isinstance(value, float | np.floating) and value.is_integer():
        return str(int(value))
    text = str(value).strip()
    if text.lower() in ("true", "false"):
        return text.lower()
    match = INTEGRAL_FLOAT.fullmatch(text)
    return match[1] if match else text or None


@functools.lru_cache(maxsize=16_384)
def _compute_hash(field: str, text: str) -> float:
    digest = hashlib.blake2b(f"{field}\0{text}".encode(errors="replace"), digest_size=6).digest()
    return float(int.from_bytes(digest))


def hash_category_text(field: Hashable, text: str) -> float:
    """Return the hash of `field` and the unnormalized `text`, an integer below 2**48."""
    return (_compute_hash if len(text) <= _MAX_LABEL_LENGTH else _compute_hash.__wrapped__)(str(field), text)


def hash_category(field: Hashable, value: Any, labels: dict[float, str]) -> float:
    """Return the hash of `value`, or NaN if it is missing, and add its text to `labels`.

    The hash is independent of letter case and Unicode normalization form.
    """
    text = normalize_category(value)
    if text is None:
        return math.nan
    code = hash_category_text(field, (text if text.isascii() else unicodedata.normalize("NFKC", text)).casefold())
    labels.setdefault(code, text[:_MAX_LABEL_LENGTH])
    return code
