"""Keyed streams, in which each record is scored against the history of its card, host or meter."""

import pickle
import re

import numpy as np
import pandas as pd
import pytest
from harness import make_card_payments, run_detector, serialize_model

from streamkm import CentroidDetector, InputError


def make_card_detector(**options):
    return CentroidDetector(key="card", time="time", **options)


def inject_theft(frame, card=4420, start=15_000):
    """Give `card` four payments within two hours, of an amount that is common on other cards. Return their indices."""
    indices = start + 30 * np.arange(4)
    frame.loc[indices, ["card", "amount", "zip"]] = card, 150.0, frame["zip"][frame["card"] == card].iloc[0]
    return indices


@pytest.fixture(scope="module")
def theft_run():
    """Payments with a theft, the indices of the theft, and the output, alerts and incidents of a keyed run."""
    frame = make_card_payments(20_000)
    theft_indices = inject_theft(frame)
    return frame, theft_indices, *run_detector(frame, make_card_detector())


def test_theft_is_detected_only_with_a_key(theft_run):
    frame, theft_indices, output, _, _ = theft_run
    assert output["anomaly"][theft_indices].all()
    assert output["anomaly"][4000:].mean() < 0.008
    unkeyed_output = run_detector(frame.drop(columns=["card", "zip"]), CentroidDetector())[0]
    assert not unkeyed_output["anomaly"][theft_indices].any()


def test_theft_is_explained_against_its_key(theft_run):
    _, theft_indices, _, alerts, _ = theft_run
    alert = next(alert for alert in alerts if alert["id"] == theft_indices[-1])
    assert re.fullmatch(r"amount 150 on key 4420, usually 1\d\.\d+;.* 4 alerts in \d+ (min|h)", alert["text"])
    assert (alert["key"], alert["reasons"][0]["against"]) == ("4420", "key")


def test_theft_is_one_case(theft_run):
    _, theft_indices, _, alerts, incidents = theft_run
    (case_id,) = {alert["incident_id"] for alert in alerts if alert["id"] in theft_indices}
    states = [(row["state"], row["key"], row["alerts"]) for row in incidents if row["incident_id"] == case_id]
    assert states[:2] == [("open", "4420", 1), ("update", "4420", 4)]
    assert states[-1][0] == "closed"
    assert all(alert["incident_id"] for alert in alerts)


def test_field_that_is_constant_per_key_does_not_alert():
    frame = make_card_payments(12_000)
    has_extreme_zip = frame["zip"] > frame["zip"].quantile(0.97)
    output, alerts, _ = run_detector(frame, make_card_detector())
    assert output["anomaly"][has_extreme_zip][50:].mean() < 0.02
    assert not [alert for alert in alerts if alert["id"] > 500 and alert["reasons"][0]["feature"] == "zip"]


@pytest.fixture(scope="module")
def card_detector():
    detector = make_card_detector()
    detector.learn_many(make_card_payments(10_000).drop(columns="zip"))
    return detector


@pytest.mark.parametrize("key_fields", [{"card": "new"}, {"card": None}, {}], ids=["new", "null", "absent"])
def test_record_without_key_history_is_scored_against_all_keys(card_detector, key_fields):
    assert not card_detector.classify(card_detector.score_one({"amount": 60, **key_fields}))
    assert card_detector.classify(card_detector.score_one({"amount": 5000, **key_fields}))


def test_keyed_detector_rejects_arrays(card_detector):
    with pytest.raises(InputError, match="not arrays"):
        card_detector.score_many(np.ones((2, 1)))


