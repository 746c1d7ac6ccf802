"""Tracks the position of each band or span of a web along its roll."""

from dataclasses import replace

from edge.config import DaemonConfig
from edge.daemon.sheets.roll_findings import add_roll_positions, plan_marks, restrict_to_span
from edge.daemon.sheets.roll_span import CountedSpan
from edge.jobs.queue import JobItem
from edge.journal.layout_items import read_delivered_serials
from edge.journal.roll_map import get_last_band
from edge.journal.sheets import Sheet
from edge.journal.writer import JournalWriter
from engines.results import Box, Defect, InspectionResult, Reason


class WebPositionTracker:
    def __init__(self, config: DaemonConfig, journal: JournalWriter) -> None:
        self._journal = journal
        self._job_id: int | None = None
        self._position_m = 0.0
        self._width_mm = 0.0
        # An uninspected band is assumed to have the nominal length or, without a dpi, the previous band's.
        self._nominal_band_mm = config.scanner.nominal_band_mm
        self._band_mm = 0.0
        # The page of the last repeat, and the boxes of its items that were cut.
        self._cut_items: tuple[JobItem | None, set[Box]] = None, set()

    def add_band(self, sheet: Sheet, job_id: int, verdict: InspectionResult) -> InspectionResult:
        """Record the band's position. Returns `verdict` with its defects measured from the roll's start."""
        self._band_mm = verdict.measures.get("band_mm", self._nominal_band_mm or self._band_mm)
        start_m = self._extend_roll(sheet, job_id, self._band_mm, verdict.measures.get("width_mm"))
        return replace(verdict, defects=tuple(_offset_defect(defect, start_m) for defect in verdict.defects))

    def add_span(
        self, sheet: Sheet, counted: CountedSpan, job_item: JobItem | None, verdict: InspectionResult
    ) -> InspectionResult:
        """Record the span's position and its marks. Returns `verdict` with its findings' positions."""
        span = counted.span
        sheet.job = job_item.job.id if job_item else counted.job_id
        start_m = self._extend_roll(sheet, sheet.job, span.end_mm - span.start_mm, counted.width_mm)
        origin_m = start_m - span.start_mm / 1000
        if span.repeat and (page_px := sheet.metadata.page_px):
            if counted.is_partial:
                previous_item, cut_boxes = self._cut_items
                verdict = restrict_to_span(
                    verdict, span.repeat, page_px, cut_boxes if previous_item == job_item else set()
                )
            if job_item:
                verdict = self._reject_repeated_items(verdict, job_item)
            self._cut_items = (
                job_item,
                {item.box for item in verdict.items if item.reason is Reason.INCOMPLETE},
            )
            verdict = add_roll_positions(verdict, span.repeat, page_px, origin_m)
        elif counted.is_partial:
            verdict = replace(verdict, items=())
        sheet.web_timing = plan_marks(counted, verdict, origin_m)
        return verdict

    def _reject_repeated_items(self, verdict: InspectionResult, job_item: JobItem) -> InspectionResult:
        """The good items of a rejected or partial page stay on the roll, although the page stays pending."""
        job, item = job_item
        # Copies repeat their serial numbers by design.
        if job.spec.copies != 1 or item >= job.delivery.frontier:
            return verdict
        self._journal.commit()
        serials = read_delivered_serials(self._journal.database, job.id, item)
        return verdict.reject_duplicates(lambda layout_item: layout_item.serial in serials)

    def _extend_roll(self, sheet: Sheet, job_id: int, length_mm: float, width_mm: float | None) -> float:
        """Append `sheet` to the job's roll, and return its start in metres."""
        if job_id != self._job_id:
            previous = get_last_band(self._journal.database, job_id)
            self._job_id = job_id
            self._position_m = previous["web_m"][1] if previous else 0.0
            self._width_mm = previous["web_width_mm"] if previous else 0.0
        self._width_mm = width_mm or self._width_mm
        start_m = self._position_m
        self._position_m = start_m + length_mm / 1000
        sheet.metadata.web_m = round(start_m, 6), round(self._position_m, 6)
        sheet.metadata.web_width_mm = self._width_mm
        return start_m


def _offset_defect(defect: Defect, offset_m: float) -> Defect:
    assert defect.on_roll is not None
    extent_m = {key: round(offset_m + defect.on_roll[key], 5) for key in ("from_m", "to_m")}
    return replace(defect, on_roll=defect.on_roll | extent_m)
