"""The content check: each region's structure is present in the scan, and nothing else is."""

from typing import get_args

import cv2
import numpy as np
from scipy import ndimage

from engines.checks.base import CheckInput, CheckResult, Violation, find_regions
from engines.checks.cell_pooling import find_cell_maxima, find_cell_minima
from engines.checks.content_cells import (
    Comparison,
    Sampling,
    StrokeWeight,
    compare_cells,
    compare_with_shifts,
)
from engines.checks.substituted_fonts import list_symbol_boxes
from engines.imaging.layout_map import get_window
from engines.imaging.order_statistics import compute_quantile
from engines.registration.pyramid import convert_to_grey
from engines.runtime.device_array import Array, all_to_host, to_host
from engines.runtime.kernel import kernel

# Unlike lines and type, screens and hatching keep less than this fraction of their energy under further
# blur. Ink spread and the optics may erase them.
MIN_RESOLVED_ENERGY = 0.1
# Root mean square levels, after the band-pass.
MIN_STRUCTURE_LEVELS = 5.0
MIN_LINE_LEVELS = 3.0
MIN_EXTRA_LEVELS = 9.0
MIN_HATCHING_LEVELS = 1.0
MIN_CORRELATION = 0.6
# As fractions of the reference's contrast, after the sheet's own gain.
MIN_LOCAL_CONTRAST = 0.2
MAX_LOCAL_CONTRAST = 2.5
# A line has moved, and is not missing, if a nearby cell has this fraction of its energy unexplained.
MIN_MOVED_ENERGY = 0.3
# The artwork levels that a bilevel scanner reproduces as white and as black.
MIN_WHITE_LEVEL = 240
MAX_BLACK_LEVEL = 75
# The physical range of the sheet's gain: beyond it, the scanner is out of focus or the print is wrong.
GAIN_RANGE = (0.25, 6.0)
MIN_GAIN_CELL_COUNT = 40
# Smaller regions are left to the detector and the text check.
MAX_AREAS_MM2 = {"wrong_content": 25.0, "missing_content": 12.0, "extra_content": 40.0}
DETAILS = {
    "wrong_content": "differs from the page",
    "missing_content": "is missing",
    "extra_content": "is not on the page",
}


@kernel
def find_bilevel_cells(rendered: Array, cell_px: int) -> Array:
    """Return True on the cells that a bilevel scanner reproduces: bare paper, or black beside white."""
    artwork = convert_to_grey(rendered)
    lightest = find_cell_maxima(artwork, cell_px, cell_px)
    darkest = find_cell_minima(artwork, cell_px, cell_px)
    return (lightest >= MIN_WHITE_LEVEL) & ((darkest <= MAX_BLACK_LEVEL) | (darkest >= MIN_WHITE_LEVEL))


class ContentCells:
    """A sheet's cell statistics. Each mask of cells is (rows, columns) bool."""

    def __init__(self, pair: CheckInput):
        aligned = pair.aligned
        self._sampling = Sampling.from_resolution(aligned.px_per_mm)
        self.cell_px = self._sampling.cell_px * self._sampling.reduction
        self._planes, comparison, *scan_energies = compare_cells(
            pair.reference, pair.scan, aligned.valid_mask, self._sampling
        )
        *arrays, self._scan_energy, self._window_scan_energy = all_to_host(*comparison, *scan_energies)
        self.comparison = Comparison(*arrays)
        self._factors = pair.get_cell_limit_factors(self.cell_px, self._scan_energy.shape).astype(np.float32)
        if aligned.bilevel_grey_mask is not None:
            self._factors[~to_host(find_bilevel_cells(aligned.page.rendered, self.cell_px))] = np.inf
        for box in list_symbol_boxes(pair.features.substituted_glyphs):
            self._factors[get_window(box * aligned.page.scale_factor / self.cell_px)] = np.inf

    def find_mismatches(self, comparison: Comparison, gain: float) -> np.ndarray:
        """Return two masks: the cells whose structure is missing, and those where it differs."""
        energy, products, window_energy, window_products = comparison
        # A gain above 1 is measured mostly on type, and a thin line may have only part of it.
        missing = products < MIN_LOCAL_CONTRAST * min(gain, gain**0.5) / self._factors * energy
        missing &= self.comparison.energy > MIN_LINE_LEVELS**2
        if missing.any():
            # A line that has only moved, as where registration strays on a bare page, shows in a nearby cell.
            unexplained = cv2.dilate(self._scan_energy - 2 * max(gain, 1) * np.maximum(products, 0), None)
            missing &= unexplained < MIN_MOVED_ENERGY * energy
        wrong = window_products < MIN_CORRELATION / self._factors * np.sqrt(
            window_energy * self._window_scan_energy
        )
        wrong &= np.minimum(energy, window_energy) > MIN_STRUCTURE_LEVELS**2
        return np.stack([missing, wrong]) & np.isfinite(self._factors)

    def find_extra_cells(self, gain: float) -> np.ndarray:
        allowed_energy = (MAX_LOCAL_CONTRAST * max(gain, 1)) ** 2 * cv2.dilate(self.comparison.energy, None)
        extra = self._scan_energy > allowed_energy + (MIN_EXTRA_LEVELS * self._factors) ** 2
        if not extra.any():
            return extra
        # A fold is a thin line, and no defect. Other thin marks are left to the detector.
        extra = ndimage.binary_opening(ndimage.binary_closing(extra, np.ones((2, 2))), np.ones((3, 3)))
        if not extra.any():
            return extra
        # Hatching that the optics barely resolve may alias to any contrast.
        comparison, resolved = self.compare_tolerantly()
        return extra & (resolved | (comparison.energy < MIN_HATCHING_LEVELS**2))

    def compare_tolerantly(self, weight: StrokeWeight = "normal") -> tuple[Comparison, np.ndarray]:
        """Return the comparison at the best 1 px shift, and a mask of the cells that the optics resolve."""
        comparison, blurred_energy = compare_with_shifts(self._planes, self._sampling, weight)
        *arrays, blurred_energy = all_to_host(*comparison, blurred_energy)
        comparison = Comparison(*arrays)
        return comparison, blurred_energy > MIN_RESOLVED_ENERGY * comparison.energy


