"""Shared fixtures, and the settings of the property tests."""

import subprocess
import sys

import numpy as np
import pytest
from broker import Broker
from forked import ForkedProcess
from harness import CommandResult, WebhookServer, require_programs, start_spark_session
from hypothesis import HealthCheck, settings
from topics import TopicClient

from streamkm.cli import main

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=30, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

#: The slowest test modules run first, so that the workers finish at about the same time.
SLOWEST_MODULES = "test_spark", "test_walk_throughs", "test_failures", "test_contract"


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.stem not in SLOWEST_MODULES)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capfd):
    """A function that runs a command in this process, in an empty directory, and asserts its exit `status`."""
    monkeypatch.chdir(tmp_path)

    def run_command(command_line, *extra_arguments, status=0):
        try:
            main([*command_line.split(), *map(str, extra_arguments)])
            exit_status = 0
        except SystemExit as system_exit:
            exit_status = system_exit.code
        result = CommandResult(exit_status, *capfd.readouterr())
        assert result.status == status, result.err
        return result

    return run_command


@pytest.fixture
def spawn_cli(tmp_path, run_cli):
    """A function that starts a command as a child process, in the directory of `run_cli`.

    `crash` is passed to `ForkedProcess`. With `popen_options`, the process is started by `subprocess.Popen` instead.
    The `log` attribute of the returned process is the path of its standard error.
    """
    processes = []

    def start_process(command_line, crash=None, **popen_options):
        log_path = tmp_path / f"process-{len(processes)}.log"
        with log_path.open("w") as file:
            if not popen_options:
                processes.append(ForkedProcess(command_line.split(), log_path, crash))
            else:
                command = [sys.executable, "-m", "streamkm", *command_line.split()]
                processes.append(subprocess.Popen(command, stderr=file, text=True, **popen_options))
        processes[-1].log = log_path
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()
        process.wait()
        print(process.log.read_text())


@pytest.fixture
def webhook_server():
    with WebhookServer() as server:
        yield server


@pytest.fixture(scope="session")
def broker(tmp_path_factory):
    require_programs("java", "mvn", "openssl")
    with Broker(tmp_path_factory.mktemp("kafka"), enable_tls=True, fast_startup=True) as kafka_broker:
        yield kafka_broker


@pytest.fixture(scope="session")
def spark():
    require_programs("java")
    with start_spark_session() as session:
        yield session


@pytest.fixture
def topics(broker):
    return TopicClient(broker.address)


@pytest.fixture(params=["kafka-python", "confluent"])
def kafka_client_option(request):
    """The command-line option that selects each Kafka client library."""
    return f"--kafka-client {request.param}"
