"""Event time: silences, disordered timestamps, time zones, and events that many keys share."""

import numpy as np
import pandas as pd
import pytest
from replay import INTERVAL_SECONDS, RECORDS_PER_DAY, START_TIME, Replay, make_noise

import streamkm

HOUR_SECONDS = 3600
HOST_COUNT = 30
STEP_COUNT = 800


def make_fleet():
    """Return the columns and the times of `HOST_COUNT` hosts that each report once in every interval."""
    steps, hosts = np.divmod(np.arange(HOST_COUNT * STEP_COUNT), HOST_COUNT)
    frame = pd.DataFrame({"host": [f"host{index}" for index in hosts], "load": 20.0 + hosts + make_noise(len(hosts))})
    return frame.assign(t=START_TIME + INTERVAL_SECONDS * steps + hosts, step=steps)


def replay_fleet(frame):
    return Replay({name: frame[name].to_numpy() for name in ("host", "load")}, frame["t"].to_numpy(), key="host")


def test_collector_outage_is_one_incident():
    frame = make_fleet()
    assert len(replay_fleet(frame[~frame["step"].between(600, 640)]).get_openings("silence")) == 1


@pytest.fixture(scope="module")
def fleet_shift_replay():
    frame = make_fleet()
    frame.loc[frame["step"] >= 700, "load"] += 25
    return replay_fleet(frame)


def test_shift_of_all_hosts_is_one_shift_incident(fleet_shift_replay):
    rows = fleet_shift_replay.get_incident_rows("shift")
    assert len({row["incident_id"] for row in rows}) == 1
    assert f"{HOST_COUNT} keys" in rows[-1]["text"]


@pytest.mark.xfail(strict=True, reason="a series can keep alerting while it relearns")
def test_no_incident_opens_after_a_rebaseline(fleet_shift_replay):
    assert len(fleet_shift_replay.get_openings(start=700 * HOST_COUNT)) == 1


def test_incident_of_a_dead_host_stays_open():
    frame = make_fleet()
    rows = replay_fleet(frame[(frame["host"] != "host3") | (frame["step"] < 600)]).get_incident_rows("silence")
    assert [(row["state"], row["key"]) for row in rows] == [("open", "host3")]


def test_skewed_clock_neither_opens_nor_hides_a_silence():
    frame = make_fleet()
    frame.loc[frame["host"] == "host3", "t"] += 8 * HOUR_SECONDS
    replay = replay_fleet(frame[~frame["step"].between(600, 640)])
    assert [row["id"] // HOST_COUNT for row in replay.get_openings("silence")] == [600]


@pytest.mark.parametrize(
    ("indices", "offset", "counts"),
    [
        (np.s_[700], 365 * 86_400, {"late": 0, "early": 1}),
        (np.s_[700:702], -86_400, {"late": 2, "early": 0}),
        (np.s_[700:900], -30 * 86_400, {"late": 200, "early": 0}),
    ],
    ids=["a year ahead", "late", "backfill"],
)
def test_disordered_times_neither_open_nor_hide_a_silence(indices, offset, counts):
    times = START_TIME + 60 * np.arange(2000)
    times[1500:] += 6 * HOUR_SECONDS
    if counts["late"] == 200:  # a backfill is inserted, and replaces no records
        times[900:] -= 60 * 200
    times[indices] += offset
    replay = Replay(make_noise(2000), times)
    assert [row["id"] for row in replay.get_openings("silence")] == [1500]
    assert replay.detector._model.out_of_order_counts == counts


def test_source_with_working_hours_is_silent_only_within_them():
    times = pd.date_range("2026-02-02", "2026-02-28", freq="2min")
    times = times[(times.day_of_week < 5) & (times.hour >= 8) & (times.hour < 18)]
    times = times[(times < "2026-02-25 10:00") | (times >= "2026-02-25 16:00")]
    replay = Replay(make_noise(len(times)), times.as_unit("s").asi8)
    openings = replay.get_openings("silence", start=times.searchsorted("2026-02-17"))
    assert [times[row["id"]] for row in openings] == [pd.Timestamp("2026-02-25 16:00")]


@pytest.mark.parametrize("source", ["offsets", "option", "none"])
def test_daily_profile_follows_summer_time(source):
    times = pd.date_range("2026-03-08", periods=24 * RECORDS_PER_DAY, freq="5min", tz="Europe/Berlin")
    values = 100 + 300 * ((times.hour >= 8) & (times.hour < 18)) + 4 * make_noise(len(times))
    stamps = times if source == "offsets" else times.tz_convert("UTC")
    records = [{"t": stamp.isoformat(), "x": value} for stamp, value in zip(stamps, values, strict=True)]
    detector = streamkm.CentroidDetector(time="t", timezone="Europe/Berlin" if source == "option" else None)
    incidents = []
    streamkm.run(records, detector, features=["x"], incidents=incidents.append)
    change_index = times.searchsorted(pd.Timestamp("2026-03-29", tz="Europe/Berlin"))
    hours = [times[row["id"]].hour for row in incidents if row["state"] == "open" and row["id"] >= change_index]
    assert (8 in hours) == (source == "none")


def test_severity_of_a_shared_incident_does_not_fall():
    frame = make_fleet()
    frame.loc[frame["step"] == 700, "load"] += np.where(np.arange(HOST_COUNT) == 0, 1e6, 7)
    rows = [row for row in replay_fleet(frame).incidents if row["id"] >= 700 * HOST_COUNT]
    assert {row["severity"] for row in rows if row["incident_id"] == rows[0]["incident_id"]} == {"critical"}


def test_incident_of_a_short_fault_closes_as_recovered():
    frame = make_fleet()
    frame.loc[(frame["host"] == "host3") & frame["step"].between(700, 701), "load"] += 30
    rows = [row for row in replay_fleet(frame).incidents if row["key"] == "host3" and row["id"] >= 700 * HOST_COUNT]
    assert rows[-1]["state"] == "closed"
    assert "expired" not in rows[-1]["text"]
