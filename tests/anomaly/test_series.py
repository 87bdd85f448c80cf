"""Time series: which patterns are normal, which alert, and which incidents they open."""

from datetime import timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from harness import format_jsonl, make_payments, read_jsonl, serialize_model, wait_until
from replay import INTERVAL_SECONDS, RECORDS_PER_DAY, START_TIME, Replay, make_noise
from scipy.signal import lfilter

from streamkm import CentroidDetector, load

RECORD_COUNT = 35 * RECORDS_PER_DAY
INDICES = np.arange(RECORD_COUNT)
HOURS = INDICES % RECORDS_PER_DAY / 12
DAILY_PROFILE = np.clip(np.sin((HOURS - 6) / 16 * np.pi), 0, None)
IS_WEEKEND = INDICES // RECORDS_PER_DAY % 7 >= 5
NOISE = make_noise(RECORD_COUNT)

#: Series without anomalies, each with the height of a spike that must be detected in it, or None.
NORMAL_SERIES = {
    "trend": (NOISE + INDICES / 50, 15),
    "random walk": (NOISE.cumsum(), 15),
    "autoregressive": (lfilter([1], [1, -0.95], NOISE), 15),
    "counter": (np.random.default_rng(0).poisson(300, RECORD_COUNT).cumsum(), None),
    "counter with resets": (np.random.default_rng(0).poisson(30, RECORD_COUNT).cumsum() % 20_000, None),
    "hour of day": (HOURS // 1, None),
    "mostly zero": (np.random.default_rng(0).poisson(0.03, RECORD_COUNT), 30),
    "nightly job": (20 + 3 * NOISE + 60 * ((HOURS >= 2) & (HOURS < 2.5)), 200),
    "daily": (100 + 400 * DAILY_PROFILE + 5 * NOISE, -90),
    "weekly": (100 + 400 * DAILY_PROFILE * np.where(IS_WEEKEND, 0.3, 1) + 5 * NOISE, 150),
}
SPIKE_INDEX = RECORD_COUNT - 100
#: By this record, the weekly profile has been observed three times.
STEADY_STATE_START = 21 * RECORDS_PER_DAY


@pytest.fixture(scope="module")
def normal_series_replays():
    replays = {}
    for name, (values, spike_height) in NORMAL_SERIES.items():
        values = values.astype(float)
        values[SPIKE_INDEX] += spike_height or 0
        replays[name] = Replay(values)
    return replays


@pytest.mark.parametrize("name", NORMAL_SERIES)
def test_normal_series_stays_within_twice_the_alert_rate(normal_series_replays, name):
    replay = normal_series_replays[name]
    assert replay.is_alert[STEADY_STATE_START:SPIKE_INDEX].mean() <= 2 * replay.detector.alert_rate


@pytest.mark.parametrize("name", NORMAL_SERIES)
def test_normal_series_opens_at_most_one_incident_per_2000_records(normal_series_replays, name):
    openings = normal_series_replays[name].get_openings(start=STEADY_STATE_START)
    assert sum(row["id"] != SPIKE_INDEX for row in openings) <= (RECORD_COUNT - STEADY_STATE_START) / 2000


@pytest.mark.parametrize("name", [name for name, (_, spike_height) in NORMAL_SERIES.items() if spike_height])
def test_spike_in_normal_series_alerts(normal_series_replays, name):
    assert normal_series_replays[name].is_alert[SPIKE_INDEX]


def test_random_walk_is_not_drift():
    events = Replay(make_noise(20_000).cumsum(), times=None).detector.events
    assert [event for event in events if event["type"] == "drift"] == []


@pytest.mark.parametrize(
    ("name", "day", "level", "baseline_type"), [("daily", 30, 100, "hour"), ("weekly", 33, 500, "weekday")]
)
def test_seasonal_anomaly_is_reported_against_its_profile(name, day, level, baseline_type):
    values = NORMAL_SERIES[name][0].copy()
    anomaly_indices = np.arange(12) + day * RECORDS_PER_DAY + 14 * 12
    values[anomaly_indices] = level + 5 * make_noise(12)
    replay = Replay(values)
    assert replay.is_alert[anomaly_indices[0]]
    assert replay.is_alert[anomaly_indices[6:]].all()
    assert replay.alerts[anomaly_indices[-1]]["reasons"][0]["against"] == baseline_type
    assert len([row for row in replay.get_openings() if row["id"] in anomaly_indices]) == 1


@pytest.fixture(scope="module", params=[True, None], ids=["timed", "untimed"])
def level_shift_replay(request):
    """`cpu` is higher from record 2,000 to 4,000, and `disk` has a spike at record 2,600."""
    cpu = 14 + 0.3 * make_noise(6000)
    cpu[2000:4000] += 3
    disk = make_noise(6000, seed=1)
    disk[2600] = 12
    return Replay({"cpu": cpu, "disk": disk}, times=request.param)


def test_level_shift_is_one_incident(level_shift_replay):
    (first,) = (row for row in level_shift_replay.get_openings("shift") if row["id"] < 4000)
    *_, last = (row for row in level_shift_replay.incidents if row["incident_id"] == first["incident_id"])
    assert (first["id"], last["state"]) == (2000, "closed")
    assert last["id"] <= (4050 if level_shift_replay.detector.time is None else 2050)
    reason = last["reasons"][0]
    assert (reason["feature"], round(reason["before"])) == ("cpu", 14)
    assert reason["after"] == pytest.approx(17, abs=1)


def test_level_shift_does_not_mask_another_feature(level_shift_replay):
    assert level_shift_replay.is_alert[2600]


def test_return_to_the_previous_level_causes_few_alerts(request, level_shift_replay):
    if level_shift_replay.detector.time is not None:
        request.applymarker(pytest.mark.xfail(strict=True, reason="after a rebaseline, the return is a new shift"))
    assert level_shift_replay.is_alert[4000:4200].sum() <= 5


@pytest.mark.parametrize(("adopt_after", "alert_count"), [(None, 2000), (timedelta(hours=10), 120), (300, 300)])
def test_level_shift_alerts_until_adopt_after(adopt_after, alert_count):
    values = make_noise(4000)
    values[2000:] += 20
    assert Replay(values, adopt_after=adopt_after).is_alert[2000:].sum() == pytest.approx(alert_count, abs=25)


def test_slowly_ramping_attack_does_not_desensitize_the_detector(rng):
    rows = rng.normal(size=(30_000, 3))
    ramp_indices = np.flatnonzero(rng.random(len(rows)) < 0.01)
    ramp_indices = ramp_indices[ramp_indices > 5000]
    rows[ramp_indices, 0] += (ramp_indices - 5000) / 1000
    outlier_indices = np.arange(20_000, 30_000, 500)
    rows[outlier_indices, 1] = 10
    replay = Replay(rows, times=None)
    assert replay.is_alert[outlier_indices].all()
    assert replay.is_alert[ramp_indices[-50:]].all()
    assert replay.output["threshold"].iloc[-1] < 1.3 * replay.output["threshold"][4999]


@pytest.mark.parametrize(
    ("attack_share", "is_timed", "attack_length"), [(0.2, True, 12_000), (0.2, False, 12_000), (0.45, False, 4000)]
)
def test_large_attack_mixed_with_normal_traffic_is_not_a_level_shift(rng, attack_share, is_timed, attack_length):
    rows = rng.normal(size=(3000 + attack_length, 3))
    is_attack = (rng.random(len(rows)) < attack_share) & (np.arange(len(rows)) > 3000)
    rows[is_attack, 0] += 30
    replay = Replay(rows, times=START_TIME + 10 * np.arange(len(rows)) if is_timed else None)
    assert replay.is_alert[is_attack].all()
    assert replay.is_alert[~is_attack].mean() < 0.0125


OUTLIER_INDICES = np.arange(5000, 20_000, 500)


@pytest.fixture(scope="module", params=[10, 1000], ids="{} deviations".format)
def initial_outlier_cluster(request):
    """A replay in which 2% of the records form a remote cluster from the start, and the mask of those records."""
    rng = np.random.default_rng(1)
    rows = rng.normal(size=(20_000, 3))
    is_member = rng.random(len(rows)) < 0.02
    rows[is_member, 0] += request.param
    rows[OUTLIER_INDICES] = 0, 6, 0
    is_member[OUTLIER_INDICES] = False
    return Replay(rows, times=None), is_member


def test_initial_outlier_cluster_ranks_high(initial_outlier_cluster):
    replay, is_member = initial_outlier_cluster
    assert replay.output["score"].rank(pct=True)[is_member].median() > 0.95


def test_initial_outlier_cluster_opens_at_most_one_incident(initial_outlier_cluster):
    replay, _ = initial_outlier_cluster
    assert len([row for row in replay.get_openings() if row["reasons"][0]["value"] > 7]) <= 1


def test_initial_outlier_cluster_does_not_mask_other_outliers(initial_outlier_cluster):
    replay, is_member = initial_outlier_cluster
    assert replay.is_alert[is_member].sum() < replay.is_alert.sum() / 2
    assert replay.is_alert[OUTLIER_INDICES].all()


def test_stuck_incident_lasts_until_the_value_changes():
    values = 20 + make_noise(2000)
    values[1000:1200] = 20.25
    opening, closing = Replay(values).get_incident_rows("stuck")
    assert (opening["state"], closing["state"], closing["id"]) == ("open", "closed", 1200)
    assert 1000 < opening["id"] < 1050
    assert "x is stuck at 20.25" in opening["text"]


def test_silence_is_detected_by_event_time():
    indices = np.arange(2000)
    times = START_TIME + 60 * indices + 6 * 3600 * (indices >= 1500)
    opening, closing = Replay(make_noise(2000), times).get_incident_rows("silence")
    assert (opening["state"], closing["state"], opening["id"]) == ("open", "closed", 1500)
    assert "no records for 6" in opening["text"]


def test_silence_of_a_live_source_is_detected_by_wall_clock(run_cli, spawn_cli):
    records = [record | {"at": START_TIME + i / 2} for i, record in enumerate(make_payments(601))]
    Path("in.jsonl").write_text(format_jsonl(records[:600]))
    spawn_cli("run in.jsonl --follow --time at --incidents i.jsonl")

    def read_silence_states():
        return [row["state"] for row in read_jsonl("i.jsonl") if row["kind"] == "silence"]

    wait_until(lambda: read_silence_states() == ["open"])
    with open("in.jsonl", "a") as file:
        file.write(format_jsonl(records[600:]))
    wait_until(lambda: read_silence_states() == ["open", "closed"])


@pytest.mark.parametrize("times", [True, None], ids=["timed", "untimed"])
@pytest.mark.parametrize(
    ("options", "expected_alerts"),
    [
        ({}, [True, True, True]),
        ({"direction": {"x": "up"}}, [True, False, True]),
        ({"direction": {"x": "down"}}, [False, True, False]),
        ({"min_change": {"x": 30}}, [False, False, True]),
    ],
)
def test_feature_rules_filter_alerts(times, options, expected_alerts):
    values = 100 + make_noise(2000)
    values[[1200, 1500, 1800]] = 115, 85, 160
    assert Replay(values, times, **options).is_alert[[1200, 1500, 1800]].tolist() == expected_alerts


def test_tiny_change_in_a_constant_feature_does_not_alert():
    values = np.full(1000, 2.0)
    values[[700, 900]] = 2.001, 3
    assert np.flatnonzero(Replay(values, times=None).is_alert).tolist() == [900]


def test_live_source_gets_provisional_results_during_warm_up(run_cli, spawn_cli):
    Path("in.jsonl").write_text(format_jsonl(make_payments(40, outlier_indices=[38])))
    spawn_cli("run in.jsonl --follow --output o.jsonl")
    wait_until(lambda: len(read_jsonl("o.jsonl")) == 40)
    assert {row["ready"] for row in read_jsonl("o.jsonl")} == {False}
    assert read_jsonl("o.jsonl")[38]["anomaly"]


def test_rows_are_ready_after_warm_up():
    is_ready = Replay(make_noise(600)).output["ready"]
    assert is_ready.tolist() == [False] * 512 + [True] * (600 - 512)


def test_single_date_field_becomes_the_event_time(run_cli):
    times = pd.to_datetime(START_TIME + 60 * np.arange(900) + 86_400 * (np.arange(900) >= 700), unit="s")
    pd.DataFrame({"when": times, "x": make_noise(900)}).to_csv("in.csv", index=False)
    log = run_cli("run in.csv --incidents i.jsonl").err
    assert any("when" in line and "event time" in line for line in log.splitlines())
    assert "silence" in {row["kind"] for row in read_jsonl("i.jsonl")}


@pytest.mark.parametrize("time_field", ["t", None])
def test_series_results_are_independent_of_batching(time_field, tmp_path):
    frame = pd.DataFrame(
        {"x": NORMAL_SERIES["daily"][0][:4000], "y": make_noise(4000, seed=1), "z": make_noise(4000, seed=2).cumsum()}
    )
    frame.loc[2500:, "y"] += 9
    if time_field:
        frame["t"] = START_TIME + INTERVAL_SECONDS * np.arange(4000.0)
    original_frame = frame.copy()
    single_batch = CentroidDetector(time=time_field)
    single_batch.learn_many(frame)
    chunked = CentroidDetector(time=time_field)
    chunked.learn_many(frame[:777])
    for record in frame[777:2510].to_dict("records"):
        chunked.score_one(record)
        chunked.learn_one(record)
    chunked.save(tmp_path / "model.skm")
    chunked = load(tmp_path / "model.skm")
    chunked.learn_many(frame[2510:])
    assert "shift" in {row["kind"] for row in single_batch.incidents}
    assert chunked.incidents == single_batch.incidents
    assert serialize_model(chunked) == serialize_model(single_batch)
    pd.testing.assert_frame_equal(frame, original_frame)


def test_input_array_is_not_modified():
    rows = np.column_stack([make_noise(3000).cumsum(), make_noise(3000, seed=1)])
    original_rows = rows.copy()
    detector = CentroidDetector()
    detector.learn_many(rows)
    detector.score_many(rows)
    assert np.array_equal(rows, original_rows)
