"""The colour check: each region's ΔE2000 from the colour table or, without one, its change of hue."""

from dataclasses import replace

import numpy as np

from calibration.ciede2000 import compute_delta_e_2000
from calibration.variation import Variation
from engines.checks.base import CheckInput, CheckResult, Violation, find_regions
from engines.checks.colour_cells import CELL_MM, ColourCells, measure_cells
from engines.checks.colour_patches import check_patches, exclude_patches, locate_patches
from engines.checks.colour_regions import (
    FLARE_LIGHT,
    STABLE_REGION_CELLS,
    ColourRegions,
    convert_to_flared_lab,
    get_cell_items,
    group_regions,
)
from engines.checks.hue import measure_hue_shifts
from engines.checks.sheet_colour import (
    clip_lamp_gain,
    find_faded_items,
    find_sheet_fault,
    measure_sheet_colour,
)
from engines.checks.tone import find_tone_fault

DEFAULT_MAX_DELTA_E2000 = 4.5
# On type and in detailed images, ink spread changes the amount of ink, so only its colour is compared.
INK_AMOUNT_RANGE = (0.4, 5.0)
DETAIL_LIMIT_FACTOR = 2.5
# Failed regions that are at most this far apart are reported as one violation.
MAX_GAP_CELLS = 4


def measure_delta_e2000(regions: ColourRegions, lamp_gain: float) -> np.ndarray:
    """Return each region's ΔE2000 from its expected colour, as (region_count,)."""
    scan = regions.scan / lamp_gain
    # Ink multiplies the ground's light, so more of it moves along a line in density.
    ground, expected, scanned = (
        np.log(light + FLARE_LIGHT) for light in (regions.lightest, regions.expected, scan)
    )
    ink = expected - ground
    amounts = ((scanned - ground) * ink).sum(1) / ((ink * ink).sum(1) + 1e-6)
    amounts = np.where(regions.uniform, 1, amounts.clip(*INK_AMOUNT_RANGE))
    adjusted = (np.exp(ground + amounts[:, None] * ink) - FLARE_LIGHT).clip(0)
    return compute_delta_e_2000(convert_to_flared_lab(adjusted), convert_to_flared_lab(scan))


def list_violations(
    pair: CheckInput,
    cells: ColourCells,
    regions: ColourRegions,
    values: np.ndarray,
    limits: np.ndarray,
    template: str,
) -> list[Violation]:
    """Return a violation for each group of adjacent regions over their limits, on one layout item."""
    failed_indices = np.flatnonzero(values > limits)
    if not len(failed_indices):
        return []
    labels = regions.build_label_map(failed_indices)
    item_indices = get_cell_items(pair, cells)
    violations = []
    for group in find_regions(labels >= 0, MAX_GAP_CELLS):
        points = np.argwhere(group.mask)[:, ::-1] + group.box[:2]
        items = np.zeros(len(points), int) if item_indices is None else item_indices[group.window][group.mask]
        for item in np.unique(items).tolist():
            item_points = points[items == item]
            members = labels[item_points[:, 1], item_points[:, 0]]
            worst = members[(values[members] / limits[members]).argmax()]
            box = np.r_[item_points.min(0), item_points.max(0) + 1] * cells.cell_px
            detail = template.format(area_mm2=len(members) * CELL_MM**2, value=values[worst])
            violations.append(
                Violation("wrong_colour", box, values[worst], limits[worst], detail, item_index=item)
            )
    return sorted(violations, key=lambda violation: -violation.value / violation.limit)


def get_max_delta_e2000(pair: CheckInput) -> float:
    variation_factor = max(1.0, pair.variation.max_delta_e / Variation.max_delta_e)
    return pair.sensitivity.max_delta_e2000 or DEFAULT_MAX_DELTA_E2000 * variation_factor


