"""Maps `StreamKMeans` to its stored structs, and back."""

from typing import Any

import numpy as np

from streamkm.checkpoint import stored
from streamkm.checkpoint.clusterers import restore_estimator, resume_learner, store_estimator, store_learner
from streamkm.checkpoint.mapping import (
    from_struct,
    restore_events,
    restore_names,
    restore_scaling,
    store_events,
    store_scaling,
    to_struct,
)
from streamkm.cluster.stream.category_counts import CategoryCounts
from streamkm.cluster.stream.drift import DriftMonitor, DriftStatistics
from streamkm.cluster.stream.recent import RecentRecords
from streamkm.cluster.stream.scaled_kmeans import ScaledKMeans
from streamkm.cluster.stream.scaling import build_scaling
from streamkm.cluster.stream.stream_kmeans import StreamKMeans, build_stream_learner


def store_clusters(clusters: StreamKMeans) -> stored.clusters.StreamKMeans:
    return to_struct(
        stored.clusters.StreamKMeans,
        clusters,
        clusterer=store_estimator(clusters.clusterer),
        features=list(clusters.features),
        recent=to_struct(stored.clusters.RecentRecords, clusters.recent),
        events=store_events(clusters.events),
        kmeans=None if clusters.kmeans is None else _store_kmeans(clusters.kmeans),
        drift_monitor=None if clusters.drift_monitor is None else store_drift_monitor(clusters.drift_monitor),
    )


def restore_clusters[Clusters: StreamKMeans](
    target_type: type[Clusters], struct: stored.clusters.StreamKMeans, **fields: Any
) -> Clusters:
    """Return an instance of `target_type`. `fields` are those that a subclass adds."""
    clusterer = restore_estimator(struct.clusterer)
    kmeans = None
    if struct.kmeans is not None:
        counts = tuple(from_struct(CategoryCounts, each) for each in struct.kmeans.category_counts)
        kmeans = from_struct(
            ScaledKMeans,
            struct.kmeans,
            learner=resume_learner(build_stream_learner(clusterer), struct.kmeans.learner),
            scaling=build_scaling(np.array([struct.kmeans.center, struct.kmeans.inverse_scale]), counts),
            category_counts=counts,
        )
    return from_struct(
        target_type,
        struct,
        clusterer=clusterer,
        features=restore_names(struct.features),
        recent=from_struct(RecentRecords, struct.recent),
        events=restore_events(struct.events),
        kmeans=kmeans,
        drift_monitor=None if struct.drift_monitor is None else restore_drift_monitor(struct.drift_monitor),
        **fields,
    )


def _store_kmeans(kmeans: ScaledKMeans) -> stored.clusters.ScaledKMeans:
    return to_struct(
        stored.clusters.ScaledKMeans,
        kmeans,
        learner=store_learner(kmeans.learner),
        center=kmeans.scaling.center,
        inverse_scale=kmeans.scaling.inverse_scale,
        category_counts=[to_struct(stored.clusters.CategoryCounts, counts) for counts in kmeans.category_counts],
    )


def store_drift_monitor(monitor: DriftMonitor) -> stored.clusters.Drift:
    statistics = to_struct(stored.clusters.DriftStatistics, monitor.statistics)
    return to_struct(stored.clusters.Drift, monitor, scaling=store_scaling(monitor.scaling), statistics=statistics)


def restore_drift_monitor(struct: stored.clusters.Drift) -> DriftMonitor:
    statistics = from_struct(DriftStatistics, struct.statistics)
    return from_struct(DriftMonitor, struct, scaling=restore_scaling(struct.scaling), statistics=statistics)
