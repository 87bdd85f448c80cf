"""Schema inference: selects the features, id and time from a sample of the first records."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from streamkm_connectors.formats.numbers import cast_to_string
from streamkm_connectors.protocols import Columns

from streamkm.errors import InputError, UsageError
from streamkm.schema.monitor import FieldMonitor
from streamkm.schema.names import (
    canonicalize_name,
    find_fields,
    find_key_fields,
    format_names,
    normalize_name,
    split_key_option,
    strip_envelope,
)
from streamkm.schema.omissions import Omission
from streamkm.schema.options import SchemaOptions
from streamkm.schema.profiling import FieldProfile, collect_texts, profile_field
from streamkm.schema.sample import count_records, is_redacted
from streamkm.schema.schema import Schema
from streamkm.schema.time_detection import detect_time_field, detect_time_of_day_field, is_time_of_day
from streamkm.schema.times import ISO, infer_time_format
from streamkm.schema.vector_fields import MAX_EXPANDED_LENGTH, get_coordinate_names

MAX_FEATURES = 4096
ALL_RECORDS_EMPTY = "they are empty"
#: With a key, a text field is categorical if it has at most this many values, with this mean number of records each.
_MAX_CATEGORIES = 32
_MIN_RECORDS_PER_CATEGORY = 8
#: If more fields than this occur in only one or two records each, their names are data and they are not features.
_MAX_RARE_FIELDS = 16


def infer_schema(
    sample: list[Columns], options: SchemaOptions, empty_reason: str = ALL_RECORDS_EMPTY, restored: Schema | None = None
) -> Schema:
    """Return the result of `propose_schema`, or raise an `InputError` if it has no features or too many."""
    schema = propose_schema(sample, options, empty_reason, restored)
    validate_features(schema)
    return schema


def propose_schema(
    sample: list[Columns], options: SchemaOptions, empty_reason: str, restored: Schema | None = None
) -> Schema:
    """Infer a schema, possibly without features, from `sample`, which is decoded as text.

    `empty_reason` is reported if the sample has no fields. `restored` is the schema of the snapshot from which the
    start of the sample was restored; it supplies the classification of the fields whose values were not stored.
    """
    names = _collect_field_names(sample, empty_reason)

    def find(option: str, patterns: Sequence[str | None]) -> list[str]:
        return find_all_fields(option, patterns, names)

    categorical = find("--categorical", options.categorical)
    excluded = [name for name in find("--exclude", options.exclude) if options.is_excluded(name)]
    roles = {role: next(iter(find(f"--{role}", [getattr(options, role)])), None) for role in ("id", "label")}
    key_names = restored.key_names if restored and options.key == restored.key else find_key_fields(options.key, names)
    roles["time"], time_of_day = resolve_time_option(options.time, names, sample)
    requested = find_requested_features(options, names)
    for role, name in [("label", roles["label"]), *(("key", name) for name in key_names)]:
        if name in requested + categorical and name not in excluded:
            raise UsageError(f"the {role} {name!r} cannot be a feature")
    roles["id"] = roles["id"] or find_default_id(names, [*requested, *categorical, *excluded, *key_names])
    omitted = dict.fromkeys(excluded, FieldProfile(Omission.EXCLUDED))
    role_omissions = [
        (roles["id"], Omission.ID_ROLE),
        (roles["label"], Omission.LABEL_ROLE),
        *((name, Omission.KEY_ROLE) for name in key_names),
        (roles["time"], Omission.TIME_ROLE),
    ]
    omitted |= {name: FieldProfile(omission) for name, omission in role_omissions if name}
    missing_tokens = frozenset(map(normalize_name, options.missing))
    categorical = [name for name in categorical if name not in excluded]
    if requested:
        numeric = [name for name in requested if name not in categorical and name not in excluded]
        profiles = {name: profile_field(name, sample, missing_tokens) for name in numeric}
        validate_numeric(profiles)
        default = FieldProfile(Omission.NOT_REQUESTED)
        omitted = {name: omitted.get(name, default) for name in names if name not in numeric + categorical}
    else:
        candidates = [name for name in names if name not in categorical and name not in omitted]
        profiles = _profile_candidates(candidates, sample, missing_tokens, restored)
        omitted |= {name: profile for name, profile in profiles.items() if profile.omission}
        if len(omitted) == len(names):  # with no other candidate, an increasing column is data
            omitted = {name: each for name, each in omitted.items() if each.omission is not Omission.ROW_COUNTER}
        if key_names and options.has_key_history and not options.categorical:
            text_fields = [name for name, profile in omitted.items() if profile.omission is Omission.TEXT]
            categorical = [name for name in text_fields if _is_categorical(name, sample)]
            omitted = {name: profile for name, profile in omitted.items() if name not in categorical}
        numeric = [name for name in names if name not in omitted and name not in categorical]
    vectors = {name: profiles[name].vector_length for name in numeric if profiles[name].vector_length}
    time_format = options.time_format or (roles["time"] and infer_field_time_format(roles["time"], sample))
    unused = [name for name in omitted if name not in [*excluded, *key_names, *roles.values()]]
    detected = None if roles["time"] else detect_time_field(unused, sample)
    if restored and not (roles["time"] or detected) and (unredacted := _select_unredacted(unused, sample)):
        detected = detect_time_field(unused, unredacted)
    if detected:
        roles["time"], time_format = detected
        del omitted[detected[0]]
    if roles["time"] and time_format:
        time_of_day = time_of_day or detect_time_of_day_field(roles["time"], time_format, unused, sample)
        omitted.pop(time_of_day or "", None)
    warnings = {name: each.warning for name, each in profiles.items() if not (requested and each.omission)}
    return Schema(
        expand_vectors(numeric, vectors, options.expands_all_vectors),
        categorical,
        id=roles["id"],
        time=roles["time"],
        label=roles["label"],
        time_format=time_format,
        time_of_day=time_of_day,
        decimal=options.decimal,
        has_integer_ids=all(
            roles["id"] in columns.integer_fields for columns in sample if roles["id"] in columns.values
        ),
        monitor=FieldMonitor(
            seen_fields=names, empty_fields=[name for name in omitted if omitted[name].omission is Omission.EMPTY]
        ),
        is_time_inferred=detected is not None,
        omitted={name: profile.describe_omission() for name, profile in omitted.items()},
        vector_lengths=vectors,
        cosine=options.cosine,
        clustering=options.clustering,
        excluded=list(options.exclude),
        timezone=options.timezone or (restored.timezone if restored else None),
        missing_tokens=sorted(missing_tokens),
        **collect_number_formats({name: profiles[name] for name in numeric}, missing_tokens),
        has_explicit_features=bool(requested),
        warnings={name: warning for name, warning in warnings.items() if warning},
    ).replace_key(key_names, options.salt)


def infer_routing_schema(sample: Columns, options: SchemaOptions) -> Schema:
    """Return a schema for `Schema.decode_routing_fields`. `sample` may lack the key and time fields of `options`."""
    schema = Schema([], [])
    with contextlib.suppress(InputError):
        schema = propose_schema([sample], SchemaOptions(time=options.time, time_format=options.time_format), "")
    schema = dataclasses.replace(schema, excluded=list(options.exclude), timezone=options.timezone)
    key_names = {
        canonicalize_name(name): strip_envelope(name) for name in split_key_option(options.key, list(sample.values))
    }
    return schema.replace_key(list(key_names.values()), options.salt)


def find_all_fields(option: str, patterns: Sequence[str | None], names: list[str]) -> list[str]:
    """Return the distinct `names` that match the `patterns` of `option`."""
    return list(dict.fromkeys(name for pattern in patterns if pattern for name in find_fields(option, pattern, names)))


def find_requested_features(options: SchemaOptions, names: list[str]) -> list[str]:
    """Return the `names` that `--features` matches. A bare Debezium envelope matches none, and so restricts nothing."""
    patterns = [pattern for pattern in options.features if strip_envelope(pattern) or pattern in names]
    return find_all_fields("--features", patterns, names)


def _collect_field_names(sample: list[Columns], empty_reason: str) -> list[str]:
    names = list(dict.fromkeys(name for columns in sample for name in columns.values))
    if not names:
        raise InputError(f"no field can be read from the first records ({empty_reason})")
    if len({normalize_name(name) for name in names}) == max(len(columns.values) for columns in sample):
        first_variants = {normalize_name(name): name for name in reversed(names)}  # files whose headers differ in case
        return [name for name in names if first_variants[normalize_name(name)] == name]
    return names


def _select_unredacted(names: list[str], sample: list[Columns]) -> list[Columns]:
    """Return the batches of `sample` in which none of `names` is redacted, or none if they hold under half of it."""
    selected = [columns for columns in sample if not any(is_redacted(name, columns) for name in names)]
    return selected if 2 * count_records(selected) >= count_records(sample) else []


def _profile_candidates(
    names: list[str], sample: list[Columns], missing_tokens: frozenset[str], restored: Schema | None
) -> dict[str, FieldProfile]:
    """Classify each of `names`.

    A field that `restored` omits keeps that classification while most of its values are redacted, since a few values
    of a counter or a code look like a measure. An empty field has lost no evidence, and is always classified again.
    """
    max_rare_count = min(2, count_records(sample) // 8)
    rare = {name for name in names if 0 < len(collect_texts(name, sample)) <= max_rare_count}
    profiles = {}
    for name in names:
        stored_text = restored.omitted.get(name, "") if restored else ""
        stored = Omission.from_stored(stored_text)
        field_sample = sample if stored in (None, Omission.EMPTY) else _select_unredacted([name], sample)
        if not field_sample:
            profiles[name] = FieldProfile(stored, omission_text=stored_text)
        elif name in rare and len(rare) > _MAX_RARE_FIELDS:
            profiles[name] = FieldProfile(Omission.RARE)
        else:
            profiles[name] = profile_field(name, field_sample, missing_tokens)
    return profiles


def _is_categorical(name: str, sample: list[Columns]) -> bool:
    values = collect_texts(name, _select_unredacted([name], sample))
    return 2 <= len(pc.unique(values)) <= min(_MAX_CATEGORIES, len(values) / _MIN_RECORDS_PER_CATEGORY)


def collect_number_formats(profiles: dict[str, FieldProfile], missing_tokens: frozenset[str]) -> dict[str, Any]:
    """Return the schema's `units` and `error_tokens` for `profiles`, without the user's own `missing_tokens`."""
    formats = {name: profile.number_format for name, profile in profiles.items()}
    error_tokens = {name: sorted(each.missing_tokens - missing_tokens) for name, each in formats.items()}
    return {
        "units": {name: each.unit for name, each in formats.items() if each.unit},
        "error_tokens": {name: tokens for name, tokens in error_tokens.items() if tokens},
    }


def resolve_time_option(option: str | None, names: list[str], sample: list[Columns]) -> tuple[str | None, str | None]:
    """Return the time field and the time-of-day field for `--time`, which names either one or both."""
    if not option:
        return None, None
    parts = option.split(",")
    if len(parts) == 2 and normalize_name(option) not in map(normalize_name, names):
        date, time_of_day = (find_fields("--time", part.strip(), names)[0] for part in parts)
        return date, time_of_day
    name = find_fields("--time", option, names)[0]
    other_names = [other for other in names if other != name]
    detected = detect_time_field(other_names, sample) if is_time_of_day(name, sample) else None
    return (detected[0], name) if detected and detect_time_of_day_field(*detected, [name], sample) else (name, None)


def validate_numeric(profiles: dict[str, FieldProfile]) -> None:
    """Raise a `UsageError` if one of the requested numeric features in `profiles` holds text."""
    for name, profile in profiles.items():
        if profile.omission in (Omission.TEXT, Omission.MIXED):
            raise UsageError(
                f"the feature {name!r} contains text; list it under --categorical,"
                " or its missing-value tokens under --missing"
            )


def expand_vectors(numeric: list[str], vectors: dict[str, int], expand_all: bool) -> list[str]:
    """Replace each short vector in `numeric`, or every vector if `expand_all` is true, with its coordinates."""
    expanded = {
        name: get_coordinate_names(name, size)
        for name, size in vectors.items()
        if expand_all or size <= MAX_EXPANDED_LENGTH
    }
    return [feature for name in numeric for feature in expanded.get(name, [name])]


def find_default_id(names: list[str], reserved: list[str]) -> str | None:
    """Return the field called `id` in any letter case, unless it is `reserved`."""
    return next((name for name in names if normalize_name(name) == "id" and name not in reserved), None)


def infer_field_time_format(name: str, sample: list[Columns]) -> str:
    chunks = [columns.values[name] for columns in sample if name in columns.values]
    if any(pa.types.is_temporal(chunk.type) for chunk in chunks):
        return ISO
    return infer_time_format(name, [cell for chunk in chunks for cell in cast_to_string(chunk).to_pylist()])


def validate_features(schema: Schema) -> None:
    """Raise an `InputError` if `schema` has no features, or more than `MAX_FEATURES`."""
    if not schema.features:
        reasons = [f"{name} ({reason})" for name, reason in schema.omitted.items()]
        raise InputError(
            f"no field can be a feature: {format_names(reasons)}. Select features with --features or --categorical,"
            " or give --delimiter if the fields were not split. `streamkm fields` shows how they were parsed"
        )
    if len(schema.features) > MAX_FEATURES:
        raise InputError(f"{len(schema.features):,} features are more than the limit of {MAX_FEATURES:,}")
