"""Runs the pages that show commands with their output. If REWRITE is set, outdated output is replaced in the page."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from harness import ROOT
from transcripts import find_mismatches

CONSOLE_BLOCK = re.compile(r"```console\n(\$ .*?)```", re.DOTALL)
DOCUMENTED_BROKER_ADDRESS = "127.0.0.1:9092"


def record_transcript(command, directory, environment, broker_address):
    """Run the shell `command` in `directory`, and return it with its output as a page would show them."""
    process = subprocess.run(
        ["bash", "-c", command.replace(DOCUMENTED_BROKER_ADDRESS, broker_address)],
        cwd=directory,
        env=environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    assert process.returncode == 0, process.stdout
    output = process.stdout.replace(broker_address, DOCUMENTED_BROKER_ADDRESS)
    lines = [line.rstrip() for line in output.splitlines() if line.strip() and "compiling" not in line]
    return "".join(f"{line}\n" for line in [f"$ {command}", *lines])


@pytest.mark.parametrize("page_name", ["card-fraud", "on-call", "segments", "output"])
def test_command_output_matches_page(page_name, tmp_path, webhook_server, request):
    page = ROOT / "docs" / f"{page_name}.md"
    text = page.read_text()
    broker_address = DOCUMENTED_BROKER_ADDRESS
    if DOCUMENTED_BROKER_ADDRESS in text:
        broker_address = request.getfixturevalue("broker").address
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PAGER_URL": webhook_server.url,
    }
    mismatches = []

    def run_block(block):
        commands = re.findall(r"^\$ (.*)", block[1], re.MULTILINE)
        actual = "".join(record_transcript(command, tmp_path, environment, broker_address) for command in commands)
        block_mismatches = find_mismatches(actual, expected=block[1])
        mismatches.extend(block_mismatches)
        return f"```console\n{actual}```" if block_mismatches else block[0]

    updated_text, block_count = CONSOLE_BLOCK.subn(run_block, text)
    assert block_count >= 4
    if page_name == "on-call":
        assert {body["kind"] for body in webhook_server.delivered_bodies} >= {"shift", "stuck", "silence"}
    if "REWRITE" in os.environ:
        page.write_text(updated_text)
    else:
        assert not mismatches, "".join(f"\n  actual: {actual}\nexpected: {expected}" for actual, expected in mismatches)
