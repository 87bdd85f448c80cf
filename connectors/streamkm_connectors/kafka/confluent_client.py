"""The adapter for confluent-kafka."""

import contextlib
import itertools
import logging
import operator
from collections.abc import Collection, Iterator
from typing import Any

import confluent_kafka as kafka
import confluent_kafka.admin
import numpy as np

from streamkm_connectors.kafka import client
from streamkm_connectors.kafka.client import DELIVERY_TIMEOUT_SECONDS, KafkaError, OffsetOutOfRangeError, TopicPartition
from streamkm_connectors.kafka.settings import KafkaSettings

_ErrorCode: Any = kafka.KafkaError
_Message: Any = kafka.Message
_FENCED_HINT = "as happens when another instance has fenced this producer"
_METADATA_MAX_AGE_MS = 180_000


class _BaseClient:
    """The configuration and the error translation that the admin client, the consumer and the producer share."""

    def __init__(self, servers: str, settings: KafkaSettings) -> None:
        self._servers = servers
        #: librdkafka reports the cause of a connection failure only to `error_cb`; the call itself times out.
        self._last_callback_error = ""
        config = {
            "bootstrap.servers": servers,
            "client.id": settings.client_id,
            "reconnect.backoff.max.ms": 1000,
            "socket.keepalive.enable": True,
            "connections.max.idle.ms": settings.max_idle_ms,
            "metadata.max.age.ms": _METADATA_MAX_AGE_MS,
            "socket.nagle.disable": True,
            "allow.auto.create.topics": False,
            "security.protocol": settings.security_protocol,
            "sasl.mechanism": settings.sasl_mechanism,
            "sasl.username": settings.username,
            "sasl.password": settings.password,
            "ssl.ca.pem": settings.tls.ca_certificates,
            "ssl.certificate.pem": settings.tls.certificate_chain,
            "ssl.key.pem": settings.tls.private_key,
            "ssl.key.password": settings.tls.key_password,
            "ssl.endpoint.identification.algorithm": "https" if settings.tls.check_hostname else "none",
            "error_cb": self._record_error,
            "logger": logging.getLogger("kafka"),
        }
        if settings.oauth:
            settings.oauth.get_token()  # fail here, where the cause can be reported
            config |= {
                "sasl.oauthbearer.method": "oidc",
                "sasl.oauthbearer.token.endpoint.url": settings.oauth.endpoint_url,
                "sasl.oauthbearer.client.id": settings.oauth.client_id,
                "sasl.oauthbearer.client.secret": settings.oauth.client_secret,
                "sasl.oauthbearer.scope": settings.oauth.scope,
                "sasl.oauthbearer.extensions": ",".join(map("=".join, settings.oauth.extensions.items())) or None,
            }
        self._config: dict[str, Any] = {key: value for key, value in config.items() if value is not None}

    def _record_error(self, error: Any) -> None:
        if error.code() != _ErrorCode._ALL_BROKERS_DOWN:
            self._last_callback_error = error.str()

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except kafka.KafkaException as exception:
            error = exception.args[0]
            if error.code() in (_ErrorCode._AUTO_OFFSET_RESET, _ErrorCode.OFFSET_OUT_OF_RANGE):
                raise OffsetOutOfRangeError(error.str()) from None
            if error.code() in (_ErrorCode.INVALID_PRODUCER_EPOCH, _ErrorCode._PURGE_QUEUE, _ErrorCode._PURGE_INFLIGHT):
                raise KafkaError(f"Kafka at {self._servers}: {error.str()}, {_FENCED_HINT}") from None
            is_generic = error.code() in (_ErrorCode._TIMED_OUT, _ErrorCode._TRANSPORT, _ErrorCode._FATAL)
            cause = (is_generic and self._last_callback_error) or error.str()
            raise KafkaError(f"Kafka at {self._servers}: {cause}") from None
        except TimeoutError:
            raise KafkaError(f"Kafka at {self._servers}: the request timed out") from None
        except SystemError:  # confluent-kafka discards a fatal error when delivery reports follow it
            raise KafkaError(f"Kafka at {self._servers}: the client had a fatal error, {_FENCED_HINT}") from None


def _convert_offsets(offsets: dict[TopicPartition, int], metadata: str = "") -> list[Any]:
    return [kafka.TopicPartition(*partition, offset, metadata) for partition, offset in offsets.items()]


