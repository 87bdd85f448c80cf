"""The detector's result for a run of consecutive records, and the reasons of its alerts."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy import ndarray

from streamkm.anomaly.results import BASELINE_NAMES, BY_CATEGORY, BY_HOURS, BY_KEY, BY_PACE, TERM_NAMES
from streamkm.cluster.stream.assignments import Assignments, Segment
from streamkm.cluster.stream.centroids import CentroidModel
from streamkm.schema.records import Records

Reasons = list[dict[str, Any]]
MAX_REASON_COUNT = 5
#: After the first, a reason explains at least this share of its alert.
_MIN_REASON_SHARE = 0.05


@dataclass(frozen=True)
class Alert:
    """What is known of an alert besides its score."""

    reasons: Reasons
    terms: dict[str, float]
    """The surprisal of each term that applies to it."""
    group: int
    sequence_number: int
    """Its number in the store of alerts, by which it gets its id."""
    incident_id: int = 0
    extent: str = ""
    """Of its case so far, such as "4 alerts in 20 h"."""


@dataclass(frozen=True)
class ScoreBatch(Assignments):
    scores: ndarray
    thresholds: ndarray
    suppressions: ndarray
    """Indexes into `SUPPRESSION_REASONS`."""
    alerts: ndarray
    """An `Alert` for each alert that has been reported, and None for every other record."""

    @classmethod
    def from_results(
        cls, records: Records, centroids: CentroidModel | None, results: ndarray, threshold: float
    ) -> ScoreBatch:
        """Copy the `RESULT` of each of `records`. Without `centroids`, nothing alerts."""
        count = len(records)
        return cls(
            clusters=np.zeros(count, np.int32) if centroids is None else centroids.ids[results["label"]],
            distances=results["distance"].copy(),
            ready=np.full(count, centroids is not None and centroids.is_ready),
            segments=() if centroids is None else (Segment(0, records, centroids),),
            scores=results["score"].copy(),
            thresholds=np.full(count, np.inf if centroids is None else threshold),
            suppressions=results["suppression"].copy(),
            alerts=np.empty(count, object),
        )

    @property
    def anomalies(self) -> ndarray:
        return self.scores > self.thresholds


def build_terms(results: ndarray) -> list[dict[str, float]]:
    rows = results["terms"].astype(float).round(3).tolist()
    return [{name: value for name, value in zip(TERM_NAMES, row, strict=True) if value == value} for row in rows]


def build_reasons(
    details: ndarray,
    centroids: CentroidModel,
    category_names: Mapping[float, str],
    is_timed: bool,
    nearest_ids: Mapping[Hashable, ndarray],
) -> list[Reasons]:
    """Return the reasons of each row of `details`. `nearest_ids` has, for each long vector, a typical record's id."""
    weights = np.nan_to_num(details["weight"]).astype(float)
    shares = (weights / np.maximum(weights.sum(axis=1, keepdims=True), 1e-300)).round(4)
    columns = np.argsort(-shares, axis=1, kind="stable")[:, :MAX_REASON_COUNT]
    rows = np.arange(len(details))[:, None]
    is_named = (shares[rows, columns] >= _MIN_REASON_SHARE) | (columns == columns[:, :1])
    named = np.nonzero(is_named)[0], columns[is_named]
    selected = details[named]
    features, categorical_count = centroids.features, len(centroids.category_counts)

    def get_category(code: float) -> str | None:
        return category_names.get(code) or centroids.category_names.get(code)

    reasons: list[Reasons] = [[] for _ in range(len(details))]
    fields = (selected[name].tolist() for name in ("value", "expected", "baseline", "category_feature"))
    for row, column, share, value, expected, baseline, category_feature in zip(
        named[0].tolist(), named[1].tolist(), shares[named].tolist(), *fields, strict=True
    ):
        if value != value:
            continue
        extra: dict[str, Any] = {"against": BASELINE_NAMES[baseline]} if baseline else {}
        if baseline == BY_HOURS:
            feature, value, expected = "hour", int(value), int(expected)
        elif baseline == BY_PACE:
            feature, extra = "gap", {"against": "pace" if is_timed else "key"}
        else:
            feature = features[column]
        if column < categorical_count:
            usual_codes = [expected] if baseline == BY_KEY else centroids.category_counts[column].get_most_frequent(1)
            value, expected = get_category(value), next(map(get_category, usual_codes), None)
        elif feature in nearest_ids:
            extra = {"against": "vector", "nearest": nearest_ids[feature][row]}
        elif baseline == BY_CATEGORY:
            extra["category"] = get_category(float(details[row, category_feature]["value"]))
        expected = expected if expected == expected else None
        reasons[row].append({"feature": feature, "value": value, "expected": expected, "share": share, **extra})
    return reasons
