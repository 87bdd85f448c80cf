"""Delivery, retries and failures of the webhook sink."""

import base64
import contextlib
import html
import json
import subprocess
from pathlib import Path
from urllib.parse import quote, unquote

import pytest
from broker import find_free_port
from harness import (
    WebhookServer,
    fetch_metric,
    fetch_text,
    format_csv,
    format_jsonl,
    make_payments,
    read_jsonl,
    wait_until,
)
from mock_server import run_mock_server
from streamkm_connectors import web, webhook

from streamkm.errors import StreamKMError

RECORDS = make_payments(1500, outlier_indices=[600, 700, 800])


def send_rows(url, row_count, tmp_path):
    """Send `row_count` rows, and return the error with which the sink finishes, or None."""
    with contextlib.closing(webhook.WebhookSink(url, None, tmp_path / "refused.jsonl")) as sink:
        sink.write([{"id": index} for index in range(row_count)])
        try:
            sink.finish()
        except StreamKMError as error:
            return str(error)
    return None


@pytest.fixture
def alerts(run_cli):
    """The alerts of a run over in.csv."""
    Path("in.csv").write_text(format_csv(RECORDS))
    return run_cli("run in.csv").rows


def test_retries_reuse_idempotency_key(run_cli, webhook_server, alerts):
    webhook_server.statuses = [500, 429]
    run_cli("run in.csv --alerts", webhook_server.url)
    assert webhook_server.delivered_bodies == alerts
    assert {key for _, key, _, _ in webhook_server.calls[:3]} == {alerts[0]["alert_id"]}


def test_retry_waits_for_retry_after(webhook_server, tmp_path):
    webhook_server.statuses = [429]
    assert send_rows(webhook_server.url, 1, tmp_path) is None
    first_time, retry_time = (request_time for *_, request_time in webhook_server.calls)
    assert retry_time - first_time >= 1


@pytest.fixture(params=[503, 403])
def failed_run_log(request, run_cli, webhook_server, alerts, monkeypatch):
    """The log of a run whose receiver answered every request with an error status."""
    monkeypatch.setattr(webhook, "DRAIN_TIMEOUT_SECONDS", 0.3)
    webhook_server.default_status = request.param
    return run_cli("run in.csv --state s --alerts", webhook_server.url, status=1).err


def test_delivery_error_names_status(webhook_server, failed_run_log):
    assert f"it answered {webhook_server.default_status}" in failed_run_log.splitlines()[-1]


def test_url_token_is_neither_logged_nor_stored(failed_run_log):
    assert "secret-token" not in failed_run_log + "".join(path.read_text("latin-1") for path in Path("s").iterdir())


def test_undelivered_alerts_are_sent_once_after_restart(run_cli, webhook_server, alerts, failed_run_log):
    webhook_server.default_status = 200
    for _ in range(2):
        run_cli("run in.csv --state s --alerts", webhook_server.url)
    assert webhook_server.delivered_bodies == alerts


def test_full_queue_raises_after_timeout(webhook_server, monkeypatch):
    monkeypatch.setattr(webhook, "MAX_QUEUED_ROWS", 3)
    monkeypatch.setattr(webhook, "BACKPRESSURE_TIMEOUT_SECONDS", 0.3)
    webhook_server.default_status = 503
    with contextlib.closing(webhook.WebhookSink(webhook_server.url, None, Path("unused"))) as sink:
        sink.write([{"id": index} for index in range(10)])
        with pytest.raises(StreamKMError, match="10 rows are undelivered"):
            sink.wait_for_capacity()


def test_flush_without_checkpoint_waits_for_delivery(webhook_server):
    webhook_server.statuses = [500]
    with contextlib.closing(
        webhook.WebhookSink(webhook_server.url, None, Path("unused"), is_checkpointed=False)
    ) as sink:
        sink.write([{"id": 1}])
        assert (sink.flush(), webhook_server.calls[-1][0]) == ([], 200)


def test_only_refused_row_goes_to_dead_letter_file(run_cli, webhook_server, alerts):
    webhook_server.statuses = [200, 413]
    assert "1 refused by a webhook" in run_cli("run in.csv --state s --alerts", webhook_server.url).err
    assert read_jsonl("s/refused-alerts.jsonl") == alerts[1:2]
    assert webhook_server.delivered_bodies == alerts[:1] + alerts[2:]


@pytest.fixture
def unauthorized_run(spawn_cli, webhook_server, alerts):
    """The process and the metrics port of a live run whose alerts are all queued behind a 401."""
    webhook_server.default_status, port = 401, find_free_port()
    process = spawn_cli(f"run - --state s --alerts {webhook_server.url} --metrics {port}", stdin=subprocess.PIPE)
    print(format_jsonl(RECORDS), end="", file=process.stdin, flush=True)
    wait_until(
        lambda: (
            fetch_metric(port, "streamkm_undelivered_rows") == len(alerts)
            and not fetch_metric(port, "streamkm_sink_up")
        )
    )
    return process, port


def test_failing_delivery_fails_readiness(unauthorized_run):
    _, port = unauthorized_run
    with pytest.raises(OSError, match="503"):
        fetch_text(port, "/readyz")


