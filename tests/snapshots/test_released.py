"""Every released snapshot opens and resumes.

Clustering gives the results of the release that wrote it. A detector of format 1 or 2 is calibrated again, so its
scores differ, and the tests check each part of its state that carries over.
"""

import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import scenarios
from harness import format_jsonl, read_jsonl, serialize_model
from scenarios import (
    FILE_SCENARIOS,
    FORMAT_DIRECTORIES,
    MAX_EXTRA_ALERT_SHARE,
    RECORDS,
    STOP,
    assert_same_clusters,
    install_fixture,
    is_close,
    probe_model,
    read_fixture,
)
from stored_data import read_format_2_data
from streamkm_connectors.files.fingerprint import compute_fingerprint

from streamkm import load
from streamkm.checkpoint import container, files
from streamkm.checkpoint.jobs import decode_job
from streamkm.pipeline.results import RESULT_SCHEMAS

DETECTOR_NAMES = [name for name, scenario in FILE_SCENARIOS.items() if scenario.command == "run"]
CLUSTER_JOB_NAMES = [name for name in FILE_SCENARIOS if name not in DETECTOR_NAMES]
#: The features that format 2 clustered by their forecast errors or by their deviations from a key's mean.
RELATIVE_FEATURES = {"seasonal": ["visits", "orders"], "series-per-key": ["load"], "verdicts": ["amount"]}
#: The columns of each result file of release 0.2.0.
RELEASED_COLUMNS = {
    "output": ["id", "cluster", "distance", "score", "anomaly", "threshold", "ready"],
    "alerts": [
        *("alert_id", "id", "position", "cluster", "distance", "score", "threshold", "group", "reasons", "record"),
        *("key", "time", "incident_id", "text", "ready"),
    ],
    "incidents": [
        *("incident_id", "state", "kind", "key", "id", "time", "started", "alerts", "peak_score", "reasons", "text")
    ],
}


def parametrize_file_fixtures(names=FILE_SCENARIOS):
    cases = [
        pytest.param(directory, name, id=f"{name}-{directory.name}")
        for version, directory in enumerate(FORMAT_DIRECTORIES, start=1)
        for name in names
        if version >= FILE_SCENARIOS[name].first_format
    ]
    return pytest.mark.parametrize(("directory", "name"), cases)


every_format = pytest.mark.parametrize("directory", FORMAT_DIRECTORIES, ids=lambda directory: directory.name)


def replace_source_positions(kind, replace):
    """A fixture names the file or topic that it was written from, and a test has a different one."""
    path, snapshot = files.read_latest(Path("state"))
    (position,) = snapshot.job.sources[kind].values()
    snapshot.job.sources[kind] = replace(position)
    files.save(snapshot, path)


def install_file_fixture(directory, name):
    """Install a fixture as the job on `in.jsonl`, and return its expected results."""
    expected = install_fixture(directory, name)
    replace_source_positions("files", lambda position: {str(Path("in.jsonl").absolute()): position})
    return expected


def resume_file_fixture(directory, name, webhook_server):
    """Return the actual and the expected results of resuming a fixture."""
    expected = install_file_fixture(directory, name)
    del expected["probed"]
    actual = FILE_SCENARIOS[name].resume(webhook_server)
    return {sink: actual[sink] for sink in expected}, expected


def get_flags(output_rows):
    return np.array([is_anomaly for _, _, is_anomaly in output_rows])


def test_only_the_current_format_may_lack_fixtures():
    names = [f"format-{version}" for version in range(1, container.FORMAT_VERSION + 1)]
    assert [directory.name for directory in FORMAT_DIRECTORIES] in (names, names[:-1])


@every_format
@pytest.mark.parametrize("name", scenarios.CLUSTERERS)
def test_clusterer_resumes(run_cli, directory, name):
    expected = install_fixture(directory, name)
    model = load("state")
    assert type(model).__name__ == name
    assert is_close(probe_model(model), expected["probed"])
    assert is_close(scenarios.resume_clusterer(model), expected["resumed"])


@parametrize_file_fixtures(CLUSTER_JOB_NAMES)
def test_cluster_model_gives_the_released_results_on_probes(run_cli, directory, name):
    expected = install_fixture(directory, name)
    assert is_close(FILE_SCENARIOS[name].probe_snapshot(), expected["probed"])


@parametrize_file_fixtures(DETECTOR_NAMES)
def test_detector_keeps_its_clusters_and_groups(run_cli, directory, name):
    expected = install_fixture(directory, name)
    assert_same_clusters(FILE_SCENARIOS[name].probe_snapshot(), expected["probed"], RELATIVE_FEATURES.get(name, ()))


@parametrize_file_fixtures()
def test_model_is_unchanged_by_saving_in_the_current_format(run_cli, directory, name):
    install_fixture(directory, name)
    model = load("state")
    model.save("copy.skm")
    assert serialize_model(load("copy.skm")) == serialize_model(model)


