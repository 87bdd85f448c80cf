"""Adapts a stored schema to the options and the source of a later run."""

import dataclasses
from typing import Any

from streamkm_connectors.protocols import Batch, Columns

from streamkm.schema.diagnostics import log_schema
from streamkm.schema.inference import (
    collect_number_formats,
    expand_vectors,
    find_all_fields,
    find_default_id,
    find_requested_features,
    infer_field_time_format,
    resolve_time_option,
    validate_features,
    validate_numeric,
)
from streamkm.schema.monitor import FieldMonitor
from streamkm.schema.names import find_fields, find_key_fields, matches_any, normalize_name, split_key_option
from streamkm.schema.omissions import Omission
from streamkm.schema.options import SchemaOptions, is_same_field, merge_exclusions
from streamkm.schema.profiling import profile_field
from streamkm.schema.sample import decode_as_text
from streamkm.schema.schema import Schema, collapse_coordinates


def resume_schema(schema: Schema, batch: Batch, options: SchemaOptions) -> Schema:
    """Return `schema` adapted to `options` and to the first `batch`, which may add an id, a key or a time field."""
    columns = decode_as_text(batch)
    names = list(columns.values)
    changes: dict[str, Any] = {
        name: value for name in ("decimal", "time_format", "timezone") if (value := getattr(options, name))
    }
    resumed = _apply_feature_options(schema, columns, options)
    for role in ("id", "time"):
        requested = getattr(options, role)
        if not requested or is_same_field(role, requested, schema):
            continue
        if role == "time":
            changes[role], changes["time_of_day"] = resolve_time_option(requested, names, [columns])
        else:
            changes[role] = find_fields(f"--{role}", requested, names)[0]
    if options.missing:
        changes["missing_tokens"] = sorted(map(normalize_name, options.missing))
    if options.key and not is_same_field("key", options.key, schema):
        resumed = resumed.replace_key(find_key_fields(options.key, names), options.salt)
    if options.time:
        changes["is_time_inferred"] = False
    time = changes.get("time", schema.time)
    if ("time" in changes or (time in names and not schema.time_format)) and not options.time_format:
        changes["time_format"] = infer_field_time_format(str(time), [columns])
    if not schema.monitor.seen_fields:  # the model was trained through the Python API
        changes["monitor"] = FieldMonitor(seen_fields=list(columns.field_names))
        changes.setdefault("id", find_default_id(names, [*schema.features, *resumed.excluded, *resumed.key_fields]))
    id_name = changes.get("id", resumed.id)
    id_variants = [name for name in names if id_name and normalize_name(name) == normalize_name(id_name)]
    if id_variants:
        changes["has_integer_ids"] = id_variants[0] in columns.integer_fields
    resumed = dataclasses.replace(resumed, **changes)
    if not resumed.has_same_features(schema):
        log_schema(resumed)
    return resumed


def apply_exclusions(schema: Schema, options: SchemaOptions) -> Schema:
    """Return `schema` without the fields that `options` exclude, or `schema` itself if there is no new exclusion.

    Unlike `resume_schema`, this needs no records. The result may have no features.
    """
    if set(options.exclude) <= set(schema.excluded):
        return schema
    fields = [name for name in schema.fields if not options.is_excluded(name)]
    categorical = [name for name in fields if name in schema.categorical]
    return _replace_features(schema, options, categorical, fields[len(categorical) :], schema.vector_lengths)


def _apply_feature_options(schema: Schema, columns: Columns, options: SchemaOptions) -> Schema:
    """Return `schema` with the features that `options` request. Existing features keep their order, before new ones."""
    stored_numeric = collapse_coordinates(schema.numeric, schema.vector_lengths)
    names = list(dict.fromkeys([*schema.fields, *schema.monitor.seen_fields, *columns.values]))
    names = [name for name in names if schema.resolve_name(name) in (name, None)]
    requested = find_requested_features(options, names)
    categorical = find_all_fields("--categorical", options.categorical, names)
    categorical = categorical or [
        name for name in schema.categorical if name in requested or not (requested and schema.key)
    ]
    numeric = [name for name in requested or stored_numeric if name not in categorical]

    stored_fields = set(schema.fields)
    role_names = [*split_key_option(options.key, names), options.id]
    with_stored_exclusions = dataclasses.replace(options, exclude=merge_exclusions(options, schema))

    def is_removed(name: str) -> bool:
        if name in stored_fields:
            return options.is_excluded(name) or matches_any(name, role_names)
        return with_stored_exclusions.is_excluded(name)

    def merge(selected: list[str], stored: list[str]) -> list[str]:
        return [name for name in dict.fromkeys([*stored, *selected]) if name in selected and not is_removed(name)]

    categorical = merge(categorical, schema.categorical)
    numeric = merge(numeric, stored_numeric)
    missing_tokens = frozenset(map(normalize_name, options.missing or schema.missing_tokens))
    added = {name: profile_field(name, [columns], missing_tokens) for name in numeric if name not in stored_numeric}
    validate_numeric(added)
    formats = {name: getattr(schema, name) | new for name, new in collect_number_formats(added, missing_tokens).items()}
    lengths = schema.vector_lengths | {name: profile.vector_length for name, profile in added.items()}
    schema = dataclasses.replace(
        schema, has_explicit_features=schema.has_explicit_features or bool(requested), **formats
    )
    resumed = _replace_features(schema, options, categorical, numeric, lengths)
    validate_features(resumed)
    return resumed


def _replace_features(
    schema: Schema, options: SchemaOptions, categorical: list[str], numeric: list[str], vector_lengths: dict[str, int]
) -> Schema:
    """Return `schema` with these feature fields and the exclusions of `options`, and no values of other fields."""
    omitted = schema.omitted | dict.fromkeys(schema.fields, Omission.DROPPED.value)
    vectors = {name: vector_lengths[name] for name in numeric if vector_lengths.get(name)}
    excluded = merge_exclusions(options, schema)
    return dataclasses.replace(
        schema,
        categorical=categorical,
        numeric=expand_vectors(numeric, vectors, schema.clustering),
        vector_lengths=vectors,
        id=None if schema.id and matches_any(schema.id, excluded) else schema.id,
        excluded=excluded,
        omitted={name: reason for name, reason in omitted.items() if name not in numeric + categorical},
        units={name: unit for name, unit in schema.units.items() if name in numeric},
        error_tokens={name: tokens for name, tokens in schema.error_tokens.items() if name in numeric},
    )
