"""Event times and UTC offsets, from the timestamps or from a time zone."""

from datetime import UTC, datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from streamkm_connectors.iterables import batch_of

from streamkm.errors import UsageError
from streamkm.schema.inference import infer_routing_schema
from streamkm.schema.inference_buffer import SchemaInferenceBuffer
from streamkm.schema.input_adapter import InputAdapter
from streamkm.schema.options import SchemaOptions
from streamkm.schema.resume import resume_schema
from streamkm.schema.sample import decode_as_text
from streamkm.schema.schema import Schema
from streamkm.schema.timezones import NAIVE, localize_time, localize_times

BERLIN = "Europe/Berlin"
NOON = datetime(2026, 7, 1, 12, tzinfo=UTC).timestamp()
#: One time on each side of a transition.
AWARE_TIMES = [datetime(2026, 3, day, 8, tzinfo=ZoneInfo(BERLIN)) for day in (28, 29)]


def decode(values, time_format="iso", zone=None):
    schema = Schema(["x"], [], time="t", time_format=time_format, timezone=zone)
    block = schema.build_block(batch_of([{"x": 1, "t": value} for value in values]), 0)
    assert not block.errors
    return block.records


def to_lists(records):
    return records.times.tolist(), records.utc_offsets.tolist()


@pytest.mark.parametrize(
    ("values", "offsets"),
    [
        (["2026-07-01T14:00:00+02:00"] * 2, [7200, 7200]),
        (["2026-07-01T14:00:00+02", "2026-07-01T06:30:00.0-0530", "2026-07-01T12:00Z"], [7200, -19_800, 0]),
        (["2026-07-01T12:00:00", "2026-07-01T14:00:00+02:00"], [0, 7200]),
        (["2026-07-01T14:00:00+02:00", "2026-07-01T12:00:00"], [7200, 0]),
        (["2026-07-01T12:00:00Z", "2026-07-01T12:00:00+00:00"], []),
        (["2026-07-01T12:00:00"], []),
    ],
)
def test_offsets_come_from_the_timestamps(values, offsets):
    assert to_lists(decode(values)) == ([NOON] * len(values), offsets)


@pytest.mark.parametrize("zone", [None, BERLIN])
def test_missing_time_has_no_offset(zone):
    assert decode([None, "2026-07-01T14:00:00+02:00"], zone=zone).utc_offsets.tolist() == [0, 7200]


def test_offset_is_read_in_a_date_format():
    assert to_lists(decode(["01/Jul/2026:05:00:00 -0700"], "%d/%b/%Y")) == ([NOON], [-25_200])


@pytest.mark.parametrize(
    ("value", "time_format"),
    [
        ("2026-07-01T14:00:00", "iso"),
        ("2026-07-01T12:00:00Z", "iso"),
        ("2026-07-01 12:00:00 UTC", "iso"),
        ("2026-07-01T21:00:00+09:00", "iso"),
        ("01.07.2026 14:00", "%d.%m.%Y"),
        ("Wed, 01 Jul 2026 12:00:00 GMT", "%a, %d %b %Y"),
        ("2026-07-01T12:00:00Z", "%Y-%m-%dT%H:%M:%SZ"),
        ("20260701140000", "%Y%m%d%H%M%S"),
        (46_204 + 14 / 24, "spreadsheet"),
        (NOON * 1000, "epoch"),
    ],
)
def test_zone_moves_only_naive_times(value, time_format):
    np.testing.assert_allclose(to_lists(decode([value], time_format, BERLIN)), ([NOON], [7200]), rtol=0, atol=1e-3)


def test_date_is_localized_together_with_its_time_of_day():
    schema = Schema(["x"], [], time="date", time_of_day="clock", time_format="iso", timezone=BERLIN)
    records = schema.build_block(batch_of([{"x": 1, "date": "2026-03-29", "clock": "08:00"}]), 0).records
    assert to_lists(records) == ([AWARE_TIMES[1].timestamp()], [7200])


@pytest.mark.parametrize(
    ("local", "expected"),
    [("2026-10-25T02:30:00", "2026-10-25T02:30:00+02:00"), ("2026-03-29T02:30:00", "2026-03-29T03:30:00+02:00")],
    ids=["repeated", "skipped"],
)
def test_transition_hour_uses_the_earlier_offset(local, expected):
    assert to_lists(decode([local], zone=BERLIN)) == to_lists(decode([expected]))


