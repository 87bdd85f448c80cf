"""The user's options for schema inference."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from streamkm_connectors.protocols import Batch

from streamkm.errors import UsageError
from streamkm.schema.names import canonicalize_name, join_items, matches_any, split_items, split_key_option
from streamkm.schema.redaction import RedactedBatch
from streamkm.schema.schema import Schema
from streamkm.schema.timezones import load_timezone


@dataclass(frozen=True)
class SchemaOptions:
    """The field options of a run. Field names are as the user wrote them."""

    features: Sequence[str] = ()
    exclude: Sequence[str] = ()
    categorical: Sequence[str] = ()
    id: str | None = None
    time: str | None = None
    label: str | None = None
    time_format: str | None = None
    decimal: str | None = None
    key: str | None = None
    """One field, or the comma-separated fields of a composite key."""
    salt: bytes = b""
    """The secret for pseudonymizing the key, if a key field is excluded."""
    cosine: bool = False
    clustering: bool = False
    missing: Sequence[str] = ()
    timezone: str | None = None
    """An IANA name."""

    def __post_init__(self) -> None:
        if self.timezone is not None:
            load_timezone(self.timezone)

    @functools.cached_property
    def _key_patterns(self) -> list[str]:
        """The names that `key` can refer to. Only the source's fields decide whether a comma separates two names."""
        return [self.key, *split_items(self.key)] if self.key else []

    @property
    def has_key_history(self) -> bool:
        """Whether the model compares a record with its key's history, which gives keys and categories a use."""
        return not self.clustering

    @property
    def expands_all_vectors(self) -> bool:
        """Whether each coordinate of a long vector is a feature, as it is for a short vector."""
        return self.clustering

    def is_excluded(self, name: str) -> bool:
        """Return whether `exclude` covers the field `name`.

        An exclusion overrides `features` and `categorical`, unless they name a field nested in the excluded one.
        """
        requested = [pattern for pattern in (*self.features, *self.categorical) if matches_any(name, [pattern])]
        return any(
            not any(matches_any(pattern, [excluded]) and not matches_any(excluded, [pattern]) for pattern in requested)
            for excluded in self.exclude
            if matches_any(name, [excluded])
        )

    def is_pseudonymized(self, name: str) -> bool:
        """Return whether the field `name` is both a key field and excluded."""
        return matches_any(name, self._key_patterns) and self.is_excluded(name)

    def has_role(self, name: str) -> bool:
        """Return whether the field `name` is requested as the id, time, label or key."""
        return matches_any(name, [self.id, self.time, self.label, *self._key_patterns, *(self.time or "").split(",")])


def format_key_option(key: object) -> str | None:
    """Return `key`, which is one field name or a list of them, as the text of `SchemaOptions.key`."""
    return join_items(list(map(str, key))) if isinstance(key, list) else None if key is None else str(key)


def validate_schema_options(options: SchemaOptions, schema: Schema | None) -> None:
    """Raise a `UsageError` if `options` are inconsistent, or change the time or key field of a resumed `schema`."""
    if options.id and matches_any(options.id, options.exclude):
        raise UsageError(f"the id {options.id!r} is written with each result, so --exclude cannot include it")
    if schema is None:
        return
    for name in schema.key_names:
        if name not in schema.pseudonymized_fields and matches_any(name, options.exclude):
            raise UsageError(f"--exclude contradicts the snapshot, which stores the values of the key {name}")
    for role in ("time", "key"):
        requested = getattr(options, role)
        stored = getattr(schema, role)
        is_inferred = role == "time" and schema.is_time_inferred
        if requested and stored and not is_inferred and not is_same_field(role, requested, schema):
            raise UsageError(
                f"--{role} contradicts the snapshot, which has the {role} field {stored}."
                " Omit the option, or use a new --state"
            )


def is_same_field(role: str, requested: str, schema: Schema) -> bool:
    """Return whether `requested` names the field that already has `role` in `schema`."""
    if role == "key":
        names = dict.fromkeys(map(canonicalize_name, split_key_option(requested, schema.key_names)))
        return list(names) == list(dict.fromkeys(map(canonicalize_name, schema.key_names)))
    stored = getattr(schema, role) or ""
    variants = [stored]
    if role == "time" and schema.time_of_day:
        variants += [schema.time_of_day, f"{stored},{schema.time_of_day}"]
    return canonicalize_name(requested) in map(canonicalize_name, variants)


def redact_batch(batch: Batch, options: SchemaOptions, schema: Schema | None) -> Batch:
    """Return `batch` without the fields that `options`, or an earlier run of `schema`, excluded."""
    excluded = merge_exclusions(options, schema)
    if not excluded:
        return batch
    if schema and schema.key:
        names = schema.pseudonymized_fields
        salt = schema.key_salt or options.salt
        return RedactedBatch(batch, excluded, lambda name: schema.resolve_name(name) in names, salt)
    return RedactedBatch(batch, excluded, replace(options, exclude=excluded).is_pseudonymized, options.salt)


def merge_exclusions(options: SchemaOptions, schema: Schema | None) -> list[str]:
    """Return the exclusions of `schema` that remain in force, followed by those of `options`.

    A stored exclusion ends only if its exact name is requested: requesting `user.age` does not restore `user`. That
    of a key field never ends, because the stored keys are pseudonyms.
    """
    requested = {canonicalize_name(name) for name in [*options.features, *options.categorical, options.id] if name}
    key_names = schema.pseudonymized_fields if schema else []
    stored = [
        name
        for name in (schema.excluded if schema else ())
        if canonicalize_name(name) not in requested or any(matches_any(key_name, [name]) for key_name in key_names)
    ]
    return list(dict.fromkeys([*stored, *options.exclude]))
