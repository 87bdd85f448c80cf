"""Dicts, data frames and source batches of the same records decode identically."""

import contextlib
import math
from collections import OrderedDict

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from streamkm_connectors.iterables import batch_of

from streamkm.errors import InputError
from streamkm.schema.features import Features
from streamkm.schema.input_adapter import InputAdapter
from streamkm.schema.keys import normalize_key
from streamkm.schema.options import SchemaOptions, redact_batch
from streamkm.schema.schema import Schema
from streamkm.schema.vector_fields import get_coordinate_names

NUMBERS = st.floats(-1e6, 1e6).map(lambda value: round(value, 4) + 0.0)
FORMATTED_NUMBERS = st.sampled_from(["$1,234.50", "12%", "(3.5)", "7", "NA", "", "Infinity", "true", "-200"])
CATEGORIES = st.sampled_from(["web", " WEB", "Z\u00fcrich", "7.0", "7", "True", ""])
KEYS = st.sampled_from(["c1", " c1", "C1", "7.0", "", 'a,"b"'])
ISO_TIMES = st.sampled_from(["2026-03-02T10:00:00", "2026-03-02 11:30:00+01:00", "2026-03-03"])


def vectors(length):
    return st.lists(st.integers(1, 9).map(float), min_size=length, max_size=length)


@st.composite
def record_lists(draw, field_strategies):
    """Draw records in which each field has one of its strategies. Every field but the first may be null."""
    values = {name: draw(st.sampled_from(strategies)) for name, strategies in field_strategies.items()}
    first, *others = values
    record = st.fixed_dictionaries({first: values[first]} | {name: st.none() | values[name] for name in others})
    return draw(st.lists(record, min_size=1, max_size=6))


def to_rows(records):
    """Return one comparable tuple for each of `records`. An absent key or time equals a null one."""
    count = len(records)
    times = records.times if len(records.times) else np.full(count, np.nan)
    keys = [None] * count if records.keys is None else list(map(normalize_key, records.keys.to_pylist()))
    long_vectors = records.vectors.get("embedding", np.full((count, 20), np.nan))
    offsets = records.utc_offsets if len(records.utc_offsets) else np.zeros(count)
    return list(zip(records.raw.tolist(), times.tolist(), offsets.tolist(), keys, long_vectors.tolist(), strict=True))


def assert_equal_rows(actual, expected):
    np.testing.assert_equal(actual, expected)


def decode_python_forms(inputs, records):
    """Return the rows that each Python form of `records` gives. An `OrderedDict` takes no fast path."""
    return {
        "dict": [row for record in records for row in to_rows(inputs.decode_one(record))],
        "mapping": [row for record in records for row in to_rows(inputs.decode_one(OrderedDict(record)))],
        "pandas": to_rows(inputs.decode_many(pd.DataFrame(records))),
        "polars": to_rows(inputs.decode_many(pl.DataFrame(records))),
    }


SCALAR_FIELDS = {
    "amount": [NUMBERS, st.integers(-300, 300)],
    "FEE": [NUMBERS, FORMATTED_NUMBERS, st.booleans()],
    "user": [st.fixed_dictionaries({"age": st.none() | st.integers(0, 99)})],
    "size": [st.sampled_from(["3.9 K", "2 M", "15"]), st.integers(0, 99)],
    "channel": [CATEGORIES, st.integers(0, 3), st.booleans()],
    "card": [KEYS, st.integers(0, 10**9)],
    "shop": [KEYS, st.integers(0, 9), st.booleans()],
    "at": [ISO_TIMES],
    "note": [st.text("abc", max_size=3)],
}
VECTOR_FIELDS = {"position": [vectors(2)], "embedding": [vectors(20)]}
NUMERIC = ["amount", "fee", "user.age"]
SCHEMA_OPTIONS = {
    "scalars": {"numeric": NUMERIC},
    "pseudonyms": {"numeric": NUMERIC, "excluded": ["card"], "key_salt": b"salt"},
    "composite": {"numeric": NUMERIC, "key_fields": ["card", "shop"], "excluded": ["shop"], "key_salt": b"salt"},
    "timezone": {"numeric": NUMERIC, "timezone": "America/New_York"},
    "units": {"numeric": [*NUMERIC, "size"], "units": {"size": "K"}},
    "sentinels": {"numeric": NUMERIC, "missing_tokens": ["7000000", "true"]},
    "vectors": {
        "numeric": [*NUMERIC, *get_coordinate_names("position", 2), "embedding"],
        "vector_lengths": {"position": 2, "embedding": 20},
        "cosine": True,
    },
}


def build_schema(name):
    key = ",".join(SCHEMA_OPTIONS[name].get("key_fields", ["card"]))
    return Schema(categorical=["channel"], key=key, time="at", time_format="iso", **SCHEMA_OPTIONS[name])


@pytest.mark.parametrize("name", SCHEMA_OPTIONS)
@given(records=record_lists(SCALAR_FIELDS | VECTOR_FIELDS))
def test_python_forms_decode_like_a_source_batch(name, records):
    schema = build_schema(name)
    block = schema.build_block(redact_batch(batch_of(records), SchemaOptions(), schema), 0)
    assert not block.errors
    for actual in decode_python_forms(InputAdapter.from_schema(schema), records).values():
        assert_equal_rows(actual, to_rows(block.records))


