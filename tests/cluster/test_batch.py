"""Tests of `kmeans`, `global_kmeans` and `select_k` on dense input."""

import numpy as np
import pandas as pd
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from reference import compute_inertia, compute_squared_distances, sample_blobs
from sklearn.datasets import load_iris
from sklearn.metrics import silhouette_score

from streamkm import InputError, global_kmeans, kmeans, select_k
from streamkm.cluster.batch.kdtree import compute_bucket_centers
from streamkm.cluster.batch.points import Points
from streamkm.kernels.hartigan import run_hartigan_with_swaps

IRIS = load_iris().data
# The optimal inertias for k = 2 to 10, from Aloise, Hansen and Liberti (2012).
IRIS_OPTIMA = [152.3480, 78.8514, 57.2285, 46.4462, 39.0400, 34.2982, 29.9889, 27.7861, 25.8340]


@given(st.integers(1, 9), st.integers(1, 7), st.integers(1, 12), st.integers(0, 99))
def test_lloyd_matches_reference(d, k, n_iter, seed):
    rng = np.random.default_rng(seed)
    rows, weights = rng.normal(size=(400, d)), rng.random(400)
    result = kmeans(rows, k, init=rows[:k], max_iter=n_iter, tol=0, weights=weights)
    np.testing.assert_allclose(result.centers, reference.run_lloyd(rows, rows[:k], weights, n_iter), atol=1e-9)
    assert result.labels.tolist() == compute_squared_distances(rows, result.centers).argmin(axis=1).tolist()
    assert result.inertia == pytest.approx(weights @ compute_squared_distances(rows, result.centers).min(axis=1))


def test_partitioned_lloyd_matches_reference(rng):
    rows = rng.normal(size=(60_000, 8))
    expected = reference.run_lloyd(rows, rows[:12], np.ones(len(rows)), 6)
    np.testing.assert_allclose(kmeans(rows, 12, init=rows[:12], max_iter=6, tol=0).centers, expected, atol=1e-9)


def test_integer_weights_equal_repeated_rows(rng):
    rows, weights = rng.normal(size=(200, 3)), rng.integers(0, 4, 200)
    weighted = kmeans(rows, 4, rows[:4], tol=0, weights=weights)
    repeated = kmeans(rows.repeat(weights, 0), 4, rows[:4], tol=0)
    np.testing.assert_allclose(weighted.centers, repeated.centers)


@pytest.mark.parametrize("init", ["k-means++", "random", "kdtree"])
def test_init_recovers_clusters_at_large_offset(rng, init):
    rows, _, centers = sample_blobs(rng, 900, k=3)
    frame = pd.DataFrame(rows + 1.7e9)
    assert kmeans(frame, 3, init=init, n_init=8).inertia == pytest.approx(compute_inertia(rows, centers), rel=0.02)


def test_empty_cluster_is_relocated(rng):
    rows = sample_blobs(rng, 300, k=3)[0]
    assert len(set(kmeans(rows, 3, init=[rows[0], rows[0], [1e6] * 4]).labels)) == 3


def test_kdtree_splits_on_principal_component():
    rows = np.array([[0, 0], [1, 1], [10, 10], [11, 11]], float)
    assert compute_bucket_centers(Points(rows, np.ones(4)), 2).tolist() == [[0.5, 0.5], [10.5, 10.5]]


def test_hartigan_result_is_optimal_under_single_row_transfers(rng):
    rows, centers = rng.normal(size=(40, 2)), rng.normal(size=(5, 2))
    run_hartigan_with_swaps(rows, np.ones(40), centers, np.empty((0, 2), int))
    labels = compute_squared_distances(rows, centers).argmin(axis=1)

    def compute_partition_cost(labels):
        return sum(rows[labels == c].var(axis=0).sum() * (labels == c).sum() for c in set(labels))

    transfer_costs = [
        compute_partition_cost(np.where(np.arange(40) == i, c, labels)) for i in range(40) for c in range(5)
    ]
    assert (
        min(transfer_costs)
        == pytest.approx(compute_partition_cost(labels))
        == pytest.approx(compute_inertia(rows, centers))
    )


@pytest.mark.parametrize("method", ["exact", "fast"])
def test_global_kmeans_matches_reference(rng, method):
    rows = rng.normal(size=(60, 2))
    centers, expected = rows.mean(axis=0, keepdims=True), []
    for _ in range(3):
        gains = np.maximum(
            compute_squared_distances(rows, centers).min(axis=1) - compute_squared_distances(rows, rows), 0
        ).sum(axis=1)
        candidates = rows if method == "exact" else rows[[gains.argmax()]]
        runs = [reference.run_lloyd(rows, np.vstack([centers, candidate]), np.ones(60), 25) for candidate in candidates]
        centers = min(runs, key=lambda run: compute_inertia(rows, run))
        expected.append(compute_inertia(rows, centers))
    np.testing.assert_allclose(global_kmeans(rows, 4, method).inertias[1:], expected)


