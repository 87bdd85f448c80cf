"""Streaming k-means: live clusters, explained alerts and drift metrics."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from streamkm_connectors.protocols import Sink, Source

    from streamkm.anomaly.detector import CentroidDetector
    from streamkm.checkpoint.load import load
    from streamkm.cluster.batch.global_kmeans import global_kmeans
    from streamkm.cluster.batch.kmeans import kmeans
    from streamkm.cluster.batch.selection import select_k
    from streamkm.cluster.online.isodata import ISODATA
    from streamkm.cluster.online.minibatch import MiniBatchKMeans
    from streamkm.cluster.online.sgd import SGDKMeans
    from streamkm.errors import InputError, SnapshotError
    from streamkm.pipeline.run import batch_of, run

__all__ = [
    "ISODATA",
    "CentroidDetector",
    "InputError",
    "MiniBatchKMeans",
    "SGDKMeans",
    "Sink",
    "SnapshotError",
    "Source",
    "batch_of",
    "global_kmeans",
    "kmeans",
    "load",
    "run",
    "select_k",
]

# Public names are imported lazily, so that `streamkm --help` does not import Numba.
_MODULE_BY_NAME = {
    "ISODATA": "streamkm.cluster.online.isodata",
    "CentroidDetector": "streamkm.anomaly.detector",
    "InputError": "streamkm.errors",
    "MiniBatchKMeans": "streamkm.cluster.online.minibatch",
    "SGDKMeans": "streamkm.cluster.online.sgd",
    "Sink": "streamkm_connectors.protocols",
    "SnapshotError": "streamkm.errors",
    "Source": "streamkm_connectors.protocols",
    "batch_of": "streamkm.pipeline.run",
    "global_kmeans": "streamkm.cluster.batch.global_kmeans",
    "kmeans": "streamkm.cluster.batch.kmeans",
    "load": "streamkm.checkpoint.load",
    "run": "streamkm.pipeline.run",
    "select_k": "streamkm.cluster.batch.selection",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'streamkm' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_BY_NAME[name]), name)


def __dir__() -> list[str]:
    return __all__
