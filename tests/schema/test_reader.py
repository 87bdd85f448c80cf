"""The reader's count of pending records."""

import math

import pytest
from streamkm_connectors.iterables import IterableSource, batch_of
from streamkm_connectors.protocols import Source

from streamkm.pipeline.reader import Reader
from streamkm.schema.options import SchemaOptions


class BackloggedSource(Source):
    has_backlog = True
    read_count = 0

    def read(self, limit):
        record_count = min(limit, 2000)
        self.read_count += record_count
        return batch_of([{"amount": index * 37 % 11} for index in range(record_count)])

    def position(self):
        return {}


@pytest.mark.parametrize("limit", [7, 100, math.inf])
def test_every_record_read_is_returned_or_pending(limit):
    source = BackloggedSource()
    reader = Reader(source, SchemaOptions())
    returned_count = 0
    for _ in range(10):
        returned_count += sum(len(block.batch) for block in reader.read(limit))
        assert returned_count + reader.pending_count == source.read_count


def test_restored_records_are_pending():
    sample = []
    Reader(BackloggedSource(), SchemaOptions(), stored_sample=sample).read(7)
    assert Reader(IterableSource([]), SchemaOptions(), stored_sample=sample).pending_count == 7
