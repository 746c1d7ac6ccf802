"""Records the maximum sheet rate of each job, from speed trials of its pages."""

from typing import NamedTuple

from calibration.errors import InputError
from edge.daemon.inspection.client import ENGINE_BUILD_TIMEOUT_S, InspectionClient
from edge.daemon.inspection.server import InspectionServer
from edge.daemon.kernel_warm_up import KernelWarmer
from edge.daemon.monitoring.alarms import AlarmManager
from edge.daemon.rendering.bottleneck import RASTERISING_REMEDY
from edge.daemon.rendering.page_cache import PageCache
from edge.daemon.rendering.server import Renderer
from edge.inspection.speed_trial import select_trial_pages
from edge.ipc.shared_memory import SharedObject
from edge.jobs.queue import Job
from edge.journal.writer import JournalWriter
from engines.runtime.base import EngineError


class PageTiming(NamedTuple):
    """`render_s` is the interval between pages when all renderers are busy."""

    inspect_s: float
    render_s: float
    length_mm: float | None

    @property
    def duration_s(self) -> float:
        """Rendering runs in parallel with inspection."""
        return max(self.inspect_s, self.render_s)


class JobTimer:
    def __init__(
        self,
        journal: JournalWriter,
        page_cache: PageCache,
        inspection_client: InspectionClient,
        alarms: AlarmManager,
        warmer: KernelWarmer,
    ) -> None:
        self._journal = journal
        self._page_cache = page_cache
        self._inspection_client = inspection_client
        self._alarms = alarms
        self._warmer = warmer

    def needs_trial(self, job: Job) -> bool:
        return not job.is_loaded or not (job.is_speed_measured or self._warmer.needs_warm_up(job))

    async def time_job(self, job: Job, strict: bool = False) -> None:
        """Load the job's graphs and, unless its kernels are yet to be built, time it.

        `strict` raises EngineError.
        """
        can_time = not self._warmer.needs_warm_up(job)
        timings: list[PageTiming] = []
        for page_index in select_trial_pages(job.delivery.page_count) if can_time else [0]:
            # The first run allocates memory, so it is repeated.
            run_count = 0 if not can_time else 1 if timings else 2
            try:
                if timing := await self._time_page(job, page_index, run_count):
                    timings.append(timing)
            except EngineError as error:
                if strict:
                    raise
                self._journal.log_event("job", f"Job {job.id} could not be timed: {error}")
                break
        job.is_loaded = True
        job.is_speed_measured |= can_time
        if timings:
            self._record_speed(job, timings)

    def _record_speed(self, job: Job, timings: list[PageTiming]) -> None:
        slowest = max(timings, key=lambda timing: timing.duration_s)
        sheets_per_min = round(60 / slowest.duration_s)
        speed_mm_s = slowest.length_mm and round(slowest.length_mm / slowest.duration_s)
        self._journal.save_job(job.id, sheets_per_min=sheets_per_min, top_speed_mm_s=speed_mm_s)
        speed = f"{sheets_per_min} sheets a minute" + (f", or {speed_mm_s} mm/s" if speed_mm_s else "")
        text = f"Job {job.id} can run at up to {speed}."
        inspect_s = max(timing.inspect_s for timing in timings)
        job.speed_notice = None
        if slowest.render_s > inspect_s:
            job.speed_notice = (
                f"Rasterising limits job {job.id} to {sheets_per_min} sheets a minute; "
                f"inspection allows {60 / inspect_s:.0f}. {RASTERISING_REMEDY}"
            )
            text += f" {job.speed_notice}"
        self._journal.log_event("job", text)

    async def _time_page(self, job: Job, page_index: int, run_count: int) -> PageTiming | None:
        """Returns None if nothing was timed. An unreadable page is reported when a sheet needs it."""
        shared_trial = SharedObject.create()
        render_s = None
        try:
            render_s, notices = await self._page_cache.call(
                Renderer.render_trial, job.id, job.spec, page_index, shared_trial
            )
            for notice in notices:
                self._alarms.record_notice(f"Job {job.id}: {notice}.")
            result = await self._inspection_client.worker.call(
                ENGINE_BUILD_TIMEOUT_S, InspectionServer.time_trial, shared_trial, run_count
            )
        except (InputError, EngineError) as error:
            if render_s is None or isinstance(error, InputError):
                return None
            raise
        finally:
            shared_trial.discard()
        if result is None:
            return None
        inspect_s, length_mm = result
        # A job that fits in the cache is rendered only once.
        fits_in_cache = job.delivery.page_count <= self._page_cache.capacity
        return PageTiming(
            inspect_s, 0 if fits_in_cache else render_s / len(self._page_cache.renderers), length_mm
        )
