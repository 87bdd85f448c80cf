"""The report's charts over time. The x axis is event time if the records have it, and otherwise the record index."""

from datetime import datetime
from typing import Any

import matplotlib.dates
import numpy as np
from numpy import ndarray

from streamkm.anomaly.incidents.text import MAX_TIMESTAMP, MIN_TIMESTAMP, format_timestamp
from streamkm.cluster.stream.centroids import CentroidModel
from streamkm.monitoring.charts import ALERT_COLOR, NORMAL_COLOR, assign_cluster_colors, create_figure, encode_figure
from streamkm.pipeline.history import FIRST_VALUE, NUMBER, TIME, DecimatedHistory
from streamkm.pipeline.statistics import RunStatistics
from streamkm.schema.records import INFINITE

_SECONDS_PER_DAY = 86_400
_FIGURE_WIDTH = 11.2
#: The quantile band is computed over at most this many windows, each with at least this many records.
_MAX_WINDOWS = 160
_MIN_WINDOW_SIZE = 32
_BAND_QUANTILES = 0.025, 0.5, 0.975
#: Only this many incidents are shaded, those with the highest scores.
_MAX_SHADED_INCIDENTS = 40
#: The y axis is logarithmic if an alert exceeds this multiple of the band's upper quantile.
_LOG_SCALE_RATIO = 8
_MAX_UNLABELLED_CLUSTERS = 60
_EVENT_COLORS = {
    "drift": "#d62728",
    "adopt": "#9467bd",
    "split": "#2ca02c",
    "merge": "#ff7f0e",
    "drop": "#8c564b",
    "reseed": "#999999",
}


def _get_timestamps(rows: ndarray) -> ndarray:
    """Return the Unix time of each of `rows`, or NaN where it has no valid date."""
    return np.where((rows[:, TIME] >= MIN_TIMESTAMP) & (rows[:, TIME] < MAX_TIMESTAMP), rows[:, TIME], np.nan)


def _has_timestamps(history: DecimatedHistory) -> bool:
    return bool(np.isfinite(_get_timestamps(history.normal)).sum() > len(history.normal) / 2)


def get_time_range(history: DecimatedHistory) -> list[Any]:
    """Return the first and the last timestamp in `history`, formatted, or an empty list if it has no timestamps."""
    if not _has_timestamps(history):
        return []
    timestamps = _get_timestamps(history.normal)
    return [format_timestamp(float(np.nanmin(timestamps))), format_timestamp(float(np.nanmax(timestamps)))]


def _get_x_values(history: DecimatedHistory, rows: ndarray) -> ndarray:
    """Return the x coordinate of each of `rows`: days since 1970, or the record index."""
    return _get_timestamps(rows) / _SECONDS_PER_DAY if _has_timestamps(history) else rows[:, NUMBER]


def _format_x_axis(ax: Any, history: DecimatedHistory) -> None:
    if _has_timestamps(history):
        locator = matplotlib.dates.AutoDateLocator()
        ax.xaxis.set(major_locator=locator, major_formatter=matplotlib.dates.ConciseDateFormatter(locator))
    else:
        ax.set(xlabel="records")


