"""Counts and a bounded history of a job, kept in its snapshots for `inspect` and `report`."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
from numpy import ndarray

from streamkm.anomaly.scores import ScoreBatch
from streamkm.cluster.stream.assignments import Assignments
from streamkm.pipeline.history import MAX_FEATURE_COUNT, DecimatedHistory
from streamkm.schema.keys import normalize_key
from streamkm.schema.schema import Block, Schema

COUNTS = "read", "scored", "alerts", "rejects"
_MAX_CLUSTER_SAMPLES = 200
_MAX_RECENT_ALERTS = 300
_MAX_KEYS = 1000
_MAX_TYPICAL_RECORDS = 3
_TYPICAL_HALF_LIFE = 20_000


@dataclass(frozen=True)
class ClusterSample:
    """The state of the clusters after `record_count` records."""

    record_count: int
    ids: ndarray
    shares: ndarray
    path_lengths: ndarray


@dataclass(frozen=True)
class RecentAlert:
    position: str
    group: int
    score: float
    reasons: list[dict[str, Any]]
    raw: ndarray


@dataclass
class RunStatistics:
    read: int = 0
    scored: int = 0
    alerts: int = 0
    rejects: int = 0
    events_sent: int = 0
    cluster_samples: list[ClusterSample] = field(default_factory=list)
    #: The number of records between two cluster samples. It doubles to bound the length of the list.
    stride: int = 256
    recent_alerts: list[RecentAlert] = field(default_factory=list)
    #: In a clustering job: for each cluster, the distance and the JSON of the records nearest to its centroid.
    typical_records: dict[int, list[tuple[float, bytes]]] = field(default_factory=dict)
    history: DecimatedHistory = field(default_factory=DecimatedHistory)
    #: The alert counts of the keys with the most alerts.
    key_alerts: dict[str, int] = field(default_factory=dict)
    #: For each shard of a Spark job, its terms of the `DetectorView` counts, by field name.
    shards: dict[int, dict[str, dict[str, int]]] = field(default_factory=dict)

    def update_typical_records(self, scores: Assignments, encode_records: Callable[[ndarray], list[bytes]]) -> None:
        """Keep the records nearest to each centroid. Stored distances grow with age, since centroids move."""
        age_penalty = 2 ** (len(scores) / _TYPICAL_HALF_LIFE)
        ids = scores.segments[-1].model.ids.tolist() if scores.segments else []
        self.typical_records = {
            cluster_id: [(distance * age_penalty, text) for distance, text in self.typical_records.get(cluster_id, [])]
            for cluster_id in ids
        }
        # The warm-up refits the clusters, so only the scores from its last model are used.
        start = 0 if scores.ready[0] or not ids else scores.segments[-1].start
        order = start + np.lexsort((scores.distances[start:], scores.clusters[start:]))
        clusters = scores.clusters[order]
        closest = order[np.arange(len(order)) - clusters.searchsorted(clusters) < _MAX_TYPICAL_RECORDS]
        candidate_rows = []
        for row in closest.tolist():
            entries = self.typical_records.get(int(scores.clusters[row]))
            if entries is not None and (len(entries) < _MAX_TYPICAL_RECORDS or scores.distances[row] < entries[-1][0]):
                candidate_rows.append(row)
        for row, text in zip(candidate_rows, encode_records(np.array(candidate_rows, np.intp)), strict=True):
            entries = self.typical_records[int(scores.clusters[row])]
            distance = float(scores.distances[row]) if scores.ready[row] else math.inf
            entries[:] = sorted([(distance, text), *entries], key=lambda pair: pair[0])[:_MAX_TYPICAL_RECORDS]

    def redact_typical_records(self, schema: Schema) -> None:
        """Remove the fields that `schema` does not store from the typical records."""
        for entries in self.typical_records.values():
            entries[:] = [
                (distance, msgspec.json.encode(schema.select_stored_fields(msgspec.json.decode(text))))
                for distance, text in entries
            ]

    def add_values(self, block: Block, scores: Assignments) -> None:
        """Add `block` to the history. Call this before counting its records as scored."""
        features = block.schema.numeric[:MAX_FEATURE_COUNT]
        if features != self.history.features:
            self.history = DecimatedHistory.for_features(features)
        records = block.records
        categorical_count = len(block.schema.categorical)
        values = records.raw[:, categorical_count : categorical_count + len(features)]
        if records.vectors:  # only the model has seen their distances
            model_inputs = np.concatenate([segment.records.raw for segment in scores.segments] or [records.raw])
            values = model_inputs[:, categorical_count : categorical_count + len(features)]
        ratios = scores.scores / scores.thresholds if isinstance(scores, ScoreBatch) else np.zeros(len(scores))
        self.history.add(self.scored, records.times, ratios, values)
        if records.keys is not None and isinstance(scores, ScoreBatch):
            self._count_alerts(records.keys.filter(scores.anomalies).to_pylist())

    def _count_alerts(self, keys: list[Any]) -> None:
        for key in filter(None, map(normalize_key, keys)):
            self.key_alerts[key] = self.key_alerts.get(key, 0) + 1
            self.truncate_key_alerts()

    def truncate_key_alerts(self) -> None:
        if len(self.key_alerts) > 2 * _MAX_KEYS:
            self.key_alerts = dict(Counter(self.key_alerts).most_common(_MAX_KEYS))

    def add_counts(self, counts: Mapping[str, int]) -> None:
        """Add the `COUNTS` of another process."""
        for name in COUNTS:
            setattr(self, name, getattr(self, name) + counts[name])

    @property
    def counts(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in COUNTS}

    def add_cluster_samples(self, scores: Assignments) -> None:
        for model in (segment.model for segment in scores.segments):
            if self.cluster_samples and model.record_count < self.cluster_samples[-1].record_count + self.stride:
                continue
            shares = model.shares.astype(np.float32)
            self.cluster_samples.append(
                ClusterSample(model.record_count, model.ids, shares, model.path_lengths.astype(np.float32))
            )
            if len(self.cluster_samples) > _MAX_CLUSTER_SAMPLES:
                self.stride = max(
                    2 * self.stride, (model.record_count - self.cluster_samples[0].record_count) // _MAX_CLUSTER_SAMPLES
                )
                self.cluster_samples = self.cluster_samples[::2]

    def add_alerts(self, alerts: list[dict[str, Any]], raw: ndarray) -> None:
        new_alerts = [
            RecentAlert(alert["position"], alert["group"] or 0, alert["score"], alert["reasons"], row.copy())
            for alert, row in zip(alerts[-_MAX_RECENT_ALERTS:], raw[-_MAX_RECENT_ALERTS:], strict=True)
        ]
        self.recent_alerts = (self.recent_alerts + new_alerts)[-_MAX_RECENT_ALERTS:]
