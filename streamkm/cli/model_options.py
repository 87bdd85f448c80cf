"""Converts command-line options to a detector factory and schema options, and validates them against a snapshot."""

import contextlib
import dataclasses
import inspect
import math
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from streamkm.anomaly.config import Policy
from streamkm.cli.options import DetectorOptions, InputOptions, parse_byte_count, parse_count_or_duration, parse_list
from streamkm.cluster.online.core import OnlineKMeans
from streamkm.cluster.online.isodata import ISODATA
from streamkm.cluster.online.minibatch import MiniBatchKMeans
from streamkm.cluster.online.sgd import SGDKMeans
from streamkm.errors import InputError, UsageError
from streamkm.pipeline.factory import ModelFactory
from streamkm.pipeline.job import Job
from streamkm.schema.options import SchemaOptions, validate_schema_options

ALGORITHMS: dict[str, Any] = {"minibatch": MiniBatchKMeans, "sgd": SGDKMeans, "isodata": ISODATA}
MAX_CLUSTERS = 4096
#: The parameters of ISODATA if no number of clusters is given.
_AUTO_K_PARAMETERS = {"n_clusters": 8, "min_clusters": 1, "max_clusters": 96}
_POLICY_FIELDS = [field.name for field in dataclasses.fields(Policy)]


def build_model_factory(
    job: Job,
    model_options: DetectorOptions,
    input_options: InputOptions,
    is_refit: bool = False,
    is_alerting: bool = True,
) -> ModelFactory:
    """Return a factory with the settings of `job`, overridden by `model_options`.

    The policy options also take effect on the trained model in `job`. The others may differ from it only if `is_refit`.
    """
    stored = ModelFactory.from_job(job)
    if job.schema and stored.is_alerting != is_alerting:
        command = "run" if stored.is_alerting else "cluster"
        raise UsageError(f"the snapshot is from `streamkm {command}`; resume with that command, or use a new --state")
    overrides = _parse_overrides(model_options)
    if job.schema and not is_refit:
        _validate_against_snapshot(overrides, stored)
    factory = dataclasses.replace(
        stored,
        clusterer=_build_clusterer(stored.clusterer, overrides),
        policy=_build_policy(stored.policy, overrides),
        is_alerting=is_alerting,
        seed=overrides.get("seed", stored.seed),
        uses_event_time=isinstance(overrides["half_life"], timedelta)
        if "half_life" in overrides
        else stored.uses_event_time,
    )
    factory.validate_time_field(job, input_options.time)
    if job.detector and job.schema and not is_refit:
        added_features = [name for name in parse_list(input_options.features) if job.schema.resolve_name(name) is None]
        numeric = job.schema.numeric + added_features
        next_schema = dataclasses.replace(job.schema, numeric=numeric, time=job.schema.time or input_options.time)
        job.detector.set_policy(factory.resolve_policy(next_schema))
    return factory


def _parse_overrides(options: DetectorOptions) -> dict[str, Any]:
    """Return the `options` that were given, converted to the types of the library's parameters."""
    overrides: dict[str, Any] = {name: value for name, value in vars(options).items() if value is not None}
    if options.k == "auto":
        if overrides.setdefault("algorithm", "isodata") != "isodata":
            raise UsageError(f"-k auto needs --algorithm isodata, not {options.algorithm}")
        del overrides["k"]
    elif options.k is not None:
        overrides["k"] = _parse_positive_integer("-k", options.k, MAX_CLUSTERS)
    if options.half_life is not None:
        overrides["half_life"] = _parse_optional_interval("--half-life", options.half_life)
    if options.adopt_after == "never":
        overrides["adopt_after"] = None
    elif options.adopt_after not in (None, "auto"):
        interval = _parse_optional_interval("--adopt-after", overrides["adopt_after"])
        overrides["adopt_after"] = math.ceil(interval) if isinstance(interval, float) else interval
    if options.key_memory is not None:
        overrides["key_memory"] = parse_byte_count("--key-memory", options.key_memory)
    if options.direction is not None:
        directions = _parse_feature_values("--direction", options.direction)
        overrides["direction"] = {name: direction.lower() for name, direction in directions.items()}
    if options.min_change is not None:
        min_changes = _parse_feature_values("--min-change", options.min_change)
        try:
            overrides["min_change"] = {name: float(text) for name, text in min_changes.items()}
        except ValueError as error:
            raise UsageError(f"--min-change must have a number for each feature: {error}") from None
    return overrides


def _parse_optional_interval(option: str, text: str) -> float | timedelta | None:
    """Parse `text` as a record count or a duration. Return None for `inf`."""
    value, is_duration = parse_count_or_duration(option, text)
    return None if value == math.inf else timedelta(seconds=value) if is_duration else value


