"""The main loop: read, process, write and checkpoint."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Iterable

import numpy as np
from streamkm_connectors.protocols import Sink

from streamkm import defaults
from streamkm.anomaly.model import AnomalyModel
from streamkm.anomaly.scores import ScoreBatch
from streamkm.errors import InputError, StreamKMError
from streamkm.pipeline import commit_steps
from streamkm.pipeline.accounting import RecordCounts
from streamkm.pipeline.checkpoint import Checkpointer
from streamkm.pipeline.feedback import FeedbackReader, apply_verdicts
from streamkm.pipeline.gaps import OutOfOrderLogger, RejectRunCounter
from streamkm.pipeline.job import Job
from streamkm.pipeline.processor import Processor, ScoredBlock, StreamModel
from streamkm.pipeline.reader import Reader
from streamkm.pipeline.rejects import RejectHandler, raise_on_ambiguous_number
from streamkm.pipeline.results import RESULT_SCHEMAS, ResultBuilder, convert_id_to_json_type, write_to_sink
from streamkm.pipeline.silence import SilenceMonitor
from streamkm.pipeline.statistics import RunStatistics
from streamkm.schema.options import SchemaOptions
from streamkm.schema.schema import Block, Schema

log = logging.getLogger(__name__)

_POLL_INTERVAL_SECONDS = 0.5
#: A verdict that preceded its alert takes effect when the count of records read is next a multiple of this.
EARLY_VERDICT_INTERVAL = 8192


class Runner:
    def __init__(
        self,
        checkpoints: Checkpointer,
        schema_options: SchemaOptions,
        create_model: Callable[[Schema], StreamModel],
        max_rejects: float | None = None,
        stop: threading.Event | None = None,
        feedback: FeedbackReader | None = None,
        reader: Reader | None = None,
    ) -> None:
        """`create_model` is called once the schema is inferred, unless the job has one already.

        `reader` decodes the source's batches. The default one infers the schema, or adapts the job's to the options.
        """
        self.checkpoints = checkpoints
        self.job = checkpoints.job
        self.source = checkpoints.source
        self.sinks = checkpoints.sinks
        #: Each is called after every iteration, with the number of records processed and the seconds elapsed.
        self.observers: list[Callable[[int, float], None]] = []
        self.output_schema = RESULT_SCHEMAS["output"]
        #: False if only the counts in the statistics are used, so that no history is recorded.
        self.has_history = True
        self._reader = reader or Reader(
            self.source, schema_options, self.job.schema, self.job.statistics.read, self.job.inference_sample
        )
        self.counts = RecordCounts()
        self._silence = SilenceMonitor()
        self._reject_run = RejectRunCounter()
        self._out_of_order = OutOfOrderLogger(self.job.detector)
        self._create_model = create_model
        self._processor = Processor()
        self.rejects = RejectHandler(self.sinks.get("rejects"), max_rejects, self.job.statistics.scored)
        self._stop = stop or threading.Event()
        self._feedback = feedback
        self._last_poll_time = 0.0
        self._has_logged_warm_up = False

    def run(self) -> None:
        """Process records until the source is exhausted or `stop` is set."""
        self.checkpoints.commit()  # records the output files, so that a rerun recognizes them
        try:
            self._apply_feedback()
            while not (self.source.exhausted or self._is_stopping):
                self._run_iteration()
            self._finish()
        finally:
            self.checkpoints.wait_for_commit()

    def _run_iteration(self) -> None:
        blocks = self._read_blocks()
        started = time.monotonic()
        self._process_blocks(blocks)
        self._apply_feedback()
        self._run_periodic_tasks(is_idle=not any(len(block.rows) for block in blocks))
        for observe in self.observers:
            observe(sum(len(block.batch) for block in blocks), time.monotonic() - started)

    def _read_blocks(self) -> list[Block]:
        try:
            return self._reader.read(min(self.checkpoints.remaining_record_count, self._count_records_until_verdicts()))
        except Exception:
            with contextlib.suppress(InputError):  # write the results of the records before the error, if possible
                self._flush()
                if not self.source.is_replayable and self.checkpoints.writes_snapshots:
                    self.checkpoints.commit()
            raise

    def _process_blocks(self, blocks: Iterable[Block]) -> None:
        job = self.job
        for block in blocks:
            if not self.source.live:
                raise_on_ambiguous_number(block)
            self.source.skipped_count += block.empty_count
            model = self._prepare_model(block)
            if job.detector is not None:  # in an unmerged backlog, the keys of unread partitions appear silent
                job.detector.configure(is_watching_keys=self._reader.is_in_event_time_order)
            job.statistics.read += len(block.batch)
            job.statistics.rejects += len(block.errors)
            self.counts.read += len(block.batch)
            self.counts.rejected += len(block.errors)
            self.counts.skipped += block.empty_count
            self.rejects.write_rejects(block.batch, block.errors)
            self._write_blocks(self._processor.process(model, self._reject_run.extend(block), job.is_learning))
            self.counts.check(self._processor.pending_count)
            if job.detector is not None:
                self._out_of_order.update(job.detector)
                if job.statistics.read % EARLY_VERDICT_INTERVAL == 0:
                    job.detector.feedback.apply_early_verdicts()
            self.rejects.check_block(block)
        self._write_incidents_and_events()

    def _prepare_model(self, block: Block) -> StreamModel:
        job = self.job
        if job.model is None or job.schema is None or block.replay_records is not None:
            self._flush_processor()
            self._write_incidents_and_events()
            job.replace_model(replay_records(self._create_model(block.schema), block))
            job.schema = block.schema
        apply_schema(job, block.schema, self._create_model)
        assert job.model is not None
        return job.model

    def _count_records_until_verdicts(self) -> float:
        detector = self.job.detector
        if detector is None or not detector.feedback.labels.early_labels:
            return math.inf
        return EARLY_VERDICT_INTERVAL - self.job.statistics.read % EARLY_VERDICT_INTERVAL

    def _apply_feedback(self) -> None:
        """Apply new verdicts, unless schema inference may still replace the model."""
        job = self.job
        if self._feedback is None or job.detector is None or (job.inference_sample and not self.source.exhausted):
            return
        for batch in self._feedback.poll():
            apply_verdicts(batch, job.detector.feedback)
            job.sources["feedback"] = batch.position
            self.checkpoints.mark_dirty()

    def _write_blocks(self, scored_blocks: Iterable[ScoredBlock]) -> None:
        for block, scores in scored_blocks:
            self._write_results(ResultBuilder(block, scores))
            commit_steps.log_step(commit_steps.CommitStep.RESULTS_WRITTEN)

    def _write_results(self, results: ResultBuilder) -> None:
        statistics = self.job.statistics
        alert_indices = results.alert_indices
        count = len(results.scores)
        if self.job.detector is not None and len(alert_indices):
            self.job.detector.feedback.set_alert_ids(results.get_alert_sequence_numbers(), results.alert_ids)
        if "alerts" in self.sinks and len(alert_indices):
            alerts = results.build_alert_rows()
            write_to_sink(self.sinks["alerts"], alerts, lambda: results.get_message_keys(alert_indices))
            statistics.add_alerts(alerts, results.block.records.raw[alert_indices])
        if "output" in self.sinks and count:
            write_to_sink(
                self.sinks["output"],
                results.build_output_table(self.output_schema),
                lambda: results.get_message_keys(np.arange(count)),
            )
        if self.has_history:
            record_history(statistics, results)
        self.counts.scored += count
        statistics.scored += count
        statistics.alerts += len(alert_indices)

    def _write_incidents_and_events(self) -> None:
        """Write the incident updates and the model's events."""
        if self.job.model is None or self.job.schema is None:
            return
        rows = self.job.detector.incidents.store.drain_updates() if self.job.detector else []
        if rows:
            self.checkpoints.mark_dirty()
            if "incidents" in self.sinks:
                rows = [row | {"id": convert_id_to_json_type(row["id"], self.job.schema)} for row in rows]
                write_to_sink(self.sinks["incidents"], rows, lambda: [row["key"] or row["incident_id"] for row in rows])
        write_events(self.job, self.sinks.get("events"))

    def _run_periodic_tasks(self, is_idle: bool) -> None:
        if not is_idle:
            self._silence.record_arrival()
        elif self.source.live and self.job.detector is not None:
            self._silence.record_empty_read(self.job.detector, self._reject_run.is_long)
            self._write_incidents_and_events()
        if self._is_buffering and is_idle and self.source.live and not self._has_logged_warm_up:
            log.info("warming up: results begin after %d records", defaults.FIRST_RESULT_RECORD_COUNT)
            self._has_logged_warm_up = True
        if self._is_buffering and not self.source.live:  # the next records are available without waiting
            return
        if time.monotonic() - self._last_poll_time > _POLL_INTERVAL_SECONDS and not self._is_buffering:
            self._process_blocks(self._reader.drain())
            self.checkpoints.poll_state_directory()
            self._write_incidents_and_events()
            self._last_poll_time = time.monotonic()
            if not self.source.is_replayable and any(sink.error_message for sink in self.sinks.values()):
                self.checkpoints.request_checkpoint()  # only a snapshot can retain the undelivered rows
        if self.checkpoints.is_due() and (self.checkpoints.writes_snapshots or not self._reader.is_buffering):
            self._commit(wait=False)
        self._wait_for_sinks()

    def _commit(self, wait: bool = True) -> None:
        """Commit after flushing the processor: a snapshot stores the reader's pending records, but not the model's."""
        self._process_blocks(self._reader.drain())
        self._flush_processor()
        self.checkpoints.commit(wait)

    def _flush_processor(self) -> None:
        if self.job.model is not None:
            self._write_blocks(self._processor.flush(self.job.model))
        self.counts.check(pending_count=0)

    def _wait_for_sinks(self) -> None:
        try:
            for sink in self.sinks.values():
                sink.wait_for_capacity()
        except StreamKMError:
            if self.checkpoints.writes_snapshots:
                self._commit()
            raise

    def _flush(self) -> None:
        """Write the results of every record that has been read."""
        self._process_blocks(self._reader.flush())
        self._flush_processor()

    def _finish(self) -> None:
        self._flush()
        self._apply_feedback()
        if self.source.exhausted:
            self.rejects.check_at_end()
            if self.job.detector is not None:
                self.job.detector.incidents.announce_pending()
        self._write_incidents_and_events()
        self.checkpoints.commit()
        self.source.finish()
        try:
            with contextlib.ExitStack() as stack:  # so that a sink is finished even if an earlier one has failed
                for sink in reversed(self.sinks.values()):
                    stack.callback(sink.finish)
        finally:
            if any(sink.has_changed_since_flush for sink in self.sinks.values()):
                self.checkpoints.commit()
        if self.source.exhausted:
            self.rejects.check_after_commit()

    @property
    def _is_buffering(self) -> bool:
        return self._reader.is_buffering or self._processor.is_buffering

    @property
    def _is_stopping(self) -> bool:
        """Whether to stop now. A bounded source is read until no record is pending."""
        return self._stop.is_set() and (self.source.live or not self._is_buffering)


