"""The serialized form of keys in Spark's state store. The queries that resume a released state are in test_spark.py."""

import numpy as np
import pytest

from streamkm import SnapshotError
from streamkm.anomaly.keys.table import CATEGORY_SLOT_COUNT, KeyRows, KeyTable
from streamkm.spark.key_state import FORMAT_VERSION, STORED_FIELDS, decode_keys, encode_keys

#: A key of release 0.2.0 with 2 numeric and 1 categorical features, whose stored values are consecutive numbers.
UNVERSIONED_ENTRY = bytes.fromhex(
    "0100000000000000 0200000000000000 0300000000000000 0000000000001040"
    "0000a040 0000c040 0000e040 00000041 00001041 00002041 00003041 00000000 00000000 00000000"
    "0000000000002840 0000000000002c40 0000000000003040 00009041 0000a041"
    "0000000000002a40 0000000000002e40 0000000000003140 00009841 0000a841"
    "1600000000000000 1800000000000000 0000000000003a40 0000e041 00000000"
    "1700000000000000 1900000000000000 0000000000003b40 0000e841 00000000"
)
#: The key of `build_numbered_key` in each format version. Add an entry for a new version, and never edit one.
VERSIONED_ENTRIES = {
    1: bytes.fromhex(
        "0000000000000000 0100 02000000 01000000"
        "0100000000000000 0200000000000000 0300000000000000 0000000000001040"
        "0000a040 0000c040 0000e040 00000041 00001041 00002041 00003041 00004041"
        "0000000000002a40 0000000000002e40 0000000000003140 00009841 0000a841"
        "0000000000002c40 0000000000003040 0000000000003240 0000a041 0000b041"
        "1700000000000000 1800000000000000 1900000000000000 1a00000000000000 0000000000003f40 00000442"
        "1b00000000000000 1c00000000000000 1d00000000000000 1e00000000000000 0000000000004040 00000842"
    )
}
CURRENT_ENTRY = VERSIONED_ENTRIES[FORMAT_VERSION]
TABLE_INDEX_FIELDS = {"series", "next_slot"}


def build_empty_keys(key_count, numeric_count, categorical_count):
    return KeyRows(*(array[1:] for array in KeyTable.empty(key_count + 1, numeric_count, categorical_count)[:3]))


def decode_entries(entries, numeric_count, categorical_count):
    """Decode `entries` for a model that has seen no category."""
    return decode_keys(entries, numeric_count, np.zeros((categorical_count, CATEGORY_SLOT_COUNT)))


def build_numbered_key(numeric_count=2, categorical_count=1, first_number=1):
    """Return one key whose stored values are consecutive numbers, so that any two swapped fields differ."""
    rows = build_empty_keys(1, numeric_count, categorical_count)
    number = first_number
    for array in rows:
        for column in (array[name] for name in array.dtype.names if name not in TABLE_INDEX_FIELDS):
            column.flat = np.arange(number, number + column.size)
            number += column.size
    return rows


def to_lists(rows):
    return [{name: array[name].tolist() for name in array.dtype.names} for array in rows]


@pytest.mark.parametrize("array_name", KeyRows._fields)
def test_stored_fields_match_live_dtype(array_name):
    dtype = getattr(build_empty_keys(1, 1, 1), array_name).dtype
    stored_dtype = np.dtype(STORED_FIELDS[array_name])
    live_fields = [(name, dtype[name]) for name in dtype.names if name not in TABLE_INDEX_FIELDS]
    assert live_fields == [(name, stored_dtype[name]) for name in stored_dtype.names], (
        "a live dtype has changed: declare the new layout under a new FORMAT_VERSION, and migrate the previous one"
    )


def test_encoding_matches_recorded_entry_of_current_version():
    assert encode_keys(build_numbered_key()) == [CURRENT_ENTRY]


@pytest.mark.parametrize("version", VERSIONED_ENTRIES)
def test_versioned_entry_decodes(version):
    assert to_lists(decode_entries([VERSIONED_ENTRIES[version]], 2, 1)) == to_lists(build_numbered_key())


def test_unversioned_entry_keeps_its_values():
    keys, moments, seen = (array[0] for array in decode_entries([UNVERSIONED_ENTRY], 2, 1))
    assert keys[["hash", "last_record", "count", "last_time", "last_gap"]].tolist() == (1, 2, 3, 4, 5)
    assert keys[["mean_gap", "regular_share", "evidence", "recent_count"]].tolist() == pytest.approx(
        (np.expm1(6), 8, 9, 10)
    )
    assert moments.tolist() == [(12, 14, 16, 18, 20), (13, 15, 17, 19, 21)]
    assert seen[["usual", "lead"]].tolist() == [(26, 28), (27, 29)]
    assert seen["bits"][-1].tolist() == [[23, 0], [25, 0]]


def test_unversioned_entry_maps_its_category_bits_to_slots():
    """The entry's two spans have the bits 1, 2 and 4, and 3 and 4. A category's bit was its code modulo 64."""
    codes = np.zeros((1, CATEGORY_SLOT_COUNT))
    codes[0, [0, 5, 65]] = 64 + 1, 3, 128 + 4
    bits = decode_keys([UNVERSIONED_ENTRY], 2, codes).seen["bits"][0, 0]
    assert bits.tolist() == [[1 << 0, 1 << 1], [1 << 5, 1 << 1]]


def test_mixed_versions_decode_in_order():
    entries = [*encode_keys(build_numbered_key(first_number=101)), UNVERSIONED_ENTRY]
    rows = decode_entries([*entries, *encode_keys(build_numbered_key(first_number=201))], 2, 1)
    assert rows.keys["hash"].tolist() == [101, 1, 201]
    assert rows.seen["lead"].tolist() == [[133, 134], [28, 29], [233, 234]]


@pytest.mark.parametrize("feature_counts", [(0, 1), (1, 0), (40, 3)])
def test_round_trip_preserves_every_field(feature_counts):
    rows = build_numbered_key(*feature_counts)
    assert to_lists(decode_entries(encode_keys(rows), *feature_counts)) == to_lists(rows)


def test_round_trip_of_no_keys_is_empty():
    assert list(map(len, decode_entries(encode_keys(build_empty_keys(0, 2, 1)), 2, 1))) == [0, 0, 0]


def test_unknown_version_raises():
    entry = CURRENT_ENTRY[:8] + (FORMAT_VERSION + 1).to_bytes(2, "little") + CURRENT_ENTRY[10:]
    with pytest.raises(SnapshotError, match=f"has format {FORMAT_VERSION + 1}.*upgrade streamkm"):
        decode_entries([entry], 2, 1)


@pytest.mark.parametrize("entry", [CURRENT_ENTRY, UNVERSIONED_ENTRY], ids=["versioned", "unversioned"])
@pytest.mark.parametrize("length", [0, 9, 100, 400])
def test_wrong_length_raises(entry, length):
    with pytest.raises(SnapshotError, match=rf"has {length} bytes, expected \d+ for 2 numeric and 1 categorical"):
        decode_entries([entry, (entry * 3)[:length]], 2, 1)


def test_other_feature_counts_of_equal_length_raise():
    entries = encode_keys(build_numbered_key(12, 0))
    assert len(entries[0]) == len(encode_keys(build_numbered_key(1, 8))[0])
    with pytest.raises(SnapshotError, match="has 12 numeric and 0 categorical features, but its shard has 1 numeric"):
        decode_entries(entries, 1, 8)