@parametrize_file_fixtures(CLUSTER_JOB_NAMES)
def test_cluster_job_resumes_with_the_released_output(run_cli, webhook_server, directory, name):
    assert is_close(*resume_file_fixture(directory, name, webhook_server))


@parametrize_file_fixtures(DETECTOR_NAMES)
def test_detector_job_writes_one_row_for_each_remaining_record(run_cli, webhook_server, directory, name):
    resume_file_fixture(directory, name, webhook_server)
    scenario = FILE_SCENARIOS[name]
    assert [row["id"] for row in read_jsonl("out.jsonl")] == [each["id"] for each in scenario.records[scenario.stop :]]


@parametrize_file_fixtures(DETECTOR_NAMES)
def test_detector_job_does_not_flood(run_cli, webhook_server, directory, name):
    actual, _ = resume_file_fixture(directory, name, webhook_server)
    extra_flags = get_flags(actual["output"]) & ~FILE_SCENARIOS[name].remaining_outlier_mask
    assert extra_flags.mean() < MAX_EXTRA_ALERT_SHARE


@parametrize_file_fixtures(DETECTOR_NAMES)
def test_detector_job_flags_the_gross_outliers_that_the_release_flagged(run_cli, webhook_server, directory, name):
    """A record like several dismissed alerts is suppressed instead."""
    actual, expected = resume_file_fixture(directory, name, webhook_server)
    is_required = get_flags(expected["output"]) & FILE_SCENARIOS[name].remaining_outlier_mask
    is_dismissed = np.array([row["suppressed"] == "dismissed" for row in read_jsonl("out.jsonl")])
    assert is_required.any() or name == "trusted"
    assert np.flatnonzero(is_required & ~get_flags(actual["output"]) & ~is_dismissed).tolist() == []


@every_format
def test_undelivered_alerts_are_delivered_first(run_cli, webhook_server, directory):
    actual, expected = resume_file_fixture(directory, "webhook", webhook_server)
    undelivered_count = len(expected["delivered"]) - get_flags(expected["output"]).sum()
    assert undelivered_count > 0
    assert actual["delivered"][:undelivered_count] == expected["delivered"][:undelivered_count]
    assert len(set(actual["delivered"])) == undelivered_count + get_flags(actual["output"]).sum()


@every_format
def test_trusted_group_stays_suppressed(run_cli, webhook_server, directory):
    resume_file_fixture(directory, "trusted", webhook_server)
    rows = pd.DataFrame(read_jsonl("out.jsonl"))[FILE_SCENARIOS["trusted"].remaining_outlier_mask]
    assert (rows["suppressed"] == "trusted").mean() > 0.9


@pytest.mark.parametrize(
    ("index", "suppressed"), [(1330, None), (1350, "dismissed"), (1550, "trusted")], ids=["true", "false", "trust"]
)
def test_feedback_applies_to_later_records(run_cli, webhook_server, index, suppressed):
    resume_file_fixture(FORMAT_DIRECTORIES[1], "verdicts", webhook_server)
    (row,) = [row for row in read_jsonl("out.jsonl") if row["id"] == f"p{index}"]
    assert (row["anomaly"], row["suppressed"]) == (suppressed is None, suppressed)


@pytest.mark.parametrize("name", ["keyed", "verdicts"])
def test_verdicts_keep_their_alert_ids(run_cli, name):
    marks = read_format_2_data(name)["model"]["feedback"]["marks"]
    labels = decode_job(read_fixture(FORMAT_DIRECTORIES[1], name)).detector.feedback.labels
    assert len(labels.labels) > 0
    assert labels.examples["id_hash"].tolist() == marks["table"]["name"].tolist()
    assert labels.labels.tolist() == marks["labels"].tolist()


@pytest.mark.parametrize(("name", "key_field"), [("verdicts", "card"), ("series-per-key", "host")])
def test_keys_keep_their_record_counts(run_cli, name, key_field):
    install_fixture(FORMAT_DIRECTORIES[1], name)
    scenario = FILE_SCENARIOS[name]
    counts = pd.DataFrame(scenario.records[: scenario.stop])[key_field].value_counts()[:3]
    actual = [json.loads(run_cli(f"inspect state --json --key {key}").out)["records"] for key in counts.index]
    assert actual == counts.tolist()


def test_key_is_scored_against_its_stored_mean(run_cli):
    """An amount of 78 is usual for other cards."""
    install_fixture(FORMAT_DIRECTORIES[1], "verdicts")
    record = FILE_SCENARIOS["verdicts"].probes[0] | {"card": "card-0", "amount": 78.0}
    reason = load("state").explain_one(record)[0]
    assert (reason["feature"], reason["against"]) == ("amount", "key")
    assert reason["expected"] == pytest.approx(20, abs=3)


