"""Sources that are still being written: standard input, followed files, and files that grow between runs."""

import subprocess
from pathlib import Path

import pytest
from harness import format_csv, format_jsonl, make_payments, read_jsonl, wait_until
from streamkm_connectors.files.source import FileSource
from streamkm_connectors.files.text_options import TextOptions


@pytest.mark.parametrize("format_records", [format_csv, format_jsonl])
def test_standard_input_is_scored_line_by_line(run_cli, spawn_cli, format_records):
    process = spawn_cli("run - --output o.jsonl --alerts a.jsonl", stdin=subprocess.PIPE)
    text = format_records(make_payments(602, outlier_indices=[601]))
    split_index = text.index("9000.5") + 2
    print(text[:split_index], end="", file=process.stdin, flush=True)
    wait_until(lambda: len(read_jsonl("o.jsonl")) == 601)
    print(text[split_index:], end="", file=process.stdin, flush=True)
    wait_until(lambda: [alert for alert in read_jsonl("a.jsonl") if alert["record"]["amount"] == 9000.5])
    process.stdin.close()
    assert process.wait(60) == 0


def test_follow_reads_each_record_once_across_rotations(run_cli, spawn_cli):
    records, path = make_payments(900), Path("in.csv")
    text = format_csv(records[:700])
    path.write_text(text[:-4])
    spawn_cli("run in.csv --follow --output o.jsonl --alerts a.jsonl --rejects r.jsonl")
    wait_until(lambda: len(read_jsonl("o.jsonl")) == 699)
    with path.open("a") as file:  # The partial last line is completed after the rename.
        path.rename("in.csv.1")
        file.write(text[-4:])
    path.write_text(format_csv(records[700:750]))
    wait_until(lambda: len(read_jsonl("o.jsonl")) == 750)
    path.write_text(format_csv(records[750:]))  # Truncates the file in place.
    wait_until(lambda: len(read_jsonl("o.jsonl")) >= 900)
    assert [row["id"] for row in read_jsonl("o.jsonl")] == [record["id"] for record in records]
    assert read_jsonl("r.jsonl") == []


@pytest.mark.parametrize(("last_line", "expected_count"), [('{"a": 2}', 2), ('{"a": 2, "raw": 7}', 2), ('{"a": 2', 1)])
def test_unterminated_json_line_is_deferred_only_if_incomplete(tmp_path, last_line, expected_count):
    (tmp_path / "in.jsonl").write_text('{"a": 1}\n' + last_line)
    source = FileSource(str(tmp_path / "in.jsonl"), {}, TextOptions(), may_defer_last_line=True)
    record_count = 0
    while not source.exhausted:
        record_count += len(source.read(10) or ())
    assert record_count == expected_count


@pytest.mark.parametrize("extra_fields", [{}, {"list": [1]}])
def test_renamed_field_is_reported_once(run_cli, extra_fields):
    records = [record | extra_fields for record in make_payments(5000)]
    for record in records[2000:]:
        record["tip"] = record.pop("age")
    Path("in.jsonl").write_text(format_jsonl(records))
    log = run_cli("run in.jsonl --snapshot-every 500").err
    assert (log.count("'tip', has appeared"), log.count("'age' has had no value")) == (1, 1)
    assert "5,000 records scored" in log


def test_first_value_in_empty_column_is_reported_once(run_cli):
    text = format_csv([record | {"refund": i if i > 900 else ""} for i, record in enumerate(make_payments(2000))])
    Path("in.csv").write_text(text)
    assert run_cli("run in.csv --state s --snapshot-every 300").err.count("'refund' was empty and now has values") == 1
