"""The `streamkm` command."""

from streamkm.cli.app import main

__all__ = ["main"]
