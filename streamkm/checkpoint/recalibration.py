"""Rebuilds, from a migrated detector's stored records, the parts that its earlier format had no counterpart for."""

import numpy as np

from streamkm.anomaly.config import PARAMETERS, build_settings
from streamkm.anomaly.feedback.examples import build_examples, describe_alerts
from streamkm.anomaly.model import AnomalyModel
from streamkm.anomaly.results import CENSORED, INITIAL
from streamkm.anomaly.scoring.calibration import CALIBRATOR, fit_calibrator
from streamkm.anomaly.step import COMBINER
from streamkm.schema.records import Records

#: The weight of the key calibrators' prior, in records.
_KEY_PRIOR_COUNT = 256


def recalibrate_detector(model: AnomalyModel) -> None:
    """Calibrate on the recent records, and give the stored alerts and verdicts their terms."""
    population, feedback = model.population, model.feedback
    if population.centroids is None:
        return
    population.recalibrate()
    if model.key is not None:
        _set_key_prior(model)
    elif model.keys.series.rows["is_active"][0]:  # it has no gains yet, and refreshes them often while it relearns
        model.keys.series.rows["change"]["relearning_count"][0] = PARAMETERS.change.relearning_record_count
    model.suppress_remote_rows(population.recent.raw[population.results["suppression"] == INITIAL])
    model.refresh()
    for store in feedback.alerts, feedback.labels:
        if len(store.raw):
            results, details = model.explain_rows(Records(store.raw))
            content_hashes = store.examples["content_hash"].copy()
            store.examples["terms"] = results["terms"]
            describe_alerts(store.examples, store.raw, np.full(len(results), np.nan), details)
            store.examples["content_hash"] = np.where(content_hashes, content_hashes, store.examples["content_hash"])
    rows = population.recent.get_latest_rows()
    rows = rows[population.results["flags"][rows] & CENSORED == 0]
    raw = population.recent.raw[rows]
    feedback.background.append(raw, build_examples(model.explain_rows(Records(raw))[0], population.recent.times[rows]))
    if len(feedback.labels.labels) and population.is_ready:
        feedback.refit(population, is_keyed=model.key is not None)
    if model.key is not None:  # the recent records have no keys, so their sums do not represent the stream
        population.calibrators[COMBINER] = np.zeros((), population.calibrators.dtype)
    model.refresh()


def _set_key_prior(model: AnomalyModel) -> None:
    """Calibrate each feature's key and category term as if its absolute z-scores were exponential with mean 1.

    The recent records have no keys to calibrate on, and an empty calibrator gives every value a surprisal of 0.
    """
    settings = build_settings(model.policy)["scoring"]
    statistics = np.log1p(np.random.default_rng(0).exponential(size=_KEY_PRIOR_COUNT))
    prior = np.zeros(1, CALIBRATOR)
    fit_calibrator(prior, 0, statistics, settings["tail"].copy(), settings["memory"][0])
    model.keys.statistics.calibrators[:-1] = prior
