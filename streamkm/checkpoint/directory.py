"""The state directory: numbered snapshots, and the writer's lock."""

import hashlib
import logging
from pathlib import Path

import filelock
from streamkm_connectors.files.durability import sync_directory

from streamkm.checkpoint import container, files
from streamkm.checkpoint.jobs import build_job_snapshot, restore_job
from streamkm.errors import SnapshotError, StreamKMError, UsageError
from streamkm.pipeline.job import Job

log = logging.getLogger(__name__)

RETAINED_SNAPSHOT_COUNT = 3


class BusyError(StreamKMError):
    """Another process writes to the directory."""


class CheckpointDirectory:
    """A snapshot is named `pending-N` until its commit succeeds, and then `snapshot-N`. Only the latter is loaded."""

    def __init__(self, path: Path, lock_timeout: float = 0) -> None:
        """`lock_timeout` is the number of seconds to wait for the lock."""
        self.path = path
        #: The snapshot that was last loaded, and when it was written.
        self.loaded: Path | None = None
        self.loaded_at: float | None = None
        self._lock = filelock.FileLock(path / "lock", timeout=lock_timeout)

    def lock(self) -> None:
        if self.path.is_file():
            raise UsageError(f"--state takes a directory, and {self.path} is a file")
        files.create_private_directory(self.path)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise BusyError(
                f"another streamkm is already writing to {self.path}; stop it, use another --state,"
                " or add --no-learn to score beside it"
            ) from None
        for temporary_path in self.path.glob(f".*{files.SUFFIX}.*.tmp"):
            temporary_path.unlink()

    def unlock(self) -> None:
        self._lock.release()

    def __enter__(self) -> CheckpointDirectory:
        self.lock()
        return self

    def __exit__(self, *_: object) -> None:
        self.unlock()

    @property
    def newest(self) -> Path | None:
        return next(iter(files.list_snapshots(self.path)), None)

    @property
    def pending(self) -> list[Path]:
        return sorted(self.path.glob(f"pending-*{files.SUFFIX}"))

    def load(self) -> Job:
        self.loaded, snapshot = files.read_latest(self.path)
        self.loaded_at = self.loaded.stat().st_mtime
        return restore_job(snapshot)

    def load_committed(self) -> Job:
        """Load the job for a writer that cannot query Kafka for the outcome of a pending snapshot's transaction."""
        job = self.load()
        if self.pending and "kafka" in job.sources:
            raise SnapshotError(
                f"the last run in {self.path} ended during a commit; run it again first, to settle that"
            )
        return job

    def prepare(self, snapshot: container.Encoded) -> Path:
        """Write a pending snapshot."""
        number = 1 + max(map(_parse_number, files.list_snapshots(self.path) + self.pending), default=0)
        pending = self._get_path("pending", number)
        files.write_atomically(pending, snapshot)
        return pending

    def confirm(self, pending: Path) -> None:
        pending.rename(self._get_path("snapshot", _parse_number(pending)))
        sync_directory(self.path)
        for obsolete_path in files.list_snapshots(self.path)[RETAINED_SNAPSHOT_COUNT:] + self.pending:
            obsolete_path.unlink()

    def delete_older_snapshots(self) -> None:
        """Delete every snapshot but the newest."""
        for path in files.list_snapshots(self.path)[1:]:
            path.unlink()

    def save(self, job: Job) -> None:
        self.confirm(self.prepare(container.Encoded(build_job_snapshot(job))))

    def recover_pending_commit(self, checkpoint_id: str | None) -> None:
        """After a crash, confirm the snapshot that the broker's last transaction names, and no later one."""
        if not checkpoint_id:
            return
        number = checkpoint_id.partition(":")[0]
        pending, confirmed = (self._get_path(kind, int(number)) for kind in ("pending", "snapshot"))
        committed_path = pending if pending.exists() else confirmed
        if not committed_path.exists() and self.newest and _parse_number(self.newest) > int(number):
            return  # `fit`, `trust` and `mark` have written newer ones at the same position
        if not committed_path.exists() or compute_checkpoint_id(committed_path) != checkpoint_id:
            raise SnapshotError(
                f"Kafka's last transaction names snapshot {number}, which is missing or damaged in {self.path}."
                " Use the directory of the instance that ran last, or run once without --exactly-once,"
                " which may repeat alerts"
            )
        if committed_path == pending:
            self.confirm(pending)

    def _get_path(self, kind: str, number: int) -> Path:
        return files.get_snapshot_path(self.path, number, kind)


def compute_checkpoint_id(path: Path) -> str:
    """Return the external identifier of the snapshot at `path`: its number and its hash."""
    with path.open("rb") as file:
        return f"{_parse_number(path)}:{hashlib.file_digest(file, 'sha256').hexdigest()}"


def _parse_number(path: Path) -> int:
    return int(path.stem.rpartition("-")[2])
