"""Compares one sheet's scan with candidate pages, through the inspection and rendering processes."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Concatenate, NamedTuple

import numpy as np

from calibration.errors import InputError
from edge.daemon.inspection.client import InspectionClient
from edge.daemon.inspection.server import InspectionServer, PageRequest, Prediction
from edge.daemon.rendering.page_cache import PageCache
from edge.daemon.rendering.server import CachedPage, Renderer
from edge.daemon.sheets.sources import IncomingSheet
from edge.ipc.rpc import Parameters, Result
from edge.jobs.page_index import PageDescriptor, PageIndex, PageKey
from edge.jobs.queue import JobItem
from edge.jobs.recipe import Recipe
from edge.scanners.base import Side
from engines.results import Defect, InspectionResult, Reason
from engines.runtime.base import EngineError

MAX_BARCODE_COUNT = 8
MAX_BARCODE_LENGTH = 200


@dataclass(frozen=True)
class PageComparison:
    """What is recorded of one inspection if its page turns out to be the sheet's."""

    settings_id: int | None
    page_px: tuple[int, ...]
    page_dpi: float | None
    near_misses: tuple[Defect, ...]
    page_descriptor: PageDescriptor
    page_number: int | None
    is_scan_turned: bool
    corner_offsets_mm: np.ndarray | None


class Speculation(NamedTuple):
    """The first scan of `side` whose id is above `after_scan_id` is expected to show `job_item`."""

    job_item: JobItem
    side: Side
    after_scan_id: int


class ScanComparator:
    """Implements the protocol through which `PageMatcher` accesses a scan."""

    def __init__(
        self,
        incoming: IncomingSheet,
        decide_by_s: float,
        speculation: Speculation | None,
        inspection_client: InspectionClient,
        page_cache: PageCache,
    ) -> None:
        """During the first inspection, the scan of `speculation` is inspected too."""
        self._side = incoming.side
        self._sheet = incoming.sheet
        self._reload_scan = incoming.reload_scan
        self.decide_by_s = decide_by_s
        self._speculation = speculation
        # The inspection process's restart count when speculation was requested.
        self._speculation_restart_count: int | None = None
        self._inspection_client = inspection_client
        self._page_cache = page_cache
        self._scan_descriptor: PageDescriptor | None = None
        self.scan_dpi: float | None = None
        self.region_sketch: bytes | None = None
        self.comparisons: dict[tuple[int, int], PageComparison] = {}

    @property
    def _scan_id(self) -> int:
        assert self._sheet.scan_id is not None, "a sheet without a scan has a fault, and is never compared"
        return self._sheet.scan_id

    def record_match(self, position: JobItem | None) -> None:
        """Complete the sheet's record with the results for the matched page. None means no page matched."""
        metadata = self._sheet.metadata
        codes = self._scan_descriptor.codes if self._scan_descriptor else frozenset()
        if position and (comparison := self.comparisons.get(position.key)):
            metadata.settings = comparison.settings_id or None
            metadata.page_px = comparison.page_px
            metadata.page_dpi = comparison.page_dpi or None
            metadata.near_misses = comparison.near_misses or None
            codes = codes | comparison.page_descriptor.codes
        metadata.barcodes = (
            sorted({text[:MAX_BARCODE_LENGTH] for _, text in codes})[:MAX_BARCODE_COUNT] or None
        )

    def has_time(self) -> bool:
        return time.monotonic() + self._inspection_client.min_duration_s < self.decide_by_s

    async def get_scan_descriptor(self) -> PageDescriptor:
        self._scan_descriptor = self._scan_descriptor or await self._call_with_retry(
            lambda: self._inspection_client.call(InspectionServer.describe_scan, self._scan_id)
        )
        return self._scan_descriptor

    async def get_page_descriptor(self, position: JobItem) -> PageDescriptor:
        return await self._page_cache.get_descriptor(position, self._side)

    async def search_index(
        self,
        method: Callable[Concatenate[PageIndex, Parameters], list[PageKey]],
        /,
        *args: Parameters.args,
        **kwargs: Parameters.kwargs,
    ) -> list[PageKey]:
        return await self._page_cache.call(Renderer.search_index, self._side, method, *args, **kwargs)

    async def inspect(self, position: JobItem) -> InspectionResult:
        try:
            page = await self._page_cache.get_page(position, self._side)
        except InputError as error:
            return InspectionResult(Reason.NO_PAGE, detail=str(error))
        sheet = self._sheet
        settings = position.job.settings
        request = _create_request(position, page, self._side)
        try:
            reply = await self._call_with_retry(
                lambda: self._inspection_client.inspect_scan(
                    self._scan_id, request, sheet.number, self._take_prediction()
                )
            )
        except InputError as error:
            return InspectionResult(Reason.UNREADABLE, detail=f"{sheet.name}: {error}")
        except EngineError as error:
            return InspectionResult(Reason.ENGINE_FAULT, detail=str(error))
        self.region_sketch = self.region_sketch or reply.region_sketch
        self.scan_dpi = reply.scan_dpi or page.dpi
        metadata = sheet.metadata
        metadata.engine = reply.engine_identity
        metadata.calibration = reply.calibration_identity
        metadata.inspections = (metadata.inspections or 0) + 1
        metadata.inspect_ms = round((metadata.inspect_ms or 0) + 1000 * reply.duration_s, 1)
        self.comparisons[position.key] = PageComparison(
            settings_id=settings.id if settings else None,
            page_px=reply.scan_px if position.job.spec.is_decor else page.size_px,
            page_dpi=page.dpi,
            near_misses=reply.near_misses,
            page_descriptor=page.descriptor,
            page_number=page.number,
            is_scan_turned=page.is_scan_turned,
            corner_offsets_mm=reply.corner_offsets_mm,
        )
        return reply.inspection

    def _take_prediction(self) -> Prediction | None:
        """Return the scan and the page to inspect speculatively, at most once."""
        speculation, self._speculation = self._speculation, None
        client = self._inspection_client
        # A decor's inspector has state, so each band is inspected once, and in order.
        if speculation is None or speculation.job_item.job.spec.is_decor:
            return None
        job_item, side, after_scan_id = speculation
        page = self._page_cache.peek_page(job_item, side)
        if page is None or not client.can_speculate(self.decide_by_s - time.monotonic()):
            return None
        self._speculation_restart_count = client.restart_count
        return Prediction(_create_request(job_item, page, side), side, after_scan_id)

    async def _call_with_retry(self, call: Callable[[], Awaitable[Result]]) -> Result:
        """If the process was lost while it was speculating, the next sheet may be the cause."""
        try:
            return await call()
        except (InputError, EngineError):
            restart_count = self._inspection_client.restart_count
            if self._reload_scan is None or self._speculation_restart_count in (None, restart_count):
                raise
            self._speculation_restart_count = None
            if (scan_id := await self._reload_scan()) is None:
                raise
        self._sheet.scan_id = scan_id
        return await call()


def _create_request(position: JobItem, page: CachedPage, side: Side) -> PageRequest:
    job = position.job
    sensitivity = job.settings.sensitivity if job.settings else None
    if sensitivity and side == "back":
        assert isinstance(job.spec.recipe, Recipe), "an open job's recipe is inlined"
        sensitivity = job.spec.recipe.back.derive_sensitivity(sensitivity)
    return PageRequest(page.shared_page, position.key, sensitivity)
