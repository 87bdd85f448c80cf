import numpy as np
import pytest
from reference import sample_blobs
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from streamkm.sklearn import GlobalKMeans, KMeans, MiniBatchKMeans

parametrize_estimators = pytest.mark.parametrize("model_class", [KMeans, MiniBatchKMeans, GlobalKMeans])


@parametrize_estimators
def test_sklearn_estimator_checks_pass(model_class):
    check_estimator(model_class(), on_skip=None)


@parametrize_estimators
def test_grid_search_over_pipeline_selects_true_n_clusters(rng, model_class):
    rows, labels, _ = sample_blobs(rng, 600)
    pipeline = make_pipeline(StandardScaler(), model_class(), LogisticRegression())
    search = GridSearchCV(pipeline, {f"{model_class.__name__.lower()}__n_clusters": [1, 5]}, cv=3).fit(rows, labels)
    assert (list(search.best_params_.values()), search.best_score_) == ([5], 1)


def test_partial_fit_is_independent_of_batch_boundaries(rng):
    rows = sample_blobs(rng, 3000)[0]
    model = MiniBatchKMeans(5, random_state=0)
    for batch in np.split(rows, [2, 700]):
        model.partial_fit(batch)
    expected = MiniBatchKMeans(5, random_state=0).partial_fit(rows)
    assert np.array_equal(model.cluster_centers_, expected.cluster_centers_)


def test_score_is_negated_inertia(rng):
    rows = sample_blobs(rng, 3000)[0]
    model = MiniBatchKMeans(5, random_state=0).partial_fit(rows)
    assert model.score(rows) == pytest.approx(-(model.transform(rows).min(axis=1) ** 2).sum())
