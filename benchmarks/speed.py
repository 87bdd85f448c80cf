"""Speed of the Python API on synthetic Gaussian mixtures."""

from functools import partial

import faiss
import numpy as np
import pandas as pd
import polars as pl
from krcf import RandomCutForest
from river import anomaly, cluster
from sklearn.cluster import KMeans
from sklearn.cluster import MiniBatchKMeans as SklearnMiniBatchKMeans

from benchmarks.measure import (
    convert_to_dicts,
    format_speedup,
    format_speedup_summary,
    generate_mixture,
    measure_min_time,
    measure_min_times,
)
from streamkm import CentroidDetector, MiniBatchKMeans, SGDKMeans, kmeans

#: Pairs of feature count and cluster count.
COMMON_SHAPES = [(2, 16), (8, 8), (30, 16), (30, 64), (128, 256)]
OTHER_SHAPES = [(1, 2), (3, 5), (13, 37), (57, 11), (17, 300), (768, 2), (768, 1024)]
#: Row count, feature count and cluster count.
LLOYD_SHAPES = [(1_000_000, 8, 16), (500_000, 30, 64), (100_000, 128, 256)]
INPUT_CONVERTERS = {
    "float64": np.float64,
    "Fortran order": np.asfortranarray,
    "pandas": pd.DataFrame,
    "Polars": pl.DataFrame,
}


def generate_predict_rows(d, k, dtype="f4"):
    return generate_mixture(int(min(1e6, 4e7 / d, 2e10 / (d * k))), d, k, dtype)


def measure_predict_speedup(rows, k, convert=np.asarray):
    """Return the speedup of `predict_many` over the faster of scikit-learn and faiss, and its rows per second."""
    training_rows, rows = convert(generate_mixture(max(2000, 3 * k), rows.shape[1], k, rows.dtype)), convert(rows)
    baseline = SklearnMiniBatchKMeans(k, init="random", random_state=0).partial_fit(training_rows)
    model = MiniBatchKMeans(k)
    model.learn_many(training_rows)
    index = faiss.IndexFlatL2(rows.shape[1])
    index.add(baseline.cluster_centers_)
    streamkm_seconds, *baseline_seconds = measure_min_times(
        lambda: model.predict_many(rows), lambda: baseline.predict(rows), lambda: index.search(rows, 1)
    )
    return min(baseline_seconds) / streamkm_seconds, len(rows) / streamkm_seconds


def benchmark_predict_many():
    yield "features, k", "float32", "float64", "rows a second, float32", "GFLOP/s", "GB/s"
    for name, shapes in ("first five", COMMON_SHAPES), ("other shapes", OTHER_SHAPES):
        speedups = []
        for d, k in shapes:
            (float32_speedup, rows_per_second), (float64_speedup, _) = (
                measure_predict_speedup(generate_predict_rows(d, k, dtype), k) for dtype in ("f4", "f8")
            )
            speedups += [float32_speedup, float64_speedup]
            throughputs = f"{2e-9 * rows_per_second * d * k:.0f}", f"{4e-9 * rows_per_second * d:.1f}"
            yield (
                f"{d}, {k}",
                format_speedup(float32_speedup),
                format_speedup(float64_speedup),
                f"{rows_per_second:,.0f}",
                *throughputs,
            )
        yield name, format_speedup_summary(speedups), "", "", "", ""


def benchmark_hardware_limits():
    yield "this machine", "measured"
    square_matrix, tall_matrix = np.ones((2048, 2048), "f4"), np.ones((1 << 15, 4096), "f4")
    yield "BLAS, float32", f"{2e-9 * 2048**3 / measure_min_time(lambda: square_matrix @ square_matrix):.0f} GFLOP/s"
    yield (
        "reading memory through BLAS",
        f"{tall_matrix.nbytes / 1e9 / measure_min_time(lambda: tall_matrix @ tall_matrix[0]):.1f} GB/s",
    )


def generate_learn_batches(d, k):
    rows = generate_mixture(int(min(1e6, 1e8 / d, 4e10 / (d * k))), d, k, "f4")
    return np.split(rows, range(1024, len(rows), 1024))


