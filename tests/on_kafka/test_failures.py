"""Crashes, aborted transactions, fencing, rebalances and outages, on a real broker, with each client."""

import shutil
from pathlib import Path

import pytest
from broker import find_free_port
from harness import fetch_metric, fetch_text, format_jsonl, make_payments, read_jsonl, wait_until

from streamkm import load
from streamkm.checkpoint.files import list_snapshots
from streamkm.pipeline.commit_steps import CommitStep

RECORDS = make_payments(6000, outlier_indices=range(700, 6000, 50))
#: Each commit step, and the occurrence of it at which the process is killed.
CRASH_POINTS = [(step, 3) for step in CommitStep]


@pytest.fixture
def expected_ids(run_cli):
    Path("in.jsonl").write_text(format_jsonl(RECORDS))
    return [alert["id"] for alert in run_cli("run in.jsonl --state reference").rows]


@pytest.mark.parametrize("mode", ["", "--exactly-once"])
def test_crash_at_each_commit_step_loses_no_record(run_cli, spawn_cli, topics, kafka_client_option, expected_ids, mode):
    source, alerts = topics.create(), topics.create()
    topics.send(source, RECORDS)
    command = f"run {topics.get_url(source)} {kafka_client_option} {mode} --until-end --state s --snapshot-every 600"
    command += f" --alerts {topics.get_url(alerts)} --output o.jsonl"
    for crash_point in CRASH_POINTS:
        assert spawn_cli(command, crash_point).wait() == -9
    run_cli(command)
    alert_rows = topics.read(alerts)
    assert list({alert["alert_id"]: alert["id"] for alert in alert_rows}.values()) == expected_ids
    assert len(alert_rows) == len(expected_ids) if mode else len(alert_rows) > len(expected_ids)
    assert (load("s").n_records, load("s").centers, len(read_jsonl("o.jsonl"))) == (
        6000,
        load("reference").centers,
        6000,
    )


def test_second_instance_fences_first(run_cli, spawn_cli, topics, kafka_client_option, expected_ids):
    source, alerts = topics.create(), topics.create()
    topics.send(source, RECORDS[:3000])
    command = (
        f"run {topics.get_url(source)} {kafka_client_option} --exactly-once --alerts {topics.get_url(alerts)} --state"
    )
    first_instance = spawn_cli(f"{command} one")
    wait_until(lambda: load("one").n_records == 3000)
    for directory in map(Path, ("two", "stale")):
        directory.mkdir()
        shutil.copy(list_snapshots(Path("one"))[0], directory)  # older snapshots may be deleted concurrently
    run_cli(f"{command} two --until-end")
    topics.send(source, RECORDS[3000:])
    assert first_instance.wait(60) == 1
    assert "fenced" in first_instance.log.read_text().lower()
    run_cli(f"{command} two --until-end")
    assert "Use the directory of the instance that ran last" in run_cli(f"{command} stale --until-end", status=1).err
    assert [alert["id"] for alert in topics.read(alerts)] == expected_ids


def test_replicas_lose_no_record_in_rebalance_after_model_reload(run_cli, spawn_cli, topics, kafka_client_option):
    source, ports = topics.create(4), [find_free_port(), find_free_port()]
    Path("in.jsonl").write_text(format_jsonl(RECORDS[:700]))
    run_cli("run in.jsonl --state s -k 2")
    command = f"run {topics.get_url(source)} {kafka_client_option} --state s --no-learn --alerts /dev/null"
    replicas = [spawn_cli(f"{command} --output {index}.jsonl --metrics {port}") for index, port in enumerate(ports)]
    sent_records = []

    def have_both_scored():
        sent_records.extend(RECORDS[len(sent_records) : len(sent_records) + 4])
        topics.send(source, sent_records[-4:], 4)
        return read_jsonl("0.jsonl") and read_jsonl("1.jsonl")

    wait_until(have_both_scored)
    run_cli("fit in.jsonl --state s -k 5")
    wait_until(lambda: fetch_metric(ports[1], "streamkm_clusters") == 5)
    replicas[0].terminate()
    assert replicas[0].wait(60) == 0
    topics.send(source, RECORDS[len(sent_records) :], 4)
    wait_until(lambda: len({row["id"] for row in read_jsonl("0.jsonl") + read_jsonl("1.jsonl")}) == 6000)
    assert len(read_jsonl("0.jsonl") + read_jsonl("1.jsonl")) <= 6000 + len(sent_records)


def test_broker_restart_loses_no_record(run_cli, spawn_cli, broker, topics, expected_ids):
    source, alerts = (
        topics.create(),
        {kafka_client_option: topics.create() for kafka_client_option in ("kafka-python", "confluent")},
    )
    topics.send(source, RECORDS[:3000])
    ports = {client: find_free_port() for client in alerts}
    for client, name in alerts.items():
        spawn_cli(
            f"run {topics.get_url(source)} --kafka-client {client} --state {client} --snapshot-every 1s"
            f" --alerts {topics.get_url(name)} --output {client}.jsonl --metrics {ports[client]}"
            + " --exactly-once"
            * (client == "confluent")
        )
    wait_until(lambda: all(load(kafka_client_option).n_records == 3000 for kafka_client_option in alerts))
    broker.stop(graceful=True)
    try:
        wait_until(lambda: all(fetch_metric(port, "streamkm_source_up") == 0 for port in ports.values()))
        with pytest.raises(OSError, match="503"):
            fetch_text(ports["kafka-python"], "/readyz")
    finally:
        broker.start()
    topics.send(source, RECORDS[3000:], **{"enable.idempotence": True})  # retries must not reorder the input
    wait_until(lambda: all(load(kafka_client_option).n_records == 6000 for kafka_client_option in alerts))
    for name in alerts.values():
        assert [alert["id"] for alert in topics.read(name)] == expected_ids
