"""Console output: the log and the progress bar on standard error, and tables on standard output."""

import contextlib
import json
import logging
import re
import sys
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Any


def escape_control_characters(value: object) -> str:
    """Return `value` as text that cannot forge a log line or send an escape sequence to a terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], str(value))


class _StderrHandler(logging.Handler):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self.as_json = as_json

    def emit(self, record: logging.LogRecord) -> None:
        level = record.levelname.lower()
        message = record.getMessage()
        if self.as_json:
            line = json.dumps(
                {"time": datetime.fromtimestamp(record.created, UTC).isoformat(), "level": level, "message": message}
            )
        else:
            line = escape_control_characters(message if record.levelno == logging.INFO else f"{level}: {message}")
        with contextlib.suppress(OSError):
            print(line, file=sys.stderr, flush=True)


def configure_logging(log_format: str) -> None:
    """Send the log to standard error in `log_format`, which is "text" or "json"."""
    handler = _StderrHandler(log_format == "json")
    for name in ("streamkm", "streamkm_connectors"):
        logger = logging.getLogger(name)
        logger.handlers = [handler]
        logger.propagate = False
        logger.setLevel(logging.INFO)
    logging.getLogger("kafka").handlers = [logging.NullHandler()]  # kafka-python also raises its failures


@contextlib.contextmanager
def show_progress_bar() -> Iterator[Callable[[float | None, str], None] | None]:
    """Yield a function that updates the bar with the completed fraction, or None if unknown, and a status text.

    Yields None instead if standard error is not a terminal, or if the log format is JSON.
    """
    handlers = logging.getLogger("streamkm").handlers
    if not sys.stderr.isatty() or any(getattr(handler, "as_json", False) for handler in handlers):
        yield None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

    columns = BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), "{task.description}"
    with Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False, refresh_per_second=2
    ) as bar:
        task = bar.add_task("", total=None)
        yield lambda fraction, status: bar.update(
            task, description=status, total=None if fraction is None else 1, completed=fraction or 0
        )


def print_table(title: str, header: list[str], rows: list[list[Any]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for name in header:
        table.add_column(escape_control_characters(name), overflow="fold")
    for row in rows:
        table.add_row(*map(_format_cell, row))
    Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 200).print(table)


def _format_cell(value: object) -> str:
    return escape_control_characters(f"{value:.5g}" if isinstance(value, float) else "" if value is None else value)
