"""Validates and opens the sources and sinks that the options name. A location is a path, a glob, `-` or a URL."""

import contextlib
import dataclasses
import logging
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
from streamkm_connectors.files.discovery import find_matching_paths
from streamkm_connectors.files.outputs import open_file_sink
from streamkm_connectors.files.sink import ResumeOptions
from streamkm_connectors.files.source import open_file_source
from streamkm_connectors.files.text_options import TextOptions
from streamkm_connectors.kafka.settings import parse_url, read_settings
from streamkm_connectors.protocols import Sink, Source
from streamkm_connectors.web import is_http_url
from streamkm_connectors.webhook import WebhookSink, decode_undelivered_rows

from streamkm.checkpoint.directory import CheckpointDirectory
from streamkm.cli.options import InputOptions, KafkaOptions, OutputOptions, RuntimeOptions
from streamkm.errors import UsageError
from streamkm.pipeline.feedback import FeedbackReader
from streamkm.pipeline.job import Job
from streamkm.pipeline.results import RESULT_SCHEMAS, write_to_sink

if TYPE_CHECKING:
    from streamkm_connectors.kafka.cluster import KafkaCluster

log = logging.getLogger(__name__)

#: Matches the first segment of a URL whose scheme is missing or malformed.
_URL_PREFIX_PATTERN = re.compile(r"(?i)(https?|kafka)\W*|localhost|.*:\d+|([\w-]+\.)+[a-z]{2,}|\d+(\.\d+){3}")


def is_kafka_url(location: str | None) -> bool:
    return bool(location and location.startswith("kafka://"))


def _is_webhook_url(location: str) -> bool:
    return location.lower().startswith(("http://", "https://"))


def _validate_url(role: str, location: str) -> None:
    """Raise `UsageError` for a malformed or unsupported URL. No message quotes `location`, which may have a token."""
    first_segment, slash, _ = location.partition("/")
    if _is_webhook_url(location) and role not in ("alerts", "incidents", "events"):
        raise UsageError(f"the {role} cannot be a {location.partition('://')[0]}:// URL")
    if not (is_kafka_url(location) or is_http_url(location)) and (
        "://" in location
        or (slash and _URL_PREFIX_PATTERN.fullmatch(first_segment.strip()) and not Path(first_segment).is_dir())
    ):
        raise UsageError(
            f"the {role} location is neither a path nor a URL like https://host/path or kafka://host:port/topic."
            " For a file in a new directory whose name resembles a host, prefix the path with ./"
        )


def _get_destinations(options: OutputOptions) -> dict[str, str]:
    """Return the location of each result stream that `options` enables."""
    return {stream: location for stream in RESULT_SCHEMAS if (location := getattr(options, stream)) is not None}


def validate_locations(source_location: str, output_options: OutputOptions, runtime_options: RuntimeOptions) -> None:
    """Raise `UsageError` if the locations and options are incompatible. It opens no source or sink."""
    destinations = _get_destinations(output_options)
    feedback_location = runtime_options.feedback
    if is_kafka_url(source_location) and runtime_options.follow:
        raise UsageError("--follow applies only to files; a topic is followed unless --until-end is given")
    if runtime_options.no_learn and not runtime_options.state:
        raise UsageError("--no-learn needs the --state of a model to score with")
    if feedback_location and (runtime_options.no_learn or feedback_location == "-"):
        raise UsageError("--feedback must be a file or a topic, and cannot be combined with --no-learn")
    for role, location in {"source": source_location, "feedback": feedback_location or "", **destinations}.items():
        _validate_url(role, location)
    if runtime_options.exactly_once:
        _validate_exactly_once(source_location, destinations, runtime_options)
    _validate_no_overwrite(source_location, feedback_location, destinations)


def _validate_exactly_once(source_location: str, destinations: dict[str, str], options: RuntimeOptions) -> None:
    if not (is_kafka_url(source_location) and options.state) or options.no_learn:
        raise UsageError("--exactly-once needs a Kafka source and --state, and cannot be combined with --no-learn")
    for stream in ("alerts", "incidents"):
        if destinations.get(stream) == "-" or _is_webhook_url(destinations.get(stream, "")):
            raise UsageError(
                f"--exactly-once needs --{stream} to be a topic or a file; no other destination can be rolled back"
            )
    if any(is_kafka_url(url) and parse_url(url)[0] != parse_url(source_location)[0] for url in destinations.values()):
        raise UsageError("--exactly-once needs every Kafka URL to name the same servers")


