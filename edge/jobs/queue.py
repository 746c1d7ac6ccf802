"""The queue of open jobs. It predicts each sheet's page, and records progress in the journal."""

import sqlite3
import time
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from edge.jobs.content_pin import ContentPin
from edge.jobs.delivery_state import DeliveryState
from edge.jobs.spec import JobSpec
from edge.journal.database import escape_surrogates
from edge.journal.jobs import get_page_number, load_delivery_state, parse_job_spec
from edge.journal.settings import JobSettings
from edge.journal.sheets import Sheet
from edge.journal.writer import JournalWriter

# The number of jobs, and of upcoming items in each, that `list_neighbours` adds to the current job's.
MAX_NEIGHBOUR_JOBS = 4
NEIGHBOUR_ITEMS_PER_JOB = 2
# More than the sheets whose outcome the gate can still report or correct.
MAX_RECENT_PASSES = 2000


@dataclass(eq=False)
class Job:
    id: int
    spec: JobSpec
    delivery: DeliveryState
    side: str | None = None
    settings: JobSettings | None = None
    pin: ContentPin | None = None
    resume_count: int = 0
    failed: bool = False
    # Its graphs have been loaded, so its first sheet is not late.
    is_loaded: bool = False
    is_speed_measured: bool = False
    # Set if the speed trial found rasterising slower than inspection.
    speed_notice: str | None = None
    # The `InspectionClient.restart_count` for which its kernels have been built.
    warm_restart_count: int | None = None
    reprints_announced: bool = False
    # The time.monotonic() of the job's opening, or of its latest sheet.
    last_sheet_s: float = field(default_factory=time.monotonic)
    # Sheets that have passed inspection but have not yet reached the stack.
    in_flight_numbers: set[int] = field(default_factory=set)
    # The number of the latest passed sheet of each recent item.
    recent_passes: OrderedDict[int, int] = field(default_factory=OrderedDict)
    # The items that the job's latest sheet skipped. If the next sheet shows one, the two were swapped.
    last_skipped_items: range = range(0)

    @property
    def state(self) -> str:
        if self.delivery.is_reprinting:
            return "reprinting" if self.delivery.list_upcoming(1) or self.in_flight_numbers else "done"
        return "running" if self.delivery.frontier or self.delivery.is_endless else "queued"

    def describe_item(self, item: int) -> str:
        copy, page = divmod(item, self.delivery.page_count)
        copy_suffix = f" of copy {copy + 1}" if self.delivery.item_count > self.delivery.page_count else ""
        number = get_page_number(page, self.side)
        return f"{'the sheet of ' * (self.side == 'both')}page {number}{copy_suffix}"


def restore_job(database: sqlite3.Connection, row: sqlite3.Row) -> Job:
    """Return a job that has been opened before, with its progress but without its pages."""
    return Job(row["id"], parse_job_spec(row), load_delivery_state(database, row, row["pages"]), row["side"])


class JobItem(NamedTuple):
    """One copy of one sheet of a job. `item` is an index into the job's `DeliveryState`."""

    job: Job
    item: int

    @property
    def page(self) -> int:
        return self.item % self.job.delivery.page_count

    @property
    def key(self) -> tuple[int, int]:
        """(job id, page), which all copies of the page have in common."""
        return self.job.id, self.page

    @property
    def is_pending(self) -> bool:
        return self.job.delivery.is_pending(self.item)

    @property
    def has_known_piece(self) -> bool:
        return self.job.delivery.pieces.find_index(self.item) is not None


