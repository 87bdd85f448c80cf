"""The current format, which has no fixtures until it is released, preserves the state of every scenario."""

from pathlib import Path

import pytest
import scenarios
from harness import read_jsonl
from scenarios import FILE_SCENARIOS, probe_model

from streamkm import load
from streamkm.checkpoint import files
from streamkm.checkpoint.jobs import decode_job, encode_job


@pytest.mark.parametrize("name", scenarios.CLUSTERERS)
def test_loaded_clusterer_continues_like_the_saved_one(run_cli, name):
    original = scenarios.write_clusterer_snapshot(name)
    loaded = load("state")
    assert probe_model(loaded) == probe_model(original)
    assert scenarios.resume_clusterer(loaded) == scenarios.resume_clusterer(original)


@pytest.mark.parametrize("name", FILE_SCENARIOS)
def test_file_job_round_trips(run_cli, webhook_server, name):
    scenario = FILE_SCENARIOS[name]
    scenario.write_snapshot(webhook_server)
    content = files.list_snapshots(Path("state"))[0].read_bytes()
    assert encode_job(decode_job(content)) == content


@pytest.mark.parametrize("name", FILE_SCENARIOS)
def test_restart_does_not_change_the_results(run_cli, monkeypatch, tmp_path, webhook_server, name):
    """The reference job stops only where the scenario sends feedback, and the other one also halfway after that."""
    scenario = FILE_SCENARIOS[name]
    results = []
    for is_restarted in False, True:
        (directory := tmp_path / str(is_restarted)).mkdir()
        monkeypatch.chdir(directory)
        if is_restarted or scenario.send_feedback:
            scenario.write_snapshot(webhook_server)
        if is_restarted:
            scenario.run_until((scenario.stop + len(scenario.records)) // 2, webhook_server)
        scenario.run_until(len(scenario.records), webhook_server)
        output = scenarios.select_fields(read_jsonl("out.jsonl"), scenarios.OUTPUT_FIELDS[scenario.command])
        results.append((output[scenario.stop :], scenario.probe_snapshot()))
    assert results[0] == results[1]
