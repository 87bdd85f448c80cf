"""Suppression rules: a bounding box around some alerts, for the keys that they came from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np
from numpy import ndarray

from streamkm.anomaly.scoring.suppression import MISSING_CATEGORY, PackedRules
from streamkm.kernels.scaling import Scaling
from streamkm.schema.feature_mapping import NEW, FeatureMapping, reindex_array

#: A rule with more categories of one feature than this, or more keys, allows all of them.
_MAX_CATEGORY_COUNT = 32
MAX_KEY_COUNT = 1024
#: A feature that a rule's alerts lacked may be this many scaled units from its center.
_UNKNOWN_FEATURE_RADIUS = 4.0
#: The share of further alerts like its members that a rule is allowed to miss.
_MISS_RATE = 0.01


def _is_informative(codes: ndarray) -> bool:
    """Return whether a rule should be limited to the distinct category `codes` of one feature."""
    return len(codes) <= _MAX_CATEGORY_COUNT and codes.tolist() != [MISSING_CATEGORY]


@dataclass(frozen=True)
class SuppressionRule:
    lower: ndarray
    """The bounds of each numeric feature, or NaN where the alerts had no value."""
    upper: ndarray
    is_optional: ndarray
    """Whether each numeric feature may be missing."""
    categories: list[list[float]]
    """The codes of each categorical feature. An empty list allows all."""
    key_hashes: list[int]
    """An empty list allows all keys."""
    main_feature: int
    """The feature in which the alerts are most unusual, or -1."""
    center: ndarray

    @classmethod
    def from_alerts(cls, raw: ndarray, examples: ndarray, categorical_count: int) -> SuppressionRule:
        """In its main feature the box ends at the mildest alert. Elsewhere it is a normal prediction interval."""
        values = np.ma.masked_invalid(raw[:, categorical_count:])
        mean = values.mean(axis=0).filled(np.nan)
        margin = _compute_margin(len(raw), len(mean)) * values.std(axis=0).filled(np.nan)
        minimum, maximum = values.min(axis=0).filled(np.nan), values.max(axis=0).filled(np.nan)
        main_feature = int(np.bincount(examples["main_feature"] + 1).argmax()) - 1
        direction = examples["main_direction"][examples["main_feature"] == main_feature].sum()
        directions = direction * (np.arange(len(mean)) == main_feature - categorical_count)
        categories = [np.unique(np.nan_to_num(codes, nan=MISSING_CATEGORY)) for codes in raw[:, :categorical_count].T]
        key_hashes = np.unique(examples["key_hash"])
        return cls(
            np.where(directions > 0, minimum, np.minimum(minimum, mean - margin)),
            np.where(directions < 0, maximum, np.maximum(maximum, mean + margin)),
            np.isnan(raw[:, categorical_count:]).any(axis=0),
            [
                codes.tolist() if feature == main_feature or _is_informative(codes) else []
                for feature, codes in enumerate(categories)
            ],
            key_hashes.tolist() if key_hashes.any() and len(key_hashes) <= MAX_KEY_COUNT else [],
            main_feature,
            np.append(raw[0, :categorical_count], mean),
        )

    def reindex_features(self, mapping: FeatureMapping) -> SuppressionRule | None:
        """Return None if the main feature is gone."""
        sources = mapping.sources.tolist()
        if self.main_feature >= 0 and self.main_feature not in sources:
            return None
        count = len(mapping.numeric)
        return replace(
            self,
            lower=reindex_array(self.lower, np.full(count, np.nan), mapping.numeric),
            upper=reindex_array(self.upper, np.full(count, np.nan), mapping.numeric),
            is_optional=reindex_array(self.is_optional, np.ones(count, bool), mapping.numeric),
            categories=[[] if source == NEW else self.categories[source] for source in mapping.categorical.tolist()],
            main_feature=sources.index(self.main_feature) if self.main_feature >= 0 else -1,
            center=mapping.reindex_rows(self.center[None])[0],
        )


def _compute_margin(alert_count: int, feature_count: int) -> float:
    """Return the half-width of the interval, in standard deviations of `alert_count` alerts."""
    small_sample_factor = math.sqrt(1 + 1 / alert_count) * (1 + 3 / alert_count)
    return -NormalDist().inv_cdf(_MISS_RATE / 2 / max(1, feature_count)) * small_sample_factor


def pack_rules(rules: Sequence[SuppressionRule], reasons: Sequence[int], scaling: Scaling) -> PackedRules:
    """Lay out `rules` for the kernels, each with its value of `RESULT.suppression`."""
    bounds = np.empty((len(rules), 3, len(scaling.center)))
    offsets = np.empty((len(rules), len(scaling.unseen) + 2), np.int64)
    values: list[int] = []
    for index, rule in enumerate(rules):
        radius = _UNKNOWN_FEATURE_RADIUS / scaling.inverse_scale
        lower = np.where(np.isnan(rule.lower), scaling.center - radius, rule.lower)
        upper = np.where(np.isnan(rule.upper), scaling.center + radius, rule.upper)
        bounds[index] = np.nan_to_num(lower, nan=-np.inf), np.nan_to_num(upper, nan=np.inf), rule.is_optional
        value_sets: list[Sequence[float]] = [*rule.categories, rule.key_hashes]
        for column, allowed in enumerate(value_sets):
            offsets[index, column] = len(values)
            values += sorted(map(int, allowed))
        offsets[index, -1] = len(values)
    return PackedRules(np.array(reasons, np.int64), bounds, offsets, np.array(values, np.uint64))
