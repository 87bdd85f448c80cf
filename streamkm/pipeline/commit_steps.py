"""The steps of a commit. A crash after any step must lose no record, and the tests inject one after each."""

import enum
import logging

log = logging.getLogger(__name__)


class CommitStep(enum.Enum):
    RESULTS_WRITTEN = "results written"
    SINKS_FLUSHED = "sinks flushed"
    SNAPSHOT_WRITTEN = "snapshot written"
    SNAPSHOT_CONFIRMED = "snapshot confirmed"
    SOURCE_COMMITTED = "source committed"


def log_step(step: CommitStep) -> None:
    """Log that `step` is complete. The tests replace this function to inject a crash."""
    log.debug("%s", step.value)
