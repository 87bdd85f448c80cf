"""Parsing of formatted numbers: separators, currencies, units as in `512 MiB`, and durations as in `1h 5m`."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy import ndarray


@dataclass(frozen=True)
class Unit:
    dimension: str
    """The values of one field must share a dimension."""
    scale: float = 1.0


#: The dimension of a plain number, and of `3.9 K`.
DIMENSIONLESS = "count"
#: The unit of `00:03:12`, a duration or a time of day in seconds.
CLOCK_UNIT = "clock"
_PREFIX_POWERS = {"": 0, "k": 1, "K": 1, "M": 2, "G": 3, "T": 4, "P": 5}
_SECONDS_PER_UNIT = {
    "ns": 1e-9,
    "us \u00b5s \u03bcs": 1e-6,
    "ms msec": 1e-3,
    "s sec secs second seconds": 1,
    "min mins minute minutes": 60,
    "h hr hrs hour hours": 3600,
    "d day days": 86_400,
    "week weeks": 604_800,
}
_MULTIPLIERS = {"k K": 1e3, "M Mil": 1e6, "Bil bn": 1e9}
_UNITS = {
    **{name: Unit("s", scale) for names, scale in _SECONDS_PER_UNIT.items() for name in names.split()},
    **{name: Unit(DIMENSIONLESS, scale) for names, scale in _MULTIPLIERS.items() for name in names.split()},
    **{
        prefix + binary + base: Unit(base, (1024.0 if binary else 1000.0) ** power)
        for base in ("B", "B/s", "b/s", "bit/s", "bps", "Hz", "W", "Wh", "V", "Pa")
        for prefix, power in _PREFIX_POWERS.items()
        for binary in ("", "i")
    },
    **{prefix + base: Unit(base, scale) for base in "mg" for prefix, scale in (("m", 1e-3), ("", 1), ("k", 1e3))},
    **{"m" + base: Unit(base, 1e-3) for base in "WV"},
}
_NUMBER_WITH_SUFFIX = re.compile(r"(.*\d)(\s*)((?:[^\W\d_]|[°/])(?:[^\W_]|[/²³]){0,7})")
_DATE_SUFFIX = re.compile(r"[ap]m|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec", re.IGNORECASE)
_CLOCK_DURATION = re.compile(r"(?:(\d+) days?,? )?(\d{1,5}):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?")
_COMPOUND_DURATION = re.compile(
    r"(?:PT)?(?:(\d+)d ?)?(?:(\d+)h ?)?(?:(\d+)m(?:in)? ?)?(?:(\d+(?:\.\d+)?)s)?", re.IGNORECASE
)
_SECONDS_PER_GROUP = 86_400, 3600, 60, 1

_SPREADSHEET_ERRORS = "#n/a #div/0! #value! #ref! #name? #num! #null! #error! #nv #wert! #calc!"
_MISSING_TOKENS = frozenset(
    re.split(" ", rf" - -- ? . na n/a n.a. nan -nan nat null none nil <na> \n missing {_SPREADSHEET_ERRORS}")
) | set("\u2013\u2014")
#: The decimal mark of a column in which `1.234` could equally be 1234.
AMBIGUOUS_MARK = "?"
#: A column with more distinct integers than this, and no other values, is not expected to have fractions.
_MIN_INTEGER_COUNT = 20
_CURRENCY_SAMPLE_SIZE = 20
_LITERALS = {
    "true": 1.0,
    "false": 0.0,
    "inf": math.inf,
    "+inf": math.inf,
    "-inf": -math.inf,
    "infinity": math.inf,
    "-infinity": -math.inf,
    "\u221e": math.inf,
}
_PLAIN_FLOAT = r"^-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
#: The most common cells, in which a point cannot be a thousands separator.
_UNAMBIGUOUS_NUMBER = re.compile(r"-?[0-9]{1,20}(\.(?:[0-9]{1,2}|[0-9]{4,20}))?")
_CURRENCY_NAMES = (
    "usd|eur|gbp|chf|jpy|cad|aud|nzd|sek|nok|dkk|isk|pln|czk|huf|ron|bgn|rub|uah|try|inr|pkr|cny|rmb|hkd|sgd|twd|krw|thb"
    "|idr|myr|php|vnd|brl|mxn|ars|clp|cop|zar|ngn|kes|egp|aed|sar|ils|kr|rs|rp|rm|s?fr|zł|kč|lei|\u0440\u0443\u0431|euros?|元|円"
)
_CURRENCY = rf"(?:\s*(?:(?:us|ca|au|nz|hk|mx|[racs])?\$|[£-¥\u20a0-\u20bf]|(?:{_CURRENCY_NAMES})\.?)\s*)?"
_ACCOUNTING_ZERO = re.compile(rf"{_CURRENCY}-{_CURRENCY}")
_TEXT_FORMULA = re.compile(r'="(.*)"')
_FORMATTED_NUMBER = re.compile(
    rf"{_CURRENCY}(?P<open>\()?(?P<sign>[-+]?){_CURRENCY}(?P<inner_sign>[-+]?)"
    r"(?P<digits>[.,]?[0-9](?:[0-9.,]|[\s'\u2019](?=[0-9]{3}))*)(?P<exponent>e[-+]?[0-9]+)?"
    rf"(?P<percent>\s*%)?{_CURRENCY}(?P<trailing_sign>-?)(?(open)\))(?:\s*(?:cr|(?P<debit>dr|db))\.?)?"
)
_DIGITS_BY_MARK = {
    mark: re.compile(
        rf"(?:[1-9]\d{{0,2}}(?:(?:[{group}]\d{{3}})+|(?:[{group}]\d\d)+[{group}]\d{{3}})|\d*)(?:[{mark}]\d*)?"
    )
    for mark, group in ((".", ", "), (",", ". "))
}
_MAX_CELL_LENGTH = 400
#: Translates the Unicode minus sign and the full-width forms of East Asian keyboards.
_TO_ASCII = {0x2212: ord("-")} | {code + 0xFEE0: code for code in range(ord("!"), ord("~") + 1)}


@dataclass(frozen=True)
class NumberFormat:
    """The format of one field's numbers."""

    decimal_mark: str = ""
    """`.`, `,`, `AMBIGUOUS_MARK`, or empty if it is unknown."""
    unit: str = ""
    """The unit to which values are converted."""
    missing_tokens: frozenset[str] = frozenset()
    """Additional lower-case strings that denote a missing value."""


