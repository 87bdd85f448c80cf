"""Converts Kafka messages, fetched by a consumer or by Spark, to a batch of records."""

from collections.abc import Callable, Sequence

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy import ndarray

from streamkm_connectors.formats.debezium import unwrap_change_events
from streamkm_connectors.formats.json_lines import JsonDecoder
from streamkm_connectors.formats.text import (
    MAX_RECORD_BYTES,
    TOO_LONG_REASON,
    TextBatch,
    format_positions,
    get_data_buffer,
)
from streamkm_connectors.kafka.registry import SchemaRegistryClient

_ARRAY_DECODER = msgspec.json.Decoder(list[msgspec.Raw])
#: Matches the boundary between two objects of JSON Lines.
_OBJECT_BOUNDARY_PATTERN = r"\}\s*\n\s*\{"


class MessageBatch(TextBatch):
    """The records of several messages."""

    #: For each record, the index of its message.
    message_indices: ndarray


class MessageDecoder:
    def __init__(self, registry: SchemaRegistryClient, generation: str = "") -> None:
        """`generation` identifies the topics, and distinguishes equal positions in a re-created topic."""
        #: The number of Debezium delete events so far.
        self.delete_count = 0
        self._decoder = JsonDecoder()
        self._registry = registry
        self._generation = generation

    def build_batch(
        self,
        values: pa.Array,
        partition_names: pa.Array,
        offsets: ndarray,
        get_keys: Callable[[], Sequence[bytes | None]] | None = None,
    ) -> MessageBatch:
        """Build a batch from message `values`, omitting tombstones and delete events.

        `partition_names` has each message's `topic:partition`. `get_keys` is called only if the keys are needed.
        """
        # For each record, `message_indices` has the index of its message, and `record_indices` its index within it.
        message_indices = np.flatnonzero(values.is_valid().to_numpy(zero_copy_only=False))
        values = values.drop_null()
        errors: dict[int, str] = {}
        has_control_bytes = len(values) and np.frombuffer(get_data_buffer(values), np.uint8).min(initial=32) < 32
        if has_control_bytes:
            values, errors = self._registry.decode_messages(values)
        values, record_counts = _split_messages(values, bool(has_control_bytes))
        record_indices = np.zeros(len(values), np.int64)
        if record_counts is not None:
            starts = record_counts.cumsum() - record_counts
            errors = {int(starts[row]): error for row, error in errors.items()}
            record_indices = np.arange(len(values)) - starts.repeat(record_counts)
            message_indices = message_indices.repeat(record_counts)
        if has_control_bytes:
            values = pc.replace_substring_regex(values, r"[\r\n]", " ")  # the decoder requires one line per record
        oversized_rows = np.flatnonzero(pc.binary_length(values).to_numpy() > MAX_RECORD_BYTES)
        errors |= dict.fromkeys(oversized_rows.tolist(), TOO_LONG_REASON)
        lines, is_delete = unwrap_change_events(pc.binary_join_element_wise(values, pa.scalar(b""), pa.scalar(b"\n")))
        if is_delete is not None:
            self.delete_count += int(is_delete.sum())
            errors = {row - int(is_delete[:row].sum()): error for row, error in errors.items() if not is_delete[row]}
            lines = lines.filter(~is_delete)
            message_indices, record_indices = message_indices[~is_delete], record_indices[~is_delete]

        def get_positions(rows: ndarray) -> pa.Array:
            indices = message_indices[rows]
            positions = format_positions(partition_names.take(indices).cast(pa.string()), offsets[indices])
            if record_counts is None:
                return positions
            return pc.if_else(record_indices[rows] > 0, format_positions(positions, record_indices[rows]), positions)

        def get_message_keys(rows: ndarray) -> list[bytes | None]:
            keys = get_keys() if get_keys else [None] * len(offsets)
            return [keys[index] for index in message_indices[rows].tolist()]

        batch = MessageBatch(lines, self._decoder, get_positions, errors, self._generation, get_message_keys)
        batch.message_indices = message_indices
        return batch


def _split_messages(values: pa.Array, may_have_newlines: bool) -> tuple[pa.Array, ndarray | None]:
    """Return one value per record, and each message's record count, or None if no message had to be split."""
    if may_have_newlines:
        needs_split = pc.match_substring_regex(values, rf"^\s*\[|{_OBJECT_BOUNDARY_PATTERN}")
    else:
        needs_split = pc.starts_with(values, "[")
    if not pc.any(needs_split).as_py():
        return values, None
    records_by_message = [
        _split_message(value) if should_split else [value]
        for value, should_split in zip(values.to_pylist(), needs_split.to_pylist(), strict=True)
    ]
    all_records = [record for records in records_by_message for record in records]
    return pa.array(all_records, pa.binary()), np.array(list(map(len, records_by_message)))


def _split_message(message: bytes) -> list[bytes]:
    """Split a JSON array of objects, or JSON Lines, into records. Any other `message` is one record."""
    try:
        records = list(map(bytes, _ARRAY_DECODER.decode(message)))
    except msgspec.DecodeError, RecursionError:
        records = [line.strip() for line in message.splitlines() if line.strip()]
    is_object_list = not records or (records[0].startswith(b"{") and records[0].endswith(b"}"))
    return records if is_object_list else [message]
