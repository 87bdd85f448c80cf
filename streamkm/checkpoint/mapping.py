"""What the mappers between live objects and saved structs share."""

import dataclasses
from typing import Any

import msgspec
import numpy as np
from numpy import ndarray

from streamkm.checkpoint import stored
from streamkm.checkpoint.validation import describe_key_mismatch, validate_arrays
from streamkm.cluster.online.events import EventLog
from streamkm.errors import SnapshotError
from streamkm.kernels.scaling import Scaling


def build_snapshot(
    model: stored.estimators.Clusterer | stored.clusters.ClusterModel | stored.detector.Detector | None,
    subclass: str | None = None,
    schema: stored.job.Schema | None = None,
    job: stored.job.Job | None = None,
) -> stored.Snapshot:
    """Return a snapshot of these parts. Raise `SnapshotError` if an array differs from the stored schema."""
    snapshot = stored.Snapshot(model, subclass, schema, job)
    try:
        validate_arrays(snapshot)
    except msgspec.ValidationError as error:
        raise SnapshotError(f"cannot save the model, whose state differs from the snapshot schema: {error}") from None
    return snapshot


def to_struct[Struct: msgspec.Struct](target_type: type[Struct], source: object, **mapped: Any) -> Struct:
    """Build a struct from `mapped` and, for each other field, the attribute of `source` with the same name."""
    return target_type(
        **{name: getattr(source, name) for name in target_type.__struct_fields__ if name not in mapped}, **mapped
    )


def from_struct[Live](target_type: type[Live], struct: msgspec.Struct, **mapped: Any) -> Live:
    """Build a dataclass from `mapped` and, for each other field, the field of `struct` with the same name."""
    field_names = {field.name for field in dataclasses.fields(target_type)}  # type: ignore[arg-type]
    return target_type(**{name: getattr(struct, name) for name in field_names & set(struct.__struct_fields__)} | mapped)


def to_table(records: ndarray) -> stored.base.Table:
    """Return a view of each field of the structured array `records`."""
    columns = {name: records[name] for name in records.dtype.names or ()}
    return {name: to_table(column) if column.dtype.names else column for name, column in columns.items()}


def from_table(table: stored.base.Table, dtype: np.dtype, derived_fields: tuple[str, ...] = ()) -> ndarray:
    """Return `table` as a structured array. It must have every field of `dtype` except `derived_fields`."""
    records = np.zeros(_get_table_shape(table, dtype), dtype)
    _copy_columns(table, records, derived_fields)
    return records


def _get_table_shape(table: stored.base.Table, dtype: np.dtype) -> tuple[int, ...]:
    name = next(name for name in dtype.names or () if name in table)
    column = table[name]
    if dtype[name].names:
        return _get_table_shape(column, dtype[name])
    return tuple(column.shape[: column.ndim - dtype[name].ndim])


def _copy_columns(table: stored.base.Table, records: ndarray, derived_fields: tuple[str, ...] = ()) -> None:
    stored_fields = [name for name in records.dtype.names or () if name not in derived_fields]
    if mismatch := describe_key_mismatch(table, stored_fields, "column"):
        raise SnapshotError(f"the snapshot schema differs from the model's dtype: {mismatch}")
    for name, column in table.items():
        if isinstance(column, dict):
            _copy_columns(column, records[name])
        else:
            records[name] = column


def store_scaling(scaling: Scaling) -> stored.clusters.Scaling:
    return to_struct(stored.clusters.Scaling, scaling, rarities=scaling.rarities[1], code_keys=scaling.rarities[2])


def restore_scaling(struct: stored.clusters.Scaling) -> Scaling:
    categories = np.array([struct.category_keys, struct.rarities, struct.code_keys])
    return Scaling(np.array([struct.center, struct.inverse_scale]), categories, struct.unseen)


def struct_from_record[Struct: msgspec.Struct](struct_type: type[Struct], record: ndarray) -> Struct:
    """Return the one element of the structured array `record` as a struct with exactly the same fields."""
    return struct_type(**dict(zip(record.dtype.names or (), record.item(), strict=True)))


def record_from_struct(struct: msgspec.Struct, dtype: np.dtype) -> ndarray:
    """Return a structured array with `struct` as its one element."""
    return np.array([tuple(getattr(struct, name) for name in dtype.names or ())], dtype)


def store_events(events: EventLog) -> stored.base.Events:
    return stored.base.Events(list(events.recent_events), events.counts)


def restore_events(events: stored.base.Events) -> EventLog:
    return EventLog(events.recent, events.counts)


def restore_names(names: Any) -> Any:
    """Convert the lists in `names` back to tuples, which MessagePack does not preserve."""
    return tuple(map(restore_names, names)) if isinstance(names, list | tuple) else names


def get_subclass_name(model: object) -> str | None:
    target_type = type(model)
    return (
        None
        if target_type.__module__.startswith("streamkm.")
        else f"{target_type.__module__}.{target_type.__qualname__}"
    )
