"""Sources that read Kafka topics, by manual assignment or as a member of a consumer group."""

import functools
import itertools
import logging
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa

from streamkm_connectors.kafka import merge
from streamkm_connectors.kafka.backlog import BacklogTracker
from streamkm_connectors.kafka.client import (
    SCHEMA_ID_HEADER,
    Consumer,
    KafkaError,
    OffsetOutOfRangeError,
    PartitionBatch,
    TopicMetadata,
    TopicPartition,
)
from streamkm_connectors.kafka.cluster import KafkaCluster
from streamkm_connectors.kafka.messages import MessageBatch, MessageDecoder
from streamkm_connectors.kafka.registry import SchemaRegistryClient
from streamkm_connectors.protocols import Batch, EventTimeResolver, Source

log = logging.getLogger(__name__)

_POLL_TIMEOUT_SECONDS = 0.25
_METADATA_REFRESH_SECONDS = 5.0
_MAX_POLL_MESSAGES = 8192
_MIN_POLL_MESSAGES = 256
_TYPICAL_BUFFERED_MESSAGE_BYTES = 1024
#: A smaller lag is normal in a live stream, and is not waited for.
_MIN_BACKLOG_OFFSETS = 256
_SKIP_LOST_HINT = "Use --skip-lost to resume from the earliest remaining record"


