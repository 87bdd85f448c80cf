"""Runs benchmark suites, and rewrites their tables in docs/benchmarks.md.

A suite is a module whose `TABLES` maps each table's name to a generator of its rows, header first.
"""

import argparse
import importlib
import re
from pathlib import Path

DOCUMENT_PATH = Path(__file__).parents[1] / "docs" / "benchmarks.md"
#: For each suite, whether it needs the public data sets.
SUITES = {
    "speed": False,
    "machines": False,
    "batch": True,
    "one_pass": True,
    "paper": True,
    "detection": True,
    "signals": True,
    "keys": True,
    "wide": True,
    "files": False,
    "topics": False,
    "cluster": True,
}

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}, or suite.table; all by default")
parser.add_argument("--data", type=Path, help="the directory of public data sets")
options = parser.parse_args()

for selector in options.suites or SUITES:
    suite_name, _, selected_table = selector.partition(".")
    needs_data = SUITES[suite_name]
    if needs_data and not options.data:
        print(f"skipping {suite_name}, which needs --data")
        continue
    for table_name, generate_rows in importlib.import_module(f"benchmarks.{suite_name}").TABLES.items():
        if selected_table in ("", table_name):
            header, *rows = generate_rows(options.data) if needs_data else generate_rows()
            table = "".join(f"| {' | '.join(map(str, row))} |\n" for row in [header, ["---"] * len(header), *rows])
            marker = f"<!-- {suite_name}.{table_name} -->\n"
            print(marker + table, flush=True)
            DOCUMENT_PATH.write_text(re.sub(rf"(?<={re.escape(marker)})(\|.*\n)*", table, DOCUMENT_PATH.read_text()))
