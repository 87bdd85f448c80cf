import copy
import inspect
import pickle
import random
from collections import defaultdict
from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import reference
from harness import serialize_model
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import compute_inertia, convert_to_records, sample_blobs
from river import checks, metrics, preprocessing

from streamkm import ISODATA, CentroidDetector, InputError, MiniBatchKMeans, SGDKMeans, load

parametrize_models = pytest.mark.parametrize("model_class", [SGDKMeans, MiniBatchKMeans, ISODATA, CentroidDetector])
parametrize_clusterers = pytest.mark.parametrize("model_class", [SGDKMeans, MiniBatchKMeans, ISODATA])
parametrize_fixed_k = pytest.mark.parametrize("model_class", [SGDKMeans, MiniBatchKMeans])


def train_model(model, *args, **kwargs):
    model.learn_many(*args, **kwargs)
    return model


@pytest.mark.parametrize(("model_class", "step_size"), [(SGDKMeans, 1), (MiniBatchKMeans, 1024)])
def test_updates_without_reseeding_match_reference_algorithm(rng, model_class, step_size):
    rows = rng.normal(size=(7168, 5))
    model = train_model(model_class(7, auto_reseed=False), rows[:4096])
    expected = reference.run_minibatch_kmeans(rows[4096:], model.cluster_centers_, model.cluster_weights_, step_size)
    np.testing.assert_allclose(train_model(model, rows[4096:]).cluster_centers_, expected, atol=1e-12)
    assert model.events == []


@parametrize_clusterers
@settings(max_examples=8)
@given(st.lists(st.integers(0, 2500), max_size=6), st.sampled_from([None, 60, 900]), st.booleans())
def test_state_is_independent_of_chunking(model_class, split_indices, half_life, has_times):
    rng = np.random.default_rng(len(split_indices))
    rows = sample_blobs(rng, 2500, min_distance=4)[0] + np.linspace(0, 9, 2500)[:, None]
    weights = rng.random(2500) * (rng.random(2500) > 0.1)
    rows[rng.random(rows.shape) < 0.03] = np.nan
    rows[:700, 3] = np.nan
    times = rng.exponential(size=2500).cumsum() if has_times else np.full(2500, np.nan)
    per_record_model, chunked_model = model_class(4, half_life), model_class(4, half_life)
    for x, weight, time in zip(convert_to_records(rows, range(4)), weights.tolist(), times.tolist(), strict=True):
        per_record_model.predict_one(x)
        per_record_model.learn_one(x, weight, time)
    for chunk in np.split(np.arange(2500), sorted(split_indices)):
        chunked_model.learn_many(rows[chunk], weights[chunk], times[chunk])
        chunked_model = pickle.loads(pickle.dumps(chunked_model))
    assert serialize_model(per_record_model) == serialize_model(chunked_model)


@parametrize_models
@pytest.mark.parametrize("distribution", ["standard_cauchy", "poisson"])
def test_results_are_independent_of_feature_order(rng, model_class, distribution):
    """Isolated outliers and small counts produce many ties, which rounding error must not break."""
    method_name = "score_many" if model_class is CentroidDetector else "predict_many"
    for _ in range(8):
        frame = pd.DataFrame(getattr(rng, distribution)(size=(2600, 7)) / 10, columns=list("abcdefg"))
        model = train_model(model_class(), frame)
        permuted_model = train_model(model_class(), frame[rng.permutation(frame.columns)])
        assert model.centers == permuted_model.centers
        assert getattr(model, method_name)(frame).tolist() == getattr(permuted_model, method_name)(frame).tolist()


@pytest.mark.parametrize(
    "convert", [np.asfortranarray, lambda rows: rows.astype("f4"), lambda rows: rows.astype(int), np.ndarray.tolist]
)
def test_results_are_independent_of_array_representation(rng, convert):
    rows = (sample_blobs(rng, 1500)[0] * 10).round()
    model, expected = train_model(MiniBatchKMeans(5), convert(rows)), train_model(MiniBatchKMeans(5), rows)
    assert serialize_model(model) == serialize_model(expected)
    assert model.predict_many(convert(rows)).tolist() == expected.predict_many(rows).tolist()


