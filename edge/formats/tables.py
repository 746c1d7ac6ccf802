"""Reads named columns of a delimited text file, as spreadsheets and plant systems export it."""

import codecs
import csv
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TextIO

from calibration.errors import InputError

MAX_FILE_BYTES = 500_000_000
MAX_ROW_COUNT = 5_000_000
# The header row must be within this many lines of the start.
MAX_HEADER_LINE = 50
DELIMITERS = ",;\t|"
# For a file with one column, whose values may contain any of DELIMITERS.
UNUSED_DELIMITER = "\x1f"
# Some exports write ="007", so that a spreadsheet keeps the leading zeros.
TEXT_FORMULA = re.compile(r'="(.*)"')
# The key cell of a row of totals.
TOTALS_LABEL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)
SPREADSHEET_ERROR = re.compile(r"#(N/A|(DIV/0|NULL|NUM|REF|VALUE|SPILL)!|NAME\?|#+)")
# Text that is copied from a Markdown code block may include this line.
CODE_FENCE = "```"
SURROGATE = re.compile("[\udc80-\udcff]")
GROUPED_INTEGER = re.compile(r"[1-9][0-9]{0,2}([ ,.'])[0-9]{3}(\1[0-9]{3}){0,4}")
# 1.000 is 1 or 1000, depending on the locale.
AMBIGUOUS_INTEGER = re.compile(r"[1-9][0-9]{0,2}[,.]000")
DECIMAL_NUMBER = re.compile(r"[0-9]{1,18}([,.][0-9]{1,18})?([eE][+-]?[0-9]{1,2})?")


@dataclass(frozen=True, slots=True)
class TableRow:
    """`number` counts from 1, as in a spreadsheet. `cells` has the stripped text of each requested column."""

    path: Path
    number: int
    cells: dict[str, str]

    def create_error(self, message: str) -> InputError:
        return InputError(f"{self.path}, row {self.number}: {message}")

    def parse_integer(self, column: str) -> int:
        """Return the non-negative integer in `column`, in any notation that has only one integer value."""
        text = unicodedata.normalize("NFKC", self.cells[column])
        if not AMBIGUOUS_INTEGER.fullmatch(text):
            if grouped := GROUPED_INTEGER.fullmatch(text):
                return int(text.replace(grouped[1], ""))
            if DECIMAL_NUMBER.fullmatch(text):
                value = Decimal(text.replace(",", "."))
                if value == value.to_integral_value():
                    return int(value)
        raise self.create_error(f"`{column}` is {text[:40]!r}. Write a whole number, with digits only.")


class _Header(NamedTuple):
    line_index: int
    delimiter: str
    names: list[str]


def read_table(
    path: Path,
    columns: Sequence[str],
    aliases: Mapping[str, Sequence[str]] | None = None,
    max_row_count: int = MAX_ROW_COUNT,
) -> Iterator[TableRow]:
    """Yield the non-empty rows below the first row that names all `columns`, or their `aliases`.

    Names match regardless of case, spaces and punctuation. Cells stay text, so leading zeros are kept.
    The file is UTF-8, or UTF-16 with a byte-order mark; other columns may have any 8-bit encoding.
    """
    accepted_names = {
        column: {_normalise_name(name) for name in (column, *(aliases or {}).get(column, ()))}
        for column in columns
    }
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(
                f"{path}: it has over {MAX_FILE_BYTES // 10**6} MB. Export only {_join(columns)}."
            )
        with path.open("rb") as binary_file:
            is_utf16 = binary_file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        with path.open(encoding="utf-16" if is_utf16 else "utf-8-sig", errors="surrogateescape") as file:
            header = _find_header(path, list(islice(_iterate_lines(file), MAX_HEADER_LINE)), accepted_names)
            indices = _find_column_indices(path, header, accepted_names)
            # Counting is ten times as fast as parsing, so an oversized file is refused early.
            if next(islice(filter(any, _iterate_records(path, file, header)), max_row_count, None), None):
                raise InputError(f"{path}: it has over {max_row_count:,} rows. Split the job.")
            for number, cells in enumerate(_iterate_records(path, file, header), header.line_index + 2):
                if "".join(cells).strip() not in ("", CODE_FENCE):
                    yield _create_row(TableRow(path, number, {}), cells, indices, len(header.names))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check its name and permissions.") from None
    except UnicodeError:
        raise InputError(f"{path}: its UTF-16 is damaged. Export it again, as CSV UTF-8.") from None


