"""An online k-means learner together with the scaling that defines its coordinates."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
from numpy import ndarray

from streamkm.cluster.online.learner import Learner
from streamkm.cluster.stream.category_counts import CategoryCounts
from streamkm.cluster.stream.centroids import CentroidModel
from streamkm.cluster.stream.recent import select_category_names
from streamkm.cluster.stream.scaling import build_scaling, convert_scaling, extend_scaling, get_scaled_width
from streamkm.kernels.scaling import Scaling


@dataclass
class ScaledKMeans:
    learner: Learner
    scaling: Scaling
    category_counts: tuple[CategoryCounts, ...]
    category_names: dict[float, str]
    path_lengths: ndarray
    """The total distance that each centroid has moved."""

    def build_model(self, features: tuple[Hashable, ...], record_count: int, is_ready: bool) -> CentroidModel:
        state = self.learner.state
        total = state.weights.sum()
        return CentroidModel(
            features,
            self.scaling,
            state.centers.copy(),
            state.weights / total if total > 0 else np.full(len(state.weights), 1 / len(state.weights)),
            np.array(state.ids, np.int32),
            self.category_counts,
            self.category_names,
            self.path_lengths,
            record_count,
            is_ready,
        )

    def count_categories(self, raw: ndarray, is_learned: ndarray, decay: float, names: dict[float, str]) -> None:
        """Decay the category counts, and add the rows of one step. `names` has the names of their categories."""
        if self.category_counts:
            self.category_counts = tuple(
                counts.add_step(raw[is_learned, feature], raw[~is_learned, feature], decay)
                for feature, counts in enumerate(self.category_counts)
            )
            self.scaling = build_scaling(self.scaling.numeric, self.category_counts)
            self.category_names = select_category_names(self.scaling.category_keys, self.category_names | names)

    def add_movement(self, previous_centers: ndarray, previous_ids: list[int]) -> None:
        """Add the distance from each cluster's previous centroid to `path_lengths`. A new cluster starts at 0."""
        centers, ids = self.learner.state.centers, self.learner.state.ids
        if ids != previous_ids:
            indexes = [
                previous_ids.index(cluster) if cluster in previous_ids else len(previous_ids) + index
                for index, cluster in enumerate(ids)
            ]
            previous_centers = np.vstack([previous_centers, centers])[indexes]
            self.path_lengths = np.append(self.path_lengths, np.zeros(len(ids)))[indexes]
        self.path_lengths = self.path_lengths + np.sqrt(np.square(centers - previous_centers).sum(axis=1))

    def set_scaling(self, scaling: Scaling) -> None:
        """Transform all that was learned into the coordinates of `scaling`."""
        previous, self.scaling = self.scaling, scaling
        self.learner.transform_coordinates(lambda z: convert_scaling(z, previous, scaling))

    def append_features(self, count: int) -> None:
        """Add `count` numeric features, which are missing until the next rescaling."""
        self.scaling = extend_scaling(self.scaling, count)
        self.learner.extend_features(get_scaled_width(self.scaling))
