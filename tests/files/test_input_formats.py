"""A table gives the same values in every common file format and dialect."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reading import read_file
from streamkm_connectors.files import open_file
from streamkm_connectors.files.cursor import Cursor
from streamkm_connectors.files.source import FileSource
from streamkm_connectors.files.text_options import TextOptions
from streamkm_connectors.files.text_reader import TextReader
from streamkm_connectors.formats.numbers import NumberFormat, parse_numbers

from streamkm.errors import InputError
from streamkm.schema.times import infer_time_format, parse_times

CSV_VARIATIONS = [
    "decimal comma",
    "bom",
    "quoted",
    "spaces",
    "blank rows",
    "empty columns",
    "title",
    "wide title",
    "no header",
    "currency",
    "unterminated",
    "multiline cells",
]


@pytest.fixture
def csv_path(tmp_path):
    return tmp_path / "t.csv"


def generate_table(seed, row_count):
    rng = np.random.default_rng(seed)
    values = np.column_stack(
        [rng.normal(0, 3000, row_count).round(2), rng.integers(-9, 9, row_count), rng.random(row_count).round(4)]
    )
    values[3:, 1:][rng.random((row_count - 3, 2)) < 0.1] = np.nan
    return values


def decode_numbers(batch, field):
    columns = batch.decode(lambda _: "number")
    return parse_numbers(columns.values[field], NumberFormat(columns.decimal_marks[field]))[0].tolist()


@settings(max_examples=80)
@given(
    seed=st.integers(0, 99),
    row_count=st.sampled_from([8, 90, 700]),
    delimiter=st.sampled_from(",;\t|"),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    missing_token=st.sampled_from(["", "NA", "none", "NaN", "#N/A"]),
    variations=st.sets(st.sampled_from(CSV_VARIATIONS)),
    suffix=st.sampled_from([".csv", ".txt", ".csv.gz", ".csv.zst"]),
    batch_size=st.sampled_from([7, 10**6]),
)
def test_csv_round_trips_in_any_dialect(
    tmp_path, seed, row_count, delimiter, newline, missing_token, variations, suffix, batch_size
):
    expected = generate_table(seed, row_count)

    def format_cell(value, column):
        if np.isnan(value):
            return missing_token
        text = f"${value:,.2f}" if "currency" in variations and column == 0 else f"{value:.10g}"
        return text.translate(str.maketrans(".,", ",.")) if "decimal comma" in variations else text

    def quote_cell(text):
        needs_quotes = "quoted" in variations or set(text) & {delimiter, '"'}
        return '"' + text.replace('"', '""') + '"' if needs_quotes else text

    rows = [
        [format_cell(value, j) for j, value in enumerate(row)]
        + ['said "hi",\nleft' if i % 5 == 2 and "multiline cells" in variations else "ok"]
        for i, row in enumerate(expected)
    ]
    has_header = "no header" not in variations
    rows = [["amount", "n", "ratio", "note"]] * has_header + rows
    if "empty columns" in variations:
        rows = [["", *row, ""] for row in rows]
    if "blank rows" in variations:
        rows = [padded_row for row in rows for padded_row in (row, [], [""] * len(row))]
    if has_header:
        wide_title = ["Sales"] + [""] * (len(rows[0]) - 1)
        rows = [["Report 2026"]] * ("title" in variations) + [wide_title] * ("wide title" in variations) + rows
    separator = f" {delimiter} " if "spaces" in variations else delimiter
    text = (
        "\ufeff" * ("bom" in variations)
        + newline.join(separator.join(map(quote_cell, row)) for row in rows)
        + newline * ("unterminated" not in variations)
    )
    with pa.output_stream(tmp_path / f"t{suffix}") as file:
        file.write(text.encode())
    result = read_file(tmp_path / f"t{suffix}", batch_size)
    assert result.rejects == {}
    np.testing.assert_array_equal(result.values, expected)
    assert not has_header or result.schema.numeric == ["amount", "n", "ratio"]


@given(
    seed=st.integers(0, 99),
    file_format=st.sampled_from(["lines", "array", "indented", "parquet"]),
    has_string_numbers=st.booleans(),
    has_lists=st.booleans(),
    batch_size=st.sampled_from([7, 10**6]),
)
def test_nested_records_round_trip_in_any_format(
    tmp_path, monkeypatch, seed, file_format, has_string_numbers, has_lists, batch_size
):
    monkeypatch.setattr(open_file, "CHUNK_BYTES", 3000)
    expected = generate_table(seed, 700)
    path = tmp_path / ("t.parquet" if file_format == "parquet" else "t.json")
    records = [
        {
            "after": {"amount": str(amount) if has_string_numbers else amount, "n": None if np.isnan(n) else int(n)},
            "ratio": ratio,
            **({"tags": [{"a": 1}]} if has_lists else {}),
        }
        for amount, n, ratio in expected.tolist()
    ]
    if file_format == "parquet":
        pq.write_table(pa.Table.from_pylist(records), path, row_group_size=300)
    elif file_format == "lines":
        path.write_text("\n".join(map(json.dumps, records)))
    else:
        path.write_text(json.dumps(records, indent=2 if file_format == "indented" else None))
    result = read_file(path, batch_size)
    assert (result.schema.numeric, result.rejects) == (["after.amount", "after.n", "ratio"], {})
    np.testing.assert_array_equal(result.values, expected)


def test_glob_matches_columns_across_dialects(tmp_path):
    (tmp_path / "1.csv").write_text("a,b\n1.5,20\n")
    (tmp_path / "2.csv").write_text("B;A\n40;3,5\n")
    (tmp_path / "3.csv").write_text("a,b\n")
    (tmp_path / "4.csv").write_text("a,b\n5.5,60\n")
    assert read_file(tmp_path / "*.csv", features=["A", "b"]).values.tolist() == [[1.5, 20], [3.5, 40], [5.5, 60]]


@pytest.mark.parametrize(("name", "header", "line"), [("t.csv", "a\n", "{}\n"), ("t.jsonl", "", '{{"a": {}}}\n')])
def test_float_after_million_integers_is_not_truncated(tmp_path, name, header, line):
    (tmp_path / name).write_text(header + (line.format(7) + line.format(3)) * 500_000 + line.format(2.5))
    assert read_file(tmp_path / name).values[-2:, 0].tolist() == [3, 2.5]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("$1,234.50", 1234.5),
        ("1.234,5 €", 1234.5),
        ("(12.5)", -12.5),
        ("-$3", -3),
        ("1 234 567", 1234567),
        ("1'234.5", 1234.5),
        ("12%", 0.12),
        ("\u22124", -4),
        ("\uff11\uff12\uff0e\uff15", 12.5),
        ("5-", -5),
        ("1,5e3", 1500),
        ("TRUE", 1),
        ("12,34,567.5", 1234567.5),
        ("1.234", 1.234),
        ("0,123", 0.123),
    ],
)
def test_formatted_number_is_parsed(text, expected):
    numbers, errors = parse_numbers(pa.array([text]))
    assert (numbers.tolist(), errors) == ([expected], {})


@pytest.mark.parametrize(
    "text", ["1.2.3", "12abc", "1,2,3", "--5", "2026-01-02", "18.00.00", "0x1f", "$", "1 2", "1_000", "(1"]
)
def test_invalid_number_is_rejected(text):
    assert "not a number" in parse_numbers(pa.array([text]))[1][0]


def test_ambiguous_decimal_comma_requires_decimal_option(csv_path):
    csv_path.write_text("a;b\n1,234;5\n7,500;3\n")
    with pytest.raises(InputError, match=r"t.csv:2: 'a' is '1,234'.*--decimal"):
        read_file(csv_path)
    assert [read_file(csv_path, decimal=mark).values[0, 0] for mark in ".,"] == [1234, 1.234]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_non_utf8_file_requires_encoding_option(csv_path, encoding):
    csv_path.write_text("größe\n1.5\n4\n", encoding)
    with pytest.raises(InputError, match=r"not UTF-8.*--encoding"):
        read_file(csv_path)
    assert read_file(csv_path, encoding=encoding).schema.numeric == ["größe"]


@pytest.mark.parametrize(
    "text",
    [
        "2026-03-25T14:30:00Z",
        "2026-03-25 15:30:00+01:00",
        "2026-03-25 14:30",
        "25/03/2026 14:30",
        "3/25/26 2:30 PM",
        "25.03.2026 14.30.00",
        "2026/03/25 14:30:00.000",
        "25 Mar 2026 14:30",
        "March 25, 2026 14:30",
        "Wed, 25 Mar 2026 14:30:00 GMT",
        "1774449000",
        "1774449000000",
    ],
)
def test_timestamp_format_is_inferred(text):
    seconds, errors = parse_times(pa.array([text, "", "soon"]), infer_time_format("t", [text]))
    np.testing.assert_array_equal(seconds, [1774449000, np.nan, np.nan])
    assert list(errors) == [2]


def test_ambiguous_day_month_order_raises():
    with pytest.raises(InputError, match=r"ambiguous.*--time-format"):
        infer_time_format("t", ["03/04/2026", "04/04/2026"])


def test_day_above_twelve_resolves_day_month_order():
    assert infer_time_format("t", ["03/04/2026", "13/04/2026"]) == "%d/%m/%Y"


def test_spreadsheet_serial_date_requires_time_format_option():
    with pytest.raises(InputError, match="--time-format spreadsheet"):
        infer_time_format("t", ["46106.5", "46107.25"])
    assert parse_times(pa.array(["46106.5"]), "spreadsheet")[0].tolist() == [1774440000]


def test_json_integer_ids_are_preserved(run_cli):
    ids = [5, 2**70, 6]
    Path("t.jsonl").write_text("".join(f'{{"id": {ids[i // 400]}, "a": {i % 7}}}\n' for i in range(1200)))
    assert [row["id"] for row in run_cli("run t.jsonl --output - --alerts a.jsonl").rows[::400]] == ids


def test_csv_ids_are_preserved_as_text(run_cli):
    Path("t.csv").write_text(f"ref,a\n007,1\n{2**70},5\n1e3,2\n")
    rows = run_cli("run t.csv --id ref --output - --alerts a.jsonl").rows
    assert [row["id"] for row in rows] == ["007", str(2**70), "1e3"]


def test_excluded_fields_are_logged_with_reasons(run_cli, rng):
    rows = [
        f"{i},{rng.integers(9999)},{1_700_000_000 + 7 * i},0{i % 7}123,{rng.integers(99)},{rng.random()},x,"
        for i in range(50)
    ]
    Path("t.csv").write_text("\n".join([",userId,seen,zip,response_time,paid,kind,spare", *rows]))
    log = run_cli("run t.csv").err
    assert "features: response_time, paid\n" in log
    assert (
        "column0 (a row counter), userId (an id), seen (a timestamp), zip (a code with leading zeros),"
        " kind (text), spare (empty)" in log
    )


def test_only_final_total_row_is_rejected(csv_path):
    csv_path.write_text("name,a\n" + "x,2\ntotal,5\n" * 400 + "Total,2800\n")
    result = read_file(csv_path)
    assert (len(result.values), result.rejects) == (800, {"802": "it is a row of totals"})


def test_feature_selection_distinguishes_ids_from_measurements(tmp_path, rng):
    columns = {
        "__index_level_0__": rng.permutation(99),
        "left": np.arange(99, 0, -1),
        "CUSTOMERID": rng.integers(999, size=99),
        "card_number": rng.integers(10**15, 10**16, 99),
        "day": np.sort(rng.integers(20260101, 20260129, 99)),
        "has_id": rng.integers(2, size=99),
        "time_spent": np.sort(rng.integers(900, size=99)),
        "paid": rng.integers(9, size=99),
    }
    pq.write_table(pa.table(columns), tmp_path / "t.parquet")
    assert read_file(tmp_path / "t.parquet").schema.numeric == ["has_id", "time_spent", "paid"]


def test_consecutive_years_are_header_names(csv_path):
    csv_path.write_text("name,2023,2024,2025\nx,0.5,1,2\ny,3,4,5\n")
    assert read_file(csv_path).schema.numeric == ["2023", "2024", "2025"]


def test_json_envelope_is_not_a_record(tmp_path):
    (tmp_path / "t.json").write_text('{"data": [{"a": 1}, {"a": 2}], "count": 2}')
    assert read_file(tmp_path / "t.json").values.tolist() == [[1], [2]]


@pytest.mark.parametrize("delimiter", "-x;")
def test_empty_row_is_skipped_for_any_delimiter(run_cli, delimiter):
    Path("t.csv").write_text("a,b,c\n1.5,2,7\n,,\n3.5,9,4\n".replace(",", delimiter))
    assert (
        "2 records scored, 0 alerts, 0 rejected, 1 empty skipped" in run_cli(f"run t.csv --delimiter={delimiter}").err
    )


@pytest.mark.parametrize("title", ["Account;DE1;EUR\nFrom;01.01.2026;31.01.2026\n\n", "# exported; v2; utc\n"])
def test_full_width_title_is_not_the_header(csv_path, title):
    csv_path.write_text(title + "a;b;c\n1,5;7;2\n2,5;3;9\n")
    result = read_file(csv_path)
    assert result.schema.numeric == list("abc")
    assert (result.values.tolist(), result.rejects) == ([[1.5, 7, 2], [2.5, 3, 9]], {})


@pytest.fixture
def ambiguous_header_path(run_cli):
    path = Path("t.csv")
    path.write_text("TOA5,station\ntemp,rh\n" + "".join(f"{i % 7}.5,{i * i % 11}\n" for i in range(30)))
    return path


def test_ambiguous_header_logs_warning(run_cli, ambiguous_header_path):
    assert "if it is line 2, pass --header-line" in run_cli("run", ambiguous_header_path).err


def test_header_line_option_selects_header(run_cli, ambiguous_header_path):
    log = run_cli("run --header-line 2", ambiguous_header_path).err
    assert "features: temp, rh" in log
    assert "30 records scored" in log


def test_header_line_beyond_file_fails(run_cli, ambiguous_header_path):
    assert "line 99 of t.csv is empty" in run_cli("run --header-line 99", ambiguous_header_path, status=1).err


@pytest.mark.parametrize(
    ("text", "expected"),
    [("amount\n42,80\n7\nNA\n-1,5\n", [[42.8], [7], [-1.5]]), ("amount\n42,80\n1.007,05\n", [[42.8], [1007.05]])],
)
def test_single_column_with_decimal_commas_is_detected(csv_path, text, expected):
    csv_path.write_text(text)
    assert read_file(csv_path).values.tolist() == expected


def test_integer_pairs_under_one_name_require_delimiter_option(csv_path):
    csv_path.write_text("Readings\n42,80\n7,3\n")
    with pytest.raises(InputError, match="one column with decimal commas or two columns under a title"):
        read_file(csv_path)
    assert read_file(csv_path, delimiter=",").values.tolist() == [[42, 80], [7, 3]]
    assert read_file(csv_path, delimiter=";").values.tolist() == [[42.8], [7.3]]


def test_decimal_points_under_one_name_imply_two_columns(csv_path):
    csv_path.write_text("Readings\n4.2,80\n7.5,3\n")
    assert read_file(csv_path).values.tolist() == [[4.2, 80], [7.5, 3]]


def test_ambiguous_thousands_separator_requires_decimal_option(csv_path):
    csv_path.write_text("a;b\n32;1.061\n50;923\n11;983\n90;1.022\n")
    with pytest.raises(InputError, match="give --decimal"):
        read_file(csv_path)
    assert read_file(csv_path, decimal=",").values[:, 1].tolist() == [1061, 923, 983, 1022]


def test_comma_delimiter_implies_decimal_point(csv_path):
    csv_path.write_text("a,b\n32,1.061\n50,923\n11,983\n90,1.022\n")
    assert read_file(csv_path).values[:, 1].tolist() == [1.061, 923, 983, 1.022]


@pytest.mark.parametrize("follow", [False, True])
def test_decimal_marks_are_inferred_again_after_file_grows(csv_path, follow):
    position = {}
    for appended_text in ["a;b\n3;5\n", "4;6\n", "52,82;55,62\n" * 300 + "1.250;7\n"]:
        with csv_path.open("a") as file:
            file.write(appended_text)
        source = FileSource(str(csv_path), position, TextOptions(), follow)
        batch = next(filter(None, (source.read(512) for _ in range(9))))
        position = source.position()
        source.close()
    assert decode_numbers(batch, "a") == [52.82] * 300 + [1250]


def test_pause_in_live_source_does_not_change_decimal_marks():
    text = b"a;b\n1.250;5\n" + b"52,82;55,62\n" * 300
    chunks = iter([text[:12], b"", b"", b"", text[12:]])
    reader = TextReader(lambda: next(chunks, None), Cursor("stdin"), TextOptions(), is_json=None)
    batches = []
    while not reader.is_done:
        batches += filter(None, [reader.read(512)])
    assert decode_numbers(batches[0], "a") == [1250]
