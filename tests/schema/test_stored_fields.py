"""Snapshots hold no values of fields other than the features, id, key and time."""

import copy
import logging
from datetime import UTC, datetime

import numpy as np
import pytest
from streamkm_connectors.iterables import batch_of
from streamkm_connectors.protocols import Source

import streamkm
from streamkm.checkpoint.jobs import decode_job, encode_job
from streamkm.pipeline.job import Job
from streamkm.pipeline.reader import Reader
from streamkm.schema.options import SchemaOptions
from streamkm.schema.sample import decode_as_text

CARD_PREFIX = "41112222"
MARKER = "private-marker"


def build_payments(record_count=700):
    rng = np.random.default_rng(0)
    return [
        {
            "id": f"p{index}",
            "time": datetime.fromtimestamp(1_772_409_600 + 60 * index, UTC).isoformat(),
            "user": f"u{rng.integers(50)}",
            "card": int(f"{CARD_PREFIX}{rng.integers(10**7, 10**8)}"),
            "name": f"{MARKER}-{index}",
            "row": index,
            "xyz": int(rng.integers(10**5, 10**6)),
            "amount": round(rng.normal(50, 10), 2),
            "fee": round(rng.normal(5, 1), 2) if index >= 70 else None,
            "channel": f"c{index % 12}",
        }
        | ({"tip": round(rng.normal(2, 1), 2)} if index >= 300 else {})
        for index in range(record_count)
    ]


class ListSource(Source):
    def __init__(self, records):
        self.records = list(records)

    def read(self, limit):
        records, self.records = self.records[:limit], self.records[limit:]
        return batch_of(records) if records else None

    def position(self):
        return {}


def read_into(job, records, **options):
    """Read `records` without flushing, as a live run does before a snapshot. Returns the blocks."""
    source = ListSource(records)
    reader = Reader(source, SchemaOptions(salt=job.salt, **options), job.schema, 0, job.inference_sample)
    blocks = []
    while source.records:
        blocks += reader.read(np.inf)
    job.schema = blocks[-1].schema if blocks else job.schema
    return blocks


@pytest.fixture
def job():
    return Job()


def get_last_snapshot(directory):
    return max(directory.glob("snapshot-*.skm")).read_bytes()


@pytest.mark.parametrize("record_count", [32, 100, 511])
def test_processed_records_are_stored_without_unused_fields(job, record_count):
    read_into(job, build_payments(record_count))
    snapshot = encode_job(job)
    assert b"p17" in snapshot
    assert MARKER.encode() not in snapshot
    assert CARD_PREFIX.encode() not in snapshot


def test_pending_records_are_restored_whole(job):
    records = build_payments(40)
    read_into(job, records[:10])
    block = read_into(decode_job(encode_job(job)), records[10:])[0]
    assert block.batch.get_records(block.rows) == records[:10]


def test_unredacted_snapshot_is_redacted_on_resume(job):
    records = build_payments(64)
    read_into(job, records)
    job.inference_sample[:] = [decode_as_text(batch_of(records))]
    assert MARKER.encode() in encode_job(job)
    read_into(job, [])
    assert MARKER.encode() not in encode_job(job)


@pytest.mark.parametrize("options", [{}, {"key": "user"}])
@pytest.mark.parametrize("restarts", [[10], [32], [63], [100], [255], [320], [510], [40, 127, 400, 509]], ids=str)
def test_restart_infers_the_same_schema(job, options, restarts):
    records = build_payments()
    expected = read_into(copy.deepcopy(job), records, **options)[-1].schema
    assert expected.numeric == ["amount", "fee", "tip"]
    for start, stop in zip([0, *restarts], [*restarts, len(records)], strict=True):
        read_into(job, records[start:stop], **options)
        assert job.schema is None or not {"card", "row", "xyz"} & set(job.schema.features)
        job = decode_job(encode_job(job))
    assert job.schema.decodes_like(expected)
    assert job.schema.omitted == expected.omitted


