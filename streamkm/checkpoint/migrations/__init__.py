"""Converts the decoded data of each old format to the next format.

A migration works on plain maps, lists and arrays, and imports neither the live classes nor the current schema, so
that later changes to those cannot change its result. It writes every value that the old format lacks.
"""

from typing import Any

from streamkm.checkpoint.migrations import from_format_1, from_format_2

_MIGRATIONS = {1: from_format_1.migrate_snapshot, 2: from_format_2.migrate_snapshot}


def migrate_to_current_format(snapshot: Any, version: int) -> Any:
    """Return the plain data of a snapshot of format `version` in the current format. `snapshot` is modified."""
    for source_version in range(version, max(_MIGRATIONS) + 1):
        snapshot = _MIGRATIONS[source_version](snapshot)
    return snapshot
