"""Scaling, the distance to measure, the drift moments and the category counts, against NumPy references."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import compute_squared_distances, sample_blobs

from streamkm import MiniBatchKMeans
from streamkm.anomaly.config import PARAMETERS
from streamkm.anomaly.population import PopulationModel, measure, pack_population
from streamkm.anomaly.scoring.distance_to_measure import DISTANCE_LEVELS, MIN_SQUARED_DISTANCE
from streamkm.cluster.stream.category_counts import MAX_CATEGORIES, CategoryCounts
from streamkm.cluster.stream.drift import DriftMonitor, DriftStatistics
from streamkm.cluster.stream.drift_moments import MAX_DEVIATION, add_moments, compute_mean_shifts
from streamkm.cluster.stream.scaling import apply_scaling, build_scaling, invert_scaling

#: The feature count, the centroid count and the seed.
KERNEL_CASES = st.integers(1, 9), st.integers(1, 60), st.integers(0, 99)
EMPTY = np.empty(0)


def make_scaled_rows(rng, d):
    """Return heavy-tailed rows with missing values, a random scaling, and the rows as the reference scales them."""
    rows = rng.standard_cauchy((50, d))
    center, inverse_scale = rng.normal(size=d), rng.uniform(0.1, 9, d)
    rows[rng.random(rows.shape) < 0.1] = np.nan
    u = (rows - center) * inverse_scale
    z = np.where(np.abs(u) > 6, np.sign(u) * (24 * np.abs(u / 6) ** 0.25 - 18), u)
    return rows, build_scaling(np.array([center, inverse_scale]), []), z


def measure_random_rows(d, k, seed):
    """Return the kernel's results, the reference's squared distances, and each centroid's count of 1,000 records."""
    rng = np.random.default_rng(seed)
    rows, scaling, z = make_scaled_rows(rng, d)
    centers, counts = rng.normal(size=(k, d)), rng.multinomial(1000, rng.dirichlet(np.ones(k)))
    population = pack_population(scaling, centers, counts / 1000, 1000, np.ones(1, DISTANCE_LEVELS))
    return measure(population, rows)[0], compute_squared_distances(z, centers), counts


@given(st.integers(1, 9), st.integers(0, 99))
def test_scaling_matches_the_reference(d, seed):
    rows, scaling, z = make_scaled_rows(np.random.default_rng(seed), d)
    np.testing.assert_allclose(apply_scaling(rows, scaling), z)


@given(st.integers(1, 9), st.integers(0, 99))
def test_inverse_scaling_restores_the_rows(d, seed):
    rows, scaling, z = make_scaled_rows(np.random.default_rng(seed), d)
    np.testing.assert_allclose(invert_scaling(z, scaling), rows, atol=1e-9)


@given(*KERNEL_CASES)
def test_nearest_centroid_matches_the_reference(d, k, seed):
    results, squared_distances, _ = measure_random_rows(d, k, seed)
    assert results["label"].tolist() == squared_distances.argmin(axis=1).tolist()
    np.testing.assert_allclose(results["distance"] ** 2, squared_distances.min(axis=1), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("scope", ["local", "global"])
@given(*KERNEL_CASES)
def test_distance_to_measure_matches_the_reference(scope, d, k, seed):
    results, squared_distances, counts = measure_random_rows(d, k, seed)
    # The reference repeats each centroid once for each of its records, and averages over the nearest records.
    neighbor_count = round(1000 * getattr(PARAMETERS.population, f"{scope}_mass"))
    expected = np.sort(squared_distances.repeat(counts, axis=1), axis=1)[:, :neighbor_count].mean(axis=1)
    np.testing.assert_allclose(np.exp(2 * results[f"{scope}_distance"]), expected + MIN_SQUARED_DISTANCE, rtol=1e-3)


@given(*KERNEL_CASES)
def test_drift_moments_match_the_reference(d, k, seed):
    rng = np.random.default_rng(seed)
    z = make_scaled_rows(rng, d)[2]
    centers = rng.normal(size=(k, d))
    labels = compute_squared_distances(z, centers).argmin(axis=1)
    moments, distance_moments = np.zeros((3, k, d)), np.zeros((3, k))
    add_moments(z, centers, labels.astype("i4"), moments, distance_moments)
    residuals = np.clip(z - centers[labels], -MAX_DEVIATION, MAX_DEVIATION)
    is_member = labels == np.arange(k)[:, None]
    for power in range(3):
        powers = np.where(np.isnan(residuals), 0, (centers[labels] + residuals) ** power)
        np.testing.assert_allclose(moments[power], is_member @ powers, atol=1e-9)
        np.testing.assert_allclose(distance_moments[power], is_member @ np.nansum(residuals**2, axis=1) ** (power / 2))


def test_mean_shifts_match_the_reference(rng):
    old, new = rng.normal(0, 1, (90, 3)), rng.normal(1, [0.5, 1, 2], (40, 3))
    moments = [np.array([(rows**power).sum(axis=0, keepdims=True) for power in range(3)]) for rows in (old, new)]
    shifts, squared_z_scores = np.zeros((2, 1, 3))
    compute_mean_shifts(*moments, 24, shifts, squared_z_scores)
    np.testing.assert_allclose(shifts[0], new.mean(0) - old.mean(0))
    np.testing.assert_allclose(
        squared_z_scores, shifts**2 / (old.var(0) / 90 + np.maximum(old.var(0), new.var(0)) / 40), rtol=1e-6
    )


def test_drift_monitor_reports_only_the_shifted_window(rng):
    rows = sample_blobs(rng, 12_288)[0]
    population = PopulationModel.create(MiniBatchKMeans(48), 0, [])
    population.extend_features(range(rows.shape[1]))
    population.fit(rows[:2048], {})
    monitor = DriftMonitor.from_centroids(population.centroids, DriftStatistics())
    *stationary_windows, shifted_window = np.split(rows, 12)
    assert [monitor.update(monitor.scale_rows(window), rows[:2048]) for window in stationary_windows] == [None] * 11
    assert 0 < monitor.statistics.strength < 1
    shifted_window[:, 2] += 1
    assert monitor.update(monitor.scale_rows(shifted_window), rows[:2048]).evidence.argmax() == 2
    assert np.abs(monitor.statistics.shifts).argmax() == 2


def test_category_rarity_uses_the_total_count_of_equally_rare_or_rarer_values():
    counts = CategoryCounts().add_step(np.repeat([1.0, 2.0, 3.0, np.nan], [9000, 990, 10, 50]), EMPTY)
    known_rarities, unseen_rarity = counts.compute_rarities()
    assert known_rarities.tolist() == pytest.approx([0, 0, 2 * (np.log(10_000.5 / 10.5) - 3)])
    assert unseen_rarity == pytest.approx(2 * (np.log(10_000.5 / 0.5) - 3) + 1)


@pytest.fixture
def decayed_counts():
    """Counts of 8 normal records of one category and 100 alerts of another, decayed to a quarter."""
    return CategoryCounts().add_step(np.ones(8), np.full(100, 2.0)).add_step(EMPTY, EMPTY, decay=0.25)


def test_alerting_category_is_counted_once_per_step(decayed_counts):
    assert decayed_counts.counts.tolist() == [2, 0.25]


def test_category_counts_are_bounded(decayed_counts):
    counts = decayed_counts.add_step(np.arange(10.0, 10_000), EMPTY)
    assert len(counts.keys) == MAX_CATEGORIES
    assert counts.counts.sum() + counts.evicted_count == 9992.25
    assert counts.compute_rarities()[1] == 0
