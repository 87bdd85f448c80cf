"""Parsing of anomaly labels."""

from streamkm_connectors.formats.numbers import parse_candidates

from streamkm.schema.names import normalize_name

_POSITIVE_LABELS = "yes", "y", "t", "anomaly", "outlier", "fraud", "attack", 1.0
_NEGATIVE_LABELS = "no", "n", "f", "normal", 0.0


def normalize_label(label: str) -> str | float:
    """Return the canonical form of `label`, which is equal for `1`, `1.0` and `True`."""
    return next(iter(parse_candidates(label).values()), normalize_name(label))


def parse_label(label: str) -> bool | None:
    """Return whether `label` denotes an anomaly, or None if it is not recognized."""
    normalized = normalize_label(label)
    return True if normalized in _POSITIVE_LABELS else False if normalized in _NEGATIVE_LABELS else None
