"""Long vectors, such as embeddings. Each field has its own clusters, and its feature is the distance from them."""

import dataclasses
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy import ndarray

from streamkm.anomaly.config import PARAMETERS
from streamkm.cluster.online.learner import Learner, LearnerSettings, compute_step_size
from streamkm.cluster.stream.stream_kmeans import MAX_STEP_SIZE, StreamKMeans, build_stream_learner
from streamkm.kernels.distance import compute_squared_errors
from streamkm.kernels.nearest import assign_labels
from streamkm.schema.records import Records

#: A vector field has this many centroids for each of the model's, since topics are many and small, up to a limit.
_CENTROID_FACTOR = 4
_MAX_CENTROID_COUNT = 1024
#: The usual distance is the median of at least this many of the latest.
_MIN_HISTORY_SIZE = 128


def build_vector_learner(clusters: StreamKMeans) -> Learner:
    half_life = np.inf if clusters.is_timed else build_stream_learner(clusters.clusterer).settings.half_life
    k = min(_MAX_CENTROID_COUNT, _CENTROID_FACTOR * clusters.clusterer.n_clusters)
    return Learner(LearnerSettings(k, half_life, False, MAX_STEP_SIZE, True, clusters.entropy))


@dataclass
class VectorSpace:
    """The clusters of one vector field. A vector is measured against those of the last complete step."""

    learner: Learner
    step_vectors: ndarray
    """The vectors of the open step, and the ids of their records."""
    step_ids: list[Any] = field(default_factory=list)
    distances: ndarray = field(default_factory=lambda: np.empty(0))
    """Those of the latest vectors."""
    typical_ids: dict[int, Any] = field(default_factory=dict)
    """For each cluster, the id of a record that was close to its centroid."""

    def measure(self, vectors: ndarray, ids: list[Any] | None = None) -> tuple[ndarray, list[Any]]:
        """Return each vector's distance over the usual one, and a typical record near it. With `ids`, learn them."""
        ratios = []
        nearest_ids: list[Any] = []
        while (start := len(nearest_ids)) < len(vectors):
            step_size = min(MAX_STEP_SIZE, compute_step_size(self.learner.record_count))
            rows = slice(start, start + step_size - len(self.step_vectors) if ids else None)
            clusters, distances = self._assign(vectors[rows])
            ratios.append(self._compute_ratios(distances))
            nearest_ids += map(self.typical_ids.get, clusters.tolist())
            if ids:
                self.step_vectors = np.concatenate([self.step_vectors, vectors[rows]])
                self.step_ids += ids[rows]
                if len(self.step_vectors) == step_size:
                    self._learn_step()
        return np.concatenate([np.empty(0), *ratios]), nearest_ids

    def _assign(self, vectors: ndarray) -> tuple[ndarray, ndarray]:
        state = self.learner.state
        if not state.ids:
            return np.zeros(len(vectors), np.int32), np.zeros(len(vectors))
        labels = assign_labels(vectors, state.centers)
        return state.get_cluster_ids(labels), np.sqrt(compute_squared_errors(vectors, state.centers, labels))

    def _compute_ratios(self, distances: ndarray) -> ndarray:
        if not len(self.distances):
            return np.ones(len(distances))
        floor, median = np.quantile(self.distances, [PARAMETERS.vectors.floor_quantile, 0.5])
        ratios: ndarray = np.maximum(distances, floor) / (median or self.distances.max() or 1.0)
        return ratios

    def _learn_step(self) -> None:
        """Trim the farthest vectors, or a new topic would soon get a centroid, unless they are a lasting shift."""
        parameters = PARAMETERS.vectors
        distances = self._assign(self.step_vectors)[1]
        weights = np.ones(len(distances))
        if self.learner.warm_up_buffer is None and len(self.distances) >= _MIN_HISTORY_SIZE:
            is_far = distances > np.quantile(self.distances, parameters.trimming_quantile)
            weights[is_far] = is_far.mean() >= parameters.shift_share
        if self.learner.record_count:
            self.distances = np.append(self.distances, distances)[-max(_MIN_HISTORY_SIZE, len(distances)) :]
        self.learner.learn(self.step_vectors, weights)
        self.learner.flush_step()
        self.learner.events.drain_events()
        clusters, distances = self._assign(self.step_vectors)
        for row in np.argsort(-distances, kind="stable").tolist():
            if weights[row]:
                self.typical_ids[int(clusters[row])] = self.step_ids[row]
        self.typical_ids = {each: self.typical_ids[each] for each in self.learner.state.ids if each in self.typical_ids}
        self.step_vectors = self.step_vectors[:0]
        self.step_ids = []


@dataclass
class VectorFeatures:
    spaces: dict[Hashable, VectorSpace] = field(default_factory=dict)

    @property
    def lengths(self) -> dict[Hashable, int]:
        return {name: space.step_vectors.shape[1] for name, space in self.spaces.items()}

    def convert(self, records: Records, clusters: StreamKMeans, learn: bool) -> Records:
        """Return `records` with each long vector replaced by its distance ratio."""
        if not records.vectors:
            return records
        raw = records.raw.copy()
        nearest_ids = {}
        for name, vectors in records.vectors.items():
            if name not in self.spaces and learn:
                self.spaces[name] = VectorSpace(build_vector_learner(clusters), vectors[:0].astype(float))
            rows = np.flatnonzero(~np.isnan(vectors[:, 0]))
            ids = (clusters.record_count + rows).tolist() if records.ids is None else records.ids.take(rows).to_pylist()
            nearest_ids[name] = np.full(len(records), None)
            if name in self.spaces:
                measured = self.spaces[name].measure(vectors[rows], ids if learn else None)
                raw[rows, clusters.features.index(name)], nearest_ids[name][rows] = measured
        return dataclasses.replace(records, raw=raw, vectors={}, nearest_ids=nearest_ids)

    def keep_features(self, features: Sequence[Hashable]) -> None:
        self.spaces = {name: space for name, space in self.spaces.items() if name in features}