class Admin(_BaseClient, client.Admin):
    def __init__(self, servers: str, settings: KafkaSettings) -> None:
        super().__init__(servers, settings)
        with self._translate_errors():
            self._admin: Any = confluent_kafka.admin.AdminClient(self._config)

    def describe_topic(self, name: str) -> client.TopicMetadata | None:
        topics = kafka.TopicCollection([name])
        future = self._admin.describe_topics(topics, request_timeout=client.REQUEST_TIMEOUT_SECONDS)[name]
        exception = future.exception()
        self._admin.poll(0)
        if exception is not None and exception.args[0].code() == _ErrorCode.UNKNOWN_TOPIC_OR_PART:
            return None
        with self._translate_errors():
            description = future.result()
        id_words = description.topic_id.get_most_significant_bits(), description.topic_id.get_least_significant_bits()
        return client.TopicMetadata("".join(f"{word % 2**64:016x}" for word in id_words), len(description.partitions))

    def fetch_end_offsets(self, partitions: list[TopicPartition]) -> dict[TopicPartition, int]:
        specs = {
            kafka.TopicPartition(*partition): confluent_kafka.admin.OffsetSpec.latest() for partition in partitions
        }
        with self._translate_errors():
            futures = self._admin.list_offsets(
                specs,
                isolation_level=kafka.IsolationLevel.READ_COMMITTED,
                request_timeout=client.REQUEST_TIMEOUT_SECONDS,
            )
            return {(entry.topic, entry.partition): future.result().offset for entry, future in futures.items()}

    def fetch_max_message_bytes(self, name: str) -> int | None:
        resource = confluent_kafka.admin.ConfigResource("topic", name)
        with contextlib.suppress(kafka.KafkaException, KeyError):
            future = self._admin.describe_configs([resource], request_timeout=client.REQUEST_TIMEOUT_SECONDS)[resource]
            return int(future.result()["max.message.bytes"].value)
        return None

    def close(self) -> None:
        del self._admin


class Consumer(_BaseClient, client.Consumer):
    def __init__(self, servers: str, settings: KafkaSettings, group_id: str, start: str | None) -> None:
        super().__init__(servers, settings)
        self.start = start
        consumer_config = {
            "group.id": group_id,
            "group.protocol": "classic",
            "enable.auto.commit": False,
            "auto.offset.reset": "earliest" if start else "error",
            "isolation.level": "read_committed",
            "session.timeout.ms": 10_000,
            "heartbeat.interval.ms": 1000,
            "topic.metadata.refresh.interval.ms": 10_000,
            "fetch.wait.max.ms": client.FETCH_WAIT_MS,
            "fetch.queue.backoff.ms": 5,
            "queued.max.messages.kbytes": 16_384,
            "check.crcs": True,
        }
        with self._translate_errors():
            self._consumer: Any = kafka.Consumer(self._config | consumer_config)

    def get_key(self, message: Any) -> bytes | None:
        return message.key()

    def get_headers(self, message: Any) -> list[tuple[str, bytes]]:
        return message.headers() or []

    def fetch_offset_ranges(self, partitions: list[TopicPartition]) -> dict[TopicPartition, tuple[int, int]]:
        timeout = client.REQUEST_TIMEOUT_SECONDS
        with self._translate_errors():
            return {
                partition: self._consumer.get_watermark_offsets(kafka.TopicPartition(*partition), timeout)
                for partition in partitions
            }

    def assign(self, offsets: dict[TopicPartition, int]) -> None:
        self._consumer.assign(_convert_offsets(offsets))

    def subscribe(self, topics: list[str]) -> None:
        self._consumer.subscribe(topics)

    def poll(self, limit: int, timeout: float) -> list[client.PartitionBatch]:
        with self._translate_errors():
            # `consume` would block until it has `limit` messages, so block for one and then drain the queue.
            first_message = self._consumer.poll(timeout)
            messages = [] if first_message is None else [first_message, *self._consumer.consume(limit - 1, 0)]
            errors = list(filter(None, map(_Message.error, messages)))
            for error in errors:
                if not error.retriable() and error.code() not in (
                    _ErrorCode._TRANSPORT,
                    _ErrorCode.UNKNOWN_TOPIC_OR_PART,
                    _ErrorCode._MAX_POLL_EXCEEDED,
                ):
                    raise kafka.KafkaException(error)
        if errors:
            messages = [message for message in messages if not message.error()]
        if not messages:
            return []
        offsets = np.fromiter(map(_Message.offset, messages), np.int64)
        values = list(map(_Message.value, messages))
        topic_pairs = itertools.pairwise(map(_Message.topic, messages))
        is_boundary = np.diff(np.fromiter(map(_Message.partition, messages), np.int32)) != 0
        is_boundary |= np.fromiter(itertools.starmap(operator.ne, topic_pairs), bool)
        return [
            client.PartitionBatch(
                (messages[start].topic(), messages[start].partition()),
                offsets[start:stop],
                values[start:stop],
                messages[start:stop],
            )
            for start, stop in itertools.pairwise([0, *(np.flatnonzero(is_boundary) + 1).tolist(), len(messages)])
        ]

    def pause(self, partitions: Collection[TopicPartition]) -> None:
        with self._translate_errors():
            self._consumer.pause([kafka.TopicPartition(*partition) for partition in partitions])

    def resume(self, partitions: Collection[TopicPartition]) -> None:
        entries = [kafka.TopicPartition(*partition) for partition in partitions]
        with self._translate_errors():
            self._consumer.resume(entries)
            # An idle broker thread notices a resume up to a second later, but a seek wakes it. The seek omits the
            # leader epoch, whose validation would take another request.
            for position in self._consumer.position(entries):
                if position.offset >= 0:
                    with contextlib.suppress(kafka.KafkaException):  # raised during a rebalance
                        self._consumer.seek(kafka.TopicPartition(position.topic, position.partition, position.offset))

    def get_assignment(self) -> set[TopicPartition]:
        return {(entry.topic, entry.partition) for entry in self._consumer.assignment()}

    def get_positions(self) -> dict[TopicPartition, int | None]:
        positions = self._consumer.position(self._consumer.assignment())
        return {(entry.topic, entry.partition): entry.offset if entry.offset >= 0 else None for entry in positions}

    def get_end_offset(self, partition: TopicPartition) -> int | None:
        end_offset: int = self._consumer.get_watermark_offsets(kafka.TopicPartition(*partition), cached=True)[1]
        return end_offset if end_offset >= 0 else None

    def commit(self, offsets: dict[TopicPartition, int], wait: bool) -> None:
        with self._translate_errors():
            self._consumer.commit(offsets=_convert_offsets(offsets), asynchronous=not wait)

    def fetch_committed(self, partitions: list[TopicPartition]) -> dict[TopicPartition, tuple[int, str]]:
        requested = [kafka.TopicPartition(*partition) for partition in partitions]
        with self._translate_errors():
            entries = self._consumer.committed(requested, 4 * client.REQUEST_TIMEOUT_SECONDS)
        return {
            (entry.topic, entry.partition): (entry.offset, entry.metadata or "")
            for entry in entries
            if entry.offset >= 0
        }

    def close(self) -> None:
        self._consumer.close()


