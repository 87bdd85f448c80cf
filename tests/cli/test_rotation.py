"""Input and output files that are rotated, shared between runs or partially written."""

import gzip
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pandas as pd
import pytest
from harness import format_csv, format_jsonl, make_payments, read_jsonl, require_programs, wait_until
from streamkm_connectors.files.deduplication import RowIdentity
from streamkm_connectors.files.sink import FileSink, OutputFormat, ResumeOptions

from streamkm import load
from streamkm.pipeline.commit_steps import CommitStep

RECORDS = make_payments(3000, outlier_indices=range(600, 3000, 100))


def append_records(name, start, stop):
    with open(name, "a") as file:
        file.write(format_jsonl(RECORDS[start:stop]))


def read_record_indices(*names):
    return [int(row["id"][1:]) for name in names for row in read_jsonl(name)]


def kill_process(process):
    process.kill()
    process.wait()


def test_restart_keeps_output_rows_from_standard_input(run_cli, spawn_cli):
    command = "run - --state s --alerts a.jsonl --output o.jsonl"
    process = spawn_cli(command, stdin=subprocess.PIPE)
    print(format_jsonl(RECORDS[:1000]), end="", file=process.stdin, flush=True)
    wait_until(lambda: len(read_jsonl("o.jsonl")) == 1000)
    kill_process(process)
    alerts_before_restart = read_jsonl("a.jsonl")
    process = spawn_cli(command, stdin=subprocess.PIPE)
    process.communicate(format_jsonl(RECORDS[1000:1100]))
    assert read_record_indices("o.jsonl") == list(range(1100))
    assert read_jsonl("a.jsonl")[: len(alerts_before_restart)] == alerts_before_restart != []


@pytest.fixture
def following_process(spawn_cli):
    append_records("in.jsonl", 0, 100)
    process = spawn_cli("run in.jsonl --follow --state one --alerts a.jsonl --output o.jsonl")
    wait_until(lambda: read_jsonl("o.jsonl"))
    return process


def test_output_of_running_job_is_locked(run_cli, following_process):
    assert "another run is writing to a.jsonl" in run_cli("run in.jsonl --alerts a.jsonl --overwrite", status=1).err


def test_restart_keeps_rows_written_by_another_job(run_cli, following_process):
    kill_process(following_process)
    append_records("other.jsonl", 0, 1000)
    run_cli("run other.jsonl --alerts a.jsonl --overwrite")
    other_job_alerts = read_jsonl("a.jsonl")
    run_cli("run in.jsonl --state one --alerts a.jsonl --output o.jsonl")
    assert read_jsonl("a.jsonl") == other_job_alerts != []


@pytest.mark.parametrize("mode", ["create", "copytruncate"])
def test_crash_after_logrotate_writes_each_row_once(run_cli, spawn_cli, mode):
    require_programs("logrotate")
    Path("rotate.conf").write_text(f"{Path('o.csv').absolute()} {{\nrotate 3\n{mode}\n}}\n")
    Path("rotate.conf").chmod(0o644)
    command = "run in.jsonl --state s --output o.csv --alerts a.jsonl"
    append_records("in.jsonl", 0, 600)
    run_cli(command)
    process = spawn_cli(f"{command} --follow")
    append_records("in.jsonl", 600, 700)
    wait_until(lambda: len(pd.read_csv("o.csv")) == 700)
    subprocess.run(["logrotate", "--force", "--state", "rotate.state", "rotate.conf"], check=True)
    append_records("in.jsonl", 700, 800)
    wait_until(lambda: Path("o.csv").read_text().count("\n") == 101)
    kill_process(process)
    append_records("in.jsonl", 800, 900)
    run_cli(command)
    assert [*pd.read_csv("o.csv.1")["id"], *pd.read_csv("o.csv")["id"]] == [f"p{n}" for n in range(900)]


