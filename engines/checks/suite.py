"""Running the checks on a sheet, and combining their findings with the detector's."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import cv2
import numpy as np

from engines.checks.barcodes import check_barcodes
from engines.checks.base import Check, CheckInput, Violation
from engines.checks.bilevel_tints import check_bilevel_tints
from engines.checks.blank_fields import check_blank_fields
from engines.checks.colour import check_colour
from engines.checks.content import check_content
from engines.checks.features import ReferenceFeatures, extract_features
from engines.checks.plate_register import check_plate_register
from engines.checks.text import check_text
from engines.checks.text_fields import check_text_fields
from engines.detection import multibox
from engines.imaging.layout_map import LayoutMap
from engines.imaging.warp import compute_bounding_box, get_box_corners
from engines.preprocessing.reference import PreparedReference
from engines.registration.aligner import AlignedScan
from engines.results import BarcodeResult, Defect, FieldResult, PatchResult, Reason, truncate_texts
from engines.runtime.device_array import to_host

# The first that fails gives the reason. A displaced plate also distorts colours, codes and text.
CHECKS: Sequence[tuple[Reason, Check]] = (
    (Reason.REGISTER, check_plate_register),
    (Reason.BARCODE, check_barcodes),
    (Reason.COLOUR, check_colour),
    (Reason.TEXT, check_text),
    (Reason.TEXT, check_text_fields),
    (Reason.CONTENT, check_blank_fields),
    (Reason.CONTENT, check_content),
    (Reason.CONTENT, check_bilevel_tints),
)
MAX_VIOLATIONS_PER_CHECK = 100
# Findings that are this close are taken for one fault.
SAME_FAULT_MM = 2.0


@dataclass(frozen=True)
class Finding:
    """A check's violation, with the indices of the layout items that it rejects."""

    reason: Reason
    detail: str
    defect: Defect
    item_indices: Sequence[int] = ()


@dataclass
class CheckReport:
    reason: Reason = Reason.OK
    detail: str = ""
    defects: tuple[Defect, ...] = ()
    measures: dict[str, float] = field(default_factory=dict)
    notices: tuple[str, ...] = ()
    barcodes: tuple[BarcodeResult, ...] = ()
    fields: tuple[FieldResult, ...] = ()
    patches: tuple[PatchResult, ...] = ()
    # Only for a page with a layout. Unlike `defects`, it has every violation.
    findings: list[Finding] = field(default_factory=list)


def extract_features_late(page: PreparedReference, aligned: AlignedScan) -> ReferenceFeatures:
    """Extract the features of a page that was prepared without them, from its rendering."""
    artwork = page.rendered
    if page.rendered_size != page.size:
        artwork = np.atleast_3d(cv2.resize(artwork, page.size, interpolation=cv2.INTER_CUBIC))
    return extract_features(artwork, to_host(aligned.page.rendered), aligned.px_per_mm)


def describe_violation(violation: Violation, reason: Reason, aligned: AlignedScan, physical: bool) -> Defect:
    box = violation.box.astype(float).clip(0, np.tile(aligned.page.rendered_size, 2))
    width_mm, height_mm = ((box[2:] - box[:2]) / aligned.px_per_mm).round(2).tolist()
    defect = Defect(
        box=compute_bounding_box(
            box.reshape(2, 2) * np.divide(aligned.page.size, aligned.page.rendered_size)
        ),
        kind=violation.kind,
        score=1.0,
        size_mm=(width_mm, height_mm) if physical else None,
        scan_box=compute_bounding_box(aligned.map_to_raw_scan(get_box_corners(box))),
        check=reason.value,
        value=round(float(violation.value), 3),
        limit=round(float(violation.limit), 3),
        expected=violation.expected,
        read=violation.read,
    )
    return truncate_texts(defect)


def find_items(violation: Violation, reason: Reason, layout_map: LayoutMap) -> Sequence[int]:
    """Return the indices of the layout items that `violation` rejects."""
    if violation.item_index is not None:
        return [violation.item_index]
    # A displaced plate is displaced everywhere, and its box is only the clearest site.
    return range(len(layout_map.boxes)) if reason is Reason.REGISTER else layout_map.find_items(violation.box)


def run_checks(pair: CheckInput, checks: Sequence[tuple[Reason, Check]], physical: bool) -> CheckReport:
    """`physical` is whether the page's or the scan's resolution is known."""
    report = CheckReport()
    details = []
    for reason, check in checks:
        result = check(pair)
        report.measures |= result.measures
        report.notices += result.notices
        report.barcodes += result.barcodes
        report.fields += result.fields
        report.patches += result.patches
        violations = result.violations[:MAX_VIOLATIONS_PER_CHECK]
        if pair.layout_map:
            violations = []
            for violation in result.violations:
                item_indices = find_items(violation, reason, pair.layout_map)
                if not pair.layout_map.unused_indices.issuperset(item_indices):
                    violations.append(violation)
                    defect = describe_violation(violation, reason, pair.aligned, physical)
                    report.findings.append(Finding(reason, violation.detail, defect, item_indices))
        if violations:
            report.reason = reason if report.reason is Reason.OK else report.reason
            details.append(violations[0].detail)
            report.defects += tuple(
                describe_violation(violation, reason, pair.aligned, physical)
                for violation in violations[:MAX_VIOLATIONS_PER_CHECK]
            )
    report.detail = "; ".join(details)
    return report


def merge_defects(
    detected: Sequence[Defect], checked: Sequence[Defect], aligned: AlignedScan
) -> tuple[Defect, ...]:
    """Return the detector's defects, and then those of the checks that are not the same faults again.

    A detector's defect takes the measurement of the first check that found it too.
    """
    if not detected or not checked:
        return (*detected, *checked)
    margin_px = SAME_FAULT_MM * aligned.px_per_mm / aligned.page.scale_factor
    detected_boxes = np.array([defect.box for defect in detected]) + np.array([-1, -1, 1, 1]) * margin_px
    overlaps = (
        multibox.compute_intersections(np.array([defect.box for defect in checked], float), detected_boxes)
        > 0
    )
    merged = list(detected)
    for index in np.flatnonzero(overlaps.any(0)):
        match = checked[int(overlaps[:, index].argmax())]
        merged[index] = replace(
            merged[index],
            check=match.check,
            value=match.value,
            limit=match.limit,
            expected=match.expected,
            read=match.read,
        )
    return (*merged, *(defect for defect, row in zip(checked, overlaps, strict=True) if not row.any()))
