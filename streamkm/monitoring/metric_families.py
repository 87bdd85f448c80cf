"""Converts a job to Prometheus metric families. docs/metrics.md describes each metric."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from streamkm.anomaly.feedback.examples import OUTCOMES
from streamkm.anomaly.incidents.incident import CASE, KINDS, format_incident_id
from streamkm.anomaly.view import DetectorView
from streamkm.cluster.stream.scaling import sum_by_feature
from streamkm.cluster.stream.view import ClusterView
from streamkm.pipeline.job import Job
from streamkm.schema.vector_fields import get_vector_lengths

EVENT_TYPES = ("drift", "split", "merge", "drop", "reseed", "adopt")


def _build_family(family_class: Any, name: str, help_text: str, values: Any, *label_names: str) -> Metric:
    """Return a metric family. `values` is one number or, with `label_names`, a dict from label values to numbers."""
    family: Metric = family_class(f"streamkm_{name}", help_text, labels=label_names)
    for key, value in values.items() if label_names else [((), values)]:
        family.add_metric([str(label) for label in (key if isinstance(key, tuple) else (key,))], float(value))  # type: ignore[attr-defined]
    return family


def build_gauge(*args: Any) -> Metric:
    return _build_family(GaugeMetricFamily, *args)


def build_counter(*args: Any) -> Metric:
    return _build_family(CounterMetricFamily, *args)


def collect_job_metrics(job: Job, saved_at: float | None, lag: Mapping[tuple[str, int], int]) -> Iterator[Metric]:
    """Yield the counters of `job`, the consumer `lag`, and `saved_at`, the Unix time of the newest snapshot."""
    yield build_counter("records", "Records scored.", job.statistics.scored)
    yield build_counter("alerts", "Records flagged as anomalies.", job.statistics.alerts)
    yield build_counter("rejects", "Records rejected as invalid.", job.statistics.rejects)
    yield build_gauge("consumer_lag", "Offsets not yet read.", lag, "topic", "partition")
    monitor = job.schema and job.schema.monitor
    changes = {"appeared": monitor.appeared_count, "disappeared": len(monitor.disappeared_features)} if monitor else {}
    yield build_counter("field_changes", "Fields that appeared in or disappeared from the source.", changes, "change")
    if saved_at is not None:
        yield build_gauge("last_snapshot_timestamp_seconds", "Unix time of the newest snapshot.", saved_at)


def collect_model_metrics(view: ClusterView | None) -> list[Metric]:
    """Return the metrics of the model in `view`, or none if there is no model yet."""
    metrics = [] if view is None else list(_collect_cluster_metrics(view))
    if isinstance(view, DetectorView):
        for collect in _collect_alert_metrics, _collect_incident_metrics, _collect_verdict_and_key_metrics:
            metrics += collect(view)
    return metrics


def _collect_alert_metrics(view: DetectorView) -> Iterator[Metric]:
    yield build_gauge("alert_budget_ratio", "The target alert rate.", view.alert_rate)
    yield build_gauge("alert_ratio", "The fraction of the latest 2,048 records that alerted.", view.alert_share)
    yield build_gauge("threshold", "The score above which a record alerts.", view.threshold)
    help_text = "Records whose event time was far behind or far ahead of the watermark."
    yield build_counter("out_of_order_records", help_text, view.out_of_order_counts, "kind")


def _collect_cluster_metrics(view: ClusterView) -> Iterator[Metric]:
    model = view.model

    def map_by_cluster_id(values: Any) -> dict[int, float]:
        return dict(zip(model.ids.tolist(), values, strict=True))

    event_counts = {event_type: view.event_counts.get(event_type, 0) for event_type in EVENT_TYPES}
    yield build_counter("events", "Drift detections and model changes.", event_counts, "type")
    yield build_gauge("clusters", "The number of clusters.", len(model.ids))
    shares = map_by_cluster_id(model.shares)
    yield build_gauge("cluster_share_ratio", "A cluster's fraction of the total weight.", shares, "cluster_id")
    radii = map_by_cluster_id(view.spreads)
    yield build_gauge("cluster_spread", "Root mean squared distance to the centroid, scaled.", radii, "cluster_id")
    path_lengths = map_by_cluster_id(model.path_lengths)
    yield build_counter("centroid_movement", "A centroid's path length, scaled.", path_lengths, "cluster_id")
    drift = view.drift
    if drift is None:
        return
    yield build_gauge("drift_score", "The largest drift statistic over its limit; above 1 is drift.", drift.strength)
    yield build_gauge("share_change_ratio", "The fraction of records that changed cluster.", drift.share_change)
    yield build_gauge("clustering_error_ratio", "Clustering error relative to its baseline.", drift.error_ratio)
    shifts = np.zeros(len(model.features))
    if len(drift.shifts):
        shifts = np.sqrt(sum_by_feature(drift.shifts**2, len(model.category_counts)))
    squared_shifts: dict[str, float] = defaultdict(float)
    for name, shift in zip(map(str, model.features), shifts.tolist(), strict=False):
        squared_shifts[next(iter(get_vector_lengths([name])), name)] += shift**2  # a vector field has one series
    shift_by_field = {name: math.sqrt(squared_shift) for name, squared_shift in squared_shifts.items()}
    yield build_gauge("feature_drift", "The shift of a feature's mean, scaled.", shift_by_field, "feature")


def _collect_incident_metrics(view: DetectorView) -> Iterator[Metric]:
    for build_family, name, help_text, counts in (
        (build_counter, "incidents", "Incidents opened.", view.incident_counts),
        (build_gauge, "open_incidents", "Incidents currently open.", view.open_counts),
    ):
        family = build_family(name, help_text, {kind: counts.get(kind, 0) for kind in KINDS}, "kind")
        if view.key_counts is not None:
            family.add_sample(family.samples[0].name, {"kind": "outliers", "case": "true"}, counts.get(CASE, 0))
        yield family
    alert_counts = {
        (format_incident_id(incident.id), incident.kind, next(iter(incident.features), "")): incident.alert_count
        for incident in view.worst_incidents
    }
    yield build_gauge(
        "open_incident_alerts", "The alert count of an open incident.", alert_counts, "incident_id", "kind", "feature"
    )


def _collect_verdict_and_key_metrics(view: DetectorView) -> Iterator[Metric]:
    outcome_counts = {outcome: view.verdict_counts.get(outcome, 0) for outcome in OUTCOMES}
    yield build_counter("verdicts", "Analysts' verdicts, by outcome.", outcome_counts, "outcome")
    if view.key_counts is not None:
        yield build_gauge("keys", "Keys in the key table.", view.key_counts["known"])
        yield build_gauge("followed_keys", "Keys that are modelled as time series.", view.key_counts["followed"])
        yield build_counter(
            "evicted_keys", "Idle keys evicted to stay within --key-memory.", view.key_counts["evicted"]
        )
