"""The options for reading a text file."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TextOptions:
    """Overrides for the properties of a text file. None selects detection, or UTF-8 for `encoding`."""

    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    #: The header's line number, counted from 1. Zero means that there is no header.
    header_line: int | None = None
