"""An LRU cache of each sheet's rendered pages, filled ahead of the press. It schedules the renderers."""

import asyncio
import contextlib
import logging
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Concatenate

from calibration.errors import InputError
from edge.config import DaemonConfig
from edge.daemon.monitoring.content_guard import ContentGuard
from edge.daemon.rendering.bottleneck import RasterisingMonitor
from edge.daemon.rendering.server import CachedPage, Renderer, SideEvidence
from edge.ipc.rpc import Parameters, Result, WorkerProcess
from edge.ipc.shared_memory import SharedObject
from edge.jobs.page_index import PageDescriptor
from edge.jobs.queue import JobItem, JobQueue
from edge.jobs.recipe import Recipe
from edge.jobs.spec import JobSpec
from edge.scanners.base import Side
from engines.runtime.base import EngineError

# Capacity beyond `pages_ahead`: for the last few pages, and the neighbours that are tried after a mismatch.
EXTRA_PAGE_CAPACITY = 12
PAGE_RETRY_DELAY_S = 10.0
RENDER_TIMEOUT_S = 120.0
MAX_PENDING_EVIDENCE = 4
EXPIRY_INTERVAL_S = 600.0
IDLE_POLL_S = 0.1
RESTART_POLL_S = 0.05
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvidenceRequest:
    """A sheet whose evidence is yet to be written. `sides` has the primary side first."""

    number: int
    # None if no job was open.
    position: JobItem | None
    sides: list[SideEvidence]