_DEFAULT_FORMAT = NumberFormat()


class AmbiguousNumber(str):
    """The error message for a cell whose value depends on the decimal mark. Callers test for this type."""


def get_unit(name: str) -> Unit:
    """Return the unit called `name`. An empty name is dimensionless, and an unknown one is its own dimension."""
    return _UNITS.get(name) or Unit(name or DIMENSIONLESS)


def get_conversion_factor(source_unit: str, target_unit: str) -> float | None:
    """Return the factor from `source_unit` to `target_unit`, or None if their dimensions differ."""
    source, target = get_unit(source_unit), get_unit(target_unit)
    if not source_unit:
        return 1 / target.scale if target.dimension == DIMENSIONLESS else 1.0
    if {source.dimension, target.dimension} == {"m", "s"}:  # next to a duration, `m` means minutes
        source, target = (Unit("s", 60) if unit == _UNITS["m"] else unit for unit in (source, target))
    return source.scale / target.scale if source.dimension == target.dimension else None


def _split_unit(text: str) -> tuple[str, str]:
    """Split `text` into an unvalidated number and a unit name. A duration is converted to seconds."""
    clock = _CLOCK_DURATION.fullmatch(text)
    match = clock or _COMPOUND_DURATION.fullmatch(text)
    if match and (clock or sum(map(bool, match.groups())) > (not text.startswith("PT"))):
        groups = zip(match.groups(), _SECONDS_PER_GROUP, strict=True)
        return f"{sum(float(group or 0) * scale for group, scale in groups):.9f}", CLOCK_UNIT if clock else "s"
    match = _NUMBER_WITH_SUFFIX.fullmatch(text)
    if match and (match[3] in _UNITS or match[3][0] == "°" or (match[2] and not _DATE_SUFFIX.match(match[3]))):
        return match[1], match[3]
    return text, ""