EXACT_FIELDS = {
    "amount": [NUMBERS, st.integers(-300, 300)],
    "fee": [NUMBERS, st.booleans()],
    "channel": SCALAR_FIELDS["channel"],
    "card": SCALAR_FIELDS["card"],
    "at": [ISO_TIMES],
}


@pytest.mark.parametrize("has_vectors", [False, True])
@given(data=st.data())
def test_exact_decoding_matches_a_source_batch(has_vectors, data):
    records = data.draw(record_lists(EXACT_FIELDS | (VECTOR_FIELDS if has_vectors else {})))
    numeric = ["amount", "fee", *([*get_coordinate_names("position", 2), "embedding"] if has_vectors else [])]
    lengths = {"position": 2, "embedding": 20} if has_vectors else {}
    schema = Schema(numeric, ["channel"], key="card", time="at", time_format="iso", vector_lengths=lengths)
    inputs = InputAdapter(schema.features, 1, "at", "card")
    inputs.vector_lengths = {"embedding": 20} if has_vectors else {}
    for actual in decode_python_forms(inputs, records).values():
        assert_equal_rows(actual, to_rows(schema.build_block(batch_of(records), 0).records))


ANY_VALUE = st.one_of(
    *(st.none(), st.floats(), st.integers(), st.booleans(), FORMATTED_NUMBERS, CATEGORIES, ISO_TIMES),
    st.sampled_from([10**400, "1,234", "1.234", "1e400", "x", [1.0], {}, {"age": 3}, np.float32(2.5), pd.NA]),
)


def decode_or_raise(inputs, record):
    try:
        records = inputs.decode_one(record)
    except InputError as error:
        return str(error)
    return to_rows(records), records.category_names


@pytest.mark.parametrize(
    "build_inputs",
    [
        lambda: InputAdapter(["amount", "fee"], 0),
        lambda: InputAdapter(["channel", "amount", "fee"], 1, "at", "card"),
        lambda: InputAdapter(["amount", "fee"], 0, "at", ["card", "channel"], timezone="Asia/Tokyo"),
        lambda: InputAdapter.from_schema(build_schema("scalars")),
        lambda: InputAdapter.from_schema(build_schema("pseudonyms")),
    ],
    ids=["plain", "roles", "composite", "schema", "pseudonyms"],
)
@settings(max_examples=150)
@given(
    changes=st.dictionaries(
        st.sampled_from(["amount", "fee", "FEE", "user", "channel", "card", "at"]), ANY_VALUE, max_size=2
    )
)
def test_record_fast_path_equals_the_decoder(build_inputs, changes):
    record = {"amount": 1.5, "fee": 2} | changes
    inputs = build_inputs()
    with contextlib.suppress(InputError):
        decoded = inputs.decode_one(OrderedDict(record))
        if packed := inputs.pack_record(record, {}):
            row = np.frombuffer(packed[0]).tolist(), packed[1], packed[2], normalize_key(packed[3].decode())
            assert_equal_rows(row, to_rows(decoded)[0][:4])
    np.testing.assert_equal(
        decode_or_raise(build_inputs(), record), decode_or_raise(build_inputs(), OrderedDict(record))
    )


@given(st.lists(st.tuples(NUMBERS, NUMBERS | st.just(math.nan)), min_size=1, max_size=6))
def test_numeric_fast_paths_equal_the_decoder(rows):
    features = Features("ab")
    records = [dict(zip("ab", row, strict=True)) for row in rows]
    expected = InputAdapter("ab", 0).decode_many(pd.DataFrame(records, columns=list("ba"), dtype=object)).raw
    for table in np.array(rows), pd.DataFrame(records), pl.DataFrame(records), pl.DataFrame(records)["b", "a"]:
        np.testing.assert_array_equal(features.read(table)[0], expected)
        np.testing.assert_array_equal(InputAdapter("ab", 0).decode_many(table).raw, expected)
    for pack in features.pack, features.try_pack:
        np.testing.assert_array_equal([np.frombuffer(pack(record)) for record in records], expected)


def test_row_normalization_is_independent_of_batch_size():
    names = [f"x{index}" for index in range(40)]
    records = [dict(zip(names, row, strict=True)) for row in np.random.default_rng(0).normal(size=(20, 40)).tolist()]
    records[3]["x7"] = None
    schema = Schema(names, [], cosine=True, clustering=True)
    matrix = schema.build_block(batch_of(records), 0).records.raw
    np.testing.assert_allclose(np.nansum(matrix**2, axis=1), 1)
    np.testing.assert_array_equal([schema.build_block(batch_of([each]), 0).records.raw[0] for each in records], matrix)


def test_scoring_does_not_register_a_vector():
    inputs = InputAdapter(["embedding"], 0)
    inputs.decode_one({"embedding": [1.0] * 20})
    assert not inputs.vector_lengths


def test_invalid_frame_row_is_named():
    with pytest.raises(InputError, match="row 1 is invalid: 'amount' is 'x', which is not a number"):
        InputAdapter.from_schema(build_schema("scalars")).decode_many(pd.DataFrame({"amount": [1, "x"]}))
