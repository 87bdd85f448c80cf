"""TLS, SASL and connection errors, on a real broker, with each client."""

import base64
import json
import re
import subprocess
import time
from pathlib import Path

import pytest
from broker import PLAIN_PASSWORD, SCRAM_PASSWORD, USERNAME, find_free_port
from harness import make_payments
from kafka.net.transport import KafkaSSLTransport
from mock_server import run_mock_server

OPTIONS = "--kafka-config client.properties --until-end"


@pytest.fixture
def topic(topics):
    """A topic with 20 records."""
    name = topics.create()
    topics.send(name, make_payments(20))
    return name


def write_sasl_properties(broker, mechanism, has_truststore=True):
    truststore = f"ssl.truststore.type=PEM\nssl.truststore.location={broker.certificate_path}\n"
    Path("client.properties").write_text(
        f"security.protocol=SASL_SSL\nsasl.mechanism={mechanism}\n"
        "sasl.jaas.config=some.LoginModule required \\\n"
        f'  username="{USERNAME}" password="${{env:KAFKA_PASSWORD}}";\n{truststore if has_truststore else ""}'
    )


@pytest.mark.parametrize(("mechanism", "password"), [("PLAIN", PLAIN_PASSWORD), ("SCRAM-SHA-256", SCRAM_PASSWORD)])
def test_sasl_authenticates_without_leaking_password(
    run_cli, broker, topic, kafka_client_option, monkeypatch, mechanism, password
):
    monkeypatch.setenv("KAFKA_PASSWORD", password)
    write_sasl_properties(broker, mechanism)
    log = run_cli(f"run kafka://127.0.0.1:{broker.sasl_port}/{topic} {kafka_client_option} --state s {OPTIONS}").err
    assert "20 records scored" in log
    assert "sesame" not in log + "".join(path.read_text("latin-1") for path in Path("s").iterdir())


@pytest.fixture
def mutual_tls_command(run_cli, broker, topic, kafka_client_option):
    """A command whose client key is encrypted with `sesame`, and whose key password is `KEY_PASSWORD`."""
    encrypt_command = ["openssl", "pkcs8", "-topk8", "-passout", "pass:sesame", "-in", broker.key_path]
    encrypted_key = subprocess.check_output(encrypt_command, text=True)
    Path("client.pem").write_text(encrypted_key + broker.certificate_path.read_text())
    Path("client.properties").write_text(
        f"security.protocol=SSL\nssl.truststore.location={broker.certificate_path}\n"
        "ssl.keystore.location=client.pem\nssl.key.password=${KEY_PASSWORD}\n"
    )
    return f"run kafka://127.0.0.1:{broker.mutual_tls_port}/{topic} {kafka_client_option} {OPTIONS}"


def test_mutual_tls_accepts_encrypted_key(run_cli, mutual_tls_command, monkeypatch):
    monkeypatch.setenv("KEY_PASSWORD", "sesame")
    assert "20 records scored" in run_cli(mutual_tls_command).err


def test_wrong_key_password_fails_without_leaking(run_cli, mutual_tls_command, monkeypatch):
    monkeypatch.setenv("KEY_PASSWORD", "wrong-sesame")
    log = run_cli(mutual_tls_command, status=1).err
    assert re.search("(?i)key", log)
    assert "sesame" not in log


@pytest.mark.parametrize(
    ("fault", "expected_pattern"),
    [
        ("password", "(?i)authentication ?(failed|error)"),
        ("truststore", "certificate"),
        ("hostname", "certificate"),
        ("port", "(?i)refused|unable to|cannot reach"),
    ],
)
def test_connection_error_names_cause(run_cli, broker, kafka_client_option, monkeypatch, fault, expected_pattern):
    monkeypatch.setattr("streamkm_connectors.kafka.client.REQUEST_TIMEOUT_SECONDS", 1.5 if fault == "port" else 3)
    monkeypatch.setenv("KAFKA_PASSWORD", "wrong-sesame" if fault == "password" else PLAIN_PASSWORD)
    write_sasl_properties(broker, "PLAIN", has_truststore=fault != "truststore")
    host = "localhost" if fault == "hostname" else "127.0.0.1"
    port = find_free_port() if fault == "port" else broker.sasl_port
    log = run_cli(f"run kafka://{host}:{port}/t {kafka_client_option} {OPTIONS}", status=1).err
    assert re.search(expected_pattern, log)
    assert "sesame" not in log


def test_sasl_error_discarded_by_kafka_python_is_reported(run_cli, broker, monkeypatch):
    receive = KafkaSSLTransport._sock_recv

    def receive_after_delay(transport):
        time.sleep(0.15)  # until the broker has both sent its error and closed the connection
        return receive(transport)

    monkeypatch.setattr(KafkaSSLTransport, "_sock_recv", receive_after_delay)
    monkeypatch.setenv("KAFKA_PASSWORD", "wrong")
    write_sasl_properties(broker, "PLAIN")
    log = run_cli(f"run kafka://127.0.0.1:{broker.sasl_port}/t {OPTIONS}", status=1).err
    assert re.search("(?i)authentication ?failed", log)


def test_oauth_authenticates_with_inline_certificate(run_cli, broker, topic, kafka_client_option):
    def encode_segment(content):
        return base64.urlsafe_b64encode(json.dumps(content).encode()).decode().rstrip("=")

    claims = {"sub": "ada", "iat": 1_700_000_000, "exp": 4_000_000_000}
    token = f"{encode_segment({'alg': 'none'})}.{encode_segment(claims)}."
    responses = {"/token": (200, {"access_token": token, "expires_in": 3600})}
    with run_mock_server(lambda request: responses[request.path]) as url:
        Path("client.properties").write_text(
            f"security.protocol=SASL_SSL\nsasl.mechanism=OAUTHBEARER\nsasl.oauthbearer.token.endpoint.url={url}/token\n"
            'sasl.jaas.config=some.LoginModule required clientId="ada" clientSecret="sesame";\n'
            "ssl.truststore.certificates=" + broker.certificate_path.read_text().strip().replace("\n", " \\\n  ")
        )
        log = run_cli(f"run kafka://127.0.0.1:{broker.sasl_port}/{topic} {kafka_client_option} {OPTIONS}").err
    assert "20 records scored" in log
