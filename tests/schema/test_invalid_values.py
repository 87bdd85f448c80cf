"""An invalid value in an inferred secondary feature is missing, and does not reject the record."""

from pathlib import Path

import numpy as np
import pytest
from harness import format_csv, format_jsonl, make_payments, read_jsonl
from streamkm_connectors.iterables import batch_of

from streamkm import InputError, load
from streamkm.schema.schema import Schema


def decode(record, numeric=("amount", "age"), **options):
    return Schema(list(numeric), ["channel"], **options).build_block(batch_of([{"channel": "web"} | record]), 0)


@pytest.mark.parametrize("value", ["U", "3 kg", "1,234", [1], 1e300])
def test_invalid_secondary_value_is_missing(value):
    block = decode({"amount": 50_000, "age": value})
    np.testing.assert_array_equal(block.records.raw[:, 1:], [[50_000, np.nan]])
    assert block.ignored_values[0].startswith("'age' is ")


@pytest.mark.parametrize("value", [[1.0], "x", [0.0, 0.0]])
def test_invalid_secondary_vector_is_missing(value):
    block = decode({"amount": 5, "v": value}, ["amount", "v[0]", "v[1]"], vector_lengths={"v": 2}, cosine=True)
    np.testing.assert_array_equal(block.records.raw[:, 1:], [[5, np.nan, np.nan]])


def test_abbreviated_name_is_not_primary():
    block = decode({"amt": "ERR", "memory": 7}, ["amt", "memory"])
    assert (block.errors, block.ignored_values) == ({}, {0: "'amt' is 'ERR', which is not a number"})


def test_any_valid_metric_keeps_the_record():
    block = decode({"cpu": "ERR", "memory": 7}, ["cpu", "memory"])
    np.testing.assert_array_equal(block.records.raw[:, 1:], [[np.nan, 7]])


@pytest.mark.parametrize(
    ("record", "options"),
    [
        ({"amount": "x", "age": 30}, {}),
        ({"amount": None, "age": "x"}, {}),
        ({"cpu": "x", "memory": "x"}, {"numeric": ["cpu", "memory"]}),
        ({"v": [1.0], "age": 30}, {"numeric": ["age", "v[0]", "v[1]"], "vector_lengths": {"v": 2}}),
    ],
)
def test_record_without_valid_primary_value_is_rejected(record, options):
    block = decode(record, **options)
    assert (len(block.rows), list(block.errors)) == (0, [0])


def build_payments():
    records = make_payments(1500, outlier_indices=[1400])
    records[1400]["age"] = "U"
    return records


@pytest.mark.parametrize(("name", "serialize"), [("in.csv", format_csv), ("in.jsonl", format_jsonl)])
def test_payment_with_invalid_secondary_value_alerts(run_cli, name, serialize):
    Path(name).write_text(serialize(build_payments()))
    assert "p1400" in [alert["id"] for alert in run_cli(f"run {name}").rows]


def test_ignored_values_are_logged_up_to_a_limit(run_cli):
    records = make_payments(1500)
    for record in records[1000::10]:
        record["age"] = "U"
    Path("in.csv").write_text(format_csv(records))
    log = run_cli("run in.csv").err
    assert "in.csv:1002: 'age' is 'U', which is not a number; the value is treated as missing" in log
    assert log.count("is treated as missing") == 20
    assert "50 with an invalid value treated as missing" in log


def test_explicit_features_stay_strict_after_restart(run_cli):
    records = build_payments()
    Path("in.csv").write_text(format_csv(records[:1000]))
    run_cli("run in.csv --state s --features amount,age")
    Path("in.csv").write_text(format_csv(records))
    run_cli("run in.csv --state s --rejects r.jsonl")
    assert [row["reason"] for row in read_jsonl("r.jsonl")] == ["'age' is 'U', which is not a number"]
    with pytest.raises(InputError, match="not a number"):
        load("s").score_one(records[1400])


def test_ambiguous_secondary_value_in_a_file_raises(run_cli):
    Path("in.csv").write_text("amount;age\n5;1,234\n3;7,500\n")
    assert "give --decimal" in run_cli("run in.csv", status=1).err
