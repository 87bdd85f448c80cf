"""The HTML representation of a model in a notebook."""

from html import escape
from itertools import islice
from typing import Any

from numpy import ndarray

_MAX_CLUSTERS = 20
_MAX_FEATURES = 12


def render_clusters_html(
    model_name: str, record_count: int, centers: dict[int, dict[Any, Any]], weights: ndarray
) -> str:
    """Return an HTML table of the clusters with the largest `weights`: id, share of the weight, and center."""
    caption = f"{model_name}: {len(centers)} clusters from {record_count:,} records"
    features = list(islice(next(iter(centers.values()), {}), _MAX_FEATURES))
    shares = weights / (weights.sum() or 1.0)
    largest_clusters = sorted(zip(shares, centers, strict=True), reverse=True)[:_MAX_CLUSTERS]
    rows = [["cluster", "share", *features]]
    rows += [
        [cluster_id, f"{share:.1%}", *map(centers[cluster_id].get, features)] for share, cluster_id in largest_clusters
    ]
    body = "".join(
        "<tr>"
        + "".join(f"<td>{f'{cell:.4g}' if isinstance(cell, float) else escape(str(cell))}</td>" for cell in row)
        + "</tr>"
        for row in rows
    )
    return f"<table><caption>{caption}</caption>{body}</table>"
