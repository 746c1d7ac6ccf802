"""Converts per-cell heat maps to classified, boxed defects.

Heat is a network output, normalised to about 0 on good material and to 1 at the trained threshold.
"""

from dataclasses import dataclass

import cv2
import numpy as np
from scipy import ndimage

from engines.decor.appearance import subtract_colour
from engines.decor.network import CELL_PX
from engines.imaging.raster import MM_PER_INCH
from engines.results import Box, Defect

MAX_DEFECTS = 100
# Hysteresis: a defect extends over the cells above this fraction of the heat threshold.
OUTLINE_FRACTION = 0.4
MERGE_KERNEL_CELLS = 5
# A nozzle's streak has gaps where the decor has none of its ink. Shorter gaps than this are closed.
NOZZLE_GAP_CELLS = 81
MIN_NOZZLE_LENGTH_PX = 64
MIN_NOZZLE_ASPECT_RATIO = 4
BACKGROUND_MARGIN_PX = 6
MIN_OUTLINE_CONTRAST_TO_NOISE = 9
MAX_NEUTRAL_CHROMA_RATIO = 0.6
MIN_VOID_LEVELS = 45
MAX_SPECK_PX = 11
MAX_FIBRE_WIDTH_PX = 3.5


@dataclass(frozen=True)
class DecorDefect(Defect):
    """`column` is a failed nozzle's column in the scan. `on_roll` is the defect's position on a web."""

    column: int | None = None
    on_roll: dict[str, float] | None = None


def convert_heat_to_score(heat: float) -> float:
    """Map heat monotonically to (0, 1). The trained threshold, a heat of 1, gives 0.5."""
    return round(0.5 + 0.5 * (heat - 1) / (1 + abs(heat - 1)), 5)


def convert_score_to_heat(score: float) -> float:
    """The inverse of `convert_heat_to_score`, clamped at 0, the heat of good material."""
    return max(0, 1 + (2 * score - 1) / (1 - abs(2 * score - 1)))


def pool_channel_peaks(peaks: np.ndarray, heat_threshold: float) -> float:
    """A scan's heat: the noisy-OR of `peaks`, one per output channel.

    Several raised channels give more heat than one, but exceed `heat_threshold` only if one of them does.
    """
    if not 0 < peaks.max() < heat_threshold:
        return float(peaks.max())
    return heat_threshold * float(1 - np.prod(1 - peaks.clip(0) / heat_threshold))


def find_defects(
    heat_maps: np.ndarray, image: np.ndarray, heat_threshold: float, dpi: float | None
) -> tuple[DecorDefect, ...]:
    """Up to MAX_DEFECTS defects above `heat_threshold`, highest first, with boxes in pixels of `image`.

    `heat_maps` is (2, cell_rows, cell_columns) float32: spots, then nozzles. `image` is the networks'
    input, (height, width, 3) uint8.
    """
    heat = heat_maps.max(0)
    if heat.max() <= heat_threshold:
        return ()
    outline_threshold = OUTLINE_FRACTION * heat_threshold
    components = _label_components(heat > outline_threshold, heat_maps[1] > outline_threshold)
    regions = ndimage.find_objects(components)
    peaks = [heat[region][components[region] == label].max() for label, region in enumerate(regions, 1)]
    defects = []
    for index in np.argsort(peaks)[::-1][:MAX_DEFECTS]:
        if peaks[index] <= heat_threshold:
            break
        region = regions[index]
        spot_heat, nozzle_heat = heat_maps[(..., *region)] * (components[region] == index + 1)
        streak_box = _compute_box(nozzle_heat > max(outline_threshold, nozzle_heat.max() / 4), region, image)
        length_px = streak_box[3] - streak_box[1]
        width_px = streak_box[2] - streak_box[0]
        is_elongated = length_px >= max(MIN_NOZZLE_LENGTH_PX, MIN_NOZZLE_ASPECT_RATIO * width_px)
        column = None
        if is_elongated and (nozzle_heat.max() > spot_heat.max() or length_px > 2 * MIN_NOZZLE_LENGTH_PX):
            kind = "nozzle"
            box, column = _locate_nozzle(image, streak_box)
        else:
            component_heat = np.maximum(spot_heat, nozzle_heat)
            outline_box = _compute_box(component_heat > 0, region, image)
            core_box = _compute_box(component_heat > component_heat.max() / 2, region, image)
            kind, box = _classify_spot(image, outline_box, core_box)
        size_mm = _measure_size_mm(box, dpi) if dpi else None
        defects.append(
            DecorDefect(box, kind, convert_heat_to_score(float(peaks[index])), size_mm, column=column)
        )
    return tuple(defects)


