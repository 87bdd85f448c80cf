"""Where a replica with `--start latest` starts in each partition, on a real broker, with each client."""

import contextlib
import signal
from pathlib import Path

import confluent_kafka as kafka
import pytest
from harness import format_jsonl, make_payments, read_jsonl, wait_until

RECORDS = make_payments(700)


@pytest.fixture
def topic(topics):
    """A topic with a backlog of 20 records, which no replica should score."""
    name = topics.create()
    topics.send(name, RECORDS[:20])
    return name


@pytest.fixture
def command(run_cli, topics, topic, kafka_client_option):
    Path("in.jsonl").write_text(format_jsonl(RECORDS))
    run_cli("run in.jsonl --state s")
    Path("client.properties").write_text(f"group.id={topic}\n")
    return (
        f"run {topics.get_url(topic)} {kafka_client_option} --kafka-config client.properties"
        " --state s --no-learn --start latest"
        " --alerts /dev/null --output output.jsonl"
    )


def get_scored_ids():
    return {row["id"] for row in read_jsonl("output.jsonl")}


def get_ids(records):
    return {record["id"] for record in records}


def wait_until_scoring(topics, topic):
    """Produce `RECORDS[20]` repeatedly until the replica has scored it."""

    def is_scoring():
        topics.send(topic, RECORDS[20:21])
        return get_scored_ids()

    wait_until(is_scoring)


def test_partition_added_during_run_is_read_from_start(spawn_cli, topics, topic, command):
    spawn_cli(command)
    wait_until_scoring(topics, topic)
    topics.set_partition_count(topic, 2)
    topics.send(topic, RECORDS[21:60], 2)
    wait_until(lambda: get_scored_ids() == get_ids(RECORDS[20:60]))


def test_partition_added_between_runs_is_read_from_start(run_cli, topics, topic, command):
    run_cli(command, "--until-end")
    topics.set_partition_count(topic, 2)
    topics.send(topic, RECORDS[20:60], 2)
    run_cli(command, "--until-end")
    assert get_scored_ids() == get_ids(RECORDS[20:60])


def test_offset_past_retention_resumes_at_earliest_record(run_cli, topics, topic, command):
    run_cli(command, "--until-end")
    topics.send(topic, RECORDS[20:60])
    topics.delete_records(topic, before_offset=40)
    run_cli(command, "--until-end")
    assert get_scored_ids() == get_ids(RECORDS[40:60])


def test_new_topic_in_active_group_starts_at_end(spawn_cli, topics, topic, command):
    config = {"group.id": f"{topic}-scorers", "group.protocol": "classic"}
    with contextlib.closing(kafka.Consumer(topics.config | config)) as other_member:
        other_member.subscribe([topics.create()])
        wait_until(lambda: other_member.poll(0.1) or other_member.assignment())
        replica = spawn_cli(command)
        wait_until(lambda: "the end offsets were not committed" in replica.log.read_text())
    topics.send(topic, RECORDS[20:60])
    wait_until(lambda: len(get_scored_ids()) >= 40)
    assert get_scored_ids() == get_ids(RECORDS[20:60])


def test_recreated_topic_stops_replica(spawn_cli, topics, topic, command):
    replica = spawn_cli(command)
    wait_until_scoring(topics, topic)
    replica.send_signal(signal.SIGSTOP)  # so that it never sees the topic missing
    topics.delete(topic)
    topics.create(name=topic)
    replica.send_signal(signal.SIGCONT)
    assert replica.wait(60) == 1
    assert "re-created" in replica.log.read_text()
