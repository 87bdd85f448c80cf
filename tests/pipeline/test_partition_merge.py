"""The order in which `PartitionMerger` returns messages, however they are fetched."""

import json
import math

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from streamkm_connectors.formats.json_lines import JsonDecoder
from streamkm_connectors.kafka.client import PartitionBatch
from streamkm_connectors.kafka.merge import LOOKAHEAD_MESSAGES, PartitionMerger
from streamkm_connectors.kafka.messages import MessageDecoder
from streamkm_connectors.kafka.registry import SchemaRegistryClient

from streamkm.pipeline.event_time import build_time_decoder
from streamkm.schema.schema import Schema

SCHEMA = Schema(["amount"], [], time="time", time_format="epoch")
YEAR_SECONDS = 365 * 86_400


def encode_record(time, amount=1):
    return json.dumps({"time": time, "amount": amount}).encode()


def build_batch(partition_batches):
    payloads = pa.array([payload for each in partition_batches for payload in each.values], pa.binary())
    names = pa.array([f"t:{each.partition[1]}" for each in partition_batches for _ in each.values])
    offsets = np.concatenate([each.offsets for each in partition_batches])
    return MessageDecoder(SchemaRegistryClient(None)).build_batch(payloads, names, offsets)


def merge_messages(payloads_by_partition, seed=0, max_size=100):
    """Yield the merged batches, fetching and popping up to `max_size` messages at random."""
    rng = np.random.default_rng(seed)
    merger = PartitionMerger("", get_key=lambda message: message)
    merger.set_time_resolver(lambda _: build_time_decoder(SCHEMA))
    positions = dict.fromkeys(range(len(payloads_by_partition)), 0)

    def get_lagging():
        return {("t", index) for index, offset in positions.items() if offset < len(payloads_by_partition[index])}

    def fetch(index):
        start = positions[index]
        payloads = payloads_by_partition[index][start : start + rng.integers(1, max_size + 1)]
        positions[index] += len(payloads)
        offsets = np.arange(start, positions[index])
        return PartitionBatch(("t", index), offsets, payloads, [b"t:%d:%d" % (index, offset) for offset in offsets])

    while get_lagging() or merger:
        if fetched := [fetch(index) for _, index in sorted(get_lagging()) if rng.random() < 0.5]:
            merger.add(build_batch(fetched), fetched)
        if batch := merger.pop(int(rng.integers(1, max_size + 1)), get_lagging()):
            yield batch


def get_positions(batches):
    return [position for batch in batches for position in batch.get_positions(np.arange(len(batch))).to_pylist()]


def get_times(batches):
    return [record["time"] for batch in batches for record in batch.get_records(np.arange(len(batch)))]


def merge_reference(times_by_partition):
    """Return the positions in merged order, by taking the earliest head one message at a time."""

    def get_head_time(index):
        time, *following = times_by_partition[index][offsets[index] :][: LOOKAHEAD_MESSAGES + 1]
        is_earlier = [other < time for other in following if None not in (time, other)]
        is_ahead = any(is_earlier) and 2 * sum(is_earlier) >= len(is_earlier)
        return -math.inf if time is None or is_ahead else time

    offsets = [0] * len(times_by_partition)
    positions = []
    while remaining := [index for index, times in enumerate(times_by_partition) if offsets[index] < len(times)]:
        index = min(remaining, key=get_head_time)
        positions.append(f"t:{index}:{offsets[index]}")
        offsets[index] += 1
    return positions


@given(
    lengths=st.lists(st.integers(0, 200), min_size=1, max_size=4),
    jitter=st.sampled_from([0, 5, 500]),
    invalid_share=st.sampled_from([0, 0.05, 0.5]),
    max_size=st.sampled_from([5, 40, 1000]),
    seed=st.integers(0, 99),
)
def test_order_matches_reference_for_any_fetch_sizes(lengths, jitter, invalid_share, max_size, seed):
    rng = np.random.default_rng(seed)
    times_by_partition = [
        [
            rng.choice([None, 0, YEAR_SECONDS]) if rng.random() < invalid_share else time
            for time in (np.sort(rng.integers(1000, 1200, length)) + rng.integers(jitter + 1, size=length)).tolist()
        ]
        for length in lengths
    ]
    payloads = [list(map(encode_record, times)) for times in times_by_partition]
    assert get_positions(merge_messages(payloads, seed, max_size)) == merge_reference(times_by_partition)


