"""The cosine metric, vector features and sparse records."""

import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
from river.feature_extraction import TFIDF
from sklearn import cluster
from sklearn.metrics import adjusted_rand_score

import streamkm.sklearn
from streamkm import (
    ISODATA,
    CentroidDetector,
    InputError,
    MiniBatchKMeans,
    SGDKMeans,
    global_kmeans,
    kmeans,
    load,
    select_k,
)


@pytest.fixture
def embeddings(rng):
    """Rows with log-normal norms around four directions, and their true labels."""
    true_labels = rng.integers(4, size=2000)
    rows = rng.normal(size=(4, 40))[true_labels] + rng.normal(0, 0.3, (2000, 40))
    return rows * rng.lognormal(0, 2, (2000, 1)), true_labels


@pytest.fixture
def documents(rng):
    """A sparse matrix of word counts from four topics, and its true labels."""
    true_labels = rng.integers(4, size=3000)
    topic_words = rng.integers(30, size=(3000, 6)) + 30 * true_labels[:, None]
    words = np.hstack([topic_words, rng.integers(120, 90_000, (3000, 2))])
    matrix = scipy.sparse.csr_matrix((np.ones(words.size), words.ravel(), np.arange(0, words.size + 1, 8)))
    return matrix, true_labels


class TestOnlineCosine:
    @pytest.fixture(params=[SGDKMeans, MiniBatchKMeans, ISODATA])
    def model(self, request, embeddings):
        model = request.param(4, metric="cosine")
        model.learn_many(embeddings[0])
        return model

    def test_loaded_model_clusters_by_direction(self, model, embeddings, tmp_path):
        rows, true_labels = embeddings
        model.save(tmp_path / "model.skm")
        assert adjusted_rand_score(true_labels, load(tmp_path / "model.skm").predict_many(rows)) == 1

    def test_predict_one_matches_predict_many(self, model, embeddings):
        rows = embeddings[0][:9]
        assert [model.predict_one(dict(enumerate(row))) for row in rows] == model.predict_many(rows).tolist()

    def test_centers_have_unit_norm(self, model):
        np.testing.assert_allclose(np.linalg.norm(model.cluster_centers_, axis=1), 1)

    def test_zero_vector_rejects_whole_batch(self, model, embeddings):
        rows = embeddings[0]
        with pytest.raises(InputError, match="row 1 is a zero vector"):
            model.learn_many(rows[:2] * [[1], [0]])
        assert model.n_records == len(rows)


@pytest.mark.parametrize("fit", [kmeans, global_kmeans])
def test_batch_cosine_clusters_by_direction(embeddings, fit):
    rows, true_labels = embeddings
    assert adjusted_rand_score(true_labels, fit(rows, 4, metric="cosine").labels) == 1


def test_select_k_finds_direction_count_without_warning(embeddings):
    selection = select_k(embeddings[0], 8, metric="cosine")
    assert selection.k == 4
    assert selection.doubt is None


def test_select_k_warns_on_unclustered_data(rng):
    assert "no clear k" in select_k(rng.normal(size=(500, 4)), 12).doubt


def test_select_k_warns_at_k_max(embeddings):
    assert "ceiling" in select_k(embeddings[0], 3, metric="cosine").doubt


class TestVectorFeature:
    @pytest.fixture
    def rows(self, embeddings):
        return embeddings[0][:300]

    @pytest.fixture(params=["pandas", "arrow", "dicts"])
    def model(self, request, rows):
        """A model trained on `rows` as the single vector feature "v"."""
        model = MiniBatchKMeans(4)
        match request.param:
            case "pandas":
                model.learn_many(pd.DataFrame({"v": list(rows)}))
            case "arrow":
                model.learn_many(pa.table({"v": rows.tolist()}))
            case "dicts":
                for row in rows.tolist():
                    model.learn_one({"v": row})
        return model

    def test_model_matches_array_model(self, model, rows):
        expected = MiniBatchKMeans(4)
        expected.learn_many(rows)
        np.testing.assert_allclose(model.cluster_centers_, expected.cluster_centers_)
        assert model.predict_one({"v": rows[7]}) == expected.predict_many(rows)[7]

    def test_length_mismatch_raises(self, model):
        with pytest.raises(InputError, match="'v' has 2 numbers, and 40 were expected"):
            model.learn_one({"v": [1.0, 2.0]})


