"""A backlog of several partitions is read in event-time order, on a real broker, with each client."""

import contextlib
import json
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import confluent_kafka as kafka
import numpy as np
import pytest
from harness import format_jsonl, make_payments, read_jsonl, wait_until
from streamkm_connectors.kafka import backlog, merge
from streamkm_connectors.kafka.cluster import KafkaCluster
from streamkm_connectors.kafka.settings import KafkaSettings
from streamkm_connectors.kafka.source import KafkaGroupSource, KafkaSource

from streamkm.pipeline.commit_steps import CommitStep
from streamkm.pipeline.reader import Reader
from streamkm.schema.options import SchemaOptions

START_TIME = 1_772_409_600
RECORDS = [
    record | {"time": START_TIME + 30 * index, "host": f"h{index % 10}"}
    for index, record in enumerate(make_payments(30_000))
]
#: The partition of each host. Partition 0 has most of the records, and partition 3 has none.
PARTITION_BY_HOST = {f"h{index}": partition for index, partition in enumerate([0, 0, 1, 0, 0, 2, 0, 1, 0, 0])}


def send_by_host(topics, topic, records, producer=None):
    """Produce one partition after another, so that the messages' timestamps are unrelated to the event times."""
    producer = kafka.Producer(topics.config | {"enable.idempotence": True}) if producer is None else producer
    for record in sorted(records, key=lambda record: PARTITION_BY_HOST[record["host"]]):
        producer.produce(topic, json.dumps(record), record["host"], PARTITION_BY_HOST[record["host"]])
    assert producer.flush(30) == 0


def get_ids(records):
    return [record["id"] for record in records]


@pytest.fixture
def topic(topics):
    return topics.create(4)


@pytest.fixture
def run_on_file(run_cli):
    def get_output_rows(records, options=""):
        Path("in.jsonl").write_text(format_jsonl(records))
        return run_cli(f"run in.jsonl {options} --output - --alerts /dev/null").rows

    return get_output_rows


@pytest.mark.parametrize("options", ["", "--key host --time time"])
def test_backlog_gives_the_output_of_a_file(run_cli, run_on_file, topics, topic, kafka_client_option, options):
    send_by_host(topics, topic, RECORDS[:12_000])
    command = f"run {topics.get_url(topic)} {kafka_client_option} {options} --until-end --output - --alerts /dev/null"
    assert run_cli(command).rows == run_on_file(RECORDS[:12_000], options)


def test_topics_are_merged(run_cli, topics, kafka_client_option):
    names = topics.create(), topics.create()
    for index, name in enumerate(names):
        topics.send(name, RECORDS[index:1000:2])
    command = f"run {topics.get_url(','.join(names))} {kafka_client_option} --until-end --output - --alerts /dev/null"
    assert get_ids(run_cli(command).rows) == get_ids(RECORDS[:1000])


@pytest.mark.parametrize("mode", ["", "--exactly-once"])
def test_crashes_in_a_backlog_give_the_output_of_a_file(
    run_cli, spawn_cli, run_on_file, topics, topic, kafka_client_option, mode
):
    send_by_host(topics, topic, RECORDS[:6000])
    command = f"run {topics.get_url(topic)} {kafka_client_option} {mode} --until-end --state s --snapshot-every 700"
    command += f" --alerts {topics.get_url(topics.create())} --output o.jsonl"
    for step in CommitStep.SNAPSHOT_WRITTEN, CommitStep.SOURCE_COMMITTED:
        assert spawn_cli(command, (step, 4)).wait() == -9
    assert 0 < len(read_jsonl("o.jsonl")) < 6000
    run_cli(command)
    assert read_jsonl("o.jsonl") == run_on_file(RECORDS[:6000])