def _parse_feature_values(option: str, text: str) -> dict[str, str]:
    pairs = [item.rpartition(":") for item in parse_list(text)]
    if not all(name for name, _, _ in pairs):
        raise UsageError(f"{option} must be a comma-separated list of FEATURE:VALUE, not {text!r}")
    return {name.strip(): value.strip() for name, _, value in pairs}


def _parse_positive_integer(option: str, text: str, maximum: int) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= maximum):
        raise UsageError(f"{option} must be an integer from 1 to {maximum:,}, not {text!r}")
    return int(text)


def _get_immutable_options(factory: ModelFactory) -> dict[str, Any]:
    """Return the values in `factory` of the options that only a refit can change."""
    half_life = factory.clusterer.half_life
    if factory.uses_event_time and isinstance(half_life, int | float):
        half_life = timedelta(seconds=half_life)
    return {
        "k": factory.clusterer.n_clusters,
        "algorithm": next(name for name, cls in ALGORITHMS.items() if isinstance(factory.clusterer, cls)),
        "half_life": half_life,
        "seed": factory.seed,
        "metric": factory.clusterer.metric,
    }


def _validate_against_snapshot(overrides: dict[str, Any], stored: ModelFactory) -> None:
    """Raise `UsageError` if one of `overrides` changes an immutable option of the `stored` settings."""
    stored_values = _get_immutable_options(stored)
    for name, value in overrides.items():
        if name not in _POLICY_FIELDS and value != (stored_value := stored_values[name]):
            text = f"{stored_value.total_seconds():g}s" if isinstance(stored_value, timedelta) else stored_value
            raise UsageError(
                f"{_format_flag(name)} contradicts the snapshot, which has {text}."
                " Omit the option, change the model with `streamkm fit`, or use a new --state"
            )


def _build_policy(policy: Policy, overrides: dict[str, Any]) -> Policy:
    """Return `policy` with `overrides` applied one at a time, so that an error can name its option."""
    for name in _POLICY_FIELDS:
        if name in overrides:
            with _attribute_errors_to(name):
                policy = dataclasses.replace(policy, **{name: overrides[name]})
    return policy


def _build_clusterer(template: OnlineKMeans, overrides: dict[str, Any]) -> OnlineKMeans:
    """Return an untrained estimator with the parameters of `template`, except for those in `overrides`.

    The overrides are applied one at a time, so that an error can name its option.
    """
    get_estimator_class = ALGORITHMS[overrides["algorithm"]] if "algorithm" in overrides else type(template)
    names = inspect.signature(get_estimator_class).parameters
    parameters = {name: getattr(template, name) for name in names if hasattr(template, name)}
    if "k" in overrides:
        parameters["n_clusters"] = overrides["k"]
    elif get_estimator_class is ISODATA and type(template) is not ISODATA:
        parameters |= _AUTO_K_PARAMETERS
    with _attribute_errors_to("k" if "k" in overrides else "algorithm"):
        clusterer: OnlineKMeans = get_estimator_class(**parameters)
    for name in ("half_life", "seed", "metric"):
        if name in overrides:
            parameters[name] = overrides[name]
            with _attribute_errors_to(name):
                clusterer = get_estimator_class(**parameters)
    return clusterer


@contextlib.contextmanager
def _attribute_errors_to(name: str) -> Iterator[None]:
    """Convert an `InputError` of the library to a `UsageError` that names the option `name`."""
    try:
        yield
    except InputError as error:
        raise UsageError(f"invalid value for {_format_flag(name)}: {error}") from None


def _format_flag(name: str) -> str:
    return "-k" if name == "k" else f"--{name.replace('_', '-')}"


def build_schema_options(
    job: Job, options: InputOptions, factory: ModelFactory, label_field: str | None = None
) -> SchemaOptions:
    """Convert the input `options` to schema options, and validate them against the schema of `job`."""
    field_lists = parse_list(options.features), parse_list(options.exclude), parse_list(options.categorical)
    schema_options = SchemaOptions(
        *field_lists, options.id, options.time, label_field, options.time_format, options.decimal, options.key, job.salt
    )
    schema_options = factory.adapt_schema_options(
        dataclasses.replace(schema_options, missing=parse_list(options.missing), timezone=options.timezone)
    )
    validate_schema_options(schema_options, job.schema)
    if job.schema is None:
        return dataclasses.replace(
            schema_options, categorical=schema_options.categorical or ModelFactory.from_job(job).categorical
        )
    return schema_options
