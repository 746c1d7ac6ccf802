"""Makes one verdict and one record of a duplex sheet's two sides. It passes only if both match one item."""

from dataclasses import replace
from typing import Any, NamedTuple

from edge.daemon.evidence_collector import SideScan
from edge.daemon.sheets.back_register import measure_back_register_mm
from edge.daemon.sheets.scan_comparator import MAX_BARCODE_COUNT
from edge.daemon.sheets.side_matching import SideMatch
from edge.jobs.queue import JobItem
from edge.jobs.recipe import Recipe
from edge.journal.sheets import Sheet
from engines.results import InspectionResult, Reason

# The metadata that `SheetMetadata.sides` has for each side.
SIDE_METADATA_KEYS = ("calibration", "page_px", "page_dpi", "near_misses", "barcodes", "inspect_ms")


class SideResult(NamedTuple):
    side: SideMatch
    verdict: InspectionResult

    def get_scan(self) -> SideScan | None:
        """Return None unless the side has been inspected."""
        sheet = self.side.incoming.sheet
        if sheet.scan_id is None or sheet.metadata.engine is None:
            return None
        return SideScan(self.side.incoming.side, sheet.scan_id, self.verdict)


def select_item(sides: list[SideMatch], expected: JobItem | None) -> JobItem | None:
    """Return the item that the sheet is taken to have used, or None for a stray."""
    front, *backs = sides
    if not backs:
        return front.match.job_item
    (back,) = backs
    if not front.is_scanned:
        return back.match.job_item or expected
    # Another sheet's front on the expected back must not move the job's position.
    if front.match.job_item and back.has_passed and back.match.job_item == expected:
        return expected
    return front.match.job_item


def judge_side(side: SideMatch, job_item: JobItem | None, late_verdict: InspectionResult) -> SideResult:
    """Return the side's verdict as a side of `job_item`."""
    verdict = side.match.inspection or late_verdict
    shown = side.match.job_item
    if side.is_scanned and side.match.inspection and job_item and shown and shown != job_item:
        comparison = side.comparator.comparisons.get(shown.key)
        page = f"page {comparison.page_number}" if comparison and comparison.page_number else "a page"
        detail = f"It shows {page} of job {shown.job.id}, which belongs to another sheet."
        verdict = InspectionResult(Reason.WRONG_PAGE, detail=detail)
    return SideResult(side, verdict)


def sort_results(results: list[SideResult]) -> list[SideResult]:
    """The primary side is first: the first that was inspected and failed, or else that was inspected."""
    return sorted(results, key=lambda result: (result.get_scan() is None, result.verdict.passed))


def merge_sides(sheet: Sheet, results: list[SideResult], job_item: JobItem | None) -> InspectionResult:
    """Return the sheet's verdict, and complete its metadata. `results` is the front's, then the back's."""
    front, back = results
    primary, reverse = sort_results(results)
    _merge_metadata(sheet, front, back, primary)
    verdict = replace(
        primary.verdict,
        score=max(front.verdict.score, back.verdict.score),
        notices=(*front.verdict.notices, *(f"Back: {notice}" for notice in back.verdict.notices)),
        items=front.verdict.items,
    )
    failures = [result for result in (primary, reverse) if not result.verdict.passed]
    if failures:
        detail = " ".join(map(_describe_failure, failures))
        if not back.verdict.passed:
            return verdict.reject_sheet(failures[0].verdict.reason, detail)
        verdict = replace(verdict, reason=failures[0].verdict.reason, detail=detail)
        # One layout item's fault must not hide the sheet's geometry from the others.
        if not (job_item and any(item.passed for item in verdict.items)):
            return verdict
    assert job_item and front.side.match.job_item == back.side.match.job_item == job_item
    return _check_geometry(sheet, front, back, job_item, verdict)


def _describe_failure(result: SideResult) -> str:
    verdict = result.verdict
    kinds = ", ".join(dict.fromkeys(defect.kind for defect in verdict.defects))
    detail = verdict.detail or (kinds or verdict.reason.value).replace("_", " ")
    return f"{result.side.incoming.side.capitalize()}: {detail.removesuffix('.')}."


def _check_geometry(
    sheet: Sheet, front: SideResult, back: SideResult, job_item: JobItem, verdict: InspectionResult
) -> InspectionResult:
    """Check how the two registered images lie relative to each other."""
    recipe = job_item.job.spec.recipe
    assert isinstance(recipe, Recipe), "an open job's recipe is inlined"
    front_page, back_page = (result.side.comparator.comparisons[job_item.key] for result in (front, back))
    if front_page.page_descriptor.is_blank or back_page.page_descriptor.is_blank:
        return verdict
    is_tumbled = recipe.back.is_tumbled(back_page.page_px)
    # Seen from opposite sides, the rotations of the two images cancel.
    total_degrees = sum(result.verdict.measures.get("turn_degrees", 0) for result in (front, back))
    quarter_turns = round(total_degrees / 90) % 4
    # With a fixed `orientation`, inspection has checked each side's.
    if recipe.orientation == "either" and quarter_turns != 2 * back_page.is_scan_turned:
        detail = "The back is upside down relative to the front. Check `back.turning` in the recipe."
        return replace(verdict, score=1.0).reject_sheet(Reason.TURNED, detail)
    if front_page.corner_offsets_mm is None or back_page.corner_offsets_mm is None:
        return verdict
    register_mm = measure_back_register_mm(
        front_page.corner_offsets_mm, back_page.corner_offsets_mm, back_page.page_px, is_tumbled
    )
    sheet.metadata.back_register_mm = round(register_mm, 2)
    if register_mm <= recipe.back.max_register_mm:
        return verdict
    detail = (
        f"The back is {register_mm:.1f} mm out of register with the front, "
        f"and `back.max_register_mm` is {recipe.back.max_register_mm:g}."
    )
    return replace(verdict, score=1.0).reject_sheet(Reason.REGISTER, detail)


def _merge_metadata(sheet: Sheet, front: SideResult, back: SideResult, primary: SideResult) -> None:
    metadata = sheet.metadata
    back_metadata = back.side.incoming.sheet.metadata
    metadata.sides = {"front": _describe_side(front), "back": _describe_side(back)}
    metadata.primary_side = primary.side.incoming.side
    if primary is back:
        metadata.page_px = back_metadata.page_px
        metadata.page_dpi = back_metadata.page_dpi
        metadata.near_misses = back_metadata.near_misses
        metadata.calibration = back_metadata.calibration
    metadata.engine = metadata.engine or back_metadata.engine
    metadata.settings = metadata.settings or back_metadata.settings
    if back_metadata.inspections:
        metadata.inspections = (metadata.inspections or 0) + back_metadata.inspections
        metadata.inspect_ms = round((metadata.inspect_ms or 0) + (back_metadata.inspect_ms or 0), 1)
    barcodes = dict.fromkeys([*(metadata.barcodes or ()), *(back_metadata.barcodes or ())])
    metadata.barcodes = list(barcodes)[:MAX_BARCODE_COUNT] or None


def _describe_side(result: SideResult) -> dict[str, Any]:
    side = result.side
    sheet = side.incoming.sheet
    metadata = sheet.metadata.to_json()
    shown = side.match.job_item
    comparison = side.comparator.comparisons.get(shown.key) if shown else None
    return (
        # The record's top level has the items.
        replace(result.verdict, items=()).to_json_dict(sheet.name)
        | {key: metadata.get(key) for key in SIDE_METADATA_KEYS}
        | {"page": comparison.page_number if comparison else None}
    )
