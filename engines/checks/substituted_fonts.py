"""Hides from the detector the differences between a font and the substitute that the page was rendered with.

Ink that is absent, or far from any glyph, or denser than type, stays visible to it.
"""

import re
from typing import TYPE_CHECKING, NamedTuple

import cv2
import numpy as np

from engines.checks.glyph_boxes import MIN_EM_SCAN_PX
from engines.imaging.raster import TextLayer
from engines.registration.pyramid import convert_to_grey
from engines.runtime.device_array import Array, all_to_host

if TYPE_CHECKING:
    from engines.registration.aligner import AlignedScan

# How far a printed outline may lie from the substitute's, for a standard font and for any other.
STANDARD_TOLERANCE_EM = 0.1
UNKNOWN_TOLERANCE_EM = 0.15
# These four are multiples of the tolerance: the radii of a glyph's surroundings and of the windows that
# the mean and the contrast are measured in, and the side of the smallest fault.
MARGIN_RATIO = 2
MEAN_RADIUS_RATIO = 2
CONTRAST_RADIUS_RATIO = 4
MIN_FAULT_RATIO = 1
# The limits on a pixel's difference and on the local mean's, as fractions of the local contrast. The second
# covers a change of weight, but not a blot or a smudge.
MAX_STROKE_FRACTION = 0.5
MAX_MEAN_FRACTION = 0.25
MIN_DIFFERENCE_LEVELS = 40
# The clones of a standard font give these other sizes and positions, so their outlines count as unknown.
UNKNOWN_SYMBOLS = re.compile(r"[#$%&()*@]")


class SubstitutedGlyphs(NamedTuple):
    """A row for each glyph whose font is not embedded, in page pixels."""

    boxes: np.ndarray
    em_px: np.ndarray
    # True for Helvetica, Times, Courier and their clones, except on `UNKNOWN_SYMBOLS`.
    is_standard: np.ndarray
    # True on `UNKNOWN_SYMBOLS`.
    is_symbol: np.ndarray


def match_characters(text: str, offsets: np.ndarray, pattern: re.Pattern[str]) -> np.ndarray:
    """Return whether a match of `pattern` in `text` starts at each of `offsets`."""
    return np.isin(offsets, [match.start() for match in pattern.finditer(text)])


def select_substituted_glyphs(layer: TextLayer | None) -> SubstitutedGlyphs | None:
    if layer is None or not layer.substituted.any():
        return None
    is_symbol = match_characters(layer.text, layer.offsets, UNKNOWN_SYMBOLS)
    columns = layer.boxes, layer.em_px, layer.known_outlines & ~is_symbol, is_symbol
    return SubstitutedGlyphs(*(values[layer.substituted] for values in columns))


def list_symbol_boxes(glyphs: SubstitutedGlyphs | None) -> np.ndarray:
    """Return the (n, 4) boxes, in page pixels, within which `UNKNOWN_SYMBOLS` may be printed."""
    if glyphs is None:
        return np.empty((0, 4))
    margins_px = np.outer(UNKNOWN_TOLERANCE_EM * glyphs.em_px, (-1, -1, 1, 1))
    return np.asarray((glyphs.boxes + margins_px)[glyphs.is_symbol])


def create_window(radius_px: float) -> np.ndarray:
    return np.ones((2 * round(radius_px) + 1,) * 2, np.uint8)


def measure_excess(first: np.ndarray, second: np.ndarray, window: np.ndarray) -> np.ndarray:
    """Return by how many levels each pixel of `first` is outside the range of `second` in its `window`."""
    return cv2.subtract(first, cv2.dilate(second, window)) | cv2.subtract(cv2.erode(second, window), first)


def find_unexplained_pixels(reference: np.ndarray, scan: np.ndarray, tolerance_px: int) -> np.ndarray:
    """Return a uint8 mask of the differences between two grey images that other outlines don't explain."""
    window, mean_window, contrast_window = (
        create_window(ratio * tolerance_px) for ratio in (1, MEAN_RADIUS_RATIO, CONTRAST_RADIUS_RATIO)
    )
    contrast = np.maximum(
        *(cv2.morphologyEx(image, cv2.MORPH_GRADIENT, contrast_window) for image in (reference, scan))
    )
    stroke_limits, mean_limits = (
        np.maximum(cv2.convertScaleAbs(contrast, alpha=fraction), MIN_DIFFERENCE_LEVELS)
        for fraction in (MAX_STROKE_FRACTION, MAX_MEAN_FRACTION)
    )
    stroke_excess = np.maximum(
        measure_excess(reference, scan, window), measure_excess(scan, reference, window)
    )
    mean_excess = cv2.absdiff(*(cv2.blur(image, mean_window.shape) for image in (scan, reference)))
    mask = ((stroke_excess > stroke_limits) | (mean_excess > mean_limits)).astype(np.uint8)
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(mask)
    is_fault = statistics[:, cv2.CC_STAT_AREA] >= (MIN_FAULT_RATIO * tolerance_px) ** 2
    return mask & is_fault[labels]


def find_substituted_shapes(aligned: "AlignedScan", matched_levels: tuple[Array, Array]) -> np.ndarray | None:
    """Return a (height, width) bool mask of the substituted glyphs that differ only in their outlines.

    `matched_levels` is the reference and the scan, in the same levels.
    """
    features = aligned.page.features
    if (glyphs := features.substituted_glyphs if features else None) is None:
        return None
    scale_factor = aligned.page.scale_factor
    tolerances_px = (
        np.where(glyphs.is_standard, STANDARD_TOLERANCE_EM, UNKNOWN_TOLERANCE_EM)
        * glyphs.em_px
        * scale_factor
    )
    # Only the detector can verify type that is too small for the text check.
    em_scan_px = glyphs.em_px * scale_factor * aligned.scan_px_per_mm / aligned.px_per_mm
    is_selected = ~glyphs.is_standard | (em_scan_px >= MIN_EM_SCAN_PX)
    if not is_selected.any():
        return None
    images = all_to_host(*matched_levels)
    size = aligned.page.rendered_size
    tolerances_px = np.ceil(tolerances_px).clip(1, min(size))
    excluded = np.zeros(size[::-1], bool)
    for tolerance_px in np.unique(tolerances_px[is_selected]).astype(int).tolist():
        margin_px = MARGIN_RATIO * tolerance_px
        boxes = glyphs.boxes[is_selected & (tolerances_px == tolerance_px)] * scale_factor
        boxes = (boxes + margin_px * np.array([-1, -1, 1, 1])).round().clip(0, np.tile(size, 2)).astype(int)
        origin, end = boxes[:, :2].min(0), boxes[:, 2:].max(0)
        if (end <= origin).any():
            continue
        crop = np.s_[origin[1] : end[1], origin[0] : end[0]]
        is_near_glyph = np.zeros((end - origin)[::-1], bool)
        for left, top, right, bottom in (boxes - np.tile(origin, 2)).tolist():
            is_near_glyph[top:bottom, left:right] = True
        reference, scan = (convert_to_grey(image[crop]) for image in images)
        faults = find_unexplained_pixels(reference, scan, tolerance_px)
        excluded[crop] |= is_near_glyph & (cv2.dilate(faults, create_window(margin_px)) == 0)
    return excluded
