"""The public anomaly detector."""

import copy
import dataclasses
import logging
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from river import base

from streamkm import defaults
from streamkm.anomaly.config import AdoptAfter, Policy
from streamkm.anomaly.model import AnomalyModel
from streamkm.anomaly.population import PopulationModel
from streamkm.cluster.batch.points import is_cosine
from streamkm.cluster.online.core import OnlineKMeans
from streamkm.cluster.online.minibatch import MiniBatchKMeans
from streamkm.cluster.online.model import SerializableModel
from streamkm.cluster.stream.estimator import ClusterAttributes
from streamkm.errors import InputError
from streamkm.schema.features import wrap_like_input
from streamkm.schema.input_adapter import InputAdapter
from streamkm.schema.records import Records
from streamkm.schema.schema import Schema

if TYPE_CHECKING:
    from streamkm.checkpoint.stored import Snapshot

log = logging.getLogger(__name__)

#: `learn_many` processes this many rows at a time, which bounds the memory for intermediate results.
_LEARNING_BATCH_SIZE = 16_384


def _create_policy_property(name: str) -> Any:
    """Return a property for the policy field `name`. Setting it takes effect with the next record."""

    def get_value(self: CentroidDetector) -> Any:
        return getattr(self._model.policy, name)

    def set_value(self: CentroidDetector, value: Any) -> None:
        self._model.set_policy(dataclasses.replace(self._model.policy, **{name: value}))

    return property(get_value, set_value)


