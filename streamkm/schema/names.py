"""Case-insensitive matching of dotted field names."""

import csv
import difflib
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from streamkm.errors import UsageError

#: Debezium rows are read without their envelope, but options may include it in a field name.
_ENVELOPE = re.compile(r"^(payload\.)?after(\.|$)", re.IGNORECASE)
_QUOTED_CHARACTERS = re.compile(r'[,"\r\n]')
_MAX_FORMATTED_NAMES = 60
_MAX_FORMATTED_LENGTH = 120


def normalize_name(name: str) -> str:
    """Return `name` stripped and case-folded."""
    return name.strip().casefold()


def strip_envelope(name: str) -> str:
    """Return `name` without a Debezium envelope prefix."""
    return _ENVELOPE.sub("", name)


def canonicalize_name(name: str) -> str:
    """Return the form of `name` that is equal for all the names by which an option can refer to its field."""
    return normalize_name(strip_envelope(name))


def split_items(text: str) -> list[str]:
    """Split `text` at commas, keeping empty items. An item that contains a comma must be in double quotes."""
    return [item.strip() for row in csv.reader(io.StringIO(text, newline=""), skipinitialspace=True) for item in row]


def quote_item(item: str) -> str:
    """Return `item` in the form that `split_items` reads as one item."""
    return '"' + item.replace('"', '""') + '"' if _QUOTED_CHARACTERS.search(item) else item


def join_items(items: Sequence[str]) -> str:
    """The inverse of `split_items`."""
    return ",".join(map(quote_item, items))


def split_key_option(text: str | None, names: Sequence[str]) -> list[str]:
    """Return the field names in `text`, a value of `--key`. It is a single name if it is one of the field `names`."""
    if not text:
        return []
    if canonicalize_name(text) in map(canonicalize_name, names):
        return [text]
    return list(filter(None, split_items(text))) or [text]


def iterate_nested(record: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value of `record` and of the dicts in it, with its dotted name. A dict precedes its own values."""
    for name, value in record.items():
        yield f"{prefix}{name}", value
        if isinstance(value, dict):
            yield from iterate_nested(value, f"{prefix}{name}.")


def matches_any(name: str, patterns: Sequence[str | None]) -> bool:
    """Return whether `name` equals one of `patterns` or is nested under one."""
    path = f"{normalize_name(name)}."
    variants = (variant for pattern in patterns if pattern for variant in (pattern, strip_envelope(pattern)))
    return any(path.startswith(f"{normalize_name(variant)}.") for variant in variants if variant)


def find_fields(option: str, pattern: str, names: list[str]) -> list[str]:
    """Return the one of `names` that equals `pattern`, or all that are nested under it.

    Raises a `UsageError` that names `option` if there is no match.
    """
    matches = (
        [pattern] if pattern in names else [name for name in names if normalize_name(name) == normalize_name(pattern)]
    )
    matches = matches or [name for name in names if matches_any(name, [pattern])]
    if matches:
        return matches
    by_folded_name = {normalize_name(name): name for name in names}
    similar = [
        by_folded_name[name] for name in difflib.get_close_matches(normalize_name(pattern), by_folded_name, 3, 0.5)
    ]
    similar += [
        name for name in names if normalize_name(name).endswith("." + normalize_name(pattern)) and name not in similar
    ]
    hint = f"did you mean {' or '.join(map(repr, similar))}?" if similar else f"the fields are {format_names(names)}"
    if any(name.startswith(pattern + ",") for name in names):
        hint = "enclose a name that contains a comma in double quotes, inside any shell quotes"
    raise UsageError(f"{option}: there is no field {pattern!r}; {hint}")


def find_key_fields(text: str | None, names: list[str]) -> list[str]:
    """Return the distinct field `names` that `text`, a value of `--key`, refers to."""
    return list(dict.fromkeys(find_fields("--key", item, names)[0] for item in split_key_option(text, names)))


def format_names(names: Sequence[str]) -> str:
    """Return `names` as a comma-separated list of bounded length."""
    suffix = f" and {len(names) - _MAX_FORMATTED_NAMES} more" if len(names) > _MAX_FORMATTED_NAMES else ""
    return ", ".join(name[:_MAX_FORMATTED_LENGTH] for name in names[:_MAX_FORMATTED_NAMES]) + suffix


def split_words(name: str) -> list[str]:
    """Return the lower-case words of a snake-case or camel-case `name`. The list is never empty."""
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()) or [""]
