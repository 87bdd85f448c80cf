"""A frozen description of format 2: the names of its structs, where each occurs, and its tables' columns."""

from collections.abc import Iterator
from typing import Any

import numpy as np

#: A decoded struct or table.
Data = dict[str, Any]

#: For each struct or table, the one under each of its keys. `Name[]` is a list or a map of them, and a dict is a
#: union by the value of the key `type`. Tables have the upper-case names of their dtypes.
_CHILDREN: dict[str, dict[str, str | dict[str, str]]] = {
    "Snapshot": {"model": {"clusterer": "Clusterer", "detector": "Detector"}, "layout": "Layout", "job": "Job"},
    "Clusterer": {"estimator": "Estimator", "learner": "Learner", "sparse": "SparseLearner"},
    "Learner": {"ledger": "Ledger", "events": "Events"},
    "Detector": {
        "clusterer": "Estimator",
        "policy": "Policy",
        "recent": "Recent",
        "events": "Events",
        "phase": {"warm-up": "WarmUp", "steady": "Steady"},
        "spaces": "Space[]",
        "context": "Context",
        "feedback": "Feedback",
        "incidents": "Incidents",
    },
    "Recent": {"notes": "NOTE"},
    "WarmUp": {"baseline": "Baseline"},
    "Steady": {"baseline": "Baseline", "drift": "Drift"},
    "Baseline": {
        "learner": "Learner",
        "counts": "Counts[]",
        "levels": "Levels",
        "groups": "Groups",
        "standing": "STANDING",
        "blend": "Blend",
    },
    "Groups": {"table": "GROUP"},
    "Drift": {"scaling": "Scaling", "reading": "Reading"},
    "Space": {"learner": "Learner"},
    "Context": {"paces": "PACE", "features": "FEATURE", "depths": "DEPTH", "keys": "Keys"},
    "FEATURE": {"trace": "TRACE"},
    "DEPTH": {"cycle": "CYCLE", "rest": "TRACE", "states": "STATES"},
    "Keys": {
        "keys": "KEY",
        "levels": "OWN_LEVEL",
        "habits": "HABIT",
        "pool": "POOL",
        "pooled": "POOLED",
        "novelties": "NOVELTIES",
        "owners": "OWNER",
        "peer_levels": "OWN_LEVEL",
    },
    "POOL": {"haste_tail": "TAIL"},
    "POOLED": {"tail": "TAIL"},
    "OWNER": {"turns": "PACE"},
    "Feedback": {
        "alerts": "Alerts",
        "marks": "Marks",
        "regions": "Region[]",
        "precedents": "Precedents",
        "effects": "Effects",
    },
    "Alerts": {"table": "ALERT"},
    "Marks": {"table": "ALERT"},
    "Region": {"group": "GroupSummary"},
    "Precedents": {"scaling": "Scaling", "table": "PRECEDENT"},
    "Incidents": {"incidents": "Incident[]", "stream": "Gatherer", "keys": "Gatherer[]"},
    "Layout": {"watch": "FieldWatch"},
    "Job": {"journal": "Journal", "head": "Columns[]"},
    "Journal": {"moments": "Moment[]", "recent_alerts": "NotedAlert[]", "trail": "Trail"},
    "Columns": {"held": "Held"},
}

#: The dtype of each column of a table, with the shape of one value if that is an array.
ColumnTypes = dict[str, str]


def _declare_columns(float_names: str, **other_types: str) -> ColumnTypes:
    return dict.fromkeys(float_names.split(), "f8") | other_types


def _add_prefix(prefix: str, columns: ColumnTypes) -> ColumnTypes:
    return {f"{prefix}.{name}": dtype for name, dtype in columns.items()}


# The tables that the migration from format 1 creates.
NOTE = _declare_columns("time near far score", traits="(4,)f4", group="i8", label="i4", ordinary="?", alerted="?")
GROUP = _declare_columns("scatter", id="i8", alerts="i8", first="i8", last="i8")
STANDING = _declare_columns("share reach2 radius2", id="i8", swollen="?")
ALERT = _declare_columns("", name="u8", content="u8", group="i8", traits="(4,)f4")
PACE = _declare_columns("count last usual longest steady behind")
_TRACE = _declare_columns(
    "count easy_gap easy_lean glided level variance grain least_spread lean lean_square wander previous trusted"
    " lean_error step_error scale settled settled_spread gain offset wild_share wild_run away away_since after"
    " after_variance after_step after_count misses returning left_behind home home_variance moves habit",
    mode="i8",
    steady="?",
    sticky="?",
    told="?",
    first="(9,)f8",
)
FEATURE = _add_prefix("trace", _TRACE) | _declare_columns(
    "count last rises falls repeats usual_repeats reviewed kept anchor unit before after",
    counter="?",
    stuck="?",
    depth="i8",
    shallow="?",
    event="i8",
)
_CYCLE = _declare_columns(
    "width origin sum count day_error week_error", slot="i8", days="(288,3)f4", weeks="(2016,3)f4"
)
_STATES = _declare_columns(
    "count",
    smoothed="(3,)f8",
    mean="(3,)f8",
    variance="(3,)f8",
    used="(3,)i8",
    centers="(3,129)f8",
    weights="(3,129)f4",
)
DEPTH = (
    _add_prefix("cycle", _CYCLE)
    | _add_prefix("rest", _TRACE)
    | _add_prefix("states", _STATES)
    | _declare_columns("fatigue outburst outbursts same_outburst same_news", cyclic="?")
)


def build_table(columns: ColumnTypes, shape: int | tuple[int, ...], values: Data | None = None) -> Data:
    """Return a table of format 2. Each column is filled from `values` if it is there, and otherwise with zeros."""
    table = {name: np.zeros(shape, dtype) for name, dtype in columns.items()}
    for name, value in (values or {}).items():
        table[name][...] = value
    return table


def iter_structs(data: Any, name: str = "Snapshot") -> Iterator[tuple[str, Data]]:
    """Yield the name and the data of each struct and table in `data`, parents first.

    A missing or malformed child is skipped, so that the validation after the migration reports it with its path.
    """
    if not isinstance(data, dict):
        return
    yield name, data
    for key, child_name in _CHILDREN.get(name, {}).items():
        child = data.get(key)
        if isinstance(child_name, dict):
            if isinstance(child, dict) and child.get("type") in child_name:
                yield from iter_structs(child, child_name[child["type"]])
        elif not child_name.endswith("[]"):
            yield from iter_structs(child, child_name)
        elif isinstance(child, dict | list):
            for element in child.values() if isinstance(child, dict) else child:
                yield from iter_structs(element, child_name.removesuffix("[]"))
