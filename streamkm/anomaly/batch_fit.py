"""Fits a detector's centroids on a sample of history, in batch."""

import numpy as np
from numpy import ndarray

from streamkm.anomaly.config import Policy
from streamkm.anomaly.model import AnomalyModel
from streamkm.anomaly.population import PopulationModel
from streamkm.anomaly.results import CENSORED
from streamkm.cluster.batch.selection import select_k
from streamkm.cluster.online.minibatch import MiniBatchKMeans
from streamkm.cluster.stream.category_counts import count_categories
from streamkm.cluster.stream.recent import CAPACITY, select_category_names
from streamkm.cluster.stream.scaling import apply_scaling, fit_scaling
from streamkm.cluster.stream.stream_kmeans import convert_to_points
from streamkm.schema.records import Records

#: `choose_k` considers up to this many clusters, and needs this many rows for each.
MAX_CHOSEN_K = 48
_MIN_ROWS_PER_CLUSTER = 5


def choose_k(raw: ndarray, categorical_count: int, policy: Policy) -> int:
    """Estimate the number of clusters among the rows of `raw` that are not extreme."""
    population = PopulationModel.create(MiniBatchKMeans(MAX_CHOSEN_K), 0, range(categorical_count))
    population.policy, population.is_batch_fit = policy, True
    population.extend_features(range(raw.shape[1]))
    raw = population.select_training_rows(raw, np.random.default_rng(0))
    scaling = fit_scaling(raw, np.ones(len(raw), bool), count_categories(raw[:, :categorical_count]))
    rows = convert_to_points(apply_scaling(raw, scaling)).rows
    return select_k(rows, min(MAX_CHOSEN_K, max(2, len(rows) // _MIN_ROWS_PER_CLUSTER))).k


def fit_sample(model: AnomalyModel, sample: Records, record_count: int) -> None:
    """Replace the centroids of `model` by global k-means on a `sample` of `record_count` records."""
    population, recent = model.population, model.population.recent
    if not recent.count:
        latest = sample.raw[-CAPACITY:]
        recent.count = record_count
        recent.raw[recent.get_latest_rows(len(latest))] = latest
        recent.category_names = select_category_names(latest[:, : population.categorical_count], sample.category_names)
        population.results["flags"] = CENSORED  # they have no scores, so they must not rescale the model
        model.stream["record_count"] = record_count
    population.fit_batch(sample.raw, sample.category_names)
    model.suppress_remote_rows(population.remote_rows)
    model.discard_pending()
    model.refresh()


def renumber_clusters(model: AnomalyModel) -> None:
    """Number the clusters of a fitted `model` from 0. Its current ids must never have been reported."""
    population = model.population
    assert population.kmeans is not None
    state = population.kmeans.learner.state
    state.ids, state.next_id = list(range(len(state.ids))), len(state.ids)
    population.replace_centers(state.centers.copy())
    population.kmeans.path_lengths = np.zeros(len(state.ids))
    model.refresh()


def inherit_state(model: AnomalyModel, history: AnomalyModel) -> None:
    """Give `model` the settings, keys and series of `history`, a detector that has learned the data of a refit."""
    population, other = model.population, history.population
    population.clusterer, population.policy, population.is_timed = other.clusterer, other.policy, other.is_timed
    population.seed, population.entropy, population.is_masked = other.seed, other.entropy, other.is_masked
    population.is_sequential = other.is_sequential
    model.time, model.timezone, model.vectors = history.time, history.timezone, history.vectors
    model.stream["has_population"] = history.stream["has_population"]
    model.keys.merge_from(history.keys, prefers_other_series=True)
    model.refresh()
