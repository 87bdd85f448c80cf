"""Log messages about an inferred schema."""

import logging
import shlex

import pyarrow.compute as pc
from streamkm_connectors.formats.numbers import CLOCK_UNIT
from streamkm_connectors.protocols import Columns

from streamkm.schema import name_keywords
from streamkm.schema.long_format import find_series_key
from streamkm.schema.names import format_names, join_items, split_words
from streamkm.schema.omissions import KEY_LIKE_OMISSIONS
from streamkm.schema.profiling import collect_texts
from streamkm.schema.schema import Schema, collapse_coordinates

log = logging.getLogger(__name__)

_MAX_WARNINGS = 8
#: A key candidate without a key-like name needs this many distinct values, and this share of repeated values.
_MIN_DISTINCT_KEYS = 16
_MIN_REPEAT_SHARE = 0.02
_MAX_KEY_CANDIDATES = 3


def find_key_candidates(schema: Schema, sample: list[Columns]) -> list[str]:
    """Return the fields with a key-like name or, if there are none, the fields whose values repeat like keys."""
    matches_by_name = []
    matches_by_values = []
    for name in [*schema.categorical, *schema.get_omitted_fields(*KEY_LIKE_OMISSIONS), *schema.numeric]:
        words = [word.removesuffix("id") or word for word in split_words(name)]
        is_numeric = name in schema.numeric
        has_key_name = not name_keywords.ENTITIES.isdisjoint(words) and (
            words[-1] in name_keywords.KEY_SUFFIXES or (words[-1] in name_keywords.ENTITIES and not is_numeric)
        )
        if is_numeric and not has_key_name:
            continue
        values = collect_texts(name, sample)
        distinct_count = len(pc.unique(values))
        if has_key_name and distinct_count > 1:
            matches_by_name.append(name)
        elif _MIN_DISTINCT_KEYS <= distinct_count <= (1 - _MIN_REPEAT_SHARE) * len(values):
            matches_by_values.append(name)
    return (matches_by_name or matches_by_values)[:_MAX_KEY_CANDIDATES]


def log_schema(schema: Schema) -> None:
    """Log the features of `schema`, and the reason for each omitted field."""
    details = {name: f"{length} numbers" for name, length in schema.vector_lengths.items()}
    details |= {name: f"in {unit}" for name, unit in schema.units.items() if unit != CLOCK_UNIT}
    numeric = [
        f"{name} ({details[name]})" if name in details else name
        for name in collapse_coordinates(schema.numeric, schema.vector_lengths)
    ]
    log.info("features: %s", format_names(numeric + [f"{name} (categorical)" for name in schema.categorical]))
    if schema.omitted:
        log.info("omitted: %s", format_names([f"{name} ({reason})" for name, reason in schema.omitted.items()]))
    if schema.is_time_inferred:
        log.info("event time: %s (inferred); override it with --time, or disable it with --exclude", schema.time_option)


def log_warnings(schema: Schema) -> None:
    """Log the decisions of schema inference that the user should verify."""
    warnings = [f"{name} {warning}" for name, warning in schema.warnings.items()]
    warnings += [
        f"{format_names(tokens)} in {name} is parsed as a missing value" for name, tokens in schema.error_tokens.items()
    ]
    if warnings:
        log.warning("%s. `streamkm fields` shows each field's role", ". ".join(warnings[:_MAX_WARNINGS]))


def log_key_suggestion(schema: Schema, sample: list[Columns]) -> bool:
    """Suggest `--key` if `sample` mixes several series, or if `schema` has no key. Return whether it was logged."""
    if series_key := find_series_key(schema, sample):
        arguments = [
            "--key",
            join_items(series_key.key_fields),
            *(["--time", series_key.time] if series_key.time else []),
        ]
        log.warning(
            "the input is a long-format table in which %r mixes several series; to model each one separately, give %s",
            schema.numeric[0],
            shlex.join(arguments),
        )
        return True
    if schema.key is None and (candidates := find_key_candidates(schema, sample)):
        log.info(
            "possible keys: %s; with --key, a record is also compared with its key's history", format_names(candidates)
        )
        return True
    return False
