"""The migrations, on cases that resuming the fixtures does not cover."""

import hashlib
import subprocess
import sys

import numpy as np
import pytest
from harness import format_jsonl
from scenarios import FORMAT_DIRECTORIES, RECORDS, STOP, read_fixture
from stored_data import decode_data, read_format_2_data

from streamkm import SnapshotError
from streamkm.anomaly.feedback.feedback import _synthesize_alerts
from streamkm.anomaly.feedback.rules import SuppressionRule
from streamkm.checkpoint import container
from streamkm.checkpoint.jobs import decode_job
from streamkm.checkpoint.migrations import format_2, from_format_2
from streamkm.checkpoint.migrations.suppression_rules import build_suppression_rule
from streamkm.schema.categories import hash_category


def test_migrations_import_no_live_class():
    """The package `streamkm.checkpoint.migrations` is frozen only if it depends on nothing that changes."""
    script = "import sys, streamkm.checkpoint.migrations; print(*[name for name in sys.modules if 'streamkm.' in name])"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert container.FORMAT_VERSION == 3, "the migration to format 3 needs a frozen copy of the `stored` package"
    frozen_prefixes = tuple(f"streamkm.checkpoint.{name}" for name in ("migrations", "stored", "validation"))
    assert {name for name in modules if not name.startswith(frozen_prefixes)} == {
        "streamkm.errors",
        "streamkm.checkpoint",
    }


def test_every_renamed_key_exists_in_format_2():
    keys_in_no_fixture = {
        "SparseLearner": ["sums", "weights", "squares", "records", "clock", "boost", "first", "first_weights"],
        "Held": ["positions", "records", "generation"],
    }
    stored_keys = {(name, key) for name, keys in keys_in_no_fixture.items() for key in keys}
    for fixture_name in ("verdicts", "series-per-key", "long-vector", "cluster-warm-up", "ISODATA"):
        structs = from_format_2.collect_structs(read_format_2_data(fixture_name))
        stored_keys |= {(name, key) for name, struct in structs for key in struct}
    renamed_keys = {(name, key) for name, keys in from_format_2.RENAMED_KEYS.items() for key in keys}
    assert renamed_keys - stored_keys == set()


def test_renamed_column_applies_to_every_table_of_its_dtype(monkeypatch):
    renamed_keys = {"TRACE": {"level": "mean"}, "DEPTH": {"rest": "residual"}, "Context": {"depths": "seasonal"}}
    monkeypatch.setattr(from_format_2, "migrate_detector", lambda detector: detector)
    monkeypatch.setattr(from_format_2, "RENAMED_KEYS", renamed_keys)
    original = read_format_2_data("seasonal")["model"]["context"]
    migrated = from_format_2.migrate_snapshot(read_format_2_data("seasonal"))["model"]["context"]
    np.testing.assert_array_equal(migrated["features"]["trace"]["mean"], original["features"]["trace.level"])
    np.testing.assert_array_equal(migrated["seasonal"]["residual"]["mean"], original["depths"]["rest.level"])
    assert "level" not in migrated["features"]["trace"]


@pytest.mark.parametrize(("struct_name", "key"), [("FEATURE", "trace.mode"), ("Layout", "units"), ("Job", "sinks")])
def test_format_2_snapshot_with_a_missing_key_is_refused(struct_name, key):
    data = read_format_2_data("seasonal")
    del dict(format_2.iter_structs(data))[struct_name][key]
    with pytest.raises(SnapshotError, match=f"format 2.*missing.*`{key.rpartition('.')[2]}`"):
        decode_data(data, version=2)


def test_format_1_file_contents_become_digests():
    job = container.decode(read_fixture(FORMAT_DIRECTORIES[0], "trusted")).job
    (position,) = job.sources["files"].values()
    content = format_jsonl(RECORDS[:STOP]).encode()
    assert position["head"] == hashlib.sha256(content[: position["head_size"]]).digest()
    assert position["tail"] == hashlib.sha256(content[-position["tail_size"] :]).digest()
    assert [sink_state.keys() for sink_state in job.sinks.values()] == [{"length", "proof", "time"}] * 2


def test_format_1_categories_are_stored_under_their_current_keys():
    snapshot = container.decode(read_fixture(FORMAT_DIRECTORIES[0], "categories"))
    clusters = snapshot.model.population.clusters
    expected = {hash_category("present", text, {}) for text in ("True", "False")}
    assert set(clusters.kmeans.category_counts[1].keys) == expected
    assert set(clusters.recent.raw[:, 1]) == expected
    assert set(snapshot.model.feedback.alerts.raw[:, 1]) == expected
    assert {alert.raw[1] for alert in snapshot.job.statistics.recent_alerts} == expected
    assert expected < set(clusters.drift_monitor.scaling.category_keys) == clusters.kmeans.category_names.keys()


def test_aliased_category_that_is_unknown_to_the_drift_monitor_keeps_its_code():
    data = read_format_2_data("categories")
    scaling = data["model"]["phase"]["drift"]["scaling"]
    old_key, new_key = data["model"]["phase"]["baseline"]["counts"][1]["keys"][0].item(), 1.0
    is_kept = scaling["category_keys"] != old_key
    scaling |= {key: scaling[key][is_kept] for key in ("category_keys", "rarities")}
    data["model"]["aliases"] = {new_key: old_key}
    migrated = decode_data(data, version=2).model.population.clusters.drift_monitor.scaling
    assert (migrated.category_keys[0], migrated.code_keys[0]) == (new_key, old_key)
    assert migrated.rarities[0] == migrated.unseen[1]


def test_format_1_job_gets_a_random_salt():
    first, second = (container.decode(read_fixture(FORMAT_DIRECTORIES[0], "trusted")).job.salt for _ in range(2))
    assert len(first) == 16
    assert first != second


@pytest.mark.parametrize("has_stored_alerts", [True, False])
@pytest.mark.parametrize("name", ["trusted", "categories"])
def test_migrated_suppression_rule_equals_a_new_one(name, has_stored_alerts):
    baseline = read_format_2_data(name)["model"]["phase"]["baseline"]
    detector = decode_job(read_fixture(FORMAT_DIRECTORIES[1], name)).detector
    group = detector.population.groups.describe()[0]
    rows, alerts = detector.feedback.alerts.get_rows()
    members, alerts = rows[alerts["group"] == group["id"]], alerts[alerts["group"] == group["id"]]
    rows = members if has_stored_alerts else _synthesize_alerts(group, detector.population)[0]
    rule = SuppressionRule.from_alerts(rows, alerts, detector.population.categorical_count)

    group_index = baseline["groups"]["table"]["id"].tolist().index(group["id"])
    actual = build_suppression_rule(baseline, group_index, members if has_stored_alerts else members[:0])
    assert actual["group"] == {key: group[key] for key in ("id", "alerts", "first", "last")}
    assert actual["categories"] == rule.categories
    assert actual["main"] == rule.main_feature
    for key, values in {
        "low": rule.lower,
        "high": rule.upper,
        "optional": rule.is_optional,
        "center": rule.center,
    }.items():
        np.testing.assert_allclose(actual[key], values)
