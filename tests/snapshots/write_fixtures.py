"""Write the fixtures of a release, with the streamkm that is installed.

Usage, with tests and tests/broker on PYTHONPATH: python tests/snapshots/write_fixtures.py OUTPUT_DIRECTORY [NAME...]
"""

import contextlib
import gzip
import json
import shutil
import sys
import tempfile
from pathlib import Path

import scenarios
from broker import Broker
from harness import WebhookServer, start_spark_session
from scenarios import CLUSTERERS, FILE_SCENARIOS, RECORDS, STOP, probe_model
from topics import TopicClient

import streamkm

#: A snapshot stores the absolute paths of its files, so the scenarios run in a directory that names no user or host.
WORKING_DIRECTORY = Path("/tmp/streamkm-fixture")


def read_newest_snapshot():
    return max(Path("state").glob("snapshot-*.skm")).read_bytes()


def record_clusterer(name):
    model = scenarios.write_clusterer_snapshot(name)
    expected = {"probed": probe_model(streamkm.load("state")), "resumed": scenarios.resume_clusterer(model)}
    return read_newest_snapshot(), expected


def record_file_scenario(name):
    scenario = FILE_SCENARIOS[name]
    with WebhookServer() as webhook_server:
        scenario.write_snapshot(webhook_server)
        return read_newest_snapshot(), {"probed": scenario.probe_snapshot(), **scenario.resume(webhook_server)}


@contextlib.contextmanager
def start_broker():
    with tempfile.TemporaryDirectory() as data_directory, Broker(data_directory) as broker:
        yield TopicClient(broker.address)


def record_kafka_scenario(_name):
    with start_broker() as topics:
        topic = topics.create(name="payments")
        topics.send(topic, RECORDS[:STOP])
        scenarios.run_on_topic(topics.get_url(topic))
        topics.send(topic, RECORDS[STOP:])
        snapshot, expected = read_newest_snapshot(), {"probed": probe_model(streamkm.load("state"))}
        return snapshot, expected | {"output": scenarios.run_on_topic(topics.get_url(topic))}


def record_spark_scenario(_name):
    with start_broker() as topics, start_spark_session() as spark:
        topic = topics.create()
        topics.send(topic, RECORDS[:STOP])
        scenarios.run_on_spark(spark, topics, topic, topics.create(), "first")
        snapshot, expected = read_newest_snapshot(), {"probed": probe_model(streamkm.load("state"))}
        return snapshot, expected | scenarios.resume_on_spark(spark, topics)


#: For each fixture, the function that returns its snapshot and its expected results.
RECORDERS = {
    **dict.fromkeys(CLUSTERERS, record_clusterer),
    **dict.fromkeys(FILE_SCENARIOS, record_file_scenario),
    "kafka": record_kafka_scenario,
    "spark": record_spark_scenario,
}


def write_fixture(output_directory, name):
    WORKING_DIRECTORY.mkdir()
    try:
        with contextlib.chdir(WORKING_DIRECTORY):
            snapshot, expected = RECORDERS[name](name)
    finally:
        shutil.rmtree(WORKING_DIRECTORY)
    for suffix, content in {"skm": snapshot, "json": json.dumps(expected).encode()}.items():
        (output_directory / f"{name}.{suffix}.gz").write_bytes(gzip.compress(content, mtime=0))


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(exist_ok=True)
    for fixture_name in sys.argv[2:] or RECORDERS:
        write_fixture(Path(sys.argv[1]), fixture_name)
