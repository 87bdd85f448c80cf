import re
import runpy
import sys

import pytest
from harness import ROOT


@pytest.fixture
def run_example(run_cli, monkeypatch, capfd):
    """Runs a script of examples/ in a temporary directory, and returns its standard output."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setenv("MPLBACKEND", "agg")

    def run_script(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
        return capfd.readouterr().out

    return run_script


def extract_numbers(pattern, text):
    return [float(match.replace(",", "")) for match in re.findall(pattern, text)]


def test_card_fraud_labels_raise_recall_at_the_same_alert_rate(run_example, broker):
    output = run_example("card_fraud", broker.address)
    detected_counts, fraud_counts, false_alert_counts = (
        extract_numbers(pattern, output) for pattern in (r"(\d+) of", r"(\d+) frauds", r"(\d+) false")
    )
    assert detected_counts[1] > 0.8 * fraud_counts[1] > 100
    assert detected_counts[1] / fraud_counts[1] > detected_counts[0] / fraud_counts[0]
    assert false_alert_counts[1] < 1.25 * false_alert_counts[0]
    assert re.search(r"amount [\d.]+ on key c\d+, usually", output)


@pytest.mark.parametrize(
    ("name", "pattern", "minimums"),
    [
        ("river_pipeline", r"SGDKMeans: .* ([\d.]+)", [0.35]),
        ("outliers_2d", r"(\d+) of 60", [35]),
        ("digits", r"([\d.]+)% right", [73, 93]),
        ("colours", r"PSNR ([\d.]+)", [28]),
        ("topics", r"(\d+)% of the last", [90]),
        ("documents", r"(\d+)% are with", [80]),
    ],
)
def test_example_reaches_minimum_quality(run_example, name, pattern, minimums):
    values = extract_numbers(pattern, run_example(name))
    assert all(value >= minimum for value, minimum in zip(values, minimums, strict=True))


def test_textures_global_kmeans_has_lower_error_than_random_initialization(run_example):
    random_error, fast_error, kdtree_error = extract_numbers(r"error ([\d,]+)", run_example("textures"))
    assert max(fast_error, kdtree_error) < random_error


def test_isodata_reports_split_then_merge(run_example):
    assert re.findall("^(split|merge|drop)", run_example("isodata"), re.MULTILINE) == ["split", "merge"]


def test_isodata_selects_four_clusters_while_split(run_example):
    assert "Selection(k=4" in run_example("isodata")
