"""Allocates the inputs, outputs and workspaces of the compiled path."""

import numpy as np
from numpy import ndarray

from streamkm.anomaly.keys.scorer import KEY_SUMMARY
from streamkm.anomaly.results import DETAIL, EXTRA_DETAIL_COUNT, RESULT, TERM_COUNT
from streamkm.anomaly.scoring.distance_to_measure import TILE_SIZE, Population
from streamkm.anomaly.series.scorer import MIN_WORKSPACE_WIDTH, WORKSPACE_ROW_COUNT
from streamkm.anomaly.series.state import COORDINATE_COUNT
from streamkm.anomaly.step import Buffers
from streamkm.schema.keys import hash_keys
from streamkm.schema.records import Records


def allocate_buffers(
    raw: ndarray, times: ndarray, utc_offsets: ndarray, results: ndarray, population: Population
) -> Buffers:
    row_count, feature_count = raw.shape
    scaled_width = population.centers.shape[1]
    return Buffers(
        raw,
        times,
        utc_offsets,
        results,
        z=np.empty((row_count, scaled_width)),
        details=np.zeros((row_count, feature_count + EXTRA_DETAIL_COUNT), DETAIL),
        squares=np.zeros((TILE_SIZE, population.columns.shape[1]), np.float32),
        series_work=np.zeros((WORKSPACE_ROW_COUNT, max(MIN_WORKSPACE_WIDTH, COORDINATE_COUNT * feature_count))),
        key_work=np.zeros((KEY_SUMMARY + 1, max(MIN_WORKSPACE_WIDTH, feature_count + 1))),
        vector=np.zeros(scaled_width + TERM_COUNT),
    )


def build_input_buffers(records: Records, population: Population, has_times: bool) -> Buffers:
    """Return buffers that hold `records`. Without `has_times`, their times are omitted."""
    count = len(records)
    results = np.zeros(count, RESULT)
    if records.keys is not None:
        results["key_hash"] = hash_keys(records.keys)
    times = np.array(records.times, float) if has_times and len(records.times) else np.full(count, np.nan)
    utc_offsets = np.array(records.utc_offsets, float) if len(records.utc_offsets) else np.zeros(count)
    return allocate_buffers(np.require(records.raw, np.float64, ["C", "W"]), times, utc_offsets, results, population)
