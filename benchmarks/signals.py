"""Labelled time series: SMD, ASD, KPI, NAB and SKAB, with no point adjustment.

Of each set's series, the first, third and so on are the tuning half, and the others the validation half.
"""

import contextlib
import math
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.metrics import average_precision_score
from streamkm_connectors.files.source import FileSource
from streamkm_connectors.files.text_options import TextOptions
from streamkm_connectors.protocols import Sink

import streamkm
from benchmarks.nab import compute_nab_row, load_nab_series
from streamkm.anomaly.config import PARAMETERS, Tail

METRIC_SETS = "smd", "asd", "kpi"
TUNING, VALIDATION = slice(0, None, 2), slice(1, None, 2)
#: SKAB's own protocol trains on this many rows of each run.
_SKAB_TRAINING_ROW_COUNT = 400
#: Labelled runs at most this many rows apart are one event.
_EVENT_MERGE_GAP = 10
#: An incident matches an event if it opens from this many rows before the event to this many after it.
_LEAD_ROW_COUNT, _LAG_ROW_COUNT = 5, 15
#: A peer's threshold is one of these quantiles of its scores, and it opens an incident after one of these quiet spans.
_THRESHOLD_QUANTILES = 1 - np.geomspace(0.05, 1e-4, 20)
_QUIET_ROW_COUNTS = 20, 150

_DISABLED_TAIL = Tail(0.02, 100, 100)
#: For each mechanism, the parameters that disable it.
ABLATIONS = {
    "level": {"series.level_weight": 0.0},
    "residual": {"series.residual_weight": 0.0},
    "volatility": {"series.volatility_weight": 0.0},
    "slow level of independent features": {"series.slow_level_weight": 0.0},
    "trend discount": {"series.trend_discount": 0.0},
    "seasonal profiles": {"series.seasonal_gain": 0.0},
    "recovery of a seasonal forecast": {"series.recovery_share": 0.0},
    "correlation term": {"series.correlation_tail": _DISABLED_TAIL},
    "novelty term": {"series.novelty_tail": _DISABLED_TAIL},
    "hourly term": {"series.hourly_tail": _DISABLED_TAIL},
    "reseeding": {"series.reseed_share": 0.0},
    "Huber clipping": {"series.huber_limit": math.inf},
    "censoring": {"scoring.censored_share": 1e9},
    "change-point test": {"change.limit": 1e9},
    "rebaseline": {"change.rebaseline_seconds": math.inf, "change.series_rebaseline_count": math.inf},
}


class Series(NamedTuple):
    frame: pd.DataFrame
    """The column `time`, and the features."""
    labels: np.ndarray | list
    """A flag for each row or, for NAB, the windows."""
    first_row: int


class Result(NamedTuple):
    scores: np.ndarray
    is_alert: np.ndarray
    opening_rows: np.ndarray


def load_data_sets(data_directory, half):
    """Return the series in one `half` of each data set."""
    data_sets = {}
    for name in METRIC_SETS:
        data_sets[name] = [
            Series(frame.filter(regex=r"^(time|m\d+)$"), frame["label"].to_numpy(bool), frame["is_scored"].argmax())
            for _, frame in pd.read_parquet(data_directory / f"metrics/{name}.parquet").groupby("series")
        ]
    frames, windows = load_nab_series(data_directory)
    data_sets["nab"] = [
        Series(frame.rename(columns={"timestamp": "time"}), spans, 0)
        for frame, spans in zip(frames, windows, strict=True)
    ]
    paths = sorted((data_directory / "drift/skab-valve1").glob("*.csv"), key=lambda path: int(path.stem))
    runs = [pd.read_csv(path, sep=";").rename(columns={"datetime": "time"}) for path in paths]
    data_sets["skab"] = [
        Series(run.drop(columns=["anomaly", "changepoint"]), run["anomaly"].to_numpy() > 0, _SKAB_TRAINING_ROW_COUNT)
        for run in runs
    ]
    return {name: series[half] for name, series in data_sets.items()}


class _TableSink(Sink):
    def __init__(self):
        self.tables = []

    def write(self, rows):
        self.tables.append(rows)

    def flush(self):
        return None

    def get_column(self, name):
        return np.concatenate([table[name].to_numpy() for table in self.tables])


def _run_streamkm(series):
    """Run the pipeline of `streamkm run FILE --time time`."""
    output, incidents = _TableSink(), []
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "in.parquet")
        series.frame.to_parquet(path, index=False)
        streamkm.run(FileSource(str(path), {}, TextOptions()), time="time", output=output, incidents=incidents.append)
    opening_rows = np.array([row["id"] for row in incidents if row["state"] == "open"], int)
    return Result(output.get_column("score"), output.get_column("anomaly"), opening_rows)


def _match_incidents(series, opening_rows):
    """Return the numbers of events that are found, of events, of incidents that match one, and of incidents."""
    rows = np.flatnonzero(series.labels)
    breaks = np.flatnonzero(np.diff(rows) > _EVENT_MERGE_GAP + 1)
    starts, ends = rows[np.append(0, breaks + 1)], rows[np.append(breaks, -1)]
    is_scored = starts >= series.first_row
    openings = opening_rows[opening_rows >= series.first_row, None]
    matches = (openings >= starts[is_scored] - _LEAD_ROW_COUNT) & (openings <= ends[is_scored] + _LAG_ROW_COUNT)
    return matches.any(axis=0).sum(), is_scored.sum(), matches.any(axis=1).sum(), len(openings)


