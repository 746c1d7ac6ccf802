"""Checks a doubtful match of a scan file to a sheet against the page that the scan shows."""

import asyncio
import time
from collections import deque
from itertools import islice

from edge.daemon.sheets.file_matching import MAX_UNMATCHED_SHEETS, FileMatch, PageEvidence
from edge.daemon.sheets.scan_comparator import ScanComparator
from edge.jobs.page_matching import PageMatch
from edge.jobs.queue import JobItem, JobQueue
from engines.results import InspectionResult, Reason

# These verdicts do not show that the scan differs from the page.
INCONCLUSIVE_REASONS = (Reason.OK, Reason.ENGINE_FAULT, Reason.NO_PAGE, Reason.UNREADABLE)
OUT_OF_SEQUENCE_VERDICT = InspectionResult(
    Reason.NO_SCAN, detail="The scan file that came for it shows another sheet's page."
)
AMBIGUOUS_DETAIL = "The scan file that came for it is good, but could be a neighbour's."


class PageEvidenceChecker:
    def __init__(self, queue: JobQueue) -> None:
        self._queue = queue
        self._previous_pages: deque[JobItem | None] = deque(maxlen=MAX_UNMATCHED_SHEETS)

    def add_sheet(self, page: JobItem | None) -> None:
        """Call for each sheet in order, with the page that it is taken to have used."""
        self._previous_pages.append(page)

    async def check_match(
        self, comparator: ScanComparator, file_match: FileMatch, expected: JobItem, match: PageMatch
    ) -> PageEvidence:
        """Turn `match` into a `no_scan` reject unless it shows all that `file_match` needs."""
        if file_match.needs_page_in_sequence and match.job_item not in (None, expected):
            match.job_item = expected
            match.inspection = OUT_OF_SEQUENCE_VERDICT
            return PageEvidence.CONTRADICTS
        if not (file_match.needs_distinct_page and match.inspection and match.inspection.passed):
            return PageEvidence.INCONCLUSIVE
        try:
            timeout_s = comparator.decide_by_s - time.monotonic()
            if await asyncio.wait_for(self._differs_from_rivals(comparator, file_match, expected), timeout_s):
                return PageEvidence.CONFIRMS
        except asyncio.TimeoutError:
            pass
        match.inspection = match.inspection.reject_sheet(Reason.NO_SCAN, AMBIGUOUS_DETAIL)
        return PageEvidence.INCONCLUSIVE

    async def _differs_from_rivals(
        self, comparator: ScanComparator, file_match: FileMatch, expected: JobItem
    ) -> bool:
        preceding = islice(reversed(self._previous_pages), file_match.rivals_before)
        before = [page for page in preceding if page]
        after = self._queue.list_upcoming(1 + file_match.rivals_after)[1:]
        # A job that repeats has fewer upcoming pages than sheets.
        repeats = file_match.rivals_after > len(after) and expected.job.delivery.is_endless
        if repeats or any(page.key == expected.key for page in before + after):
            return False
        # A single lost or delayed file shifts the match by one sheet, so the nearest rivals are inspected.
        for page in before[:1] + after[:1]:
            if (await comparator.inspect(page)).reason in INCONCLUSIVE_REASONS:
                return False
        return True
