"""Unwraps Debezium change events into the database rows that they describe."""

import base64
import functools
from decimal import Decimal
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from numpy import ndarray

from streamkm_connectors.formats.encode import encode_json

_DECIMAL_LOGICAL_TYPE = "org.apache.kafka.connect.data.Decimal"
_OPERATIONS = "c", "u", "r", "d", "t"


class _ChangeEvent(msgspec.Struct):
    op: str | None = None
    after: dict[str, Any] | msgspec.UnsetType | None = msgspec.UNSET
    source: msgspec.Raw = msgspec.Raw()
    before: msgspec.Raw = msgspec.Raw()


class _Message(_ChangeEvent):
    """A change event, or a Kafka Connect envelope that has the event in `payload`."""

    payload: _ChangeEvent | None = None
    schema: msgspec.Raw = msgspec.Raw()


_DECODER = msgspec.json.Decoder(_Message)


def _parse_change_event(line: bytes) -> tuple[_ChangeEvent, bytes] | None:
    """Return the change event in `line` and its encoded Kafka Connect schema, or None if there is no event."""
    try:
        message = _DECODER.decode(line)
    except msgspec.DecodeError, RecursionError, UnicodeError:
        return None
    event = message.payload or message
    is_change_event = event.op in _OPERATIONS and (len(event.source) or len(event.before))
    return (event, bytes(message.schema)) if is_change_event else None


def unwrap_change_events(lines: pa.Array) -> tuple[pa.Array, ndarray | None]:
    """Replace each change event in the JSON `lines` with its `after` row, and also return a mask of the deletes.

    If the first, middle and last lines are not change events, `lines` is returned unchanged and the mask is None.
    """
    sample = (lines[index].as_py() for index in {0, len(lines) // 2, len(lines) - 1} if len(lines))
    if not any(b'"op"' in line and _parse_change_event(line) for line in sample):
        return lines, None
    rows = lines.to_pylist()
    is_delete = np.zeros(len(rows), bool)
    for index, line in enumerate(rows):
        if parsed := _parse_change_event(line):
            event, schema = parsed
            is_delete[index] = not isinstance(event.after, dict)
            if isinstance(event.after, dict):
                rows[index] = encode_json(_decode_decimal_columns(event.after, _parse_decimal_scales(schema))) + b"\n"
    return pa.array(rows, pa.binary()), is_delete


@functools.lru_cache(maxsize=64)
def _parse_decimal_scales(schema: bytes) -> dict[str, int]:
    """Return the scale of each decimal column in the Kafka Connect `schema`."""
    try:
        (after,) = (field for field in msgspec.json.decode(schema)["fields"] if field["field"] == "after")
        return {
            column["field"]: int(column["parameters"]["scale"])
            for column in after["fields"]
            if column.get("name") == _DECIMAL_LOGICAL_TYPE
        }
    except ValueError, LookupError, TypeError:
        return {}


def _decode_decimal_columns(row: dict[str, Any], scales: dict[str, int]) -> dict[str, Any]:
    """Decode, in place, the values of `row` that have an inline scale or an entry in `scales`."""
    for name, value in row.items():
        if isinstance(value, dict) and value.keys() == {"scale", "value"}:
            row[name] = _decode_decimal(value["value"], value["scale"])
        elif name in scales and isinstance(value, str):
            row[name] = _decode_decimal(value, scales[name])
    return row


def _decode_decimal(encoded: Any, scale: Any) -> Any:
    """Return the decimal whose unscaled value is the Base64 integer `encoded`, or `encoded` itself if it is invalid."""
    try:
        return Decimal(int.from_bytes(base64.b64decode(encoded, validate=True), signed=True)).scaleb(-scale)
    except ValueError, TypeError, ArithmeticError:
        return encoded
