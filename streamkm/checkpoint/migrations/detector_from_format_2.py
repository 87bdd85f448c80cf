"""Converts the detector of format 2, whose tables are nested and whose keys are renamed already, to format 3.

Format 2 clustered each time series by its forecast errors, in units of their own. Those are converted to the values
that they stood for when the snapshot was written.
"""

import math

import numpy as np
from numpy import ndarray

from streamkm.checkpoint.migrations.format_2 import Data
from streamkm.checkpoint.migrations.format_3 import build_table
from streamkm.checkpoint.migrations.keys_from_format_2 import SERIES_MODE, migrate_keys
from streamkm.checkpoint.stored import tables
from streamkm.checkpoint.stored.detector import MAX_GROUP_COUNT

_CENSORED_FLAG, _ALERT_FLAG = 2, 1
_WARNING_SEVERITY = 1
#: How each format marks a record of a remote cluster that was there from the start.
_INITIAL_GROUP, _INITIAL_SUPPRESSION = -2, 4


def migrate_detector(detector: Data) -> Data:
    """Return the model of format 3: a detector or, for a clustering job, a cluster model."""
    if not detector["alerting"]:
        return {"type": "cluster-model", "clusters": _build_clusters(detector), "time": detector["time"]}
    _convert_units(detector)
    context, recent = detector["context"], detector["recent"]
    keys = migrate_keys(context, detector["coded"], recent["count"], detector["incidents"])
    is_keyed = context["keys"] is not None
    is_masked = keys["statistics"]["roles"] != 0 if is_keyed else keys["series"]["trackers"]["is_routed"][0].copy()
    is_all_masked = bool(is_masked.all() and len(is_masked)) and not detector["coded"]
    time = float(context["paces"]["last"][0])
    elapsed = float(context["keys"]["pool"]["clock"][0]) if is_keyed else 0.0
    watermark = {"time": time, "peak": math.nan, "elapsed": elapsed}
    return {
        "type": "detector",
        "is_masked": is_masked & (not is_all_masked),
        "population": _build_population(detector, is_sequential=is_all_masked or bool(keys["names"])),
        "keys": keys,
        "feedback": _migrate_feedback(detector["feedback"], len(detector["features"])),
        "incidents": _migrate_incidents(detector["incidents"]),
        "spaces": detector["spaces"],
        "stream": build_table(
            tables.STREAM,
            1,
            record_count=detector["incidents"]["count"],
            watermark=watermark,
            shift_elapsed=elapsed,
            has_population=not is_all_masked,
        ),
        "utc_offsets": np.zeros(len(recent["raw"])),
        "time": detector["time"],
        "key": detector["key"],
        "is_key_composite": False,
        "timezone": None,
        "is_calibrated": False,
    }


def _build_clusters(detector: Data) -> Data:
    """Return the `StreamKMeans` of format 3 that is part of a `detector` of format 2."""
    recent, phase = detector["recent"], detector["phase"]
    baseline = phase["baseline"]
    return {name: detector[name] for name in ("clusterer", "seed", "entropy", "features", "events")} | {
        "categorical_count": detector["coded"],
        "recent": {
            "raw": recent["raw"],
            "times": recent["notes"]["time"],
            "labels": recent["notes"]["label"],
            "count": recent["count"],
            "category_names": recent["names"],
        },
        "is_timed": detector["timed"],
        "external_count": detector["unseen"],
        "kmeans": baseline
        and {
            "learner": baseline["learner"],
            "center": baseline["middles"],
            "inverse_scale": baseline["gains"],
            "category_counts": baseline["counts"],
            "category_names": baseline["names"],
            "path_lengths": baseline["travel"],
        },
        "drift_monitor": phase.get("drift"),
        "step_start": phase.get("step_start", recent["count"]),
    }


def _convert_units(detector: Data) -> None:
    """Convert all numeric values of `detector` in place. A stored value `x` stands for `base + x / gain`."""
    features, keys = detector["context"]["features"], detector["context"]["keys"]
    trace = {name: column[0] for name, column in features["trace"].items()}
    is_series = (trace["mode"] == SERIES_MODE) & (trace["scale"] > 0)
    gain = np.where(is_series, features["unit"][0] / np.where(is_series, trace["scale"], 1), trace["gain"])
    base = np.where(is_series, trace["trusted"] - features["anchor"][0] / gain, trace["offset"] / gain)
    start = detector["coded"]
    if keys is not None:  # such a feature was a deviation from its key's mean, in standard deviations
        pooled = {name: keys["pooled"][name][start:] for name in ("unit", "anchor", "mean", "within")}
        is_deviation = (pooled["unit"] > 0) & (pooled["within"] > 0)
        gain = np.where(is_deviation, pooled["unit"] / np.sqrt(np.where(is_deviation, pooled["within"], 1)), gain)
        base = np.where(is_deviation, pooled["mean"] - pooled["anchor"] / gain, base)

    def convert(values: ndarray) -> None:
        count = min(len(base), values.shape[-1])
        values[...] = base[:count] + values / gain[:count]

    feedback, phase = detector["feedback"], detector["phase"]
    for raw in detector["recent"]["raw"], feedback["alerts"]["raw"], feedback["marks"]["raw"]:
        convert(raw[:, start:])
    for region in feedback["regions"]:
        for values in region["low"], region["high"], region["center"][start:]:
            convert(values)
    if phase["baseline"] is not None:
        convert(phase["baseline"]["middles"])
        phase["baseline"]["gains"] *= gain
    if "drift" in phase:
        scaling = phase["drift"]["scaling"]
        convert(scaling["center"])
        scaling["inverse_scale"] *= gain[: len(scaling["center"])]


