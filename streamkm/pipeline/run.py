"""`streamkm.run`: the pipeline as a Python function."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from streamkm_connectors.iterables import FunctionSink, IterableSource, batch_of
from streamkm_connectors.protocols import Sink, Source

from streamkm import defaults
from streamkm.anomaly.detector import CentroidDetector, build_detector, copy_detector_parts
from streamkm.checkpoint.directory import CheckpointDirectory
from streamkm.errors import InputError
from streamkm.pipeline.checkpoint import Checkpointer, Interval, SnapshotCheckpointer
from streamkm.pipeline.factory import ModelFactory
from streamkm.pipeline.job import Job
from streamkm.pipeline.runner import Runner
from streamkm.schema.options import SchemaOptions, format_key_option, validate_schema_options

__all__ = ["batch_of", "run"]

Destination = Sink | Callable[[dict[str, Any]], object] | None


def run(
    source: Iterable[Mapping[str, Any]] | Source,
    detector: CentroidDetector | None = None,
    *,
    alerts: Destination = None,
    incidents: Destination = None,
    output: Destination = None,
    events: Destination = None,
    rejects: Destination = None,
    state: str | os.PathLike[str] | None = None,
    features: Sequence[str] = (),
    exclude: Sequence[str] = (),
    id: str | None = None,
    time: str | None = None,
    key: Hashable | list[Hashable] | None = None,
    timezone: str | None = None,
) -> CentroidDetector:
    """Run the pipeline of the `streamkm run` command until `source` is exhausted.

    Parameters
    ----------
    source
        An iterable of dicts, or a `Source`.
    detector
        The initial detector, which is copied. It is ignored if `state` has a trained one. None means
        `CentroidDetector()`.
    alerts, incidents, output, events, rejects
        The destination of each result stream: a function that is called with each row, or a `Sink`.
    state
        The directory for snapshots. The run resumes from the newest snapshot in it, if there is one.
    features
        The fields to use as features. By default they are inferred from the first records.
    exclude
        The fields to omit from the model and from every result stream except `rejects`.
    id
        The field that identifies a record.
    time
        The field with the event time.
    key
        The field that identifies a record's entity, such as a card or a host, or a list of such fields.
    timezone
        The IANA name of the zone whose local time daily and weekly cycles follow.

    Returns
    -------
    CentroidDetector
        The detector after the last record.

    Raises
    ------
    InputError
        If the parameters are invalid or contradict the snapshot, or if there is neither a record nor a trained model.

    Examples
    --------
    >>> alerts = []
    >>> records = ({"amount": 5000 if i == 900 else 50 + i * 37 % 11} for i in range(1000))
    >>> run(records, alerts=alerts.append).n_records
    1000
    >>> max(alerts, key=lambda alert: alert["score"])["record"]
    {'amount': 5000}
    """
    destinations = {"alerts": alerts, "incidents": incidents, "output": output, "events": events, "rejects": rejects}
    with contextlib.ExitStack() as stack:
        job = Job.from_model(*copy_detector_parts(detector or CentroidDetector()))
        directory = None if state is None else stack.enter_context(CheckpointDirectory(Path(state)))
        if directory is not None and directory.newest:
            stored = directory.load_committed()
            job = stored if stored.schema else dataclasses.replace(stored, model=job.model, schema=job.schema)
        factory = ModelFactory.from_job(job)
        time = time or (None if job.schema or not detector or detector.time is None else str(detector.time))
        key = key or (None if detector is None else detector.key)
        timezone = timezone or (None if detector is None else detector.timezone)
        schema_options = SchemaOptions(
            features,
            exclude,
            factory.categorical,
            id,
            time,
            key=format_key_option(key),
            salt=job.salt,
            timezone=timezone,
        )
        validate_schema_options(schema_options, job.schema)
        factory.validate_time_field(job, time)
        record_source = source if isinstance(source, Source) else IterableSource(source)
        stack.callback(record_source.close)
        record_source.resume(job.sources)
        sinks = {stream: _convert_to_sink(target) for stream, target in destinations.items() if target is not None}
        for stream, sink in sinks.items():
            stack.callback(sink.close)
            sink.resume(job.sinks.get(sink.state_key or stream))
        interval = Interval(seconds=defaults.SNAPSHOT_INTERVAL_SECONDS)
        if directory is None:
            checkpointer = Checkpointer(job, record_source, sinks, interval)
        else:
            checkpointer = SnapshotCheckpointer(job, record_source, sinks, interval, directory)
        Runner(checkpointer, factory.adapt_schema_options(schema_options), factory.create_model).run()
    if job.detector is None or job.schema is None:
        raise InputError("the source has no records")
    return build_detector(job.detector, job.schema)


def _convert_to_sink(destination: Sink | Callable[[dict[str, Any]], object]) -> Sink:
    return destination if isinstance(destination, Sink) else FunctionSink(destination)
