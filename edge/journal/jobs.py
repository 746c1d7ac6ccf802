"""The table `jobs`: the persistent queue that the commands and the daemon share."""

import json
import sqlite3
from collections.abc import Iterator
from typing import Any, Literal

from calibration.errors import InputError
from edge.gates.messages import Outcome
from edge.jobs.delivery_state import DeliveryState
from edge.jobs.pieces import Pagination
from edge.jobs.recipe import Recipe
from edge.jobs.spec import JobSpec
from edge.journal.aggregates import SheetScope, compute_totals
from edge.journal.audit import DAEMON_USER, AuditRecord, describe_differences, read_last_values
from edge.journal.database import escape_surrogates
from edge.journal.pieces import count_pieces, load_piece_table
from edge.journal.schema import IN_STACK_SQL, REASON_SQL, TO_PULL_SQL, WINDOW_SIZE
from edge.journal.sheets import read_delivered_items
from engines.results import Reason

IS_OPEN_SQL = "state IN ('queued', 'running', 'reprinting')"
# Includes 'done': such a job reopens if one of its sheets is later reported as diverted.
IS_UPDATABLE_SQL = f"({IS_OPEN_SQL} OR state = 'done')"
JobAction = Literal["end", "cancel", "resume"]
# For each action: its SQL assignment, its SQL precondition and its audit text.
ACTIONS = {
    "end": ("ending = 1", IS_OPEN_SQL, "Its run was ended."),
    "cancel": ("state = 'cancelled'", IS_OPEN_SQL, "It was cancelled."),
    "resume": (
        "state = 'queued', problem = NULL, resume_count = resume_count + 1",
        "state IN ('failed', 'cancelled')",
        "It was resumed.",
    ),
}


def _serialise_spec(spec: JobSpec) -> str:
    # Pydantic's JSON serialiser rejects paths that are not UTF-8.
    return json.dumps(spec.model_dump(), default=str)


def parse_job_spec(row: sqlite3.Row) -> JobSpec:
    return JobSpec.model_validate(json.loads(row["spec"]))


def read_opened_spec(database: sqlite3.Connection, row: sqlite3.Row) -> JobSpec:
    """Inlines the recipe that the job was last opened with, since its file may have been edited since."""
    spec = parse_job_spec(row)
    values = read_last_values(database, "recipe", row["id"])
    return spec.model_copy(update={"recipe": Recipe.model_validate(values)}) if values else spec


def load_job(
    database: sqlite3.Connection, spec: JobSpec, user: str, origin: str = "command", stamp: str = ""
) -> int:
    """Add a job to the queue, and return its id."""
    with database:
        return insert_job(database, spec, user, origin, stamp)


def insert_job(
    database: sqlite3.Connection, spec: JobSpec, user: str, origin: str = "command", stamp: str = ""
) -> int:
    """As `load_job`, within the caller's transaction."""
    statement = "INSERT INTO jobs (origin, stamp, spec) VALUES (?, ?, ?)"
    values = escape_surrogates(origin), escape_surrogates(stamp), _serialise_spec(spec)
    job_id = database.execute(statement, values).lastrowid or 0
    text = f"It was loaded: {describe_differences({}, spec.model_dump(exclude={'recipe'}))}"
    AuditRecord(user, "job", text, job_id).record(database)
    return job_id


def find_job(database: sqlite3.Connection, job_id: int) -> sqlite3.Row:
    row: sqlite3.Row | None = database.execute("SELECT * FROM jobs WHERE id = ?", (str(job_id),)).fetchone()
    if row is None:
        raise InputError(f"There is no job {job_id}. `sheetgate job list` shows them all.")
    return row


def apply_job_action(database: sqlite3.Connection, job_id: int, action: JobAction, user: str) -> None:
    assignment, precondition, audit_text = ACTIONS[action]
    state = find_job(database, job_id)["state"]
    statement = f"UPDATE jobs SET {assignment} WHERE id = ? AND {precondition}"
    with database:
        if not database.execute(statement, (job_id,)).rowcount:
            raise InputError(
                f"Job {job_id} is {state}. Only one that failed or was cancelled can be resumed."
                if action == "resume"
                else f"Job {job_id} is {state} already. `sheetgate job list` shows the open ones."
            )
        if action == "end":
            database.execute("UPDATE reprint_files SET is_ended = 1 WHERE job = ?", (job_id,))
        AuditRecord(user, "job", audit_text, job_id).record(database)


def resume_or_replace_job(database: sqlite3.Connection, spec: JobSpec, origin: str, stamp: str) -> None:
    """Resume the latest job from `origin` if it has the same `stamp`. Otherwise replace it with a new job."""
    origin, stamp = escape_surrogates(origin), escape_surrogates(stamp)
    row = database.execute("SELECT * FROM jobs WHERE origin = ? ORDER BY id DESC", (origin,)).fetchone()
    with database:
        if row and row["stamp"] == stamp and row["state"] != "replaced":
            database.execute("UPDATE jobs SET spec = ? WHERE id = ?", (_serialise_spec(spec), row["id"]))
            requeue = "UPDATE jobs SET state = 'queued', problem = NULL WHERE id = ? AND state = 'failed'"
            database.execute(requeue, (row["id"],))
        else:
            mark_jobs_replaced(database, origin)
            load_job(database, spec, DAEMON_USER, origin, stamp)


def mark_jobs_replaced(database: sqlite3.Connection, origin: str) -> None:
    with database:
        database.execute(f"UPDATE jobs SET state = 'replaced' WHERE origin = ? AND {IS_OPEN_SQL}", (origin,))


