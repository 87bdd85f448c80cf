"""The stored state of the online estimators."""

from typing import Annotated, Any

from numpy import bool_, float64, ndarray

from streamkm.checkpoint.stored.base import Events, Matrix, Struct
from streamkm.checkpoint.validation import Array, Length, describe_key_mismatch

_COMMON_PARAMETERS = ("n_clusters", "half_life", "seed", "auto_reseed", "metric")
#: The constructor parameters of each class that a snapshot may name.
_ESTIMATOR_PARAMETERS = {
    "SGDKMeans": (*_COMMON_PARAMETERS, "sparse"),
    "MiniBatchKMeans": (*_COMMON_PARAMETERS, "sparse", "batch_size"),
    "ISODATA": (*_COMMON_PARAMETERS, "min_size", "max_spread", "min_distance", "min_clusters", "max_clusters"),
}


class Counters(Struct):
    """The counts, the clock and the random state of a learner."""

    half_life: float
    is_per_record: float
    sampling_budget: float
    rng_state: float
    record_count: float
    step_end: float
    forward_decay_weight: float
    decayed_count: float
    total_weight: float
    total_error: float
    sample_count: float
    event_time: float
    ahead_count: float
    min_ahead_time: float
    behind_count: float
    support_count: float


class Learner(Struct):
    counters: Counters
    ids: Annotated[list[int], Length("clusters")]
    next_id: int
    centers: Annotated[ndarray, Array(float64, "clusters", "coordinates")]
    residual_sums: Annotated[ndarray, Array(float64, "clusters", "coordinates")]
    """The weighted residuals of the open step."""
    absent: Annotated[ndarray, Array(float64, "clusters", "coordinates")]
    """For each cluster and feature, the weight of the records that lacked it."""
    weights: Annotated[ndarray, Array(float64, "clusters")]
    errors: Annotated[ndarray, Array(float64, "clusters")]
    summary: Matrix
    """A row for each point of the coreset, followed by its weight and its scatter."""
    summary_size: int
    summary_room: int
    earliest_review: int
    latest_review: int
    reviewed_error: float
    held: Annotated[ndarray | None, Array(float64, None, None)]
    """The first records, each followed by its weight and time, until the final seeds are drawn."""
    blank: Annotated[ndarray, Array(bool_, None)]
    events: Events


class Estimator(Struct):
    """The constructor call of a clusterer."""

    kind: str
    """The name of the public class."""
    params: dict[str, Any]
    entropy: int
    duration: bool
    """Whether `half_life`, which is a number in `params`, was given as a timedelta."""

    def __post_init__(self) -> None:
        if self.kind not in _ESTIMATOR_PARAMETERS:
            raise ValueError(f"`kind` is {self.kind!r}, which is not a streamkm model")
        if mismatch := describe_key_mismatch(self.params, _ESTIMATOR_PARAMETERS[self.kind], "parameter"):
            raise ValueError(f"`params` of {self.kind} has {mismatch}")


class SparseLearner(Struct):
    sums: Annotated[ndarray, Array(float64, "features", "clusters")]
    weights: Annotated[ndarray, Array(float64, "clusters")]
    squares: Annotated[ndarray, Array(float64, "clusters")]
    record_count: int
    clock: float
    forward_decay_weight: float
    warm_up_records: list[bytes]
    warm_up_weights: list[float]


class Clusterer(Struct, tag="clusterer"):
    estimator: Estimator
    features: Annotated[list[Any], Length("features")]
    learner: Learner
    sparse: SparseLearner | None
