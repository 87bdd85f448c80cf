"""A key that consists of several fields."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from harness import format_csv, read_jsonl
from hypothesis import given
from hypothesis import strategies as st
from streamkm_connectors.iterables import batch_of

from streamkm.errors import InputError, UsageError
from streamkm.schema.composite_keys import format_key
from streamkm.schema.inference import infer_routing_schema, infer_schema
from streamkm.schema.input_adapter import InputAdapter
from streamkm.schema.keys import normalize_key
from streamkm.schema.names import split_items
from streamkm.schema.options import SchemaOptions, redact_batch, validate_schema_options
from streamkm.schema.redaction import pseudonymize
from streamkm.schema.resume import resume_schema
from streamkm.schema.sample import decode_as_text

SALT = b"salt"
RECORD = {"host": "web", "metric": "cpu", "a,b": "c", "a": "d", "b": "e", "value": 1.5}


def infer(record=RECORD, **options):
    options = SchemaOptions(salt=SALT, **options)
    return infer_schema([decode_as_text(redact_batch(batch_of([record]), options, None))], options)


def decode_keys(schema, records=(RECORD,), **options):
    batch = redact_batch(batch_of(list(records)), SchemaOptions(**options), schema)
    return schema.build_block(batch, 0).records.keys.to_pylist()


@given(st.lists(st.none() | st.text('a,"\n 7.0', max_size=4), min_size=2, max_size=3))
def test_key_text_determines_its_parts(parts):
    expected = [normalize_key(part) or "" for part in parts]
    assert split_items(format_key(parts) or "") == (expected if any(expected) else [])


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ({"host": " web ", "metric": "7.0"}, "web,7"),
        ({"host": "a,b", "metric": "c"}, '"a,b",c'),
        ({"host": "a", "metric": "b,c"}, 'a,"b,c"'),
        ({"host": "web"}, "web,"),
        ({"host": None, "metric": "web"}, ",web"),
        ({"host": " ", "metric": None}, None),
    ],
)
def test_key_text(parts, expected):
    assert decode_keys(infer(key="host,metric"), [parts | {"value": 1}]) == [expected]


@pytest.mark.parametrize(
    ("option", "key", "key_fields"),
    [
        ("HOST, metric", "host,metric", ["host", "metric"]),
        ("host,Host", "host", []),
        ("a,b", "a,b", []),
        ('"a,b"', "a,b", []),
        ('"a","b"', "a,b", ["a", "b"]),
        ('host,"a,b"', 'host,"a,b"', ["host", "a,b"]),
    ],
)
def test_option_is_resolved(option, key, key_fields):
    schema = infer(key=option)
    assert (schema.key, schema.key_fields) == (key, key_fields)


def test_unknown_part_is_named():
    with pytest.raises(UsageError, match="--key: there is no field 'metrik'; did you mean 'metric'"):
        infer(key="host,metrik")


def test_part_cannot_be_a_feature():
    with pytest.raises(UsageError, match="the key 'metric' cannot be a feature"):
        infer(key="host,metric", categorical=["metric"])


def test_parts_are_stored_fields():
    assert list(infer(key="host,metric").select_stored_fields(RECORD)) == ["host", "metric", "value"]


@pytest.fixture(params=[[], ["host"], ["host", "metric"]], ids=["none", "one", "all"])
def excluded(request):
    return request.param


@pytest.fixture
def expected_key(excluded):
    return ",".join(
        pseudonymize(RECORD[name], SALT) if name in excluded else RECORD[name] for name in ("host", "metric")
    )


def test_excluded_parts_are_pseudonyms_during_inference(excluded, expected_key):
    options = SchemaOptions(key="host,metric", exclude=excluded, salt=SALT)
    block = infer(key="host,metric", exclude=excluded).build_block(redact_batch(batch_of([RECORD]), options, None), 0)
    assert block.records.keys.to_pylist() == [expected_key]


def test_excluded_parts_stay_pseudonyms_when_requested(excluded, expected_key):
    assert decode_keys(infer(key="host,metric", exclude=excluded), categorical=["host"]) == [expected_key]


def test_key_named_with_its_envelope_is_a_pseudonym_during_inference():
    batch = redact_batch(batch_of([RECORD]), SchemaOptions(key="after.host", exclude=["after.host"], salt=SALT), None)
    assert decode_as_text(batch).values["host"].to_pylist() == [pseudonymize("web", SALT)]


def test_routing_gives_the_same_key(excluded, expected_key):
    options = SchemaOptions(key="host,metric", exclude=excluded, salt=SALT)
    schema = infer_routing_schema(decode_as_text(batch_of([{"value": 1}])), options)
    keys = schema.decode_routing_fields(redact_batch(batch_of([RECORD]), options, schema))[0]
    assert keys.to_pylist() == [expected_key]


def test_schema_formats_values_or_pseudonyms(excluded, expected_key):
    schema = infer(key="host,metric", exclude=excluded)
    assert schema.format_key(["web", "cpu"]) == schema.format_key(split_items(expected_key)) == expected_key


def test_key_is_added_on_resume(excluded, expected_key):
    options = SchemaOptions(key="host,metric", salt=SALT)
    assert decode_keys(resume_schema(infer(exclude=excluded), batch_of([RECORD]), options)) == [expected_key]


def test_added_key_removes_its_parts_from_the_features():
    schema = infer(categorical=["metric", "a"])
    assert resume_schema(schema, batch_of([RECORD]), SchemaOptions(key="host,metric")).categorical == ["a"]


@pytest.mark.parametrize("option", [None, "Host, METRIC", '"host","metric"'])
def test_same_key_resumes(option):
    schema, options = infer(key="host,metric"), SchemaOptions(key=option)
    validate_schema_options(options, schema)
    assert resume_schema(schema, batch_of([RECORD]), options).key_fields == ["host", "metric"]


@pytest.mark.parametrize("option", ["host", "metric,host", "host,metric,a"])
def test_other_key_is_refused_on_resume(option):
    with pytest.raises(UsageError, match="--key contradicts the snapshot"):
        validate_schema_options(SchemaOptions(key=option), infer(key="host,metric"))


def test_late_exclusion_of_a_part_is_refused():
    with pytest.raises(UsageError, match="stores the values of the key metric"):
        validate_schema_options(SchemaOptions(exclude=["metric"]), infer(key="host,metric", exclude=["host"]))


def test_list_is_a_composite_key():
    records = InputAdapter(["value"], 0, key=["host", "metric"]).decode_many(pd.DataFrame([RECORD]))
    assert records.keys.to_pylist() == ["web,cpu"]


def test_tuple_is_one_name():
    record = {("host", "metric"): "web", "value": 1.0}
    assert InputAdapter(["value"], 0, key=("host", "metric")).pack_record(record, {})[3] == b"web"


def test_empty_list_is_refused():
    with pytest.raises(InputError, match="non-empty list"):
        InputAdapter(["value"], 0, key=[])


@pytest.mark.parametrize("first_count", [100, 600], ids=["provisional", "final"])
def test_resumed_run_keeps_its_keys(run_cli, first_count):
    values = np.random.default_rng(0).normal(50, 5, 700).round(2).tolist()
    records = [{"host": f"private{i % 2}", "metric": f"m{i % 3}", "value": value} for i, value in enumerate(values)]
    Path("in.csv").write_text(format_csv(records[:first_count]))
    run_cli("cluster in.csv -k 2 --state s --output o.jsonl --key host,metric --exclude host")
    Path("in.csv").write_text(format_csv(records))
    run_cli("cluster in.csv -k 2 --state s --output o.jsonl")
    keys = [row["key"] for row in read_jsonl("o.jsonl")]
    assert keys == (keys[:6] * 117)[:700]
    assert len(set(keys)) == 6
    assert "private" not in "".join(keys)
