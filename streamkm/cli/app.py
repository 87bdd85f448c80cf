"""The commands and their arguments. Each command imports its implementation lazily, so that --help is fast."""

import atexit
import dataclasses
import gc
import logging
import os
import sys
from pathlib import Path
from typing import Annotated, Literal, NoReturn

from cyclopts import App, CycloptsError, Parameter

from streamkm.cli.config import apply_config_file
from streamkm.cli.console import configure_logging
from streamkm.cli.options import (
    ClusterOptions,
    CommonOutputOptions,
    DetectorOptions,
    InputOptions,
    KafkaOptions,
    OutputOptions,
    RuntimeOptions,
)
from streamkm.errors import StreamKMError, UsageError

log = logging.getLogger(__name__)

app = App(
    name="streamkm",
    help="Streaming k-means: live clusters, explained alerts and drift metrics from Kafka or files.",
    help_format="plaintext",
    default_parameter=Parameter(negative=(), show_default=False),
    config=apply_config_file,
    result_action="return_value",
)

SourceArgument = Annotated[
    str, Parameter(allow_leading_hyphen=True, help="A path, a glob, - or kafka://host:port/topic.")
]
ConfigOption = Annotated[Path | None, Parameter(help="A TOML file of these options. Flags override it.")]
LogFormatOption = Annotated[Literal["text", "json"], Parameter(help="The format of the log on standard error.")]
JsonOption = Annotated[bool, Parameter(help="Print JSON instead of tables.")]
_DEFAULT_INPUT = InputOptions()
_DEFAULT_DETECTOR = DetectorOptions()
_DEFAULT_CLUSTER = ClusterOptions()
_DEFAULT_COMMON_OUTPUT = CommonOutputOptions()
_DEFAULT_KAFKA = KafkaOptions()
_DEFAULT_OUTPUT = OutputOptions()
_DEFAULT_RUNTIME = RuntimeOptions()
#: The number of allocations between two garbage collections.
_GC_THRESHOLD = 100_000


@app.command
def demo(*, save: Path | None = None) -> None:
    """Detect the incidents in a generated stream of five hosts' metrics.

    Parameters
    ----------
    save
        Write the walk-throughs' generated data to this directory instead.
    """
    from streamkm.cli.demo import run_demo, save_samples

    run_demo() if save is None else save_samples(save)


@app.command
def run(
    source: SourceArgument,
    *,
    input_options: InputOptions = _DEFAULT_INPUT,
    model_options: DetectorOptions = _DEFAULT_DETECTOR,
    output_options: OutputOptions = _DEFAULT_OUTPUT,
    runtime_options: RuntimeOptions = _DEFAULT_RUNTIME,
    kafka_options: KafkaOptions = _DEFAULT_KAFKA,
    config: ConfigOption = None,
    log_format: LogFormatOption = "text",
) -> None:
    """Cluster a stream incrementally, and flag its outliers."""
    from streamkm.cli.run import run_pipeline

    configure_logging(log_format)
    run_pipeline(source, input_options, model_options, output_options, runtime_options, kafka_options)


@app.command
def cluster(
    source: SourceArgument,
    *,
    input_options: InputOptions = _DEFAULT_INPUT,
    model_options: ClusterOptions = _DEFAULT_CLUSTER,
    output_options: CommonOutputOptions = _DEFAULT_COMMON_OUTPUT,
    runtime_options: RuntimeOptions = _DEFAULT_RUNTIME,
    kafka_options: KafkaOptions = _DEFAULT_KAFKA,
    config: ConfigOption = None,
    log_format: LogFormatOption = "text",
) -> None:
    """Cluster a stream incrementally, and write each record's cluster. It learns every record and raises no alerts."""
    from streamkm.cli.run import run_pipeline

    configure_logging(log_format)
    outputs = OutputOptions(
        **vars(dataclasses.replace(output_options, output=output_options.output or "-")), alerts=None
    )
    detector_options = DetectorOptions(**vars(model_options))
    run_pipeline(source, input_options, detector_options, outputs, runtime_options, kafka_options, is_alerting=False)


@app.command
def fields(
    source: SourceArgument,
    *,
    input_options: InputOptions = _DEFAULT_INPUT,
    kafka_options: KafkaOptions = _DEFAULT_KAFKA,
    config: ConfigOption = None,
    log_format: LogFormatOption = "text",
) -> None:
    """Show each field's inferred role, the reason for it and sample values, and print an initial config file."""
    from streamkm.cli.fields import show_fields

    configure_logging(log_format)
    show_fields(source, input_options, kafka_options)


