"""The schema of a source, which assigns a role to each field, and the blocks that it decodes batches into."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy import ndarray
from streamkm_connectors.formats.numbers import NumberFormat, cast_to_string
from streamkm_connectors.protocols import Batch, Columns, FieldType

from streamkm.schema import name_keywords
from streamkm.schema.columns import Column, to_cells
from streamkm.schema.composite_keys import format_key
from streamkm.schema.decoder import Decoder, DecodeResult, SourceRules
from streamkm.schema.features import Features
from streamkm.schema.monitor import FieldMonitor
from streamkm.schema.names import iterate_nested, join_items, matches_any, normalize_name, split_words, strip_envelope
from streamkm.schema.omissions import Omission
from streamkm.schema.records import NOT_GIVEN, Records
from streamkm.schema.redaction import is_pseudonym, pseudonymize
from streamkm.schema.times import EPOCH
from streamkm.schema.timezones import load_timezone
from streamkm.schema.vector_fields import get_coordinate_names


class DecodedBatch(NamedTuple):
    columns: Columns
    matched_columns: dict[str, pa.Array]
    result: DecodeResult


@dataclass(frozen=True)
class Block:
    """The valid records of a batch, decoded for a model, and the errors of the rejected ones."""

    schema: Schema
    batch: Batch
    rows: ndarray
    """The indices of the valid records in the batch."""
    records: Records
    labels: pa.Array | None
    errors: dict[int, str]
    """The error message of each rejected row."""
    replay_records: list[Records] | None = None
    """If inference has changed the schema, the records before this block, on which a new model is to be trained."""
    ignored_values: dict[int, str] = field(default_factory=dict)
    """The error message of each valid row in which an invalid value is treated as missing."""
    ambiguous_values: dict[int, str] = field(default_factory=dict)
    """The error message of each row with a number that depends on the decimal mark."""

    @property
    def empty_count(self) -> int:
        """The number of records with no value for any feature. They are skipped, not rejected."""
        return len(self.batch) - len(self.rows) - len(self.errors)

    @property
    def trailing_reject_count(self) -> int:
        """The number of rejected records after the last valid one, or in the whole batch if none is valid."""
        last_row = int(self.rows[-1]) if len(self.rows) else -1
        return sum(row > last_row for row in self.errors)


@dataclass
class Schema:
    """The role and the format of each field that is read."""

    numeric: list[str]
    categorical: list[str]
    id: str | None = None
    time: str | None = None
    label: str | None = None
    time_format: str | None = None
    decimal: str | None = None
    has_integer_ids: bool = False
    """Whether the source writes ids as integers."""
    monitor: FieldMonitor = field(default_factory=FieldMonitor)
    is_time_inferred: bool = False
    """Whether the time field was inferred. An invalid time is then missing rather than an error."""
    omitted: dict[str, str] = field(default_factory=dict)
    """The text of the `Omission` of each field in the inference sample that is not a feature."""
    key: str | None = None
    excluded: list[str] = field(default_factory=list)
    """The fields that no output or snapshot may contain, as the user named them."""
    key_salt: bytes | None = None
    """The secret for pseudonymizing the key, if a key field is excluded."""
    vector_lengths: dict[str, int] = field(default_factory=dict)
    """The length of each vector field. `numeric` contains either its coordinates or its name."""
    cosine: bool = False
    """Whether vectors are scaled to unit length. In a clustering job without vector fields, each row is a vector."""
    clustering: bool = False
    time_of_day: str | None = None
    """The field with the time of day, if the time field holds only dates."""
    units: dict[str, str] = field(default_factory=dict)
    """The unit of each feature that is written with one."""
    missing_tokens: list[str] = field(default_factory=list)
    """The lower-case strings of `--missing`."""
    error_tokens: dict[str, list[str]] = field(default_factory=dict)
    """For each feature, the strings that were inferred to denote a missing value."""
    has_explicit_features: bool = False
    """Whether `--features` selected the features. `omitted` implies it unless every field has a role."""
    key_fields: list[str] = field(default_factory=list)
    """The fields of a composite key. `key` is then their names, joined by commas."""
    timezone: str | None = None
    """The IANA name of the zone whose local time the seasonal profiles follow."""
    warnings: dict[str, str] = field(default_factory=dict)
    """What the user should verify about some fields. Not stored."""

    def __post_init__(self) -> None:
        self.has_explicit_features |= bool(self.get_omitted_fields(Omission.NOT_REQUESTED))
        self._read_types: dict[str, FieldType] = dict.fromkeys(self.monitor.empty_fields, "text")
        self._read_types |= dict.fromkeys(self.numeric, "number")
        self._read_types |= dict.fromkeys(self.vector_lengths, "vector")
        if self.time:
            self._read_types[self.time] = "number" if self.time_format == EPOCH else "text"
        self._read_types |= dict.fromkeys(
            [*self.categorical, *self.key_names, *filter(None, [self.id, self.label, self.time_of_day])], "text"
        )
        self._names_by_variant = {
            normalize_name(transform(name)): name for transform in (strip_envelope, str) for name in self._read_types
        }

    @property
    def features(self) -> list[str]:
        return self.categorical + self.numeric

    @property
    def fields(self) -> list[str]:
        """The features, with each vector under its own name."""
        return list(self._fields)

    @functools.cached_property
    def _fields(self) -> tuple[str, ...]:
        return *self.categorical, *collapse_coordinates(self.numeric, self.vector_lengths)

    @property
    def primary_fields(self) -> list[str]:
        """The fields of which a record needs one valid value to be scored despite an invalid value elsewhere.

        They are a payment's amounts, or else the vectors, or else all numeric fields. With `--features` there are
        none, since the user has declared every feature essential.
        """
        if self.has_explicit_features:
            return []
        numeric = self.fields[len(self.categorical) :]
        amounts = [name for name in numeric if not name_keywords.AMOUNTS.isdisjoint(split_words(name))]
        return amounts or list(self.vector_lengths) or numeric

    @property
    def key_names(self) -> list[str]:
        """The fields of the key, whether it is composite or not."""
        return self.key_fields or ([self.key] if self.key else [])

    @property
    def pseudonymized_fields(self) -> list[str]:
        """The key fields that are excluded, and whose values are therefore replaced by pseudonyms."""
        if self.key_salt is None:
            return []
        return [name for name in self.key_names if not self.key_fields or matches_any(name, self.excluded)]

    def replace_key(self, names: Sequence[str], salt: bytes = b"") -> Schema:
        """Return this schema with the key fields `names`. `salt` is the secret for those that are excluded."""
        is_composite = len(names) > 1
        return dataclasses.replace(
            self,
            key=join_items(names) if is_composite else next(iter(names), None),
            key_fields=list(names) if is_composite else [],
            key_salt=salt if any(matches_any(name, self.excluded) for name in names) else None,
        )

    def format_key(self, parts: Sequence[str]) -> str | None:
        """Return the key text for `parts`, one value for each key field. An excluded one may be its pseudonym."""
        return format_key(
            [
                pseudonymize(part, self.key_salt or b"")
                if name in self.pseudonymized_fields and not is_pseudonym(part)
                else part
                for name, part in zip(self.key_names, parts, strict=True)
            ]
        )

    @property
    def time_option(self) -> str:
        """The time fields as a value of `--time`."""
        return ",".join(filter(None, [self.time, self.time_of_day]))

    @functools.cached_property
    def decoder(self) -> Decoder:
        rules = SourceRules(
            self.get_number_format,
            self._fields,
            primary_indices=self._get_feature_indices(self.primary_fields),
            normalizes_rows=self.cosine and self.clustering and not self.vector_lengths,
        )
        return Decoder(
            self._features,
            self.categorical,
            dict(self.vector_lengths.items()),
            key_names=self.key_names,
            time=self.time,
            time_of_day=self.time_of_day,
            time_format=self.time_format or EPOCH,
            timezone=None if self.timezone is None else load_timezone(self.timezone),
            is_time_optional=self.is_time_inferred,
            cosine=self.cosine,
            source_rules=rules,
        )

    @functools.cached_property
    def _features(self) -> Features:
        return Features(self.features)

    def _get_feature_indices(self, fields: list[str]) -> list[int]:
        """Return the index of each of `fields`, or of its first coordinate, among the features."""
        indices = self._features.indices
        return [indices[name if name in indices else get_coordinate_names(name, 1)[0]] for name in fields]

    def get_omitted_fields(self, *omissions: Omission) -> list[str]:
        """Return the fields that are not features because of one of `omissions`."""
        return [name for name, text in self.omitted.items() if Omission.from_stored(text) in omissions]

    def has_same_features(self, other: Schema) -> bool:
        """Return whether `other` has the same features and key."""
        return (self.numeric, self.categorical, self.key_names) == (other.numeric, other.categorical, other.key_names)

    def decodes_like(self, other: Schema) -> bool:
        """Return whether a model would receive the same features and times with `other`."""
        attributes = "time", "time_format", "time_of_day", "timezone", "units"
        return self.has_same_features(other) and all(getattr(self, name) == getattr(other, name) for name in attributes)

    def get_number_format(self, name: str, decimal_mark: str = "") -> NumberFormat:
        """Return the format of the numeric feature `name`, for which the source reports `decimal_mark`."""
        missing_tokens = frozenset([*self.missing_tokens, *self.error_tokens.get(name, ())])
        return NumberFormat(self.decimal or decimal_mark, self.units.get(name, ""), missing_tokens)

    def resolve_name(self, name: str) -> str | None:
        """Return the schema's name for the source field `name`, or None if the field is not read."""
        return name if name in self._read_types else self._names_by_variant.get(normalize_name(name))

    def get_read_type(self, name: str) -> FieldType | None:
        """Return how the source is to decode its field `name`, or None if the field is not read."""
        resolved = self.resolve_name(name)
        return None if resolved is None else self._read_types[resolved]

    def is_stored_field(self, name: str) -> bool:
        """Return whether snapshots may hold values of the source field `name`: a feature, the id, key or time."""
        resolved = self.resolve_name(name)
        is_role = resolved in (self.id, *self.key_names, self.time, self.time_of_day)
        return resolved is not None and (
            is_role or resolved in self.vector_lengths or resolved in self._features.indices
        )

    def select_stored_fields(self, record: Mapping[str, Any]) -> dict[str, Any]:
        """Return the fields of the source `record` that snapshots may hold, under their dotted names."""
        return {
            name: value
            for name, value in iterate_nested(record)
            if not isinstance(value, dict) and self.is_stored_field(name)
        }

    def match_columns(self, columns: Mapping[str, Column]) -> dict[Any, Column]:
        """Return the `columns` that are read, under the schema's names. Name variants fill each other's nulls."""
        matched: dict[str, Column] = {}
        for name in self._sort_exact_first(columns):
            if (resolved := self.resolve_name(name)) is not None:
                matched[resolved] = coalesce(matched[resolved], columns[name]) if resolved in matched else columns[name]
        return matched

    def _sort_exact_first(self, columns: Mapping[str, Column]) -> list[str]:
        return sorted(columns, key=lambda name: name not in self._read_types)

    def decode_columns(self, columns: Columns) -> DecodeResult:
        """Decode one batch of the inference sample."""
        return self._decode(columns, columns.record_count).result

    def decode_batch(self, batch: Batch) -> DecodedBatch:
        """The expensive part of `build_block`. It changes nothing, so it can run on another thread."""
        return self._decode(batch.decode(self.get_read_type), len(batch))

    def _decode(self, columns: Columns, row_count: int) -> DecodedBatch:
        matched = self.match_columns(columns.values)
        texts = {name: cast_to_string(matched[name]) for name in self.categorical if name in matched}
        names = reversed(self._sort_exact_first(columns.values)) if columns.decimal_marks else ()
        marks = {self.resolve_name(name) or "": columns.decimal_marks.get(name, "") for name in names}
        result = self.decoder.decode(matched | texts, row_count, decimal_marks=marks, source_errors=columns.errors)
        return DecodedBatch(columns, matched, result)

    def build_block(self, batch: Batch, first_id: int | None, decoded: DecodedBatch | None = None) -> Block:
        """Return `batch` as a block. Without an id field, ids count from `first_id`, or are positions if it is None."""
        columns, values, result = decoded or self.decode_batch(batch)
        records, rows = result.records, result.rows
        self.monitor.detect_new_fields(columns, self.resolve_name)
        by_field = records.raw[:, self._get_feature_indices(self.fields)] if self.vector_lengths else records.raw
        self.monitor.detect_missing_features(self.fields, by_field)
        if self.id:
            ids = values[self.id].take(rows) if self.id in values else pa.nulls(len(rows), pa.string())
        else:
            ids = batch.get_positions(rows) if first_id is None else pa.array(first_id + rows)
        return Block(
            self,
            batch,
            rows,
            dataclasses.replace(records, ids=ids, reject_counts=_count_preceding_rejects(rows, result.errors)),
            cast_to_string(values[self.label]).take(rows) if self.label in values else None,
            result.errors,
            ignored_values=result.ignored_values,
            ambiguous_values=result.ambiguous_values,
        )

    def decode_routing_fields(self, batch: Batch) -> tuple[pa.Array | None, ndarray, dict[int, str]]:
        """Return the keys and times of all records in `batch`, and the source's errors. No other field is decoded."""
        roles = {*self.key_names, self.time, self.time_of_day} - {None}
        if not roles:
            return None, NOT_GIVEN, {}
        columns = batch.decode(lambda name: self.get_read_type(name) if self.resolve_name(name) in roles else None)
        matched = self.match_columns(columns.values)
        return self.decoder.decode_keys(matched), self.decoder.decode_times(matched).times, columns.errors


