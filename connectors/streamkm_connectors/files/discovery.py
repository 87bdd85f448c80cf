"""Discovers the files to read. A file is identified by its content, so a renamed or copied one is not read twice."""

import contextlib
import copy
import glob
import os
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from streamkm_connectors.errors import InputError, UsageError
from streamkm_connectors.files.cursor import Cursor, FileReplacedError, Signature, get_signature
from streamkm_connectors.files.open_file import OpenFile, is_idle
from streamkm_connectors.files.rotation import find_rotated_files, is_rotated_name, sort_in_read_order
from streamkm_connectors.files.text_options import TextOptions

#: The cursors of this many missing files are kept, in case the files reappear compressed or renamed.
_MAX_MISSING_CURSORS = 16
#: In a saved position, the key of a missing file is its path, this separator and an index. That keeps it distinct
#: from the key of the file that now has the path.
_MISSING_KEY_SEPARATOR = "\0"
_COMPARED_PREFIX_BYTES = 4096


def find_matching_paths(pattern: str, required: bool = True) -> list[Path]:
    """Return the sorted files that `pattern` names: a path, a glob pattern or the directory of a Parquet dataset.

    If `required` is true and there is no match, raise `InputError`.
    """
    if pattern == "-":
        return []
    if Path(pattern).is_dir():
        if parts := _find_parquet_parts(Path(pattern)):
            return parts
        raise UsageError(f"{pattern} is a directory; specify a file, or a glob such as '{Path(pattern, '*.csv')}'")
    matches = [pattern] if Path(pattern).exists() else glob.glob(pattern, recursive=True)
    paths = [Path(match) for match in sorted(matches) if not Path(match).is_dir()]
    if required and not paths:
        raise InputError(f"no such file: {pattern}")
    return paths


def _find_parquet_parts(directory: Path) -> list[Path]:
    """Return the data files under `directory`. Writers prefix metadata and unfinished parts with `_` or `.`."""
    paths = sorted(path for path in directory.rglob("*.parquet") if path.is_file())
    return [
        path for path in paths if not any(part.startswith(("_", ".")) for part in path.relative_to(directory).parts)
    ]


