"""Extracts the records from a JSON document whose root is an object, such as an API response or a pandas export."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from streamkm_connectors.formats.json_tables import Table, expand_envelopes, find_tables

_IDENTIFIER = re.compile(r"(?i:(^|[._])(id|index))$|[a-z]I[dD]$")
#: `DataFrame.to_json(orient="table")` describes its columns here.
_PANDAS_SCHEMA_PATH = "schema.fields"


@dataclass
class Document:
    """The tables of a JSON document, in document order, split into those that are read and those that are not."""

    tables: list[Table] = field(default_factory=list)
    omitted_tables: list[Table] = field(default_factory=list)

    @property
    def records(self) -> list[object]:
        return [record for table in self.tables for record in table.records]


def extract_tables(root: object) -> Document:
    """Select every table in `root` that is compatible with the schema that most of its records have.

    The result is empty if that gives fewer than two objects: `root` is then a record itself.
    """
    tables = list(find_tables(root))
    record_counts: Counter[frozenset[str]] = Counter()
    for table in expand_envelopes(tables):
        if not table.is_lone_object and table.path != _PANDAS_SCHEMA_PATH:
            record_counts[frozenset(table.fields)] += len(table.records)
    if not record_counts:
        return Document()
    schema = record_counts.most_common(1)[0][0]
    document = Document()
    for table in _resolve_nesting(tables, schema):
        if table.is_lone_object:
            # It may be a record or a summary such as "totals", so it is reported and not read.
            if _compute_similarity(table, schema) > 0.5:
                document.omitted_tables.append(table)
        elif _is_compatible(table, schema):
            document.tables.append(table)
        elif table.path != _PANDAS_SCHEMA_PATH:
            document.omitted_tables.append(table)
    return document if sum(isinstance(record, dict) for record in document.records) > 1 else Document()


def _resolve_nesting(tables: Iterable[Table], schema: frozenset[str]) -> Iterator[Table]:
    """Yield each of `tables`, or else the tables nested in it if one of those is more similar to `schema`."""
    for table in tables:
        nested = list(_resolve_nesting(table.nested_tables, schema))
        similarity = _compute_similarity(table, schema)
        similarities = (_compute_similarity(inner, schema) for inner in nested if not inner.is_lone_object)
        if max(similarities, default=0) > similarity or (table.is_envelope and not _is_compatible(table, schema)):
            yield from nested
        else:
            yield table


def _compute_similarity(table: Table, schema: frozenset[str]) -> float:
    """Return the Jaccard index of the fields of `table` and `schema`."""
    all_fields = schema.union(table.fields)
    return len(schema.intersection(table.fields)) / len(all_fields) if all_fields else 1.0


def _is_compatible(table: Table, schema: frozenset[str]) -> bool:
    """Return whether `table` has most fields of `schema`, or a number that could be a feature in one of them."""
    return _compute_similarity(table, schema) > 0.5 or any(
        is_numeric and name in schema and not _IDENTIFIER.search(name) for name, is_numeric in table.fields.items()
    )
