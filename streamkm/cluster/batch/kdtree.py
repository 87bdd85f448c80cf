"""The k-d tree of global k-means (Likas, Vlassis and Verbeek, 2003).

Each node is split by the hyperplane through its mean that is perpendicular to its first principal component.
"""

import heapq

import numpy as np
from numpy import ndarray

from streamkm.cluster.batch.points import Points


def project_on_principal_axis(points: Points) -> tuple[ndarray, float]:
    """Return the coordinates of `points` on their first principal component, and their weighted sum of squares."""
    centered = points.rows - points.mean()
    weighted = centered * np.sqrt(points.weights)[:, None]
    if len(points) < centered.shape[1]:
        axis = np.linalg.eigh(weighted @ weighted.T)[1][:, -1] @ weighted
    else:
        axis = np.linalg.eigh(weighted.T @ weighted)[1][:, -1]
    signed_norm = np.linalg.norm(axis) * np.sign(axis[np.abs(axis).argmax()])
    return centered @ axis / (signed_norm or 1.0), float(np.square(weighted).sum())


def compute_bucket_centers(points: Points, max_buckets: int) -> ndarray:
    """Return the means of up to `max_buckets` leaves, made by repeatedly splitting the one with the largest inertia."""
    leaves: list[tuple[float, int, ndarray, ndarray]] = []

    def push_leaf(indices: ndarray) -> None:
        projections, inertia = project_on_principal_axis(points[indices])
        is_left = projections <= 0
        heapq.heappush(leaves, (-inertia if 0 < is_left.sum() < len(is_left) else 0.0, indices[0], indices, is_left))

    push_leaf(np.flatnonzero(points.weights))
    while len(leaves) < max_buckets and leaves[0][0] < 0:
        _, _, indices, is_left = heapq.heappop(leaves)
        push_leaf(indices[is_left])
        push_leaf(indices[~is_left])
    return np.array([points[indices].mean() for _, _, indices, _ in sorted(leaves, key=lambda leaf: leaf[1])])
