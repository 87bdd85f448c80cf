"""The adapter for kafka-python."""

import contextlib
import logging.handlers
import ssl
from collections import deque
from collections.abc import Collection, Iterator
from typing import Any

import kafka
import numpy as np
from kafka.admin import ConfigResource
from kafka.net.sasl.oauth import AbstractTokenProvider

from streamkm_connectors.kafka import client
from streamkm_connectors.kafka.client import DELIVERY_TIMEOUT_SECONDS, KafkaError, OffsetOutOfRangeError, TopicPartition
from streamkm_connectors.kafka.oauth import OAuthClient
from streamkm_connectors.kafka.settings import KafkaSettings

_MAX_PENDING_SENDS = 20_000


@contextlib.contextmanager
def _translate_errors(servers: str) -> Iterator[None]:
    try:
        yield
    except kafka.errors.OffsetOutOfRangeError as error:
        raise OffsetOutOfRangeError(str(error)) from None
    except (kafka.errors.KafkaError, ssl.SSLError, TimeoutError) as error:
        raise KafkaError(f"Kafka at {servers}: {str(error) or 'the request timed out'}") from None


def _rank_connection_error(error: Exception) -> int:
    """Return 0 for an authentication or TLS error, 2 for a timeout, and 1 otherwise. Lower is more informative.

    The bootstrap deadline interrupts the last attempt, so a timeout is logged whatever the cause was.
    """
    for cause in error, error.__context__, *error.args:  # `KafkaConnectionError` wraps its cause in either way
        match cause:
            case kafka.errors.KafkaTimeoutError() | kafka.errors.RequestTimedOutError() | TimeoutError():
                return 2
            case ssl.SSLEOFError() | ssl.SSLZeroReturnError():
                return 1
            case kafka.errors.SaslAuthenticationFailedError() | ssl.SSLError():
                return 0
    return 1


@contextlib.contextmanager
def _explain_bootstrap_failure(settings: KafkaSettings) -> Iterator[None]:
    """Add the cause to a bootstrap error. kafka-python only logs the cause, and then raises a timeout."""
    handler = logging.handlers.BufferingHandler(1000)
    logger = logging.getLogger("kafka.net")
    logger.addHandler(handler)
    try:
        yield
    except KafkaError as error:
        logged_errors = [arg for record in handler.buffer for arg in record.args or () if isinstance(arg, Exception)]
        cause = str(min(logged_errors, key=_rank_connection_error, default="no response"))
        # kafka-python discards a SASL error response that arrives together with the end of the stream, and has no
        # exception type or code for a connection that the broker closed.
        if settings.uses_sasl and "disconnected" in cause:
            cause = "authentication failed: the broker closed the connection, as for a wrong user name or password"
        raise KafkaError(f"{error} ({cause}); check the address, and any TLS and authentication settings") from None
    finally:
        logger.removeHandler(handler)


class _TokenProvider(AbstractTokenProvider):
    def __init__(self, oauth: OAuthClient) -> None:
        self._oauth = oauth

    def token(self) -> str:
        return self._oauth.get_token()

    def extensions(self) -> dict[str, str]:
        return self._oauth.extensions


def _get_request_timeout_ms() -> int:
    return int(1000 * client.REQUEST_TIMEOUT_SECONDS)


def _build_common_config(servers: str, settings: KafkaSettings) -> dict[str, Any]:
    if settings.oauth:
        settings.oauth.get_token()  # fail here, where the cause can be reported
    return {
        "bootstrap_servers": servers.split(","),
        "bootstrap_timeout_ms": _get_request_timeout_ms(),
        "client_id": settings.client_id,
        "reconnect_backoff_max_ms": 1000,
        "security_protocol": settings.security_protocol,
        "ssl_context": settings.tls.create_context() if settings.uses_tls else None,
        "ssl_check_hostname": settings.tls.check_hostname,
        "connections_max_idle_ms": settings.max_idle_ms,
        "sasl_oauth_token_provider": settings.oauth and _TokenProvider(settings.oauth),
        "sasl_mechanism": settings.sasl_mechanism,
        "sasl_plain_username": settings.username,
        "sasl_plain_password": settings.password,
    }


def _disable_topic_creation(cluster_metadata: Any) -> None:
    """Set `allow_auto_create_topics`, which kafka-python accepts but does not pass to its `ClusterMetadata`."""
    cluster_metadata.config["allow_auto_create_topics"] = False


def _convert_offsets(offsets: dict[TopicPartition, int], metadata: str = "") -> dict[Any, Any]:
    return {
        kafka.TopicPartition(*partition): kafka.OffsetAndMetadata(offset, metadata, -1)
        for partition, offset in offsets.items()
    }


