"""Fits a detector on a Spark frame, and appends a model's predictions to a frame."""

import copy
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy import ndarray
from pyspark.sql import DataFrame, functions, types

from streamkm.anomaly.batch_fit import fit_sample
from streamkm.anomaly.detector import CentroidDetector, build_detector, copy_detector_parts, create_input_adapter
from streamkm.anomaly.model import AnomalyModel
from streamkm.anomaly.scores import ScoreBatch
from streamkm.cluster.batch.points import read_points
from streamkm.cluster.online.coreset import Coreset
from streamkm.cluster.stream.scaling import apply_scaling
from streamkm.errors import InputError
from streamkm.kernels.nearest import assign_labels
from streamkm.schema.keys import hash_keys
from streamkm.schema.records import Records
from streamkm.schema.schema import Schema, collapse_coordinates
from streamkm.schema.vector_fields import get_vector_lengths
from streamkm.spark.clustering import SparkClustering, run_distributed_lloyd
from streamkm.spark.config import resolve_shard_count
from streamkm.spark.frames import cache_matrix, number_columns, quote_column, resolve_features
from streamkm.spark.routing import assign_shards, build_partition_label

#: The number of rows in the sample that determines a detector's scaling and threshold.
_SAMPLE_SIZE = 50_000
#: A detector with a key or a time field learns at most this many of the latest rows.
_MAX_SEQUENTIAL_ROWS = 500_000
#: The centroids have converged when the sum of their squared shifts, in scaled units, is at most this.
_TOLERANCE = 1e-4
_PREDICTION_SCHEMA = types.StructType().add("cluster", "integer").add("score", "double").add("anomaly", "boolean")


def fit(
    frame: DataFrame, features: Sequence[str] | None = None, detector: CentroidDetector | None = None, max_iter: int = 5
) -> CentroidDetector:
    """Fit a new detector on a Spark frame.

    A sample of 50,000 rows determines the scaling, the threshold and the initial centroids. Lloyd's algorithm then runs
    over all normal rows. A detector with a key or a time field learns the latest 500,000 rows in order on the driver.

    Parameters
    ----------
    frame : pyspark.sql.DataFrame
        The training rows.
    features : sequence of str, optional
        The numeric columns to use, in addition to the detector's categorical features. The default is all of them.
    detector : CentroidDetector, optional
        Supplies the settings. It is cloned, and not modified.
    max_iter : int, default=5
        The maximum number of Lloyd iterations, each of which is one Spark job.

    Returns
    -------
    CentroidDetector
        The fitted detector.

    Examples
    --------
    >>> import streamkm.spark
    >>> frame = spark.range(2000).selectExpr("sin(id) AS x", "cos(id) AS y")  # doctest: +SKIP
    >>> streamkm.spark.fit(frame, max_iter=1).n_records  # doctest: +SKIP
    2000
    """
    detector = CentroidDetector() if detector is None else detector.clone()
    ordering_columns = _find_key_and_time_columns(detector, frame, is_time_required=True)
    names = [name for name in resolve_features(frame, features, detector.features) if name not in ordering_columns]
    frame = frame.select(*map(quote_column, names + ordering_columns))
    row_count = frame.count()
    if not row_count:
        raise InputError("the frame has no rows to cluster")
    if ordering_columns:
        order = [quote_column(str(detector.time))] if detector.time is not None else []
        latest_first = frame.sort(*(column.desc() for column in [*order, functions.monotonically_increasing_id()]))
        detector.learn_many(latest_first.limit(_MAX_SEQUENTIAL_ROWS).toArrow()[::-1])
        return detector
    model = copy_detector_parts(detector)[0]
    decoder = create_input_adapter(model, None)
    sample_table = frame.sample(fraction=min(1.0, _SAMPLE_SIZE / row_count), seed=detector.seed).toArrow()
    sample = decoder.decode_many(sample_table, widen=True)
    model.extend_features(decoder.features.names)
    fit_sample(model, model.vectors.convert(sample, model.population, learn=True), row_count)
    centroids = model.population.centroids
    assert centroids is not None

    def select_normal_rows(table: pa.Table) -> ndarray:
        scores = model.score_batch(decoder.decode_many(table))
        raw = np.concatenate([segment.records.raw for segment in scores.segments])[~scores.anomalies]
        return (
            Coreset.from_rows(apply_scaling(raw, centroids.scaling), np.ones(len(raw)))
            .to_points(centroids.centers)
            .rows
        )

    with cache_matrix(frame, centroids.centers.shape[1], select_normal_rows) as matrix:
        model.population.replace_centers(run_distributed_lloyd(matrix, centroids.centers, max_iter, _TOLERANCE)[0])
    model.refresh()
    return build_detector(model)


def _find_key_and_time_columns(detector: CentroidDetector, frame: DataFrame, is_time_required: bool) -> list[str]:
    key_names = detector.key if isinstance(detector.key, list) else [detector.key]
    for name in (*key_names, detector.time if is_time_required else None):
        if name is not None and name not in frame.columns:
            raise InputError(f"the frame has no column {name!r}; it has {frame.columns}")
    return [str(name) for name in (*key_names, detector.time) if name in frame.columns]


