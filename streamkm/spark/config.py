"""The settings that the driver sends to the executors."""

import dataclasses

from streamkm.anomaly.config import Policy
from streamkm.cluster.batch.points import check_count
from streamkm.errors import UsageError
from streamkm.pipeline.factory import ModelFactory
from streamkm.pipeline.job import Job
from streamkm.schema.options import SchemaOptions, format_key_option

#: The default number of shards for a job with a key.
DEFAULT_KEYED_SHARDS = 4


@dataclasses.dataclass(frozen=True)
class JobConfig:
    schema_options: SchemaOptions
    policy: Policy
    streams: tuple[str, ...]
    """The names of the result streams to write."""
    registry_url: str | None = dataclasses.field(repr=False)
    """The URL of the schema registry, which may contain credentials."""
    max_rejects: float | None = None
    with_record: bool = False

    def __post_init__(self) -> None:
        if self.max_rejects is not None and not 0 <= self.max_rejects <= 1:
            raise UsageError(f"max_rejects must lie between 0 and 1, not {self.max_rejects}")


def resolve_shard_count(shard_count: int | None, has_key: bool) -> int:
    """Return `shard_count` after validating it, or the default if it is None."""
    if shard_count is None:
        return DEFAULT_KEYED_SHARDS if has_key else 1
    check_count(shard_count, "shards")
    return shard_count


def resolve_schema_options(requested: SchemaOptions, new_job: Job, job: Job) -> SchemaOptions:
    """Complete the `requested` options for `job`, which is either `new_job` or one restored from a snapshot.

    `new_job` holds the caller's detector, which supplies the key and the time field unless `requested` names them.
    """
    detector = new_job.detector
    time = None if detector is None or detector.time is None else str(detector.time)
    key, timezone = (None, None) if detector is None else (format_key_option(detector.key), detector.timezone)
    factory = ModelFactory.from_job(job)
    # A restart must name the categorical features again: with a key, any that `features` omits are dropped.
    categorical = factory.categorical if new_job.schema is None and ModelFactory.from_job(new_job).categorical else ()
    options = dataclasses.replace(
        requested,
        categorical=categorical,
        time=requested.time or time,
        key=requested.key or key,
        salt=job.salt,
        timezone=timezone,
    )
    return dataclasses.replace(factory.adapt_schema_options(options), clustering=detector is None)


def has_key_field(job: Job, options: SchemaOptions) -> bool:
    return bool(options.key or (job.schema and job.schema.key))
