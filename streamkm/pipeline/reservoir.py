"""Keeps a uniform sample of the records for a batch fit, while a detector learns their keys and series."""

import numpy as np
from numpy import ndarray

from streamkm.anomaly.model import AnomalyModel
from streamkm.cluster.online.events import EventLog
from streamkm.cluster.stream.assignments import Assignments
from streamkm.cluster.stream.recent import select_category_names
from streamkm.schema.records import Records

#: The limits on the sample size. `_MIN_ROWS` takes precedence over `_MAX_VALUES`.
MAX_ROWS = 500_000
_MAX_VALUES = 8_000_000
_MIN_ROWS = 4096
#: The buffer is pruned when it exceeds this multiple of the sample size.
_PRUNE_RATIO = 1.5


class ReservoirSampler:
    """Bottom-k sampling: each record draws a random priority, and the lowest priorities are kept in stream order."""

    is_ready = True

    def __init__(self, detector: AnomalyModel) -> None:
        self.detector = detector
        clusters = detector.clusters
        self.events = EventLog()
        self._rng = np.random.default_rng(clusters.seed)
        self._categorical_count = clusters.categorical_count
        self._sample_size = min(MAX_ROWS, max(_MIN_ROWS, _MAX_VALUES // len(clusters.features)))
        self._priority_threshold = 1.0
        self._priorities: list[ndarray] = []
        self._rows: list[ndarray] = []
        self._category_names: dict[float, str] = {}

    def feed(self, records: Records, learn: bool = True) -> Assignments:
        records = self.detector.vectors.convert(records, self.detector.population, learn=True)
        self.detector.feed(records)
        self.detector.forget_incidents()
        priorities = self._rng.random(len(records))
        is_sampled = priorities < self._priority_threshold
        self._priorities.append(priorities[is_sampled])
        self._rows.append(records.raw[is_sampled])
        self._category_names |= records.category_names
        row_count = sum(map(len, self._priorities))
        names_per_feature = len(self._category_names) / (self._categorical_count or 1)
        if max(row_count, names_per_feature) > _PRUNE_RATIO * self._sample_size:
            self._prune_buffer()
        return Assignments.from_model(records, None)

    def flush(self) -> Assignments:
        return Assignments.from_model(Records.empty(), None)

    def get_sample(self) -> Records:
        self._prune_buffer()
        return Records(np.ascontiguousarray(self._rows[0]), category_names=self._category_names)

    def _prune_buffer(self) -> None:
        priorities = np.concatenate(self._priorities)
        if len(priorities) > self._sample_size:
            self._priority_threshold = np.partition(priorities, self._sample_size)[self._sample_size]
        is_sampled = priorities < self._priority_threshold
        self._priorities = [priorities[is_sampled]]
        self._rows = [np.concatenate(self._rows)[is_sampled]]
        self._category_names = select_category_names(self._rows[0][:, : self._categorical_count], self._category_names)
