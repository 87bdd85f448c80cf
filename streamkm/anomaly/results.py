"""The records in which the kernels report on each input record, and the constants of their fields."""

import numpy as np

#: The calibrated terms of a score. A term that does not apply to a record is NaN.
TERM_NAMES = (
    "population",
    "local",
    "key",
    "category",
    "evidence",
    "burst",
    "new_category",
    "series",
    "correlation",
    "novelty",
    "hourly",
)
TERM_COUNT = len(TERM_NAMES)
POPULATION, LOCAL, KEY, CATEGORY, EVIDENCE, BURST, NEW_CATEGORY, SERIES, CORRELATION, NOVELTY, HOURLY = range(
    TERM_COUNT
)

#: Bits of `RESULT.flags`.
ALERT = 1
CENSORED = 2  # so far above the threshold that it is left out of scaling and calibration
IS_SERIES = 4  # its scope is a series, or a key that is expected to become one
IN_SHIFT = 8
SHIFT_ENDED = 16
ALERTS_PAUSED = 32  # the first record of its scope after an alert, if it is no alert itself
QUIET = 64  # its series has had no alert for `series_quiet_count` records
#: The flags of a record that may change an incident.
INCIDENT_FLAGS = ALERT | SHIFT_ENDED | ALERTS_PAUSED | QUIET

#: The values of `RESULT.suppression`: why a record over the threshold is no alert.
SUPPRESSION_REASONS = (None, "filtered", "trusted", "dismissed", "initial")
NOT_SUPPRESSED, FILTERED, TRUSTED, DISMISSED, INITIAL = range(len(SUPPRESSION_REASONS))

RESULT = np.dtype(
    [
        ("key_hash", np.uint64),  # 0 for a record without a key
        ("score", np.float64),
        ("distance", np.float64),  # to the nearest centroid
        ("elapsed", np.float64),  # the stream's event time without its silences, or else its record count
        ("group", np.int64),  # 0 for a record that is no alert
        ("local_distance", np.float32),  # the logarithms of the two distances to measure
        ("global_distance", np.float32),
        ("usual_gap", np.float32),  # between the records of a key, in the unit of `elapsed`
        ("terms", np.float32, (TERM_COUNT,)),
        ("label", np.int32),  # the index of the nearest centroid
        ("series", np.int32),  # the index of its key's series, or 0 for the whole stream
        ("flags", np.uint8),
        ("suppression", np.uint8),
        ("main_term", np.int8),  # the term that decided the score, or -1 for the weighted sum
    ],
    align=True,
)

#: The values of `DETAIL.baseline`, which reasons report as `against`.
BASELINE_NAMES = (None, "key", "category", "last", "rise", "hour", "weekday", "volatility", "hours", "pace")
(
    BY_POPULATION,
    BY_KEY,
    BY_CATEGORY,
    BY_LAST,
    BY_RISE,
    BY_HOUR,
    BY_WEEKDAY,
    BY_VOLATILITY,
    BY_HOURS,
    BY_PACE,
) = range(len(BASELINE_NAMES))

#: The explanation of one feature of an alert. After the features come the hour of the day, and the key's last gap.
DETAIL = np.dtype(
    [
        ("value", np.float64),
        ("expected", np.float64),
        ("change", np.float64),  # signed, for `direction` and `min_change`
        ("weight", np.float32),  # its contribution to the score
        ("baseline", np.int8),
        ("category_feature", np.int16),  # with `BY_CATEGORY`, the feature whose category gave `expected`
    ],
    align=True,
)
EXTRA_DETAIL_COUNT = 2
