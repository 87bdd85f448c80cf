"""`streamkm.load`: restores a model from a snapshot."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from streamkm.anomaly.detector import CentroidDetector
from streamkm.checkpoint import files, stored
from streamkm.checkpoint.clusterers import get_estimator_class
from streamkm.checkpoint.detectors import restore_detector
from streamkm.checkpoint.models import build_model_snapshot
from streamkm.cluster.stream.estimator import RecordClusterer
from streamkm.errors import SnapshotError
from streamkm.pipeline.job import Job


def load(path: str | os.PathLike[str]) -> Any:
    """Load a model from a snapshot file or a state directory.

    Parameters
    ----------
    path
        A file that a model's `save` wrote, or a state directory. A model from a state directory decodes records
        as its run does.

    Returns
    -------
    model
        An instance of the class that was saved. A user's subclass is restored only if it is already defined and does
        not override `__init__`. Otherwise the result is an instance of its streamkm base class.

    Raises
    ------
    SnapshotError
        If the snapshot is missing, corrupt or in an unsupported format, or contains no model.

    Examples
    --------
    >>> import tempfile
    >>> from streamkm import MiniBatchKMeans
    >>> model = MiniBatchKMeans(n_clusters=2)
    >>> model.learn_many([[0, 0], [0, 2], [9, 9], [9, 11]])
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     model.save(f"{directory}/model.skm")
    ...     restored = load(f"{directory}/model.skm")
    >>> restored.centers == model.centers
    True
    """
    path = Path(path)
    snapshot = files.read_latest(path)[1] if path.is_dir() else files.read(path)
    if snapshot.model is None:
        raise SnapshotError(f"{path} contains no model yet")
    if isinstance(snapshot.model, stored.estimators.Clusterer):
        base_class = get_estimator_class(snapshot.model.estimator)
    elif isinstance(snapshot.model, stored.clusters.ClusterModel):
        base_class = RecordClusterer
    else:
        base_class = CentroidDetector
        if path.is_dir() and snapshot.schema is None:
            snapshot.schema = _build_default_schema(snapshot.model)
    candidates = (
        subclass
        for subclass in _iter_subclasses(base_class)
        if f"{subclass.__module__}.{subclass.__qualname__}" == snapshot.subclass
        and subclass.__init__ is base_class.__init__
    )
    model = object.__new__(next(candidates, base_class))
    model._restore_snapshot(snapshot)
    return model


def _build_default_schema(detector: stored.detector.Detector) -> stored.job.Schema | None:
    """Return the schema that `run` would use for a `detector` that was trained in Python on named features."""
    clusters = detector.population.clusters
    if not (clusters.recent.count and all(isinstance(name, str) for name in clusters.features)):
        return None
    return build_model_snapshot(None, Job.from_model(restore_detector(detector)).schema).schema


def _iter_subclasses(parent: Any) -> Iterator[Any]:
    for child in reversed(parent.__subclasses__()):  # the latest definition of a name takes precedence
        yield child
        yield from _iter_subclasses(child)
