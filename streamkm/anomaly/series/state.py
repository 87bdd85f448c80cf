"""The arrays of the series scorer. Series 0 is the whole stream, and each further one belongs to a key."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from streamkm.anomaly.scoring.calibration import CALIBRATOR
from streamkm.anomaly.scoring.change import CHANGE
from streamkm.anomaly.series.event_time import PACE
from streamkm.anomaly.series.novelty import CHANNEL_COUNT, GRID
from streamkm.anomaly.series.seasonal import PERIOD_COUNT, PROFILE_ROW_COUNT
from streamkm.anomaly.series.trackers import TRACKER

CENTROID_COUNT = 16
#: A record is learned this many records late, so that the start of a shift can still be left out.
DELAY = 32
#: The rows of a series' matrix after its centroids. The columns are all levels, all residuals, all volatilities.
MEAN_ROW, VARIANCE_ROW, COUNT_ROW, GAIN_ROW, DELAYED_ROW = range(CENTROID_COUNT, CENTROID_COUNT + 5)
MATRIX_ROW_COUNT = DELAYED_ROW + DELAY
COORDINATE_COUNT = 3
#: The series terms, in the order of `TERM_NAMES`.
SERIES_TERM_COUNT = 4
#: The forecasts of a feature: its slow baseline, and its daily and its weekly profile.
FORECAST_COUNT = 3
HOUR_COUNT = 24

#: With more numeric features than these, there is no covariance matrix, no seasonal profile, or no series at all.
MAX_COVARIANCE_FEATURE_COUNT = 64
MAX_PROFILE_FEATURE_COUNT = 256
MAX_SERIES_FEATURE_COUNT = 1024

SERIES = np.dtype(
    [
        ("key_hash", np.uint64),  # 0 for the stream, and in a free row
        ("count", np.int64),  # the records since it became active
        ("learned_count", np.int64),  # those of them that have left the delay
        ("next_refresh", np.int64),
        ("used_centroid_count", np.int64),
        ("coordinate_count", np.int64),  # of the coordinates that count in the distance
        ("median_distance", np.float64),
        ("previous_time", np.float64),
        ("usual_step", np.float64),  # between its own event times
        ("slot_length", np.int64),  # of its seasonal slots, or 0
        ("slot", np.int64),  # the open one, counted from 1970
        ("heard_time", np.float64),  # the stream's watermark, and its skipped time, at the last record
        ("heard_skipped", np.float64),
        ("is_active", np.bool_),  # whether it gives terms
        ("is_regular", np.bool_),  # whether it is regularly sampled
        ("is_routed", np.bool_),  # whether any feature is routed to it
        ("is_fully_routed", np.bool_),
        ("is_silent", np.bool_),
        ("centroid_weights", np.float64, (CENTROID_COUNT,)),
        ("hour_counts", np.float32, (HOUR_COUNT,)),
        ("delayed_statistics", np.float32, (DELAY, SERIES_TERM_COUNT)),
        ("delayed_scores", np.float32, (DELAY,)),
        ("is_delayed_in_shift", np.uint8, (DELAY,)),
        ("delayed_distances", np.float32, (DELAY,)),
        ("delayed_labels", np.int8, (DELAY,)),
        ("change", CHANGE),
        ("pace", PACE),
    ],
    align=True,
)
FEATURE = np.dtype(
    [
        ("count", np.float64),
        ("origin", np.float64),  # its first value; the profiles hold differences from it, as float32
        ("previous", np.float64),
        ("level", np.float64),
        ("slow_level", np.float64),
        ("residual", np.float64),
        ("volatility", np.float64),
        ("minimum", np.float64),
        ("maximum", np.float64),
        ("residual_variance", np.float64),
        ("baseline_drift", np.float64),  # how far its forecast has followed the values since the CUSUM was 0
        ("slot_sum", np.float64),
        ("slot_count", np.float64),
        ("offsets", np.float64, (FORECAST_COUNT,)),  # each forecast's EWMA error, which is added to it
        ("errors", np.float64, (FORECAST_COUNT,)),  # each forecast's mean absolute error
        ("error_counts", np.float32, (FORECAST_COUNT,)),
        ("hourly_variances", np.float32, (HOUR_COUNT,)),
    ],
    align=True,
)


class SeriesTable(NamedTuple):
    """The first axis of each array is the series."""

    rows: ndarray  # of SERIES
    trackers: ndarray  # (series, numeric features) of TRACKER
    features: ndarray  # (series, numeric features or 0) of FEATURE
    grids: ndarray  # (series, as features, CHANNEL_COUNT) of GRID
    matrices: ndarray  # (series, MATRIX_ROW_COUNT, COORDINATE_COUNT * as features)
    covariances: ndarray  # (series, 2, m, m): of the levels, and its Cholesky factor; m may be 0
    profiles: ndarray  # (series, PROFILE_ROW_COUNT or 0, as features, PERIOD_COUNT) of float32
    calibrators: ndarray  # (series, SERIES_TERM_COUNT) of CALIBRATOR

    @classmethod
    def empty(cls, series_count: int, numeric_count: int, has_profiles: bool) -> SeriesTable:
        count = numeric_count if numeric_count <= MAX_SERIES_FEATURE_COUNT else 0
        size = count if 1 < count <= MAX_COVARIANCE_FEATURE_COUNT else 0
        profile_row_count = PROFILE_ROW_COUNT if has_profiles and count <= MAX_PROFILE_FEATURE_COUNT else 0
        table = cls(
            np.zeros(series_count, SERIES),
            np.zeros((series_count, numeric_count), TRACKER),
            np.zeros((series_count, count), FEATURE),
            np.zeros((series_count, count, CHANNEL_COUNT), GRID),
            np.zeros((series_count, MATRIX_ROW_COUNT, COORDINATE_COUNT * count)),
            np.zeros((series_count, 2, size, size)),
            np.full((series_count, profile_row_count, count, PERIOD_COUNT), np.nan, np.float32),
            np.zeros((series_count, SERIES_TERM_COUNT), CALIBRATOR),
        )
        table.rows["previous_time"] = table.rows["heard_time"] = np.nan
        table.matrices[:, :CENTROID_COUNT] = np.nan
        return table

    @property
    def has_profiles(self) -> bool:
        return self.profiles.shape[1] > 0

    def write_rows(self, indexes: ndarray | slice | list[int], source: SeriesTable) -> None:
        for array, source_array in zip(self, source, strict=True):
            if array.shape[1:] == source_array.shape[1:]:  # only one of the tables may have profiles
                array[indexes] = source_array

    def resize(self, series_count: int, has_profiles: bool) -> SeriesTable:
        table = SeriesTable.empty(series_count, self.trackers.shape[1], has_profiles)
        table.write_rows(slice(len(self.rows)), self)
        return table

    def reindex_features(self, sources: ndarray) -> SeriesTable:
        """Return a table whose numeric feature j was feature `sources[j]`, or is new if that is negative."""
        table = SeriesTable.empty(len(self.rows), len(sources), self.has_profiles)
        targets = np.flatnonzero(sources >= 0)
        sources = sources[targets]
        table.rows[:] = self.rows
        table.rows["coordinate_count"] = 0  # so that the next refresh restarts the calibrators
        table.trackers[:, targets] = self.trackers[:, sources]
        old_count, new_count = self.features.shape[1], table.features.shape[1]
        if old_count and new_count:
            table.features[:, targets] = self.features[:, sources]
            table.grids[:, targets] = self.grids[:, sources]
            table.matrices[:, DELAYED_ROW:] = np.nan
            for block in range(COORDINATE_COUNT):
                table.matrices[:, :, block * new_count + targets] = self.matrices[:, :, block * old_count + sources]
        if self.has_profiles and table.has_profiles:
            table.profiles[:, :, targets] = self.profiles[:, :, sources]
        return table
