"""Excluded fields and secrets appear in no output, log or snapshot."""

import json
import re
from pathlib import Path

import pytest
from harness import format_csv, format_jsonl, make_payments, read_jsonl

from streamkm import load
from streamkm.checkpoint import files

CARD_NUMBER = "4111111111111111"
for_each_format = pytest.mark.parametrize(("source", "serialize"), [("in.csv", format_csv), ("in.jsonl", format_jsonl)])


def read_written_files():
    """Return the contents of every file in the working directory, except the source."""
    paths = [path for path in Path().rglob("*") if path.is_file() and not path.name.startswith("in.")]
    return "".join(path.read_text("latin-1") for path in paths)


@pytest.fixture
def card_records():
    """Payments with a card number. Those at index 300 and 900 are outliers, and the one at 950 is invalid."""
    records = [{"Card": CARD_NUMBER, **record} for record in make_payments(1000, outlier_indices=[300, 900])]
    records[950]["amount"] = "oops"
    return records


@pytest.fixture
def run_with_restarts(run_cli, webhook_server, card_records):
    """A function that runs on a growing source three times, with `options` only the first time, and returns the logs.

    After each run it asserts that no file contains the card number.
    """

    def run_three_times(source, serialize, options):
        command = f"run {source} --state s --output o.jsonl --incidents i.jsonl --alerts {webhook_server.url}"
        logs = []
        for record_count, run_options in (10, options), (400, ""), (1000, ""):
            Path(source).write_text(serialize(card_records[:record_count]))
            logs.append(run_cli(f"{command} {run_options}").err)
            assert CARD_NUMBER not in read_written_files()
        return logs

    return run_three_times


@pytest.mark.parametrize("options", ["", "--key card", "--features amount,age", "--features amount,age --key card"])
@for_each_format
def test_excluded_field_does_not_leak(run_with_restarts, webhook_server, source, serialize, options):
    logs = run_with_restarts(source, serialize, f"--exclude card {options}")
    assert f"rejected {source}:95" in logs[-1]
    assert CARD_NUMBER not in "".join(logs) + json.dumps(webhook_server.delivered_bodies)
    assert webhook_server.delivered_bodies[-1]["record"].keys() == {"id", "amount", "age", "km"}


@for_each_format
def test_excluded_key_is_found_by_its_value(
    run_cli, run_with_restarts, webhook_server, card_records, source, serialize
):
    run_with_restarts(source, serialize, "--exclude card --key card")
    summary = json.loads(run_cli(f"inspect s --json --key {CARD_NUMBER}").out)
    assert (summary["key"], summary["records"]) == (webhook_server.delivered_bodies[-1]["key"], 999)
    assert load("s").explain_one(card_records[900])[0]["against"] == "key"


@for_each_format
def test_rejects_stream_keeps_excluded_field(run_cli, card_records, source, serialize):
    Path(source).write_text(serialize(card_records))
    run_cli(f"run {source} --exclude card --rejects r.jsonl")
    assert CARD_NUMBER in read_jsonl("r.jsonl")[0]["raw"]


def test_features_option_selects_features_when_combined_with_exclude(run_cli, card_records):
    Path("in.csv").write_text(format_csv(card_records))
    run_cli("run in.csv --state s --features amount,age --exclude card")
    assert json.loads(run_cli("inspect s --json").out)["features"] == ["amount", "age"]


def test_state_directory_is_private_to_owner(run_cli, card_records):
    Path("in.csv").write_text(format_csv(card_records))
    run_cli("run in.csv --state s")
    assert Path("s").stat().st_mode & 0o077 == 0


def test_nested_field_is_excluded(run_cli):
    records = [
        record | {"payer": {"card": CARD_NUMBER, "city": "Oslo"}}
        for record in make_payments(700, outlier_indices=[650])
    ]
    Path("in.jsonl").write_text(format_jsonl(records))
    assert run_cli("run in.jsonl --exclude payer.card").rows[-1]["record"]["payer"] == {"city": "Oslo"}


def test_feature_nested_in_excluded_field_does_not_restore_siblings(run_cli):
    records = [
        record | {"payer": {"card": CARD_NUMBER, "age": record["age"]}}
        for record in make_payments(1400, outlier_indices=[1350])
    ]
    Path("in.jsonl").write_text(format_jsonl(records[:700]))
    run_cli("run in.jsonl --state s --exclude payer")
    Path("in.jsonl").write_text(format_jsonl(records))
    result = run_cli("run in.jsonl --state s --features amount,payer.age")
    assert result.rows
    assert CARD_NUMBER not in result.out


