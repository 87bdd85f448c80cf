"""Converts the keys and the time series of format 2 to format 3.

A series keeps its pace, its seasonal profiles and what kind each feature is. It learns its centroids again.
"""

import numpy as np
from numpy import ndarray

from streamkm.checkpoint.migrations.format_2 import Data
from streamkm.checkpoint.migrations.format_3 import build_table
from streamkm.checkpoint.stored import tables
from streamkm.checkpoint.stored.detector import CATEGORY_SLOT_COUNT, KEY_AGE_COUNT, MATRIX_ROW_COUNT

#: The `mode` of an autocorrelated feature in format 2.
SERIES_MODE = 2
_BIT_COUNT = 64
#: The arithmetic mean of exponential gaps over their geometric mean, which format 2 stored.
_MEAN_GAP_FACTOR = 1.78
_KEY_SPECIFIC_ROLE, _IGNORED_ROLE = 1, 3
_CENTROID_COUNT = 16
_DAY_SLOT_COUNT = 288
_MAX_COVARIANCE_FEATURE_COUNT, _MAX_PROFILE_FEATURE_COUNT, _MAX_SERIES_FEATURE_COUNT = 64, 256, 1024
#: The history that a migrated tracker counts as, and the lag-1 correlation of an autocorrelated one.
_TRACKER_COUNT = 512
_AUTOCORRELATION = 0.95


def migrate_keys(context: Data, categorical_count: int, record_count: int, incidents: Data) -> Data:
    """Return the `Keys` of format 3 for the `context` of format 2."""
    old, numeric_count = context["keys"], context["features"]["count"].shape[1]
    series = _migrate_series(context, record_count, incidents)
    statistics = _migrate_statistics(old, categorical_count, numeric_count, series["trackers"]["is_routed"][0])
    if old is None:
        rows = {
            "keys": build_table(tables.KEY, 0),
            "moments": build_table(tables.MOMENTS, (0, numeric_count)),
            "seen": build_table(tables.SEEN, (0, categorical_count + 1)),
        }
        return rows | {"statistics": statistics, "series": series, "names": {}, "evicted_count": 0, "spilled_count": 0}
    keys, levels, habits = (
        {name: column[1:] for name, column in old[table].items()} for table in ("keys", "levels", "habits")
    )
    rows = migrate_key_rows(keys, levels, habits, old["peer_codes"])
    rows["keys"]["series"][:] = old["keys"]["source"][1:]
    return rows | {
        "statistics": statistics,
        "series": series,
        "names": old["names"],
        "evicted_count": old["evicted"],
        "spilled_count": int(old["pool"]["aside"][0]),
    }


