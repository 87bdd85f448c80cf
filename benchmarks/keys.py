"""Keyed streams: card fraud with and without labels, meters, interleaved time series, and a million keys."""

import json
import math
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from streamkm_connectors.files.source import FileSource
from streamkm_connectors.files.text_options import TextOptions

from benchmarks.measure import run_command
from benchmarks.nab import compute_nab_row, load_nab_series
from streamkm.monitoring.backtest import BacktestReplay
from streamkm.monitoring.ranking import compute_ranking_metrics
from streamkm.pipeline.checkpoint import Interval
from streamkm.pipeline.factory import ModelFactory
from streamkm.pipeline.reader import Reader
from streamkm.schema.options import SchemaOptions

#: The key, time, label and amount fields of each data set.
CARD_DATASETS = {
    "sparkov": ("cc_num", "trans_date_trans_time", "is_fraud", "amt"),
    "handbook": ("CUSTOMER_ID", "TX_DATETIME", "TX_FRAUD", "TX_AMOUNT"),
}
_LABEL_DELAY = Interval(seconds=14 * 86_400)


def _run_backtest(path, schema_options, delay, label_error_rate):
    rng = np.random.default_rng(0)

    def get_noisy_labels(block):
        return (np.array(block.labels) == "1") ^ (rng.random(len(block.rows)) < label_error_rate)

    backtest = BacktestReplay(ModelFactory(), get_noisy_labels, delay)
    source = FileSource(str(path), {}, TextOptions())
    reader = Reader(source, schema_options)
    while not source.exhausted:
        for block in reader.read(math.inf):
            backtest.process_block(block)
    for block in reader.flush():
        backtest.process_block(block)
    source.close()
    return backtest


def benchmark_card_fraud(data_directory):
    yield "data", "ranked by", "average precision", "frauds that alert", "normal records that alert"
    for name, (key_field, time_field, label_field, amount_field) in CARD_DATASETS.items():
        path = data_directory / "fraud" / f"{name}.parquet"
        frame = pd.read_parquet(path, columns=[label_field, amount_field])
        evaluation_slice = slice(len(frame) // 5, None)
        is_fraud = frame[label_field].to_numpy()[evaluation_slice] > 0
        amount_metrics = compute_ranking_metrics(frame[amount_field].to_numpy()[evaluation_slice], is_fraud)
        yield name, "the amount", f"{amount_metrics['average_precision']:.3f}", "", ""
        scenarios = {
            "streamkm": (None, 0),
            "streamkm, with verdicts a fortnight late": (_LABEL_DELAY, 0),
            "the same, a tenth of them wrong": (_LABEL_DELAY, 0.1),
        }
        for description, (delay, label_error_rate) in scenarios.items():
            backtest = _run_backtest(
                path, SchemaOptions(key=key_field, time=time_field, label=label_field), delay, label_error_rate
            )
            metrics = compute_ranking_metrics(np.concatenate(backtest.scores)[evaluation_slice], is_fraud)
            flags = np.concatenate(backtest.alert_flags)[evaluation_slice]
            alert_rates = f"{flags[is_fraud].mean():.0%}", f"{flags[~is_fraud].mean():.2%}"
            yield name, description, f"{metrics['average_precision']:.3f}", *alert_rates


def _run_detector(frame, *options):
    """Return the output and the incidents of `streamkm run` with `options` on `frame`."""
    with tempfile.TemporaryDirectory() as directory:
        frame.to_parquet(Path(directory, "in.parquet"))
        sinks = "--output", "out.parquet", "--incidents", "incidents.jsonl"
        run_command("run", "in.parquet", *sinks, *options, cwd=directory)
        lines = Path(directory, "incidents.jsonl").read_text().splitlines()
        return pd.read_parquet(Path(directory, "out.parquet")), list(map(json.loads, lines))


def benchmark_meters(_):
    yield "meters", "faults found", "normal records that alert"
    for meter_count in 200, 1000:
        rng = np.random.default_rng(meter_count)
        levels = rng.uniform(100, 500, meter_count)
        meter_ids = rng.integers(meter_count, size=30_000)
        amps = rng.normal(levels[meter_ids], 5)
        fault_indices = rng.choice(
            np.flatnonzero((levels[meter_ids] < 200) & (np.arange(len(meter_ids)) > 10_000)), 30, False
        )
        amps[fault_indices] = 380
        flags = _run_detector(pd.DataFrame({"meter": meter_ids, "amps": amps.round(1)}), "--key", "meter")[0][
            "anomaly"
        ].to_numpy()
        yield f"{meter_count:,}", f"{flags[fault_indices].sum()} of 30", f"{np.delete(flags, fault_indices).mean():.2%}"


def benchmark_interleaved_series(data_directory):
    yield "NAB's series in one stream", "standard score", "windows found", "false flags"
    frames, windows = load_nab_series(data_directory)
    combined = pd.concat(
        [frame.assign(series=f"s{index}", row=range(len(frame))) for index, frame in enumerate(frames)]
    )
    for description, sort_column in ("in time order", "timestamp"), ("in turns", "row"):
        stream = combined.sort_values(sort_column, kind="stable").reset_index(drop=True)
        incidents = _run_detector(stream, "--key", "series", "--time", "timestamp", "--features", "value")[1]
        opened_incidents = [row for row in incidents if row["state"] == "open" and row["kind"] != "silence"]
        flagged_records = stream.iloc[[row["id"] for row in opened_incidents]]
        flagged_indices = [
            flagged_records["row"][flagged_records["series"] == f"s{index}"] for index in range(len(frames))
        ]
        flags = [
            np.isin(np.arange(len(frame)), indices) for frame, indices in zip(frames, flagged_indices, strict=True)
        ]
        yield description, *compute_nab_row(flags, windows)


def benchmark_million_keys(_):
    yield "5 million payments from Parquet", "records a second", "peak memory"
    rng = np.random.default_rng(0)
    card_ids = rng.integers(1_000_000, size=5_000_000)
    features = {name: rng.lognormal(card_ids % 7 / 3, 0.5).round(2) for name in ("amount", "items", "distance")}
    frame = pd.DataFrame({"card": card_ids + 4 * 10**15, "time": 1.7e9 + np.arange(len(card_ids)) / 20, **features})
    with tempfile.TemporaryDirectory() as directory:
        frame.to_parquet(Path(directory, "in.parquet"), row_group_size=100_000)
        for index, (description, option) in enumerate([("no key", "--exclude"), ("a million keys", "--key")]):
            options = option, "card", "--time", "time", "--state", f"state-{index}"
            seconds, peak_mb = run_command("run", "in.parquet", *options, cwd=directory)
            yield description, f"{len(card_ids) / seconds:,.0f}", f"{peak_mb:,} MB"


TABLES = {
    "cards": benchmark_card_fraud,
    "meters": benchmark_meters,
    "interleaved": benchmark_interleaved_series,
    "million": benchmark_million_keys,
}
