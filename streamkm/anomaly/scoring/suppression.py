"""The tests by which a record over the threshold is no alert: feature filters, and suppression rules."""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from streamkm.anomaly.results import BY_VOLATILITY, FILTERED, NOT_SUPPRESSED
from streamkm.kernels.jit import jit_inline, jit_internal, jit_no_alloc

#: The rows of `PackedRules.bounds`.
LOWER_BOUND, UPPER_BOUND, IS_OPTIONAL = range(3)
#: In place of the code of a missing category.
MISSING_CATEGORY = 0


class PackedRules(NamedTuple):
    """Suppression rules as arrays. A rule restricts each categorical feature, and then the key, to a set of values."""

    reasons: ndarray  # (rules,): the value of `RESULT.suppression`
    bounds: ndarray  # (rules, 3, numeric features)
    offsets: ndarray  # (rules, categorical features + 2): where each set starts in `values`; an empty set allows all
    values: ndarray  # of uint64, sorted within each set


@jit_inline
def _is_allowed(rules: PackedRules, rule: int, column: int, value: np.uint64) -> bool:
    low, stop = rules.offsets[rule, column], rules.offsets[rule, column + 1]
    if low == stop:
        return True
    high = stop
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if rules.values[middle] < value else (low, middle)
    return low < stop and rules.values[low] == value


@jit_internal
def find_rule(rules: PackedRules, raw: ndarray, i: int, key_hash: np.uint64) -> int:
    """Return the index of the first rule that covers row `i`, or -1."""
    categorical_count = rules.offsets.shape[1] - 2
    for rule in range(len(rules.reasons)):
        is_covered = _is_allowed(rules, rule, categorical_count, key_hash)
        for feature in range(categorical_count):
            code = raw[i, feature] if raw[i, feature] == raw[i, feature] else MISSING_CATEGORY
            is_covered &= _is_allowed(rules, rule, feature, np.uint64(code))
        for j in range(rules.bounds.shape[2]):
            value = raw[i, categorical_count + j]
            if value == value:
                is_covered &= rules.bounds[rule, LOWER_BOUND, j] <= value <= rules.bounds[rule, UPPER_BOUND, j]
            else:
                is_covered &= rules.bounds[rule, IS_OPTIONAL, j] > 0
        if is_covered:
            return rule
    return -1


@jit_no_alloc
def find_rules(rules: PackedRules, raw: ndarray, key_hashes: ndarray, out: ndarray) -> None:
    for i in range(len(raw)):
        out[i] = find_rule(rules, raw, i, key_hashes[i])


@jit_internal
def find_suppression(
    rules: PackedRules, filters: ndarray, raw: ndarray, i: int, key_hash: np.uint64, details: ndarray, settings: Any
) -> int:
    """Return why row `i` is no alert, or `NOT_SUPPRESSED`. Features that their filters reject lose their weights."""
    categorical_count = raw.shape[1] - len(filters)
    total = filtered = 0.0
    for column in range(len(details)):
        detail = details[column]
        total += detail.weight
        if 0 <= column - categorical_count < len(filters):
            rule = filters[column - categorical_count]
            has_wrong_direction = detail.change * rule.direction < 0
            has_wrong_direction |= rule.direction != 0 and detail.baseline == BY_VOLATILITY
            if has_wrong_direction or abs(detail.change) < rule.min_change:
                filtered += detail.weight
                detail.weight = 0
    if filtered > (1 - settings.scoring.min_relevant_share) * total:
        return FILTERED
    index = find_rule(rules, raw, i, key_hash)
    return NOT_SUPPRESSED if index < 0 else rules.reasons[index]