def plot_feature_history(history: DecimatedHistory, feature: str, incidents: list[dict[str, Any]]) -> str:
    """Plot the normal range of `feature`, the highest-scoring alerts, and the `incidents` that involve it."""
    column = FIRST_VALUE + history.features.index(feature)
    figure = create_figure(_FIGURE_WIDTH, 2.3)
    ax = figure.subplots()
    points = np.column_stack([_get_x_values(history, history.normal), history.normal[:, column]])
    points = points[np.isfinite(points).all(axis=1)]
    points = points[points[:, 0].argsort(kind="stable")]
    alerts = history.alerts[np.abs(history.alerts[:, column]) < INFINITE]
    if len(points):
        windows = np.array_split(points, max(1, min(_MAX_WINDOWS, len(points) // _MIN_WINDOW_SIZE)))
        x = [np.median(window[:, 0]) for window in windows]
        low, median, high = np.transpose([np.quantile(window[:, 1], _BAND_QUANTILES) for window in windows])
        ax.fill_between(x, low, high, color=NORMAL_COLOR, alpha=0.25, linewidth=0, label="normal range")
        ax.plot(x, median, color=NORMAL_COLOR, linewidth=1, label="median")
        if low.min() >= 0 and np.max(alerts[:, column], initial=0) > _LOG_SCALE_RATIO * np.median(high) > 0:
            ax.set_yscale("symlog", linthresh=10 ** np.floor(np.log10(np.median(high))) / 10)
    ax.scatter(_get_x_values(history, alerts), alerts[:, column], s=7, c=ALERT_COLOR, linewidths=0, label="top alerts")
    relevant = [row for row in incidents if _involves_feature(row, feature)]
    shaded = sorted(relevant, key=lambda row: (row["kind"] == "outliers", -row["peak_score"]))[:_MAX_SHADED_INCIDENTS]
    for index, x_range in enumerate(filter(None, (_get_incident_range(history, row) for row in shaded))):
        ax.axvspan(*x_range, color="#f5a623", alpha=0.4, linewidth=1.5, zorder=0, label=None if index else "incidents")
    _format_x_axis(ax, history)
    ax.legend(frameon=False, fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))
    return encode_figure(figure)


def _involves_feature(incident: dict[str, Any], feature: str) -> bool:
    """Return whether the reasons of `incident` name `feature`. An incident without reasons involves every feature."""
    reasons = incident["reasons"][:1] if incident["kind"] == "outliers" else incident["reasons"]
    return not reasons or feature in [reason["feature"] for reason in reasons]


def _get_incident_range(history: DecimatedHistory, incident: dict[str, Any]) -> tuple[float, float] | None:
    """Return the x range of `incident`, or None if it cannot be located on the axis."""
    if _has_timestamps(history) and isinstance(incident["started"], str) and isinstance(incident["time"], str):
        start, end = (
            datetime.fromisoformat(incident[name]).timestamp() / _SECONDS_PER_DAY for name in ("started", "time")
        )
        # An `outliers` incident closes long after its last alert, so only its start is drawn.
        return start, start if incident["kind"] == "outliers" else end
    has_record_index = not _has_timestamps(history) and isinstance(incident["id"], int)
    return (incident["id"], incident["id"]) if has_record_index else None


def plot_cluster_history(model: CentroidModel, statistics: RunStatistics, events: list[dict[str, Any]]) -> str:
    """Plot each cluster's share and centroid movement, with a marker for each of the model's `events`."""
    history = statistics.history
    located_rows = history.normal[np.isfinite(_get_x_values(history, history.normal))]

    def convert_to_x(record_counts: Any) -> Any:
        if not _has_timestamps(history):
            return record_counts
        return np.interp(record_counts, located_rows[:, NUMBER], _get_x_values(history, located_rows))

    figure = create_figure(_FIGURE_WIDTH, 5)
    colors = assign_cluster_colors(model)
    share_ax, movement_ax = figure.subplots(2, sharex=True)
    samples = statistics.cluster_samples
    record_counts = np.array([sample.record_count for sample in samples])
    all_ids = {int(cluster_id) for sample in samples for cluster_id in sample.ids}
    for cluster_id in [*sorted(all_ids - set(colors))[-_MAX_UNLABELLED_CLUSTERS:], *colors]:
        shares = _fill_absent([sample.shares[sample.ids == cluster_id] for sample in samples])
        path_lengths = _fill_absent([sample.path_lengths[sample.ids == cluster_id] for sample in samples])
        movement = 1000 * np.diff(path_lengths) / np.diff(record_counts)
        style = {"color": colors[cluster_id]} if cluster_id in colors else {"color": "#d5d9de", "linewidth": 0.6}
        label = str(cluster_id) if cluster_id in colors else None
        share_ax.plot(convert_to_x(record_counts), 100 * shares, label=label, **style)
        movement_ax.plot(convert_to_x(record_counts[1:]), movement, **style)
    for event_type, color in _EVENT_COLORS.items():
        x = convert_to_x([event["records"] for event in events if event["type"] == event_type])
        if len(x):
            transform = movement_ax.get_xaxis_transform()
            movement_ax.plot(x, np.ones(len(x)), "v", color=color, label=event_type, transform=transform, clip_on=False)
    share_ax.set(ylabel="share, %")
    movement_ax.set(ylabel="movement per 1,000 records")
    movement_ax.set_yscale("symlog", linthresh=0.01)
    movement_ax.set_ylim(bottom=0)
    _format_x_axis(movement_ax, history)
    for ax, title in ((share_ax, "largest clusters"), (movement_ax, "events")):
        if ax.get_legend_handles_labels()[0]:
            ax.legend(title=title, frameon=False, ncols=2, fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))
    return encode_figure(figure)


def _fill_absent(matches: list[ndarray]) -> ndarray:
    """Return the single value of each array in `matches`, or NaN where it is empty because the cluster was absent."""
    return np.array([match[0] if len(match) else np.nan for match in matches], float)
