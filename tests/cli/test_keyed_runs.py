"""Keys, verdicts, trust and feature changes on the command line."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from harness import format_jsonl, make_card_payments, read_jsonl, serialize_model, wait_until

from streamkm import load
from streamkm.pipeline.commit_steps import CommitStep

KEY_OPTIONS = "--key card --time time"
FEEDBACK_COMMAND = f"run in.csv {KEY_OPTIONS} --state s --alerts a.jsonl --feedback verdicts.csv"
EVALUATE_COMMAND = f"evaluate in.csv {KEY_OPTIONS} --label fraud"


def write_csv(frame, path="in.csv"):
    frame.to_csv(path, index=False)


def make_payments_with_premiums(record_count):
    """Return card payments in which, from index 2,000, every 100th is a premium of about 3,000, on one of 20 cards."""
    frame = make_card_payments(record_count).drop(columns="zip")
    frame.loc[2000::100, "amount"] = np.random.default_rng(0).normal(3000, 40, len(frame[2000::100])).round(2)
    frame.loc[2000::100, "card"] = 4580 + np.arange(len(frame[2000::100])) % 20
    return frame


def read_premium_alerts(path="a.jsonl"):
    return [alert for alert in read_jsonl(path) if alert["record"]["amount"] > 2000]


def inspect_state(run_cli, *options):
    return json.loads(run_cli("inspect s --json", *options).out)


@pytest.fixture
def card_frame(run_cli):
    """Payments of 200 cards, written to in.csv."""
    frame = make_card_payments(3000).rename(columns={"card": "card_id"})
    write_csv(frame)
    return frame


@pytest.fixture
def keyed_run(run_cli, card_frame):
    """The result of a keyed run on `card_frame`, whose state is in s."""
    return run_cli("run in.csv --key CARD_ID --state s --features amount,zip")


def test_run_suggests_key_field(run_cli, card_frame):
    assert "possible keys: card_id;" in run_cli("run in.csv").err


def test_run_logs_feature_that_is_constant_per_key(keyed_run):
    assert "constant within each key: zip" in keyed_run.err


def test_run_logs_key_count(keyed_run):
    assert "200 keys" in keyed_run.err


def test_inspect_shows_key_state(run_cli, card_frame, keyed_run):
    summary = inspect_state(run_cli, "--key", "4500")
    card_rows = card_frame[card_frame["card_id"] == 4500]
    assert summary["records"] == len(card_rows)
    assert summary["features"]["zip"]["usual"] == card_rows["zip"].iloc[0]
    assert "constant" in run_cli("inspect s --key 4500").out


def test_inspect_of_unknown_key_fails(run_cli, keyed_run):
    assert "has had no record" in run_cli("inspect s --key 1", status=1).err


def test_key_change_on_restart_is_refused(run_cli, keyed_run):
    assert "contradicts the snapshot" in run_cli("run in.csv --key zip --state s", status=2).err


def test_lower_key_memory_evicts_keys(run_cli, keyed_run):
    assert "evicted for --key-memory" in run_cli("run in.csv --state s --key-memory 20kB").err
    key_counts = inspect_state(run_cli)["keys"]
    assert key_counts["known"] + key_counts["evicted"] == 200


def test_report_succeeds_after_key_eviction(run_cli, keyed_run):
    run_cli("run in.csv --state s --key-memory 20kB")
    run_cli("report s")
    assert "3,000 records" in Path("report.html").read_text()


def test_invalid_key_memory_is_refused(run_cli, card_frame):
    assert "must be a size" in run_cli("run in.csv --key-memory lots", status=2).err


@pytest.mark.parametrize(
    ("card_count", "record_count", "snapshot_interval"),
    [(300, 9000, 2000), (10**6, 90_000, 20_000)],
    ids=["few keys", "background write"],
)
def test_keyed_results_are_identical_after_crash(run_cli, spawn_cli, card_count, record_count, snapshot_interval):
    write_csv(make_card_payments(record_count, card_count))
    command = f"run in.csv {KEY_OPTIONS} --snapshot-every {snapshot_interval}"
    command += " --state {0}/s --output {0}/o.csv --alerts {0}/a.jsonl --incidents {0}/i.jsonl"
    run_cli(command.format("reference"))
    assert spawn_cli(command.format("crashed"), (CommitStep.SNAPSHOT_WRITTEN, 5)).wait() == -signal.SIGKILL
    assert "resuming a model" in run_cli(command.format("crashed")).err
    for name in "o.csv", "a.jsonl", "i.jsonl":
        assert Path("crashed", name).read_bytes() == Path("reference", name).read_bytes() != b""
    assert serialize_model(load("crashed/s")) == serialize_model(load("reference/s"))


@pytest.fixture
def replica_command(run_cli):
    """A `--no-learn` command whose source has one payment, which is anomalous only for card 4410."""
    frame = make_card_payments(8000)
    write_csv(frame)
    run_cli(f"run in.csv {KEY_OPTIONS} --state s")
    write_csv(frame[frame["card"] == 4410][-1:].assign(amount=150.0, time=frame["time"].max() + 60), "later.csv")
    return "run later.csv --state s --no-learn"


def test_replica_uses_key_state_of_learner(run_cli, replica_command):
    assert [alert["key"] for alert in run_cli(replica_command).rows] == ["4410"]


def test_replica_refuses_feature_change(run_cli, replica_command):
    assert "must be those of the snapshot" in run_cli(f"{replica_command} --features zip", status=2).err


@pytest.fixture
def feedback_run(run_cli):
    """The 40 premium alerts of a first run, and the log of a second run whose feedback file dismisses them.

    The file also has two repeated verdicts, one for an unknown alert, and one with an invalid label.
    """
    frame = make_payments_with_premiums(12_000)
    Path("verdicts.csv").write_text("Alert_ID,Label\n")
    write_csv(frame[:6000])
    run_cli(FEEDBACK_COMMAND)
    alerts = read_premium_alerts()
    assert len(alerts) == 40
    with open("verdicts.csv", "a") as file:
        file.writelines(f"{alert['alert_id']},FALSE\n" for alert in alerts + alerts[:2])
        file.writelines(["feed,true\n", "x,perhaps\n"])
    write_csv(frame)
    return alerts, run_cli(FEEDBACK_COMMAND).err


def test_invalid_verdicts_are_logged_with_position(feedback_run):
    _, log = feedback_run
    assert "unknown alerts, as at verdicts.csv:44" in log
    assert "verdicts.csv:45: its label is neither" in log


def test_dismissals_suppress_similar_alerts(feedback_run):
    assert len(read_premium_alerts()) < 40 + 10


def test_file_verdicts_are_counted_once(run_cli, feedback_run):
    run_cli(FEEDBACK_COMMAND)
    assert inspect_state(run_cli)["verdicts"] == {"dismissed": 40, "repeated": 2, "unknown": 1, "unreadable": 1}


def test_mark_replaces_earlier_verdict(run_cli, feedback_run):
    alerts, _ = feedback_run
    assert "is replaced" in run_cli(f"mark s {alerts[0]['alert_id']} true").err


def test_mark_of_unknown_alert_fails(run_cli, keyed_run):
    assert "not among those that are kept" in run_cli("mark s beef true", status=1).err


def test_mark_refuses_invalid_label(run_cli):
    assert "true, for a real anomaly" in run_cli("mark s beef maybe", status=2).err


def test_verdict_that_precedes_its_alert_is_applied(run_cli):
    write_csv(make_payments_with_premiums(5000))
    run_cli(f"run in.csv {KEY_OPTIONS} --alerts a.jsonl")
    Path("v.jsonl").write_text(format_jsonl([{"alert_id": read_premium_alerts()[-1]["alert_id"], "label": True}]))
    run_cli(f"run in.csv {KEY_OPTIONS} --state s --feedback v.jsonl")
    assert inspect_state(run_cli)["verdicts"]["confirmed"] == 1


def test_live_verdicts_are_applied_exactly_once_across_crash(run_cli, spawn_cli, topics):
    source_topic, alert_topic, verdict_topic, incident_topic = (topics.create() for _ in range(4))
    topics.send(source_topic, make_payments_with_premiums(4000).to_dict("records"))
    command = f"run {topics.get_url(source_topic)} {KEY_OPTIONS} --state s --feedback {topics.get_url(verdict_topic)}"
    command += f" --exactly-once --alerts {topics.get_url(alert_topic)} --incidents {topics.get_url(incident_topic)}"
    process = spawn_cli(command)
    wait_until(lambda: load("s").n_records == 4000)
    alert_ids = [alert["alert_id"] for alert in topics.read(alert_topic)]
    topics.send(verdict_topic, [{"alert_id": alert_id, "label": False} for alert_id in alert_ids[:3]])
    assert "a real anomaly" in run_cli(f"mark s {alert_ids[3]} yes").err
    wait_until(lambda: inspect_state(run_cli)["verdicts"] == {"confirmed": 1, "dismissed": 3})
    os.kill(process.pid, signal.SIGKILL)
    process.wait()
    run_cli(command, "--until-end")
    assert inspect_state(run_cli)["verdicts"] == {"confirmed": 1, "dismissed": 3}
    opened_ids = [row["incident_id"] for row in topics.read(incident_topic) if row["state"] == "open"]
    assert sorted(opened_ids) == sorted({alert["incident_id"] for alert in topics.read(alert_topic)})


@pytest.fixture
def premium_group(run_cli):
    """The id of the premiums' alert group, after a run without a key whose state is in s."""
    write_csv(make_payments_with_premiums(6000).drop(columns="card"))
    run_cli("run in.csv --state s --alerts a.jsonl")
    return read_premium_alerts()[0]["group"]