@pytest.mark.parametrize("name", [BERLIN, "Australia/Lord_Howe", "America/Santiago", "Pacific/Apia"])
@pytest.mark.parametrize("utc_offset", [0.0, NAIVE])
def test_array_conversion_equals_scalar_conversion(name, utc_offset):
    year_start = datetime(2011, 1, 1, tzinfo=UTC).timestamp()
    half_hours = year_start + 1800.0 * np.arange(366 * 48)
    times = np.concatenate([half_hours, half_hours - 0.5, [np.nan, -1e15, 1e15, 4.2e9]])
    expected = [localize_time(time, utc_offset, ZoneInfo(name)) for time in times.tolist()]
    np.testing.assert_array_equal(np.transpose(localize_times(times, utc_offset, ZoneInfo(name))), expected)


COLUMN_BUILDERS = {
    "pandas": pd.Series,
    "objects": lambda values: pd.Series(values, dtype=object),
    "polars": pl.Series,
    "arrow": pa.array,
}


@pytest.mark.parametrize("library", COLUMN_BUILDERS)
@pytest.mark.parametrize("is_argument", [False, True], ids=["field", "argument"])
@pytest.mark.parametrize(
    ("is_naive", "zone", "offsets"),
    [(False, None, [3600, 7200]), (False, "Asia/Tokyo", [32_400] * 2), (True, BERLIN, [3600, 7200])],
)
def test_datetime_columns(library, is_argument, is_naive, zone, offsets):
    column = COLUMN_BUILDERS[library]([time.replace(tzinfo=None) if is_naive else time for time in AWARE_TIMES])
    frame = {"polars": pl.DataFrame, "arrow": pa.table}.get(library, pd.DataFrame)({"x": [1.0, 2.0], "t": column})
    adapter = InputAdapter(["x"], 0, "t", timezone=zone)
    records = adapter.decode_many(np.ones((2, 1)), column) if is_argument else adapter.decode_many(frame)
    assert to_lists(records) == ([time.timestamp() for time in AWARE_TIMES], offsets)


@pytest.mark.parametrize(("zone", "offsets"), [("+05:30", [19_800]), ("UTC", []), ("Unknown/Zone", [])])
def test_zone_of_an_arrow_column(zone, offsets):
    column = pa.array([int(NOON)]).cast(pa.timestamp("s", zone))
    times, utc_offsets, _ = Schema(["x"], [], time="t").decoder.decode_times({"t": column})
    assert (times.tolist(), utc_offsets.tolist()) == ([NOON], offsets)


def test_equal_datetimes_are_packed_with_their_own_offsets():
    adapter = InputAdapter(["x"], 0, "t")
    times = [datetime.fromtimestamp(NOON, timezone(timedelta(hours=hours))) for hours in (1, 2)]
    assert [adapter.pack_record({"x": 1.0, "t": time}, {})[1:3] for time in times] == [(NOON, 3600), (NOON, 7200)]


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("europe/berln", "did you mean 'Europe/Berlin'"),
        ("", "IANA name"),
        ("+02:00", "IANA name"),
        ("Europe", "unknown"),
    ],
)
@pytest.mark.parametrize("build", [SchemaOptions, lambda timezone: InputAdapter(["x"], 0, timezone=timezone)])
def test_unknown_zone_is_refused(build, name, hint):
    with pytest.raises(UsageError, match=hint):
        build(timezone=name)


def build_batch(record_count):
    return batch_of([{"x": index * 37 % 11, "t": "2026-07-01T14:00:00"} for index in range(record_count)])


def test_routing_uses_the_zone():
    schema = infer_routing_schema(decode_as_text(build_batch(1)), SchemaOptions(time="t", timezone=BERLIN))
    assert schema.decode_routing_fields(build_batch(1))[1].tolist() == [NOON]


RESUME_CASES = [(None, BERLIN), ("Asia/Tokyo", "Asia/Tokyo")]


@pytest.mark.parametrize(("option", "expected"), RESUME_CASES)
def test_zone_of_a_resumed_schema(option, expected):
    schema = Schema(["x"], [], time="t", time_format="iso", timezone=BERLIN)
    assert resume_schema(schema, build_batch(1), SchemaOptions(timezone=option)).timezone == expected


@pytest.mark.parametrize(("option", "expected"), RESUME_CASES)
def test_zone_of_a_resumed_provisional_schema(option, expected):
    def create_buffer(zone, schema):
        options = SchemaOptions(time="t", timezone=zone)
        return SchemaInferenceBuffer(options, sample, schema, lambda schema, batch: schema.build_block(batch, 0))

    sample = []
    buffer = create_buffer(option, create_buffer(BERLIN, None).add(build_batch(32))[0].schema)
    blocks = buffer.add(build_batch(1)) + buffer.add(build_batch(31))
    assert [block.schema.timezone for block in blocks] == [expected] * 2
