"""Embeddings and documents: quality, and speed against specialized libraries."""

import functools

import faiss
import numpy as np
import pandas as pd
from river import cluster, feature_extraction
from sklearn import cluster as sklearn
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import average_precision_score, v_measure_score

from benchmarks.measure import format_speedup, format_speedup_summary, measure_min_times, time_call
from benchmarks.superkmeans_client import SuperKMeansClient
from streamkm import CentroidDetector, MiniBatchKMeans, kmeans

#: Row count, feature count and cluster count.
_SHAPES = [(50_000, 256, 50), (13_083, 384, 120), (100_000, 384, 900), (50_000, 768, 1024), (40_000, 1536, 4096)]
_ITERATION_COUNT = 10
_SEEDS = range(3)
_SHUFFLE_COUNT = 10


@functools.cache
def _load_queries(data_directory):
    with np.load(data_directory / "embeddings" / "banking77.npz") as file:
        order = np.random.default_rng(0).permutation(len(file["y"]))
        return file["X"][order].astype("f4"), file["y"][order], file["text"][order].tolist()


def _generate_embeddings(data_directory, row_count, d):
    """Return the real embeddings if their shape matches, or else random mixtures of them, resized to `d` features."""
    real_rows = _load_queries(data_directory)[0]
    if (row_count, d) == real_rows.shape:
        return real_rows
    rng = np.random.default_rng(0)
    base_rows = real_rows[rng.integers(len(real_rows), size=row_count)]
    blocks = [
        base_rows + 0.5 * real_rows[rng.integers(len(real_rows), size=row_count)]
        for _ in range(-(-d // real_rows.shape[1]))
    ]
    rows = np.hstack([block[:, rng.permutation(block.shape[1])] for block in blocks])[:, :d]
    return np.ascontiguousarray(rows / np.linalg.norm(rows, axis=1, keepdims=True))


def _compute_inertia(rows, centers):
    return _build_index(centers).search(rows, 1)[0].sum(dtype=float)


def _build_index(centers):
    index = faiss.IndexFlatL2(centers.shape[1])
    index.add(np.ascontiguousarray(centers, "f4"))
    return index


def _train_superkmeans(client, k, **settings):
    defaults = {"hierarchical": False, "quantizer": "f32", "sampling_fraction": 1.0, "early_termination": False}
    return client.train(k, iters=_ITERATION_COUNT, **defaults | settings)


def _measure_with_results(*functions):
    """Return the minimum duration and the last result of each of `functions`."""
    results = [None] * len(functions)

    def build_recorder(index):
        return lambda: results.__setitem__(index, functions[index]())

    return measure_min_times(*map(build_recorder, range(len(functions))), round_count=2), results


def _format_shape(row_count, d, k):
    return f"{row_count:,} x {d:,}, k = {k:,}"


def benchmark_batch(data_directory):
    yield "Shape", "SuperKMeans", "random seeds", "error", "default seeds", "error"
    for row_count, d, k in _SHAPES:
        rows = _generate_embeddings(data_directory, row_count, d)
        fit_streamkm = functools.partial(kmeans, rows, k, max_iter=_ITERATION_COUNT, tol=0)
        with SuperKMeansClient(rows) as client:
            seconds, results = _measure_with_results(
                functools.partial(_train_superkmeans, client, k),
                functools.partial(fit_streamkm, init="random"),
                fit_streamkm,
            )
        baseline_inertia = _compute_inertia(rows, results[0])
        cells = [
            (format_speedup(seconds[0] / seconds[i]), f"{results[i].inertia / baseline_inertia:.3f}") for i in (1, 2)
        ]
        yield _format_shape(row_count, d, k), f"{seconds[0]:.2f} s", *cells[0], *cells[1]


def benchmark_modes(data_directory):
    yield "Method", "seconds", "error"
    row_count, d, k = _SHAPES[2]
    rows = _generate_embeddings(data_directory, row_count, d)
    client = SuperKMeansClient(rows)
    functions = {
        "SuperKMeans, flat": lambda: _train_superkmeans(client, k),
        "SuperKMeans, 30% sampled": lambda: _train_superkmeans(client, k, sampling_fraction=0.3),
        "SuperKMeans, hierarchical": lambda: _train_superkmeans(client, k, hierarchical=True),
        "SuperKMeans, 8-bit": lambda: _train_superkmeans(client, k, quantizer="sq8"),
        "`kmeans`, 10 iterations": lambda: kmeans(rows, k, max_iter=_ITERATION_COUNT).centers,
        "`kmeans`, 3 iterations": lambda: kmeans(rows, k, max_iter=3).centers,
        "`kmeans` on 30% of the rows": lambda: (
            kmeans(rows[: int(0.3 * row_count)], k, max_iter=_ITERATION_COUNT).centers
        ),
    }
    with client:
        seconds, results = _measure_with_results(*functions.values())
    inertias = [_compute_inertia(rows, centers) for centers in results]
    for name, duration, inertia in zip(functions, seconds, inertias, strict=True):
        yield name, f"{duration:.2f}", f"{inertia / inertias[0]:.3f}"


def _fit_streamkm(rows, k):
    model = MiniBatchKMeans(k)
    model.learn_many(rows)
    return model


def _fit_sklearn(rows, k, batch_size):
    model = sklearn.MiniBatchKMeans(k, n_init=1, compute_labels=False, random_state=0)
    for batch_rows in np.split(rows, range(max(batch_size, 3 * k), len(rows), batch_size)):
        model.partial_fit(batch_rows)
    return model


def benchmark_online(data_directory):
    yield "Shape", "`learn_many` beside `partial_fit`", "error", "`predict_many` beside the fastest", "which is"
    for row_count, d, k in _SHAPES:
        rows = _generate_embeddings(data_directory, row_count, d)
        baselines = [functools.partial(_fit_sklearn, rows, k, batch_size) for batch_size in (1024, 4096)]
        learn_seconds, (model, *baseline_models) = _measure_with_results(
            functools.partial(_fit_streamkm, rows, k), *baselines
        )
        baseline_model = baseline_models[np.argmin(learn_seconds[1:])]
        error_ratio = _compute_inertia(rows, model.cluster_centers_) / _compute_inertia(
            rows, baseline_model.cluster_centers_
        )
        centers = baseline_model.cluster_centers_ = model.cluster_centers_.astype("f4")
        client = SuperKMeansClient(rows)
        baselines = {
            "faiss": functools.partial(_build_index(centers).search, rows, 1),
            "scikit-learn": functools.partial(baseline_model.predict, rows),
            "SuperKMeans": functools.partial(client.assign, centers),
        }
        with client:
            streamkm_seconds, *baseline_seconds = measure_min_times(
                functools.partial(model.predict_many, rows), *baselines.values(), round_count=2
            )
        fastest_name = list(baselines)[np.argmin(baseline_seconds)]
        yield (
            _format_shape(row_count, d, k),
            format_speedup(min(learn_seconds[1:]) / learn_seconds[0]),
            f"{error_ratio:.3f}",
            format_speedup(min(baseline_seconds) / streamkm_seconds),
            fastest_name,
        )


def _learn_records(model, records):
    for record in records:
        model.learn_one(record)
        model.predict_one(record)


def benchmark_documents(data_directory):
    yield "Task", "Beside", "Speed", "Error"
    texts = _load_queries(data_directory)[2]
    matrix = TfidfVectorizer(ngram_range=(1, 2)).fit_transform(texts)
    for k in 8, 77, 300:
        baseline = sklearn.KMeans(k, n_init=1, max_iter=20, tol=0, random_state=0)
        fit_streamkm = functools.partial(kmeans, matrix, k, max_iter=20, tol=0)
        seconds, results = _measure_with_results(fit_streamkm, functools.partial(baseline.fit, matrix))
        error_ratio = results[0].inertia / results[1].inertia_
        yield (
            f"`kmeans` on TF-IDF, k = {k}",
            "scikit-learn",
            format_speedup(seconds[1] / seconds[0]),
            f"{error_ratio:.3f}",
        )
    tfidf = feature_extraction.TFIDF()
    records = [tfidf.learn_one(text) or tfidf.transform_one(text) for text in texts]
    speedups = []
    for k in 4, 20, 77:
        _learn_records(MiniBatchKMeans(k, sparse=True), records[:64])
        streamkm_seconds = time_call(functools.partial(_learn_records, MiniBatchKMeans(k, sparse=True), records))[0]
        speedups.append(
            time_call(functools.partial(_learn_records, cluster.KMeans(k, seed=0), records))[0] / streamkm_seconds
        )
    yield "TF-IDF dicts one at a time, k = 4, 20 and 77", "river's `KMeans`", format_speedup_summary(speedups), ""


def benchmark_topics(data_directory):
    yield "Measure", "streamkm", "Batch k-means"
    rows, intents, _ = _load_queries(data_directory)
    v_measures = []
    for seed in range(_SHUFFLE_COUNT):
        rng = np.random.default_rng(seed)
        scaled_rows = rows * rng.lognormal(0, 1, (len(rows), 1))
        model = MiniBatchKMeans(77, metric="cosine", seed=seed)
        model.learn_many(rng.permutation(scaled_rows))
        labels = model.predict_many(scaled_rows), sklearn.KMeans(77, random_state=seed).fit_predict(rows)
        v_measures.append([v_measure_score(intents, method_labels) for method_labels in labels])
    yield (
        "V-measure of 77 clusters",
        *(f"{values.mean():.3f} ({values.min():.3f} to {values.max():.3f})" for values in np.transpose(v_measures)),
    )
    precisions = np.mean([_evaluate_held_out_intents(rows, intents, seed) for seed in _SEEDS], axis=0)
    yield "Average precision on intents held out", *(f"{precision:.3f}" for precision in precisions)


def _evaluate_held_out_intents(rows, intents, seed):
    """Return the average precision of the detector and of k-means distance on eight held-out `intents`.

    They are absent from the first half of `rows`, and are 2% of the second, in which the detector continues to learn.
    """
    rng = np.random.default_rng(seed)
    is_held_out = np.isin(intents, rng.choice(77, 8, replace=False))
    midpoint = len(rows) // 2
    training_rows = rows[:midpoint][~is_held_out[:midpoint]]
    test_indices = midpoint + np.flatnonzero(~is_held_out[midpoint:] | (rng.random(len(rows) - midpoint) < 0.2))
    detector = CentroidDetector(seed=seed)
    detector.learn_many(pd.DataFrame({"query": list(training_rows)}))
    scores = []
    for batch_rows in np.array_split(rows[test_indices], 64):
        scores.append(detector.score_many(frame := pd.DataFrame({"query": list(batch_rows)})))
        detector.learn_many(frame)
    kmeans_distances = (
        sklearn.KMeans(48, random_state=seed).fit(training_rows).transform(rows[test_indices]).min(axis=1)
    )
    return [
        average_precision_score(is_held_out[test_indices], method_scores)
        for method_scores in (np.concatenate(scores), kmeans_distances)
    ]


TABLES = {
    "topics": benchmark_topics,
    "batch": benchmark_batch,
    "modes": benchmark_modes,
    "online": benchmark_online,
    "documents": benchmark_documents,
}