def load_delivery_state(database: sqlite3.Connection, row: sqlite3.Row, page_count: int) -> DeliveryState:
    spec = parse_job_spec(row)
    copies = None if spec.is_endless else int(spec.copies)
    pieces = load_piece_table(database, row["id"], spec, page_count)
    delivered = read_delivered_items(database, row["id"])
    return DeliveryState(page_count, copies, pieces, delivered, row["cursor"], row["frontier"])


def get_pagination(row: sqlite3.Row) -> Pagination:
    """The column `pages` counts sheets. Before format 4, a duplex job always had an even page count."""
    return Pagination.from_sheets(row["pages"] or 0, row["side"], row["document_pages"])


def get_page_number(page: int, side: str | None) -> int:
    """Convert a sheet's 0-based index to the 1-based document page of `side`, or of the front for `both`."""
    return page + 1 if side is None else 2 * page + (2 if side == "back" else 1)


def summarise_job(database: sqlite3.Connection, row: sqlite3.Row) -> dict[str, Any]:
    spec = parse_job_spec(row)
    counts = compute_totals(database, SheetScope(row["id"]))
    frontier = 0 if spec.is_endless else row["frontier"]
    query = "SELECT TOTAL(items) FROM stacked WHERE job = ?"
    stacked_count = int(database.execute(query, (row["id"],)).fetchone()[0])
    piece_count = count_pieces(database, row, spec)
    pull_query = f"SELECT COUNT(*) FROM sheets INDEXED BY sheets_to_pull WHERE job = ? AND {TO_PULL_SQL}"
    return {
        "id": row["id"],
        "references": str(spec.references),
        "copies": "endless" if spec.is_endless else spec.copies,
        "pages": get_pagination(row).page_count or None,
        "sheets_per_copy": row["pages"],
        "pieces": piece_count,
        "to_pull": database.execute(pull_query, (row["id"],)).fetchone()[0] if piece_count else 0,
        "sheets": counts.sheet_count,
        "rejected": counts.rejected_count,
        "delivered": counts.delivered_count,
        "to_reprint": max(0, frontier - stacked_count - len(read_in_flight_items(database, row["id"]))),
        **{
            key: row[key]
            for key in ("state", "side", "sheets_per_min", "top_speed_mm_s", "problem", "sha256")
        },
    }


def iterate_reprints(database: sqlite3.Connection, row: sqlite3.Row) -> Iterator[dict[str, Any]]:
    """Yield the page, copy, mailpiece, reason and latest sheet number of each item to reprint."""
    pieces = load_piece_table(database, row["id"], parse_job_spec(row), row["pages"] or 0)
    pull_query = (
        f"SELECT 1 FROM sheets INDEXED BY sheets_by_item WHERE job = ? AND item = ? AND {TO_PULL_SQL}"
    )
    for item in iterate_reprint_items(database, row):
        query = f"""SELECT number, outcome, pulled, {REASON_SQL} AS reason FROM sheets
            WHERE job = ? AND item = ? ORDER BY number DESC"""
        sheet = database.execute(query, (row["id"], item)).fetchone()
        copy, page = divmod(item, row["pages"])
        piece_index = pieces.find_index(item)
        yield {
            "page": get_page_number(page, row["side"]),
            "copy": copy + 1,
            "piece": None if piece_index is None else piece_index + 1,
            "piece_id": None if piece_index is None else pieces.get_id(piece_index),
            "pull": bool(database.execute(pull_query, (row["id"], item)).fetchone()),
            "why": "missing"
            if sheet is None
            else get_reprint_reason(sheet["reason"], sheet["outcome"], sheet["pulled"]),
            "number": sheet and sheet["number"],
        }


def iterate_reprint_items(database: sqlite3.Connection, row: sqlite3.Row) -> Iterator[int]:
    """Yield the items before the job's frontier that are neither in the stack nor in flight.

    Reads one window of items at a time, which bounds the memory, and skips the fully delivered windows.
    """
    stacked_query = f"""SELECT item FROM sheets INDEXED BY sheets_in_the_stack
        WHERE job = ? AND item >= ? AND item < ? AND {IN_STACK_SQL}"""
    in_flight_items = read_in_flight_items(database, row["id"])
    count_rows = database.execute("SELECT part, items FROM stacked WHERE job = ?", (row["id"],))
    stacked_counts = dict(map(tuple, count_rows))
    frontier = 0 if parse_job_spec(row).is_endless else row["frontier"]
    for start in range(0, frontier, WINDOW_SIZE):
        if stacked_counts.get(start // WINDOW_SIZE) != WINDOW_SIZE:
            stop = min(start + WINDOW_SIZE, frontier)
            stacked_items = {sheet[0] for sheet in database.execute(stacked_query, (row["id"], start, stop))}
            yield from sorted(set(range(start, stop)) - stacked_items - in_flight_items)


def read_in_flight_items(database: sqlite3.Connection, job_id: int) -> set[int]:
    query = "SELECT item FROM sheets INDEXED BY sheets_in_flight WHERE outcome IS NULL AND passed AND job = ?"
    return {sheet[0] for sheet in database.execute(query, (job_id,))}


def get_reprint_reason(reason: str, outcome: str, is_pulled: bool) -> str:
    """Return why a sheet with these recorded values does not count as delivered."""
    if reason != Reason.OK:
        return reason
    return Reason.BROKEN_PIECE.value if is_pulled and outcome != Outcome.UNCONFIRMED else outcome