def cast_to_string(values: pa.Array) -> pa.Array:
    """Return `values` as a string array."""
    return values if pa.types.is_string(values.type) else values.cast(pa.string())


def parse_candidates(text: str) -> dict[str, float]:
    """Return the value of `text`, in its own unit, for each valid decimal mark. Empty if `text` is not a number."""
    return parse_with_unit(text)[0]


def parse_with_unit(text: str) -> tuple[dict[str, float], str]:
    """Return the result of `parse_candidates` for `text`, and the name of its unit."""
    if match := _UNAMBIGUOUS_NUMBER.fullmatch(text):
        return dict.fromkeys("." if match[1] else ".,", float(text)), ""
    text = text.strip().translate(_TO_ASCII).removeprefix("'")
    if len(text) > _MAX_CELL_LENGTH:
        return {}, ""
    formula = _TEXT_FORMULA.fullmatch(text)
    text = formula[1] if formula else text
    if candidates := _parse_unitless(text.lower()):
        return candidates, ""
    number, unit = _split_unit(text)
    candidates = _parse_unitless(number.lower()) if unit else {}
    return candidates, unit if candidates else ""


def _parse_unitless(text: str) -> dict[str, float]:
    if text in _MISSING_TOKENS or text in _LITERALS:
        return dict.fromkeys(".,", _LITERALS.get(text, math.nan))
    match = _FORMATTED_NUMBER.fullmatch(text)
    if match is None:
        return dict.fromkeys(".,", 0.0) if _ACCOUNTING_ZERO.fullmatch(text) else {}
    accounting_sign = "-" if match["open"] or match["debit"] else ""
    signs = match["sign"] + match["inner_sign"] + match["trailing_sign"] + accounting_sign
    digits = re.sub(r"[\s'\u2019]", " ", match["digits"])
    factor = (-1 if signs == "-" else 1) / (100 if match["percent"] else 1)
    return {
        mark: factor * float(re.sub(rf"[^\d{mark}]", "", digits).replace(",", ".") + (match["exponent"] or ""))
        for mark, pattern in _DIGITS_BY_MARK.items()
        if len(signs) < 2 and pattern.fullmatch(digits)
    }


def _is_ambiguous(candidates: dict[str, float]) -> bool:
    return len(candidates) == 2 and abs(candidates["."] - candidates[","]) > 0


def is_missing(text: str | None) -> bool:
    """Return whether `text` is None or a standard token for a missing value."""
    return text is None or text.strip().lower() in _MISSING_TOKENS


def infer_column_marks(columns: dict[str, list[str]], delimiter: str) -> dict[str, str]:
    """Infer the decimal mark of each of `columns` from its own cells, or else from the other columns.

    If `delimiter` is a comma, a comma inside a cell is a thousands separator unless the data shows otherwise.
    """
    parsed_columns = {name: [parse_candidates(cell) for cell in set(column)] for name, column in columns.items()}
    column_marks = {
        name: _find_majority_mark(next(iter(cell)) for cell in cells if len(cell) == 1)
        for name, cells in parsed_columns.items()
    }
    file_mark = _find_majority_mark(mark for mark in column_marks.values() if mark)
    marks = {}
    for name, cells in parsed_columns.items():
        ambiguous = list(filter(_is_ambiguous, cells))
        are_thousands = file_mark and ambiguous and all(abs(cell[file_mark]) >= 1000 for cell in ambiguous)
        # Thousands are plausible only next to smaller values; otherwise this column may use another mark.
        has_small_values = any(abs(cell.get(file_mark, math.nan)) < 1000 for cell in cells)
        # A column of values like 923 and 1.061 more likely holds grouped integers than fractions.
        integer_count = sum(0 < abs(cell.get(".", 0)) == abs(cell.get(",", 0)) for cell in cells)
        is_grouped = delimiter != "," and not file_mark and integer_count > (1 if ambiguous else _MIN_INTEGER_COUNT)
        is_currency = any(symbol in cell for symbol in "$£¥₹" for cell in columns[name][:_CURRENCY_SAMPLE_SIZE])
        is_ambiguous = ((are_thousands and not has_small_values) or is_grouped) and not is_currency
        default_mark = "." if (delimiter == "," and integer_count) or is_currency else ""
        marks[name] = column_marks[name] or (AMBIGUOUS_MARK if is_ambiguous else file_mark or default_mark)
    return marks


