"""Selection of the number of clusters, by the elbow method and the silhouette coefficient."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy import ndarray

from streamkm.cluster.batch.global_kmeans import fit_global_kmeans
from streamkm.cluster.batch.points import Points, check_count, count_distinct_rows, read_points
from streamkm.cluster.batch.separation import MIN_SHAPE_RECORDS, SPLIT_SEPARATION, PointGroup, compute_separations
from streamkm.kernels.distance import sum_distances_by_group
from streamkm.kernels.nearest import assign_labels

log = logging.getLogger(__name__)

#: Silhouettes are exact up to this row count. Above it, they are estimated from a sample of half this size.
MAX_EXACT_SILHOUETTE_ROWS = 10_000
#: A lower silhouette is no evidence of clusters. Partitions of a uniform square or ball stay below it.
_MIN_CLEAR_SILHOUETTE = 0.45


@dataclass(frozen=True, repr=False)
class Selection:
    """The result of `select_k`. Entry i of `inertias`, `silhouettes` and `solutions` is for i + 1 clusters.

    Parameters
    ----------
    k : int
        The suggested number of clusters.
    elbow_k : int
        The k at the elbow of `inertias`.
    silhouette_k : int
        The k with the highest mean silhouette.
    inertias : ndarray
        The inertia for each k.
    silhouettes : ndarray
        The mean silhouette [1]_ for each k. It is NaN where undefined: for one cluster, and for one cluster per row.
    solutions : list of ndarray
        The centroids for each k.
    doubt : str or None
        A warning that states why `k` is unreliable, or None.

    References
    ----------
    .. [1] P. J. Rousseeuw, "Silhouettes: a graphical aid to the interpretation and validation of cluster analysis",
       Journal of Computational and Applied Mathematics 20, 1987.

    Examples
    --------
    >>> from streamkm import select_k
    >>> selection = select_k([[0.0], [1.0], [10.0], [11.0]], k_max=3)
    >>> selection
    Selection(k=2, elbow_k=2, silhouette_k=2)
    >>> selection.inertias.tolist()
    [101.0, 1.0, 0.5]
    """

    k: int
    elbow_k: int
    silhouette_k: int
    inertias: ndarray
    silhouettes: ndarray
    solutions: list[ndarray]
    doubt: str | None = None

    def __repr__(self) -> str:
        warning = f", doubt={self.doubt!r}" if self.doubt else ""
        return f"Selection(k={self.k}, elbow_k={self.elbow_k}, silhouette_k={self.silhouette_k}{warning})"

    def plot(self, axes: Any = None) -> Any:
        """Plot the inertia and silhouette curves, and return the Matplotlib figure.

        Parameters
        ----------
        axes : pair of matplotlib.axes.Axes, optional
            The axes for the two curves. By default a new figure is created.
        """
        if axes is None:
            import matplotlib.pyplot as plt

            axes = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")[1]
        curves = (self.inertias, self.elbow_k, "Elbow"), (self.silhouettes, self.silhouette_k, "Silhouette")
        for ax, (values, best_k, title) in zip(axes, curves, strict=True):
            ax.plot(range(1, len(values) + 1), values, marker=".")
            ax.axvline(best_k, color="grey", linestyle=":")
            ax.set(title=f"{title}: k = {best_k}", xlabel="k")
            ax.xaxis.get_major_locator().set_params(integer=True)
        axes[0].set(ylabel="clustering error", yscale="log" if self.inertias.min() > 0 else "linear")
        axes[1].set(ylabel="mean silhouette")
        return axes[0].figure


def select_k(X: Any, k_max: int = 20, weights: Any = None, metric: str = "euclidean") -> Selection:
    """Suggest a number of clusters for `X`, from one run of global k-means [1]_.

    The suggestion is the elbow of the inertia curve if its mean silhouette [2]_ is at least 90% of the maximum, and
    otherwise the k with the maximum silhouette. A larger k is preferred if all of its clusters are well separated.

    Parameters
    ----------
    X : array-like or data frame of shape (n_rows, n_features)
        The rows to cluster. All values must be finite.
    k_max : int, default=20
        The largest k to evaluate. It is capped at the number of distinct rows of positive weight.
    weights : array-like of shape (n_rows,), optional
        The non-negative weight of each row. The default is 1.
    metric : {"euclidean", "cosine"}, default="euclidean"
        With "cosine", rows and centroids are normalized to unit length.

    Returns
    -------
    Selection
        The suggested k and both curves. If the data has no clear k, or k equals `k_max`, its `doubt` attribute holds
        a warning, which is also logged.

    Raises
    ------
    InputError
        If a parameter is invalid, or `X` has a missing or infinite value.

    References
    ----------
    .. [1] A. Likas, N. Vlassis and J. J. Verbeek, "The global k-means clustering algorithm",
       Pattern Recognition 36(2), 2003.
    .. [2] P. J. Rousseeuw, "Silhouettes: a graphical aid to the interpretation and validation of cluster analysis",
       Journal of Computational and Applied Mathematics 20, 1987.

    Examples
    --------
    >>> import numpy as np
    >>> from streamkm import select_k
    >>> rng = np.random.default_rng(0)
    >>> select_k(rng.normal(size=(300, 2)) + np.repeat([[0, 0], [9, 0], [0, 9]], 100, axis=0), 8).k
    3
    """
    selection = compute_selection(X, k_max, weights, metric)
    if selection.doubt:
        log.warning("%s", selection.doubt)
    return selection


def compute_selection(X: Any, k_max: int, weights: Any = None, metric: str = "euclidean") -> Selection:
    """Run `select_k` without logging its warning, for a caller that displays `Selection.doubt`."""
    check_count(k_max, "k_max")
    points = read_points(X, weights, metric)
    result = fit_global_kmeans(points, count_distinct_rows(points, k_max), refine_every_k=True)
    if len(points) > MAX_EXACT_SILHOUETTE_ROWS:
        points = points[np.random.default_rng(0).choice(len(points), MAX_EXACT_SILHOUETTE_ROWS // 2, replace=False)]
    labelings = [assign_labels(points.rows, centers) for centers in result.solutions]
    silhouettes = _compute_silhouettes(points, labelings)
    elbow_k = _find_elbow(result.inertias)
    silhouette_k = int(np.nan_to_num(silhouettes, nan=-1).argmax()) + 1
    k = elbow_k if silhouettes[elbow_k - 1] >= 0.9 * silhouettes[silhouette_k - 1] else silhouette_k
    separated_ks = [i + 1 for i in range(max(1, k - 1), len(labelings)) if _is_well_separated(points, labelings[i])]
    k = max(separated_ks, default=k)
    warning = None
    if k == k_max:
        warning = f"k={k} is the ceiling (k_max), so there may be more clusters"
    elif not separated_ks and not silhouettes[k - 1] >= _MIN_CLEAR_SILHOUETTE:
        warning = "the data has no clear k"
    return Selection(k, elbow_k, silhouette_k, result.inertias, silhouettes, result.solutions, warning)


def _is_well_separated(points: Points, labels: ndarray) -> bool:
    """Return whether every pair of clusters in `labels` is more separated than two halves of one cluster would be."""
    cluster_indices = [np.flatnonzero((labels == c) & (points.weights > 0)) for c in range(labels.max() + 1)]
    if len(cluster_indices) < 2 or min(map(len, cluster_indices)) < MIN_SHAPE_RECORDS:
        return False
    groups = [PointGroup(points[indices], np.zeros(len(indices))) for indices in cluster_indices]
    return bool(compute_separations(groups).min() > SPLIT_SEPARATION)


def _find_elbow(inertias: ndarray) -> int:
    """Return the k whose decrease in log inertia is largest relative to the largest decrease at any higher k."""
    if len(inertias) < 3 or inertias[-1] == 0:
        return len(inertias)
    decreases = np.maximum(-np.diff(np.log(inertias)), 0)
    suffix_maxima = np.maximum.accumulate(decreases[::-1])[::-1]
    return int(np.argmax(decreases[:-1] / (suffix_maxima[1:] + 1e-3))) + 2


def _compute_silhouettes(points: Points, labelings: list[ndarray]) -> ndarray:
    """Return the mean silhouette (Rousseeuw, 1987) of each of `labelings`, in one pass over the pairwise distances."""
    n = len(points)
    weights = points.weights
    labels = np.column_stack([np.unique(labeling, return_inverse=True)[1] for labeling in labelings])
    cluster_counts = labels.max(axis=0) + 1
    label_offsets = np.cumsum(cluster_counts) - cluster_counts
    global_labels = labels + label_offsets
    # A group is a set of rows that share a cluster in every labeling. Summing distances by group first leaves few
    # columns for the matrix product.
    group_labels, row_groups, group_sizes = np.unique(global_labels, axis=0, return_inverse=True, return_counts=True)
    order = row_groups.argsort(kind="stable")
    membership = np.zeros((len(group_labels), cluster_counts.sum()))
    np.put_along_axis(membership, group_labels, 1.0, axis=1)
    cluster_weights = np.bincount(row_groups, weights) @ membership
    sorted_points = points[order]
    silhouette_sums = np.zeros(len(cluster_counts))
    for block in np.array_split(np.arange(n), 1 + n // 512):
        group_sums = sum_distances_by_group(points.take(block), sorted_points.rows, sorted_points.weights, group_sizes)
        sums = group_sums @ membership
        peer_weights = cluster_weights[global_labels[block]] - weights[block, None]
        intra = np.take_along_axis(sums, global_labels[block], axis=1) / np.where(peer_weights > 0, peer_weights, 1)
        means = np.divide(sums, cluster_weights, out=np.full_like(sums, np.inf), where=cluster_weights > 0)
        np.put_along_axis(means, global_labels[block], np.inf, axis=1)
        inter = np.minimum.reduceat(means, label_offsets, axis=1)
        denominators = np.maximum(intra, inter)
        is_defined = (peer_weights > 0) & (denominators > 0) & np.isfinite(denominators)
        coefficients = np.divide(inter - intra, denominators, out=np.zeros_like(peer_weights), where=is_defined)
        silhouette_sums += weights[block] @ coefficients
    return np.where((cluster_counts > 1) & (cluster_counts < n), silhouette_sums / weights.sum(), np.nan)
