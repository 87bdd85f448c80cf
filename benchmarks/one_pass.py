"""Clustering error after one pass, relative to the reference error."""

import numpy as np
from river import cluster
from sklearn.cluster import MiniBatchKMeans as SklearnMiniBatchKMeans
from sklearn.datasets import load_digits
from sklearn.metrics import pairwise_distances_argmin_min

from benchmarks.measure import CLUSTERING_SETS, convert_to_dicts, load_clustering_set
from streamkm import ISODATA, MiniBatchKMeans, SGDKMeans, global_kmeans

#: river's clusterers take minutes on more rows than this.
_MAX_RIVER_ROWS = 10_000


def _fit_streamkm(model_class, rows, k, should_reseed):
    model = model_class(k)
    model.learn_many(rows)
    if should_reseed:
        model.reseed()
    return model.cluster_centers_


def _fit_sklearn(rows, k, batch_size):
    model = SklearnMiniBatchKMeans(k, random_state=0)
    for batch in np.array_split(rows, max(1, len(rows) // batch_size)):
        model.partial_fit(batch)
    return model.cluster_centers_


def _fit_river(model, rows):
    for x in convert_to_dicts(rows):
        model.learn_one(x)
    return np.array([[center[f"f{j}"] for j in range(rows.shape[1])] for center in model.centers.values()])


def benchmark_errors(data_directory):
    yield ("set, k", "order", "MiniBatchKMeans", "SGDKMeans", "`partial_fit`", "river KMeans", "river STREAMKMeans")
    datasets = {name: load_clustering_set(data_directory, name) for name in CLUSTERING_SETS}
    real_datasets = {
        "digits (64 features)": (load_digits().data.copy(), 10),
        "Waveform (21)": (np.load(data_directory / "anomaly/41_Waveform.npz")["X"], 12),
    }
    for name, (rows, k) in real_datasets.items():
        clustering = global_kmeans(rows, k)
        datasets[name] = rows[clustering.labels.argsort(kind="stable")], k, clustering.inertia
    for name, (sorted_rows, k, reference_inertia) in datasets.items():
        # river initializes centers near the origin, so every method gets centered data of unit scale.
        scale = sorted_rows.std(axis=0).mean()
        sorted_rows, reference_inertia = (sorted_rows - sorted_rows.mean(axis=0)) / scale, reference_inertia / scale**2
        for order, rows in ("shuffled", np.random.default_rng(0).permutation(sorted_rows)), ("sorted", sorted_rows):
            centers_by_method = [
                [_fit_streamkm(model_class, rows, k, order == "sorted")] for model_class in (MiniBatchKMeans, SGDKMeans)
            ]
            centers_by_method.append([_fit_sklearn(rows, k, batch_size) for batch_size in (256, 1024)])
            learning_rates = (0.01, 0.1, 0.5) if len(rows) <= _MAX_RIVER_ROWS else ()
            centers_by_method.append(
                [_fit_river(cluster.KMeans(k, halflife=rate, seed=0), rows) for rate in learning_rates]
            )
            centers_by_method.append(
                [_fit_river(cluster.STREAMKMeans(2 * k, k, halflife=rate, seed=0), rows) for rate in learning_rates[1:]]
            )
            error_ratios = [
                [
                    np.square(pairwise_distances_argmin_min(rows, centers)[1]).sum() / reference_inertia
                    for centers in runs
                ]
                for runs in centers_by_method
            ]
            yield f"{name}, {k}", order, *(f"{min(runs):.3f}" if runs else "" for runs in error_ratios)


def benchmark_isodata(data_directory):
    yield "set", "true k", "from 2/3 of it", "from 8/5 of it"
    for name in "s1", "unbalance", "d31", "a3":
        rows, k, _ = load_clustering_set(data_directory, name)
        stream = np.random.default_rng(0).choice(rows, 100_000)
        yield (
            name,
            k,
            *(len(_fit_streamkm(ISODATA, stream, initial_k, False)) for initial_k in (2 * k // 3, 8 * k // 5)),
        )


TABLES = {"errors": benchmark_errors, "isodata": benchmark_isodata}
