import numpy as np
import pytest
from reference import sample_blobs

from streamkm import ISODATA, InputError


def sample_mixture(rng, centers, row_count):
    centers = np.array(centers, float)
    return centers[rng.integers(len(centers), size=row_count)] + rng.normal(size=(row_count, centers.shape[1]))


def get_structural_events(model, after_record_count):
    """Return the split, merge and drop events that occurred after `after_record_count` records."""
    return [event for event in model.events if event["type"] != "reseed" and event["records"] > after_record_count]


@pytest.mark.parametrize(
    ("d", "k", "initial_k", "scale"), [(2, 12, 7, 1e-6), (2, 12, 22, 1e6), (16, 9, 5, 1), (16, 6, 11, 1), (1, 4, 3, 1)]
)
def test_cluster_count_converges_at_any_scale(rng, d, k, initial_k, scale):
    model = ISODATA(initial_k)
    model.learn_many(sample_blobs(rng, 40_000, d, k, min_distance=8)[0] * scale)
    assert len(model.cluster_ids) == k
    assert get_structural_events(model, 10_000) == []


class TestEvolvingStream:
    """A stream in which a cluster appears, one splits, two merge and one disappears. The one at (0, 0) is static."""

    @pytest.fixture
    def model(self, rng):
        model = ISODATA(3, half_life=1000)
        model.learn_many(sample_mixture(rng, [[0, 0], [30, 0], [0, 30]], 5000))
        return model

    @pytest.fixture
    def phases(self, rng, model):
        """The rows of each phase."""
        centers_by_phase = [
            [[0, 0], [30, 0], [0, 30], [60, 60]],
            [[0, 0], [30, -6], [30, 6], [0, 30], [60, 60]],
            [[0, 0], [30, -1], [30, 1], [0, 30], [60, 60]],
            [[0, 0], [30, 0], [0, 30]],
        ]
        return [sample_mixture(rng, centers, 12_000) for centers in centers_by_phase]

    def test_clusters_track_each_change(self, model, phases):
        for rows, expected_k, event_type in zip(phases, [4, 5, 4, 3], ["split", "split", "merge", "drop"], strict=True):
            phase_start = model.n_records
            model.learn_many(rows)
            assert len(model.cluster_ids) == expected_k
            assert event_type in {event["type"] for event in get_structural_events(model, phase_start)}

    def test_ids_are_never_reused(self, model, phases):
        used_ids = set(model.cluster_ids)
        model.learn_many(np.vstack(phases))
        events = get_structural_events(model, 5000)
        assert events
        for event in events:
            assert set(event["parents"]) <= used_ids
            assert not set(event["children"]) & used_ids
            used_ids |= set(event["children"])

    def test_static_cluster_retains_its_id(self, model, phases):
        expected_id = model.predict_one({0: 0, 1: 0})
        model.learn_many(np.vstack(phases))
        assert model.predict_one({0: 0, 1: 0}) == expected_id


@pytest.mark.parametrize("distribution", ["blobs", "normal", "uniform"])
def test_cluster_count_is_stable_on_stationary_stream(rng, distribution):
    rows = (
        sample_blobs(rng, 60_000, 2, 5)[0] if distribution == "blobs" else getattr(rng, distribution)(size=(60_000, 2))
    )
    model = ISODATA(6, half_life=2000)
    model.learn_many(rows)
    assert get_structural_events(model, 20_000) == []


@pytest.mark.parametrize(
    ("initial_k", "parameters", "expected_k"),
    [
        (2, {}, 4),
        (20, {}, 10),
        (2, {"max_clusters": 9}, 6),
        (6, {"min_distance": 15.0}, 3),
        (3, {"max_spread": 8.0}, 3),
        (3, {"max_spread": 3.0}, 6),
        (6, {"min_size": 0.2}, 3),
    ],
)
def test_limits_determine_cluster_count(rng, initial_k, parameters, expected_k):
    model = ISODATA(initial_k, **parameters)
    model.learn_many(sample_mixture(rng, [[x, y] for x in (0, 100, 200) for y in (0, 10)], 20_000))
    assert len(model.cluster_ids) == expected_k


@pytest.mark.parametrize("min_size", [None, 0.0005])
def test_rare_isolated_cluster_is_retained(rng, min_size):
    centers = np.array([[0, 0], [100, 0], [0, 300.0]])
    model = ISODATA(3, min_size=min_size)
    model.learn_many(centers[rng.choice(3, 30_000, p=[0.499, 0.499, 0.002])] + rng.normal(size=(30_000, 2)))
    np.testing.assert_allclose(sorted(model.cluster_centers_.round(-1).tolist()), sorted(centers.tolist()))


def test_n_clusters_outside_bounds_raises():
    with pytest.raises(InputError, match="between min_clusters=9 and max_clusters=16, not 8"):
        ISODATA(8, min_clusters=9)
