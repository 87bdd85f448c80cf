"""`streamkm report`, and the decimated history that it plots."""

import os
import re
import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from harness import format_jsonl, make_card_payments, make_payments, read_jsonl, require_programs

from streamkm.pipeline.history import DecimatedHistory

#: A field name that contains both HTML and Matplotlib's math markup.
MARKUP_FIELD_NAME = "<script>x()</script>$\\bad$"
#: A page that loads the report in an iframe, then replaces its own body with what the browser rendered.
PROBE_PAGE = """<iframe src="report.html" onload="const page = this.contentDocument; document.body.textContent =
  `drawn=${[...page.images].filter(image => image.naturalWidth).length} scripts=${page.scripts.length} ` +
  `fetched=${this.contentWindow.performance.getEntriesByType('resource').length} ${page.body.innerText}`"></iframe>"""
CHROMIUM_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
    " --disable-sync --allow-file-access-from-files --user-data-dir=profile --dump-dom"
)


def test_report_renders_offline_with_escaped_field_names(run_cli):
    require_programs("chromium")
    records = [
        {MARKUP_FIELD_NAME if name == "amount" else name: value for name, value in record.items()}
        for record in make_payments(5000, outlier_indices=range(3000, 5000, 40))
    ]
    Path("in.jsonl").write_text(format_jsonl(records))
    run_cli("run in.jsonl --state s --algorithm isodata -k 5")
    run_cli("report s -o report.html")
    Path("probe.html").write_text(PROBE_PAGE)
    flags = CHROMIUM_FLAGS.split() + (["--no-sandbox"] if os.geteuid() == 0 else [])
    dom = subprocess.run(
        ["chromium", *flags, Path("probe.html").absolute().as_uri()], capture_output=True, text=True, timeout=90
    ).stdout
    image_count = Path("report.html").read_text().count("<img")
    assert image_count >= 5
    assert f"drawn={image_count} scripts=0 fetched=0" in dom
    assert "&lt;script&gt;x()&lt;/script&gt;$\\bad$ 9,000, usually" in dom
    assert "5,000 records, 3 clusters" in dom


@pytest.mark.parametrize("records", [[{"a": 1.5}], [{"a": 1.5, "b": None}] * 2000, [{"a": i % 5} for i in range(10)]])
def test_report_handles_degenerate_stream(run_cli, records):
    Path("in.jsonl").write_text(format_jsonl(records))
    run_cli("run in.jsonl --state s")
    run_cli("report s")
    assert f"{len(records):,} records" in Path("report.html").read_text()


def test_report_overwrites_only_earlier_report(run_cli):
    Path("in.jsonl").write_text(format_jsonl(make_payments(10)))
    run_cli("run in.jsonl --state s")
    for _ in range(2):
        assert "wrote report.html" in run_cli("report s").err
    assert "is not a streamkm report" in run_cli("report s -o in.jsonl", status=1).err


def test_keyed_report_sections_match_run(run_cli):
    frame = make_card_payments(9000)
    frame.loc[3000::150, "amount"] = 2500.0
    frame.loc[3000::150, "card"] = 4580 + np.arange(40) % 20
    frame.loc[8000:8003, ["card", "amount"]] = 4401, 900.0
    frame[:6000].to_csv("in.csv", index=False)
    command = "run in.csv --key card --state s --alerts a.jsonl"
    run_cli(command)
    dismissed_ids = [alert["alert_id"] for alert in read_jsonl("a.jsonl") if alert["record"]["amount"] == 2500]
    Path("verdicts.jsonl").write_text(
        format_jsonl({"alert_id": alert_id, "label": False} for alert_id in dismissed_ids)
    )
    frame.to_csv("in.csv", index=False)
    run_cli(command, "--feedback", "verdicts.jsonl")
    run_cli("report s")
    page = " ".join(Path("report.html").read_text().split())
    assert re.findall("<h2>(.*?)</h2>", page)[:4] == [
        "Incidents",
        "Main features over time",
        "Keys with most alerts",
        "Effect of verdicts",
    ]
    top_key, alert_count = Counter(alert["key"] for alert in read_jsonl("a.jsonl")).most_common(1)[0]
    assert f"</tr> <tr><td>{top_key}</td><td>{alert_count}</td>" in page
    assert f"confirmed 0 alerts and dismissed {len(dismissed_ids)}." in page
    assert int(re.search(r"Those verdicts have suppressed (\d+) alerts", page)[1]) >= 10


@pytest.mark.parametrize("batch_size", [30_000, 777])
def test_history_keeps_same_bounded_sample_for_any_batch_size(rng, batch_size):
    values = rng.normal(size=(30_000, 2))
    score_ratios = np.abs(values[:, 0]) / 2
    history = DecimatedHistory.for_features(["a", "b"])
    for start in range(0, len(values), batch_size):
        rows = slice(start, start + batch_size)
        history.add(start, np.empty(0), score_ratios[rows], values[rows])
    assert history.normal[:, 3:].tolist() == values[::8][score_ratios[::8] <= 1].tolist()
    assert history.alerts[:, 0].tolist() == np.argsort(-score_ratios)[:512].tolist()
