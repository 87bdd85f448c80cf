"""The one-line texts of alerts and incidents."""

import functools
import math
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from streamkm.anomaly.scores import Alert, Reasons
from streamkm.schema.records import INFINITE

#: A time in this range of seconds is a date. A smaller one counts from an unknown start.
MIN_TIMESTAMP = 1e8
MAX_TIMESTAMP = 2.5e11
_UNITS = ("d", 86_400), ("h", 3600), ("min", 60)
_EXPECTATIONS = {
    "hour": "usually {} at this hour",
    "weekday": "usually {} at this hour on this weekday",
    "last": "expected {}",
}
_MAX_DESCRIBED_REASON_COUNT = 2
_MAX_KEY_LENGTH = 80


def format_value(value: Any) -> str:
    if not isinstance(value, float):
        return "missing" if value is None else str(value)
    if abs(value) >= INFINITE:
        return "infinite"
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e15 else f"{value:.4g}"


@functools.lru_cache(maxsize=1024)
def format_timestamp(seconds: float) -> str | float | None:
    """Return an event time as output rows give it: in ISO 8601 and UTC if it is a date."""
    if not MIN_TIMESTAMP <= seconds < MAX_TIMESTAMP:
        return None if math.isnan(seconds) else seconds
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def format_duration(seconds: float) -> str:
    unit, length = next(((unit, length) for unit, length in _UNITS if seconds >= 2 * length), ("s", 1))
    return f"{seconds / length:,.0f} {unit}"


def pluralize(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_scope(key: str | None, key_count: int = 1) -> str:
    """Return " on key 4412", " on 200 keys", or nothing for the whole stream."""
    if key_count > 1:
        return f" on {key_count:,} keys"
    return "" if key is None else f" on key {key:.{_MAX_KEY_LENGTH}}"


def describe_alert(alert: Alert, key: str | None) -> str:
    return "; ".join(filter(None, [describe_reasons(alert.reasons, format_scope(key)), alert.extent]))


def describe_reasons(reasons: Reasons, scope: str = "") -> str:
    """Return a text such as "cpu 93, usually 14 at this hour"."""
    return _join(_describe_reason, reasons[:_MAX_DESCRIBED_REASON_COUNT], scope) or f"an unusual record{scope}"


def describe_stuck(reasons: Reasons, scope: str) -> str:
    return _join(
        lambda each, scope: f"{each['feature']}{scope} is stuck at {format_value(each['value'])}", reasons, scope
    )


def describe_shift(levels: Reasons, scope: str) -> str:
    """Return a text such as "cpu moved from 14 to 17"."""
    omitted_count = len(levels) - _MAX_DESCRIBED_REASON_COUNT
    more = f"; and {omitted_count} more" if omitted_count > 0 else ""
    return _join(_describe_level, levels[:_MAX_DESCRIBED_REASON_COUNT], scope) + more


def _join(describe: Callable[[dict[str, Any], str], str], reasons: Reasons, scope: str) -> str:
    """Only the first reason names the scope."""
    return "; ".join(describe(reason, "" if index else scope) for index, reason in enumerate(reasons))


def _describe_reason(reason: dict[str, Any], scope: str) -> str:
    feature, against, value = reason["feature"], reason.get("against", ""), reason["value"]
    expected = format_value(reason["expected"])
    match against:
        case "vector":
            nearest = "" if reason["nearest"] is None else f"; the nearest typical record is {reason['nearest']}"
            return f"{feature}{scope} is {value:.2f} times as far from its clusters as usual{nearest}"
        case "pace":
            usual_gap = format_duration(reason["expected"])
            return f"{format_duration(value)} after the last record{scope}, usually {usual_gap}"
        case "hours":
            return f"at {value:02}:00{scope}, usually {reason['expected']:02}:00"
        case "rise":
            return f"{feature}{scope} rises at a rate of {format_value(value)}, usually {expected}"
        case "volatility":
            return f"{feature}{scope} varies unusually around {expected}"
        case "category":
            return f"{feature} {format_value(value)}{scope}, usually {expected} for {reason['category']}"
    return f"{feature} {format_value(value)}{scope}, {_EXPECTATIONS.get(against, 'usually {}').format(expected)}"


def _describe_level(level: dict[str, Any], scope: str) -> str:
    before, after = format_value(level["before"]), format_value(level["after"])
    against = level.get("against", "")
    if against in ("hour", "weekday"):
        return f"{level['feature']}{scope} moved to {after}, {_EXPECTATIONS[against].format(before)}"
    subject = f"the rate of {level['feature']}" if against == "rise" else level["feature"]
    return f"{subject}{scope} moved from {before} to {after}"
