"""`streamkm fields`: shows the role that schema inference assigns to each field."""

import json

import numpy as np
from streamkm_connectors.formats.numbers import parse_numbers
from streamkm_connectors.protocols import Columns, Source

from streamkm.anomaly.incidents.text import format_timestamp
from streamkm.cli.connections import Connections, validate_locations
from streamkm.cli.console import print_table
from streamkm.cli.model_options import build_schema_options
from streamkm.cli.options import InputOptions, KafkaOptions, OutputOptions, RuntimeOptions
from streamkm.errors import InputError
from streamkm.pipeline.factory import ModelFactory
from streamkm.pipeline.job import Job
from streamkm.schema.diagnostics import find_key_candidates
from streamkm.schema.inference import ALL_RECORDS_EMPTY, propose_schema
from streamkm.schema.inference_buffer import INFERENCE_SAMPLE_SIZE
from streamkm.schema.names import matches_any
from streamkm.schema.options import SchemaOptions, redact_batch
from streamkm.schema.profiling import collect_chunks, collect_texts
from streamkm.schema.sample import count_records, decode_as_text
from streamkm.schema.schema import Schema
from streamkm.schema.times import EPOCH, parse_times

_EXAMPLE_COUNT = 3
_MAX_EXAMPLE_LENGTH = 24


def show_fields(location: str, input_options: InputOptions, kafka_options: KafkaOptions) -> None:
    """Print a table of the fields of the source at `location`, and a config file that selects them."""
    job = Job()
    run_options = RuntimeOptions(until_end=True)
    validate_locations(location, OutputOptions(), run_options)
    options = build_schema_options(job, input_options, ModelFactory())
    with Connections(kafka_options) as connections:
        sample = _read_sample(connections.open_source(location, job, input_options, run_options), options)
    if not sample:
        raise InputError(f"there are no records in {location}")
    schema = propose_schema(sample, options, next(iter(sample[0].errors.values()), ALL_RECORDS_EMPTY))
    key_candidates = find_key_candidates(schema, sample)
    rows = [
        [name, *_describe_role(name, schema, key_candidates), _format_examples(name, schema, sample)]
        for name in schema.monitor.seen_fields
    ]
    title = f"The fields of the first {count_records(sample):,} records"
    print_table(title, ["field", "role", "reason", "values as read"], rows)
    print(_format_config(location, schema, input_options, key_candidates))


def _read_sample(source: Source, options: SchemaOptions) -> list[Columns]:
    sample: list[Columns] = []
    while not source.exhausted and (remaining_count := INFERENCE_SAMPLE_SIZE - count_records(sample)):
        if batch := source.read(remaining_count):
            sample.append(decode_as_text(redact_batch(batch, options, None)))
    return sample


def _describe_role(name: str, schema: Schema, key_candidates: list[str]) -> tuple[str, str]:
    """Return the role of the field `name` and the reason for it."""
    roles = {schema.id: "id", schema.time: "time", schema.time_of_day: "time of day"} | dict.fromkeys(
        schema.key_names, "key"
    )
    warning = schema.warnings.get(name) or ("it could be the --key" if name in key_candidates else "")
    if name in roles:
        is_inferred = schema.is_time_inferred and name in (schema.time, schema.time_of_day)
        return roles[name], "rising dates" if is_inferred else "by name"
    if name in schema.categorical:
        return "feature", "categories"
    if name in schema.omitted:
        role, reason = "omitted", schema.omitted[name]
    elif name in schema.vector_lengths:
        role, reason = "feature", f"a vector of {schema.vector_lengths[name]} numbers"
    else:
        role, reason = "feature", f"numbers in {schema.units[name]}" if name in schema.units else "numbers"
    return role, "; ".join(filter(None, [reason, warning]))


def _format_examples(name: str, schema: Schema, sample: list[Columns]) -> str:
    """Return the first distinct values of the field `name`, as they are parsed."""
    if matches_any(name, schema.excluded):
        return ""
    chunks = collect_chunks(name, sample)
    if name == schema.time:
        times = np.concatenate([parse_times(chunk, schema.time_format or EPOCH)[0] for chunk, _ in chunks])
        texts = [str(format_timestamp(time)) for time in times[np.isfinite(times)].tolist()]
    elif name in schema.numeric and name not in schema.vector_lengths:
        numbers = np.concatenate(
            [parse_numbers(chunk, schema.get_number_format(name, mark))[0] for chunk, mark in chunks]
        )
        texts = [f"{number:.12g}" for number in numbers[~np.isnan(numbers)]]
    else:
        texts = collect_texts(name, sample).to_pylist()
    return " | ".join(text[:_MAX_EXAMPLE_LENGTH] for text in list(dict.fromkeys(texts))[:_EXAMPLE_COUNT])


def _format_config(location: str, schema: Schema, input_options: InputOptions, key_candidates: list[str]) -> str:
    options = {"source": location} | vars(input_options)
    options |= {
        "features": [name for name in schema.fields if name not in schema.categorical] or None,
        "categorical": schema.categorical or None,
        "id": schema.id,
        "time": schema.time_option or None,
    }
    lines = [
        f"{name.replace('_', '-')} = {_format_toml(value)}" for name, value in options.items() if value is not None
    ]
    lines += [f"# key = {_format_toml(key_candidates[0])}"] if key_candidates and not schema.key else []
    return "\n".join(["# A config to start from. Save it, and give its path to --config.", *lines])


def _format_toml(value: object) -> str:
    """JSON strings, numbers and lists are valid TOML, once the control characters from 0x7F are escaped."""
    return json.dumps(value, ensure_ascii=False).translate({code: f"\\u{code:04x}" for code in range(0x7F, 0xA0)})
