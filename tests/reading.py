"""Reads a file as a run does, but without a model."""

from typing import NamedTuple

import numpy as np
from streamkm_connectors.files.source import FileSource
from streamkm_connectors.files.text_options import TextOptions

from streamkm.pipeline.reader import Reader
from streamkm.schema.options import SchemaOptions
from streamkm.schema.schema import Schema


class ReadResult(NamedTuple):
    schema: Schema
    #: The feature matrix.
    values: np.ndarray
    ids: list
    #: The reject reasons, by line number as text.
    rejects: dict


def read_file(path, max_batch_size=10**6, encoding=None, delimiter=None, **schema_options):
    """Read every record of `path`, in batches of at most `max_batch_size`."""
    source = FileSource(str(path), {}, TextOptions(delimiter, schema_options.get("decimal"), encoding))
    read_batch = source.read
    source.read = lambda limit: read_batch(min(limit, max_batch_size))
    reader = Reader(source, SchemaOptions(**schema_options))
    blocks = []
    while not source.exhausted:
        blocks += reader.read(np.inf)
    blocks += reader.flush()
    source.close()
    rejects = {
        block.batch.get_positions(np.array([row]))[0].as_py().partition(":")[2]: reason
        for block in blocks
        for row, reason in block.errors.items()
    }
    return ReadResult(
        blocks[-1].schema,
        np.vstack([block.records.raw for block in blocks]),
        [record_id for block in blocks for record_id in block.records.ids.to_pylist()],
        rejects,
    )
