"""Robust scaling of features, and its inverse."""

from collections.abc import Sequence

import numpy as np
from numpy import ndarray

from streamkm.cluster.stream.category_counts import CategoryCounts
from streamkm.kernels.scaling import CATEGORY_COLUMN_COUNT, Scaling, scale_rows, unscale_rows
from streamkm.schema.records import INFINITE

#: The scale is this quantile of the absolute deviations, so its breakdown point is 15%.
_SCALE_QUANTILE = 0.85
#: That quantile of a Gaussian, in standard deviations.
_GAUSSIAN_QUANTILE = 1.44
#: A feature is rescaled when its scale is wrong by this factor. Each rescaling loses some of what was learned.
_RESCALE_FACTOR = 1.3
#: The scale of a mostly constant feature is noisy, so it shrinks only when it is wrong by this factor.
_SPARSE_RESCALE_FACTOR = 30
_MIN_VALUE_COUNT = 16
#: The scale of a constant feature, as a fraction of its value.
CONSTANT_SCALE = 0.01
#: A scale below this fraction of a feature's center is rounding error.
_ROUNDING_ERROR = 1e-14
#: The other values of a mostly constant feature count toward its scale even if they alerted, provided that there are
#: at least this many, and that they are at most this share. A larger share would be an attack.
_MIN_RARE_COUNT = 4
_MAX_RARE_SHARE = 0.02
#: Such an alert counts as at most this multiple of the median of those values.
_MAX_RARE_FACTOR = 100


def fit_scaling(
    raw: ndarray, is_normal: ndarray, counts: Sequence[CategoryCounts], previous: Scaling | None = None
) -> Scaling:
    """Scale each numeric feature by its median and a quantile of its deviations, among the rows that are `is_normal`.

    A feature keeps its `previous` scale if that has barely changed, or if it has too few values.
    """
    values = raw[:, len(counts) :]
    values = np.where(np.abs(values) < INFINITE, values, np.nan)
    columns = np.sort(values[is_normal].T, axis=1)
    value_counts = (~np.isnan(columns)).sum(axis=1)

    def get_quantiles(ordered: ndarray, probability: float) -> ndarray:
        return ordered[np.arange(len(ordered)), np.maximum(np.ceil(probability * value_counts).astype(int) - 1, 0)]

    center = get_quantiles(columns, 0.5)
    tolerance = _ROUNDING_ERROR * np.abs(center)
    deviations = np.sort(np.abs(columns - center[:, None]), axis=1)
    scale = get_quantiles(deviations, _SCALE_QUANTILE) / _GAUSSIAN_QUANTILE
    is_sparse = scale <= tolerance
    for j in np.flatnonzero(is_sparse):
        scale[j] = _estimate_sparse_scale(np.abs(values[:, j] - center[j]), is_normal, tolerance[j])
    is_constant = scale == 0
    scale[is_constant] = CONSTANT_SCALE * np.where(center == 0, 1, np.abs(center))[is_constant]

    inverse_scale = 1 / np.maximum(scale, 1e-200)
    numeric = np.array([center, inverse_scale])
    if previous is not None:
        previous_inverse = previous.inverse_scale
        is_close = np.abs(np.log(inverse_scale) - np.log(previous_inverse)) < np.log(_RESCALE_FACTOR)
        is_close &= np.abs(center - previous.center) < scale / 2
        has_few_values = value_counts < _MIN_VALUE_COUNT
        has_shrunk = (inverse_scale > previous_inverse) & (inverse_scale < _SPARSE_RESCALE_FACTOR * previous_inverse)
        is_kept = (is_close | is_constant | has_few_values | (is_sparse & has_shrunk)) & ~np.isnan(previous.center)
        numeric[:, is_kept] = previous.numeric[:, is_kept]
        numeric[0, has_few_values & ~is_kept] = np.nan
    return build_scaling(numeric, counts)


def scale_jointly(scaling: Scaling, raw: ndarray, vectors: Sequence[slice], previous: Scaling | None = None) -> Scaling:
    """Give the numeric features in each of `vectors` one scale, under which that vector's norm is about 1."""
    if not vectors:
        return scaling
    numeric = scaling.numeric.copy()
    for columns in vectors:
        if previous is not None and not np.isnan(previous.center[columns]).any():
            numeric[:, columns] = previous.numeric[:, columns]
            continue
        values = np.ma.masked_invalid(raw[:, len(scaling.unseen) :][:, columns])
        numeric[0, columns] = values.mean(axis=0).filled(np.nan)
        numeric[1, columns] = 1 / (np.sqrt(values.var(axis=0).filled(0).sum()) or 1.0)
    return scaling._replace(numeric=numeric)


