"""The model of `streamkm cluster`, which assigns every record to a cluster and learns it."""

import dataclasses
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from streamkm.cluster.online.events import EventLog
from streamkm.cluster.stream.assignments import Assignments
from streamkm.cluster.stream.stream_kmeans import StreamKMeans
from streamkm.cluster.stream.view import ClusterView
from streamkm.defaults import FIRST_RESULT_RECORD_COUNT
from streamkm.schema.records import Records


@dataclass
class ClusterModel:
    clusters: StreamKMeans
    time: Hashable | None = None
    """The name of the field with the event time."""

    def __post_init__(self) -> None:
        #: The first records, which are assigned once there is a fit on them.
        self._pending: list[Records] = []

    @property
    def events(self) -> EventLog:
        return self.clusters.events

    @property
    def is_ready(self) -> bool:
        return self.clusters.is_ready

    def set_time_field(self, name: Hashable | None) -> None:
        self.time = name
        if name is not None:
            self.clusters.enable_event_time()

    def extend_features(self, features: Sequence[Hashable]) -> None:
        """Use `features`, which are the current ones followed by any new numeric ones."""
        self._pending = [records.pad_features(len(features)) for records in self._pending]
        self.clusters.extend_features(features)

    def migrate_to(self, target: ClusterModel) -> ClusterModel:
        """Return a model with the features of the untrained `target`, which has learned the recent records."""
        if self.clusters.can_extend_to(target.clusters):
            self.extend_features(target.clusters.features)
            self.set_time_field(target.time)
            return self
        if (records := self.clusters.get_recent_records_for(target.clusters)) is not None:
            target.feed(records)
            target.flush()
        target.clusters.continue_from(self.clusters)
        return target

    def assign(self, records: Records) -> Assignments:
        """Assign `records` without changing the model."""
        return Assignments.from_model(records, self.clusters.centroids)

    def feed(self, records: Records, learn: bool = True) -> Assignments:
        """Assign `records` in order, and learn them. Return the assignments that are due: the very first come late.

        Without `learn`, the records are still tested for drift.
        """
        if not (len(records) and (learn or self.is_ready)):
            return self.assign(records)
        parts = []
        start = 0
        while start < len(records):
            chunk = records[start : start + self.clusters.remaining_capacity]
            parts.append(self._feed_chunk(chunk, learn))
            start += len(chunk)
        return Assignments.concatenate(parts)

    def flush(self) -> Assignments:
        """Return the assignments that are still due, from a fit on however few records there are."""
        if self._pending:
            self.clusters.fit_recent()
        return self._release_pending()

    def reseed(self) -> bool:
        return self.clusters.reseed()

    def build_view(self) -> ClusterView | None:
        return ClusterView.from_model(self.clusters)

    def _feed_chunk(self, records: Records, learn: bool) -> Assignments:
        clusters = self.clusters
        is_step_end = len(records) == clusters.remaining_capacity
        is_early = clusters.recent.count < FIRST_RESULT_RECORD_COUNT and not clusters.is_ready
        rows = clusters.recent.append(records, clusters.categorical_count)
        if is_early:
            self._pending.append(dataclasses.replace(records, raw=records.raw.copy()))  # the caller may reuse its array
        labels = clusters.recent.labels[rows] if clusters.is_ready else None
        assignments = Assignments.from_model(records[:0] if is_early else records, clusters.centroids, labels)
        if is_step_end:
            clusters.advance(learn)
        is_release_due = is_early and clusters.recent.count >= FIRST_RESULT_RECORD_COUNT
        return self._release_pending() if is_release_due else assignments

    def _release_pending(self) -> Assignments:
        pending, self._pending = self._pending, []
        return Assignments.concatenate(list(map(self.assign, pending)) or [self.assign(Records.empty())])
