"""`streamkm inspect` and `streamkm report`."""

import logging
from pathlib import Path
from typing import Any

import msgspec

from streamkm.anomaly.incidents.text import format_duration, format_value, pluralize
from streamkm.checkpoint import files
from streamkm.checkpoint.directory import CheckpointDirectory
from streamkm.checkpoint.jobs import restore_job
from streamkm.cli.compilation import monitor_compilation
from streamkm.cli.console import escape_control_characters, print_table
from streamkm.errors import InputError, SnapshotError, UsageError
from streamkm.monitoring.keys import describe_key
from streamkm.monitoring.overview import build_overview, format_distinguishing_features, format_record
from streamkm.pipeline.job import Job
from streamkm.schema.names import split_items

log = logging.getLogger(__name__)

#: With more features than this, the cluster table shows only each cluster's distinguishing features.
_MAX_FEATURE_COLUMNS = 6
_MAX_INCIDENT_ROWS = 10
#: Trusted groups are shown in addition to this many of the largest.
_MAX_GROUP_ROWS = 5
_INCIDENT_COLUMNS = ["started", "state", "kind", "text"]


def _load_job(path: Path) -> Job:
    """Load the job from `path`, a snapshot file or a state directory."""
    return restore_job(files.read(path)) if path.is_file() else CheckpointDirectory(path).load()


def inspect_job(path: Path, as_json: bool) -> None:
    """Print the counts, incidents, clusters and alert groups of the job at `path`."""
    job = _load_job(path)
    overview = build_overview(job.build_view(), job.statistics)
    if as_json:
        _print_json(overview)
        return
    alerts_text = f" {overview['alerts']:,} alerts," if overview.get("alerting", True) else ""
    print(f"{overview['records']:,} records,{alerts_text} {overview['rejects']:,} rejected")
    for name in ("keys", "verdicts"):
        if overview.get(name):
            print(f"{name}: {', '.join(f'{count:,} {category}' for category, count in overview[name].items())}")
    print()
    _print_incidents(overview["incidents"])
    _print_clusters(overview)
    record_rows = [
        [cluster["id"], format_record(record)]
        for cluster in overview["clusters"]
        for record in cluster["typical_records"]
    ]
    if record_rows:
        print_table("Typical records", ["cluster", "record"], record_rows)
    group_rows = [
        [group["id"], group["alerts"], group["first"], group["last"], "yes" if group["trusted"] else ""]
        for rank, group in enumerate(overview["groups"])
        if group["trusted"] or rank < _MAX_GROUP_ROWS
    ]
    if group_rows:
        print_table("Largest alert groups", ["group", "alerts", "first record", "last record", "trusted"], group_rows)


def _print_json(document: dict[str, Any]) -> None:
    print(msgspec.json.format(msgspec.json.encode(document).decode()))


def _print_incidents(incidents: list[dict[str, Any]]) -> None:
    if incidents:
        rows = [[incident[name] for name in _INCIDENT_COLUMNS] for incident in incidents[-_MAX_INCIDENT_ROWS:]]
        print_table("Latest incidents", _INCIDENT_COLUMNS, rows)


def _print_clusters(overview: dict[str, Any]) -> None:
    show_centers = len(overview["features"]) <= _MAX_FEATURE_COLUMNS
    rows = []
    for cluster in sorted(overview["clusters"], key=lambda cluster: -cluster["share"]):
        if show_centers:
            cells = list(map(format_value, cluster["center"].values()))
        else:
            cells = [format_distinguishing_features(cluster, overview["typical"])]
        rows.append([cluster["id"], f"{cluster['share']:.1%}", *cells])
    columns = overview["features"] if show_centers else ["distinguishing features"]
    print_table("Clusters", ["id", "share", *columns], rows)


def inspect_key(path: Path, key: str, as_json: bool) -> None:
    """Print the statistics and incidents of `key` in the job at `path`."""
    job = _load_job(path)
    if job.statistics.shards:
        raise InputError("this job runs on Spark, and its keys are in its shards, not in the snapshot")
    if job.schema and job.schema.key:
        parts = split_items(key) if job.schema.key_fields else [key]
        if len(parts) != len(job.schema.key_names):
            raise InputError(f"--key must have one value for each of the fields {job.schema.key}, not {key!r}")
        key = job.schema.format_key(parts) or ""
    summary = describe_key(job.detector, key)
    if as_json:
        _print_json(summary)
        return
    parts = [f"key {summary['key']}: {pluralize(summary['records'], 'record')}"]
    if summary["last"] is not None:
        parts.append(f"the last at {summary['last']}")
    if (gap := summary["usual_gap"]) is not None:
        parts.append(f"usually {format_duration(gap) if summary['timed'] else pluralize(round(gap), 'record')} apart")
    if summary["followed"]:
        parts.append("modelled as a time series")
    print(escape_control_characters(", ".join(parts)))
    if summary["hours"]:
        print(f"hours of the day: {', '.join(map(str, summary['hours']))}")
    print(f"evidence at its last record: {summary['evidence']:.1f}\n")
    rows = []
    for name, baseline in summary["features"].items():
        spread = "constant" if baseline.get("fixed") else baseline.get("spread")
        rows.append([name, format_value(baseline["usual"]), spread, baseline.get("last")])
    print_table("", ["feature", "usual", "spread", "last"], rows)
    _print_incidents(summary["incidents"])


def write_report(path: Path, output_path: Path) -> None:
    """Write the report on the job at `path` to `output_path`. Only an earlier report is overwritten."""
    try:
        from streamkm.monitoring.report import GENERATOR, render_report
    except ImportError:
        raise UsageError("`streamkm report` needs the `plots` extra to be installed") from None
    job = _load_job(path)
    view = job.build_view()
    if view is None:
        raise SnapshotError(f"the snapshot in {path} contains no model yet, so there is nothing to report")
    if output_path.is_file() and output_path.stat().st_size and not _is_report(output_path, GENERATOR):
        raise InputError(f"{output_path} already exists and is not a streamkm report; choose another --output")
    with monitor_compilation():
        page = render_report(view, job.statistics, path.resolve().name, has_id_field=bool(job.schema and job.schema.id))
    files.write_atomically(output_path, page.encode())
    log.info("wrote %s", output_path)


def _is_report(path: Path, generator: str) -> bool:
    """Return whether the head of the file at `path` contains the `generator` tag."""
    with path.open("rb") as file:
        return generator.encode() in file.read(1000)
