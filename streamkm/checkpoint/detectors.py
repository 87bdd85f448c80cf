"""Maps a detector to its stored structs, and back."""

from datetime import timedelta
from typing import Any

import numpy as np
from numpy import ndarray

from streamkm.anomaly.config import Policy
from streamkm.anomaly.incidents.incident import Incident, Trigger
from streamkm.anomaly.incidents.machine import IncidentMachine
from streamkm.anomaly.incidents.store import IncidentStore
from streamkm.anomaly.keys.scorer import KeyStatistics
from streamkm.anomaly.keys.store import KeyStore
from streamkm.anomaly.keys.table import KEY, KeyTable
from streamkm.anomaly.model import AnomalyModel, build_stream
from streamkm.anomaly.population import PopulationModel
from streamkm.anomaly.results import RESULT
from streamkm.anomaly.scoring.calibration import CALIBRATOR
from streamkm.anomaly.scoring.distance_to_measure import DISTANCE_LEVELS
from streamkm.anomaly.scoring.groups import GROUP, Groups
from streamkm.anomaly.step import STREAM
from streamkm.anomaly.vectors import VectorFeatures, VectorSpace, build_vector_learner
from streamkm.checkpoint.clusterers import resume_learner, store_learner
from streamkm.checkpoint.clusters import restore_clusters, store_clusters
from streamkm.checkpoint.feedback import restore_feedback, store_feedback
from streamkm.checkpoint.mapping import from_struct, from_table, restore_names, to_struct, to_table
from streamkm.checkpoint.recalibration import recalibrate_detector
from streamkm.checkpoint.stored import detector as stored

#: For each dtype, the fields that are not stored, since they follow from the others or belong to one run.
DERIVED_FIELDS: dict[np.dtype, tuple[str, ...]] = {
    KEY: ("next_slot",),
    STREAM: (
        *("series_count", "incident_deadline", "silent_series", "is_keyed", "is_ordered", "is_ready"),
        *("has_fitted_weights", "can_promote", "is_watching_keys"),
    ),
}


def store_detector(model: AnomalyModel) -> stored.Detector:
    return to_struct(
        stored.Detector,
        model,
        is_masked=model.population.is_masked,
        population=_store_population(model.population),
        keys=_store_keys(model.keys),
        feedback=store_feedback(model.feedback),
        incidents=_store_incidents(model.incidents),
        spaces=[
            to_struct(stored.VectorSpace, space, name=name, learner=store_learner(space.learner))
            for name, space in model.vectors.spaces.items()
        ],
        stream=_store_array(model.stream),
        is_key_composite=isinstance(model.key, list),
        is_calibrated=True,
    )


def restore_detector(struct: stored.Detector) -> AnomalyModel:
    population = _restore_population(struct.population, struct.is_masked)
    stream = from_table(struct.stream, STREAM, DERIVED_FIELDS[STREAM])
    for name in DERIVED_FIELDS[STREAM]:
        stream[name] = build_stream()[name]
    spaces = {
        restore_names(space.name): from_struct(
            VectorSpace, space, learner=resume_learner(build_vector_learner(population), space.learner)
        )
        for space in struct.spaces
    }
    key = restore_names(struct.key)
    model = from_struct(
        AnomalyModel,
        struct,
        population=population,
        keys=_restore_keys(struct.keys),
        feedback=restore_feedback(struct.feedback),
        incidents=_restore_incidents(struct.incidents),
        vectors=VectorFeatures(spaces),
        stream=stream,
        time=restore_names(struct.time),
        key=list(key) if struct.is_key_composite else key,
    )
    if not struct.is_calibrated:
        recalibrate_detector(model)
    return model


def _store_array(array: ndarray) -> Any:
    """Return `array` or, if it is structured, its table."""
    if array.dtype.names is None:
        return array
    return {name: column for name, column in to_table(array).items() if name not in DERIVED_FIELDS.get(array.dtype, ())}


def _store_arrays(arrays: Any) -> dict[str, Any]:
    """Return the stored form of each array of the named tuple `arrays`."""
    return {name: _store_array(array) for name, array in arrays._asdict().items()}


