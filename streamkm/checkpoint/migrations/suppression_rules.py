"""Builds the suppression rule of format 2, a bounding box, for an alert group that format 1 trusted.

The formulas and constants are frozen copies of those of format 2, so that the rule of a snapshot never changes.
"""

import math
from statistics import NormalDist

import numpy as np
from numpy import ndarray

from streamkm.checkpoint.migrations.category_keys import COORDINATES_PER_CATEGORY, compute_codes
from streamkm.checkpoint.migrations.format_2 import Data

#: A rule is built from a group's known alerts if there are this many, or all but one of those that it has had.
_MIN_MEMBER_COUNT = 8
_MAX_SYNTHETIC_MEMBER_COUNT = 100
#: A rule does not constrain a categorical feature in which its group has more values than this.
_MAX_CATEGORY_COUNT = 32
_MISSING_CATEGORY = -1.0
#: The probability that a further alert of the group falls outside the rule.
_MISS_PROBABILITY = 0.01
#: Scaled values beyond this are compressed by a fourth root.
_COMPRESSION_THRESHOLD = 6.0


def build_suppression_rule(baseline: Data, group_index: int, members: ndarray) -> Data:
    """Return the `Region` for one group of a format 2 `baseline`. `members` holds the feature rows of its alerts.

    In the feature that deviates most, the box ends at the mildest alert. Every other side has a margin.
    """
    group = {name: column[group_index].item() for name, column in baseline["groups"]["table"].items()}
    center = baseline["groups"]["centers"][group_index]
    if len(members) < min(_MIN_MEMBER_COUNT, max(1, group["alerts"] - 1)):
        members = _synthesize_members(baseline, group, center)
    categorical_count = len(baseline["counts"])
    values = np.ma.masked_invalid(members[:, categorical_count:])
    statistics = values.mean(axis=0), values.std(axis=0), values.min(axis=0), values.max(axis=0)
    mean, std, minimum, maximum = (statistic.filled(np.nan) for statistic in statistics)
    margin = _compute_margin_factor(len(members), len(mean)) * std
    main_feature, sign = _find_main_feature(baseline, center)
    signs = np.where(categorical_count + np.arange(len(mean)) == main_feature, sign, 0)
    categories = [
        np.unique(np.nan_to_num(column, nan=_MISSING_CATEGORY)).tolist() for column in members[:, :categorical_count].T
    ]
    return {
        "group": {name: group[name] for name in ("id", "alerts", "first", "last")},
        "low": np.where(signs > 0, minimum, np.minimum(minimum, mean - margin)),
        "high": np.where(signs < 0, maximum, np.maximum(maximum, mean + margin)),
        "optional": np.isnan(members[:, categorical_count:]).any(axis=0),
        "categories": [
            keys if len(keys) <= _MAX_CATEGORY_COUNT or feature == main_feature else []
            for feature, keys in enumerate(categories)
        ],
        "main": main_feature,
        "center": np.append(members[0, :categorical_count], mean),
    }


def _compute_margin_factor(member_count: int, feature_count: int) -> float:
    """Return the half-width of a prediction interval in standard deviations, with a Bonferroni correction."""
    z_score = -NormalDist().inv_cdf(_MISS_PROBABILITY / 2 / max(1, feature_count))
    return z_score * math.sqrt(1 + 1 / member_count) * (1 + 3 / member_count)


def _find_main_feature(baseline: Data, center: ndarray) -> tuple[int, float]:
    """Return the index of the feature in which `center` deviates most from its nearest centroid, and the sign."""
    residuals = np.nan_to_num(center - baseline["learner"]["centers"])
    residual = residuals[np.square(residuals).sum(axis=1).argmin()]
    coordinate = int(np.abs(residual).argmax())
    categorical_count = len(baseline["counts"])
    if coordinate < COORDINATES_PER_CATEGORY * categorical_count:
        return coordinate // COORDINATES_PER_CATEGORY, 0.0
    return coordinate - (COORDINATES_PER_CATEGORY - 1) * categorical_count, float(np.sign(residual[coordinate]))


def _synthesize_members(baseline: Data, group: Data, center: ndarray) -> ndarray:
    """Return feature rows with the mean and the standard deviation of a group whose alerts are not stored."""
    std = math.sqrt(group["scatter"] / group["alerts"] / max(1, np.isfinite(center).sum()))
    offsets = np.repeat([-std, std], max(1, min(group["alerts"], _MAX_SYNTHETIC_MEMBER_COUNT) // 2))
    numeric_start = COORDINATES_PER_CATEGORY * len(baseline["counts"])
    numbers = baseline["middles"] + _decompress(center[numeric_start:] + offsets[:, None]) / baseline["gains"]
    coordinates = center[:numeric_start].reshape(-1, COORDINATES_PER_CATEGORY)
    keys = [
        _find_nearest_category(counts["keys"], code)
        for counts, code in zip(baseline["counts"], coordinates[:, 1:], strict=True)
    ]
    return np.hstack([np.tile(keys, (len(numbers), 1)), numbers])


def _decompress(scaled: ndarray) -> ndarray:
    threshold, magnitude = _COMPRESSION_THRESHOLD, np.abs(scaled)
    expanded = np.sign(scaled) * threshold * ((magnitude + 3 * threshold) / (4 * threshold)) ** 4
    return np.where(magnitude > threshold, expanded, scaled)


def _find_nearest_category(keys: ndarray, code: ndarray) -> float:
    if not len(keys) or np.isnan(code).any():
        return math.nan
    return float(keys[np.square(compute_codes(keys) - code).sum(axis=1).argmin()])