def _build_population(detector: Data, is_sequential: bool) -> Data:
    notes, baseline = detector["recent"]["notes"], detector["phase"]["baseline"]
    is_extreme = ~notes["ordinary"] & (detector["phase"]["type"] == "steady")
    centers = np.full((MAX_GROUP_COUNT, 0 if baseline is None else baseline["groups"]["centers"].shape[1]), np.nan)
    groups = build_table(tables.GROUP, MAX_GROUP_COUNT)
    if baseline is not None:
        table = baseline["groups"]["table"]
        rows = np.sort(np.argsort(-table["alerts"], kind="stable")[:MAX_GROUP_COUNT])
        centers[: len(rows)] = baseline["groups"]["centers"][rows]
        for name, old_name in zip(groups, ("id", "alerts", "scatter", "first", "last"), strict=True):
            groups[name][: len(rows)] = table[old_name][rows]
    return {
        "clusters": _build_clusters(detector),
        "policy": detector["policy"],
        "results": build_table(
            tables.RESULT,
            len(is_extreme),
            label=notes["label"],
            group=np.maximum(notes["group"], 0),
            flags=_ALERT_FLAG * (notes["group"] > 0) + _CENSORED_FLAG * is_extreme,
            suppression=_INITIAL_SUPPRESSION * (notes["group"] == _INITIAL_GROUP),
            terms=np.nan,
        ),
        "distances": np.empty((0, 2), np.float32),
        "levels": build_table(tables.DISTANCE_LEVELS, 1, local_range=1, global_range=1),
        "calibrators": build_table(tables.CALIBRATOR, 3),
        "group_centers": centers,
        "groups": groups,
        "next_group_id": detector["first_group"] if baseline is None else baseline["groups"]["next_id"],
        "is_sequential": is_sequential,
    }


def _migrate_examples(table: Data) -> Data:
    return build_table(
        tables.EXAMPLE,
        len(table["name"]),
        id_hash=table["name"],
        group=table["group"],
        local_time=np.nan,
        terms=np.nan,
        main_feature=-1,
    )


def _migrate_feedback(feedback: Data, feature_count: int) -> Data:
    alerts, marks, effects = feedback["alerts"], feedback["marks"], feedback["effects"]
    return {
        "alerts": {
            "raw": alerts["raw"],
            "examples": _migrate_examples(alerts["table"]),
            "dropped_count": alerts["dropped"],
        },
        "background": {
            "raw": np.empty((0, feature_count)),
            "examples": build_table(tables.EXAMPLE, 0),
            "dropped_count": 0,
        },
        "labels": {
            "raw": marks["raw"],
            "examples": _migrate_examples(marks["table"]),
            "labels": marks["labels"],
            "early_labels": marks["waiting"],
            "outcome_counts": marks["counts"],
        },
        "trusted": [region["group"] | {"rule": _migrate_rule(region)} for region in feedback["regions"]],
        "dismissal_rules": [],
        "initial_rules": [],
        "weights": None,
        "unfitted_count": len(marks["labels"]),
        "suppressed_counts": {"trusted": effects["trusted"], "dismissed": effects["quietened"]},
    }


def _migrate_rule(region: Data) -> Data:
    return {
        "lower": region["low"],
        "upper": region["high"],
        "is_optional": region["optional"],
        "categories": [[max(code, 0.0) for code in codes] for codes in region["categories"]],
        "key_hashes": [],
        "main_feature": region["main"],
        "center": region["center"],
    }


def _migrate_incidents(incidents: Data) -> Data:
    correlators = {correlator["key"]: (key_hash, correlator) for key_hash, correlator in incidents["keys"].items()}
    new_fields = {"severity": "warning", "keys": None, "key_count": None}
    return {
        "incidents": [
            _migrate_incident(each, *correlators.get(each["key"], (0, {}))) for each in incidents["incidents"]
        ],
        "rows": [row | new_fields for row in incidents["rows"]],
        "opened_counts": incidents["opened"],
        "unsent_rows": [row | new_fields for row in incidents["unsent"]],
        "suspected_gap": None,
    }


def _migrate_incident(incident: Data, key_hash: int, correlator: Data) -> Data:
    has_alerts = incident["kind"] in ("outliers", "shift")
    if key_hash:
        deadline = correlator["ends"] if incident["is_case"] else math.inf
    else:  # format 2 kept a shift open until its end, which the change-point test must now find again
        deadline = min(incident["closes_at"], incident["last"] + 400) if has_alerts else math.inf
    is_level = incident["kind"] == "shift" and all("after" in reason for reason in incident["reasons"])
    return {name: incident[name] for name in ("id", "kind", "first_id", "started", "reasons", "is_case")} | {
        "first_record": incident["first"],
        "severity": _WARNING_SEVERITY,
        "keys": [incident["key"]] if key_hash else [],
        "key_count": int(bool(key_hash)),
        "active_keys": [key_hash] if key_hash else [],
        "alert_count": incident["alerts"],
        "peak_score": incident["peak_score"],
        "main_features": [reason["feature"] for reason in incident["reasons"][:1]],
        "levels": [dict(reason) for reason in incident["reasons"]] if is_level else [],
        "last_record": incident["last"],
        "last_join": -math.inf,
        "deadline": float(deadline),
        "is_announced": incident["announced"],
        "reported_size": incident["reported_alerts"],
    }
