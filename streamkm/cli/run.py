"""`streamkm run` and `streamkm cluster`: assembles the source, model, sinks and state, and runs the pipeline."""

import contextlib
import gc
import logging
import math
import signal
import threading
import time
from collections.abc import Iterator
from typing import NoReturn

from streamkm import defaults
from streamkm.anomaly.incidents import text
from streamkm.anomaly.keys.store import KeyStore
from streamkm.checkpoint.directory import CheckpointDirectory
from streamkm.cli.compilation import monitor_compilation
from streamkm.cli.connections import Connections, is_kafka_url, validate_locations
from streamkm.cli.console import show_progress_bar
from streamkm.cli.model_options import build_model_factory, build_schema_options
from streamkm.cli.options import (
    DetectorOptions,
    InputOptions,
    KafkaOptions,
    OutputOptions,
    RuntimeOptions,
    parse_count_or_duration,
)
from streamkm.errors import InputError, SnapshotError, UsageError
from streamkm.monitoring.address import parse_listen_address
from streamkm.monitoring.keys import get_constant_features
from streamkm.pipeline.checkpoint import Checkpointer, Interval, ReplicaCheckpointer, SnapshotCheckpointer
from streamkm.pipeline.job import Job
from streamkm.pipeline.results import build_output_schema
from streamkm.pipeline.runner import Runner
from streamkm.schema.schema import Schema

log = logging.getLogger(__name__)

#: The number of allocations between two garbage collections during a run.
_GC_THRESHOLD = 30_000


def run_pipeline(
    location: str,
    input_options: InputOptions,
    model_options: DetectorOptions,
    output_options: OutputOptions,
    runtime_options: RuntimeOptions,
    kafka_options: KafkaOptions,
    is_alerting: bool = True,
) -> None:
    """Process the source at `location` until it is exhausted or a signal stops the run."""
    if runtime_options.feedback and not is_alerting:
        raise UsageError("--feedback is for `streamkm run`; a clustering job has no alerts")
    validate_locations(location, output_options, runtime_options)
    interval = _parse_snapshot_interval(runtime_options)
    metrics_address = None if runtime_options.metrics is None else parse_listen_address(runtime_options.metrics)
    stop_event = threading.Event()
    directory = CheckpointDirectory(runtime_options.state) if runtime_options.state else None
    with Connections(kafka_options, output_options) as connections, _handle_stop_signals(stop_event):
        job = _open_job(location, directory, runtime_options, connections)
        factory = build_model_factory(job, model_options, input_options, is_alerting=is_alerting)
        schema_options = build_schema_options(job, input_options, factory)
        source = connections.open_source(location, job, input_options, runtime_options)
        table_schema = build_output_schema(is_alerting, output_options.with_record)
        sinks = connections.open_sinks(job, runtime_options, source, table_schema, stop_event.is_set)
        if directory is None:
            checkpointer = Checkpointer(job, source, sinks, interval)
        elif runtime_options.no_learn:
            checkpointer = ReplicaCheckpointer(job, source, sinks, interval, directory)
        else:
            checkpointer = SnapshotCheckpointer(job, source, sinks, interval, directory, runtime_options.exactly_once)
        feedback = connections.open_feedback(job, runtime_options, follow=source.live and not runtime_options.until_end)
        create_model = _reject_schema_change if runtime_options.no_learn else factory.create_model
        runner = Runner(checkpointer, schema_options, create_model, input_options.max_rejects, stop_event, feedback)
        runner.output_schema = table_schema
        if metrics_address:
            from streamkm.monitoring.endpoint import start_metrics_server
            from streamkm.monitoring.metrics import PipelineMetrics

            connections.callback(start_metrics_server(PipelineMetrics(runner), *metrics_address).server_close)
        _run_with_progress(runner)
        if not (job.schema or stop_event.is_set() or is_kafka_url(location)):
            raise InputError(f"there are no records in {'standard input' if location == '-' else location}")


def _reject_schema_change(schema: Schema) -> NoReturn:
    raise UsageError("with --no-learn, the features and the key must be those of the snapshot; omit those options")


def _open_job(
    location: str, directory: CheckpointDirectory | None, options: RuntimeOptions, connections: Connections
) -> Job:
    """Return a new job, a replica of the job in `directory`, or that job itself with the directory locked."""
    if directory is None:
        return Job()
    if options.no_learn:
        learner = directory.load()
        job = Job(schema=learner.schema, name=learner.name, salt=learner.salt)
        job.follow(learner)
        return job
    connections.enter_context(directory)
    if directory.newest is None:
        directory.save(Job())  # persists the job's name, which is its Kafka consumer group
    job = directory.load()
    if options.exactly_once:
        connections.recover_transactions(location, job, directory)
        job = directory.load()
        if directory.loaded != directory.newest:
            raise SnapshotError(
                f"{directory.newest} is damaged, and resuming from an older snapshot would repeat alerts."
                " Run once without --exactly-once to accept that"
            )
    if job.stored_model and job.schema:
        log.info(
            "resuming a model of %s records; features: %s",
            f"{job.stored_model.clusters.record_count:,}",
            ", ".join(job.schema.fields),
        )
    return job


