"""The listen address of the metrics server. It is validated before a run opens any resource."""

from streamkm.errors import UsageError


def parse_listen_address(text: str) -> tuple[str, int]:
    """Parse `[HOST:]PORT` into a host and a port. The default host is loopback."""
    host, _, port = text.rpartition(":")
    if not (port.isdecimal() and 0 < int(port) < 65536):
        raise UsageError(f"--metrics must be PORT or HOST:PORT, not {text!r}")
    return host or "127.0.0.1", int(port)
