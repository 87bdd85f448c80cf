"""Prometheus metrics for a query, from its latest snapshot and from Spark's progress report."""

import contextlib
import json
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prometheus_client.core import Metric
from pyspark.errors import PySparkException
from pyspark.sql.streaming.query import StreamingQuery

from streamkm.checkpoint.directory import CheckpointDirectory
from streamkm.errors import SnapshotError
from streamkm.monitoring.address import parse_listen_address
from streamkm.monitoring.endpoint import start_metrics_server
from streamkm.monitoring.metric_families import collect_job_metrics, collect_model_metrics


class QueryMetrics:
    """Serves the metrics of the job in `state_path` at `address`, from construction until `close`."""

    def __init__(self, state_path: Path, address: str) -> None:
        self._directory = CheckpointDirectory(state_path)
        self._job = self._directory.load()
        self._query: StreamingQuery | None = None
        self._server = start_metrics_server(self, *parse_listen_address(address))

    def attach_query(self, query: StreamingQuery) -> None:
        """Report the lag and the liveness of `query`, and close the server when it terminates."""

        def close_on_termination() -> None:
            with contextlib.suppress(PySparkException):  # the caller receives the exception from the query
                query.awaitTermination()
            self.close()

        self._query = query
        threading.Thread(target=close_on_termination, daemon=True).start()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def _reload_job(self) -> None:
        if self._directory.newest != self._directory.loaded:
            with contextlib.suppress(SnapshotError, OSError):
                self._job = self._directory.load()

    def collect_metrics(self) -> Iterator[Metric]:
        self._reload_job()
        yield from collect_job_metrics(self._job, self._directory.loaded_at, self._compute_lag())
        yield from collect_model_metrics(self._job.build_view())

    def _compute_lag(self) -> dict[tuple[str, int], int]:
        """Return the number of unread offsets by topic and partition, as of the last batch."""
        progress: Any = self._query and self._query.lastProgress
        source = json.loads(progress.json)["sources"][0] if progress else {}
        end_offsets = source.get("endOffset") or {}
        return {
            (topic, int(partition)): latest_offset - end_offsets.get(topic, {}).get(partition, latest_offset)
            for topic, partitions in (source.get("latestOffset") or {}).items()
            for partition, latest_offset in partitions.items()
        }

    @property
    def is_alive(self) -> bool:
        return self._query is None or self._query.isActive

    @property
    def is_ready(self) -> bool:
        self._reload_job()
        return self.is_alive and self._job.model is not None and self._job.model.is_ready
