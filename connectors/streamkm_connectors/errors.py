"""The base exceptions for expected failures. `streamkm.errors` re-exports them."""


class StreamKMError(Exception):
    """The base class. The message fully describes the failure, so the command line prints no traceback."""


class InputError(StreamKMError, ValueError):
    """Invalid data or an invalid parameter. It is a subclass of `ValueError`.

    Examples
    --------
    >>> import streamkm
    >>> try:
    ...     streamkm.MiniBatchKMeans(n_clusters=0)
    ... except streamkm.InputError as error:
    ...     print(error)
    n_clusters must be an integer of at least 1, not 0
    """


class UsageError(InputError):
    """Invalid or conflicting options. The command line exits with status 2."""
