"""A bounded log of the changes to a model."""

from collections import deque
from collections.abc import Iterable
from typing import Any

_MAX_EVENTS = 1000

Event = dict[str, Any]


class EventLog:
    """The latest events of a model, oldest first, and the cumulative count of each event type."""

    def __init__(self, recent_events: Iterable[Event] = (), counts: dict[str, int] | None = None) -> None:
        self.recent_events: deque[Event] = deque(recent_events, _MAX_EVENTS)
        self.counts = dict(counts or {})

    @property
    def total_count(self) -> int:
        """The number of events ever added, including evicted and drained ones."""
        return sum(self.counts.values())

    def add(self, event: Event) -> None:
        self.recent_events.append(event)
        self.counts[event["type"]] = self.counts.get(event["type"], 0) + 1

    def emit_event(self, event_type: str, record_count: int, cluster_ids: list[int], **details: Any) -> None:
        """Add an event about `cluster_ids` that occurred after `record_count` records."""
        self.add({"type": event_type, "records": record_count, "clusters": list(cluster_ids), **details})

    def get_events_since(self, offset: int) -> list[Event]:
        """Return the retained events that were added after the first `offset` events."""
        new_count = self.total_count - offset
        return list(self.recent_events)[-new_count:] if new_count > 0 else []

    def drain_events(self) -> list[Event]:
        """Remove and return the retained events. `counts` is unchanged."""
        events = list(self.recent_events)
        self.recent_events.clear()
        return events
