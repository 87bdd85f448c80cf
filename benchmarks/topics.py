"""`streamkm run` on a local Kafka broker, with 30-field JSON records, alerts and snapshots."""

import contextlib
import json
import os
import subprocess
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import confluent_kafka
import kafka
import msgspec
import numpy as np
from river import anomaly, cluster

from benchmarks.measure import (
    build_command,
    convert_to_dicts,
    generate_mixture,
    measure_min_times,
    read_memory_mb,
    run_command,
    time_call,
)
from tests.broker.broker import Broker
from tests.broker.topics import TopicClient

CLIENTS = "kafka-python", "confluent"
_MESSAGE_COUNT = 500_000
_KEY_COUNT = 1_000_000


def _generate_messages(message_count):
    return [
        msgspec.json.encode(record) for record in convert_to_dicts(generate_mixture(message_count, 30, 16).round(5))
    ]


@contextlib.contextmanager
def _start_broker():
    with tempfile.TemporaryDirectory() as directory, Broker(directory) as broker:
        yield TopicClient(broker.address), Path(directory)


def _produce_messages(topics, topic, messages):
    for start in range(0, len(messages), 50_000):
        topics.send(topic, messages[start : start + 50_000], **{"linger.ms": 50})


def _consume_messages(client, address, topic, message_count, handler=None):
    if client == "confluent":
        consumer = confluent_kafka.Consumer(
            {"bootstrap.servers": address, "group.id": "bare", "fetch.queue.backoff.ms": 5}
        )
        consumer.assign([confluent_kafka.TopicPartition(topic, 0, 0)])
        while message_count > 0:
            message_count -= len([message.value() for message in consumer.consume(min(message_count, 5000), 1)])
    else:
        consumer = kafka.KafkaConsumer(
            topic, bootstrap_servers=address, auto_offset_reset="earliest", metrics_enabled=False
        )
        while message_count > 0:
            values = [
                message.value
                for messages in consumer.poll(1000, min(message_count, 5000)).values()
                for message in messages
            ]
            message_count -= len(list(map(handler, values)) if handler else values)
    consumer.close()


def benchmark_throughput():
    yield "client", "streamkm, records a second", "the client alone", "share of its rate"
    with _start_broker() as (topics, directory):
        small_topic, large_topic, alert_topic = topics.create(), topics.create(), topics.create()
        messages = _generate_messages(_MESSAGE_COUNT)
        _produce_messages(topics, small_topic, messages[:1000])
        _produce_messages(topics, large_topic, messages)
        for client in CLIENTS:

            def run_detector(topic, client=client):
                options = "--until-end", "--kafka-client", client, "--alerts", topics.get_url(alert_topic)
                return run_command("run", topics.get_url(topic), *options, "--state", tempfile.mkdtemp(dir=directory))[
                    0
                ]

            run_consumer = partial(_consume_messages, client, topics.address)
            durations = measure_min_times(
                partial(run_detector, small_topic),
                partial(run_detector, large_topic),
                partial(run_consumer, small_topic, 1000),
                partial(run_consumer, large_topic, _MESSAGE_COUNT),
            )
            streamkm_seconds, client_seconds = durations[1] - durations[0], durations[3] - durations[2]
            yield (
                client,
                f"{_MESSAGE_COUNT / streamkm_seconds:,.0f}",
                f"{_MESSAGE_COUNT / client_seconds:,.0f}",
                f"{client_seconds / streamkm_seconds:.0%}",
            )
        models = cluster.KMeans(16, seed=0), anomaly.HalfSpaceTrees(seed=0)

        def process_with_river(value):
            x = json.loads(value)
            models[0].predict_one(x), models[1].score_one(x)
            models[0].learn_one(x), models[1].learn_one(x)

        seconds = time_call(
            lambda: _consume_messages("kafka-python", topics.address, large_topic, 20_000, process_with_river)
        )[0]
        yield "a script of kafka-python, `json` and river", f"{20_000 / seconds:,.0f}", "", ""