class Producer(_BaseClient, client.Producer):
    def __init__(
        self, servers: str, settings: KafkaSettings, transactional_id: str | None, limits: client.ProducerLimits
    ) -> None:
        super().__init__(servers, settings)
        self._delivery_error: Any = None
        producer_config = {
            "enable.idempotence": True,
            "linger.ms": 1,
            # Otherwise an outage discards the known brokers, and a transaction blocks forever on its old coordinator.
            "metadata.recovery.strategy": "none",
            "compression.type": settings.compression_type or "none",
            "message.max.bytes": max(1000, limits.max_message_bytes),
            "batch.size": limits.max_batch_bytes,
            "partitioner": "murmur2_random",  # matches the Java client and kafka-python
            "request.timeout.ms": settings.request_timeout_ms,
            "queue.buffering.max.kbytes": 32_768,
            "delivery.report.only.error": True,
            "on_delivery": lambda error, _: setattr(self, "_delivery_error", error),
        }
        producer_config |= (
            {"transactional.id": transactional_id}
            if transactional_id
            else {"delivery.timeout.ms": DELIVERY_TIMEOUT_SECONDS * 1000}
        )
        with self._translate_errors():
            self._producer: Any = kafka.Producer(self._config | producer_config)
            if transactional_id:
                self._producer.init_transactions(4 * client.REQUEST_TIMEOUT_SECONDS)

    def send(self, topic: str, values: list[bytes], keys: list[bytes]) -> None:
        with self._translate_errors():
            self._producer.poll(0)  # raises the cause of any fatal error
            for value, key in zip(values, keys, strict=True):
                try:
                    self._producer.produce(topic, value, key)
                except kafka.KafkaException:
                    self._producer.poll(0.1)
                    raise
                except BufferError:
                    self.flush()
                    self._producer.produce(topic, value, key)
            if self._delivery_error:
                raise kafka.KafkaException(self._delivery_error)

    def count_undelivered(self) -> int:
        return len(self._producer)

    def flush(self) -> None:
        with self._translate_errors():
            if self._producer.flush(DELIVERY_TIMEOUT_SECONDS + client.REQUEST_TIMEOUT_SECONDS) or self._delivery_error:
                raise kafka.KafkaException(self._delivery_error or _ErrorCode(_ErrorCode._TIMED_OUT))

    def begin_transaction(self) -> None:
        with self._translate_errors():
            self._producer.begin_transaction()

    def commit_transaction(self, offsets: dict[TopicPartition, int], metadata: str, consumer: Any) -> None:
        group_metadata = consumer._consumer.consumer_group_metadata()
        step_timeout = DELIVERY_TIMEOUT_SECONDS / 2

        def commit() -> None:
            self._producer.send_offsets_to_transaction(
                _convert_offsets(offsets, metadata), group_metadata, step_timeout
            )
            self._producer.commit_transaction(step_timeout)

        with self._translate_errors():
            client.call_with_timeout(commit, DELIVERY_TIMEOUT_SECONDS + client.REQUEST_TIMEOUT_SECONDS)

    def close(self) -> None:
        self._producer.purge()
