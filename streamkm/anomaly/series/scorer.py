"""The series scorer. It writes only to its workspace, so scoring a record changes nothing.

An autocorrelated feature has three coordinates: its EWMA level, its smoothed residual from a seasonal or slow forecast,
and the EWMA of its absolute step. An independent feature has two: its value, and a slow EWMA of its deviation.
There are four statistics: the distance to the series' nearest centroid, the Mahalanobis distance of the levels, the
novelty, and the largest residual relative to its hour of the day.
"""

from typing import Any

import numpy as np
from numpy import ndarray

from streamkm.anomaly.results import (
    BY_HOUR,
    BY_KEY,
    BY_LAST,
    BY_POPULATION,
    BY_RISE,
    BY_VOLATILITY,
    CORRELATION,
    HOURLY,
    NOVELTY,
    SERIES,
)
from streamkm.anomaly.scoring.calibration import compute_surprisal
from streamkm.anomaly.series.novelty import CHANNEL_COUNT, compute_novelty
from streamkm.anomaly.series.seasonal import get_profile_rows, get_seasonal_value
from streamkm.anomaly.series.state import FORECAST_COUNT, GAIN_ROW, HOUR_COUNT, MEAN_ROW, SERIES_TERM_COUNT, SeriesTable
from streamkm.anomaly.series.trackers import compute_observation
from streamkm.kernels.distance import clamp_nonnegative
from streamkm.kernels.jit import jit_inline, jit_internal
from streamkm.kernels.simd import load_f64x4, reduce_sum, zero_f64x4

#: The rows of the workspace. All but `POINT` and `SUMMARY` have one value for each feature.
(
    POINT,
    OBSERVATION,
    SMOOTHED_INPUT,
    LEVEL,
    SLOW_LEVEL,
    FORECAST,
    FORECAST_KIND,
    DAILY,
    WEEKLY,
    WHITENED,
    NOVELTIES,
    HOURLY_SQUARES,
    SUMMARY,
) = range(13)
WORKSPACE_ROW_COUNT = SUMMARY + 1
#: The columns of `SUMMARY`, after the statistics.
NEAREST, DISTANCE = SERIES_TERM_COUNT, SERIES_TERM_COUNT + 1
MIN_WORKSPACE_WIDTH = DISTANCE + 1

#: A seasonal forecast is compared with the others after this many errors.
MIN_ERROR_COUNT = 100
#: An hour's variance starts as that of the whole day, with the weight of this many records.
HOURLY_PRIOR_COUNT = 2
#: A series gives no terms before it has had this many records.
WARM_UP_COUNT = 64
_MIN_SPREAD = 1e-9
_HOUR_SECONDS = 3600


