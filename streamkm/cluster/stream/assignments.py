"""The result of a model for a run of consecutive records."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy import ndarray

from streamkm.cluster.stream.centroids import CentroidModel
from streamkm.schema.records import Records


@dataclass(frozen=True)
class Segment:
    """The rows from `start` on, which one version of the centroids has assigned."""

    start: int
    records: Records
    model: CentroidModel


@dataclass(frozen=True)
class Assignments:
    """One value for each record in every array. A subclass may add arrays, which are joined and sliced too."""

    clusters: ndarray
    distances: ndarray
    ready: ndarray
    """False where the model was provisional."""
    segments: tuple[Segment, ...]

    @classmethod
    def from_model(
        cls, records: Records, model: CentroidModel | None, labels_out: ndarray | None = None
    ) -> Assignments:
        """Assign `records`, and write their centroids' indices to `labels_out`. Without a `model`, all get id 0."""
        count = len(records)
        if model is None or not count:
            return cls(np.zeros(count, np.int32), np.zeros(count), np.zeros(count, bool), ())
        labels, distances = model.assign(records.raw)
        if labels_out is not None:
            labels_out[:] = labels
        return cls(model.ids[labels], distances, np.full(count, model.is_ready), (Segment(0, records, model),))

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Join at least one part."""
        if len(parts) == 1:
            return parts[0]
        starts = np.cumsum([0, *map(len, parts[:-1])]).tolist()
        segments = tuple(
            Segment(start + segment.start, segment.records, segment.model)
            for start, part in zip(starts, parts, strict=True)
            for segment in part.segments
        )
        arrays: dict[str, Any] = {
            name: np.concatenate([getattr(part, name) for part in parts]) for name in parts[0]._get_arrays()
        }
        return cls(**arrays, segments=segments)

    def __len__(self) -> int:
        return len(self.clusters)

    def slice_rows(self, start: int, stop: int) -> Self:
        if (start, stop) == (0, len(self)):
            return self
        segments = tuple(
            Segment(max(0, segment.start - start), records, segment.model)
            for segment in self.segments
            if len(records := segment.records[max(0, start - segment.start) : max(0, stop - segment.start)])
        )
        arrays: dict[str, Any] = {name: array[start:stop] for name, array in self._get_arrays().items()}
        return dataclasses.replace(self, **arrays, segments=segments)

    def _get_arrays(self) -> dict[str, ndarray]:
        return {name: value for name, value in vars(self).items() if isinstance(value, ndarray)}
