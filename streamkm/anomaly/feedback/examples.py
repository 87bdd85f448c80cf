"""Bounded stores of scored records: recent alerts, a background sample, and those with a verdict."""

import hashlib
from dataclasses import dataclass, field

import numpy as np
from numpy import ndarray

from streamkm.anomaly.results import TERM_COUNT

#: What is kept of a scored record besides its features.
EXAMPLE = np.dtype(
    [
        ("id_hash", np.uint64),  # of its `alert_id`, or 0
        ("content_hash", np.uint64),  # of its values, key and time; 0 in the background
        ("key_hash", np.uint64),
        ("group", np.int64),
        ("local_time", np.float64),
        ("terms", np.float32, (TERM_COUNT,)),
        ("main_feature", np.int32),  # the feature of its first reason, or -1
        ("main_direction", np.int8),  # 1 if that was too high, -1 if too low
    ]
)
MAX_ALERT_COUNT = 100_000
MAX_BACKGROUND_COUNT = 8192
#: At most this many verdicts of each kind are kept, and as many that precede their alerts.
MAX_LABEL_COUNT = 4096
#: Wide records lower those limits, to 40 values for each record that they allow.
_MAX_MEAN_WIDTH = 40
OUTCOMES = ("confirmed", "dismissed", "repeated", "replaced", "unknown", "unreadable")

_MIXER = np.uint64(0x9E3779B97F4A7C15)
_HALF_WIDTH = np.uint64(32)


def hash_alert_id(alert_id: str) -> int:
    text = alert_id.strip().lower().encode(errors="replace")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest()) or 1


def build_examples(results: ndarray, local_times: ndarray) -> ndarray:
    examples = np.zeros(len(results), EXAMPLE)
    for name in "key_hash", "group", "terms":
        examples[name] = results[name]
    examples["local_time"] = local_times
    examples["main_feature"] = -1
    return examples


def describe_alerts(examples: ndarray, raw: ndarray, times: ndarray, details: ndarray | None = None) -> None:
    """Fill in the content hashes of `examples` and, from their `details`, their main features."""
    values = np.column_stack([times, raw])
    bits = np.where(np.isnan(values), 0.0, values).view(np.uint64)
    factors = (2 * np.arange(bits.shape[1], dtype=np.uint64) + np.uint64(1)) * _MIXER
    mixed = (bits ^ (bits >> _HALF_WIDTH)) * factors
    examples["content_hash"] = (mixed ^ (mixed >> _HALF_WIDTH)).sum(axis=1, dtype=np.uint64) + examples["key_hash"]
    if details is None:
        return
    main = details["weight"][:, : raw.shape[1]].argmax(axis=1)
    examples["main_feature"] = main
    examples["main_direction"] = np.sign(np.nan_to_num(details["change"][np.arange(len(raw)), main]))


def _limit_count(max_count: int, raw: ndarray) -> int:
    return max_count * _MAX_MEAN_WIDTH // max(_MAX_MEAN_WIDTH, raw.shape[1])


@dataclass
class ExampleBuffer:
    """The latest examples. Each has a sequence number, which counts from 1. The rows from `count` on are spare."""

    max_count: int
    raw: ndarray
    examples: ndarray
    count: int = 0
    dropped_count: int = 0

    @classmethod
    def empty(cls, max_count: int, feature_count: int) -> ExampleBuffer:
        return cls(max_count, np.empty((0, feature_count)), np.empty(0, EXAMPLE))

    def get_rows(self) -> tuple[ndarray, ndarray]:
        """Return the features and the examples that are kept, oldest first."""
        rows = slice(max(0, self.count - _limit_count(self.max_count, self.raw)), self.count)
        return self.raw[rows], self.examples[rows]

    def append(self, raw: ndarray, examples: ndarray) -> int:
        """Return the sequence number of the first new example."""
        if self.count + len(raw) > len(self.raw):
            kept_raw, kept_examples = self.get_rows()
            spare_count = len(raw) + len(kept_raw)
            self.raw = np.concatenate([kept_raw, np.empty((spare_count, raw.shape[1]))])
            self.examples = np.concatenate([kept_examples, np.zeros(spare_count, EXAMPLE)])
            self.dropped_count += self.count - len(kept_raw)
            self.count = len(kept_raw)
        rows = slice(self.count, self.count + len(raw))
        self.raw[rows], self.examples[rows] = raw, examples
        self.count = rows.stop
        return self.dropped_count + rows.start + 1

    def clear(self) -> None:
        self.dropped_count += self.count
        self.count = 0

    def set_id_hashes(self, sequence_numbers: ndarray, id_hashes: list[int]) -> None:
        rows = sequence_numbers - self.dropped_count - 1
        self.examples["id_hash"][rows[rows >= 0]] = np.array(id_hashes, np.uint64)[rows >= 0]

    def find(self, column: str, value: int) -> tuple[ndarray, ndarray] | None:
        """Return the features and the example of the latest record with `value` in `column`, as arrays of one row."""
        raw, examples = self.get_rows()
        rows = np.flatnonzero(examples[column] == np.uint64(value))[-1:]
        return (raw[rows], examples[rows]) if len(rows) else None


@dataclass
class LabelStore:
    """The latest verdicts, oldest first."""

    raw: ndarray
    examples: ndarray
    labels: ndarray
    """True for a real anomaly."""
    early_labels: dict[int, bool] = field(default_factory=dict)
    """By id hash, the verdicts on unknown alerts. After a crash, such an alert may be raised again."""
    outcome_counts: dict[str, int] = field(default_factory=dict)

    @classmethod
    def empty(cls, feature_count: int) -> LabelStore:
        return cls(np.empty((0, feature_count)), np.empty(0, EXAMPLE), np.empty(0, bool))

    def count_outcome(self, outcome: str) -> str:
        self.outcome_counts[outcome] = self.outcome_counts.get(outcome, 0) + 1
        return outcome

    def find_index(self, column: str, value: int) -> int | None:
        return next(iter(np.flatnonzero(self.examples[column] == np.uint64(value)).tolist()), None)

    def add(self, raw: ndarray, example: ndarray, label: bool) -> str:
        """Take the first verdict on an example."""
        self._append(raw, example, label)
        return self.count_outcome("confirmed" if label else "dismissed")

    def replace(self, index: int, label: bool) -> str:
        if self.labels[index] == label:
            return self.count_outcome("repeated")
        raw, example = self.raw[[index]], self.examples[[index]]
        self._remove(index)
        self._append(raw, example, label)
        return self.count_outcome("replaced")

    def add_early(self, id_hash: int, label: bool) -> str:
        is_repeated = self.early_labels.pop(id_hash, None) == label
        self.early_labels[id_hash] = label
        if len(self.early_labels) > MAX_LABEL_COUNT:
            del self.early_labels[next(iter(self.early_labels))]
        return "unknown" if is_repeated else self.count_outcome("unknown")

    def _append(self, raw: ndarray, example: ndarray, label: bool) -> None:
        same_label = np.flatnonzero(self.labels == label)
        if len(same_label) >= _limit_count(MAX_LABEL_COUNT, raw):
            self._remove(int(same_label[0]))
        self.raw = np.concatenate([self.raw, raw])
        self.examples = np.concatenate([self.examples, example])
        self.labels = np.append(self.labels, label)

    def _remove(self, index: int) -> None:
        self.raw = np.delete(self.raw, index, axis=0)
        self.examples = np.delete(self.examples, index)
        self.labels = np.delete(self.labels, index)
