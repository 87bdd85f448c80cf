"""Spark with two executor processes, and a real Kafka broker. Tests of one costly query share a module fixture."""

import io
import json
import os
import re
import signal
import subprocess
import sys
import tarfile
import venv
from datetime import datetime, timedelta
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import fastavro
import numpy as np
import pandas as pd
import pyarrow as pa
import pyspark
import pytest
import spark_state_scenario
from broker import find_free_port
from harness import (
    FAST_START_JVM_OPTIONS,
    ROOT,
    fetch_metric,
    format_jsonl,
    make_card_payments,
    make_payments,
    run_detector,
    serve_json,
    wait_until,
)
from pyspark.errors import PythonException, StreamingQueryException
from reference import sample_blobs
from scenarios import (
    FORMAT_DIRECTORIES,
    MAX_EXTRA_ALERT_SHARE,
    RECORDS,
    STOP,
    assert_same_clusters,
    install_fixture,
    probe_model,
    resume_on_spark,
)
from topics import TopicClient

import streamkm
import streamkm.spark
from streamkm.schema.keys import hash_keys
from streamkm.spark import clustering, store
from streamkm.spark.driver import Driver
from streamkm.spark.routing import assign_shards

AVAILABLE_NOW = {"availableNow": True}


def run_until_crash(run_query):
    """Call `run_query`, and fail its query after the driver has saved the first batch but before Spark commits it."""
    handle_batch = Driver.handle_batch

    def handle_batch_and_crash(self, frame, batch_id):
        handle_batch(self, frame, batch_id)
        raise RuntimeError("simulated crash")

    with (
        mock.patch.object(Driver, "handle_batch", handle_batch_and_crash),
        pytest.raises(StreamingQueryException, match="simulated crash"),
    ):
        run_query()


def run_two_shards_locally(frame, **options):
    """Return the output, alerts and incidents that `streamkm.run` gives for the cards of each of two shards."""
    shard_indices = assign_shards(hash_keys(pa.array(frame["card"]).cast(pa.string())), 2)
    runs = [run_detector(frame[shard_indices == index], None, key="card", **options) for index in (0, 1)]
    outputs, alerts, incidents = zip(*runs, strict=True)
    return pd.concat(outputs).set_index("id"), alerts[0] + alerts[1], incidents[0] + incidents[1]


