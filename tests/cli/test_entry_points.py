"""A record gets the same result from every entry point: the command line, a loaded state and `streamkm.run`."""

import copy
import gzip
import json
import pickle
from datetime import timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from harness import format_csv, format_jsonl, make_payments, read_jsonl, serialize_model
from streamkm_connectors.iterables import FunctionSink

import streamkm
from streamkm import ISODATA, CentroidDetector, InputError, MiniBatchKMeans, load
from streamkm.schema.records import Records

WRITERS = {
    "in.csv": lambda path, records: path.write_text(format_csv(records)),
    "in.jsonl": lambda path, records: path.write_text(format_jsonl(records)),
    "in.csv.gz": lambda path, records: path.write_bytes(gzip.compress(format_csv(records).encode())),
    "in.json": lambda path, records: path.write_text(json.dumps(records)),
}
READERS = {"jsonl": lambda path: pd.read_json(path, lines=True), "csv": pd.read_csv, "parquet": pd.read_parquet}


@pytest.mark.parametrize("sink", [*READERS, "kafka"])
@pytest.mark.parametrize("source", [*WRITERS, "part-*.parquet", "kafka"])
def test_reruns_on_growing_source_write_each_record_once(run_cli, request, source, sink):
    records = make_payments(1500)
    topics = request.getfixturevalue("topics") if "kafka" in (source, sink) else None
    source_topic, sink_topic = (topics.create(), topics.create()) if topics else (None, None)
    source_argument = f"{topics.get_url(source_topic)} --until-end" if source == "kafka" else source
    destination = topics.get_url(sink_topic) if sink == "kafka" else f"out.{sink}"
    for start, stop in (0, 700), (700, 700), (700, 1500), (1500, 1500):
        if source == "kafka":
            topics.send(source_topic, records[start:stop])
        elif source in WRITERS:
            WRITERS[source](Path(source), records[:stop])
        elif start < stop:
            pd.DataFrame(records[start:stop]).to_parquet(f"part-{start:04}.parquet")
        assert (
            f"{stop - start} records scored" in run_cli(f"run {source_argument} --state s --output {destination}").err
        )
    output = pd.DataFrame(topics.read(sink_topic)) if sink == "kafka" else READERS[sink](destination)
    assert output["id"].tolist() == [record["id"] for record in records]


@pytest.fixture
def nested_records(run_cli):
    """Records with a nested and a categorical field, on which the state in s is trained."""
    records = [
        {"id": payment["id"], "amt": payment["amount"], "user": {"age": payment["age"]}, "web": i % 3 == 0}
        for i, payment in enumerate(make_payments(2000))
    ]
    Path("in.jsonl").write_text(format_jsonl(records))
    run_cli("run in.jsonl --state s --categorical web")
    return records


@pytest.fixture(params=["loaded", "unpickled"])
def loaded_detector(nested_records, request):
    return load("s") if request.param == "loaded" else pickle.loads(pickle.dumps(load("s")))


def test_loaded_detector_scores_raw_records_like_run(run_cli, nested_records, loaded_detector):
    records = [
        {"AMT": 99999, "user": {"Age": 3}, "web": True, "note": "text"},
        {"amt": "$1,234.50", "user.age": "7", "web": " TRUE"},
        {"amt": "NA", "user": {"age": 2.5}},
        nested_records[5],
    ]
    Path("new.jsonl").write_text(format_jsonl(records))
    expected = run_cli("run new.jsonl --state s --no-learn --output - --alerts /dev/null").rows
    assert [loaded_detector.score_one(record) for record in records] == [row["score"] for row in expected]
    assert [loaded_detector.predict_one(record) for record in records] == [row["cluster"] for row in expected]
    assert loaded_detector.score_many(pd.DataFrame(records[:1])).tolist() == [expected[0]["score"]]
    assert loaded_detector.explain_one(records[0])[0]["feature"] == "amt"


def test_loaded_detector_raises_on_invalid_record(loaded_detector):
    for record in {}, {"amt": None, "web": None}, {"other": 1}, {"amt": "much"}:
        with pytest.raises(InputError, match=r"any of the features|not a number"):
            loaded_detector.score_one(record)


