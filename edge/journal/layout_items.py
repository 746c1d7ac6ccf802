"""Reads the table `layout_items`, which has a row for each label or ticket of each sheet."""

import sqlite3
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from edge.journal.aggregates import SheetScope
from edge.journal.schema import BLOCK_SIZE

# A sheet is diverted with its good items. Those of a web, or of a line without a gate, stay.
IS_DELIVERED_SQL = """reason = 'ok' AND NOT pulled AND IIF(passed,
    IFNULL(outcome, 'delivered') IN ('delivered', 'ungated'),
    outcome IS 'ungated' OR json_extract(line, '$.web_m') IS NOT NULL)"""


class ItemRecord(NamedTuple):
    """One inspected layout item. `sheet` is the sheet's number, or its file's name."""

    sheet: int | str
    # The copy of the page, as an index into the job's `DeliveryState`.
    job_item: int | None
    row: int
    lane: int
    reason: str
    # Also true while a good item is on its way to the stack.
    is_delivered: bool
    serial: str | None
    read_serial: str | None
    data_index: int | None


def read_item_records(database: sqlite3.Connection, job: int, scope: SheetScope) -> Iterator[ItemRecord]:
    """Yield the items of `job` in the order of inspection."""
    query = f"""SELECT number, item, row, lane, reason, {IS_DELIVERED_SQL}, serial, read_serial, data_index
        FROM layout_items CROSS JOIN sheets USING (number)
        WHERE number BETWEEN ? AND ? AND layout_items.job = ? ORDER BY number, position"""
    # In batches, since a read transaction that stays open prevents SQLite from checkpointing its WAL.
    for first in range(scope.first, scope.last + 1, BLOCK_SIZE):
        rows = database.execute(query, (first, min(first + BLOCK_SIZE - 1, scope.last), job)).fetchall()
        yield from (ItemRecord(*row[:5], bool(row[5]), *row[6:]) for row in rows)  # type: ignore[call-arg]


def read_delivered_serials(database: sqlite3.Connection, job: int, job_item: int) -> set[str]:
    """Return the serial numbers that have been delivered from one copy of one page."""
    query = f"""SELECT serial FROM sheets INDEXED BY sheets_by_item CROSS JOIN layout_items USING (number)
        WHERE sheets.job = ? AND item = ? AND serial IS NOT NULL AND {IS_DELIVERED_SQL}"""
    return {serial for (serial,) in database.execute(query, (job, job_item))}


def count_lane_reasons(database: sqlite3.Connection, scope: SheetScope) -> dict[int, Counter[str]]:
    """Return each lane's item counts by reason. Complete blocks of sheets are summed from `lane_tallies`."""
    start, stop = -(-scope.first // BLOCK_SIZE), (scope.last + 1) // BLOCK_SIZE
    partial_ranges = (
        [(scope.first, start * BLOCK_SIZE - 1), (stop * BLOCK_SIZE, scope.last)]
        if start < stop
        else [(scope.first, scope.last)]
    )
    job_condition = "" if scope.job is None else f"AND job = {scope.job:d}"
    queries = [
        f"""SELECT lane, reason, SUM(item_count) FROM lane_tallies WHERE block >= {start} AND block < {stop}
            {job_condition} GROUP BY 1, 2 HAVING SUM(item_count)""",
        *(
            f"""SELECT lane, reason, COUNT(*) FROM layout_items
                WHERE {SheetScope(scope.job, *bounds).condition} GROUP BY +lane, 2"""
            for bounds in partial_ranges
        ),
    ]
    counts: dict[int, Counter[str]] = {}
    for query in queries:
        for lane, reason, count in database.execute(query):
            counts.setdefault(lane, Counter())[reason] += count
    return dict(sorted(counts.items()))
