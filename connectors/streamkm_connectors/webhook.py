"""A sink that sends each row as a JSON POST request. Undelivered rows are stored in the snapshot."""

import hashlib
import html
import logging
import os
import re
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import urllib3

from streamkm_connectors.errors import StreamKMError, UsageError
from streamkm_connectors.formats.encode import Rows, encode_json
from streamkm_connectors.protocols import Sink
from streamkm_connectors.web import ResponseRedactor, build_auth_headers, create_pool, get_origin

log = logging.getLogger(__name__)

#: The queue applies backpressure to the source at either limit.
MAX_QUEUED_ROWS = 10_000
_MAX_QUEUED_BYTES = 32 << 20
#: The longest wait for one delivery while the queue is drained, and while it is full.
DRAIN_TIMEOUT_SECONDS = 20.0
BACKPRESSURE_TIMEOUT_SECONDS = 300.0
#: This many consecutive refusals indicate a misconfigured receiver or URL, rather than invalid rows.
MAX_CONSECUTIVE_REFUSALS = 3
HEADER_VARIABLE = "STREAMKM_WEBHOOK_HEADER"
_REQUEST_TIMEOUT = urllib3.Timeout(connect=3, read=10)
_MAX_RESPONSE_BYTES = 65_536
_INITIAL_BACKOFF_SECONDS = 0.25
_MAX_BACKOFF_SECONDS = 30.0
_MAX_RETRY_AFTER_SECONDS = 300.0
#: Statuses with which the receiver refuses one row. That row is not retried.
_REFUSAL_STATUSES = 400, 413, 422
#: Statuses below 500 that are likely to be transient.
_TRANSIENT_STATUSES = 408, 409, 425, 429


def decode_undelivered_rows(state: Any) -> list[dict[str, Any]]:
    """Decode the rows in `state`, which `WebhookSink.flush` returned."""
    return [msgspec.json.decode(body) for _, body in state or ()]


def _read_environment_headers() -> dict[str, str]:
    lines = os.environ.get(HEADER_VARIABLE, "").splitlines()
    matches = [re.fullmatch(r"([\w-]+):\s*([ -~]+)", line) for line in lines]
    if None in matches:
        raise UsageError(
            f"line {matches.index(None) + 1} of {HEADER_VARIABLE} is not a header such as `Authorization: Bearer TOKEN`"
        )
    return {match[1]: match[2] for match in matches if match}


def _add_escaped_text(body: bytes) -> bytes:
    """Set the `text` field, which chat services display. It is escaped, since `<` starts a link or a mention."""
    row = msgspec.json.decode(body)
    text = row.get("text") or ", ".join(f"{name} {row[name]}" for name in ("type", "records", "id") if name in row)
    return encode_json(row | {"text": html.escape(text, quote=False)})


def _compute_retry_delay(response: urllib3.BaseHTTPResponse, backoff: float) -> float:
    try:
        return max(backoff, min(urllib3.Retry().get_retry_after(response) or 0, _MAX_RETRY_AFTER_SECONDS))
    except urllib3.exceptions.InvalidHeader:
        return backoff