@app.command
def fit(
    source: SourceArgument,
    *,
    state: Annotated[Path, Parameter(help="The state directory to create, or whose model to replace.")],
    input_options: InputOptions = _DEFAULT_INPUT,
    model_options: DetectorOptions = _DEFAULT_DETECTOR,
    kafka_options: KafkaOptions = _DEFAULT_KAFKA,
    config: ConfigOption = None,
    log_format: LogFormatOption = "text",
) -> None:
    """Fit a model to historical data with global k-means, so that `run` needs no warm-up."""
    from streamkm.cli.fit import fit_model

    configure_logging(log_format)
    fit_model(source, state, input_options, model_options, kafka_options)


@app.command
def evaluate(
    source: SourceArgument,
    *,
    label: Annotated[str, Parameter(help="The field with the ground-truth label. It is never a feature.")],
    positive: Annotated[
        str | None, Parameter(help="Comma-separated labels of anomalies, if not 1, true or yes.")
    ] = None,
    negative: Annotated[
        str | None, Parameter(help="Comma-separated labels of normal records; all others are anomalies.")
    ] = None,
    feedback_delay: Annotated[
        str | None,
        Parameter(help="Feed each alert's label back as a verdict after this duration, such as 1d, or record count."),
    ] = None,
    json: JsonOption = False,
    input_options: InputOptions = _DEFAULT_INPUT,
    model_options: DetectorOptions = _DEFAULT_DETECTOR,
    kafka_options: KafkaOptions = _DEFAULT_KAFKA,
    config: ConfigOption = None,
    log_format: LogFormatOption = "text",
) -> None:
    """Backtest on labelled historical data."""
    from streamkm.cli.evaluate import LabelParser, run_backtest

    configure_logging(log_format)
    label_parser = LabelParser(label, positive, negative)
    run_backtest(source, label_parser, feedback_delay, json, input_options, model_options, kafka_options)


@app.command
def inspect(
    directory: Path,
    /,
    *,
    key: Annotated[str | None, Parameter(help="Show the state of this key, such as a card, host or meter.")] = None,
    json: JsonOption = False,
) -> None:
    """Show the incidents, clusters and alert groups in a state directory."""
    from streamkm.cli.inspect import inspect_job, inspect_key

    inspect_job(directory, json) if key is None else inspect_key(directory, key, json)


@app.command
def trust(
    directory: Path,
    group: int,
    /,
    *,
    dry_run: Annotated[bool, Parameter(help="Only show which alerts would be suppressed.")] = False,
    undo: Annotated[bool, Parameter(help="Remove the group's suppression rule.")] = False,
) -> None:
    """Suppress the alerts of a group. A run may be using the state directory."""
    from streamkm.cli.feedback import trust_group

    trust_group(directory, group, dry_run, undo)


@app.command
def mark(directory: Path, alert_id: str, label: str, /) -> None:
    """Label an alert as a real anomaly (true) or a false positive (false). A run may be using the state directory."""
    from streamkm.cli.feedback import mark_alert

    mark_alert(directory, alert_id, label)


@app.command
def report(
    directory: Path,
    /,
    *,
    output: Annotated[Path, Parameter(name=["--output", "-o"], help="The file to write.")] = Path("report.html"),
) -> None:
    """Write a self-contained HTML report on a state directory."""
    from streamkm.cli.inspect import write_report

    write_report(directory, output)


def main(argv: list[str] | None = None) -> None:
    """Run the command in `argv`, or in `sys.argv` if it is None. Log an expected failure on one line, and exit."""
    configure_logging("text")
    if argv is None:  # garbage collection of Numba's objects would add a third to the time of a small run
        gc.set_threshold(_GC_THRESHOLD)
        atexit.register(gc.freeze)
    try:
        app(argv, exit_on_error=False, print_error=False)
    except (CycloptsError, UsageError) as error:
        _exit_with_error(" ".join(str(error).split()), 2)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        _exit_with_error("broken pipe: the reader of the output closed it", 1)
    except OSError as error:
        _exit_with_error(f"{error.filename}: {error.strerror}" if error.filename else str(error), 1)
    except StreamKMError as error:
        _exit_with_error(str(error), 1)
    except KeyboardInterrupt:
        _exit_with_error("interrupted", 1)


def _exit_with_error(message: str, exit_status: int) -> NoReturn:
    log.error("%s", message)
    sys.exit(exit_status)