@pytest.mark.parametrize(
    ("build_frame", "series_class"), [(pd.DataFrame, pd.Series), (pl.DataFrame, pl.Series), (pa.table, pa.ChunkedArray)]
)
def test_frame_columns_match_by_name(rng, build_frame, series_class):
    rows = sample_blobs(rng, 600, d=3)[0]
    rows[5, 1] = np.nan
    columns = {
        name: [None if np.isnan(value) else value for value in rows[:, j].tolist()] for j, name in enumerate("abc")
    }
    model, expected = train_model(SGDKMeans(5), build_frame(columns)), train_model(SGDKMeans(5), rows)
    labels = model.predict_many(build_frame({"extra": ["text"] * 600, **dict(reversed(columns.items()))}))
    assert isinstance(labels, series_class)
    assert np.asarray(labels).tolist() == expected.predict_many(rows).tolist()
    assert model.predict_one(dict(zip("cba", rows[0, ::-1], strict=True))) == np.asarray(labels)[0]


def test_predictions_preserve_pandas_index():
    frame = pd.DataFrame({"a": pd.array([1, None, 9], "Int64")}, index=["x", "y", "z"])
    assert train_model(SGDKMeans(2), frame).predict_many(frame).index.tolist() == ["x", "y", "z"]


@parametrize_fixed_k
def test_untrained_model_predicts_cluster_zero(model_class):
    model = train_model(model_class(4), np.empty((0, 3)))
    assert model.predict_one({"a": 1}) == 0
    assert model.centers == {}
    assert model.predict_many(np.ones((2, 3))).tolist() == [0, 0]


@parametrize_fixed_k
def test_untrained_model_does_not_fix_feature_count(model_class):
    model = train_model(model_class(4), np.empty((0, 3)))
    model.predict_one({"a": 1})
    model.predict_many(np.ones((2, 3)))
    assert train_model(model, [[1.0, 1]]).features == (0, 1)


@parametrize_fixed_k
def test_fewer_rows_than_clusters_become_the_centers(model_class):
    assert train_model(model_class(4), [[1.0, 1], [5, 5]]).cluster_centers_.tolist() == [[1, 1], [5, 5]]


@parametrize_fixed_k
def test_empty_batch_gives_empty_predictions(model_class):
    assert train_model(model_class(4), [[1.0, 1], [5, 5]]).predict_many(np.empty((0, 2))).shape == (0,)


@parametrize_fixed_k
def test_identical_rows_form_one_cluster(model_class):
    assert train_model(model_class(4), np.full((1000, 2), 0.1)).centers == {0: {0: 0.1, 1: 0.1}}


@parametrize_fixed_k
@pytest.mark.parametrize("auto_reseed", [True, False])
def test_missing_clusters_are_added_after_constant_warm_up(rng, model_class, auto_reseed):
    rows = np.vstack([np.zeros((1000, 4)), sample_blobs(rng, 3000, k=3)[0]])
    assert train_model(model_class(4, auto_reseed=auto_reseed), rows).cluster_ids == [0, 1, 2, 3]


@parametrize_fixed_k
def test_rare_cluster_retains_its_center(rng, model_class):
    rows, _, centers = sample_blobs(rng, 60_000, k=4, min_distance=60, proportions=[0.4, 0.3, 0.298, 0.002])
    assert (
        reference.compute_squared_distances(centers, train_model(model_class(4), rows).cluster_centers_)
        .min(axis=1)
        .max()
        < 1
    )


@parametrize_fixed_k
def test_labels_are_translation_invariant(rng, model_class):
    rows = sample_blobs(rng, 5000)[0]
    expected, actual = (train_model(model_class(5), X).predict_many(X) for X in (rows, rows + 1.7e9))
    assert actual.tolist() == expected.tolist()


@parametrize_fixed_k
def test_inactive_clusters_are_reseeded(rng, model_class):
    later_rows, _, centers = sample_blobs(rng, 8000)
    model = train_model(model_class(5, half_life=400), sample_blobs(rng, 4000)[0] + 500)
    model.learn_many(later_rows)
    assert compute_inertia(later_rows, model.cluster_centers_) < 1.05 * compute_inertia(later_rows, centers)
    assert model.cluster_ids == [0, 1, 2, 3, 4]


def test_center_is_weighted_mean_of_non_missing_values(rng):
    rows, weights = rng.normal(50, 1, (500, 3)), rng.random(500)
    rows[rng.random(rows.shape) < 0.5] = np.nan
    expected = np.nansum(rows * weights[:, None], axis=0) / (weights @ ~np.isnan(rows))
    model = train_model(SGDKMeans(1, auto_reseed=False), rows, weights)
    np.testing.assert_allclose(model.cluster_centers_[0], expected)


