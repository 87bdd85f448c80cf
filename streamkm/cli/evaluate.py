"""`streamkm evaluate`: a backtest with the same processor that `run` uses."""

import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow.compute as pc
from numpy import ndarray
from streamkm_connectors.formats.numbers import is_missing

from streamkm.anomaly.incidents.text import format_duration
from streamkm.cli.compilation import monitor_compilation
from streamkm.cli.connections import Connections
from streamkm.cli.console import escape_control_characters, print_table, show_progress_bar
from streamkm.cli.model_options import build_model_factory, build_schema_options
from streamkm.cli.options import (
    DetectorOptions,
    InputOptions,
    KafkaOptions,
    RuntimeOptions,
    parse_count_or_duration,
    parse_list,
)
from streamkm.errors import InputError, UsageError
from streamkm.monitoring.backtest import UNLABELLED, Backtest
from streamkm.pipeline.checkpoint import Interval
from streamkm.pipeline.job import Job
from streamkm.pipeline.reader import Reader
from streamkm.pipeline.rejects import RejectHandler
from streamkm.schema.labels import normalize_label, parse_label
from streamkm.schema.options import SchemaOptions
from streamkm.schema.schema import Block


class LabelParser:
    """Converts the values of the label `field` to 1 for an anomaly, 0 for a normal record, or `UNLABELLED`.

    `positive` or `negative` lists the values of one class, separated by commas. Without either, values are booleans.
    """

    def __init__(self, field: str, positive: str | None = None, negative: str | None = None) -> None:
        if positive and negative:
            raise UsageError("--positive and --negative are mutually exclusive")
        self.field = field
        self._is_listed_positive = bool(positive)
        self._listed_values = {normalize_label(value) for value in parse_list(positive or negative)}

    def _parse_value(self, value: str) -> int:
        if normalize_label(value) in self._listed_values:
            return self._is_listed_positive
        if is_missing(value):
            return UNLABELLED
        is_anomaly = not self._is_listed_positive if self._listed_values else parse_label(value)
        if is_anomaly is None:
            raise InputError(
                f"the label {self.field!r} has the value {value!r:.60}; specify its class with --positive or --negative"
            )
        return is_anomaly

    def parse_block(self, block: Block) -> ndarray:
        """Return the label of each record in `block`."""
        if block.labels is None:
            return np.full(len(block.rows), UNLABELLED, np.int8)
        encoded = pc.dictionary_encode(block.labels.fill_null(""))
        labels_by_code = np.array([self._parse_value(value) for value in encoded.dictionary.to_pylist()], np.int8)
        return labels_by_code[encoded.indices.to_numpy()]

    def validate_classes(self, labels: ndarray) -> None:
        """Raise `InputError` unless `labels` includes both anomalies and normal records."""
        labelled_count = np.count_nonzero(labels != UNLABELLED)
        anomaly_count = np.count_nonzero(labels > 0)
        if not labelled_count:
            raise InputError("there are no records to evaluate")
        if anomaly_count in (0, labelled_count):
            raise InputError(
                f"the label {self.field!r} marks {anomaly_count:,} of {labelled_count:,} records as anomalies;"
                " both classes are required"
            )


def run_backtest(
    location: str,
    label_parser: LabelParser,
    feedback_delay: str | None,
    as_json: bool,
    input_options: InputOptions,
    model_options: DetectorOptions,
    kafka_options: KafkaOptions,
) -> None:
    """Replay the source at `location`, and print the ranking metrics and the statistics at each alert rate."""
    factory = build_model_factory(Job(), model_options, input_options)
    backtest = Backtest(factory, label_parser.parse_block, _parse_delay(feedback_delay))
    schema_options = build_schema_options(Job(), input_options, factory, label_parser.field)
    features = None
    with monitor_compilation():
        for block in _read_blocks(location, input_options, kafka_options, schema_options):
            backtest.process_block(block)
            features = block.schema.features
        label_parser.validate_classes(backtest.labels)
        results = backtest.compute_results()
    if as_json:
        print(json.dumps({**results, "features": features}, indent=2))
    else:
        _print_ranking_metrics(results)
        _print_alert_rate_table(results)


def _parse_delay(text: str | None) -> Interval | None:
    if text is None:
        return None
    value, is_duration = (0, False) if text.strip() == "0" else parse_count_or_duration("--feedback-delay", text)
    return Interval(seconds=value) if is_duration else Interval(value)


def _read_blocks(
    location: str, input_options: InputOptions, kafka_options: KafkaOptions, schema_options: SchemaOptions
) -> Iterator[Block]:
    rejects = RejectHandler(None, input_options.max_rejects)
    with Connections(kafka_options) as connections, show_progress_bar() as update_progress:
        source = connections.open_source(location, Job(), input_options, RuntimeOptions(until_end=True))
        reader = Reader(source, schema_options)
        is_exhausted = False
        while not is_exhausted:
            is_exhausted = source.exhausted
            for block in reader.flush() if is_exhausted else reader.read(math.inf):
                rejects.write_rejects(block.batch, block.errors)
                rejects.check_block(block)
                yield block
            if update_progress:
                update_progress(source.get_progress(), "")
    rejects.check_at_end()


def _format_ranking_metrics(metrics: dict[str, Any]) -> str:
    return f"ROC-AUC {metrics['roc_auc']:.3f}, average precision {metrics['average_precision']:.3f}"


def _print_ranking_metrics(results: dict[str, Any]) -> None:
    print(f"{results['records']:,} labelled records, {results['anomalies']:,} anomalies")
    print(_format_ranking_metrics(results))
    if results["after_first_fifth"]:
        print(f"after the first fifth: {_format_ranking_metrics(results['after_first_fifth'])}")
    if baseline := results["best_field"]:
        line = f"sorting by {baseline['field']} alone, {baseline['order']} first: {_format_ranking_metrics(baseline)}"
        print(escape_control_characters(line))
    print()


def _print_alert_rate_table(results: dict[str, Any]) -> None:
    replays = {replay["alert_rate"]: replay for replay in [*results["rates"], results["live"]]}
    header = ["alert rate", "alerts", "precision", "recall", "of normal records", "cases"]
    rows = []
    for rate, replay in sorted(replays.items()):
        rate_text = f"{100 * rate:g}%" + (" (configured)" if replay is results["live"] else "")
        percentages = f"{replay['precision']:.1%}", f"{replay['recall']:.1%}", f"{replay['false_alert_rate']:.2%}"
        rows.append([rate_text, replay["alerts"], *percentages, replay["cases"]])
        if "keys_caught" in replay:
            delay = None if replay["delay_seconds"] is None else format_duration(replay["delay_seconds"])
            rows[-1] += [f"{replay['keys_caught']:.1%}", delay, replay["missed_first"]]
    if "keys_caught" in results["live"]:
        header += ["keys caught", "delay", "missed first"]
    print_table("", header, rows)
