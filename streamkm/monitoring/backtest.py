"""Replays labelled history once per alert rate, and computes the statistics of each replay."""

import dataclasses
import math
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray

from streamkm.anomaly.model import AnomalyModel
from streamkm.anomaly.scores import ScoreBatch
from streamkm.errors import UsageError
from streamkm.monitoring.ranking import compute_ranking_metrics
from streamkm.pipeline.checkpoint import Interval
from streamkm.pipeline.factory import ModelFactory
from streamkm.pipeline.processor import Processor, ScoredBlock
from streamkm.pipeline.runner import replay_records
from streamkm.schema.keys import hash_keys
from streamkm.schema.schema import Block

ALERT_RATES = (0.001, 0.005, 0.01, 0.02, 0.05)
#: The label value of a record that has no label.
UNLABELLED = -1
#: Due verdicts are applied once per this many records, so a verdict may be later than its delay but never earlier.
_VERDICT_INTERVAL = 1024
#: The single-feature baseline is evaluated on at most this many values, from evenly spaced records.
_MAX_BASELINE_VALUES = 20_000_000

#: Returns 1, 0 or `UNLABELLED` for each record of a block.
LabelGetter = Callable[[Block], ndarray]


class BacktestReplay:
    """One replay at one alert rate. With a `delay`, each alert's label is fed back as a verdict after that delay."""

    def __init__(self, factory: ModelFactory, get_labels: LabelGetter, delay: Interval | None) -> None:
        self.factory = factory
        self.scores: list[ndarray] = []
        self.alert_flags: list[ndarray] = []
        self.verdict_count = 0
        self._get_labels = get_labels
        self._delay = delay
        self._pipeline: AnomalyModel | None = None
        self._processor = Processor()
        self._record_count = 0
        self._event_time = -math.inf
        #: For each verdict: the record count and the event time at which it is due, its alert id and its label.
        self._pending_verdicts: deque[tuple[float, float, str, bool]] = deque()

    @property
    def incident_count(self) -> int:
        return sum(self._pipeline.incidents.store.opened_counts.values()) if self._pipeline else 0

    def process_block(self, block: Block) -> None:
        """Score and learn the records of `block`."""
        if self._pipeline is None or block.replay_records is not None:
            self._pipeline = replay_records(self.factory.create_detector(block.schema), block)
            self._processor = Processor()
            self._pending_verdicts.clear()
        chunk_size = _VERDICT_INTERVAL if self._delay else max(1, len(block.rows))
        for start in range(0, len(block.rows), chunk_size):
            rows = slice(start, start + chunk_size)
            labels = None if block.labels is None else block.labels[rows]
            chunk = dataclasses.replace(block, rows=block.rows[rows], records=block.records[rows], labels=labels)
            self._apply_due_verdicts(self._pipeline)
            self._collect_scores(self._pipeline, self._processor.process(self._pipeline, chunk))

    def finish(self) -> None:
        """Score the pending records, and open the pending incidents."""
        if self._pipeline is not None:
            self._collect_scores(self._pipeline, self._processor.flush(self._pipeline))
            self._pipeline.incidents.announce_pending()

    def _apply_due_verdicts(self, pipeline: AnomalyModel) -> None:
        pending = self._pending_verdicts
        while pending and (pending[0][0] <= self._record_count or pending[0][1] <= self._event_time):
            pipeline.feedback.label_alert(*pending.popleft()[2:])
            self.verdict_count += 1

    def _collect_scores(self, pipeline: AnomalyModel, scored_blocks: list[ScoredBlock]) -> None:
        pipeline.incidents.store.drain_updates()  # a backtest discards the incident updates
        for block, scores in scored_blocks:
            assert isinstance(scores, ScoreBatch)
            self.scores.append(scores.scores.copy())
            self.alert_flags.append(scores.anomalies)
            if self._delay is not None:
                numbers = np.zeros(len(scores), np.int64)
                numbers[scores.anomalies] = [alert.sequence_number for alert in scores.alerts[scores.anomalies]]
                self._schedule_verdicts(pipeline, block, numbers, self._delay)
            self._record_count += len(scores)

    def _schedule_verdicts(
        self, pipeline: AnomalyModel, block: Block, sequence_numbers: ndarray, delay: Interval
    ) -> None:
        times = block.records.times if len(block.records.times) else np.full(len(sequence_numbers), np.nan)
        times = np.fmax.accumulate(np.append(self._event_time, times))[1:]
        self._event_time = times[-1]
        labels = self._get_labels(block)
        rows = np.flatnonzero((sequence_numbers > 0) & (labels != UNLABELLED))
        alert_ids = list(map(str, sequence_numbers[rows].tolist()))
        pipeline.feedback.set_alert_ids(sequence_numbers[rows], alert_ids)
        due_counts = self._record_count + rows + delay.records
        due_times = np.nan_to_num(times[rows], neginf=0.0) + delay.seconds
        self._pending_verdicts.extend(zip(due_counts, due_times, alert_ids, (labels[rows] > 0).tolist(), strict=True))


