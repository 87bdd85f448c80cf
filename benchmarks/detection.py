"""Ranking quality on labelled anomalies, and drift detection."""

import numpy as np
import pandas as pd
from river import anomaly, drift, preprocessing
from sklearn.ensemble import IsolationForest
from sklearn.metrics import average_precision_score, roc_auc_score

from benchmarks.measure import convert_to_dicts
from streamkm import CentroidDetector

_WARM_UP_ROW_COUNT = 1000
DETECTOR_NAMES = "streamkm", "HalfSpaceTrees", "LODA", "IsolationForest"


def _score_prequentially(model, rows):
    scores = []
    for x in convert_to_dicts(rows):
        scores.append(model.score_one(x))
        model.learn_one(x)
    return np.array(scores)


def _evaluate_detectors(rows, is_anomaly):
    """Return the ROC AUC and the average precision of each of `DETECTOR_NAMES` on `rows`, after the warm-up."""
    scores = [
        _score_prequentially(CentroidDetector(), rows),
        _score_prequentially(preprocessing.MinMaxScaler() | anomaly.HalfSpaceTrees(50, window_size=1000, seed=0), rows),
        _score_prequentially(preprocessing.StandardScaler() | anomaly.LODA(seed=0), rows),
        -IsolationForest(random_state=0).fit(rows).score_samples(rows),
    ]
    return np.array(
        [
            [
                metric(is_anomaly[_WARM_UP_ROW_COUNT:], detector_scores[_WARM_UP_ROW_COUNT:])
                for metric in (roc_auc_score, average_precision_score)
            ]
            for detector_scores in scores
        ]
    )


def _format_metrics(metrics):
    return [f"{roc_auc:.3f} / {average_precision:.3f}" for roc_auc, average_precision in metrics]


def benchmark_ranking(data_directory):
    yield "set", *DETECTOR_NAMES
    metrics_by_dataset = []
    for path in sorted((data_directory / "anomaly").glob("*.npz")):
        arrays = np.load(path)
        order = np.random.default_rng(0).permutation(len(arrays["y"]))[:20_000]
        metrics_by_dataset.append(_evaluate_detectors(arrays["X"][order].astype(float), arrays["y"][order]))
        yield path.stem.partition("_")[2], *_format_metrics(metrics_by_dataset[-1])
    yield "**mean**", *_format_metrics(np.mean(metrics_by_dataset, axis=0))


def _generate_segments(k, d, shares=None):
    """Return rows from `k` Gaussians in `d` dimensions, and a mask of the 1% that are anomalies."""
    rng = np.random.default_rng(k)
    rows = rng.normal(0, 10, (k, d))[rng.choice(k, 8000, p=shares)]
    noise, is_anomaly = rng.normal(size=(8000, d)), rng.random(8000) < 0.01
    noise[is_anomaly] *= ((d**0.5 + rng.uniform(4, 8, is_anomaly.sum())) / np.linalg.norm(noise[is_anomaly], axis=1))[
        :, None
    ]
    return rows + noise, is_anomaly


def benchmark_other_streams(data_directory):
    yield "stream", *DETECTOR_NAMES
    for k, d in (6, 8), (15, 20), (30, 10):
        yield f"{k} equal segments, {d} features", *_format_metrics(_evaluate_detectors(*_generate_segments(k, d)))
    yield (
        "6 segments of 3% to 37%, 8 features",
        *_format_metrics(_evaluate_detectors(*_generate_segments(6, 8, [0.03, 0.05, 0.1, 0.2, 0.25, 0.37]))),
    )
    cards = pd.read_csv(data_directory / "fraud/ulb_head_6942.csv")
    yield (
        "ULB cards, in time order",
        *_format_metrics(
            _evaluate_detectors(cards.drop(columns=["Time", "Class"]).to_numpy(), cards["Class"].to_numpy())
        ),
    )
    kdd = pd.read_csv(data_directory / "fraud/kddcup.data_10_percent.gz", header=None, nrows=30_000)
    rows = kdd.select_dtypes("number").to_numpy(float)
    is_attack = (kdd[41] != "normal.").to_numpy()
    yield "KDD 1999, first 30,000 in time order", *_format_metrics(_evaluate_detectors(rows, is_attack))


def _detect_drift(rows):
    """Return the positions in `rows` at which streamkm detects drift, and those at which ADWIN does in any feature."""
    detector, adwin_indices = CentroidDetector(), []
    detector.learn_many(rows)
    for column in rows.T.tolist():
        adwin = drift.ADWIN()
        for index, value in enumerate(column):
            adwin.update(value)
            adwin_indices += [index] * adwin.drift_detected
    return [event["records"] for event in detector.events if event["type"] == "drift"], sorted(adwin_indices)


def benchmark_drift(data_directory):
    yield "stream", "streamkm", "ADWIN on each feature"
    rng, initial_shares = np.random.default_rng(0), [0.2] * 5 + [0]
    centers = rng.normal(0, 6, (6, 8))
    yield (
        "1M stationary records: false events",
        *map(len, _detect_drift(centers[rng.choice(6, 10**6, p=initial_shares)] + rng.normal(size=(10**6, 8)))),
    )
    changes = {
        "a 20% cluster moves by one deviation": initial_shares,
        "its share goes to 35%": [0.35] + [0.1625] * 4 + [0],
        "a new cluster takes 10%": [0.18] * 5 + [0.1],
    }
    for name, shares in changes.items():
        delays = []
        for change_index in range(20_000, 21_000, 100):
            labels = np.append(rng.choice(6, change_index, p=initial_shares), rng.choice(6, 6000, p=shares))
            rows = centers[labels] + rng.normal(size=(len(labels), 8))
            rows[change_index:] += (labels[change_index:, None] == 0) * (shares is initial_shares) / 8**0.5
            delays.append(
                [
                    min((index - change_index for index in drift_indices if index > change_index), default=np.inf)
                    for drift_indices in _detect_drift(rows)
                ]
            )
        yield (
            f"{name}: median and worst delay of 10",
            *(
                f"{np.median(detector_delays):.0f}, {max(detector_delays):.0f}".replace("inf", "missed")
                for detector_delays in zip(*delays, strict=True)
            ),
        )
    paths = sorted((data_directory / "drift/skab-valve1").glob("*.csv"), key=lambda path: int(path.stem))
    skab = pd.concat(pd.read_csv(path, sep=";") for path in paths).drop(columns=["datetime", "anomaly", "changepoint"])
    for name, frame in (
        ("SKAB valve1", skab),
        ("weather", pd.read_csv(data_directory / "drift/weather.csv").drop(columns="target")),
    ):
        yield f"{name}, {len(frame):,} records: events", *map(len, _detect_drift(frame.to_numpy()))


TABLES = {"ranking": benchmark_ranking, "other_streams": benchmark_other_streams, "drifts": benchmark_drift}
