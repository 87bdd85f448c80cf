"""The stored state of a job besides its model."""

from typing import Annotated, Any

from numpy import float32, float64, int32, ndarray

from streamkm.checkpoint.stored.base import Struct, Vector
from streamkm.checkpoint.validation import Array


class FieldMonitor(Struct):
    seen_fields: list[str]
    empty_fields: list[str]
    appeared_count: int
    disappeared_features: list[str]
    missing_run_lengths: dict[str, int]


class Schema(Struct):
    numeric: list[str]
    categorical: list[str]
    id: str | None
    time: str | None
    label: str | None
    time_format: str | None
    decimal: str | None
    has_integer_ids: bool
    monitor: FieldMonitor
    is_time_inferred: bool
    omitted: dict[str, str]
    key: str | None
    excluded: list[str]
    key_salt: bytes | None
    vector_lengths: dict[str, int]
    cosine: bool
    clustering: bool
    time_of_day: str | None
    units: dict[str, str]
    missing_tokens: list[str]
    error_tokens: dict[str, list[str]]
    has_explicit_features: bool
    key_fields: list[str]
    timezone: str | None


class ClusterSample(Struct):
    record_count: int
    ids: Annotated[ndarray, Array(int32, "clusters")]
    shares: Annotated[ndarray, Array(float32, "clusters")]
    path_lengths: Annotated[ndarray, Array(float32, None)]


class RecentAlert(Struct):
    position: str
    group: int
    score: float
    reasons: list[dict[str, Any]]
    raw: Vector


class DecimatedHistory(Struct):
    features: list[str]
    normal: Annotated[ndarray, Array(float64, None, "columns")]
    alerts: Annotated[ndarray, Array(float64, None, "columns")]
    stride: int


class RunStatistics(Struct):
    read: int
    scored: int
    alerts: int
    rejects: int
    events_sent: int
    cluster_samples: list[ClusterSample]
    stride: int
    recent_alerts: list[RecentAlert]
    typical_records: dict[int, list[tuple[float, bytes]]]
    history: DecimatedHistory
    key_alerts: dict[str, int]
    shards: dict[int, dict[str, dict[str, int]]]


class PendingRecords(Struct):
    positions: list[str]
    records: list[bytes]
    generation: str


class Columns(Struct):
    table: bytes
    """The values, as an Arrow IPC stream."""
    errors: dict[int, str]
    decimal_marks: dict[str, str]
    field_names: list[str]
    integer_fields: list[str]
    record_count: int
    pending: PendingRecords | None


class Job(Struct):
    name: str
    statistics: RunStatistics
    sources: dict[str, Any]
    """The position of each kind of source, in the form that its connector defines."""
    sinks: dict[str, Any]
    """The resume state of each sink, in the form that its connector defines."""
    inference_sample: list[Columns]
    salt: bytes
