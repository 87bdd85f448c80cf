"""The tail calibrator, against the empirical tails of its samples."""

import numba
import numpy as np
import pytest

from streamkm.anomaly.config import PARAMETERS, Policy, build_settings
from streamkm.anomaly.scoring.calibration import (
    CALIBRATOR,
    add_censored_statistic,
    compute_surprisal,
    compute_surprisals,
    fit_calibrator,
)

POLICY = Policy()
SETTINGS = build_settings(POLICY)
#: Each returns statistics within the calibrator's range. That of a Pareto distance is its logarithm.
SAMPLERS = {
    "exponential": lambda rng, count: 1 + rng.exponential(0.3, count),
    "normal": lambda rng, count: rng.normal(3, 0.5, count),
    "pareto": lambda rng, count: np.log1p(1 + rng.pareto(2.5, count)),
}


@numba.njit(error_model="numpy")
def add_censored_statistics(calibrators, statistics, settings):
    for statistic in statistics:
        surprisal = compute_surprisal(calibrators[0], statistic)
        add_censored_statistic(calibrators[0], statistic, surprisal, settings[0].scoring.tail, settings[0])


def build_calibrator(statistics, memory=1e6):
    calibrators = np.zeros(1, CALIBRATOR)
    fit_calibrator(calibrators, 0, statistics, SETTINGS["scoring"]["tail"].copy(), memory)
    return calibrators


def get_surprisals(calibrators, statistics):
    surprisals = np.empty(len(statistics))
    compute_surprisals(calibrators, 0, np.array(statistics, float), surprisals)
    return surprisals


@pytest.mark.parametrize("distribution", SAMPLERS)
def test_surprisal_matches_the_empirical_tail(rng, distribution):
    sample = SAMPLERS[distribution](rng, 100_000)
    statistics = np.quantile(sample, [0.1, 0.5, 0.9, 0.99, 0.995])
    expected = [-np.log(np.mean(sample > statistic)) for statistic in statistics]
    np.testing.assert_allclose(get_surprisals(build_calibrator(sample), statistics), expected, atol=0.1)


@pytest.mark.parametrize("distribution", ["exponential", "pareto"])
def test_surprisal_is_extrapolated_beyond_the_anchor(rng, distribution):
    calibrators = build_calibrator(SAMPLERS[distribution](rng, 200_000))
    statistic = np.quantile(SAMPLERS[distribution](rng, 1_000_000), 1 - 1e-4)
    assert get_surprisals(calibrators, [statistic])[0] == pytest.approx(-np.log(1e-4), abs=0.7)


def test_extrapolation_understates_the_surprisal_of_a_normal_tail(rng):
    six_sigma_surprisal = -np.log(9.87e-10)
    surprisal = get_surprisals(build_calibrator(SAMPLERS["normal"](rng, 100_000)), [3 + 6 * 0.5])[0]
    assert six_sigma_surprisal / 2 < surprisal < six_sigma_surprisal


@pytest.mark.parametrize("distribution", SAMPLERS)
@pytest.mark.parametrize("sample_size", [3, 100, 20_000])
def test_surprisal_is_monotone(rng, distribution, sample_size):
    surprisals = get_surprisals(build_calibrator(SAMPLERS[distribution](rng, sample_size)), np.linspace(-1, 20, 5000))
    assert surprisals[0] == 0
    assert np.diff(surprisals).min() >= 0
    assert surprisals[-1] > POLICY.threshold


def test_constant_statistic_is_below_the_threshold():
    assert get_surprisals(build_calibrator(np.full(5000, 2.01)), [2.01])[0] < 1


def test_calibrator_forgets_values_older_than_its_memory(rng):
    recent = SAMPLERS["exponential"](rng, 30_000)
    calibrators = build_calibrator(np.append(recent + 2, recent), memory=2000)
    assert get_surprisals(calibrators, [np.quantile(recent, 0.9)])[0] == pytest.approx(-np.log(0.1), abs=0.2)


def test_censored_values_are_admitted_at_a_bounded_rate(rng):
    calibrators = build_calibrator(SAMPLERS["exponential"](rng, 20_000))
    add_censored_statistics(calibrators, np.full(8000, 7.5), SETTINGS)
    expected_count = 8000 * PARAMETERS.scoring.censored_share * POLICY.alert_rate
    assert calibrators["count"][0] - 20_000 == pytest.approx(expected_count, abs=1)


def test_attack_does_not_raise_the_calibration_above_itself(rng):
    calibrators = build_calibrator(SAMPLERS["exponential"](rng, 20_000))
    normal = SAMPLERS["exponential"](rng, 50_000)
    add_censored_statistics(calibrators, np.where(rng.random(50_000) < 0.1, 7.5, normal), SETTINGS)
    assert get_surprisals(calibrators, [7.5])[0] > POLICY.threshold + PARAMETERS.scoring.censoring_margin
    assert get_surprisals(calibrators, [np.quantile(normal, 0.99)])[0] == pytest.approx(-np.log(0.01), abs=0.25)
