"""A summary of a job as plain data in the input's units, for `inspect` and `report`."""

from typing import Any

import msgspec
import numpy as np

from streamkm.anomaly.incidents.text import format_value
from streamkm.anomaly.view import DetectorView
from streamkm.cluster.stream.scaling import sum_by_feature
from streamkm.cluster.stream.view import ClusterView
from streamkm.pipeline.statistics import RunStatistics
from streamkm.schema.vector_fields import MAX_EXPANDED_LENGTH, get_vector_lengths

_MAX_DISTINGUISHING_FEATURES = 3


def build_overview(view: ClusterView | None, statistics: RunStatistics) -> dict[str, Any]:
    """Return the document that `inspect --json` prints. `view` is None if the job has no model yet."""
    counts = {"alerts": statistics.alerts, "rejects": statistics.rejects}
    if view is None:
        return {"records": 0, "features": [], "clusters": [], "groups": [], "events": {}, "incidents": [], **counts}
    model = view.model
    shares = model.shares
    mean = (shares @ model.centers)[None]
    squared_deviations = sum_by_feature((model.centers - mean) ** 2, len(model.category_counts))
    # A single coordinate of a long vector is not interpretable, so it never describes a cluster.
    prefixes = tuple(
        f"{name}[" for name, length in get_vector_lengths(model.features).items() if length > MAX_EXPANDED_LENGTH
    )
    is_interpretable = np.array([not str(name).startswith(prefixes) for name in model.features])
    ranked_features = np.argsort(np.where(is_interpretable, -squared_deviations, np.inf), axis=1)
    top_features = ranked_features[:, : min(_MAX_DISTINGUISHING_FEATURES, is_interpretable.sum())]
    clusters = [
        {
            "id": cluster_id,
            "share": float(shares[i]),
            "spread": float(view.spreads[i]),
            "center": center,
            "traits": [model.features[j] for j in top_features[i]],
            "typical_records": [
                msgspec.json.decode(text) for _, text in statistics.typical_records.get(cluster_id, [])
            ],
        }
        for i, (cluster_id, center) in enumerate(view.centers.items())
    ]
    overview: dict[str, Any] = {
        "records": view.record_count,
        "features": list(model.features),
        "clusters": clusters,
        "typical": view.convert_to_records(mean)[0],
        "threshold": None,
        "alert_rate": None,
        "groups": [],
        "events": view.event_counts,
        "incidents": [],
        "keys": None,
        "verdicts": {},
        "alerting": isinstance(view, DetectorView),
        "ready": model.is_ready,
        **counts,
    }
    if isinstance(view, DetectorView):
        overview |= {
            "threshold": view.threshold,
            "alert_rate": view.alert_rate,
            "groups": view.groups,
            "incidents": view.incidents,
            "keys": view.key_counts,
            "verdicts": view.verdict_counts,
        }
    return overview


def format_distinguishing_features(cluster: dict[str, Any], mean: dict[Any, Any]) -> str:
    """Format the features in which the center of `cluster` differs most from the overall `mean`."""
    return ", ".join(
        f"{name} {format_value(cluster['center'][name])} (typical {format_value(mean[name])})"
        for name in cluster["traits"]
    )


def format_record(record: dict[str, Any]) -> str:
    """Format `record` on one line. The field name is omitted if there is only one field."""
    return ", ".join(
        f"{name} {format_value(value)}" if len(record) > 1 else format_value(value) for name, value in record.items()
    )
