"""Event time in a run: records that are out of order, stretches of rejects, and the time zone."""

import re
from datetime import datetime, timedelta
from pathlib import Path

import pytest
from broker import find_free_port
from harness import fetch_text, format_jsonl, make_payments, read_jsonl, wait_until

from streamkm import load

RUN = "run in.jsonl --time time --incidents incidents.jsonl"
START_TIME = 1_700_000_000


def make_timed_payments(record_count=2000):
    """Return one payment a minute."""
    return [record | {"time": START_TIME + 60 * index} for index, record in enumerate(make_payments(record_count))]


def write_records(records):
    Path("in.jsonl").write_text(format_jsonl(records))


def read_gap_rows():
    return [row for row in read_jsonl("incidents.jsonl") if row["kind"] in ("silence", "rejects")]


@pytest.fixture
def out_of_order_input(run_cli):
    """Writes in.jsonl, in which three records are a day late and two are a year early."""
    records = make_timed_payments()
    for index in 900, 1000, 1100:
        records[index]["time"] -= 86_400
    for index in 1300, 1400:
        records[index]["time"] += 365 * 86_400
    write_records(records)


@pytest.mark.parametrize(("kind", "direction"), [("late", "behind"), ("early", "ahead of")])
def test_out_of_order_records_are_logged_once(run_cli, out_of_order_input, kind, direction):
    pattern = rf"{kind} records so far: [1-3], whose event time is far {direction} the watermark"
    assert len(re.findall(pattern, run_cli(RUN).err)) == 1


def test_out_of_order_records_are_not_logged_again_after_a_restart(run_cli, out_of_order_input):
    run_cli(f"{RUN} --state s")
    with open("in.jsonl", "a") as file:
        file.write(format_jsonl(make_timed_payments(2100)[2000:]))
    assert "watermark" not in run_cli(f"{RUN} --state s").err


def test_out_of_order_records_open_no_silence(run_cli, out_of_order_input):
    run_cli(RUN)
    assert read_gap_rows() == []


def test_out_of_order_records_are_counted_in_a_metric(spawn_cli, out_of_order_input):
    port = find_free_port()
    spawn_cli(f"{RUN} --follow --metrics 127.0.0.1:{port}")
    wait_until(lambda: "streamkm_records_total 2000.0" in fetch_text(port, "/metrics"))
    samples = [
        f'streamkm_out_of_order_records_total{{kind="{kind}"}} {count}'
        for kind, count in [("late", 3.0), ("early", 2.0)]
    ]
    wait_until(lambda: set(samples) <= set(fetch_text(port, "/metrics").splitlines()))


#: The batches end inside the stretch, at its last record, just after it, and at every 7th record.
@pytest.mark.parametrize("batch_size", [100_000, 1230, 1258, 1260, 1261, 7])
def test_stretch_of_rejects_is_one_incident(run_cli, batch_size):
    records = make_timed_payments(1400)
    for record in records[1200:1260]:
        record["amount"] = "oops"
    write_records(records)
    run_cli(f"{RUN} --snapshot-every {batch_size} --max-rejects 0.5")
    rows = read_gap_rows()
    assert [(row["kind"], row["state"], row["id"]) for row in rows] == [
        ("rejects", "open", "p1260"),
        ("rejects", "closed", "p1260"),
    ]
    assert rows[0]["incident_id"] == rows[1]["incident_id"]
    assert rows[0]["text"] == "only rejected records for 61 min"


def test_gap_without_rejects_is_a_silence(run_cli):
    records = make_timed_payments(1400)
    write_records(records[:1200] + records[1260:])
    run_cli(RUN)
    assert [(row["kind"], row["state"]) for row in read_gap_rows()] == [("silence", "open"), ("silence", "closed")]


def test_timezone_survives_a_restart(run_cli):
    records = [
        record | {"time": (datetime(2026, 7, 1) + timedelta(minutes=index)).isoformat()}
        for index, record in enumerate(make_payments(1500, outlier_indices=[1440]))
    ]
    write_records(records[:1000])
    run_cli(f"{RUN} --state s --timezone Europe/Oslo")
    write_records(records)
    (alert,) = [row for row in run_cli(f"{RUN} --state s").rows if row["id"] == "p1440"]
    assert alert["time"] == "2026-07-01T22:00:00Z"
    assert load("s").timezone == "Europe/Oslo"