def measure_general_cells(pair: CheckInput, patch_boxes: np.ndarray) -> ColourCells:
    cells = measure_cells(pair.aligned)
    return replace(cells, valid_mask=exclude_patches(cells.valid_mask, patch_boxes, cells.cell_px))


def check_colour(pair: CheckInput) -> CheckResult:
    patch_boxes = locate_patches(pair)
    check_regions = check_calibrated_colour if pair.aligned.page.calibrated else check_uncalibrated_colour
    result = check_regions(pair, patch_boxes)
    patches = check_patches(pair, patch_boxes, clip_lamp_gain(result.measures.get("lamp_percent", 100) / 100))
    return replace(result, violations=patches.violations + result.violations, patches=patches.patches)


def check_calibrated_colour(pair: CheckInput, patch_boxes: np.ndarray) -> CheckResult:
    cells = measure_general_cells(pair, patch_boxes)
    measures = measure_sheet_colour(cells, pair.variation)
    lamp_gain = clip_lamp_gain(measures.get("lamp_percent", 100) / 100)
    violations, region_measures = check_region_colours(pair, cells, lamp_gain)
    size = pair.aligned.page.rendered_size
    if not pair.layout_map:
        violations = violations or find_sheet_fault(measures, pair.variation, size)
        return CheckResult(violations, measures | region_measures)
    sheet_measures = measures
    if violations and (item_indices := get_cell_items(pair, cells)) is not None:
        # The other items need their own verdict, which a rejected item's colour must not decide.
        is_rejected = np.isin(item_indices, np.array([violation.item_index for violation in violations]))
        other_cells = replace(cells, valid_mask=cells.valid_mask & ~is_rejected)
        sheet_measures = measure_sheet_colour(other_cells, pair.variation)
    # One missing item lowers the whole sheet's ink, and one faded lane barely does.
    sheet_measures = {name: value for name, value in sheet_measures.items() if name != "ink_percent"}
    violations += find_sheet_fault(sheet_measures, pair.variation, size)
    violations += find_faded_items(cells, lamp_gain, pair.variation, pair.layout_map)
    return CheckResult(violations, measures | region_measures)


def check_region_colours(
    pair: CheckInput, cells: ColourCells, lamp_gain: float
) -> tuple[list[Violation], dict[str, float]]:
    """Return the violations and the measures."""
    regions = group_regions(pair, cells)
    if regions is None:
        return [], {}
    measures = {}
    values = measure_delta_e2000(regions, lamp_gain)
    limits = (
        get_max_delta_e2000(pair) * regions.limit_factors * np.where(regions.uniform, 1, DETAIL_LIMIT_FACTOR)
    )
    if (stable := regions.uniform & (regions.counts >= STABLE_REGION_CELLS)).any():
        measures["colour_delta_e2000"] = float(values[stable].max())
    measures["region_colour_limit_percent"] = 100 * float((values / limits * regions.uniform).max())
    template = "{area_mm2:.0f} mm² is ΔE2000 {value:.1f} from the calibration: check the inks and the paper"
    return list_violations(pair, cells, regions, values, limits, template), measures


def check_uncalibrated_colour(pair: CheckInput, patch_boxes: np.ndarray) -> CheckResult:
    aligned = pair.aligned
    if (
        (tone_faults := find_tone_fault(aligned))
        or aligned.scan.shape[2] != 3
        or aligned.page.rendered.shape[2] != 3
    ):
        return CheckResult(tone_faults)
    cells = measure_general_cells(pair, patch_boxes)
    regions = group_regions(pair, cells)
    if regions is None:
        return CheckResult()
    hue_shifts, limits = measure_hue_shifts(regions, cells)
    template = (
        "{area_mm2:.0f} mm² has a hue {value:.0f}° from the page's: check the inks, or calibrate colour"
    )
    violations = list_violations(pair, cells, regions, hue_shifts, limits, template)
    return CheckResult(violations, {"hue_limit_percent": 100 * float((hue_shifts / limits).max())})
