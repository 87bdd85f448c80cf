"""Sends synthetic card payments to Kafka, or simulates analysts who label their alerts."""

import argparse
import contextlib
import itertools
import json
import time

import kafka

from streamkm.samples import generate_payments

TOPICS = "payments", "alerts", "incidents", "verdicts"


def create_topics(server, topics):
    with contextlib.closing(kafka.KafkaAdminClient(bootstrap_servers=server)) as admin:
        for topic in topics:
            with contextlib.suppress(kafka.errors.TopicAlreadyExistsError):
                admin.create_topics({topic: {"num_partitions": 1, "replication_factor": 1}})


def send_rows(server, topic, rows, rate=None):
    with contextlib.closing(kafka.KafkaProducer(bootstrap_servers=server, linger_ms=5)) as producer:
        for row in rows:
            producer.send(topic, json.dumps(row).encode())
            if rate:
                time.sleep(1 / rate)


def consume_rows(server, topic, **consumer_options):
    """Yield the JSON rows of `topic`, from the earliest offset."""
    consumer = kafka.KafkaConsumer(topic, bootstrap_servers=server, auto_offset_reset="earliest", **consumer_options)
    with contextlib.closing(consumer):
        yield from (json.loads(message.value) for message in consumer)


def label_alerts(alerts):
    """Yield a feedback row for each of `alerts`. The true labels come from regenerating the payment stream."""
    labels = []
    label_stream = (is_fraud for _, is_fraud in generate_payments())
    for alert in alerts:
        labels += itertools.islice(label_stream, max(0, alert["id"] + 1 - len(labels)))
        yield {"alert_id": alert["alert_id"], "label": labels[alert["id"]]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server", nargs="?", default="127.0.0.1:9092")
    parser.add_argument("--count", type=int, help="the number of payments to send; unlimited by default")
    parser.add_argument("--rate", type=float, help="the maximum number of payments per second")
    parser.add_argument("--analyst", action="store_true", help="label each alert instead of sending payments")
    options = parser.parse_args()
    create_topics(options.server, TOPICS)
    if options.analyst:
        send_rows(options.server, "verdicts", label_alerts(consume_rows(options.server, "alerts")))
    else:
        payment_stream = (payment for payment, _ in itertools.islice(generate_payments(), options.count))
        send_rows(options.server, "payments", payment_stream, options.rate)
