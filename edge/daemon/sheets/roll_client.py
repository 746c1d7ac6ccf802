"""The daemon's client of the roll's line stream. It also identifies a page by a trial inspection."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from typing import Concatenate, cast

from calibration.errors import InputError
from edge.daemon.inspection.client import InspectionClient
from edge.daemon.inspection.roll_stream import Limits, RollStream
from edge.daemon.inspection.server import InspectionServer
from edge.daemon.rendering.page_cache import PageCache
from edge.daemon.sheets.scan_comparator import ScanComparator
from edge.daemon.sheets.sources import IncomingSheet
from edge.ipc.rpc import Parameters, Result
from edge.ipc.shared_memory import SharedObject
from edge.jobs.page_index import PageIndex
from edge.jobs.page_matching import PageMatch, PageMatcher
from edge.jobs.queue import JobItem, JobQueue
from edge.journal.sheets import Sheet
from engines.imaging.web_pose import WebPose

MAX_TEMPLATE_COUNT = 4
MAX_TRIAL_S = 10.0


class RollClient:
    def __init__(self, queue: JobQueue, inspection_client: InspectionClient, page_cache: PageCache) -> None:
        self._queue = queue
        self._inspection_client = inspection_client
        self._page_cache = page_cache

    async def call(
        self,
        method: Callable[Concatenate[RollStream, Parameters], Result],
        /,
        *args: Parameters.args,
        **kwargs: Parameters.kwargs,
    ) -> Result:
        reply = await self._inspection_client.call(InspectionServer.call_roll_stream, method, *args, **kwargs)
        return cast(Result, reply)

    async def get_page(self, job_item: JobItem) -> SharedObject | None:
        """None for a decor, or a page that is unreadable."""
        if job_item.job.spec.is_decor:
            return None
        try:
            return (await self._page_cache.get_page(job_item)).shared_page
        except InputError:
            return None

    def get_page_height_px(self, job_item: JobItem) -> float:
        """0 if the page is not cached."""
        page = self._page_cache.peek_page(job_item)
        return page.size_px[1] if page else 0

    async def list_candidates(self, limits_mm: Limits) -> list[JobItem]:
        """Return the pages with a barcode that is on the web between `limits_mm`, then the upcoming pages."""
        async with self._open_comparator(await self.call(RollStream.cut_length, limits_mm)) as comparator:
            codes = (await comparator.get_scan_descriptor()).codes
            keys = await comparator.search_index(PageIndex.search_codes, codes) if codes else []
        found = self._queue.select_items(keys[:MAX_TEMPLATE_COUNT])
        return list(dict.fromkeys(found + self._queue.list_upcoming(MAX_TEMPLATE_COUNT)))

    async def run_trial(self, pose: WebPose, expected: JobItem) -> PageMatch:
        """Match the web at `pose` to a page, as a sheet would be matched, but record nothing."""
        match = PageMatch(expected)
        async with self._open_comparator(await self.call(RollStream.cut_repeat, pose, None)) as comparator:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(
                    PageMatcher(self._queue).match_page(comparator, expected, match), MAX_TRIAL_S
                )
        return match

    @contextlib.asynccontextmanager
    async def _open_comparator(self, scan_id: int) -> AsyncIterator[ScanComparator]:
        now_s = time.monotonic()
        sheet = Sheet(0, "trial", now_s, now_s + MAX_TRIAL_S, None, scan_id=scan_id)
        try:
            yield ScanComparator(
                IncomingSheet(sheet), sheet.deadline_s, None, self._inspection_client, self._page_cache
            )
        finally:
            self._inspection_client.discard_scan(scan_id)