def measure_learn_speedups(batches, k, model_classes=(MiniBatchKMeans,), warm_start=False):
    """Return the speedup of each of `model_classes` over scikit-learn's `partial_fit` on `batches`.

    If `warm_start` is true, the first pass is not timed and later passes reuse the model.
    """

    def run_pass(learn):
        for batch in batches:
            learn(batch)

    factories = [lambda: SklearnMiniBatchKMeans(k, batch_size=1024, compute_labels=False, random_state=0).partial_fit]
    factories += [lambda model_class=model_class: model_class(k).learn_many for model_class in model_classes]
    if warm_start:
        functions = [partial(run_pass, factory()) for factory in factories]
        for function in functions:
            function()
    else:
        functions = [lambda factory=factory: run_pass(factory()) for factory in factories]
    baseline_seconds, *streamkm_seconds = measure_min_times(*functions)
    return [baseline_seconds / seconds for seconds in streamkm_seconds]


def benchmark_learn_many():
    yield "features, k", "rows", "MiniBatchKMeans", "SGDKMeans", "MiniBatchKMeans, later passes"
    for name, shapes in ("first five", COMMON_SHAPES), ("other shapes", OTHER_SHAPES):
        speedups = []
        for d, k in shapes:
            batches = generate_learn_batches(d, k)
            speedups.append(
                measure_learn_speedups(batches, k, (MiniBatchKMeans, SGDKMeans))
                + measure_learn_speedups(batches, k, warm_start=True)
            )
            yield f"{d}, {k}", f"{sum(map(len, batches)):,}", *map(format_speedup, speedups[-1])
        yield name, "", *map(format_speedup_summary, zip(*speedups, strict=True))


def benchmark_input_types():
    yield "30 features, k = 16", "`predict_many`", "rows a second", "`learn_many`"
    rows = generate_mixture(1_000_000, 30, 16, "f4")
    cases = [
        (f"batches of {batch_size:,}", batch_size, batch_size, np.asarray)
        for batch_size in (1, 33, 1000, 100_000, 1_000_000)
    ]
    cases += [(name, 300_000, 1024, convert) for name, convert in INPUT_CONVERTERS.items()]
    for name, predict_row_count, learn_batch_size, convert in cases:
        speedup, rows_per_second = measure_predict_speedup(rows[:predict_row_count], 16, convert)
        # scikit-learn needs at least k rows in the first batch.
        batches = [
            rows[:1024],
            *np.split(
                rows[: 1000 * learn_batch_size],
                range(learn_batch_size, min(1000 * learn_batch_size, len(rows)), learn_batch_size),
            ),
        ]
        yield (
            name,
            format_speedup(speedup),
            f"{rows_per_second:,.0f}",
            format_speedup(measure_learn_speedups(list(map(convert, batches)), 16)[0]),
        )


def _run_prequential(build_model, method_name, records):
    model = build_model()
    predict = getattr(model, method_name)
    for x in records:
        predict(x)
        model.learn_one(x)


