"""Restarts after crashes, I/O errors and changes to the source or the state directory."""

import gzip
import resource
import signal
import threading
from pathlib import Path

import pandas as pd
import pytest
from harness import format_csv, format_jsonl, make_payments, read_jsonl, serialize_model, wait_until
from streamkm_connectors.formats.text import TextBatch

from streamkm import MiniBatchKMeans, SnapshotError, load
from streamkm.checkpoint import container, files
from streamkm.pipeline import reader
from streamkm.pipeline.checkpoint import Checkpointer
from streamkm.pipeline.commit_steps import CommitStep
from streamkm.pipeline.runner import Runner

OUTPUT_FILES = {
    "output": "o.csv",
    "alerts": "a.jsonl",
    "rejects": "r.jsonl",
    "events": "e.jsonl",
    "incidents": "i.jsonl",
}
SERIALIZERS = {
    "in.csv": lambda records: format_csv(records).encode(),
    "in.jsonl": lambda records: format_jsonl(records).encode(),
    "in.csv.gz": lambda records: gzip.compress(format_csv(records).encode()),
    "in.json": lambda records: pd.DataFrame(records).to_json(orient="records", indent=1).encode(),
}


def build_command(output_directory, snapshot_interval="1500"):
    destinations = " ".join(f"--{stream} {output_directory}/{name}" for stream, name in OUTPUT_FILES.items())
    return f"run in.csv --snapshot-every {snapshot_interval} --state {output_directory}/s {destinations}"


def read_results(output_directory):
    """Return the bytes of each output file, and the serialized model."""
    outputs = [Path(output_directory, name).read_bytes() for name in OUTPUT_FILES.values()]
    return outputs, serialize_model(load(f"{output_directory}/s"))


@pytest.fixture
def expected_results(run_cli):
    """The results of an uninterrupted run, in the directory `reference`. Every result stream has rows."""
    records = make_payments(7000, outlier_indices=range(900, 7000, 90))
    for i in range(50, 7000, 400):
        records[i]["amount"] = "oops"
    for record in records[4000:]:
        record["km"] += 3
    Path("in.csv").write_text(format_csv(records))
    run_cli(build_command("reference"))
    assert all(read_results("reference")[0])
    return read_results("reference")


@pytest.mark.parametrize("crash", [(CommitStep.RESULTS_WRITTEN, 1), *((step, 3) for step in CommitStep)], ids=str)
def test_results_are_identical_after_crash_at_each_commit_step(run_cli, spawn_cli, expected_results, crash):
    assert spawn_cli(build_command("crashed"), crash).wait() == -signal.SIGKILL
    run_cli(build_command("crashed"))
    assert read_results("crashed") == expected_results
    assert len(list(Path("crashed/s").iterdir())) <= 4


def test_results_are_identical_after_write_error(run_cli, spawn_cli, expected_results):
    process = spawn_cli(
        build_command("failed"), preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (350_000,) * 2)
    )
    assert process.wait() == 1
    assert "File too large" in process.log.read_text().splitlines()[-1]
    run_cli(build_command("failed"))
    assert read_results("failed") == expected_results


def test_corrupt_snapshot_falls_back_to_previous_with_warning(run_cli, expected_results):
    newest_path = files.list_snapshots(Path("reference/s"))[0]
    newest_path.write_bytes(newest_path.read_bytes()[:-1] + b"!")
    assert f"{newest_path} is damaged" in run_cli(build_command("reference")).err
    assert read_results("reference") == expected_results


def test_run_fails_if_every_snapshot_is_corrupt(run_cli, expected_results):
    for path in files.list_snapshots(Path("reference/s")):
        path.write_bytes(b"")
    assert "every snapshot in reference/s is damaged" in run_cli(build_command("reference"), status=1).err


@pytest.fixture(params=SERIALIZERS)
def appended_source(run_cli, request):
    """The name of a source file that has been read three times: at 700 records, and twice at 1,500."""
    for record_count in (700, 1500, 1500):
        Path(request.param).write_bytes(SERIALIZERS[request.param](make_payments(1500)[:record_count]))
        run_cli(f"run {request.param} --state s --output out.jsonl")
    return request.param


def test_appended_records_are_read_once(appended_source):
    assert [row["id"] for row in read_jsonl("out.jsonl")] == [f"p{i}" for i in range(1500)]


def test_replaced_source_requires_reset_source(run_cli, appended_source):
    Path(appended_source).write_bytes(SERIALIZERS[appended_source](make_payments(2000, seed=1)))
    command = f"run {appended_source} --state s --output out.jsonl"
    assert "has been replaced" in run_cli(command, status=1).err
    assert "2,000 records scored" in run_cli(command, "--reset-source").err


