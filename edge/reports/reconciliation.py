"""A job's reconciliation: the final state of each mailpiece, and totals that balance against the job.

States are derived from the sheets' records alone, independently of the daemon's `DeliveryState`.
"""

import json
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from calibration.errors import InputError
from edge.jobs.piece_lists import MAX_PIECE_COUNT
from edge.jobs.pieces import Pagination, PieceTable, format_page_ranges
from edge.journal import jobs
from edge.journal.aggregates import SheetScope, compute_totals
from edge.journal.audit import read_last_values
from edge.journal.database import escape_surrogates, get_utc_timestamp
from edge.journal.pieces import load_piece_table
from edge.journal.pulls import REACHED_STACK_SQL
from edge.journal.schema import IN_STACK_SQL, TO_PULL_SQL
from edge.journal.settings import get_settings_by_id

FORMAT_VERSION = 1
PIECE_STATES = ("delivered", "in_progress", "spoiled", "missing", "not_printed", "inconsistent")
# `unidentified` sheets match no page, and may be in the stack.
SHEET_DESTINATIONS = ("in_stack", "to_pull", "diverted", "sampled", "in_flight", "unidentified")
SELECT_SHEETS = f"""SELECT number, item, time, pulled, outcome, {REACHED_STACK_SQL},
    CASE WHEN outcome IS NULL THEN 'in_flight' WHEN {IN_STACK_SQL} THEN 'in_stack'
        WHEN {TO_PULL_SQL} THEN 'to_pull' WHEN outcome IN ('diverted', 'sampled') THEN outcome
        ELSE 'unidentified' END,
    json_extract(line, '$.reason', '$.sequence', '$.engine', '$.bundle', '$.calibration',
        '$.sides.back.calibration', '$.settings')
    FROM sheets INDEXED BY sheets_by_job WHERE job = ? ORDER BY number"""


class PieceRow(NamedTuple):
    """`sheet_numbers` and `to_pull` are ranges of the journal's sheet numbers."""

    piece: int | None
    copy: int
    id: str | None
    state: str
    first_page: int
    last_page: int
    sheets: int
    reprints: int = 0
    stack_position: int | None = None
    sheet_numbers: str = ""
    to_pull: str = ""
    # The pages of the sheets that never came.
    missing_pages: str = ""
    # Why a sheet of the piece was not delivered, even if the piece has been reprinted since.
    cause: str = ""
    first_time: str = ""
    last_time: str = ""


@dataclass(frozen=True)
class Reconciliation:
    """`summary` holds JSON values."""

    summary: dict[str, Any]
    pieces: list[PieceRow]


class _RecordFields(NamedTuple):
    reason: str
    sequence: str | None
    engine: str | None
    bundle: int | None
    calibration: str | None
    back_calibration: str | None
    settings: int | None


class _SheetRecord(NamedTuple):
    number: int
    time: str
    is_pulled: bool
    outcome: str | None
    destination: str
    fields: _RecordFields
    # Counts of the job's sheets up to this one: those that reached the stack, and those that stay in it.
    stack_position: int
    kept_position: int


def build_reconciliation(database: sqlite3.Connection, job: sqlite3.Row) -> Reconciliation:
    """Reads one snapshot of the journal, so the totals balance on a running line too."""
    with database:
        database.execute("BEGIN")
        return _Reconciler(database, jobs.find_job(database, job["id"])).reconcile_job()