class TopicReader:
    """A `Reader` of a topic that collects the ids of the returned records."""

    def __init__(self, source):
        self.source = source
        self.reader = Reader(source, SchemaOptions())
        self.ids = []
        #: The value of `is_in_event_time_order` after each read that returned blocks.
        self.order_flags = []

    def read(self, limit=math.inf):
        if blocks := self.reader.read(limit) + self.reader.drain():
            self.ids += [record_id for block in blocks for record_id in block.records.ids.to_pylist()]
            self.order_flags.append(self.reader.is_in_event_time_order)

    def read_until(self, record_count, limit=math.inf):
        deadline = time.monotonic() + 60
        while len(self.ids) < record_count:
            assert time.monotonic() < deadline, f"only {len(self.ids)} of {record_count} records were read"
            self.read(min(limit, record_count - len(self.ids)))


@pytest.fixture(params=["kafka-python", "confluent"])
def open_reader(request, topics, topic):
    """A function that opens a `TopicReader` of `topic`."""
    with contextlib.ExitStack() as stack:

        def open_topic(is_replica=False):
            cluster = stack.enter_context(
                contextlib.closing(KafkaCluster(topics.address, KafkaSettings(request.param)))
            )
            consumer = cluster.create_consumer(topic, "earliest" if is_replica else None)
            stack.callback(consumer.close)
            if is_replica:
                return TopicReader(KafkaGroupSource(cluster, [topic], consumer, until_end=False))
            return TopicReader(KafkaSource(cluster, [topic], consumer, {}, "earliest", until_end=False))

        yield open_topic


def test_position_covers_exactly_the_returned_records(topics, topic, open_reader):
    send_by_host(topics, topic, RECORDS[:3000])
    reader = open_reader()
    for record_count in 32, 1000, 1010, 3000:
        reader.read_until(record_count)
        partitions = [PARTITION_BY_HOST[record["host"]] for record in RECORDS[:record_count]]
        expected = dict(enumerate(np.bincount(partitions, minlength=4).tolist()))
        assert reader.source.position()["kafka"][topic]["offsets"] == expected


def test_partition_that_is_ahead_is_paused(topics, topic, open_reader, monkeypatch):
    monkeypatch.setattr(merge, "MAX_BUFFER_BYTES", 1 << 21)
    topics.send(topic, RECORDS[15_000:])
    send_by_host(topics, topic, [record | {"host": "h2"} for record in RECORDS[:15_000]])
    reader = open_reader()
    for record_count in range(1000, 30_001, 1000):
        reader.read_until(record_count, limit=500)
        assert len(reader.source._merger) < 4000
    assert reader.ids == get_ids(RECORDS)


def test_merged_backlog_is_reported_as_ordered(topics, topic, open_reader):
    send_by_host(topics, topic, RECORDS[:3000])
    reader = open_reader()
    reader.read_until(3000)
    assert set(reader.order_flags) == {True}


def test_backlog_without_event_time_is_reported_as_unordered_until_it_ends(topics, topic, open_reader):
    topics.send(topic, make_payments(3000), 3)
    reader = open_reader()
    reader.read_until(3000)
    assert set(reader.order_flags) == {False}
    reader.read()
    assert reader.reader.is_in_event_time_order


def test_backlog_that_arises_during_a_run_is_merged(topics, topic, open_reader):
    send_by_host(topics, topic, RECORDS[:1000])
    reader = open_reader()
    reader.read_until(1000)
    # A transaction makes the whole backlog visible at once.
    producer = kafka.Producer(topics.config | {"transactional.id": topic})
    producer.init_transactions()
    producer.begin_transaction()
    send_by_host(topics, topic, RECORDS[1000:], producer)
    producer.commit_transaction()
    wait_until(lambda: sum(reader.source._fetch_end_offsets(list(reader.source.offsets)).values()) > len(RECORDS) + 2)
    reader.read_until(len(RECORDS))
    assert reader.ids == get_ids(RECORDS)


def test_partition_that_delivers_its_backlog_first_waits_for_the_others(topics, topic, open_reader):
    send_by_host(topics, topic, RECORDS[:1000])
    reader = open_reader()
    reader.read_until(1000)
    delayed = [(topic, 0)]
    reader.source.consumer.pause(delayed)
    topics.send(topic, RECORDS[1000:2000:2])
    # With a long linger these form one record batch, which is fetched whole.
    producer = kafka.Producer(topics.config | {"linger.ms": 10_000})
    send_by_host(topics, topic, [record | {"host": "h5"} for record in RECORDS[1001:2000:2]], producer)
    wait_until(lambda: reader.read() or reader.source._merger or len(reader.ids) > 1000)
    reader.source.consumer.resume(delayed)
    reader.read_until(2000)
    assert reader.ids == get_ids(RECORDS[:2000])