def _compute_incident_metrics(data_set, results):
    """Return the pooled F1 and recall of the incidents."""
    counts = np.sum([_match_incidents(s, r.opening_rows) for s, r in zip(data_set, results, strict=True)], axis=0)
    recall, precision = counts[::2] / np.maximum(counts[1::2], 1)
    return 2 * recall * precision / max(recall + precision, 1e-9), recall


def _compute_mean_precision(data_set, all_scores):
    pairs = zip(data_set, all_scores, strict=True)
    return np.mean([average_precision_score(s.labels[s.first_row :], scores[s.first_row :]) for s, scores in pairs])


def _compute_false_alert_rate(data_set, results):
    pairs = zip(data_set, results, strict=True)
    return np.concatenate([r.is_alert[s.first_row :][~s.labels[s.first_row :]] for s, r in pairs]).mean()


def _compute_nab_score(data_set, results):
    flags = [np.isin(np.arange(len(result.scores)), result.opening_rows) for result in results]
    return compute_nab_row(flags, [series.labels for series in data_set])[0]


def _format_row(precisions, f1_scores, false_alert_rate, nab_score, skab_cells):
    by_set = " / ".join(f"{precisions[name]:.2f}" for name in METRIC_SETS)
    mean_precision = np.mean([precisions[name] for name in METRIC_SETS])
    cells = f"{mean_precision:.3f}", by_set, f"{np.mean(f1_scores):.3f}", false_alert_rate, nab_score
    return *cells, f"{precisions['skab']:.3f}", *skab_cells


def _evaluate_streamkm(data_sets):
    results = {name: list(map(_run_streamkm, data_set)) for name, data_set in data_sets.items()}
    pairs = {name: (data_sets[name], results[name]) for name in data_sets}
    precisions = {
        name: _compute_mean_precision(data_sets[name], [result.scores for result in results[name]])
        for name in (*METRIC_SETS, "skab")
    }
    return _format_row(
        precisions,
        [_compute_incident_metrics(*pairs[name])[0] for name in METRIC_SETS],
        f"{max(_compute_false_alert_rate(*pairs[name]) for name in METRIC_SETS):.2%}",
        _compute_nab_score(*pairs["nab"]),
        (f"{_compute_incident_metrics(*pairs['skab'])[1]:.0%}", f"{_compute_false_alert_rate(*pairs['skab']):.1%}"),
    )


def _iterate_results(score_sets):
    """Yield the results of all series for each setting of a peer, threshold and quiet span."""
    for all_scores in score_sets:
        for threshold in np.quantile(np.concatenate(all_scores), _THRESHOLD_QUANTILES):
            alert_rows = [np.flatnonzero(scores > threshold) for scores in all_scores]
            for quiet_count in _QUIET_ROW_COUNTS:
                yield [
                    Result(scores, scores > threshold, rows[np.diff(rows, prepend=-np.inf) > quiet_count])
                    for scores, rows in zip(all_scores, alert_rows, strict=True)
                ]


def _evaluate_peer(scorers, data_sets):
    """Give a peer, for each data set and figure, the best of its settings and thresholds."""
    precisions, f1_scores = {}, []
    for name, data_set in data_sets.items():
        matrices = [series.frame.drop(columns="time").to_numpy(float) for series in data_set]
        score_sets = [list(map(scorer, matrices)) for scorer in scorers]
        if name == "nab":
            nab_score = max(_compute_nab_score(data_set, results) for results in _iterate_results(score_sets))
        else:
            precisions[name] = max(_compute_mean_precision(data_set, all_scores) for all_scores in score_sets)
        if name in METRIC_SETS:
            f1_scores.append(max(_compute_incident_metrics(data_set, each)[0] for each in _iterate_results(score_sets)))
    return _format_row(precisions, f1_scores, "", nab_score, ("", ""))


@contextlib.contextmanager
def _override_parameters(values):
    with contextlib.ExitStack() as stack:
        for path, value in values.items():
            group_name, name = path.split(".")
            group = getattr(PARAMETERS, group_name)
            stack.callback(object.__setattr__, group, name, getattr(group, name))
            object.__setattr__(group, name, value)
        yield


_COLUMNS = "AP", "SMD / ASD / KPI", "incident F1", "false alerts", "NAB", "SKAB AP", "SKAB faults", "SKAB false alerts"


def benchmark_halves(data_directory):
    yield "half", *_COLUMNS
    for name, half in ("tuning", TUNING), ("validation", VALIDATION):
        yield name, *_evaluate_streamkm(load_data_sets(data_directory, half))


def benchmark_peers(data_directory):
    from benchmarks.series_peers import PEERS

    yield "peer", *_COLUMNS[:3], *_COLUMNS[4:6]
    data_sets = load_data_sets(data_directory, VALIDATION)
    for name, scorers in PEERS.items():
        yield name, *filter(str, _evaluate_peer(scorers, data_sets))


def benchmark_ablations(data_directory):
    yield "without", *_COLUMNS
    data_sets = load_data_sets(data_directory, TUNING)
    for name, values in ABLATIONS.items():
        with _override_parameters(values):
            yield name, *_evaluate_streamkm(data_sets)


TABLES = {"halves": benchmark_halves, "peers": benchmark_peers, "ablations": benchmark_ablations}
