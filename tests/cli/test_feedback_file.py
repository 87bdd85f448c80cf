"""Verdicts from `--feedback`: edits to the file, and the record at which verdicts take effect."""

import json
from pathlib import Path

import pytest
from harness import format_jsonl, make_card_payments, read_jsonl, wait_until

RUN = "run in.csv --key card --time time"
RESUME = f"{RUN} --state state --alerts alerts.jsonl --feedback labels.csv"
PADDING_ROW_COUNT = 1000


def write_labels(alert_ids, labels):
    """Write the verdicts between long rows, which put them outside the file's fingerprint."""
    padding = [f"{alert_ids[-1]},0,{'x' * 100}\n"] * PADDING_ROW_COUNT
    rows = [f"{alert_id},{label},\n" for alert_id, label in zip(alert_ids, labels, strict=False)]
    Path("labels.csv").write_text("".join(["alert_id,label,comment\n", *padding, *rows, *padding]))


def get_summary(run_cli):
    return json.loads(run_cli("inspect state --json").out)


@pytest.fixture
def alert_ids(run_cli):
    make_card_payments(4000).to_csv("in.csv", index=False)
    run_cli(f"{RUN} --state state --alerts alerts.jsonl")
    alert_ids = [row["alert_id"] for row in read_jsonl("alerts.jsonl")]
    write_labels(alert_ids, [0, 0])
    run_cli(RESUME)
    return alert_ids


@pytest.mark.parametrize("label", ["1", "true"], ids=["same-length", "longer"])
def test_corrected_label_is_applied_once(run_cli, alert_ids, label):
    before = get_summary(run_cli)
    write_labels(alert_ids, [label, 0])
    run_cli(RESUME)
    run_cli(RESUME)
    assert get_summary(run_cli) == before | {"verdicts": before["verdicts"] | {"replaced": 1}}


def test_line_inserted_in_the_middle_is_applied(run_cli, alert_ids):
    write_labels(alert_ids, [0, 0, 1])
    run_cli(RESUME)
    assert get_summary(run_cli)["verdicts"]["confirmed"] == 1


def test_unchanged_file_does_not_override_a_later_mark(run_cli, alert_ids):
    run_cli(f"mark state {alert_ids[0]} true")
    before = get_summary(run_cli)
    run_cli(RESUME)
    assert get_summary(run_cli) == before


def test_live_run_applies_a_corrected_label(run_cli, spawn_cli, alert_ids):
    with open("labels.csv", "a") as file:
        file.write(f"{alert_ids[2]},1,\n")
    process = spawn_cli(f"{RESUME} --follow --snapshot-every 0.1s")
    wait_until(lambda: "1 confirmed" in process.log.read_text())
    write_labels(alert_ids, ["true", 0])
    wait_until(lambda: "1 replaced" in process.log.read_text())
    assert process.poll() is None


def test_early_verdicts_take_effect_at_the_same_record_for_any_batch_size(run_cli):
    frame = make_card_payments(14_000)
    frame.loc[2000::400, ["card", "amount"]] = 4400, 3000
    frame.to_csv("in.csv", index=False)
    unlabelled = run_cli(RUN).rows
    Path("labels.jsonl").write_text(format_jsonl({"alert_id": row["alert_id"], "label": False} for row in unlabelled))
    command = f"{RUN} --feedback labels.jsonl"
    expected = run_cli(command).rows
    assert len(expected) < len(unlabelled)
    assert run_cli(f"{command} --snapshot-every 700").rows == expected
    frame[:5000].to_csv("in.csv", index=False)
    before_restart = run_cli(f"{command} --state state").rows
    frame.to_csv("in.csv", index=False)
    assert before_restart + run_cli(f"{command} --state state").rows == expected
