"""Decodes JSON Lines: one object per record, with nested fields under dotted names."""

import json
from collections.abc import Iterator
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from streamkm_connectors.formats.text import MAX_RECORD_BYTES, Decoder, get_data_buffer
from streamkm_connectors.protocols import MAX_FIELDS, Columns, FieldSelector

MAX_DEPTH = 32
_TOO_DEEP_REASON = f"it is nested deeper than the limit of {MAX_DEPTH}"
_ARROW_TYPES = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string(), type(None): pa.null()}
_VECTOR_TYPE = pa.list_(pa.float64())
#: The cell for an object in a numeric field. Its members are omitted, since an error message quotes the cell.
_OBJECT_CELL = "{...}"
type FieldPath = tuple[str, ...]


def parse_record(line: str) -> dict[str, Any]:
    """Return the JSON object in `line`, or raise `ValueError` with the reject reason."""
    try:
        try:
            record = msgspec.json.decode(line)
        except msgspec.DecodeError:  # The json module writes NaN, which is invalid JSON but denotes a missing value.
            record = json.loads(line)
            json.dumps(record, ensure_ascii=False).encode()  # Raises for an unpaired surrogate.
    except RecursionError:
        raise ValueError(_TOO_DEEP_REASON) from None
    except ValueError as error:
        raise ValueError(f"it is not valid JSON: {getattr(error, 'msg', error)}") from None
    if not isinstance(record, dict):
        raise ValueError("it is not a JSON object")
    return record


def _iterate_leaves(value: Any, path: FieldPath = (), depth: int = 0) -> Iterator[tuple[FieldPath, Any]]:
    """Yield the path and value of each scalar, list and empty object in `value`. Raise beyond `MAX_DEPTH`."""
    if depth > MAX_DEPTH:
        raise ValueError(_TOO_DEEP_REASON)
    if isinstance(value, dict) and (value or not path):
        for key, member in value.items():
            yield from _iterate_leaves(member, (*path, key), depth + 1)
        return
    for element in value if isinstance(value, list) else ():
        for _ in _iterate_leaves(element, path, depth + 1) if isinstance(element, list | dict) else ():
            pass  # Only checks the depth.
    yield path, value