class CentroidDetector(ClusterAttributes, SerializableModel, base.AnomalyDetector):
    """Detects records that are far from the clusters of normal traffic, and explains each alert.

    It scales features itself and reports in the user's units. A score is a surprisal: a normal record scores above
    `s` with a probability of about `exp(-s)`. docs/detector.md has the model and its references.

    Parameters
    ----------
    clusterer
        A streamkm estimator whose parameters the detector copies. The default is `MiniBatchKMeans`
        with 48 clusters and a half-life of 20,000 records.
    alert_rate
        The target fraction of normal records that alert.
    seed
        The random seed of the initial fit and of each rebaseline.
    categorical
        Names of the features that hold text or codes.
    adopt_share
        A shift is at least this share of the records alerting.
    adopt_after
        When a shift becomes the new normal: after a number of records, after a `timedelta` of event time,
        or never if it is None. With "auto", it does after four hours of event time or, without times, after 5,000
        records, or 500 of a time series.
    time
        The name of the field with the event time: dates, ISO 8601 text, or seconds. It is not a feature.
    direction
        For some features, "up" if only rises matter, or "down" if only falls do.
    min_change
        For some features, the minimum change that alerts, in the feature's units.
    key
        The name of the field that identifies each record's card, host or meter. A record is then compared with its
        key's history as well as with the population. It is not a feature. A list of names is a composite key.
    key_memory
        The memory limit of the key table, in bytes. Beyond it, the least recently used keys are evicted.
    timezone
        The IANA name of the zone whose local time daily and weekly cycles follow. The default is each time's offset.

    Examples
    --------
    >>> import numpy as np
    >>> rng = np.random.default_rng(0)
    >>> detector = CentroidDetector()
    >>> for amount, age in rng.normal([50, 40], [10, 8], size=(2000, 2)).tolist():
    ...     detector.learn_one({"amount": amount, "age": age})
    >>> outlier = {"amount": 5000, "age": 41}
    >>> detector.classify(detector.score_one(outlier)), detector.explain_one(outlier)[0]["feature"]
    (True, 'amount')
    """

    alert_rate = _create_policy_property("alert_rate")
    adopt_share = _create_policy_property("adopt_share")
    adopt_after = _create_policy_property("adopt_after")
    direction = _create_policy_property("direction")
    min_change = _create_policy_property("min_change")
    key_memory = _create_policy_property("key_memory")
    _restored_attributes = "_model", "_inputs"

    def __init__(
        self,
        clusterer: OnlineKMeans | None = None,
        alert_rate: float = defaults.ALERT_RATE,
        seed: int | None = defaults.SEED,
        categorical: Sequence[Hashable] | None = None,
        adopt_share: float = defaults.ADOPT_SHARE,
        adopt_after: AdoptAfter = defaults.ADOPT_AFTER,
        time: Hashable | None = None,
        direction: Mapping[Hashable, str] | None = None,
        min_change: Mapping[Hashable, float] | None = None,
        key: Hashable | list[Hashable] | None = None,
        key_memory: int = defaults.KEY_MEMORY_BYTES,
        timezone: str | None = None,
    ) -> None:
        if not (clusterer is None or isinstance(clusterer, OnlineKMeans)):
            raise InputError(f"clusterer must be one of streamkm's estimators, not {type(clusterer).__name__}")
        template = clusterer or MiniBatchKMeans(defaults.N_CLUSTERS, defaults.HALF_LIFE, seed)
        names = list(dict.fromkeys([categorical] if isinstance(categorical, str) else categorical or ()))
        policy = Policy(alert_rate, adopt_share, adopt_after, direction, min_change, key_memory)
        for name in key if isinstance(key, list) else [key]:
            if name is not None and name in [time, *names]:
                raise InputError(f"the key {name!r} cannot also be the time or a feature")
        model = AnomalyModel.create(template, policy, seed, names)
        model.set_time_field(time)
        model.set_key_field(key)
        model.timezone = timezone
        self._set_model(model, None)
        self._clusterer = clusterer

    def _set_model(self, model: AnomalyModel, schema: Schema | None) -> None:
        self._model = model
        self._clusterer = model.population.clusterer
        self._inputs = create_input_adapter(model, schema)

    @property
    def _clusters(self) -> PopulationModel:
        return self._model.population

    def score_one(self, x: Mapping[Any, Any]) -> float:
        """Return the anomaly score of the record `x`, or 0 until 16 records are learned."""
        inputs = self._inputs
        if self._model.population.centroids is not None and not inputs.vector_lengths:
            packed = (
                (inputs.features.pack(x, True), math.nan, 0.0, b"") if inputs.is_plain else inputs.pack_record(x, {})
            )
            if packed and (score := self._model.score_packed(*packed)) == score:
                return score
        return float(self._model.score_batch(inputs.decode_one(x)).scores[0])

    def score_many(self, X: Any) -> Any:
        """Score the rows of `X` without learning them. Return an array for an array, and a series for a frame."""
        return wrap_like_input(X, self._model.score_batch(self._inputs.decode_many(X)).scores, "score")

    def predict_one(self, x: Mapping[Any, Any]) -> int:
        """Return the id of the cluster nearest to the record `x`."""
        return int(self._model.score_batch(self._inputs.decode_one(x)).clusters[0])

    def predict_many(self, X: Any) -> Any:
        """Return the id of the cluster nearest to each row of `X`."""
        return wrap_like_input(X, self._model.score_batch(self._inputs.decode_many(X)).clusters, "cluster")

    def classify(self, score: Any) -> Any:
        """Return whether `score`, or each element of it, is above the threshold."""
        return bool(score > self.threshold) if isinstance(score, float) else score > self.threshold

    def explain_one(self, x: Mapping[Any, Any]) -> list[dict[str, Any]]:
        """Return the main contributors to the score of `x`, each with `feature`, `value`, `expected`, `share`."""
        return self._model.explain(self._inputs.decode_one(x))[0]

    def learn_one(self, x: Mapping[Any, Any], t: Any = None) -> None:
        """Learn a record unless it is an alert. With event times `t`, the half-life is in their unit."""
        inputs, model = self._inputs, self._model
        if t is None and model.population.centroids is not None and not inputs.vector_lengths:
            if inputs.is_plain:
                record = inputs.features.try_pack(x)
                is_learned = record and model.learn_packed(record, math.nan, 0.0, b"")
            else:
                packed = inputs.pack_record(x, model.population.recent.category_names)
                is_learned = packed and model.learn_packed(*packed)
            if is_learned:
                model.incidents.store.unsent_rows.clear()  # `incidents` has them
                return
        self._learn(inputs.decode_one(x, t, widen=True), is_timed=t is not None)

    def learn_many(self, X: Any, t: Any = None) -> None:
        """Learn the rows of an array or frame, with the result of calling `learn_one` on each."""
        self._learn(self._inputs.decode_many(X, t, widen=True), is_timed=t is not None)

    def _learn(self, records: Records, is_timed: bool) -> None:
        if records.raw.size:
            self._model.extend_features(self.features)
            self._model.population.is_timed |= is_timed
            for start in range(0, len(records), _LEARNING_BATCH_SIZE):
                self._model.feed(records[start : start + _LEARNING_BATCH_SIZE])
                self._model.incidents.store.unsent_rows.clear()

    def clone(self, new_params: dict[str, Any] | None = None, include_attributes: bool = False) -> Any:
        """Override river's `clone`, which copies each attribute separately and would break their shared references."""
        cloned = super().clone(new_params)
        if include_attributes:
            policy = cloned._model.policy
            cloned._set_model(*copy_detector_parts(self))
            cloned._model.set_policy(policy)
        return cloned

    def reseed(self) -> bool:
        """Like the clusterers' `reseed`, on the records that were learned as normal."""
        return self._model.reseed()

    def trust(self, group: int, undo: bool = False) -> None:
        """Accept an alert group as normal: records of its keys within the ranges of its alerts stop alerting."""
        feedback = self._model.feedback
        (feedback.distrust if undo else feedback.trust)(group, self._model.population)

    def mark(self, x: Mapping[Any, Any] | str, label: bool) -> str:
        """Give a verdict: whether a record was a real anomaly. Similar records then score higher, or are suppressed.

        `x` is the record, or an alert from a run, or that alert's id. Return `confirmed`, `dismissed`, `repeated`,
        `replaced`, or `unknown` for an id that is not among the stored alerts.
        """
        if label not in (True, False):
            raise InputError(f"a verdict is True or False, not {label!r}")
        alert_id = x if isinstance(x, str) else x.get("alert_id") if "reasons" in x else None
        if alert_id is not None:
            outcome = self._model.feedback.label_alert(alert_id, bool(label))
        elif isinstance(x, str) or not self.n_records:
            raise InputError("the detector has learned no record yet, so there is nothing to mark")
        else:
            outcome = self._model.label_record(self._inputs.decode_one(x), bool(label))
        if outcome == "unknown":
            log.warning("there is no alert %r among those that are kept", alert_id)
        return outcome

    @property
    def clusterer(self) -> OnlineKMeans | None:
        return self._clusterer

    @property
    def time(self) -> Hashable | None:
        return self._model.time

    @property
    def key(self) -> Hashable | list[Hashable] | None:
        return self._model.key

    @property
    def timezone(self) -> str | None:
        return self._model.timezone

    @property
    def _mutable_attributes(self) -> set[str]:
        return {field.name for field in dataclasses.fields(Policy)}

    @property
    def threshold(self) -> float:
        """The score above which a record is an alert."""
        return self._model.threshold

    @property
    def groups(self) -> list[dict[str, Any]]:
        """The alert groups, largest first: `id`, `alerts`, `first`, `last`, `trusted` and `center`."""
        view = self._model.build_view()
        return [] if view is None else view.groups

    @property
    def incidents(self) -> list[dict[str, Any]]:
        """The latest 1,000 changes of incidents, oldest first, as `--incidents` writes them."""
        store = self._model.incidents.store
        return [*store.rows, *(each.build_row("open", each.origin) for each in store.get_pending())]

    def _build_snapshot(self) -> Snapshot:
        from streamkm.checkpoint.mapping import get_subclass_name
        from streamkm.checkpoint.models import build_model_snapshot

        snapshot = build_model_snapshot(self._model, self._inputs.schema)
        snapshot.subclass = get_subclass_name(self)
        return snapshot

    def _restore_snapshot(self, snapshot: Snapshot) -> None:
        from streamkm.checkpoint.models import restore_model

        model, schema = restore_model(snapshot)
        assert isinstance(model, AnomalyModel)
        self._set_model(model, schema)


def create_input_adapter(model: AnomalyModel, schema: Schema | None) -> InputAdapter:
    """Create the decoder of dicts and frames for `model`. With a `schema`, it decodes them as a run does."""
    population = model.population
    cosine = is_cosine(population.clusterer.metric)
    inputs = (
        InputAdapter.from_schema(schema)
        if schema
        else InputAdapter(
            population.features, population.categorical_count, model.time, model.key, cosine, timezone=model.timezone
        )
    )
    inputs.vector_lengths = model.vectors.lengths
    return inputs


def copy_detector_parts(detector: CentroidDetector) -> tuple[AnomalyModel, Schema | None]:
    """Return a copy of the model and the schema of `detector`."""
    return copy.deepcopy((detector._model, detector._inputs.schema))


def build_detector(model: AnomalyModel, schema: Schema | None = None) -> CentroidDetector:
    """Wrap `model` in a detector. With a `schema`, it decodes records as a run does."""
    detector = object.__new__(CentroidDetector)
    detector._set_model(model, schema)
    return detector
