"""The experiments of Likas, Vlassis and Verbeek (2003)."""

import numpy as np
import pandas as pd
from sklearn.datasets import load_iris
from sklearn.decomposition import PCA

from benchmarks.measure import time_call
from streamkm import global_kmeans, kmeans

METHODS = "exact", "fast", "kdtree", "auto"


def benchmark_restarts(data_directory):
    yield "set", "mean of N restarts", "best of N restarts", *METHODS
    segmentation = pd.read_csv(data_directory / "paper/segmentation.data", comment=";").select_dtypes("number")
    datasets = {
        "iris": load_iris().data,
        "Ripley": np.loadtxt(data_directory / "paper/synth.tr", skiprows=1)[:, :2].copy(),
        "segmentation": np.ascontiguousarray(PCA(6).fit_transform(segmentation)),
    }
    for name, rows in datasets.items():
        restart_inertias = np.array(
            [[kmeans(rows, k, "random", tol=0, seed=seed).inertia for k in range(2, 16)] for seed in range(len(rows))]
        )
        inertia_curves = np.array(
            [
                restart_inertias.mean(axis=0),
                restart_inertias.min(axis=0),
                *(global_kmeans(rows, 15, method).inertias[1:] for method in METHODS),
            ]
        )
        yield (
            name,
            *(f"{ratios.mean():.3f} / {ratios.max():.3f}" for ratios in inertia_curves / inertia_curves.min(axis=0)),
        )


def benchmark_candidate_methods(data_directory):
    yield "separation", "random seeds", "fast", "kdtree", "fast, ms", "kdtree, ms"
    for separation in 1, 2, 4:
        measurements = []
        for seed in range(10):
            rng, centers = np.random.default_rng(seed), []
            while len(centers) < 15:  # rejection sampling of means that are `separation` component radii apart
                center = rng.uniform(0, 6 * separation * 2**0.5, 2)
                centers += [center] * all(np.linalg.norm(center - other) >= separation * 2**0.5 for other in centers)
            rows = np.repeat(centers, 20, axis=0) + rng.normal(size=(300, 2))
            timed_results = [
                time_call(lambda rows=rows, method=method: global_kmeans(rows, 15, method))
                for method in ("fast", "kdtree")
            ]
            inertias = [kmeans(rows, 15, "random").inertia, *(result.inertia for _, result in timed_results)]
            measurements.append(
                [
                    *np.divide(inertias, global_kmeans(rows, 15, "exact").inertia),
                    *(1000 * seconds for seconds, _ in timed_results),
                ]
            )
        means = np.mean(measurements, axis=0)
        yield separation, *(f"{mean:.3f}" for mean in means[:3]), *(f"{mean:.0f}" for mean in means[3:])


TABLES = {"restarts": benchmark_restarts, "candidates": benchmark_candidate_methods}
