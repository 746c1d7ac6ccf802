"""Processes each counted sheet: page matching, inspection, recording, routing and evidence."""

from collections.abc import Callable

from edge.config import DaemonConfig
from edge.daemon.evidence_collector import EvidenceCollector, SideScan
from edge.daemon.inspection.client import InspectionClient
from edge.daemon.monitoring.alarms import AlarmManager
from edge.daemon.monitoring.belt_speed import BeltSpeedMonitor
from edge.daemon.monitoring.reject_monitor import MAX_CONSECUTIVE_FAULTS
from edge.daemon.rendering.page_cache import PageCache
from edge.daemon.sheets.side_matching import SideMatcher
from edge.daemon.sheets.side_merging import judge_side, merge_sides, select_item, sort_results
from edge.daemon.sheets.sources import IncomingSheet, SheetSource
from edge.daemon.sheets.tracker import SheetTracker
from edge.daemon.sheets.web_position import WebPositionTracker
from edge.gates.config import RelayConfig, TaggedConfig
from edge.jobs.queue import JobItem, JobQueue
from edge.journal.sheets import Sheet
from edge.journal.writer import JournalWriter
from edge.scanners.base import LiveScannerConfig
from engines.results import InspectionResult, Reason

# Reserved before the deadline, to commit the verdict and write it to the gate's port.
MAX_MARGIN_S = 0.1
MARGIN_FRACTION = 0.1
LATE_VERDICT = InspectionResult(Reason.LATE, detail="It was not inspected by its deadline.")
# Reasons that restart the inspection process after `MAX_CONSECUTIVE_FAULTS` sheets, with the alarm's phrase.
RESTART_REASONS = {Reason.ENGINE_FAULT: "failed on", Reason.NO_SCAN: "had no scan from the scanner for"}