class _LatencyProbe:
    """Runs streamkm on a new topic, and measures the milliseconds from producing a record to consuming its alert."""

    def __init__(self, topics, client, state_directory, *extra_options):
        self.source_topic, alert_topic, self.latencies_ms = topics.create(), topics.create(), []
        options = "--kafka-client", client, "--alerts", topics.get_url(alert_topic), "--state", state_directory
        self.process = subprocess.Popen(
            build_command("run", topics.get_url(self.source_topic), *options, *extra_options, "--exclude", "sent"),
            stderr=subprocess.DEVNULL,
        )
        self.producer = confluent_kafka.Producer(topics.config)
        self.consumer = confluent_kafka.Consumer(topics.config | {"group.id": "bare"})
        self.consumer.assign([confluent_kafka.TopicPartition(alert_topic, 0, 0)])
        self.consumer_thread = threading.Thread(target=self._consume_alerts)
        self.consumer_thread.start()

    def _consume_alerts(self):
        while self.process.poll() is None:
            if message := self.consumer.poll(0.2):
                self.latencies_ms.append(1000 * (time.time() - json.loads(message.value())["record"]["sent"]))

    def measure_latencies(self, messages, rate, anomaly_interval=0):
        """Produce `messages` at `rate` per second, and return the latencies of their alerts.

        If `anomaly_interval` is not 0, one message in that many is made anomalous.
        """
        self.latencies_ms.clear()
        start = time.monotonic()
        for i, message in enumerate(messages):
            if anomaly_interval and i % anomaly_interval == 0:
                message = b'{"f0":999,' + message.partition(b",")[2]
            self.producer.produce(self.source_topic, message[:-1] + b',"sent":%f}' % time.time())
            if i % (1 + rate // 500) == 0:
                self.producer.poll(0)
                time.sleep(max(0, start + (i + 1) / rate - time.monotonic()))
        time.sleep(3)
        return self.latencies_ms[:]


def benchmark_latency():
    yield "client", "median, ms", "p99, ms", "a lone record, worst of 10, ms", "idle, share of a core"
    messages = _generate_messages(300_000)
    with _start_broker() as (topics, directory):
        for client in CLIENTS:
            probe = _LatencyProbe(topics, client, directory / client, "--snapshot-every", "2s")
            probe.measure_latencies(messages[:20_000], 10_000)
            probe.measure_latencies(messages, 10_000, 100)  # warm-up: the broker's JIT compiler uses most of a core
            loaded_latencies = probe.measure_latencies(messages, 10_000, 100)
            idle_latencies = probe.measure_latencies(messages[:10], 3, 1)
            initial_ticks = _read_cpu_ticks(probe.process)
            time.sleep(6)
            idle_cpu_share = (_read_cpu_ticks(probe.process) - initial_ticks) / os.sysconf("SC_CLK_TCK") / 6
            probe.process.terminate()
            probe.consumer_thread.join()
            yield (
                client,
                *(
                    f"{latency_ms:.0f}"
                    for latency_ms in [*np.quantile(loaded_latencies, [0.5, 0.99]), max(idle_latencies)]
                ),
                f"{idle_cpu_share:.1%}",
            )


def benchmark_keyed_latency():
    yield "client", "median, ms", "p99, ms", "peak MB"
    rng = np.random.default_rng(0)
    cards = np.append(np.arange(_KEY_COUNT), rng.integers(_KEY_COUNT, size=600_000)).tolist()
    payments = zip(convert_to_dicts(generate_mixture(len(cards), 3, 16).round(2)), cards, strict=True)
    messages = [msgspec.json.encode(payment | {"card": card}) for payment, card in payments]
    with _start_broker() as (topics, directory):
        for client in CLIENTS:
            probe = _LatencyProbe(topics, client, directory / client, "--key", "card")
            probe.measure_latencies(messages[:_KEY_COUNT], 25_000)
            probe.measure_latencies(messages[_KEY_COUNT:-400_000], 10_000, 100)
            loaded_latencies = probe.measure_latencies(messages[-400_000:], 10_000, 100)
            peak_mb = read_memory_mb(probe.process, "VmHWM")
            probe.process.terminate()
            probe.consumer_thread.join()
            yield client, *(f"{latency_ms:.0f}" for latency_ms in np.quantile(loaded_latencies, [0.5, 0.99])), peak_mb


def _read_cpu_ticks(process):
    return sum(map(int, Path(f"/proc/{process.pid}/stat").read_text().split()[13:15]))


def benchmark_memory():
    yield "client", "records", "resident MB after a quarter, half and all", "peak MB"
    with _start_broker() as (topics, directory):
        topic, messages = topics.create(), _generate_messages(_MESSAGE_COUNT)
        for _ in range(40):
            _produce_messages(topics, topic, messages)
        for client in CLIENTS:
            options = ("--until-end", "--kafka-client", client, "--alerts", "/dev/null", "--state", directory / client)
            process = subprocess.Popen(build_command("run", topics.get_url(topic), *options), stderr=subprocess.DEVNULL)
            resident_mb = []
            while process.poll() is None:
                resident_mb.append(read_memory_mb(process))
                time.sleep(0.5)
            assert process.returncode == 0
            yield (
                client,
                f"{40 * _MESSAGE_COUNT:,}",
                ", ".join(str(resident_mb[int(len(resident_mb) * fraction)]) for fraction in (0.25, 0.5, 0.95)),
                max(resident_mb),
            )


TABLES = {
    "throughput": benchmark_throughput,
    "latency": benchmark_latency,
    "keyed_latency": benchmark_keyed_latency,
    "footprint": benchmark_memory,
}