def _count_preceding_rejects(rows: ndarray, errors: Mapping[int, str]) -> ndarray:
    """Return the number of rejected rows between each of the valid `rows` and the one before it, if any is rejected.

    An empty record neither counts nor ends a run of rejects. The counts are floats, as `NOT_GIVEN` is.
    """
    if not errors:
        return NOT_GIVEN
    return np.bincount(np.searchsorted(rows, list(errors)), minlength=len(rows))[: len(rows)].astype(np.float64)


def coalesce(first: Column, second: Column) -> Column:
    """Return `first` with each null replaced by the value of `second`."""
    if isinstance(first, ndarray) or isinstance(second, ndarray):
        pairs = zip(to_cells(first), to_cells(second), strict=True)
        return np.fromiter((fallback if cell is None else cell for cell, fallback in pairs), object)
    return pc.coalesce(cast_to_string(first), cast_to_string(second))


def collapse_coordinates(numeric: list[str], vectors: Mapping[str, int]) -> list[str]:
    """Return the `numeric` features with the coordinates of each of `vectors` replaced by its name."""
    if not vectors:
        return numeric
    parents = {
        coordinate: name for name, length in vectors.items() for coordinate in get_coordinate_names(name, length)
    }
    return list(dict.fromkeys(parents.get(name, name) for name in numeric))