def _label_components(defect_mask: np.ndarray, nozzle_mask: np.ndarray) -> np.ndarray:
    """Label `defect_mask` from 1. Nearby cells share a label, as do the segments of one nozzle's streak."""
    streaks = cv2.morphologyEx(
        nozzle_mask.astype(np.uint8),
        cv2.MORPH_CLOSE,
        np.ones((NOZZLE_GAP_CELLS, 1), np.uint8),
        borderType=cv2.BORDER_CONSTANT,
        borderValue=0,
    )
    merged = cv2.dilate(defect_mask.astype(np.uint8) | streaks, np.ones((MERGE_KERNEL_CELLS,) * 2, np.uint8))
    return cv2.connectedComponents(merged)[1] * defect_mask


def _compute_box(cell_mask: np.ndarray, region: tuple[slice, slice], image: np.ndarray) -> Box:
    """The pixel box of `cell_mask`, which covers the cells `region`, clipped to `image`."""
    x, y, width, height = cv2.boundingRect(cell_mask.astype(np.uint8))
    left = region[1].start + x
    top = region[0].start + y
    edges = np.array([left, top, left + width, top + height]) * CELL_PX
    return tuple(np.minimum(edges, image.shape[1::-1] * 2).tolist())


def _measure_size_mm(box: Box, dpi: float) -> tuple[float, float]:
    left, top, right, bottom = box
    return round((right - left) * MM_PER_INCH / dpi, 2), round((bottom - top) * MM_PER_INCH / dpi, 2)


def _locate_nozzle(image: np.ndarray, box: Box) -> tuple[Box, int]:
    """Narrow `box` to pixel accuracy from its column means, and extend it along the streak.

    Also returns the strongest column.
    """
    left, top, right, bottom = box
    start = max(0, left - BACKGROUND_MARGIN_PX)
    column_means = image[top:bottom, start : right + BACKGROUND_MARGIN_PX].mean(0)
    background = ndimage.median_filter(column_means, (2 * (right - left) + 1, 1))
    contrast = np.linalg.norm(column_means - background, axis=1)[left - start : right - start]
    columns = left + np.flatnonzero(contrast >= contrast.max() / 2)
    column = left + int(contrast.argmax())
    top, bottom = _extend_streak(image, column, top, bottom)
    return (int(columns[0]), top, int(columns[-1]) + 1, bottom), column


def _extend_streak(image: np.ndarray, column: int, top: int, bottom: int) -> tuple[int, int]:
    """Extend the rows `top` to `bottom` as far as `column` keeps, on average, half its contrast in them."""
    neighbours = np.clip(
        [column - BACKGROUND_MARGIN_PX // 2, column + BACKGROUND_MARGIN_PX // 2], 0, image.shape[1] - 1
    )
    differences = image[:, column] - image[:, neighbours].mean(1)
    colour = differences[top:bottom].mean(0)
    # Clipping limits the influence of the pattern's edges.
    relative_contrast = (differences @ colour / (colour @ colour + 1e-6)).clip(-1, 2)
    cumulative = np.r_[0, np.cumsum(relative_contrast - 0.5)]
    return int(cumulative[: top + 1].argmin()), bottom + int(cumulative[bottom:].argmax())


def _classify_spot(image: np.ndarray, outline_box: Box, core_box: Box) -> tuple[str, Box]:
    """The likeliest kind, by shape and colour, and a box of pixel accuracy.

    The box lies within `core_box`, unless the contrast in `outline_box` is far above the background's noise.
    """
    for left, top, right, bottom in (outline_box, core_box):
        context = image[
            max(0, top - BACKGROUND_MARGIN_PX) : bottom + BACKGROUND_MARGIN_PX,
            max(0, left - BACKGROUND_MARGIN_PX) : right + BACKGROUND_MARGIN_PX,
        ]
        border = np.concatenate([context[0], context[-1], context[:, 0], context[:, -1]])
        background = np.median(border, 0).astype(np.float32)
        noise = np.median(np.linalg.norm(border - background, axis=1))
        difference = cv2.GaussianBlur(subtract_colour(image[top:bottom, left:right], background), (3, 3), 0.7)
        contrast = np.sqrt((difference * difference) @ np.ones(3, np.float32))
        if contrast.max() > MIN_OUTLINE_CONTRAST_TO_NOISE * noise:
            break
    mask = contrast >= contrast.max() / 3
    x, y, width, height = cv2.boundingRect(mask.astype(np.uint8))
    length_px = max(width, height)
    colour = np.array(cv2.mean(difference, mask.view(np.uint8))[:3])
    is_neutral = np.ptp(colour) < abs(colour.mean()) * MAX_NEUTRAL_CHROMA_RATIO
    if colour.mean() > 0:
        kind = "void" if colour.mean() > MIN_VOID_LEVELS else "water"
    elif length_px <= MAX_SPECK_PX and min(width, height) * 2 > length_px:
        kind = "dust" if is_neutral else "small_drip"
    elif mask.sum() < MAX_FIBRE_WIDTH_PX * length_px:
        kind = "fibre"
    else:
        kind = "excess_ink" if is_neutral else "stray_ink"
    return kind, (left + x, top + y, left + x + width, top + y + height)
