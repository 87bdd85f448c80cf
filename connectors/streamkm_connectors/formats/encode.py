"""Encodes result rows as JSON Lines, CSV or an Arrow table."""

from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from streamkm_connectors.arrow_types import INTEGER_PATTERN, JSON_TEXT_METADATA, UNQUOTED_INTEGER_METADATA
from streamkm_connectors.formats.text import get_data_buffer

type Rows = pa.Table | list[dict[str, Any]]
#: Text that a spreadsheet would evaluate as a formula, unless it also matches `_NUMBER_PATTERN`.
_FORMULA_PATTERN = r"^\s*[=+\-@]|^[\t\r]"
_NUMBER_PATTERN = r"^[-+]?[0-9.]+([eE][-+]?[0-9]+)?$"


def _convert_to_builtin(value: Any) -> Any:
    """Convert a `value` that JSON has no type for, such as a NumPy scalar or `pandas.NA`."""
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    return value.tolist() if hasattr(value, "tolist") else str(value)


#: Encodes NaN and infinity as null, so that every line is valid JSON.
_ENCODER = msgspec.json.Encoder(enc_hook=_convert_to_builtin, decimal_format="number")


def encode_json(value: Any) -> bytes:
    return _ENCODER.encode(value)


def encode_json_lines(rows: Rows) -> bytes:
    """Return `rows` as JSON Lines."""
    if isinstance(rows, list):
        return _ENCODER.encode_lines(rows)
    parts: list[Any] = []
    for column, values in zip(rows.schema, rows.columns, strict=True):
        parts += [
            ("," if parts else "{") + f"{encode_json(column.name).decode()}:",
            _encode_json_column(column, values.combine_chunks()),
        ]
    return bytes(get_data_buffer(pc.binary_join_element_wise(*parts, "}\n", "")))


def _encode_json_column(column: pa.Field, values: pa.Array) -> pa.Array:
    """Return each of `values` as JSON text, according to the type and metadata of `column`."""
    text = values.cast(pa.string())
    if pa.types.is_floating(column.type):
        text = pc.if_else(pc.is_finite(values), text, None)
    elif not (
        column.metadata == JSON_TEXT_METADATA or pa.types.is_integer(column.type) or pa.types.is_boolean(column.type)
    ):
        quoted = pc.binary_join_element_wise('"', text, '"', "")
        needs_escaping = pc.match_substring_regex(text, r'["\\\x00-\x1f]').fill_null(False)
        escaped = [encode_json(value).decode() for value in text.filter(needs_escaping).to_pylist()]
        quoted = pc.replace_with_mask(quoted, needs_escaping, pa.array(escaped, pa.string()))
        text = (
            pc.if_else(pc.match_substring_regex(text, INTEGER_PATTERN), text, quoted)
            if column.metadata == UNQUOTED_INTEGER_METADATA
            else quoted
        )
    return text.fill_null("null")


def convert_to_table(rows: Rows, schema: pa.Schema) -> pa.Table:
    """Return `rows` as flat columns. Nested values become JSON text, and keys not in `schema` go into `details`."""
    if not isinstance(rows, list):
        return rows

    def get_cell(row: dict[str, Any], column: pa.Field) -> Any:
        value = (
            {key: row[key] for key in row if key not in schema.names}
            if column.name == "details"
            else row.get(column.name)
        )
        return (
            encode_json(value).decode() if column.type == pa.string() and not isinstance(value, str | None) else value
        )

    return pa.table([[get_cell(row, column) for row in rows] for column in schema], schema=schema)


def encode_csv(rows: Rows, schema: pa.Schema, delimiter: str, include_header: bool = False) -> bytes:
    """Return the `schema` columns of `rows` as CSV. A leading apostrophe prevents formula injection."""
    table = convert_to_table(rows, schema).select(schema.names)
    for index, column in enumerate(table.schema):
        if column.type == pa.string():
            text = table.column(index)
            is_formula = pc.and_not(
                pc.match_substring_regex(text, _FORMULA_PATTERN), pc.match_substring_regex(text, _NUMBER_PATTERN)
            )
            escaped = pc.if_else(is_formula, pc.binary_join_element_wise("'", text, ""), text)
            table = table.set_column(index, column, escaped)
    stream = pa.BufferOutputStream()
    options = pyarrow.csv.WriteOptions(include_header=include_header, delimiter=delimiter, quoting_header="none")
    pyarrow.csv.write_csv(table, stream, options)
    return bytes(stream.getvalue())


def truncate_row(message: bytes, max_bytes: int) -> bytes:
    """Set the longest values of the JSON row `message` to null until it fits in `max_bytes`.

    The longest is usually `record`, which the row's `position` still locates.
    """
    if len(message) <= max_bytes:
        return message
    row = msgspec.json.decode(message)
    for name in sorted(row, key=lambda name: -len(encode_json(row[name]))):
        if len(message) > max_bytes:
            row[name] = None
            message = encode_json(row)
    return message
