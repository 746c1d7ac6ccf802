"""Matches each scanned side of a sheet to a page. `side_merging` combines a duplex sheet's two results."""

import asyncio
import contextlib
import time
from dataclasses import dataclass

from calibration.errors import InputError
from edge.daemon.inspection.client import InspectionClient
from edge.daemon.rendering.page_cache import PageCache
from edge.daemon.sheets.file_matching import PageEvidence
from edge.daemon.sheets.page_evidence import PageEvidenceChecker
from edge.daemon.sheets.recurring_defects import RecurrenceJudge
from edge.daemon.sheets.scan_comparator import ScanComparator, Speculation
from edge.daemon.sheets.sources import IncomingSheet
from edge.jobs.page_matching import PageMatch, PageMatcher, inspect_candidate
from edge.jobs.queue import JobItem, JobQueue
from engines.results import InspectionResult, Reason
from engines.runtime.base import EngineError

NO_PAGE_VERDICT = InspectionResult(Reason.NO_PAGE, detail="No job has a page left for it.")


@dataclass(frozen=True)
class SideMatch:
    """`match.inspection` is None if the side was not inspected by its deadline."""

    incoming: IncomingSheet
    comparator: ScanComparator
    match: PageMatch

    @property
    def is_scanned(self) -> bool:
        return self.incoming.fault is None

    @property
    def has_passed(self) -> bool:
        return self.match.inspection is not None and self.match.inspection.passed


class SideMatcher:
    def __init__(self, queue: JobQueue, inspection_client: InspectionClient, page_cache: PageCache) -> None:
        self._queue = queue
        self._inspection_client = inspection_client
        self._page_cache = page_cache
        self._page_matchers = {"front": PageMatcher(queue), "back": PageMatcher(queue)}
        self._page_evidence = PageEvidenceChecker(queue)
        self._recurrence_judges = {"front": RecurrenceJudge(), "back": RecurrenceJudge()}

    async def match_sides(
        self, incoming: IncomingSheet, expected: JobItem | None, decide_by_s: float, has_backlog: bool
    ) -> list[SideMatch]:
        """Return the front's match and, on a duplex line, the back's."""
        sides = self._create_sides(incoming, expected, decide_by_s)
        scanned = [side for side in sides if side.is_scanned]
        if expected is None:
            for side in scanned:
                side.match.inspection = NO_PAGE_VERDICT
        # Under overload, inspecting sheets that cannot meet their deadlines would make every sheet late.
        elif (remaining_s := decide_by_s - time.monotonic()) > (
            len(scanned) * self._inspection_client.min_duration_s if has_backlog else 0
        ):
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._inspect_sides(scanned, expected), remaining_s)
        for side in sides:
            evidence = PageEvidence.INCONCLUSIVE
            if expected and side.is_scanned and (file_match := side.incoming.file_match):
                evidence = await self._page_evidence.check_match(
                    side.comparator, file_match, expected, side.match
                )
            if side.incoming.report_evidence:
                side.incoming.report_evidence(evidence)
        return sides

    def record_item(self, sides: list[SideMatch], job_item: JobItem | None) -> None:
        """Call for each sheet in order, with the item that it is taken to have used.

        This rejects a side whose near miss recurs.
        """
        for side in sides:
            side.comparator.record_match(job_item)
            match = side.match
            if (
                job_item
                and match.inspection
                and match.job_item == job_item
                and not job_item.job.spec.is_decor
            ):
                judge = self._recurrence_judges[side.incoming.side]
                match.inspection = judge.judge_side(side.incoming.sheet, job_item.job.id, match.inspection)
        self._page_evidence.add_sheet(job_item)

    def _create_sides(
        self, incoming: IncomingSheet, expected: JobItem | None, decide_by_s: float
    ) -> list[SideMatch]:
        """The back is inspected speculatively beside the front, and the next front beside the back."""
        # The scans that follow a repeat of a roll are bands, which have yet to be cut.
        following = None if incoming.roll_span else self._queue.predict_following()
        front_id = incoming.sheet.scan_id
        next_front = Speculation(following, "front", front_id) if following and front_id else None
        speculations = [(incoming, next_front)]
        if back := incoming.back:
            back_id = back.sheet.scan_id
            own_back = Speculation(expected, "back", back_id - 1) if expected and back_id else None
            speculations = [(incoming, own_back), (back, next_front)]
        return [
            SideMatch(
                side,
                ScanComparator(side, decide_by_s, speculation, self._inspection_client, self._page_cache),
                # A side that cannot be inspected is assumed to have consumed the expected page.
                PageMatch(expected, side.fault),
            )
            for side, speculation in speculations
        ]

    async def _inspect_sides(self, sides: list[SideMatch], expected: JobItem) -> None:
        """Updates each match in place, so that it stays valid if the call is cancelled at the deadline."""
        for side in sides:
            match = side.match
            match.job_item = expected
            try:
                if expected.job.spec.is_decor or ((span := side.incoming.roll_span) and span.is_partial):
                    match.inspection = await side.comparator.inspect(expected)
                else:
                    await self._page_matchers[side.incoming.side].match_page(side.comparator, expected, match)
            except (InputError, EngineError) as error:
                match.inspection = match.inspection or InspectionResult(
                    Reason.ENGINE_FAULT, detail=str(error)
                )
            # The back is expected to be that of the sheet which the front shows.
            expected = match.job_item or expected
        if len(sides) == 2:
            await self._retry_front(*sides)

    @staticmethod
    async def _retry_front(front: SideMatch, back: SideMatch) -> None:
        """Where fronts are blank or identical, only the back identifies the sheet."""
        candidate = back.match.job_item
        if candidate is None or not back.has_passed or candidate.key in front.match.inspected_keys:
            return
        with contextlib.suppress(InputError, EngineError):
            inspection = await inspect_candidate(front.comparator, candidate, front.match)
            if inspection.passed:
                front.match.job_item, front.match.inspection = candidate, inspection
