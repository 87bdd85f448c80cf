"""The text of a key that consists of one or more fields."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from streamkm.schema.columns import Column, has_cells, to_arrow
from streamkm.schema.keys import encode_key, format_keys, normalize_key
from streamkm.schema.names import quote_item


def format_key(parts: Sequence[Any]) -> str | None:
    """Return the text of the key whose fields have the values `parts`, or None if all of them are missing.

    A composite key is a CSV row of the normalized parts, in which a missing part is an empty cell.
    """
    if len(parts) == 1:
        return normalize_key(parts[0])
    cells = list(map(_format_part, parts))
    return ",".join(cells) if any(cells) else None


def decode_key_column(column: Column) -> pa.Array:
    """Return the values of one key field as text, which is not yet normalized."""
    if has_cells(column):
        return pa.array([encode_key(cell) or None for cell in column], pa.string())
    return format_keys(to_arrow(column))


def join_key_columns(parts: Sequence[pa.Array]) -> pa.Array:
    """Return `format_key` for each row of `parts`, which are the text columns of a composite key."""
    cells = []
    for part in parts:
        encoded = pc.dictionary_encode(part, null_encoding="encode")
        cells.append(pa.array(map(_format_part, encoded.dictionary.to_pylist()), pa.string()).take(encoded.indices))
    keys = pc.binary_join_element_wise(*cells, ",")
    is_missing = pc.equal(pc.binary_length(keys), len(parts) - 1)
    return pc.if_else(is_missing, None, keys) if is_missing.true_count else keys


def _format_part(value: Any) -> str:
    return quote_item(normalize_key(value) or "")
