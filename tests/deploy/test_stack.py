"""Runs the commands and configuration files of the Docker Compose stack, without Docker."""

import json
import shlex
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pytest
import yaml
from broker import find_free_port
from harness import (
    ROOT,
    WebhookServer,
    fetch_metric,
    fetch_text,
    format_jsonl,
    make_payments,
    require_programs,
    wait_until,
)
from prometheus_client.parser import text_string_to_metric_families

from streamkm import load

SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]


@pytest.fixture
def start_program(request):
    """A function that starts a program, which is killed when the test ends."""

    def start(*arguments):
        process = subprocess.Popen(arguments, stderr=subprocess.DEVNULL)
        request.addfinalizer(lambda: (process.kill(), process.wait()))

    return start


def test_compose_file_is_valid():
    require_programs("docker-compose")
    subprocess.run(["docker-compose", "config", "--quiet"], cwd=ROOT, check=True)


def test_compose_ports_bind_to_loopback():
    assert all(port.startswith("127.0.0.1:") for service in SERVICES.values() for port in service.get("ports", []))


def test_alerting_rules_pass_their_promtool_tests():
    require_programs("promtool")
    subprocess.run(["promtool", "test", "rules", "rules_test.yml"], cwd=ROOT / "deploy/prometheus", check=True)


def test_stack_provides_data_for_every_dashboard_query(run_cli, spawn_cli, broker, start_program):
    require_programs("prometheus", "promtool")
    metrics_port, prometheus_port = find_free_port(), find_free_port()

    def get_arguments(service):
        """Return the command of `service` without its program name, with local addresses and paths."""
        line = (
            SERVICES[service]["command"]
            .replace("kafka:19092", broker.address)
            .replace("examples/", f"{ROOT}/examples/")
        )
        return line.replace("0.0.0.0:9464", str(metrics_port)).replace("/state", "state").partition(" ")[2]

    subprocess.run([sys.executable, *shlex.split(get_arguments("topics"))], check=True)
    spawn_cli(get_arguments("streamkm"))
    wait_until(lambda: fetch_text(metrics_port, "/healthz"))
    with pytest.raises(OSError, match="503"):
        fetch_text(metrics_port, "/readyz")
    start_program(sys.executable, *shlex.split(get_arguments("producer")))
    start_program(sys.executable, *shlex.split(get_arguments("analyst")))
    config = (
        (ROOT / "deploy/prometheus/prometheus.yml").read_text().replace("streamkm:9464", f"127.0.0.1:{metrics_port}")
    )
    Path("prometheus.yml").write_text(
        config.replace(" 5s", " 1s").replace("rules.yml", f"{ROOT}/deploy/prometheus/rules.yml")
    )
    start_program(
        "prometheus",
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=tsdb",
        f"--web.listen-address=127.0.0.1:{prometheus_port}",
    )

    def has_finite_result(query):
        samples = json.loads(fetch_text(prometheus_port, f"/api/v1/query?query={quote(query)}"))["data"]["result"]
        return samples and all(np.isfinite(float(sample["value"][1])) for sample in samples)

    wait_until(lambda: has_finite_result("streamkm_records_total > 600"))
    wait_until(lambda: has_finite_result('streamkm_verdicts_total{outcome="dismissed"} > 0'))
    wait_until(lambda: has_finite_result('streamkm_incidents_total{case="true"} > 0'))
    for panel in json.loads((ROOT / "deploy/grafana/dashboards/streamkm.json").read_text())["panels"]:
        for target in panel["targets"]:
            wait_until(lambda target=target: has_finite_result(target["expr"]))
    assert fetch_text(metrics_port, "/readyz") == "200 OK\n"
    exposition = fetch_text(metrics_port, "/metrics")
    subprocess.run(["promtool", "check", "metrics"], input=exposition, text=True, check=True)
    metrics_reference = (ROOT / "docs/metrics.md").read_text()
    assert [
        family.name
        for family in text_string_to_metric_families(exposition)
        if family.name not in metrics_reference and "streamkm" in family.name
    ] == []


def test_metrics_of_removed_clusters_are_dropped(run_cli, spawn_cli):
    port, records = find_free_port(), make_payments(6000)
    Path("in.jsonl").write_text(format_jsonl(records[:520]) + "broken\n")
    spawn_cli(f"run in.jsonl --follow --algorithm isodata -k 6 --state s --snapshot-every 1s --metrics {port}")
    wait_until(lambda: fetch_metric(port, "streamkm_clusters") == 6)
    with open("in.jsonl", "a") as file:
        file.write(format_jsonl(records[520:]))
    wait_until(lambda: load("s").n_records == 6000)

    def fetch_exported_cluster_ids():
        families = text_string_to_metric_families(fetch_text(port, "/metrics"))
        return {sample.labels.get("cluster_id") for family in families for sample in family.samples} - {None}

    # Per-cluster metrics are refreshed periodically, so they can lag behind the snapshot.
    wait_until(lambda: fetch_exported_cluster_ids() == set(map(str, load("s").cluster_ids)))
    assert [fetch_metric(port, f"streamkm_{name}") for name in ("clusters", "records_total", "rejects_total")] == [
        3,
        6000,
        1,
    ]
    assert fetch_metric(port, "streamkm_cluster_share_ratio") == pytest.approx(1)


def test_incident_lifecycle_reaches_alertmanager(run_cli, spawn_cli, start_program):
    require_programs("prometheus", "prometheus-alertmanager")
    metrics_port, alertmanager_port = find_free_port(), find_free_port()
    records = make_payments(3000)
    for record in records[2000:2100]:
        record["km"] += 500
    Path("in.jsonl").write_text(format_jsonl(records[:2100]))
    spawn_cli(f"run in.jsonl --follow --metrics {metrics_port}")
    # The shipped rule, with a shorter range so that it resolves in seconds.
    Path("rules.yml").write_text((ROOT / "deploy/prometheus/rules.yml").read_text().replace("[2m]", "[4s]"))
    prometheus_config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": ["rules.yml"],
        "scrape_configs": [{"job_name": "streamkm", "static_configs": [{"targets": [f"127.0.0.1:{metrics_port}"]}]}],
        "alerting": {"alertmanagers": [{"static_configs": [{"targets": [f"127.0.0.1:{alertmanager_port}"]}]}]},
    }
    Path("prometheus.yml").write_text(yaml.safe_dump(prometheus_config))
    with WebhookServer() as webhook_server:
        alertmanager_config = {
            "route": {"receiver": "pager", "group_by": ["..."], "group_wait": "0s", "group_interval": "1s"},
            "receivers": [{"name": "pager", "webhook_configs": [{"url": webhook_server.url}]}],
        }
        Path("manager.yml").write_text(yaml.safe_dump(alertmanager_config))
        start_program(
            "prometheus-alertmanager",
            "--config.file=manager.yml",
            "--storage.path=manager",
            "--cluster.listen-address=",
            f"--web.listen-address=127.0.0.1:{alertmanager_port}",
        )
        start_program(
            "prometheus",
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=tsdb",
            "--rules.alert.resend-delay=1s",
            f"--web.listen-address=127.0.0.1:{find_free_port()}",
        )

        def get_notification_statuses():
            expected_labels = {"alertname": "StreamkmIncident", "kind": "shift"}.items()
            return [
                body["status"]
                for body in webhook_server.delivered_bodies
                if expected_labels <= body["commonLabels"].items()
            ]

        wait_until(lambda: get_notification_statuses() == ["firing"])
        with open("in.jsonl", "a") as file:
            file.write(format_jsonl(records[2100:]))
        wait_until(lambda: get_notification_statuses() == ["firing", "resolved"])
