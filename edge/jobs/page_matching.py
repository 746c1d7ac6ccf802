"""Matches a scan to a page: the expected one, then by barcode, among its neighbours, and in all open jobs.

Similarity only selects the candidates. A sheet passes only by inspection against a page.
"""

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import Concatenate, ParamSpec, Protocol

from calibration.errors import InputError
from edge.jobs.page_index import PageDescriptor, PageIndex, PageKey
from edge.jobs.queue import JobItem, JobQueue
from engines.results import InspectionResult, Reason

# Pages whose similarities to a scan differ by less than this can be distinguished only by inspection.
SIMILARITY_MARGIN = 0.05
SWEEP_MIN_DISTANCE = 4
SWEEP_STEPS_PER_SHEET = 8
# Reasons that end the search, since no other page would improve the verdict.
FINAL_REASONS = (
    Reason.OK,
    Reason.ENGINE_FAULT,
    Reason.UNREADABLE,
    Reason.NO_SHEET,
    Reason.INCOMPLETE,
    Reason.SCANNER_DIRTY,
)
Parameters = ParamSpec("Parameters")


class ScanContext(Protocol):
    """Compares one scan with pages. A page that can't be read raises InputError."""

    # From the first inspection that registered the scan and rejected it.
    region_sketch: bytes | None

    async def get_scan_descriptor(self) -> PageDescriptor: ...

    async def get_page_descriptor(self, job_item: JobItem) -> PageDescriptor: ...

    async def inspect(self, job_item: JobItem) -> InspectionResult: ...

    async def search_index(
        self,
        method: Callable[Concatenate[PageIndex, Parameters], list[PageKey]],
        /,
        *args: Parameters.args,
        **kwargs: Parameters.kwargs,
    ) -> list[PageKey]:
        """Call `method` on the index of the open jobs."""

    def has_time(self) -> bool:
        """Whether another inspection can finish before the sheet's deadline."""


# Returns the candidates for a scan, given the highest similarity so far.
Finder = Callable[[ScanContext, float], Awaitable[list[JobItem]]]


@dataclass
class PageMatch:
    """The best result so far. `job_item` is None for a sheet that matches no page."""

    job_item: JobItem | None
    inspection: InspectionResult | None = None
    inspected_keys: set[PageKey] = field(default_factory=set)


