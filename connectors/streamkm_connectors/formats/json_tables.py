"""Finds the tables in a parsed JSON value: arrays of objects, objects keyed by id, and the orientations of pandas."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from streamkm_connectors.formats.json_lines import MAX_DEPTH
from streamkm_connectors.formats.numbers import parse_candidates

type JsonObject = dict[str, Any]

#: The number of records that determine a table's fields, and of members that determine whether it is an envelope.
_SAMPLE_SIZE = 32
_CONTAINER_TYPES = dict, list


@dataclass
class Table:
    """A sequence of records at `path`, such as `result.pages[0].items`. A malformed record need not be an object."""

    path: str
    records: list[Any]
    #: The tables inside its members. They are collected only for an envelope or a short table.
    nested_tables: list[Table] = field(default_factory=list)
    #: Whether its members hold tables that are longer than itself, as the pages of an API response do.
    is_envelope: bool = False
    #: Whether it is a single object outside any table.
    is_lone_object: bool = False
    #: Whether it is a single array of scalars, which inside a record is an embedding and not a table.
    is_vector: bool = False

    @functools.cached_property
    def fields(self) -> dict[str, bool]:
        """Whether each dotted field name has a numeric value, in an evenly spaced sample of the records."""
        fields: dict[str, bool] = {}
        for record in self.records[:: max(1, len(self.records) // _SAMPLE_SIZE)]:
            for name, value in _flatten_object(record, "") if isinstance(record, dict) else ():
                fields[name] = fields.get(name) or _is_numeric(value)
        return fields


def find_tables(value: Any, path: str = "", depth: int = 0) -> Iterator[Table]:
    """Yield the outermost tables and the lone objects in `value`, in document order."""
    if depth > MAX_DEPTH or not (isinstance(value, _CONTAINER_TYPES) and value):
        return
    if isinstance(value, list):
        if _has_object(value):
            yield _build_table(path, value, value, depth)
            return
        for index, element in enumerate(value):
            if isinstance(element, list) and element and isinstance(element[0], _CONTAINER_TYPES):
                yield from find_tables(element, f"{path}[{index}]", depth + 1)
        return
    containers = {key: member for key, member in value.items() if isinstance(member, _CONTAINER_TYPES)}
    row_tables = {key: records for key in containers if key != "index" and (records := _parse_rows(containers, key))}
    if not row_tables and (records := _parse_columns(value) or _parse_keyed_objects(value)):
        yield _build_table(path, records, value, depth)
        return
    yield Table(path, [value], is_lone_object=True)
    for key, member in containers.items():
        if key in row_tables:
            yield Table(_join_path(path, key), row_tables[key])
        else:
            yield from find_tables(member, _join_path(path, key), depth + 1)


def expand_envelopes(tables: Iterable[Table]) -> Iterator[Table]:
    """Yield `tables`, with each envelope replaced by the tables inside it."""
    for table in tables:
        yield from expand_envelopes(table.nested_tables) if table.is_envelope else [table]


def _build_table(path: str, records: list[Any], container: JsonObject | list[Any], depth: int) -> Table:
    """Return the table of `records`, with the tables that are nested in the members of its `container`."""
    members = container.items() if isinstance(container, dict) else enumerate(container)
    searches = (list(find_tables(member, _join_path(path, key), depth + 1)) for key, member in members)
    sample = list(itertools.islice(searches, _SAMPLE_SIZE))
    max_lengths = [
        max((len(table.records) for table in expand_envelopes(tables) if not table.is_vector), default=0)
        for tables in sample
    ]
    is_envelope = sum(max_lengths) / len(sample) > len(records)
    is_short = max(len(records), len(container)) <= _SAMPLE_SIZE
    nested = [table for tables in (*sample, *searches) for table in tables] if is_envelope or is_short else []
    is_vector = isinstance(container, dict) and len(container) == 1 and _is_list_of(list(container.values()), list)
    return Table(path, records, nested, is_envelope, is_vector=is_vector)


def _parse_rows(value: JsonObject, rows_key: str) -> list[Any]:
    """Parse `value[rows_key]` in `{"columns": ["a", "b"], "data": [[1, 2], [3, 4]]}`.

    A row of the wrong length is returned unchanged, so that the decoder rejects it.
    """
    rows = value[rows_key]
    if not (isinstance(rows, list) and any(isinstance(row, list) for row in rows[:_SAMPLE_SIZE])):
        return []
    widths = [len(row) if isinstance(row, list) else None for row in rows]
    for key in sorted(value, key=lambda key: key == "index"):
        names = value[key]
        if _is_list_of(names, str) and widths.count(len(names)) > len(rows) / 2:
            return [
                dict(zip(names, row, strict=True)) if width == len(names) else row
                for row, width in zip(rows, widths, strict=True)
            ]
    return []


def _parse_columns(value: JsonObject) -> list[JsonObject]:
    """Parse `{"a": [1, 3], "b": [2, 4]}`."""
    columns = list(value.values())
    if not (_is_list_of(columns, list) and len(set(map(len, columns))) == 1):
        return []
    if any(_is_list_of(column, dict) for column in columns) or all(map(_has_object, columns)):
        return []
    return [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]


def _parse_keyed_objects(value: JsonObject) -> list[JsonObject]:
    """Parse columns that are keyed by row, `{"a": {"0": 1, "1": 3}}`, or records that are keyed by id."""
    members = list(value.values())
    if not _is_list_of(members, dict):
        return []
    keys = list(members[0])
    is_grid = all(list(member) == keys for member in members)
    if is_grid and not _are_row_labels(list(value)) and (_are_row_labels(keys) or len(keys) > len(value)):
        value = {key: {name: column[key] for name, column in value.items()} for key in keys}
    elif len(members) < 2 or any(member.keys().isdisjoint(keys) for member in members):
        return []
    if list(value) == list(map(str, range(len(value)))):
        return list(value.values())
    return [{"index" if "id" in record else "id": key} | record for key, record in value.items()]


def _are_row_labels(keys: list[str]) -> bool:
    """Return whether `keys` are row numbers or timestamps rather than field names."""
    return all(key[:1].isdecimal() for key in keys)


def _is_list_of(values: Any, element_type: type) -> bool:
    return isinstance(values, list) and bool(values) and all(isinstance(value, element_type) for value in values)


def _has_object(values: list[Any]) -> bool:
    return any(isinstance(value, dict) for value in values)


def _is_numeric(value: Any) -> bool:
    if isinstance(value, str):
        return any(map(str.isdecimal, value)) and bool(parse_candidates(value))
    return isinstance(value, int | float) and not isinstance(value, bool)


def _flatten_object(value: JsonObject, path: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    for key, member in value.items():
        if isinstance(member, dict) and depth < MAX_DEPTH:
            yield from _flatten_object(member, _join_path(path, key), depth + 1)
        else:
            yield _join_path(path, key), member


def _join_path(path: str, key: str | int) -> str:
    if isinstance(key, int):
        return f"{path}[{key}]"
    return f"{path}.{key}" if path else key