@pytest.fixture
def parquet_command(run_cli):
    """A command with Parquet output that has already processed 700 records."""
    command = "run in.jsonl --state s --output out/o.parquet --alerts /dev/null --snapshot-every 300"
    append_records("in.jsonl", 0, 700)
    run_cli(command)
    return command


def test_parquet_output_leaves_no_side_file(parquet_command):
    assert os.listdir("out") == ["o.parquet"]


def test_moved_parquet_output_continues_in_new_file(run_cli, spawn_cli, parquet_command):
    command = parquet_command
    append_records("in.jsonl", 700, 1500)
    assert spawn_cli(command, (CommitStep.SINKS_FLUSHED, 3)).wait() == -9
    run_cli(command)
    Path("out/o.parquet").rename("first.parquet")
    append_records("in.jsonl", 1500, 1600)
    run_cli(command)
    assert [*pd.read_parquet("first.parquet")["id"], *pd.read_parquet("out/o.parquet")["id"]] == [
        f"p{n}" for n in range(1600)
    ]


def test_replaced_parquet_output_fails_the_run(run_cli, parquet_command):
    Path("out/o.parquet").write_text("unrelated")
    assert "not as the last run left it" in run_cli(parquet_command, status=1).err


def test_restarted_replica_does_not_duplicate_output_rows(run_cli):
    append_records("in.jsonl", 0, 1000)
    run_cli("run in.jsonl --state s")
    for stop in 1200, 1400:
        append_records("new.jsonl", stop - 200, stop)
        run_cli("run new.jsonl --state s --no-learn --output o.jsonl")
    assert read_record_indices("o.jsonl") == list(range(1000, 1400))


@pytest.mark.parametrize("pattern", ["app.log", "app.log*"])
def test_follow_identifies_rotated_file_by_content(run_cli, spawn_cli, pattern):
    append_records("app.log", 0, 700)
    process = spawn_cli(f"run {pattern} --follow --state s --output o.jsonl --alerts a.jsonl")
    wait_until(lambda: len(read_jsonl("o.jsonl")) == 700)
    Path("app.log").rename("app.log.1")
    append_records("app.log", 700, 800)
    wait_until(lambda: len(read_jsonl("o.jsonl")) >= 800)
    append_records("app.log.1", 800, 850)
    wait_until(lambda: len(read_jsonl("o.jsonl")) >= 850)
    Path("app.log.2.gz").write_bytes(gzip.compress(Path("app.log.1").read_bytes()))
    append_records("app.log", 850, 900)
    shutil.copy("app.log", "app.log.1")
    Path("app.log").write_text("")
    append_records("app.log", 900, 1000)
    wait_until(lambda: len(read_jsonl("o.jsonl")) >= 1000)
    kill_process(process)
    append_records("app.log", 1000, 1050)
    for number, start in (3, 1050), (4, 1100):
        Path("app.log").rename(f"app.log.{number}")
        os.utime(f"app.log.{number}", (2e9 + number,) * 2)
        append_records("app.log", start, start + 50)
    run_cli(f"run {pattern} --state s --output o.jsonl --alerts a.jsonl")
    assert sorted(read_record_indices("o.jsonl")) == list(range(1150))


def test_followed_glob_reads_data_added_out_of_name_order(run_cli, spawn_cli):
    append_records("b.jsonl", 0, 300)
    append_records("c.jsonl", 300, 600)
    spawn_cli("run ?.jsonl --follow --output out.log --alerts /dev/null")
    wait_until(lambda: len(read_jsonl("out.log")) == 600)
    append_records("b.jsonl", 600, 700)
    append_records("a.jsonl", 700, 800)
    wait_until(lambda: len(read_jsonl("out.log")) >= 800)
    assert sorted(read_record_indices("out.log")) == list(range(800))


