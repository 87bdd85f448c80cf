"""Recognizes the file names that log rotation produces."""

import os
import re
from collections.abc import Mapping
from pathlib import Path


def is_rotated_name(name: str, original_name: str) -> bool:
    """Return whether `name` is a rotation of `original_name`.

    For `app.log`, examples are `app.log.1`, `app.log-20270105.gz` and `app.2.log`.
    """
    stem, suffix = re.escape(Path(original_name).stem), re.escape(Path(original_name).suffix)
    sequence = r"[._-]\d[\d._T-]*"
    return bool(re.fullmatch(rf"{stem}(?:{suffix}{sequence}|{sequence}{suffix})(?:\.(?:gz|zst|zstd|bz2))?", name))


def find_rotated_files(path: Path) -> list[Path]:
    """Return the files in the directory of `path` whose names are rotations of its name."""
    if not path.parent.is_dir():
        return []
    return [sibling for sibling in path.parent.iterdir() if is_rotated_name(sibling.name, path.name)]


def sort_in_read_order(stats: Mapping[Path, os.stat_result]) -> list[Path]:
    """Sort the paths in `stats` by name, but put `app.log.2` and `app.log.1` before `app.log`, oldest first."""

    def get_sort_key(path: Path) -> tuple[Path, bool, int]:
        parts = path.name.split(".")
        prefixes = [".".join(parts[:length]) for length in range(2, len(parts))] + [path.name.rpartition("-")[0]]
        base = next((prefix for prefix in prefixes if "." in prefix and is_rotated_name(path.name, prefix)), None)
        is_rotated = base is not None and path.name.startswith(base) and not base[-1].isdigit()
        return (path.with_name(str(base)), False, stats[path].st_mtime_ns) if is_rotated else (path, True, 0)

    return sorted(stats, key=get_sort_key)
