"""Rejects a near miss that lies where a defect rejected one of the job's recent sheets.

A blocked nozzle or a marked drum prints on every sheet, but shows more clearly on some pages than on others.
"""

from collections import deque
from dataclasses import replace
from typing import NamedTuple

from edge.journal.sheets import Sheet
from engines.imaging.raster import MM_PER_INCH
from engines.imaging.resolution import infer_dpi
from engines.results import Defect, InspectionResult, Reason

WINDOW_SHEET_COUNT = 20
MAX_OFFSET_MM = 3.0
# A line is visible over another part of its length on each page, so its ends are not compared.
MIN_LINE_ASPECT_RATIO = 5


class Footprint(NamedTuple):
    """A defect's (start, stop) on each axis of the page."""

    across_mm: tuple[float, float]
    along_mm: tuple[float, float]

    @classmethod
    def from_defect(cls, defect: Defect, dpi: float) -> "Footprint":
        left, top, right, bottom = (edge_px * MM_PER_INCH / dpi for edge_px in defect.box)
        return cls((left, right), (top, bottom))

    def is_line(self, axis: int) -> bool:
        lengths_mm = [stop - start for start, stop in self]
        return lengths_mm[axis] > MIN_LINE_ASPECT_RATIO * lengths_mm[1 - axis]

    def matches(self, other: "Footprint") -> bool:
        return all(
            (self.is_line(axis) and other.is_line(axis))
            or all(
                abs(own - theirs) <= MAX_OFFSET_MM
                for own, theirs in zip(self[axis], other[axis], strict=True)
            )
            for axis in (0, 1)
        )


class SheetDefects(NamedTuple):
    sheet_number: int
    # The ids of the job and of its sensitivity settings. A defect is no evidence under other settings.
    context: tuple[int, int | None]
    footprints: list[Footprint]


class RecurrenceJudge:
    """For one side. A near miss is never evidence itself, so rejects cannot sustain each other."""

    def __init__(self) -> None:
        self._history: deque[SheetDefects] = deque(maxlen=WINDOW_SHEET_COUNT)

    def judge_side(self, sheet: Sheet, job_id: int, verdict: InspectionResult) -> InspectionResult:
        """Record the defects of `verdict`, and return it, rejected if a near miss of `sheet` recurs."""
        metadata = sheet.metadata
        # A layout's items each have their own verdict, and near misses belong to none.
        if metadata.page_px is None or verdict.items:
            return verdict
        dpi = metadata.page_dpi or infer_dpi(metadata.page_px)
        context = job_id, metadata.settings
        footprints = [Footprint.from_defect(defect, dpi) for defect in verdict.defects]
        near_misses = metadata.near_misses if verdict.passed and metadata.near_misses else ()
        for index, near_miss in enumerate(near_misses):
            if source := self._find_source(context, Footprint.from_defect(near_miss, dpi)):
                metadata.near_misses = near_misses[:index] + near_misses[index + 1 :] or None
                detail = f"A faint mark lies where a defect rejected sheet {source.sheet_number}."
                verdict = replace(verdict, defects=(near_miss,)).reject_sheet(Reason.DEFECT, detail)
                break
        self._history.append(SheetDefects(sheet.number, context, footprints))
        return verdict

    def _find_source(self, context: tuple[int, int | None], footprint: Footprint) -> SheetDefects | None:
        """Return the latest sheet of `context` that has a defect at `footprint`."""
        for recent in reversed(self._history):
            if recent.context == context and any(map(footprint.matches, recent.footprints)):
                return recent
        return None
