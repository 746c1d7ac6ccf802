"""Whether a cropped scan shows all of the page's print. Blank margin and printer's marks may be missing."""

from functools import reduce

import cv2
import numpy as np

from engines.imaging import ops
from engines.preprocessing.reference import PreparedReference
from engines.registration.pyramid import convert_to_grey
from engines.results import Reason, SheetRejectedError
from engines.runtime.device_array import Array, all_to_host, to_host
from engines.runtime.kernel import kernel
from engines.settings import Sensitivity

MIN_PRINT_LEVELS = 12
MIN_PAPER_LEVEL = 200
# Skew and trimming may crop these bands from a good sheet: the first of timing marks and frames, the second
# of print that runs off the page. Text and barcodes must be in the scan even there.
EDGE_BAND_MM = 4.0
BLEED_BAND_MM = 7.0
# Without a trim box, a short hairline near the page's edge is taken for a crop or fold mark.
MARK_MARGIN_MM = 15.0
MAX_MARK_WIDTH_MM = 0.6
MIN_MARK_LENGTH_MM = 3.0
# Registration is not exact at the scan's edge.
EDGE_TOLERANCE_MM = 0.5
MIN_STROKE_LEVELS = 60
MAX_STROKE_WIDTH_MM = 1.0
# Connected components that are rarer in their style, or nearer to the page's edge, are parts of an image.
MIN_TEXT_GAP_MM = 1.5
MIN_TEXT_COMPONENT_COUNT = 12


@kernel
def mask_strokes(rendered: Array, px_per_mm: float) -> Array:
    """Return (height, width) uint8: 255 on and near the dark or light strokes of the page `rendered`."""
    image = convert_to_grey(rendered)
    side_px = round(MAX_STROKE_WIDTH_MM * px_per_mm) | 1
    window = side_px, side_px
    closed = ops.erode(ops.dilate(image, window), window)
    opened = ops.dilate(ops.erode(image, window), window)
    return (ops.dilate(closed - opened, window) >= MIN_STROKE_LEVELS) * np.uint8(255)


def find_strokes(page: PreparedReference, px_per_mm: float) -> np.ndarray:
    """Return 255 on and near the page's dark or light strokes: type, rules and bars, but not blocks."""
    return to_host(mask_strokes(page.rendered, px_per_mm))


@kernel
def find_uncovered_print(rendered: Array, covered: Array, tolerance_px: int) -> tuple[Array, Array, Array]:
    """Return (height, width) bool masks of the print and of the unscanned area, and whether they overlap."""
    darkest = reduce(np.minimum, ops.split_channels(rendered))
    printed = darkest <= np.maximum(darkest.max(), MIN_PAPER_LEVEL) - MIN_PRINT_LEVELS
    uncovered = ops.dilate(covered, (2 * tolerance_px + 1, 2 * tolerance_px + 1)) == 0
    return printed, uncovered, (printed & uncovered).any()


def find_graphics(printed: np.ndarray, px_per_mm: float, has_marks: bool) -> np.ndarray:
    """Return True on the print, other than bleed and the edge band, of the trimmed page `printed` (uint8).

    If it `has_marks`, short hairlines that point at a nearby edge are left out too.
    """
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(printed)
    corners_mm = statistics[:, :2] / px_per_mm
    sizes_mm = statistics[:, 2:4] / px_per_mm
    gaps_mm = np.minimum(corners_mm, np.array(printed.shape[::-1]) / px_per_mm - corners_mm - sizes_mm)
    extents_mm = np.take_along_axis(gaps_mm + sizes_mm, sizes_mm.argmax(1)[:, None], 1)[:, 0]
    hairlines = (sizes_mm.min(1) <= MAX_MARK_WIDTH_MM) & (sizes_mm.max(1) >= MIN_MARK_LENGTH_MM)
    bands_mm = np.where(gaps_mm.min(1) < EDGE_TOLERANCE_MM, BLEED_BAND_MM, EDGE_BAND_MM)
    bands_mm[has_marks & hairlines & (extents_mm <= MARK_MARGIN_MM)] = np.inf
    bands_mm[0] = np.inf
    down_mm, across_mm = (
        np.minimum(np.arange(length), np.arange(length)[::-1]) / px_per_mm for length in printed.shape
    )
    return np.minimum(down_mm[:, None], across_mm) >= bands_mm[labels]


def find_essential_print(page: PreparedReference, printed: np.ndarray, px_per_mm: float) -> np.ndarray:
    """Return True on the print that a scan must show. `printed` is (height, width) uint8, 0 on bare paper."""
    size = np.array(page.rendered_size)
    trim_box = (
        (np.array(page.trim_box or (0, 0, *page.size)) * page.scale_factor)
        .round()
        .astype(int)
        .clip(0, np.tile(size, 2))
    )
    trimmed = np.s_[trim_box[1] : trim_box[3], trim_box[0] : trim_box[2]]
    essential = np.zeros(printed.shape, bool)
    if printed[trimmed].size:
        essential[trimmed] = find_graphics(printed[trimmed], px_per_mm, has_marks=page.trim_box is None)
    left, top, right, bottom = trim_box + round(MARK_MARGIN_MM * px_per_mm) * np.array([1, 1, -1, -1])
    if page.features:
        boxes = [np.r_[code.corners.min(0), code.corners.max(0)] for code in page.features.barcodes]
        if tiles := page.features.glyph_tiles:
            common = np.bincount(tiles.styles, ~tiles.guards)[tiles.styles] >= MIN_TEXT_COMPONENT_COUNT
            gaps_px = np.hstack([tiles.glyphs.boxes[:, :2], page.size - tiles.glyphs.boxes[:, 2:]]).min(1)
            is_text = common & (gaps_px * page.scale_factor >= MIN_TEXT_GAP_MM * px_per_mm)
            boxes += list(tiles.glyphs.boxes[~tiles.guards & (is_text | (tiles.glyphs.offsets >= 0))])
        scaled = (
            (np.reshape(boxes, (-1, 4)) * page.scale_factor)
            .astype(int)
            .clip(np.tile(trim_box[:2], 2), np.tile(trim_box[2:], 2))
        )
        in_band = ((scaled[:, :2] < (left, top)) | (scaled[:, 2:] > (right, bottom))).any(1)
        for box in scaled[in_band]:
            essential[box[1] : box[3], box[0] : box[2]] = True
    return essential


def require_coverage(
    page: PreparedReference, covered: Array, sensitivity: Sensitivity, px_per_mm: float
) -> None:
    """Raise `SheetRejectedError` if print lies outside `covered`, which is 255 on the scanned area."""
    *masks, lacks_print = find_uncovered_print(page.rendered, covered, round(EDGE_TOLERANCE_MM * px_per_mm))
    if not to_host(lacks_print):
        return
    printed, uncovered = all_to_host(*masks)
    rows, columns = np.nonzero(uncovered & find_essential_print(page, printed.view(np.uint8), px_per_mm))
    area_mm2 = len(rows) / px_per_mm**2
    if area_mm2 > sensitivity.smallest_defect_mm2:
        raise SheetRejectedError(
            Reason.INCOMPLETE,
            f"the scan lacks {area_mm2:.1f} mm² of print, starting {columns[0] / px_per_mm:.0f} mm from "
            f"the left and {rows[0] / px_per_mm:.0f} mm from the top: scan the whole sheet",
        )
