"""The sheet source for pages on a web. It takes the scanner's bands, and counts each span as a sheet."""

import asyncio
import time
from collections import deque
from dataclasses import replace

from calibration.errors import InputError
from edge.config import DaemonConfig
from edge.daemon.inspection.client import InspectionClient
from edge.daemon.inspection.roll_stream import RollStream
from edge.daemon.rendering.page_cache import PageCache
from edge.daemon.sheets.roll_client import RollClient
from edge.daemon.sheets.roll_cutter import RollCutter, StreamState, confirms_phase
from edge.daemon.sheets.roll_span import Band, CountedSpan, RollSpan
from edge.daemon.sheets.sources import POLL_S, IncomingSheet, SheetSource
from edge.daemon.sheets.tracker import SheetTracker
from edge.jobs.queue import Job, JobQueue
from edge.journal.sheets import Sheet
from engines.results import InspectionResult, Reason
from engines.runtime.base import EngineError

# The web has stopped if no band arrives for this many of the last interval, within these bounds.
STOP_INTERVAL_FACTOR = 3
MIN_STOP_S = 1.5
MAX_STOP_S = 10.0
DRAIN_TIMEOUT_S = 5.0
# A long search returns to the sheet loop this often, which the watchdog requires.
MAX_POLL_S = 2.0


