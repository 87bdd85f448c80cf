"""The Prometheus metrics and the health status of a running pipeline."""

import time
from collections.abc import Iterator

import numpy as np
from prometheus_client.core import HistogramMetricFamily, Metric

from streamkm.monitoring.metric_families import (
    build_counter,
    build_gauge,
    collect_job_metrics,
    collect_model_metrics,
)
from streamkm.pipeline.runner import Runner

_LATENCY_BUCKETS = np.array([0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, np.inf])
#: The liveness probe fails if the loop completes no iteration within this time.
_LIVENESS_TIMEOUT_SECONDS = 300
#: The readiness probe fails if the loop completes no iteration within this time, as when it waits for a broker.
_READINESS_TIMEOUT_SECONDS = 15
_MIN_REFRESH_INTERVAL_SECONDS = 0.2


class PipelineMetrics:
    """The metrics of `runner`. The pipeline thread builds the model's, so a scrape never sees a partial update."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self._latency_counts = np.zeros(len(_LATENCY_BUCKETS))
        self._latency_sum = 0.0
        self._last_iteration_time = time.monotonic()
        self._last_record_timestamp = time.time()
        self._is_stale = False
        self._change_token: object = None
        self._refresh_model_metrics()
        runner.observers.append(self._observe_iteration)

    def _observe_iteration(self, record_count: int, seconds: float) -> None:
        self._last_iteration_time = time.monotonic()
        self._latency_counts[_LATENCY_BUCKETS.searchsorted(seconds)] += record_count
        self._latency_sum += record_count * seconds
        if record_count:
            self._last_record_timestamp = time.time()
        self._is_stale = self._is_stale or record_count > 0 or self._get_change_token() != self._change_token
        if self._is_stale and self._last_iteration_time - self._last_refresh_time > _MIN_REFRESH_INTERVAL_SECONDS:
            self._refresh_model_metrics()

    def _refresh_model_metrics(self) -> None:
        self._last_refresh_time = time.monotonic()
        self._is_stale = False
        self._change_token = self._get_change_token()
        self._model_metrics = collect_model_metrics(self.runner.job.build_view())

    def _get_change_token(self) -> object:
        """Return a value that changes with each new model, incident update or verdict, which need no record."""
        model, detector = self.runner.job.model, self.runner.job.detector
        if detector is None:
            return model and model.events
        rows = detector.incidents.store.rows
        return detector.events, rows[-1] if rows else None, sum(detector.feedback.labels.outcome_counts.values())

    @property
    def is_alive(self) -> bool:
        return self._seconds_since_iteration < _LIVENESS_TIMEOUT_SECONDS

    @property
    def is_ready(self) -> bool:
        job = self.runner.job
        return not self._is_blocked and job.model is not None and (job.model.is_ready or not job.is_learning)

    @property
    def _seconds_since_iteration(self) -> float:
        return time.monotonic() - self._last_iteration_time

    @property
    def _is_blocked(self) -> bool:
        """Whether the source or a sink is failing, or the loop has stalled."""
        errors = [self.runner.source.error_message, *(sink.error_message for sink in self.runner.sinks.values())]
        return any(errors) or self._seconds_since_iteration > _READINESS_TIMEOUT_SECONDS

    def _collect_connector_metrics(self) -> Iterator[Metric]:
        yield build_gauge("source_up", "1 unless the source is unreachable.", not self.runner.source.error_message)
        yield build_gauge(
            "last_record_timestamp_seconds",
            "Unix time of the last record's arrival, or of the start of the run.",
            self._last_record_timestamp,
        )
        yield build_gauge(
            "last_turn_timestamp_seconds",
            "Unix time of the last iteration of the pipeline loop.",
            time.time() - self._seconds_since_iteration,
        )
        sinks = self.runner.sinks.items()
        is_up = {stream: not sink.error_message for stream, sink in sinks}
        yield build_gauge("sink_up", "1 unless deliveries are failing.", is_up, "stream")
        undelivered_counts = {stream: sink.undelivered_count for stream, sink in sinks}
        yield build_gauge("undelivered_rows", "Rows queued for delivery.", undelivered_counts, "stream")
        refused_counts = {stream: sink.refused_count for stream, sink in sinks}
        yield build_counter("refused_rows", "Rows that the receiver permanently refused.", refused_counts, "stream")

    def collect_metrics(self) -> Iterator[Metric]:
        source = self.runner.source
        yield from collect_job_metrics(self.runner.job, self.runner.checkpoints.saved_at, source.get_lag())
        yield build_counter(
            "skipped", "Empty rows, records with no feature value, and tombstones.", source.skipped_count
        )
        ignored_count = self.runner.rejects.ignored_value_count
        yield build_counter("ignored_values", "Records with an invalid value treated as missing.", ignored_count)
        yield build_counter("deletes", "Change events for deleted rows.", source.delete_count)
        yield from self._collect_connector_metrics()
        buckets = [
            ("+Inf" if np.isinf(upper_bound) else str(upper_bound), count)
            for upper_bound, count in zip(_LATENCY_BUCKETS, self._latency_counts.cumsum(), strict=True)
        ]
        help_text = "Time from reading a record to writing its results."
        yield HistogramMetricFamily("streamkm_latency_seconds", help_text, buckets=buckets, sum_value=self._latency_sum)
        yield from self._model_metrics
