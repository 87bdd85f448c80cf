"""The trackers of a feature's moments, counter rate and repeats, against NumPy references."""

import numba
import numpy as np
import pytest
from scipy.signal import lfilter

from streamkm.anomaly.config import PARAMETERS, Policy, build_settings
from streamkm.anomaly.series.trackers import (
    MEMORY,
    TRACKER,
    compute_observation,
    exceeds_autocorrelation,
    review_counter,
    update_repeats,
    update_tracker,
)


@numba.njit(error_model="numpy")
def update_trackers(trackers, values, times, settings, observations, is_stuck):
    tracker = trackers[0]
    for i in range(len(values)):
        observations[i] = compute_observation(tracker, values[i], times[i])
        update_repeats(tracker, values[i], settings[0])
        update_tracker(tracker, values[i], times[i], False)
        review_counter(tracker)
        is_stuck[i] = tracker.is_stuck
    tracker.is_autocorrelated = exceeds_autocorrelation(tracker, 0.5, False)


def run_tracker(values, times=np.nan):
    """Return the final tracker, the observation of each of `values`, and whether the feature was stuck after it."""
    trackers, observations, is_stuck = np.zeros(1, TRACKER), np.empty(len(values)), np.empty(len(values), bool)
    update_trackers(trackers, values, np.full(len(values), times), build_settings(Policy()), observations, is_stuck)
    return trackers[0], observations, is_stuck


def sample_autoregression(rng, coefficient):
    return 100 + lfilter([1], [1, -coefficient], rng.normal(size=MEMORY))


@pytest.mark.parametrize("coefficient", [-0.5, 0, 0.3, 0.7, 0.95])
def test_moments_match_the_reference(rng, coefficient):
    values = sample_autoregression(rng, coefficient)
    tracker = run_tracker(values)[0]
    assert tracker["mean"] == pytest.approx(values.mean(), abs=0.01)
    assert tracker["variance"] == pytest.approx(values.var(), rel=0.02)
    correlation = np.corrcoef(values[:-1], values[1:])[0, 1]
    assert tracker["covariance"] / tracker["variance"] == pytest.approx(correlation, abs=0.01)


@pytest.mark.parametrize(("coefficient", "expected"), [(0, False), (0.4, False), (0.7, True)])
def test_autocorrelation_is_compared_with_the_limit(rng, coefficient, expected):
    assert run_tracker(sample_autoregression(rng, coefficient))[0]["is_autocorrelated"] == expected


def test_one_outlier_does_not_hide_autocorrelation(rng):
    values = sample_autoregression(rng, 0.8)
    values[1000] = 1e9
    assert run_tracker(values)[0]["is_autocorrelated"]


@pytest.mark.parametrize("is_timed", [True, False])
def test_counter_is_observed_as_its_rate(rng, is_timed):
    totals, times = rng.uniform(1, 9, 300).cumsum(), rng.uniform(10, 90, 300).cumsum()
    totals[200:] -= totals[200]
    expected = np.diff(totals, prepend=0) / (np.diff(times, prepend=0) if is_timed else 1)
    expected[200] = np.nan
    np.testing.assert_allclose(run_tracker(totals, times if is_timed else np.nan)[1][20:], expected[20:])


def test_random_walk_is_observed_as_its_value(rng):
    values = rng.normal(size=1000).cumsum()
    assert run_tracker(values)[1].tolist() == values.tolist()


@pytest.mark.parametrize("earlier_repeat_count", [0, 15])
def test_feature_is_stuck_from_the_repeat_limit_until_it_changes(rng, earlier_repeat_count):
    values = rng.normal(size=600)
    values[100 : 101 + earlier_repeat_count], values[300:500] = values[100], values[300]
    limit = max(PARAMETERS.incidents.stuck_count, PARAMETERS.incidents.silence_factor * earlier_repeat_count)
    assert np.flatnonzero(run_tracker(values)[2]).tolist() == list(range(300 + int(limit), 500))


def test_constant_feature_is_never_stuck():
    assert not run_tracker(np.ones(1000))[2].any()
