"""The combiner: a linear model over a record's terms and values, and the score that it gives.

The score is the larger of the calibrated linear sum and the largest single term. The two share the alert rate by a
weighted Bonferroni correction, so a term that the weights neglect can still alert.
"""

from typing import Any

import numpy as np
from numpy import ndarray

from streamkm.anomaly.results import BURST, CATEGORY, EVIDENCE, KEY, LOCAL, POPULATION, SERIES, TERM_COUNT
from streamkm.anomaly.scoring.calibration import compute_surprisal
from streamkm.kernels.jit import jit_inline, jit_no_alloc, to_int
from streamkm.kernels.scaling import CATEGORY_COLUMN_COUNT

#: The weights are those of: the terms; the time of day; hashed categories; each number's rise and fall; the intercept.
_DAY_PART_COUNT = 8
_CATEGORY_BUCKET_COUNT = 128
_DAY_PART_START = TERM_COUNT
_CATEGORY_START = _DAY_PART_START + _DAY_PART_COUNT
NUMERIC_START = _CATEGORY_START + _CATEGORY_BUCKET_COUNT
_DAY_PART_SECONDS = 86_400 // _DAY_PART_COUNT
#: The value of an indicator input. With one prior precision for all weights, it sets how far theirs can move.
_INDICATOR = 2.0
#: Maps the linear sum into the calibrator's range.
STATISTIC_SCALE = 0.2

_KEYED_PRIOR = {POPULATION: 0.1, KEY: 0.55, CATEGORY: 0.35, EVIDENCE: 1.0, BURST: 0.2}


def build_prior_weights(numeric_count: int, is_keyed: bool) -> ndarray:
    weights = np.zeros(NUMERIC_START + 2 * numeric_count + 1)
    prior = _KEYED_PRIOR if is_keyed else {POPULATION: 1.0, EVIDENCE: 1.0}
    weights[list(prior)] = list(prior.values())
    return weights


@jit_inline
def _add_input(weights: ndarray, index: int, value: float, inputs: ndarray) -> float:
    if not value > 0:
        return 0.0
    if len(inputs):
        inputs[index] += value
    return weights[index] * value


@jit_inline
def compute_linear_sum(
    terms: Any, raw: ndarray, z: ndarray, i: int, local_time: float, weights: ndarray, is_fitted: bool, inputs: ndarray
) -> float:
    """Return the weighted sum for row `i`. If `inputs` is not empty, add the record's input for each weight to it.

    Unless the weights are fitted, only the terms have any.
    """
    total = weights[-1]
    for term in range(SERIES):
        total += _add_input(weights, term, terms[term], inputs)
    if is_fitted:
        if local_time == local_time:
            day_part = int(local_time // _DAY_PART_SECONDS % _DAY_PART_COUNT)
            total += _add_input(weights, _DAY_PART_START + day_part, _INDICATOR, inputs)
        categorical_count = (z.shape[1] - raw.shape[1]) // (CATEGORY_COLUMN_COUNT - 1)
        for feature in range(categorical_count):
            if raw[i, feature] == raw[i, feature]:
                bucket = to_int(raw[i, feature]) % _CATEGORY_BUCKET_COUNT
                total += _add_input(weights, _CATEGORY_START + bucket, _INDICATOR, inputs)
        for j in range(raw.shape[1] - categorical_count):
            value = z[i, categorical_count * CATEGORY_COLUMN_COUNT + j]
            total += _add_input(weights, NUMERIC_START + 2 * j + (value < 0), 2 * np.log1p(abs(value)), inputs)
    return total


@jit_no_alloc
def build_inputs(
    terms: ndarray, raw: ndarray, z: ndarray, local_times: ndarray, weights: ndarray, out: ndarray
) -> None:
    """Add each row's inputs to the zeros in `out`."""
    for i in range(len(raw)):
        compute_linear_sum(terms[i], raw, z, i, local_times[i], weights, True, out[i])
        out[i, -1] = 1.0


@jit_inline
def combine_terms(result: Any, linear_sum: float, calibrator: Any, is_routed: bool, settings: Any) -> float:
    """Write the score and the term that decided it. Return the surprisal of `linear_sum`, which may be NaN.

    If `is_routed`, the series is responsible for some features, and its distance has the same rank as `linear_sum`.
    """
    terms = result.terms
    surprisal = linear_sum
    if calibrator.tail_slope and linear_sum == linear_sum:
        surprisal = compute_surprisal(calibrator, STATISTIC_SCALE * linear_sum)
    score, main_term = (surprisal, -1) if surprisal == surprisal else (0.0, -1)
    if is_routed and terms[SERIES] == terms[SERIES]:
        if terms[SERIES] >= score:
            score, main_term = terms[SERIES], SERIES
        score = max(0.0, score - np.log(2.0) * (surprisal == surprisal))
    largest = count = 0
    largest_value = -np.inf
    # An uncalibrated sum is the population term itself.
    for term in range(0 if calibrator.tail_slope else LOCAL + 1, TERM_COUNT):
        if terms[term] == terms[term] and term != EVIDENCE and not (term == SERIES and is_routed):
            count += 1
            if terms[term] > largest_value:
                largest, largest_value = term, terms[term]
    share = settings.scoring.exploration_share
    if not count and score > 0:  # the sum has the whole alert rate
        score -= np.log1p(-share)
    elif largest_value > score:
        corrected = largest_value - np.log(count * (1 - share) / share)
        excess = corrected - settings.incidents.opening_score
        if excess > 0:  # it opens an incident, but the main terms decide the order of the highest scores
            corrected += np.log1p(excess) - excess
        if corrected > score:
            score, main_term = corrected, largest
    result.score = score
    result.main_term = main_term
    return surprisal