def test_category_or_hour_unseen_for_a_key_raises_the_score(rng):
    frame = make_card_payments(20_000, card_count=50).drop(columns="zip")
    frame["shop"] = np.where(frame["card"] % 2, "food", rng.choice(["fuel", "web"], len(frame)))
    frame = frame[(frame["time"] % 86_400 < 43_200) == (frame["card"] % 3 == 0)]
    detector = make_card_detector(categorical=["shop"])
    detector.learn_many(frame)
    midnight = (frame["time"].max() // 86_400 + 1) * 86_400
    normal_record = {"card": 4425, "amount": 57.0, "shop": "food", "time": midnight + 6 * 3600}
    assert detector.score_one(normal_record) < detector.threshold / 2
    for change, expected_reason in (
        ({"shop": "web"}, {"feature": "shop", "value": "web", "expected": "food"}),
        ({"time": midnight + 18 * 3600}, {"feature": "hour", "value": 18}),
    ):
        assert detector.score_one(normal_record | change) > detector.score_one(normal_record) + 2
        assert expected_reason.items() <= detector.explain_one(normal_record | change)[0].items()


def make_host_metrics(rng, host_count=12, minute_count=1500):
    """Return one AR(1) reading per host and minute. The hosts' means span five orders of magnitude."""
    means = np.geomspace(1, 1e5, host_count)
    noise = rng.normal(size=(minute_count, host_count))
    for minute in range(1, minute_count):
        noise[minute] += 0.8 * noise[minute - 1]
    return pd.DataFrame(
        {
            "host": np.tile([f"h{index}" for index in range(host_count)], minute_count),
            "time": 1.7e9 + 60 * np.arange(minute_count).repeat(host_count),
            "load": (means * (1 + noise / 50)).ravel(),
        }
    )


def test_incidents_are_tracked_per_host(rng):
    frame = make_host_metrics(rng)
    minutes = (frame["time"] - 1.7e9) / 60
    frame.loc[(frame["host"] == "h1") & (minutes >= 900), "load"] *= 1.6
    frame.loc[(frame["host"] == "h7") & (minutes >= 1000), "load"] = frame["load"][frame["host"] == "h7"].iloc[999]
    frame = frame[(frame["host"] != "h4") | ~minutes.between(1100, 1300)]
    output, _, incidents = run_detector(frame, CentroidDetector(key="host", time="time"))
    final_states = {row["incident_id"]: (row["key"], row["kind"], row["state"]) for row in incidents}
    expected = {("h1", "shift", "closed"), ("h7", "stuck", "open"), ("h4", "silence", "closed")}
    assert sorted(final for final in final_states.values() if final[1] != "outliers") == sorted(expected)
    assert len(final_states) < 3 * frame["host"].nunique()
    opening = next(row for row in incidents if row["kind"] == "silence")
    assert frame["time"].iloc[opening["id"]] < 1.7e9 + 60 * 1120
    assert opening["text"].startswith("no records on key h4 for")
    assert output["anomaly"][(frame["host"] != "h1").to_numpy()][3000:].mean() < 0.012


def test_shift_on_all_keys_does_not_open_a_case_per_key():
    frame = make_card_payments(16_000, card_count=2000).drop(columns="zip")
    frame.loc[12_000:, "amount"] *= 100
    incidents = run_detector(frame, make_card_detector())[2]
    openings = [row for row in incidents if row["state"] == "open" and row["id"] >= 12_000]
    assert len(openings) < 300
    assert any(row["key"] is None for row in openings)


@pytest.mark.parametrize("stream", ["cards", "hosts"])
def test_keyed_results_are_independent_of_batching(rng, stream):
    if stream == "cards":
        frame, key_memory = make_card_payments(5000, card_count=900), 150_000
    else:
        frame, key_memory = make_host_metrics(rng, minute_count=400).rename(columns={"host": "card"}), 10**7
    frame.iloc[3000:3600:12, 2] *= 9
    single_batch, per_record, chunked = (make_card_detector(key_memory=key_memory) for _ in range(3))
    single_batch.learn_many(frame)
    for i, record in enumerate(frame.to_dict("records")):
        if i % 97 == 0:
            assert per_record.score_one(record) == pytest.approx(per_record.score_many(frame[i : i + 1]).iloc[0])
        per_record.learn_one(record)
    for start in range(0, len(frame), 700):
        chunked.learn_many(frame[start : start + 700])
        chunked = pickle.loads(pickle.dumps(chunked))
    assert single_batch.incidents == per_record.incidents == chunked.incidents != []
    assert serialize_model(single_batch) == serialize_model(per_record) == serialize_model(chunked)
