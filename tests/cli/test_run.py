"""The commands on file sources: their results, options and error messages."""

import csv
import json
import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from harness import format_csv, format_jsonl, make_payments, read_jsonl, wait_until
from sklearn.metrics import average_precision_score, roc_auc_score

from streamkm import CentroidDetector, load
from streamkm.pipeline import reservoir

SPECIAL_IDS = ["=1+1", "@x", "-5", 'a"\\\n\x1b[2J', "+cmd|x", "é"]


@pytest.fixture
def default_run(run_cli):
    """The result of a run without options on 3,000 payments, of which p100 and p2500 are outliers."""
    Path("in.csv").write_text(format_csv(make_payments(3000, outlier_indices=[100, 2500])))
    return run_cli("run in.csv")


def test_run_logs_inferred_features(default_run):
    assert "features: amount, age, km" in default_run.err


def test_run_logs_record_count(default_run):
    assert "3,000 records scored" in default_run.err


def test_run_alerts_on_outliers_with_unique_ids(default_run):
    record_ids = {alert["id"] for alert in default_run.rows}
    assert {"p100", "p2500"} <= record_ids
    assert len({alert["alert_id"] for alert in default_run.rows}) == len(record_ids) < 40


def test_alert_explains_outlier(default_run):
    alert = next(row for row in default_run.rows if row["id"] == "p2500")
    assert (alert["position"], alert["record"]) == ("in.csv:2502", make_payments(3000, outlier_indices=[2500])[2500])
    assert (alert["reasons"][0]["feature"], alert["reasons"][0]["value"]) == ("amount", 9000.5)
    assert alert["score"] > alert["threshold"]


@pytest.mark.parametrize("record_count", [1, 2, 10, 31, 32, 33, 511, 512, 513])
def test_every_record_of_short_stream_is_scored(run_cli, record_count):
    Path("in.jsonl").write_text(format_jsonl(make_payments(record_count)))
    run_cli("run in.jsonl --output out.jsonl --state state")
    assert [row["id"] for row in read_jsonl("out.jsonl")] == [f"p{i}" for i in range(record_count)]
    assert json.loads(run_cli("inspect state --json").out)["records"] == record_count


def test_command_line_centers_match_library(run_cli):
    frame = pd.DataFrame(make_payments(5000))
    frame.to_parquet("in.parquet")
    run_cli("run in.parquet --state state")
    detector = CentroidDetector()
    detector.learn_many(frame.drop(columns="id"))
    assert load("state").centers == detector.centers


def test_inspect_shows_clusters_in_input_units(run_cli, rng):
    centers = np.array([[10, 5000], [90, 5000], [50, 9000]])
    rows = centers[rng.choice(3, 6000, p=[0.5, 0.3, 0.2])] + rng.normal(0, [1, 50], (6000, 2))
    pd.DataFrame(rows, columns=["a", "[b]"]).to_csv("in.csv")
    run_cli("run in.csv -k 3 --state state")
    clusters = sorted(
        json.loads(run_cli("inspect state --json").out)["clusters"], key=lambda cluster: -cluster["share"]
    )
    np.testing.assert_allclose([list(cluster["center"].values()) for cluster in clusters], centers, rtol=0.02)
    np.testing.assert_allclose([cluster["share"] for cluster in clusters], [0.5, 0.3, 0.2], atol=0.03)
    assert "[b]" in run_cli("inspect state").out


@pytest.mark.parametrize(
    ("extension", "read_frame"), [("csv", pd.read_csv), ("parquet", pd.read_parquet), ("tsv", pd.read_table)]
)
def test_rerun_appends_to_sinks_in_format_of_extension(run_cli, extension, read_frame):
    records = make_payments(2000, outlier_indices=[700, 1700])
    destinations = [f"--{stream}={stream}.{extension}" for stream in ("output", "alerts", "rejects", "events")]
    for text in (format_csv(records[:1000]), format_csv(records) + "bad,1\n"):
        Path("in.csv").write_text(text)
        run_cli("run in.csv --state s", *destinations)
    assert read_frame(f"output.{extension}")["id"].tolist() == [record["id"] for record in records]
    assert json.loads(read_frame(f"alerts.{extension}").set_index("id").loc["p1700", "record"]) == records[1700]
    assert read_frame(f"rejects.{extension}")["raw"].tolist() == ["bad,1"]
    assert read_frame(f"events.{extension}").columns.tolist() == ["type", "records", "clusters", "details"]