class Admin(client.Admin):
    def __init__(self, servers: str, settings: KafkaSettings) -> None:
        self._servers = servers
        with _explain_bootstrap_failure(settings), _translate_errors(servers):
            self._admin = kafka.KafkaAdminClient(
                **_build_common_config(servers, settings), request_timeout_ms=_get_request_timeout_ms()
            )

    def describe_topic(self, name: str) -> client.TopicMetadata | None:
        with _translate_errors(self._servers):
            (description,) = client.call_with_timeout(
                lambda: self._admin.describe_topics([name]), client.REQUEST_TIMEOUT_SECONDS
            )
            error_type = kafka.errors.for_code(description["error_code"])
            if error_type is kafka.errors.UnknownTopicOrPartitionError:
                return None
            if description["error_code"]:
                raise error_type(name)
        topic_id = str(description.get("topic_id") or "").replace("-", "")
        return client.TopicMetadata(topic_id, len(description["partitions"]))

    def fetch_end_offsets(self, partitions: list[TopicPartition]) -> dict[TopicPartition, int]:
        specs = {kafka.TopicPartition(*partition): kafka.OffsetSpec.LATEST for partition in partitions}
        with _translate_errors(self._servers):
            entries = client.call_with_timeout(
                lambda: self._admin.list_partition_offsets(specs, kafka.IsolationLevel.READ_COMMITTED),
                client.REQUEST_TIMEOUT_SECONDS,
            )
        return {tuple(partition): entry.offset for partition, entry in entries.items()}

    def fetch_max_message_bytes(self, name: str) -> int | None:
        resource = ConfigResource("topic", name, ["max.message.bytes"])
        with contextlib.suppress(kafka.errors.KafkaError, KeyError, TimeoutError):
            configs = client.call_with_timeout(
                lambda: self._admin.describe_configs([resource], config_filter="all"), client.REQUEST_TIMEOUT_SECONDS
            )
            return int(configs["topic"][name]["max.message.bytes"]["value"])
        return None

    def close(self) -> None:
        self._admin.close()


class Consumer(client.Consumer):
    def __init__(self, servers: str, settings: KafkaSettings, group_id: str, start: str | None) -> None:
        self.start = start
        self._servers = servers
        with _translate_errors(servers):
            self._consumer = kafka.KafkaConsumer(
                **_build_common_config(servers, settings),
                group_id=group_id,
                enable_auto_commit=False,
                auto_offset_reset="earliest" if start else "none",
                isolation_level="read_committed",
                allow_auto_create_topics=False,
                metrics_enabled=False,
                session_timeout_ms=10_000,
                heartbeat_interval_ms=1000,
                metadata_max_age_ms=10_000,
                fetch_max_wait_ms=client.FETCH_WAIT_MS,
                fetch_max_bytes=8 << 20,
            )
        _disable_topic_creation(self._consumer._cluster)

    @property
    def is_rebalancing(self) -> bool:
        return bool(self._consumer._coordinator.need_rejoin())

    def get_key(self, message: Any) -> bytes | None:
        return message.key

    def get_headers(self, message: Any) -> list[tuple[str, bytes]]:
        return message.headers or []

    def fetch_offset_ranges(self, partitions: list[TopicPartition]) -> dict[TopicPartition, tuple[int, int]]:
        requested = [kafka.TopicPartition(*partition) for partition in partitions]
        with _translate_errors(self._servers):
            start_offsets = self._consumer.beginning_offsets(requested, _get_request_timeout_ms())
            end_offsets = self._consumer.end_offsets(requested, _get_request_timeout_ms())
        return {tuple(partition): (start_offsets[partition], end_offsets[partition]) for partition in requested}

    def assign(self, offsets: dict[TopicPartition, int]) -> None:
        self._consumer.assign([kafka.TopicPartition(*partition) for partition in offsets])
        for partition, offset in offsets.items():
            self._consumer.seek(kafka.TopicPartition(*partition), offset)

    def subscribe(self, topics: list[str]) -> None:
        self._consumer.subscribe(topics)

    def poll(self, limit: int, timeout: float) -> list[client.PartitionBatch]:
        # kafka-python discards a group join that completes between two short polls.
        timeout = timeout if self._consumer.assignment() and not self.is_rebalancing else max(timeout, 2)
        with _translate_errors(self._servers):
            messages_by_partition = self._consumer.poll(int(timeout * 1000), limit)
        return [
            client.PartitionBatch(
                tuple(partition),
                np.array([message.offset for message in messages]),
                [message.value for message in messages],
                messages,
            )
            for partition, messages in messages_by_partition.items()
        ]

    def pause(self, partitions: Collection[TopicPartition]) -> None:
        for partition in partitions:
            with contextlib.suppress(KeyError):  # it is not assigned
                self._consumer.pause(kafka.TopicPartition(*partition))

    def resume(self, partitions: Collection[TopicPartition]) -> None:
        for partition in partitions:
            with contextlib.suppress(KeyError):  # it is not assigned
                self._consumer.resume(kafka.TopicPartition(*partition))

    def get_assignment(self) -> set[TopicPartition]:
        return set(map(tuple, self._consumer.assignment()))

    def get_positions(self) -> dict[TopicPartition, int | None]:
        positions: dict[TopicPartition, int | None] = {}
        for partition in self._consumer.assignment():
            positions[partition.topic, partition.partition] = None
            with contextlib.suppress(kafka.errors.KafkaError, AssertionError, KeyError):  # raised during a rebalance
                positions[partition.topic, partition.partition] = self._consumer.position(partition, 0)
        return positions

    def get_end_offset(self, partition: TopicPartition) -> int | None:
        with contextlib.suppress(kafka.errors.KafkaError, AssertionError, KeyError):
            end_offset: int | None = self._consumer.highwater(kafka.TopicPartition(*partition))
            return end_offset
        return None

    def commit(self, offsets: dict[TopicPartition, int], wait: bool) -> None:
        with _translate_errors(self._servers):
            if wait:
                self._consumer.commit(_convert_offsets(offsets), _get_request_timeout_ms())
            else:
                self._consumer.commit_async(_convert_offsets(offsets))

    def fetch_committed(self, partitions: list[TopicPartition]) -> dict[TopicPartition, tuple[int, str]]:
        timeout_ms = 4 * _get_request_timeout_ms()
        with _translate_errors(self._servers):
            entries = {
                partition: self._consumer.committed(kafka.TopicPartition(*partition), True, timeout_ms)
                for partition in partitions
            }
        return {partition: (entry.offset, entry.metadata or "") for partition, entry in entries.items() if entry}

    def close(self) -> None:
        self._consumer.close(autocommit=False, timeout_ms=2000)