class SheetProcessor:
    def __init__(
        self,
        config: DaemonConfig,
        journal: JournalWriter,
        queue: JobQueue,
        tracker: SheetTracker,
        inspection_client: InspectionClient,
        page_cache: PageCache,
        alarms: AlarmManager,
        source: SheetSource,
        evidence_collector: EvidenceCollector,
    ) -> None:
        self._journal = journal
        self._queue = queue
        self._tracker = tracker
        self._inspection_client = inspection_client
        self._page_cache = page_cache
        self._alarms = alarms
        self._source = source
        self._margin_s = min(MAX_MARGIN_S, MARGIN_FRACTION * config.deadline_s)
        self._side_matcher = SideMatcher(queue, inspection_client, page_cache)
        self._evidence_collector = evidence_collector
        self._web_position = WebPositionTracker(config, journal) if config.scanner.framing == "web" else None
        self._consecutive_fault_count = 0
        self._config = config
        self.last_sheet_had_no_job = False
        # Called just before a sheet's verdict is recorded.
        self.on_inspected: Callable[[Sheet], None] = lambda sheet: None
        gate = config.gate
        timed_by_speed = not (config.watch_only or config.scanner.framing == "web")
        self._belt_speed = (
            BeltSpeedMonitor(gate)
            if isinstance(gate, RelayConfig) and not gate.encoder and timed_by_speed
            else None
        )

    async def process_sheet(self, incoming: IncomingSheet) -> None:
        sheet = incoming.sheet
        expected = next(iter(self._queue.list_upcoming(1)), None)
        self.last_sheet_had_no_job = expected is None
        if span := incoming.roll_span:
            expected = span.job_item
        sides = await self._side_matcher.match_sides(
            incoming, expected, sheet.deadline_s - self._margin_s, self._source.backlog > 0
        )
        position = select_item(sides, expected)
        self._side_matcher.record_item(sides, position)
        results = [judge_side(side, position, LATE_VERDICT) for side in sides]
        verdict = merge_sides(sheet, results, position) if incoming.back else results[0].verdict
        verdict = self._page_cache.monitor.explain_lateness(verdict, sheet.started_s)
        verdict = self._check_belt_speed(incoming, verdict)
        if position is None and verdict.reason is Reason.WRONG_PAGE:
            sheet.metadata.sequence = "stray"
            self._journal.log_event("stray", f"Sheet {sheet.number} matches no page of the open jobs.")
        elif position and verdict.passed and not position.is_pending:
            detail = f"A good print of {position.job.describe_item(position.item)} is already delivered."
            verdict = verdict.reject_sheet(Reason.DUPLICATE, detail)
        if position is None and expected:
            sheet.job = expected.job.id
        if position and (cached_page := self._page_cache.peek_page(position)):
            sheet.metadata.reference = cached_page.name
        if span and self._web_position:
            verdict = self._web_position.add_span(sheet, span, position, verdict)
        elif position and position.job.spec.is_decor and self._web_position:
            verdict = self._web_position.add_band(sheet, position.job.id, verdict)
        self.on_inspected(sheet)
        self._tracker.record_verdict(sheet, verdict, position)
        self._page_cache.wakeup.set()
        for side, side_verdict in results:
            self._alarms.add_inspection(side_verdict, side.comparator.scan_dpi, side.incoming.side)
        if span is None:
            self._check_sequence(sheet, expected, position)
        self._restart_after_repeated_faults(sheet, verdict)
        scans = [scan for result in sort_results(results) if (scan := result.get_scan())]
        if scans and (page := position or expected):
            await self._evidence_collector.collect_sheet(
                sheet, page, verdict, scans, has_backlog=self._source.backlog > 0
            )
        elif self.last_sheet_had_no_job and all(side.is_scanned for side in sides):
            scans = [
                SideScan(side.incoming.side, scan_id, verdict)
                for side in sides
                if (scan_id := side.incoming.sheet.scan_id) is not None
            ]
            await self._evidence_collector.collect_unexpected_sheet(sheet, scans)
        for side in sides:
            self._inspection_client.discard_scan(side.incoming.sheet.scan_id)

    def _check_belt_speed(self, incoming: IncomingSheet, verdict: InspectionResult) -> InspectionResult:
        if self._belt_speed is None:
            return verdict
        sheet = incoming.sheet
        has_live_front = isinstance(self._config.scanner, LiveScannerConfig)
        extent = incoming.extent if has_live_front or not incoming.back else incoming.back.extent
        evidence = self._belt_speed.find_change(
            sheet.started_s, extent, sheet.metadata.page_px, verdict.reason
        )
        if evidence is None:
            return verdict
        self._tracker.cancel_pulses(sheet.number, evidence)
        return verdict.reject_sheet(Reason.BELT_SPEED, evidence) if verdict.passed else verdict

    def _check_sequence(self, sheet: Sheet, expected: JobItem | None, position: JobItem | None) -> None:
        """Without SHEET frames, a lost or extra scan looks like a page that the press skipped or repeated."""
        if self._tracker.controller_counts or self._config.watch_only or expected is None:
            return
        # Reprints come in any order, and a new job begins with its first page.
        is_explained = position is not None and (
            sheet.metadata.sequence == "reprint" or (position.job is not expected.job and position.item == 0)
        )
        if isinstance(self._config.gate, TaggedConfig) and position != expected and not is_explained:
            self._tracker.report_sequence_break(sheet.number)

    def _restart_after_repeated_faults(self, sheet: Sheet, verdict: InspectionResult) -> None:
        # Sheets that went by during a restart must not trigger another restart.
        was_running = (
            self._inspection_client.ready and sheet.started_s > self._inspection_client.scanning_since_s
        )
        # The inspection process owns a live scanner, but restarting it cannot cure a missing file.
        restart_may_help = verdict.reason in RESTART_REASONS and (
            self._config.has_live_scanner or verdict.reason is not Reason.NO_SCAN
        )
        self._consecutive_fault_count = (
            self._consecutive_fault_count + 1 if was_running and restart_may_help else 0
        )
        if self._consecutive_fault_count >= MAX_CONSECUTIVE_FAULTS:
            self._inspection_client.restart(
                f"{RESTART_REASONS[verdict.reason]} {MAX_CONSECUTIVE_FAULTS} sheets in a row"
            )
