"""Redaction of excluded fields, and pseudonymization of an excluded key."""

import dataclasses
import hashlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from numpy import ndarray
from streamkm_connectors.formats.numbers import cast_to_string
from streamkm_connectors.protocols import Batch, Columns, FieldSelector

from streamkm.schema.keys import format_keys, normalize_key
from streamkm.schema.names import matches_any

#: A shorter value would be a substring of many message keys by chance.
_MIN_SUBSTRING_LENGTH = 6


def pseudonymize(value: Any, salt: bytes) -> str | None:
    """Return the keyed hash that replaces the key `value`. Computing it requires `salt`, from the snapshot."""
    text = normalize_key(value)
    return text and "k" + hashlib.blake2b(text.encode(errors="replace"), key=salt, digest_size=8).hexdigest()


def is_pseudonym(text: str) -> bool:
    return bool(re.fullmatch("k[0-9a-f]{16}", text))


def pseudonymize_column(keys: pa.Array, salt: bytes) -> pa.Array:
    """Return the pseudonym of each of `keys`."""
    encoded = pc.dictionary_encode(format_keys(keys))
    return pa.array([pseudonymize(text, salt) for text in encoded.dictionary.to_pylist()], pa.string()).take(
        encoded.indices
    )


def redact_record(record: dict[str, Any], excluded: Sequence[str]) -> dict[str, Any]:
    """Return `record` without the `excluded` fields. An unparsed record, which is one raw string, is emptied."""

    def redact(value: Any, prefix: str) -> Any:
        if not isinstance(value, dict):
            return value
        names = (name for name in value if not matches_any(f"{prefix}{name}", excluded))
        return {name: redact(value[name], f"{prefix}{name}.") for name in names}

    return {} if record.keys() == {"raw"} else redact(record, "")


@dataclass
class RedactedBatch(Batch):
    """A batch whose records lack the `excluded` fields. Only `raw`, the text of a reject, still contains them."""

    batch: Batch
    excluded: Sequence[str]
    is_pseudonymized: Callable[[str], bool]
    """Returns whether a source field is an excluded key field."""
    salt: bytes

    def __post_init__(self) -> None:
        self.generation = self.batch.generation

    def __len__(self) -> int:
        return len(self.batch)

    def decode(self, selector: FieldSelector) -> Columns:
        columns = self.batch.decode(selector)
        pseudonyms = {
            name: pseudonymize_column(column, self.salt)
            for name, column in columns.values.items()
            if self.is_pseudonymized(name)
        }
        return dataclasses.replace(columns, values=columns.values | pseudonyms)

    def get_positions(self, rows: ndarray) -> pa.Array:
        return self.batch.get_positions(rows)

    def get_raw_text(self, row: int) -> str:
        return self.batch.get_raw_text(row)

    def get_records(self, rows: ndarray) -> list[dict[str, Any]]:
        return [redact_record(record, self.excluded) for record in self.batch.get_records(rows)]

    def get_message_keys(self, rows: ndarray) -> list[bytes | None]:
        """Pseudonymize each message key that contains an excluded value, as a topic keyed by card number does."""
        keys = self.batch.get_message_keys(rows)
        if not any(keys):
            return keys
        excluded_columns = self.batch.decode(lambda name: "text" if matches_any(name, self.excluded) else None)
        for column in excluded_columns.values.values():
            for index, text in enumerate(cast_to_string(column).take(rows).to_pylist()):
                key = keys[index]
                if not (key and text):
                    continue
                if text.encode() == key or (len(text) >= _MIN_SUBSTRING_LENGTH and text.encode() in key):
                    keys[index] = str(pseudonymize(key.hex(), self.salt)).encode()
        return keys