def _find_majority_mark(marks: Iterable[str]) -> str:
    votes = list(marks)
    return next((mark for mark in ".," if votes.count(mark) > 0.8 * len(votes)), "")


def parse_numbers(values: pa.Array, number_format: NumberFormat = _DEFAULT_FORMAT) -> tuple[ndarray, dict[int, str]]:
    """Return `values` as floats, with NaN where missing or invalid, and an error message for each invalid row."""
    numbers, errors = _parse_column(values, number_format)
    if sentinels := [token["."] for token in map(parse_candidates, number_format.missing_tokens) if "." in token]:
        numbers = np.where(np.isin(numbers, sentinels), np.nan, numbers)
    return numbers, errors


def _parse_column(values: pa.Array, number_format: NumberFormat) -> tuple[ndarray, dict[int, str]]:
    factor = get_conversion_factor("", number_format.unit) or 1.0  # for a plain number among values like `3.9 K`
    if not pa.types.is_string(values.type):
        if pa.types.is_decimal(values.type):
            values = values.cast(pa.string())  # the direct cast is not correctly rounded
        floats = values if pa.types.is_float64(values.type) else values.cast(pa.float64(), safe=False)
        numbers = floats.to_numpy(zero_copy_only=False)
        return (numbers if factor == 1 else numbers * factor), {}
    is_plain = pc.match_substring_regex(values, _PLAIN_FLOAT if number_format.decimal_mark in ("", ".") else r"^-?\d+$")
    numbers = pc.if_else(is_plain, values, None).cast(pa.float64()).to_numpy(zero_copy_only=False, writable=True)
    numbers *= factor
    formatted_rows = np.flatnonzero(~is_plain.fill_null(True).to_numpy(zero_copy_only=False))
    cells = values.take(formatted_rows).to_pylist()
    results = {cell: parse_number(cell, number_format) for cell in set(cells)}
    errors = {}
    for row, cell in zip(formatted_rows.tolist(), cells, strict=True):
        result = results[cell]
        if isinstance(result, str):
            errors[row] = result
        else:
            numbers[row] = result
    return numbers, errors


def parse_number(cell: str, number_format: NumberFormat) -> float | str:
    """Return the value of `cell` in the unit of `number_format`, or an error message."""
    if cell.strip().lower() in number_format.missing_tokens:
        return math.nan
    candidates, unit = parse_with_unit(cell)
    factor = get_conversion_factor(unit, number_format.unit)
    if not candidates or factor is None:
        return format_number_error(cell, number_format.unit)
    mark = number_format.decimal_mark
    if mark not in candidates and _is_ambiguous(candidates) and (mark or "," in cell):
        return AmbiguousNumber(
            f"is {cell!r:.60}, which could have a decimal mark or a thousands separator;"
            " give --decimal . or --decimal ,"
        )
    return factor * candidates.get(mark, next(iter(candidates.values())))


def format_number_error(value: object, unit: str = "") -> str:
    """Return the error message for a `value` that is not a number in `unit`."""
    return f"is {value!r:.60}, which is not a number" + (f" in {unit}" if unit else "")
