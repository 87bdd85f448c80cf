"""The migration from format 1, which has nested maps and packed arrays, to format 2."""

import math
import os

import numpy as np

from streamkm.checkpoint.migrations import format_2
from streamkm.checkpoint.migrations.category_keys import compute_aliases
from streamkm.checkpoint.migrations.format_2 import Data, build_table
from streamkm.checkpoint.migrations.suppression_rules import build_suppression_rule
from streamkm.errors import SnapshotError

#: The meaning of each index in the packed arrays of format 1.
_LEVEL_NAMES = ("near_mass", "far_mass", "near_usual", "near_range", "far_usual", "far_range", "near_gain")
_GROUP_COLUMNS = ("id", "alerts", "scatter", "first", "last", "trusted_radius2")

_COMMON_DEFAULTS = {"n_clusters": 8, "half_life": None, "seed": 0, "auto_reseed": True, "metric": "euclidean"}
#: The parameters of each estimator in format 2, with the values for those that format 1 did not store.
_DEFAULT_PARAMETERS = {
    "SGDKMeans": _COMMON_DEFAULTS | {"sparse": False},
    "MiniBatchKMeans": _COMMON_DEFAULTS | {"batch_size": 1024, "sparse": False},
    "ISODATA": _COMMON_DEFAULTS
    | dict.fromkeys(["min_size", "max_spread", "min_distance", "min_clusters", "max_clusters"]),
}
#: The clusterer of a format 1 detector that was given none.
_DEFAULT_CLUSTERER_PARAMETERS = {"n_clusters": 48, "half_life": 20_000}
#: Format 1 does not distinguish this default from an explicit value.
_DEFAULT_ADOPT_AFTER = 5000
_FIELD_WATCH_KEYS = ("seen", "empty", "appeared", "gone", "absences")
_LAYOUT_KEYS = ("numeric", "categorical", "id", "time", "label", "time_format", "decimal", "integer_ids")


def migrate_snapshot(snapshot: Data) -> Data:
    """Return `snapshot` as the data of format 2."""
    model, job = snapshot["model"], snapshot.get("job")
    if model is not None and "engine" in model:
        model = _migrate_detector(model, job)
    elif model is not None and "learner" in model:
        model = _migrate_clusterer(model)
    elif model is not None:
        raise SnapshotError(f"the snapshot holds a {model['class']!r}, which is not a streamkm model")
    layout = _migrate_layout(job["layout"]) if job and job["layout"] else None
    return {"model": model, "subclass": None, "layout": layout, "job": job and _migrate_job(job)}


def _migrate_job(job: Data) -> Data:
    trail = {"features": [], "usual": np.empty((0, 3)), "alerts": np.empty((0, 3)), "stride": 1}
    return {
        "name": job["name"],
        "journal": job["journal"] | {"typical": {}, "trail": trail, "key_alerts": {}, "shards": {}},
        "sources": job["sources"],
        "sinks": job["sinks"],
        "head": [],
        "salt": os.urandom(16),
    }


def _migrate_layout(layout: Data) -> Data:
    return {key: layout[key] for key in _LAYOUT_KEYS} | {
        "watch": {key: layout[key] for key in _FIELD_WATCH_KEYS},
        "time_guessed": False,
        "left_out": {},
        "key": None,
        "excluded": [],
        "key_salt": None,
        "vectors": {},
        "cosine": False,
        "clustering": False,
        "time_of_day": None,
        "units": {},
        "missing": [],
        "error_words": {},
    }


def _migrate_clusterer(model: Data) -> Data:
    return {
        "type": "clusterer",
        "estimator": _migrate_estimator(model, model["settings"]["entropy"]),
        "features": model["features"],
        "learner": _migrate_learner(model["learner"]),
        "sparse": None,
    }


def _migrate_estimator(estimator: Data, entropy: int) -> Data:
    kind, params = estimator["class"], estimator["params"]
    if kind not in _DEFAULT_PARAMETERS:  # a subclass, whose parameters identify its base class
        kind = "ISODATA" if "min_size" in params else "MiniBatchKMeans" if "batch_size" in params else "SGDKMeans"
    return {"kind": kind, "params": _DEFAULT_PARAMETERS[kind] | params, "entropy": entropy, "duration": False}