@pytest.mark.parametrize(("feature", "baselines"), [("visits", {"hour", "weekday"}), ("orders", {"weekday"})])
def test_seasonal_profile_gives_the_expected_value(run_cli, feature, baselines):
    """The probe comes 6 days after the snapshot, too soon for a weekly profile to have been learned again."""
    install_fixture(FORMAT_DIRECTORIES[1], "seasonal")
    scenario, model = FILE_SCENARIOS["seasonal"], load("state")
    model.learn_many(pd.DataFrame(scenario.records[scenario.stop : 1250]).drop(columns="id"))
    record = scenario.records[1250]
    reason = model.explain_one(record | {feature: 3 * record[feature]})[0]
    assert reason["feature"] == feature
    assert reason["against"] in baselines
    assert reason["expected"] == pytest.approx(record[feature], rel=0.05)


@pytest.mark.parametrize("name", ["event-time", "trusted", "seasonal", "series-per-key", "verdicts"])
def test_open_incidents_close_under_their_ids(run_cli, webhook_server, name):
    """A case may outlast the input, if it has a deadline."""
    stored = read_format_2_data(name)["model"]["incidents"]["incidents"]
    open_ids = {f"{incident['id']:014x}" for incident in stored if incident["announced"]}
    resume_file_fixture(FORMAT_DIRECTORIES[1], name, webhook_server)
    states = pd.DataFrame(read_jsonl("incidents.jsonl")).groupby("state")["incident_id"].agg(set)
    remaining = files.read_latest(Path("state"))[1].model.incidents.incidents
    open_ids -= {f"{each.id:014x}" for each in remaining if each.is_case and each.deadline < math.inf}
    assert open_ids
    assert open_ids.isdisjoint(states.get("open", ()))
    assert open_ids <= states["closed"]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_result_files_of_the_release_keep_their_columns(run_cli, suffix):
    install_file_fixture(FORMAT_DIRECTORIES[1], "event-time")
    path, snapshot = files.read_latest(Path("state"))
    for stream, columns in RELEASED_COLUMNS.items():
        schema = pa.schema([RESULT_SCHEMAS[stream].field(name) for name in columns])
        table = pa.Table.from_pylist([{"id": "earlier"}], schema)
        state_key = f"{stream}:{Path(f'{stream}.{suffix}').resolve()}"
        if suffix == "parquet":
            pq.write_table(table, f"{stream}.parquet")
            snapshot.job.sinks[state_key] = {"length": 0, "rows": 1}
        else:
            content = table.to_pandas().to_csv(index=False).encode()
            Path(f"{stream}.csv").write_bytes(content)
            snapshot.job.sinks[state_key] = {"length": len(content), "proof": compute_fingerprint(content), "time": 0.0}
    files.save(snapshot, path)
    Path("in.jsonl").write_text(format_jsonl(RECORDS))
    run_cli("run in.jsonl --state state", *(f"--{stream}={stream}.{suffix}" for stream in RELEASED_COLUMNS))

    read_table = pq.read_table if suffix == "parquet" else pyarrow.csv.read_csv  # which refuses a ragged row
    tables = {stream: read_table(f"{stream}.{suffix}").to_pydict() for stream in RELEASED_COLUMNS}
    assert {stream: list(table) for stream, table in tables.items()} == RELEASED_COLUMNS
    assert tables["output"]["id"] == ["earlier", *(record["id"] for record in RECORDS[STOP:])]
    assert len(tables["alerts"]["id"]) == 1 + tables["output"]["anomaly"].count(True)
    assert set(tables["incidents"]["kind"][1:]) == {"outliers"}


def test_format_1_trust_covers_only_the_range_of_its_alerts(run_cli):
    install_fixture(FORMAT_DIRECTORIES[0], "trusted")
    model = load("state")
    assert model.classify(model.score_one({"amount": 850, "age": 45}))
    assert not model.classify(model.score_one({"amount": 900, "age": 45}))


@every_format
def test_topic_job_resumes_at_its_offset(run_cli, topics, directory):
    expected = install_fixture(directory, "kafka")
    assert_same_clusters(probe_model(load("state")), expected["probed"])
    topic = topics.create()
    topics.send(topic, RECORDS)
    run_cli(f"run {topics.get_url(topic)} --until-end --state ids")
    topic_id = files.read_latest(Path("ids"))[1].job.sources["kafka"][topic]["id"]
    replace_source_positions("kafka", lambda position: {topic: position | {"id": topic_id}})
    flags = get_flags(scenarios.run_on_topic(topics.get_url(topic)))
    is_outlier = FILE_SCENARIOS["webhook"].remaining_outlier_mask
    assert [row["id"] for row in read_jsonl("out.jsonl")] == [record["id"] for record in RECORDS[STOP:]]
    assert flags[is_outlier].all()
    assert flags[~is_outlier].mean() < MAX_EXTRA_ALERT_SHARE


@pytest.mark.parametrize("path", sorted(FORMAT_DIRECTORIES[0].glob("*.centers.json")), ids=lambda path: path.name)
def test_model_of_tied_data_keeps_its_exact_centers(run_cli, path):
    install_fixture(path.parent, path.name.removesuffix(".centers.json"))
    model = load("state")
    assert {str(cluster): center for cluster, center in model.centers.items()} == json.loads(path.read_text())
    assert model.n_records == 3000
