"""Reads snapshot files, and writes them atomically."""

import logging
import os
from pathlib import Path

import numpy as np
from streamkm_connectors.files.durability import sync_directory

from streamkm.checkpoint.container import Encoded, decode
from streamkm.checkpoint.stored import Snapshot
from streamkm.errors import DamagedSnapshotError, SnapshotError

log = logging.getLogger(__name__)

SUFFIX = ".skm"


def get_snapshot_path(directory: Path, number: int, kind: str = "snapshot") -> Path:
    return directory / f"{kind}-{number:012d}{SUFFIX}"


def create_private_directory(directory: Path) -> None:
    """Create `directory` with access for its owner only, because snapshots contain record values."""
    directory.mkdir(0o700, parents=True, exist_ok=True)


def list_snapshots(directory: Path) -> list[Path]:
    """Return the paths of the snapshots in `directory`, newest first."""
    return sorted(directory.glob(f"snapshot-*{SUFFIX}"), reverse=True)


def read(path: Path) -> Snapshot:
    with path.open("rb") as file:
        return decode(np.fromfile(file, np.uint8).data, path)


def read_latest(directory: Path) -> tuple[Path, Snapshot]:
    """Return the path and the content of the newest undamaged snapshot in `directory`."""
    paths = [path for path in list_snapshots(directory) if path.exists()]
    if not paths:
        raise SnapshotError(f"there is no snapshot in {directory}")
    for path in paths:
        try:
            return path, read(path)
        except DamagedSnapshotError as error:
            log.warning("%s; falling back to the snapshot before it", error)
        except FileNotFoundError:  # the writer has just rotated the snapshots
            return read_latest(directory)
    raise DamagedSnapshotError(
        f"every snapshot in {directory} is damaged; restore the directory from a backup, or use a new one to start over"
    )


def save(snapshot: Snapshot, path: str | os.PathLike[str]) -> None:
    """Write one file or, if `path` is a directory or ends in a slash, the first snapshot of a state directory."""
    file = Path(path)
    if file.is_dir() or os.fspath(path).endswith(("/", os.sep)):
        if list_snapshots(file):
            raise SnapshotError(
                f"{file} already holds snapshots, whose source positions would be lost; use a new directory"
            )
        create_private_directory(file)
        file = get_snapshot_path(file, 1)
    write_atomically(file, Encoded(snapshot))


def write_atomically(path: Path, content: bytes | Encoded) -> None:
    """After a crash at any point, `path` holds either its old content or all of the new."""
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with temporary_path.open("wb") as file:
            content.write_to(file) if isinstance(content, Encoded) else file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        temporary_path.unlink(missing_ok=True)
    sync_directory(path.parent)