def _validate_no_overwrite(source_location: str, feedback_location: str | None, destinations: dict[str, str]) -> None:
    """Raise `UsageError` if one of `destinations` is an input, or is the same file as another destination."""
    owners: dict[object, str] = {}
    for owner, input_location in ("the feedback", feedback_location), ("the source", source_location):
        if input_location and is_kafka_url(input_location):
            servers, topics = parse_url(input_location)
            owners |= {(servers, topic): owner for topic in topics}
        elif input_location:
            owners |= dict.fromkeys(map(_get_file_identity, find_matching_paths(input_location, required=False)), owner)
    is_file_source = not is_kafka_url(source_location) and source_location != "-"
    for stream, location in destinations.items():
        identity: object = None
        path = Path(location)
        if is_kafka_url(location):
            servers, (topic, *extra_topics) = parse_url(location)
            if extra_topics:
                raise UsageError(f"--{stream} takes one topic")
            identity = (servers, topic) if (servers, topic) in owners else None
        elif location != "-" and not _is_webhook_url(location) and (path.is_file() or not path.exists()):
            identity = _get_file_identity(path)
            if is_file_source and path.absolute().match(str(Path(source_location).absolute())):
                owners[identity] = "the source"
        if identity is not None and identity in owners:
            raise UsageError(f"--{stream} would overwrite {owners[identity]}: {location}")
        owners[identity] = f"--{stream}"


def _get_file_identity(path: Path) -> object:
    return (path.stat().st_dev, path.stat().st_ino) if path.exists() else path.resolve()