class Producer(client.Producer):
    def __init__(
        self, servers: str, settings: KafkaSettings, transactional_id: str | None, limits: client.ProducerLimits
    ) -> None:
        self._servers = servers
        self._pending_sends = deque[Any]()
        with _translate_errors(servers):
            self._producer = kafka.KafkaProducer(
                **_build_common_config(servers, settings),
                transactional_id=transactional_id,
                compression_type=settings.compression_type,
                delivery_timeout_ms=DELIVERY_TIMEOUT_SECONDS * 1000,
                request_timeout_ms=min(settings.request_timeout_ms, DELIVERY_TIMEOUT_SECONDS * 900),
                batch_size=min(1 << 18, limits.max_batch_bytes),
                max_request_size=limits.max_message_bytes,
                metrics_enabled=False,
            )
            _disable_topic_creation(self._producer._metadata)
            if transactional_id:
                client.call_with_timeout(self._producer.init_transactions, 4 * client.REQUEST_TIMEOUT_SECONDS)

    def send(self, topic: str, values: list[bytes], keys: list[bytes]) -> None:
        with _translate_errors(self._servers):
            for value, key in zip(values, keys, strict=True):
                self._pending_sends.append(self._producer.send(topic, value, key))
                if len(self._pending_sends) > _MAX_PENDING_SENDS:
                    self._wait_for_oldest_send()
            while self._pending_sends and self._pending_sends[0].is_done:
                self._pending_sends.popleft().get()

    def count_undelivered(self) -> int:
        return sum(not future.is_done for future in self._pending_sends.copy())

    def flush(self) -> None:
        with _translate_errors(self._servers):
            while self._pending_sends:
                self._wait_for_oldest_send()

    def _wait_for_oldest_send(self) -> None:
        self._pending_sends.popleft().get(DELIVERY_TIMEOUT_SECONDS + client.REQUEST_TIMEOUT_SECONDS)

    def begin_transaction(self) -> None:
        with _translate_errors(self._servers):
            self._producer.begin_transaction()

    def commit_transaction(self, offsets: dict[TopicPartition, int], metadata: str, consumer: Any) -> None:
        def commit() -> None:
            group_metadata = consumer._consumer.group_metadata()
            self._producer.send_offsets_to_transaction(_convert_offsets(offsets, metadata), group_metadata)
            self._producer.commit_transaction()

        with _translate_errors(self._servers):
            client.call_with_timeout(commit, DELIVERY_TIMEOUT_SECONDS)

    def close(self) -> None:
        self._producer.close(timeout=1)