@pytest.fixture
def special_ids_source(run_cli):
    """A source with `SPECIAL_IDS` as its ids, followed by an invalid line that is a terminal escape sequence."""
    records = [{"id": record_id, "a": i % 4} for i, record_id in enumerate(SPECIAL_IDS)]
    Path("in.jsonl").write_text(format_jsonl(records) + "\x1b[2J\n")
    return "in.jsonl"


def test_log_escapes_control_characters(run_cli, special_ids_source):
    assert "\x1b" not in run_cli(f"run {special_ids_source} --output out.csv").err


def test_csv_output_escapes_formulas(run_cli, special_ids_source):
    run_cli(f"run {special_ids_source} --output out.csv")
    with open("out.csv", newline="") as file:
        assert [row["id"] for row in csv.DictReader(file)] == ["'=1+1", "'@x", "-5", SPECIAL_IDS[3], "'+cmd|x", "é"]


def test_json_output_preserves_special_characters(run_cli, special_ids_source):
    assert [row["id"] for row in run_cli(f"run {special_ids_source} --output - --alerts a.jsonl").rows] == SPECIAL_IDS


@pytest.mark.parametrize(
    ("command", "status", "expected_message"),
    [
        ("run nothing.csv", 1, "no such file: nothing.csv"),
        ("run empty.csv", 1, "no records in empty.csv"),
        ("run .", 2, "is a directory"),
        ("run in.csv --bogus", 2, "--bogus"),
        ("run in.csv --features amont", 2, "did you mean 'amount'"),
        ("run in.csv --features id", 2, "--categorical"),
        ("run in.csv -k 0", 2, "-k must be an integer"),
        ("run in.csv --alert-rate 2", 2, "--alert-rate: alert_rate must be above 0 and at most 0.5, not 2.0"),
        ("run in.csv --alert-rate 0.1 --adopt-share 2", 2, "--adopt-share: adopt_share must be"),
        ("run in.csv --direction age:left", 2, "--direction: direction must be up, down or both, not 'left'"),
        ("run in.csv -k 3 --half-life 99 --seed=-1", 2, "--seed: seed must be"),
        ("run in.csv --half-life 6h", 2, "needs --time"),
        ("run in.csv --half-life soon", 2, "--half-life must be"),
        ("run in.csv --metrics x", 2, "--metrics must be"),
        ("run in.csv --output in.csv", 2, "would overwrite the source"),
        ("run *.csv --output new.csv", 2, "would overwrite the source"),
        ("run in.csv --output x.jsonl --alerts ./x.jsonl", 2, "would overwrite --output"),
        ("run in.csv --output existing.jsonl", 1, "already exists"),
        ("run in.csv --output out.xlsx", 2, "cannot tell the format"),
        ("run in.csv --output /dev/full", 1, "No space left"),
        ("run in.csv --no-learn", 2, "needs the --state"),
        ("run in.csv --exactly-once --state s", 2, "needs a Kafka source"),
        ("inspect nowhere", 1, "no snapshot in nowhere"),
        ("fit in.csv -k 99 --state s", 1, "more than the 20 distinct rows"),
        ("fit empty.csv -k 2 --state s", 1, "no records"),
        ("evaluate in.csv --label id", 1, "--positive"),
    ],
)
def test_invalid_command_logs_one_line_error(run_cli, command, status, expected_message):
    Path("in.csv").write_text(format_csv(make_payments(20)))
    Path("empty.csv").touch()
    Path("existing.jsonl").write_text("original")
    last_line = run_cli(command, status=status).err.splitlines()[-1]
    assert last_line.startswith("error: ")
    assert expected_message in last_line
    assert Path("existing.jsonl").read_text() == "original"


@pytest.fixture
def config_path(run_cli):
    Path("in.csv").write_text(format_csv(make_payments(600)))
    Path("job.toml").write_text(
        'source = "in.csv"\nfeatures = ["age", "amount"]\nk = 5\nstate = "s"\nlog_format = "json"\noverwrite = true\n'
    )
    return Path("job.toml")


def test_config_file_supplies_options(run_cli, config_path):
    log_entries = [json.loads(line) for line in run_cli(f"run --config {config_path}").err.splitlines()]
    assert {"level": "info", "message": "features: age, amount"}.items() <= log_entries[0].items()
    assert len(load("s").centers) == 5


