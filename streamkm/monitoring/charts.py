"""The report's charts of the current model. Each is returned as the data URI of an SVG image."""

import base64
import io
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from numpy import ndarray

from streamkm.cluster.batch.selection import compute_selection
from streamkm.cluster.stream.centroids import CentroidModel
from streamkm.cluster.stream.scaling import apply_scaling
from streamkm.cluster.stream.view import ClusterView
from streamkm.pipeline.statistics import RunStatistics

NORMAL_COLOR = "#4c78a8"
ALERT_COLOR = "#d62728"
_MAX_LABELLED_CLUSTERS = 10
_MAX_MAP_RECORDS = 800
#: The margin around the clusters and the minimum distance between labels, as fractions of the map's size.
_MAP_MARGIN = 0.15
_MIN_LABEL_SPACING = 0.05


def encode_figure(figure: Figure) -> str:
    """Return `figure` as the data URI of an SVG image."""
    for ax in figure.axes:
        ax.spines[["top", "right"]].set_visible(False)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def create_figure(width: float, height: float) -> Figure:
    return Figure((width, height), layout="constrained")


def assign_cluster_colors(model: CentroidModel) -> dict[int, Any]:
    """Return a color for each of the largest clusters of `model`, by cluster id. All charts use the same colors."""
    largest = np.argsort(-model.shares, kind="stable")[:_MAX_LABELLED_CLUSTERS]
    palette = [color for i, color in enumerate(colormaps["tab20"].colors) if i not in (6, 7, 14, 15)]  # type: ignore[attr-defined]
    return {int(model.ids[i]): color for i, color in zip(largest, palette[::2] + palette[1::2], strict=False)}


def plot_cluster_map(model: CentroidModel, recent_rows: ndarray, statistics: RunStatistics) -> str:
    """Plot the centroids, `recent_rows` and the recent alerts on the centroids' first two principal components.

    The axis limits fit the clusters, and an alert outside them is clipped to the edge.
    """
    centers = model.centers
    shares = model.shares
    mean = shares @ centers
    records = np.nan_to_num(apply_scaling(recent_rows[-_MAX_MAP_RECORDS:], model.scaling) - mean)
    weighted = np.vstack([(centers - mean) * np.sqrt(shares)[:, None], 1e-3 * records[:50]])
    components = np.linalg.svd(weighted, full_matrices=False)[2][:2]
    components = np.pad(components, [(0, 2 - len(components)), (0, 0)]).T
    center_points = (centers - mean) @ components
    record_points = records @ components
    colors = assign_cluster_colors(model)
    labelled_points = center_points[np.isin(model.ids, list(colors))]
    low, high = np.quantile(np.vstack([record_points, center_points]), [0.02, 0.98], axis=0)
    low = np.minimum(low, labelled_points.min(axis=0))
    size = np.maximum(np.maximum(high, labelled_points.max(axis=0)) - low, 1e-6)
    low = low - _MAP_MARGIN * size
    size = size * (1 + 2 * _MAP_MARGIN)

    figure = create_figure(5.6, 4.2)
    ax = figure.subplots()
    ax.scatter(record_points[:, 0], record_points[:, 1], s=3, c="#c8cdd3", linewidths=0, label="recent records")
    fill_colors = [colors.get(cluster_id, "#8895a3") for cluster_id in model.ids.tolist()]
    areas = 15 + 250 * shares / shares.max()
    ax.scatter(center_points[:, 0], center_points[:, 1], s=areas, c=fill_colors, alpha=0.7, edgecolors="white")
    if statistics.recent_alerts:
        alert_rows = np.array([alert.raw for alert in statistics.recent_alerts])
        alerts = np.nan_to_num(apply_scaling(alert_rows, model.scaling) - mean)
        x, y = np.clip(alerts @ components, low + size / 100, low + size * 0.99).T
        ax.scatter(x, y, s=10, c=ALERT_COLOR, marker="x", linewidths=0.6, label="recent alerts")
    label_points = np.empty((0, 2))
    for cluster_id in colors:
        point = label_point = center_points[model.ids == cluster_id][0]
        while (np.abs(label_points - label_point) < _MIN_LABEL_SPACING * size).all(axis=1).any():
            label_point = label_point + size * [_MIN_LABEL_SPACING / 4, _MIN_LABEL_SPACING / 2]
        label_points = np.vstack([label_points, label_point])
        arrow = None if label_point is point else {"arrowstyle": "-", "linewidth": 0.5}
        ax.annotate(
            str(cluster_id), point, label_point, ha="center", va="center", fontsize=8, weight="bold", arrowprops=arrow
        )
    ax.set(xlim=(low[0], low[0] + size[0]), ylim=(low[1], low[1] + size[1]), xticks=[], yticks=[])
    figure.legend(frameon=False, markerscale=2, loc="outside lower center", ncols=2)
    return encode_figure(figure)


def plot_score_histogram(scores: ndarray, threshold: float) -> str:
    """Plot the distribution of `scores`, and the `threshold`."""
    figure = create_figure(5.6, 4.2)
    ax = figure.subplots()
    bins = np.linspace(0, 1.05 * max(threshold, min(scores.max(), 6 * threshold)), 60)
    groups = [scores[scores <= threshold], np.minimum(scores[scores > threshold], bins[-1])]
    ax.hist(
        groups, bins.tolist(), stacked=True, log=True, color=[NORMAL_COLOR, ALERT_COLOR], label=["normal", "alerts"]
    )
    ax.axvline(threshold, color="black", linestyle=":", label=f"threshold, {threshold:.2f}")
    ax.set(xlabel="score", ylabel="records")
    ax.legend(frameon=False)
    return encode_figure(figure)


def plot_k_selection(view: ClusterView) -> tuple[str, str]:
    """Return the elbow and silhouette chart of the coreset in `view`, and the suggested k with any warning."""
    coreset = view.coreset
    selection = compute_selection(coreset.rows, 20, coreset.weights)
    figure = create_figure(11.2, 3.2)
    selection.plot(figure.subplots(1, 2))
    return encode_figure(figure), f"{selection.k}, but {selection.doubt}" if selection.doubt else str(selection.k)
