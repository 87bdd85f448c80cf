"""The watermark and the pace, against the running maximum and the gaps of the event times."""

import numba
import numpy as np
import pytest

from streamkm.anomaly.config import PARAMETERS, Policy, build_settings
from streamkm.anomaly.series.event_time import (
    DAY_SECONDS,
    FIRST_GAP_COUNT,
    PACE,
    REGULAR_SHARE,
    SILENCE_CONFIRMED,
    WATERMARK,
    advance_watermark,
)

RUN_LIMIT = 3
GAP_SECONDS = 60.0


@numba.njit(error_model="numpy")
def advance_watermarks(watermarks, paces, times, settings, history, outcomes):
    for i in range(len(times)):
        outcomes[i] = advance_watermark(watermarks[0], paces[0], times[i], 0.0, i, RUN_LIMIT, settings[0])
        history[i] = watermarks[0].time


def run_watermark(times):
    """Return the final watermark and pace, the watermark after each time, and the indexes that confirm a silence."""
    watermarks, paces = np.zeros(1, WATERMARK), np.zeros(1, PACE)
    watermarks["time"] = watermarks["peak"] = np.nan
    history, outcomes = np.empty(len(times)), np.empty(len(times), int)
    advance_watermarks(watermarks, paces, times, build_settings(Policy()), history, outcomes)
    return watermarks[0], paces[0], history, np.flatnonzero(outcomes == SILENCE_CONFIRMED).tolist()


@pytest.fixture
def times():
    return 1e9 + GAP_SECONDS * np.arange(1000)


def test_watermark_is_the_running_maximum_of_slightly_disordered_times(rng, times):
    times[20:] += rng.uniform(-2, 2, 980) * GAP_SECONDS
    assert run_watermark(times)[2].tolist() == np.maximum.accumulate(times).tolist()


def test_usual_gap_starts_as_the_median(rng):
    times = rng.lognormal(3, 1, FIRST_GAP_COUNT + 1).cumsum()
    assert run_watermark(times)[1]["usual_gap"] == pytest.approx(np.median(np.diff(times)))


def test_usual_gap_follows_a_new_pace(rng):
    gaps = np.append(np.full(100, GAP_SECONDS), rng.uniform(100, 140, 900))
    assert run_watermark(gaps.cumsum())[1]["usual_gap"] == pytest.approx(gaps[100:].mean(), rel=0.02)


@pytest.mark.parametrize(("jitter", "is_regular"), [(0.1, True), (0.9, False)])
def test_regular_share_separates_sampled_sources_from_irregular_ones(rng, jitter, is_regular):
    gaps = GAP_SECONDS * rng.uniform(1 - jitter, 1 + jitter, 1000)
    assert (run_watermark(gaps.cumsum())[1]["regular_share"] > REGULAR_SHARE) == is_regular


@pytest.mark.parametrize(("error_days", "counter"), [(365, "early_count"), (-365, "late_count")])
def test_isolated_wrong_times_are_counted_without_moving_the_watermark(times, error_days, counter):
    is_wrong = np.isin(np.arange(1000), [300, 600, 601])
    watermark, _, history, silences = run_watermark(times + is_wrong * error_days * DAY_SECONDS)
    assert history.tolist() == np.maximum.accumulate(np.where(is_wrong, 0, times)).tolist()
    assert (watermark[counter], watermark["early_count"] + watermark["late_count"], silences) == (3, 3, [])


@pytest.mark.parametrize(("factor", "expected"), [(0.9, []), (1.1, [600 + RUN_LIMIT - 1])])
def test_gap_above_the_limit_is_a_silence_after_run_limit_records(times, factor, expected):
    times[600:] += (factor * PARAMETERS.incidents.silence_gaps - 1) * GAP_SECONDS
    assert run_watermark(times)[3] == expected


def test_silence_counts_as_one_usual_gap_of_elapsed_time(times):
    times[600:] += DAY_SECONDS
    watermark = run_watermark(times)[0]
    assert watermark["silence_start"] == times[599]
    assert watermark["elapsed"] == pytest.approx(999 * GAP_SECONDS, abs=(RUN_LIMIT + 1) * GAP_SECONDS)


def test_end_of_a_backfill_is_no_silence(times):
    history, silences = run_watermark(np.insert(times, 600, times[:100] - 30 * DAY_SECONDS))[2:]
    assert (history[-1], silences) == (times[-1], [])


@pytest.mark.parametrize("has_outage", [False, True])
def test_source_with_working_hours_is_silent_only_within_them(has_outage):
    times = np.arange(0, 28 * DAY_SECONDS, GAP_SECONDS)
    days, hours = times // DAY_SECONDS, times % DAY_SECONDS / 3600
    is_outage = has_outage & (days == 23) & (hours >= 11) & (hours < 14)
    times = times[(days % 7 < 5) & (hours >= 9) & (hours < 17) & ~is_outage]
    silence_days = times[run_watermark(times)[3]] // DAY_SECONDS
    assert silence_days[silence_days > 14].tolist() == [23] * has_outage
