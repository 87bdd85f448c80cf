"""The incident state machine: pending, open, and closed.

An incident begins at a strong alert, a shift, a stuck value or a silence. It is pending until its kind and its keys are
known, open while its keys or the stream keep it so, and updated when it grows or gets worse.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from streamkm.anomaly.config import PARAMETERS
from streamkm.anomaly.incidents.incident import CRITICAL, INFO, WARNING, Incident, Trigger
from streamkm.anomaly.incidents.store import IncidentStore, get_family
from streamkm.anomaly.results import ALERTS_PAUSED, IN_SHIFT, IS_SERIES, QUIET, SHIFT_ENDED
from streamkm.anomaly.scores import MAX_REASON_COUNT, Reasons

MAX_OPEN_COUNT = 16_384
#: A pending incident is opened after this many alerts of each key, whatever the change-point test then says.
_MAX_PENDING_ALERT_COUNT = 16
#: An incident is updated when its size has grown by these factors.
_UPDATE_FACTOR = 10
_CASE_UPDATE_FACTOR = 2
#: A key joins an incident that gained its last key at most this many of its usual gaps ago.
_JOIN_GAPS = 3
#: The incident of a series that sends nothing expires after this many seconds, or usual gaps if that is longer.
_EXPIRY_SECONDS = 7 * 86_400
_EXPIRY_GAPS = 1000
#: A shift names the features with this share of an alert, with the mean of their last values.
_MIN_LEVEL_SHARE = 0.2
_LEVEL_MEMORY = 16


class Subject(NamedTuple):
    """A record, with the key or the stream that it is evidence about."""

    trigger: Trigger
    key_hash: int
    """0 for the stream."""
    key: str | None
    elapsed: float
    usual_gap: float


@dataclass
class IncidentMachine:
    store: IncidentStore = field(default_factory=IncidentStore)
    suspected_gap: tuple[Trigger, bool] | None = None
    """The first record after a gap that is not confirmed yet, and whether rejected records filled that gap."""

    @property
    def next_deadlines(self) -> tuple[float, float]:
        """The record number and the elapsed time at which `expire` next has work."""
        due = self.store.get_next_due()
        number = min((each.deadline for each in self.store.stream_incidents), default=math.inf)
        return number, math.inf if due is None else due.deadline

    def expire(self, trigger: Trigger, elapsed: float) -> None:
        """Open or close the incidents whose deadlines have come."""
        store = self.store
        for incident in [each for each in store.stream_incidents if each.deadline <= trigger.number]:
            store.close(incident, trigger)
        while (due := store.get_next_due()) is not None and due.deadline <= elapsed:
            if due.is_case:
                store.close(due, trigger)
            elif due.is_announced:
                store.close(due, trigger, "expired, with no recovery seen")
            else:
                store.announce(due, trigger if due.kind == "silence" else None)
                store.set_deadline(due, elapsed + _EXPIRY_SECONDS)

    def add_alert(self, subject: Subject, flags: int, score: float, reasons: Reasons) -> Incident | None:
        """Return the incident that an alert opens or joins, if any."""
        parameters = PARAMETERS.incidents
        store, trigger = self.store, subject.trigger
        feature = reasons[0]["feature"] if reasons else None
        is_series, is_shift = bool(flags & IS_SERIES), bool(flags & IN_SHIFT)
        is_case = bool(subject.key_hash) and not is_series
        is_strong = score >= parameters.opening_score
        incident = self._find_alert_incident(subject, feature, is_series or is_shift, is_strong)
        if incident is None:
            if not (is_strong or is_shift or is_case):
                return None
            incident = self._begin("outliers", subject, reasons, is_case)
            incident.severity = incident.severity if incident.alert_count else INFO

        before = incident.kind, incident.severity, len(incident.main_features)
        incident.alert_count += 1
        if score > incident.peak_score:
            incident.peak_score, incident.reasons = score, reasons
        if is_strong and feature not in incident.main_features:
            incident.main_features.append(feature)
        if is_shift and not is_case:
            incident.kind = "shift"
        severity = CRITICAL if score >= parameters.critical_score else WARNING if is_strong or is_shift else INFO
        incident.severity = max(incident.severity, severity)
        if not is_case:
            _update_levels(incident.levels, reasons)
        if is_strong or is_series or is_shift or is_case:
            incident.last_record = trigger.number
            store.set_deadline(incident, _get_alert_deadline(incident, subject, is_series))

        factor = _CASE_UPDATE_FACTOR if is_case else _UPDATE_FACTOR
        has_grown = incident.alert_count >= factor * max(factor, incident.reported_size)
        if incident.is_announced:
            if has_grown or before != (incident.kind, incident.severity, len(incident.main_features)):
                store.update(incident, trigger)
        elif is_case or is_shift or incident.alert_count >= _MAX_PENDING_ALERT_COUNT * max(1, incident.key_count):
            store.announce(incident)
        while len(store.incidents) > MAX_OPEN_COUNT and (due := store.get_next_due()) is not None:
            store.close(due, trigger, "closed early, since too many incidents are open")
        return incident

    def add_normal_record(self, subject: Subject, flags: int) -> None:
        """Take a record that is no alert, but whose `flags` say that alerts or a shift have stopped."""
        incident = self.store.find(subject.key_hash, "outliers")
        if incident is None:
            return
        if flags & ALERTS_PAUSED and not incident.is_announced:
            self.store.announce(incident)
            if subject.key_hash:
                self.store.set_deadline(incident, _get_alert_deadline(incident, subject, is_series=True))
        if flags & SHIFT_ENDED and incident.kind == "shift":
            self.store.release_key(incident, subject.key_hash, subject.trigger, "back to normal")
        elif flags & QUIET and subject.key_hash:
            self.store.release_key(incident, subject.key_hash, subject.trigger, "")

    def end_shift(self, subject: Subject) -> Reasons:
        """Close the incident of a shift that has been rebaselined. Return its levels."""
        incident = self.store.find(subject.key_hash, "outliers")
        if incident is None:
            return []
        self.store.release_key(incident, subject.key_hash, subject.trigger, "this is the new normal")
        return incident.levels

    def set_stuck(self, subject: Subject, feature: Any, value: float, repeat_count: int) -> None:
        reason = {"feature": feature, "value": value, "repeats": repeat_count}
        incident = self.store.find(subject.key_hash, "stuck")
        if incident is None:
            incident = self._begin("stuck", subject, [reason])
            if not subject.key_hash:
                self.store.announce(incident)
        elif feature not in incident.features:
            incident.reasons = [*incident.reasons, reason]
            if len(incident.reasons).bit_count() == 1:
                self.store.update(incident, subject.trigger)

    def clear_stuck(self, subject: Subject) -> None:
        """Take a record after which none of its series' features is stuck."""
        if (incident := self.store.find(subject.key_hash, "stuck")) is not None:
            self.store.release_key(incident, subject.key_hash, subject.trigger, "it varies again")

    def begin_silence(self, subject: Subject, start_time: float, kind: str = "silence") -> None:
        """Note that a key, or the stream, has had no usable record since `start_time`."""
        if self.store.find(subject.key_hash, "silence") is None:
            incident = self._begin(kind, subject, [])
            incident.started = min(incident.started, start_time)
            if incident.key_count != 1:
                incident.severity = CRITICAL
            if not subject.key_hash:
                self.store.announce(incident, subject.trigger)
                self.announce_pending()

    def end_silence(self, subject: Subject) -> bool:
        """Return whether the key, or the stream, was silent."""
        if (incident := self.store.find(subject.key_hash, "silence")) is not None:
            self.store.announce(incident, subject.trigger)
            self.store.release_key(incident, subject.key_hash, subject.trigger, "records are coming again")
        return incident is not None

    def release_evicted_key(self, key_hash: int, trigger: Trigger) -> None:
        for family in "outliers", "stuck", "silence":
            if (incident := self.store.find(key_hash, family)) is not None:
                self.store.release_key(incident, key_hash, trigger, "its key was evicted, with no recovery seen")

    def keep_features(self, features: Sequence[Hashable]) -> None:
        """Close the incidents of stuck values whose features are not among `features`."""
        for incident in [each for each in self.store.incidents.values() if each.kind == "stuck"]:
            if not set(incident.features) & set(features):
                self.store.close(incident, incident.origin, "its feature is no longer used")

    def announce_pending(self) -> None:
        """Open the incidents that wait for further records, since none will come soon."""
        for incident in self.store.get_pending():
            self.store.announce(incident)

    def _find_alert_incident(
        self, subject: Subject, feature: Any, is_continuous: bool, is_strong: bool
    ) -> Incident | None:
        """In independent records, an alert belongs to an incident if it has the same cause, or is strong and close."""
        latest = self.store.find(subject.key_hash, "outliers")
        if subject.key_hash or latest is None or is_continuous:
            return latest
        for incident in self.store.stream_incidents:
            if feature in incident.main_features:
                return incident
        is_close = subject.trigger.number - latest.last_record <= PARAMETERS.incidents.series_quiet_count
        return latest if is_strong and is_close else None

    def _begin(self, kind: str, subject: Subject, reasons: Reasons, is_case: bool = False) -> Incident:
        """Return a new pending incident or, for a key, one that other keys have just begun for the same cause."""
        store = self.store
        cause = [reason["feature"] for reason in reasons[:1]]
        for incident in store.joinable.values() if subject.key_hash and not is_case else ():
            is_recent = subject.elapsed - incident.last_join <= _JOIN_GAPS * subject.usual_gap
            if is_recent and get_family(incident.kind) == kind and incident.features[:1] == cause:
                store.add_key(incident, subject.key_hash, subject.key or "")
                incident.last_join = subject.elapsed
                if not incident.alert_count and incident.size >= 2 * incident.reported_size:
                    store.update(incident, subject.trigger)
                return incident
        incident = Incident.begin(kind, subject.trigger, reasons, subject.key)
        incident.is_case, incident.last_join = is_case, subject.elapsed
        if subject.key_hash:
            store.add_key(incident, subject.key_hash, subject.key or "")
            incident.deadline = subject.elapsed + _JOIN_GAPS * subject.usual_gap
        store.add(incident)
        return incident


