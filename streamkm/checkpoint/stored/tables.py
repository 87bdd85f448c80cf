"""The columns of each table in a snapshot, declared independently of the live NumPy dtypes.

A snapshot cannot be built if a live dtype differs from its declaration here. A change here is a change of format.
"""

from typing import Any

import numpy as np
from numpy import bool_, float32, float64, int8, int32, int64, uint8, uint64


def _declare_columns(**dtypes: Any) -> np.dtype:
    """Return a structured dtype. Each of `dtypes` is a scalar type, a `(type, shape)` pair or a nested table."""
    return np.dtype(list(dtypes.items()))


RESULT = _declare_columns(
    key_hash=uint64,
    score=float64,
    distance=float64,
    elapsed=float64,
    group=int64,
    local_distance=float32,
    global_distance=float32,
    usual_gap=float32,
    terms=(float32, (11,)),
    label=int32,
    series=int32,
    flags=uint8,
    suppression=uint8,
    main_term=int8,
)
DISTANCE_LEVELS = _declare_columns(
    local_mass=float64,
    local_median=float64,
    local_range=float64,
    local_weight=float64,
    global_mass=float64,
    global_median=float64,
    global_range=float64,
)
CALIBRATOR = _declare_columns(
    count=int64,
    fitted_count=int64,
    anchor=int64,
    tail_slope=float64,
    far_slope=float64,
    censored_credit=float64,
    histogram=(float32, (256,)),
    surprisals=(float32, (257,)),
)
GROUP = _declare_columns(id=int64, alert_count=int64, scatter=float64, first_record=int64, last_record=int64)
WATERMARK = _declare_columns(
    time=float64,
    utc_offset=float64,
    peak=float64,
    peak_record_count=int64,
    elapsed=float64,
    skipped=float64,
    run_length=int64,
    run_time=float64,
    late_count=int64,
    early_count=int64,
    silence_start=float64,
)
STREAM = _declare_columns(record_count=int64, watermark=WATERMARK, shift_elapsed=float64, has_population=bool_)
CHANGE = _declare_columns(
    cusum=float64, record_count=int64, seconds=float64, relearning_count=int64, quiet_count=int64, is_shifted=bool_
)
PACE = _declare_columns(
    gap_count=int64,
    usual_gap=float64,
    longest_gap=float64,
    regular_share=float64,
    age=float64,
    schedule_slot=int64,
    first_gaps=(float32, (9,)),
    schedule=(uint8, (672,)),
)
SERIES = _declare_columns(
    key_hash=uint64,
    count=int64,
    learned_count=int64,
    next_refresh=int64,
    used_centroid_count=int64,
    coordinate_count=int64,
    median_distance=float64,
    previous_time=float64,
    usual_step=float64,
    slot_length=int64,
    slot=int64,
    heard_time=float64,
    heard_skipped=float64,
    is_active=bool_,
    is_regular=bool_,
    is_routed=bool_,
    is_fully_routed=bool_,
    is_silent=bool_,
    centroid_weights=(float64, (16,)),
    hour_counts=(float32, (24,)),
    delayed_statistics=(float32, (32, 4)),
    delayed_scores=(float32, (32,)),
    is_delayed_in_shift=(uint8, (32,)),
    delayed_distances=(float32, (32,)),
    delayed_labels=(int8, (32,)),
    change=CHANGE,
    pace=PACE,
)
TRACKER = _declare_columns(
    count=float64,
    previous=float64,
    previous_time=float64,
    mean=float64,
    variance=float64,
    covariance=float64,
    previous_deviation=float64,
    rise_count=float32,
    fall_count=float32,
    repeat_count=float32,
    max_repeat_count=float32,
    is_counter=bool_,
    is_autocorrelated=bool_,
    is_routed=bool_,
    is_stuck=bool_,
    has_stuck_changed=bool_,
)
FEATURE = _declare_columns(
    count=float64,
    origin=float64,
    previous=float64,
    level=float64,
    slow_level=float64,
    residual=float64,
    volatility=float64,
    minimum=float64,
    maximum=float64,
    residual_variance=float64,
    baseline_drift=float64,
    slot_sum=float64,
    slot_count=float64,
    offsets=(float64, (3,)),
    errors=(float64, (3,)),
    error_counts=(float32, (3,)),
    hourly_variances=(float32, (24,)),
)
GRID = _declare_columns(
    origin=float64,
    bin_width=float64,
    minimum=float64,
    maximum=float64,
    previous=float64,
    mean_step=float64,
    bins=(uint8, (256,)),
)
KEY = _declare_columns(
    hash=uint64,
    last_record=int64,
    count=int64,
    last_time=float64,
    last_gap=float32,
    mean_gap=float32,
    regular_share=float32,
    evidence=float32,
    recent_count=float32,
    burst_counts=(float32, (3,)),
    series=int32,
)
MOMENTS = _declare_columns(mean=float64, variance=float64, previous=float64, count=float32, step_ratio=float32)
SEEN = _declare_columns(bits=(uint64, (2, 2)), usual=float64, lead=float32)
POOLED = _declare_columns(
    count=float64, mean=float64, variance=float64, revisit_count=float64, within_variance=float64, step_ratio=float64
)
POOLED_GAPS = _declare_columns(count=float64, mean=float64, regular_share=float64)
NEW_CATEGORY_RATE = _declare_columns(record_count=float64, new_count=float64)
EXAMPLE = _declare_columns(
    id_hash=uint64,
    content_hash=uint64,
    key_hash=uint64,
    group=int64,
    local_time=float64,
    terms=(float32, (11,)),
    main_feature=int32,
    main_direction=int8,
)
