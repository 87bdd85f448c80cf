"""Coresets: weighted samples on which any set of centroids has approximately the same inertia as on all rows."""

import numpy as np

from streamkm.cluster.batch.lloyd import build_clustering
from streamkm.cluster.batch.points import Points
from streamkm.cluster.batch.seeding import init_kmeans_plus_plus, sample_indices
from streamkm.kernels.nearest import assign_labels


def build_coreset(points: Points, k: int, sample_size: int, rng: np.random.Generator) -> Points:
    """Return a coreset of at most `sample_size` of `points`, for `k` clusters.

    The method is sensitivity sampling (Bachem, Lucic and Krause, Practical coreset constructions for machine learning,
    2017): rows in small clusters and rows far from their centroid have a higher sampling probability.
    """
    pilot_rows = points.take(sample_indices(points.weights, min(sample_size, 8 * k + 256), rng))
    centers = init_kmeans_plus_plus(Points(pilot_rows, np.ones(len(pilot_rows))), k, rng)
    approximation = build_clustering(points, centers, assign_labels(points.rows, centers))
    labels = approximation.labels
    cluster_weights = np.bincount(labels, points.weights, len(centers))
    cluster_terms = 1 / (len(centers) * np.where(cluster_weights > 0, cluster_weights, np.inf))
    sensitivities = approximation.errors
    sensitivities /= approximation.inertia or 1.0
    sensitivities += (cluster_terms + 1 / cluster_weights.sum())[labels]
    sensitivities *= points.weights
    indices, counts = np.unique(sample_indices(sensitivities, sample_size, rng), return_counts=True)
    weights = points.weights[indices] * counts * sensitivities.sum() / (sample_size * sensitivities[indices])
    return Points(points.take(indices), weights, points.is_spherical)
