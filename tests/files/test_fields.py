"""Feature inference, `streamkm fields`, and runs with long sequences of empty or invalid records."""

import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from harness import format_csv, format_jsonl, make_payments, read_jsonl
from reading import read_file

import streamkm

ROW_COUNT = 300
_rng = np.random.default_rng(2)
_increasing = _rng.uniform(0.5, 1.5, ROW_COUNT).cumsum()
BASE_COLUMNS = {
    "at": pd.date_range("2026-05-01", periods=ROW_COUNT, freq="min"),
    "load": _rng.normal(9, 1, ROW_COUNT).round(2),
}
MEASURES = {
    "resident": (1.2e9 + 4e5 * _increasing).astype(int),
    "T": (18 + _increasing / 30).round(2),
    "wait_time_ns": _rng.integers(5 * 10**8, 3 * 10**9, ROW_COUNT),
    "took": [f"00:0{index % 7}:{index * 7 % 50 + 10}" for index in range(ROW_COUNT)],
    "flow": np.where(_rng.random(ROW_COUNT) < 0.4, "ERR", _rng.normal(5, 1, ROW_COUNT).round(2).astype(str)),
    "card_present": _rng.integers(2, size=ROW_COUNT),
    "status_code": _rng.choice([200, 404, 500], ROW_COUNT),
}
NON_MEASURES = {
    "is_fraud": _rng.random(ROW_COUNT) < 0.05,
    "Class": (_rng.random(ROW_COUNT) < 0.05).astype(int),
    "ZipCode": _rng.integers(10_000, 99_999, ROW_COUNT),
    "dst_port": _rng.choice([22, 80, 443, 8080], ROW_COUNT),
    "card_last4": _rng.integers(1000, 9999, ROW_COUNT),
    "mcc": _rng.choice([5411, 5812, 4111], ROW_COUNT),
    "gate_id": _rng.choice([17, 42], ROW_COUNT),
    "elapsed": _increasing.round(2),
    "xyz": _rng.integers(10**15, 9 * 10**15, ROW_COUNT),
}
VALID_RECORDS = make_payments(1400)
INVALID_LINES = "".join(f"x{index},a{index},b,c,d\n" for index in range(1100))


def infer_features(directory, columns):
    pd.DataFrame(BASE_COLUMNS | columns).to_csv(directory / "t.csv", index=False)
    return read_file(directory / "t.csv")[0].features


@pytest.mark.parametrize("name", MEASURES)
def test_measure_is_a_feature(tmp_path, name):
    assert infer_features(tmp_path, {name: MEASURES[name]}) == ["load", name]


@pytest.mark.parametrize("name", NON_MEASURES)
def test_non_measure_is_omitted(tmp_path, name):
    assert infer_features(tmp_path, {name: NON_MEASURES[name]}) == ["load"]


def test_fields_that_each_occur_once_are_omitted(tmp_path):
    records = ({"load": index % 7, "by": {f"u{index}": index % 5}} for index in range(600))
    (tmp_path / "t.jsonl").write_text(format_jsonl(records))
    assert read_file(tmp_path / "t.jsonl")[0].features == ["load"]


def test_category_is_normalized():
    detector = streamkm.CentroidDetector(categorical=["town"])
    detector.learn_many(pd.DataFrame({"town": "Z\u00fcrich", "load": BASE_COLUMNS["load"]}))
    towns = "Z\u00fcrich", "ZU\u0308RICH", "Bern"
    seen_score, variant_score, unseen_score = (detector.score_one({"town": town, "load": 9}) for town in towns)
    assert seen_score == variant_score < unseen_score


@pytest.fixture
def fields_output(run_cli):
    """The table and the config that `streamkm fields` prints for t.csv."""
    sizes = [f"{1 + index % 9 * 300} MiB" for index in range(ROW_COUNT)]
    pd.DataFrame(BASE_COLUMNS | {"size": sizes, "is_fraud": NON_MEASURES["is_fraud"]}).to_csv("t.csv", index=False)
    table, separator, config = run_cli("fields t.csv").out.partition("# A config")
    return table, separator + config


def test_fields_command_shows_roles(fields_output):
    rows = {line.split()[0]: " ".join(line.split()[1:]) for line in fields_output[0].splitlines() if line.strip()}
    assert rows["size"] == "feature numbers in MiB 1 | 301 | 601"
    assert rows["is_fraud"].startswith("omitted a label")


def test_fields_command_prints_runnable_config(run_cli, fields_output):
    config = fields_output[1]
    assert tomllib.loads(config) == {"source": "t.csv", "features": ["load", "size"], "time": "at"}
    Path("c.toml").write_text(config)
    assert f"{ROW_COUNT} records scored" in run_cli("run --config c.toml").err


@pytest.mark.usefixtures("fields_output")
def test_inference_warning_refers_to_fields_command(run_cli):
    assert "`streamkm fields`" in run_cli("run t.csv").err


@pytest.fixture
def outage_log(run_cli):
    values = np.random.default_rng(0).normal(40, 2, 2000).round(1)
    values[900:1500] = np.nan
    times = pd.date_range("2026-05-01", periods=2000, freq="min")
    pd.DataFrame({"at": times, "no2": values}).to_csv("t.csv", index=False)
    return run_cli("run t.csv --incidents i.jsonl").err


def test_empty_records_are_counted(outage_log):
    assert "1,400 records scored" in outage_log
    assert "600 empty skipped" in outage_log


@pytest.mark.usefixtures("outage_log")
def test_empty_records_open_silence_incident():
    assert [row["state"] for row in read_jsonl("i.jsonl") if row["kind"] == "silence"] == ["open", "closed"]


@pytest.fixture
def invalid_sources(run_cli):
    """t.csv has invalid lines between valid records, and u.csv has mostly invalid lines."""
    Path("t.csv").write_text(
        format_csv(VALID_RECORDS[:700]) + INVALID_LINES + format_csv(VALID_RECORDS[700:], header=False)
    )
    Path("u.csv").write_text(format_csv(VALID_RECORDS[:50]) + INVALID_LINES)


@pytest.mark.usefixtures("invalid_sources")
def test_rejects_after_valid_records_do_not_abort(run_cli):
    assert "1,400 records scored" in run_cli("run t.csv --rejects r.jsonl").err
    assert len(read_jsonl("r.jsonl")) == 1100


@pytest.mark.usefixtures("invalid_sources")
def test_max_rejects_aborts(run_cli):
    assert "were rejected" in run_cli("run t.csv --max-rejects 0.5", status=1).err


@pytest.mark.usefixtures("invalid_sources")
def test_resumed_run_with_mostly_rejects_fails_after_commit(run_cli):
    run_cli("run t.csv --state s --rejects r.jsonl")
    assert "were rejected" in run_cli("run u.csv --state s --rejects r.jsonl", status=1).err
    assert "0 rejected" in run_cli("run u.csv --state s --rejects r.jsonl").err


@pytest.mark.usefixtures("invalid_sources")
def test_first_run_with_mostly_rejects_aborts(run_cli):
    assert "Correct the source" in run_cli("run u.csv --rejects r.jsonl", status=1).err
