"""Detects a journal that has lost records, so that no sheet number or scan file is used twice.

The next sheet number is also kept outside the journal, in a file that backups leave out.
"""

import os
import re
import sqlite3
import sys
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from edge.journal.alarms import Alarm, record_alarm
from edge.journal.database import get_journal_path, open_journal
from edge.journal.state import get_next_sheet_number, set_state

COUNTER_FILE = "sheet-counter"
COUNTER_HEADER = b"sheetgate sheet counter 1\n"
COUNTER_PATTERN = re.compile(re.escape(COUNTER_HEADER) + rb"([0-9]{20})\n")


class SheetCounterFile:
    """Overwritten in place, without a sync, after each sheet's record has been committed."""

    def __init__(self, state_dir: Path) -> None:
        self._descriptor = os.open(state_dir / COUNTER_FILE, os.O_WRONLY | os.O_CREAT, 0o644)

    def write(self, next_number: int) -> None:
        os.pwrite(self._descriptor, COUNTER_HEADER + b"%020d\n" % next_number, 0)


def find_first_unused_number(state_dir: Path) -> int:
    """Return the lowest sheet number above those in the counter file and in the evidence's file names."""
    counter_file = state_dir / COUNTER_FILE
    counter = counter_file.exists() and COUNTER_PATTERN.match(counter_file.read_bytes())
    evidence_names = (path.name.partition(".")[0] for path in (state_dir / "evidence").rglob("[0-9]*.*"))
    last_with_evidence = max(map(int, filter(str.isdecimal, evidence_names)), default=0)
    return max(int(counter[1]) if counter else 1, last_with_evidence + 1)


def recover_from_record_loss(database: sqlite3.Connection, state_dir: Path) -> None:
    """Call at daemon start. After a loss, all existing scan files are skipped: any may have been consumed."""
    first_unused_number = find_first_unused_number(state_dir)
    if first_unused_number > get_next_sheet_number(database):
        continue_numbering(database, first_unused_number, skip_scans_before_ns=sys.maxsize)


class SheetRange(NamedTuple):
    """`first_time` is the timestamp of a journal's first sheet, and identifies its production line."""

    first_time: str | None = None
    last_number: int = 0


def read_sheet_range(state_dir: Path) -> SheetRange:
    """Return an empty range for a journal that is missing or damaged."""
    query = "SELECT (SELECT time FROM sheets ORDER BY number LIMIT 1), IFNULL(MAX(number), 0) FROM sheets"
    path = get_journal_path(state_dir)
    if path.is_file() and path.stat().st_size:
        # If there is no write-ahead log, `immutable` prevents SQLite from creating one.
        has_wal = path.with_name(f"{path.name}-wal").exists()
        uri = f"{path.absolute().as_uri()}?{'mode=ro' if has_wal else 'immutable=1'}"
        with suppress(sqlite3.Error), closing(sqlite3.connect(uri, uri=True)) as database:
            return SheetRange(*database.execute(query).fetchone())
    return SheetRange()


def continue_after_restore(state_dir: Path, replaced_range: SheetRange) -> None:
    """Reconcile a restored journal with the sheets that this machine has counted since the backup."""
    next_number = max(find_first_unused_number(state_dir), replaced_range.last_number + 1)
    evidence_directory = state_dir / "evidence"
    is_other_line = replaced_range.first_time not in (None, read_sheet_range(state_dir).first_time)
    if is_other_line and evidence_directory.is_dir():
        # The restored journal uses these numbers for other sheets. The moved files expire as before.
        archive = evidence_directory / f"before-restore-{time.time_ns()}"
        entries = list(evidence_directory.iterdir())
        archive.mkdir()
        for entry in entries:
            entry.rename(archive / entry.name)
    with open_journal(state_dir) as database:
        continue_numbering(database, next_number, skip_scans_before_ns=time.time_ns())


def continue_numbering(database: sqlite3.Connection, next_number: int, skip_scans_before_ns: int) -> None:
    """Number sheets from at least `next_number`, and skip the scan files modified before the given time."""
    with database:
        set_state(database, "skip_scans_before_ns", skip_scans_before_ns)
        first_lost_number = get_next_sheet_number(database)
        if next_number > first_lost_number:
            set_state(database, "min_sheet_number", next_number)
            text = (
                f"The journal has no records of sheets {first_lost_number} to {next_number - 1}, so their "
                "pages may be accepted a second time. Check the open jobs against the stack."
            )
            record_alarm(database, Alarm("records_lost", text, latched=True))
