"""A sharded Spark query with spilled keys, stopped part-way. As a script, it writes the fixture of one release.

The fixture is an archive of the state directory, which includes Spark's checkpoint and state store, and a JSON file
with the results that the same release gave on resuming.

Usage, in a checkout of the release, with tests and tests/broker on PYTHONPATH:
python tests/snapshots/spark_state_scenario.py RELEASE
"""

import contextlib
import gzip
import json
import random
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

from harness import start_spark_session

import streamkm.spark
from streamkm.spark import store

FIXTURE_DIRECTORY = Path(__file__).parent / "spark_state"
RELEASES = sorted(path.name.removesuffix(".tar.xz") for path in FIXTURE_DIRECTORY.glob("*.tar.xz"))
#: Spark's operator metadata holds the absolute path of the checkpoint. The archive has this text instead.
PATH_PLACEHOLDER = "$WORKING_DIRECTORY"
CARD_COUNT = 120
#: Each of the two shards keeps this many keys in its snapshot, so most keys are spilled.
RESIDENT_KEY_COUNT = 10
STOP_INDEX, RECORD_COUNT = 3000, 3600
FRAUD_INDEXES = range(2030, RECORD_COUNT, 70)
RESULT_FIELDS = {
    "output": ["id", "shard", "cluster", "score", "anomaly"],
    "alerts": ["id", "shard", "alert_id", "incident_id", "key", "text"],
    "incidents": ["incident_id", "shard", "state", "key", "text"],
}


def generate_records():
    """Yield payments in time order. Each card has a typical amount, distance and channel."""
    rng = random.Random(0)
    timestamp = 1_700_000_000
    for index in range(RECORD_COUNT):
        card = rng.randrange(CARD_COUNT)
        timestamp += rng.randint(1, 120)
        is_fraud = index in FRAUD_INDEXES
        yield {
            "id": f"p{index}",
            "card": f"c{card}",
            "when": timestamp,
            "amount": round((10 + 2 * card) * rng.lognormvariate(0, 0.2) * (12 if is_fraud else 1), 2),
            "km": round(rng.gauss(20 + card % 7 * 10, 2), 1),
            "channel": ["shop", "web", "phone"][(card + (is_fraud or rng.random() < 0.03)) % 3],
        }


RECORDS = list(generate_records())


def produce_records(topics, release, record_count):
    """Fill the topic that the checkpoint of `release` names with the first `record_count` records. Return its name."""
    topic = f"spark-state-{release}"
    if topic not in topics.admin.list_topics(timeout=30).topics:
        topics.create(name=topic)
    topics.send(topic, RECORDS[len(topics.read(topic)) : record_count])
    return topic


def run_query(spark, topics, source_topic, batch_size, **overrides):
    """Run the query in the directory `state` to the end of `source_topic`. Return the rows of each result stream."""
    result_topics = {stream: topics.create() for stream in RESULT_FIELDS}
    arguments = {
        **{stream: topics.get_url(topic) for stream, topic in result_topics.items()},
        "detector": streamkm.CentroidDetector(streamkm.MiniBatchKMeans(4, 20_000), categorical=["channel"]),
        "features": ["amount", "km", "channel"],
        "key": "card",
        "time": "when",
        "shards": 2,
        "options": {"maxOffsetsPerTrigger": str(batch_size)},
        "trigger": {"availableNow": True},
    }
    with mock.patch.object(store, "MAX_RESIDENT_KEYS", RESIDENT_KEY_COUNT):
        streamkm.spark.run(spark, topics.get_url(source_topic), "state", **arguments | overrides).awaitTermination()
    # The sort is stable: it orders the shards, which write concurrently, and keeps the order within each.
    return {
        stream: [
            [row[name] for name in RESULT_FIELDS[stream]]
            for row in sorted(topics.read(topic), key=lambda row: row["shard"])
        ]
        for stream, topic in result_topics.items()
    }


def resume_query(spark, topics, release, **overrides):
    """Process the remaining records in two batches. The second reads keys that the first has spilled again."""
    source_topic = produce_records(topics, release, RECORD_COUNT)
    return run_query(spark, topics, source_topic, (RECORD_COUNT - STOP_INDEX) // 2, **overrides)


def replace_checkpoint_path(old_path, new_path):
    for metadata_file in Path("state/spark/state/0/_metadata/v2").iterdir():
        metadata_file.write_text(metadata_file.read_text().replace(old_path, new_path))


def extract_fixture(release):
    """Extract the state of `release` to the directory `state`. Return the results expected on resuming."""
    with tarfile.open(FIXTURE_DIRECTORY / f"{release}.tar.xz") as archive:
        archive.extractall(filter="data")
    replace_checkpoint_path(PATH_PLACEHOLDER, str(Path.cwd()))
    return json.loads(gzip.decompress((FIXTURE_DIRECTORY / f"{release}.json.gz").read_bytes()))


def write_fixture(spark, topics, release):
    run_query(spark, topics, produce_records(topics, release, STOP_INDEX), STOP_INDEX)
    # Hadoop's checksum files are optional, and one would be wrong once the path is replaced.
    for path in [*sorted(Path("state").glob("snapshot-*.skm"))[:-1], *Path("state").rglob(".*.crc")]:
        path.unlink()
    replace_checkpoint_path(str(Path.cwd()), PATH_PLACEHOLDER)
    FIXTURE_DIRECTORY.mkdir(exist_ok=True)
    with tarfile.open(FIXTURE_DIRECTORY / f"{release}.tar.xz", "w:xz") as archive:
        anonymous = {"uid": 0, "gid": 0, "uname": "", "gname": "", "mtime": 0}
        archive.add("state", filter=lambda member: member.replace(**anonymous, deep=False))
    replace_checkpoint_path(PATH_PLACEHOLDER, str(Path.cwd()))
    results = json.dumps(resume_query(spark, topics, release)).encode()
    (FIXTURE_DIRECTORY / f"{release}.json.gz").write_bytes(gzip.compress(results, mtime=0))


if __name__ == "__main__":
    from broker import Broker
    from topics import TopicClient

    with (
        tempfile.TemporaryDirectory() as directory,
        contextlib.chdir(directory),
        Broker(tempfile.mkdtemp(dir=directory)) as broker,
        start_spark_session() as session,
    ):
        write_fixture(session, TopicClient(broker.address), sys.argv[1])
