"""A bounded sample of a whole stream, from which the report draws each feature over time."""

from dataclasses import dataclass, field

import numpy as np
from numpy import ndarray

#: The columns of a row: the record's index, event time and score divided by the threshold, then its values.
NUMBER, TIME, STRENGTH, FIRST_VALUE = range(4)
MAX_FEATURE_COUNT = 32
_MAX_NORMAL_ROWS = 4096
_MAX_ALERT_ROWS = 512


@dataclass
class DecimatedHistory:
    features: list[str] = field(default_factory=list)
    normal: ndarray = field(default_factory=lambda: np.empty((0, FIRST_VALUE)))
    """Every `stride`-th record that was not an alert."""
    alerts: ndarray = field(default_factory=lambda: np.empty((0, FIRST_VALUE)))
    """The alerts with the highest ratio of score to threshold."""
    stride: int = 1

    @classmethod
    def for_features(cls, features: list[str]) -> DecimatedHistory:
        empty_rows = np.empty((0, FIRST_VALUE + len(features)))
        return cls(features, empty_rows, empty_rows)

    def add(self, first_index: int, times: ndarray, score_ratios: ndarray, values: ndarray) -> None:
        """Add consecutive records, starting at stream index `first_index`. `times` may be empty."""

        def build_rows(rows: ndarray) -> ndarray:
            timestamps = times[rows] if len(times) else np.full(len(rows), np.nan)
            return np.column_stack([first_index + rows, timestamps, score_ratios[rows], values[rows]])

        rows = np.arange(-first_index % self.stride, len(values), self.stride)
        if len(rows):
            self.normal = np.concatenate([self.normal, build_rows(rows[score_ratios[rows] <= 1])])
        while len(self.normal) > _MAX_NORMAL_ROWS:
            self.stride *= 2
            self.normal = self.normal[self.normal[:, NUMBER] % self.stride == 0]
        min_ratio = self.alerts[-1, STRENGTH] if len(self.alerts) == _MAX_ALERT_ROWS else 1
        if len(rows := np.flatnonzero(score_ratios > min_ratio)):
            alerts = np.concatenate([self.alerts, build_rows(rows)])
            self.alerts = alerts[np.argsort(-alerts[:, STRENGTH], kind="stable")[:_MAX_ALERT_ROWS]]
