"""Delimited text files, as spreadsheets and plant systems export them."""

import csv
import random

import pytest

from calibration.errors import InputError
from edge.formats.tables import TableRow, read_table
from edge.jobs.recipe import DataFile
from edge.jobs.serial_data import SerialData

CLEAN_TEXT = "id,count\n007,2\nÄ-8,10\n"


def read_cells(directory, data, columns=("id", "count")):
    path = directory / "table.csv"
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return [tuple(row.cells.values()) for row in read_table(path, columns, {"count": ["page total"]})]


@pytest.mark.parametrize(
    "data",
    [
        CLEAN_TEXT,
        CLEAN_TEXT.encode("utf-8-sig"),
        CLEAN_TEXT.replace(",", "\t").encode("utf-16"),
        CLEAN_TEXT.replace("\n", "\r"),
        "sep=;\r\nStatements, March\r\n\r\nPage_Total ; ID ;\r\n2; 007\0 ;\r\n;;\r\n \r\n10;A\u0308-8;",
        'page total|id|count\n5|="007"|2\n5|"Ä-8"|"10"\n',
        b'name;id;count\nM\xfcller, J;007;2\n"two\nlines";\xc3\x84-8;10\n',
    ],
)
def test_export_variants_equal_the_clean_file(tmp_path, data):
    assert read_cells(tmp_path, data) == [("007", "2"), ("Ä-8", "10")]


def test_single_column_values_keep_delimiters(tmp_path):
    assert read_cells(tmp_path, 'ID\n1,5\n"a;b"\n', ["id"]) == [("1,5",), ("a;b",)]
    assert read_cells(tmp_path, "ID\nid;name\n1,5;x\n", ["id"]) == [("1,5",)]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "it has no rows"),
        ("id;pages\n1;2\n", "has `count`. Row 1 is 'id;pages'"),
        ("id,count,Count\n", "row 1: columns 2 and 3 can both be `count`"),
        ("id,count\n\n1,1,200\n", "row 3: it has 3 cells, and the header has 2"),
        ('id,count\n1,2\n"2,3\n4,5\n', "row 3: unexpected end of data"),
        (b"id,count\n\xc4,2\n", "row 2: `id` is not UTF-8"),
        (CLEAN_TEXT.encode("utf-16")[:-1], "UTF-16 is damaged"),
    ],
)
def test_errors_name_the_row_and_cause(tmp_path, data, message):
    with pytest.raises(InputError, match=message):
        read_cells(tmp_path, data)


def test_integer_notations(tmp_path):
    def parse_integer(text):
        return TableRow(tmp_path, 4, {"count": text}).parse_integer("count")

    for text in (
        "1200",
        "001200",
        "1,200",
        "1.200",
        "1\u00a0200",
        "1200.0",
        "1200,00",
        "1.2E+03",
        "\uff11200",
    ):
        assert parse_integer(text) == 1200
    for text in ("", "1.000", "1,000", "1.5", "-1", "NaN", "#REF!", "ca. 12", "9" * 5000):
        with pytest.raises(InputError, match="row 4: `count` is"):
            parse_integer(text)


def test_random_tables_round_trip(tmp_path):
    rng = random.Random(0)
    for _ in range(50):
        rows = [tuple("0" + "".join(rng.choices('a,;|\t"\né ', k=4)) + "z" for _ in "ab") for _ in range(5)]
        with (tmp_path / "source.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter=rng.choice(",;\t|")).writerows([("id", "count"), *rows])
        assert read_cells(tmp_path, (tmp_path / "source.csv").read_bytes()) == rows


def test_a_totals_row_and_a_code_fence_are_not_serial_numbers(tmp_path):
    path = tmp_path / "serials.csv"
    path.write_text("```\nserial,price\n007,1\n008,2\nTotal,3\n```\n")
    assert SerialData(DataFile(file=path), []).serials == ["007", "008"]


@pytest.mark.parametrize("cell", ["#N/A", "#REF!", "#NAME?", "######"])
def test_a_spreadsheet_error_is_refused(tmp_path, cell):
    path = tmp_path / "serials.csv"
    path.write_text(f"serial\n#7\n{cell}\n")
    with pytest.raises(InputError, match="row 3: `serial` is the spreadsheet error"):
        list(read_table(path, ["serial"]))


def test_the_row_limit_is_checked_before_any_row_is_parsed(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text('id,note\n1,"two\nlines"\n\n,\n2,\n')
    assert [row.cells["id"] for row in read_table(path, ["id"], max_row_count=2)] == ["1", "2"]
    with pytest.raises(InputError, match=r"table\.csv: it has over 1 rows"):
        next(read_table(path, ["id"], max_row_count=1))
