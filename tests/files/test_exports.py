"""Exports from banks, data loggers and dashboards are read with the correct values."""

import json
import lzma
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from reading import read_file

from streamkm.errors import InputError

_rng = np.random.default_rng(1)
FRAME = pd.DataFrame({"price": _rng.uniform(5, 900, 80).round(2), "boxes": _rng.integers(1, 40, 80)})
ROWS = list(FRAME.itertuples(index=False))
TOTALS = f"{FRAME.price.sum():.2f},{FRAME.boxes.sum()}"


def format_lines(template, rows=ROWS):
    return "".join(template.format(n=n, price=price, boxes=boxes) + "\n" for n, (price, boxes) in enumerate(rows, 1))


NUMERIC_LINES = format_lines("{price},{boxes}")
LINES_WITH_IDS = format_lines("r{n}x,{price},{boxes}")
TEXT_EXPORTS = {
    "a title with commas": "Sales, north, all shops, May\nprice,boxes\n" + NUMERIC_LINES,
    "balances above the header": "Opening,120.50,\nClosing,99.10,\n\nref,price,boxes\n" + LINES_WITH_IDS,
    "rows of units": '"TOA5","a","b","c","d"\n"price","boxes"\n"EUR","pcs"\n"Avg","Smp"\n' + NUMERIC_LINES,
    "a header in comments": "#path\tx\n#fields\tprice\tboxes\n#types\tdouble\tcount\n"
    + format_lines("{price}\t{boxes}")
    + "#close\t2026\n",
    "row names": '"price" "boxes"\n'.replace(" ", ",") + format_lines('"{n}",{price},{boxes}'),
    "multiline cells": "price,boxes,note\n" + format_lines('{price},{boxes},"a\nb, c\nd\ne"'),
    "escaped quotes": "price,boxes,note\n" + format_lines('{price},{boxes},"a 5\\" pipe"'),
    "trailing empty cells omitted": "price,boxes,note\n"
    + format_lines("{price},{boxes},late", ROWS[:9])
    + format_lines("{price},{boxes}", ROWS[9:]),
    "a repeated header": "price,boxes\n"
    + format_lines("{price},{boxes}", ROWS[:50])
    + "Boxes,Price\n"
    + format_lines("{boxes},{price}", ROWS[50:]),
    "totals and a footer": f"ref,price,boxes\n{LINES_WITH_IDS}Total,{TOTALS}\n\nPrinted on Monday\n",
    "subtotals": "ref,shop,price,boxes\n"
    + "".join(
        format_lines("r{n}x,North,{price},{boxes}", ROWS[n : n + 10]) + "Subtotal,,4100.5,190\n"
        for n in range(0, 80, 10)
    ),
    "totals in Finnish": f"ref,price,boxes\n{LINES_WITH_IDS}Yhteensä,{TOTALS}\n",
    "a last record named Sum": "ref,price,boxes\n" + LINES_WITH_IDS.replace("r80x", "Sum"),
    "a shop named Total Wine": "ref,shop,town,price,boxes\n"
    + format_lines("r{n}x,Corner,Ely,{price},{boxes}", ROWS[:79])
    + format_lines("r80x,Total Wine,,{price},{boxes}", ROWS[79:]),
    "currency abbreviations": "price,boxes\n" + format_lines("Rs. {price},{boxes}"),
    "formulas": "price,boxes\n" + format_lines('"=""{price}""",{boxes}'),
    "pandas columns orientation": FRAME.to_json(),
    "pandas split orientation": FRAME.to_json(orient="split"),
    "records keyed by id": json.dumps({f"r{n}x": row for n, row in enumerate(FRAME.to_dict("records"))}, indent=1),
    "an API response": json.dumps({"page": 1, "links": {"next": None}, "result": {"rows": FRAME.to_dict("records")}}),
}


def assert_file_equals_frame(path):
    result = read_file(path)
    assert result.schema.numeric == list(FRAME)
    assert result.values.tolist() == FRAME.to_numpy().tolist()


@pytest.mark.parametrize("name", TEXT_EXPORTS)
def test_text_export_is_read(tmp_path, name):
    (tmp_path / "export").write_text(TEXT_EXPORTS[name])
    assert_file_equals_frame(tmp_path / "export")


def test_workbook_sheets_with_same_header_are_concatenated(tmp_path):
    with pd.ExcelWriter(tmp_path / "a.xlsx") as workbook:
        pd.DataFrame({"About": ["sales"]}).to_excel(workbook, sheet_name="cover", index=False)
        FRAME[:30].to_excel(workbook, sheet_name="May", index=False, startrow=2)
        FRAME[30:].to_excel(workbook, sheet_name="June", index=False)
    assert_file_equals_frame(tmp_path / "a.xlsx")


