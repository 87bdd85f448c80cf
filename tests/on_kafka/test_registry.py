"""Which schema registry responses reject a message, and which are outages."""

import json
import struct

import pyarrow as pa
import pytest
from harness import make_payments, read_jsonl
from mock_server import SCHEMA_NOT_FOUND, run_mock_server
from streamkm_connectors.kafka import registry

from streamkm.errors import StreamKMError

SCHEMA = {"type": "record", "name": "Payment", "fields": [{"name": "amount", "type": "double"}]}
SCHEMA_RESPONSE = 200, {"schema": json.dumps(SCHEMA)}
PROXY_NOT_FOUND = 404, b"404 page not found"


@pytest.fixture(autouse=True)
def disable_retries(monkeypatch):
    monkeypatch.setattr(registry, "NOT_FOUND_RETRY_DELAYS_SECONDS", ())


def encode_message(amount):
    return b"\0\0\0\0\1" + struct.pack("<d", amount)


def decode_message(*responses):
    """Decode one message against a registry that returns `responses` in order."""
    remaining_responses = iter(responses)
    with run_mock_server(lambda _: next(remaining_responses)) as url:
        values, errors = registry.SchemaRegistryClient(url).decode_messages(pa.array([encode_message(2.5)]))
    return values[0].as_py(), errors


def test_unknown_schema_rejects_message():
    assert decode_message(SCHEMA_NOT_FOUND)[1] == {0: "schema ids/1 does not exist in the registry"}


@pytest.mark.parametrize(
    "response",
    [
        PROXY_NOT_FOUND,
        (404, b""),
        (404, {"message": "no Route matched with those values"}),
        (404, {"error_code": 404, "message": "HTTP 404 Not Found"}),
        (403, {"error_code": 40403}),
        (302, b""),
        (200, None),
        (200, []),
        (200, {"status": "maintenance"}),
        (200, b"<html>Sign in</html>"),
        (200, b'{"schema": "\xff"}'),
    ],
    ids=str,
)
def test_any_other_response_is_an_outage(response):
    with pytest.raises(StreamKMError, match=rf"the schema registry at http://\S+ answered {response[0]}"):
        decode_message(response)


def test_proxy_404_for_referenced_schema_is_an_outage():
    references = [{"name": "Other", "subject": "other", "version": 1}]
    with pytest.raises(StreamKMError, match="answered 404"):
        decode_message((200, SCHEMA_RESPONSE[1] | {"references": references}), PROXY_NOT_FOUND)


def test_transient_proxy_404_is_retried(monkeypatch):
    monkeypatch.setattr(registry, "NOT_FOUND_RETRY_DELAYS_SECONDS", (0,))
    assert decode_message(PROXY_NOT_FOUND, SCHEMA_RESPONSE) == (b'{"amount":2.5}', {})


@pytest.mark.parametrize("option", ["", "--reset-source", "--no-learn"])
def test_outage_commits_no_offset_past_undecoded_messages(run_cli, topics, kafka_client_option, option):
    topic = topics.create()
    messages = [encode_message(record["amount"]) for record in make_payments(700)]
    topics.send(topic, messages[:600])
    response = SCHEMA_RESPONSE
    with run_mock_server(lambda _: response) as url:
        command = f"run {topics.get_url(topic)} {kafka_client_option} --until-end"
        command += f" --schema-registry {url} --state s --alerts /dev/null"
        run_cli(command)
        topics.send(topic, messages[600:])
        response = PROXY_NOT_FOUND
        assert "answered 404" in run_cli(f"{command} {option}", status=1).err
        response = SCHEMA_RESPONSE
        run_cli(f"{command} {option.replace('--reset-source', '')} --output output.jsonl")
    expected_offsets = range(0 if option else 600, 700)
    assert [row["id"] for row in read_jsonl("output.jsonl")] == [f"{topic}:0:{offset}" for offset in expected_offsets]
