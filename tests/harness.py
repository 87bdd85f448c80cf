"""Test helpers: generated records, result files, polling, loopback HTTP servers and the Spark session."""

import contextlib
import json
import os
import shutil
import ssl
import sys
import threading
import time
import urllib.request
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from broker import find_free_port
from prometheus_client.parser import text_string_to_metric_families
from reference import sample_blobs

import streamkm
from streamkm import SnapshotError

ROOT = Path(__file__).parents[1]
FAST_START_JVM_OPTIONS = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"


def require_programs(*programs):
    """Skip the test if any of `programs` is not on PATH. In CI, fail it instead."""
    missing = [program for program in programs if shutil.which(program) is None]
    if missing:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{' and '.join(missing)} must be installed")


@dataclass
class CommandResult:
    """The exit status, standard output and standard error of a command."""

    status: int
    out: str
    err: str

    @property
    def rows(self):
        return parse_jsonl(self.out)


def parse_jsonl(text):
    """Parse the complete lines of JSON Lines `text`. NaN or Infinity, which JSON does not allow, fails the test."""
    return [json.loads(line, parse_constant=pytest.fail) for line in text.split("\n")[:-1]]


def read_jsonl(path):
    """Return the rows of the JSON Lines file at `path`, or an empty list if it does not exist."""
    return parse_jsonl(Path(path).read_text()) if Path(path).exists() else []


def make_payments(record_count, seed=0, outlier_indices=(), start=0):
    """Return records from three clusters, numbered from `start`. Those in `outlier_indices` get an extreme amount."""
    rows = sample_blobs(np.random.default_rng(seed), start + record_count, d=3, k=3)[0].round(4)
    return [
        {"id": f"p{i}", "amount": 9000.5 if i in outlier_indices else amount, "age": age, "km": km}
        for i, (amount, age, km) in enumerate(rows.tolist())
        if i >= start
    ]


def format_csv(records, header=True):
    lines = [records[0].keys()] * header + [record.values() for record in records]
    return "".join(",".join(map(str, line)) + "\n" for line in lines)


def format_jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def wait_until(probe, timeout=60):
    """Poll `probe` for `timeout` seconds and return its first truthy result. I/O and snapshot errors are retried."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        try:
            if result := probe():
                return result
        except OSError, SnapshotError:
            pass
        time.sleep(0.05)
    pytest.fail(f"the condition was not met within {timeout} s")


def fetch_text(port, path):
    """Return the body of a GET request for `path` on the loopback `port`, without using a proxy."""
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"http://127.0.0.1:{port}{path}", timeout=5
    ) as response:
        return response.read().decode()


def fetch_metric(port, name):
    """Return the sum of all samples of the Prometheus metric `name` that is served on `port`."""
    families = text_string_to_metric_families(fetch_text(port, "/metrics"))
    return sum(sample.value for family in families for sample in family.samples if sample.name == name)


class _WebhookHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status = server.statuses.pop(0) if server.statuses else server.default_status
        server.authorization = self.headers["Authorization"]
        server.calls.append((status, self.headers["Idempotency-Key"], body, time.monotonic()))
        self.send_response(status)
        self.send_header("Retry-After", "1" if status == 429 else "0")
        self.end_headers()

    def log_message(self, *_):
        pass


class WebhookServer(ThreadingHTTPServer):
    """A webhook receiver on loopback. It responds with each of `statuses` in turn, and then with `default_status`.

    `calls` holds the response status, idempotency key, body and arrival time of each request.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _WebhookHandler)
        self.calls = []
        self.statuses = []
        self.default_status = 200
        self.url = f"http://127.0.0.1:{self.server_port}/secret-token"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def delivered_bodies(self):
        return [body for status, _, body, _ in self.calls if status == 200]

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


@contextlib.contextmanager
def serve_json(get_response, certificate=None):
    """Run a loopback server and yield its URL. `get_response` maps a path to a JSON value, or to None for a 404."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers["Content-Length"] or 0))
            body = get_response(self.path)
            self.send_response(404 if body is None else 200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http{'s' * bool(certificate)}://127.0.0.1:{server.server_port}"
        server.shutdown()


@contextlib.contextmanager
def start_spark_session():
    """Yield a Spark session with two executor processes. It also serves Spark Connect."""
    import pyspark.sql

    os.environ |= {"PYSPARK_PYTHON": sys.executable, "SPARK_SCALA_VERSION": "2.13", "SPARK_LOCAL_IP": "127.0.0.1"}
    settings = {
        "spark.jars.packages": f"org.apache.spark:spark-sql-kafka-0-10_2.13:{pyspark.__version__}",
        "spark.driver.host": "127.0.0.1",
        "spark.plugins": "org.apache.spark.sql.connect.SparkConnectPlugin",
        "spark.connect.grpc.binding.address": "127.0.0.1",
        "spark.connect.grpc.binding.port": str(find_free_port()),
        "spark.python.daemon.module": "spark_daemon",
        "spark.executorEnv.PYTHONPATH": str(ROOT / "tests"),
        "spark.sql.shuffle.partitions": "2",
        "spark.driver.extraJavaOptions": FAST_START_JVM_OPTIONS,
        "spark.executor.extraJavaOptions": FAST_START_JVM_OPTIONS,
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
    }
    builder = pyspark.sql.SparkSession.builder.master("local-cluster[2,1,1024]").config(map=settings)
    with builder.getOrCreate() as session:
        yield session


def serialize_model(model):
    """Return the serialized snapshot of `model`."""
    return model.__getstate__()["snapshot"]


def make_card_payments(record_count, card_count=200, seed=0):
    """Return payments on `card_count` cards in time order. Each has a median amount from 10 to 300 and a fixed zip."""
    rng = np.random.default_rng(seed)
    card_indices = rng.integers(card_count, size=record_count)
    return pd.DataFrame(
        {
            "card": card_indices + 4400,
            "time": (1.7e9 + rng.exponential(60, record_count).cumsum()).round(),
            "amount": (np.geomspace(10, 300, card_count)[card_indices] * rng.lognormal(0, 0.2, record_count)).round(2),
            "zip": rng.lognormal(8, 2, card_count).round()[card_indices],
        }
    )


def run_detector(frame, detector, **options):
    """Run `detector` over `frame`. Return the output as a frame, the alert rows and the incident rows."""
    output, alerts, incidents = [], [], []
    sinks = {"output": output.append, "alerts": alerts.append, "incidents": incidents.append}
    streamkm.run(frame.to_dict("records"), detector, **sinks, **options)
    return pd.DataFrame(output), alerts, incidents
