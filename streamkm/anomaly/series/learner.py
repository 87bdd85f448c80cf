"""How a series learns a record that `score_series` has embedded: its EWMAs, profiles, centroids and calibrators.

The centroids follow MacQueen's sequential k-means, with Huber-clipped residuals and decayed weights.
"""

from typing import Any

import numpy as np
from numpy import ndarray

from streamkm.anomaly.results import CORRELATION, SERIES
from streamkm.anomaly.scoring.calibration import (
    add_statistic,
    admit_statistic,
    compute_surprisal,
    reset_calibrator,
)
from streamkm.anomaly.series.novelty import CHANNEL_COUNT, EPOCH_COUNT, add_to_grid, end_epoch
from streamkm.anomaly.series.scorer import (
    DAILY,
    DISTANCE,
    FORECAST,
    FORECAST_KIND,
    HOURLY_SQUARES,
    LEVEL,
    NEAREST,
    OBSERVATION,
    POINT,
    SLOW_LEVEL,
    SMOOTHED_INPUT,
    SUMMARY,
    WARM_UP_COUNT,
    get_hour,
    get_min_spread,
)
from streamkm.anomaly.series.seasonal import choose_slot_length, get_profile_rows, push_seasonal_value
from streamkm.anomaly.series.state import (
    CENTROID_COUNT,
    COUNT_ROW,
    DELAY,
    DELAYED_ROW,
    FORECAST_COUNT,
    GAIN_ROW,
    HOUR_COUNT,
    MEAN_ROW,
    SERIES_TERM_COUNT,
    VARIANCE_ROW,
    SeriesTable,
)
from streamkm.anomaly.series.trackers import MEMORY as TRACKER_MEMORY
from streamkm.anomaly.series.trackers import exceeds_autocorrelation, is_intermittent, review_counter
from streamkm.kernels.jit import jit_inline, jit_internal

#: Gains and routes are refreshed at most this many records apart, and sooner while the model changes fast.
MAX_REFRESH_INTERVAL = 128
MIN_REFRESH_INTERVAL = 8
#: The first statistics come from too poor a model to calibrate on.
FIRST_CALIBRATED_COUNT = 16
#: Until this many records, an inactive stream still runs its series, in case its features prove autocorrelated.
STANDBY_COUNT = 512
_MIN_MEDIAN_STEP = 0.01
#: A series with fewer records knows too little of its tail to censor any.
_MIN_CENSORING_COUNT = 256


@jit_internal
def update_embedding(table: SeriesTable, s: int, work: ndarray, settings: Any) -> None:
    """Move the EWMAs and the forecasts on by the record in `work`."""
    parameters = settings.series
    count = table.features.shape[1]
    is_calm = table.rows[s].change.cusum == 0
    for j in range(count):
        feature = table.features[s, j]
        value = work[OBSERVATION, j]
        if value != value:
            continue
        if not feature.count:
            feature.origin = feature.minimum = feature.maximum = value
        feature.count += 1
        rate = max(parameters.baseline_rate, 1 / feature.count)
        drift = feature.baseline_drift
        residual = value - work[FORECAST, j]
        has_recovered = work[FORECAST_KIND, j] > 0 and abs(residual + drift) < parameters.recovery_share * abs(residual)
        for kind in range(FORECAST_COUNT):
            error = value - feature.origin - feature.offsets[kind] - (work[DAILY + kind - 1, j] if kind else 0.0)
            if error == error:
                feature.offsets[kind] += -drift if has_recovered and kind else rate * error
                feature.error_counts[kind] = min(feature.error_counts[kind] + 1, 2 * TRACKER_MEMORY)
                feature.errors[kind] += (abs(error) - feature.errors[kind]) / feature.error_counts[kind]
        feature.baseline_drift = 0.0 if is_calm or has_recovered else drift + rate * residual
        feature.previous = work[SMOOTHED_INPUT, j]
        feature.level = work[LEVEL, j]
        feature.slow_level = work[SLOW_LEVEL, j]
        feature.residual = work[POINT, count + j]
        feature.volatility = work[POINT, 2 * count + j]
        feature.minimum = min(feature.minimum, value)
        feature.maximum = max(feature.maximum, value)


