"""Invalid lines are rejected individually, and input beyond the limits stops the run."""

from pathlib import Path

import pyarrow as pa
import pytest
from harness import format_csv, format_jsonl, make_payments, read_jsonl
from streamkm_connectors.formats.json_lines import JsonDecoder
from streamkm_connectors.formats.text import MAX_RECORD_BYTES

REASONS_BY_INVALID_LINE = {
    "csv": {
        b"x,oops,1,2": "'amount' is 'oops', which is not a number",
        b"x,1,2": "it has 3 fields",
        b"x,1,2,3,4": "it has 5 fields",
        b'"x,1,2,3': "quote is not closed",
        b'x,"1,2,3': "quote is not closed",
        b"x,1e300,2,3": "beyond",
        b"\xff,1,2,3": "not UTF-8",
    },
    "jsonl": {
        b'{"amount": "oops", "age": 1}': "'amount' is 'oops', which is not a number",
        b'{"amount": {"a": 1}, "age": 2}': "'amount' is '{...}', which is not a number",
        b'{"amount": [1]}': "not a number",
        b'{"amount": 1': "not valid JSON",
        b'{"amount": 1}{"amount": 2}': "not valid JSON",
        b"[1, 2]": "not a JSON object",
        b"null": "not a JSON object",
        b'{"amount": 1, "deep": ' + b"[" * 9000 + b"]" * 9000 + b"}": "nested deeper",
        b'{"id": "\xff", "amount": 1}': "not UTF-8",
    },
}


@pytest.mark.parametrize("suffix", REASONS_BY_INVALID_LINE)
@pytest.mark.parametrize("first_line_number", [3, 1000])
def test_invalid_line_is_rejected_without_affecting_others(run_cli, suffix, first_line_number):
    reasons = REASONS_BY_INVALID_LINE[suffix]
    valid_text = (format_csv if suffix == "csv" else format_jsonl)(make_payments(2000)).encode()
    lines = valid_text.splitlines()
    invalid_lines = {first_line_number + 70 * i: line for i, line in enumerate(reasons)}
    for line_number, line in invalid_lines.items():
        lines.insert(line_number - 1, line)
    Path(f"valid.{suffix}").write_bytes(valid_text)
    Path(f"in.{suffix}").write_bytes(b"\n".join(lines))
    expected = run_cli(f"run valid.{suffix} --output - --alerts a.jsonl").rows
    assert run_cli(f"run in.{suffix} --output - --alerts b.jsonl --rejects r.jsonl").rows == expected
    for reject, (line_number, line) in zip(read_jsonl("r.jsonl"), invalid_lines.items(), strict=True):
        assert reject["position"] == f"in.{suffix}:{line_number}"
        assert reject["raw"] == line.decode(errors="backslashreplace")
        assert reasons[line] in reject["reason"]
    assert run_cli(f"run in.{suffix}").err.count("warning: rejected") == len(invalid_lines)


@pytest.mark.parametrize("value", [{"years": 3}, {"a": {"b": [1]}}, {}, [3], [{"years": 3}]])
def test_object_or_array_in_secondary_field_is_missing(run_cli, value):
    outputs = []
    for age in None, value:
        records = make_payments(1200)
        records[900]["age"] = age
        Path("in.jsonl").write_text(format_jsonl(records))
        outputs.append(run_cli("run in.jsonl --output - --alerts /dev/null").rows)
    assert len(outputs[1]) == 1200
    assert outputs[1] == outputs[0]


def test_object_in_numeric_field_does_not_disable_bulk_decoding():
    decoder = JsonDecoder()
    selector = {"age": "number"}.get
    decoder.decode(pa.array([b'{"age": 1}\n', b'{"age": {"years": 3}}\n']), selector)
    assert decoder.decode_bulk(pa.array([b'{"age": 2}\n']), selector).to_pydict() == {"age": [2]}


@pytest.mark.parametrize("size", [MAX_RECORD_BYTES + 1, 10 * MAX_RECORD_BYTES])
def test_oversized_line_is_rejected(run_cli, size):
    Path("in.csv").write_text(format_csv(make_payments(600)) + "x" * size + "\n" + "last,1,2,3\nbad\n")
    assert run_cli("run in.csv --output - --alerts a.jsonl --rejects r.jsonl").rows[-1]["id"] == "last"
    assert [(reject["position"], "limit of 4 MiB" in reject["reason"]) for reject in read_jsonl("r.jsonl")] == [
        ("in.csv:602", True),
        ("in.csv:604", False),
    ]


def test_too_many_fields_fail_the_run(run_cli):
    Path("in.csv").write_text(("1," * 20_000 + "2\n") * 3)
    assert "more than the limit of 10,000" in run_cli("run in.csv", status=1).err


def test_max_rejects_stops_the_run_without_committing(run_cli):
    Path("in.jsonl").write_text(format_jsonl(make_payments(1000)) + '{"amount": "x"}\n' * 2000)
    command = "run in.jsonl --state s --rejects r.jsonl"
    assert "rejected, as at in.jsonl:1001: 'amount' is 'x'" in run_cli(command, "--max-rejects", 0.5, status=1).err
    run_cli(command)
    assert len(read_jsonl("r.jsonl")) == 2000