def test_flag_overrides_config_file(run_cli, config_path):
    run_cli(f"run --config {config_path} -k 3")
    assert len(load("s").centers) == 3


def test_unknown_config_key_is_refused(run_cli, config_path):
    config_path.write_text("clusterz = 1")
    assert "no option 'clusterz'" in run_cli(f"run in.csv --config {config_path}", status=2).err


@pytest.mark.parametrize(("half_life", "expected_center"), [("6h", 0.375), ("inf", 0.2)])
def test_half_life_decays_weights_in_event_time(run_cli, rng, half_life, expected_center):
    frame = pd.DataFrame(
        {"when": pd.date_range("2026-01-01", periods=8192, freq="min"), "x": rng.normal(np.linspace(0, 0.4, 8192))}
    )
    frame.to_csv("in.csv", index=False)
    run_cli(f"run in.csv -k 1 --time when --half-life {half_life} --state s")
    assert load("s").centers[0]["x"] == pytest.approx(expected_center, abs=0.07)


def test_isodata_writes_merge_events(run_cli):
    Path("in.csv").write_text(format_csv(make_payments(6000)))
    run_cli("run in.csv --algorithm isodata -k 5 --events events.jsonl --state s")
    assert len(load("s").centers) == 3
    assert [len(event["parents"]) for event in read_jsonl("events.jsonl") if event["type"] == "merge"] == [2, 2]


@pytest.fixture
def initial_fit(run_cli, monkeypatch):
    """The result of `fit` on history.csv into s. today.csv has 50 more records, of which p20003 is an outlier."""
    monkeypatch.setattr(reservoir, "MAX_ROWS", 4096)
    Path("history.csv").write_text(format_csv(make_payments(20_000)))
    Path("today.csv").write_text(format_csv(make_payments(20_050, outlier_indices=[20_003])[20_000:]))
    return run_cli("fit history.csv -k auto --state s")


def test_fit_samples_large_source(initial_fit):
    assert "3 clusters on 20,000 records (a sample of 4,096)" in initial_fit.err


def test_run_after_fit_needs_no_warm_up(run_cli, initial_fit):
    assert "p20003" in [alert["id"] for alert in run_cli("run today.csv --state s").rows]


def test_refit_preserves_cluster_ids(run_cli, initial_fit):
    run_cli("run today.csv --state s")
    previous_centers = load("s").centers
    run_cli("fit history.csv --state s --seed 5")
    centers = load("s").centers
    assert all(abs(centers[cluster_id]["age"] - center["age"]) < 0.3 for cluster_id, center in previous_centers.items())
    run_cli("fit history.csv -k 5 --state s")
    assert list(load("s").centers) == [0, 1, 2, 3, 4]


def test_refit_preserves_source_positions(run_cli, initial_fit):
    run_cli("run today.csv --state s")
    run_cli("fit history.csv --state s --seed 5")
    assert re.search(r"^0 records scored", run_cli("run today.csv --state s").err, re.MULTILINE)


@pytest.fixture
def fraud_labels(run_cli, rng):
    """The label column, `Fraud`, of the 4,000 payments that the fixture writes to in.csv."""
    frame = pd.DataFrame(make_payments(4000)).assign(Fraud=rng.random(4000) < 0.02)
    frame.loc[frame["Fraud"], "age"] += 5
    frame.to_csv("in.csv", index=False)
    return frame["Fraud"].to_numpy()


def test_evaluate_metrics_match_scores_of_run(run_cli, fraud_labels):
    results = json.loads(run_cli("evaluate in.csv --label fraud --json").out)
    scores = np.array([row["score"] for row in run_cli("run in.csv --exclude Fraud --output - --alerts a.jsonl").rows])
    assert results["features"] == ["amount", "age", "km"]
    assert results["roc_auc"] == pytest.approx(roc_auc_score(fraud_labels, scores))
    assert results["average_precision"] == pytest.approx(average_precision_score(fraud_labels, scores))
    assert results["rates"][2]["precision"] == fraud_labels[np.argsort(-scores)[:40]].mean()


def test_evaluate_table_marks_configured_alert_rate(run_cli, fraud_labels):
    assert "0.5% (configured)" in run_cli("evaluate in.csv --label fraud").out


