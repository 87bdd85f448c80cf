"""`streamkm cluster`, and vector fields on the command line."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from harness import format_jsonl, read_jsonl
from sklearn.metrics import adjusted_rand_score

import streamkm
from streamkm.pipeline.commit_steps import CommitStep

SEGMENT_SHARES = [0.45, 0.32, 0.2, 0.03]


@pytest.fixture
def segment_labels(run_cli, rng):
    """The true segment of each of the 6,000 customer records that the fixture writes to in.csv."""
    labels = rng.choice(4, 6000, p=SEGMENT_SHARES)
    rows = np.array([[25, 30], [45, 120], [65, 50], [50, 2000]])[labels] * rng.normal(1, 0.03, (6000, 2))
    frame = pd.DataFrame(rows.round(2), columns=["age", "basket"]).assign(secret="s3cret")
    frame.assign(customer=[f"c{i % 500}" for i in range(6000)]).to_csv("in.csv", index=False)
    return labels


@pytest.fixture(params=["-k 4", "-k 4 --algorithm sgd", "-k auto"])
def segmentation(run_cli, segment_labels, request):
    """The output rows of `cluster` on in.csv, and the clusters that `inspect` shows, largest first."""
    rows = run_cli(f"cluster in.csv {request.param} --state s --key customer --exclude secret --with-record").rows
    clusters = json.loads(run_cli("inspect s --json").out)["clusters"]
    return rows, sorted(clusters, key=lambda cluster: -cluster["share"])


@pytest.fixture
def embeddings(rng):
    """Records with a 48-dimensional vector field, and the true cluster of each."""
    labels = rng.integers(4, size=1500)
    vectors = rng.normal(size=(4, 48))[labels] + rng.normal(0, 0.3, (1500, 48))
    return [{"id": f"m{i}", "text": vector} for i, vector in enumerate(vectors.round(3).tolist())], labels


@pytest.fixture
def cosine_rows(run_cli, embeddings, rng):
    """The output rows of a cosine clustering of in.jsonl, whose vectors have random norms. The last two are invalid."""
    records = [record | {"text": (rng.lognormal() * np.array(record["text"])).tolist()} for record in embeddings[0]]
    records += [{"id": "short", "text": [1.0]}, {"id": "zero", "text": [0.0] * 48}]
    Path("in.jsonl").write_text(format_jsonl(records))
    pd.DataFrame(records).to_parquet("in.parquet")
    return run_cli("cluster in.jsonl -k 4 --metric cosine --state s --rejects r.jsonl").rows


@pytest.fixture
def records_with_outlier(run_cli, embeddings, rng):
    """The embedding records, written to in.jsonl, with a random vector in record m1400."""
    records = embeddings[0]
    records[1400]["text"] = rng.normal(size=48).tolist()
    Path("in.jsonl").write_text(format_jsonl(records))
    return records


def test_cluster_recovers_segments(segmentation, segment_labels):
    rows, _ = segmentation
    assert adjusted_rand_score(segment_labels[3000:], [row["cluster"] for row in rows[3000:]]) > 0.99


def test_inspect_describes_small_segment(segmentation):
    _, clusters = segmentation
    assert [cluster["share"] for cluster in clusters] == pytest.approx(SEGMENT_SHARES, abs=0.02)
    baskets = [float(record["basket"]) for record in clusters[3]["typical_records"]]
    assert baskets == pytest.approx([2000] * 3, rel=0.05)


def test_output_row_contains_redacted_record(segmentation):
    rows, clusters = segmentation
    assert rows[7]["key"] == rows[7]["record"]["customer"] == "c7"
    assert "s3cret" not in json.dumps([rows, clusters])


def test_fit_estimates_segment_count(run_cli, segment_labels):
    assert "fitted 4 clusters" in run_cli("fit in.csv -k auto --state s").err


def test_output_is_identical_after_crash(run_cli, spawn_cli, segment_labels):
    expected = run_cli("cluster in.csv -k auto").rows
    command = "cluster in.csv -k auto --state s --output o.jsonl --snapshot-every 1000"
    assert spawn_cli(command, crash=(CommitStep.SNAPSHOT_WRITTEN, 3)).wait() != 0
    run_cli(command)
    assert read_jsonl("o.jsonl") == expected


def test_run_refuses_cluster_snapshot(run_cli, segment_labels):
    run_cli("cluster in.csv -k auto --state s --output o.jsonl")
    assert "streamkm cluster" in run_cli("run in.csv --state s", status=2).err


def test_cosine_metric_ignores_vector_norms(cosine_rows, embeddings):
    assert adjusted_rand_score(embeddings[1][600:], [row["cluster"] for row in cosine_rows[600:]]) == 1


def test_parquet_vectors_give_same_output_as_json(run_cli, cosine_rows):
    assert run_cli("cluster in.parquet -k 4 --metric cosine --state p --rejects p.jsonl").rows == cosine_rows


def test_invalid_vectors_are_rejected_with_reason(run_cli, cosine_rows):
    run_cli("cluster in.parquet -k 4 --metric cosine --rejects p.jsonl")
    short_reason, zero_reason = (row["reason"] for row in read_jsonl("p.jsonl"))
    assert "48 were expected" in short_reason
    assert "zero vector" in zero_reason


def test_report_shows_ids_of_typical_vector_records(run_cli, cosine_rows):
    run_cli("report s -o page.html")
    assert "id m" in Path("page.html").read_text()


def test_vector_alert_names_nearest_typical_record(run_cli, records_with_outlier):
    alert = next(row for row in run_cli("run in.jsonl").rows if row["id"] == "m1400")
    assert alert["reasons"][0]["feature"] == "text"
    assert alert["reasons"][0]["nearest"] in alert["text"]


def test_vector_alerts_are_identical_after_restart(run_cli, records_with_outlier):
    expected = run_cli("run in.jsonl").rows
    assert expected
    alerts = []
    for records in records_with_outlier[:777], records_with_outlier:
        Path("in.jsonl").write_text(format_jsonl(records))
        alerts += run_cli("run in.jsonl --state s").rows
    assert alerts == expected


def test_output_rows_contain_kafka_message_keys(run_cli, topics, embeddings):
    source_topic = topics.create()
    topics.send(source_topic, embeddings[0][:100], keyed=True)
    rows = run_cli(f"cluster {topics.get_url(source_topic)} -k 4 --until-end").rows
    assert {row["id"]: row["key"] for row in rows} == {f"m{i}": str(i) for i in range(100)}


def test_loaded_cluster_job_continues_as_a_resumed_run(run_cli, rng):
    records = [{"x": x, "y": y} for x, y in (rng.normal(size=(3000, 2)) + 8 * rng.integers(3, size=(3000, 1))).tolist()]
    Path("in.jsonl").write_text(format_jsonl(records[:2000]))
    run_cli("cluster in.jsonl -k 3 --state state --output out.jsonl")
    model = streamkm.load("state")
    for record in records[2000:]:
        model.learn_one(record)
    Path("in.jsonl").write_text(format_jsonl(records))
    run_cli("cluster in.jsonl --state state --output out.jsonl")
    resumed = streamkm.load("state")
    assert (model.n_records, model.centers) == (3000, resumed.centers)
    assert model.predict_one(records[-1]) == read_jsonl("out.jsonl")[-1]["cluster"]
