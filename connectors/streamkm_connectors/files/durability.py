"""Flushes directory entries to disk."""

import os
from pathlib import Path


def sync_directory(directory: Path) -> None:
    """Make the entries of `directory` durable. This does nothing on Windows, which cannot open a directory."""
    if os.name == "nt":
        return
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
