"""The comparison on which the walk-through tests depend."""

import pytest
from transcripts import find_mismatches

EQUIVALENT_LINES = {
    "last digit": ("average precision 0.859", "average precision 0.860"),
    "last digit of a small value": ("0.03% of normal records", "0.04% of normal records"),
    "dropped trailing zero": ("usually 2", "usually 2.001"),
    "full precision": ('{"distance":0.34998224928666044}', '{"distance":0.34998225}'),
    "borderline alerts": ("507 alerts", "509 alerts"),
    "thousands separator": ("999 alerts", "1,001 alerts"),
    "column width": (" 5%   9.9%    x", " 5%   10.0%   x"),
    "table width": ("────", "─────"),
    "elapsed time": ("48 clusters, in 1.2 s", "48 clusters, in 35.0 s"),
    "alert id": ('{"alert_id":"c9005f4e1039f683b70e1d0e"}', '{"alert_id":"0b1e77aa5c2d4e6f8091a2b3"}'),
    "consumer group": ("group streamkm-3894e23b", "group streamkm-12345678"),
}
DIFFERENT_LINES = {
    "collapsed metric": ("average precision 0.859", "average precision 0.359"),
    "slightly lower metric": ("average precision 0.859", "average precision 0.840"),
    "percentage": ("79.0%", "75.0%"),
    "small count": ("4 incidents", "5 incidents"),
    "zero count": ("0 rejected", "1 rejected"),
    "large count": ("60,000 records", "6,000 records"),
    "sign": ("moved to -3.5", "moved to 3.5"),
    "exponent": ("1.5e-07", "1.5e-06"),
    "not a number": ("precision 0.859", "precision nan"),
    "detection delay": ("100.0%   0 s", "100.0%   9 s"),
    "unit": ("26 min", "26 h"),
    "identifier": ("on key c437", "on key c438"),
    "hyphenated identifier": ("on key web-200", "on key web-201"),
    "record id": ('{"id":"59686"}', '{"id":"59687"}'),
    "year": ("2026-03-11T18:55:00Z", "2027-03-11T18:55:00Z"),
    "word": ("verdicts: 30 dismissed", "verdicts: 30 confirmed"),
    "extra column": ("271 79.0%", "271 79.0% 3"),
}


@pytest.mark.parametrize(("expected", "actual"), EQUIVALENT_LINES.values(), ids=EQUIVALENT_LINES)
def test_rounding_and_volatile_text_match(expected, actual):
    assert find_mismatches(actual, expected) == []


@pytest.mark.parametrize(("expected", "actual"), DIFFERENT_LINES.values(), ids=DIFFERENT_LINES)
def test_one_changed_value_in_long_output_is_reported(expected, actual):
    context = "features: amount, channel\n" * 50
    assert find_mismatches(context + actual, context + expected) == [(actual, expected)]


def test_missing_line_is_reported():
    assert find_mismatches("first\n", "first\nsecond\n") == [("", "second")]


def test_extra_line_is_reported():
    assert find_mismatches("first\nsecond\n", "first\n") == [("second", "")]