class PageCache:
    def __init__(
        self,
        config: DaemonConfig,
        queue: JobQueue,
        renderers: list[WorkerProcess],
        guard: ContentGuard,
        monitor: RasterisingMonitor,
    ) -> None:
        """All `renderers` render pages. The first, the primary, also keeps the index and writes evidence."""
        self._config = config
        self._queue = queue
        self.renderers = renderers
        self.primary = renderers[0]
        self.monitor = monitor
        self._guard = guard
        self._pages: OrderedDict[tuple[int, int], dict[Side, CachedPage]] = OrderedDict()
        # The retry time and the error message of each page that failed to render.
        self._unreadable: dict[tuple[int, int], tuple[float, str]] = {}
        self._pending_evidence: deque[EvidenceRequest] = deque()
        self._expire_at_s = 0.0
        self._render_tasks: dict[tuple[int, int], asyncio.Task[None]] = {}
        # Rendered by a secondary renderer, and not yet in the primary's index.
        self._unindexed_pages: deque[tuple[JobItem, dict[Side, PageDescriptor]]] = deque()
        self._lookahead_count = config.pages_ahead + len(renderers) - 1
        self.capacity = self._lookahead_count + EXTRA_PAGE_CAPACITY
        self.indexed_job_ids: set[int] = set()
        self.wakeup = asyncio.Event()

    @property
    def accepts_evidence(self) -> bool:
        """The queue is bounded, so that a burst of rejects does not delay page rendering."""
        return self._config.evidence_mb > 0 and len(self._pending_evidence) < MAX_PENDING_EVIDENCE

    @property
    def has_pending_evidence(self) -> bool:
        return bool(self._pending_evidence)

    def is_evidence_pending(self, number: int) -> bool:
        return any(request.number == number for request in self._pending_evidence)

    def add_evidence(self, request: EvidenceRequest) -> None:
        self._pending_evidence.append(request)
        self.wakeup.set()

    def evict_job(self, job_id: int) -> None:
        """Drop the job's pages, which hold its calibration and recipe too."""
        for key in [key for key in self._pages if key[0] == job_id]:
            _discard_pages(self._pages.pop(key))
        self._unreadable = {key: failure for key, failure in self._unreadable.items() if key[0] != job_id}
        self.indexed_job_ids.discard(job_id)

    def contains_page(self, position: JobItem) -> bool:
        """True also of a page that is known to be unreadable."""
        return position.key in self._pages or position.key in self._unreadable

    def peek_page(self, position: JobItem, side: Side = "front") -> CachedPage | None:
        """Return the page only if it is cached."""
        return self._pages.get(position.key, {}).get(side)

    async def get_page(self, position: JobItem, side: Side = "front") -> CachedPage:
        while not self.contains_page(position) and self._queue.is_open(position.job):
            task = self._render_tasks.get(position.key) or self._start_rendering(
                position, self._select_renderer()
            )
            with self.monitor.record_wait():
                # Shielded, so that a page that came too late for one sheet is there for the next.
                await asyncio.shield(task)
        if position.key not in self._pages:
            failure = self._unreadable.get(position.key)
            raise InputError(failure[1] if failure else f"Job {position.job.id} has been closed.")
        self._pages.move_to_end(position.key)
        return self._pages[position.key][side]

    async def get_descriptor(self, position: JobItem, side: Side = "front") -> PageDescriptor:
        """Uses the index for an uncached page, since rendering it would evict the pages ahead."""
        if not self.contains_page(position) and position.key not in self._render_tasks:
            # The call waits for any page that the primary is rendering.
            with contextlib.suppress(EngineError), self.monitor.record_wait():
                if descriptor := await self.call(Renderer.get_indexed_descriptor, *position.key, side):
                    return descriptor
        return (await self.get_page(position, side)).descriptor

    async def call(
        self,
        method: Callable[Concatenate[Renderer, Parameters], Result],
        /,
        *args: Parameters.args,
        **kwargs: Parameters.kwargs,
    ) -> Result:
        return await self.primary.call(RENDER_TIMEOUT_S, method, *args, **kwargs)

    async def open_job(self, job_id: int, spec: JobSpec) -> tuple[int, Recipe]:
        """Open the job's files in every renderer at once. Returns its page count and its resolved recipe."""
        opened = await self.call(Renderer.open_job, job_id, spec)
        # With the recipe inlined, in case its file is edited meanwhile.
        await self._call_each(
            self.renderers[1:], Renderer.open_job, job_id, spec.model_copy(update={"recipe": opened[1]})
        )
        return opened

    async def close_job(self, job_id: int) -> None:
        await self._call_each(self.renderers, Renderer.close_job, job_id)

    async def _call_each(
        self, renderers: list[WorkerProcess], method: Callable[..., Any], *args: Any
    ) -> None:
        """Errors are ignored: a renderer that lacks a job opens it when it needs one of its pages."""

        async def call_renderer(renderer: WorkerProcess) -> None:
            with contextlib.suppress(InputError, EngineError):
                await renderer.call(RENDER_TIMEOUT_S, method, *args)

        await asyncio.gather(*map(call_renderer, renderers))

    async def run(self) -> None:
        await asyncio.gather(*map(self._schedule_tasks, self.renderers))

    async def _schedule_tasks(self, renderer: WorkerProcess) -> None:
        while True:
            self.wakeup.clear()
            now_s = time.monotonic()
            self._unreadable = {
                key: failure for key, failure in self._unreadable.items() if now_s < failure[0]
            }
            if not (renderer.is_running and await self._run_next_task(renderer)):
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self.wakeup.wait(), IDLE_POLL_S)

    async def _run_next_task(self, renderer: WorkerProcess) -> bool:
        """Run the most urgent task: rendering, evidence, expiry, then indexing. False if there is none."""
        if renderer is self.primary:
            await self._index_secondary_pages()
        for position in self._queue.list_upcoming(self._lookahead_count):
            if not self.contains_page(position) and position.key not in self._render_tasks:
                await self._start_rendering(position, renderer)
                return True
        return renderer is self.primary and await self._run_background_task()

    async def _index_secondary_pages(self) -> None:
        while self._unindexed_pages:
            position, descriptors = self._unindexed_pages.popleft()
            if self._queue.is_open(position.job):
                with contextlib.suppress(EngineError):
                    await self.call(Renderer.add_to_index, *position.key, descriptors)

    async def _run_background_task(self) -> bool:
        if self._pending_evidence:
            await self._write_evidence(self._pending_evidence[0])
            self._pending_evidence.popleft()
            return True
        if time.monotonic() > self._expire_at_s:
            self._expire_at_s = time.monotonic() + EXPIRY_INTERVAL_S
            with contextlib.suppress(EngineError):
                await self.call(Renderer.expire_evidence)
            return True
        for job, item in (JobItem(job, job.delivery.cursor) for job in self._queue.list_open_jobs()):
            if job.id not in self.indexed_job_ids:
                try:
                    has_more_pages = await self.call(
                        Renderer.index_pages, job.id, job.spec, item % job.delivery.page_count
                    )
                    if not has_more_pages:
                        log.info("Job %d is indexed: any of its pages can now be found after a jam.", job.id)
                except (InputError, EngineError) as error:
                    log.warning("Job %d is not wholly indexed: %s", job.id, error)
                    has_more_pages = False
                if not has_more_pages:
                    self.indexed_job_ids.add(job.id)
                return True
        return False

    def _select_renderer(self) -> WorkerProcess:
        """Return a running renderer if there is one: an idle one, or else the one that started first."""
        return min(self.renderers, key=lambda renderer: (not renderer.is_running, renderer.busy_since_s or 0))

    def _start_rendering(self, position: JobItem, renderer: WorkerProcess) -> "asyncio.Task[None]":
        async def render_and_unregister() -> None:
            try:
                await self._render_page(position, renderer)
            finally:
                del self._render_tasks[position.key]

        task = self._render_tasks[position.key] = asyncio.create_task(render_and_unregister())
        return task

    async def _render_page(self, position: JobItem, renderer: WorkerProcess) -> None:
        while not renderer.is_running:
            await asyncio.sleep(RESTART_POLL_S)
        job = position.job
        outputs = {side: SharedObject.create() for side in self._config.sides}
        try:
            pages = await renderer.call(
                RENDER_TIMEOUT_S, Renderer.render_sheet, job.id, job.spec, position.page, outputs
            )
            for page in pages.values():
                if page.number:
                    await self._guard.verify_page(position, page.name, page.number)
        except (InputError, EngineError) as error:
            for output in outputs.values():
                output.discard()
            await self._guard.record_render_failure(position, error)
            if self._queue.is_open(job):
                self._unreadable[position.key] = time.monotonic() + PAGE_RETRY_DELAY_S, str(error)
            return
        if not self._queue.is_open(job):
            _discard_pages(pages)
            return
        self._pages[position.key] = pages
        if len(self._pages) > self.capacity:
            _discard_pages(self._pages.popitem(last=False)[1])
        if renderer is not self.primary:
            self._unindexed_pages.append((position, {side: page.descriptor for side, page in pages.items()}))

    async def _write_evidence(self, request: EvidenceRequest) -> None:
        number = request.number
        position = request.position
        job_page = (position.job.id, position.job.spec, position.page) if position else None
        try:
            await self.call(Renderer.write_evidence, number, job_page, request.sides)
        except (InputError, EngineError) as error:
            log.warning("Sheet %d has no evidence image: %s", number, error)
        finally:
            for side in request.sides:
                side.scans.discard()


def _discard_pages(pages: dict[Side, CachedPage]) -> None:
    for page in pages.values():
        page.shared_page.discard()