def transform(frame: DataFrame, model: CentroidDetector | SparkClustering, shards: int | None = None) -> DataFrame:
    """Append the predictions of `model` to a Spark frame. The model is not modified.

    A detector with a key or a time field processes the rows in time order, and scores each against the preceding rows.

    Parameters
    ----------
    frame : pyspark.sql.DataFrame
        The rows to score. It must have the model's feature columns, and none named as a prediction column.
    model : CentroidDetector or SparkClustering
        A fitted detector, or the result of `kmeans`.
    shards : int, optional
        For a detector with a key or a time field, the number of partitions among which the keys are divided.
        The default is 4 with a key, and otherwise 1.

    Returns
    -------
    pyspark.sql.DataFrame
        `frame` with a `cluster` column and, for a detector, `score` and `anomaly` columns.

    Examples
    --------
    >>> import streamkm.spark
    >>> frame = spark.createDataFrame([(0.0,), (1.0,), (10.0,), (11.0,)], ["x"])  # doctest: +SKIP
    >>> labeled = streamkm.spark.transform(frame, streamkm.spark.kmeans(frame, 2))  # doctest: +SKIP
    >>> [row["count"] for row in labeled.groupBy("cluster").count().collect()]  # doctest: +SKIP
    [2, 2]
    """
    new_fields = _PREDICTION_SCHEMA.fields if isinstance(model, CentroidDetector) else _PREDICTION_SCHEMA.fields[:1]
    if conflicts := {field.name for field in new_fields} & {name.lower() for name in frame.columns}:
        raise InputError(f"the frame already has a column {conflicts.pop()!r}; rename it")
    output_schema = types.StructType([*frame.schema, *new_fields])
    numbered = number_columns(frame)
    if isinstance(model, SparkClustering):
        labeler = _Labeler(output_schema.names, resolve_features(frame, model.features), model)
        return numbered.mapInArrow(labeler, output_schema)
    if not model.n_records:
        raise InputError("the detector is not fitted; call `fit` first, or use `replay`")
    fields = collapse_coordinates(list(map(str, model.features)), get_vector_lengths(model.features))
    ordering_columns = _find_key_and_time_columns(model, frame, is_time_required=False)
    anomaly_model, schema = copy_detector_parts(model)
    input_names = resolve_features(frame, fields, model.categorical or ()) + ordering_columns
    if not ordering_columns:
        return numbered.mapInArrow(_Scorer(output_schema.names, input_names, anomaly_model, None), output_schema)
    shard_count = resolve_shard_count(shards, has_key=model.key is not None)
    scorer = _SequentialScorer(output_schema.names, input_names, anomaly_model, schema, shard_count)
    rows = numbered.withColumn("row", functions.monotonically_increasing_id())
    routed_schema = types.StructType([*rows.schema]).add("shard", "long").add("time", "double")
    routed = rows.mapInArrow(scorer.route_rows, routed_schema)
    partitioned = routed.repartition(shard_count, build_partition_label(routed, shard_count))
    return partitioned.sortWithinPartitions("time", "row").mapInArrow(scorer, output_schema)


@dataclasses.dataclass
class _ColumnAppender:
    """The base of the functions that append columns to a partition whose columns `number_columns` has renamed."""

    output_names: list[str]
    """The original column names, followed by those of the new columns."""
    input_names: list[str]
    """The original names of the columns that the model reads."""

    def _select_inputs(self, batch: pa.RecordBatch) -> pa.Table:
        return pa.table({name: batch.column(self.output_names.index(name)) for name in self.input_names})

    def _append_columns(self, batch: pa.RecordBatch, *new_columns: Any) -> pa.RecordBatch:
        original_columns = batch.columns[: len(self.output_names) - len(new_columns)]
        return pa.record_batch([*original_columns, *new_columns], self.output_names)


@dataclasses.dataclass
class _Labeler(_ColumnAppender):
    model: SparkClustering

    def __call__(self, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in filter(len, batches):
            rows = np.ascontiguousarray(read_points(self._select_inputs(batch), None, self.model.metric).rows)
            yield self._append_columns(batch, assign_labels(rows, self.model.centers))


@dataclasses.dataclass
class _Scorer(_ColumnAppender):
    anomaly_model: AnomalyModel
    schema: Schema | None

    def _decode_records(self, batch: pa.RecordBatch) -> Records:
        return create_input_adapter(self.anomaly_model, self.schema).decode_many(self._select_inputs(batch))

    def _append_scores(self, batch: pa.RecordBatch, scores: ScoreBatch) -> pa.RecordBatch:
        return self._append_columns(batch, scores.clusters, scores.scores, scores.anomalies)

    def __call__(self, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in filter(len, batches):
            yield self._append_scores(batch, self.anomaly_model.score_batch(self._decode_records(batch)))


@dataclasses.dataclass
class _SequentialScorer(_Scorer):
    """Scores as a replica does: it updates the state of keys and series, but not the model."""

    shard_count: int

    def route_rows(self, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Append each row's `shard` and event `time`."""
        for batch in filter(len, batches):
            records = self._decode_records(batch)
            hashes = np.zeros(len(batch), np.uint64) if records.keys is None else hash_keys(records.keys)
            times = records.times if len(records.times) else np.zeros(len(batch))
            yield batch.append_column("shard", assign_shards(hashes, self.shard_count)).append_column("time", times)

    def __call__(self, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        anomaly_model = copy.deepcopy(self.anomaly_model)
        for batch in filter(len, batches):
            yield self._append_scores(batch, anomaly_model.feed(self._decode_records(batch), learn=False))
            anomaly_model.incidents.store.drain_updates()  # they have no consumer here, and would accumulate
