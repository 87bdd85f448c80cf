"""Timing functions and data sets that the suites share."""

import subprocess
import sys
import time

import numpy as np
from scipy.stats import gmean

from streamkm import kmeans

CLUSTERING_SETS = ["s1", "s3", "a3", "unbalance", "d31", "birch1"]


def time_call(function):
    """Return the duration of `function()` in seconds, and its result."""
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def measure_min_times(*functions, round_seconds=0.1, round_count=3):
    """Return the minimum duration of each of `functions`, each repeated for `round_seconds` in `round_count` rounds.

    The functions run round-robin, so that transient load affects them equally. One that has run at least twice, for 8
    seconds in total, is skipped. A pause before each lets idle worker threads stop spinning.
    """
    all_durations = [[] for _ in functions]
    for _ in range(round_count):
        for function, durations in zip(functions, all_durations, strict=True):
            if sum(durations) < 8 or len(durations) < 2:
                time.sleep(0.1)
                deadline = time.perf_counter() + round_seconds
                while time.perf_counter() < deadline:
                    durations.append(time_call(function)[0])
    return [min(durations) for durations in all_durations]


def measure_min_time(function):
    return measure_min_times(function)[0]


def format_speedup(ratio):
    return f"{ratio:.0f}x" if ratio >= 20 else f"{ratio:.1f}x" if ratio >= 1.95 else f"{ratio:.2f}x"


def format_speedup_summary(ratios):
    """Format the geometric mean and the minimum of `ratios`."""
    return f"**{format_speedup(gmean(ratios))}** (least {format_speedup(min(ratios))})"


def generate_mixture(row_count, d, k, dtype="f8", seed=0):
    """Return `row_count` rows from a mixture of `k` unit-variance Gaussians in `d` dimensions."""
    rng = np.random.default_rng(seed)
    return rng.normal(0, 3, (k, d)).astype(dtype)[rng.integers(k, size=row_count)] + rng.standard_normal(
        (row_count, d), dtype
    )


def convert_to_dicts(rows):
    names = [f"f{j}" for j in range(rows.shape[1])]
    return [dict(zip(names, row, strict=True)) for row in rows.tolist()]


def load_clustering_set(data_directory, name):
    """Return the rows sorted by true label, k, and the inertia of Lloyd's algorithm from the class means."""
    rows, labels = (np.loadtxt(data_directory / "clustering" / f"{name}.{suffix}.gz") for suffix in ("data", "labels0"))
    means = np.array([rows[labels == label].mean(axis=0) for label in np.unique(labels)])
    return (rows[labels.argsort(kind="stable")], len(means), kmeans(rows, len(means), init=means, tol=0).inertia)


def build_command(*arguments):
    return [sys.executable, "-m", "streamkm", *map(str, arguments)]


def run_command(*arguments, **popen_options):
    """Run streamkm with `arguments`. Return its wall time in seconds and its peak resident memory in MB."""
    start = time.perf_counter()
    process = subprocess.Popen(
        build_command(*arguments), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **popen_options
    )
    peak_mb = 0
    while process.poll() is None:
        peak_mb = max(peak_mb, read_memory_mb(process, "VmHWM"))
        time.sleep(0.01)
    assert process.returncode == 0, arguments
    return time.perf_counter() - start, peak_mb


def read_memory_mb(process, field="VmRSS"):
    """Return `field` of the /proc status of `process` in MB, or 0 if the field is absent."""
    with open(f"/proc/{process.pid}/status") as status_file:
        return next((int(line.split()[1]) // 1024 for line in status_file if line.startswith(field)), 0)
