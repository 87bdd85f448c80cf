"""`streamkm run` on files of 30 fields, with alerts and snapshots enabled."""

import os
import shutil
import tempfile
from functools import partial
from pathlib import Path

import duckdb
import pyarrow as pa

from benchmarks.measure import generate_mixture, measure_min_times, run_command

_ROW_COUNT = 1_000_000


def _write_input(path, row_count):
    rows = generate_mixture(row_count, 30, 16).round(5)
    duckdb.from_arrow(pa.table({f"f{j}": rows[:, j] for j in range(30)})).query("t", f"copy t to '{path}'")
    return path


def _run_detector(path, directory):
    shutil.rmtree(Path(directory, "run"), ignore_errors=True)
    return run_command(
        "run", path, "--state", Path(directory, "run/state"), "--alerts", Path(directory, "run/alerts.jsonl")
    )


def _scan_with_duckdb(path):
    return sum(map(len, duckdb.sql(f"from '{path}'").to_arrow_reader(65_536)))


def benchmark_formats():
    yield "format", "records a second", "DuckDB alone", "share of its rate", "peak MB"
    with tempfile.TemporaryDirectory() as directory:
        for extension in "csv", "jsonl", "parquet":
            small_path, large_path = (
                _write_input(Path(directory, f"{row_count}.{extension}"), row_count) for row_count in (1000, _ROW_COUNT)
            )
            startup_seconds, total_seconds, duckdb_seconds = measure_min_times(
                partial(_run_detector, small_path, directory),
                partial(_run_detector, large_path, directory),
                partial(_scan_with_duckdb, large_path),
                round_count=4,
            )
            rates = _ROW_COUNT / (total_seconds - startup_seconds), _ROW_COUNT / duckdb_seconds
            yield (
                extension,
                *(f"{rate:,.0f}" for rate in rates),
                f"{rates[0] / rates[1]:.0%}",
                _run_detector(large_path, directory)[1],
            )


def benchmark_file_size():
    yield "CSV", "seconds", "peak MB"
    with tempfile.TemporaryDirectory() as directory:
        header, body = _write_input(Path(directory, "part.csv"), _ROW_COUNT).read_bytes().split(b"\n", 1)
        for copy_count in 4, 40:
            with Path(directory, "all.csv").open("wb") as file:
                file.writelines([header + b"\n", *[body] * copy_count])
            seconds, peak_mb = _run_detector(Path(directory, "all.csv"), directory)
            yield f"{len(body) * copy_count / 1e9:.1f} GB", f"{seconds:.1f}", peak_mb


def benchmark_startup():
    yield "command", "seconds"
    with tempfile.TemporaryDirectory() as directory:
        small_path = _write_input(Path(directory, "small.csv"), 1000)
        yield "`streamkm --help`", f"{min(run_command('--help')[0] for _ in range(5)):.2f}"
        yield "a run on 1,000 records", f"{min(run_command('run', small_path)[0] for _ in range(3)):.2f}"
        yield (
            "the same, with nothing compiled",
            f"{run_command('run', small_path, env=os.environ | {'NUMBA_CACHE_DIR': directory})[0]:.1f}",
        )


TABLES = {"formats": benchmark_formats, "growth": benchmark_file_size, "start_up": benchmark_startup}
