"""The combiner's linear sum, its exploration, and the fit of its weights."""

import numba
import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import expit

from streamkm.anomaly.config import PARAMETERS, Policy, build_settings
from streamkm.anomaly.feedback.weights import PRIOR_PRECISION, fit_weights
from streamkm.anomaly.results import BURST, EVIDENCE, KEY, POPULATION, RESULT, SERIES, TERM_COUNT
from streamkm.anomaly.scoring.calibration import CALIBRATOR, fit_calibrator
from streamkm.anomaly.scoring.combiner import (
    NUMERIC_START,
    STATISTIC_SCALE,
    build_inputs,
    build_prior_weights,
    combine_terms,
    compute_linear_sum,
)
from streamkm.kernels.scaling import CATEGORY_COLUMN_COUNT

POLICY = Policy()
SETTINGS = build_settings(POLICY)


@numba.njit(error_model="numpy")
def combine_rows(results, raw, z, times, weights, is_fitted, calibrators, is_routed, settings, sums):
    for i in range(len(results)):
        sums[i] = compute_linear_sum(results[i].terms, raw, z, i, times[i], weights, is_fitted, sums[:0])
        combine_terms(results[i], sums[i], calibrators[0], is_routed, settings[0])


def combine(terms, weights, calibration_sums=(), is_routed=False, features=None):
    """Return the results and the linear sums. `features` has the raw rows, the scaled rows and the local times."""
    count = len(terms)
    results, sums, calibrators = np.zeros(count, RESULT), np.empty(count), np.zeros(1, CALIBRATOR)
    results["terms"] = terms
    statistics = STATISTIC_SCALE * np.array(calibration_sums, float)
    fit_calibrator(calibrators, 0, statistics, SETTINGS["combiner_tail"].copy(), 1e6)
    rows = features or (np.empty((count, 0)), np.empty((count, 0)), np.zeros(count))
    combine_rows(results, *rows, weights, features is not None, calibrators, is_routed, SETTINGS, sums)
    return results, sums


def sample_terms(rng, count, term_indexes):
    """Return independent calibrated terms, which are unit exponentials, and NaN for the other terms."""
    terms = np.full((count, TERM_COUNT), np.nan, np.float32)
    terms[:, term_indexes] = rng.exponential(size=(count, len(term_indexes)))
    return terms


@pytest.fixture
def fitted_case(rng):
    """Terms, the features of one categorical and three numeric fields, weights, and the reference's inputs."""
    terms = sample_terms(rng, 200, range(TERM_COUNT))
    terms[rng.random(terms.shape) < 0.2] = np.nan
    codes, times = rng.integers(2**40, size=200), rng.uniform(0, 1e9, 200)
    z = rng.normal(0, 3, (200, CATEGORY_COLUMN_COUNT + 3))
    numbers = z[:, CATEGORY_COLUMN_COUNT:]
    numbers[rng.random(numbers.shape) < 0.2] = np.nan
    rises_and_falls = np.stack([np.fmax(numbers, 0), np.fmax(-numbers, 0)], axis=2).reshape(200, -1)
    inputs = np.column_stack(
        [
            np.nan_to_num(terms) * (np.arange(TERM_COUNT) < SERIES),
            2 * np.eye(8)[(times % 86_400 // 10_800).astype(int)],
            2 * np.eye(128)[codes % 128],
            2 * np.log1p(rises_and_falls),
            np.ones(200),
        ]
    )
    return terms, (np.column_stack([codes, numbers]), z, times), rng.normal(size=NUMERIC_START + 7), inputs


def test_inputs_match_the_reference(fitted_case):
    terms, features, weights, expected = fitted_case
    inputs = np.zeros_like(expected)
    build_inputs(terms, *features, weights, inputs)
    np.testing.assert_allclose(inputs, expected)


def test_fitted_linear_sum_is_the_dot_product_with_the_inputs(fitted_case):
    terms, features, weights, inputs = fitted_case
    np.testing.assert_allclose(combine(terms, weights, features=features)[1], inputs @ weights)


def test_prior_linear_sum_weighs_only_the_terms(rng):
    terms, weights = sample_terms(rng, 100, [POPULATION, KEY, EVIDENCE]), build_prior_weights(0, is_keyed=True)
    np.testing.assert_allclose(combine(terms, weights)[1], np.nan_to_num(terms) @ weights[:TERM_COUNT])


@pytest.mark.parametrize(
    ("term_indexes", "is_keyed", "is_routed"),
    [
        ([POPULATION], False, False),
        ([POPULATION, *range(SERIES, TERM_COUNT)], False, False),
        ([POPULATION, *range(SERIES, TERM_COUNT)], False, True),
        (range(SERIES), True, False),
    ],
)
def test_calibrated_terms_alert_at_the_alert_rate(rng, term_indexes, is_keyed, is_routed):
    terms, weights = sample_terms(rng, 300_000, term_indexes), build_prior_weights(0, is_keyed)
    calibration_sums = combine(terms, weights)[1] if is_keyed else ()
    scores = combine(terms, weights, calibration_sums, is_routed)[0]["score"]
    assert np.mean(scores > POLICY.threshold) == pytest.approx(POLICY.alert_rate, rel=0.12)


@pytest.mark.parametrize("excess", [0.5, 10.0])
def test_term_without_weight_scores_its_bonferroni_corrected_surprisal(rng, excess):
    share, opening_score = PARAMETERS.scoring.exploration_share, PARAMETERS.incidents.opening_score
    terms = sample_terms(rng, 1, [POPULATION, KEY, BURST])
    corrected = POLICY.threshold + excess
    terms[0, BURST] = corrected + np.log(2 * (1 - share) / share)  # the population term is not among the two explored
    result = combine(terms, build_prior_weights(0, is_keyed=False))[0][0]
    expected = min(corrected, opening_score) + np.log1p(max(0, corrected - opening_score))
    assert (result["main_term"], result["score"]) == (BURST, pytest.approx(expected))


@pytest.fixture
def labelled_inputs(rng):
    """Inputs whose fourth column is all zeros, with their labels and a prior."""
    inputs = np.column_stack([rng.exponential(size=(3000, 3)), np.zeros(3000), np.ones(3000)])
    return inputs, rng.random(3000) < expit(inputs @ [2, 0, -1, 0, -6]), np.array([0.5, 1, 0, 0.7, 0])


def test_logistic_fit_matches_scipy(labelled_inputs):
    inputs, labels, prior = labelled_inputs

    def compute_loss(weights):
        sums = inputs @ weights
        return (np.logaddexp(0, sums) - labels * sums).sum() + PRIOR_PRECISION * ((weights - prior)[:-1] ** 2).sum() / 2

    np.testing.assert_allclose(fit_weights(inputs, labels, prior), minimize(compute_loss, prior).x, atol=2e-3)


def test_logistic_fit_does_not_modify_the_prior(labelled_inputs):
    prior = labelled_inputs[2].copy()
    fit_weights(*labelled_inputs)
    assert labelled_inputs[2].tolist() == prior.tolist()