@pytest.mark.parametrize("option", ["-k 4", "--algorithm sgd", "--half-life 5", "--seed 1"])
def test_option_that_contradicts_snapshot_is_refused(run_cli, option):
    Path("in.csv").write_text(format_csv(make_payments(50)))
    for _ in range(2):
        run_cli("run in.csv --state s -k 3 --features age,amount --half-life 1000")
    assert f"{option.split()[0]} contradicts the snapshot" in run_cli(f"run in.csv --state s {option}", status=2).err


def test_second_writer_is_refused(run_cli, spawn_cli):
    Path("in.csv").write_text(format_csv(make_payments(600)))
    spawn_cli("run in.csv --follow --state s --output o.jsonl --alerts a.jsonl")
    wait_until(lambda: read_jsonl("o.jsonl"))
    assert "already writing to s" in run_cli("run in.csv --state s", status=1).err


def test_replaced_output_file_is_not_truncated(run_cli):
    Path("in.csv").write_text(format_csv(make_payments(20)))
    run_cli("run in.csv --state s --output o.jsonl")
    Path("o.jsonl").write_text("mine\n" * 9000)
    assert "not as the last run left it" in run_cli("run in.csv --state s --output o.jsonl", status=1).err
    assert Path("o.jsonl").read_text() == "mine\n" * 9000


def test_newer_snapshot_format_is_refused(run_cli, monkeypatch):
    Path("in.csv").write_text(format_csv(make_payments(20)))
    run_cli("run in.csv --state s")
    with monkeypatch.context() as patch:
        patch.setattr(container, "FORMAT_VERSION", container.FORMAT_VERSION + 1)
        Path("s/snapshot-000000000099.skm").write_bytes(container.encode({}))
    assert "upgrade streamkm" in run_cli("run in.csv --state s", status=1).err


def test_snapshot_with_unknown_estimator_class_raises(tmp_path):
    MiniBatchKMeans().save(tmp_path / "m")
    snapshot = files.read(tmp_path / "m")
    snapshot.model.estimator.kind = "load"
    files.save(snapshot, tmp_path / "m")
    with pytest.raises(SnapshotError, match="not a streamkm model"):
        load(tmp_path / "m")


@pytest.fixture(params=["3500", "0.001s"])
def prefetch_commits(run_cli, expected_results, monkeypatch, request):
    """The records read and the source's line number at each commit of a run that decodes small batches ahead."""
    original_commit, original_decode = Checkpointer.commit, TextBatch.decode
    commits, decoding_threads = [], set()

    def record_commit(checkpointer: Checkpointer, wait=True):
        (cursor,) = checkpointer.source.position()["files"].values()
        commits.append((checkpointer.job.statistics.read, cursor["line"]))
        original_commit(checkpointer, wait)

    def record_decode(batch, selector):
        decoding_threads.add(threading.current_thread())
        return original_decode(batch, selector)

    monkeypatch.setattr(reader, "_MAX_BATCH_RECORDS", 1100)
    monkeypatch.setattr(Checkpointer, "commit", record_commit)
    monkeypatch.setattr(TextBatch, "decode", record_decode)
    run_cli(build_command("prefetched", request.param))
    assert decoding_threads - {threading.main_thread()} or request.param != "3500"
    return commits


def test_prefetching_does_not_change_results(prefetch_commits, expected_results):
    assert read_results("prefetched") == expected_results


def test_committed_position_excludes_prefetched_records(prefetch_commits):
    assert len(prefetch_commits) > 2
    assert all(line_number == read_count + 2 for read_count, line_number in prefetch_commits[1:])


@pytest.mark.parametrize("record_count", [300, 5000])
def test_records_before_syntax_error_are_scored(run_cli, record_count):
    Path("in.json").write_text(pd.DataFrame(make_payments(record_count)).to_json(orient="records")[:-9])
    assert f"element {record_count} is not valid JSON" in run_cli("run in.json --output o.jsonl", status=1).err
    assert len(read_jsonl("o.jsonl")) == record_count - 1


def test_records_before_deleted_file_are_scored(run_cli, monkeypatch):
    for name in "1.csv", "2.csv":
        Path(name).write_text(format_csv(make_payments(4000)))
    original_run = Runner.run
    monkeypatch.setattr(Runner, "run", lambda runner: (Path("2.csv").unlink(), original_run(runner)))
    assert "2.csv: No such file" in run_cli("run ?.csv --output o.jsonl", status=1).err
    assert len(read_jsonl("o.jsonl")) == 4000