class JobQueue:
    def __init__(self, journal: JournalWriter, is_web: bool = False) -> None:
        self._journal = journal
        self._is_web = is_web
        self.jobs: dict[int, Job] = {}
        query = "SELECT number, job FROM sheets WHERE item IS NOT NULL ORDER BY number DESC LIMIT 1"
        row: tuple[int, int] = journal.database.execute(query).fetchone() or (0, 0)
        self.last_sheet_number, self.last_job_id = row

    def read_top_sheet(self) -> tuple[int | None, int | None]:
        """Return the job id and item of the last sheet that passed, according to the journal."""
        query = "SELECT job, item FROM sheets WHERE passed ORDER BY number DESC LIMIT 1"
        job_id, item = self._journal.database.execute(query).fetchone() or (None, None)
        return job_id, item

    def add_job(self, job: Job) -> None:
        """Sheets that were in flight when the last run ended may have left their mailpieces incomplete."""
        self.jobs[job.id] = job
        top_job_id, top_item = self.read_top_sheet()
        self.save_progress(
            job, job.delivery.pull_incomplete_pieces(top_item if top_job_id == job.id else None)
        )

    def remove_job(self, job: Job) -> None:
        """The rest of a closed job's open piece is diverted, so the piece is broken."""
        del self.jobs[job.id]
        self._journal.mark_pulled(job.id, job.delivery.break_open_piece(), self.last_sheet_number)

    def pull_closed_job(self, job: Job) -> None:
        """As `remove_job`, for a job that was closed while the daemon was stopped."""
        self._journal.mark_pulled(job.id, job.delivery.pull_incomplete_pieces(None), self.last_sheet_number)

    def is_open(self, job: Job) -> bool:
        """Also False for the stale `Job` object of a job that has been closed and resumed."""
        return self.jobs.get(job.id) is job and not job.failed

    def list_open_jobs(self) -> list[Job]:
        """The last sheet's job is first while it has pending items ahead; then new jobs; then reprints."""

        def get_sort_key(job: Job) -> tuple[bool, bool, int]:
            is_current = (
                job.id == self.last_job_id
                and next(job.delivery.iterate_pending(job.delivery.cursor), None) is not None
            )
            return not is_current, job.delivery.is_reprinting, job.id

        return sorted(filter(self.is_open, self.jobs.values()), key=get_sort_key)

    def list_upcoming(self, count: int) -> list[JobItem]:
        """Return the items that the next `count` sheets are expected to show."""
        jobs = self.list_open_jobs()[:count]
        job_items = [JobItem(job, item) for job in jobs for item in job.delivery.list_upcoming(count)]
        return job_items[:count]

    def predict_following(self) -> JobItem | None:
        """Return the item that is expected after the next sheet, if that shows its own expected item."""
        upcoming = self.list_upcoming(2)
        if upcoming and upcoming[0].job.delivery.is_endless and upcoming[0].job.delivery.item_count == 1:
            return upcoming[0]
        return upcoming[1] if len(upcoming) > 1 else None

    def list_neighbours(self) -> list[JobItem]:
        """Return the items around the expected one, then the upcoming ones of the next and started jobs."""
        jobs = self.list_open_jobs()
        current_jobs = [job for rank, job in enumerate(jobs) if rank == 0 or job.id == self.last_job_id]
        other_jobs = [job for rank, job in enumerate(jobs) if rank == 1 or job.delivery.frontier]
        return [
            *(JobItem(job, item) for job in current_jobs for item in job.delivery.list_neighbours()),
            *(
                JobItem(job, item)
                for job in other_jobs[:MAX_NEIGHBOUR_JOBS]
                for item in job.delivery.list_upcoming(NEIGHBOUR_ITEMS_PER_JOB)
            ),
        ]

    def select_items(self, keys: Iterable[tuple[int, int]]) -> list[JobItem]:
        """Return the most probable copy of each (job id, page) whose job is in the queue."""
        return [
            JobItem(job, job.delivery.select_item(page))
            for job_id, page in keys
            if (job := self.jobs.get(job_id))
        ]

    def record_sheet(self, sheet: Sheet, job_item: JobItem) -> None:
        """Record that `sheet`, which has its verdict, shows `job_item`."""
        job, item = job_item
        copy, page = divmod(item, job.delivery.page_count)
        sheet.job, sheet.item = job.id, item
        sheet.metadata.page = get_page_number(page, job.side)
        sheet.metadata.copy = copy + 1
        sheet.metadata.side = job.side
        pieces = job.delivery.pieces
        if pieces.has_mailpieces and (piece_index := pieces.find_index(item)) is not None:
            sheet.metadata.piece = piece_index + 1
            sheet.metadata.piece_id = pieces.get_id(piece_index)
        sheet.metadata.sequence = self._classify_sequence(sheet, job_item)
        previous_job = self.jobs.get(self.last_job_id)
        if (
            previous_job
            and previous_job is not job
            and not job.delivery.frontier
            and not previous_job.delivery.is_endless
        ):
            self.end_run(previous_job)
        self.last_sheet_number, self.last_job_id = sheet.number, job.id
        job.last_sheet_s = time.monotonic()
        if sheet.passed:
            self._record_pass(job, item, sheet.number)
        self._journal.save_sheet(sheet)
        self.save_progress(job, job.delivery.record_item(item, sheet.passed))

    def record_outcome(self, sheet: Sheet, is_delivered: bool) -> None:
        """Record the gate's outcome for a sheet that passed inspection."""
        if sheet.item is not None and (job := self.jobs.get(sheet.job or 0)):
            job.in_flight_numbers.discard(sheet.number)
            # The sheet may have been pulled, and its item delivered again, before the gate reported on it.
            is_superseded = job.recent_passes.get(sheet.item, sheet.number) != sheet.number
            is_lost = not (is_delivered or is_superseded)
            self.save_progress(job, job.delivery.mark_undelivered(sheet.item) if is_lost else [])
        elif sheet.job and not is_delivered:
            self._journal.save_job(sheet.job, state="reprinting")

    def record_stacked_stray(self, number: int) -> None:
        """Sheet `number` matches no page and may be in the stack, so any piece around it is broken."""
        query = """SELECT job, item, pulled FROM sheets WHERE passed AND number BETWEEN ? AND ?
            ORDER BY number DESC LIMIT 1"""
        row = self._journal.database.execute(query, (number - MAX_RECENT_PASSES, number)).fetchone()
        if row and not row["pulled"] and (job := self.jobs.get(row["job"])):
            self.save_progress(job, job.delivery.break_piece_after(row["item"]))

    def fail_job(self, job_id: int, error: Exception) -> bool:
        """Returns False if it has failed already. It takes no more sheets, and the job manager closes it."""
        if job := self.jobs.get(job_id):
            if job.failed:
                return False
            job.failed = True
        self._journal.save_job(job_id, state="failed", problem=escape_surrogates(str(error)))
        self._journal.log_event("alarm", f"Job {job_id} failed: {error}")
        return True

    def end_run(self, job: Job) -> None:
        self._log_missing_items(job, range(job.delivery.frontier, job.delivery.item_count))
        self.save_progress(job, job.delivery.end_run())

    def save_progress(self, job: Job, pulled_items: list[int]) -> None:
        self._journal.mark_pulled(job.id, pulled_items, self.last_sheet_number)
        if job.state == "reprinting" and not job.in_flight_numbers and not job.reprints_announced:
            job.reprints_announced = True
            # `job reprints` lists whole pages, whose good items stay on a roll.
            command = f"job roll {job.id}" if self._is_web else f"job reprints {job.id}"
            text = f"Job {job.id} has run to its end. See `sheetgate {command}` for what it lacks."
            self._journal.log_event("job", text)
        self._journal.save_job(
            job.id, state=job.state, cursor=job.delivery.cursor, frontier=job.delivery.frontier
        )

    def _record_pass(self, job: Job, item: int, number: int) -> None:
        job.in_flight_numbers.add(number)
        job.recent_passes[item] = number
        job.recent_passes.move_to_end(item)
        if len(job.recent_passes) > MAX_RECENT_PASSES:
            job.recent_passes.popitem(last=False)
        # The sheet lands in the middle of any other job's open piece.
        for other_job in self.jobs.values():
            if other_job is not job and other_job.delivery.has_open_piece:
                self.save_progress(other_job, other_job.delivery.break_open_piece())

    def _classify_sequence(self, sheet: Sheet, job_item: JobItem) -> str:
        """Return the sheet's `sequence` value, and log an event for missing, doubled or swapped items."""
        job, item = job_item
        was_skipped = item in job.last_skipped_items
        job.last_skipped_items = range(job.delivery.frontier, item)
        self._log_missing_items(job, job.last_skipped_items)
        if not job_item.is_pending:
            sequence = "doubled"
        elif was_skipped:
            sequence = "swapped"
        else:
            return "reprint" if item < job.delivery.frontier and not job.delivery.is_endless else "in_order"
        self._journal.log_event(sequence, f"Job {job.id}: sheet {sheet.number} is {job.describe_item(item)}.")
        return sequence

    def _log_missing_items(self, job: Job, items: range) -> None:
        if items:
            range_end = f" to {job.describe_item(items[-1])}" if len(items) > 1 else ""
            self._journal.log_event(
                "missing", f"Job {job.id}: {job.describe_item(items[0])}{range_end} did not come in turn."
            )
