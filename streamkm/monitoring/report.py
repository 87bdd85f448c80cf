"""Renders a job as one self-contained HTML page."""

from collections import Counter
from typing import Any

import jinja2
import numpy as np

from streamkm.anomaly.incidents.text import format_value
from streamkm.anomaly.view import DetectorView
from streamkm.cluster.stream.scaling import sum_by_feature
from streamkm.cluster.stream.view import ClusterView
from streamkm.monitoring.charts import plot_cluster_map, plot_k_selection, plot_score_histogram
from streamkm.monitoring.history_charts import get_time_range, plot_cluster_history, plot_feature_history
from streamkm.monitoring.overview import build_overview, format_distinguishing_features, format_record
from streamkm.pipeline.statistics import RunStatistics

#: The page's `generator` meta tag. Only a file that contains it may be overwritten.
GENERATOR = "streamkm report"
_MAX_GROUPS = 8
_MAX_NEWEST_INCIDENTS = 10
_MAX_HIGHEST_SCORE_INCIDENTS = 5
_MAX_PLOTTED_FEATURES = 4
#: A feature is plotted if it is the first reason of at least this fraction of the incidents and alerts.
_MIN_FIRST_REASON_FRACTION = 0.03
_MAX_KEYS = 10
#: A feature describes a group if it contributes this fraction of the group's squared distance from normal records.
_MIN_CONTRIBUTION_FRACTION = 0.1
_DATE_PREFIX = slice(len("2026-01-31"))
_MINUTE_PREFIX = slice(len("2026-01-31T12:00"))


def render_report(view: ClusterView, statistics: RunStatistics, title: str, has_id_field: bool) -> str:
    """Return the HTML page. `has_id_field` is false if a record's id is its index in the stream."""
    model = view.model
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("streamkm.monitoring", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {
        "format_value": format_value,
        "format_distinguishing_features": format_distinguishing_features,
        "format_record": format_record,
        "format_count": "{:,}".format,
        "format_percent": "{:.1%}".format,
        "format_time": lambda time: str(time or "")[_MINUTE_PREFIX].replace("T", " "),
    }
    k_selection_chart, suggested_k = plot_k_selection(view)
    has_map, has_history = model.centers.shape[1] > 1, len(statistics.cluster_samples) > 1
    return environment.get_template("page.html").render(
        build_overview(view, statistics),
        **(
            _build_alert_sections(view, statistics, has_id_field)
            if isinstance(view, DetectorView)
            else {"score_chart": None}
        ),
        generator=GENERATOR,
        title=title,
        time_range=get_time_range(statistics.history),
        cluster_map=plot_cluster_map(model, _get_recent_rows(view), statistics) if has_map else None,
        cluster_chart=plot_cluster_history(model, statistics, view.events) if has_history else None,
        k_selection_chart=k_selection_chart,
        suggested_k=suggested_k,
    )


def _get_recent_rows(view: ClusterView) -> np.ndarray:
    rows: np.ndarray = view.recent[~np.isnan(view.recent).all(axis=1)]
    return rows


def _build_alert_sections(view: DetectorView, statistics: RunStatistics, has_id_field: bool) -> dict[str, Any]:
    """Return the template variables of the sections that only a detector has."""
    history = statistics.history
    # Without timestamps, only a record index can locate an incident on the x axis.
    plotted_incidents = view.incidents if get_time_range(history) or not has_id_field else []
    features = _select_features(view, statistics)
    return {
        "incidents": _select_incidents(view.incidents),
        "incident_count": sum(view.incident_counts.values()),
        "open_incident_count": sum(view.open_counts.values()),
        "feature_charts": {name: plot_feature_history(history, name, plotted_incidents) for name in features},
        "top_keys": _list_top_keys(view, statistics),
        "suppressed_counts": view.suppressed_counts,
        "groups": [group | {"reasons": _explain_group(view, group)} for group in view.scaled_groups[:_MAX_GROUPS]],
        "score_chart": plot_score_histogram(view.recent_scores, view.threshold),
    }


def _select_incidents(incidents: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the newest and the highest-scoring `incidents`: open ones first, then by descending date and score."""
    highest = sorted(incidents, key=lambda row: -row["peak_score"])[:_MAX_HIGHEST_SCORE_INCIDENTS]
    older, newest = incidents[:-_MAX_NEWEST_INCIDENTS], incidents[-_MAX_NEWEST_INCIDENTS:]
    selected = [row for row in older if row in highest] + newest
    selected.sort(key=lambda row: (row["state"] != "closed", str(row["started"])[_DATE_PREFIX], row["peak_score"]))
    return selected[::-1]


def _select_features(view: DetectorView, statistics: RunStatistics) -> list[str]:
    """Return the features that are most often the first reason of an incident or an alert."""
    reason_lists = [row["reasons"] for row in view.incidents] + [alert.reasons for alert in statistics.recent_alerts]
    counts = Counter(reasons[0]["feature"] for reasons in reason_lists if reasons)
    features = statistics.history.features
    frequent = [name for name in features if counts[name] >= _MIN_FIRST_REASON_FRACTION * counts.total()]
    return sorted(frequent or features, key=lambda name: -counts[name])[:_MAX_PLOTTED_FEATURES]


def _list_top_keys(view: DetectorView, statistics: RunStatistics) -> list[dict[str, Any]]:
    """Return the keys with the most alerts, each with the text of its latest incident."""
    incident_texts = {row["key"]: row["text"] for row in view.incidents}
    return [
        {"key": key, "alert_count": alert_count, "incident_text": incident_texts.get(key, "")}
        for key, alert_count in Counter(statistics.key_alerts).most_common(_MAX_KEYS)
    ]


def _explain_group(view: DetectorView, group: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the features in which the center of an alert `group` differs most from normal records."""
    model = view.model
    categorical_count = len(model.category_counts)
    squares = np.nan_to_num(group["center"] - model.centers) ** 2
    contributions = sum_by_feature(squares[squares.sum(axis=1).argmin()], categorical_count)
    values, mean = view.convert_to_records(np.vstack([group["center"], model.shares @ model.centers]))
    min_contribution = min(_MIN_CONTRIBUTION_FRACTION * contributions.sum(), contributions.max())
    names = [model.features[j] for j in np.argsort(-contributions) if contributions[j] >= min_contribution]
    return [{"feature": name, "value": values[name], "typical": mean[name]} for name in names]