def fit_gain(energy: np.ndarray, products: np.ndarray) -> float | None:
    """Return the scan's contrast over the reference's, or None if the page has too little structure."""
    structured = energy > MIN_STRUCTURE_LEVELS**2
    if np.count_nonzero(structured) < MIN_GAIN_CELL_COUNT:
        return None
    # The upper quartile, so that it is still that of the good print when most of the sheet is wrong.
    return float(compute_quantile(products[structured] / energy[structured], 0.75))


def measure_regions(kind: str, mask: np.ndarray, pair: CheckInput, cell_px: int) -> list[Violation]:
    """Return each region of the cells in `mask`, whether or not its area is over the limit."""
    limit_mm2 = max(MAX_AREAS_MM2[kind], pair.sensitivity.smallest_defect_mm2)
    findings = []
    for region in find_regions(mask, gap=1):
        area_mm2 = region.cell_count * (cell_px / pair.aligned.px_per_mm) ** 2
        detail = f"{area_mm2:.0f} mm² of print {DETAILS[kind]}"
        findings.append(Violation(kind, region.box * cell_px, area_mm2, limit_mm2, detail))
    return findings


def measure_mismatches(cells: ContentCells, pair: CheckInput, gain: float) -> list[Violation]:
    """Return the regions of missing and of wrong content.

    While one is over its limit, they are narrowed to the cells that remain under a more tolerant comparison.
    """

    def measure_masks(masks: np.ndarray) -> list[Violation]:
        return [
            finding
            for kind, mask in zip(("missing_content", "wrong_content"), masks, strict=True)
            for finding in measure_regions(kind, mask, pair, cells.cell_px)
        ]

    mismatches = cells.find_mismatches(cells.comparison, gain)
    findings = measure_masks(mismatches)
    for weight in get_args(StrokeWeight):
        if any(finding.value > finding.limit for finding in findings):
            comparison, resolved = cells.compare_tolerantly(weight)
            remaining = cells.find_mismatches(comparison, gain)
            if weight == "thinned":
                # Thinning explains only a lack of contrast.
                mismatches[0] &= remaining[0]
            else:
                mismatches &= resolved & remaining
            findings = measure_masks(mismatches)
    return findings


def check_content(pair: CheckInput) -> CheckResult:
    cells = ContentCells(pair)
    energy, products, *_ = cells.comparison
    fitted_gain = fit_gain(energy, products)
    if fitted_gain is not None and fitted_gain < GAIN_RANGE[0]:
        fitted_gain = fit_gain(energy * cells.compare_tolerantly()[1], products)
    gain = 1.0 if fitted_gain is None else min(max(fitted_gain, GAIN_RANGE[0]), GAIN_RANGE[1])
    findings = measure_mismatches(cells, pair, gain)
    findings += measure_regions("extra_content", cells.find_extra_cells(gain), pair, cells.cell_px)
    measures = {"mismatch_mm2": max((finding.value for finding in findings), default=0.0)}
    violations = [finding for finding in findings if finding.value > finding.limit]
    violations.sort(key=lambda violation: -violation.value)
    if fitted_gain is not None:
        measures["contrast_percent"] = 100 * fitted_gain
        if fitted_gain != gain:
            detail = (
                f"detail has {100 * fitted_gain:.0f}% of the page's contrast: check the focus and the inks"
            )
            box = np.array([0, 0, *pair.aligned.page.rendered_size])
            violations.append(Violation("contrast", box, 100 * fitted_gain, 100 * gain, detail))
    return CheckResult(violations, measures)
