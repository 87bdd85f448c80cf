"""A read-only copy of a detector's state, for metrics, `inspect` and the report."""

import copy
import heapq
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy import ndarray

from streamkm.anomaly.incidents.incident import Incident
from streamkm.anomaly.results import ALERT
from streamkm.cluster.stream.view import ClusterView

if TYPE_CHECKING:
    from streamkm.anomaly.model import AnomalyModel

_MAX_OPEN_INCIDENT_COUNT = 20


@dataclass(frozen=True, kw_only=True)
class DetectorView(ClusterView):
    threshold: float
    alert_rate: float
    alert_share: float
    """The share of the recent records that alerted."""
    recent_scores: ndarray
    scaled_groups: list[dict[str, Any]]
    incidents: list[dict[str, Any]]
    """The last row of each recent incident, oldest first."""
    worst_incidents: list[Incident]
    """The most severe of those that are open."""
    open_counts: dict[str, int]
    incident_counts: dict[str, int]
    verdict_counts: dict[str, int]
    suppressed_counts: dict[str, int]
    out_of_order_counts: dict[str, int]
    key_counts: dict[str, int] | None

    @classmethod
    def from_detector(cls, model: AnomalyModel) -> DetectorView | None:
        """Return None before the first fit."""
        population, store = model.population, model.incidents.store
        clusters = ClusterView.from_model(population)
        if clusters is None:
            return None
        results = population.results[population.recent.get_latest_rows()]
        announced = [each for each in store.incidents.values() if each.is_announced]
        worst = heapq.nlargest(
            _MAX_OPEN_INCIDENT_COUNT, announced, key=lambda each: (each.kind != "outliers", each.peak_score)
        )
        return cls(
            **vars(clusters),
            threshold=model.threshold,
            alert_rate=model.policy.alert_rate,
            alert_share=np.count_nonzero(results["flags"] & ALERT) / max(1, len(results)),
            recent_scores=results["score"],
            scaled_groups=model.feedback.describe_groups(population),
            incidents=list({row["incident_id"]: row for row in store.rows}.values()),
            worst_incidents=list(map(copy.copy, worst)),
            open_counts=Counter(each.counted_as for each in announced),
            incident_counts=dict(store.opened_counts),
            verdict_counts=dict(model.feedback.labels.outcome_counts),
            suppressed_counts=dict(model.feedback.suppressed_counts),
            out_of_order_counts=model.out_of_order_counts,
            key_counts=None if model.key is None else model.keys.counts,
        )

    @property
    def groups(self) -> list[dict[str, Any]]:
        """The alert groups, largest first, with their centers in the user's units."""
        groups = self.scaled_groups
        centers = self.convert_to_records(np.array([group["center"] for group in groups])) if groups else []
        return [{**group, "center": center} for group, center in zip(groups, centers, strict=True)]
