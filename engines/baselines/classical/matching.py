"""Registration by template matching: the whole page first, then each block of it, from coarse to fine."""

from collections.abc import Sequence
from itertools import product

import cv2
import numpy as np

from engines.imaging.warp import Warp
from engines.registration.aligner import Aligner
from engines.registration.coarse_search import find_best_shifts, search_pose, transform_warp
from engines.registration.displacement_field import (
    compute_cell_means,
    compute_gradients,
    compute_product_means,
    fit_field,
    saturate_structure,
)
from engines.registration.optical_flow import warp_without_background
from engines.registration.paper_mask import build_sample_mask
from engines.registration.pyramid import Pyramid, PyramidLevel
from engines.registration.refinement import Registration
from engines.registration.validation import MIN_SIMILARITY
from engines.runtime.device_array import all_to_host

# Each pass's pyramid level (its downscale factor), and its search radius in that level's pixels.
PASSES = ((4, 3), (2, 2), (1, 1))
# An office scanner's feeder slips more than a belt.
CROPPED_PASSES = ((8, 3), *PASSES)
# The levels up to this downscale factor are fine enough to give the registration's similarity.
MAX_FINE_LEVEL = 2
# Only a page whose shorter side exceeds this is searched at level 8.
MIN_COARSE_SEARCH_PX = 250
# Along a single straight edge all shifts cost the same. These penalties per pixel select the smallest.
RELATIVE_SHIFT_PENALTY = 0.03
ABSOLUTE_SHIFT_PENALTY = 1e-3
MIN_CONFIDENCE = 0.02


def apply_band_pass(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return float32 `image` minus its local mean, as colours are not matched yet. 0 outside `mask`."""
    blurred = cv2.GaussianBlur(image.astype(np.float32), (3, 3), 0)
    return cv2.subtract(blurred, cv2.boxFilter(image, cv2.CV_32F, (9, 9)), mask=mask)


def find_cost_minima(costs: np.ndarray) -> np.ndarray:
    """Return each block's best shift, float32 (rows, columns, 2) as x and y, refined by parabola fits.

    `costs` is (y shifts, x shifts, rows, columns), with the zero shift at the centre.
    """
    shift_count = len(costs)
    radius_px = shift_count // 2
    distances = np.hypot(*(np.indices((shift_count, shift_count)) - radius_px))[..., None, None]
    penalised = costs * (1 + RELATIVE_SHIFT_PENALTY * distances) + ABSOLUTE_SHIFT_PENALTY * distances
    y, x = np.divmod(penalised.reshape(shift_count**2, *costs.shape[2:]).argmin(0), shift_count)
    blocks = tuple(np.indices(x.shape))
    shifts = []
    for best, get_costs in (
        (x, lambda index: costs[(y, index, *blocks)]),
        (y, lambda index: costs[(index, x, *blocks)]),
    ):
        centre = best.clip(1, shift_count - 2)
        before, middle, after = get_costs(centre - 1), get_costs(centre), get_costs(centre + 1)
        vertex = centre + (before - after) / (2 * np.maximum(before + after - 2 * middle, 1e-3))
        shifts.append(vertex.clip(best - 0.5, best + 0.5) - radius_px)
    return np.dstack(shifts).astype(np.float32)


def match_blocks(level: PyramidLevel, warp: Warp, edge: np.ndarray, radius_px: int) -> Registration:
    """Refine `warp` by block matching. The loop is over shifts, which is far faster than over blocks."""
    on_paper = build_sample_mask(warp, edge, level.size, 2 * level.stride)
    interior_mask = cv2.erode(on_paper, None)
    images = all_to_host(*warp_without_background(level, warp.get_arrays(level.stride), on_paper))
    page, scan = (apply_band_pass(image, interior_mask) for image in images)
    # Normalise the scan's contrast to the page's.
    scan *= (cv2.norm(page) + 1) / (cv2.norm(scan) + 1)
    padded = np.pad(scan, radius_px)
    width, height = level.size
    shift_count = 2 * radius_px + 1
    differences = (
        cv2.absdiff(page, padded[y : y + height, x : x + width])
        for y, x in product(range(shift_count), repeat=2)
    )
    costs = compute_cell_means((difference * difference for difference in differences), warp.grid_size)
    # At a coarse level a cell has few pixels, so its block includes the neighbouring cells.
    costs = cv2.blur(costs, (3, 3)) if level.stride > MAX_FINE_LEVEL else costs
    dx, dy = compute_gradients(page)
    moments = compute_product_means(warp.grid_size, (dx, dx), (dx, dy), (dy, dy), (page, page), (scan, scan))
    structure_tensors = saturate_structure(moments[..., :3])
    weights = np.minimum(1, 2 * (structure_tensors[..., 0] + structure_tensors[..., 2]))
    correlation = (1 - costs.min(2) / (moments[..., 3] + moments[..., 4] + 1e-3)).clip(0)
    cost_volume = np.moveaxis(costs, 2, 0).reshape(shift_count, shift_count, *weights.shape)
    shifts = level.stride * find_cost_minima(cost_volume)
    confidence = MIN_CONFIDENCE + correlation[..., None] ** 4
    refined_warp = fit_field(
        warp, structure_tensors * confidence, shifts, 0.3 * level.stride, 0.35 * level.stride
    )
    mean_correlation = float(((weights**2 * correlation).sum() + 1) / ((weights**2).sum() + 1))
    return Registration(refined_warp, mean_correlation, weights)


def match_locally(
    levels: Pyramid, warp: Warp, edge: np.ndarray, passes: Sequence[tuple[int, int]]
) -> Registration:
    """Run `match_blocks` for each of `passes`. The result's similarity is the best of the fine levels."""
    best_similarity = 0.0
    for downscale_factor, radius_px in passes:
        result = match_blocks(levels[downscale_factor], warp, edge, radius_px)
        warp = result.warp
        if downscale_factor <= MAX_FINE_LEVEL:
            best_similarity = max(best_similarity, result.similarity)
    return Registration(warp, best_similarity, result.cell_weights)


class TemplateAligner(Aligner):
    """Inherits sheet localisation, which the paper's two systems share, and replaces the registration."""

    def register_on_belt(
        self, levels: Pyramid, start: Warp, edge: np.ndarray, px_per_mm: float
    ) -> Registration:
        _, (shift_px,) = find_best_shifts(levels[4], [start], px_per_mm)
        result = match_locally(levels, transform_warp(start, shift_px=shift_px), edge, PASSES)
        if result.similarity < MIN_SIMILARITY:
            return match_locally(levels, search_pose(levels[8], start, px_per_mm), edge, PASSES)
        return result

    def register_by_content(
        self, levels: Pyramid, start: Warp, edge: np.ndarray, px_per_mm: float
    ) -> Registration:
        search_level = levels[8 if min(levels[1].size) > MIN_COARSE_SEARCH_PX else 4]
        return match_locally(levels, search_pose(search_level, start, px_per_mm), edge, CROPPED_PASSES)
