"""The connections to one Kafka cluster, and the sink that writes to its topics through a shared producer."""

import hashlib
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from streamkm_connectors.errors import UsageError
from streamkm_connectors.formats.encode import Rows, encode_json_lines, truncate_row
from streamkm_connectors.kafka import client, kafka_python_client
from streamkm_connectors.kafka.client import DEFAULT_MAX_MESSAGE_BYTES, KafkaError, TopicMetadata, TopicPartition
from streamkm_connectors.kafka.settings import KafkaSettings
from streamkm_connectors.protocols import Sink

#: The size of a record batch with one message, excluding that message's key and value.
_BATCH_OVERHEAD_BYTES = 200
#: A longer key is replaced with its SHA-256 digest.
_MAX_KEY_BYTES = 256


def _import_adapter(client_name: str) -> ModuleType:
    if client_name == "kafka-python":
        return kafka_python_client
    try:
        from streamkm_connectors.kafka import confluent_client
    except ImportError:
        raise UsageError("--kafka-client confluent requires the `confluent` extra, which is not installed") from None
    return confluent_client


class KafkaCluster:
    def __init__(self, servers: str, settings: KafkaSettings, output_topics: Sequence[str] = ()) -> None:
        """Connect to the bootstrap `servers`. The producer's size limits are those of `output_topics`."""
        self.servers = servers
        self.settings = settings
        self._adapter = _import_adapter(settings.client_name)
        self.admin: client.Admin = self._adapter.Admin(servers, settings)
        self.max_message_bytes = {
            name: self.admin.fetch_max_message_bytes(name) or DEFAULT_MAX_MESSAGE_BYTES for name in output_topics
        }
        sizes = self.max_message_bytes.values()
        self._limits = client.ProducerLimits(min(sizes), max(sizes)) if sizes else client.ProducerLimits()
        self._producer: client.Producer | None = None
        self.is_transactional = self._is_in_transaction = False

    def describe_topic(self, name: str) -> TopicMetadata:
        """Fetch the metadata of topic `name`, and raise `KafkaError` if it does not exist."""
        metadata = self.admin.describe_topic(name)
        if metadata is None:
            raise KafkaError(f"there is no topic {name!r} on {self.servers}; create it, or check its name")
        return metadata

    def create_consumer(self, group_id: str, start: str | None = None) -> client.Consumer:
        """Create a consumer. `start` is `earliest` or `latest` if it will subscribe, or None for manual assignment."""
        consumer: client.Consumer = self._adapter.Consumer(self.servers, self.settings, group_id, start)
        return consumer

    def init_transactions(self, transactional_id: str) -> None:
        """Fence any earlier producer with `transactional_id`, and wait until its open transaction commits or aborts."""
        self._producer = self._adapter.Producer(self.servers, self.settings, transactional_id, self._limits)
        self.is_transactional = True

    def get_producer(self) -> client.Producer:
        """Return the shared producer, which is created on first use."""
        if self._producer is None:
            self._producer = self._adapter.Producer(self.servers, self.settings, None, self._limits)
        assert self._producer is not None
        return self._producer

    def send(self, topic: str, values: list[bytes], keys: list[bytes]) -> None:
        self._ensure_transaction()
        self.get_producer().send(topic, values, keys)

    def commit_transaction(self, offsets: dict[TopicPartition, int], metadata: str, consumer: client.Consumer) -> None:
        self._ensure_transaction()
        self.get_producer().commit_transaction(offsets, metadata, consumer)
        self._is_in_transaction = False

    def _ensure_transaction(self) -> None:
        if self.is_transactional and not self._is_in_transaction:
            self.get_producer().begin_transaction()
            self._is_in_transaction = True

    def close(self) -> None:
        self.admin.close()
        if self._producer is not None:
            self._producer.close()


class KafkaSink(Sink):
    """Writes each row to an existing topic as one JSON message."""

    uses_message_keys = True

    def __init__(self, cluster: KafkaCluster, topic: str) -> None:
        self.cluster = cluster
        self.topic = topic
        cluster.describe_topic(topic)
        cluster.get_producer()

    @property
    def undelivered_count(self) -> int:
        """The number of undelivered messages of all sinks that share the producer."""
        return self.cluster.get_producer().count_undelivered()

    def write(self, rows: Rows) -> None:
        self.write_keyed(rows, [b""] * len(rows))

    def write_keyed(self, rows: Rows, keys: list[bytes]) -> None:
        max_bytes = self.cluster.max_message_bytes.get(self.topic, DEFAULT_MAX_MESSAGE_BYTES) - _BATCH_OVERHEAD_BYTES
        keys = [key if len(key) <= _MAX_KEY_BYTES else hashlib.sha256(key).digest() for key in keys]
        lines = encode_json_lines(rows).splitlines()
        values = [truncate_row(line, max_bytes - len(key)) for line, key in zip(lines, keys, strict=True)]
        self.cluster.send(self.topic, values, keys)

    def flush(self) -> Any:
        self.cluster.get_producer().flush()