def test_restart_during_inference_keeps_explicit_features(job):
    records = build_payments()
    read_into(job, records[:100], features=["amount"])
    assert read_into(decode_job(encode_job(job)), records[100:])[-1].schema.features == ["amount"]


def test_later_exclusion_purges_pending_records(job):
    records = build_payments(40)
    read_into(job, records[:10])
    read_into(job, records[10:20], exclude=["name", "card"], key="card")
    assert MARKER.encode() not in encode_job(job)
    assert CARD_PREFIX.encode() not in encode_job(job)


def test_pending_key_is_pseudonymized_once(job):
    records = build_payments(32)
    options = {"exclude": ["card"], "key": "card"}
    expected = read_into(copy.deepcopy(job), records, **options)[0].records.keys.to_pylist()
    read_into(job, records[:10], **options)
    blocks = read_into(job, records[10:], **options)
    assert [key for block in blocks for key in block.records.keys.to_pylist()] == expected


@pytest.mark.parametrize("new_count", [0, 5])
@pytest.mark.parametrize("stored_count", [100, 600])
def test_later_exclusion_purges_a_feature(tmp_path, stored_count, new_count):
    records = [
        {"amount": record["amount"], "pin": MARKER if index % 3 == 0 else str(record["amount"] + 7)}
        for index, record in enumerate(build_payments())
    ]
    assert streamkm.run(records[:stored_count], state=tmp_path).features == ("amount", "pin")
    assert MARKER.encode() in get_last_snapshot(tmp_path)
    streamkm.run(records[stored_count:][:new_count], state=tmp_path, exclude=["pin"])
    assert MARKER.encode() not in get_last_snapshot(tmp_path)
    assert streamkm.run(records, state=tmp_path).features == ("amount",)


@pytest.mark.parametrize("stored_count", [100, 600])
def test_exclusions_accumulate(job, stored_count):
    records = build_payments()
    read_into(job, records[:stored_count], exclude=["name"])
    read_into(job, records[stored_count:][:5], exclude=["card"])
    block = read_into(job, records)[-1]
    assert {"name", "card"}.isdisjoint(block.batch.get_records(block.rows)[0])


def test_log_quotes_no_value_of_an_unused_field(job, caplog):
    records = build_payments()
    for record in records[::3]:
        record["xyz"] = MARKER
        record["pin"] = MARKER
    with caplog.at_level(logging.DEBUG, "streamkm"):
        schema = read_into(job, records)[-1].schema
    assert "name (text)" in caplog.text
    for text in caplog.text, repr(schema):
        assert MARKER not in text
        assert CARD_PREFIX not in text


def build_nested(record_count):
    return [
        {"id": record["id"], "payer": {"amount": record["amount"], "card": record["card"], "xyz": record["xyz"]}}
        for record in build_payments(record_count)
    ]


@pytest.mark.parametrize("stored_count", [0, 100, 600])
@pytest.mark.parametrize(
    ("features", "exclude", "expected"),
    [
        (["payer"], ["payer.card"], ["payer.amount", "payer.xyz"]),
        (["payer.amount"], ["payer.card"], ["payer.amount"]),
        (["payer.amount", "payer.card"], ["payer.card"], ["payer.amount"]),
        (["payer.amount"], ["payer"], ["payer.amount"]),
    ],
)
def test_exclude_combines_with_features(job, stored_count, features, exclude, expected):
    records = build_nested(700)
    read_into(job, records[:stored_count], features=["payer.amount"])
    block = read_into(job, records[stored_count:], features=features, exclude=exclude)[-1]
    assert block.schema.features == expected
    assert not np.isnan(block.records.raw).any()
    assert CARD_PREFIX not in str(block.batch.get_records(block.rows))


def test_requesting_a_parent_does_not_end_an_exclusion(job):
    records = build_nested(700)
    read_into(job, records[:600], features=["payer"], exclude=["payer.card"])
    assert read_into(job, records[600:], features=["payer"])[-1].schema.features == ["payer.amount", "payer.xyz"]
