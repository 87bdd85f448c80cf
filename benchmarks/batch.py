"""Global k-means and the selection of k."""

import tracemalloc
from functools import partial

import numpy as np
from global_kmeans_pp.global_clustering import GlobalKMeansPP
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits, load_iris
from sklearn.metrics import silhouette_score

from benchmarks.measure import (
    CLUSTERING_SETS,
    format_speedup,
    format_speedup_summary,
    generate_mixture,
    load_clustering_set,
    measure_min_times,
    time_call,
)
from streamkm import global_kmeans, select_k
from streamkm.cluster.batch.selection import MAX_EXACT_SILHOUETTE_ROWS


def benchmark_global_search(data_directory):
    yield "set, k", "error over reference", "seconds", "scikit-learn's error, 10 restarts", "ratio"
    datasets = {name: load_clustering_set(data_directory, name) for name in CLUSTERING_SETS}
    datasets |= {"iris": (load_iris().data, 3, None), "digits": (load_digits().data.copy(), 10, None)}
    datasets |= {
        "noise": (np.random.default_rng(0).normal(size=(5000, 10)), 20, None),
        "mixture": (generate_mixture(100_000, 30, 64), 64, None),
    }
    speedups = []
    for name, (rows, k, reference_inertia) in datasets.items():
        baseline, result = KMeans(k, n_init=10, random_state=0), global_kmeans(rows, k)
        streamkm_seconds, baseline_seconds = measure_min_times(
            partial(global_kmeans, rows, k), partial(baseline.fit, rows)
        )
        reference_inertia = reference_inertia or min(result.inertia, baseline.inertia_)
        speedups.append(baseline_seconds / streamkm_seconds)
        yield (
            f"{name}, {k}",
            f"{result.inertia / reference_inertia:.4f}",
            f"{streamkm_seconds:.3f}",
            f"{baseline.inertia_ / reference_inertia:.4f}",
            format_speedup(speedups[-1]),
        )
    yield "all", "", "", "", format_speedup_summary(speedups)


def benchmark_large_inputs(data_directory):
    yield "case", "result"
    rows, k, _ = load_clustering_set(data_directory, "a3")
    streamkm_seconds, baseline_seconds = measure_min_times(
        lambda: global_kmeans(rows, k), lambda: GlobalKMeansPP(n_clusters=k).fit(rows)
    )
    speedup = format_speedup(baseline_seconds / streamkm_seconds)
    yield "a3 beside `global-kmeans-pp`", f"{speedup} ({streamkm_seconds:.2f} s and {baseline_seconds:.1f} s)"
    for row_count in 1_000_000, 10_000_000:
        rows = generate_mixture(row_count, 8, 50)
        tracemalloc.start()
        seconds = time_call(lambda rows=rows: global_kmeans(rows, 50))[0]
        memory_ratio = tracemalloc.get_traced_memory()[1] / rows.nbytes
        tracemalloc.stop()
        yield f"{row_count:,} x 8, k = 50", f"{seconds:.1f} s, with {memory_ratio:.2f} times the data's memory besides"


def benchmark_k_selection(data_directory):
    yield "set, largest k", "true k", "k, elbow, silhouette", "seconds", "ratio"
    speedups = []
    for name, k_max in ("s1", 20), ("d31", 40), ("unbalance", 12):
        rows, k, _ = load_clustering_set(data_directory, name)
        assert len(rows) <= MAX_EXACT_SILHOUETTE_ROWS  # so that both compute exact silhouettes

        def run_silhouette_search(rows=rows, k_max=k_max):
            return [silhouette_score(rows, KMeans(k, random_state=0).fit_predict(rows)) for k in range(2, k_max + 1)]

        selection, (streamkm_seconds, baseline_seconds) = (
            select_k(rows, k_max),
            measure_min_times(partial(select_k, rows, k_max), run_silhouette_search),
        )
        speedups.append(baseline_seconds / streamkm_seconds)
        yield (
            f"{name}, {k_max}",
            k,
            f"{selection.k}, {selection.elbow_k}, {selection.silhouette_k}",
            f"{streamkm_seconds:.2f}",
            format_speedup(speedups[-1]),
        )
    yield "all", "", "", "", format_speedup_summary(speedups)


TABLES = {
    "global_search": benchmark_global_search,
    "large": benchmark_large_inputs,
    "choice_of_k": benchmark_k_selection,
}
