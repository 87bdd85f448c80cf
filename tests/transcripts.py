"""Compares the output of a command with the transcript that a documentation page shows."""

import itertools
import math
import re
from decimal import Decimal

#: Another CPU rounds differently, which can move a few borderline records across the threshold.
RELATIVE_TOLERANCE = 0.01

#: Text that differs between correct runs, and its placeholder.
_VOLATILE_PATTERNS = {
    r"(?<=, in )[\d.]+ s$": "<elapsed>",
    r"\b(?=\d*[a-f])[0-9a-f]{16,}\b": "<hash>",
    r"(?<=streamkm-)[0-9a-f]{8}\b": "<group>",
    r"─+": "<rule>",
}
#: A token is a timestamp, an identifier such as `web-2` or `"59686"`, a number, or any other visible character.
_TOKEN = re.compile(
    r'\d{4}-\d\d-\d\d[T\d:.]*|[A-Za-z_][\w-]*|"\d+"'
    r"|(?P<number>-?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?(?:e[-+]?\d+)?)|\S"
)


def _tokenize(line):
    """Return the tokens of `line`: a `Decimal` for each number, and a string for any other."""
    for pattern, placeholder in _VOLATILE_PATTERNS.items():
        line = re.sub(pattern, placeholder, line)
    return [Decimal(match[0].replace(",", "")) if match["number"] else match[0] for match in _TOKEN.finditer(line)]


def _is_close(actual, expected):
    """Return whether two tokens match. A fraction may also differ by one unit in its last printed digit."""
    if not (isinstance(actual, Decimal) and isinstance(expected, Decimal)):
        return actual == expected
    exponent = min(actual.as_tuple().exponent, expected.as_tuple().exponent)
    is_rounding_error = exponent < 0 and abs(actual - expected) <= Decimal(10) ** exponent
    return is_rounding_error or math.isclose(actual, expected, rel_tol=RELATIVE_TOLERANCE)


def find_mismatches(actual, expected):
    """Return the pairs of lines of `actual` and `expected` that differ in a word, or in a number beyond the tolerance.

    Whitespace is ignored, because the column widths of a table depend on its values.
    """
    return [
        lines
        for lines in itertools.zip_longest(actual.splitlines(), expected.splitlines(), fillvalue="")
        if not all(itertools.starmap(_is_close, itertools.zip_longest(*map(_tokenize, lines))))
    ]