def test_undelivered_rows_go_to_new_destination(run_cli, spawn_cli, alerts, unauthorized_run):
    process, port = unauthorized_run
    wait_until(lambda: '"records": 1500' in run_cli("inspect s --json").out)
    process.kill()
    process.wait()
    Path("more.jsonl").touch()
    spawn_cli(f"run more.jsonl --follow --state s --alerts a.jsonl --metrics {port}")
    wait_until(lambda: [row["id"] for row in read_jsonl("a.jsonl")] == [row["id"] for row in alerts])
    wait_until(lambda: fetch_text(port, "/readyz"))
    assert fetch_metric(port, "streamkm_records_total") == 0  # counters restart at zero in each run


def test_requests_use_proxy_from_environment(webhook_server, tmp_path, monkeypatch):
    with WebhookServer() as proxy:
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.server_port}")
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setenv(webhook.HEADER_VARIABLE, "Authorization: Bearer sesame")
        send_rows(webhook_server.url, 1, tmp_path)
    assert (webhook_server.calls, len(proxy.delivered_bodies), proxy.authorization) == ([], 1, "Bearer sesame")


def test_markup_in_text_is_escaped(run_cli, webhook_server):
    Path("in.csv").write_text(format_csv(make_payments(700, outlier_indices=[650])).replace("amount", "<!channel>"))
    run_cli("run in.csv --alerts", webhook_server.url)
    assert any(row["text"].startswith("&lt;!channel&gt; 9,000") for row in webhook_server.delivered_bodies)


def test_refusal_of_every_row_fails_run_with_reason(run_cli, alerts):
    with run_mock_server(lambda _: (400, {"errors": ["routing_key is required"]})) as url:
        log = run_cli("run in.csv --state s --alerts", url, status=1).err
    assert "routing_key is required" in log.splitlines()[-1]
    assert read_jsonl("s/refused-alerts.jsonl") == alerts


def test_refusal_of_every_row_fails_readiness_until_row_is_accepted(spawn_cli, webhook_server, alerts):
    webhook_server.default_status, port = 400, find_free_port()
    spawn_cli(f"run in.csv --follow --alerts {webhook_server.url} --metrics {port}")
    wait_until(lambda: fetch_metric(port, "streamkm_refused_rows_total") == len(alerts))
    wait_until(lambda: fetch_metric(port, "streamkm_undelivered_rows") == 0)
    with pytest.raises(OSError, match="503"):
        fetch_text(port, "/readyz")
    webhook_server.default_status = 200
    with Path("in.csv").open("a") as file:
        file.write(
            format_csv(make_payments(1, outlier_indices=[1500], start=1500), header=False).replace("9000.5", "-70000")
        )
    assert wait_until(lambda: fetch_text(port, "/readyz"))


@pytest.mark.parametrize(
    ("statuses", "should_fail"),
    [
        ([], False),
        ([413], True),
        ([400, 400, 400, 200], False),
        ([200, 400, 422], False),
        ([200, 400, 422, 413], True),
        ([400, 400, 200, 400, 400], False),
    ],
    ids=str,
)
def test_run_fails_only_if_receiver_is_refusing_all_rows(webhook_server, tmp_path, statuses, should_fail):
    webhook_server.statuses = statuses.copy()
    assert (send_rows(webhook_server.url, len(statuses), tmp_path) is not None) == should_fail


@pytest.mark.parametrize("status", [400, 403])
def test_reason_is_one_bounded_printable_line(tmp_path, status):
    with run_mock_server(lambda _: (status, b"bad\r\n\x1b[2Jrow \xff" + b"x" * 50_000)) as url:
        message = send_rows(url, 1, tmp_path)
    assert f"it answered {status} (bad [2Jrow" in message
    assert message.isprintable()
    assert "x" * web.MAX_EXCERPT_LENGTH not in message


@pytest.mark.parametrize(
    "escape",
    [
        str,
        unquote,
        html.escape,
        quote,
        lambda text: json.dumps(unquote(text)).replace("/", "\\/").replace("-", "\\u002d"),
    ],
    ids=["verbatim", "unquoted", "html", "quoted", "json"],
)
def test_echoed_secrets_are_redacted_from_reason(tmp_path, monkeypatch, caplog, escape):
    monkeypatch.setenv(webhook.HEADER_VARIABLE, "X-Api-Key: Token key=sesame<1>")

    def echo_request(request):
        credentials = request.headers["Authorization"].split()[1]
        parts = request.path, request.headers["X-Api-Key"][10:], credentials, base64.b64decode(credentials).decode()
        return 400, escape(f"invalid payload {' '.join(parts)}").encode()

    with run_mock_server(echo_request) as url:
        url = url.replace("://", "://ada:sesame%402@") + "/a/sesame-3?sig=sesame%2F4&sesame5"
        output = send_rows(url, 1, tmp_path) + caplog.text
    assert "invalid payload" in output
    assert "sesame" not in output
    assert base64.b64encode(b"ada:sesame@2").decode() not in output