def test_auto_method_reaches_optimum_on_iris():
    np.testing.assert_allclose(global_kmeans(IRIS, 10).inertias[1:], IRIS_OPTIMA, rtol=1e-4)


def test_auto_method_is_deterministic():
    assert np.array_equal(global_kmeans(IRIS, 10).centers, global_kmeans(IRIS, 10).centers)


@pytest.fixture(scope="module", params=[("kdtree", 3000), ("auto", 3000), ("auto", 40_000)], ids=str)
def global_fit(request):
    """Rows from 20 Gaussians, their true centroids, and the result of `global_kmeans`."""
    method, row_count = request.param
    rows, _, true_centers = sample_blobs(np.random.default_rng(0), row_count, d=2, k=20, min_distance=8)
    return rows, true_centers, global_kmeans(rows, 20, method)


def test_global_kmeans_recovers_all_clusters(global_fit):
    rows, true_centers, result = global_fit
    assert result.inertia <= compute_inertia(rows, true_centers)


def test_global_kmeans_reports_exact_inertia_for_every_k(global_fit):
    rows, _, result = global_fit
    np.testing.assert_allclose(result.inertias, [compute_inertia(rows, centers) for centers in result.solutions])


def test_coreset_retains_small_remote_cluster(rng):
    rows = np.vstack([sample_blobs(rng, 60_000, k=3)[0], rng.normal(5000, 1, (3, 4))])
    assert sorted(np.bincount(global_kmeans(rows, 4).labels))[0] == 3


@pytest.fixture(scope="module")
def selection_fit():
    """Rows from 6 Gaussians, and the result of `select_k`."""
    rows = sample_blobs(np.random.default_rng(0), 700, d=3, k=6)[0]
    return rows, select_k(rows, 10)


def test_select_k_finds_true_k(selection_fit):
    _, result = selection_fit
    assert (result.k, result.elbow_k, result.silhouette_k) == (6, 6, 6)


def test_silhouettes_match_sklearn(selection_fit):
    rows, result = selection_fit
    expected = [
        silhouette_score(rows, compute_squared_distances(rows, centers).argmin(axis=1))
        for centers in result.solutions[1:]
    ]
    np.testing.assert_allclose(result.silhouettes, [np.nan, *expected], atol=1e-7)


def test_select_k_finds_true_k_from_sampled_silhouettes(rng):
    assert select_k(sample_blobs(rng, 30_000, k=7)[0], 10).k == 7


@pytest.mark.parametrize(("rows", "expected_k"), [([[0.0], [0.0], [5.0], [5.0]], 2), ([[1.0]] * 3, 1)])
def test_select_k_accepts_fewer_distinct_rows_than_k_max(rows, expected_k):
    assert select_k(rows).k == expected_k


@pytest.mark.parametrize("function", [kmeans, global_kmeans])
@pytest.mark.parametrize(
    ("rows", "k", "weights", "message"),
    [
        ([[1.0], [1.0], [2.0]], 3, None, "k=3 is more than the 2 distinct rows"),
        ([[1.0], [2.0]], 2, [1, 0], "more than the 1 distinct"),
        (np.empty((0, 2)), 1, None, "no rows"),
        ([[1.0], [2.0]], 0, None, "k must be"),
        ([[1.0], [2.0]], 1, [1, -1], "row 1 is -1"),
        ([[1.0], [2.0]], 1, [1], "one weight for each of 2 rows"),
        ([[1.0], [2.0]], 1, [0, 0], "all weights are zero"),
        (pd.DataFrame({"a": [1, np.nan]}), 1, None, "'a' is missing in row 1"),
        (pd.DataFrame({"a": [1, np.inf]}), 1, None, "'a' is inf in row 1"),
    ],
)
def test_invalid_input_raises(function, rows, k, weights, message):
    with pytest.raises(InputError, match=message):
        function(rows, k, weights=weights)


def test_init_frame_columns_are_matched_by_name():
    rows, init = pd.DataFrame({"a": [0, 0, 9, 9], "b": [0, 1, 0, 1]}), pd.DataFrame({"b": [0, 0], "a": [0, 9]})
    assert kmeans(rows, 2, init=init).centers.tolist() == [[0, 0.5], [9, 0.5]]
