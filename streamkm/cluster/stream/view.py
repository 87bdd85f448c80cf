"""A read-only copy of a model's clusters, for metrics, `inspect` and the report."""

from dataclasses import dataclass
from typing import Any

from numpy import ndarray

from streamkm.cluster.batch.points import Points
from streamkm.cluster.stream.centroids import CentroidModel
from streamkm.cluster.stream.drift import DriftStatistics
from streamkm.cluster.stream.stream_kmeans import StreamKMeans


@dataclass(frozen=True, kw_only=True)
class ClusterView:
    model: CentroidModel
    record_count: int
    spreads: ndarray
    """Each cluster's root mean squared radius, in scaled units."""
    events: list[dict[str, Any]]
    event_counts: dict[str, int]
    drift: DriftStatistics | None
    """None during the warm-up."""
    recent: ndarray
    """The latest records, oldest first."""
    coreset: Points
    """Weighted points in scaled units that summarize all that was learned."""

    @classmethod
    def from_model(cls, model: StreamKMeans) -> ClusterView | None:
        """Return None before the first fit."""
        if model.kmeans is None or model.centroids is None:
            return None
        state = model.kmeans.learner.state
        return cls(
            model=model.centroids,
            record_count=model.record_count,
            spreads=state.rms_radii,
            events=list(model.events.recent_events),
            event_counts=dict(model.events.counts),
            drift=None if model.drift_monitor is None else model.drift_monitor.statistics,
            recent=model.recent.raw[model.recent.get_latest_rows()],
            coreset=state.coreset.to_points(model.centroids.centers),
        )

    def convert_to_records(self, z: ndarray) -> list[dict[Any, Any]]:
        """Return scaled points as records in the user's units."""
        return self.model.convert_to_records(z)

    @property
    def centers(self) -> dict[int, dict[Any, Any]]:
        """Each cluster's centroid in the user's units."""
        return dict(zip(self.model.ids.tolist(), self.convert_to_records(self.model.centers), strict=True))
