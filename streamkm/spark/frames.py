"""Selects the feature columns of a Spark frame, and converts its rows to matrices."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy import ndarray
from pyspark.sql import Column, DataFrame, functions, types

from streamkm.cluster.batch.points import Points
from streamkm.errors import InputError
from streamkm.spark.payloads import coalesce_batches, map_partitions, persist_frame

_VALUES_PER_BLOCK = 500_000


@dataclass(frozen=True)
class BlockMatrix:
    """A distributed matrix. Each row of `frame` holds the bytes of one block of matrix rows."""

    frame: DataFrame
    feature_count: int

    def map_partitions(self, function: Callable[[Iterator[Points]], Any]) -> list[Any]:
        """Apply `function` to the blocks of each partition. Return the results other than None."""
        feature_count = self.feature_count  # the closure must not capture `self`, since a frame cannot be pickled

        def apply_to_blocks(batches: Iterator[pa.RecordBatch]) -> Any:
            blocks = (
                np.frombuffer(block.as_buffer()).reshape(-1, feature_count).copy()
                for batch in batches
                for block in batch["rows"]
            )
            return function(Points(rows, np.ones(len(rows))) for rows in blocks if len(rows))

        return map_partitions(self.frame, apply_to_blocks)


@contextlib.contextmanager
def cache_matrix(
    frame: DataFrame, feature_count: int, to_matrix: Callable[[pa.Table], ndarray]
) -> Iterator[BlockMatrix]:
    """Convert `frame` with `to_matrix`, and cache the result for the duration of the context.

    Converting rows to Arrow costs more than an iteration over them. Spark recomputes the blocks of a lost executor.
    """
    column_names = frame.columns

    def pack_blocks(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for table in coalesce_batches(batches, _VALUES_PER_BLOCK // feature_count):
            rows = np.ascontiguousarray(to_matrix(table.rename_columns(column_names)), np.float64)
            yield pa.record_batch({"rows": [rows.tobytes()]})

    with persist_frame(number_columns(frame).mapInArrow(pack_blocks, "rows binary")) as blocks:
        yield BlockMatrix(blocks, feature_count)


def number_columns(frame: DataFrame) -> DataFrame:
    """Rename the columns to c0, c1 and so on. `mapInArrow` parses column names, and fails on dots and backticks."""
    return frame.toDF(*(f"c{j}" for j in range(len(frame.columns))))


def quote_column(name: str) -> Column:
    """Return the column with exactly this `name`, even if it contains dots or backticks."""
    return functions.col("`" + name.replace("`", "``") + "`")


def resolve_features(frame: DataFrame, names: Sequence[Any] | None, categorical: Sequence[Any] = ()) -> list[str]:
    """Return the `categorical` columns followed by `names`, which default to all numeric columns.

    Raises `InputError` if `frame` lacks a column, or if one that is not `categorical` is not numeric.
    """
    column_types = {field.name: getattr(field.dataType, "elementType", field.dataType) for field in frame.schema}
    numeric = [name for name, dtype in column_types.items() if isinstance(dtype, types.NumericType | types.BooleanType)]
    features = list(dict.fromkeys([*categorical, *(numeric if names is None else names)]))
    for name in features:
        if name not in (frame.columns if name in categorical else numeric):
            raise InputError(
                f"the frame has no {'' if name in categorical else 'numeric '}column {name!r}; it has {frame.columns}"
            )
    if not features:
        raise InputError(f"the frame has no numeric column; it has {frame.columns}")
    return features