class Backtest:
    """Replays the same blocks at each of `ALERT_RATES`, and at the alert rate of `factory`."""

    def __init__(self, factory: ModelFactory, get_labels: LabelGetter, delay: Interval | None) -> None:
        policies = (
            dataclasses.replace(factory.policy, alert_rate=rate) for rate in {*ALERT_RATES, factory.policy.alert_rate}
        )
        self._replays = {
            policy.alert_rate: BacktestReplay(dataclasses.replace(factory, policy=policy), get_labels, delay)
            for policy in policies
        }
        self._configured_replay = self._replays[factory.policy.alert_rate]
        self._get_labels = get_labels
        self._needs_event_time = delay is not None and delay.seconds < math.inf
        self._labels: list[ndarray] = []
        self._key_hashes: list[ndarray] = []
        self._times: list[ndarray] = []
        self._baseline = _SingleFeatureBaseline()

    def process_block(self, block: Block) -> None:
        records = block.records
        if self._needs_event_time and not block.schema.time:
            raise UsageError("--feedback-delay is in event time, so it needs --time FIELD")
        self._labels.append(self._get_labels(block))
        self._baseline.add_block(block, self._labels[-1])
        if block.schema.key:
            key_hashes = np.zeros(len(records), np.uint64) if records.keys is None else hash_keys(records.keys)
            self._key_hashes.append(key_hashes)
            self._times.append(records.times if len(records.times) else np.full(len(records), np.nan))
        for replay in self._replays.values():
            replay.process_block(block)

    @property
    def labels(self) -> ndarray:
        return np.concatenate([np.empty(0, np.int8), *self._labels])

    def compute_results(self) -> dict[str, Any]:
        """Finish the replays, and return their statistics. The labels must include both classes."""
        for replay in self._replays.values():
            replay.finish()
        labels = self.labels
        is_labelled = labels != UNLABELLED
        is_late = is_labelled & (np.arange(len(labels)) >= len(labels) // 5)
        scores = np.concatenate(self._configured_replay.scores)
        late_metrics = (
            compute_ranking_metrics(scores[is_late], labels[is_late] > 0) if np.ptp(labels[is_late]) else None
        )
        return {
            "records": int(is_labelled.sum()),
            "anomalies": int((labels > 0).sum()),
            **compute_ranking_metrics(scores[is_labelled], labels[is_labelled] > 0),
            "after_first_fifth": late_metrics,
            "best_field": self._baseline.find_best_feature(),
            "rates": [self._summarize_replay(self._replays[rate], labels) for rate in ALERT_RATES],
            "live": self._summarize_replay(self._configured_replay, labels),
        }

    def _summarize_replay(self, replay: BacktestReplay, labels: ndarray) -> dict[str, Any]:
        is_alert = np.concatenate(replay.alert_flags)
        alert_count = int((is_alert & (labels != UNLABELLED)).sum())
        is_true_positive = is_alert & (labels > 0)
        summary = {
            "alert_rate": replay.factory.policy.alert_rate,
            "alerts": alert_count,
            "true_alerts": int(is_true_positive.sum()),
            "precision": float(is_true_positive.sum() / max(alert_count, 1)),
            "recall": float(is_true_positive.sum() / (labels > 0).sum()),
            "false_alert_rate": float(is_alert[labels == 0].mean()),
            "cases": replay.incident_count,
            "verdicts": replay.verdict_count,
        }
        if self._key_hashes:
            key_hashes, times = np.concatenate(self._key_hashes), np.concatenate(self._times)
            summary |= _compute_key_metrics(key_hashes, times, labels > 0, is_true_positive)
        return summary


def _compute_key_metrics(
    key_hashes: ndarray, times: ndarray, is_anomaly: ndarray, is_true_positive: ndarray
) -> dict[str, Any]:
    """Return the recall over the keys with anomalies, and the median delay from first anomaly to first true alert."""
    rows = np.flatnonzero(is_anomaly & (key_hashes > 0))
    rows = rows[np.argsort(key_hashes[rows], kind="stable")]
    anomalous_keys, key_starts = np.unique(key_hashes[rows], return_index=True)
    alert_indices = np.flatnonzero(is_true_positive[rows])
    detected_keys, first_indices = np.unique(key_hashes[rows[alert_indices]], return_index=True)
    first_alerts = alert_indices[first_indices]
    first_anomalies = key_starts[anomalous_keys.searchsorted(detected_keys)]
    delays = times[rows[first_alerts]] - times[rows[first_anomalies]]
    return {
        "keys_struck": len(anomalous_keys),
        "keys_caught": len(detected_keys) / max(1, len(anomalous_keys)),
        "delay_seconds": float(np.nanmedian(delays)) if np.isfinite(delays).any() else None,
        "missed_first": float(np.median(first_alerts - first_anomalies)) if len(detected_keys) else None,
    }


class _SingleFeatureBaseline:
    """Keeps the numeric features of evenly spaced records, to evaluate ranking by each feature alone."""

    def __init__(self) -> None:
        self._feature_names: list[str] = []
        self._chunks: list[ndarray] = []
        self._stride = 1

    def add_block(self, block: Block, labels: ndarray) -> None:
        if block.schema.numeric != self._feature_names:
            self._feature_names = block.schema.numeric
            self._chunks = []
        values = block.records.raw[:, len(block.schema.categorical) :]
        self._chunks.append(np.column_stack([labels, values])[labels != UNLABELLED][:: self._stride].copy())
        if sum(chunk.size for chunk in self._chunks) > _MAX_BASELINE_VALUES:
            self._chunks = [np.concatenate(self._chunks)[::2].copy()]
            self._stride *= 2

    def find_best_feature(self) -> dict[str, Any] | None:
        """Return the feature and sort order with the highest average precision, or None without both classes."""
        labels, *columns = np.concatenate(self._chunks).T
        if not (len(labels) and np.ptp(labels)):
            return None
        candidates: list[dict[str, Any]] = [
            {
                "field": name,
                "order": order,
                **compute_ranking_metrics(np.nan_to_num(sign * values, nan=-1e300), labels > 0),
            }
            for name, values in zip(self._feature_names, columns, strict=True)
            for order, sign in (("highest", 1), ("lowest", -1))
        ]
        return max(candidates, key=lambda candidate: candidate["average_precision"], default=None)