def replay_records[Model: StreamModel](model: Model, block: Block) -> Model:
    """Train the new `model` on the records before `block`, whose results have been written already."""
    for records in block.replay_records or ():
        model.feed(records)
    if isinstance(model, AnomalyModel):
        model.forget_incidents()
    return model


def apply_schema(job: Job, schema: Schema, create_model: Callable[[Schema], StreamModel]) -> None:
    """Make `schema` that of `job`. Create its model if it has no schema yet, or else migrate its model."""
    if job.schema is None:
        job.replace_model(create_model(schema))
    elif schema is not job.schema and job.stored_model is not None:
        job.stored_model.set_time_field(schema.time)
        if job.detector is not None:
            job.detector.timezone = schema.timezone
        if not schema.has_same_features(job.schema):
            job.change_features(create_model(schema))
        if schema.excluded != job.schema.excluded:
            job.purge_excluded_fields(schema)
    job.schema = schema


def record_history(statistics: RunStatistics, results: ResultBuilder) -> None:
    """Add `results` to the history that `inspect` and `report` show. Call this before counting them as scored."""
    if len(results.scores):
        if not isinstance(results.scores, ScoreBatch):
            statistics.update_typical_records(results.scores, results.encode_truncated_records)
        statistics.add_values(results.block, results.scores)
    statistics.add_cluster_samples(results.scores)


def write_events(job: Job, sink: Sink | None) -> None:
    """Write the model's new events to `sink`. If it is None, they are discarded."""
    assert job.model is not None
    events = job.model.events
    new_events = events.get_events_since(job.statistics.events_sent)
    job.statistics.events_sent = events.total_count
    if new_events and sink is not None:
        write_to_sink(sink, new_events, lambda: [f"{event['type']}:{event['records']}" for event in new_events])