class Connections(contextlib.ExitStack):
    """Opens sources, sinks and Kafka clients, and closes them in reverse order on exit."""

    def __init__(self, kafka_options: KafkaOptions, output_options: OutputOptions | None = None) -> None:
        super().__init__()
        self.output_options = output_options or OutputOptions()
        self.kafka_options = kafka_options
        self._clusters = dict[str, Any]()

    def _get_cluster(self, servers: str) -> KafkaCluster:
        """Return the shared client for the bootstrap `servers`, and create it on first use."""
        from streamkm_connectors.kafka.cluster import KafkaCluster

        if servers not in self._clusters:
            options = self.kafka_options
            settings = read_settings(options.kafka_config, options.kafka_client)
            settings = dataclasses.replace(settings, registry_url=options.schema_registry or settings.registry_url)
            urls = map(parse_url, filter(is_kafka_url, _get_destinations(self.output_options).values()))
            sink_topics = [topics[0] for sink_servers, topics in urls if sink_servers == servers]
            self._clusters[servers] = self.enter_context(
                contextlib.closing(KafkaCluster(servers, settings, sink_topics))
            )
        cluster: KafkaCluster = self._clusters[servers]
        return cluster

    def recover_transactions(self, url: str, job: Job, directory: CheckpointDirectory) -> None:
        """Fence any other instance of `job`, and reconcile `directory` with the last committed transaction."""
        from streamkm_connectors.kafka.source import fetch_committed_checkpoint_id

        servers, topics = parse_url(url)
        cluster = self._get_cluster(servers)
        cluster.describe_topic(topics[0])
        group = cluster.settings.group_id or job.name
        cluster.init_transactions(group)
        with contextlib.closing(cluster.create_consumer(group)) as consumer:
            directory.recover_pending_commit(fetch_committed_checkpoint_id(cluster, topics, consumer))

    def open_source(
        self, location: str, job: Job, input_options: InputOptions, runtime_options: RuntimeOptions
    ) -> Source:
        """Open the source at `location`, at the positions stored in `job` unless the options discard them."""
        is_resuming = not (runtime_options.no_learn or runtime_options.reset_source)
        positions = job.sources if is_resuming else {}
        source = self._open_source_at(location, positions, job.name, input_options, runtime_options)
        source.is_replayable &= is_resuming
        return source

    def open_feedback(self, job: Job, runtime_options: RuntimeOptions, follow: bool) -> FeedbackReader | None:
        """Open the `--feedback` source, if there is one. The reader's thread uses separate connections."""
        location = runtime_options.feedback
        if location is None:
            return None

        @contextlib.contextmanager
        def open_feedback_source(positions: dict[str, Any], is_following: bool) -> Iterator[Source]:
            with Connections(dataclasses.replace(self.kafka_options, start="earliest")) as connections:
                options = RuntimeOptions(
                    runtime_options.state, follow=is_following, until_end=not is_following, skip_lost=True
                )
                yield connections._open_source_at(location, positions, job.name, InputOptions(), options, quiet=True)

        positions = {} if runtime_options.reset_source else job.sources.get("feedback", {})
        return self.enter_context(FeedbackReader(open_feedback_source, positions, follow))

    def _open_source_at(
        self,
        location: str,
        positions: dict[str, Any],
        job_name: str,
        input_options: InputOptions,
        runtime_options: RuntimeOptions,
        quiet: bool = False,
    ) -> Source:
        is_replica = runtime_options.no_learn
        if not is_kafka_url(location):
            text_options = TextOptions(
                input_options.delimiter_character,
                input_options.decimal,
                input_options.encoding,
                input_options.header_line,
            )
            is_resumable = bool(runtime_options.state) and not is_replica
            source = open_file_source(location, positions, text_options, runtime_options.follow, is_resumable)
            return self.enter_context(contextlib.closing(source))
        from streamkm_connectors.kafka.source import KafkaGroupSource, KafkaSource

        servers, topics = parse_url(location)
        cluster = self._get_cluster(servers)
        cluster.describe_topic(topics[0])
        group = (cluster.settings.group_id or job_name) + ("-scorers" if is_replica else "")
        start = self.kafka_options.start
        consumer = self.enter_context(contextlib.closing(cluster.create_consumer(group, start if is_replica else None)))
        if not quiet:
            log.info("reading %s as the consumer group %s", ", ".join(topics), group)
        until_end = runtime_options.until_end
        if is_replica:
            return KafkaGroupSource(cluster, topics, consumer, until_end)
        return KafkaSource(cluster, topics, consumer, positions, start, until_end, runtime_options.skip_lost)

    def open_sinks(
        self,
        job: Job,
        runtime_options: RuntimeOptions,
        source: Source,
        output_table_schema: pa.Schema,
        is_stopping: Callable[[], bool],
    ) -> dict[str, Sink]:
        """Open the sink of each enabled result stream, with the sink state stored in `job`."""
        state_path = None if runtime_options.no_learn else runtime_options.state
        sinks: dict[str, Sink] = {}
        for stream, location in _get_destinations(self.output_options).items():
            sink: Sink
            if is_kafka_url(location):
                from streamkm_connectors.kafka.cluster import KafkaSink

                servers, topics = parse_url(location)
                sink = KafkaSink(self._get_cluster(servers), topics[0])
            elif _is_webhook_url(location):
                state_key = _get_webhook_state_key(stream)
                dead_letter_path = (state_path or Path()) / f"refused-{stream}.jsonl"
                sink = WebhookSink(
                    location,
                    job.sinks.get(state_key),
                    dead_letter_path,
                    is_stopping,
                    is_checkpointed=state_path is not None,
                )
                sink.state_key = state_key
            else:
                state_key = f"{stream}:{os.path.realpath(location)}"
                resume_options = ResumeOptions(
                    job.sinks.get(state_key),
                    self.output_options.overwrite,
                    source.is_replayable,
                    runtime_options.no_learn,
                )
                schema = output_table_schema if stream == "output" else RESULT_SCHEMAS[stream]
                sink = open_file_sink(location, schema, resume_options)
                sink.state_key = state_key
            sinks[stream] = self.enter_context(contextlib.closing(sink))
        _redirect_undelivered_rows(job, sinks)
        return sinks


def _get_webhook_state_key(stream: str) -> str:
    """Return the snapshot key of the webhook for `stream`. It omits the URL, which may contain a secret."""
    return f"{stream}:webhook"


def _redirect_undelivered_rows(job: Job, sinks: dict[str, Sink]) -> None:
    """Write the rows that an earlier run's webhook did not deliver to the sink that replaces that webhook."""
    for stream in RESULT_SCHEMAS:
        sink = sinks.get(stream)
        state_key = _get_webhook_state_key(stream)
        rows = [] if isinstance(sink, WebhookSink) else decode_undelivered_rows(job.sinks.get(state_key))
        if rows and sink is None:
            log.warning("%d rows are undelivered to a webhook; they wait in the snapshot for --%s", len(rows), stream)
        elif rows and sink is not None:
            log.warning("%d rows were undelivered to a webhook; writing them to the new --%s", len(rows), stream)
            write_to_sink(sink, rows, [row.get("key") or row.get("id") for row in rows].copy)
            del job.sinks[state_key]