def test_live_record_is_not_held_for_idle_partitions(topics, topic, open_reader):
    send_by_host(topics, topic, RECORDS[:1000])
    reader = open_reader()
    reader.read_until(1000)
    for index in range(1000, 1010):
        send_by_host(topics, topic, RECORDS[index : index + 1])
        wait_until(lambda: reader.read() or reader.source._merger or len(reader.ids) > index)  # noqa: B023
        assert reader.ids[index:] == [RECORDS[index]["id"]]


def test_open_transaction_does_not_stall_other_partitions(topics, topic, open_reader, monkeypatch):
    monkeypatch.setattr(backlog, "STALL_TIMEOUT_SECONDS", math.inf)
    send_by_host(topics, topic, RECORDS[:3000])
    producer = kafka.Producer(topics.config | {"transactional.id": topic, "transaction.timeout.ms": 300_000})
    producer.init_transactions()
    producer.begin_transaction()
    topics.send(topic, RECORDS[3000:4000], producer=producer)
    reader = open_reader()
    reader.read_until(3000)
    assert reader.ids == get_ids(RECORDS[:3000])


def test_unavailable_partition_is_skipped_after_the_stall_timeout(topics, topic, open_reader, monkeypatch):
    send_by_host(topics, topic, RECORDS[:3000])
    reader = open_reader()
    reader.source.consumer.pause([(topic, 2)])  # it delivers nothing, like a partition without a leader
    wait_until(lambda: reader.read() or reader.source._backlog.lagging == {(topic, 2)})
    assert reader.ids == []
    monkeypatch.setattr(backlog, "STALL_TIMEOUT_SECONDS", 0)
    reader.read_until(2700)
    assert reader.ids == get_ids(record for record in RECORDS[:3000] if record["host"] != "h5")
    assert set(reader.order_flags) == {False}


def test_replica_merges_its_partitions(topics, topic, open_reader):
    send_by_host(topics, topic, RECORDS[:12_000])
    replica = open_reader(is_replica=True)
    replica.read_until(12_000)
    assert replica.ids == get_ids(RECORDS[:12_000])


@contextlib.contextmanager
def join_group(topics, topic):
    """Add a member that commits nothing to the group of `topic`. Yield the live list of its partition indices."""
    config = {"group.id": topic, "group.protocol": "classic", "enable.auto.commit": False}
    stop_event = threading.Event()
    assignment = []

    def poll_until_stopped():
        while not stop_event.is_set():
            member.poll(0.1)
            assignment[:] = [entry.partition for entry in member.assignment()]

    with contextlib.closing(kafka.Consumer(topics.config | config)) as member, ThreadPoolExecutor(1) as executor:
        member.subscribe([topic])
        executor.submit(poll_until_stopped)
        try:
            yield assignment
        finally:
            stop_event.set()


def test_rebalance_in_a_backlog_neither_loses_nor_repeats_committed_records(topics, topic, open_reader, monkeypatch):
    monkeypatch.setattr(merge, "MAX_BUFFER_BYTES", 1 << 22)
    send_by_host(topics, topic, RECORDS)
    replica = open_reader(is_replica=True)
    replica.read_until(2000)
    replica.source.finish()
    with join_group(topics, topic) as other_assignment:
        wait_until(
            lambda: replica.read(1) or len(replica.source.consumer.get_assignment()) == len(other_assignment) == 2
        )
        revoked = set(other_assignment)
        replica.read(1)
        assert revoked.isdisjoint(index for _, index in replica.source.offsets)
    replica.read_until(len(RECORDS))
    assert sorted(replica.ids) == sorted(get_ids(RECORDS))