@pytest.mark.parametrize(
    ("later_records", "expected_center"),
    [
        pytest.param([{"a": None, "b": 7}], {"a": 4.0, "b": 7.0}, id="none"),
        pytest.param([{"a": None, "b": 7}, defaultdict(float, b=9)], {"a": 4.0, "b": 8.0}, id="absent-key"),
    ],
)
def test_missing_value_does_not_update_its_coordinate(later_records, expected_center):
    model = SGDKMeans(1)
    for x in [{"a": 4}] * 200 + later_records:
        model.learn_one(x)
    assert model.centers == {0: expected_center}


def test_key_first_seen_after_warm_up_becomes_feature():
    model = SGDKMeans(1)
    for x in [{"a": 4}] * 200 + [{"a": 4, "b": 7}]:
        model.learn_one(x)
    assert model.centers == {0: {"a": 4.0, "b": 7.0}}


@parametrize_fixed_k
@pytest.mark.parametrize("has_times", [False, True])
def test_weight_halves_after_one_half_life(model_class, has_times):
    rows = np.repeat([0.0, 1.0], [20_000, 1000])[:, None]
    times = np.datetime64("2026-01-01") + np.arange(21_000) * np.timedelta64(36, "s") if has_times else None
    model = train_model(model_class(1, timedelta(hours=10) if has_times else 1000), rows, t=times)
    assert model.cluster_centers_[0, 0] == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(
    ("index", "corrupt_time"), [(3000, 1e15), (3000, -1e15), (0, 1e15), (0, -1e15), (3000, np.nan)]
)
def test_single_corrupt_timestamp_does_not_affect_decay(index, corrupt_time):
    rows, times = np.repeat([0.0, 1.0], [3000, 100])[:, None], np.arange(3100.0)
    times[index] = corrupt_time
    assert train_model(SGDKMeans(1, 100), rows, t=times).cluster_centers_[0, 0] == pytest.approx(0.5, abs=0.02)


