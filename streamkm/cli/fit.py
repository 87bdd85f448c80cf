"""`streamkm fit`: fits a model in batch to a sample of the source."""

import copy
import dataclasses
import logging
from pathlib import Path

from streamkm.anomaly.batch_fit import choose_k, fit_sample, inherit_state, renumber_clusters
from streamkm.checkpoint.directory import CheckpointDirectory
from streamkm.cli.compilation import monitor_compilation
from streamkm.cli.connections import Connections
from streamkm.cli.console import show_progress_bar
from streamkm.cli.model_options import build_model_factory, build_schema_options
from streamkm.cli.options import DetectorOptions, InputOptions, KafkaOptions, RuntimeOptions
from streamkm.cluster.batch.points import check_k
from streamkm.cluster.stream.stream_kmeans import convert_to_points
from streamkm.errors import InputError
from streamkm.pipeline.checkpoint import Checkpointer, Interval
from streamkm.pipeline.factory import ModelFactory
from streamkm.pipeline.job import Job
from streamkm.pipeline.reservoir import ReservoirSampler
from streamkm.pipeline.runner import Runner

log = logging.getLogger(__name__)


def fit_model(
    location: str,
    state_path: Path,
    input_options: InputOptions,
    model_options: DetectorOptions,
    kafka_options: KafkaOptions,
) -> None:
    """Fit a model to the source at `location`, and save it in `state_path` in place of any existing model."""
    is_auto_k = model_options.k == "auto"
    with CheckpointDirectory(state_path) as directory, monitor_compilation():
        job = directory.load_committed() if directory.newest else Job()
        options = dataclasses.replace(model_options, k=None) if is_auto_k else model_options
        factory = build_model_factory(job, options, input_options, is_refit=True)
        sampling_job = _sample_source(location, job, input_options, kafka_options, factory)
        schema = sampling_job.schema
        record_count = sampling_job.statistics.scored
        sampler = sampling_job.model
        if not isinstance(sampler, ReservoirSampler) or schema is None or not record_count:
            raise InputError(f"there are no records in {location}")
        sample = sampler.get_sample()
        if is_auto_k:
            k = choose_k(sample.raw, len(schema.categorical), factory.policy)
            options = dataclasses.replace(model_options, k=str(k))
            factory = build_model_factory(job, options, input_options, is_refit=True)
        elif model_options.k is not None:
            check_k(convert_to_points(sample.raw), factory.clusterer.n_clusters)
        if job.schema and not schema.has_same_features(job.schema):
            job.change_features(factory.create_model(schema))
        model = sampler.detector
        model.population.clusterer = factory.clusterer
        previous = job.detector if job.schema else None
        if previous is not None and previous.is_ready:
            inherit_state(previous, model)
            model = previous
        fit_sample(model, sample, record_count)
        if model is not previous:
            renumber_clusters(model)
        if previous is not None and model.population.centroids is not None:
            model.population.emit_event("reseed", model.population.centroids.ids.tolist())
        job.model = model
        if model is not previous:
            job.statistics.events_sent = model.events.total_count - (previous is not None)
        job.inference_sample = []
        job.schema = schema
        directory.save(job)
    cluster_count = 0 if model.population.centroids is None else len(model.population.centroids.ids)
    sample_note = f" (a sample of {len(sample):,})" if len(sample) < record_count else ""
    log.info("fitted %d clusters on %s records%s into %s", cluster_count, f"{record_count:,}", sample_note, state_path)


def _sample_source(
    location: str, job: Job, input_options: InputOptions, kafka_options: KafkaOptions, factory: ModelFactory
) -> Job:
    """Sample the source in a separate job and return it, so that the counts and positions of `job` are unchanged."""

    sampling_job = Job(schema=copy.deepcopy(job.schema))
    with Connections(kafka_options) as connections, show_progress_bar() as update_progress:
        source = connections.open_source(location, sampling_job, input_options, RuntimeOptions(until_end=True))
        runner = Runner(
            Checkpointer(sampling_job, source, {}, Interval()),
            build_schema_options(job, input_options, factory),
            lambda schema: ReservoirSampler(factory.create_detector(schema)),
            input_options.max_rejects,
        )
        if update_progress:
            runner.observers.append(
                lambda *_: update_progress(source.get_progress(), f"{sampling_job.statistics.read:,} records read")
            )
        runner.run()
    return sampling_job
