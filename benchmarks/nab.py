"""The Numenta Anomaly Benchmark's series, and its standard score."""

import json

import numpy as np
import pandas as pd

#: NAB does not score this initial fraction of a series, up to this many rows. A false positive has this cost.
_PROBATION_FRACTION = 0.15
_MAX_PROBATION_ROWS = 750
_FALSE_POSITIVE_COST = 0.11


def _compute_scaled_sigmoid(position):
    """Return NAB's weight at `position`: about 1 at a window's start (-1), 0 at its end (0), and -1 long after it."""
    return -np.tanh(2.5 * position) if position <= 3 else -1.0


def _score_series(flags, windows):
    """Return NAB's raw score for one series, the number of `windows` detected, and the number of false positives."""
    probation_row_count = min(int(_PROBATION_FRACTION * len(flags)), _MAX_PROBATION_ROWS)
    window_scores = {}
    false_positive_scores = []
    for index in probation_row_count + np.flatnonzero(flags[probation_row_count:]):
        window_start, window_end = max((window for window in windows if window[0] <= index), default=(None, None))
        if window_start is None:
            false_positive_scores.append(-_FALSE_POSITIVE_COST)
        elif index <= window_end:
            window_scores.setdefault(
                window_start,
                _compute_scaled_sigmoid((index - window_end - 1) / (window_end - window_start + 1))
                / _compute_scaled_sigmoid(-1),
            )
        else:
            false_positive_scores.append(
                _FALSE_POSITIVE_COST * _compute_scaled_sigmoid((index - window_end) / (window_end - window_start))
            )
    return (
        sum(window_scores.values()) + sum(false_positive_scores) - (len(windows) - len(window_scores)),
        len(window_scores),
        len(false_positive_scores),
    )


def compute_nab_row(flags, windows):
    """Return the table cells for all series: standard score, `windows` detected, and false positives in `flags`."""
    raw_score, detected_count, false_positive_count = np.sum(
        [_score_series(*series) for series in zip(flags, windows, strict=True)], axis=0
    )
    window_count = sum(map(len, windows))
    return (
        round(100 * (raw_score + window_count) / (2 * window_count), 1),
        f"{detected_count:.0f} of {window_count}",
        int(false_positive_count),
    )


def load_nab_series(data_directory):
    """Return NAB's series and, for each, the first and last row index of its anomaly windows."""
    frames = []
    windows = []
    for name, spans in json.loads((data_directory / "nab/windows.json").read_text()).items():
        frames.append(pd.read_csv(data_directory / "nab" / name))
        times = pd.to_datetime(frames[-1]["timestamp"])
        windows.append([tuple(np.flatnonzero(times.between(*span))[[0, -1]]) for span in spans])
    return frames, windows
