"""The runs whose snapshots are kept as fixtures, and the helpers that replay them.

Each scenario stops partway through its input. Its fixture is the snapshot at that point, and a JSON file with what
the same release then gave: its results on probe records, and its output on the rest of the input.
"""

import contextlib
import gzip
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import generated_streams
import numpy as np
import pandas as pd
import pytest
from harness import format_jsonl, read_jsonl

import streamkm
from streamkm.cli import main

#: The fixture directory of each released format, oldest first.
FORMAT_DIRECTORIES = sorted(Path(__file__).parent.glob("format-*"))
STOP, END = 3000, 4500
RECORDS = list(generated_streams.generate_payments(END))
FEATURES = ["amount", "age"]
CLUSTERERS = ["SGDKMeans", "MiniBatchKMeans", "ISODATA"]
PAYMENT_OPTIONS = "-k 6 --features amount,age"
PROBE_COUNT = 101
#: A resumed run may flag this share of the records besides the gross outliers: three times the alert rate.
MAX_EXTRA_ALERT_SHARE = 0.015
PROBES = RECORDS[STOP : STOP + PROBE_COUNT]
OUTPUT_FIELDS = {"run": ["cluster", "score", "anomaly"], "cluster": ["cluster", "distance", "ready"]}
ALERT_FIELDS = ["id", "key", "group", "incident_id", "reasons"]
INCIDENT_FIELDS = ["incident_id", "state", "kind", "key", "id", "started", "alerts", "peak_score"]


@dataclass(frozen=True)
class Scenario:
    """A job on the file `in.jsonl` with the state directory `state`, both in the working directory."""

    options: str
    records: list[dict]
    stop: int
    """The number of records in the snapshot."""
    outlier_indexes: Sequence[int] = ()
    """The indexes of the gross outliers among `records`."""
    command: str = "run"
    send_feedback: Callable[[], None] | None = None
    """Runs `streamkm mark` or `streamkm trust`."""
    records_after_feedback: int = 0
    has_webhook: bool = False
    """Whether alerts go to a webhook, which is unavailable until the snapshot is written."""
    first_format: int = 2
    """The oldest format with a fixture."""

    @property
    def probes(self):
        return PROBES if self.records is RECORDS else self.records[self.stop : self.stop + PROBE_COUNT]

    @property
    def remaining_outlier_mask(self):
        """Whether each record after the snapshot is a gross outlier."""
        return np.isin(np.arange(self.stop, len(self.records)), self.outlier_indexes)

    def run_until(self, record_count, webhook_server):
        Path("in.jsonl").write_text(format_jsonl(self.records[:record_count]))
        arguments = f"{self.command} in.jsonl {self.options} --state state --output out.jsonl"
        if self.command == "run":
            arguments += (
                f" --incidents incidents.jsonl --alerts {webhook_server.url if self.has_webhook else 'alerts.jsonl'}"
            )
        main(arguments.split())

    def write_snapshot(self, webhook_server):
        """Process the first `stop` records."""
        webhook_server.default_status = 503
        with contextlib.suppress(SystemExit) if self.has_webhook else contextlib.nullcontext():
            self.run_until(self.stop - self.records_after_feedback, webhook_server)
        webhook_server.default_status = 200
        if self.send_feedback:
            self.send_feedback()
        if self.records_after_feedback:
            self.run_until(self.stop, webhook_server)

    def probe_snapshot(self):
        """Return the results of the model in `state` on the probe records."""
        model = streamkm.load("state")
        return probe_model(model, self.probes, has_scores=self.command == "run")

    def resume(self, webhook_server):
        """Process the remaining records, and return the rows that this adds to each sink."""
        fields = {"out": OUTPUT_FIELDS[self.command], "alerts": ALERT_FIELDS, "incidents": INCIDENT_FIELDS}
        row_counts = {name: len(read_jsonl(f"{name}.jsonl")) for name in fields}
        self.run_until(len(self.records), webhook_server)
        rows = {name: select_fields(read_jsonl(f"{name}.jsonl")[row_counts[name] :], fields[name]) for name in fields}
        return {
            "output": rows.pop("out"),
            "delivered": [body["alert_id"] for body in webhook_server.delivered_bodies],
            **rows,
        }


def trust_largest_group():
    main(["trust", "state", str(streamkm.load("state").groups[0]["id"])])


def dismiss_latest_alerts():
    for alert in read_jsonl("alerts.jsonl")[-5:]:
        main(["mark", "state", alert["alert_id"], "false"])


def review_card_alerts():
    """Confirm the alerts on high amounts, dismiss those on long distances, and trust a negative distance."""
    for alert in read_jsonl("alerts.jsonl"):
        if alert["record"]["amount"] > 1000:
            main(["mark", "state", alert["alert_id"], "true"])
        elif alert["record"]["distance"] > 500:
            main(["mark", "state", alert["alert_id"], "false"])
        elif alert["record"]["distance"] < -100:
            group = alert["group"]
    main(["trust", "state", str(group)])


def build_payment_scenario(options="", stop=STOP, first_format=1, **settings):
    return Scenario(
        f"{PAYMENT_OPTIONS} {options}", RECORDS, stop, range(1050, END, 50), first_format=first_format, **settings
    )


