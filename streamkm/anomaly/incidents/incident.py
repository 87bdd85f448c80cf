"""One incident, and its output rows."""

import hashlib
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from streamkm.anomaly.incidents import text
from streamkm.anomaly.scores import Reasons

KINDS = ("outliers", "shift", "stuck", "silence", "rejects")
#: The outliers of a card or an account are counted under this name, apart from the incidents that should page.
CASE = "case"
SEVERITIES = ("info", "warning", "critical")
INFO, WARNING, CRITICAL = range(len(SEVERITIES))
MAX_LISTED_KEY_COUNT = 100


class Trigger(NamedTuple):
    """The record that changes an incident."""

    number: int
    id: Any
    time: float


@dataclass
class Incident:
    id: int
    kind: str
    first_record: int
    first_id: Any
    started: float
    reasons: Reasons
    """Those of its strongest alert, or one for each stuck feature."""
    severity: int = WARNING
    is_case: bool = False
    keys: list[str] = field(default_factory=list)
    """The first of the keys that it is about. It is empty if it is about the whole stream."""
    key_count: int = 0
    active_keys: set[int] = field(default_factory=set)
    """The hashes of the keys that keep it open, or 0 for the stream."""
    alert_count: int = 0
    peak_score: float = 0.0
    main_features: list[Any] = field(default_factory=list)
    """The features that have been the first reason of one of its strong alerts."""
    levels: Reasons = field(default_factory=list)
    """For the main numeric features of its alerts: the value `before`, and the mean of the latest ones as `after`."""
    last_record: int = 0
    last_join: float = 0.0
    """The stream's elapsed time when it last gained a key."""
    deadline: float = math.inf
    """When it is announced or closed unless more happens: a record number for the stream, else an elapsed time."""
    is_announced: bool = False
    reported_size: int = 0
    """Its alerts, or its keys if it has no alerts, as of its last row."""

    @classmethod
    def begin(cls, kind: str, trigger: Trigger, reasons: Reasons, key: str | None) -> Incident:
        """Return a new incident, whose id is the same on a replay."""
        subject = (reasons[0]["feature"], reasons[0].get("value")) if reasons else None
        name = "\0".join(map(str, (*trigger, kind, subject, key)))
        number = int.from_bytes(hashlib.blake2b(name.encode(errors="replace"), digest_size=7).digest()) | 1
        return cls(number, kind, trigger.number, trigger.id, trigger.time, reasons, last_record=trigger.number)

    @property
    def key(self) -> str | None:
        return self.keys[0] if self.key_count == 1 else None

    @property
    def counted_as(self) -> str:
        return CASE if self.is_case else self.kind

    @property
    def size(self) -> int:
        return self.alert_count or self.key_count

    @property
    def origin(self) -> Trigger:
        return Trigger(self.first_record, self.first_id, self.started)

    @property
    def features(self) -> list[Any]:
        return [reason["feature"] for reason in self.reasons]

    def build_row(self, state: str, trigger: Trigger, ending: str = "") -> dict[str, Any]:
        is_move = self.kind == "shift" and bool(self.levels)
        reasons = self.levels if is_move else self.reasons
        scope = text.format_scope(self.key, self.key_count)
        describe = text.describe_shift if is_move else text.describe_stuck if self.kind == "stuck" else None
        subject = "" if self.kind in ("silence", "rejects") else (describe or text.describe_reasons)(reasons, scope)
        is_shared = self.key_count > 1
        return {
            "incident_id": format_incident_id(self.id),
            "state": state,
            "kind": self.kind,
            "severity": SEVERITIES[self.severity],
            "key": self.key,
            "keys": list(self.keys) if is_shared else None,
            "key_count": self.key_count if is_shared else None,
            "id": trigger.id,
            "time": text.format_timestamp(trigger.time),
            "started": text.format_timestamp(self.started),
            "alerts": self.alert_count,
            "peak_score": self.peak_score,
            "reasons": [dict(reason) for reason in reasons],
            "text": "; ".join(filter(None, [subject, self.describe_extent(trigger), ending])),
        }

    def describe_extent(self, trigger: Trigger) -> str:
        """Return a text such as "4 alerts in 20 h"."""
        seconds = trigger.time - self.started
        if self.kind in ("silence", "rejects"):
            subject = "no records" if self.kind == "silence" else "only rejected records"
            duration = f"for {text.format_duration(seconds)}" if seconds > 0 else "lately"
            return f"{subject}{text.format_scope(self.key, self.key_count)} {duration}"
        if self.alert_count < 2:
            return ""
        record_count = max(self.alert_count, trigger.number - self.first_record + 1)
        span = text.format_duration(seconds) if seconds > 0 else text.pluralize(record_count, "record")
        return f"{text.pluralize(self.alert_count, 'alert')} in {span}"


def format_incident_id(number: int) -> str | None:
    """Return an id as output rows give it. 0 stands for no incident."""
    return f"{number:014x}" if number else None
