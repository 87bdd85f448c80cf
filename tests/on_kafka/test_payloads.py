"""The formats of input messages, and the keys and size limits of output messages."""

import base64
import contextlib
import io
import json
import struct
import uuid
from pathlib import Path

import confluent_kafka as kafka
import fastavro
import pytest
from harness import format_jsonl, make_payments, read_jsonl
from mock_server import SCHEMA_NOT_FOUND, run_mock_server
from streamkm_connectors.kafka import registry

RECORDS = make_payments(600, outlier_indices=[550])
NUMERIC_FIELDS = "amount", "age", "km"


@pytest.fixture
def expected_rows(run_cli):
    Path("plain.jsonl").write_text(format_jsonl(RECORDS))
    return run_cli("run plain.jsonl --output - --alerts /dev/null").rows


def run_on_topic(run_cli, topics, topic, *options, status=0):
    command = f"run {topics.get_url(topic)} --until-end --output - --alerts a.jsonl --overwrite"
    return run_cli(command, *options, status=status)


def build_avro_schema(numeric_type, **id_attributes):
    fields = [{"name": "id", "type": "string", **id_attributes}]
    fields += [{"name": name, "type": numeric_type} for name in NUMERIC_FIELDS]
    return {"type": "record", "name": "Payment", "fields": fields}


def encode_avro(schema, record):
    buffer = io.BytesIO()
    fastavro.schemaless_writer(buffer, schema, record)
    return buffer.getvalue()


def test_message_with_several_records_is_split(run_cli, topics, expected_rows):
    topic = topics.create()
    encoders = json.dumps, format_jsonl, lambda records: json.dumps(records, indent=1)
    topics.send(topic, ["[]", *(encoders[i % 3](RECORDS[4 * i : 4 * i + 4]) for i in range(150))])
    assert run_on_topic(run_cli, topics, topic).rows == expected_rows
    assert f"{topic}:0:138:2" in [alert["position"] for alert in read_jsonl("a.jsonl")]


def test_debezium_events_are_unwrapped(run_cli, topics, expected_rows):
    decimal_field = {"field": "amount", "name": "org.apache.kafka.connect.data.Decimal", "parameters": {"scale": "4"}}
    schema = {"fields": [{"field": "after", "fields": [decimal_field]}]}

    def build_event(index, after, operation):
        payload = {"before": None, "after": after, "source": {"lsn": 7 * index}, "op": operation}
        return {"schema": schema, "payload": payload}

    def encode_decimal(record):
        return record | {"amount": base64.b64encode(round(record["amount"] * 1e4).to_bytes(5, signed=True)).decode()}

    events = [build_event(index, encode_decimal(record), "c") for index, record in enumerate(RECORDS)]
    events[100:100] = [build_event(index, None, "d") for index in range(700)]
    topics.send(topic := topics.create(), events)
    Path("events.jsonl").write_text(format_jsonl(events))
    file_result = run_cli("run events.jsonl --output - --alerts /dev/null --features after.amount,age,km")
    for result in run_on_topic(run_cli, topics, topic), file_result:
        assert result.rows == expected_rows
        assert "700 deletes" in result.err
    assert RECORDS[550] in [alert["record"] for alert in read_jsonl("a.jsonl")]


def test_avro_is_decoded_by_schema_id_or_guid(run_cli, topics, kafka_client_option, expected_rows, monkeypatch):
    monkeypatch.setattr(registry, "NOT_FOUND_RETRY_DELAYS_SECONDS", ())
    schema, guid = build_avro_schema(["null", "double"]), uuid.UUID(int=77)
    payloads = [encode_avro(schema, record) for record in RECORDS]
    messages = [b"\0\0\0\0\7" + payload for payload in payloads[:500]]
    messages += [b"\1" + guid.bytes + payload for payload in payloads[500:]]
    unknown_schema_message, truncated_message = b"\0\0\0\0\x08" + payloads[0], messages[0][:9]
    topics.send(topic := topics.create(), [*messages, unknown_schema_message, truncated_message])
    responses = dict.fromkeys(["/schemas/ids/7", f"/schemas/guids/{guid}"], (200, {"schema": json.dumps(schema)}))
    with run_mock_server(lambda request: responses.get(request.path, SCHEMA_NOT_FOUND)) as url:
        result = run_on_topic(
            run_cli, topics, topic, *kafka_client_option.split(), f"--schema-registry={url}", "--rejects=r.jsonl"
        )
    assert result.rows == expected_rows
    assert [row["reason"] for row in read_jsonl("r.jsonl")] == [
        "schema ids/8 does not exist in the registry",
        "the payload does not match Avro schema ids/7",
    ]