class WebhookSink(Sink):
    """Delivers rows in order from a background thread, and retries with exponential backoff."""

    def __init__(
        self,
        url: str,
        state: Any,
        dead_letter_path: Path,
        is_stopping: Callable[[], bool] = lambda: False,
        is_checkpointed: bool = True,
    ) -> None:
        """Resume from `state`, the last result of `flush`. Refused rows are appended to `dead_letter_path`.

        `is_checkpointed` says whether a snapshot stores the result of `flush`. If not, `flush` waits for delivery.
        """
        self.url = url
        self.name = f"the webhook at {get_origin(url)}"
        secret_headers = build_auth_headers(url) | _read_environment_headers()
        self._headers = {"Content-Type": "application/json", **secret_headers}
        self._pool = create_pool(url, retries=False, timeout=_REQUEST_TIMEOUT)
        proxy_headers = getattr(self._pool, "proxy_headers", {})
        self._redactor = ResponseRedactor(url, [*secret_headers.values(), *proxy_headers.values()])
        self._dead_letter_path = dead_letter_path
        self._is_checkpointed = is_checkpointed
        self._is_stopping = is_stopping
        #: The idempotency key and the body of each undelivered row.
        self._queue: deque[tuple[str, bytes]] = deque(map(tuple, state or ()))
        self._queued_bytes = sum(len(body) for _, body in self._queue)
        self._queue_changed = threading.Condition()
        self._closed = threading.Event()
        self._has_accepted_row = False
        self._consecutive_refusal_count = 0
        #: Whether the last status, such as 401, is unlikely to change on a retry, so that waits fail immediately.
        self._has_permanent_error = False
        if self._queue:
            log.info("sending %s undelivered rows from an earlier run", f"{len(self._queue):,}")
        threading.Thread(target=self._run_delivery_loop, daemon=True).start()

    @property
    def undelivered_count(self) -> int:
        return len(self._queue)

    def write(self, rows: Rows) -> None:
        with self._queue_changed:
            for row in rows if isinstance(rows, list) else rows.to_pylist():
                body = encode_json(row)
                self._queue.append((row.get("alert_id") or hashlib.sha256(body).hexdigest()[:24], body))
                self._queued_bytes += len(body)
            self._queue_changed.notify_all()

    def wait_for_capacity(self) -> None:
        self._wait_until(lambda: self._is_stopping() or self._has_capacity, BACKPRESSURE_TIMEOUT_SECONDS)

    def flush(self) -> Any:
        if not self._is_checkpointed:
            self._wait_until(lambda: not self._queue, DRAIN_TIMEOUT_SECONDS)
        with self._queue_changed:
            return list(self._queue)

    def finish(self) -> None:
        self.has_changed_since_flush = True
        self._wait_until(lambda: not self._queue, DRAIN_TIMEOUT_SECONDS / (4 if self._is_stopping() else 1))
        if self._is_refusing_all_rows:
            raise self._build_delivery_error(self.refused_count, f"They are in {self._dead_letter_path}")

    def close(self) -> None:
        self._closed.set()
        with self._queue_changed:
            self._queue_changed.notify_all()

    @property
    def _has_capacity(self) -> bool:
        return len(self._queue) < MAX_QUEUED_ROWS and self._queued_bytes < _MAX_QUEUED_BYTES

    @property
    def _is_refusing_all_rows(self) -> bool:
        """Whether the receiver has refused every row of this run, or the last `MAX_CONSECUTIVE_REFUSALS` rows."""
        return self._consecutive_refusal_count >= (MAX_CONSECUTIVE_REFUSALS if self._has_accepted_row else 1)

    def _wait_until(self, predicate: Callable[[], bool], timeout: float) -> None:
        """Block until `predicate` holds. Each delivery restarts `timeout`, unless the run is stopping."""
        with self._queue_changed:
            row_count = len(self._queue)
            progress_time = time.monotonic()
            while not predicate():
                if len(self._queue) < row_count and not self._is_stopping():
                    row_count = len(self._queue)
                    progress_time = time.monotonic()
                if self._has_permanent_error or time.monotonic() - progress_time > timeout:
                    self._abort_delivery()
                self._queue_changed.wait(0.2)

    def _abort_delivery(self) -> None:
        if self._is_checkpointed:
            raise self._build_delivery_error(len(self._queue), "A rerun with the same --state sends them")
        self._write_dead_letters([body for _, body in self._queue])
        raise self._build_delivery_error(len(self._queue), f"They are in {self._dead_letter_path}")

    def _build_delivery_error(self, row_count: int, hint: str) -> StreamKMError:
        cause = self.error_message or "it has not answered"
        return StreamKMError(f"{row_count:,} rows are undelivered to {self.name}: {cause}. {hint}")

    def _run_delivery_loop(self) -> None:
        backoff = _INITIAL_BACKOFF_SECONDS
        while not self._closed.is_set():
            with self._queue_changed:
                self._queue_changed.wait_for(lambda: self._queue or self._closed.is_set())
                if not self._queue:
                    return
                key, body = self._queue[0]
            retry_delay = self._post_row(key, body, backoff)
            if retry_delay is None:
                backoff = _INITIAL_BACKOFF_SECONDS
                with self._queue_changed:
                    self._queued_bytes -= len(self._queue.popleft()[1])
                    self._queue_changed.notify_all()
            else:
                log.warning("%s: %s; retrying in %.1f s", self.name, self.error_message, retry_delay)
                self._closed.wait(retry_delay)
                backoff = min(2 * backoff, _MAX_BACKOFF_SECONDS)

    def _post_row(self, key: str, body: bytes, backoff: float) -> float | None:
        """Send one row. Return None if it was accepted or refused, and otherwise the retry delay in seconds."""
        headers = self._headers | {"Idempotency-Key": key}
        try:
            response = self._pool.request(
                "POST", self.url, _add_escaped_text(body), headers=headers, preload_content=False
            )
            response_body = response.read(_MAX_RESPONSE_BYTES)
            response.release_conn()
        except urllib3.exceptions.HTTPError as error:
            self.error_message = f"it is unreachable ({type(error).__name__})"  # the error's message contains the URL
            return backoff
        status = response.status
        self._has_permanent_error = False
        if 200 <= status < 300:
            self._has_accepted_row = True
            self._consecutive_refusal_count = 0
            self.error_message = None
            return None
        excerpt = self._redactor.format_excerpt(response_body)
        reason = f"it answered {status} ({excerpt})" if excerpt else f"it answered {status}"
        if status in _REFUSAL_STATUSES:
            return None if self._record_refusal(key, body, reason) else backoff
        self.error_message = reason
        self._has_permanent_error = status < 500 and status not in _TRANSIENT_STATUSES
        return _compute_retry_delay(response, backoff)

    def _record_refusal(self, key: str, body: bytes, reason: str) -> bool:
        """Append a refused row to the dead-letter file, and return whether that succeeded."""
        try:
            self._write_dead_letters([body])
        except OSError as error:
            self.error_message = (
                f"{reason}, and the row cannot be written to {self._dead_letter_path} ({error.strerror})"
            )
            return False
        self.refused_count += 1
        self._consecutive_refusal_count += 1
        self.error_message = reason if self._is_refusing_all_rows else None
        log.warning("%s refused row %s: %s. The row is in %s", self.name, key, reason, self._dead_letter_path)
        return True

    def _write_dead_letters(self, bodies: list[bytes]) -> None:
        with self._dead_letter_path.open("ab") as file:
            file.writelines(body + b"\n" for body in bodies)
            file.flush()
            os.fsync(file.fileno())