def migrate_key_rows(keys: Data | ndarray, levels: Data | ndarray, habits: Data | ndarray, codes: ndarray) -> Data:
    """Return the tables of some keys. `codes` has the category in each slot of each categorical feature."""
    key_count = len(keys["hash"])
    seen = build_table(tables.SEEN, (key_count, len(codes) + 1), usual=habits["usual"], lead=habits["lead"])
    for span, bits in enumerate((habits["seen"], habits["seen_before"])):
        seen["bits"][:, -1, span, 0] = bits[:, -1]
        for feature, slot in np.argwhere(codes):  # format 2 chose a category's bit by its code, and not by its slot
            is_seen = bits[:, feature] >> np.uint64(int(codes[feature, slot]) % _BIT_COUNT) & np.uint64(1)
            seen["bits"][:, feature, span, slot // _BIT_COUNT] |= is_seen << np.uint64(slot % _BIT_COUNT)
    return {
        "keys": build_table(
            tables.KEY,
            key_count,
            hash=keys["hash"],
            last_record=keys["touched"],
            count=keys["count"],
            last_time=keys["last"],
            last_gap=keys["last_gap"],
            mean_gap=np.expm1(keys["log_gap"]) * np.interp(keys["steady"], [0, 1], [_MEAN_GAP_FACTOR, 1]),
            regular_share=keys["steady"],
            evidence=keys["evidence"],
            recent_count=keys["lately"],
            burst_counts=1,
        ),
        "moments": _migrate_moments(levels),
        "seen": seen,
    }


def _migrate_moments(levels: Data | ndarray) -> Data:
    columns = {name: levels[name] for name in ("mean", "variance", "count")}
    return build_table(
        tables.MOMENTS, levels["mean"].shape, **columns, previous=levels["last"], step_ratio=levels["steps"]
    )


def _migrate_statistics(old: Data | None, categorical_count: int, numeric_count: int, is_trend: ndarray) -> Data:
    pooled_shape = categorical_count + 1, numeric_count
    statistics = {
        "gaps": build_table(tables.POOLED_GAPS, 1),
        "roles": np.zeros(numeric_count, np.int8),
        "pooled": build_table(tables.POOLED, pooled_shape),
        "category_codes": np.zeros((categorical_count, CATEGORY_SLOT_COUNT)),
        "category_moments": build_table(tables.MOMENTS, (categorical_count, CATEGORY_SLOT_COUNT, numeric_count)),
        "new_category_rates": build_table(tables.NEW_CATEGORY_RATE, (categorical_count + 1, KEY_AGE_COUNT)),
        "calibrators": build_table(tables.CALIBRATOR, (numeric_count + 1, 2)),
    }
    if old is None:
        return statistics
    pool, rates = old["pool"], old["novelties"]
    pooled = {name: column[categorical_count:] for name, column in old["pooled"].items() if name != "tail"}
    is_key_specific = pooled["by_key"] | (bool(old["names"]) & (pooled["unit"] > 0))
    return statistics | {
        "gaps": build_table(tables.POOLED_GAPS, 1, count=pool["gaps"], mean=pool["gap"], regular_share=pool["steady"]),
        "roles": np.select([is_key_specific, is_trend], [_KEY_SPECIFIC_ROLE, _IGNORED_ROLE]).astype(np.int8),
        "pooled": build_table(
            tables.POOLED,
            pooled_shape,
            **{name: pooled[name] for name in ("count", "mean", "variance")},
            revisit_count=pooled["revisits"],
            within_variance=np.vstack([pooled["variance"] * (1 - old["narrowings"]) ** 2, pooled["within"]]),
            step_ratio=pooled["steps"],
        ),
        "category_codes": old["peer_codes"],
        "category_moments": _migrate_moments(old["peer_levels"]),
        "new_category_rates": build_table(
            tables.NEW_CATEGORY_RATE, rates["new"].shape, record_count=rates["records"], new_count=rates["new"]
        ),
    }


def _migrate_series(context: Data, record_count: int, incidents: Data) -> Data:
    old, paces, keys = context["features"], context["paces"], context["keys"]
    series_count, numeric_count = old["count"].shape
    count = numeric_count if numeric_count <= _MAX_SERIES_FEATURE_COUNT else 0
    size = count if 1 < count <= _MAX_COVARIANCE_FEATURE_COUNT else 0
    trackers = _migrate_trackers(old, paces["last"])
    key_hashes = np.zeros(series_count, np.uint64) if keys is None else keys["owners"]["hash"]
    trackers["is_routed"][key_hashes > 0] = True
    is_active = trackers["is_routed"].any(axis=1) & (count > 0)
    pace = {
        "gap_count": paces["count"],
        "usual_gap": paces["usual"],
        "longest_gap": paces["longest"],
        "regular_share": paces["steady"],
        "age": paces["count"] * paces["usual"],
        "first_gaps": paces["usual"][:, None],
    }
    rows = build_table(
        tables.SERIES,
        series_count,
        key_hash=key_hashes,
        next_refresh=np.append(record_count, np.zeros(series_count - 1)),
        previous_time=paces["last"],
        usual_step=paces["usual"],
        heard_time=paces["last"],
        is_active=is_active,
        is_routed=is_active,
        is_fully_routed=is_active & trackers["is_routed"].all(axis=1),
        is_silent=False if keys is None else keys["owners"]["silent"],
        change={"quiet_count": np.isin(key_hashes, np.array(list(incidents["keys"]), np.uint64))},
        pace=pace,
    )
    features = build_table(tables.FEATURE, (series_count, count))
    matrices = np.zeros((series_count, MATRIX_ROW_COUNT, 3 * count))
    matrices[:, :_CENTROID_COUNT] = np.nan
    has_profiles = context["depths"]["cycle"]["width"].any() and numeric_count <= _MAX_PROFILE_FEATURE_COUNT
    profiles = np.full((series_count, 8 * _DAY_SLOT_COUNT if has_profiles else 0, count, 3), np.nan, np.float32)
    for s, j in np.argwhere(old["depth"] * has_profiles):
        _copy_profile(context, s, j, rows, features, profiles)
    return {
        "rows": rows,
        "trackers": trackers,
        "features": features,
        "grids": build_table(tables.GRID, (series_count, count, 3)),
        "matrices": matrices,
        "covariances": np.zeros((series_count, 2, size, size)),
        "profiles": profiles,
        "calibrators": build_table(tables.CALIBRATOR, (series_count, 4)),
    }


def _migrate_trackers(features: Data, last_times: ndarray) -> Data:
    trace, is_counter = features["trace"], features["counter"]
    is_autocorrelated = (trace["mode"] == SERIES_MODE) & ~is_counter
    variance = trace["variance"] * ~is_counter  # format 2 had a counter's steps, and not its rates
    return build_table(
        tables.TRACKER,
        is_counter.shape,
        count=np.where(is_counter, 1, np.minimum(features["count"], _TRACKER_COUNT)),
        previous=features["last"],
        previous_time=last_times[:, None],
        mean=trace["level"] * ~is_counter,
        variance=variance,
        covariance=variance * _AUTOCORRELATION * is_autocorrelated,
        rise_count=features["rises"],
        fall_count=features["falls"],
        repeat_count=features["repeats"],
        max_repeat_count=features["usual_repeats"],
        is_counter=is_counter,
        is_autocorrelated=is_autocorrelated,
        is_routed=is_autocorrelated | is_counter,
        is_stuck=features["stuck"],
    )


def _copy_profile(context: Data, s: int, j: int, rows: Data, features: Data, profiles: ndarray) -> None:
    """Copy the daily and weekly profile of feature `j` of series `s`, unless its slots differ from the series'."""
    old = context["features"]
    index = old["depth"][s, j] - 1
    cycle = {name: column[index] for name, column in context["depths"]["cycle"].items()}
    if not cycle["width"] or rows["slot_length"][s] not in (0, cycle["width"]):
        return
    rows["slot_length"][s], rows["slot"][s] = cycle["width"], cycle["slot"]
    factor = 1 / (context["paces"]["usual"][s] or 1) if old["counter"][s, j] else 1
    profiles[s, :, j] = factor * np.vstack([cycle["days"], cycle["weeks"]])
    origin, last = factor * cycle["origin"], factor * old["trace"]["previous"][s, j]
    values = {"origin": origin, "count": 1, "slot_sum": factor * cycle["sum"], "slot_count": cycle["count"]}
    values |= dict.fromkeys(["previous", "level", "slow_level", "minimum", "maximum"], last)
    for name, value in values.items():
        features[name][s, j] = value
    features["offsets"][s, j, 0] = last - origin
    if context["depths"]["cyclic"][index]:  # the daily forecast was the better one, and stays so until it is outdone
        features["errors"][s, j, :2] = np.sqrt(
            [old["trace"]["variance"][s, j], context["depths"]["rest"]["variance"][index]]
        )
        features["errors"][s, j] *= factor
        features["error_counts"][s, j, :2] = _TRACKER_COUNT
