"""The series scorer's embedding, statistics and seasonal profiles, against SciPy and NumPy references."""

import numba
import numpy as np
import pytest
from scipy.signal import lfilter

from streamkm.anomaly.config import PARAMETERS, Policy, build_settings
from streamkm.anomaly.results import CORRELATION, SERIES, TERM_COUNT
from streamkm.anomaly.series.learner import FIRST_CALIBRATED_COUNT, learn_series, refresh_series
from streamkm.anomaly.series.scorer import (
    DAILY,
    DISTANCE,
    FORECAST,
    FORECAST_KIND,
    MIN_WORKSPACE_WIDTH,
    NEAREST,
    POINT,
    SLOW_LEVEL,
    SUMMARY,
    WEEKLY,
    WORKSPACE_ROW_COUNT,
    score_series,
)
from streamkm.anomaly.series.seasonal import PERIOD_COUNT
from streamkm.anomaly.series.state import (
    CENTROID_COUNT,
    COORDINATE_COUNT,
    GAIN_ROW,
    MEAN_ROW,
    VARIANCE_ROW,
    SeriesTable,
)

SERIES_PARAMETERS = PARAMETERS.series
#: Not a multiple of the SIMD width.
FEATURE_COUNT = 5
#: Few enough that the series censors none of them.
LEARNED_COUNT = 200
HOUR_SECONDS = 3600


@numba.njit(error_model="numpy")
def score_and_learn(table, values, times, learned_count, terms, settings, workspaces):
    for i in range(len(values)):
        score_series(table, 0, values[i], times[i], times[i], workspaces[i], terms, settings[0])
        if i < learned_count:
            learn_series(table, 0, times[i], 0.0, workspaces[i], settings[0])
            refresh_series(table, 0, 1, workspaces[i], settings[0])


def run_series(values, learned_count, is_autocorrelated=True, is_hourly=False):
    """Score all `values`, and learn the first `learned_count`. Return the table and each record's workspace."""
    record_count, feature_count = values.shape
    table = SeriesTable.empty(1, feature_count, has_profiles=is_hourly)
    table.trackers["is_autocorrelated"], table.trackers["variance"] = is_autocorrelated, 1
    table.rows["usual_step"] = HOUR_SECONDS
    times = np.arange(record_count) * (float(HOUR_SECONDS) if is_hourly else np.nan)
    workspaces = np.zeros(
        (record_count, WORKSPACE_ROW_COUNT, max(MIN_WORKSPACE_WIDTH, COORDINATE_COUNT * feature_count))
    )
    terms = np.zeros(TERM_COUNT, np.float32)
    score_and_learn(table, values, times, learned_count, terms, build_settings(Policy()), workspaces)
    return table, workspaces


def compute_ewma(values, rate):
    """Return the EWMA of each column of `values`, which starts at its first value."""
    return lfilter([rate], [1, rate - 1], values - values[0], axis=0) + values[0]


def compute_forecasts(values):
    """Return the baseline before each row: the mean of the earlier rows at first, and later their EWMA."""
    forecasts = [values[0]]
    for count, row in enumerate(values[:-1], 1):
        forecasts.append(forecasts[-1] + max(SERIES_PARAMETERS.baseline_rate, 1 / count) * (row - forecasts[-1]))
    return np.array(forecasts)


def compute_embedding(values):
    steps = np.abs(np.diff(values, axis=0, prepend=values[:1]))
    return np.hstack(
        [
            compute_ewma(values, SERIES_PARAMETERS.level_rate),
            compute_ewma(values - compute_forecasts(values), SERIES_PARAMETERS.level_rate),
            compute_ewma(steps, SERIES_PARAMETERS.volatility_rate),
        ]
    )


def compute_min_spreads(means):
    return SERIES_PARAMETERS.min_relative_spread * np.abs(means)


@pytest.fixture
def values(rng):
    """Autocorrelated features that are correlated with each other."""
    noise = rng.normal(size=(LEARNED_COUNT + 50, FEATURE_COUNT)) @ rng.normal(size=(FEATURE_COUNT, FEATURE_COUNT))
    return 50 + lfilter([1], [1, -0.8], noise, axis=0)


@pytest.fixture
def trained_series(values):
    """The table, the embeddings that it has learned, and the workspaces of the records that it has only scored."""
    table, workspaces = run_series(values, LEARNED_COUNT)
    return table, compute_embedding(values)[: table.rows["learned_count"][0]], workspaces[LEARNED_COUNT:]


def test_embedding_matches_the_reference(values):
    np.testing.assert_allclose(run_series(values, len(values))[1][:, POINT], compute_embedding(values), atol=1e-9)