def test_trust_dry_run_describes_suppression_rule(run_cli, premium_group):
    min_amount = min(alert["record"]["amount"] for alert in read_premium_alerts())
    output = run_cli(f"trust s {premium_group} --dry-run").out
    assert f"amount: from {min_amount:,.0f} to 3," in output
    assert "That covers 40 of" in output


def test_trust_dry_run_does_not_modify_state(run_cli, premium_group):
    expected = serialize_model(load("s"))
    run_cli(f"trust s {premium_group} --dry-run")
    assert serialize_model(load("s")) == expected


def test_undo_reverses_trust(run_cli, premium_group):
    for option, expects_alert in ("", False), ("--undo", True):
        run_cli(f"trust s {premium_group} {option}")
        assert load("s").classify(load("s").score_one({"amount": 3000})) == expects_alert


@pytest.mark.parametrize(
    ("first_options", "second_options", "expected_features"),
    [
        ("--features amount", "--features amount,items --direction items:up", ["amount", "items"]),
        ("--features items,amount --direction items:up", "--exclude items", ["amount"]),
        ("--features amount,zip", "--features items,amount --categorical shop", ["shop", "amount", "items"]),
    ],
)
def test_feature_change_on_restart_preserves_job_state(run_cli, rng, first_options, second_options, expected_features):
    frame = make_payments_with_premiums(12_000)
    frame = frame.assign(items=rng.gamma(4, size=12_000), shop=rng.choice(["a", "b"], 12_000), zip=frame["card"] * 1.5)
    frame.loc[11_011, ["card", "amount"]] = 4410, 150
    frame.loc[11_511, "items"] = 500
    command = f"run in.csv {KEY_OPTIONS} --state s --alerts a.jsonl --output o.jsonl --feedback v.jsonl"
    Path("v.jsonl").touch()
    write_csv(frame[:6000])
    run_cli(f"{command} {first_options}")
    Path("v.jsonl").write_text(
        format_jsonl({"alert_id": alert["alert_id"], "label": 0} for alert in read_premium_alerts())
    )
    write_csv(frame)
    run_cli(f"{command} {second_options} --alert-rate 0.004")
    is_alert = np.array([row["anomaly"] for row in read_jsonl("o.jsonl")])
    assert [row["id"] for row in read_jsonl("o.jsonl")] == list(range(12_000))
    assert (is_alert[11_011], is_alert[11_511]) == (True, "items" in expected_features)
    assert is_alert[7000::100].mean() < 0.3
    assert is_alert[6000:].mean() < 0.012
    overview = inspect_state(run_cli)
    assert (overview["features"], overview["records"], overview["alert_rate"]) == (expected_features, 12_000, 0.004)
    assert inspect_state(run_cli, "--key", "4410")["records"] == (frame["card"] == 4410).sum()