class RollSheetSource:
    """While the current job is a decor, `band_source` counts the bands instead."""

    def __init__(
        self,
        config: DaemonConfig,
        band_source: SheetSource,
        queue: JobQueue,
        tracker: SheetTracker,
        inspection_client: InspectionClient,
        page_cache: PageCache,
    ) -> None:
        self._band_source = band_source
        self._queue = queue
        self._tracker = tracker
        self._inspection_client = inspection_client
        self._client = RollClient(queue, inspection_client, page_cache)
        self._is_live = config.has_live_scanner
        self._bands: deque[Band] = deque()
        # None until the first band, and after a break in the stream.
        self._cutter: RollCutter | None = None
        self._restart_count = 0
        self._spans: deque[RollSpan] = deque()
        self._state = StreamState.MOVING
        # The next band does not continue the stream.
        self._is_broken = False
        # The inputs with which the cutter last lacked lines.
        self._blocked_inputs: object = None
        # The job that was last expected, and the last one that a repeat showed.
        self._job: Job | None = None
        self._printed_job: Job | None = None
        self._last_repeat: Sheet | None = None
        # A lost band has the nominal length or, without a dpi, the previous band's.
        self._nominal_band_mm = config.scanner.nominal_band_mm
        self._band_mm = self._width_mm = 0.0
        # A time, and the position in the stream that was then at the scan line.
        self._reference = 0.0, 0.0
        self._arrived_s: float | None = None
        # Files are not read while a repeat is processed, so that time is no evidence of a stop.
        self._processed_s = 0.0
        self._stop_timeout_s = MIN_STOP_S
        self._is_draining = False

    @property
    def is_working(self) -> bool:
        return self._band_source.is_working

    @property
    def backlog(self) -> int:
        return len(self._bands) + self._band_source.backlog

    def take_band(self, band: Band) -> bool:
        """Return False if the band is not part of a roll of pages, and its source must count it."""
        if not self._has_page_job():
            return False
        now_s = time.monotonic()
        interval_s = now_s - (self._arrived_s or now_s)
        self._stop_timeout_s = min(max(STOP_INTERVAL_FACTOR * interval_s, MIN_STOP_S), MAX_STOP_S)
        self._arrived_s = now_s
        if self._is_draining and self._is_live:
            self._inspection_client.discard_scan(band.scan_id)
        else:
            self._bands.append(band)
        return True

    async def drain_stream(self) -> None:
        """Wait until the web that has been scanned is counted. Call this before the daemon stops."""
        self._is_draining = True
        deadline_s = time.monotonic() + DRAIN_TIMEOUT_S
        while (self._bands or self._spans or self._cutter) and time.monotonic() < deadline_s:
            await asyncio.sleep(POLL_S)

    async def poll_sheet(self, ready: bool) -> IncomingSheet | None:
        self._learn_from_verdict()
        if ready or self._is_live or self._is_draining:
            deadline_s = time.monotonic() + MAX_POLL_S
            try:
                while not self._spans and await self._advance_stream():
                    if not self._spans and time.monotonic() > deadline_s:
                        return None
            except (InputError, EngineError) as error:
                self._abandon_stream(str(error))
            if self._spans:
                return await self._count_span(self._spans.popleft())
        return await self._band_source.poll_sheet(ready)

    def _has_page_job(self) -> bool:
        """Without an open job, the web still belongs to the last one."""
        self._job = next((job_item.job for job_item in self._queue.list_upcoming(1)), self._job)
        return self._job is not None and not self._job.spec.is_decor

    def _get_stream_state(self) -> StreamState:
        if self._bands:
            return StreamState.ENDED if self._is_broken else StreamState.MOVING
        if self._is_broken or self._is_draining or not self._has_page_job():
            return StreamState.ENDED
        if time.monotonic() - max(self._arrived_s or 0, self._processed_s) < self._stop_timeout_s:
            return StreamState.MOVING
        job = self._printed_job
        is_run_over = job is not None and (job.delivery.is_reprinting or not self._queue.is_open(job))
        return StreamState.ENDED if is_run_over else StreamState.STOPPED

    async def _advance_stream(self) -> bool:
        """Plan spans, or else append a band. Return False if neither is possible."""
        if cutter := self._cutter:
            if self._restart_count != self._inspection_client.restart_count:
                raise EngineError("The lines were lost when the inspection process restarted.")
            self._state = self._get_stream_state()
            inputs = self._state, cutter.end_mm, self._queue.list_upcoming(1)
            if inputs != self._blocked_inputs and await cutter.plan_spans(self._state):
                return True
            self._blocked_inputs = inputs
            if self._state is StreamState.ENDED:
                self._close_stream()
        if self._bands:
            await self._append_band(self._bands.popleft())
            return True
        return False

    async def _append_band(self, band: Band) -> None:
        if self._cutter and band.fault:
            self._break_stream(band)
            return
        start_mm = self._cutter.end_mm if self._cutter else 0.0
        if band.fault or band.scan_id is None:
            self._inspection_client.discard_scan(band.scan_id)
            end_mm = self._nominal_band_mm or self._band_mm
            self._spans.append(RollSpan(0.0, end_mm, fault=band.fault))
        else:
            try:
                cutter = self._cutter or await self._open_stream()
                size_mm = await self._client.call(RollStream.append_band, band.scan_id, cutter.cursor_mm)
            except (InputError, EngineError) as error:
                self._break_stream(
                    replace(band, fault=InspectionResult(Reason.UNREADABLE, detail=str(error)))
                )
                return
            if size_mm is None:
                self._break_stream(band)
                return
            end_mm, self._width_mm = size_mm
            self._cutter = cutter
            cutter.end_mm = end_mm
        self._band_mm = end_mm - start_mm
        self._reference = (
            (band.started_s + band.duration_s, end_mm) if band.duration_s else (band.started_s, start_mm)
        )

    async def _open_stream(self) -> RollCutter:
        self._restart_count = self._inspection_client.restart_count
        upcoming = self._queue.list_upcoming(1)
        await self._client.call(
            RollStream.reset, await self._client.get_page(upcoming[0]) if upcoming else None
        )
        return RollCutter(self._queue, self._client, self._spans)

    def _break_stream(self, band: Band) -> None:
        """`band` does not continue the stream, so it waits until the lines before it are recorded."""
        self._bands.appendleft(band)
        self._is_broken = self._cutter is not None

    def _close_stream(self) -> None:
        self._cutter = self._printed_job = self._blocked_inputs = self._last_repeat = None
        self._is_broken = False

    def _abandon_stream(self, cause: str) -> None:
        if self._cutter:
            self._cutter.reject_until(
                self._cutter.end_mm, InspectionResult(Reason.ENGINE_FAULT, detail=cause)
            )
        self._close_stream()

    def _learn_from_verdict(self) -> None:
        """The last repeat has been processed by the time of the next poll."""
        sheet, self._last_repeat = self._last_repeat, None
        if sheet and self._cutter:
            self._processed_s = time.monotonic()
            page_height_px = sheet.metadata.page_px[1] if sheet.metadata.page_px else 0
            self._cutter.is_phase_confirmed = bool(
                sheet.verdict and confirms_phase(sheet.verdict, page_height_px)
            )

    async def _count_span(self, span: RollSpan) -> IncomingSheet:
        scan_id = None
        if repeat := span.repeat:
            self._printed_job = repeat.job_item.job
            try:
                scan_id = await self._client.call(RollStream.cut_repeat, repeat.pose, repeat.inspected_mm)
            except (InputError, EngineError) as error:
                span = replace(span, fault=InspectionResult(Reason.ENGINE_FAULT, detail=str(error)))
        # The web that follows a finished run is its trailer, although another job may be expected.
        job = self._printed_job if repeat or self._state is StreamState.ENDED else None
        job = job or self._job
        assert job is not None, "bands are taken only for a job"
        # The deadline runs from the arrival of the band that completed the span, unless the web has stopped.
        is_moving = self._is_live and self._state is StreamState.MOVING
        sheet = self._tracker.count_sheet(None, self._reference[0] if is_moving else time.monotonic())
        sheet.scan_id = scan_id
        self._last_repeat = sheet if repeat else None
        return IncomingSheet(
            sheet, span.fault, roll_span=CountedSpan(span, job.id, self._width_mm, *self._reference)
        )
