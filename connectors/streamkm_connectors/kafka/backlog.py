"""Tracks which partitions have committed messages that are not fetched yet, so that a merge waits only for those."""

import logging
import math
import time
from collections.abc import Callable, Set

from streamkm_connectors.kafka.client import KafkaError, TopicPartition

log = logging.getLogger(__name__)

#: A partition that delivers nothing for this long, as when it has no leader, is not waited for.
STALL_TIMEOUT_SECONDS = 30.0
#: A failed request for end offsets may have blocked the source, so it is not repeated for this long.
_RETRY_DELAY_SECONDS = 30.0
_MAX_AGE_SECONDS = 1.0

type Offsets = dict[TopicPartition, int]


class BacklogTracker:
    """Compares fetch positions with the end offsets that `fetch_end_offsets` last returned.

    Those are last stable offsets. The high watermark in a fetch response includes open transactions, whose messages
    cannot be fetched.
    """

    def __init__(self, fetch_end_offsets: Callable[[list[TopicPartition]], Offsets]) -> None:
        #: False from a stall or a failed request until the backlog ends, since a lagging partition may be missed.
        self.is_complete = True
        self._fetch_end_offsets = fetch_end_offsets
        self._end_offsets: Offsets = {}
        #: The fetch position of each stalled partition.
        self._stalled_positions: Offsets = {}
        self._wait_seconds = 0.0
        self._refresh_time = self._retry_time = -math.inf

    @property
    def lagging(self) -> Set[TopicPartition]:
        """The partitions that have unfetched messages and are not stalled."""
        return self._end_offsets.keys()

    @property
    def is_stale(self) -> bool:
        """Whether `refresh` was last called long enough ago that a busy live stream can afford another call."""
        return time.monotonic() - self._refresh_time > _MAX_AGE_SECONDS

    def set_end_offsets(self, end_offsets: Offsets, positions: Offsets) -> None:
        self._end_offsets = end_offsets
        self.advance(positions)

    def refresh(self, positions: Offsets) -> None:
        """Fetch the end offset of each partition in `positions`."""
        self._refresh_time = time.monotonic()
        try:
            if self._refresh_time >= self._retry_time:
                self.set_end_offsets(self._fetch_end_offsets(list(positions)), positions)
                return
        except KafkaError as error:
            log.warning(
                "partitions may be read out of event-time order, since their end offsets are unknown: %s", error
            )
            self._retry_time = time.monotonic() + _RETRY_DELAY_SECONDS
        self.is_complete = False

    def advance(self, positions: Offsets) -> None:
        """Apply `positions`, the fetch position of every partition that is being read."""
        self._stalled_positions = {
            partition: offset
            for partition, offset in self._stalled_positions.items()
            if positions.get(partition) == offset
        }
        self._end_offsets = {
            partition: end
            for partition, end in self._end_offsets.items()
            if positions.get(partition, end) < end and partition not in self._stalled_positions
        }

    def record_progress(self) -> None:
        self._wait_seconds = 0.0

    def record_wait(self, seconds: float, blocking: Set[TopicPartition], positions: Offsets) -> None:
        """Record a poll of `seconds` in which none of the `blocking` partitions delivered a message."""
        self._wait_seconds += seconds
        if self._wait_seconds > STALL_TIMEOUT_SECONDS:
            log.warning(
                "no message could be fetched from %s for %g s; the other partitions continue, out of event-time order",
                ", ".join(f"{topic}:{index}" for topic, index in sorted(blocking)),
                STALL_TIMEOUT_SECONDS,
            )
            self._stalled_positions |= {partition: positions[partition] for partition in blocking & positions.keys()}
            self._wait_seconds = 0.0
            self.is_complete = False
            self.advance(positions)

    def record_end_of_backlog(self) -> None:
        self.is_complete = not self._stalled_positions