class _Reconciler:
    def __init__(self, database: sqlite3.Connection, job: sqlite3.Row) -> None:
        self._database = database
        self._job = job
        self._spec = spec = jobs.parse_job_spec(job)
        if spec.is_endless:
            raise InputError(
                f"Job {job['id']} is endless, so it has no totals to balance. Use `--csv` alone."
            )
        if job["pages"] is None:
            raise InputError(
                f"Job {job['id']} was never opened. {job['problem'] or 'Start the daemon, or end it.'}"
            )
        self._copy_count = int(spec.copies)
        self._pagination: Pagination = jobs.get_pagination(job)
        self._pieces: PieceTable = load_piece_table(database, job["id"], spec, job["pages"])
        if len(self._pieces) * self._copy_count > MAX_PIECE_COUNT:
            raise InputError(f"Job {job['id']} has over {MAX_PIECE_COUNT:,} pieces. Use `--csv` alone.")
        self._frontier = job["frontier"]
        self._is_open = job["state"] in ("queued", "running", "reprinting")
        self._records_by_item: dict[int, list[_SheetRecord]] = defaultdict(list)
        self._destination_counts: Counter[str] = Counter()
        self._fields: list[_RecordFields] = []

    def reconcile_job(self) -> Reconciliation:
        self._read_sheets()
        rows = list(self._iterate_rows())
        return Reconciliation(self._summarise_rows(rows), rows)

    def _read_sheets(self) -> None:
        @cache
        def parse_fields(text: str) -> _RecordFields:
            self._fields.append(_RecordFields(*json.loads(text)))
            return self._fields[-1]

        stack_position = 0
        counts = self._destination_counts
        rows = self._database.execute(SELECT_SHEETS, (self._job["id"],))
        for number, item, time, is_pulled, outcome, has_reached_stack, destination, fields in rows:
            stack_position += has_reached_stack or 0
            counts[destination] += 1
            self._records_by_item[item].append(
                _SheetRecord(
                    number,
                    time,
                    is_pulled,
                    outcome,
                    destination,
                    parse_fields(fields),
                    stack_position,
                    counts["in_stack"],
                )
            )

    def _iterate_rows(self) -> Iterator[PieceRow]:
        for copy in range(self._copy_count):
            offset = copy * self._job["pages"]
            for index, piece_id, sheets in self._pieces.iterate_pieces():
                pages = self._pagination.get_pages(sheets.start, len(sheets))
                records = [self._records_by_item.get(offset + sheet, []) for sheet in sheets]
                kept = [[record for record in group if record.destination == "in_stack"] for group in records]
                state = self._get_state(offset + sheets.start, records, kept)
                number = None if index is None else index + 1
                history = self._describe_history(
                    offset, sheets, records, [record for group in kept for record in group]
                )
                yield PieceRow(number, copy + 1, piece_id, state, pages[0], pages[-1], len(sheets), *history)

    def _get_state(
        self, first_item: int, records: list[list[_SheetRecord]], kept: list[list[_SheetRecord]]
    ) -> str:
        """Both lists have an element for each of the piece's sheets."""
        positions = [record.kept_position for group in kept for record in group]
        if positions:
            # The piece's first sheets, once each, in order and adjacent.
            is_prefix = all(kept[: len(positions)]) and len(positions) <= len(kept)
            if not is_prefix or positions != list(range(positions[0], positions[0] + len(positions))):
                return "in_progress" if self._has_sheet_in_flight(records) else "inconsistent"
            if len(positions) == len(kept):
                return "delivered"
            return "in_progress" if self._is_open else "inconsistent"
        if self._has_sheet_in_flight(records):
            return "in_progress"
        if any(records):
            return "spoiled"
        return "missing" if first_item < self._frontier else "not_printed"

    @staticmethod
    def _has_sheet_in_flight(records: list[list[_SheetRecord]]) -> bool:
        return any(record.destination == "in_flight" for group in records for record in group)

    def _describe_history(
        self, offset: int, sheets: range, records: list[list[_SheetRecord]], kept: list[_SheetRecord]
    ) -> tuple[int, int | None, str, str, str, str, str, str]:
        """Return the fields of `PieceRow` from `reprints` on."""
        all_records = sorted(record for group in records for record in group)
        missing_pages = [
            page
            for sheet, group in zip(sheets, records, strict=True)
            if not group and offset + sheet < self._frontier
            for page in self._pagination.get_pages(sheet)
        ]
        causes = [
            jobs.get_reprint_reason(record.fields.reason, record.outcome, record.is_pulled)
            for record in all_records
            if record.outcome and record.destination != "in_stack"
        ]
        if missing_pages or any(group[0].fields.sequence == "reprint" for group in records if group):
            causes.append("missing")
        root_causes = [cause for cause in causes if cause != "broken_piece"] or causes
        return (
            max(sum(record.fields.sequence == "reprint" for record in group) for group in records),
            kept[0].stack_position if kept else None,
            format_page_ranges(record.number for record in kept),
            format_page_ranges(record.number for record in all_records if record.destination == "to_pull"),
            format_page_ranges(missing_pages),
            " ".join(dict.fromkeys(root_causes)),
            all_records[0].time if all_records else "",
            (kept or all_records)[-1].time if all_records else "",
        )

    def _summarise_rows(self, rows: list[PieceRow]) -> dict[str, Any]:
        job, database = self._job, self._database
        piece_counts = Counter(row.state for row in rows)
        sheet_counts: Counter[str] = Counter()
        for row in rows:
            sheet_counts[row.state] += row.sheets
        scanned = self._destination_counts
        totals = compute_totals(database, SheetScope(job["id"]))
        # The journal's running totals are maintained apart from the records that the rows come from.
        is_balanced = (
            sheet_counts.total() == job["pages"] * self._copy_count
            and not piece_counts["inconsistent"]
            and totals.sheet_count == scanned.total() - scanned["in_flight"]
            and 0 <= totals.delivered_count - sheet_counts["delivered"] <= sheet_counts["in_progress"]
        )
        return {
            "format": FORMAT_VERSION,
            "created": get_utc_timestamp(),
            "job": job["id"],
            "references": escape_surrogates(str(self._spec.references)),
            "sha256": job["sha256"],
            "state": job["state"],
            "side": job["side"],
            "document_pages": self._pagination.page_count,
            "copies": self._copy_count,
            "is_balanced": is_balanced,
            "is_complete": is_balanced and piece_counts["delivered"] == len(rows),
            "pieces_total": len(rows),
            **{f"pieces_{state}": piece_counts[state] for state in PIECE_STATES},
            "pieces_reprinted": sum(row.reprints > 0 for row in rows),
            "sheets_total": job["pages"] * self._copy_count,
            **{f"sheets_{state}": sheet_counts[state] for state in PIECE_STATES},
            "scanned_total": scanned.total(),
            **{f"scanned_{destination}": scanned[destination] for destination in SHEET_DESTINATIONS},
            # In watch-only mode, no gate confirms where a sheet went.
            "watch_only_sheets": totals.outcomes["ungated"],
            "engines": self._list_values("engine"),
            "bundles": self._list_values("bundle"),
            "calibrations": self._list_values("calibration", "back_calibration"),
            "recipe": read_last_values(database, "recipe", job["id"]),
            "settings": {
                str(settings.id): json.loads(json.dumps(settings.sensitivity.model_dump(), default=str))
                for settings_id in self._list_values("settings")
                if (settings := get_settings_by_id(database, settings_id))
            },
        }

    def _list_values(self, *names: str) -> list[Any]:
        """Return the distinct values of these `_RecordFields`, in order of first use."""
        values = (getattr(fields, name) for fields in self._fields for name in names)
        return [value for value in dict.fromkeys(values) if value is not None]
