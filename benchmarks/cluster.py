"""Spark with two executor processes: k-means against Spark ML, and card fraud against a single process."""

import contextlib
import os
import sys
import tempfile
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyspark
from pyspark.ml.clustering import KMeans
from pyspark.ml.feature import VectorAssembler
from pyspark.sql import SparkSession

import streamkm.spark
from benchmarks.keys import CARD_DATASETS
from benchmarks.measure import generate_mixture, run_command, time_call
from streamkm import kmeans
from streamkm.monitoring.ranking import compute_ranking_metrics
from tests.broker.broker import Broker
from tests.broker.topics import TopicClient

_ROW_COUNT, _FEATURE_COUNT, _CLUSTER_COUNT = 10_000_000, 30, 64


@contextlib.contextmanager
def _start_spark_cluster():
    """Yield a temporary directory and a session on a local two-executor cluster."""
    os.environ |= {"PYSPARK_PYTHON": sys.executable, "SPARK_SCALA_VERSION": "2.13", "SPARK_LOCAL_IP": "127.0.0.1"}
    settings = {
        "spark.executor.memory": "5g",
        "spark.jars.packages": f"org.apache.spark:spark-sql-kafka-0-10_2.13:{pyspark.__version__}",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
    }
    builder = SparkSession.builder.master("local-cluster[2,1,5120]").config(map=settings)
    with tempfile.TemporaryDirectory() as directory, builder.getOrCreate() as spark:
        yield directory, spark


def benchmark_spark_kmeans(_):
    yield f"{_ROW_COUNT:,} x {_FEATURE_COUNT}, k = {_CLUSTER_COUNT}", "seconds", "iterations", "error a row"
    feature_names, rows = (
        [f"f{j}" for j in range(_FEATURE_COUNT)],
        generate_mixture(_ROW_COUNT, _FEATURE_COUNT, _CLUSTER_COUNT),
    )
    kmeans(rows[:9999], _CLUSTER_COUNT)
    with _start_spark_cluster() as (directory, spark):
        for i, partition in enumerate(np.split(rows, 8)):
            pq.write_table(pa.table(list(partition.T), feature_names), f"{directory}/{i}.parquet", use_dictionary=False)
        frame = spark.read.parquet(directory)
        frame.count()
        seconds, result = time_call(lambda: streamkm.spark.kmeans(frame, _CLUSTER_COUNT))
        yield "streamkm", f"{seconds:.0f}", result.n_iter, f"{result.inertia / _ROW_COUNT:.2f}"
        vectors = VectorAssembler(inputCols=feature_names, outputCol="features").transform(frame).select("features")
        seconds, baseline_summary = time_call(
            lambda: KMeans(k=_CLUSTER_COUNT, seed=0, solver="auto").fit(vectors).summary
        )
        yield (
            "`pyspark.ml`",
            f"{seconds:.0f}",
            baseline_summary.numIter,
            f"{baseline_summary.trainingCost / _ROW_COUNT:.2f}",
        )


def benchmark_card_fraud(data_directory):
    yield "Sparkov", "average precision", "records a second"
    key_field, time_field, label_field, _ = CARD_DATASETS["sparkov"]
    frame = pd.read_parquet(data_directory / "fraud" / "sparkov.parquet")
    frame["id"] = np.arange(len(frame))
    is_fraud = frame.pop(label_field).to_numpy() > 0
    messages = frame.to_json(orient="records", lines=True, date_format="iso").encode().splitlines()

    def build_table_row(name, seconds, output):
        scores = np.array([score for _, score in sorted((row["id"], row["score"]) for row in output)])
        evaluation_slice = slice(len(is_fraud) // 5, None)
        assert len(scores) == len(is_fraud)
        return (
            name,
            f"{compute_ranking_metrics(scores[evaluation_slice], is_fraud[evaluation_slice])['average_precision']:.3f}",
            f"{len(is_fraud) / seconds:,.0f}",
        )

    with _start_spark_cluster() as (directory, spark), Broker(tempfile.mkdtemp(dir=directory)) as broker:
        topics = TopicClient(broker.address)
        source = topics.create()
        for start in range(0, len(messages), 50_000):
            topics.send(source, messages[start : start + 50_000])
        output = topics.create()
        options = (
            "--key",
            key_field,
            "--time",
            time_field,
            "--until-end",
            "--kafka-client",
            "confluent",
            "--output",
            topics.get_url(output),
        )
        yield build_table_row(
            "one machine", run_command("run", topics.get_url(source), *options)[0], topics.read(output)
        )
        for shard_count in 2, 4, 16:
            output = topics.create()
            start_query = partial(
                streamkm.spark.run,
                spark,
                topics.get_url(source),
                f"{directory}/{shard_count}",
                topics.get_url(topics.create()),
            )
            query = start_query(
                output=topics.get_url(output),
                key=key_field,
                time=time_field,
                shards=shard_count,
                trigger={"availableNow": True},
            )
            yield build_table_row(f"{shard_count} shards", time_call(query.awaitTermination)[0], topics.read(output))


def benchmark_key_cardinality(_):
    yield "4 batches of 100,000 records on 2 shards", "records a second in the last batch"
    rng = np.random.default_rng(0)
    record_count = 400_000
    with _start_spark_cluster() as (directory, spark), Broker(tempfile.mkdtemp(dir=directory)) as broker:
        topics = TopicClient(broker.address)
        for key_count in 10_000, 100_000_000:
            frame = pd.DataFrame(rng.lognormal(3, 1, (record_count, 3)).round(2), columns=list("abc"))
            frame["card"] = rng.integers(key_count, size=record_count)
            source = topics.create()
            messages = frame.to_json(orient="records", lines=True).encode().splitlines()
            for start in range(0, record_count, 50_000):
                topics.send(source, messages[start : start + 50_000])
            settings = {"options": {"maxOffsetsPerTrigger": "100000"}, "trigger": {"availableNow": True}}
            urls = topics.get_url(source), f"{directory}/{key_count}", topics.get_url(topics.create())
            query = streamkm.spark.run(spark, *urls, key="card", shards=2, **settings)
            query.awaitTermination()
            last_batch = max(query.recentProgress, key=lambda batch: (batch.numInputRows, batch.batchId))
            yield f"drawn from {key_count:,} keys", f"{last_batch.processedRowsPerSecond:,.0f}"


TABLES = {"spark_kmeans": benchmark_spark_kmeans, "cards": benchmark_card_fraud, "many_keys": benchmark_key_cardinality}