def _migrate_learner(learner: Data) -> Data:
    state, schedule = learner["state"], learner["schedule"]
    centers, residual_sums, missing_weights = state["table"]
    weights, errors = state["totals"]
    return {
        "ledger": state["ledger"],
        "ids": state["ids"],
        "next_id": state["next_id"],
        "centers": centers,
        "pulls": residual_sums,
        "absent": missing_weights,
        "weights": weights,
        "errors": errors,
        "summary": state["samples"][: int(state["ledger"]["sampled"])],
        "summary_size": state["summary_size"],
        "summary_room": len(state["samples"]),
        "earliest_review": schedule["earliest"],
        "latest_review": schedule["latest"],
        "reviewed_error": schedule["baseline"],
        "held": learner["held"],
        "blank": learner["blank"],
        "events": learner["events"],
    }


def _migrate_detector(model: Data, job: Data | None) -> Data:
    params, engine, features = model["params"], model["engine"], model["features"]
    recent = engine["recent"]
    clusterer = params["clusterer"] or {
        "class": "MiniBatchKMeans",
        "params": _DEFAULT_CLUSTERER_PARAMETERS | {"seed": params["seed"]},
    }
    categorical_count = len({str(name) for name in params["categorical"] or ()})
    category_names = dict(engine["names"])
    clock = engine["baseline"]["learner"]["state"]["ledger"]["clock"] if engine["baseline"] else math.nan
    has_event_times = bool(job and job["timed"]) or not (math.isnan(clock) and np.isnan(recent["times"]).all())
    phase = _migrate_phase(engine, category_names)
    return {
        "type": "detector",
        "clusterer": _migrate_estimator(clusterer, model["entropy"][1]),
        "policy": _migrate_policy(params),
        "seed": params["seed"],
        "entropy": model["entropy"][0],
        "features": features,
        "coded": categorical_count,
        "timed": has_event_times and clusterer["params"]["half_life"] is not None,
        "unseen": engine["unseen"],
        "aliases": compute_aliases(features[:categorical_count], category_names),
        "recent": _migrate_recent_records(recent, category_names),
        "events": engine["events"],
        "phase": phase,
        "time": job["layout"]["time"] if job and job["layout"] else None,
        "key": None,
        "first_group": 1,
        "alerting": True,
        "spaces": [],
        "context": _build_initial_series_state(len(features) - categorical_count),
        "feedback": _migrate_feedback(engine, phase["baseline"], job["journal"]["recent_alerts"] if job else []),
        "incidents": _build_initial_incidents(recent["count"]),
    }


def _migrate_policy(params: Data) -> Data:
    return {
        "alert_rate": params["alert_rate"],
        "adopt_share": params["adopt_share"],
        "adopt_after": "auto" if params["adopt_after"] == _DEFAULT_ADOPT_AFTER else params["adopt_after"],
        "adopt_seconds": None,
        "direction": [],
        "min_change": [],
        "key_memory": 10**9,
    }


def _migrate_recent_records(recent: Data, category_names: dict[float, str]) -> Data:
    columns = {
        "time": recent["times"],
        "near": recent["distances"][:, 0],
        "far": recent["distances"][:, 1],
        "group": recent["groups"],
        "label": recent["labels"],
        "ordinary": recent["ordinary"],
        "alerted": recent["groups"] > 0,
    }
    notes = build_table(format_2.NOTE, len(recent["raw"]), columns)
    return {"raw": recent["raw"], "notes": notes, "count": recent["count"], "names": dict(category_names)}


def _migrate_phase(engine: Data, category_names: dict[float, str]) -> Data:
    recent, monitor = engine["recent"], engine["monitor"]
    baseline = engine["baseline"] and _migrate_baseline(engine["baseline"], category_names)
    if monitor is None:
        return {"type": "warm-up", "baseline": baseline}
    (middles, gains), (keys, rarities), unseen = monitor["scaling"]
    scaling = {"middles": middles, "gains": gains, "category_keys": keys, "rarities": rarities, "unseen": unseen}
    return {
        "type": "steady",
        "baseline": baseline,
        "drift": monitor | {"scaling": scaling, "reading": engine["drift"]},
        "step_start": recent["learnt"],
        "surge_start": engine["surge_start"],
        "surge_sample": recent["surge"],
        "surge_former": recent["surge"][:0],
        "surge_since": math.nan,
    }