class FileDiscovery:
    """Maintains a cursor for each file that matches `pattern`, and for its rotations. `saved` is from `get_state`."""

    def __init__(self, pattern: str, saved: dict[str, Any], options: TextOptions) -> None:
        self._pattern = pattern
        self._options = options
        #: The latest path of each known file, oldest cursor first.
        self.paths = {
            Cursor.from_state(state): Path(key.partition(_MISSING_KEY_SEPARATOR)[0]) for key, state in saved.items()
        }
        #: The cursors whose files the last scan did not find.
        self.missing_cursors: set[Cursor] = set()
        #: The files that need no cursor, because they are copies or predate the job.
        self._ignored_files: dict[Path, Signature] = {}
        parents = [path.absolute().parent for path in find_matching_paths(pattern, required=not saved)]
        self._root = Path(os.path.commonpath(parents or [Path(pattern).absolute().parent]))
        for cursor, path in self.paths.items():
            cursor.name = cursor.name or self._get_relative_name(path)
            cursor.original_path = cursor.original_path or str(path)

    def _get_relative_name(self, path: Path) -> str:
        return os.path.relpath(path, self._root).encode(errors="replace").decode()

    def get_state(self) -> dict[str, Any]:
        """Return the cursors as plain data, by path."""
        return {
            f"{path}{_MISSING_KEY_SEPARATOR}{index}" if cursor in self.missing_cursors else str(path): cursor.to_state()
            for index, (cursor, path) in enumerate(self.paths.items())
        }

    def scan(self, open_cursors: Collection[Cursor] = ()) -> list[Cursor]:
        """Return the cursors of the files that may have unread data, in read order.

        The files of `open_cursors` are identified by inode alone.
        """
        requested_paths = {path.absolute() for path in find_matching_paths(self._pattern, required=False)}
        original_paths = {Path(cursor.original_path) for cursor in self.paths}
        original_paths &= requested_paths | {Path(self._pattern).absolute()}
        stats = dict(_stat_files(sorted(requested_paths) + self._find_rotated_paths(original_paths, requested_paths)))
        matches = self._match_known_files(stats, open_cursors)
        for cursor, path in matches.items():
            cursor.discovery_time_ns = cursor.discovery_time_ns or stats[path].st_mtime_ns
        for path in sort_in_read_order({path: stat for path, stat in stats.items() if path not in matches.values()}):
            self._classify_file(path, stats[path], path in requested_paths, matches, open_cursors)
        self.paths |= matches
        self.missing_cursors = self.paths.keys() - matches.keys()
        evictable = [cursor for cursor in self.paths if cursor in self.missing_cursors and cursor not in open_cursors]
        for cursor in evictable[:-_MAX_MISSING_CURSORS]:
            del self.paths[cursor]
        for cursor, path in matches.items():
            cursor.inode = stats[path].st_ino
        unread = {path: cursor for cursor, path in matches.items() if _may_have_unread_data(cursor, stats[path])}
        return [unread[path] for path in sort_in_read_order({path: stats[path] for path in unread})]

    def _find_rotated_paths(self, original_paths: set[Path], requested_paths: set[Path]) -> list[Path]:
        """Return the rotations of `original_paths` that are not among `requested_paths`.

        Each search lists a directory, so among several paths only those with a sign of rotation are searched.
        """
        inodes = {path: stat.st_ino for path, stat in _stat_files(original_paths)}
        changed_paths = {
            Path(cursor.original_path)
            for cursor in self.paths
            if len(original_paths) == 1
            or cursor.rotation_count
            or inodes.get(Path(cursor.original_path)) != cursor.inode
        }
        return [
            path
            for original_path in original_paths & changed_paths
            for path in find_rotated_files(original_path)
            if path not in requested_paths
        ]

    def _match_known_files(
        self, stats: dict[Path, os.stat_result], open_cursors: Collection[Cursor]
    ) -> dict[Cursor, Path]:
        """Return the path in `stats` of each known file that has kept its inode or its name."""
        paths_by_inode = {stat.st_ino: path for path, stat in stats.items()}
        matches: dict[Cursor, Path] = {}
        matched_paths: set[Path] = set()
        for cursor, last_path in reversed(self.paths.items()):
            candidates = [paths_by_inode.get(cursor.inode), None if cursor in self.missing_cursors else last_path]
            for path in dict.fromkeys(candidates):
                if path is None or path not in stats or path in matched_paths:
                    continue
                if cursor in open_cursors:
                    is_match = stats[path].st_ino == cursor.inode
                else:
                    is_match = cursor.eof_signature == get_signature(stats[path]) or self._matches_cursor(path, cursor)
                if is_match:
                    matches[cursor] = path
                    matched_paths.add(path)
                    break
        return matches

    def _classify_file(
        self,
        path: Path,
        stat: os.stat_result,
        is_requested: bool,
        matches: dict[Cursor, Path],
        open_cursors: Collection[Cursor],
    ) -> None:
        """Add `path` to `matches` if it is a missing file or a new one, and otherwise record it as ignored."""
        is_ignored = self._ignored_files.get(path) == get_signature(stat)
        if is_ignored and matches.keys() == self.paths.keys() - self.missing_cursors:
            return
        related = [cursor for cursor in self.paths if is_rotated_name(path.name, Path(cursor.original_path).name)]
        unmatched = [cursor for cursor in self.paths if cursor not in matches]
        candidates = (cursor for cursor in unmatched + related if cursor.offset)
        try:
            match = next(
                (cursor for cursor in candidates if self._matches_cursor(path, cursor, cursor in related)), None
            )
        except InputError:
            if not is_idle(stat):  # It is still being compressed.
                return
            raise
        if match is not None and match not in matches and match not in open_cursors:
            matches[match] = path
            match.discovery_time_ns = match.discovery_time_ns or stat.st_mtime_ns
        elif match is None and (is_requested or _was_written_after_discovery(stat, related)):
            if is_requested or not _have_same_prefix(path, Path(related[-1].original_path)):
                matches[self._add_cursor(path, related, is_requested)] = path
        else:
            self._ignored_files[path] = get_signature(stat)

    def _add_cursor(self, path: Path, related: list[Cursor], is_requested: bool) -> Cursor:
        """Register a cursor for `path`. A file that was rotated before its discovery is named as it was originally."""
        is_rotated = not is_requested or any(cursor.offset for cursor in related)
        original_path = related[-1].original_path if is_rotated else str(path)
        counts = [cursor.rotation_count + 1 for cursor in self.paths if cursor.original_path == original_path]
        cursor = Cursor(
            self._get_relative_name(Path(original_path)),
            rotation_count=max(counts, default=0),
            original_path=original_path,
            discovery_time_ns=time.time_ns(),
        )
        self.paths[cursor] = path
        return cursor

    def _matches_cursor(self, path: Path, cursor: Cursor, allow_prefix: bool = False) -> bool:
        """Return whether `path` has the content that `cursor` has consumed.

        `allow_prefix` accepts a copy that was made before the last part of that content was written.
        """
        if not cursor.offset:
            return True
        try:
            OpenFile(path, copy.copy(cursor), self._options, follow=False, may_defer_last_line=False).close()
        except FileReplacedError as error:
            return allow_prefix and error.is_prefix
        except FileNotFoundError:
            return False
        return True


def _was_written_after_discovery(stat: os.stat_result, related: list[Cursor]) -> bool:
    """Return whether a rotated file has data newer than one of `related`. Older rotations were never requested."""
    return any(0 < cursor.discovery_time_ns < stat.st_mtime_ns for cursor in related) and stat.st_size > 0


def _have_same_prefix(copy_path: Path, original_path: Path) -> bool:
    """Return whether both files start with the same bytes, as they do between the two steps of `copytruncate`."""
    try:
        with copy_path.open("rb") as copy_file, original_path.open("rb") as original_file:
            return copy_file.read(_COMPARED_PREFIX_BYTES) == original_file.read(_COMPARED_PREFIX_BYTES)
    except FileNotFoundError:
        return False


def _may_have_unread_data(cursor: Cursor, stat: os.stat_result) -> bool:
    return cursor.eof_signature != get_signature(stat) or cursor.has_deferred_line


def _stat_files(paths: Collection[Path]) -> Iterator[tuple[Path, os.stat_result]]:
    """Yield each of `paths` that exists, with its status."""
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            yield path, path.stat()
