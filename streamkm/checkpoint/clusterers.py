"""Maps the online estimators to their stored structs, and back."""

import dataclasses
import inspect
from datetime import timedelta
from typing import Any

import numpy as np

from streamkm.checkpoint import stored
from streamkm.checkpoint.mapping import (
    build_snapshot,
    get_subclass_name,
    record_from_struct,
    restore_events,
    restore_names,
    store_events,
    struct_from_record,
    to_struct,
)
from streamkm.cluster.online.core import OnlineKMeans
from streamkm.cluster.online.isodata import ISODATA
from streamkm.cluster.online.learner import Learner
from streamkm.cluster.online.minibatch import MiniBatchKMeans
from streamkm.cluster.online.reseed import ReviewSchedule
from streamkm.cluster.online.sgd import SGDKMeans
from streamkm.cluster.online.sparse import SparseLearner
from streamkm.cluster.online.state import ClusterState
from streamkm.errors import InputError, SnapshotError
from streamkm.kernels.online_update import COUNTERS_DTYPE, ERROR, MISSING_WEIGHTS, RESIDUAL_SUMS, ClusterArrays
from streamkm.schema.features import Features

#: The only classes that a snapshot can name.
ESTIMATORS: dict[str, Any] = {kind.__name__: kind for kind in (SGDKMeans, MiniBatchKMeans, ISODATA)}


def build_clusterer_snapshot(model: OnlineKMeans) -> stored.Snapshot:
    clusterer = stored.estimators.Clusterer(
        store_estimator(model), list(model.features), store_learner(model._learner), None
    )
    if (sparse := model._sparse_learner) is not None:
        sums, weights, squares, _ = sparse.state
        clusterer.sparse = to_struct(
            stored.estimators.SparseLearner,
            sparse,
            sums=sums[: len(sparse.feature_indices)],
            weights=weights,
            squares=squares,
        )
    return build_snapshot(clusterer, get_subclass_name(model))


def restore_clusterer(model: OnlineKMeans, snapshot: stored.Snapshot) -> None:
    clusterer = snapshot.model
    assert isinstance(clusterer, stored.estimators.Clusterer)
    _build(model, clusterer.estimator)
    names = restore_names(clusterer.features)
    if (old := clusterer.sparse) is None:
        model._features = Features(names)
    else:
        sparse = SparseLearner(model._learner.settings, model._is_cosine)
        sparse.feature_indices = {name: index for index, name in enumerate(names)}
        sparse.set_state(old.sums, old.weights, old.squares)
        for name in ("record_count", "clock", "forward_decay_weight", "warm_up_records", "warm_up_weights"):
            setattr(sparse, name, getattr(old, name))
        model._set_sparse_learner(sparse)
    resume_learner(model._learner, clusterer.learner)


def get_estimator_class(estimator: stored.estimators.Estimator) -> Any:
    return ESTIMATORS[estimator.kind]


def store_estimator(model: OnlineKMeans) -> stored.estimators.Estimator:
    kind = next(kind for kind in ESTIMATORS.values() if isinstance(model, kind))
    params = {name: getattr(model, name) for name in inspect.signature(kind).parameters}
    duration = isinstance(model.half_life, timedelta)
    if duration:
        params["half_life"] = params["half_life"].total_seconds()
    return stored.estimators.Estimator(kind.__name__, params, model._learner.settings.entropy, duration)


def restore_estimator(estimator: stored.estimators.Estimator) -> OnlineKMeans:
    """Return an untrained estimator with the stored parameters."""
    model: OnlineKMeans = object.__new__(get_estimator_class(estimator))
    _build(model, estimator)
    return model


def _build(model: OnlineKMeans, estimator: stored.estimators.Estimator) -> None:
    params = dict(estimator.params)
    try:
        if estimator.duration:
            params["half_life"] = timedelta(seconds=params["half_life"])
        get_estimator_class(estimator).__init__(model, **params)
    except (InputError, TypeError) as error:
        raise SnapshotError(f"the snapshot has invalid `params` for {estimator.kind}: {error}") from None
    model._learner = model._build_learner(dataclasses.replace(model._learner.settings, entropy=estimator.entropy))


def store_learner(learner: Learner) -> stored.estimators.Learner:
    state = learner.state
    return stored.estimators.Learner(
        counters=struct_from_record(stored.estimators.Counters, state.arrays.counters),
        ids=state.ids,
        next_id=state.next_id,
        centers=state.centers,
        residual_sums=state.arrays.feature_stats[RESIDUAL_SUMS],
        absent=state.arrays.feature_stats[MISSING_WEIGHTS],
        weights=state.weights,
        errors=state.arrays.totals[ERROR],
        summary=state.coreset.samples,
        summary_size=state.coreset_size,
        summary_room=len(state.arrays.samples),
        earliest_review=learner.schedule.earliest_review,
        latest_review=learner.schedule.latest_review,
        reviewed_error=learner.schedule.baseline_error,
        held=learner.warm_up_buffer,
        blank=learner.is_feature_unseen,
        events=store_events(learner.events),
    )


def resume_learner(learner: Learner, old: stored.estimators.Learner) -> Learner:
    """Restore the stored state into the untrained `learner`."""
    arrays = ClusterArrays(
        counters=record_from_struct(old.counters, COUNTERS_DTYPE),
        feature_stats=np.array([old.centers, old.residual_sums, old.absent]),
        totals=np.array([old.weights, old.errors, np.zeros(len(old.weights))]),
        samples=np.pad(old.summary, [(0, old.summary_room - len(old.summary)), (0, 0)]),
    )
    state = ClusterState(arrays, list(old.ids), old.next_id, old.summary_size)
    learner.restore_state(
        state, ReviewSchedule(old.earliest_review, old.latest_review, old.reviewed_error), old.held, old.blank
    )
    learner.events = restore_events(old.events)
    return learner
