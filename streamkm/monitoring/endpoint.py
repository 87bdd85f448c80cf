"""The HTTP server for Prometheus metrics and for the liveness and readiness probes."""

import copy
import threading
from collections.abc import Iterable, Iterator
from typing import Any, Protocol
from wsgiref.simple_server import WSGIRequestHandler, make_server

from prometheus_client import CollectorRegistry, ProcessCollector, make_wsgi_app
from prometheus_client.core import Metric
from prometheus_client.exposition import ThreadingWSGIServer

from streamkm.errors import StreamKMError

_SHUTDOWN_POLL_SECONDS = 2


class MetricsProvider(Protocol):
    def collect_metrics(self) -> Iterable[Metric]: ...

    @property
    def is_alive(self) -> bool: ...

    @property
    def is_ready(self) -> bool: ...


def start_metrics_server(provider: MetricsProvider, host: str, port: int) -> ThreadingWSGIServer:
    """Serve /metrics, /healthz and /readyz for `provider` on a daemon thread, and return the server."""
    registry = CollectorRegistry()
    registry.register(_RunRelativeCollector(provider))
    ProcessCollector(registry=registry)
    metrics_app = make_wsgi_app(registry)

    def handle_request(environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        if environ["PATH_INFO"] in ("/", "/metrics"):
            return metrics_app(environ, start_response)
        is_ok = {"/healthz": provider.is_alive, "/readyz": provider.is_ready}.get(environ["PATH_INFO"])
        status = "404 Not Found" if is_ok is None else "200 OK" if is_ok else "503 Service Unavailable"
        start_response(status, [("Content-Type", "text/plain")])
        return [f"{status}\n".encode()]

    try:
        server = make_server(host, port, handle_request, ThreadingWSGIServer, _SilentRequestHandler)
    except OSError as error:
        raise StreamKMError(f"--metrics cannot listen on {host}:{port}: {error.strerror}") from None
    threading.Thread(target=server.serve_forever, args=(_SHUTDOWN_POLL_SECONDS,), daemon=True).start()
    return server


class _RunRelativeCollector:
    """Reports each counter as its increase since the run started.

    Prometheus would read a fall to a snapshot's count as a reset to zero, and count that whole value again.
    """

    def __init__(self, provider: MetricsProvider) -> None:
        self._provider = provider
        self._lock = threading.Lock()
        #: For each counter series: the job's total at the last scrape, and its increase since the run started.
        self._counts: dict[object, tuple[float, float]] = {}
        self._counts = {
            key: (total, 0.0) for key, (total, _) in self._compute_counts(provider.collect_metrics()).items()
        }

    def collect(self) -> Iterator[Metric]:
        with self._lock:
            families = list(map(copy.copy, self._provider.collect_metrics()))
            self._counts = self._compute_counts(families)
            for family in families:
                if family.type == "counter":
                    family.samples = [
                        sample._replace(value=self._counts[_get_series_key(sample)][1]) for sample in family.samples
                    ]
        return iter(families)

    def _compute_counts(self, families: Iterable[Metric]) -> dict[object, tuple[float, float]]:
        counts = {}
        for sample in (sample for family in families if family.type == "counter" for sample in family.samples):
            key = _get_series_key(sample)
            previous_total, increase = self._counts.get(key, (0.0, 0.0))
            counts[key] = sample.value, increase + max(0.0, sample.value - previous_total)
        return counts


def _get_series_key(sample: Any) -> object:
    return sample.name, *sample.labels.items()


class _SilentRequestHandler(WSGIRequestHandler):
    timeout = 30

    def log_message(self, format: str, *args: Any) -> None:
        pass
