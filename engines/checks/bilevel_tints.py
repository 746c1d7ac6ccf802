"""Solid marks on the light tints of a black-and-white scan, whose grey areas are not otherwise inspected."""

import cv2
import numpy as np

from engines.checks.base import CheckInput, CheckResult, Violation, find_regions
from engines.decision import zones
from engines.decision.rule import compute_mark_limit_mm2
from engines.imaging import ops
from engines.registration.pyramid import convert_to_grey
from engines.runtime.device_array import Array, all_to_host, to_host
from engines.runtime.kernel import kernel

MIN_TINT_LEVEL = 175
MAX_TINT_RANGE_LEVELS = 2
MIN_TINT_AREA_MM2 = 50
MAX_SOLID_LEVEL = 64
# The dots of a halftone or of dithering are narrower than this.
MIN_MARK_WIDTH_MM = 0.7
# A scanner that turns more of a tint black than this cannot show a mark on it.
MAX_SOLID_FRACTION = 0.4
MAX_SCREEN_FRACTION = 0.4


@kernel
def find_solid_marks(rendered: Array, scan: Array, grey_mask: Array, width_px: int) -> list[Array]:
    """Return whether a light tint has a mark of `width_px`, and bool masks of tints, marks and all ink."""
    window = width_px, width_px
    artwork = convert_to_grey(rendered)
    darkest = ops.erode(artwork, window)
    flat = ops.dilate(artwork, window) - darkest <= MAX_TINT_RANGE_LEVELS
    tints = grey_mask & flat & (darkest >= MIN_TINT_LEVEL)
    solid = tints & (ops.erode(ops.dilate(scan[..., 0], window), window) < MAX_SOLID_LEVEL)
    return [solid.any(), tints, solid, scan[..., 0] < 128]


def check_bilevel_tints(pair: CheckInput) -> CheckResult:
    aligned = pair.aligned
    grey_mask = aligned.bilevel_grey_mask
    if grey_mask is None:
        return CheckResult()
    if pair.zone_map is not None:
        grey_mask = to_host(grey_mask) & (pair.zone_map != zones.IGNORED)
    width_px = max(3, round(MIN_MARK_WIDTH_MM * aligned.px_per_mm)) | 1
    has_marks, *masks = find_solid_marks(aligned.page.rendered, aligned.scan, grey_mask, width_px)
    if not to_host(has_marks):
        return CheckResult()
    tints, solid, inked = all_to_host(*masks)
    labels = cv2.connectedComponents(tints.astype(np.uint8))[1]
    areas = np.bincount(labels.ravel())
    solid_areas = np.bincount(labels.ravel(), solid.ravel())
    inked_areas = np.bincount(labels.ravel(), (inked & ~solid).ravel())
    inspectable = (solid_areas <= MAX_SOLID_FRACTION * areas) & (
        inked_areas <= MAX_SCREEN_FRACTION * (areas - solid_areas)
    )
    inspectable &= areas >= MIN_TINT_AREA_MM2 * aligned.px_per_mm**2
    violations = []
    for region in find_regions(solid & inspectable[labels], gap=width_px):
        area_mm2 = region.cell_count / aligned.px_per_mm**2
        zone = zones.NORMAL if pair.zone_map is None else int(pair.zone_map[region.window].max())
        limit_mm2 = compute_mark_limit_mm2(pair.sensitivity, zone)
        if area_mm2 > limit_mm2:
            detail = f"a tint has a solid mark of {area_mm2:.1f} mm²"
            violations.append(Violation("stray_ink", region.box, area_mm2, limit_mm2, detail))
    return CheckResult(sorted(violations, key=lambda violation: -violation.value))
