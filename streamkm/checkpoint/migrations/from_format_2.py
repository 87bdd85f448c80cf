"""The migration from format 2 to format 3."""

import hashlib

from streamkm.checkpoint.migrations.category_keys import replace_aliased_keys
from streamkm.checkpoint.migrations.detector_from_format_2 import migrate_detector
from streamkm.checkpoint.migrations.format_2 import Data, iter_structs

#: For each struct or table, by its name in `format_2.py`: the format 3 name of each key or column that was renamed.
#: An entry applies wherever its struct or table occurs.
RENAMED_KEYS: dict[str, dict[str, str]] = {
    "Columns": {
        "problems": "errors",
        "marks": "decimal_marks",
        "names": "field_names",
        "integers": "integer_fields",
        "count": "record_count",
        "held": "pending",
    },
    "Counts": {"forgotten": "evicted_count"},
    "Drift": {"reading": "statistics"},
    "FieldWatch": {
        "seen": "seen_fields",
        "empty": "empty_fields",
        "appeared": "appeared_count",
        "gone": "disappeared_features",
        "absences": "missing_run_lengths",
    },
    "Job": {"journal": "statistics", "head": "inference_sample"},
    "Journal": {"moments": "cluster_samples", "trail": "history", "typical": "typical_records"},
    "Layout": {
        "integer_ids": "has_integer_ids",
        "watch": "monitor",
        "time_guessed": "is_time_inferred",
        "left_out": "omitted",
        "vectors": "vector_lengths",
        "missing": "missing_tokens",
        "error_words": "error_tokens",
    },
    "Learner": {"ledger": "counters", "pulls": "residual_sums"},
    "Ledger": {
        "eager": "is_per_record",
        "budget": "sampling_budget",
        "random": "rng_state",
        "records": "record_count",
        "closes_at": "step_end",
        "boost": "forward_decay_weight",
        "count": "decayed_count",
        "weight": "total_weight",
        "error": "total_error",
        "sampled": "sample_count",
        "clock": "event_time",
        "ahead": "ahead_count",
        "ahead_time": "min_ahead_time",
        "behind": "behind_count",
        "support": "support_count",
    },
    "Moment": {"travel": "path_lengths", "records": "record_count"},
    "Scaling": {"middles": "center", "gains": "inverse_scale"},
    "Snapshot": {"layout": "schema"},
    "SparseLearner": {
        "records": "record_count",
        "boost": "forward_decay_weight",
        "first": "warm_up_records",
        "first_weights": "warm_up_weights",
    },
    "Space": {"waiting": "step_vectors", "waiting_ids": "step_ids", "typical": "typical_ids"},
    "Trail": {"usual": "normal"},
}

_FORMAT_1_FILE_POSITION_KEYS = {"offset", "line", "newline", "dialect", "head", "tail", "rotations"}
_FORMAT_1_FILE_SINK_KEYS = {"length", "tail"}


def migrate_snapshot(snapshot: Data) -> Data:
    """Convert `snapshot` in place, and return it.

    Keys are renamed last, so every other step uses the names of format 2. A struct that a step moves into a new
    parent is still renamed.
    """
    structs = collect_structs(snapshot)
    for name, struct in structs:
        if name == "Feedback":
            del struct["groups_to_trust"]  # always empty in a written snapshot
        elif name == "Job":
            _hash_file_contents(struct)
        elif name == "Layout":
            struct |= {"has_explicit_features": False, "key_fields": [], "timezone": None}
        elif name == "Counts":
            struct["code_keys"] = struct["keys"].copy()
        elif name == "Scaling":
            struct["code_keys"] = struct["category_keys"].copy()

    model = snapshot["model"]
    if model is not None and model["type"] == "detector" and (aliases := model.pop("aliases")):
        replace_aliased_keys(structs, aliases, model["coded"])

    for name, struct in structs:
        if new_keys := RENAMED_KEYS.get(name):
            items = [(new_keys.get(key, key), value) for key, value in struct.items()]
            struct.clear()
            struct.update(items)
    if model is not None and model["type"] == "detector":
        snapshot["model"] = migrate_detector(model)
    return snapshot


def collect_structs(snapshot: Data) -> list[tuple[str, Data]]:
    """Return the name and the data of each struct and table in `snapshot`, whose tables become nested."""
    structs = []
    for name, struct in iter_structs(snapshot):
        if name.isupper():
            _nest_columns(struct)  # before `iter_structs` visits the nested tables
        structs.append((name, struct))
    return structs


def _nest_columns(table: Data) -> None:
    """Replace the columns with dotted names by nested tables."""
    for name in [name for name in table if "." in name]:
        prefix, _, column_name = name.partition(".")
        table.setdefault(prefix, {})[column_name] = table.pop(name)


def _hash_file_contents(job: Data) -> None:
    """Replace the bytes by which format 1 identified a file with their SHA-256 digests.

    Format 2 kept such a position or sink state unchanged until its file was opened again.
    """
    positions = job["sources"].get("files")
    for position in positions.values() if isinstance(positions, dict) else ():
        if isinstance(position, dict) and position.keys() == _FORMAT_1_FILE_POSITION_KEYS and position["tail"]:
            for key in ("head", "tail"):
                position |= {key: hashlib.sha256(position[key]).digest(), f"{key}_size": len(position[key])}
    for sink_state in job["sinks"].values():
        if isinstance(sink_state, dict) and sink_state.keys() == _FORMAT_1_FILE_SINK_KEYS:
            sink_state |= {"proof": hashlib.sha256(sink_state.pop("tail")).digest(), "time": 0.0}
