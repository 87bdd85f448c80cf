"""The test of suppression rules, against a reference on Python sets."""

import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from streamkm.anomaly.feedback.rules import SuppressionRule, pack_rules
from streamkm.anomaly.results import TRUSTED
from streamkm.anomaly.scoring.suppression import MISSING_CATEGORY, find_rules
from streamkm.cluster.stream.category_counts import count_categories
from streamkm.cluster.stream.scaling import build_scaling

#: Half of them do not fit a signed integer.
KEY_HASHES = np.array([1, 7, 2**63 + 1, 2**64 - 1], np.uint64)


def make_rule(rng):
    """Return a random rule for one categorical and two numeric features."""
    codes, key_hashes = (rng.permutation(values)[: rng.integers(4)].tolist() for values in (np.arange(4.0), KEY_HASHES))
    lower, upper = rng.integers(-4, 0, 2) * 1.0, rng.integers(0, 4, 2) * 1.0
    return SuppressionRule(lower, upper, rng.random(2) < 0.5, [codes], key_hashes, -1, np.zeros(3))


def is_covered(rule, row, key_hash):
    code, *numbers = row
    return (
        key_hash in (rule.key_hashes or [key_hash])
        and (not rule.categories[0] or (MISSING_CATEGORY if math.isnan(code) else code) in rule.categories[0])
        and all(
            rule.is_optional[j] if math.isnan(value) else rule.lower[j] <= value <= rule.upper[j]
            for j, value in enumerate(numbers)
        )
    )


@given(st.integers(0, 6), st.integers(0, 99))
def test_first_covering_rule_matches_the_reference(rule_count, seed):
    rng = np.random.default_rng(seed)
    rules = [make_rule(rng) for _ in range(rule_count)]
    raw = np.column_stack([rng.integers(1, 5, 200), rng.integers(-4, 5, (200, 2))]).astype(float)
    raw[rng.random(raw.shape) < 0.15] = np.nan
    key_hashes, indexes = rng.choice(KEY_HASHES, 200), np.empty(200, np.int64)
    scaling = build_scaling(np.array([[0.0, 0.0], [1.0, 1.0]]), count_categories(raw[:, :1]))
    find_rules(pack_rules(rules, [TRUSTED] * rule_count, scaling), raw, key_hashes, indexes)
    assert indexes.tolist() == [
        next((index for index, rule in enumerate(rules) if is_covered(rule, row, key_hash)), -1)
        for row, key_hash in zip(raw.tolist(), key_hashes.tolist(), strict=True)
    ]
