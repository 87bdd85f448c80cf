"""Tests of the dense distance kernels against NumPy references, and of the thread pool."""

import inspect
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import compute_squared_distances

from streamkm.kernels import distance
from streamkm.kernels.nearest import assign_labels

#: Tuples of (row count, feature count, centroid count, random seed).
CASES = st.tuples(st.integers(1, 90), st.integers(1, 35), st.integers(1, 40), st.integers(0, 999))
SCALES = st.sampled_from([1e-25, 1.0, 1e25])
OFFSETS = st.sampled_from([0, 1e4])
LAYOUTS = {"C": np.ascontiguousarray, "strided": lambda rows: np.repeat(rows, 2, axis=1)[:, ::2]}
DTYPES_AND_LAYOUTS = [("f4", "C"), ("f8", "C"), ("f8", "strided")]


def make_inputs(case):
    n, d, k, seed = case
    rng = np.random.default_rng(seed)
    return rng, rng.normal(size=(n, d)), rng.normal(size=(k, d))


def make_inputs_with_missing_values(dtype, layout, case, scale, offset):
    rng, rows, centers = make_inputs(case)
    rows[rng.random(rows.shape) < 0.02] = np.nan
    return LAYOUTS[layout](((rows + offset) * scale).astype(dtype)), (centers + offset) * scale


@pytest.mark.parametrize(("dtype", "layout"), DTYPES_AND_LAYOUTS)
@given(CASES, SCALES, OFFSETS)
def test_labels_match_reference(dtype, layout, case, scale, offset):
    rows, centers = make_inputs_with_missing_values(dtype, layout, case, scale, offset)
    assert assign_labels(rows, centers).tolist() == compute_squared_distances(rows, centers).argmin(axis=1).tolist()


@pytest.mark.parametrize(("dtype", "layout"), DTYPES_AND_LAYOUTS)
@given(CASES, SCALES, OFFSETS)
def test_bounds_hold_for_reference_distances(dtype, layout, case, scale, offset):
    rows, centers = make_inputs_with_missing_values(dtype, layout, case, scale, offset)
    bounds = np.empty((len(rows), 2))
    assign_labels(rows, centers, bounds)
    sorted_distances = np.sqrt(np.sort(compute_squared_distances(rows, centers), axis=1))
    assert (bounds[:, 0] >= sorted_distances[:, 0]).all()
    assert len(centers) == 1 or (bounds[:, 1] <= sorted_distances[:, 1]).all()


def test_close_centers_are_distinguished_despite_remote_center(rng):
    centers = np.array([[0, 0], [1e-3, 0], [1e9, 1e9], [0, 0]], float)
    rows = rng.normal(0, 1e-3, (500, 2)).astype("f4")
    assert assign_labels(rows, centers).tolist() == compute_squared_distances(rows, centers).argmin(axis=1).tolist()


@pytest.mark.parametrize("invalid_value", [np.inf, -np.inf, 1e200])
def test_invalid_row_is_detected(rng, invalid_value):
    rows = rng.normal(size=(40, 6))
    rows[17, 5] = invalid_value
    assert np.flatnonzero(assign_labels(rows, rows[:3]) == distance.INVALID_LABEL).tolist() == [17]
    assert (distance.find_first_invalid_row(rows), distance.find_first_invalid_row(rows[:17])) == (17, -1)


@given(CASES)
def test_pairwise_distances_match_reference(case):
    _, rows, centers = make_inputs(case)
    np.testing.assert_allclose(
        distance.compute_pairwise_squared_distances(rows, centers), compute_squared_distances(rows, centers)
    )


@given(CASES)
def test_squared_errors_match_reference(case):
    rng, rows, centers = make_inputs(case)
    labels = rng.integers(len(centers), size=len(rows))
    expected = compute_squared_distances(rows, centers)[np.arange(len(rows)), labels]
    np.testing.assert_allclose(distance.compute_squared_errors(rows, centers, labels.astype("i4")), expected)


@given(CASES)
def test_gains_match_reference(case):
    rng, rows, centers = make_inputs(case)
    weights, labels = rng.random(len(rows)), rng.integers(len(centers), size=len(rows))
    squared_distances = compute_squared_distances(rows, centers)
    squared_errors = squared_distances[np.arange(len(rows)), labels]
    expected = weights @ np.maximum(squared_errors[:, None] - squared_distances, 0)
    np.testing.assert_allclose(distance.compute_gains(rows, weights, squared_errors, centers), expected, atol=1e-9)


@given(CASES)
def test_group_distance_sums_match_reference(case):
    rng, rows, centers = make_inputs(case)
    weights, distances, split = rng.random(len(rows)), np.sqrt(compute_squared_distances(rows, centers)), len(rows) // 2
    expected = np.column_stack([weights[group] @ distances[group] for group in (np.s_[:split], np.s_[split:])])
    group_sizes = np.array([split, len(rows) - split])
    np.testing.assert_allclose(distance.sum_distances_by_group(centers, rows, weights, group_sizes), expected)


def compute_label_sum(seed):
    rows = np.random.default_rng(seed).normal(size=(60_000, 8))
    return int(assign_labels(rows, rows[:32]).sum())


def test_thread_pool_supports_concurrent_callers():
    expected = compute_label_sum(0)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(compute_label_sum, [0] * 8)) == [expected] * 8


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_thread_pool_works_after_fork():
    expected = compute_label_sum(0)
    child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(compute_label_sum(0) != expected))
    child.start()
    child.join(60)
    assert child.exitcode == 0


def run_in_subprocess(function, **environment):
    """Call the self-contained `function` in a new interpreter with extra `environment` variables. Return stdout."""
    code = f"{inspect.getsource(function)}\n{function.__name__}()"
    result = subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def print_lane_count_and_label_sum():
    import numpy as np

    from streamkm.kernels.nearest import assign_labels
    from streamkm.kernels.simd import REGISTER_LANES

    rows = np.random.default_rng(0).normal(size=(60_000, 8))
    print(REGISTER_LANES, assign_labels(rows, rows[:32]).sum())


def test_labels_are_independent_of_simd_width():
    output = run_in_subprocess(print_lane_count_and_label_sum, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="")
    assert output.split() == ["4", str(compute_label_sum(0))]


def print_kmeans_result():
    import numpy as np

    import streamkm

    result = streamkm.kmeans(np.random.default_rng(0).normal(size=(80_000, 16)), 24, max_iter=5)
    print(result.centers.tobytes().hex(), result.inertia)


def test_kmeans_is_independent_of_thread_count():
    expected = run_in_subprocess(print_kmeans_result, NUMBA_NUM_THREADS="1")
    assert run_in_subprocess(print_kmeans_result, NUMBA_NUM_THREADS="3") == expected