def _get_alert_deadline(incident: Incident, subject: Subject, is_series: bool) -> float:
    parameters = PARAMETERS.incidents
    if not subject.key_hash:
        quiet_count = parameters.quiet_seconds / subject.usual_gap if subject.usual_gap else math.inf
        quiet_count = min(max(quiet_count, parameters.series_quiet_count), parameters.population_quiet_count)
        return float(subject.trigger.number + int(parameters.series_quiet_count if is_series else quiet_count))
    if incident.is_case:
        return subject.elapsed + parameters.silence_gaps * subject.usual_gap
    if not incident.is_announced:
        return subject.elapsed + _JOIN_GAPS * subject.usual_gap
    return subject.elapsed + max(_EXPIRY_SECONDS, _EXPIRY_GAPS * subject.usual_gap)


def _update_levels(levels: Reasons, reasons: Reasons) -> None:
    for reason in reasons:
        value, against = reason["value"], reason.get("against")
        if reason["share"] < _MIN_LEVEL_SHARE or not isinstance(value, float) or against == "volatility":
            continue
        level = next((each for each in levels if each["feature"] == reason["feature"]), None)
        if level is not None:
            level["after"] += (value - level["after"]) * 2 / _LEVEL_MEMORY
        elif len(levels) < MAX_REASON_COUNT:
            levels.append({"feature": reason["feature"], "before": reason["expected"], "after": value})
            levels[-1] |= {"against": against} if against else {}