def test_unterminated_last_line_is_deferred_to_next_run(run_cli):
    text = format_csv([*RECORDS[:600], {"id": "p600", "amount": 1, "age": 1, "km": 5000}])
    command = "run in.csv --state s --output o.jsonl"
    Path("in.csv").write_text(text[:-4])
    assert "in.csv:602 has no line break" in run_cli(command).err
    Path("in.csv").write_text(text[:-1])
    assert not run_cli(command).rows
    assert [alert["record"]["km"] for alert in run_cli(command).rows] == [5000]
    assert read_record_indices("o.jsonl") == list(range(601))


@pytest.mark.parametrize("stop_signal", [signal.SIGHUP, signal.SIGKILL])
def test_pending_warm_up_records_survive_restart(run_cli, spawn_cli, stop_signal):
    command = "run - --state s --output o.jsonl --alerts a.jsonl --snapshot-every 0.2s"
    process = spawn_cli(command, stdin=subprocess.PIPE)
    print(format_jsonl(RECORDS[:20]), end="", file=process.stdin, flush=True)
    wait_until(lambda: any(b"p19" in path.read_bytes() for path in Path("s").glob("snapshot-*")))
    process.send_signal(stop_signal)
    assert process.wait() == (0 if stop_signal == signal.SIGHUP else -9)
    spawn_cli(command, stdin=subprocess.PIPE).communicate(format_jsonl(RECORDS[20:700]))
    assert read_record_indices("o.jsonl") == list(range(700))
    assert load("s").n_records == 700


def test_copytruncate_of_previously_empty_file_loses_no_record(run_cli):
    command = "run in.jsonl --state s --output o.jsonl"
    append_records("in.jsonl", 0, 600)
    run_cli(command)
    os.rename("in.jsonl", "in.jsonl.1")
    Path("in.jsonl").touch()
    run_cli(command)
    for number, start in (2, 600), (3, 700):
        append_records("in.jsonl", start, start + 100)
        shutil.copy("in.jsonl", f"in.jsonl.{number}")
        os.truncate("in.jsonl", 0)
    append_records("in.jsonl", 800, 900)
    run_cli(command)
    assert sorted(read_record_indices("o.jsonl")) == list(range(900))


@pytest.mark.parametrize("is_copytruncate", [False, True])
def test_rotation_during_replay_does_not_duplicate_rows(tmp_path, is_copytruncate):
    path = tmp_path / "o.jsonl"
    output_format = OutputFormat(bytes, b"", b"", RowIdentity(is_quoted=False, by_first_field=True))

    def resume_and_write(saved, *rows):
        sink = FileSink(path, output_format, ResumeOptions(saved))
        sink.write(b"".join(rows))
        return sink

    crashed_sink = resume_and_write(None, b"1\n")
    saved = crashed_sink.flush()
    crashed_sink.write(b"2\n3\n4\n")
    crashed_sink.close()
    os.utime(path, (saved["time"] + 1,) * 2)
    replaying_sink = resume_and_write(saved, b"2\n")
    if is_copytruncate:
        shutil.copy2(path, tmp_path / "o.jsonl.1")
        os.truncate(path, 0)
    saved = replaying_sink.flush()
    replaying_sink.close()
    if not is_copytruncate:
        path.rename(tmp_path / "o.jsonl.1")
    resume_and_write(saved, b"3\n4\n5\n").close()
    assert path.read_bytes() == b"5\n"


def test_alert_id_is_independent_of_observed_rotation_count(run_cli):
    append_records("app.log", 0, 700)
    run_cli("run app.log --state original")
    shutil.copytree("original", "replay")
    os.rename("app.log", "app.log.1")
    append_records("app.log", 700, 710)
    run_cli("run app.log --state original")
    os.rename("app.log", "app.log.2")
    append_records("app.log", 1000, 2000)
    alerts_by_run = [run_cli("run app.log --state original").rows]
    os.remove("app.log.2")
    alerts_by_run.append(run_cli("run app.log --state replay").rows)
    ids = [[row["alert_id"] for row in rows if row["record"]["amount"] > 9000] for rows in alerts_by_run]
    assert ids[0] == ids[1]
    assert len(ids[0]) == 10
