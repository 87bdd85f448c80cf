"""What analysts have said of alerts, and the suppression rules and combiner weights that follow from it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy import ndarray

from streamkm.anomaly.config import build_settings
from streamkm.anomaly.feedback.examples import (
    EXAMPLE,
    MAX_ALERT_COUNT,
    MAX_BACKGROUND_COUNT,
    ExampleBuffer,
    LabelStore,
    hash_alert_id,
)
from streamkm.anomaly.feedback.rules import SuppressionRule, pack_rules
from streamkm.anomaly.feedback.weights import fit_weights
from streamkm.anomaly.population import PopulationModel, measure
from streamkm.anomaly.results import DISMISSED, INITIAL, SERIES, TRUSTED
from streamkm.anomaly.scoring.calibration import fit_calibrator
from streamkm.anomaly.scoring.combiner import STATISTIC_SCALE, build_inputs, build_prior_weights
from streamkm.anomaly.scoring.groups import Groups, assign_groups
from streamkm.anomaly.scoring.suppression import PackedRules
from streamkm.anomaly.step import COMBINER
from streamkm.cluster.stream.scaling import apply_scaling, invert_scaling
from streamkm.errors import InputError
from streamkm.schema.feature_mapping import FeatureMapping

MAX_TRUSTED_COUNT = 128
#: Similar alerts are suppressed once this many of them are dismissed, and this share of their verdicts agree.
MIN_DISMISSED_COUNT = 3
MIN_DISMISSED_SHARE = 0.85
#: A remote cluster of the first records has at least this many.
MIN_INITIAL_COUNT = 4
#: The weights are refitted at once if this share of the verdicts is new, and otherwise at a multiple of this count.
_REFIT_SHARE = 0.1
REFIT_INTERVAL = 8192
#: The linear sum is shifted so that its median over the background is this.
_MEDIAN_LINEAR_SUM = 2.0
_MAX_NAMED_GROUP_COUNT = 5


@dataclass(frozen=True)
class TrustedGroup:
    group: dict[str, Any]
    """`id`, `alerts`, `first` and `last`, as they were when it was trusted."""
    rule: SuppressionRule


@dataclass
class Feedback:
    alerts: ExampleBuffer
    background: ExampleBuffer
    """The latest records that were neither extreme, suppressed nor part of a shift."""
    labels: LabelStore
    trusted: dict[int, TrustedGroup] = field(default_factory=dict)
    dismissal_rules: list[SuppressionRule] = field(default_factory=list)
    initial_rules: list[SuppressionRule] = field(default_factory=list)
    """Around the remote clusters of the first records, which may be a rare segment as well as an attack."""
    weights: ndarray | None = None
    """None while the prior weights apply."""
    unfitted_count: int = 0
    """The verdicts since the last fit."""
    suppressed_counts: dict[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        #: Counts the changes after which `pack_rules` or `weights` may differ.
        self.version = 0

    @classmethod
    def empty(cls, feature_count: int) -> Feedback:
        return cls(
            ExampleBuffer.empty(MAX_ALERT_COUNT, feature_count),
            ExampleBuffer.empty(MAX_BACKGROUND_COUNT, feature_count),
            LabelStore.empty(feature_count),
        )

    def set_alert_ids(self, sequence_numbers: ndarray, alert_ids: Sequence[str]) -> None:
        """Note the ids under which some alerts were written, and count the verdicts that preceded them."""
        id_hashes = list(map(hash_alert_id, alert_ids))
        self.alerts.set_id_hashes(sequence_numbers, id_hashes)
        unfitted_count = self.unfitted_count
        for id_hash in filter(self.labels.early_labels.__contains__, id_hashes):
            self._add_label("id_hash", id_hash, self.labels.early_labels[id_hash], self.alerts.find("id_hash", id_hash))
        self.unfitted_count = unfitted_count  # the refit waits for `apply_early_verdicts`

    def apply_early_verdicts(self) -> None:
        """Let the verdicts that preceded their alerts take effect, if those alerts have been raised.

        The caller chooses a point that depends on the record count alone, since alerts get their ids in batches.
        """
        matched = self.labels.early_labels.keys() & self.labels.examples["id_hash"].tolist()
        for id_hash in matched:
            del self.labels.early_labels[id_hash]
        self.unfitted_count += len(matched)

    def get_label(self, alert_id: str) -> bool | None:
        id_hash = hash_alert_id(alert_id)
        index = self.labels.find_index("id_hash", id_hash)
        return self.labels.early_labels.get(id_hash) if index is None else bool(self.labels.labels[index])

    def label_alert(self, alert_id: str, label: bool) -> str:
        """Take a verdict. Return one of `OUTCOMES`."""
        id_hash = hash_alert_id(alert_id)
        outcome = self._add_label("id_hash", id_hash, label, self.alerts.find("id_hash", id_hash))
        return outcome or self.labels.add_early(id_hash, label)

    def label_record(self, raw: ndarray, example: ndarray, label: bool) -> str:
        """Take a verdict on one record, which need not have been an alert."""
        content_hash = int(example["content_hash"][0])
        alert = self.alerts.find("content_hash", content_hash) or (raw, example)
        return self._add_label("content_hash", content_hash, label, alert)

    def is_refit_due(self, record_count: int) -> bool:
        is_substantial = self.unfitted_count >= _REFIT_SHARE * len(self.labels.labels)
        return self.unfitted_count > 0 and (is_substantial or record_count % REFIT_INTERVAL == 0)

    def refit(self, population: PopulationModel, is_keyed: bool) -> None:
        self.unfitted_count = 0
        self.version += 1
        self._fit_dismissal_rules(population)
        self._fit_weights(population, is_keyed)

    def set_initial_rules(self, remote_rows: ndarray, population: PopulationModel) -> None:
        """Draw a rule around each cluster among `remote_rows`."""
        group_ids = _group_rows(remote_rows, population)
        self.initial_rules = [
            SuppressionRule.from_alerts(members, _build_blank_examples(len(members)), population.categorical_count)
            for group_id in np.unique(group_ids)
            if len(members := remote_rows[group_ids == group_id]) >= MIN_INITIAL_COUNT
        ]
        self.version += 1

    def build_trusted_group(self, group_id: int, population: PopulationModel) -> TrustedGroup:
        """Return what trust in a group would cover."""
        if not population.is_ready:
            raise InputError(f"there is no alert group {group_id}; the detector is still warming up")
        groups = {group["id"]: group for group in population.groups.describe()}
        raw, examples = self.alerts.get_rows()
        is_member = examples["group"] == group_id
        if group_id in self.trusted and not (group_id in groups and is_member.any()):
            return self.trusted[group_id]
        if group_id not in groups:
            largest = ", ".join(map(str, list(groups)[:_MAX_NAMED_GROUP_COUNT])) or "none"
            raise InputError(f"there is no alert group {group_id}; the largest are: {largest}")
        group = groups[group_id]
        raw, examples = (
            (raw[is_member], examples[is_member]) if is_member.any() else _synthesize_alerts(group, population)
        )
        rule = SuppressionRule.from_alerts(raw, examples, population.categorical_count)
        return TrustedGroup({name: group[name] for name in ("id", "alerts", "first", "last")}, rule)

    def trust(self, group_id: int, population: PopulationModel) -> None:
        if group_id not in self.trusted and len(self.trusted) >= MAX_TRUSTED_COUNT:
            raise InputError(f"{MAX_TRUSTED_COUNT} groups are trusted already, which is the limit")
        self.trusted[group_id] = self.build_trusted_group(group_id, population)
        self.version += 1
        population.emit_event("adopt", [], groups=[group_id], trusted=True)

    def distrust(self, group_id: int, population: PopulationModel) -> None:
        if self.trusted.pop(group_id, None) is None:
            trusted = ", ".join(map(str, self.trusted)) or "none"
            raise InputError(f"group {group_id} is not trusted; the trusted groups are: {trusted}")
        self.version += 1
        population.emit_event("adopt", [], groups=[group_id], trusted=False)

    def pack_rules(self, population: PopulationModel) -> PackedRules:
        rules = [*(each.rule for each in self.trusted.values()), *self.dismissal_rules, *self.initial_rules]
        reasons = (
            [TRUSTED] * len(self.trusted)
            + [DISMISSED] * len(self.dismissal_rules)
            + [INITIAL] * len(self.initial_rules)
        )
        return pack_rules(rules, reasons, population.scaling)

    def describe_groups(self, population: PopulationModel) -> list[dict[str, Any]]:
        """Return the alert groups, and the trusted ones that have been evicted, with centers in scaled units."""
        groups = population.groups.describe()
        known_ids = {group["id"] for group in groups}
        scaling = population.scaling
        groups += [
            each.group | {"center": apply_scaling(each.rule.center[None], scaling)[0]}
            for group_id, each in self.trusted.items()
            if group_id not in known_ids
        ]
        return [
            {name: group[name] for name in ("id", "alerts", "first", "last")}
            | {"trusted": group["id"] in self.trusted, "center": group["center"]}
            for group in groups
        ]

    def reindex_features(self, mapping: FeatureMapping) -> None:
        targets = {source: target for target, source in enumerate(mapping.sources.tolist())} | {-1: -1}
        for store in self.alerts, self.background, self.labels:
            store.raw = mapping.reindex_rows(store.raw)
            store.examples["main_feature"] = [targets.get(each, -1) for each in store.examples["main_feature"].tolist()]
        self.trusted = {
            group_id: TrustedGroup(each.group, rule)
            for group_id, each in self.trusted.items()
            if (rule := each.rule.reindex_features(mapping)) is not None
        }
        self.initial_rules = list(filter(None, (rule.reindex_features(mapping) for rule in self.initial_rules)))
        self.dismissal_rules = []
        self.weights = None
        self.unfitted_count = len(self.labels.labels)
        self.version += 1

    def _add_label(self, column: str, value: int, label: bool, alert: tuple[ndarray, ndarray] | None) -> str:
        """Return an empty string if neither the verdicts nor `alert` have the record."""
        index = self.labels.find_index(column, value)
        if index is None and alert is None:
            return ""
        outcome = self.labels.add(*alert, label) if alert and index is None else self.labels.replace(index or 0, label)
        self.unfitted_count += outcome != "repeated"
        return outcome

    def _fit_dismissal_rules(self, population: PopulationModel) -> None:
        """Group the labelled records as alerts are grouped, and draw a rule around each group that is dismissed."""
        raw, examples, labels = self.labels.raw, self.labels.examples, self.labels.labels
        group_ids = _group_rows(raw, population)
        self.dismissal_rules = []
        for group_id in np.unique(group_ids[~labels]):
            is_member = group_ids == group_id
            is_dismissed = is_member & ~labels
            if is_dismissed.sum() >= max(MIN_DISMISSED_COUNT, MIN_DISMISSED_SHARE * is_member.sum()):
                members = raw[is_dismissed], examples[is_dismissed]
                self.dismissal_rules.append(SuppressionRule.from_alerts(*members, population.categorical_count))

    def _fit_weights(self, population: PopulationModel, is_keyed: bool) -> None:
        prior = build_prior_weights(population.numeric_count, is_keyed)

        def compute_inputs(raw: ndarray, examples: ndarray) -> tuple[ndarray, ndarray]:
            is_combined = ~np.isnan(examples["terms"][:, :SERIES]).all(axis=1)
            raw, examples = raw[is_combined], examples[is_combined]
            inputs = np.zeros((len(raw), len(prior)))
            z = apply_scaling(raw, population.packed.scaling)
            build_inputs(examples["terms"].copy(), raw, z, examples["local_time"].copy(), prior, inputs)
            return inputs, is_combined

        labelled, is_combined = compute_inputs(self.labels.raw, self.labels.examples)
        labels = self.labels.labels[is_combined]
        raw, examples = self.background.get_rows()
        is_unlabelled = ~np.isin(examples["content_hash"], self.labels.examples["content_hash"])
        background = compute_inputs(raw[is_unlabelled], examples[is_unlabelled])[0]
        if not len(background) or (self.weights is None and not labels.any()):
            return
        self.weights = None
        if labels.any():
            all_labels = np.append(labels, np.zeros(len(background), bool))
            self.weights = fit_weights(np.vstack([labelled, background]), all_labels, prior)
            self.weights[-1] += _MEDIAN_LINEAR_SUM - np.median(background @ self.weights)
        is_normal = ~np.isin(examples["content_hash"], self.labels.examples["content_hash"][self.labels.labels])
        linear_sums = compute_inputs(raw[is_normal], examples[is_normal])[0] @ (
            prior if self.weights is None else self.weights
        )
        settings = build_settings(population.policy)
        tail, memory = settings["combiner_tail"].copy(), settings["scoring"]["memory"][0]
        if self.weights is None and not is_keyed:  # the sum is then one term, which is calibrated already
            linear_sums = linear_sums[:0]
        fit_calibrator(population.calibrators, COMBINER, STATISTIC_SCALE * linear_sums, tail, memory)


def _group_rows(raw: ndarray, population: PopulationModel) -> ndarray:
    """Return a group id for each row, by the leader clustering that groups alerts."""
    results, z = measure(population.packed, raw)
    assign_groups(Groups.empty(z.shape[1]), z, results, population.levels, build_settings(population.policy))
    return results["group"]


def _build_blank_examples(count: int) -> ndarray:
    examples = np.zeros(count, EXAMPLE)
    examples["main_feature"] = -1
    return examples


def _synthesize_alerts(group: dict[str, Any], population: PopulationModel) -> tuple[ndarray, ndarray]:
    """Return rows with the center and the spread of a group whose alerts are no longer kept."""
    centroids = population.centroids
    assert centroids is not None
    center = group["center"]
    spread = np.sqrt(group["scatter"] / group["alerts"] / max(1, np.isfinite(center).sum()))
    steps = np.repeat([-spread, spread], max(1, min(group["alerts"], 100) // 2))
    codes = np.tile(centroids.decode_categories(center[None]), (len(steps), 1))
    examples = _build_blank_examples(len(steps))
    return np.hstack([codes, invert_scaling(center + steps[:, None], centroids.scaling)]), examples
