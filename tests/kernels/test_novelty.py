"""The occupancy grid, against a nearest-neighbor search over all earlier values."""

import numba
import numpy as np
import pytest

from streamkm.anomaly.series.novelty import EPOCH_COUNT, GRID, add_to_grid, compute_novelty, end_epoch


@numba.njit(error_model="numpy")
def run_grid(grids, epochs, queries, novelties):
    for epoch in range(len(epochs)):
        if epoch:
            end_epoch(grids[0])
        for i in range(epochs.shape[1]):
            add_to_grid(grids[0], epochs[epoch, i], 1 / (i + 1))
    for i in range(len(queries)):
        novelties[i] = compute_novelty(grids[0], queries[i])


def compute_novelties(epochs, queries):
    """Add each row of `epochs` to a grid as one epoch. Return the novelties of `queries`, and the grid."""
    grids, novelties = np.zeros(1, GRID), np.empty(len(queries))
    run_grid(grids, np.array(epochs, float), np.array(queries, float), novelties)
    return novelties, grids[0]


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (-5000, 100), (0, 1e-4)])
def test_novelty_matches_the_reference_within_two_bins(rng, offset, scale):
    values = offset + scale * (np.repeat([0, 20, -13], 200) + rng.normal(0, 0.2, 600))
    queries = offset + scale * np.linspace(-60, 60, 500)
    novelties, grid = compute_novelties([values], queries)
    gaps = np.abs(queries[:, None] - values).min(axis=1) - np.abs(np.diff(values, prepend=values[0])).mean()
    expected = np.clip(gaps / np.ptp(values), 0, 1)
    assert grid["bin_width"] < np.ptp(values) / 50
    np.testing.assert_allclose(novelties, expected, atol=2 * grid["bin_width"] / np.ptp(values))


def test_seen_values_are_not_novel(rng):
    values = rng.standard_cauchy(500)
    assert not compute_novelties([values], values)[0].any()


@pytest.mark.parametrize(("later_epoch_count", "is_novel"), [(EPOCH_COUNT - 1, False), (EPOCH_COUNT, True)])
def test_value_is_forgotten_after_epoch_count_epochs(rng, later_epoch_count, is_novel):
    epochs = rng.uniform(0, 1, (1 + later_epoch_count, 100))
    epochs[0, 50] = 100
    assert (compute_novelties(epochs, [100])[0][0] > 0) == is_novel


def test_grid_resolution_recovers_after_an_outlier_is_forgotten(rng):
    epochs = np.sort(rng.uniform(0, 1, (EPOCH_COUNT + 2, 100)))
    epochs[0, 50] = 100
    assert compute_novelties(epochs, [])[1]["bin_width"] < compute_novelties(epochs[:1], [])[1]["bin_width"] / 20
