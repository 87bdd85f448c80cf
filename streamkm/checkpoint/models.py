"""Maps a job's model and its schema to a snapshot, and back."""

from streamkm.anomaly.model import AnomalyModel
from streamkm.checkpoint import stored
from streamkm.checkpoint.clusters import restore_clusters, store_clusters
from streamkm.checkpoint.detectors import restore_detector, store_detector
from streamkm.checkpoint.mapping import build_snapshot, from_struct, restore_names, to_struct
from streamkm.cluster.stream.model import ClusterModel
from streamkm.cluster.stream.stream_kmeans import StreamKMeans
from streamkm.errors import SnapshotError
from streamkm.schema.monitor import FieldMonitor
from streamkm.schema.schema import Schema


def build_model_snapshot(
    model: ClusterModel | AnomalyModel | None, schema: Schema | None, job: stored.job.Job | None = None
) -> stored.Snapshot:
    """Return a snapshot of `model`, of the `schema` by which it reads records, and of `job` if that is given."""
    stored_schema = None if schema is None else store_schema(schema)
    if isinstance(model, ClusterModel):
        stored_model = stored.clusters.ClusterModel(store_clusters(model.clusters), model.time)
        return build_snapshot(stored_model, schema=stored_schema, job=job)
    return build_snapshot(None if model is None else store_detector(model), schema=stored_schema, job=job)


def restore_model(snapshot: stored.Snapshot) -> tuple[ClusterModel | AnomalyModel | None, Schema | None]:
    """Return the model and the schema in `snapshot`."""
    model, schema = snapshot.model, None
    if isinstance(model, stored.estimators.Clusterer):
        raise SnapshotError(f"the snapshot holds a {model.estimator.kind}; the command line needs a detector")
    if snapshot.schema is not None:
        schema = from_struct(Schema, snapshot.schema, monitor=from_struct(FieldMonitor, snapshot.schema.monitor))
    if isinstance(model, stored.clusters.ClusterModel):
        return ClusterModel(restore_clusters(StreamKMeans, model.clusters), restore_names(model.time)), schema
    return None if model is None else restore_detector(model), schema


def store_schema(schema: Schema) -> stored.job.Schema:
    return to_struct(stored.job.Schema, schema, monitor=to_struct(stored.job.FieldMonitor, schema.monitor))
