"""The verdict of each layout item, from the findings of its sheet."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from engines.checks.base import CheckInput
from engines.checks.coverage import BLEED_BAND_MM
from engines.checks.item_evidence import ItemEvidence, compare_with_data, get_item_box
from engines.checks.suite import CheckReport, merge_defects
from engines.decision import zones
from engines.imaging.layout_map import WASTE, LayoutMap, get_window
from engines.imaging.page_layout import LayoutItem, PageLayout
from engines.imaging.warp import compute_bounding_box, get_box_corners
from engines.results import (
    MAX_DEFECTS,
    Box,
    Defect,
    InspectionResult,
    LayoutItemResult,
    Reason,
    truncate_texts,
)
from engines.runtime.device_array import to_host

MAX_ITEM_DEFECTS = 8
# Coverage and presence are measured on every pixel of this stride.
SAMPLE_STRIDE_PX = 4
# An item is missing if its scan has under this fraction of the page's standard deviation, in levels.
MAX_MISSING_CONTRAST_FRACTION = 0.15
MIN_PRINT_DEVIATION_LEVELS = 10


def create_item_result(item: LayoutItem, reason: Reason, detail: str = "") -> LayoutItemResult:
    box = get_item_box(item)
    return LayoutItemResult(item.row, item.column, box, reason, detail, item.serial, None, item.data_index)


def reject_layout(layout: PageLayout | None, reason: Reason, detail: str) -> InspectionResult:
    """Return the result of a sheet that was not compared with its page. All its items have `reason`."""
    items = [item for item in layout.items if not layout.is_unused(item)] if layout else []
    return InspectionResult(
        reason, detail=detail, items=tuple(create_item_result(item, reason) for item in items)
    )


def crop_defect(defect: Defect, box: Sequence[float], pair: CheckInput) -> Defect:
    """Return the part of `defect` within `box`, in page pixels."""
    corners = np.reshape(defect.box, (2, 2)).clip(box[:2], box[2:])
    cropped = compute_bounding_box(corners)
    if cropped == defect.box:
        return defect
    working_corners = corners * pair.page_to_working
    width_mm, height_mm = (np.diff(working_corners, axis=0)[0] / pair.aligned.px_per_mm).round(2).tolist()
    scan_corners = pair.aligned.map_to_raw_scan(get_box_corners(working_corners.ravel()))
    size_mm = defect.size_mm and (width_mm, height_mm)
    return replace(defect, box=cropped, size_mm=size_mm, scan_box=compute_bounding_box(scan_corners))


class ItemJudge:
    """Derives the verdicts of one sheet's layout items."""

    def __init__(self, pair: CheckInput, layout: PageLayout, layout_map: LayoutMap) -> None:
        self._pair = pair
        self._layout = layout
        self._map = layout_map
        self._valid_mask = to_host(pair.aligned.valid_mask)

    def judge_items(
        self, sheet: InspectionResult, report: CheckReport, detections: Iterable[tuple[int, Defect]]
    ) -> InspectionResult:
        """Return `sheet` with its items. `detections` has the detector's defects, by item index."""
        all_evidence = self._collect_evidence(report, detections)
        is_covered = self._find_covered_items()
        patch_count = len(self._layout.patches)
        items = []
        # Those that are not yet among the sheet's defects.
        missing_defects = []
        data_defects = []
        for index, evidence in enumerate(all_evidence):
            if self._layout.is_unused(evidence.item):
                if not any(result.read for result in evidence.fields):
                    continue
                is_covered[index] = True
            mismatches = compare_with_data(evidence, self._layout.serial_column)
            data_defects += [finding.defect for finding in mismatches]
            evidence.findings[:0] = mismatches
            result = replace(
                self._judge_item(evidence, is_covered[index]),
                patches=report.patches[index * patch_count : (index + 1) * patch_count],
            )
            if not result.passed and result.reason is not Reason.INCOMPLETE and self._is_missing(index):
                missing_defects.append(Defect(result.box, "missing_item", 1.0))
                detail = "the item is missing or unprinted"
                result = replace(result, reason=Reason.DEFECT, detail=detail, defects=(missing_defects[-1],))
            items.append(result)
        if sheet.passed and (rejected := [item for item in items if not item.passed]):
            sheet = replace(sheet, reason=rejected[0].reason, score=1.0, detail=rejected[0].detail)
        sheet = replace(
            sheet,
            defects=(*missing_defects, *sheet.defects, *data_defects)[:MAX_DEFECTS],
            barcode_results=tuple(code for item in items for code in item.barcodes),
            field_results=tuple(result for item in items for result in item.fields),
            items=tuple(items),
        )
        return sheet.reject_sheet(Reason.WRONG_PAGE, sheet.detail) if has_other_serials(items) else sheet

    def _collect_evidence(
        self, report: CheckReport, detections: Iterable[tuple[int, Defect]]
    ) -> list[ItemEvidence]:
        all_evidence = [ItemEvidence(item) for item in self._layout.items]
        for index, defect in detections:
            all_evidence[index].detections.append(defect)
        for finding in report.findings:
            for index in finding.item_indices:
                all_evidence[index].findings.append(finding)
        for code in report.barcodes:
            all_evidence[self._find_item(code.box)].barcodes.append(code)
        for result in report.fields:
            all_evidence[self._find_item(result.box)].fields.append(result)
        return all_evidence

    def _find_item(self, box: Box) -> int:
        """Return the index of the item at the centre of `box`, which is in page pixels."""
        centre = np.reshape(box, (2, 2)).mean(0) * self._pair.page_to_working
        return self._map.find_items(np.r_[centre, centre + 1])[0]

    def _judge_item(self, evidence: ItemEvidence, is_covered: bool) -> LayoutItemResult:
        findings = evidence.findings
        details: dict[Reason, str] = {}
        for finding in findings:
            details.setdefault(finding.reason, finding.detail)
        detail = "; ".join(details.values())
        # A check names the cause of a fault that the detector also finds.
        reason = findings[0].reason if findings else Reason.DEFECT if evidence.detections else Reason.OK
        if not is_covered:
            reason, detail = Reason.INCOMPLETE, "part of the item was not inspected"
        detected, checked = (
            [crop_defect(defect, get_item_box(evidence.item), self._pair) for defect in defects]
            for defects in (evidence.detections, [finding.defect for finding in findings])
        )
        return replace(
            create_item_result(evidence.item, reason, detail),
            read_serial=evidence.read_serial,
            defects=merge_defects(detected, checked, self._pair.aligned)[:MAX_ITEM_DEFECTS],
            barcodes=tuple(map(truncate_texts, evidence.barcodes)),
            fields=tuple(map(truncate_texts, evidence.fields)),
        )

    def _find_covered_items(self) -> np.ndarray:
        """Return for each item whether it was inspected, except in ignored zones and the page's border."""
        aligned = self._pair.aligned
        samples = np.s_[::SAMPLE_STRIDE_PX, ::SAMPLE_STRIDE_PX]
        item_indices = self._map.item_indices[samples]
        is_valid = self._valid_mask[samples] > 0
        is_skipped = ~is_valid
        if self._pair.zone_map is not None:
            is_skipped &= self._pair.zone_map[samples] != zones.IGNORED
        if aligned.bilevel_grey_mask is not None:
            is_skipped &= ~aligned.bilevel_grey_mask[samples]
        border = round(BLEED_BAND_MM * aligned.px_per_mm / SAMPLE_STRIDE_PX)
        interior = np.s_[border:-border, border:-border]
        valid_counts, skipped_counts = (
            np.bincount(indices - WASTE, minlength=len(self._layout.items) + 1)[1:]
            for indices in (item_indices[is_valid], item_indices[interior][is_skipped[interior]])
        )
        return (valid_counts > 0) & (skipped_counts == 0)

    def _is_missing(self, index: int) -> bool:
        window = get_window(self._map.boxes[index])
        mask = (self._map.item_indices[window] == index) & (self._valid_mask[window] > 0)
        if not mask.any():
            return False
        aligned = self._pair.aligned
        expected, scanned = (
            to_host(image)[window][mask].std(0).max() for image in (aligned.page.rendered, aligned.scan)
        )
        return bool(
            expected > MIN_PRINT_DEVIATION_LEVELS and scanned < MAX_MISSING_CONTRAST_FRACTION * expected
        )


def has_other_serials(items: Sequence[LayoutItemResult]) -> bool:
    """Whether serial numbers were read and none is the expected one, so that the sheet shows another page."""
    matches = [item.read_serial == item.serial for item in items if item.read_serial is not None]
    return len(matches) > len(items) / 2 and not any(matches)