class TestDetectorOnVectors:
    @pytest.fixture
    def inliers(self, rng):
        return rng.normal(size=(5, 64))[rng.integers(5, size=2000)] + rng.normal(0, 0.5, (2000, 64))

    @pytest.fixture
    def outliers(self, rng, inliers):
        return rng.normal(size=(20, inliers.shape[1]))

    @pytest.fixture
    def detector(self, inliers, tmp_path):
        """A detector trained on the first 1,500 `inliers`, saved and loaded."""
        detector = CentroidDetector()
        detector.learn_many(pd.DataFrame({"text": list(inliers[:1500])}))
        detector.save(tmp_path / "detector.skm")
        return load(tmp_path / "detector.skm")

    def test_outliers_are_flagged(self, detector, outliers):
        assert detector.classify(detector.score_many(pd.DataFrame({"text": list(outliers)}))).all()

    def test_inliers_are_rarely_flagged(self, detector, inliers):
        assert detector.classify(detector.score_many(pd.DataFrame({"text": list(inliers[1500:])}))).mean() < 0.02

    def test_explanation_refers_to_nearest_training_record(self, detector, outliers):
        reason = detector.explain_one({"text": outliers[0].tolist()})[0]
        assert reason["feature"] == "text"
        assert 0 <= reason["nearest"] < 1500


@pytest.mark.parametrize("half_life", [None, 500])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
class TestSparseModel:
    @pytest.fixture
    def model(self, documents, metric, half_life):
        matrix, _ = documents
        matrix.sum_duplicates()
        model = MiniBatchKMeans(4, half_life, metric=metric)
        model.learn_many(matrix)
        return model

    def test_topics_are_recovered(self, model, documents):
        matrix, true_labels = documents
        assert adjusted_rand_score(true_labels, model.predict_many(matrix)) > 0.95

    def test_restored_model_on_dicts_matches_matrix_model(self, model, documents, metric, half_life, tmp_path):
        matrix, _ = documents
        partial_model = MiniBatchKMeans(4, half_life, metric=metric)
        partial_model.learn_many(matrix[:700])
        partial_model.save(tmp_path / "model.skm")
        restored_model = pickle.loads(pickle.dumps(load(tmp_path / "model.skm")))
        for row in matrix[700:]:
            restored_model.learn_one(dict(zip(row.indices.tolist(), row.data.tolist(), strict=True)))
        np.testing.assert_allclose(restored_model.cluster_centers_, model.cluster_centers_, atol=1e-9)


@pytest.fixture
def sparse_model():
    model = SGDKMeans(1, sparse=True)
    for record in {"a": 3.0}, {"b": 6.0}, {"a": 3.0}:
        model.learn_one(record)
    return model


def test_sparse_center_treats_absent_keys_as_zero(sparse_model):
    assert sparse_model.centers == {0: {"a": pytest.approx(2), "b": pytest.approx(2)}}


def test_invalid_sparse_record_raises_without_changing_centers(sparse_model):
    expected_centers = sparse_model.centers
    with pytest.raises(InputError, match="'c' is 'x'"):
        sparse_model.learn_one({"c": "x"})
    assert sparse_model.centers == expected_centers


def test_tfidf_pipeline_separates_topics(rng):
    topics = [["card", "pin", "lost", "blocked"], ["fee", "rate", "charge", "refund"]]
    pipeline = TFIDF() | MiniBatchKMeans(2, sparse=True)
    for i in range(200):
        pipeline.learn_one(" ".join(rng.choice(topics[i % 2], 4)))
    assert pipeline.predict_one("lost card") == pipeline.predict_one("pin") != pipeline.predict_one("fee unknown")


@pytest.mark.parametrize("class_name", ["KMeans", "MiniBatchKMeans"])
class TestSklearnAdapter:
    @pytest.fixture
    def model(self, class_name):
        """An adapter built from every parameter of the scikit-learn class with the same name."""
        return getattr(streamkm.sklearn, class_name)(**getattr(cluster, class_name)(4, random_state=0).get_params())

    def test_sparse_fit_gives_center_for_each_cluster(self, model, documents):
        matrix, _ = documents
        assert model.fit(matrix).cluster_centers_.shape == (4, matrix.shape[1])

    def test_sparse_fit_recovers_topics(self, model, documents):
        matrix, true_labels = documents
        assert adjusted_rand_score(true_labels, model.set_params(n_init=8).fit_predict(matrix)) > 0.95

    def test_sparse_transform_agrees_with_labels(self, model, documents):
        matrix, _ = documents
        model.set_params(n_init=8).fit(matrix)
        assert model.transform(matrix[:5]).argmin(axis=1).tolist() == model.labels_[:5].tolist()

    def test_refit_on_few_distinct_rows_repeats_centers(self, model, documents):
        model.fit(documents[0])
        assert model.fit(np.repeat([[0.0], [1.0]], 5, axis=0)).cluster_centers_.shape == (4, 1)