@pytest.mark.parametrize(
    "template",
    [
        "http://{address}x/TOKEN",
        "{address}/TOKEN",
        "hooks.invalid/TOKEN",
        "https:/{address}/TOKEN",
        "htp://{address}/TOKEN",
    ],
)
def test_malformed_url_is_refused_without_logging_token(run_cli, webhook_server, template):
    Path("in.csv").write_text(format_csv(make_payments(10)))
    url = template.format(address=f"127.0.0.1:{webhook_server.server_port}")
    assert "TOKEN" not in run_cli("run in.csv --alerts", url, status=2).err
    assert [path.name for path in Path().iterdir()] == ["in.csv"]


def test_kafka_url_with_credentials_is_refused_without_logging_password(run_cli, webhook_server):
    log = run_cli(f"run kafka://u:secret@127.0.0.1:{webhook_server.server_port}/t", status=2).err
    assert log.splitlines()[-1].startswith("error: ")
    assert "credentials belong in" in log.splitlines()[-1]
    assert "secret" not in log


@pytest.mark.parametrize("is_nested", [False, True])
def test_typical_records_hold_only_features_and_roles(run_cli, is_nested):
    records = [{"id": f"r{index}", "amount": index % 7 + 0.5} for index in range(1500)]
    for record in records:
        personal_fields = {"age": 20.5 + int(record["id"][1:]) % 11, "card": CARD_NUMBER}
        record |= {"payer": personal_fields} if is_nested else personal_fields
    Path("in.jsonl").write_text(format_jsonl(records))
    age_field = "payer.age" if is_nested else "age"
    run_cli(f"cluster in.jsonl -k 3 --features amount,{age_field} --state s --output o.jsonl")
    clusters = json.loads(run_cli("inspect s --json").out)["clusters"]
    stored_fields = {frozenset(record) for cluster in clusters for record in cluster["typical_records"]}
    assert stored_fields == {frozenset({"id", "amount", age_field})}
    assert CARD_NUMBER not in read_written_files()


@pytest.mark.parametrize("new_record_count", [0, 200])
@pytest.mark.parametrize("command", ["run", "cluster -k 3"])
def test_later_exclusion_purges_a_feature_from_every_snapshot(run_cli, rng, command, new_record_count):
    secret = "private-category"
    records = [
        {"amount": round(rng.normal(50, 5), 2), "fee": round(rng.normal(5, 1), 2), "plan": f"{secret}-{index % 2}"}
        for index in range(3000 + new_record_count)
    ]
    records[2500] |= {"plan": f"{secret}-rare", "amount": 75}
    command += " in.jsonl --state s --snapshot-every 1000 --output o.jsonl"
    Path("in.jsonl").write_text(format_jsonl(records[:3000]))
    run_cli(f"{command} --categorical plan")
    Path("o.jsonl").rename("in.previous-output")
    assert secret in read_written_files()
    Path("in.jsonl").write_text(format_jsonl(records))
    run_cli(f"{command} --exclude plan")
    assert secret not in read_written_files()


@pytest.mark.parametrize("shift_length", [100, 400], ids=["open incident", "adopted shift"])
def test_later_exclusion_purges_a_feature_from_incidents_and_events(run_cli, rng, shift_length):
    records = [
        {"amount": round(rng.normal(50, 5), 2), "salary": round(rng.normal(5000 if index < 2000 else 90_000, 100))}
        for index in range(2000 + shift_length)
    ]
    Path("in.jsonl").write_text(format_jsonl(records))

    def find_salaries():
        model = files.read_latest(Path("s"))[1].model
        parts = {"incidents": model.incidents, "events": model.population.clusters.events}
        return {name for name, part in parts.items() if re.search(r"(?<![\w.])(89|90),?\d{3}\b", repr(part))}

    run_cli("run in.jsonl --state s --adopt-after 200")
    assert find_salaries() == ({"incidents", "events"} if shift_length > 200 else {"incidents"})
    run_cli("run in.jsonl --state s --exclude salary")
    assert find_salaries() == set()