@jit_inline
def get_hour(local_time: float) -> int:
    return int(local_time // _HOUR_SECONDS % HOUR_COUNT) if local_time == local_time else 0


@jit_inline
def get_min_spread(mean: float, settings: Any) -> float:
    return settings.series.min_relative_spread * abs(mean) + _MIN_SPREAD


@jit_inline
def _choose_forecast(feature: Any, j: int, work: ndarray, settings: Any) -> None:
    """Write the forecast with the lowest mean error. A longer period must be clearly better."""
    kind = 0
    forecast = feature.offsets[0]
    error = feature.errors[0]
    for candidate in range(1, FORECAST_COUNT):
        seasonal = work[DAILY + candidate - 1, j]
        is_known = seasonal == seasonal and feature.error_counts[candidate] > MIN_ERROR_COUNT
        if is_known and feature.errors[candidate] < settings.series.seasonal_gain * error:
            kind, forecast, error = candidate, seasonal + feature.offsets[candidate], feature.errors[candidate]
    work[FORECAST, j] = feature.origin + forecast
    work[FORECAST_KIND, j] = kind


@jit_internal
def score_series(
    table: SeriesTable,
    s: int,
    values: ndarray,
    time: float,
    local_time: float,
    work: ndarray,
    terms: Any,
    settings: Any,
) -> None:
    """Embed the numeric `values` of a record of series `s` in `work`, and write its terms if the series is ready."""
    series = table.rows[s]
    matrix = table.matrices[s]
    profiles = table.profiles[s]
    parameters = settings.series
    count = table.features.shape[1]
    hour = get_hour(local_time)
    daily_row = weekly_row = -1
    if series.slot_length and len(profiles) and local_time == local_time:
        daily_row, weekly_row = get_profile_rows(int(local_time // series.slot_length), series.slot_length)

    novelty = hourly_square = 0.0
    routed_count = 0
    for j in range(count):
        feature, tracker = table.features[s, j], table.trackers[s, j]
        value = work[OBSERVATION, j] = compute_observation(tracker, values[j], time)
        work[NOVELTIES, j] = work[HOURLY_SQUARES, j] = 0.0
        if value != value or not feature.count:
            work[POINT, j] = work[LEVEL, j] = work[FORECAST, j] = value
            work[SMOOTHED_INPUT, j] = work[SLOW_LEVEL, j] = value
            work[POINT, count + j] = work[POINT, 2 * count + j] = value * 0
            work[DAILY, j] = work[WEEKLY, j] = np.nan
            work[FORECAST_KIND, j] = 0
            continue
        work[DAILY, j] = get_seasonal_value(profiles, daily_row, j) if daily_row >= 0 else np.nan
        work[WEEKLY, j] = get_seasonal_value(profiles, weekly_row, j) if daily_row >= 0 else np.nan
        _choose_forecast(feature, j, work, settings)
        residual = value - work[FORECAST, j]
        smoothed = value
        if not tracker.is_autocorrelated:  # winsorized, so that one outlier does not make the next records alert
            limit = parameters.winsor_limit * np.sqrt(tracker.variance)
            smoothed = min(max(value, work[FORECAST, j] - limit), work[FORECAST, j] + limit)
        work[SMOOTHED_INPUT, j] = smoothed
        level = work[LEVEL, j] = feature.level + parameters.level_rate * (smoothed - feature.level)
        slow_level = feature.slow_level + parameters.slow_level_rate * (smoothed - feature.slow_level)
        work[SLOW_LEVEL, j] = slow_level
        step = abs(smoothed - feature.previous)
        work[POINT, j] = level if tracker.is_autocorrelated else value
        rate = parameters.level_rate if tracker.is_autocorrelated else parameters.slow_level_rate
        reference = work[FORECAST, j] if tracker.is_autocorrelated else matrix[MEAN_ROW, j]
        work[POINT, count + j] = feature.residual + rate * (smoothed - reference - feature.residual)
        work[POINT, 2 * count + j] = feature.volatility + parameters.volatility_rate * (step - feature.volatility)
        if matrix[GAIN_ROW, j]:
            routed_count += 1
            work[NOVELTIES, j] = (
                compute_novelty(table.grids[s, j, 0], value)
                + compute_novelty(table.grids[s, j, 1], level)
                + compute_novelty(table.grids[s, j, 2], slow_level)
            )
            novelty += work[NOVELTIES, j]
            hour_count = series.hour_counts[hour]
            variance = feature.hourly_variances[hour] * hour_count + HOURLY_PRIOR_COUNT * feature.residual_variance
            variance = variance / (hour_count + HOURLY_PRIOR_COUNT) + get_min_spread(matrix[MEAN_ROW, j], settings) ** 2
            work[HOURLY_SQUARES, j] = residual * residual / variance
            hourly_square = max(hourly_square, work[HOURLY_SQUARES, j])

    nearest = 0
    nearest_square = np.inf if series.used_centroid_count else 0.0
    for c in range(series.used_centroid_count):
        squares = zero_f64x4()
        for j in range(0, matrix.shape[1], 4):
            difference = (load_f64x4(work, POINT, j) - load_f64x4(matrix, c, j)) * load_f64x4(matrix, GAIN_ROW, j)
            squares = squares + clamp_nonnegative(difference * difference)  # which turns NaN into 0
        if reduce_sum(squares) < nearest_square:
            nearest, nearest_square = c, reduce_sum(squares)

    factor = table.covariances[s, 1]
    mahalanobis_square = 0.0
    for j in range(len(factor)):
        work[WHITENED, j] = 0.0
    for j in range(len(factor)):  # forward substitution; the diagonal holds reciprocals
        products = zero_f64x4()
        for previous in range(0, j, 4):
            products = products + load_f64x4(factor, j, previous) * load_f64x4(work, WHITENED, previous)
        whitened = (work[POINT, j] - matrix[MEAN_ROW, j] - reduce_sum(products)) * factor[j, j]
        if whitened == whitened:
            work[WHITENED, j] = whitened
            mahalanobis_square += whitened * whitened

    work[SUMMARY, NEAREST] = nearest
    work[SUMMARY, DISTANCE] = np.sqrt(nearest_square)
    work[SUMMARY, 0] = np.log1p(work[SUMMARY, DISTANCE])
    work[SUMMARY, CORRELATION - SERIES] = np.log1p(np.sqrt(mahalanobis_square))
    work[SUMMARY, NOVELTY - SERIES] = np.log1p(
        novelty / (CHANNEL_COUNT * max(routed_count, 1) * parameters.novelty_unit)
    )
    work[SUMMARY, HOURLY - SERIES] = np.log1p(np.sqrt(hourly_square))
    if series.is_active and series.count >= WARM_UP_COUNT:
        for term in range(SERIES_TERM_COUNT):
            if len(factor) or SERIES + term != CORRELATION:
                terms[SERIES + term] = compute_surprisal(table.calibrators[s, term], work[SUMMARY, term])


@jit_internal
def explain_series(table: SeriesTable, s: int, term: int, work: ndarray, details: ndarray) -> None:
    """Write each routed feature's part in `term`, for the record that `score_series` left in `work`.

    `details` starts at the first numeric feature.
    """
    matrix = table.matrices[s]
    count = table.features.shape[1]
    nearest = int(work[SUMMARY, NEAREST])
    factor = table.covariances[s, 1]
    if term == CORRELATION:
        for j in range(count - 1, -1, -1):  # back substitution gives the precision matrix times the deviation
            for later in range(j + 1, count):
                work[WHITENED, j] -= factor[later, j] * work[WHITENED, later]
            work[WHITENED, j] *= factor[j, j]
    for j in range(count):
        feature, tracker, detail = table.features[s, j], table.trackers[s, j], details[j]
        if not matrix[GAIN_ROW, j] or work[OBSERVATION, j] != work[OBSERVATION, j]:
            continue
        total = volatility_square = 0.0
        for column in range(j, matrix.shape[1], count):
            volatility_square = ((work[POINT, column] - matrix[nearest, column]) * matrix[GAIN_ROW, column]) ** 2
            total += volatility_square if volatility_square == volatility_square else 0.0
        detail.weight = total
        if term == CORRELATION:
            detail.weight = max(0.0, work[WHITENED, j] * (work[POINT, j] - matrix[MEAN_ROW, j]))
        elif term != SERIES:
            detail.weight = work[NOVELTIES if term == NOVELTY else HOURLY_SQUARES, j]
        detail.value = work[OBSERVATION, j]
        expected = work[FORECAST, j] - feature.baseline_drift if tracker.is_autocorrelated else matrix[MEAN_ROW, j]
        detail.expected = min(max(expected, feature.minimum), feature.maximum)
        change = detail.value - detail.expected
        detail.change = np.copysign(change, work[POINT, count + j]) if tracker.is_autocorrelated else change
        if tracker.is_counter:
            detail.baseline = BY_RISE
        elif not tracker.is_autocorrelated:
            detail.baseline = BY_KEY if s else BY_POPULATION
        elif volatility_square > total / 2 and abs(change) < work[POINT, 2 * count + j]:
            detail.baseline = BY_VOLATILITY
        else:
            detail.baseline = BY_HOUR + work[FORECAST_KIND, j] - 1 if work[FORECAST_KIND, j] else BY_LAST