class _BaseKafkaSource(Source):
    is_ordered = False
    acknowledges_on_commit = False

    def __init__(self, cluster: KafkaCluster, topic_names: list[str], consumer: Consumer, until_end: bool) -> None:
        self.cluster = cluster
        self.topics = _describe_topics(cluster, topic_names)
        self.consumer = consumer
        #: The next offset to fetch from each partition that is being read, if it is known.
        self._fetch_offsets: dict[TopicPartition, int] = {}
        #: The earliest offset and the end offset of each partition when the run started.
        self._initial_ranges = consumer.fetch_offset_ranges(_list_partitions(self.topics))
        self.is_multi_partition = len(self._initial_ranges) > 1
        self._until_end = until_end
        settings = cluster.settings
        registry = SchemaRegistryClient(settings.registry_url, settings.registry_user_info, settings.registry_tls)
        generation = "".join(topic.id for _, topic in sorted(self.topics.items()))
        self._decoder = MessageDecoder(registry, generation)
        self._merger = merge.PartitionMerger(generation, consumer.get_key)
        self._backlog = BacklogTracker(self._fetch_end_offsets)
        self._paused: set[TopicPartition] = set()
        #: For each partition in the last poll, the number of offsets from there to its high watermark.
        self._polled_lag: dict[TopicPartition, int] = {}
        self._lag: dict[TopicPartition, int] = {}
        self._poll_time = self._position_refresh_time = 0.0
        # Metadata is fetched on another thread, so that a slow broker does not delay alerts.
        self._executor = ThreadPoolExecutor(1)
        self._metadata_refresh_time = time.monotonic()
        self._metadata_future: Future[dict[str, TopicMetadata | None]] | None = None

    @property
    def offsets(self) -> dict[TopicPartition, int]:
        """The offset after the returned records, for each partition. Messages that await the merge are not returned."""
        return self._fetch_offsets | self._merger.get_head_offsets()

    def _refresh_metadata(self) -> None:
        """Start a metadata request if one is due, and apply the result of a completed one. Never blocks."""
        if self._metadata_future is None and time.monotonic() - self._metadata_refresh_time > _METADATA_REFRESH_SECONDS:
            self._metadata_future = self._executor.submit(
                lambda: {name: self.cluster.admin.describe_topic(name) for name in self.topics}
            )
        if self._metadata_future is None or not self._metadata_future.done():
            return
        future, self._metadata_future = self._metadata_future, None
        self._metadata_refresh_time = time.monotonic()
        try:
            topics = future.result()
        except KafkaError as error:
            self.error_message = str(error)
            log.warning("waiting for the broker: %s", error)
            return
        self.error_message = None
        for name, topic in topics.items():
            if topic is None:
                raise KafkaError(f"topic {name!r} has been deleted")
            self._update_topic(name, topic)

    def _update_topic(self, name: str, topic: TopicMetadata) -> None:
        """Apply the latest metadata of topic `name`."""

    def _handle_out_of_range(self, error: OffsetOutOfRangeError) -> None:
        raise KafkaError(f"records were deleted before they could be read ({error}). {_SKIP_LOST_HINT}") from None

    def merge_by_event_time(self, resolve_time: EventTimeResolver | None) -> None:
        self._merger.set_time_resolver(resolve_time)

    def read(self, limit: int) -> Batch | None:
        self._refresh_metadata()
        limit = min(limit, _MAX_POLL_MESSAGES)
        try:
            if self.is_multi_partition and self._merger.is_enabled:
                batch = self._read_merged(limit)
            elif self._merger:
                batch = self._merger.pop(limit, set())
            else:
                batch = self._fetch(limit, _POLL_TIMEOUT_SECONDS)[0]
        except OffsetOutOfRangeError as error:
            self._handle_out_of_range(error)
            return None
        self._resume_partitions()
        has_other_backlog = self.is_multi_partition and bool(self._merger or self._backlog.lagging)
        self.has_backlog = has_other_backlog or any(lag > 1 for lag in self._polled_lag.values())
        self.is_merged = self._backlog.is_complete and not self._merger.lacks_event_time
        if not self.has_backlog:
            self._backlog.record_end_of_backlog()
        if self._until_end:
            self.exhausted = self._is_at_end()
        return batch

    def _read_merged(self, limit: int) -> Batch | None:
        """Return up to `limit` messages in event-time order. Without a backlog, this polls once and buffers nothing."""
        merger = self._merger
        deadline = time.monotonic() + _POLL_TIMEOUT_SECONDS
        ready_count = merger.count_ready(self._backlog.lagging)
        while ready_count < limit or self._is_poll_due():
            batch, partition_batches = self._fetch_for_merge(0 if ready_count else _POLL_TIMEOUT_SECONDS)
            polled = {fetched.partition for fetched in partition_batches}
            lagging = self._backlog.lagging
            if batch is not None:
                if not merger and len(batch) <= limit:
                    if len(lagging | polled) == 1:
                        return batch
                    if not lagging:
                        return merger.merge_poll(batch, partition_batches)
                merger.add(batch, partition_batches)
                self._pause_partitions(polled)
            ready_count = merger.count_ready(lagging)
            if not (polled and lagging) or time.monotonic() > deadline:
                break
        # During a rebalance, another member may already be reading the buffered messages.
        return None if self.consumer.is_rebalancing else merger.pop(limit, self._backlog.lagging)

    def _is_poll_due(self) -> bool:
        """Return whether the consumer must poll, however many messages are buffered, to take part in rebalances."""
        return self.consumer.is_rebalancing or time.monotonic() - self._poll_time > _POLL_TIMEOUT_SECONDS

    def _fetch_for_merge(self, timeout: float) -> tuple[MessageBatch | None, list[PartitionBatch]]:
        """Return the result of `_fetch`, after updating the set of partitions that the merge waits for."""
        backlog = self._backlog
        blocking = self._merger.find_blocking_partitions(backlog.lagging)
        limit = _MAX_POLL_MESSAGES
        if was_lagging := bool(backlog.lagging):  # a poll is the amount by which a queue can exceed its capacity
            limit = min(limit, max(_MIN_POLL_MESSAGES, self._queue_capacity // _TYPICAL_BUFFERED_MESSAGE_BYTES))
        start_time = time.monotonic()
        batch, partition_batches = self._fetch(limit, timeout)
        if (
            blocking
            and blocking.isdisjoint(self._polled_lag)
            and not (self.error_message or self.consumer.is_rebalancing)
        ):
            backlog.record_wait(time.monotonic() - start_time, blocking, self._get_fetch_positions())
        else:
            backlog.record_progress()
        # A large poll may be one partition's entire backlog, delivered before the other partitions report theirs.
        is_large_poll = sum(len(fetched.offsets) for fetched in partition_batches) > _MIN_BACKLOG_OFFSETS
        if (is_large_poll and not was_lagging and backlog.is_stale) or any(
            lag > _MIN_BACKLOG_OFFSETS and partition not in backlog.lagging
            for partition, lag in self._polled_lag.items()
        ):
            backlog.refresh(self._get_fetch_positions())
        return batch, partition_batches

    def _fetch(self, limit: int, timeout: float) -> tuple[MessageBatch | None, list[PartitionBatch]]:
        """Poll once. Return the records, or None if no message arrived, and the messages."""
        partition_batches = self._poll(limit, timeout)
        self._poll_time = time.monotonic()
        # Decode first: after a registry outage, the position must not include these messages.
        batch = self._build_batch(partition_batches) if partition_batches else None
        next_offsets = {fetched.partition: int(fetched.offsets[-1]) + 1 for fetched in partition_batches}
        self._fetch_offsets |= next_offsets
        self._polled_lag = {
            partition: (self.consumer.get_end_offset(partition) or 0) - offset
            for partition, offset in next_offsets.items()
        }
        is_idle = timeout > 0 and not partition_batches
        if is_idle or time.monotonic() - self._position_refresh_time > _POLL_TIMEOUT_SECONDS:
            self._refresh_positions()
        self._backlog.advance(self._get_fetch_positions())
        return batch, partition_batches

    def _poll(self, limit: int, timeout: float) -> list[PartitionBatch]:
        return self.consumer.poll(limit, timeout)

    def _get_fetch_positions(self) -> dict[TopicPartition, int]:
        """Return the next offset to fetch from every partition that is being read."""
        return self._fetch_offsets

    def _fetch_end_offsets(self, partitions: list[TopicPartition]) -> dict[TopicPartition, int]:
        """Fetch the end offsets on the metadata thread, so that the admin client has one caller at a time."""
        return self._executor.submit(self.cluster.admin.fetch_end_offsets, partitions).result()

    @property
    def _queue_capacity(self) -> int:
        """The number of bytes in a partition's merge queue above which the partition is paused."""
        return merge.MAX_BUFFER_BYTES // max(1, len(self._get_fetch_positions()))

    def _pause_partitions(self, polled: set[TopicPartition]) -> None:
        """Pause each of the `polled` partitions whose queue is full, even if it was paused before a rebalance."""
        if full := polled & self._merger.find_partitions_over(self._queue_capacity):
            self.consumer.pause(full)
            self._paused |= full

    def _resume_partitions(self) -> None:
        """Resume each paused partition whose queue is half empty. librdkafka discards its prefetch at each pause."""
        if self._paused and (drained := self._paused - self._merger.find_partitions_over(self._queue_capacity / 2)):
            self._refresh_positions()  # a position past a final transaction marker is unknown after the resume
            self.consumer.resume(drained)
            self._paused -= drained

    def _refresh_positions(self) -> None:
        """Advance past offsets that carry no message, such as transaction markers, and update the lag."""
        self._position_refresh_time, positions = time.monotonic(), self.consumer.get_positions()
        self._fetch_offsets |= {partition: offset for partition, offset in positions.items() if offset is not None}
        offsets = self.offsets
        end_offsets = {
            partition: self.consumer.get_end_offset(partition) or self._initial_ranges.get(partition, (0, 0))[1]
            for partition in positions
            if partition in offsets
        }
        self._lag = {partition: max(0, end - offsets[partition]) for partition, end in end_offsets.items()}

    def _is_at_end(self) -> bool:
        return _count_remaining_offsets(self._initial_ranges, self.offsets) == 0

    def _build_batch(self, partition_batches: list[PartitionBatch]) -> MessageBatch:
        messages = list(itertools.chain.from_iterable(fetched.messages for fetched in partition_batches))
        payloads = list(itertools.chain.from_iterable(fetched.values for fetched in partition_batches))
        if self.cluster.settings.registry_url:
            payloads = list(map(self._prepend_schema_id, messages, payloads, strict=True))
        values = pa.array(payloads, pa.binary())
        offsets = np.concatenate([fetched.offsets for fetched in partition_batches])
        partition_names = pa.DictionaryArray.from_arrays(
            np.repeat(np.arange(len(partition_batches)), [len(fetched.values) for fetched in partition_batches]),
            [f"{topic}:{index}" for topic, index in (fetched.partition for fetched in partition_batches)],
        )
        get_keys = functools.cache(lambda: list(map(self.consumer.get_key, messages)))
        batch = self._decoder.build_batch(values, partition_names, offsets, get_keys)
        self.skipped_count += values.null_count
        self.delete_count = self._decoder.delete_count
        return batch

    def _prepend_schema_id(self, message: Any, value: bytes | None) -> bytes | None:
        """Return `value` prefixed with the schema id header of `message`, if it has one."""
        prefix = dict(self.consumer.get_headers(message)).get(SCHEMA_ID_HEADER)
        return prefix + value if prefix and value is not None else value

    def commit(self, checkpoint_id: str) -> None:
        self._commit_offsets(wait=False)

    def _commit_offsets(self, wait: bool) -> None:
        try:
            if offsets := self.offsets:
                self.consumer.commit(offsets, wait)
        except KafkaError as error:
            log.warning("group offsets were not committed: %s", error)

    def get_progress(self) -> float | None:
        if not self._until_end:
            return None
        total_count = _count_remaining_offsets(self._initial_ranges, {})
        return 1 - _count_remaining_offsets(self._initial_ranges, self.offsets) / (total_count or 1)

    def get_lag(self) -> dict[TopicPartition, int]:
        return {} if self.error_message else self._lag

    def finish(self) -> None:
        if not self.cluster.is_transactional:
            self._commit_offsets(wait=True)

    def close(self) -> None:
        self.consumer.close()


class KafkaSource(_BaseKafkaSource):
    """Reads every partition from the offsets in the snapshot. Group offsets are committed only for lag monitors."""

    def __init__(
        self,
        cluster: KafkaCluster,
        topic_names: list[str],
        consumer: Consumer,
        saved_positions: dict[str, Any],
        start: str,
        until_end: bool,
        skip_lost: bool = False,
    ) -> None:
        """`start` is `earliest` or `latest`, and applies only to topics that are missing from `saved_positions`."""
        super().__init__(cluster, topic_names, consumer, until_end)
        self._saved_topics: dict[str, Any] = saved_positions.get("kafka", {})
        self._skip_lost = skip_lost
        self.is_replayable = True
        for (name, index), (first, end) in self._initial_ranges.items():
            saved_topic = self._saved_topics.get(name)
            if saved_topic:
                _validate_topic_id(name, self.topics[name], saved_topic["id"])
                self._fetch_offsets[name, index] = saved_topic["offsets"].get(index, first)
            else:
                self._fetch_offsets[name, index] = end if start == "latest" else first
        self._assign_offsets(self._initial_ranges)

    def _assign_offsets(self, offset_ranges: dict[TopicPartition, tuple[int, int]]) -> None:
        """Assign the fetch offsets. One outside `offset_ranges` raises, or with `skip_lost` is clamped."""
        for (name, index), (first, end) in offset_ranges.items():
            offset = self._fetch_offsets[name, index]
            if first <= offset <= end:
                continue
            problem = f"the next offset of {name}:{index} is {offset}, but the broker has offsets {first} to {end}"
            if not self._skip_lost:
                raise KafkaError(f"{problem}: records are past retention or were lost. {_SKIP_LOST_HINT}")
            self._fetch_offsets[name, index] = clamped = min(max(offset, first), end)
            log.warning("%s; skipping %s lost offsets", problem, f"{abs(clamped - offset):,}")
            self.is_replayable = False
        self.consumer.assign(self._fetch_offsets)
        end_offsets = {partition: end for partition, (_, end) in offset_ranges.items()}
        self._backlog.set_end_offsets(end_offsets, self._fetch_offsets)

    def _handle_out_of_range(self, error: OffsetOutOfRangeError) -> None:
        for name in self.topics:
            self._update_topic(name, self.cluster.describe_topic(name))
        self._assign_offsets(self.consumer.fetch_offset_ranges(list(self._fetch_offsets)))

    def _update_topic(self, name: str, topic: TopicMetadata) -> None:
        previous = self.topics[name]
        _validate_topic_id(name, topic, previous.id)
        self.topics[name] = TopicMetadata(topic.id, max(topic.partition_count, previous.partition_count))
        if topic.partition_count > previous.partition_count:
            log.info("topic %s now has %d partitions", name, topic.partition_count)
            self.is_multi_partition = True
            self._fetch_offsets = dict.fromkeys(_list_partitions(self.topics), 0) | self._fetch_offsets
            self.consumer.assign(self._fetch_offsets)

    def position(self) -> dict[str, Any]:
        positions: dict[str, Any] = {name: {"id": topic.id, "offsets": {}} for name, topic in self.topics.items()}
        for (name, index), offset in self.offsets.items():
            positions[name]["offsets"][index] = offset
        return {"kafka": self._saved_topics | positions}

    def commit(self, checkpoint_id: str) -> None:
        if self.cluster.is_transactional:
            self.cluster.commit_transaction(self.offsets, checkpoint_id, self.consumer)
        else:
            super().commit(checkpoint_id)


class KafkaGroupSource(_BaseKafkaSource):
    """Reads the partitions that its consumer group assigns to it, from the group's committed offsets."""

    def __init__(self, cluster: KafkaCluster, topic_names: list[str], consumer: Consumer, until_end: bool) -> None:
        super().__init__(cluster, topic_names, consumer, until_end)
        self._assignment: set[TopicPartition] = set()
        #: While merging, the offset at which the consumer started in each assigned partition.
        self._start_offsets: dict[TopicPartition, int] = {}
        #: `_poll` drops each partition's messages below this offset.
        self._min_offsets: dict[TopicPartition, int] = {}
        if consumer.start == "latest":
            self._start_new_topics_at_end()
        consumer.subscribe(topic_names)

    def _start_new_topics_at_end(self) -> None:
        """Commit the end offsets of each topic for which the group has no offset.

        Any partition that has no committed offset after this was added later, and is read from its start.
        """
        end_offsets = self._fetch_new_topic_end_offsets()
        try:
            if end_offsets:
                self.consumer.commit(end_offsets, wait=True)
        except KafkaError as error:
            # An active group accepts commits only from its members, one of which may have just made this commit.
            self._min_offsets = self._fetch_new_topic_end_offsets()
            if self._min_offsets:
                log.warning("the end offsets were not committed (%s); earlier messages are read and dropped", error)

    def _fetch_new_topic_end_offsets(self) -> dict[TopicPartition, int]:
        known_topics = {name for name, _ in self.consumer.fetch_committed(list(self._initial_ranges))}
        return {
            (name, index): end for (name, index), (_, end) in self._initial_ranges.items() if name not in known_topics
        }

    def _update_topic(self, name: str, topic: TopicMetadata) -> None:
        if not topic.matches_id(self.topics[name].id):  # `_poll` would drop its messages as duplicates
            raise KafkaError(f"topic {name!r} was deleted and re-created; restart the replica")

    def _poll(self, limit: int, timeout: float) -> list[PartitionBatch]:
        """Poll without duplicates. A rebalance rewinds each partition to its last committed offset."""
        polled = super()._poll(limit, timeout)
        self._update_assignment()
        if self.is_multi_partition and self._merger.is_enabled:
            self._track_new_partitions()
            polled = [fetched for fetched in polled if fetched.partition in self._assignment]
        partition_batches = []
        for fetched in polled:
            start = int(fetched.offsets.searchsorted(self._min_offsets.get(fetched.partition, 0)))
            if start < len(fetched.offsets):
                self._min_offsets[fetched.partition] = int(fetched.offsets[-1]) + 1
                partition_batches.append(
                    PartitionBatch(
                        fetched.partition, fetched.offsets[start:], fetched.values[start:], fetched.messages[start:]
                    )
                )
        return partition_batches

    def _update_assignment(self) -> None:
        """Forget the revoked partitions. Their next owner reads the buffered messages, which no commit has covered."""
        self._assignment = self.consumer.get_assignment()
        for partition, offset in self._merger.get_head_offsets().items():
            if partition not in self._assignment:
                self._merger.discard(partition)
                self._min_offsets[partition] = offset
        for offsets in self._fetch_offsets, self._start_offsets:
            for partition in offsets.keys() - self._assignment:
                del offsets[partition]

    def _track_new_partitions(self) -> None:
        """Find out which of the newly assigned partitions have a backlog."""
        new_partitions = list(self._assignment - self._start_offsets.keys())
        if not new_partitions:
            return
        try:
            committed = self.consumer.fetch_committed(new_partitions)
        except KafkaError as error:
            log.warning("group offsets could not be fetched: %s", error)
            committed = {}
        for partition in new_partitions:
            first_offset = self._initial_ranges.get(partition, (0, 0))[0]
            self._start_offsets[partition] = max(first_offset, committed.get(partition, (0, ""))[0])
        self._backlog.refresh(self._get_fetch_positions())

    def _get_fetch_positions(self) -> dict[TopicPartition, int]:
        return self._start_offsets | self._fetch_offsets

    def _is_at_end(self) -> bool:
        ranges = {
            partition: bounds for partition, bounds in self._initial_ranges.items() if partition in self._assignment
        }
        unread_partitions = [partition for partition in ranges if partition not in self._fetch_offsets]
        committed = self.consumer.fetch_committed(unread_partitions) if unread_partitions else {}
        offsets = {partition: offset for partition, (offset, _) in committed.items()} | self.offsets
        return bool(ranges) and _count_remaining_offsets(ranges, offsets) == 0

    def position(self) -> dict[str, Any]:
        return {"group": sorted(self.offsets.items())}

    def commit(self, checkpoint_id: str) -> None:
        self._refresh_positions()
        self._update_assignment()  # the offset of a revoked partition must not be committed
        super().commit(checkpoint_id)


def fetch_committed_checkpoint_id(cluster: KafkaCluster, topic_names: list[str], consumer: Consumer) -> str | None:
    """Fetch the checkpoint id that the group's last transaction committed as offset metadata, if any."""
    committed = consumer.fetch_committed(_list_partitions(_describe_topics(cluster, topic_names)))
    checkpoint_ids = [metadata for _, metadata in committed.values() if metadata.partition(":")[0].isdigit()]
    return max(checkpoint_ids, key=lambda checkpoint_id: int(checkpoint_id.partition(":")[0]), default=None)


def _describe_topics(cluster: KafkaCluster, topic_names: list[str]) -> dict[str, TopicMetadata]:
    return {name: cluster.describe_topic(name) for name in topic_names}


def _list_partitions(topics: dict[str, TopicMetadata]) -> list[TopicPartition]:
    return [(name, index) for name, topic in topics.items() for index in range(topic.partition_count)]


def _count_remaining_offsets(ranges: dict[TopicPartition, tuple[int, int]], offsets: dict[TopicPartition, int]) -> int:
    """Count the offsets in `ranges` at or after `offsets`. Gaps make this an upper bound on the message count."""
    return sum(max(0, end - offsets.get(partition, first)) for partition, (first, end) in ranges.items())


def _validate_topic_id(name: str, topic: TopicMetadata, expected_id: str) -> None:
    if not topic.matches_id(expected_id):
        raise KafkaError(
            f"topic {name!r} was deleted and re-created, so its saved offsets are invalid."
            " Use --reset-source to keep the model and read from the --start position"
        )
