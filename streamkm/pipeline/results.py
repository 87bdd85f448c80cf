"""The schemas of the result streams, and the rows that sinks receive."""

import functools
import hashlib
import itertools
import math
import re
from collections.abc import Callable, Iterable
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from numpy import ndarray
from streamkm_connectors.arrow_types import INTEGER_PATTERN, JSON_TEXT_METADATA, UNQUOTED_INTEGER_METADATA
from streamkm_connectors.protocols import Sink

from streamkm.anomaly.incidents import text
from streamkm.anomaly.incidents.incident import format_incident_id
from streamkm.anomaly.results import SUPPRESSION_REASONS
from streamkm.anomaly.scores import ScoreBatch
from streamkm.cluster.stream.assignments import Assignments
from streamkm.schema.keys import normalize_key
from streamkm.schema.schema import Block, Schema

_STRING = pa.string()
_INT64 = pa.int64()
_FLOAT64 = pa.float64()
#: The table schema of each result stream. Nested values are JSON text, and `id` is an integer where possible.
RESULT_SCHEMAS = {
    "output": pa.schema(
        {"id": _STRING, "cluster": _INT64, "distance": _FLOAT64, "score": _FLOAT64, "anomaly": pa.bool_()}
        | {"threshold": _FLOAT64, "ready": pa.bool_(), "suppressed": _STRING}
    ),
    "alerts": pa.schema(
        {"alert_id": _STRING, "id": _STRING, "position": _STRING, "cluster": _INT64}
        | dict.fromkeys(["distance", "score", "threshold"], _FLOAT64)
        | {"group": _INT64, "reasons": _STRING, "record": _STRING}
        | dict.fromkeys(["key", "time", "incident_id", "text"], _STRING)
        | {"ready": pa.bool_(), "terms": _STRING, "suppressed": _STRING}
    ),
    "incidents": pa.schema(
        dict.fromkeys(["incident_id", "state", "kind", "key", "id", "time", "started"], _STRING)
        | {"alerts": _INT64, "peak_score": _FLOAT64, "reasons": _STRING, "text": _STRING}
        | {"severity": _STRING, "keys": _STRING, "key_count": _INT64}
    ),
    "events": pa.schema({"type": _STRING, "records": _INT64, "clusters": _STRING, "details": _STRING}),
    "rejects": pa.schema(dict.fromkeys(["position", "reason", "raw"], _STRING)),
}
_CLUSTER_OUTPUT_SCHEMA = pa.schema(
    {"id": _STRING, "key": _STRING, "cluster": _INT64, "distance": _FLOAT64, "ready": pa.bool_()}
)
#: The limits on a stored typical record: its number of fields, and the characters in each name and value.
_MAX_STORED_FIELDS = 40
_MAX_STORED_TEXT_LENGTH = 200
#: Below Python's limit on the digits that `int` converts from a string.
_MAX_INTEGER_DIGITS = 4000


def build_output_schema(is_alerting: bool, with_record: bool) -> pa.Schema:
    """Return the schema of `--output`: that of `run` if `is_alerting`, and otherwise that of `cluster`."""
    schema = RESULT_SCHEMAS["output"] if is_alerting else _CLUSTER_OUTPUT_SCHEMA
    return schema.append(pa.field("record", _STRING, metadata=JSON_TEXT_METADATA)) if with_record else schema


def write_to_sink(sink: Sink, rows: Any, get_keys: Callable[[], Iterable[object]]) -> None:
    """Write `rows` to `sink`. `get_keys` returns each row's message key, and is called only if the sink uses keys."""
    if sink.uses_message_keys:
        sink.write_keyed(rows, [key if isinstance(key, bytes) else str(key).encode() for key in get_keys()])
    else:
        sink.write(rows)


