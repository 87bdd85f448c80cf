"""When checkpoints are committed, and the order of the commit steps."""

import logging
import math
import os
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from streamkm_connectors.protocols import Sink, Source

from streamkm.checkpoint import control
from streamkm.checkpoint.container import Encoded
from streamkm.checkpoint.directory import CheckpointDirectory, compute_checkpoint_id
from streamkm.checkpoint.jobs import build_job_snapshot
from streamkm.errors import SnapshotError
from streamkm.pipeline import commit_steps
from streamkm.pipeline.job import Job

log = logging.getLogger(__name__)

#: A snapshot of at least this size is written on a background thread, because writing it would delay alerts.
_MIN_BACKGROUND_WRITE_BYTES = 1 << 22
_WRITER_NICENESS = 10


@dataclass(frozen=True)
class Interval:
    """An interval that ends after a number of `records` or of `seconds`, whichever is reached first."""

    records: float = math.inf
    seconds: float = math.inf


def _lower_thread_priority() -> None:
    """Lower the scheduling priority of the calling thread. Only Linux has a priority per thread."""
    if sys.platform == "linux":
        os.nice(_WRITER_NICENESS)


class Checkpointer:
    """The checkpointer of a run without a state directory: it flushes the sinks and commits the source."""

    #: Whether a commit writes a snapshot.
    writes_snapshots = False

    def __init__(self, job: Job, source: Source, sinks: dict[str, Sink], interval: Interval) -> None:
        self.job = job
        self.source = source
        self.sinks = sinks
        self.interval = interval
        #: The Unix time at which the newest snapshot was written.
        self.saved_at: float | None = None
        self._committed_read_count = job.statistics.read
        self._committed_position = source.position()
        self._interval_start = time.monotonic()

    @property
    def remaining_record_count(self) -> float:
        """The number of records that may be read before a commit is due."""
        remaining = self._committed_read_count + self.interval.records - self.job.statistics.read
        return remaining if remaining > 0 else self.interval.records  # the warm-up has deferred a commit

    def mark_dirty(self) -> None:
        """Force a commit at the end of the current interval, even if no record arrives."""
        self._committed_position = {}

    def request_checkpoint(self) -> None:
        """End the current time interval, so that a commit is due now if anything has changed."""
        if self.writes_snapshots and self.interval.seconds < math.inf:
            self._interval_start = -math.inf

    def is_due(self) -> bool:
        """Return whether a commit is due. If the time interval has elapsed, start the next one."""
        if self.job.statistics.read - self._committed_read_count >= self.interval.records:
            return True
        if time.monotonic() - self._interval_start < self.interval.seconds:
            return False
        self._interval_start = time.monotonic()
        return self.source.position() != self._committed_position

    def commit(self, wait: bool = True) -> None:
        """Flush the sinks, write the snapshot, then commit the source.

        In this order a crash at any step repeats records and never skips one. If `wait` is false, the last two steps
        may complete after this method returns.
        """
        self.wait_for_commit()
        self.job.sinks |= {sink.state_key or stream: sink.flush() for stream, sink in self.sinks.items()}
        self.job.sources |= (position := self.source.position())
        commit_steps.log_step(commit_steps.CommitStep.SINKS_FLUSHED)
        self._save_and_commit(wait)
        self._committed_read_count = self.job.statistics.read
        self._committed_position = position
        self._interval_start = time.monotonic()

    def wait_for_commit(self) -> None:
        """Block until the last commit is complete."""

    def _save_and_commit(self, wait: bool) -> None:
        self._commit_source("")

    def _commit_source(self, checkpoint_id: str) -> None:
        self.source.commit(checkpoint_id)
        commit_steps.log_step(commit_steps.CommitStep.SOURCE_COMMITTED)

    def poll_state_directory(self) -> None:
        """Process the files that other processes have written to the state directory."""


class SnapshotCheckpointer(Checkpointer):
    """The checkpointer of the single run that learns and writes snapshots to `directory`.

    If `is_transactional`, the source's commit is a transaction, and a snapshot is valid only after it has succeeded.
    """

    writes_snapshots = True

    def __init__(
        self,
        job: Job,
        source: Source,
        sinks: dict[str, Sink],
        interval: Interval,
        directory: CheckpointDirectory,
        is_transactional: bool = False,
    ) -> None:
        super().__init__(job, source, sinks, interval)
        self.directory = directory
        self.is_transactional = is_transactional
        self.saved_at = directory.loaded_at
        self._executor = ThreadPoolExecutor(1, initializer=_lower_thread_priority)
        self._pending_write: Future[None] | None = None
        self._saved_schema = job.schema

    def is_due(self) -> bool:
        if self._pending_write is not None and not self._pending_write.done() and self.interval.records == math.inf:
            return False
        return super().is_due()

    def _save_and_commit(self, wait: bool) -> None:
        snapshot = Encoded(build_job_snapshot(self.job))
        previous_schema, schema = self._saved_schema, self.job.schema
        has_new_exclusions = bool(previous_schema and schema and schema.excluded != previous_schema.excluded)
        self._saved_schema = schema
        if (
            wait
            or has_new_exclusions
            or self.is_transactional
            or self.source.acknowledges_on_commit
            or snapshot.size < _MIN_BACKGROUND_WRITE_BYTES
        ):
            self._save(snapshot)
            if has_new_exclusions:
                self.directory.delete_older_snapshots()  # they hold values of the excluded fields
            if not self.is_transactional:
                self._commit_source("")
        else:
            snapshot.detach()
            self._pending_write = self._executor.submit(self._save, snapshot)

    def _save(self, snapshot: Encoded) -> None:
        pending_path = self.directory.prepare(snapshot)
        commit_steps.log_step(commit_steps.CommitStep.SNAPSHOT_WRITTEN)
        if self.is_transactional:
            self._commit_source(compute_checkpoint_id(pending_path))
        self.directory.confirm(pending_path)
        commit_steps.log_step(commit_steps.CommitStep.SNAPSHOT_CONFIRMED)
        self.saved_at = time.time()

    def wait_for_commit(self) -> None:
        if self._pending_write is not None:
            future, self._pending_write = self._pending_write, None
            future.result()
            self._commit_source("")

    def poll_state_directory(self) -> None:
        if self._pending_write is not None and self._pending_write.done():
            self.wait_for_commit()
        for response in control.serve_requests(self.directory.path, self.job, self.commit):
            log.info("%s", response.text)


class ReplicaCheckpointer(Checkpointer):
    """The checkpointer of a run that only scores. It reloads the newest model that another run wrote to `directory`."""

    def __init__(
        self, job: Job, source: Source, sinks: dict[str, Sink], interval: Interval, directory: CheckpointDirectory
    ) -> None:
        super().__init__(job, source, sinks, interval)
        self.directory = directory
        self._last_seen_path = directory.loaded
        self.saved_at = directory.loaded_at

    def poll_state_directory(self) -> None:
        newest_path = self.directory.newest
        if newest_path is None or newest_path == self._last_seen_path:
            return
        self._last_seen_path = newest_path
        try:
            learner = self.directory.load()
        except (SnapshotError, OSError) as error:
            log.warning("keeping the current model: %s", error)
            return
        if not (learner.schema and self.job.schema and learner.schema.has_same_features(self.job.schema)):
            log.warning("keeping the current model: %s has different features; restart to load it", newest_path)
            return
        self.job.follow(learner)
        self.saved_at = self.directory.loaded_at