class JsonDecoder(Decoder):
    """Decodes in bulk while each field has the type that it last had. `decode_line` updates those types."""

    def __init__(self) -> None:
        self._field_types: dict[FieldPath, type] = {}
        #: A field that has had JSON numbers uses JSON's decimal mark in its strings too.
        self._decimal_marks: dict[str, str] = {}
        self._cached_options: tuple[FieldSelector, pyarrow.json.ParseOptions] | None = None

    def decode_bulk(self, lines: pa.Array, selector: FieldSelector) -> pa.Table:
        if self._cached_options is None or self._cached_options[0] != selector:
            self._cached_options = selector, self._build_parse_options(selector)
        data = get_data_buffer(lines)
        options = self._cached_options[1]
        if options.unexpected_field_behavior == "ignore":
            self._check_ignored_fields(lines, selector)
        block_size = max(1 << 20, min(MAX_RECORD_BYTES + 1, pc.max(pc.binary_length(lines)).as_py() + 1))
        table = pyarrow.json.read_json(
            pa.BufferReader(data), pyarrow.json.ReadOptions(len(data) > block_size, block_size), options
        )
        while any(map(pa.types.is_struct, table.schema.types)):
            table = table.flatten()
        names = table.column_names
        if len(set(names)) < len(names):  # The lines have both {"a.b": ...} and {"a": {"b": ...}}.
            raise pa.ArrowInvalid
        selected = {name: read_as for name in names if (read_as := selector(name))}
        if not selected:
            raise pa.ArrowInvalid
        table = table.select(list(selected))
        for index, ((name, read_as), data_type) in enumerate(zip(selected.items(), table.schema.types, strict=True)):
            if read_as == "text" or pa.types.is_null(data_type):
                table = table.set_column(index, name, table.column(index).cast(pa.string()))
        return table

    def _check_ignored_fields(self, lines: pa.Array, selector: FieldSelector) -> None:
        """Raise if any of `lines` is nested too deeply, or the last has a new field. Arrow would ignore both."""
        bracket_counts = pc.add(pc.count_substring(lines, "["), pc.count_substring(lines, "{"))
        known_field_count = len(self._field_types)
        try:
            for line in [*lines.filter(pc.greater(bracket_counts, MAX_DEPTH)).to_pylist(), lines[-1].as_py()]:
                self.decode_line(line.decode(), selector)
        except ValueError:
            raise pa.ArrowInvalid from None
        if len(self._field_types) > known_field_count:
            raise pa.ArrowInvalid

    def _build_parse_options(self, selector: FieldSelector) -> pyarrow.json.ParseOptions:
        """Return Arrow's options for the known field types. Raise if Arrow cannot decode a selected field."""
        parents = {path[:length] for path in self._field_types for length in range(1, len(path))}
        field_types = {
            path: value_type
            for path, value_type in self._field_types.items()
            if not (path in parents and value_type is type(None))
        }
        # If the schema can declare every field, Arrow itself detects a new one.
        is_complete = len(field_types) < 1000 and not any(
            value_type in (list, dict) or path in parents for path, value_type in field_types.items()
        )
        root: dict[str, Any] = {}
        for path, value_type in field_types.items():
            read_as = selector(".".join(path))
            is_vector = read_as == "vector" and value_type is list
            is_unsupported = (
                value_type not in _ARROW_TYPES or path in parents or (read_as == "text" and value_type is float)
            )
            if read_as and not is_vector and is_unsupported:
                raise pa.ArrowInvalid
            if read_as or is_complete:
                node = root
                for key in path[:-1]:
                    node = node.setdefault(key, {})
                is_float = value_type is int and read_as != "text"
                node[path[-1]] = _VECTOR_TYPE if is_vector else pa.float64() if is_float else _ARROW_TYPES[value_type]
        return pyarrow.json.ParseOptions(
            pa.schema(_build_arrow_fields(root)), unexpected_field_behavior="error" if is_complete else "ignore"
        )

    def decode_line(self, line: str, selector: FieldSelector) -> dict[str, str | None]:
        leaves = list(_iterate_leaves(parse_record(line)))
        if len(leaves) > MAX_FIELDS:
            raise ValueError(f"it has {len(leaves):,} fields, more than the limit of {MAX_FIELDS:,}")
        cells: dict[str, str | None] = {}
        for parent in {path[:length] for path, _ in leaves for length in range(1, len(path))}:
            if selector(name := ".".join(parent)) == "number":
                cells[name] = _OBJECT_CELL
                # Recording the types of its unread members would disable bulk decoding of the field.
                leaves = [leaf for leaf in leaves if leaf[0][: len(parent)] != parent or selector(".".join(leaf[0]))]
        for path, value in leaves:
            name = ".".join(path)
            value_type = type(value)
            known_type = self._field_types.get(path)
            if (
                value_type is not known_type
                and (known_type is None or value is not None)
                and {value_type, known_type} != {int, float}
            ):
                if known_type is not None or len(self._field_types) < MAX_FIELDS or selector(name):
                    self._field_types[path] = value_type
                    self._decimal_marks |= {name: "."} if value_type in (int, float) else {}
                    self._cached_options = None
            elif value_type is float and known_type is int:
                self._field_types[path] = float
                self._cached_options = None
            if selector(name):
                cells[name] = _format_value(value)
        return cells

    def decode_record(self, line: str) -> dict[str, Any]:
        try:
            return parse_record(line)
        except ValueError:  # Arrow accepts some invalid escapes that `parse_record` rejects.
            return {"raw": line.rstrip("\r\n")}

    def add_metadata(self, columns: Columns) -> None:
        columns.field_names = [".".join(path) for path in self._field_types]
        columns.decimal_marks = dict(self._decimal_marks)
        columns.integer_fields = frozenset(
            ".".join(path) for path, value_type in self._field_types.items() if value_type is int
        )


def _build_arrow_fields(node: dict[str, Any]) -> list[tuple[str, pa.DataType]]:
    """Convert `node`, a tree of dicts with Arrow types as leaves, to the fields of a struct."""
    return [
        (key, pa.struct(_build_arrow_fields(child)) if isinstance(child, dict) else child)
        for key, child in node.items()
    ]


def _format_value(value: Any) -> str | None:
    """Return `value` as text. A float with three decimals gets a fourth, so that 1.234 cannot be read as 1234."""
    if isinstance(value, float):
        text = repr(value)
        return text.removesuffix(".0") + ("0" if text[-4:-3] == "." and "e" not in text else "")
    return value if value is None or isinstance(value, str) else msgspec.json.encode(value).decode()
