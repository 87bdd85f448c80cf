"""Records read = scored + rejected + skipped + pending, for any source, batch size, restart and change of fields."""

import contextlib
import itertools
import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from harness import format_jsonl, read_jsonl
from hypothesis import example, given
from hypothesis import strategies as st

import streamkm
from streamkm.cli import main
from streamkm.pipeline.accounting import RecordLossError
from streamkm.pipeline.processor import Processor
from streamkm.schema.inference_buffer import SchemaInferenceBuffer

MAX_ROW_COUNT = 700
indexes = st.integers(0, 70) | st.integers(0, MAX_ROW_COUNT)


def make_records(row_count, first_fee_index, empty_indexes, invalid_indexes):
    """Return records in which `fee` starts late, so that the fields are chosen again."""
    values = np.random.default_rng(0).normal([50, 5], [10, 1], (row_count, 2)).round(2).tolist()
    records = [
        {"id": f"r{index}", "amount": amount, "fee": fee if index >= first_fee_index else None}
        for index, (amount, fee) in enumerate(values)
    ]
    for index in empty_indexes:
        records[index] |= {"amount": None, "fee": None}
    for index in invalid_indexes:
        records[index]["amount"] = 1e300
    return records


class ListSource(streamkm.Source):
    """Returns at most `batch_size` records at a time."""

    live = False

    def __init__(self, records, batch_size):
        self.records = records
        self.batch_size = batch_size

    def resume(self, positions):
        self.offset = positions.get("list", 0)

    def read(self, limit):
        records = self.records[self.offset : self.offset + min(limit, self.batch_size)]
        self.offset += len(records)
        self.exhausted = not records
        return streamkm.batch_of(records, name="list", first=self.offset - len(records)) if records else None

    def position(self):
        return {"list": self.offset}


def run_on_list(records, batch_size, excluded, _):
    output, rejects = [], []
    source = ListSource(records, batch_size)
    streamkm.run(source, output=output.append, rejects=rejects.append, state="state", exclude=excluded)
    for name, rows in ("output.jsonl", output), ("rejects.jsonl", rejects):
        with open(name, "a") as file:
            file.write(format_jsonl(rows))


def run_on_file(records, batch_size, excluded, source):
    command, extension = source.split()
    text = format_jsonl(records) if extension == "jsonl" else pd.DataFrame(records, dtype=object).to_csv(index=False)
    Path(f"in.{extension}").write_text(text)
    arguments = f"{command} in.{extension} -k 4 --state state --output output.jsonl --rejects rejects.jsonl".split()
    main([*arguments, "--snapshot-every", str(batch_size), *(f"--exclude={name}" for name in excluded)])


@given(
    source=st.sampled_from(["python", "run csv", "run jsonl", "cluster csv"]),
    row_count=st.integers(40, MAX_ROW_COUNT),
    batch_size=st.sampled_from([7, 31, 100, 10_000]),
    first_fee_index=indexes,
    empty_indexes=st.sets(indexes, max_size=4),
    invalid_indexes=st.sets(indexes, max_size=2),
    restart_indexes=st.sets(st.integers(20, MAX_ROW_COUNT), max_size=2),
    excludes_fee_last=st.booleans(),
)
@example("run csv", 600, 10_000, 40, {3}, set(), set(), False)
def test_every_record_has_exactly_one_outcome(
    source, row_count, batch_size, first_fee_index, empty_indexes, invalid_indexes, restart_indexes, excludes_fee_last
):
    invalid_indexes = {index for index in invalid_indexes if index < row_count}
    empty_indexes = {index for index in empty_indexes if index < row_count} - invalid_indexes
    records = make_records(row_count, first_fee_index, empty_indexes, invalid_indexes)
    stops = [*sorted(index for index in restart_indexes if index < row_count - 20), row_count]
    stops = [stop for start, stop in itertools.pairwise([0, *stops]) if stop - start >= 10 or stop == row_count]
    run = run_on_list if source == "python" else run_on_file
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for stop in stops:
            run(records[:stop], batch_size, ["fee"] * (excludes_fee_last and stop == row_count), source)
        scored_ids = [row["id"] for row in read_jsonl("output.jsonl")]
        reject_count = len(read_jsonl("rejects.jsonl"))
    assert scored_ids == [f"r{index}" for index in range(row_count) if index not in empty_indexes | invalid_indexes]
    assert reject_count == len(invalid_indexes)


def test_lost_records_stop_the_run_before_the_commit(run_cli, monkeypatch):
    Path("in.jsonl").write_text(format_jsonl(make_records(600, 0, [], [])))
    command = "run in.jsonl --state state --output output.jsonl"
    with monkeypatch.context() as patch:
        patch.setattr(Processor, "process", lambda *_: [])
        with pytest.raises(RecordLossError, match="32 records were read, but 0 were scored"):
            streamkm.run(make_records(600, 0, [], []))
        run_cli(command, status=1)
    run_cli(command)
    assert len(read_jsonl("output.jsonl")) == 600


def test_records_lost_in_the_reader_stop_the_run_before_the_commit(monkeypatch, tmp_path):
    records = make_records(600, 0, [], [])
    add_batch = SchemaInferenceBuffer.add
    with monkeypatch.context() as patch:
        patch.setattr(SchemaInferenceBuffer, "add", lambda buffer, batch: add_batch(buffer, batch)[1:])
        with pytest.raises(RecordLossError, match="32 records were read, but 0 were decoded and 0 are pending"):
            streamkm.run(ListSource(records, 100), state=tmp_path)
    assert streamkm.run(ListSource(records, 100), state=tmp_path).n_records == 600


def test_batch_that_fails_to_decode_is_not_committed(tmp_path):
    records = make_records(700, 0, [], [])
    streamkm.run(ListSource(records[:600], 100), state=tmp_path)
    with pytest.raises(streamkm.InputError, match="absent"):
        streamkm.run(ListSource(records, 100), state=tmp_path, features=["absent"])
    assert streamkm.run(ListSource(records, 100), state=tmp_path).n_records == 700


def test_report_opens_after_an_alert_under_earlier_fields(run_cli):
    records = make_records(1000, first_fee_index=100, empty_indexes=[], invalid_indexes=[])
    records[40]["amount"] = records[800]["amount"] = 9999
    Path("in.jsonl").write_text(format_jsonl(records))
    assert {"r40", "r800"} <= {row["id"] for row in run_cli("run in.jsonl --state state").rows}
    run_cli("report state -o report.html")
    assert f"{json.loads(run_cli('inspect state --json').out)['alerts']} alerts" in Path("report.html").read_text()
