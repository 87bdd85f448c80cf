"""The change-point test, against Page's recursion."""

import itertools
from datetime import timedelta

import numba
import numpy as np
import pytest

from streamkm.anomaly.config import PARAMETERS, Policy, build_settings
from streamkm.anomaly.results import IN_SHIFT, SHIFT_ENDED
from streamkm.anomaly.scoring.change import CHANGE, MAX_CUSUM_FACTOR, is_rebaseline_due, update_change

GAP_SECONDS = 60.0
CHANGE_PARAMETERS = PARAMETERS.change


@numba.njit(error_model="numpy")
def update_changes(changes, scores, is_timed, is_autocorrelated, settings, cusums, flags, is_due):
    for i in range(len(scores)):
        flags[i] = update_change(changes[0], scores[i], 0, GAP_SECONDS, settings[0])
        cusums[i] = changes[0].cusum
        is_due[i] = is_rebaseline_due(changes[0], is_timed, is_autocorrelated, settings[0])


def run_cusum(scores, is_timed=False, is_autocorrelated=False, **options):
    """Return, after each of `scores`, the CUSUM, the flags, and whether a rebaseline is due."""
    outputs = [np.zeros(len(scores), dtype) for dtype in (float, int, bool)]
    settings = build_settings(Policy(**options))
    update_changes(np.zeros(1, CHANGE), scores, is_timed, is_autocorrelated, settings, *outputs)
    return outputs


def compute_reference_cusums(scores):
    policy, parameters = Policy(), CHANGE_PARAMETERS
    max_decrement = parameters.max_increment * policy.adopt_share / (1 - policy.adopt_share)
    increments = np.clip(
        scores - policy.threshold + parameters.reference_margin, -max_decrement, parameters.max_increment
    )
    cap = MAX_CUSUM_FACTOR * parameters.limit
    sums = itertools.accumulate(increments, lambda total, increment: np.clip(total + increment, 0, cap), initial=0)
    return np.array(list(sums))[1:]


@pytest.fixture
def shifted_scores(rng):
    """Calibrated scores, of which those from index 300 to 400 are raised."""
    scores = rng.exponential(size=700)
    scores[300:400] += 6
    return scores


def test_cusum_matches_the_reference(shifted_scores):
    np.testing.assert_allclose(run_cusum(shifted_scores)[0], compute_reference_cusums(shifted_scores))


def test_shift_lasts_from_the_limit_until_the_cusum_is_zero(shifted_scores):
    cusums, flags = compute_reference_cusums(shifted_scores), run_cusum(shifted_scores)[1]
    start = np.argmax(cusums >= CHANGE_PARAMETERS.limit)
    stop = start + np.argmax(cusums[start:] == 0)
    assert np.flatnonzero(flags & IN_SHIFT).tolist() == list(range(start, stop))
    assert np.flatnonzero(flags & SHIFT_ENDED).tolist() == [stop]


@pytest.mark.parametrize(("alert_period", "is_shift"), [(2, True), (3, True), (4, False), (10, False)])
def test_shift_needs_adopt_share_of_the_records_to_alert(alert_period, is_shift):
    scores = np.where(np.arange(3000) % alert_period, 0.0, 100.0)
    assert (run_cusum(scores, adopt_share=0.3)[1] & IN_SHIFT).any() == is_shift


@pytest.mark.parametrize(
    ("options", "expected_count"),
    [
        ({}, CHANGE_PARAMETERS.rebaseline_record_count),
        ({"is_autocorrelated": True}, CHANGE_PARAMETERS.series_rebaseline_count),
        ({"is_timed": True}, CHANGE_PARAMETERS.rebaseline_seconds / GAP_SECONDS + 1),
        ({"is_timed": True, "adopt_after": 700}, 700),
        ({"is_timed": True, "adopt_after": timedelta(hours=1)}, 61),
    ],
)
def test_rebaseline_is_due_after_the_configured_length(options, expected_count):
    assert np.argmax(run_cusum(np.full(20_000, 100.0), **options)[2]) + 1 == expected_count


def test_rebaseline_is_never_due_without_adopt_after():
    assert not run_cusum(np.full(20_000, 100.0), True, True, adopt_after=None)[2].any()
