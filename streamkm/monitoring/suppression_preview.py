"""`trust --dry-run`: describes, in the input's units, the suppression rule that trusting a group would create."""

from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa
from numpy import ndarray

from streamkm.anomaly.feedback.rules import SuppressionRule, pack_rules
from streamkm.anomaly.incidents.text import format_value, pluralize
from streamkm.anomaly.model import AnomalyModel
from streamkm.anomaly.results import TRUSTED
from streamkm.anomaly.scoring.suppression import find_rules
from streamkm.pipeline.job import Job
from streamkm.schema.keys import hash_keys

_MAX_NAMED_KEY_COUNT = 10


def preview_suppression_rule(job: Job, model: AnomalyModel, group_id: int) -> Iterator[str]:
    """Yield lines of text with the conditions of the rule for `group_id`, and the number of alerts that it covers."""
    feedback, population = model.feedback, model.population
    rule = feedback.build_trusted_group(group_id, population).rule
    packed = pack_rules([rule], [TRUSTED], population.scaling)

    def find_covered(raw: ndarray, examples: ndarray) -> ndarray:
        indexes = np.empty(len(raw), np.int64)
        find_rules(packed, np.ascontiguousarray(raw), examples["key_hash"].copy(), indexes)
        return indexes >= 0

    yield f"With group {group_id} trusted, a record would not alert if it met all of these conditions:"
    conditions = [*_format_categories(rule, population.get_category_names()), *_format_ranges(rule)]
    for index in sorted(range(len(conditions)), key=lambda index: index != rule.main_feature):
        yield f"  {population.features[index]}: {conditions[index]}"
    if model.key is not None:
        yield f"  key: {_format_keys(rule, [*job.statistics.key_alerts, *model.keys.names.values()])}"
    raw, examples = feedback.alerts.get_rows()
    is_covered = find_covered(raw, examples)
    other_group_count = np.count_nonzero(is_covered & (examples["group"] != group_id))
    yield (
        f"That covers {is_covered.sum():,} of the last {pluralize(len(raw), 'alert')},"
        f" {other_group_count:,} of them in other groups."
    )
    labels = feedback.labels
    if confirmed_count := int((find_covered(labels.raw, labels.examples) & labels.labels).sum()):
        yield f"It covers {pluralize(confirmed_count, 'alert')} that a verdict has confirmed as real."
    yield "Nothing has been changed."


def _format_categories(rule: SuppressionRule, category_names: Mapping[float, str]) -> Iterator[str]:
    for codes in rule.categories:
        values = (category_names.get(code, "a rare value") if code > 0 else None for code in codes)
        yield " or ".join(map(format_value, values)) or "any value"


def _format_ranges(rule: SuppressionRule) -> Iterator[str]:
    for lower, upper, is_optional in zip(rule.lower.tolist(), rule.upper.tolist(), rule.is_optional, strict=True):
        text = "a normal value" if np.isnan(lower) else f"from {format_value(lower)} to {format_value(upper)}"
        yield text + (", or missing" if is_optional else "")


def _format_keys(rule: SuppressionRule, known_keys: list[str]) -> str:
    """Name the keys of `rule`, as far as they are among `known_keys`. The rule holds only their hashes."""
    if not rule.key_hashes:
        return "any"
    names = dict(zip(hash_keys(pa.array(known_keys, pa.string())).tolist(), known_keys, strict=True))
    named = sorted(names[each] for each in rule.key_hashes if each in names)[:_MAX_NAMED_KEY_COUNT]
    other_count = len(rule.key_hashes) - len(named)
    return " or ".join(named + [f"one of the {pluralize(other_count, 'key')} with such an alert"] * (other_count > 0))
