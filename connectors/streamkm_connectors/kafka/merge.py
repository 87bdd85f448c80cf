"""A k-way merge of partitions by event time, in which each partition keeps its offset order.

As in Kafka Streams, the next message is the earliest among the heads of the partitions' queues, and none is returned
while a partition that has unfetched messages has no head. The order does not depend on how messages were fetched.
"""

import math
from collections.abc import Callable, Set
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from streamkm_connectors.formats.json_lines import JsonDecoder
from streamkm_connectors.kafka.client import PartitionBatch, TopicPartition
from streamkm_connectors.kafka.messages import MessageBatch
from streamkm_connectors.kafka.segments import MergedBatch, Segment, SegmentQueue
from streamkm_connectors.protocols import Batch, EventTimeDecoder, EventTimeResolver

#: A message's time is compared with the times of this many later messages of its partition.
LOOKAHEAD_MESSAGES = 32
#: The estimated memory of all queues together, of which each partition gets an equal share.
MAX_BUFFER_BYTES = 128 << 20
#: The estimated memory of a message is a constant, and three copies of its payload: fetched, as a line and decoded.
_MESSAGE_OVERHEAD_BYTES = 400
_PAYLOAD_COPY_COUNT = 3
_MAX_SAMPLE_RECORDS = 1024


def compute_sort_keys(times: ndarray, initial_key: float = -math.inf) -> ndarray:
    """Return the running maximum of a partition's `times`, from `initial_key`, without the times that are ahead.

    A time is ahead if it exceeds at least half of the next `LOOKAHEAD_MESSAGES` times. Its message, like one with a
    missing or a late time, directly follows its predecessor, and so does not block the partition.
    """
    if not (times[1:] >= times[:-1]).all():
        later_counts = np.zeros(len(times), np.int8)
        earlier_counts = np.zeros(len(times), np.int8)
        for lag in range(1, min(len(times), LOOKAHEAD_MESSAGES + 1)):
            earlier_counts[:-lag] += times[lag:] < times[:-lag]
            later_counts[:-lag] += times[lag:] >= times[:-lag]
        times = np.where(earlier_counts >= np.maximum(later_counts, 1), math.nan, times)
    return np.fmax(np.fmax.accumulate(times), initial_key)


class _PolledMessages(NamedTuple):
    """The messages of one poll that have records. Each array has one item per message."""

    partitions: list[TopicPartition]
    partition_codes: ndarray
    """Indices into the sorted `partitions`."""
    offsets: ndarray
    record_counts: ndarray
    times: ndarray


class _PartitionQueue:
    """The fetched messages of one partition that have records. Each array has one item per message."""

    def __init__(self) -> None:
        self.records = SegmentQueue()
        self.offsets = np.empty(0, np.int64)
        self.record_counts = np.empty(0, np.int64)
        self.sort_keys = np.empty(0)
        self.byte_count = 0.0
        self._times = np.empty(0)

    def __len__(self) -> int:
        return len(self.offsets)

    def append(self, segment: Segment, offsets: ndarray, record_counts: ndarray, times: ndarray) -> None:
        start = max(0, len(self) - LOOKAHEAD_MESSAGES)
        self.records.append(segment)
        self.offsets = np.concatenate([self.offsets, offsets])
        self.record_counts = np.concatenate([self.record_counts, record_counts])
        self._times = np.concatenate([self._times, times])
        new_keys = compute_sort_keys(self._times[start:], self.sort_keys[start - 1] if start else -math.inf)
        self.sort_keys = np.concatenate([self.sort_keys[:start], new_keys])
        self.byte_count += _PAYLOAD_COPY_COUNT * segment.payload_bytes + _MESSAGE_OVERHEAD_BYTES * len(offsets)

    def pop(self, message_count: int) -> tuple[list[Segment], ndarray]:
        """Remove the first `message_count` messages. Return their records, and the sort key of each record."""
        record_keys = self.sort_keys[:message_count].repeat(self.record_counts[:message_count])
        self.byte_count *= 1 - message_count / len(self)
        self.offsets = self.offsets[message_count:]
        self.record_counts = self.record_counts[message_count:]
        self.sort_keys = self.sort_keys[message_count:]
        self._times = self._times[message_count:]
        return self.records.pop(len(record_keys)), record_keys