def test_missing_value_is_skipped_by_the_embedding(values):
    values[100] = np.nan
    points = np.delete(run_series(values, len(values))[1][:, POINT], 100, axis=0)
    np.testing.assert_allclose(points, compute_embedding(np.delete(values, 100, axis=0)), atol=1e-9)


def test_independent_feature_is_winsorized_before_smoothing(rng):
    values = rng.standard_cauchy((200, 1))
    forecasts, limit = compute_forecasts(values), SERIES_PARAMETERS.winsor_limit
    expected = compute_ewma(np.clip(values, forecasts - limit, forecasts + limit), SERIES_PARAMETERS.slow_level_rate)
    workspaces = run_series(values, len(values), is_autocorrelated=False)[1]
    np.testing.assert_allclose(workspaces[:, SLOW_LEVEL, :1], expected, atol=1e-9)


def test_moments_are_those_of_the_learned_embeddings(trained_series):
    table, learned, _ = trained_series
    np.testing.assert_allclose(table.matrices[0, MEAN_ROW], learned.mean(axis=0), atol=1e-9)
    np.testing.assert_allclose(table.matrices[0, VARIANCE_ROW], learned.var(axis=0))


def test_gains_are_weighted_reciprocals_of_the_standard_deviations(trained_series):
    table, learned, _ = trained_series
    parameters = SERIES_PARAMETERS
    floors = compute_min_spreads(learned.mean(axis=0)[:FEATURE_COUNT])
    variances = learned.var(axis=0).reshape(COORDINATE_COUNT, -1)
    variances[0] *= 1 + parameters.trend_discount * variances[0] / (variances[1] + floors**2)
    weights = np.array([[parameters.level_weight], [parameters.residual_weight], [parameters.volatility_weight]])
    np.testing.assert_allclose(table.matrices[0, GAIN_ROW], (weights / (np.sqrt(variances) + floors)).ravel())


def test_nearest_centroid_matches_the_reference(trained_series):
    table, _, workspaces = trained_series
    differences = workspaces[:, POINT, None] - table.matrices[0, :CENTROID_COUNT]
    distances = np.linalg.norm(differences * table.matrices[0, GAIN_ROW], axis=2)
    assert workspaces[:, SUMMARY, NEAREST].tolist() == distances.argmin(axis=1).tolist()
    np.testing.assert_allclose(workspaces[:, SUMMARY, DISTANCE], distances.min(axis=1))


def test_mahalanobis_distance_matches_the_reference(trained_series):
    _, learned, workspaces = trained_series
    levels = learned[:, :FEATURE_COUNT]
    ridge = SERIES_PARAMETERS.ridge * levels.var(axis=0) + compute_min_spreads(levels.mean(axis=0)) ** 2
    covariance = np.cov(levels.T, bias=True) + np.diag(ridge)
    deviations = workspaces[:, POINT, :FEATURE_COUNT] - levels.mean(axis=0)
    expected = np.sqrt((deviations * np.linalg.solve(covariance, deviations.T).T).sum(axis=1))
    np.testing.assert_allclose(np.expm1(workspaces[:, SUMMARY, CORRELATION - SERIES]), expected, rtol=1e-6)


@pytest.mark.parametrize(("row", "period"), [(DAILY, 24), (WEEKLY, 168)])
@pytest.mark.parametrize("known_count", range(1, PERIOD_COUNT + 2))
def test_seasonal_value_is_the_median_of_the_latest_periods(rng, row, period, known_count):
    values = rng.normal(size=(FIRST_CALIBRATED_COUNT + (known_count + 1) * period, 1))
    workspaces = run_series(values, len(values), is_hourly=True)[1]
    earlier_periods = values[FIRST_CALIBRATED_COUNT:-period].reshape(known_count, period)
    expected = np.median(earlier_periods[-PERIOD_COUNT:], axis=0) - values[0]
    np.testing.assert_allclose(workspaces[-period:, row, 0], expected, atol=1e-5)


@pytest.mark.parametrize(("period", "expected_kind"), [(24, 1), (168, 2)])
def test_forecast_follows_the_period_of_the_data(rng, period, expected_kind):
    cycle = np.resize(rng.normal(0, 10, period), (6 * 168, 1))
    workspaces = run_series(cycle + rng.normal(0, 0.1, cycle.shape), len(cycle), is_hourly=True)[1]
    assert workspaces[-1, FORECAST_KIND, 0] == expected_kind
    np.testing.assert_allclose(workspaces[-168:, FORECAST, :1], cycle[-168:], atol=0.4)