def test_loaded_detector_learns_raw_records_like_run(run_cli):
    records = [
        {**payment, "when": f"2026-01-01T00:{i // 60:02}:{i % 60:02}"} for i, payment in enumerate(make_payments(3000))
    ]
    Path("in.jsonl").write_text(format_jsonl(records[:1000]))
    run_cli("run in.jsonl --state s --time when --half-life 5m")
    detector = load("s")
    for record in records[1000:1100]:
        detector.learn_one(record)
    detector.learn_many(pd.DataFrame(records[1100:]))
    Path("in.jsonl").write_text(format_jsonl(records))
    run_cli("run in.jsonl --state s")
    assert detector.centers == load("s").centers


@pytest.mark.parametrize("options", ["", "--half-life 6h"])
def test_run_resumes_event_time_half_life_of_python_detector(run_cli, rng, options):
    frame = pd.DataFrame(
        {"when": pd.date_range("2026-01-01", periods=8192, freq="min"), "x": rng.normal(np.linspace(0, 2, 8192))}
    )
    # Only the run scores `x` as a series. At this alert rate nothing alerts, so both learn the same records.
    detector = CentroidDetector(MiniBatchKMeans(1, timedelta(hours=6)), alert_rate=1e-9)
    detector.learn_many(frame[["x"]][:2000], t=frame["when"][:2000])
    detector.save("s/")
    frame[2000:].to_csv("in.csv", index=False)
    assert "needs --time" in run_cli("run in.csv --state s", status=2).err
    run_cli(f"run in.csv --state s --time when {options}")
    detector.learn_many(frame[["x"]][2000:], t=frame["when"][2000:])
    assert load("s").centers[0]["x"] == pytest.approx(detector.centers[0]["x"], abs=1e-3)


@pytest.mark.parametrize("values", [[True, False], [7, 8], [7.0, 8.0]])
@pytest.mark.parametrize("csv_type", [str, float])
def test_category_is_independent_of_value_type(run_cli, rng, values, csv_type):
    frame = pd.DataFrame({"kind": rng.choice(values, 4000), "x": rng.normal(size=4000)})
    detector = CentroidDetector(categorical=["kind"])
    detector.learn_many(frame[:3000])
    detector.save("s/")
    frame[3000:].astype({} if isinstance(values[0], bool) else {"kind": csv_type}).to_csv("in.csv", index=False)
    assert len(run_cli("run in.csv --state s").rows) < 20


def test_id_type_follows_current_source(run_cli):
    records = [{**payment, "id": i} for i, payment in enumerate(make_payments(1000, outlier_indices=[900]))]
    Path("history.csv").write_text(format_csv(records[:800]))
    Path("in.jsonl").write_text(format_jsonl(records[800:]))
    run_cli("fit history.csv --state s")
    assert 900 in [alert["id"] for alert in run_cli("run in.jsonl --state s --output o.jsonl").rows]
    assert read_jsonl("o.jsonl")[0]["id"] == 800


def test_refit_keeps_omitted_settings(run_cli):
    frame = pd.DataFrame(make_payments(1000)).drop(columns="id")
    frame.to_csv("in.csv", index=False)
    detector = CentroidDetector(ISODATA(4, 900, auto_reseed=False, max_spread=2.5), alert_rate=0.02)
    detector.learn_many(frame)
    detector.save("s/")
    run_cli("fit in.csv --state s -k 5")
    assert load("s").clusterer._get_params() == detector.clusterer._get_params() | {"n_clusters": 5}
    assert load("s").alert_rate == 0.02


def test_assigned_alert_rate_takes_effect(rng):
    rows = rng.normal(size=(20_000, 3))
    detector = CentroidDetector()
    detector.learn_many(rows[:10_000])
    detector.alert_rate = 0.1
    assert detector.classify(detector.score_many(rows[10_000:])).mean() == pytest.approx(0.1, abs=0.02)


@pytest.fixture
def trained_detector(rng):
    detector = CentroidDetector()
    detector.learn_many(rng.normal(size=(1000, 2)))
    return detector


def test_assigning_invalid_alert_rate_raises(trained_detector):
    with pytest.raises(InputError, match="alert_rate"):
        trained_detector.alert_rate = 2


def test_assigning_immutable_parameter_raises(trained_detector):
    for model, name in (trained_detector, "seed"), (MiniBatchKMeans(), "half_life"), (ISODATA(), "min_size"):
        with pytest.raises(AttributeError):
            setattr(model, name, 3)


class SubclassWithoutInit(CentroidDetector):
    pass


class SubclassWithInit(MiniBatchKMeans):
    def __init__(self, name):
        super().__init__(3)
        self.name = name