class PartitionMerger:
    """Buffers fetched messages, and returns them in event-time order. Its length is the number of messages.

    A message with several records is not split, and has the time of its first record. `lagging` is always the set of
    partitions that have unfetched messages. `get_key` returns the key of a client's message object.
    """

    def __init__(self, generation: str, get_key: Callable[[Any], bytes | None]) -> None:
        self._generation = generation
        self._get_key = get_key
        #: No queue is empty.
        self._queues: dict[TopicPartition, _PartitionQueue] = {}
        self._resolve_time: EventTimeResolver | None = None
        self._time_decoder: EventTimeDecoder | None = None
        self._min_sample_size = 0
        # The reader decodes returned batches on another thread, so they must not share a decoder with the queues.
        self._queue_decoder = JsonDecoder()
        self._batch_decoder = JsonDecoder()

    def __len__(self) -> int:
        return sum(map(len, self._queues.values()))

    @property
    def is_enabled(self) -> bool:
        return self._resolve_time is not None

    @property
    def lacks_event_time(self) -> bool:
        """Whether the merge is disabled, or the last sample had no event time."""
        return not self.is_enabled or (self._time_decoder is None and self._min_sample_size > 0)

    def set_time_resolver(self, resolve_time: EventTimeResolver | None) -> None:
        """Find the event time with `resolve_time` before the next merge. None disables the merge."""
        self._resolve_time = resolve_time
        self._time_decoder = None
        self._min_sample_size = 0

    def get_head_offsets(self) -> dict[TopicPartition, int]:
        """Return the offset of the first message of each partition that has any in the buffer."""
        return {partition: int(queue.offsets[0]) for partition, queue in self._queues.items()}

    def find_partitions_over(self, byte_count: float) -> set[TopicPartition]:
        """Return the partitions whose queues take more than `byte_count`, and can be merged without a fetch."""
        return {
            partition
            for partition, queue in self._queues.items()
            if queue.byte_count > byte_count and len(queue) > LOOKAHEAD_MESSAGES
        }

    def find_blocking_partitions(self, lagging: Set[TopicPartition]) -> set[TopicPartition]:
        """Return the partitions from which more must be fetched before any message is ready."""
        awaited = self._select_awaited(lagging)
        return {partition for partition in awaited if len(self._queues.get(partition, ())) <= LOOKAHEAD_MESSAGES}

    def count_ready(self, lagging: Set[TopicPartition]) -> int:
        """Count the messages that no unfetched message precedes."""
        return sum(self._count_ready_by_partition(lagging).values())

    def add(self, batch: MessageBatch, partition_batches: list[PartitionBatch]) -> None:
        """Append the records of `batch`, which was built from `partition_batches`, to their partitions' queues."""
        if not len(batch):
            return
        segment, messages = self._decode_poll(batch, partition_batches)
        record_partition_codes = messages.partition_codes.repeat(messages.record_counts)
        for code in np.unique(messages.partition_codes).tolist():
            is_selected = messages.partition_codes == code
            # A slice would keep the other partitions' records in memory for as long as this partition waits.
            self._queues.setdefault(messages.partitions[code], _PartitionQueue()).append(
                segment if is_selected.all() else segment.take(np.flatnonzero(record_partition_codes == code)),
                messages.offsets[is_selected],
                messages.record_counts[is_selected],
                messages.times[is_selected],
            )

    def merge_poll(self, batch: MessageBatch, partition_batches: list[PartitionBatch]) -> Batch | None:
        """Return what `add` and an unlimited `pop` would if nothing is buffered or lagging, but with less latency."""
        if self._time_decoder is None or not len(batch):
            self.add(batch, partition_batches)
            return self.pop(len(batch), set())
        segment, messages = self._decode_poll(batch, partition_batches)
        sort_keys = np.empty(len(messages.times))
        for code in range(len(messages.partitions)):
            is_selected = messages.partition_codes == code
            sort_keys[is_selected] = compute_sort_keys(messages.times[is_selected])
        order = np.lexsort([array.repeat(messages.record_counts) for array in (messages.partition_codes, sort_keys)])
        return self._build_batch(segment.take(order))

    def discard(self, partition: TopicPartition) -> None:
        del self._queues[partition]

    def pop(self, limit: int, lagging: Set[TopicPartition]) -> Batch | None:
        """Remove the earliest `limit` of the ready messages and return their records, or None if none is ready."""
        if not self._queues or self.find_blocking_partitions(lagging):
            return None
        self._update_time_decoder()
        ready_counts = self._count_ready_by_partition(lagging)
        candidates = [
            self._queues[partition].sort_keys[: min(count, limit)] for partition, count in ready_counts.items()
        ]
        message_counts = np.array(list(map(len, candidates)))
        if message_counts.sum() > limit:
            earliest = np.concatenate(candidates).argsort(kind="stable")[:limit]
            queue_indices = np.arange(len(candidates)).repeat(message_counts)
            message_counts = np.bincount(queue_indices[earliest], minlength=len(candidates))
        popped = [
            self._queues[partition].pop(count)
            for partition, count in zip(ready_counts, message_counts.tolist(), strict=True)
            if count
        ]
        self._queues = {partition: queue for partition, queue in self._queues.items() if queue}
        merged = Segment.concatenate([segment for segments, _ in popped for segment in segments])
        return self._build_batch(merged.take(np.concatenate([keys for _, keys in popped]).argsort(kind="stable")))

    def _build_batch(self, segment: Segment) -> Batch:
        decoded = self._time_decoder and (self._time_decoder.selector, segment.get_columns(self._queue_decoder))
        return MergedBatch(segment, self._batch_decoder, self._generation, self._get_key, decoded)

    def _select_awaited(self, lagging: Set[TopicPartition]) -> Set[TopicPartition]:
        """Return `lagging`, or no partition if there is nothing to merge."""
        return lagging if self.is_enabled and len(self._queues.keys() | lagging) > 1 else set()

    def _count_ready_by_partition(self, lagging: Set[TopicPartition]) -> dict[TopicPartition, int]:
        """Count the ready messages of each partition, in the sorted order of partitions, which breaks ties."""
        if self.find_blocking_partitions(lagging):
            return {}
        # The sort keys of a lagging partition's last messages depend on unfetched messages.
        final_counts = {
            partition: len(self._queues[partition]) - LOOKAHEAD_MESSAGES for partition in self._select_awaited(lagging)
        }
        if not final_counts:
            return {partition: len(self._queues[partition]) for partition in sorted(self._queues)}
        watermark, slowest = min(
            (self._queues[partition].sort_keys[count - 1], partition) for partition, count in final_counts.items()
        )
        counts = {
            partition: int(queue.sort_keys.searchsorted(watermark, "right" if partition < slowest else "left"))
            for partition, queue in sorted(self._queues.items())
        }
        return counts | {slowest: final_counts[slowest]}

    def _update_time_decoder(self) -> None:
        """Look for the event time in the longest queue, unless a sample of over half that size had none."""
        if self._resolve_time is None or self._time_decoder is not None:
            return
        longest = max(self._queues.values(), key=len).records
        if min(len(longest), _MAX_SAMPLE_RECORDS) < self._min_sample_size:
            return
        sample = Segment.concatenate(longest.peek(_MAX_SAMPLE_RECORDS))
        self._min_sample_size = 2 * len(sample)
        self._time_decoder = self._resolve_time(MergedBatch(sample, JsonDecoder(), self._generation, self._get_key))
        if self._time_decoder is None:
            return
        for partition, queue in self._queues.items():
            segment, times = self._decode(Segment.concatenate(queue.records.peek(len(queue.records))))
            first_rows = queue.record_counts.cumsum() - queue.record_counts
            self._queues[partition] = _PartitionQueue()
            self._queues[partition].append(segment, queue.offsets, queue.record_counts, times[first_rows])

    def _decode_poll(
        self, batch: MessageBatch, partition_batches: list[PartitionBatch]
    ) -> tuple[Segment, _PolledMessages]:
        segment, times = self._decode(Segment.from_batch(batch, partition_batches))
        indices, first_rows, record_counts = np.unique(batch.message_indices, return_index=True, return_counts=True)
        codes = {
            partition: code for code, partition in enumerate(sorted({each.partition for each in partition_batches}))
        }
        partition_codes = np.repeat(
            [codes[each.partition] for each in partition_batches], [len(each.offsets) for each in partition_batches]
        )
        offsets = np.concatenate([each.offsets for each in partition_batches])
        return segment, _PolledMessages(
            list(codes), partition_codes[indices], offsets[indices], record_counts, times[first_rows]
        )

    def _decode(self, segment: Segment) -> tuple[Segment, ndarray]:
        """Return `segment` with its decoded fields, and the event time of each record."""
        if self._time_decoder is None:
            return segment, np.full(len(segment), math.nan)
        batch = MergedBatch(segment, self._queue_decoder, self._generation, self._get_key)
        columns = batch.decode(self._time_decoder.selector)
        return segment.replace_columns(columns), self._time_decoder.decode_times(columns, len(segment))
