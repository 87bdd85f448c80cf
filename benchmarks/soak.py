"""Soak test of `streamkm run`: injects kills, file rotations and webhook errors, and checks that no result is lost.

Rows in files must also not be duplicated.
"""

import json
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.measure import build_command
from tests.harness import WebhookServer, format_jsonl

_RECORDS_PER_ROUND = 300
#: Each series of this many rounds starts from an empty state, and is compared with a fault-free run.
_ROUNDS_PER_SERIES = 50
_OUTPUT_NAMES = "output.jsonl", "alerts.jsonl"


def _generate_records(record_count, seed):
    rows = np.random.default_rng(seed).normal(size=(record_count, 3)).round(4)
    rows[700::97, 0] += 50
    return [{"id": index, "a": a, "b": b, "c": c} for index, (a, b, c) in enumerate(rows.tolist())]


def _rotate_file(path, suffix, use_copytruncate):
    """Rotate `path` as logrotate does, in `copytruncate` or in `create` mode."""
    rotated_path = path.with_name(f"{path.name}.{suffix}")
    if use_copytruncate:
        shutil.copy(path, rotated_path)
        path.write_bytes(b"")
    else:
        path.rename(rotated_path)
        path.touch()


def _read_rows(directory, prefix):
    return [json.loads(line) for path in directory.glob(f"{prefix}*") for line in path.read_text().splitlines()]


def _get_sorted_scores(rows):
    return sorted((row["id"], row["score"]) for row in rows)


def _run_round(directory, round_index, arguments, text, webhook, rng):
    """Run the process once while appending `text`, with random faults before and during the run, then signal it."""
    source_path = directory / "in.jsonl"
    if rng.random() < 0.15:
        _rotate_file(
            rng.choice([source_path, *(directory / name for name in _OUTPUT_NAMES)]),
            2 * round_index,
            rng.random() < 0.5,
        )
    webhook.default_status = rng.choice([200, 200, 503, 403])
    webhook.statuses = [400] * (rng.random() < 0.1)
    snapshot_interval = rng.choice(["100", "0.05s", "10s"])
    process = subprocess.Popen(
        [*arguments, "--follow", "--snapshot-every", snapshot_interval], cwd=directory, stderr=subprocess.PIPE
    )
    process.stderr.readline()
    split_index = rng.randrange(len(text))
    for chunk in text[:split_index], text[split_index:]:  # the writer pauses in the middle of a line
        with source_path.open("a") as file:
            file.write(chunk)
        time.sleep(rng.uniform(0, 0.4))
    if rng.random() < 0.15:
        target_path = rng.choice([source_path, *(directory / name for name in _OUTPUT_NAMES)])
        _rotate_file(
            target_path, 2 * round_index + 1, use_copytruncate=target_path == source_path and rng.random() < 0.5
        )
        time.sleep(rng.uniform(0, 0.4))
    process.send_signal(rng.choice([signal.SIGKILL] * 8 + [signal.SIGTERM, signal.SIGHUP]))
    log = process.communicate(timeout=30)[1].decode()
    assert process.returncode in (0, -signal.SIGKILL) or "undelivered" in log, log


def run_series(seed):
    rng = random.Random(seed)
    records = _generate_records((_ROUNDS_PER_SERIES + 1) * _RECORDS_PER_ROUND, seed)
    round_texts = [
        format_jsonl(records[start : start + _RECORDS_PER_ROUND])
        for start in range(0, len(records), _RECORDS_PER_ROUND)
    ]
    with tempfile.TemporaryDirectory() as temporary_directory, WebhookServer() as webhook:
        directory, reference_directory = Path(temporary_directory, "faults"), Path(temporary_directory, "reference")
        arguments = build_command(
            "run", "in.jsonl", "--state", "state", "--output", _OUTPUT_NAMES[0], "--alerts", _OUTPUT_NAMES[1]
        )
        for run_directory, text, incidents in (
            (reference_directory, "".join(round_texts), "incidents.jsonl"),
            (directory, round_texts[0], webhook.url),
        ):
            run_directory.mkdir()
            (run_directory / "in.jsonl").write_text(text)
            subprocess.run([*arguments, "--incidents", incidents], cwd=run_directory, check=True, capture_output=True)
        arguments += ["--incidents", webhook.url]
        for round_index, text in enumerate(round_texts[1:], 1):
            _run_round(directory, round_index, arguments, text, webhook, rng)
        webhook.default_status = 200
        webhook.statuses = []
        subprocess.run(arguments, cwd=directory, check=True, capture_output=True, timeout=60)
        for name in _OUTPUT_NAMES:
            expected_scores = _get_sorted_scores(_read_rows(reference_directory, name))
            scores = _get_sorted_scores(_read_rows(directory, name))
            assert scores == expected_scores, f"{name} differs with seed {seed}"
        reported_states = {
            (row["incident_id"], row["state"])
            for row in webhook.delivered_bodies + _read_rows(directory / "state", "refused")
        }
        expected_states = {(row["incident_id"], row["state"]) for row in _read_rows(reference_directory, "incidents")}
        assert reported_states >= expected_states, seed
    print(f"series {seed} passed", flush=True)


if __name__ == "__main__":
    round_count = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run_series, range(round_count // _ROUNDS_PER_SERIES)))
    print(f"{round_count} rounds: no row was lost or repeated in a file, none was lost to the webhook, and no run hung")
