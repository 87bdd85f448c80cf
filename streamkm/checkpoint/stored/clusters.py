"""The stored state of k-means on scaled records."""

from typing import Annotated, Any

from numpy import float64, int32, ndarray

from streamkm.checkpoint.stored.base import Events, Struct, Vector
from streamkm.checkpoint.stored.estimators import Estimator, Learner
from streamkm.checkpoint.validation import Array, Length

RECENT_RECORD_COUNT = 2048


class RecentRecords(Struct):
    raw: Annotated[ndarray, Array(float64, RECENT_RECORD_COUNT, "features")]
    times: Annotated[ndarray, Array(float64, RECENT_RECORD_COUNT)]
    labels: Annotated[ndarray, Array(int32, RECENT_RECORD_COUNT)]
    count: int
    category_names: dict[float, str]


class CategoryCounts(Struct):
    keys: Annotated[ndarray, Array(float64, "categories")]
    counts: Annotated[ndarray, Array(float64, "categories")]
    code_keys: Annotated[ndarray, Array(float64, "categories")]
    evicted_count: float


class ScaledKMeans(Struct):
    learner: Learner
    center: Annotated[ndarray, Array(float64, "numeric_features")]
    inverse_scale: Annotated[ndarray, Array(float64, "numeric_features")]
    category_counts: list[CategoryCounts]
    category_names: dict[float, str]
    path_lengths: Vector


class Scaling(Struct):
    center: Annotated[ndarray, Array(float64, "numeric_features")]
    inverse_scale: Annotated[ndarray, Array(float64, "numeric_features")]
    category_keys: Annotated[ndarray, Array(float64, "categories")]
    rarities: Annotated[ndarray, Array(float64, "categories")]
    code_keys: Annotated[ndarray, Array(float64, "categories")]
    unseen: Vector


class DriftStatistics(Struct):
    strength: float
    error_ratio: float
    share_change: float
    shifts: Vector


class Drift(Struct):
    scaling: Scaling
    cells: Annotated[ndarray, Array(float64, "cells", None)]
    regions: Annotated[ndarray, Array(float64, None, "cells")]
    reference: Annotated[ndarray, Array(float64, 3, "cells", "statistics")]
    window: Annotated[ndarray, Array(float64, 3, "cells", "statistics")]
    limits: Vector
    statistics: DriftStatistics


class StreamKMeans(Struct):
    clusterer: Estimator
    seed: int | None
    entropy: int
    features: Annotated[list[Any], Length("features")]
    categorical_count: int
    recent: RecentRecords
    events: Events
    is_timed: bool
    external_count: int
    kmeans: ScaledKMeans | None
    drift_monitor: Drift | None
    step_start: int


class ClusterModel(Struct, tag="cluster-model"):
    clusters: StreamKMeans
    time: Any
