"""Feeds blocks to a model, and pairs each with its results, which may come late during the warm-up."""

from collections import deque
from typing import Protocol

from streamkm.cluster.online.events import EventLog
from streamkm.cluster.stream.assignments import Assignments
from streamkm.schema.records import Records
from streamkm.schema.schema import Block

ScoredBlock = tuple[Block, Assignments]


class StreamModel(Protocol):
    @property
    def events(self) -> EventLog: ...

    @property
    def is_ready(self) -> bool:
        """Whether the warm-up is complete."""

    def feed(self, records: Records, learn: bool = True) -> Assignments:
        """Return the results that are due. Each of `records` gets one, in order, possibly in a later call."""

    def flush(self) -> Assignments:
        """Return the results of all pending records."""


class Processor:
    def __init__(self) -> None:
        self._pending_blocks: deque[Block] = deque()
        self._pending_results: Assignments | None = None

    @property
    def is_buffering(self) -> bool:
        """Whether any block is waiting for its results."""
        return bool(self._pending_blocks)

    @property
    def pending_count(self) -> int:
        """The number of records in blocks that wait for their results."""
        return sum(len(block.records) for block in self._pending_blocks)

    def process(self, model: StreamModel, block: Block, learn: bool = True) -> list[ScoredBlock]:
        """Feed `block` to `model`. Return the blocks whose results are now complete, oldest first."""
        self._pending_blocks.append(block)
        return self._pair_with_blocks(model.feed(block.records, learn))

    def flush(self, model: StreamModel) -> list[ScoredBlock]:
        """Return every pending block with its results, even if the warm-up is incomplete."""
        return self._pair_with_blocks(model.flush()) if self._pending_blocks else []

    def _pair_with_blocks(self, results: Assignments) -> list[ScoredBlock]:
        if self._pending_results:
            results = results.concatenate([self._pending_results, results])
        # Surplus results belong to replayed records, which have no block.
        start = max(0, len(results) - self.pending_count)
        scored_blocks = []
        while self._pending_blocks and (stop := start + len(self._pending_blocks[0].records)) <= len(results):
            scored_blocks.append((self._pending_blocks.popleft(), results.slice_rows(start, stop)))
            start = stop
        self._pending_results = results.slice_rows(start, len(results)) if start < len(results) else None
        return scored_blocks
