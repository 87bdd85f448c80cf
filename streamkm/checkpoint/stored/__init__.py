"""The stored schema of the current format: every field of a snapshot, as structs independent of the live classes.

No field has a default, and every array declares its dtype and shape. `tables.py` declares the columns of each table.
A change here needs a step in `migrations/`.
"""

from streamkm.checkpoint.stored import base, clusters, detector, estimators
from streamkm.checkpoint.stored.job import Job, Schema


class Snapshot(base.Struct):
    model: estimators.Clusterer | clusters.ClusterModel | detector.Detector | None
    subclass: str | None
    """The module and name of the model's class, if that is a user's subclass."""
    schema: Schema | None
    job: Job | None
