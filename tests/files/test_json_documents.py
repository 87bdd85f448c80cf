"""Every record in a JSON document is read, rejected or reported."""

import json
import logging
from pathlib import Path

import pandas as pd
import pytest
from streamkm_connectors.files.source import FileSource
from streamkm_connectors.files.text_options import TextOptions

RECORDS = [{"amount": 10.5 + index, "fee": index % 7, "tax": index % 3} for index in range(100)]
FIRST, SECOND = RECORDS[:40], RECORDS[40:]
AMOUNTS = [record["amount"] for record in RECORDS]


def to_orientation(records, orient):
    return json.loads(pd.DataFrame(records).to_json(orient=orient))


def to_columns(records):
    return pd.DataFrame(records).to_dict("list")


def to_rows(records):
    return [list(record.values()) for record in records]


def key_by_id(records):
    return {f"p{record['amount']}": record for record in records}


def add_fields(records, **fields):
    return [record | fields for record in records]


LINE_ITEMS = [{"sku": "a", "amount": 1}, {"sku": "b", "amount": 2}, {"sku": "c", "amount": 3}]
MULTI_TABLE_DOCUMENTS = {
    "longest table last": {"approved": FIRST, "declined": SECOND},
    "longest table first": {"approved": RECORDS[:70], "declined": RECORDS[70:]},
    "equal lengths": {"approved": RECORDS[:50], "declined": RECORDS[50:]},
    "table of one record": {"approved": RECORDS[:99], "declined": RECORDS[99:]},
    "one record per table": {f"day {index}": [record] for index, record in enumerate(RECORDS)},
    "extra fields": {"approved": FIRST, "declined": add_fields(SECOND, reason="x", code="y", bank="z", note="")},
    "one shared feature": {"declined": [{"amount": amount, "reason": "x"} for amount in AMOUNTS[:40]], "ok": SECOND},
    "different depths": {"new": FIRST, "a": {"b": {"c": {"d": {"e": {"f": SECOND}}}}}},
    "pages": {"pages": [{"page": 1, "count": 40, "items": FIRST}, {"page": 2, "count": 60, "items": SECOND}]},
    "groups with subtotals": {"east": {"amount": 1200, "items": FIRST}, "west": {"amount": 4800, "items": SECOND}},
    "array of arrays": {"batches": [FIRST, SECOND]},
    "rows under one header": {"columns": list(RECORDS[0]), "approved": to_rows(FIRST), "declined": to_rows(SECOND)},
    "rows beside objects": {"columns": list(RECORDS[0]), "data": to_rows(FIRST), "late": SECOND},
    "column arrays": {"approved": to_columns(FIRST), "declined": to_columns(SECOND)},
    "keyed by id": {"approved": key_by_id(FIRST), "declined": key_by_id(SECOND)},
    "short table with line items": {
        "approved": add_fields(RECORDS[:98], items=LINE_ITEMS),
        "declined": add_fields(RECORDS[98:], items=LINE_ITEMS),
    },
    **{
        f"pandas {orient}": {"approved": to_orientation(FIRST, orient), "declined": to_orientation(SECOND, orient)}
        for orient in ("columns", "index", "split")
    },
}
SINGLE_TABLE_DOCUMENTS = {
    "line items": {"orders": add_fields(RECORDS, items=LINE_ITEMS)},
    "embeddings": {"data": add_fields(RECORDS, embedding={"values": [0.5] * 384})},
    "pandas columns with line items": to_orientation(add_fields(RECORDS, items=LINE_ITEMS), "columns"),
    "column arrays with line items": to_columns(add_fields(RECORDS, items=LINE_ITEMS)),
    "pandas table schema": to_orientation(add_fields(RECORDS, name="x"), "table"),
    "pandas multi-index": {"columns": list(RECORDS[0]), "index": [[1, 2, 3]] * 100, "data": to_rows(RECORDS)},
    "metadata": {"count": 100, "links": {"next": None}, "errors": [], "data": RECORDS},
}


@pytest.fixture
def read_lines(tmp_path):
    """Return a function that writes a document to a file, and returns the parsed lines that a source reads from it."""

    def read_document(document, follow=False):
        (tmp_path / "in.json").write_text(json.dumps(document) + "\n")
        source = FileSource(str(tmp_path / "in.json"), {}, TextOptions(), follow)
        batches = [batch for _ in range(8) if (batch := source.read(1000))]
        source.close()
        return [json.loads(batch.get_raw_text(row)) for batch in batches for row in range(len(batch))]

    return read_document


@pytest.fixture
def get_warnings(caplog, monkeypatch):
    """Return a function that lists the warnings logged so far. The command line turns log propagation off."""
    monkeypatch.setattr(logging.getLogger("streamkm_connectors"), "propagate", True)
    return lambda: [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("name", MULTI_TABLE_DOCUMENTS | SINGLE_TABLE_DOCUMENTS)
def test_all_records_are_read_in_document_order(read_lines, get_warnings, name):
    records = read_lines((MULTI_TABLE_DOCUMENTS | SINGLE_TABLE_DOCUMENTS)[name])
    assert [record["amount"] for record in records] == AMOUNTS
    assert get_warnings() == []


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        ({"users": [{"user_id": 1, "age": 30}, {"user_id": 2, "age": 40}]}, "'users' (2)"),
        ({"meta": {"errors": [{"code": 7}]}}, "'meta.errors' (1)"),
        ({"totals": {"amount": 6000, "fee": 295, "tax": 99}}, "'totals' (1)"),
    ],
)
def test_omitted_table_is_named_in_one_warning(read_lines, get_warnings, other, expected):
    records = read_lines(other | {"payments": add_fields(RECORDS, user_id=1)})
    assert [record["amount"] for record in records] == AMOUNTS
    (warning,) = get_warnings()
    assert expected in warning


def test_single_record_is_not_unwrapped(read_lines):
    record = {"amount": 5, "card": {"type": "debit"}, "tags": [{"name": "web"}]}
    assert read_lines(record) == [record]


def test_followed_document_warns_that_tables_are_not_read(read_lines, get_warnings):
    assert len(read_lines({"data": RECORDS}, follow=True)) == 1
    (warning,) = get_warnings()
    assert "100 records in 'data' (100) are not read" in warning


@pytest.mark.parametrize(
    "document",
    [
        {"approved": FIRST, "declined": [None, *SECOND]},
        {"columns": list(RECORDS[0]), "approved": to_rows(FIRST), "declined": [[1], *to_rows(SECOND)]},
    ],
    ids=["null", "short row"],
)
def test_malformed_element_is_rejected_without_its_table(run_cli, document):
    Path("in.json").write_text(json.dumps(document))
    assert len(run_cli("run in.json --output - --alerts a.jsonl --rejects r.jsonl").rows) == 100
    reject = json.loads(Path("r.jsonl").read_text())
    assert (reject["position"], reject["reason"]) == ("in.json:41", "it is not a JSON object")


def test_outlier_in_shorter_table_alerts(run_cli):
    declined = [*RECORDS[:50], {"amount": 99_999, "fee": 1, "tax": 1}]
    Path("in.json").write_text(json.dumps({"approved": RECORDS * 7, "declined": declined}))
    result = run_cli("run in.json")
    assert result.rows[-1]["position"] == "in.json:751"
    assert "reading the tables 'approved' (700), 'declined' (51)" in result.err