def _estimate_sparse_scale(deviations: ndarray, is_normal: ndarray, tolerance: float) -> float:
    """Return the scale of a flag or a mostly constant feature, from its rare other values.

    A typical one gets the z-score of an equally rare Gaussian value. A few count even if they alerted, or else a
    feature that began as a constant would keep its default scale forever.
    """
    is_present = ~np.isnan(deviations)
    is_rare = deviations > tolerance
    if not _MIN_RARE_COUNT <= is_rare.sum() <= _MAX_RARE_SHARE * is_present.sum():
        is_present = is_present & is_normal
        is_rare = is_rare & is_normal
    if not is_rare.any():
        return 0.0
    sizes = deviations[is_rare]
    sizes = np.where(is_normal[is_rare], sizes, np.minimum(sizes, _MAX_RARE_FACTOR * np.median(sizes)))
    return float(np.sqrt(np.mean(sizes**2) / (-2 * np.log(min(0.5, is_rare.sum() / is_present.sum())))))


def build_scaling(numeric: ndarray, counts: Sequence[CategoryCounts]) -> Scaling:
    rarities = [each.compute_rarities() for each in counts]
    keys = np.concatenate([np.empty(0), *(each.keys for each in counts)])
    known = np.concatenate([np.empty(0), *(known for known, _ in rarities)])
    code_keys = np.concatenate([np.empty(0), *(each.code_keys for each in counts)])
    table = np.ascontiguousarray(np.array([keys, known, code_keys])[:, keys.argsort()])
    return Scaling(numeric, table, np.array([unseen for _, unseen in rarities], float))


def extend_scaling(scaling: Scaling, count: int) -> Scaling:
    """Append `count` numeric features, which are treated as missing until they are scaled."""
    return scaling._replace(numeric=np.pad(scaling.numeric, [(0, 0), (0, count)], constant_values=np.nan))


def get_scaled_width(scaling: Scaling) -> int:
    return CATEGORY_COLUMN_COUNT * len(scaling.unseen) + int(scaling.numeric.shape[1])


def apply_scaling(raw: ndarray, scaling: Scaling) -> ndarray:
    out = np.empty((len(raw), get_scaled_width(scaling)))
    scale_rows(np.ascontiguousarray(raw, np.float64), scaling, out)
    return out


def invert_scaling(z: ndarray, scaling: Scaling) -> ndarray:
    """Return the numeric features of the scaled rows `z`, in the user's units."""
    values = np.array(z[:, CATEGORY_COLUMN_COUNT * len(scaling.unseen) :], np.float64, order="C")
    unscale_rows(values, scaling)
    return values


def convert_scaling(z: ndarray, old: Scaling, new: Scaling) -> ndarray:
    """Convert the points `z` from the `old` scaling to the `new`. A feature that had no scale keeps its values."""
    start = CATEGORY_COLUMN_COUNT * len(old.unseen)
    converted = apply_scaling(invert_scaling(z, old), build_scaling(new.numeric, []))
    return np.hstack([z[:, :start], np.where(np.isnan(old.center), z[:, start:], converted)])


def compute_stretch(z: ndarray, old: Scaling, new: Scaling) -> ndarray:
    """Return the mean factor by which the `new` scaling multiplies squared distances near each point of `z`."""
    step = 0.01
    squares = ((convert_scaling(z + step, old, new) - convert_scaling(z, old, new)) / step) ** 2
    is_scaled = ~np.isnan(np.append(np.zeros(CATEGORY_COLUMN_COUNT * len(old.unseen)), old.center))
    is_known = ~np.isnan(squares) & is_scaled
    return (np.sum(squares, axis=1, where=is_known) + 1e-12) / (is_known.sum(axis=1) + 1e-12)


def sum_by_feature(values: ndarray, categorical_count: int) -> ndarray:
    """Sum `values` over the scaled columns of each feature."""
    if not categorical_count:
        return values
    width = CATEGORY_COLUMN_COUNT * categorical_count
    sums = values[..., :width].reshape(*values.shape[:-1], categorical_count, CATEGORY_COLUMN_COUNT).sum(axis=-1)
    return np.concatenate([sums, values[..., width:]], axis=-1)
