"""Masks of the paper in the page's frame. Filling a polygon costs about as much as clearing the mask.

`contour` is the paper's border in the scan, as an (n, 2) polygon of (x, y).
"""

import cv2
import numpy as np

from engines.imaging.warp import Size, Warp

CONTOUR_TOLERANCE_PX = 0.4


def simplify_polygon(points: np.ndarray) -> np.ndarray:
    return cv2.approxPolyDP(points.astype(np.float32), CONTOUR_TOLERANCE_PX, True).round().astype(np.int32)


def build_paper_mask(warp: Warp, contour: np.ndarray, inset_px: int) -> np.ndarray:
    """Return a uint8 page mask: 255 at least `inset_px` inside `contour`."""
    points = simplify_polygon(warp.map_to_page(contour))
    mask = cv2.fillPoly(np.zeros(warp.page_size[::-1], np.uint8), [points], 255)
    return cv2.polylines(mask, [points], True, 0, 2 * inset_px)


def build_interior_mask(warp: Warp, contour: np.ndarray, border_mm: float, px_per_mm: float) -> np.ndarray:
    """Return a uint8 page mask: 255 at least `border_mm` inside both the page and `contour`."""
    border_px = max(1, round(border_mm * px_per_mm))
    mask = build_paper_mask(warp, contour, border_px)
    # The page's border is excluded too, because a slightly offset image leaves a sliver of bare paper.
    mask[:border_px] = mask[-border_px:] = mask[:, :border_px] = mask[:, -border_px:] = 0
    return mask


def build_sample_mask(warp: Warp, contour: np.ndarray, size: Size, inset_px: float) -> np.ndarray:
    """Return a uint8 mask of `size` that spans the page: 1 about `inset_px` page pixels inside `contour`.

    Its pixels need not be square. The page's border is excluded too.
    """
    scale = np.divide(size, warp.page_size)
    points = warp.map_to_page(contour)
    x, y = points.T
    centre = np.array([x.max() + x.min(), y.max() + y.min()]) / 2
    half_extent = np.array([x.max(), y.max()]) - centre
    # `cv2.fillPoly` includes the pixels that the polygon's edges cross.
    inset = inset_px + 0.5 / scale
    shrink_factor = (1 - inset / np.maximum(half_extent, inset)).clip(0)
    to_mask = np.column_stack(
        [np.diag(scale * shrink_factor), (centre * (1 - shrink_factor) + 0.5) * scale - 0.5]
    )
    polygon = simplify_polygon(cv2.transform(points[None], to_mask)[0])
    mask = cv2.fillPoly(np.zeros(size[::-1], np.uint8), [polygon], 1)
    border_x, border_y = np.ceil(inset_px * scale).astype(int)
    mask[:border_y] = mask[-border_y:] = mask[:, :border_x] = mask[:, -border_x:] = 0
    return mask
