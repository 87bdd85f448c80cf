"""`streamkm trust` and `streamkm mark`."""

import contextlib
import logging
import time
from pathlib import Path

from streamkm.checkpoint import control
from streamkm.checkpoint.directory import BusyError, CheckpointDirectory
from streamkm.errors import InputError, SnapshotError, UsageError
from streamkm.monitoring.suppression_preview import preview_suppression_rule
from streamkm.schema.labels import parse_label

log = logging.getLogger(__name__)

_RESPONSE_TIMEOUT_SECONDS = 30
_POLL_INTERVAL_SECONDS = 0.1


def trust_group(state_path: Path, group_id: int, dry_run: bool, undo: bool) -> None:
    """Add the suppression rule for `group_id`. With `undo`, remove it; with `dry_run`, only print it."""
    if dry_run and undo:
        raise UsageError("--dry-run and --undo are mutually exclusive")
    if not dry_run:
        _execute_command(state_path, control.Request("undo" if undo else "trust", str(group_id)))
        return
    job = CheckpointDirectory(state_path).load()
    if job.detector is None:
        raise InputError(f"there is no alert group {group_id}; there is no model yet")
    print("\n".join(preview_suppression_rule(job, job.detector, group_id)))


def mark_alert(state_path: Path, alert_id: str, label: str) -> None:
    """Submit the verdict `label`, a boolean as text, for `alert_id`."""
    is_anomaly = parse_label(label)
    if is_anomaly is None:
        raise UsageError(f"LABEL must be true, for a real anomaly, or false; not {label!r}")
    _execute_command(state_path, control.Request("confirm" if is_anomaly else "dismiss", alert_id))


def _execute_command(state_path: Path, command: control.Request) -> None:
    """Submit `command` and wait for the response. The holder of the directory lock, a run or this process, runs it."""
    directory = CheckpointDirectory(state_path)
    if directory.newest is None:
        raise SnapshotError(f"there is no snapshot in {state_path}")
    response_path = control.submit_request(state_path, command)
    deadline = time.monotonic() + _RESPONSE_TIMEOUT_SECONDS
    while (response := control.fetch_response(response_path)) is None:
        if time.monotonic() > deadline:
            log.warning(
                "the running instance did not respond within %d s; it, or the next run, will execute the command",
                _RESPONSE_TIMEOUT_SECONDS,
            )
            return
        with contextlib.suppress(BusyError), directory:
            _process_pending_commands(directory)
            continue
        time.sleep(_POLL_INTERVAL_SECONDS)
    if not response.done:
        raise InputError(response.text)
    log.info("%s", response.text)


def _process_pending_commands(directory: CheckpointDirectory) -> None:
    job = directory.load_committed()
    control.serve_requests(directory.path, job, lambda: directory.save(job))
