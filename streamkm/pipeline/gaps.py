"""What the runner tracks between valid records: runs of rejects, and event times that are out of order."""

import dataclasses
import logging

import numpy as np

from streamkm.anomaly.model import AnomalyModel
from streamkm.anomaly.reporter import MIN_REJECT_COUNT
from streamkm.schema.schema import Block

log = logging.getLogger(__name__)

_DIRECTIONS = {"late": "behind", "early": "ahead of"}


class RejectRunCounter:
    """Counts consecutive rejected records across blocks, so that the count does not depend on the batch size."""

    def __init__(self) -> None:
        self._length = 0

    @property
    def is_long(self) -> bool:
        return self._length >= MIN_REJECT_COUNT

    def extend(self, block: Block) -> Block:
        """Return `block`, with the rejects at the end of the earlier blocks counted before its first record."""
        records, length = block.records, self._length
        self._length = block.trailing_reject_count + (0 if len(records) else length)
        if not (length and len(records)):
            return block
        counts = records.reject_counts.astype(float) if len(records.reject_counts) else np.zeros(len(records))
        counts[0] += length
        return dataclasses.replace(block, records=dataclasses.replace(records, reject_counts=counts))


class OutOfOrderLogger:
    """Logs the first late or early record of a run, and again each time that their number has grown tenfold."""

    def __init__(self, detector: AnomalyModel | None) -> None:
        self._initial_counts = dict.fromkeys(_DIRECTIONS, 0) if detector is None else detector.out_of_order_counts
        self._next_counts = dict.fromkeys(_DIRECTIONS, 1)

    def update(self, detector: AnomalyModel) -> None:
        for kind, total in detector.out_of_order_counts.items():
            if (count := total - self._initial_counts[kind]) >= self._next_counts[kind]:
                self._next_counts[kind] = 10 * count
                log.warning(
                    "%s records so far: %d, whose event time is far %s the watermark; they are scored as usual",
                    kind,
                    count,
                    _DIRECTIONS[kind],
                )
