"""Detects by wall-clock time that a live source is silent. This is the only result that record order does not fix."""

import math
import time

from streamkm.anomaly.config import PARAMETERS
from streamkm.anomaly.model import AnomalyModel
from streamkm.anomaly.series.event_time import MIN_SILENCE_SECONDS

#: Without event times, the silence timeout is estimated after this many arrivals.
_MIN_ARRIVALS = 32
#: The maximum delay of an incident that is waiting for the records that determine its kind.
_MAX_INCIDENT_DELAY_SECONDS = 5.0


class SilenceMonitor:
    """Tracks the wall-clock gaps between arrivals, and reports a gap that exceeds the silence timeout."""

    def __init__(self) -> None:
        self._last_arrival_time = time.monotonic()
        self._arrival_count = 0
        self._total_gap = 0.0
        self._max_gap = 0.0
        self._is_idle = False

    def record_arrival(self) -> None:
        """Record a read that returned records."""
        now = time.monotonic()
        if self._is_idle:  # consecutive reads of a backlog do not measure the inter-arrival time
            gap = min(now - self._last_arrival_time, self._estimate_timeout())
            self._arrival_count += 1
            self._total_gap += gap
            self._max_gap = max(self._max_gap, gap)
        self._last_arrival_time = now
        self._is_idle = False

    def record_empty_read(self, detector: AnomalyModel, has_rejects: bool) -> None:
        """Record a read that returned no valid record, and report a silence to `detector` after the timeout."""
        self._is_idle = True
        idle_seconds = time.monotonic() - self._last_arrival_time
        is_silent = detector.is_silent_after(idle_seconds)
        if is_silent is None:
            is_silent = idle_seconds > self._estimate_timeout()
            if idle_seconds > _MAX_INCIDENT_DELAY_SECONDS + self._min_timeout:
                detector.incidents.announce_pending()
        if is_silent and idle_seconds > self._min_timeout:
            detector.begin_silence(idle_seconds, has_rejects)

    @property
    def _min_timeout(self) -> float:
        """The longest gap so far keeps the pauses of a bursty producer from counting as silence."""
        return PARAMETERS.incidents.silence_factor * self._max_gap

    def _estimate_timeout(self) -> float:
        if self._arrival_count < _MIN_ARRIVALS:
            return math.inf
        mean_gap = self._total_gap / self._arrival_count
        return max(MIN_SILENCE_SECONDS, PARAMETERS.incidents.silence_gaps * mean_gap, self._min_timeout)