def test_parquet_dataset_includes_partition_columns(tmp_path):
    nested_timestamps = pa.StructArray.from_arrays(
        [pa.array(np.arange(80) + 17 * 10**17 + 1, pa.timestamp("ns"))], ["at"]
    )
    table = pa.table(FRAME).append_column("meta", nested_timestamps).append_column("shop", [["a"] * 30 + ["b"] * 50])
    pq.write_to_dataset(table, tmp_path / "parts", partition_cols=["shop"])
    (tmp_path / "parts" / "_SUCCESS").touch()
    schema, values, _, _ = read_file(tmp_path / "parts", categorical=["shop"])
    assert schema.features == ["shop", "price", "boxes"]
    assert values[:, 1:].tolist() == FRAME.to_numpy().tolist()
    assert (values[:, 0] == values[0, 0]).sum() == 30


def test_unsupported_format_is_named_in_error(tmp_path):
    pyarrow.feather.write_feather(FRAME, tmp_path / "Arrow")
    (tmp_path / "xz").write_bytes(lzma.compress(NUMERIC_LINES.encode()))
    with zipfile.ZipFile(tmp_path / "zip", "w") as archive:
        archive.writestr("a.csv", NUMERIC_LINES)
    for name in ("Arrow", "xz", "zip"):
        with pytest.raises(InputError, match=f" is .*{name}"):
            read_file(tmp_path / name)


@pytest.mark.parametrize(
    ("template", "cell", "expected"),
    [
        ("{}", "3.90 K", 3900),
        ("{}", '"1,385"', 1385),
        ("{}", "1,385.50", 1385.5),
        ("{}", '"£6,652"', 6652),
        ("{}", "12.50 DR", -12.5),
        ("${}", "$-", 0),
        ("{} MiB", "1.5 GiB", 1536),
        ("{} ms", "1.2 s", 1200),
        ("{} s", "1h 5m", 3900),
        ("{}", "#DIV/0!", np.nan),
        ("{}", "-200.0", np.nan),
    ],
)
def test_late_cell_in_another_number_format_is_parsed(tmp_path, template, cell, expected):
    rows = [f"{template.format(n * 37 % 700)},{n % 7}," for n in range(700)]
    (tmp_path / "t.csv").write_text("\n".join(["load,kids,note", *rows, f"{cell},3,", *rows[:9]]))
    values = read_file(tmp_path / "t.csv", missing=["-200"]).values
    np.testing.assert_allclose(values[700], [expected, 3])


def write_integer_csv(last_line):
    rows = [f"{n * 37 % 900};{n % 7}" for n in range(900)]
    Path("t.csv").write_text("\n".join(["a;b", *rows, last_line]))


def test_late_ambiguous_thousands_separator_requires_decimal_option(run_cli):
    write_integer_csv("7.953;2")
    assert "t.csv:902: 'a' is '7.953'" in run_cli("run t.csv", status=1).err
    assert run_cli("run t.csv --decimal ,").rows[-1]["record"]["a"] == 7953


def test_infinity_alerts(run_cli):
    write_integer_csv("Infinity;2")
    assert run_cli("run t.csv").rows[-1]["position"] == "t.csv:902"


@pytest.mark.parametrize(
    ("header", "time_format"),
    [
        ("at", "%Y%m%d%H%M%S"),
        ("at", '"%m/%d/%Y, %I:%M:%S %p"'),
        ("at", '"%b %d, %Y @ %H:%M:%S.000"'),
        ("at", "%d/%b/%Y:%H:%M:%S +0000"),
        ("day,clock", "%Y-%m-%d,%H:%M:%S"),
    ],
)
def test_event_time_format_is_inferred(run_cli, header, time_format):
    times = pd.date_range("2026-03-13 08:26:05", periods=701, freq="min").strftime(time_format)
    values = [*np.random.default_rng(0).normal(50, 3, 700).round(2), 9000]
    Path("t.csv").write_text("\n".join([f"{header},v", *map("{},{}".format, times, values, strict=True)]))
    assert run_cli(f"run t.csv --time {header}").rows[-1]["time"].startswith("2026-03-13T20:06:05")


def test_duplicate_column_names_get_unique_suffixes(tmp_path):
    (tmp_path / "t.csv").write_text("a,a,a_2\n1.5,2.5,3.5\n4.5,5.5,6.5\n")
    schema, values, _, _ = read_file(tmp_path / "t.csv")
    assert schema.numeric == ["a", "a_2", "a_2_2"]
    assert values.tolist() == [[1.5, 2.5, 3.5], [4.5, 5.5, 6.5]]


def test_unitless_numbers_are_converted_to_field_unit(tmp_path):
    rows = [{"views": f"{n % 7 + 1}.5 K"} for n in range(600)] + [{"views": 900}] * 30_000
    (tmp_path / "t.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    values = read_file(tmp_path / "t.jsonl").values[:, 0]
    assert values[600:] / values[0] == pytest.approx(0.6)


def test_coincidental_sum_with_missing_value_is_not_a_total(tmp_path):
    (tmp_path / "t.csv").write_text("a,n,b\n7.5,6,0.7\n2.5,4,0.1\n1.5,3,0.2\n5.5,13,\n")
    assert read_file(tmp_path / "t.csv").rejects == {}