def test_avro_without_registry_names_missing_option(run_cli, topics, kafka_client_option):
    schema = build_avro_schema("double")
    topics.send(topic := topics.create(), [b"\0\0\0\0\7" + encode_avro(schema, record) for record in RECORDS])
    assert "give --schema-registry" in run_on_topic(run_cli, topics, topic, *kafka_client_option.split(), status=1).err


def test_schema_id_header_is_resolved_through_lagging_tls_registry(
    run_cli, broker, topics, kafka_client_option, expected_rows
):
    # The schema has a default of the wrong type, which Java accepts, and references a soft-deleted subject.
    schema = build_avro_schema("double", default=None)
    references = [{"name": "Unused", "subject": "unused", "version": 1}]
    referenced_schema = {"type": "fixed", "name": "Unused", "size": 1}
    responses = {
        "/schemas/ids/7": [SCHEMA_NOT_FOUND] * 2 + [(200, {"schema": json.dumps(schema), "references": references})],
        "/subjects/unused/versions/1": [(404, {"error_code": 40402})],
        "/subjects/unused/versions/1?deleted=true": [(200, {"schema": json.dumps(referenced_schema)})],
    }
    topic, producer, writer_schema = topics.create(), kafka.Producer(topics.config), build_avro_schema("double")
    for record in RECORDS:
        producer.produce(topic, encode_avro(writer_schema, record), headers={"__value_schema_id": b"\0\0\0\0\7"})
    producer.flush()
    with run_mock_server(lambda request: responses[request.path].pop(0), broker.keystore_path) as url:
        Path("bundle.pem").write_text(f"# Főtanúsítvány\n{broker.certificate_path.read_text()}")
        Path("client.properties").write_text(
            f"schema.registry.url={url}\nschema.registry.ssl.truststore.location=bundle.pem\n"
        )
        result = run_on_topic(run_cli, topics, topic, *kafka_client_option.split(), "--kafka-config=client.properties")
    assert result.rows == expected_rows


def test_protobuf_is_decoded(run_cli, topics, expected_rows):
    schema = 'syntax = "proto3"; package shop; import "google/protobuf/timestamp.proto"; message Other {}'
    schema += " message Payment { string id = 1; double amount = 2; double age = 3; double km = 4; }"

    def encode_protobuf(record):
        record_id, *numbers = record.values()
        doubles = b"".join(struct.pack("<Bd", (index + 2) << 3 | 1, value) for index, value in enumerate(numbers))
        return b"\0\0\0\0\1" + bytes([2, 2, 10, len(record_id)]) + record_id.encode() + doubles

    topics.send(topic := topics.create(), [*map(encode_protobuf, RECORDS), encode_protobuf(RECORDS[0])[:-3]])
    responses = {"/schemas/ids/1": (200, {"schemaType": "PROTOBUF", "schema": schema})}
    with run_mock_server(lambda request: responses[request.path]) as url:
        result = run_on_topic(run_cli, topics, topic, f"--schema-registry={url}")
    assert result.rows == expected_rows
    assert "does not match Protobuf schema" in result.err


@pytest.fixture
def small_output_topics(run_cli, topics, kafka_client_option):
    """The compacted alerts and output topics of a run over keyed records that exceed their size limit."""
    source = topics.create()
    alerts, output = (topics.create(**{"cleanup.policy": "compact", "max.message.bytes": "3000"}) for _ in range(2))
    topics.send(source, [record | {"note": "x" * 4000} for record in RECORDS], keyed=True)
    run_cli(
        f"run {topics.get_url(source)} {kafka_client_option} --until-end"
        f" --alerts {topics.get_url(alerts)} --output {topics.get_url(output)}"
    )
    return alerts, output


def test_rows_are_truncated_to_topic_size_limit(topics, small_output_topics):
    alerts, output = small_output_topics
    assert len(topics.read(output)) == len(RECORDS)
    assert {alert["id"]: alert["record"] for alert in topics.read(alerts)}["p550"] is None


def test_output_message_has_source_message_key(topics, small_output_topics):
    _, output = small_output_topics
    with contextlib.closing(kafka.Consumer(topics.config | {"group.id": "keys"})) as consumer:
        consumer.assign([kafka.TopicPartition(output, 0, 550)])
        assert consumer.poll(30).key() == b"550"
