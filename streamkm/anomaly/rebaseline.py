"""The rebaseline of the stream's own scope: after a lasting shift, its records become the new normal."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy import ndarray

from streamkm.anomaly.config import PARAMETERS
from streamkm.anomaly.population import PopulationModel
from streamkm.anomaly.results import CENSORED
from streamkm.anomaly.step import COMBINER
from streamkm.cluster.stream.stream_kmeans import MIN_WARM_UP_RECORD_COUNT

if TYPE_CHECKING:
    from streamkm.anomaly.model import AnomalyModel

#: A group stays an outlier through a rebaseline if it had this many alerts before, at this fraction of its rate since.
_MIN_EARLIER_ALERT_COUNT = 32
_MIN_EARLIER_RATE_FRACTION = 0.25
_MAX_NAMED_GROUP_COUNT = 20


def rebaseline_population(model: AnomalyModel, details: dict[str, Any], learn: bool) -> None:
    """Fit the population on the records since the change point, and emit an `adopt` event with `details`."""
    population = model.population
    changes = model.keys.series.rows["change"]
    shift_length = int(changes["record_count"][0])
    changes[["cusum", "record_count", "seconds", "is_shifted"]][0] = 0, 0, 0, False
    if not (learn and population.is_ready):
        return
    population.close_step()
    rows = population.recent.get_latest_rows(shift_length)
    group_ids = population.results["group"][rows]
    is_new = ~np.isin(
        group_ids, _find_earlier_groups(population, group_ids, model.stream["record_count"][0], shift_length)
    )
    if model.key is not None:
        medians = _compute_medians(population.recent.raw[rows, population.categorical_count :])
        model.keys.forget_moments(np.abs(medians - population.scaling.center) * population.scaling.inverse_scale > 1)
    if model.stream["has_population"][0] and is_new.any():
        former = model.feedback.background.get_rows()[0]
        raw = _build_training_rows(population, population.recent.raw[rows[is_new]], former)
        population.fit(raw, population.get_category_names())
        population.results["flags"] |= CENSORED  # so that the records from before the shift do not rescale it
    for calibrators in population.calibrators[COMBINER:], model.keys.statistics.calibrators:
        calibrators[...] = np.zeros((), calibrators.dtype)
    ids, counts = np.unique(group_ids[is_new & (group_ids > 0)], return_counts=True)
    population.groups.table[np.isin(population.groups.table["id"], ids)] = 0
    largest = ids[np.argsort(-counts, kind="stable")[:_MAX_NAMED_GROUP_COUNT]].tolist()
    clusters = [] if population.centroids is None else population.centroids.ids.tolist()
    population.emit_event("adopt", clusters, **details | {"groups": largest})


def _find_earlier_groups(population: PopulationModel, group_ids: ndarray, count: int, shift_length: int) -> ndarray:
    """Return the groups that were alerting at a similar rate before the shift, such as an attack beside it."""
    table = population.groups.table
    rates = (group_ids == table["id"][:, None]).mean(axis=1)
    earlier_counts = table["alert_count"] - rates * shift_length
    earlier_spans = count - shift_length - table["first_record"]
    min_counts = np.maximum(_MIN_EARLIER_ALERT_COUNT, _MIN_EARLIER_RATE_FRACTION * rates * earlier_spans)
    is_earlier = (
        (earlier_spans > len(group_ids)) & (earlier_counts >= min_counts) & (rates < population.policy.adopt_share)
    )
    earlier: ndarray = table["id"][is_earlier]
    return earlier


def _compute_medians(values: ndarray) -> ndarray:
    medians: ndarray = np.ma.filled(np.ma.median(np.ma.masked_invalid(values), axis=0), np.nan)
    return medians


def _build_training_rows(population: PopulationModel, shifted: ndarray, former: ndarray) -> ndarray:
    """Return the `shifted` rows and some `former` ones.

    Too few shifted rows would give a poor fit, so former rows are added, moved by the shift of the medians.
    """
    missing_count = MIN_WARM_UP_RECORD_COUNT - len(shifted)
    if missing_count > 0 and len(former):
        moved = former[-missing_count:].copy()
        numeric = np.s_[:, population.categorical_count :]
        offsets = _compute_medians(shifted[numeric]) - _compute_medians(moved[numeric])
        moved[numeric] += np.where(np.abs(offsets) * population.packed.scaling.inverse_scale > 1, offsets, 0.0)
        shifted = np.concatenate([shifted, moved])
    share = PARAMETERS.change.former_share
    return np.concatenate([shifted, former[: int(len(shifted) * share / (1 - share))]])