def _restore_arrays(template: Any, struct: Any) -> Any:
    """Return a named tuple with the class and the dtypes of `template`, and the values of `struct`."""
    values = (getattr(struct, name) for name in template._fields)
    return template._make(
        from_table(value, array.dtype, DERIVED_FIELDS.get(array.dtype, ()))
        if array.dtype.names
        else np.require(value, requirements=["C", "W"])
        for array, value in zip(template, values, strict=True)
    )


def _store_population(population: PopulationModel) -> stored.Population:
    policy, after = population.policy, population.policy.adopt_after
    return stored.Population(
        clusters=store_clusters(population),
        policy=to_struct(
            stored.Policy,
            policy,
            adopt_after=None if isinstance(after, timedelta) else after,
            adopt_seconds=after.total_seconds() if isinstance(after, timedelta) else None,
            direction=list((policy.direction or {}).items()),
            min_change=list((policy.min_change or {}).items()),
        ),
        results=to_table(population.results),
        distances=population.distances,
        levels=to_table(population.levels),
        calibrators=to_table(population.calibrators),
        group_centers=population.groups.centers,
        groups=to_table(population.groups.table),
        next_group_id=int(population.groups.next_id[0]),
        is_sequential=population.is_sequential,
    )


def _restore_population(struct: stored.Population, is_masked: ndarray) -> PopulationModel:
    policy = struct.policy
    return restore_clusters(
        PopulationModel,
        struct.clusters,
        policy=from_struct(
            Policy,
            policy,
            adopt_after=policy.adopt_after if policy.adopt_seconds is None else timedelta(seconds=policy.adopt_seconds),
            direction={restore_names(name): direction for name, direction in policy.direction} or None,
            min_change={restore_names(name): size for name, size in policy.min_change} or None,
        ),
        results=from_table(struct.results, RESULT),
        distances=struct.distances,
        levels=from_table(struct.levels, DISTANCE_LEVELS),
        calibrators=from_table(struct.calibrators, CALIBRATOR),
        groups=Groups(struct.group_centers, from_table(struct.groups, GROUP), np.array([struct.next_group_id])),
        is_masked=is_masked,
        is_sequential=struct.is_sequential,
    )


def _store_keys(keys: KeyStore) -> stored.Keys:
    return to_struct(
        stored.Keys,
        keys,
        **_store_arrays(keys.table.get_rows()),
        statistics=stored.KeyStatistics(**_store_arrays(keys.statistics)),
        series=stored.Series(**_store_arrays(keys.series)),
    )


def _restore_keys(struct: stored.Keys) -> KeyStore:
    template = KeyStore.empty(0, 0)
    statistics: KeyStatistics = _restore_arrays(template.statistics, struct.statistics)
    table = KeyTable.from_rows(*_restore_arrays(template.table.get_rows(), struct))
    series = _restore_arrays(template.series, struct.series)
    return from_struct(KeyStore, struct, table=table, statistics=statistics, series=series)


def _store_incidents(machine: IncidentMachine) -> stored.Incidents:
    store, gap = machine.store, machine.suspected_gap
    incidents = [
        to_struct(stored.Incident, incident, active_keys=sorted(incident.active_keys))
        for incident in store.incidents.values()
    ]
    suspected_gap = None if gap is None else stored.SuspectedGap(*gap[0], gap[1])
    return stored.Incidents(incidents, list(store.rows), store.opened_counts, store.unsent_rows, suspected_gap)


def _restore_incidents(struct: stored.Incidents) -> IncidentMachine:
    incidents = [
        from_struct(
            Incident, each, active_keys=set(each.active_keys), main_features=list(restore_names(each.main_features))
        )
        for each in struct.incidents
    ]
    store = IncidentStore(incidents, struct.rows, struct.opened_counts, struct.unsent_rows)
    gap = struct.suspected_gap
    return IncidentMachine(store, None if gap is None else (Trigger(gap.number, gap.id, gap.time), gap.has_rejects))
