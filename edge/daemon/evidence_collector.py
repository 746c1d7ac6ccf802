"""Selects the sheets whose evidence is saved: rejects, near misses, and recent passes on request."""

import asyncio
import contextlib
from typing import NamedTuple

from calibration.errors import InputError
from edge.config import DaemonConfig
from edge.daemon.inspection.client import InspectionClient
from edge.daemon.inspection.server import InspectionServer
from edge.daemon.rendering.page_cache import EvidenceRequest, PageCache
from edge.daemon.rendering.server import SideEvidence
from edge.ipc.shared_memory import SharedObject
from edge.jobs.queue import JobItem
from edge.journal.sheets import Sheet
from edge.scanners.base import Side
from engines.results import InspectionResult
from engines.runtime.base import EngineError


class SideScan(NamedTuple):
    side: Side
    scan_id: int
    verdict: InspectionResult


class PassedSheet(NamedTuple):
    position: JobItem
    scans: list[SideScan]


class EvidenceCollector:
    def __init__(
        self, config: DaemonConfig, inspection_client: InspectionClient, page_cache: PageCache
    ) -> None:
        self._inspection_client = inspection_client
        self._page_cache = page_cache
        self._has_console = config.console is not None
        self._max_bytes = config.console.recent_mb * 1e6 if config.console and config.evidence_mb else 0
        # Recent passes, whose scans the inspection process retains. Writing every one would wear flash out.
        self._buffer: dict[int, PassedSheet] = {}
        self._export_tasks: dict[int, asyncio.Task[None]] = {}

    async def collect_sheet(
        self,
        sheet: Sheet,
        position: JobItem,
        verdict: InspectionResult,
        scans: list[SideScan],
        has_backlog: bool,
    ) -> None:
        """`scans` has the primary side first. With `has_backlog`, a passed sheet is skipped."""
        sides = (sheet.metadata.sides or {}).values()
        has_near_misses = sheet.metadata.near_misses or any(side["near_misses"] for side in sides)
        save_now = not verdict.passed or (self._has_console and has_near_misses)
        has_capacity = self._page_cache.accepts_evidence if save_now else self._max_bytes
        is_busy = self._inspection_client.worker.busy_since_s is not None
        if not has_capacity or (has_backlog and verdict.passed) or is_busy:
            return
        scans = [scans[0]._replace(verdict=verdict), *scans[1:]]
        if save_now:
            await self._export_scans(sheet.number, position, scans)
            return
        with contextlib.suppress(InputError, EngineError):
            for scan in scans:
                retained_ids = await self._inspection_client.call(
                    InspectionServer.retain_scan, scan.scan_id, position.key, self._max_bytes
                )
            self._buffer[sheet.number] = PassedSheet(position, scans)
            self._buffer = {
                number: passed
                for number, passed in self._buffer.items()
                if all(scan.scan_id in retained_ids for scan in passed.scans)
            }

    async def collect_unexpected_sheet(self, sheet: Sheet, scans: list[SideScan]) -> None:
        """Save the scans of a sheet that came without a job, for approval as a golden sample."""
        is_idle = self._inspection_client.worker.busy_since_s is None
        if self._has_console and self._page_cache.accepts_evidence and is_idle:
            await self._export_scans(sheet.number, None, scans)

    def save_buffered_sheet(self, number: int) -> bool:
        """Returns True if the evidence of sheet `number` is queued for writing."""
        if number in self._buffer and self._page_cache.accepts_evidence:
            task = asyncio.create_task(self._export_scans(number, *self._buffer.pop(number)))
            task.add_done_callback(lambda _: self._export_tasks.pop(number))
            self._export_tasks[number] = task
        return number in self._export_tasks or self._page_cache.is_evidence_pending(number)

    async def _export_scans(self, number: int, position: JobItem | None, scans: list[SideScan]) -> None:
        sides = [SideEvidence(scan.side, SharedObject.create(), scan.verdict) for scan in scans]
        try:
            for scan, side in zip(scans, sides, strict=True):
                await self._inspection_client.call(
                    InspectionServer.export_scan, scan.scan_id, position and position.key, side.scans
                )
        except (InputError, EngineError):
            for side in sides:
                side.scans.discard()
        else:
            self._page_cache.add_evidence(EvidenceRequest(number, position, sides))
