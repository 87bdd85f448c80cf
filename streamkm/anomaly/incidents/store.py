"""The open incidents, and the log of their changes."""

import heapq
import math
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from streamkm.anomaly.incidents.incident import MAX_LISTED_KEY_COUNT, Incident, Trigger

_MAX_ROW_COUNT = 1000
#: Incidents of these kinds are made of alerts. A key has at most one incident of each family.
_FAMILIES = {"shift": "outliers", "rejects": "silence"}


class IncidentStore:
    def __init__(
        self,
        incidents: Iterable[Incident] = (),
        rows: Iterable[dict[str, Any]] = (),
        opened_counts: dict[str, int] | None = None,
        unsent_rows: Iterable[dict[str, Any]] = (),
    ) -> None:
        #: The incidents that are open or pending, by id.
        self.incidents: dict[int, Incident] = {}
        #: The latest changes, oldest first.
        self.rows = deque(rows, _MAX_ROW_COUNT)
        self.opened_counts = dict(opened_counts or {})
        self.unsent_rows = list(unsent_rows)
        #: Those about the whole stream, oldest first.
        self.stream_incidents: list[Incident] = []
        #: Those about keys that a further key may join: the pending ones, and those that keys share.
        self.joinable: dict[int, Incident] = {}
        self._by_key: dict[tuple[int, str], Incident] = {}
        #: The deadline and the id of each key's incident. An entry is stale if the deadline has changed.
        self._deadlines: list[tuple[float, int]] = []
        for incident in incidents:
            self.add(incident)

    def add(self, incident: Incident) -> None:
        self.incidents[incident.id] = incident
        if not incident.key_count:
            self.stream_incidents.append(incident)
            return
        for key_hash in incident.active_keys:
            self._by_key[key_hash, get_family(incident.kind)] = incident
        if not incident.is_case and (incident.key_count > 1 or not incident.is_announced):
            self.joinable[incident.id] = incident
        self.set_deadline(incident, incident.deadline)

    def find(self, key_hash: int, family: str) -> Incident | None:
        """Return the incident of a key or, for 0, the stream's latest."""
        if key_hash:
            return self._by_key.get((key_hash, family))
        return next((each for each in reversed(self.stream_incidents) if get_family(each.kind) == family), None)

    def add_key(self, incident: Incident, key_hash: int, key: str) -> None:
        if key not in incident.keys:
            incident.key_count += 1
            incident.keys += [key][: MAX_LISTED_KEY_COUNT - len(incident.keys)]
        incident.active_keys.add(key_hash)
        self._by_key[key_hash, get_family(incident.kind)] = incident

    def release_key(self, incident: Incident, key_hash: int, trigger: Trigger, ending: str) -> None:
        """Note that a key, or for 0 the stream, no longer keeps `incident` open."""
        if incident.active_keys <= {key_hash}:
            self.close(incident, trigger, ending)
        else:
            incident.active_keys.remove(key_hash)
            del self._by_key[key_hash, get_family(incident.kind)]

    def set_deadline(self, incident: Incident, deadline: float) -> None:
        incident.deadline = deadline
        if incident.key_count and deadline < math.inf:
            heapq.heappush(self._deadlines, (deadline, incident.id))
            if len(self._deadlines) > 4 * len(self.incidents) + 64:
                self._deadlines = sorted((each.deadline, each.id) for each in self.incidents.values() if each.key_count)

    def get_next_due(self) -> Incident | None:
        """Return the key's incident with the earliest deadline."""
        while self._deadlines:
            deadline, incident_id = self._deadlines[0]
            incident = self.incidents.get(incident_id)
            if incident is not None and incident.deadline == deadline:
                return incident
            heapq.heappop(self._deadlines)
        return None

    def get_pending(self) -> list[Incident]:
        return [each for each in (*self.stream_incidents, *self.joinable.values()) if not each.is_announced]

    def announce(self, incident: Incident, trigger: Trigger | None = None) -> None:
        """Open a pending incident, as of the record that began it unless `trigger` is given."""
        if not incident.is_announced:
            incident.is_announced = True
            if incident.key_count == 1:
                self.joinable.pop(incident.id, None)
            self.opened_counts[incident.counted_as] = self.opened_counts.get(incident.counted_as, 0) + 1
            self._write(incident, "open", trigger or incident.origin)

    def update(self, incident: Incident, trigger: Trigger) -> None:
        if incident.is_announced:
            self._write(incident, "update", trigger)

    def close(self, incident: Incident, trigger: Trigger, ending: str = "") -> None:
        self.announce(incident)
        del self.incidents[incident.id]
        self.joinable.pop(incident.id, None)
        if incident.key_count:
            for key_hash in incident.active_keys:
                del self._by_key[key_hash, get_family(incident.kind)]
        else:
            self.stream_incidents.remove(incident)
        self._write(incident, "closed", trigger, ending)

    def purge_features(self, is_purged: Callable[[Any], bool]) -> None:
        """Remove the values of each feature for which `is_purged` is true. Undelivered rows are unchanged."""
        kept_rows = [row for row in self.rows if not any(is_purged(reason["feature"]) for reason in row["reasons"])]
        self.rows = deque(kept_rows, _MAX_ROW_COUNT)
        for incident in self.incidents.values():
            incident.reasons = [reason for reason in incident.reasons if not is_purged(reason["feature"])]
            incident.levels = [level for level in incident.levels if not is_purged(level["feature"])]

    def drain_updates(self) -> list[dict[str, Any]]:
        """Return the rows that have been written since the last call."""
        rows, self.unsent_rows = self.unsent_rows, []
        return rows

    def _write(self, incident: Incident, state: str, trigger: Trigger, ending: str = "") -> None:
        incident.reported_size = incident.size
        row = incident.build_row(state, trigger, ending)
        self.rows.append(row)
        self.unsent_rows.append(row)


def get_family(kind: str) -> str:
    return _FAMILIES.get(kind, kind)