class ResultBuilder:
    """Builds the result rows for one `block` and its `scores`.

    A `rows` parameter holds indices into the block's valid records.
    """

    def __init__(self, block: Block, scores: Assignments) -> None:
        self.block = block
        self.schema = block.schema
        self.scores = scores
        #: The indices of the alerts among the block's valid records.
        self.alert_indices = np.flatnonzero(scores.anomalies if isinstance(scores, ScoreBatch) else ())

    @property
    def _score_batch(self) -> ScoreBatch:
        assert isinstance(self.scores, ScoreBatch)
        return self.scores

    def get_alert_sequence_numbers(self) -> ndarray:
        return np.array([alert.sequence_number for alert in self._score_batch.alerts[self.alert_indices]], np.int64)

    def get_message_keys(self, rows: ndarray) -> list[object]:
        """Return each record's output message key: its `--key` value, else its source message's key, else its id."""
        records = self.block.records
        keys = [None] * len(rows) if records.keys is None else map(normalize_key, records.keys.take(rows).to_pylist())
        candidates = keys, self.block.batch.get_message_keys(self.block.rows[rows]), records.ids.take(rows).to_pylist()
        return [key or source_key or record_id for key, source_key, record_id in zip(*candidates, strict=True)]

    def _build_key_column(self) -> pa.Array:
        records = self.block.records
        if records.keys is not None:
            return pa.array(map(normalize_key, records.keys.to_pylist()), _STRING)
        keys = self.block.batch.get_message_keys(self.block.rows)
        return pa.array([key and key.decode(errors="backslashreplace") for key in keys], _STRING)

    def _build_suppression_column(self) -> pa.Array:
        codes = self._score_batch.suppressions
        return pa.array(SUPPRESSION_REASONS, _STRING).take(codes) if codes.any() else pa.nulls(len(codes), _STRING)

    def _build_record_column(self) -> pa.Array:
        records = self._get_records(np.arange(len(self.scores)))
        return pa.array([msgspec.json.encode(record, enc_hook=str) for record in records], _STRING)

    def encode_truncated_records(self, rows: ndarray) -> list[bytes]:
        """Return the scalar features, id, key and time of the records at `rows`, as JSON of bounded size."""

        def truncate_value(value: Any) -> Any:
            return value if isinstance(value, int | float | None) else str(value)[:_MAX_STORED_TEXT_LENGTH]

        return [
            msgspec.json.encode(
                {
                    name[:_MAX_STORED_TEXT_LENGTH]: truncate_value(value)
                    for name, value in itertools.islice(record.items(), _MAX_STORED_FIELDS)
                    if name not in self.schema.vector_lengths
                }
            )
            for record in map(self.schema.select_stored_fields, self._get_records(rows))
        ]

    def build_output_table(self, schema: pa.Schema = RESULT_SCHEMAS["output"]) -> pa.Table:
        """Return the `--output` table, with the columns of `schema` and one row per valid record."""
        ids = self.block.records.ids
        scores = self.scores
        builders = {
            "id": lambda: ids,
            "key": self._build_key_column,
            "cluster": lambda: scores.clusters.astype(np.int64),
            "distance": lambda: scores.distances,
            "score": lambda: self._score_batch.scores,
            "anomaly": lambda: self._score_batch.anomalies,
            "threshold": lambda: self._score_batch.thresholds,
            "ready": lambda: scores.ready,
            "suppressed": self._build_suppression_column,
            "record": self._build_record_column,
        }
        table = pa.table([builders[name]() for name in schema.names], schema=schema.set(0, pa.field("id", ids.type)))
        if self.schema.has_integer_ids:
            table = table.set_column(0, pa.field("id", ids.type, metadata=UNQUOTED_INTEGER_METADATA), ids)
        return table if self.block.labels is None else table.append_column("label", self.block.labels)

    @functools.cached_property
    def _alert_record_ids(self) -> list[Any]:
        return [
            convert_id_to_json_type(record_id, self.schema)
            for record_id in self.block.records.ids.take(self.alert_indices).to_pylist()
        ]

    @functools.cached_property
    def _alert_positions(self) -> list[str]:
        return list(self.block.batch.get_positions(self.block.rows[self.alert_indices]).to_pylist())

    @functools.cached_property
    def alert_ids(self) -> list[str]:
        records = self.block.records
        matrices = records.raw, *records.vectors.values()
        values = np.nan_to_num(np.hstack([matrix[self.alert_indices] for matrix in matrices]))
        return list(map(self._compute_alert_id, self._alert_positions, self._alert_record_ids, values, strict=True))

    def build_alert_rows(self) -> list[dict[str, Any]]:
        """Return the `--alerts` rows."""
        rows = self.alert_indices
        if not len(rows):
            return []
        scores = self._score_batch
        records = self.block.records
        alerts = scores.alerts[rows].tolist()
        times = records.times[rows].tolist() if len(records.times) else [math.nan] * len(rows)
        keys: list[str | None] = [None] * len(rows)
        if records.keys is not None:
            keys = list(map(normalize_key, records.keys.take(rows).to_pylist()))
        columns = {
            "alert_id": self.alert_ids,
            "id": self._alert_record_ids,
            "position": self._alert_positions,
            "cluster": scores.clusters[rows].tolist(),
            "distance": scores.distances[rows].tolist(),
            "score": scores.scores[rows].tolist(),
            "threshold": scores.thresholds[rows].tolist(),
            "group": [alert.group or None for alert in alerts],
            "reasons": [alert.reasons for alert in alerts],
            "record": self._get_records(rows),
            "key": keys,
            "time": map(text.format_timestamp, times),
            "incident_id": [format_incident_id(alert.incident_id) for alert in alerts],
            "text": map(text.describe_alert, alerts, keys, strict=True),
            "ready": scores.ready[rows].tolist(),
            "terms": [alert.terms for alert in alerts],
            "suppressed": [None] * len(rows),
        }
        return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]

    def _compute_alert_id(self, position: str, record_id: object, values: ndarray) -> str:
        """Return a hash that is stable across replays, but differs for another record at the same `position`."""
        # A generated id would differ in a replay with another state, so only the value of an id field is hashed.
        prefix = f"{self.block.batch.generation}\0{position}\0{record_id if self.schema.id else ''}\0"
        return hashlib.blake2b(prefix.encode() + values.tobytes(), digest_size=12).hexdigest()

    def _get_records(self, rows: ndarray) -> list[dict[str, Any]]:
        """Return the source records at `rows`, with the text of each numeric feature replaced by its parsed value."""
        records = self.block.batch.get_records(self.block.rows[rows])
        numeric_names = self.schema.numeric
        numeric_values = self.block.records.raw[rows, len(self.schema.categorical) :].tolist()
        for record, values in zip(records, numeric_values, strict=True):
            record |= {
                name: value
                for name, value in zip(numeric_names, values, strict=True)
                if type(record.get(name)) is str and name not in self.schema.vector_lengths
            }
        return records


def convert_id_to_json_type(record_id: Any, schema: Schema) -> Any:
    """Return `record_id` with its JSON type: an integer if the source wrote an integer, and otherwise unchanged."""
    is_candidate = (
        schema.id and schema.has_integer_ids and isinstance(record_id, str) and len(record_id) < _MAX_INTEGER_DIGITS
    )
    return int(record_id) if is_candidate and re.fullmatch(INTEGER_PATTERN, record_id) else record_id