@pytest.mark.parametrize(
    ("model", "expected_class"),
    [(SubclassWithoutInit(), SubclassWithoutInit), (SubclassWithInit("mine"), MiniBatchKMeans)],
)
def test_load_restores_subclass_only_without_custom_init(rng, tmp_path, model, expected_class):
    model.learn_many(rng.normal(size=(600, 2)))
    model.save(tmp_path / "model")
    restored = load(tmp_path / "model")
    assert (type(restored), restored.centers) == (expected_class, model.centers)


@pytest.mark.parametrize("model", [SubclassWithoutInit(), SubclassWithInit("mine")])
def test_pickle_preserves_subclass(rng, model):
    model.learn_many(rng.normal(size=(600, 2)))
    restored = pickle.loads(pickle.dumps(model))
    assert (type(restored), getattr(restored, "name", None)) == (type(model), getattr(model, "name", None))


def test_read_only_methods_do_not_modify_detector():
    records = [
        {name: payment[name] for name in ("amount", "age")}
        for payment in make_payments(2500, outlier_indices=range(2100, 2500, 9))
    ]
    detector = CentroidDetector()
    for record in records:
        detector.learn_one(record)
    expected = pickle.dumps(detector._model)
    detector.score_one(records[2100]), detector.explain_one(records[2100]), detector.centers, serialize_model(detector)
    assert detector.groups[0]["alerts"] == 45
    assert pickle.dumps(detector._model) == expected


def test_model_of_score_batch_is_unchanged_by_later_learning(rng, trained_detector: CentroidDetector):
    queries = Records(rng.normal(0, 3, (50, 2)))
    batch = trained_detector._model.score_batch(queries)
    model = batch.segments[0].model
    expected = copy.deepcopy((batch.scores, batch.clusters, *model.assign(queries.raw)))
    trained_detector.learn_many(rng.normal(30, 5, (20_000, 2)))
    np.testing.assert_array_equal((batch.scores, batch.clusters, *model.assign(queries.raw)), expected)


def test_later_sink_is_finished_after_an_earlier_one_fails():
    finished = []

    class FailingSink(FunctionSink):
        def finish(self):
            finished.append(self)
            raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        streamkm.run(({"amount": i % 7} for i in range(100)), alerts=FailingSink(id), output=FailingSink(id))
    assert len(finished) == 2


def test_python_run_matches_command_line(run_cli):
    records = [*make_payments(3000, outlier_indices=[100, 2500]), {"id": "bad", "amount": "much"}]
    Path("in.jsonl").write_text(format_jsonl(records))
    expected_alerts = run_cli("run in.jsonl --state s --output o.jsonl").rows
    alerts, output, rejects = [], [], []
    for chunk in records[:1000], records[1000:]:
        detector = streamkm.run(
            iter(chunk), alerts=alerts.append, output=output.append, rejects=rejects.append, state="p"
        )
    assert output == read_jsonl("o.jsonl")
    assert [alert["reasons"] for alert in alerts] == [alert["reasons"] for alert in expected_alerts]
    assert [reject["reason"] for reject in rejects] == ["'amount' is 'much', which is not a number"]
    assert detector.centers == load("s").centers == load("p").centers


def test_custom_connectors_resume_from_snapshot(tmp_path):
    class ListSource(streamkm.Source):
        live = False

        def __init__(self, records):
            self.records = records

        def resume(self, positions):
            self.offset = positions.get("list", 0)

        def read(self, limit):
            chunk = self.records[self.offset : self.offset + limit]
            self.offset += len(chunk)
            self.exhausted = self.offset == len(self.records)
            return streamkm.batch_of(chunk, "row", self.offset - len(chunk))

        def position(self):
            return {"list": self.offset}

    class CountingSink(streamkm.Sink):
        def resume(self, saved):
            self.row_count = saved or 0

        def write(self, rows):
            self.row_count += len(rows)

        def flush(self):
            return self.row_count

    for record_count in 700, 1500:
        sink = CountingSink()
        source = ListSource(make_payments(record_count))
        detector = streamkm.run(source, CentroidDetector(ISODATA(3)), output=sink, state=tmp_path)
        assert (sink.row_count, detector.n_records, type(detector.clusterer)) == (record_count, record_count, ISODATA)


def test_records_before_iterator_exception_are_scored():
    def generate_records():
        yield from make_payments(100)
        raise KeyError("mine")

    output = []
    with pytest.raises(KeyError, match="mine"):
        streamkm.run(generate_records(), output=output.append)
    assert len(output) == 100
