"""Faults of a series that no single value reveals, and what their alerts and incidents say."""

import numpy as np
import pytest
from replay import INTERVAL_SECONDS, RECORDS_PER_DAY, START_TIME, Replay, make_noise
from scipy.signal import lfilter


def make_autoregressive(count, coefficient, seed=0):
    """Return an AR(1) series with unit variance."""
    return lfilter([np.sqrt(1 - coefficient**2)], [1, -coefficient], make_noise(count, seed))


def test_gradual_fall_to_zero_alerts_after_unrelated_bursts(rng):
    values = 40 + 2 * np.sin(np.arange(8000) * 2 * np.pi / RECORDS_PER_DAY) + 0.6 * make_noise(8000)
    for start in range(1500, 7000, 1100):
        values[start : start + 30] += rng.exponential(12, 30)
    values[7800:7860] *= np.linspace(1, 0, 60)
    values[7860:7880] = 0.1 * rng.random(20)
    assert Replay(values).is_alert[7860:7880].mean() >= 0.9


@pytest.mark.parametrize(
    "checked_count", [1, pytest.param(4, marks=pytest.mark.xfail(strict=True, reason="the first fault is learned"))]
)
def test_broken_correlation_opens_an_incident(checked_count):
    common = make_autoregressive(7000, 0.99)
    inlet, outlet = (30 + 5 * common + 0.2 * make_noise(7000, seed) for seed in (1, 2))
    starts = range(3000, 7000, 1000)
    for start in starts:  # towards the mean, so that each sensor stays within its range
        outlet[start : start + 120] -= np.sign(common[start]) * np.linspace(0, 16, 120).clip(max=4)
    opening_ids = np.array([row["id"] for row in Replay({"inlet": inlet, "outlet": outlet}).get_openings()])
    assert all(((opening_ids >= start) & (opening_ids < start + 120)).any() for start in starts[:checked_count])


def test_rise_in_variance_opens_an_incident():
    noise = 0.3 * make_noise(5000, seed=1)
    noise[4500:4700] *= 5
    replay = Replay(50 + 4 * make_autoregressive(5000, 0.995) + noise)
    assert any(4500 <= row["id"] < 4550 for row in replay.get_openings())


def test_daytime_error_ratio_is_not_hidden_by_night_noise(rng):
    indices = np.arange(21 * RECORDS_PER_DAY)
    request_counts = 1 + rng.poisson(6 + 2000 * np.clip(-np.cos(indices * 2 * np.pi / RECORDS_PER_DAY), 0, None))
    fault_indices = RECORDS_PER_DAY * np.arange(14, 21) + RECORDS_PER_DAY // 2
    error_counts = rng.binomial(request_counts, np.where(np.isin(indices, fault_indices), 0.25, 0.01))
    replay = Replay({"requests": request_counts, "error_ratio": error_counts / request_counts})
    assert replay.is_alert[fault_indices].all()


def test_counter_is_scored_as_a_rate_per_second(rng):
    gaps = np.where(np.arange(3000) % 97 == 96, 3 * INTERVAL_SECONDS, INTERVAL_SECONDS)
    increments = rng.poisson(2 * gaps)
    increments[2800] *= 2
    replay = Replay(increments.cumsum().astype(float), START_TIME + gaps.cumsum())
    assert not replay.is_alert[1000:][gaps[1000:] > INTERVAL_SECONDS].any()
    reason = replay.alerts[2800]["reasons"][0]
    assert (reason["value"], reason["expected"]) == pytest.approx((4, 2), rel=0.1)


def test_expected_value_is_within_the_range_seen(rng):
    values = np.clip(50 + 60 * np.sin(np.arange(6000) * 2 * np.pi / RECORDS_PER_DAY) + 3 * make_noise(6000), 0, 100)
    values[1000::137] = rng.uniform(0, 100, len(values[1000::137]))
    expected = [reason["expected"] for alert in Replay(values).alerts.values() for reason in alert["reasons"]]
    assert len(expected) > 20
    assert 0 <= min(expected) <= max(expected) <= 100


def test_incident_notifies_again_when_its_severity_rises():
    values = 50 + make_noise(4000)
    values[3000:3030] += 4
    values[3020:3030] += 500
    rows = [row for row in Replay(values).incidents if row["id"] >= 3000]
    rows = [row for row in rows if row["incident_id"] == rows[0]["incident_id"]]
    assert (rows[0]["state"], rows[0]["severity"]) == ("open", "warning")
    assert next(row["id"] for row in rows if row["severity"] == "critical") == 3020
    assert rows[-1]["state"] == "closed"


def test_incident_closes_soon_after_its_alerts_stop():
    values = 50 + make_noise(4000)
    values[3000] += 30
    opening, closing = (row for row in Replay(values).incidents if 3000 <= row["id"] < 3100)
    assert (opening["id"], closing["state"]) == (3000, "closed")
    assert closing["id"] <= 3030


@pytest.mark.parametrize("generator", ["normal", "lognormal", "standard_cauchy"])
def test_independent_values_open_at_most_one_incident_per_2000_records(rng, generator):
    values = getattr(rng, generator)(size=30_000)
    assert len(Replay(values).get_openings()) <= len(values) / 2000


def test_expected_value_is_the_median_of_the_records_segment(rng):
    is_business = rng.random(4000) < 0.3
    rows = rng.normal(size=(4000, 2)) + np.where(is_business[:, None], [50.0, 200.0], [20.0, 100.0])
    rows[[3000, 3500]] = [62, 200], [8, 100]
    alerts = Replay(rows, times=None).alerts
    assert [alerts[index]["reasons"][0]["expected"] for index in (3000, 3500)] == pytest.approx([50, 20], abs=0.7)


def test_alerts_stop_when_a_seasonal_series_recovers():
    values = 50 - 30 * np.cos(np.arange(3000) * 2 * np.pi / RECORDS_PER_DAY) + make_noise(3000)
    values[2730:2750] = 20
    replay = Replay(values)
    assert replay.is_alert[2730:2750].all()
    assert not replay.is_alert[2762:2850].any()
    assert len(replay.get_openings(start=2730)) == 1
