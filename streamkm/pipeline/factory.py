"""The factory that builds a job's model once the schema is known."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any

from streamkm import defaults
from streamkm.anomaly.config import Policy
from streamkm.anomaly.model import AnomalyModel
from streamkm.cluster.batch.points import is_cosine
from streamkm.cluster.online.core import OnlineKMeans
from streamkm.cluster.online.minibatch import MiniBatchKMeans
from streamkm.cluster.stream.model import ClusterModel
from streamkm.cluster.stream.stream_kmeans import StreamKMeans
from streamkm.errors import UsageError
from streamkm.pipeline.job import Job, Model
from streamkm.schema.omissions import Omission
from streamkm.schema.options import SchemaOptions
from streamkm.schema.schema import Schema


@dataclass(frozen=True)
class ModelFactory:
    """The model settings that do not depend on the schema."""

    clusterer: OnlineKMeans = field(
        default_factory=lambda: MiniBatchKMeans(defaults.N_CLUSTERS, defaults.HALF_LIFE, defaults.SEED)
    )
    policy: Policy = field(default_factory=Policy)
    seed: int | None = defaults.SEED
    uses_event_time: bool = False
    """Whether the half-life is in event time."""
    categorical: tuple[str, ...] = ()
    is_alerting: bool = True
    """False for the model of `streamkm cluster`."""

    @classmethod
    def from_job(cls, job: Job) -> ModelFactory:
        """Return a factory with the settings of the model in `job`, or with the defaults if it has none."""
        if job.stored_model is None:
            return cls()
        clusters, detector = job.stored_model.clusters, job.detector
        categorical = tuple(map(str, clusters.features[: clusters.categorical_count]))
        policy = Policy() if detector is None else detector.policy
        return cls(clusters.clusterer, policy, clusters.seed, clusters.is_timed, categorical, detector is not None)

    def adapt_schema_options(self, schema_options: SchemaOptions) -> SchemaOptions:
        """Return `schema_options` with the settings that depend on the model."""
        return replace(schema_options, cosine=is_cosine(self.clusterer.metric), clustering=not self.is_alerting)

    def validate_time_field(self, job: Job, time_field: str | None) -> None:
        """Raise `UsageError` if the half-life is in event time, but neither `time_field` nor `job` gives a time."""
        if self.uses_event_time and self.clusterer.half_life and not (time_field or (job.schema and job.schema.time)):
            raise UsageError("the half-life is in event time, so it needs --time FIELD")

    def resolve_policy(self, schema: Schema) -> Policy:
        """Return the policy, with its feature names resolved to those in `schema`."""

        def resolve_names(option: str, by_feature: Mapping[Any, Any] | None) -> dict[Any, Any] | None:
            dropped = schema.get_omitted_fields(Omission.DROPPED)
            active = {name: value for name, value in (by_feature or {}).items() if name not in dropped}
            for name in active:
                if schema.resolve_name(str(name)) not in schema.numeric:
                    raise UsageError(
                        f"{option}: {name!r} is not among the numeric features, {', '.join(schema.numeric)}"
                    )
            return {schema.resolve_name(str(name)): value for name, value in active.items()} or None

        if isinstance(self.policy.adopt_after, timedelta) and not schema.time:
            raise UsageError("--adopt-after is in event time, so it needs --time FIELD")
        direction = resolve_names("--direction", self.policy.direction)
        min_change = resolve_names("--min-change", self.policy.min_change)
        return replace(self.policy, direction=direction, min_change=min_change)

    def create_model(self, schema: Schema) -> Model:
        """Return an untrained model for the features of `schema`."""
        if self.is_alerting:
            return self.create_detector(schema)
        model = ClusterModel(StreamKMeans.create(self.clusterer, self.seed, schema.categorical))
        model.extend_features(schema.features)
        model.clusters.is_timed = self.uses_event_time
        model.set_time_field(schema.time)
        return model

    def create_detector(self, schema: Schema) -> AnomalyModel:
        model = AnomalyModel.create(self.clusterer, self.resolve_policy(schema), self.seed, schema.categorical)
        model.extend_features(schema.features)
        model.population.is_timed = self.uses_event_time
        model.set_time_field(schema.time)
        model.set_key_field(schema.key_fields or schema.key)
        model.timezone = schema.timezone
        return model
