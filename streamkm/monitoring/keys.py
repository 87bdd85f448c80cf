"""The state of one key as plain data in the input's units, for `inspect --key`."""

from typing import Any

import numpy as np
import pyarrow as pa

from streamkm.anomaly.config import build_settings
from streamkm.anomaly.incidents.text import format_timestamp
from streamkm.anomaly.keys.moments import predict_values
from streamkm.anomaly.keys.scorer import CONSTANT_IN_KEY
from streamkm.anomaly.model import AnomalyModel
from streamkm.anomaly.series.state import HOUR_COUNT, MEAN_ROW, VARIANCE_ROW
from streamkm.errors import InputError
from streamkm.schema.keys import hash_keys, normalize_key


def describe_key(model: AnomalyModel | None, key: str) -> dict[str, Any]:
    """Return the statistics and incidents of `key`. Raise `InputError` if `model` has no state for it."""
    if model is None or model.key is None:
        raise InputError("this model has no keys; it was not run with --key")
    normalized_key = normalize_key(key)
    table = model.keys.table
    slot = table.find_slots(hash_keys(pa.array([normalized_key], pa.string())))[0]
    if not slot:
        evicted_count = model.keys.evicted_count
        eviction_note = f", or is among the {evicted_count:,} evicted keys" if evicted_count else ""
        raise InputError(f"the key {key!r} has had no record{eviction_note}")
    state = table.keys[slot]
    has_event_time = not np.isnan(model.stream["watermark"]["time"][0])
    hour_bitset = int(np.bitwise_or.reduce(table.seen[slot, -1]["bits"][:, 0]))
    rows = model.incidents.store.rows
    incidents = {row["incident_id"]: row for row in rows if normalized_key in (row["keys"] or [row["key"]])}
    return {
        "key": normalized_key,
        "records": int(state["count"]),
        "last": format_timestamp(float(state["last_time"])) if has_event_time else None,
        "usual_gap": float(state["mean_gap"]) if state["count"] > 1 else None,
        "timed": has_event_time,
        "followed": bool(state["series"]),
        "evidence": float(state["evidence"]),
        "hours": [hour for hour in range(HOUR_COUNT) if hour_bitset >> hour & 1],
        "features": _describe_features(model, slot),
        "incidents": list(incidents.values()),
    }


def get_constant_features(model: AnomalyModel) -> list[Any]:
    """Return the numeric features that differ between keys, and do not change within one."""
    names = model.population.features[model.population.categorical_count :]
    return [name for name, role in zip(names, model.keys.statistics.roles, strict=True) if role == CONSTANT_IN_KEY]


def _describe_features(model: AnomalyModel, slot: int) -> dict[Any, dict[str, Any]]:
    """Return the baseline of each feature for the key at index `slot` of the key table."""
    population, keys = model.population, model.keys
    category_names = population.get_category_names()
    moments = keys.table.moments[slot]
    predictions = np.zeros((len(moments), 2))
    predict_values(moments, keys.statistics.pooled[-1], build_settings(model.policy), predictions)
    last_values = moments["previous"]
    if (index := keys.table.keys["series"][slot]) and keys.series.rows["learned_count"][index]:
        matrix = keys.series.matrices[index, :, : len(moments)]
        predictions = np.column_stack([matrix[MEAN_ROW], np.sqrt(matrix[VARIANCE_ROW])])
        last_values = keys.series.trackers["previous"][index]
    baselines: list[dict[str, Any]] = [
        {"usual": category_names.get(code)} for code in keys.table.seen["usual"][slot, :-1].tolist()
    ]
    baselines += [
        {"usual": mean, "spread": std, "last": last} if count else {"usual": None}
        for count, last, (mean, std) in zip(moments["count"], last_values.tolist(), predictions.tolist(), strict=True)
    ]
    described = dict(zip(population.features, baselines, strict=True))
    for name in get_constant_features(model):
        described[name] |= {"usual": described[name].get("last"), "spread": None, "fixed": True}
    return described
