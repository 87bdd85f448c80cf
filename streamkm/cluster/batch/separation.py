"""Scale-invariant statistics of cluster shape, computed on coreset points. They define ISODATA's default criteria.

The *separation* of two groups is the distance between their means, divided by their pooled standard deviation along
the line through the means (Ashman's D). It is 2.7 for the halves of a Gaussian, and 3.5 for those of a uniform
distribution.
"""

import numpy as np
from numpy import ndarray

from streamkm.cluster.batch.kdtree import compute_bucket_centers, project_on_principal_axis
from streamkm.cluster.batch.lloyd import run_lloyd
from streamkm.cluster.batch.points import Points
from streamkm.kernels.distance import compute_pairwise_squared_distances

#: Two groups with a lower separation are one cluster.
MERGE_SEPARATION = 3.6
#: Two groups with a higher separation are two clusters. The hysteresis between the thresholds keeps k from oscillating.
SPLIT_SEPARATION = 4.0
#: The minimum number of records from which a shape is estimated.
MIN_SHAPE_RECORDS = 16
#: The maximum fraction of a group's weight that is trimmed, so that outliers do not inflate its variance.
_TRIM_FRACTION = 0.02


class PointGroup:
    """A set of coreset `points`. `inner_variances` is the per-direction variance of the records merged into each."""

    def __init__(self, points: Points, inner_variances: ndarray) -> None:
        self.points = points
        self.inner_variances = inner_variances
        self.weight = float(points.weights.sum())
        self.mean = points.mean()
        self._squared_distances = compute_pairwise_squared_distances(points.rows, self.mean[None])[:, 0]
        order = self._squared_distances.argsort(kind="stable")[::-1]
        self._inlier_indices = np.sort(order[points.weights[order].cumsum() > _TRIM_FRACTION * self.weight])

    def __getitem__(self, indices: ndarray) -> PointGroup:
        return PointGroup(self.points[indices], self.inner_variances[indices])

    def __or__(self, other: PointGroup) -> PointGroup:
        rows = np.vstack([self.points.rows, other.points.rows])
        weights = np.append(self.points.weights, other.points.weights)
        return PointGroup(Points(rows, weights), np.append(self.inner_variances, other.inner_variances))

    @property
    def rms_radius(self) -> float:
        """The root mean squared distance from the mean."""
        squared_distances = self._squared_distances + self.inner_variances * len(self.mean)
        return float(np.sqrt(np.average(squared_distances, weights=self.points.weights)))

    def compute_variances(self, directions: ndarray) -> ndarray:
        """Return the trimmed variance along each of the unit vectors in `directions`."""
        inliers = self.points[self._inlier_indices]
        projections = (inliers.rows - inliers.mean()) @ directions.T
        squares = projections**2 + self.inner_variances[self._inlier_indices, None]
        return inliers.weights @ squares / inliers.weights.sum()

    def find_remote_points(self, min_ratio: float) -> ndarray:
        """Return a mask of the points near the farthest one and over `min_ratio` median distances from the mean."""
        squared_distances = self._squared_distances
        order = squared_distances.argsort(kind="stable")
        median_index = order[self.points.weights[order].cumsum().searchsorted(self.weight / 2)]
        squared_median = squared_distances[median_index] + self.inner_variances[median_index] * len(self.mean)
        is_near_farthest = (
            compute_pairwise_squared_distances(self.points.rows, self.points.rows[order[-1:]])[:, 0]
            < squared_distances[order[-1]] / 4
        )
        is_remote: ndarray = (squared_distances > min_ratio**2 * squared_median) & is_near_farthest
        return is_remote

    def bisect_points(self) -> ndarray | None:
        """Run 2-means from a split on the principal axis. Return a mask of one cluster, or None if either is empty."""
        is_left = project_on_principal_axis(self.points)[0] <= 0
        if is_left.all() or not is_left.any():
            return None
        initial_centers = np.array([self.points[is_left].mean(), self.points[~is_left].mean()])
        is_left = run_lloyd(self.points, initial_centers).labels == 0
        return is_left if 0 < is_left.sum() < len(is_left) else None

    def find_separated_subset(self, min_weight: float, sample_weight: float) -> ndarray | None:
        """Return a mask of a subset that is separated from the rest, both of at least `min_weight`, or None.

        A mixture of many components can appear unimodal when bisected, so 3 and 6 subclusters are tried as well as 2.
        `sample_weight` is the weight that one sampled record represents. A subcluster with few records requires a
        higher separation.
        """
        min_weight = max(min_weight, MIN_SHAPE_RECORDS * sample_weight)
        for k in (2, 3, 6):
            if len(self.points) < (k if k == 2 else 3 * k) or self.weight < k * min_weight:
                break
            clustering = run_lloyd(self.points, compute_bucket_centers(self.points, k))
            large_clusters = np.flatnonzero(np.bincount(clustering.labels, self.points.weights) >= min_weight)
            if len(large_clusters) < 2:
                continue
            subclusters = [self[clustering.labels == c] for c in large_clusters]
            inverse_counts = np.array([sample_weight / subcluster.weight for subcluster in subclusters])
            thresholds = SPLIT_SEPARATION * (1 + np.sqrt(np.add.outer(inverse_counts, inverse_counts)))
            adjacency = (compute_separations(subclusters) < thresholds) | np.eye(len(subclusters), dtype=bool)
            is_reachable = np.linalg.matrix_power(adjacency, len(subclusters))[0]
            if not is_reachable.all():
                return is_reachable[
                    compute_pairwise_squared_distances(self.points.rows, clustering.centers[large_clusters]).argmin(
                        axis=1
                    )
                ]
        return None


def compute_separations(groups: list[PointGroup]) -> ndarray:
    """Return the matrix of the separations between `groups`, with infinity on the diagonal."""
    means = np.array([group.mean for group in groups])
    distances = np.sqrt(compute_pairwise_squared_distances(means, means))
    variances = np.array(
        [
            group.compute_variances((means - group.mean) / np.where(group_distances > 0, group_distances, 1)[:, None])
            for group, group_distances in zip(groups, distances, strict=True)
        ]
    )
    pooled_std = np.sqrt((variances + variances.T) / 2)
    result = np.divide(distances, pooled_std, out=np.where(distances > 0, np.inf, 0.0), where=pooled_std > 0)
    np.fill_diagonal(result, np.inf)
    return result
