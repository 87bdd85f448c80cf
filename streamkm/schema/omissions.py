"""The reasons for which a field is not a feature."""

import enum


class Omission(enum.StrEnum):
    """Why a field is not a feature. Each value is the text that is logged and stored in snapshots."""

    EXCLUDED = "--exclude"
    NOT_REQUESTED = "not in --features"
    #: The field was a feature before a restart.
    DROPPED = "no longer a feature"
    ID_ROLE = "the id"
    KEY_ROLE = "the key"
    LABEL_ROLE = "the label"
    TIME_ROLE = "the time"
    EMPTY = "empty"
    RARE = "in too few records"
    TEXT = "text"
    #: Stored with the share of numbers appended, as in `text, though 60% numbers`.
    MIXED = "text, though"
    NESTED_IN_NUMBER = "inside a field that is otherwise a number"
    ROW_COUNTER = "a row counter"
    ID = "an id"
    CODE = "a code"
    ZERO_PADDED_CODE = "a code with leading zeros"
    PHONE_NUMBER = "a phone number"
    LABEL = "a label"
    TIMESTAMP = "a timestamp"
    TIME_OF_DAY = "a time of day"
    DATE_PART = "part of a date"
    CLOCK = "a clock"

    @classmethod
    def from_stored(cls, text: str) -> Omission | None:
        """Deserialize `text`. Returns None for a value that is not recognized."""
        if text in cls:
            return cls(text)
        return cls.MIXED if text.startswith(cls.MIXED) else None


#: The omissions of fields whose values can identify an entity or a series.
KEY_LIKE_OMISSIONS = (
    *(Omission.TEXT, Omission.MIXED, Omission.ID),
    *(Omission.CODE, Omission.ZERO_PADDED_CODE, Omission.PHONE_NUMBER),
)
