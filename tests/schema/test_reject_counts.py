"""The counts of rejected records between valid ones."""

import pytest
from streamkm_connectors.iterables import batch_of

from streamkm.schema.schema import Schema

#: A valid, a rejected and an empty record.
RECORDS = {"v": {"x": 1}, "r": {"x": "text"}, "e": {"x": None}}


def build_block(pattern):
    return Schema(["x"], []).build_block(batch_of([RECORDS[letter] for letter in pattern]), 0)


@pytest.mark.parametrize(
    ("pattern", "expected"), [("vev", []), ("rrvvrv", [2, 0, 1]), ("vrerv", [0, 2]), ("vrr", [0]), ("rr", [])]
)
def test_reject_counts(pattern, expected):
    assert build_block(pattern).records.reject_counts.tolist() == expected


@pytest.mark.parametrize(("pattern", "expected"), [("v", 0), ("rv", 0), ("rvrer", 2), ("rrr", 3), ("e", 0)])
def test_trailing_reject_count(pattern, expected):
    assert build_block(pattern).trailing_reject_count == expected
