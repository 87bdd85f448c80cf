"""Plain NumPy reference implementations of the kernels, and generators of test data."""

import numpy as np


def compute_squared_distances(rows, centers):
    """Return the matrix of squared distances from `rows` to `centers`, ignoring NaN features."""
    return np.nansum((np.asarray(rows, float)[:, None] - centers[None]) ** 2, axis=2)


def compute_inertia(rows, centers):
    """Return the sum of the squared distances from `rows` to their nearest `centers`."""
    return compute_squared_distances(rows, centers).min(axis=1).sum()


def run_lloyd(rows, centers, weights, n_iter):
    """Return the centroids after `n_iter` Lloyd iterations from `centers`."""
    for _ in range(n_iter):
        labels = compute_squared_distances(rows, centers).argmin(axis=1)
        centers = np.array([np.average(rows[labels == c], 0, weights[labels == c]) for c in range(len(centers))])
    return centers


def run_minibatch_kmeans(rows, centers, counts, batch_size):
    """Mini-batch k-means (Sculley, 2010). With a `batch_size` of 1, it is SGD k-means (Bottou and Bengio, 1995)."""
    centers, counts = centers.copy(), counts.copy()
    for start in range(0, len(rows), batch_size):
        batch = rows[start : start + batch_size]
        for row, c in zip(batch, compute_squared_distances(batch, centers).argmin(axis=1), strict=True):
            counts[c] += 1
            centers[c] += (row - centers[c]) / counts[c]
    return centers


def sample_blobs(rng, n, d=4, k=5, min_distance=12.0, proportions=None):
    """Sample `n` rows from `k` unit Gaussians at least `min_distance` apart, mixed in the given `proportions`.

    Return the rows, their labels and the true centroids.
    """
    centers, half_width = [], min_distance * k ** (1 / d)
    while len(centers) < k:
        candidate = rng.uniform(-half_width, half_width, d)
        if all(np.linalg.norm(candidate - center) >= min_distance for center in centers):
            centers.append(candidate)
    labels = rng.choice(k, n, p=proportions)
    return np.array(centers)[labels] + rng.normal(size=(n, d)), labels, np.array(centers)


def convert_to_records(rows, names=None):
    """Return `rows` as dicts with the keys `names`, by default f0, f1 and so on."""
    names = names or [f"f{j}" for j in range(rows.shape[1])]
    return [dict(zip(names, row, strict=True)) for row in rows.tolist()]
