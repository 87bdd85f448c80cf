"""The invariant that no record is lost between the source and the sinks."""

from dataclasses import dataclass

from streamkm.errors import StreamKMError


class RecordLossError(StreamKMError):
    """A fault in streamkm itself: some records were read, and have no result."""


@dataclass
class RecordCounts:
    """The records of one run. Each count is taken at a different point of the pipeline."""

    read: int = 0
    scored: int = 0
    rejected: int = 0
    skipped: int = 0

    def check(self, pending_count: int) -> None:
        """Raise `RecordLossError` unless read = scored + rejected + skipped + `pending_count`."""
        if self.read != self.scored + self.rejected + self.skipped + pending_count:
            raise RecordLossError(
                f"internal error: {self.read:,} records were read, but {self.scored:,} were scored,"
                f" {self.rejected:,} rejected and {self.skipped:,} skipped, and {pending_count:,} are pending."
                " The source position was not committed, so a rerun reads them again"
            )