def _migrate_baseline(baseline: Data, category_names: dict[float, str]) -> Data:
    threshold, groups = baseline["threshold"], baseline["groups"]
    group_columns = dict(zip(_GROUP_COLUMNS, groups["table"].T, strict=True))
    del group_columns["trusted_radius2"]
    return {
        "learner": _migrate_learner(baseline["learner"]),
        "middles": baseline["numeric"][0],
        "gains": baseline["numeric"][1],
        "counts": baseline["counts"],
        "names": dict(category_names),
        "near_history": threshold["history"][0],
        "far_history": threshold["history"][1],
        "levels": dict(zip(_LEVEL_NAMES, threshold["levels"].tolist(), strict=True)),
        "threshold": threshold["value"],
        "fence": threshold["fence"],
        "groups": groups | {"table": build_table(format_2.GROUP, len(groups["table"]), group_columns)},
        "travel": baseline["travel"],
        "standing_centers": groups["centers"][:0],
        "standing": build_table(format_2.STANDING, 0),
        "neighbourhood": 0.0,
        "settled_threshold": math.nan,
        "blend": None,
    }


def _migrate_feedback(engine: Data, baseline: Data | None, journal_alerts: list[Data]) -> Data:
    """Format 1 suppressed a ball around a trusted group. Format 2 has a bounding box of the group's known alerts."""
    rows, group_ids = _collect_alerts(engine["recent"], journal_alerts)
    rules = []
    if baseline is not None and engine["monitor"] is not None:
        groups = dict(zip(_GROUP_COLUMNS, engine["baseline"]["groups"]["table"].T, strict=True))
        for index in np.flatnonzero((groups["trusted_radius2"] > 0) & (groups["alerts"] > 0)).tolist():
            rules.append(build_suppression_rule(baseline, index, rows[group_ids == groups["id"][index]]))
    return {
        "alerts": {"raw": rows, "table": build_table(format_2.ALERT, len(rows), {"group": group_ids}), "dropped": 0},
        "marks": {
            "raw": rows[:0],
            "table": build_table(format_2.ALERT, 0),
            "labels": np.empty(0, bool),
            "waiting": {},
            "counts": {},
        },
        "regions": rules,
        "precedents": None,
        "outdated": False,
        "effects": {"raised": 0, "quietened": 0, "trusted": 0},
        "groups_to_trust": [],
    }


def _collect_alerts(recent: Data, journal_alerts: list[Data]) -> tuple[np.ndarray, np.ndarray]:
    """Return the feature rows and the group ids of the alerts in the journal and among the recent records."""
    is_alert = recent["groups"] > 0
    rows = recent["raw"][is_alert]
    known_rows = {row.tobytes() for row in rows}
    older_alerts = [
        alert
        for alert in journal_alerts
        if alert["raw"].shape == rows.shape[1:] and alert["raw"].tobytes() not in known_rows
    ]
    group_ids = np.append([alert["group"] for alert in older_alerts], recent["groups"][is_alert])
    return np.vstack([*(alert["raw"] for alert in older_alerts), rows]), group_ids


def _build_initial_series_state(numeric_count: int) -> Data:
    initial_values = {"trace.home": np.nan, "trace.gain": 1.0, "unit": 1.0}
    return {
        "paces": build_table(format_2.PACE, 1, {"last": np.nan}),
        "features": build_table(format_2.FEATURE, (1, numeric_count), initial_values),
        "depths": build_table(format_2.DEPTH, 0),
        "keys": None,
    }


def _build_initial_incidents(record_count: int) -> Data:
    return {
        "incidents": [],
        "rows": [],
        "opened": {},
        "unsent": [],
        "count": record_count,
        "stream": {"key": None, "excess": 0.0, "last_alert": 0, "ends": -math.inf},
        "keys": {},
        "flood": [0.0, 0],
    }