def test_evaluate_refuses_label_as_feature(run_cli, fraud_labels):
    assert "cannot be a feature" in run_cli("evaluate in.csv --label fraud --features age,Fraud", status=2).err


@pytest.mark.parametrize("is_running", [False, True])
def test_trusted_group_stops_alerting(run_cli, spawn_cli, is_running):
    records = make_payments(6000, outlier_indices=range(2000, 6000, 20))
    command = "run in.jsonl --state s --alerts a.jsonl --output o.jsonl"
    Path("in.jsonl").write_text(format_jsonl(records[:4000]))
    spawn_cli(command + " --follow") if is_running else run_cli(command)
    wait_until(lambda: len(read_jsonl("o.jsonl")) == 4000)
    assert "no alert group 999" in run_cli("trust s 999", status=1).err
    for group_id in {alert["group"] for alert in read_jsonl("a.jsonl") if alert["record"]["amount"] > 9000}:
        run_cli(f"trust s {group_id}")
    with open("in.jsonl", "a") as file:
        file.write(format_jsonl(records[4000:]))
    if not is_running:
        run_cli(command)
    wait_until(lambda: len(read_jsonl("o.jsonl")) == 6000)
    assert sum(row["anomaly"] for row in read_jsonl("o.jsonl")[4000::20]) <= 1


@pytest.fixture
def replica_command(run_cli):
    Path("in.csv").write_text(format_csv(make_payments(3000, outlier_indices=[2000])))
    run_cli("run in.csv --state s")
    return "run in.csv --state s --no-learn --output - --alerts a.jsonl"


def test_no_learn_scores_with_stored_model(run_cli, replica_command):
    scores = [row["score"] for row in run_cli(replica_command).rows]
    assert scores == load("s").score_many(pd.read_csv("in.csv", engine="pyarrow")).tolist()


def test_no_learn_does_not_modify_state_directory(run_cli, replica_command):
    expected = {path: path.read_bytes() for path in Path("s").iterdir()}
    run_cli(replica_command)
    assert {path: path.read_bytes() for path in Path("s").iterdir()} == expected


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("record_count", [20, 100, 900])
def test_signal_stops_run_gracefully(run_cli, spawn_cli, signal_number, record_count):
    Path("in.csv").write_text(format_csv(make_payments(record_count)))
    process = spawn_cli("run in.csv --follow --state s --output o.jsonl --alerts a.jsonl")
    if record_count < 32:
        wait_until(lambda: "warming up" in process.log.read_text())
    else:
        wait_until(lambda: len(read_jsonl("o.jsonl")) == record_count)
    process.send_signal(signal_number)
    assert process.wait(60) == 0
    assert load("s").n_records == len(read_jsonl("o.jsonl")) == record_count


def test_terminal_shows_progress_bar(run_cli):
    Path("in.csv").write_text(format_csv(make_payments(600)))
    parent_fd, child_fd = pty.openpty()
    command = [sys.executable, "-m", "streamkm", "run", "in.csv", "--alerts", "a.jsonl"]
    process = subprocess.Popen(command, stderr=child_fd, env=os.environ | {"TERM": "xterm"})
    os.close(child_fd)  # if the run exits without its summary, the read then raises instead of blocking
    terminal_output = b""
    while b"clusters," not in terminal_output:
        terminal_output += os.read(parent_fd, 65536)
    assert process.wait() == 0
    assert b"100%" in terminal_output


def test_demo_detects_injected_faults(run_cli):
    introduction, _, incident_table = run_cli("demo").out.partition("Detected incidents")
    assert "generated" in introduction
    incidents = re.findall(r"(shift|stuck|silence|outliers) .* on key (\S+)", incident_table)
    assert {("shift", "web-2"), ("shift", "db-1"), ("stuck", "api-1"), ("silence", "cache-1")} <= set(incidents)
    assert len(incidents) <= 5


def test_alert_id_depends_on_record_values(run_cli):
    alert_ids = []
    for seed in 0, 0, 1:
        Path("in.csv").write_text(format_csv(make_payments(600, seed, outlier_indices=[550])))
        alert_ids += [alert["alert_id"] for alert in run_cli("run in.csv").rows if alert["id"] == "p550"]
    assert alert_ids[0] == alert_ids[1] != alert_ids[2]
