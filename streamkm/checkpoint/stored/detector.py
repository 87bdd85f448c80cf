"""The stored state of the detector."""

from typing import Annotated, Any

from numpy import bool_, float32, float64, int8, ndarray

from streamkm.checkpoint.stored import tables
from streamkm.checkpoint.stored.base import Matrix, Struct, Table, Vector
from streamkm.checkpoint.stored.clusters import RECENT_RECORD_COUNT, StreamKMeans
from streamkm.checkpoint.stored.estimators import Learner
from streamkm.checkpoint.validation import Array

MAX_GROUP_COUNT = 256
KEY_AGE_COUNT = 12
CATEGORY_SLOT_COUNT = 128
MATRIX_ROW_COUNT = 52


class Policy(Struct):
    alert_rate: float
    adopt_share: float
    adopt_after: int | str | None
    adopt_seconds: float | None
    """Replaces `adopt_after` if that is a duration."""
    direction: list[tuple[Any, str]]
    min_change: list[tuple[Any, float]]
    key_memory: int


class Population(Struct):
    clusters: StreamKMeans
    policy: Policy
    results: Annotated[Table, Array(tables.RESULT, RECENT_RECORD_COUNT)]
    distances: Annotated[ndarray, Array(float32, None, 2)]
    levels: Annotated[Table, Array(tables.DISTANCE_LEVELS, 1)]
    calibrators: Annotated[Table, Array(tables.CALIBRATOR, 3)]
    group_centers: Annotated[ndarray, Array(float64, MAX_GROUP_COUNT, None)]
    groups: Annotated[Table, Array(tables.GROUP, MAX_GROUP_COUNT)]
    next_group_id: int
    is_sequential: bool


class KeyStatistics(Struct):
    gaps: Annotated[Table, Array(tables.POOLED_GAPS, 1)]
    roles: Annotated[ndarray, Array(int8, "numeric_features")]
    pooled: Annotated[Table, Array(tables.POOLED, "category_sets", "numeric_features")]
    category_codes: Annotated[ndarray, Array(float64, "categorical_features", CATEGORY_SLOT_COUNT)]
    category_moments: Annotated[
        Table, Array(tables.MOMENTS, "categorical_features", CATEGORY_SLOT_COUNT, "numeric_features")
    ]
    new_category_rates: Annotated[Table, Array(tables.NEW_CATEGORY_RATE, "category_sets", KEY_AGE_COUNT)]
    calibrators: Annotated[Table, Array(tables.CALIBRATOR, None, 2)]


class Series(Struct):
    rows: Annotated[Table, Array(tables.SERIES, "series")]
    trackers: Annotated[Table, Array(tables.TRACKER, "series", "numeric_features")]
    features: Annotated[Table, Array(tables.FEATURE, "series", "series_features")]
    grids: Annotated[Table, Array(tables.GRID, "series", "series_features", 3)]
    matrices: Annotated[ndarray, Array(float64, "series", MATRIX_ROW_COUNT, None)]
    covariances: Annotated[ndarray, Array(float64, "series", 2, "covariates", "covariates")]
    profiles: Annotated[ndarray, Array(float32, "series", None, "series_features", 3)]
    calibrators: Annotated[Table, Array(tables.CALIBRATOR, "series", 4)]


class Keys(Struct):
    keys: Annotated[Table, Array(tables.KEY, "keys")]
    moments: Annotated[Table, Array(tables.MOMENTS, "keys", "numeric_features")]
    seen: Annotated[Table, Array(tables.SEEN, "keys", "category_sets")]
    statistics: KeyStatistics
    series: Series
    names: dict[int, str]
    evicted_count: int
    spilled_count: int


class Examples(Struct):
    raw: Annotated[ndarray, Array(float64, "examples", None)]
    examples: Annotated[Table, Array(tables.EXAMPLE, "examples")]
    dropped_count: int


class Labels(Struct):
    raw: Annotated[ndarray, Array(float64, "labels", None)]
    examples: Annotated[Table, Array(tables.EXAMPLE, "labels")]
    labels: Annotated[ndarray, Array(bool_, "labels")]
    early_labels: dict[int, bool]
    outcome_counts: dict[str, int]


class SuppressionRule(Struct):
    lower: Annotated[ndarray, Array(float64, "numeric_features")]
    upper: Annotated[ndarray, Array(float64, "numeric_features")]
    is_optional: Annotated[ndarray, Array(bool_, "numeric_features")]
    categories: list[list[float]]
    key_hashes: list[int]
    main_feature: int
    center: Vector


class TrustedGroup(Struct):
    id: int
    alerts: int
    first: int
    last: int
    rule: SuppressionRule


class Feedback(Struct):
    alerts: Examples
    background: Examples
    labels: Labels
    trusted: list[TrustedGroup]
    dismissal_rules: list[SuppressionRule]
    initial_rules: list[SuppressionRule]
    weights: Annotated[ndarray | None, Array(float64, None)]
    unfitted_count: int
    suppressed_counts: dict[str, int]


class VectorSpace(Struct):
    name: Any
    learner: Learner
    step_vectors: Matrix
    step_ids: list[Any]
    distances: Vector
    typical_ids: dict[int, Any]


class Incident(Struct):
    id: int
    kind: str
    first_record: int
    first_id: Any
    started: float
    reasons: list[dict[str, Any]]
    severity: int
    is_case: bool
    keys: list[str]
    key_count: int
    active_keys: list[int]
    alert_count: int
    peak_score: float
    main_features: list[Any]
    levels: list[dict[str, Any]]
    last_record: int
    last_join: float
    deadline: float
    is_announced: bool
    reported_size: int


class SuspectedGap(Struct):
    number: int
    id: Any
    time: float
    has_rejects: bool


class Incidents(Struct):
    incidents: list[Incident]
    rows: list[dict[str, Any]]
    opened_counts: dict[str, int]
    unsent_rows: list[dict[str, Any]]
    suspected_gap: SuspectedGap | None


class Detector(Struct, tag="detector"):
    is_masked: Annotated[ndarray, Array(bool_, "numeric_features")]
    population: Population
    keys: Keys
    feedback: Feedback
    incidents: Incidents
    spaces: list[VectorSpace]
    stream: Annotated[Table, Array(tables.STREAM, 1)]
    utc_offsets: Annotated[ndarray, Array(float64, RECENT_RECORD_COUNT)]
    time: Any
    key: Any
    is_key_composite: bool
    timezone: str | None
    is_calibrated: bool
    """False after a migration from a format whose scores had another scale. Loading then calibrates the model."""
