"""A recipe's data file, which has a row for each layout item."""

import re
from collections import Counter
from functools import cached_property

from calibration.errors import InputError
from edge.formats.tables import TOTALS_LABEL, read_table
from edge.jobs.recipe import DataFile

# How a spreadsheet saves a number of over 11 digits, with its last digits lost.
ROUNDED_NUMBER = re.compile(r"\d[.,]\d+E\+\d\d")


class SerialData:
    def __init__(self, data: DataFile, other_columns: list[str]) -> None:
        self.path = data.file
        self.serial_column = data.column
        self._columns: dict[str, list[str]] = {column: [] for column in (data.column, *other_columns)}
        self.serials = self._columns[data.column]
        for row in read_table(data.file, list(self._columns)):
            serial = row.cells[data.column]
            if TOTALS_LABEL.fullmatch(serial):
                continue
            if not serial:
                raise row.create_error(f"`{data.column}` is empty. Fill it in, or delete the row.")
            if ROUNDED_NUMBER.fullmatch(serial):
                raise row.create_error(
                    f"`{data.column}` is {serial}, which a spreadsheet rounded. Export the column as text."
                )
            for column, cells in self._columns.items():
                cells.append(row.cells[column])
        if not self.serials:
            raise InputError(f"{data.file}: it has no rows below its header. Export it again.")

    def __len__(self) -> int:
        return len(self.serials)

    def get_cells(self, index: int) -> dict[str, str]:
        return {column: cells[index] for column, cells in self._columns.items()}

    @cached_property
    def indices_by_serial(self) -> dict[str, int]:
        return {serial: index for index, serial in enumerate(self.serials)}

    def list_notices(self) -> list[str]:
        repeated = [serial for serial, count in Counter(self.serials).items() if count > 1]
        if not repeated:
            return []
        return [f"{self.path.name} repeats {len(repeated):,} of its serial numbers, first {repeated[0]!r}"]