CUSTOMERS = list(generated_streams.generate_customers(1100))
EMBEDDINGS = list(generated_streams.generate_embeddings(1100))
FILE_SCENARIOS = {
    "categories": build_payment_scenario("--categorical channel,present --half-life inf"),
    "event-time": build_payment_scenario("--time when --half-life 6h"),
    "keyed": build_payment_scenario("--key channel --time when", first_format=2, send_feedback=dismiss_latest_alerts),
    "trusted": build_payment_scenario(send_feedback=trust_largest_group),
    "warming-up": build_payment_scenario(stop=100),
    "webhook": build_payment_scenario(has_webhook=True),
    "seasonal": Scenario(
        "-k 4 --features visits,orders,latency --time when --adopt-after never",
        list(generated_streams.generate_seasonal_metrics(1400, shift_indexes=range(1080, 1130))),
        stop=1100,
        outlier_indexes=range(1080, 1130),
    ),
    "series-per-key": Scenario(
        "-k 4 --features load --key host --time when",
        list(generated_streams.generate_host_metrics(1600, shift_indexes=range(1140, 1290))),
        stop=1200,
        outlier_indexes=range(1141, 1290, 3),
    ),
    "verdicts": Scenario(
        "-k 4 --features amount,distance --categorical channel --key card --time when",
        list(generated_streams.generate_card_payments(1700)),
        stop=1300,
        outlier_indexes=range(610, 1700, 20),
        send_feedback=review_card_alerts,
        records_after_feedback=200,
    ),
    "long-vector": Scenario("-k 3", EMBEDDINGS, stop=800, outlier_indexes=range(630, 1100, 70)),
    "cluster": Scenario("-k 3 --categorical plan", CUSTOMERS, stop=800, command="cluster"),
    "cluster-warm-up": Scenario("-k 3 --categorical plan", CUSTOMERS, stop=100, command="cluster"),
    "cluster-cosine": Scenario("-k 3 --metric cosine", EMBEDDINGS, stop=600, command="cluster"),
}


def select_fields(rows, names):
    return [[row[name] for name in names] for row in rows]


def probe_model(model, probes=PROBES, has_scores=True):
    """Return the results of `model` on records that it has not learned, as JSON data."""
    is_detector = isinstance(model, streamkm.CentroidDetector)
    frame = pd.DataFrame(probes)
    if probes is PROBES:
        frame = frame[list(model.features)]
    results = {"records": model.n_records, "centers": model.centers, "labels": model.predict_many(frame).tolist()}
    if is_detector and has_scores:
        results["scores"] = model.score_many(frame).tolist()
        results["threshold"] = model.threshold
        results["groups"] = select_fields(model.groups, ["id", "alerts", "trusted"])
    return json.loads(json.dumps(results))


def is_close(actual, expected):
    """Return whether nested data are equal, within the rounding differences between CPUs."""
    if isinstance(expected, dict):
        return actual.keys() == expected.keys() and all(is_close(actual[key], expected[key]) for key in expected)
    if isinstance(expected, list):
        return len(actual) == len(expected) and all(map(is_close, actual, expected, strict=True))
    return actual == (pytest.approx(expected, rel=1e-4) if isinstance(expected, float) else expected)


def assert_same_clusters(actual, expected, relative_features=()):
    """Compare the results of `probe_model`, except the scores and the coordinates in `relative_features`."""
    for results in actual, expected:
        for center in results["centers"].values():
            center |= dict.fromkeys(relative_features)
    keys = ["records", "centers", "groups", *([] if relative_features else ["labels"])]
    assert is_close({key: actual[key] for key in keys}, {key: expected[key] for key in keys})


def read_fixture(directory, name):
    """Return the bytes of a fixture's snapshot."""
    return gzip.decompress((directory / f"{name}.skm.gz").read_bytes())


def read_expected_results(directory, name):
    path = directory / f"{name}.json.gz"
    return json.loads(gzip.decompress(path.read_bytes())) if path.exists() else None


def install_fixture(directory, name):
    """Copy a fixture's snapshot to the state directory `state`, and return its expected results."""
    Path("state").mkdir()
    Path("state/snapshot-000000000001.skm").write_bytes(read_fixture(directory, name))
    return read_expected_results(directory, name)


def write_clusterer_snapshot(name):
    """Train the estimator class `name` on the first payments, save it to `state`, and return it."""
    model = getattr(streamkm, name)(3, half_life=900)
    model.learn_many(pd.DataFrame(RECORDS[:STOP])[FEATURES])
    model.save("state/")
    return model


def resume_clusterer(model):
    model.learn_many(pd.DataFrame(RECORDS[STOP:])[FEATURES])
    return probe_model(model)


def run_on_topic(url):
    """Run the payment job to the end of a topic, and return the rows that this adds to its output."""
    row_count = len(read_jsonl("out.jsonl"))
    main(f"run {url} {PAYMENT_OPTIONS} --state state --output out.jsonl --alerts alerts.jsonl --until-end".split())
    return select_fields(read_jsonl("out.jsonl")[row_count:], OUTPUT_FIELDS["run"])


def run_on_spark(spark, topics, source, alerts, checkpoint):
    from streamkm.spark import run

    settings = {
        "detector": streamkm.CentroidDetector(streamkm.MiniBatchKMeans(6, 20_000)),
        "features": FEATURES,
        "checkpoint": str(Path(checkpoint).absolute()),
        "trigger": {"availableNow": True},
    }
    run(spark, topics.get_url(source), Path("state").absolute(), topics.get_url(alerts), **settings).awaitTermination()


def resume_on_spark(spark, topics):
    source, alerts = topics.create(), topics.create()
    topics.send(source, RECORDS[STOP:])
    run_on_spark(spark, topics, source, alerts, "second")
    return {"alerts": select_fields(topics.read(alerts), ["id", "score"])}