def test_sustained_time_jump_decays_older_records():
    model = SGDKMeans(1, timedelta(minutes=1))
    for i in range(400):
        model.learn_one({"a": i // 200}, t=datetime(2026, 1, 1 + i // 200) + timedelta(seconds=i))
    assert model.centers[0]["a"] == pytest.approx(1)


@pytest.mark.parametrize("model_class", [SGDKMeans, MiniBatchKMeans, CentroidDetector])
@pytest.mark.parametrize(
    ("method_suffix", "invalid_input", "message"),
    [
        ("one", {"a": 1.0, "b": np.inf}, "'b' is inf"),
        ("one", {"a": 1.0, "b": 10**400}, "'b' is inf"),
        ("one", {"a": "3", "b": 1.0}, "'a' is '3', which is not a number"),
        ("one", {"a": [1], "new": 1.0}, "'a' is a list"),
        ("many", pd.DataFrame({"a": [[1, 2]], "b": [1]}), "'a' is a list"),
        ("one", [1.0, 2.0], "must be a dict"),
        ("many", np.array([[0, 0]] * 50 + [[1e300, 0]]), "'a' is 1e\\+300 in row 50"),
        ("many", pd.DataFrame({"a": [1, 2], "b": [1, "x"]}), "'b' is 'x' in row 1"),
        ("many", pd.DataFrame({"a": [1], "b": pd.to_datetime(["2026"])}), "'b' holds dates"),
        ("many", np.ones((3, 5)), "expected 2 features"),
        ("many", np.ones(2), "shape"),
    ],
)
def test_invalid_input_raises_without_changing_state(rng, model_class, method_suffix, invalid_input, message):
    model = train_model(model_class(), pd.DataFrame(rng.normal(size=(700, 2)), columns=["a", "b"]))
    expected_state = serialize_model(model)
    for method_prefix in ("learn", "score" if model_class is CentroidDetector else "predict"):
        with pytest.raises(InputError, match=message):
            getattr(model, f"{method_prefix}_{method_suffix}")(invalid_input)
    assert serialize_model(model) == expected_state


@pytest.mark.parametrize("weight", [-1.0, np.nan, 10**400], ids=["negative", "nan", "overflow"])
def test_invalid_weight_raises(rng, weight):
    with pytest.raises(InputError, match="weight"):
        train_model(SGDKMeans(2), rng.normal(size=(200, 1))).learn_one({0: 1.0}, w=weight)


@pytest.mark.parametrize("time", [np.inf, "noon", 10**400], ids=["infinite", "text", "overflow"])
def test_invalid_time_raises(rng, time):
    with pytest.raises(InputError, match="time"):
        train_model(SGDKMeans(2), rng.normal(size=(200, 1))).learn_one({0: 1.0}, t=time)


@pytest.mark.parametrize("parameters", [{"n_clusters": 0}, {"n_clusters": 2.5}, {"half_life": 0}, {"batch_size": 0}])
def test_invalid_parameter_raises(parameters):
    with pytest.raises(InputError, match=next(iter(parameters))):
        MiniBatchKMeans(**parameters)


@parametrize_clusterers
def test_changing_parameter_after_construction_raises(model_class):
    with pytest.raises(AttributeError, match=r"n_clusters cannot change .* clone\(\{'n_clusters': 3\}\)"):
        model_class().n_clusters = 3


@parametrize_models
def test_river_estimator_checks_pass(rng, model_class, monkeypatch):
    rows, labels = sample_blobs(rng, 700, d=6)[0], rng.random(700) < 0.03
    rows[labels] += rng.normal(0, 40, (labels.sum(), 6))
    monkeypatch.setattr(
        checks, "_yield_datasets", lambda *_, **__: [list(zip(convert_to_records(rows), labels, strict=True))]
    )
    random.seed(0)  # river shuffles with the global generator
    checks.check_estimator(model_class())


@parametrize_clusterers
def test_river_pipeline_recovers_clusters(rng, model_class):
    pipeline = preprocessing.StandardScaler() | model_class(5)
    adjusted_rand, silhouette = metrics.AdjustedRand(), metrics.Silhouette()
    rows, labels, _ = sample_blobs(rng, 1200)
    for x, label in zip(convert_to_records(rows), labels, strict=True):
        pipeline.learn_one(x)
        if pipeline[-1].n_records > 600:
            adjusted_rand.update(label, pipeline.predict_one(x))
            silhouette.update(pipeline[0].transform_one(x), pipeline.predict_one(x), pipeline[-1].centers)
    assert adjusted_rand.get() > 0.95
    assert silhouette.get() < 0.5


@parametrize_clusterers
@pytest.mark.parametrize("row_count", [0, 40, 1500])
def test_restored_model_continues_identically(rng, tmp_path, model_class, row_count):
    frame = pd.DataFrame(sample_blobs(rng, 4000)[0], columns=["a", 1, ("b", 2), "é"])
    model = train_model(model_class(5, 700, seed=None), frame[:row_count])
    model.save(tmp_path / "model")
    replicas = [load(tmp_path / "model"), copy.copy(model), model]
    assert len({serialize_model(train_model(replica, frame[row_count:])) for replica in replicas}) == 1


@parametrize_clusterers
def test_pickle_omits_attributes_restored_from_snapshot(model_class):
    assert set(model_class().__getstate__()["attributes"]) == set(inspect.signature(model_class).parameters)


@parametrize_clusterers
def test_clone_is_untrained(rng, model_class):
    assert train_model(model_class(5, 700, seed=None), sample_blobs(rng, 4000)[0]).clone().centers == {}


@parametrize_models
def test_clone_with_attributes_is_independent_copy(rng, model_class):
    stream, model = convert_to_records(sample_blobs(rng, 6000)[0]), model_class()

    def run_prequential(model, samples):
        predict = model.score_one if model_class is CentroidDetector else model.predict_one
        return [(predict(x), model.learn_one(x)) for x in samples]

    run_prequential(model, stream[:2000])
    clone = model.clone(include_attributes=True)
    assert run_prequential(clone, stream[2000:]) == run_prequential(model, stream[2000:])
    assert serialize_model(clone) == serialize_model(model)


@pytest.fixture
def html_repr():
    return train_model(SGDKMeans(1), pd.DataFrame({"<b>": [2.0]}))._repr_html_()


def test_html_repr_escapes_feature_names(html_repr):
    assert "<td>&lt;b&gt;</td>" in html_repr


def test_html_repr_formats_cluster_row(html_repr):
    assert "<td>100.0%</td><td>2</td>" in html_repr


def test_scoring_record_without_known_features_raises(rng):
    detector = train_model(CentroidDetector(), pd.DataFrame(rng.normal(size=(50, 2)), columns=["a", "b"]))
    with pytest.raises(InputError, match="none of the model's features"):
        detector.score_one({"A": 1e9})


@pytest.mark.parametrize("method_name", ["learn_one", "predict_one"])
def test_named_record_raises_after_training_on_arrays(rng, method_name):
    model = train_model(SGDKMeans(2), rng.normal(size=(50, 2)))
    with pytest.raises(InputError, match="none of the model's features"):
        getattr(model, method_name)({"a": 1.0, "b": 2.0})
