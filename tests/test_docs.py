"""Checks the links, options, commands and snippets in the docs. As a script, it regenerates the options table."""

import dataclasses
import re
import shlex
from pathlib import Path

import pytest

from streamkm.anomaly.config import PARAMETERS
from streamkm.anomaly.results import BASELINE_NAMES, SUPPRESSION_REASONS, TERM_NAMES
from streamkm.cli.app import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def render_options_table(text):
    """Return `text` with the table after its `<!-- options -->` marker generated from the `run` command."""
    rows = ["| Group | Option | Meaning | Default |", "|---|---|---|---|"]
    for argument in app["run"].assemble_argument_collection(
        default_parameter=app.default_parameter, parse_docstring=True
    ):
        if argument.name.startswith("-") and not argument.children and argument.name != "--source":
            group = argument.parameter.group[0].name.replace("Parameters", "")
            choices = ", ".join(f"`{choice}`" for choice in argument.get_choices() or ())
            description = argument.parameter.help + (f" One of {choices}." if choices else "")
            format_default = argument.parameter.show_default
            default = f"`{format_default(None)}`" if callable(format_default) else ""
            names = ", ".join(f"`{name}`" for name in argument.names)
            rows.append(f"| {group} | {names} | {description} | {default} |")
    return re.sub(r"(?<=<!-- options -->\n)(\|.*\n)*", lambda _: "\n".join(rows) + "\n", text)


def test_options_table_is_up_to_date():
    text = (ROOT / "docs/command-line.md").read_text()
    assert "`--alert-rate`" in text
    assert text == render_options_table(text)


def test_documented_options_exist(run_cli):
    help_text = "".join(run_cli(f"{command} --help").out for command in app if not command.startswith("-"))
    flags = set(re.findall(r"--[a-z][a-z-]+", help_text)) | {"--help"}
    for page in PAGES:
        assert set(re.findall(r"`(--[a-z][a-z-]+)", page.read_text())) <= flags, page.name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_anchors_name_a_heading(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / (target or page.name)).read_text(), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], target


def test_documented_parameters_exist():
    groups = dataclasses.asdict(PARAMETERS)
    names = re.findall(rf"\b({'|'.join(groups)})\.(?!md)([a-z_]+)", (ROOT / "docs/detector.md").read_text())
    assert names
    assert [f"{group}.{name}" for group, name in names if name not in groups[group]] == []


@pytest.mark.parametrize(
    ("page_name", "values"), [("detector", TERM_NAMES), ("alerts", BASELINE_NAMES), ("alerts", SUPPRESSION_REASONS)]
)
def test_output_values_are_documented(page_name, values):
    text = (ROOT / f"docs/{page_name}.md").read_text()
    assert [value for value in values if value and f"`{value}`" not in text] == []


@pytest.mark.parametrize(
    "page", [page for page in PAGES if re.search("```(sh|python|toml)", page.read_text())], ids=lambda page: page.name
)
def test_code_blocks_run(page, run_cli, request, monkeypatch):
    import pandas as pd
    from broker import find_free_port
    from harness import make_card_payments, make_payments

    monkeypatch.setenv("MPLBACKEND", "agg")
    frame = pd.DataFrame(make_payments(1500, outlier_indices=range(700, 1500, 200)))
    frame.assign(fraud=(frame["amount"] > 9000) * 1).to_csv("payments.csv", index=False)
    make_card_payments(1500).eval("fraud = amount > 350").to_csv("cards.csv", index=False)
    frame = frame.drop(columns="id")
    namespace = {"frame": frame, "X": frame.to_numpy().copy(), "records": frame.to_dict("records")}
    for language, code in re.findall(r"```(sh|python|toml)\n(.*?)```", page.read_text(), re.DOTALL):
        if language == "python":
            exec(code, namespace)
        elif language == "toml":
            Path("job.toml").write_text(code)
            run_cli("run --config job.toml")
        for line in re.findall(r"^streamkm (.*)", code, re.MULTILINE) if language == "sh" else ():
            if "kafka://" in line:
                topics = request.getfixturevalue("topics")
                topics.send(name := topics.create(), namespace["records"])
                line = re.sub(r"kafka://\S+", topics.get_url(name), line).replace("9464", str(find_free_port()))
            run_cli("", *shlex.split(line))


if __name__ == "__main__":
    reference_page = ROOT / "docs/command-line.md"
    reference_page.write_text(render_options_table(reference_page.read_text()))