def _run_with_progress(runner: Runner) -> None:
    """Run `runner` to completion with a progress bar, then log a summary of this run."""
    job, source = runner.job, runner.source
    statistics = job.statistics
    start_time = time.monotonic()
    initial_scored, initial_alerts, initial_rejects = statistics.scored, statistics.alerts, statistics.rejects
    initial_incidents = _count_incidents(job)

    def format_status() -> str:
        scored_count = statistics.scored - initial_scored
        alert_count = statistics.alerts - initial_alerts
        reject_count = statistics.rejects - initial_rejects
        if job.schema and job.schema.clustering:
            return f"{scored_count:,} records clustered, {reject_count:,} rejected"
        return f"{scored_count:,} records scored, {alert_count:,} alerts, {reject_count:,} rejected"

    with monitor_compilation(), _reduce_gc_overhead(runner), show_progress_bar() as update_progress:
        if update_progress:
            runner.observers.append(lambda *_: update_progress(source.get_progress(), format_status()))
        runner.run()
    parts = [format_status()]
    if source.skipped_count:
        parts.append(f"{source.skipped_count:,} empty skipped")
    if ignored_count := runner.rejects.ignored_value_count:
        parts.append(f"{ignored_count:,} with an invalid value treated as missing")
    if source.delete_count:
        parts.append(f"{text.pluralize(source.delete_count, 'delete')} skipped")
    if refused_count := sum(sink.refused_count for sink in runner.sinks.values()):
        parts.append(f"{refused_count:,} refused by a webhook")
    view = job.build_view()
    parts.append(f"{len(view.model.ids) if view else 0} clusters")
    detector = job.detector
    if detector is not None:
        parts.append(text.pluralize(_count_incidents(job) - initial_incidents, "incident"))
        if detector.key is not None:
            if constant_features := get_constant_features(detector):
                log.info("not scored, since constant within each key: %s", ", ".join(map(str, constant_features)))
            parts.append(_format_key_count(detector.keys))
        if not detector.is_ready:
            log.warning(
                "the model is not ready: it has learned %d of the %d records of its warm-up",
                detector.population.recent.count,
                detector.population.warm_up_count,
            )
    log.info("%s, in %.1f s", ", ".join(parts), time.monotonic() - start_time)


def _count_incidents(job: Job) -> int:
    return sum(job.detector.incidents.store.opened_counts.values()) if job.detector else 0


def _format_key_count(keys: KeyStore) -> str:
    evicted_count = keys.evicted_count
    eviction_note = f" ({evicted_count:,} evicted for --key-memory)" if evicted_count else ""
    return text.pluralize(keys.table.key_count, "key") + eviction_note


@contextlib.contextmanager
def _reduce_gc_overhead(runner: Runner) -> Iterator[None]:
    """Keep the garbage collector from repeatedly traversing a batch's messages and Numba's long-lived objects."""
    previous_thresholds = gc.get_threshold()
    freeze_after_count = float(runner.job.statistics.scored)

    def freeze_after_first_results(*_: float) -> None:
        nonlocal freeze_after_count
        if runner.job.statistics.scored > freeze_after_count:
            gc.freeze()
            freeze_after_count = math.inf

    runner.observers.append(freeze_after_first_results)
    gc.set_threshold(_GC_THRESHOLD)
    try:
        yield
    finally:
        gc.set_threshold(*previous_thresholds)
        gc.unfreeze()


@contextlib.contextmanager
def _handle_stop_signals(stop_event: threading.Event) -> Iterator[None]:
    """Set `stop_event` on the first SIGINT, SIGTERM or SIGHUP. A later SIGINT or SIGTERM kills the process."""
    signal_numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        signal_numbers.append(signal.SIGHUP)

    def request_stop(*_: object) -> None:
        stop_event.set()
        for number in signal_numbers:  # a closing terminal sends SIGHUP more than once
            signal.signal(number, signal.SIG_IGN if number == signal.SIGHUP else signal.SIG_DFL)

    previous_handlers = [signal.signal(number, request_stop) for number in signal_numbers]
    try:
        yield
    finally:
        for number, handler in zip(signal_numbers, previous_handlers, strict=True):
            signal.signal(number, handler)


def _parse_snapshot_interval(options: RuntimeOptions) -> Interval:
    default_seconds = 1 if options.exactly_once or options.no_learn else defaults.SNAPSHOT_INTERVAL_SECONDS
    value, is_duration = parse_count_or_duration("--snapshot-every", options.snapshot_every or f"{default_seconds}s")
    if options.exactly_once:  # the broker aborts a transaction that stays open for a minute
        if is_duration and value > 30:
            raise UsageError(f"with --exactly-once, --snapshot-every can be at most 30s, not {options.snapshot_every}")
        return Interval(seconds=value) if is_duration else Interval(value, 10)
    return Interval(seconds=value) if is_duration else Interval(value)
