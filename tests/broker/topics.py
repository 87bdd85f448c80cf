"""Creates, writes and reads test topics with confluent-kafka, independently of the code under test."""

import json
import time
import uuid

import confluent_kafka as kafka
from confluent_kafka.admin import AdminClient, NewPartitions, NewTopic


class TopicClient:
    def __init__(self, address):
        self.address, self.config = address, {"bootstrap.servers": address, "log_level": 0}
        self.admin = AdminClient(self.config)

    def create(self, partition_count=1, name=None, **config):
        name = name or f"t-{uuid.uuid4().hex[:8]}"
        self.admin.create_topics([NewTopic(name, partition_count, 1, config=config)])[name].result()
        while name not in self.admin.list_topics(timeout=5).topics:
            time.sleep(0.02)
        return name

    def delete(self, name):
        self.admin.delete_topics([name])[name].result()
        while name in self.admin.list_topics(timeout=5).topics:
            time.sleep(0.02)

    def set_partition_count(self, name, partition_count):
        self.admin.create_partitions([NewPartitions(name, partition_count)])[name].result()
        while len(self.admin.list_topics(timeout=5).topics[name].partitions) < partition_count:
            time.sleep(0.02)

    def delete_records(self, name, before_offset):
        """Delete the messages of partition 0 below `before_offset`, as retention does."""
        (future,) = self.admin.delete_records([kafka.TopicPartition(name, 0, before_offset)]).values()
        future.result()

    def get_url(self, name):
        return f"kafka://{self.address}/{name}"

    def send(self, name, records, partition_count=1, producer=None, keyed=False, **config):
        """Produce `records` round-robin to `partition_count` partitions. If `keyed`, each key is the record's index."""
        producer = kafka.Producer(self.config | config) if producer is None else producer
        for index, record in enumerate(records):
            value = json.dumps(record) if isinstance(record, dict) else record
            producer.produce(name, value, str(index) if keyed else None, index % partition_count)
        assert producer.flush(30) == 0

    def read(self, name):
        """Return every committed message of partition 0, after waiting for the marker of its last transaction."""
        consumer = kafka.Consumer(self.config | {"group.id": "reader", "isolation.level": "read_uncommitted"})
        end_offset = consumer.get_watermark_offsets(kafka.TopicPartition(name, 0), 30)[1]
        consumer.close()
        consumer = kafka.Consumer(
            self.config | {"group.id": "reader", "enable.partition.eof": True, "fetch.wait.max.ms": 10}
        )
        consumer.assign([kafka.TopicPartition(name, 0, kafka.OFFSET_BEGINNING)])
        rows = []
        while not (message := consumer.poll(30)).error() or message.offset() < end_offset:
            rows += [] if message.error() else [json.loads(message.value())]
        consumer.close()
        return rows
