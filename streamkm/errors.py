"""The exceptions for expected failures. Each message names the cause and, where one exists, the remedy."""

from streamkm_connectors.errors import InputError, StreamKMError, UsageError

__all__ = ["DamagedSnapshotError", "InputError", "SnapshotError", "StreamKMError", "UsageError"]


class SnapshotError(StreamKMError):
    """A snapshot is missing, corrupt or in an unsupported format.

    Examples
    --------
    >>> import tempfile
    >>> import streamkm
    >>> with tempfile.TemporaryDirectory() as empty_directory:
    ...     try:
    ...         model = streamkm.load(empty_directory)
    ...     except streamkm.SnapshotError:
    ...         model = streamkm.CentroidDetector()
    >>> model.n_records
    0
    """


class DamagedSnapshotError(SnapshotError):
    """A snapshot's bytes differ from those that were written."""
