"""The guarantees of the Kafka source and sink, on a real broker, with each client."""

import contextlib
import json
import re
from pathlib import Path

import confluent_kafka as kafka
import pytest
from broker import find_free_port
from harness import fetch_metric, format_jsonl, make_payments, read_jsonl, wait_until
from streamkm_connectors.kafka.client import TopicMetadata

from streamkm import load


def get_sorted_ids(rows):
    return sorted(row["id"] for row in rows)


def test_resumed_runs_over_topic_match_one_run_over_file(run_cli, topics, kafka_client_option):
    source, output, alerts, rejects = (topics.create() for _ in range(4))
    records = make_payments(3000, outlier_indices=[2500])
    command = f"run {topics.get_url(source)} {kafka_client_option} --until-end --state s"
    command += (
        f" --output {topics.get_url(output)} --alerts {topics.get_url(alerts)} --rejects {topics.get_url(rejects)}"
    )
    for messages in (records[:1200], [b"broken", None, json.dumps(records[1200], indent=2), *records[1201:]], []):
        topics.send(source, messages)
        log = run_cli(command).err
    Path("in.jsonl").write_text(format_jsonl(records))
    assert topics.read(output) == run_cli("run in.jsonl --state f --output - --alerts a.jsonl").rows
    assert load("s").centers == load("f").centers
    assert {alert["id"]: alert["position"] for alert in topics.read(alerts)}["p2500"] == f"{source}:0:2502"
    assert [(row["position"], row["raw"]) for row in topics.read(rejects)] == [(f"{source}:0:1200", "broken")]
    group_id = re.search(r"consumer group (\S+)", log)[1]
    with contextlib.closing(kafka.Consumer(topics.config | {"group.id": group_id})) as consumer:
        assert consumer.committed([kafka.TopicPartition(source, 0)], 10)[0].offset == 3002


def test_every_codec_is_read_across_topics(run_cli, topics, kafka_client_option):
    names, records = [topics.create(3), topics.create(3)], make_payments(800)
    for index, codec in enumerate(["gzip", "snappy", "lz4", "zstd"]):
        config = {"compression.type": codec, "linger.ms": 50}
        topics.send(names[index % 2], records[200 * index : 200 * (index + 1)], 3, **config)
    rows = run_cli(
        f"run {topics.get_url(','.join(names))} {kafka_client_option} --until-end --output - --alerts a.jsonl"
    ).rows
    assert get_sorted_ids(rows) == get_sorted_ids(records)


def test_only_committed_transactions_are_read(run_cli, topics, kafka_client_option):
    topic, committed_records = topics.create(), make_payments(200)
    producer = kafka.Producer(topics.config | {"transactional.id": topic})
    producer.init_transactions()
    for records, end_transaction in (
        (committed_records, producer.commit_transaction),
        (make_payments(50, start=5000), producer.abort_transaction),
    ):
        producer.begin_transaction()
        topics.send(topic, records, producer=producer)
        end_transaction()
    rows = run_cli(f"run {topics.get_url(topic)} {kafka_client_option} --until-end --output - --alerts a.jsonl").rows
    assert get_sorted_ids(rows) == get_sorted_ids(committed_records)


def test_compacted_topic_is_read_across_offset_gaps(run_cli, topics, kafka_client_option):
    topic = topics.create(**{"cleanup.policy": "compact", "segment.ms": "50", "min.cleanable.dirty.ratio": "0"})
    records = make_payments(200)
    topics.send(topic, records[:100], keyed=True)
    topics.send(topic, records[100:150], keyed=True)

    def is_compacted():
        topics.send(topic, records[199:], keyed=True)  # rolls the active segment, which is never compacted
        return "p49" not in get_sorted_ids(topics.read(topic))

    wait_until(is_compacted)
    rows = run_cli(f"run {topics.get_url(topic)} {kafka_client_option} --until-end --output - --alerts a.jsonl").rows
    expected_records = records[50:100] + records[101:150] + records[199:]
    assert set(get_sorted_ids(rows)) - {"p100"} == set(get_sorted_ids(expected_records))


def test_start_latest_reads_every_later_record_including_added_partitions(spawn_cli, topics, kafka_client_option):
    topic, records, port = topics.create(), make_payments(800), find_free_port()
    topics.send(topic, records[:100])
    spawn_cli(
        f"run {topics.get_url(topic)} {kafka_client_option} --start latest"
        f" --output o.jsonl --alerts a.jsonl --metrics {port}"
    )
    wait_until(lambda: fetch_metric(port, "streamkm_records_total") == 0)
    topics.send(topic, records[100:700])
    topics.set_partition_count(topic, 2)
    topics.send(topic, records[700:], 2)
    wait_until(lambda: len(read_jsonl("o.jsonl")) >= 700)
    assert get_sorted_ids(read_jsonl("o.jsonl")) == get_sorted_ids(records[100:])
    wait_until(lambda: fetch_metric(port, "streamkm_consumer_lag") == 0)


@pytest.fixture
def topic(topics):
    return topics.create()


@pytest.fixture
def resume_command(run_cli, topics, topic, kafka_client_option):
    """A command whose state directory has already read 20 records of `topic`."""
    command = f"run {topics.get_url(topic)} {kafka_client_option} --until-end --state s"
    topics.send(topic, make_payments(20))
    run_cli(command)
    return command


def test_offset_past_retention_requires_skip_lost(run_cli, topics, topic, resume_command):
    topics.send(topic, make_payments(30))
    topics.delete_records(topic, before_offset=40)
    assert "past retention" in run_cli(resume_command, status=1).err
    log = run_cli(resume_command, "--skip-lost").err
    assert "skipping 20 lost offsets" in log
    assert "10 records scored" in log


def test_missing_topic_fails_run(run_cli, topics, topic, resume_command):
    topics.delete(topic)
    assert f"there is no topic '{topic}'" in run_cli(resume_command, status=1).err


def test_recreated_topic_fails_run(run_cli, topics, topic, resume_command):
    topics.delete(topic)
    topics.send(topics.create(name=topic), make_payments(100))
    assert "re-created" in run_cli(resume_command, status=1).err


@pytest.mark.parametrize("unknown_id", ["", "0" * 32])
@pytest.mark.parametrize("other_id", ["", "0" * 32, "a" * 32])
def test_unknown_topic_id_matches_any_id(unknown_id, other_id):
    assert TopicMetadata(unknown_id, 1).matches_id(other_id)
    assert TopicMetadata(other_id, 1).matches_id(unknown_id)


def test_different_topic_ids_do_not_match():
    assert not TopicMetadata("a" * 32, 1).matches_id("b" * 32)


def test_deleted_source_topic_is_not_auto_created(spawn_cli, topics, topic):
    topics.send(topic, make_payments(40))
    process = spawn_cli(f"run {topics.get_url(topic)} --output o.jsonl")
    wait_until(lambda: read_jsonl("o.jsonl"))
    topics.admin.delete_topics([topic])[topic].result()
    assert process.wait(60) == 1
    assert topic not in topics.admin.list_topics(timeout=5).topics
