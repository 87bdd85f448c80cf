import numpy as np
import pytest
from harness import serialize_model
from reference import compute_inertia, compute_squared_distances, sample_blobs

from streamkm import MiniBatchKMeans, SGDKMeans, global_kmeans
from streamkm.cluster.online.coreset import Coreset

parametrize_fixed_k = pytest.mark.parametrize("model_class", [SGDKMeans, MiniBatchKMeans])


class TestCoresetCompression:
    @pytest.fixture
    def rows(self, rng):
        return rng.normal(size=(3000, 3))

    @pytest.fixture
    def weights(self, rng, rows):
        return rng.random(len(rows))

    @pytest.fixture(params=[1, 6])
    def coreset(self, request, rows, weights):
        """The first half of `rows` compressed to 100 points, then compressed again with the second half."""
        centers = rows[: request.param]
        first_half = Coreset.from_rows(rows[:1500], weights[:1500]).compress(centers, 100)
        second_half = Coreset.from_rows(rows[1500:], weights[1500:])
        return Coreset(np.vstack([first_half.samples, second_half.samples])).compress(centers, 100)

    def test_size_is_bounded(self, coreset):
        assert len(coreset) <= 125

    def test_weighted_sum_is_preserved(self, coreset, rows, weights):
        np.testing.assert_allclose(coreset.weights @ coreset.rows, weights @ rows)

    def test_second_moment_is_preserved(self, coreset, rows, weights):
        second_moment = coreset.weights @ (coreset.rows**2).sum(axis=1) + coreset.scatter.sum()
        assert second_moment == pytest.approx(weights @ (rows**2).sum(axis=1))

    def test_scatter_is_close_to_global_kmeans_inertia(self, coreset, rows, weights):
        assert coreset.scatter.sum() < 1.6 * global_kmeans(rows, len(coreset), weights=weights).inertia


@parametrize_fixed_k
@pytest.mark.parametrize(("d", "k"), [(2, 30), (20, 12)])
def test_single_pass_error_is_within_one_percent_in_any_order(rng, model_class, d, k):
    rows, labels, _ = sample_blobs(rng, 9000, d, k, min_distance=7)
    batch_inertia = global_kmeans(rows, k).inertia
    shuffled_model, sorted_model = model_class(k), model_class(k)
    shuffled_model.learn_many(rows)
    sorted_model.learn_many(rows[labels.argsort()])
    sorted_model.reseed()
    assert compute_inertia(rows, shuffled_model.cluster_centers_) < 1.01 * batch_inertia
    assert compute_inertia(rows, sorted_model.cluster_centers_) < 1.01 * batch_inertia


@parametrize_fixed_k
@pytest.mark.parametrize("half_life", [None, 2000])
def test_ids_are_stable_on_stationary_stream(rng, model_class, half_life):
    rows, _, centers = sample_blobs(rng, 100_000, k=8)
    model, observed_ids = model_class(8, half_life), set()
    for chunk in np.split(rows, 50):
        model.learn_many(chunk)
        observed_ids.add(tuple(model.predict_many(centers)))
    model.reseed()
    assert observed_ids == {tuple(model.predict_many(centers))}


class TestReseedAfterNewCluster:
    CENTERS = np.array([[0.0], [10], [20], [20.5]])

    @pytest.fixture
    def model(self, rng):
        """A model of `CENTERS`, whose open step holds 20 rows of a new cluster at -500."""
        model = MiniBatchKMeans(4)
        model.learn_many(self.CENTERS[rng.integers(4, size=8192)] + rng.normal(0, 0.01, (8192, 1)))
        model.learn_many(np.full((20, 1), -500.0))
        return model

    def test_pending_rows_get_a_center(self, model):
        assert model.reseed()
        assert compute_squared_distances([[-500]], model.cluster_centers_).min() < 1

    def test_unmoved_centers_retain_their_ids(self, model):
        expected_ids = model.predict_many(self.CENTERS[:2]).tolist()
        assert model.reseed()
        assert model.predict_many(self.CENTERS[:2]).tolist() == expected_ids

    def test_event_is_emitted(self, model):
        model.reseed()
        assert model.events[-1] == {"type": "reseed", "records": 8212, "clusters": [0, 1, 2, 3]}

    def test_second_reseed_returns_false(self, model):
        model.reseed()
        assert not model.reseed()


def test_reseed_of_untrained_model_returns_false():
    assert not MiniBatchKMeans().reseed()


def test_snapshot_size_is_bounded_on_uniform_noise(rng):
    model, snapshot_sizes = MiniBatchKMeans(8), []
    for _ in range(10):
        model.learn_many(rng.random((1_000_000, 2)))
        snapshot_sizes.append(len(serialize_model(model)))
    assert max(snapshot_sizes) < 1.02 * snapshot_sizes[0]
