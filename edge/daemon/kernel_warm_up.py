"""Has a GPU's kernels built for each job's pages in the background, so that no sheet waits for a build."""

import asyncio
import contextlib

from calibration.errors import InputError
from edge.daemon.inspection.client import InspectionClient
from edge.daemon.rendering.page_cache import PageCache
from edge.daemon.rendering.server import Renderer
from edge.inspection.speed_trial import select_trial_pages
from edge.ipc.shared_memory import SharedObject
from edge.jobs.queue import Job, JobQueue
from engines.runtime.base import EngineError

POLL_S = 0.2
# The current job and the next. The runtime holds the kernels of only a few page sizes.
WARM_JOB_COUNT = 2


class KernelWarmer:
    def __init__(self, queue: JobQueue, page_cache: PageCache, inspection_client: InspectionClient) -> None:
        self._queue = queue
        self._page_cache = page_cache
        self._inspection_client = inspection_client

    def needs_warm_up(self, job: Job) -> bool:
        client = self._inspection_client
        # A decor does not determine the size of its scans.
        return (
            client.builds_kernels and not job.spec.is_decor and job.warm_restart_count != client.restart_count
        )

    async def run(self) -> None:
        while True:
            jobs = filter(self.needs_warm_up, self._queue.list_open_jobs()[:WARM_JOB_COUNT])
            if self._inspection_client.ready and (job := next(jobs, None)):
                await self.warm_up_job(job)
            await asyncio.sleep(POLL_S)

    async def warm_up_job(self, job: Job) -> None:
        """Returns once the kernels of the job's trial pages are built, which can take minutes."""
        restart_count = self._inspection_client.restart_count
        for page_index in select_trial_pages(job.delivery.page_count):
            if not self._queue.is_open(job):
                return
            shared_trial = SharedObject.create()
            try:
                # The speed trial, or the sheet that needs the page, reports an error.
                with contextlib.suppress(InputError, EngineError):
                    await self._page_cache.call(
                        Renderer.render_trial, job.id, job.spec, page_index, shared_trial
                    )
                    await self._inspection_client.warm_up_kernels(shared_trial)
            finally:
                shared_trial.discard()
        job.warm_restart_count = restart_count