@pytest.mark.parametrize("wrong_time", [YEAR_SECONDS, 0, None, "soon"])
@pytest.mark.parametrize("wrong_offsets", [[0], [99], range(100, 110), range(0, 280, 5)])
def test_wrong_times_do_not_reorder_other_messages(wrong_time, wrong_offsets):
    even_times, odd_times = list(range(1000, 1600, 2)), list(range(1001, 1600, 2))
    for offset in wrong_offsets:
        even_times[offset] = wrong_time
    times = get_times(merge_messages([list(map(encode_record, times)) for times in (even_times, odd_times)]))
    assert [time for time in times if time != wrong_time] == sorted({*even_times, *odd_times} - {wrong_time})


def test_live_poll_is_merged_in_offset_order_within_each_partition():
    merger = PartitionMerger("", get_key=lambda message: message)
    merger.set_time_resolver(lambda _: build_time_decoder(SCHEMA))
    times_by_partition = [[3, 5, None, 4, 9], [1, 3, YEAR_SECONDS, 7, 8]]
    runs = [(1, range(3)), (0, range(3)), (1, range(3, 5)), (0, range(3, 5))]
    fetched = [
        PartitionBatch(
            ("t", index), np.array(run), [encode_record(times_by_partition[index][row]) for row in run], list(run)
        )
        for index, run in runs
    ]
    for _ in range(2):  # the first poll also resolves the event time
        merged = merger.merge_poll(build_batch(fetched), fetched)
        assert get_positions([merged]) == merge_reference(times_by_partition)


def test_message_with_several_records_is_not_split():
    payloads = [
        [b"[%s]" % b",".join(encode_record(time + step) for step in range(3)) for time in range(start, 600, 6)]
        for start in (0, 3)
    ]
    batches = list(merge_messages(payloads, max_size=7))
    assert get_times(batches) == list(range(600))
    assert {len(batch) % 3 for batch in batches} == {0}


@pytest.fixture
def mixed_batches():
    """Merged batches of partitions with tombstones, invalid messages and numbers as text."""
    payloads = [[encode_record(time, time) for time in range(start, 600, 2)] for start in (0, 1)]
    payloads[0][150:150] = [None, b"broken", b"\x00 no registry", None]
    payloads[1][200] = encode_record(401, "401")
    return list(merge_messages(payloads, max_size=200))


def test_decoded_fields_follow_their_records(mixed_batches):
    blocks = [SCHEMA.build_block(batch, None) for batch in mixed_batches]
    assert np.concatenate([block.records.raw[:, 0] for block in blocks]).tolist() == list(range(600))


def test_errors_follow_their_records(mixed_batches):
    rejects = {
        batch.get_raw_text(row): reason
        for batch in mixed_batches
        for row, reason in SCHEMA.build_block(batch, None).errors.items()
    }
    assert rejects.keys() == {"broken", "\x00 no registry"}
    assert "not valid JSON" in rejects["broken"]
    assert "--schema-registry" in rejects["\x00 no registry"]


def test_message_keys_follow_their_records(mixed_batches):
    keys = [key.decode() for batch in mixed_batches for key in batch.get_message_keys(np.arange(len(batch)))]
    assert keys == get_positions(mixed_batches)


def test_merged_records_are_not_parsed_again(mixed_batches, monkeypatch):
    monkeypatch.setattr(JsonDecoder, "decode", lambda *_: pytest.fail("a merged batch was parsed again"))
    assert sum(len(SCHEMA.build_block(batch, None).rows) for batch in mixed_batches) == 600
