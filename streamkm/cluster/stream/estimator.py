"""The Python interface of a model that scales its records itself."""

from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy import ndarray

from streamkm.cluster.batch.points import is_cosine
from streamkm.cluster.online.display import render_clusters_html
from streamkm.cluster.online.model import SerializableModel
from streamkm.cluster.stream.model import ClusterModel
from streamkm.cluster.stream.stream_kmeans import StreamKMeans
from streamkm.schema.features import wrap_like_input
from streamkm.schema.input_adapter import InputAdapter
from streamkm.schema.records import Records
from streamkm.schema.schema import Schema

if TYPE_CHECKING:
    from streamkm.checkpoint.stored import Snapshot


class ClusterAttributes:
    """The public attributes of a model that has a `StreamKMeans`."""

    _inputs: InputAdapter

    @property
    def _clusters(self) -> StreamKMeans:
        raise NotImplementedError

    @property
    def seed(self) -> int | None:
        return self._clusters.seed

    @property
    def categorical(self) -> list[Hashable] | None:
        return list(self._inputs.categorical) or None

    @property
    def features(self) -> tuple[Hashable, ...]:
        """The categorical features, then the numeric ones in order of first appearance."""
        return self._inputs.features.names

    @property
    def n_records(self) -> int:
        return self._clusters.record_count

    @property
    def cluster_ids(self) -> list[int]:
        centroids = self._clusters.centroids
        return [] if centroids is None else list(centroids.ids.tolist())

    @property
    def cluster_shares_(self) -> ndarray:
        centroids = self._clusters.centroids
        return np.empty(0) if centroids is None else centroids.shares.copy()

    @property
    def centers(self) -> dict[int, dict[Any, Any]]:
        """Each cluster's centroid in the user's units."""
        centroids = self._clusters.centroids
        if centroids is None:
            return {}
        return dict(zip(self.cluster_ids, centroids.convert_to_records(centroids.centers), strict=True))

    @property
    def events(self) -> list[dict[str, Any]]:
        """The latest 1,000 model changes and drift detections, oldest first."""
        return list(self._clusters.events.recent_events)

    @property
    def ready(self) -> bool:
        """Whether the warm-up is complete. Until then, results come from provisional fits."""
        return self._clusters.is_ready

    def _repr_html_(self) -> str:
        return render_clusters_html(type(self).__name__, self.n_records, self.centers, self.cluster_shares_)


class RecordClusterer(ClusterAttributes, SerializableModel):
    """The model of a `streamkm cluster` job, as `streamkm.load` returns it. It decodes records as that job does."""

    _restored_attributes = "_model", "_inputs"

    def __init__(self, model: ClusterModel, schema: Schema | None) -> None:
        clusters = model.clusters
        self._model = model
        self._inputs = (
            InputAdapter.from_schema(schema)
            if schema
            else InputAdapter(
                clusters.features, clusters.categorical_count, model.time, cosine=is_cosine(clusters.clusterer.metric)
            )
        )

    @property
    def _clusters(self) -> StreamKMeans:
        return self._model.clusters

    def predict_one(self, x: Mapping[Any, Any]) -> int:
        """Return the id of the cluster nearest to the record `x`."""
        return int(self._model.assign(self._inputs.decode_one(x)).clusters[0])

    def predict_many(self, X: Any) -> Any:
        """Return the id of the cluster nearest to each row of `X`."""
        return wrap_like_input(X, self._model.assign(self._inputs.decode_many(X)).clusters, "cluster")

    def learn_one(self, x: Mapping[Any, Any], t: Any = None) -> None:
        """Learn the record `x`. With event times `t`, the half-life is in their unit."""
        self._learn(self._inputs.decode_one(x, t, widen=True), is_timed=t is not None)

    def learn_many(self, X: Any, t: Any = None) -> None:
        """Learn the rows of an array or frame, with the result of calling `learn_one` on each."""
        self._learn(self._inputs.decode_many(X, t, widen=True), is_timed=t is not None)

    def reseed(self) -> bool:
        """Search for better centroids now. Return whether any were found."""
        return self._model.reseed()

    def _learn(self, records: Records, is_timed: bool) -> None:
        if records.raw.size:
            self._model.extend_features(self.features)
            self._clusters.is_timed |= is_timed
            self._model.feed(records)

    def _build_snapshot(self) -> Snapshot:
        from streamkm.checkpoint.models import build_model_snapshot

        return build_model_snapshot(self._model, self._inputs.schema)

    def _restore_snapshot(self, snapshot: Snapshot) -> None:
        from streamkm.checkpoint.models import restore_model

        model, schema = restore_model(snapshot)
        assert isinstance(model, ClusterModel)
        RecordClusterer.__init__(self, model, schema)
