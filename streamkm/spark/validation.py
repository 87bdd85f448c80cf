"""Validates the options of a query against the snapshot that it resumes from."""

import dataclasses

from streamkm.checkpoint.clusterers import store_estimator
from streamkm.errors import UsageError
from streamkm.pipeline.factory import ModelFactory
from streamkm.pipeline.job import Job
from streamkm.schema.names import matches_any
from streamkm.schema.options import SchemaOptions, validate_schema_options
from streamkm.schema.schema import Schema


def _build_conflict_error(name: str, stored_value: object) -> UsageError:
    return UsageError(f"{name} contradicts the snapshot, which has {stored_value}. Omit it, or use a new state")


def apply_settings(job: Job, requested: ModelFactory | None, options: SchemaOptions) -> None:
    """Give `job` the `requested` policy. Raise a `UsageError` if the estimator or `options` conflict with its model."""
    validate_schema_options(options, job.schema)
    stored = ModelFactory.from_job(job)
    if job.schema is None:
        return
    if job.schema.clustering != options.clustering:
        function_name = "cluster" if job.schema.clustering else "run"
        raise UsageError(f"the snapshot is from `{function_name}`; resume with that function, or use a new state")
    if requested is None:
        return
    requested_estimator = store_estimator(requested.clusterer)
    stored_estimator = store_estimator(stored.clusterer)
    if requested_estimator.kind != stored_estimator.kind:
        raise _build_conflict_error(requested_estimator.kind, stored_estimator.kind)
    for name, value in requested_estimator.params.items():
        if value != stored_estimator.params[name] and name != "seed":
            raise _build_conflict_error(name, stored_estimator.params[name])
    if job.detector is not None:
        job.detector.set_policy(dataclasses.replace(stored, policy=requested.policy).resolve_policy(job.schema))


def validate_sharding(job: Job, shard_count: int | None, options: SchemaOptions) -> None:
    """Raise a `UsageError` if `shard_count` or `options` would change the shards or the features of a resumed `job`.

    The contents of Spark's state store depend on both.
    """
    stored_count = job.sources.get("spark_shards")
    if stored_count is None:
        if "spark" in job.sources:
            raise UsageError(
                "the snapshot is from a query with a shared model; use a new state for key, time, incidents or shards"
            )
    elif shard_count not in (None, stored_count):
        raise _build_conflict_error("shards", stored_count)
    elif job.schema is not None and _has_field_changes(job.schema, options):
        raise _build_conflict_error("the choice of fields", ", ".join(job.schema.fields))


def _has_field_changes(schema: Schema, options: SchemaOptions) -> bool:
    fields = schema.fields
    has_removed_field = any(options.is_excluded(name) or matches_any(name, [options.id]) for name in fields)
    if has_removed_field or (options.key and not schema.key):
        return True
    if not options.features:
        return False
    implied = options.categorical if schema.key else schema.categorical
    has_dropped_field = any(not matches_any(name, options.features) for name in fields if name not in implied)
    requested = [feature for feature in options.features if not options.is_excluded(feature)]
    has_added_field = any(not any(matches_any(name, [feature]) for name in fields) for feature in requested)
    return has_dropped_field or has_added_field
