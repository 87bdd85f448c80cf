"""Tests of quantized search, sketch initialization and the sparse kernels against NumPy references."""

import numpy as np
import pytest
import scipy.sparse

from streamkm import kmeans
from streamkm.kernels import int8_dot_product
from streamkm.kernels.nearest import assign_labels


@pytest.fixture(params=[True, False], ids=["int8-if-available", "float32"])
def search_mode(request, monkeypatch):
    monkeypatch.setattr(int8_dot_product, "IS_AVAILABLE", int8_dot_product.IS_AVAILABLE and request.param)


def compute_reference_labels(rows, centers):
    return np.array([np.nansum(np.square(centers - row), axis=1).argmin() for row in rows.astype(float)])


def run_reference_lloyd(rows, centers, n_iter, is_spherical=False):
    centers = centers.astype(float)
    for _ in range(n_iter):
        labels = compute_reference_labels(rows, centers)
        centers = np.array([rows[labels == c].mean(axis=0, dtype=float) for c in range(len(centers))])
        centers /= np.linalg.norm(centers, axis=1, keepdims=True) if is_spherical else 1
    return centers, compute_reference_labels(rows, centers)


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-20, 0), (1e20, 0), (1, 1e6)])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_high_dimensional_labels_match_reference(rng, search_mode, scale, offset, dtype):
    centers = rng.normal(size=(70, 101))
    centers[9] = centers[4]
    pairs = centers[rng.integers(70, size=(2, 300))]
    rows = np.vstack([rng.normal(size=(200, 101)), centers, pairs.mean(axis=0) + rng.normal(0, 1e-4, (300, 101))])
    rows[3, 5] = np.nan
    rows[4, 7] = 1e5
    rows = (rows * scale + offset).astype(dtype)
    centers = centers * scale + offset
    assert assign_labels(rows, centers).tolist() == compute_reference_labels(rows, centers).tolist()


@pytest.mark.parametrize(("k", "blob_count"), [(40, 40), (40, 1), (400, 1)])
def test_high_dimensional_lloyd_matches_reference(rng, search_mode, k, blob_count):
    projection = rng.normal(size=(6, 96))
    means = rng.normal(0, 5, (blob_count, 6))[rng.integers(blob_count, size=1600)]
    rows = (means + rng.normal(size=(1600, 6))) @ projection
    result = kmeans(rows, k, init=rows[:k], max_iter=5, tol=0)
    expected_centers, expected_labels = run_reference_lloyd(rows, rows[:k], 5)
    assert result.labels.tolist() == expected_labels.tolist()
    np.testing.assert_allclose(result.centers, expected_centers, atol=1e-9)


def test_sketch_initialization_recovers_all_clusters(rng):
    true_labels = np.append(rng.integers(59, size=5990), [59] * 10)
    result = kmeans(rng.normal(0, 3, (60, 200))[true_labels] + rng.normal(0, 0.3, (6000, 200)), 60)
    assert len(set(zip(true_labels, result.labels, strict=True))) == len(set(result.labels)) == 60


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_sparse_lloyd_matches_reference(rng, metric):
    rows = rng.random((300, 50)) * (rng.random((300, 50)) < 0.3)
    result = kmeans(scipy.sparse.csc_array(rows), 5, init=rows[:5], max_iter=4, tol=0, metric=metric)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True) if metric == "cosine" else 1
    expected_centers, expected_labels = run_reference_lloyd(rows, rows[:5], 4, metric == "cosine")
    assert result.labels.tolist() == expected_labels.tolist()
    np.testing.assert_allclose(result.centers, expected_centers, atol=1e-12)
    assert result.inertia == pytest.approx(np.square(rows - expected_centers[expected_labels]).sum())