def benchmark_single_records():
    yield "features, k", "river's KMeans, µs", "MiniBatchKMeans", "SGDKMeans"
    speedups = []
    for d, k in [*COMMON_SHAPES, *OTHER_SHAPES[:-1]]:
        records = convert_to_dicts(generate_mixture(min(50_000, 3_000_000 // d), d, k))
        baseline_records = records[: max(50, 1_000_000 // (d * k + 30))]
        baseline_seconds, *streamkm_seconds = measure_min_times(
            partial(_run_prequential, partial(cluster.KMeans, k, seed=0), "predict_one", baseline_records),
            *(
                partial(_run_prequential, partial(model_class, k), "predict_one", records)
                for model_class in (MiniBatchKMeans, SGDKMeans)
            ),
        )
        speedups.append(
            [baseline_seconds / len(baseline_records) / (seconds / len(records)) for seconds in streamkm_seconds]
        )
        yield f"{d}, {k}", f"{baseline_seconds / len(baseline_records) * 1e6:.1f}", *map(format_speedup, speedups[-1])
    yield "all", "", *map(format_speedup_summary, zip(*speedups, strict=True))


def _run_detector_in_batches(rows):
    model = CentroidDetector()
    for batch in np.array_split(rows, len(rows) // 10_000):
        model.score_many(batch)
        model.learn_many(batch)


def benchmark_detector():
    yield "features", "HalfSpaceTrees, µs", "one at a time", "`score_many` and `learn_many`, records a second"
    speedups = []
    for d in 1, 7, 30, 100:
        # HalfSpaceTrees needs values in [0, 1].
        rows = generate_mixture(1_000_000 if d < 50 else 300_000, d, 10) / 30 + 0.5
        records = convert_to_dicts(rows[:50_000])
        baseline_seconds, streamkm_seconds, batch_seconds = measure_min_times(
            partial(_run_prequential, partial(anomaly.HalfSpaceTrees, seed=0), "score_one", records),
            partial(_run_prequential, CentroidDetector, "score_one", records),
            partial(_run_detector_in_batches, rows),
        )
        speedups.append(baseline_seconds / streamkm_seconds)
        yield (
            d,
            f"{baseline_seconds / len(records) * 1e6:.1f}",
            format_speedup(speedups[-1]),
            f"{len(rows) / batch_seconds:,.0f}",
        )
    yield "all", "", format_speedup_summary(speedups), ""


def _run_random_cut_forest(rows):
    forest = RandomCutForest({"dimensions": len(rows[0]), "shingle_size": 1, "num_trees": 30, "random_seed": 0})
    for row in rows:
        forest.score(row)
        forest.update(row)


def benchmark_keyed_records():
    yield "features, keys", "HalfSpaceTrees, µs", "Random Cut Forest, µs", "streamkm, µs", "beside the faster"
    rng = np.random.default_rng(0)
    for d, key_count in (1, 1000), (3, 1000), (7, 100_000), (30, 1000):
        rows = generate_mixture(50_000, d, 10) / 30 + 0.5
        records = convert_to_dicts(rows)
        key_time_pairs = zip(
            rng.integers(key_count, size=len(rows)).tolist(), rng.exponential(9, len(rows)).cumsum(), strict=True
        )
        keyed_records = [
            x | {"card": f"c{key}", "at": 1.7e9 + float(time)}
            for x, (key, time) in zip(records, key_time_pairs, strict=True)
        ]
        trees_seconds, forest_seconds, streamkm_seconds = measure_min_times(
            partial(_run_prequential, partial(anomaly.HalfSpaceTrees, seed=0), "score_one", records[:10_000]),
            partial(_run_random_cut_forest, rows[:10_000].tolist()),
            partial(_run_prequential, partial(CentroidDetector, key="card", time="at"), "score_one", keyed_records),
        )
        record_microseconds = trees_seconds * 100, forest_seconds * 100, streamkm_seconds / len(rows) * 1e6
        yield (
            f"{d}, {key_count:,}",
            *(f"{microseconds:.1f}" for microseconds in record_microseconds),
            format_speedup(min(record_microseconds[:2]) / record_microseconds[2]),
        )


def measure_lloyd_times(row_count, d, k):
    """Return the iteration count, and the seconds that streamkm, scikit-learn and faiss take for it."""
    rows = generate_mixture(row_count, d, k, "f4")
    initial_centers, iteration_count = rows[:k].copy(), kmeans(rows, k, rows[:k], max_iter=20, tol=0).n_iter
    sklearn_models = [
        KMeans(k, init=initial_centers, max_iter=iteration_count, tol=0, algorithm=name) for name in ("lloyd", "elkan")
    ]
    faiss_model = faiss.Kmeans(d, k, niter=iteration_count, max_points_per_centroid=row_count)
    streamkm_seconds, faiss_seconds, *sklearn_seconds = measure_min_times(
        lambda: kmeans(rows, k, initial_centers, max_iter=iteration_count, tol=0),
        lambda: faiss_model.train(rows, init_centroids=initial_centers),
        *(partial(model.fit, rows) for model in sklearn_models),
    )
    return iteration_count, streamkm_seconds, min(sklearn_seconds), faiss_seconds


def benchmark_lloyd():
    yield "rows x features, k", "iterations", "seconds", "scikit-learn", "faiss"
    speedups = []
    for row_count, d, k in (
        *LLOYD_SHAPES,
        (100_000, 8, 16),
        (200_000, 3, 100),
        (30_000, 57, 11),
        (100_000, 1, 2),
        (10_000, 768, 64),
    ):
        iteration_count, streamkm_seconds, *baseline_seconds = measure_lloyd_times(row_count, d, k)
        speedups.append(min(baseline_seconds) / streamkm_seconds)
        yield (
            f"{row_count:,} x {d}, {k}",
            iteration_count,
            f"{streamkm_seconds:.3f}",
            *(format_speedup(seconds / streamkm_seconds) for seconds in baseline_seconds),
        )
    yield "beside the faster", "", "", format_speedup_summary(speedups), ""


TABLES = {
    "predict_many": benchmark_predict_many,
    "limits": benchmark_hardware_limits,
    "learn_many": benchmark_learn_many,
    "forms": benchmark_input_types,
    "one_record": benchmark_single_records,
    "detector": benchmark_detector,
    "keyed_record": benchmark_keyed_records,
    "lloyd": benchmark_lloyd,
}
