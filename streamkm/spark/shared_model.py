"""The operations that the shared mode needs from a model."""

import copy
import dataclasses
import functools

import numpy as np
from numpy import ndarray

from streamkm.anomaly.model import AnomalyModel
from streamkm.anomaly.scores import ScoreBatch
from streamkm.anomaly.view import DetectorView
from streamkm.cluster.batch.lloyd import compute_cluster_sums
from streamkm.cluster.online.coreset import Coreset
from streamkm.cluster.online.events import EventLog
from streamkm.cluster.stream.assignments import Assignments
from streamkm.cluster.stream.scaling import apply_scaling
from streamkm.cluster.stream.view import ClusterView
from streamkm.kernels.lloyd import ClusterSums
from streamkm.pipeline.job import Model
from streamkm.pipeline.processor import Processor, ScoredBlock
from streamkm.schema.records import Records
from streamkm.schema.schema import Block
from streamkm.spark.payloads import add_cluster_sums


def learn_sample(model: Model, sample: Block) -> list[ScoredBlock]:
    """On the driver, learn `sample` record by record. Return its results."""
    if isinstance(model, AnomalyModel):
        # A sample of several partitions is ordered, and so has trends and cycles, only if it has event times.
        model.configure(is_ordered=len(sample.records.times) > 0)
    processor = Processor()
    scored_blocks = [*processor.process(model, sample), *processor.flush(model)]
    if isinstance(model, AnomalyModel):
        model.configure(is_ordered=True)
        model.forget_incidents()  # a sample's incidents would misrepresent the stream
    return scored_blocks


def learn_means(model: Model, means: ndarray, weights: ndarray, record_count: int) -> None:
    """On the driver, learn the weighted `means` of the executors' sums, which represent `record_count` records."""
    (model if isinstance(model, AnomalyModel) else model.clusters).learn_means(means, weights, record_count)


class SummingModel:
    """On an executor, scores records in any order without learning them, and sums those that are to be learned.

    The sums are by nearest coreset point, so the driver can add up those of all executors.
    """

    def __init__(self, model: Model) -> None:
        self._model = copy.deepcopy(model)  # scoring can modify it, and the worker may reuse the original
        if isinstance(self._model, AnomalyModel):
            self._model.configure(is_ordered=False)
        self._view: ClusterView | None = model.build_view()
        self.sums: ClusterSums | None = None

    @property
    def events(self) -> EventLog:
        return self._model.events

    @property
    def is_ready(self) -> bool:
        return self._model.is_ready

    def feed(self, records: Records, learn: bool = True) -> Assignments:
        results = self._model.feed(records, learn=False)
        if len(results) and self._view is not None:
            self._add_to_sums(self._view, results)
        return self._clear_new_groups(results) if isinstance(results, ScoreBatch) else results

    def flush(self) -> Assignments:
        return self._model.flush()

    def _add_to_sums(self, view: ClusterView, results: Assignments) -> None:
        raw = np.concatenate([segment.records.raw for segment in results.segments])
        z = apply_scaling(raw[~results.anomalies] if isinstance(results, ScoreBatch) else raw, view.model.scaling)
        points = Coreset.from_rows(z, np.ones(len(z))).to_points(view.model.centers)
        sums = compute_cluster_sums(points, view.coreset.rows, view.model.centers[:1])[0]
        self.sums = add_cluster_sums([self.sums, sums])

    @functools.cached_property
    def _group_ids(self) -> list[int]:
        return [group["id"] for group in self._view.scaled_groups] if isinstance(self._view, DetectorView) else []

    def _clear_new_groups(self, scores: ScoreBatch) -> ScoreBatch:
        """Only the driver can assign a new group id, and there are no incidents."""
        for row in np.flatnonzero(scores.anomalies).tolist():
            alert = scores.alerts[row]
            group = alert.group if alert.group in self._group_ids else 0
            scores.alerts[row] = dataclasses.replace(alert, group=group, incident_id=0)
        return scores
