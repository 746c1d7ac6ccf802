"""Opens and closes jobs so that the queue matches the journal's `jobs` table."""

import asyncio
import contextlib
import sqlite3
from collections import Counter

from calibration.errors import InputError
from edge.daemon.job_directory import JobDirectoryWatcher
from edge.daemon.job_documents import DocumentWorker, call_document_worker
from edge.daemon.monitoring.alarms import AlarmManager
from edge.daemon.monitoring.content_guard import ContentGuard
from edge.daemon.rendering.page_cache import PageCache
from edge.daemon.rendering.server import Renderer
from edge.jobs.content_pin import ContentChangedError
from edge.jobs.data_pin import compute_data_sha256, pin_data_file
from edge.jobs.pieces import Pagination, PieceBlock
from edge.jobs.queue import Job, JobQueue, restore_job
from edge.jobs.spec import JobSpec
from edge.journal import jobs, settings
from edge.journal.pieces import INSERT_PIECE_BLOCK, convert_block_to_row, count_pieces
from edge.journal.writer import JournalWriter
from engines.runtime.base import EngineError

MAX_OPEN_ATTEMPTS = 3


class JobManager:
    def __init__(
        self,
        journal: JournalWriter,
        queue: JobQueue,
        page_cache: PageCache,
        alarms: AlarmManager,
        guard: ContentGuard,
        job_directory: JobDirectoryWatcher | None,
    ) -> None:
        self._journal = journal
        self._queue = queue
        self._page_cache = page_cache
        self._alarms = alarms
        self._guard = guard
        self._open_attempts: Counter[int] = Counter()
        self._job_directory = job_directory
        self._has_checked_top_job = False

    @property
    def is_synchronised(self) -> bool:
        """False while a job waits to be opened or closed, or the next sheet's mailpiece is being read."""
        if not all(job_item.has_known_piece for job_item in self._queue.list_upcoming(1)):
            return False
        rows = self._journal.database.execute(f"SELECT id, resume_count FROM jobs WHERE {jobs.IS_OPEN_SQL}")
        return set(map(tuple, rows)) == {(job.id, job.resume_count) for job in self._queue.jobs.values()}

    async def synchronise_jobs(self) -> None:
        for open_job in list(self._queue.jobs.values()):
            await self._guard.verify_file(open_job)
        # While writes are uncommitted, the table is out of date.
        if not self._journal.commit():
            return
        with contextlib.suppress(sqlite3.OperationalError):
            if not self._has_checked_top_job:
                self._break_piece_of_closed_job()
                self._has_checked_top_job = True
            if self._job_directory:
                self._job_directory.queue_new_jobs()
            rows = self._journal.database.execute(
                f"SELECT * FROM jobs WHERE {jobs.IS_OPEN_SQL} ORDER BY id"
            ).fetchall()
            # A job that was cancelled and resumed since the last call is closed and opened again too.
            current = {(row["id"], row["resume_count"]) for row in rows}
            stale = [job.id for job in self._queue.jobs.values() if (job.id, job.resume_count) not in current]
            for job_id in stale:
                await self._close_job(job_id)
            if stale:
                # The rows are out of date after waiting for the renderer.
                return await self.synchronise_jobs()
            for row in rows:
                if row["id"] not in self._queue.jobs:
                    # A resumed job's progress is unknown until its last sheets have reached the gate.
                    is_settled = not jobs.read_in_flight_items(self._journal.database, row["id"])
                    if self._page_cache.primary.is_running and is_settled:
                        await self._open_job(row)
                elif row["ending"]:
                    self._journal.save_job(row["id"], ending=0)
                    self._queue.end_run(self._queue.jobs[row["id"]])

    def _break_piece_of_closed_job(self) -> None:
        """The job on top of the stack may have been replaced in mid-piece, when the daemon was restarted."""
        query = "SELECT * FROM jobs WHERE id = ? AND state IN ('replaced', 'cancelled', 'failed')"
        if row := self._journal.database.execute(query, self._queue.read_top_sheet()[:1]).fetchone():
            self._queue.pull_closed_job(restore_job(self._journal.database, row))

    async def _read_pieces(
        self, row: sqlite3.Row, spec: JobSpec, pagination: Pagination
    ) -> PieceBlock | None:
        """A list is read once, so that editing it can't move the pieces of a job in progress."""
        source = spec.piece_list
        if source is None or count_pieces(self._journal.database, row, spec):
            return None
        if row["pages"] and not source.is_required:
            return None
        return await call_document_worker(DocumentWorker.read_piece_list, source, pagination)

    async def _open_job(self, row: sqlite3.Row) -> None:
        spec = jobs.parse_job_spec(row)
        try:
            pin = await self._guard.pin_job(row["id"], spec)
            page_count, recipe = await self._page_cache.open_job(row["id"], spec)
            data_sha256 = await asyncio.to_thread(compute_data_sha256, recipe)
            pin_data_file(self._journal.database, row["id"], recipe, data_sha256)
            if row["pages"] not in (None, page_count):
                raise InputError(
                    f"{spec.references}: it had {row['pages']} sheets and has {page_count}. Load it anew."
                )
            document_page_count = await self._page_cache.call(
                Renderer.get_document_page_count, row["id"], spec
            )
            pagination = Pagination.from_sheets(page_count, recipe.side, document_page_count)
            block = await self._read_pieces(row, spec, pagination)
        except ContentChangedError as error:
            self._guard.report_change(row["id"], error)
            return
        except (InputError, EngineError) as error:
            # The renderer may have died of another cause, so retry; but a file must not crash it for ever.
            self._open_attempts[row["id"]] += 1
            if isinstance(error, EngineError) and self._open_attempts[row["id"]] % MAX_OPEN_ATTEMPTS:
                return
            self._queue.fail_job(row["id"], error)
            return
        database = self._journal.database
        if block:
            self._journal.write(INSERT_PIECE_BLOCK, convert_block_to_row(row["id"], block))
        # The pieces and the progress are loaded from the journal, so it must be current.
        if not self._journal.commit():
            return
        active_settings = settings.apply_recipe(database, row["id"], recipe.sensitivity, recipe.model_dump())
        job = Job(
            row["id"],
            # With the recipe inlined, so that a restarted renderer does not read an edited file.
            spec.model_copy(update={"recipe": recipe}),
            jobs.load_delivery_state(database, row, page_count),
            recipe.side,
            active_settings,
            # A decor's digest is recorded, but not enforced.
            None if spec.is_decor else pin,
            row["resume_count"],
        )
        self._guard.save_pin(job.id, pin)
        self._alarms.clear_job_alarms()
        self._journal.save_job(job.id, pages=page_count, document_pages=document_page_count, side=job.side)
        self._queue.add_job(job)
        pieces = job.delivery.pieces
        contents = pagination.describe(len(pieces) if pieces.has_mailpieces and pieces.is_complete else None)
        self._journal.log_event("job", f"Job {job.id} is loaded: {contents} from {spec.references}.")

    async def _close_job(self, job_id: int) -> None:
        self._queue.remove_job(self._queue.jobs[job_id])
        self._page_cache.evict_job(job_id)
        state = self._journal.database.execute("SELECT state FROM jobs WHERE id = ?", (job_id,)).fetchone()[0]
        self._journal.log_event("job", f"Job {job_id} is {state}.")
        await self._page_cache.close_job(job_id)
