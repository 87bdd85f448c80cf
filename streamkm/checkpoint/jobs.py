"""Maps a job to a snapshot, and back."""

import pyarrow as pa
import pyarrow.ipc
from streamkm_connectors.protocols import Columns, PendingRecords

from streamkm.checkpoint import stored
from streamkm.checkpoint.container import decode, encode
from streamkm.checkpoint.mapping import from_struct, to_struct
from streamkm.checkpoint.models import build_model_snapshot, restore_model
from streamkm.pipeline.history import DecimatedHistory
from streamkm.pipeline.job import Job
from streamkm.pipeline.statistics import ClusterSample, RecentAlert, RunStatistics


def build_job_snapshot(job: Job) -> stored.Snapshot:
    statistics = to_struct(
        stored.job.RunStatistics,
        job.statistics,
        cluster_samples=[to_struct(stored.job.ClusterSample, sample) for sample in job.statistics.cluster_samples],
        recent_alerts=[to_struct(stored.job.RecentAlert, alert) for alert in job.statistics.recent_alerts],
        history=to_struct(stored.job.DecimatedHistory, job.statistics.history),
    )
    stored_job = to_struct(
        stored.job.Job, job, statistics=statistics, inference_sample=list(map(_store_columns, job.inference_sample))
    )
    return build_model_snapshot(job.stored_model, job.schema, stored_job)


def _store_columns(columns: Columns) -> stored.job.Columns:
    table = pa.table(columns.values)
    stream = pa.BufferOutputStream()
    with pyarrow.ipc.new_stream(stream, table.schema) as writer:
        writer.write_table(table)
    data = stream.getvalue().to_pybytes()
    pending = to_struct(stored.job.PendingRecords, columns.pending) if columns.pending else None
    return to_struct(
        stored.job.Columns,
        columns,
        table=data,
        pending=pending,
        field_names=list(columns.field_names),
        integer_fields=sorted(columns.integer_fields),
    )


def _restore_columns(struct: stored.job.Columns) -> Columns:
    table = pyarrow.ipc.open_stream(struct.table).read_all()
    values = {name: table[name].combine_chunks() for name in table.column_names}
    pending = from_struct(PendingRecords, struct.pending) if struct.pending else None
    return from_struct(Columns, struct, values=values, pending=pending, integer_fields=frozenset(struct.integer_fields))


def restore_job(snapshot: stored.Snapshot) -> Job:
    """Return the job in `snapshot`, or a new job if it contains only a model."""
    model, schema = restore_model(snapshot)
    if snapshot.job is None:
        return Job.from_model(model, schema)
    struct = snapshot.job.statistics
    statistics = from_struct(
        RunStatistics,
        struct,
        cluster_samples=[from_struct(ClusterSample, sample) for sample in struct.cluster_samples],
        recent_alerts=[from_struct(RecentAlert, alert) for alert in struct.recent_alerts],
        history=from_struct(DecimatedHistory, struct.history),
    )
    if schema is not None:
        statistics.redact_typical_records(schema)  # format 2 stored them whole
    return from_struct(
        Job,
        snapshot.job,
        model=model,
        schema=schema,
        statistics=statistics,
        inference_sample=list(map(_restore_columns, snapshot.job.inference_sample)),
    )


def encode_job(job: Job) -> bytes:
    return encode(build_job_snapshot(job))


def decode_job(data: bytes) -> Job:
    return restore_job(decode(data))
