"""The complete state of a run."""

import os
import uuid
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

from streamkm_connectors.protocols import Columns

from streamkm.anomaly.model import AnomalyModel
from streamkm.anomaly.view import DetectorView
from streamkm.cluster.batch.points import is_cosine
from streamkm.cluster.stream.model import ClusterModel
from streamkm.cluster.stream.view import ClusterView
from streamkm.errors import SnapshotError
from streamkm.pipeline.history import DecimatedHistory
from streamkm.pipeline.processor import StreamModel
from streamkm.pipeline.statistics import RunStatistics
from streamkm.schema.names import matches_any
from streamkm.schema.schema import Schema
from streamkm.schema.vector_fields import get_vector_lengths

Model = ClusterModel | AnomalyModel


@dataclass
class Job:
    #: Both are None until the schema has been inferred.
    model: StreamModel | None = None
    schema: Schema | None = None
    #: The resume state of each source type, and of each sink.
    sources: dict[str, Any] = field(default_factory=dict)
    sinks: dict[str, Any] = field(default_factory=dict)
    statistics: RunStatistics = field(default_factory=RunStatistics)
    #: The first records, until the schema is final.
    inference_sample: list[Columns] = field(default_factory=list)
    #: Identifies the job to Kafka.
    name: str = field(default_factory=lambda: f"streamkm-{uuid.uuid4().hex[:8]}")
    #: The hash key for the pseudonyms of an excluded key field.
    salt: bytes = field(default_factory=lambda: os.urandom(16))
    #: False in a replica, which loads its model from another run.
    is_learning: bool = True

    @classmethod
    def from_model(cls, model: Model | None, schema: Schema | None = None) -> Job:
        """Create a job for an existing `model`. If it has no features yet, they are inferred from the source."""
        if model is None:
            return cls()
        clusters = model.clusters
        if schema is None and clusters.record_count and isinstance(model, AnomalyModel):
            names = [str(name) for name in clusters.features]
            time = None if model.time is None else str(model.time)
            schema = Schema(
                names[clusters.categorical_count :],
                names[: clusters.categorical_count],
                time=time,
                timezone=model.timezone,
            )
            schema = schema.replace_key(list(map(str, model.key_names)))
            lengths = {str(name): length for name, length in model.vectors.lengths.items()}
            schema = replace(
                schema, vector_lengths=lengths | get_vector_lengths(names), cosine=is_cosine(clusters.clusterer.metric)
            )
        return cls(model, schema, statistics=RunStatistics(events_sent=model.events.total_count))

    @property
    def stored_model(self) -> Model | None:
        """The model, unless it is one that a snapshot cannot store, such as a sampler."""
        return self.model if isinstance(self.model, Model) else None

    @property
    def detector(self) -> AnomalyModel | None:
        return self.model if isinstance(self.model, AnomalyModel) else None

    def build_view(self) -> ClusterView | None:
        """Return a copy of the model's state for monitoring, or None if there is no model yet."""
        view = None if self.stored_model is None else self.stored_model.build_view()
        totals: dict[str, Any] = defaultdict(Counter)
        for shard in self.statistics.shards.values():
            for name, counts in shard.items():
                totals[name].update(counts)
        return replace(view, **totals) if isinstance(view, DetectorView) else view

    def replace_model(self, model: StreamModel) -> None:
        """Continue with a new `model`, and drop the history that was recorded in the features of the previous one."""
        self.model = model
        self.statistics.events_sent = model.events.total_count
        self.statistics.recent_alerts = []
        self.statistics.cluster_samples = []
        self.statistics.typical_records = {}

    def change_features(self, target: Any) -> None:
        """Migrate the model to the features and the key of `target`, an untrained model of the same class."""
        assert self.stored_model is not None
        self.model = model = self.stored_model.migrate_to(target)
        self.statistics.recent_alerts = []
        if model.clusters is target.clusters:
            self.statistics.cluster_samples = []

    def purge_excluded_fields(self, schema: Schema) -> None:
        """Remove the values of the fields that `schema` excludes from the history that snapshots store."""

        def is_purged(name: Any) -> bool:
            return matches_any(str(name), schema.excluded) and not schema.is_stored_field(str(name))

        self.statistics.redact_typical_records(schema)
        if any(map(is_purged, self.statistics.history.features)):
            self.statistics.history = DecimatedHistory()
        if self.detector is not None:
            self.detector.incidents.store.purge_features(is_purged)
            events = self.detector.events.recent_events
            for index, event in enumerate(events):
                if "feature" in event and is_purged(event["feature"]):
                    events[index] = {name: value for name, value in event.items() if name not in ("before", "after")}

    def follow(self, learner: Job) -> None:
        """Make this job a replica that scores with the model of `learner`."""
        if learner.build_view() is None:
            raise SnapshotError(
                "the state directory holds no model yet; run without --no-learn first, or use `streamkm fit`"
            )
        if self.detector is not None and learner.detector is not None:
            self.detector.follow(learner.detector)
        else:
            self.model = learner.model
            if self.detector is not None:
                self.detector.forget_incidents()  # the learner reports its own
        assert self.model is not None
        self.is_learning = False
        self.statistics.events_sent = self.model.events.total_count
