"""A real Apache Kafka broker from jars that Maven resolves. Run this file to start one on 127.0.0.1:9092."""

import base64
import contextlib
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

from filelock import FileLock

JAR_DIRECTORY = Path(__file__).parents[2] / ".cache" / "kafka"
USERNAME, PLAIN_PASSWORD, SCRAM_PASSWORD = "ada", 'sesame "42"', "open-sesame"
STARTUP_TIMEOUT_SECONDS = 90


def find_free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def find_free_port():
    return find_free_ports(1)[0]


def resolve_jars():
    JAR_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with FileLock(JAR_DIRECTORY / "lock"):
        if not (JAR_DIRECTORY / "resolved").exists():
            pom_path = Path(__file__).with_name("pom.xml")
            goals = ["enforcer:enforce", "dependency:copy-dependencies"]
            command = ["mvn", "-q", "-B", "-f", pom_path, *goals, f"-DoutputDirectory={JAR_DIRECTORY}"]
            subprocess.run(command, check=True)
            (JAR_DIRECTORY / "resolved").touch()


class Broker:
    def __init__(self, directory, port=None, enable_tls=False, fast_startup=False):
        """Format a single-node cluster in `directory`.

        `enable_tls` adds listeners for SASL over TLS and for mutual TLS, with a certificate for 127.0.0.1 only.
        `fast_startup` disables the JVM's optimising compiler, so the broker starts sooner and runs slower.
        """
        self._jvm_options = ["-Xmx768m", "-XX:+UseSerialGC"] + ["-XX:TieredStopAtLevel=1"] * fast_startup
        resolve_jars()
        self.directory = Path(directory)
        default_port, self.sasl_port, self.mutual_tls_port, controller_port = find_free_ports(4)
        self.port = port or default_port
        self.address = f"127.0.0.1:{self.port}"
        self.certificate_path = self.directory / "certificate.pem"
        self.key_path = self.directory / "key.pem"
        self.keystore_path = self.directory / "keystore.pem"
        listeners = f"PLAINTEXT://{self.address},CONTROLLER://127.0.0.1:{controller_port}"
        listeners += f",SASL_SSL://127.0.0.1:{self.sasl_port},SSL://127.0.0.1:{self.mutual_tls_port}" * enable_tls
        settings = {
            "process.roles": "broker,controller",
            "node.id": 1,
            "controller.quorum.bootstrap.servers": f"127.0.0.1:{controller_port}",
            "listeners": listeners,
            "advertised.listeners": listeners,
            "controller.listener.names": "CONTROLLER",
            "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_SSL:SASL_SSL,SSL:SSL",
            "log.dirs": self.directory / "data",
            "offsets.topic.replication.factor": 1,
            "offsets.topic.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            "transaction.state.log.num.partitions": 1,
            "group.initial.rebalance.delay.ms": 0,
            "log.cleaner.backoff.ms": 200,
            "log.cleaner.dedupe.buffer.size": 1 << 22,
            **(self._configure_security() if enable_tls else {}),
        }
        self.properties_path = self.directory / "server.properties"
        self.properties_path.write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
        cluster_id = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        format_options = ["--standalone", f"--cluster-id={cluster_id}", "-c", self.properties_path]
        format_options += ["--add-scram", f"SCRAM-SHA-256=[name={USERNAME},password={SCRAM_PASSWORD}]"] * enable_tls
        command = self._build_java_command("kafka.tools.StorageTool", "format", *format_options)
        subprocess.run(command, check=True, capture_output=True)

    def _configure_security(self):
        """Generate a self-signed certificate, and return the TLS and SASL settings."""
        command = (
            "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=broker -addext subjectAltName=IP:127.0.0.1"
        )
        outputs = ["-keyout", self.key_path, "-out", self.certificate_path]
        subprocess.run([*command.split(), *outputs], check=True, capture_output=True)
        self.keystore_path.write_text(self.key_path.read_text() + self.certificate_path.read_text())
        package, escaped_password = "org.apache.kafka.common.security", PLAIN_PASSWORD.replace('"', '\\\\"')
        return {
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": self.keystore_path,
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": self.certificate_path,
            "listener.name.ssl.ssl.client.auth": "required",
            "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,OAUTHBEARER",
            "listener.name.sasl_ssl.oauthbearer.sasl.jaas.config": f"{package}.oauthbearer"
            ".OAuthBearerLoginModule required"
            ' unsecuredLoginStringClaim_sub="broker";',
            "listener.name.sasl_ssl.plain.sasl.jaas.config": f"{package}.plain.PlainLoginModule required"
            f' user_{USERNAME}="{escaped_password}";',
            "listener.name.sasl_ssl.scram-sha-256.sasl.jaas.config": f"{package}.scram.ScramLoginModule required;",
        }

    def _build_java_command(self, *arguments):
        return ["java", *self._jvm_options, "-cp", f"{JAR_DIRECTORY}/*", *arguments]

    def start(self):
        log_path = self.directory / "broker.log"
        with log_path.open("ab") as file:
            command = self._build_java_command("kafka.Kafka", self.properties_path)
            self.process = subprocess.Popen(command, stdout=file, stderr=file)
        deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with socket.socket() as connection:
                if connection.connect_ex(("127.0.0.1", self.port)) == 0:
                    return self
            time.sleep(0.2)
        self.stop()
        raise RuntimeError(f"the broker did not start:\n{log_path.read_text()}")

    def stop(self, graceful=False):
        self.process.send_signal(signal.SIGTERM if graceful else signal.SIGKILL)
        self.process.wait()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()


if __name__ == "__main__":
    if not (shutil.which("java") and shutil.which("mvn")):
        sys.exit("The broker requires Java 25 and Maven 3.10, or later versions.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as directory, Broker(directory, 9092) as broker:
        print(f"Kafka is listening on {broker.address}. Ctrl-C stops it and deletes its data.", flush=True)
        try:
            broker.process.wait()
        except KeyboardInterrupt:
            print()
