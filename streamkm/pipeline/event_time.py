"""Supplies the event time by which a source merges its partitions."""

import math

import numpy as np
from numpy import ndarray
from streamkm_connectors.protocols import Batch, Columns, EventTimeDecoder

from streamkm.errors import InputError
from streamkm.schema.inference import ALL_RECORDS_EMPTY, propose_schema
from streamkm.schema.options import SchemaOptions, is_same_field
from streamkm.schema.sample import decode_as_text
from streamkm.schema.schema import Schema


def build_time_decoder(schema: Schema) -> EventTimeDecoder | None:
    """Return the decoder for the event time of `schema`, or None if it has none."""

    def decode_times(columns: Columns, row_count: int) -> ndarray:
        times = schema.decoder.decode_times(schema.match_columns(columns.values))[0]
        return times if len(times) else np.full(row_count, math.nan)

    return EventTimeDecoder(schema.get_read_type, decode_times) if schema.time else None


def infer_time_decoder(sample: Batch, options: SchemaOptions, stored: Schema | None) -> EventTimeDecoder | None:
    """Return the decoder for the event time that the final schema is expected to have, or None if there is none.

    That is the time field of the `stored` schema, or else the one that `options` name or that `sample` has.
    """
    if stored and stored.time and stored.time_format and is_same_field("time", options.time or stored.time, stored):
        return build_time_decoder(stored)
    try:
        return build_time_decoder(propose_schema([decode_as_text(sample)], options, ALL_RECORDS_EMPTY))
    except InputError:  # schema inference reports it, if it also applies to the first records
        return None
