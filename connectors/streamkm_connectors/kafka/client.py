"""The interface that each client library's adapter implements. Adapters raise `KafkaError`."""

import abc
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from numpy import ndarray

from streamkm_connectors.errors import StreamKMError

#: A topic name and a partition index.
TopicPartition = tuple[str, int]
#: A broker that takes longer to respond counts as unreachable.
REQUEST_TIMEOUT_SECONDS = 8
#: How long the broker holds a fetch that has no messages. A resumed partition is not fetched until it returns.
FETCH_WAIT_MS = 100
#: How long a produced message is retried, and so the longest outage that a producer tolerates.
DELIVERY_TIMEOUT_SECONDS = 120
#: The limit for a topic whose `max.message.bytes` cannot be read.
DEFAULT_MAX_MESSAGE_BYTES = 1_000_000
SCHEMA_ID_HEADER = "__value_schema_id"


class KafkaError(StreamKMError):
    """A failure of a Kafka client or broker."""


class OffsetOutOfRangeError(KafkaError):
    """The next offset to read is outside the range that the broker retains."""


def call_with_timeout(function: Callable[[], Any], timeout: float) -> Any:
    """Return `function()`, or raise `TimeoutError` after `timeout` seconds and abandon the call on a daemon thread.

    Some client calls have no timeout parameter, and others exceed theirs.
    """
    future: Future[Any] = Future()

    def run_function() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run_function, daemon=True).start()
    return future.result(timeout)


@dataclass(frozen=True)
class ProducerLimits:
    """The smallest and the largest `max.message.bytes` of the output topics, which share one producer."""

    max_batch_bytes: int = DEFAULT_MAX_MESSAGE_BYTES
    max_message_bytes: int = DEFAULT_MAX_MESSAGE_BYTES


@dataclass(frozen=True)
class TopicMetadata:
    id: str
    """Empty or all zeros on a broker older than Kafka 2.8."""
    partition_count: int

    def matches_id(self, other_id: str) -> bool:
        """Return whether `other_id` can identify this topic. An unknown id matches any id."""
        return self.id == other_id or not (self.id.strip("0") and other_id.strip("0"))


@dataclass(frozen=True)
class PartitionBatch:
    """Consecutive messages of one partition. The value of a tombstone is None."""

    partition: TopicPartition
    offsets: ndarray
    values: list[bytes | None]
    messages: list[Any]
    """The client library's message objects."""


class Admin(abc.ABC):
    @abc.abstractmethod
    def describe_topic(self, name: str) -> TopicMetadata | None:
        """Fetch the current metadata of topic `name`, or return None if it does not exist."""

    @abc.abstractmethod
    def fetch_end_offsets(self, partitions: list[TopicPartition]) -> dict[TopicPartition, int]:
        """Fetch the last stable offset of each of `partitions`. A consumer's request would wait for its long poll."""

    @abc.abstractmethod
    def fetch_max_message_bytes(self, name: str) -> int | None:
        """Fetch `max.message.bytes` of topic `name`, or return None if it cannot be read, as without the ACL."""

    @abc.abstractmethod
    def close(self) -> None: ...


class Consumer(abc.ABC):
    #: The `--start` of a consumer that subscribes to its group, or None for one with manual assignment. The client's
    #: reset policy is never `latest`, which would also apply to added partitions and to out-of-range offsets.
    start: str | None

    @property
    def is_rebalancing(self) -> bool:
        """Whether the consumer must rejoin its group, and until then reports an assignment that may be out of date."""
        return False

    @abc.abstractmethod
    def get_key(self, message: Any) -> bytes | None: ...

    @abc.abstractmethod
    def get_headers(self, message: Any) -> list[tuple[str, bytes]]: ...

    @abc.abstractmethod
    def fetch_offset_ranges(self, partitions: list[TopicPartition]) -> dict[TopicPartition, tuple[int, int]]:
        """Fetch each partition's earliest offset and its end offset, which follows its last committed message."""

    @abc.abstractmethod
    def assign(self, offsets: dict[TopicPartition, int]) -> None: ...

    @abc.abstractmethod
    def subscribe(self, topics: list[str]) -> None: ...

    @abc.abstractmethod
    def poll(self, limit: int, timeout: float) -> list[PartitionBatch]:
        """Return up to `limit` messages as soon as one is available, or none after `timeout` seconds."""

    @abc.abstractmethod
    def pause(self, partitions: Collection[TopicPartition]) -> None:
        """Stop fetching `partitions`. A rebalance or `assign` may or may not resume them."""

    @abc.abstractmethod
    def resume(self, partitions: Collection[TopicPartition]) -> None:
        """Fetch `partitions` again, after their last polled messages. They need not be paused, or still assigned.

        Their positions may be unknown until their next messages.
        """

    @abc.abstractmethod
    def get_assignment(self) -> set[TopicPartition]: ...

    @abc.abstractmethod
    def get_positions(self) -> dict[TopicPartition, int | None]:
        """Return the next offset of each assigned partition, past any transaction markers, or None if unknown."""

    @abc.abstractmethod
    def get_end_offset(self, partition: TopicPartition) -> int | None:
        """Return the end offset of `partition` as of the last fetch, or None if unknown."""

    @abc.abstractmethod
    def commit(self, offsets: dict[TopicPartition, int], wait: bool) -> None: ...

    @abc.abstractmethod
    def fetch_committed(self, partitions: list[TopicPartition]) -> dict[TopicPartition, tuple[int, str]]:
        """Fetch the group's committed offset and its metadata, for each of `partitions` that has one."""

    @abc.abstractmethod
    def close(self) -> None: ...


class Producer(abc.ABC):
    """A producer with a transactional id fences earlier producers with that id when it is constructed."""

    @abc.abstractmethod
    def send(self, topic: str, values: list[bytes], keys: list[bytes]) -> None:
        """Queue messages for `topic`. Blocks while the send buffer is full."""

    @abc.abstractmethod
    def count_undelivered(self) -> int: ...

    @abc.abstractmethod
    def flush(self) -> None:
        """Wait for all queued messages, and raise `KafkaError` unless each was delivered."""

    @abc.abstractmethod
    def begin_transaction(self) -> None: ...

    @abc.abstractmethod
    def commit_transaction(self, offsets: dict[TopicPartition, int], metadata: str, consumer: Consumer) -> None:
        """Commit the open transaction, together with `offsets` and their `metadata` for the group of `consumer`."""

    @abc.abstractmethod
    def close(self) -> None: ...