@jit_inline
def _update_profiles(table: SeriesTable, s: int, local_time: float, work: ndarray) -> None:
    series = table.rows[s]
    profiles = table.profiles[s]
    if not (len(profiles) and local_time == local_time and series.count >= FIRST_CALIBRATED_COUNT):
        return
    if not series.slot_length:
        series.slot_length = choose_slot_length(series.usual_step)
    slot = int(local_time // series.slot_length)
    if series.slot - DELAY <= slot < series.slot:  # a late record; an earlier slot means that the open one was wrong
        return
    daily_row, weekly_row = get_profile_rows(series.slot, series.slot_length)
    for j in range(table.features.shape[1]):
        feature = table.features[s, j]
        if slot != series.slot and feature.slot_count:
            push_seasonal_value(profiles, daily_row, j, feature.slot_sum / feature.slot_count)
            push_seasonal_value(profiles, weekly_row, j, feature.slot_sum / feature.slot_count)
            feature.slot_sum = feature.slot_count = 0.0
        if work[OBSERVATION, j] == work[OBSERVATION, j]:
            feature.slot_sum += work[OBSERVATION, j] - feature.origin
            feature.slot_count += 1
    series.slot = slot


@jit_inline
def _calibrate_delayed(table: SeriesTable, s: int, slot: int, number: int, settings: Any) -> int:
    """Add the statistics of delayed record `number` to the calibrators that admit them. Return those, as bits."""
    series = table.rows[s]
    parameters = settings.series
    is_trusted = number < _MIN_CENSORING_COUNT or series.change.relearning_count > 0
    limit = settings.policy.threshold + settings.change.reference_margin if series.is_delayed_in_shift[slot] else np.inf
    tails = (parameters.distance_tail, parameters.correlation_tail, parameters.novelty_tail, parameters.hourly_tail)
    admitted_terms = 0
    for term in range(SERIES_TERM_COUNT):
        calibrator, statistic = table.calibrators[s, term], series.delayed_statistics[slot, term]
        surprisal = 0.0 if is_trusted else compute_surprisal(calibrator, statistic)
        if admit_statistic(calibrator, surprisal, settings) and surprisal <= limit:
            admitted_terms |= 1 << term
            if number >= FIRST_CALIBRATED_COUNT:
                add_statistic(calibrator, statistic, tails[term], settings.scoring.memory)
    return admitted_terms


@jit_internal
def _learn_delayed(table: SeriesTable, s: int, settings: Any) -> None:
    """Learn the oldest record in the delay, as far as its score allows.

    Of a shift, the centroids learn the records that are not censored, and the calibrators only the weakest alerts:
    learning none would keep a slight shift alerting until the rebaseline. Other censored records are learned at a
    bounded rate, so that a fault that recurs stays an outlier.
    """
    series = table.rows[s]
    matrix = table.matrices[s]
    parameters = settings.series
    memory = settings.scoring.memory
    number = series.learned_count
    series.learned_count += 1
    slot = number % DELAY
    row = DELAYED_ROW + slot
    label, score = series.delayed_labels[slot], series.delayed_scores[slot]
    is_in_shift = series.is_delayed_in_shift[slot]
    if is_in_shift and score > settings.policy.threshold + settings.scoring.censoring_margin:
        return
    admitted_terms = _calibrate_delayed(table, s, slot, number, settings)
    if not (admitted_terms & 1 or is_in_shift) and score > settings.incidents.critical_score:
        return

    covariance = table.covariances[s, 0]
    for j in range(len(covariance) if admitted_terms & 1 << CORRELATION - SERIES else 0):
        rate = 1 / min(matrix[COUNT_ROW, j] + 1, memory)
        deviation = (matrix[row, j] - matrix[MEAN_ROW, j]) * (1 - rate)
        for other in range(j + 1):
            product = deviation * (matrix[row, other] - matrix[MEAN_ROW, other])
            covariance[j, other] += rate * (product - covariance[j, other]) if product == product else 0.0

    distance = series.delayed_distances[slot]
    step = 1.0
    if series.used_centroid_count < CENTROID_COUNT and number % 2 == 0:
        label = series.used_centroid_count
        series.used_centroid_count += 1
    elif distance > 0:
        median = series.median_distance if series.median_distance else distance
        step = min(1.0, parameters.huber_limit * median / distance) if number > WARM_UP_COUNT else 1.0
        growth = 1 + max(_MIN_MEDIAN_STEP, 2 / (number + 1))
        series.median_distance = median * growth if distance > median else median / growth
    series.centroid_weights[label] += 1
    step /= series.centroid_weights[label]
    for j in range(matrix.shape[1]):
        value = matrix[row, j]
        if value == value:
            matrix[COUNT_ROW, j] = min(matrix[COUNT_ROW, j] + 1, memory)
            rate = 1 / matrix[COUNT_ROW, j]
            deviation = value - matrix[MEAN_ROW, j]
            matrix[MEAN_ROW, j] += rate * deviation
            matrix[VARIANCE_ROW, j] += rate * ((1 - rate) * deviation * deviation - matrix[VARIANCE_ROW, j])
            center = matrix[label, j]
            matrix[label, j] = center + step * (value - center) if center == center else value


@jit_internal
def move_lightest_centroid(table: SeriesTable, s: int, work: ndarray, max_share: float, settings: Any) -> None:
    """Move the lightest centroid to the record in `work`, if its weight is below `max_share` of the mean."""
    weights = table.rows[s].centroid_weights
    lightest = 0
    mean_weight = 0.0
    for c in range(CENTROID_COUNT):
        mean_weight += weights[c] / CENTROID_COUNT
        lightest = c if weights[c] < weights[lightest] else lightest
    if 0 < weights[lightest] < max_share * mean_weight:
        weights[lightest] = 1 + settings.series.reseed_share / 2 * mean_weight
        for j in range(table.matrices.shape[2]):
            table.matrices[s, lightest, j] = work[POINT, j]


@jit_internal
def learn_series(table: SeriesTable, s: int, local_time: float, score: float, work: ndarray, settings: Any) -> None:
    """Learn the record in `work`. The records that are in the delay when a shift is found count as part of it."""
    series = table.rows[s]
    matrix = table.matrices[s]
    is_shifted = series.change.is_shifted
    update_embedding(table, s, work, settings)
    _update_profiles(table, s, local_time, work)
    hour = get_hour(local_time)
    if not is_shifted:
        series.hour_counts[hour] = min(series.hour_counts[hour] + 1, settings.scoring.memory / HOUR_COUNT)
    epoch_length = int(settings.scoring.memory) // (EPOCH_COUNT - 1)
    for j in range(table.features.shape[1]):
        feature = table.features[s, j]
        value = work[OBSERVATION, j]
        if value != value:
            continue
        rate = 1 / min(feature.count, TRACKER_MEMORY)
        channels = (value, feature.level, feature.slow_level)
        for channel in range(CHANNEL_COUNT):
            add_to_grid(table.grids[s, j, channel], channels[channel], rate)
            if feature.count % epoch_length == 0:
                end_epoch(table.grids[s, j, channel])
        if not is_shifted:
            square = (value - work[FORECAST, j]) ** 2
            clipped = square
            if not is_intermittent(table.trackers[s, j]):  # whose variance consists of its rare values
                clipped /= max(1.0, work[HOURLY_SQUARES, j] / settings.series.hourly_limit**2)
            feature.hourly_variances[hour] += (clipped - feature.hourly_variances[hour]) / series.hour_counts[hour]
            feature.residual_variance += (square - feature.residual_variance) / min(
                feature.count, settings.scoring.memory
            )

    slot = series.count % DELAY
    series.count += 1
    for j in range(matrix.shape[1]):
        matrix[DELAYED_ROW + slot, j] = work[POINT, j]
    for term in range(SERIES_TERM_COUNT):
        series.delayed_statistics[slot, term] = work[SUMMARY, term]
    series.delayed_scores[slot] = score
    series.is_delayed_in_shift[slot] = False
    series.delayed_distances[slot] = work[SUMMARY, DISTANCE]
    series.delayed_labels[slot] = work[SUMMARY, NEAREST]
    if is_shifted:
        for slot in range(DELAY):
            series.is_delayed_in_shift[slot] = True
    while series.count - series.learned_count > min(DELAY - 1, series.count // 4):
        _learn_delayed(table, s, settings)


@jit_inline
def _restart_feature(table: SeriesTable, s: int, j: int) -> None:
    """Forget a feature whose values have become rates, or the reverse."""
    feature = table.features[s, j]
    feature.count = feature.slot_sum = feature.slot_count = 0.0
    for kind in range(FORECAST_COUNT):
        feature.offsets[kind] = feature.error_counts[kind] = 0
    for hour in range(HOUR_COUNT):
        feature.hourly_variances[hour] = 0
    for channel in range(CHANNEL_COUNT):
        table.grids[s, j, channel].bin_width = 0.0
    for row in range(table.profiles.shape[1]):
        for period in range(table.profiles.shape[3]):
            table.profiles[s, row, j, period] = np.nan
    for other in range(table.covariances.shape[2]):
        table.covariances[s, 0, j, other] = table.covariances[s, 0, other, j] = 0.0
    for column in range(j, table.matrices.shape[2], table.features.shape[1]):
        for row in range(table.matrices.shape[1]):
            table.matrices[s, row, column] = 0.0 if MEAN_ROW <= row < DELAYED_ROW else np.nan


@jit_internal
def review_routes(table: SeriesTable, s: int, is_regular: bool, settings: Any) -> None:
    """Decide which features are autocorrelated, and which the series scorer is responsible for.

    It takes all features of a key, or of a stream in which most are autocorrelated. Otherwise it takes only the
    counters and the trends, and in a regularly sampled stream it scores the others beside the population.
    """
    series = table.rows[s]
    trackers = table.trackers[s]
    limit = settings.series.min_autocorrelation / (2 if is_regular else 1)
    has_features = table.features.shape[1] > 0
    balance = 0
    for j in range(len(trackers)):
        tracker = trackers[j]
        if review_counter(tracker) and has_features:
            _restart_feature(table, s, j)
        tracker.is_autocorrelated = exceeds_autocorrelation(tracker, limit, tracker.is_autocorrelated)
        tracker.is_autocorrelated |= is_regular and is_intermittent(tracker)
        balance += 1 if tracker.is_autocorrelated or tracker.is_counter else -(tracker.variance > 0)
    was_active, was_fully_routed = series.is_active, series.is_fully_routed
    series.is_fully_routed = s > 0 or balance >= -was_fully_routed * (len(trackers) // 4)
    series.is_routed = s > 0
    for j in range(len(trackers)):
        tracker = trackers[j]
        was_trend = tracker.is_routed and not was_fully_routed
        is_trend = exceeds_autocorrelation(tracker, settings.series.trend_autocorrelation, was_trend)
        tracker.is_routed = tracker.is_counter or is_trend or (series.is_fully_routed and tracker.is_autocorrelated)
        series.is_routed |= tracker.is_routed
    series.is_routed &= has_features
    series.is_fully_routed &= series.is_routed
    series.is_regular = is_regular
    series.is_active = series.is_routed or (is_regular and has_features)
    for j in range(len(trackers)):
        trackers[j].is_routed = series.is_routed and (trackers[j].is_routed or series.is_fully_routed)
    if series.is_active and not was_active and series.count >= STANDBY_COUNT:  # it has missed the records since
        series.change.relearning_count = settings.change.relearning_record_count
        for term in range(SERIES_TERM_COUNT):
            reset_calibrator(table.calibrators[s, term])


@jit_internal
def refresh_series(table: SeriesTable, s: int, record_count: int, work: ndarray, settings: Any) -> None:
    """Recompute the gains and the Cholesky factor, and age the centroids by `record_count` records."""
    series = table.rows[s]
    matrix = table.matrices[s]
    parameters = settings.series
    count = table.features.shape[1]
    coordinate_count = 0
    for j in range(count):
        tracker = table.trackers[s, j]
        is_used = (tracker.is_routed or series.is_regular or not series.is_active) and matrix[
            COUNT_ROW, j
        ] >= MIN_REFRESH_INTERVAL
        has_three = is_used and tracker.is_autocorrelated
        coordinate_count += is_used + 2 * has_three
        floor = get_min_spread(matrix[MEAN_ROW, j], settings)
        level_variance, residual_variance = matrix[VARIANCE_ROW, j], matrix[VARIANCE_ROW, count + j]
        trend = parameters.trend_discount * level_variance / (residual_variance + floor * floor) * has_three
        matrix[GAIN_ROW, j] = is_used * parameters.level_weight / (np.sqrt(level_variance * (1 + trend)) + floor)
        matrix[GAIN_ROW, count + j] = has_three * parameters.residual_weight / (np.sqrt(residual_variance) + floor)
        if is_used and not has_three:  # smoothing shrinks the rounding noise too
            smoothed_floor = floor * np.sqrt(parameters.slow_level_rate / (2 - parameters.slow_level_rate))
            matrix[GAIN_ROW, count + j] = parameters.slow_level_weight / (np.sqrt(residual_variance) + smoothed_floor)
        volatility_spread = np.sqrt(matrix[VARIANCE_ROW, 2 * count + j]) + floor
        matrix[GAIN_ROW, 2 * count + j] = has_three * parameters.volatility_weight / volatility_spread
    if not series.coordinate_count / 2 < coordinate_count < 2 * series.coordinate_count:
        series.coordinate_count = coordinate_count
        for term in range(SERIES_TERM_COUNT):
            reset_calibrator(table.calibrators[s, term])

    covariance, factor = table.covariances[s, 0], table.covariances[s, 1]
    for j in range(len(factor)):
        remaining = covariance[j, j]
        for other in range(j):
            value = covariance[j, other]
            for previous in range(other):
                value -= factor[j, previous] * factor[other, previous]
            limit = np.sqrt(remaining)  # with missing values, the matrix need not be positive definite
            factor[j, other] = min(max(value * factor[other, other], -limit), limit)
            remaining = max(0.0, remaining - factor[j, other] ** 2)
        remaining += parameters.ridge * covariance[j, j] + get_min_spread(matrix[MEAN_ROW, j], settings) ** 2
        factor[j, j] = 1 / np.sqrt(remaining) if matrix[GAIN_ROW, j] else 0.0

    for c in range(CENTROID_COUNT):
        series.centroid_weights[c] *= 1 - record_count / settings.scoring.memory
    if series.change.cusum == 0:
        move_lightest_centroid(table, s, work, parameters.reseed_share, settings)