def _iterate_lines(file: TextIO) -> Iterator[str]:
    """Start at the first line. Fixed-width exports pad with NUL, which Python 3.10's csv module rejects."""
    file.seek(0)
    return (line.replace("\0", "") for line in file)


def _iterate_records(path: Path, file: TextIO, header: _Header) -> Iterator[list[str]]:
    """Yield the cells of every row below `header`, empty rows included."""
    lines = islice(_iterate_lines(file), header.line_index + 1, None)
    number = header.line_index + 2
    try:
        for cells in csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True):
            yield cells
            number += 1
    except csv.Error as error:
        raise InputError(f"{path}, row {number}: {error}. Check the row's quotation marks.") from None


def _find_column_indices(path: Path, header: _Header, accepted_names: dict[str, set[str]]) -> dict[str, int]:
    indices = {}
    for column, names in accepted_names.items():
        # A column's own name takes precedence over its aliases.
        names = {_normalise_name(column)}.intersection(header.names) or names
        indices[column], *duplicates = (index for index, name in enumerate(header.names) if name in names)
        if duplicates:
            raise InputError(
                f"{path}, row {header.line_index + 1}: columns {indices[column] + 1} and {duplicates[0] + 1} "
                f"can both be `{column}`. Rename one."
            )
    return indices


def _create_row(row: TableRow, cells: list[str], indices: dict[str, int], column_count: int) -> TableRow:
    if "".join(cells[column_count:]).strip():
        raise row.create_error(
            f"it has {len(cells)} cells, and the header has {column_count}. "
            "Quote the cell that contains the delimiter."
        )
    for column, index in indices.items():
        text = cells[index].strip() if index < len(cells) else ""
        if SURROGATE.search(text):
            raise row.create_error(f"`{column}` is not UTF-8. Export the file as CSV UTF-8.")
        if SPREADSHEET_ERROR.fullmatch(text):
            raise row.create_error(f"`{column}` is the spreadsheet error {text}. Correct the cell.")
        formula = TEXT_FORMULA.fullmatch(text)
        row.cells[column] = unicodedata.normalize("NFC", formula[1] if formula else text)
    return row


def _find_header(path: Path, lines: list[str], accepted_names: dict[str, set[str]]) -> _Header:
    """Return the line and delimiter with the most requested columns, and then the most cells.

    The cell count distinguishes the header from a title that equals the only requested column's name.
    """

    def list_missing_columns(header: _Header) -> list[str]:
        return [column for column, names in accepted_names.items() if names.isdisjoint(header.names)]

    candidates = [
        _Header(index, delimiter, [_normalise_name(cell) for cell in cells])
        for index, line in enumerate(lines)
        if len(line) < csv.field_size_limit()
        for delimiter in UNUSED_DELIMITER + DELIMITERS
        for cells in csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    ]
    if not candidates:
        raise InputError(
            f"{path}: it has no rows. Export it again, with the columns {_join(accepted_names)}."
        )
    best = min(candidates, key=lambda header: (len(list_missing_columns(header)), -len(header.names)))
    if missing_columns := list_missing_columns(best):
        raise InputError(
            f"{path}: no header row in its first {MAX_HEADER_LINE} lines has {_join(missing_columns)}. "
            f"Row {best.line_index + 1} is {lines[best.line_index].strip()[:120]!r}. "
            f"Save it as CSV, with the column names {_join(accepted_names)}."
        )
    return best


def _normalise_name(name: str) -> str:
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", name).casefold()))


def _join(columns: Iterable[str]) -> str:
    return ", ".join(f"`{column}`" for column in columns)