class PageMatcher:
    def __init__(self, queue: JobQueue) -> None:
        self._queue = queue
        # Consecutive sheets that have not passed, including the current one.
        self._failure_count = 0
        self._sweep_step = 0

    async def match_page(self, scan: ScanContext, expected: JobItem, match: PageMatch) -> None:
        """Update `match` in place, so that it stays valid if the call is cancelled at the deadline."""
        self._failure_count += 1
        match.inspection = await inspect_candidate(scan, expected, match)
        if match.inspection.reason is Reason.WRONG_PAGE:
            match.job_item = None
        if match.inspection.reason not in FINAL_REASONS:
            await self._inspect_other_pages(scan, expected, match)
        if match.inspection.passed:
            self._failure_count = 0
            self._sweep_step = 0

    async def _inspect_other_pages(self, scan: ScanContext, expected: JobItem, match: PageMatch) -> None:
        async for candidate in self._generate_candidates(scan, expected, match):
            if not scan.has_time():
                return
            # An unprinted sheet must not pass as a blank page from elsewhere in the job.
            if (await scan.get_page_descriptor(candidate)).is_blank:
                continue
            inspection = await inspect_candidate(scan, candidate, match)
            if inspection.passed or await _is_better_match(scan, candidate, inspection, match):
                match.job_item = candidate
                match.inspection = inspection
            if inspection.passed:
                return

    async def _generate_candidates(
        self, scan: ScanContext, expected: JobItem, match: PageMatch
    ) -> AsyncIterator[JobItem]:
        best_similarity = max(-1.0, await _compute_similarity(scan, expected))
        for find_candidates in self._generate_finders(scan, match):
            candidates = [
                candidate
                for candidate in await find_candidates(scan, best_similarity)
                if candidate.key not in match.inspected_keys
            ]
            similarities = {candidate: await _compute_similarity(scan, candidate) for candidate in candidates}
            best_similarity = max([best_similarity, *similarities.values()])
            for candidate, similarity in similarities.items():
                if similarity >= best_similarity - SIMILARITY_MARGIN:
                    yield candidate
        if self._failure_count <= 1 or match.job_item != expected:
            return
        # Pages that have no barcode and differ only in a name may not be indexed yet. The press and the
        # cursor advance together, so after a jump the true item keeps a constant offset from `expected`.
        # Sweep the offsets +4, -4, +5, -5 and so on, continuing from one sheet to the next.
        delivery = expected.job.delivery
        min_similarity = best_similarity - SIMILARITY_MARGIN
        for _ in range(SWEEP_STEPS_PER_SHEET):
            distance = SWEEP_MIN_DISTANCE + self._sweep_step // 2
            item = expected.item + (-distance if self._sweep_step % 2 else distance)
            candidate = JobItem(expected.job, item)
            if (
                0 <= item < delivery.item_count
                and await _compute_similarity(scan, candidate) >= min_similarity
            ):
                yield candidate
            self._sweep_step = self._sweep_step + 1 if distance < delivery.page_count else 0

    def _generate_finders(self, scan: ScanContext, match: PageMatch) -> Iterator[Finder]:
        """The scan has a region sketch only once it has been registered, perhaps to a later candidate."""
        find_by_regions = partial(self._find_by_regions, match)
        yield self._find_by_barcode
        had_sketch = scan.region_sketch is not None
        yield from (find_by_regions, self._find_neighbours, self._find_by_thumbnail)
        if not had_sketch:
            yield find_by_regions

    async def _find_by_barcode(self, scan: ScanContext, min_similarity: float) -> list[JobItem]:
        codes = (await scan.get_scan_descriptor()).codes
        return self._queue.select_items(
            await scan.search_index(PageIndex.search_codes, codes) if codes else []
        )

    async def _find_by_regions(
        self, match: PageMatch, scan: ScanContext, min_similarity: float
    ) -> list[JobItem]:
        """Return the pages that match the scan's varying regions better than any inspected page does."""
        if scan.region_sketch is None:
            return []
        keys = await scan.search_index(PageIndex.search_sketch, scan.region_sketch)
        return self._queue.select_items(takewhile(lambda key: key not in match.inspected_keys, keys))

    async def _find_neighbours(self, scan: ScanContext, min_similarity: float) -> list[JobItem]:
        return self._queue.select_items(job_item.key for job_item in self._queue.list_neighbours())

    async def _find_by_thumbnail(self, scan: ScanContext, min_similarity: float) -> list[JobItem]:
        thumbnail = (await scan.get_scan_descriptor()).thumbnail
        keys = await scan.search_index(PageIndex.search_thumbnail, thumbnail, min_similarity)
        return self._queue.select_items(keys)


async def inspect_candidate(scan: ScanContext, candidate: JobItem, match: PageMatch) -> InspectionResult:
    match.inspected_keys.add(candidate.key)
    try:
        descriptor = await scan.get_page_descriptor(candidate)
    except InputError as error:
        return InspectionResult(Reason.NO_PAGE, detail=str(error))
    if descriptor.codes and (
        conflict := descriptor.describe_barcode_conflict(await scan.get_scan_descriptor())
    ):
        return InspectionResult(Reason.WRONG_PAGE, detail=conflict)
    return await scan.inspect(candidate)


async def _is_better_match(
    scan: ScanContext, candidate: JobItem, inspection: InspectionResult, match: PageMatch
) -> bool:
    """A rejected sheet keeps its page unless `candidate` is more similar by over SIMILARITY_MARGIN."""
    if inspection.reason in (Reason.WRONG_PAGE, Reason.NO_PAGE, Reason.ENGINE_FAULT):
        return False
    if match.job_item is None:
        return True
    if match.inspection and match.inspection.reason is Reason.NO_PAGE:
        return False
    similarity = await _compute_similarity(scan, candidate)
    return similarity > await _compute_similarity(scan, match.job_item) + SIMILARITY_MARGIN


async def _compute_similarity(scan: ScanContext, job_item: JobItem) -> float:
    try:
        return (await scan.get_page_descriptor(job_item)).compute_similarity(await scan.get_scan_descriptor())
    except InputError:
        return -math.inf