def generate_card_fraud(row_count):
    """Return card payments in which every 400th of the second half has 30 times its amount."""
    frame = make_card_payments(row_count).assign(id=[f"p{i}" for i in range(row_count)])
    frame.loc[row_count // 2 :: 400, "amount"] *= 30
    return frame


def generate_vectors(rng, row_count):
    """Return vectors of 20 dimensions in three clusters, and the cluster of each."""
    labels = rng.integers(3, size=row_count)
    return rng.normal(size=(3, 20))[labels] + rng.normal(0, 0.2, (row_count, 20)), labels


def sort_texts(rows):
    return sorted(row["text"] for row in rows)


@pytest.fixture
def connect_session(spark, monkeypatch):
    """The same cluster through Spark Connect."""
    from pyspark.sql.connect.session import SparkSession

    port = spark.sparkContext.getConf().get("spark.connect.grpc.binding.port")
    monkeypatch.setenv("SPARK_CONNECT_MODE_ENABLED", "1")
    session = SparkSession(f"sc://127.0.0.1:{port}")
    monkeypatch.setattr(SparkSession, "_default_session", session)
    yield session
    session.client.close()


@pytest.fixture(scope="module")
def module_topics(broker):
    return TopicClient(broker.address)


def test_executors_import_the_checkout_under_test(spark):
    def get_package_path(_):
        import streamkm

        return streamkm.__file__

    assert spark.sparkContext.parallelize([0], 1).map(get_package_path).collect() == [streamkm.__file__]


# kmeans, fit, transform and replay


def test_kmeans_matches_single_machine_result_from_same_init(spark, rng):
    rows = sample_blobs(rng, 4000, min_distance=2)[0] + 1.7e9
    initial_centers = np.vstack([rows[:4], np.zeros(4)])
    frame = spark.createDataFrame(pd.DataFrame(rows, columns=["a", "b.c", "`d", "e f"]))
    actual = streamkm.spark.kmeans(frame.repartition(3), 5, init=initial_centers, max_iter=3)
    expected = streamkm.kmeans(rows, 5, initial_centers, max_iter=3)
    np.testing.assert_allclose(actual.centers, expected.centers, rtol=0, atol=1e-5)
    assert (actual.inertia, actual.n_iter) == (pytest.approx(expected.inertia), expected.n_iter)


def test_kmeans_finds_every_cluster_of_sorted_partitions(spark, rng):
    rows, labels, _ = sample_blobs(rng, 60_000, k=12)
    frame = spark.createDataFrame(pd.DataFrame(rows[labels.argsort()], columns=list("abcd")))
    result = streamkm.spark.kmeans(frame, 12)
    assert result.inertia == pytest.approx(streamkm.global_kmeans(rows, 12).inertia, rel=1e-4)
    cluster_sizes = streamkm.spark.transform(frame, result).toPandas()["cluster"].value_counts()
    assert sorted(cluster_sizes) == sorted(np.bincount(labels))


def test_kmeans_with_unknown_column_raises(spark):
    with pytest.raises(streamkm.InputError, match="no numeric column 'z'"):
        streamkm.spark.kmeans(spark.range(10), 2, ["z"])


def test_cosine_kmeans_clusters_vector_column_through_connect(connect_session, rng):
    vectors, labels = generate_vectors(rng, 600)
    rows = vectors * rng.lognormal(0, 2, (600, 1))
    frame = connect_session.createDataFrame(pd.DataFrame({"v": rows.tolist()}))
    result = streamkm.spark.kmeans(frame, 3, metric="cosine")
    assert result.inertia == pytest.approx(streamkm.global_kmeans(rows, 3, metric="cosine").inertia)
    assert len(set(zip(labels, streamkm.spark.transform(frame, result).toPandas()["cluster"], strict=True))) == 3


def test_detector_round_trips_through_command_line(spark, run_cli):
    records = make_payments(3100, outlier_indices=[3050])
    streamkm.spark.fit(spark.createDataFrame(pd.DataFrame(records[:3000])), max_iter=1).save("state/")
    Path("in.jsonl").write_text(format_jsonl(records[3000:]))
    assert "p3050" in [alert["id"] for alert in run_cli("run in.jsonl --state state --id id").rows]
    detector = streamkm.load("state")
    new_rows = pd.DataFrame(records[3000:])
    scored = streamkm.spark.transform(spark.createDataFrame(new_rows), detector).toPandas()
    assert detector.n_records == 3100
    assert scored["score"].tolist() == detector.score_many(new_rows).tolist()
    assert scored["cluster"].tolist() == detector.predict_many(new_rows).tolist()
    assert scored.set_index("id")["anomaly"]["p3050"]


def test_fitted_detector_flags_outlying_vector(spark, rng):
    vectors = generate_vectors(rng, 6000)[0]
    detector = streamkm.spark.fit(spark.createDataFrame(pd.DataFrame({"v": vectors[:3000].tolist()})), max_iter=1)
    new_rows = pd.DataFrame({"v": [*vectors[3000:3500].tolist(), rng.normal(size=20).tolist()]})
    is_anomaly = streamkm.spark.transform(spark.createDataFrame(new_rows), detector).toPandas()["anomaly"]
    assert is_anomaly.iloc[-1]
    assert is_anomaly.sum() < 15


def test_fitted_keyed_detector_flags_card_fraud(connect_session):
    frame = generate_card_fraud(4000)
    template = streamkm.CentroidDetector(key="card", time="time")
    detector = streamkm.spark.fit(connect_session.createDataFrame(frame[:2000]), ["amount"], template)
    scored = streamkm.spark.transform(connect_session.createDataFrame(frame[2000:]), detector).toPandas()
    assert scored.set_index("id")["anomaly"][frame["id"][2000::400]].all()
    assert scored["anomaly"].mean() < 0.02


def test_replay_matches_single_machine_run_of_each_shard(connect_session):
    frame = generate_card_fraud(4000)
    output, alerts, incidents = run_two_shards_locally(frame, time="time")
    shuffled = connect_session.createDataFrame(frame[frame["time"].duplicated(keep=False)]).union(
        connect_session.createDataFrame(frame.drop_duplicates("time", keep=False)[::-1])
    )
    result = streamkm.spark.replay(shuffled, key="card", time="time", shards=2)
    assert {row.id: row.score for row in result.output.collect()} == pytest.approx(output["score"].to_dict())
    assert sort_texts(result.alerts.collect()) == sort_texts(alerts)
    assert sort_texts(result.incidents.collect()) == sort_texts(incidents)


def test_replay_with_composite_key_matches_single_machine_run(connect_session):
    frame = generate_card_fraud(3000).drop_duplicates("time").drop(columns="zip")
    frame = frame.assign(bank=[f"b{card % 2}" for card in frame["card"]], card=frame["card"] // 2)
    options = {"key": ["bank", "card"], "time": "time"}
    output, alerts, _ = run_detector(frame, None, **options)
    result = streamkm.spark.replay(connect_session.createDataFrame(frame), shards=1, **options)
    assert {row.id: row.score for row in result.output.collect()} == pytest.approx(
        output.set_index("id")["score"].to_dict()
    )
    assert sorted(row.key for row in result.alerts.collect()) == sorted(alert["key"] for alert in alerts) != []


def test_composite_key_has_one_shard(connect_session):
    frame = generate_card_fraud(3000).drop(columns="zip")
    frame = frame.assign(bank=[f"b{card % 2}" for card in frame["card"]], card=frame["card"] // 2)
    result = streamkm.spark.replay(connect_session.createDataFrame(frame), key=["bank", "card"], time="time", shards=2)
    shard_counts = (
        result.output.toPandas().merge(frame, on="id").groupby(["bank", "card"])["shard"].agg(["nunique", "first"])
    )
    assert (shard_counts["nunique"] == 1).all()
    assert set(shard_counts["first"]) == {0, 1}


def test_kmeans_docstring_example(spark):
    frame = spark.createDataFrame([(0.0,), (1.0,), (10.0,), (11.0,)], ["x"])
    result = streamkm.spark.kmeans(frame, 2)
    assert sorted(result.centers[:, 0].tolist()) == [0.5, 10.5]
    labeled = streamkm.spark.transform(frame, result)
    assert [row["count"] for row in labeled.groupBy("cluster").count().collect()] == [2, 2]


def test_fit_docstring_example(spark):
    frame = spark.range(2000).selectExpr("sin(id) AS x", "cos(id) AS y")
    assert streamkm.spark.fit(frame, max_iter=1).n_records == 2000


def test_replay_docstring_example(spark):
    frame = spark.range(1000).selectExpr("id", "id % 10 AS card", "sin(id) AS amount")
    assert streamkm.spark.replay(frame, id="id", key="card", shards=1).output.count() == 1000


# Queries with a shared model

SHARED_OUTLIER_INDICES = range(8100, 16_000, 500)


@pytest.fixture(scope="module")
def crashed_shared_query(spark, module_topics, tmp_path_factory):
    """A query that crashed after its first batch and was resumed, and an uninterrupted one with other partitions."""
    topics = module_topics
    directory = tmp_path_factory.mktemp("shared")
    source_topic, alerts_topic, rejects_topic = topics.create(2), topics.create(), topics.create()
    topics.send(source_topic, [*make_payments(16_000, outlier_indices=SHARED_OUTLIER_INDICES), b"broken"], 2)

    def run_query(state_name, **options):
        streamkm.spark.run(
            spark,
            topics.get_url(source_topic),
            directory / state_name,
            topics.get_url(alerts_topic),
            rejects=topics.get_url(rejects_topic),
            options=options | {"maxOffsetsPerTrigger": "8002"},
            trigger=AVAILABLE_NOW,
        ).awaitTermination()
        return streamkm.load(directory / state_name)

    run_until_crash(lambda: run_query("crashed"))
    result = SimpleNamespace(
        detector=run_query("crashed"), alerts=topics.read(alerts_topic), rejects=topics.read(rejects_topic)
    )
    result.uninterrupted_detector = run_query("uninterrupted", minPartitions="3")
    return result


def test_resumed_shared_query_alerts_on_every_outlier(crashed_shared_query):
    assert {f"p{i}" for i in SHARED_OUTLIER_INDICES} <= {alert["id"] for alert in crashed_shared_query.alerts}


def test_resumed_shared_query_repeats_no_alert(crashed_shared_query):
    alerts = crashed_shared_query.alerts
    assert len(alerts) == len({alert["alert_id"] for alert in alerts}) < 200


def test_resumed_shared_query_rejects_malformed_message_once(crashed_shared_query):
    assert [reject["raw"] for reject in crashed_shared_query.rejects] == ["broken"]


def test_resumed_shared_query_learns_same_model_as_uninterrupted_query(crashed_shared_query):
    actual, expected = crashed_shared_query.detector, crashed_shared_query.uninterrupted_detector
    assert actual.n_records == expected.n_records == 16_000
    pd.testing.assert_frame_equal(pd.DataFrame(actual.centers), pd.DataFrame(expected.centers))


def test_alert_in_group_unknown_to_driver_has_null_group(crashed_shared_query):
    groups = {alert["id"]: alert["group"] for alert in crashed_shared_query.alerts}
    assert {groups[f"p{i}"] for i in SHARED_OUTLIER_INDICES} == {None}
    assert any(groups.values())


@pytest.mark.parametrize("fixture_directory", FORMAT_DIRECTORIES, ids=lambda directory: directory.name)
def test_released_shared_model_flags_the_released_outliers(spark, topics, run_cli, fixture_directory):
    expected = install_fixture(fixture_directory, "spark")
    assert_same_clusters(probe_model(streamkm.load("state")), expected["probed"])
    alert_ids = [record_id for record_id, _ in resume_on_spark(spark, topics)["alerts"]]
    outlier_ids = {record["id"] for record in RECORDS[STOP:] if record["amount"] > 800}
    assert outlier_ids <= {record_id for record_id, _ in expected["alerts"]} & set(alert_ids)
    assert len(alert_ids) - len(outlier_ids) < MAX_EXTRA_ALERT_SHARE * len(RECORDS[STOP:])


@pytest.fixture(scope="module")
def clustering_query(spark, module_topics, tmp_path_factory):
    topics = module_topics
    rng = np.random.default_rng(0)
    vectors, labels = generate_vectors(rng, 6000)
    rows = (vectors * rng.lognormal(0, 2, (6000, 1))).tolist()
    source_topic, output_topic, events_topic = topics.create(2), topics.create(), topics.create()
    topics.send(source_topic, [{"id": index, "v": row} for index, row in enumerate(rows)], 2)
    state_path = tmp_path_factory.mktemp("clustering")
    arguments = spark, topics.get_url(source_topic), state_path, topics.get_url(output_topic)
    clusterer = streamkm.MiniBatchKMeans(3, metric="cosine")
    streamkm.spark.cluster(
        *arguments, clusterer, events=topics.get_url(events_topic), trigger=AVAILABLE_NOW
    ).awaitTermination()
    return SimpleNamespace(arguments=arguments, state_path=state_path, labels=labels, output=topics.read(output_topic))


def test_clustering_query_labels_every_vector_with_its_cluster(clustering_query):
    assert len(clustering_query.output) == 6000
    assert len({(clustering_query.labels[row["id"]], row["cluster"]) for row in clustering_query.output}) == 3


def test_clustering_snapshot_counts_every_record(clustering_query, run_cli):
    assert json.loads(run_cli("inspect --json", clustering_query.state_path).out)["records"] == 6000


def test_run_with_clustering_snapshot_raises(clustering_query):
    with pytest.raises(streamkm.InputError, match="from `cluster`"):
        streamkm.spark.run(*clustering_query.arguments)


@pytest.fixture(scope="module")
def query_with_small_first_batch(spark, module_topics, tmp_path_factory):
    """A query whose first batch has one valid record, which lacks two of the later features."""
    topics = module_topics
    source_topic, output_topic = topics.create(), topics.create()
    state_path = tmp_path_factory.mktemp("small-first-batch")
    records = [record | {"card": f"4400-{index:04}-9876"} for index, record in enumerate(make_payments(5000))]
    settings = {"output": topics.get_url(output_topic), "exclude": ["card"], "trigger": AVAILABLE_NOW}

    def run_query(**overrides):
        alerts_url = topics.get_url(topics.create())
        streamkm.spark.run(
            spark, topics.get_url(source_topic), state_path, alerts_url, **settings | overrides
        ).awaitTermination()

    topics.send(source_topic, [b"broken", {"id": "first", "amount": 3.5, "card": "4400"}])
    run_query()
    topics.send(source_topic, records)
    run_query()
    ids = ["first", *(record["id"] for record in records)]
    return SimpleNamespace(run_query=run_query, state_path=state_path, ids=ids, output=topics.read(output_topic))


def test_small_first_batch_loses_no_record(query_with_small_first_batch):
    assert sorted(row["id"] for row in query_with_small_first_batch.output) == sorted(query_with_small_first_batch.ids)


def test_small_first_batch_does_not_finalize_features(query_with_small_first_batch, run_cli):
    summary = json.loads(run_cli("inspect --json", query_with_small_first_batch.state_path).out)
    assert summary["features"] == ["amount", "age", "km"]


def test_checkpoint_of_another_query_raises(query_with_small_first_batch, tmp_path):
    with pytest.raises(streamkm.InputError, match="does not belong to the snapshot"):
        query_with_small_first_batch.run_query(checkpoint=str(tmp_path / "other"))


def test_query_resumes_from_offsets_of_single_machine_run(spark, topics, run_cli):
    source_topic, output_topic = topics.create(2), topics.create()
    topics.send(source_topic, make_payments(1000), 2)
    run_cli(f"run {topics.get_url(source_topic)} --until-end --state state")
    topics.send(source_topic, make_payments(10, start=1000), 2)
    arguments = spark, topics.get_url(source_topic), "state", topics.get_url(topics.create())
    streamkm.spark.run(*arguments, output=topics.get_url(output_topic), trigger=AVAILABLE_NOW).awaitTermination()
    assert sorted(row["id"] for row in topics.read(output_topic)) == [f"p{i}" for i in range(1000, 1010)]


def test_batch_without_valid_record_is_written_to_rejects(spark, topics, run_cli):
    source_topic, rejects_topic = topics.create(), topics.create()
    topics.send(source_topic, [record | {"amount": 1e300} for record in make_payments(600)])
    arguments = spark, topics.get_url(source_topic), "state", topics.get_url(topics.create())
    streamkm.spark.run(
        *arguments, features=["amount"], rejects=topics.get_url(rejects_topic), max_rejects=1, trigger=AVAILABLE_NOW
    ).awaitTermination()
    assert len(topics.read(rejects_topic)) == 600


# Queries with shards


@pytest.fixture(scope="module")
def crashed_sharded_query(spark, module_topics, tmp_path_factory):
    """A keyed query on Avro messages that spills keys. It crashed after its first batch, and was resumed."""
    topics = module_topics
    frame = generate_card_fraud(6000)
    avro_fields = [{"name": name, "type": ["long", "double", "string"]} for name in frame]
    avro_schema = {"type": "record", "name": "payment", "fields": avro_fields}

    def encode_message(record):
        body = io.BytesIO()
        fastavro.schemaless_writer(body, avro_schema, record)
        return b"\0\0\0\0\1" + body.getvalue()

    source_topic = topics.create(2)
    topics.send(source_topic, [*map(encode_message, frame.to_dict("records")), b"broken"], 2)
    result_topics = {stream: topics.create() for stream in ("alerts", "incidents", "rejects")}
    state_path = tmp_path_factory.mktemp("sharded")
    metrics_port = find_free_port()

    def start_query(**overrides):
        settings = {stream: topics.get_url(topic) for stream, topic in result_topics.items()}
        settings |= {"key": "card", "shards": 2, "schema_registry": registry_url}
        settings |= {"options": {"maxOffsetsPerTrigger": "3002"}, "trigger": AVAILABLE_NOW}
        return streamkm.spark.run(spark, topics.get_url(source_topic), state_path, **settings | overrides)

    with (
        mock.patch.object(store, "MAX_RESIDENT_KEYS", 60),
        serve_json(lambda path: {"schema": json.dumps(avro_schema)}) as registry_url,
    ):
        run_until_crash(lambda: start_query().awaitTermination())
        query = start_query(trigger=None, metrics=metrics_port)
        try:
            wait_until(lambda: fetch_metric(metrics_port, "streamkm_rejects_total") == 1)
            key_count, lag = (fetch_metric(metrics_port, name) for name in ("streamkm_keys", "streamkm_consumer_lag"))
            query.processAllAvailable()
        finally:
            query.stop()
    results = {stream: topics.read(topic) for stream, topic in result_topics.items()}
    _, expected_alerts, expected_incidents = run_two_shards_locally(frame)
    return SimpleNamespace(
        **results,
        expected_alerts=expected_alerts,
        expected_incidents=expected_incidents,
        key_count=key_count,
        lag=lag,
        state_path=state_path,
        start_query=start_query,
    )


def test_resumed_shards_give_single_machine_alerts(crashed_sharded_query):
    actual, expected = crashed_sharded_query.alerts, crashed_sharded_query.expected_alerts
    assert {alert["id"]: alert["text"] for alert in actual} == {alert["id"]: alert["text"] for alert in expected}
    assert len(actual) == len(expected) > 8


def test_resumed_shards_give_single_machine_incidents(crashed_sharded_query):
    assert sort_texts(crashed_sharded_query.incidents) == sort_texts(crashed_sharded_query.expected_incidents)


def test_resumed_shards_reject_malformed_message_once(crashed_sharded_query):
    assert [reject["raw"] for reject in crashed_sharded_query.rejects] == ["broken"]


def test_driver_counts_records_of_all_shards(crashed_sharded_query):
    assert streamkm.load(crashed_sharded_query.state_path).n_records == 6000


def test_key_count_metric_includes_spilled_keys(crashed_sharded_query):
    assert crashed_sharded_query.key_count == 200


def test_lag_metric_is_below_batch_size_after_last_batch(crashed_sharded_query):
    assert crashed_sharded_query.lag < 3002


def test_inspecting_key_of_sharded_job_fails(crashed_sharded_query, run_cli):
    assert "in its shards" in run_cli("inspect --key 4400", crashed_sharded_query.state_path, status=1).err


def test_labeling_alert_of_sharded_job_fails(crashed_sharded_query, run_cli):
    alert_id = crashed_sharded_query.alerts[0]["alert_id"]
    assert "shards on Spark" in run_cli("mark", crashed_sharded_query.state_path, alert_id, "true", status=1).err


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("shards", 3),
        ("key", "zip"),
        ("features", ["zip"]),
        ("detector", streamkm.CentroidDetector(streamkm.MiniBatchKMeans(3))),
    ],
)
def test_restart_with_conflicting_argument_raises(crashed_sharded_query, name, value):
    with pytest.raises(streamkm.InputError, match="contradicts the snapshot"):
        crashed_sharded_query.start_query(**{name: value})


@pytest.mark.parametrize("release", spark_state_scenario.RELEASES)
@pytest.mark.parametrize(
    "overrides", [{}, {"features": ["amount", "km"]}], ids=["same_arguments", "categorical_in_detector_only"]
)
def test_released_shards_resume_with_their_state(spark, topics, run_cli, release, overrides):
    expected = spark_state_scenario.extract_fixture(release)
    actual = spark_state_scenario.resume_query(spark, topics, release, **overrides)
    assert all(expected.values())
    actual, expected = (
        {
            stream: pd.DataFrame(rows, columns=spark_state_scenario.RESULT_FIELDS[stream])
            for stream, rows in each.items()
        }
        for each in (actual, expected)
    )
    pd.testing.assert_frame_equal(actual["output"][["id", "shard"]], expected["output"][["id", "shard"]])

    fraud_ids = {f"p{index}" for index in spark_state_scenario.FRAUD_INDEXES}
    fraud_alerts = expected["alerts"][expected["alerts"]["id"].isin(fraud_ids)]
    assert len(fraud_alerts) > 0
    assert set(fraud_alerts["alert_id"]) <= set(actual["alerts"]["alert_id"])
    assert (~actual["alerts"]["id"].isin(fraud_ids)).sum() < MAX_EXTRA_ALERT_SHARE * len(actual["output"])

    actual_ids, expected_ids = (
        each["incidents"].groupby("state")["incident_id"].agg(set) for each in (actual, expected)
    )
    inherited_ids = expected_ids["closed"] - expected_ids["open"]
    assert inherited_ids
    assert inherited_ids.isdisjoint(actual_ids["open"])
    extended_ids = set(actual["alerts"]["incident_id"])  # a further alert keeps a case open
    assert inherited_ids - extended_ids <= actual_ids["closed"]
    assert inherited_ids & actual_ids["closed"]


@pytest.mark.parametrize("arguments", [{"features": ["amount", "km"]}, {"id": "km"}], ids=["categorical", "id"])
def test_restart_that_drops_a_feature_of_the_shards_raises(spark, topics, run_cli, arguments):
    spark_state_scenario.extract_fixture("0.2.0")
    with pytest.raises(streamkm.InputError, match="the choice of fields contradicts the snapshot"):
        streamkm.spark.run(spark, topics.get_url("source"), "state", topics.get_url("alerts"), **arguments)


def test_restart_with_excluded_feature_is_accepted(spark, topics, run_cli):
    spark_state_scenario.extract_fixture("0.2.0")
    source_topic = spark_state_scenario.produce_records(topics, "0.2.0", spark_state_scenario.RECORD_COUNT)
    arguments = spark, topics.get_url(source_topic), "state", topics.get_url(topics.create())
    features = ["amount", "km", "channel", "when"]
    streamkm.spark.run(*arguments, features=features, exclude=["when"], trigger=AVAILABLE_NOW).awaitTermination()
    assert streamkm.load("state").n_records == spark_state_scenario.RECORD_COUNT


def test_outage_in_daily_cycle_opens_incident(connect_session, topics, run_cli, rng):
    times = pd.date_range("2026-05-01", periods=2900, freq="5min")
    loads = 50 - 30 * np.cos(np.arange(2900) * 2 * np.pi / 288) + rng.normal(0, 1, 2900)
    loads[2730:2750] = 20
    source_topic, alerts_topic, incidents_topic = topics.create(), topics.create(), topics.create()
    topics.send(source_topic, [{"at": str(at), "load": load} for at, load in zip(times, loads.tolist(), strict=True)])
    arguments = connect_session, topics.get_url(source_topic), "state", topics.get_url(alerts_topic)
    streamkm.spark.run(
        *arguments, incidents=topics.get_url(incidents_topic), time="at", trigger=AVAILABLE_NOW
    ).awaitTermination()
    assert len(topics.read(alerts_topic)) < 60
    assert topics.read(incidents_topic)[-1]["started"] == times[2730].isoformat() + "Z"


# Parsing options

START_TIME = datetime(2026, 4, 3)
PARSING_OPTIONS = {"decimal": ",", "missing": ["-200"]}
TIME_OPTIONS = {"time": "when", "time_format": "%m~%d~%Y %H:%M"}


def generate_localized_records():
    """Return records whose times, amounts such as "12,345" and missing ages are misread without the options."""
    rng = np.random.default_rng(0)
    return [
        {
            "id": f"p{index}",
            "when": (START_TIME + timedelta(minutes=index)).strftime(TIME_OPTIONS["time_format"]),
            "amount": "900,500" if index == 1200 else f"{rng.normal(12, 1):.3f}".replace(".", ","),
            "age": -200 if index == 1100 else round(rng.normal(40, 3), 1),
        }
        for index in range(1300)
    ]


@pytest.fixture(scope="module", params=["run", "replay"])
def localized_alerts(request, spark, module_topics, tmp_path_factory):
    """The alerts on `generate_localized_records` by record id, from each function that takes all three options."""
    topics = module_topics
    records = generate_localized_records()
    options = PARSING_OPTIONS | TIME_OPTIONS
    if request.param == "replay":
        rows = streamkm.spark.replay(spark.createDataFrame(pd.DataFrame(records)), **options).alerts.collect()
        return {row.id: row.asDict() | {"record": json.loads(row.record)} for row in rows}
    source_topic, alerts_topic = topics.create(), topics.create()
    topics.send(source_topic, records)
    arguments = spark, topics.get_url(source_topic), tmp_path_factory.mktemp("localized"), topics.get_url(alerts_topic)
    streamkm.spark.run(*arguments, **options, trigger=AVAILABLE_NOW).awaitTermination()
    return {alert["id"]: alert for alert in topics.read(alerts_topic)}


def test_time_format_parses_event_time(localized_alerts):
    assert localized_alerts["p1200"]["time"] == "2026-04-03T20:00:00Z"


def test_decimal_resolves_ambiguous_separator(localized_alerts):
    assert localized_alerts["p1200"]["record"]["amount"] == 900.5


def test_missing_value_token_raises_no_alert(localized_alerts):
    assert "p1100" not in localized_alerts


def test_clustering_query_applies_parsing_options(spark, topics, run_cli):
    source_topic, output_topic = topics.create(), topics.create()
    topics.send(source_topic, generate_localized_records())
    arguments = spark, topics.get_url(source_topic), "state", topics.get_url(output_topic), streamkm.MiniBatchKMeans(2)
    streamkm.spark.cluster(
        *arguments, features=["amount", "age"], with_record=True, **PARSING_OPTIONS, trigger=AVAILABLE_NOW
    ).awaitTermination()
    rows = {row["id"]: row for row in topics.read(output_topic)}
    assert rows["p1200"]["record"]["amount"] == 900.5
    assert rows["p1100"]["distance"] <= max(rows[f"p{index}"]["distance"] for index in range(1100))


def generate_records_with_rejects():
    """Return 1,200 payments, a tenth of which have an amount that is out of range."""
    return [
        record | {"amount": 1e300} if index % 10 == 9 else record for index, record in enumerate(make_payments(1200))
    ]


@pytest.mark.parametrize("function_name", ["run", "cluster"])
def test_exceeding_max_rejects_fails_shared_query(spark, topics, run_cli, function_name):
    source_topic = topics.create()
    topics.send(source_topic, generate_records_with_rejects())
    arguments = [spark, topics.get_url(source_topic), "state", topics.get_url(topics.create())]
    arguments += [streamkm.MiniBatchKMeans(3)] if function_name == "cluster" else []
    query = getattr(streamkm.spark, function_name)(*arguments, max_rejects=0.05, trigger=AVAILABLE_NOW)
    with pytest.raises(StreamingQueryException, match="recent records were rejected"):
        query.awaitTermination()


def test_exceeding_max_rejects_fails_shard(spark):
    frame = spark.createDataFrame(pd.DataFrame(generate_records_with_rejects()))
    with pytest.raises(PythonException, match="recent records were rejected"):
        streamkm.spark.replay(frame, max_rejects=0.05).output.count()


def test_rejects_within_max_rejects_are_written(spark):
    frame = spark.createDataFrame(pd.DataFrame(generate_records_with_rejects()))
    assert streamkm.spark.replay(frame, max_rejects=0.15).rejects.count() == 120


@pytest.mark.parametrize("function_name", ["run", "cluster", "replay"])
@pytest.mark.parametrize("max_rejects", [-0.1, 5, float("nan")])
def test_max_rejects_out_of_range_raises(spark, topics, run_cli, function_name, max_rejects):
    query_arguments = spark, topics.get_url("source"), "state", topics.get_url("results")
    arguments = {
        "run": query_arguments,
        "cluster": (*query_arguments, streamkm.MiniBatchKMeans(3)),
        "replay": (spark.range(10),),
    }[function_name]
    with pytest.raises(streamkm.InputError, match=f"max_rejects must lie between 0 and 1, not {max_rejects}"):
        getattr(streamkm.spark, function_name)(*arguments, max_rejects=max_rejects)


# Deployment


def test_kmeans_survives_lost_executor(spark, rng, monkeypatch):
    rows = sample_blobs(rng, 4000)[0]
    run_lloyd = clustering.run_distributed_lloyd

    def kill_executor_and_run_lloyd(*arguments):
        driver_port = spark.sparkContext.getConf().get("spark.driver.port")
        pattern = f"CoarseGrainedExecutorBackend --driver-url [^ ]*:{driver_port} "
        os.kill(int(subprocess.check_output(["pgrep", "-f", pattern]).split()[0]), signal.SIGKILL)
        return run_lloyd(*arguments)

    monkeypatch.setattr(clustering, "run_distributed_lloyd", kill_executor_and_run_lloyd)
    frame = spark.createDataFrame(pd.DataFrame(rows, columns=list("abcd"))).repartition(4)
    result = streamkm.spark.kmeans(frame, 5, max_iter=1)
    assert result.inertia == pytest.approx(streamkm.global_kmeans(rows, 5).inertia, rel=1e-3)


def test_documented_spark_submit_command_runs_job(topics, run_cli):
    page = (ROOT / "docs/spark.md").read_text()
    source_topic, alerts_topic = topics.create(), topics.create()
    topics.send(source_topic, make_payments(1500, outlier_indices=[1400]))
    venv.create("environment", symlinks=True)
    site_packages = next(Path("environment").glob("lib/*/site-packages"))
    outer_site_packages = str(Path(pyspark.__file__).parents[1])
    (site_packages / "outer.pth").write_text(f"import site; site.addsitedir({outer_site_packages!r})")
    with tarfile.open("environment.tar.gz", "w:gz", compresslevel=1) as archive:
        archive.add("environment", ".")
    script = re.search(r"```py\n(# job.py.*?)```", page, re.DOTALL)[1]
    Path("job.py").write_text(script.replace("query.awaitTermination()", "query.processAllAvailable()"))
    environment = os.environ | {
        "MASTER": "local[1]",
        "SPARK_VERSION": pyspark.__version__,
        "SPARK_LOCAL_IP": "127.0.0.1",
        "SOURCE": topics.get_url(source_topic),
        "ALERTS": topics.get_url(alerts_topic),
        "JAVA_TOOL_OPTIONS": FAST_START_JVM_OPTIONS,
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    command = re.search(r"```console\n(spark-submit.*?)```", page, re.DOTALL)[1]
    process = subprocess.run(["bash", "-c", command], env=environment, capture_output=True, text=True, timeout=200)
    assert process.returncode == 0, process.stdout + process.stderr[-3000:]
    assert "p1400" in [alert["id"] for alert in topics.read(alerts_topic)]
