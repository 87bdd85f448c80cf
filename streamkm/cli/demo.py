"""`streamkm demo`."""

import csv
import itertools
import json
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from streamkm import samples
from streamkm.cli.console import print_table
from streamkm.cli.options import DetectorOptions, InputOptions, KafkaOptions, OutputOptions, RuntimeOptions
from streamkm.cli.run import run_pipeline
from streamkm.errors import InputError

_PAYMENT_COUNT = 60_000
_CUSTOMER_COUNT = 20_000


def run_demo() -> None:
    """Print the faults injected into a generated stream, then the incidents that a run detects in it."""
    print("This data is generated: ten days of requests and latency on five hosts, with a daily cycle and four faults.")
    faults = [
        [f"{samples.compute_fault_start(day, hour):%Y-%m-%d %H:%M}", host, description]
        for description, (host, day, hour, _) in samples.FAULTS.items()
    ]
    print_table("Injected faults, not labelled in the data", ["started", "host", "fault"], faults)
    print("$ streamkm run hosts.csv --key host --incidents incidents.jsonl", flush=True)
    with tempfile.TemporaryDirectory() as directory:
        source_path = _write_csv(Path(directory, "hosts.csv"), samples.generate_host_metrics())
        incidents_path = Path(directory, "incidents.jsonl")
        output_options = OutputOptions(alerts=str(Path(directory, "alerts.jsonl")), incidents=str(incidents_path))
        run_pipeline(
            str(source_path),
            InputOptions(key="host"),
            DetectorOptions(),
            output_options,
            RuntimeOptions(),
            KafkaOptions(),
        )
        latest_rows = {row["incident_id"]: row for row in map(json.loads, incidents_path.read_text().splitlines())}
    rows = [
        [row["started"][: len("2026-01-31T12:00")].replace("T", " "), row["kind"], row["state"], row["text"]]
        for row in latest_rows.values()
    ]
    print()
    print_table("Detected incidents", ["started", "kind", "state", "description"], sorted(rows))


def save_samples(output_directory: Path) -> None:
    """Write the walk-throughs' data sets to `output_directory`. No existing file is overwritten."""
    payments = (payment | {"fraud": int(is_fraud)} for payment, is_fraud in samples.generate_payments())
    datasets = {
        output_directory / "cards.csv": itertools.islice(payments, _PAYMENT_COUNT),
        output_directory / "hosts.csv": samples.generate_host_metrics(),
        output_directory / "customers.csv": itertools.islice(samples.generate_customers(), _CUSTOMER_COUNT),
    }
    for path in filter(Path.exists, datasets):
        raise InputError(f"{path} already exists; choose another directory for --save")
    output_directory.mkdir(parents=True, exist_ok=True)
    print("wrote generated data to", ", ".join(str(_write_csv(path, records)) for path, records in datasets.items()))


def _write_csv(path: Path, records: Iterable[dict[str, Any]]) -> Path:
    rows = list(records)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    return path
