"""Locating the regions of a page that may hold a barcode, since zxing-cpp takes 20 ms per megapixel."""

import cv2
import numpy as np

from engines.checks.cell_pooling import find_cell_maxima, find_cell_minima
from engines.imaging import ops
from engines.imaging.components import measure_components
from engines.runtime.device_array import Array, all_to_host
from engines.runtime.kernel import kernel

CELL_MM = 1.0
WINDOW_CELLS = 3
# Searching areas of text is slow, so they are searched only if as dense as a code, as in a barcode font.
COVERAGE_RANGE = (0.28, 0.72)
MIN_CONTRAST_LEVELS = 50
TEXT_MARGIN_CELLS = 2
SEARCH_MARGIN_CELLS = 6


@kernel
def classify_cells(grey: Array, cell_px: int) -> tuple[Array, Array]:
    """Return two boolean cell maps: the cell's window has contrast, and it also has a code's coverage."""
    row_count, column_count = (side // cell_px for side in grey.shape)
    cropped = grey[: row_count * cell_px, : column_count * cell_px]
    lightest, darkest = (
        find_extrema(cropped, cell_px, WINDOW_CELLS * cell_px).astype(np.float32)
        for find_extrema in (find_cell_maxima, find_cell_minima)
    )
    means = ops.blur_box(ops.resize(cropped, (column_count, row_count), cv2.INTER_AREA), (WINDOW_CELLS,) * 2)
    contrasted = lightest - darkest > MIN_CONTRAST_LEVELS
    coverage = (lightest - means) / (lightest - darkest + 1)
    return contrasted, contrasted & (coverage > COVERAGE_RANGE[0]) & (coverage < COVERAGE_RANGE[1])


def dilate_cells(mask: np.ndarray, radius: int) -> np.ndarray:
    return ops.dilate(mask.view(np.uint8), (2 * radius + 1,) * 2).view(bool)


def find_search_regions(grey: Array, px_per_mm: float, glyph_boxes: np.ndarray) -> np.ndarray:
    """Return the (n, 4) boxes of the regions that may hold a code. All boxes are in `grey`'s pixels."""
    size = grey.shape[::-1]
    cell_px = max(1, round(CELL_MM * px_per_mm))
    contrasted, dense = all_to_host(*classify_cells(grey, cell_px))
    glyph_cells = (glyph_boxes / cell_px).astype(int).clip(0, np.subtract(dense.shape[::-1] * 2, 1))
    text = np.zeros(dense.shape, bool)
    text[glyph_cells[:, [1, 1, 3, 3]], glyph_cells[:, [0, 2, 0, 2]]] = True
    opened = dilate_cells(~dilate_cells(~dense, 1), 1)
    cores = opened | (contrasted & ~dilate_cells(text, TEXT_MARGIN_CELLS))
    boxes = measure_components(dilate_cells(cores, SEARCH_MARGIN_CELLS).view(np.uint8))[0]
    if (boxes[:, 2:] - boxes[:, :2]).prod(1).sum() > dense.size:
        return np.array([[0, 0, *size]])
    return boxes * cell_px
