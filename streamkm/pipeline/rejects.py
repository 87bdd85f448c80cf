"""Reports rejected records, and aborts a run that rejects too many."""

import logging
from collections import Counter
from typing import Any, NoReturn

import numpy as np
from streamkm_connectors.protocols import Batch, Sink

from streamkm.errors import InputError
from streamkm.pipeline.results import write_to_sink
from streamkm.schema.inference_buffer import format_row_error
from streamkm.schema.names import format_names
from streamkm.schema.schema import Block

log = logging.getLogger(__name__)

_WINDOW_SIZE = 1000
#: After this many valid records, only `max_reject_share` can abort the run.
_MIN_VALID_RECORDS = 100
_MIN_LOGGED_EMPTY_RUN = 256
_MAX_RAW_LENGTH = 65_536
_MAX_LOGGED_IGNORED_VALUES = 20


def _build_reject_rows(batch: Batch, errors: dict[int, str]) -> list[dict[str, Any]]:
    rows = sorted(errors)
    return [
        {"position": position, "reason": errors[row], "raw": batch.get_raw_text(row)[:_MAX_RAW_LENGTH]}
        for row, position in zip(rows, batch.get_positions(np.array(rows, np.intp)).to_pylist(), strict=True)
    ]


class RejectHandler:
    """Writes rejects to `sink`, or to the log if it is None, and enforces the limits on their number.

    `max_reject_share` limits the share of rejects among the latest records. If it is None, only a source that has
    never had enough valid records aborts the run. `scored_count` is the number of records that earlier runs scored.
    """

    def __init__(self, sink: Sink | None, max_reject_share: float | None = None, scored_count: int = 0) -> None:
        self.sink = sink
        self._max_reject_share = max_reject_share
        self._initial_scored_count = scored_count
        self._scored_count = scored_count
        self._rejected_count = 0
        #: The number of records that were scored with an invalid value treated as missing.
        self.ignored_value_count = 0
        self._empty_run_length = 0
        self._recent_rejections = np.empty(0, bool)
        self._example = ""

    def write_rejects(self, batch: Batch, errors: dict[int, str]) -> None:
        """Write a reject for each row of `batch` that has one of `errors`."""
        if not errors:
            return
        rejects = _build_reject_rows(batch, errors)
        if self.sink is not None:
            write_to_sink(self.sink, rejects, lambda: [reject["position"] for reject in rejects])
        for reject in rejects if self.sink is None else ():
            log.warning("rejected %s: %s", reject["position"], reject["reason"])

    def check_block(self, block: Block) -> None:
        """Count the records of `block`, and raise an `InputError` if a limit is exceeded."""
        self._log_empty_run(block)
        self._log_ignored_values(block)
        self._scored_count += len(block.rows)
        self._rejected_count += len(block.errors)
        is_rejected = np.zeros(len(block.batch), bool)
        is_rejected[list(block.errors)] = True
        is_rejected = np.append(self._recent_rejections, is_rejected)
        self._recent_rejections = is_rejected[-_WINDOW_SIZE:]
        if not block.errors:
            return
        error = Counter(block.errors.values()).most_common(1)[0][0]
        first_row = min(row for row, other in block.errors.items() if other == error)
        self._example = format_row_error(block.batch, first_row, error)
        window_counts = np.cumsum(is_rejected)
        window_counts[_WINDOW_SIZE:] -= window_counts[:-_WINDOW_SIZE].copy()
        if self._max_reject_share is None:
            if self._rejected_count >= _WINDOW_SIZE and self._scored_count < _MIN_VALID_RECORDS:
                self._abort()
        elif window_counts.max() > self._max_reject_share * _WINDOW_SIZE:
            self._abort()

    def check_at_end(self) -> None:
        """Apply the limits to an exhausted source, which may be shorter than the window."""
        if self._max_reject_share is not None:
            recent = self._recent_rejections
            if 0 < len(recent) < _WINDOW_SIZE and recent.mean() > self._max_reject_share:
                self._abort()
        elif self._scored_count < min(self._rejected_count, _MIN_VALID_RECORDS):
            self._abort()

    def check_after_commit(self) -> None:
        """Fail a resumed run that read mostly rejects. It has committed past them, but must not report success."""
        run_scored_count = self._scored_count - self._initial_scored_count
        if self._max_reject_share is None and run_scored_count < min(self._rejected_count, _MIN_VALID_RECORDS):
            raise InputError(f"most of this run's records were rejected, as at {self._example}")

    def _log_empty_run(self, block: Block) -> None:
        previous = self._empty_run_length
        self._empty_run_length = (
            len(block.batch) - 1 - int(block.rows[-1]) if len(block.rows) else previous + block.empty_count
        )
        if previous < _MIN_LOGGED_EMPTY_RUN <= previous + block.empty_count and (
            previous or block.empty_count > len(block.rows)
        ):
            log.warning(
                "many records have no value for any feature (%s); they are skipped and counted",
                format_names(block.schema.fields),
            )

    def _log_ignored_values(self, block: Block) -> None:
        first = self.ignored_value_count + 1
        self.ignored_value_count += len(block.ignored_values)
        for number, row in zip(
            range(first, _MAX_LOGGED_IGNORED_VALUES + 1), sorted(block.ignored_values), strict=False
        ):
            suffix = ". Further such values are only counted" if number == _MAX_LOGGED_IGNORED_VALUES else ""
            error = format_row_error(block.batch, row, block.ignored_values[row])
            log.warning("%s; the value is treated as missing%s", error, suffix)

    def _abort(self) -> NoReturn:
        raise InputError(
            f"most of the recent records were rejected, as at {self._example}."
            " Correct the source or the options, or give --max-rejects 1 to continue"
        )


def raise_on_ambiguous_number(block: Block) -> None:
    """Raise an `InputError` for an ambiguous number: rejecting it would lose a file's largest values."""
    if block.ambiguous_values:
        raise InputError(format_row_error(block.batch, *min(block.ambiguous_values.items())))