@pytest.fixture
def fraud_frame(run_cli):
    """Labelled payments, written to in.csv, in which 18 cards have three frauds each."""
    frame = make_payments_with_premiums(12_000).assign(fraud=0)
    for start in range(3001, 12_000, 500):
        frame.loc[start : start + 20 : 10, ["card", "amount", "fraud"]] = 4400 + start // 500, 80, 1
    write_csv(frame)
    return frame


def run_evaluation(run_cli, *options):
    return json.loads(run_cli(EVALUATE_COMMAND, "--json", *options).out)


def test_evaluate_matches_run_at_each_alert_rate(run_cli, fraud_frame):
    results = run_evaluation(run_cli)
    for replay in results["rates"][0], results["rates"][2]:
        options = f"--exclude fraud --alert-rate {replay['alert_rate']} --incidents i.jsonl --overwrite"
        ids = [alert["id"] for alert in run_cli(f"run in.csv {KEY_OPTIONS} {options}").rows]
        assert (replay["alerts"], replay["true_alerts"]) == (len(ids), fraud_frame["fraud"][ids].sum())
        assert replay["cases"] == sum(row["state"] == "open" for row in read_jsonl("i.jsonl"))
        assert replay["keys_caught"] == fraud_frame.loc[ids].query("fraud == 1")["card"].nunique() / 18
    assert results["best_field"]["average_precision"] < 0.1


def test_evaluate_applies_verdicts_only_after_feedback_delay(run_cli, fraud_frame):
    no_feedback = run_evaluation(run_cli)
    short_delay, long_delay = (run_evaluation(run_cli, "--feedback-delay", delay) for delay in ("6h", "50w"))
    assert 0 < short_delay["live"]["verdicts"] <= short_delay["live"]["alerts"]
    assert short_delay["average_precision"] > no_feedback["average_precision"] == long_delay["average_precision"]


def test_evaluate_table_has_key_columns(run_cli, fraud_frame):
    assert "keys caught" in run_cli(EVALUATE_COMMAND).out
