"""Gauss-Newton refinement of a warp, on a staggered subset of the pixels in every row of a pyramid level.

"Samples" are (level height, sample columns) arrays. A "line cell" is one row of the slip by one cell's width.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from engines.imaging import ops
from engines.imaging.warp import Size, Warp, WarpArrays, compute_positions
from engines.registration.displacement_field import (
    HALF_WEIGHT_STRUCTURE,
    average_rows,
    fit_field,
    saturate_structure,
    solve_cell_shifts,
)
from engines.registration.filters import compute_window_means, denoise_image
from engines.registration.paper_mask import build_sample_mask
from engines.registration.pyramid import PyramidLevel
from engines.registration.solvers import fit_slip
from engines.runtime.device_array import Array, all_to_host
from engines.runtime.kernel import kernel

# The largest mean distance between sampled columns, in page pixels.
COLUMN_STEP_PX = 6
GOLDEN_RATIO = (1 + 5**0.5) / 2
# The window of the local mean, in sample columns and rows, by stride.
# A larger one converges from further away, and a smaller one is more accurate.
MEAN_WINDOWS = {1: (3, 5), 2: (3, 9)}
# Multiplied by the level's stride.
RIGIDITY = 0.3
# These five are in the level's pixels.
OUTLIER_SCALE_PX = 0.35
MAX_FIELD_STEP_PX = 1.5
MAX_SLIP_STEP_PX = 1
PAPER_INSET_PX = 3
# Refinement stops once no structured cell or scan line moves this far.
CONVERGENCE_PX = 0.5
MAX_STEP_COUNT = 4
# The confidence of a cell in which page and scan are uncorrelated.
MIN_CONFIDENCE = 0.02


@dataclass(frozen=True)
class Registration:
    warp: Warp
    # The weighted mean of the cells' correlations between page and scan, at most 1.
    similarity: float
    # (rows, columns): from 0 for a blank cell to 1 for one with strong edges.
    cell_weights: np.ndarray


class SampleMask(NamedTuple):
    """Float32 samples: 1 on the paper and 0 elsewhere, and that divided by its own mean over the window."""

    weights: Array
    normalised_weights: Array


class PageTerms(NamedTuple):
    """What all steps at one level share, as float32 arrays of the runtime."""

    # The whole level, unwarped.
    denoised_scan: Array
    mask: SampleMask
    # Samples of the band-passed page's x gradient, y gradient and level.
    dx: Array
    dy: Array
    page: Array
    # Means over line cells of dy² and of dy × page, and the line cell's weight in the slip's fit.
    line_yy: Array
    line_y_page: Array
    line_weights: Array
    # (rows, columns, 6) cell means: the structure tensor, dx × page, dy × page and page².
    cell_moments: Array


def build_sample_lattice(level_size: Size, sample_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the integer x of each sample column, and each row's offset from it, in the level's pixels."""
    width, height = level_size
    step = width / sample_count
    # Multiples of the golden ratio spread evenly over any few rows, and match no period of the print.
    phases = np.arange(height) * GOLDEN_RATIO % 1
    return (np.arange(sample_count) * step).astype(int), (phases * step).astype(int)


def subtract_local_mean(samples: Array, mask: SampleMask, stride: int) -> Array:
    """Return `samples` minus their mean over the nearby paper, and 0 off the paper.

    Page and scan may differ in that mean, and the belt must not enter it.
    """
    on_paper = samples * mask.weights
    on_paper -= compute_window_means(on_paper, MEAN_WINDOWS[stride]) * mask.normalised_weights
    return on_paper


def compute_line_moments(slip_size: Size, *pairs: tuple[Array, Array]) -> list[Array]:
    """Return the line cells' means of each pair's product."""
    height, sample_count = pairs[0][0].shape
    count_per_cell = sample_count // slip_size[0]
    mean_weights = np.full((count_per_cell, 1), 1 / count_per_cell, np.float32)
    row_means = ((first * second).reshape(-1, count_per_cell) @ mean_weights for first, second in pairs)
    return [ops.resize(means.reshape(height, -1), slip_size, cv2.INTER_AREA) for means in row_means]


@kernel
def compute_page_terms(level: PyramidLevel, on_paper: Array, slip_size: Size, row_count: int) -> PageTerms:
    """`on_paper` is uint8 samples of 0 or 1. `row_count` is the number of rows of cells."""
    weights = on_paper.astype(np.float32)
    mean_weights = compute_window_means(weights, MEAN_WINDOWS[level.stride])
    mask = SampleMask(weights, weights / (mean_weights + 1e-7))
    columns, row_offsets = build_sample_lattice(level.size, on_paper.shape[1])
    width, height = level.size
    row_starts = np.arange(height) * width + row_offsets
    denoised = denoise_image(level.page)
    centre, left, right, above, below = (
        denoised.take((row_starts[:, None] + offset).clip(0, denoised.size - 1 - columns[-1]) + columns)
        for offset in (0, -1, 1, -width, width)
    )
    page, dx, dy = (
        subtract_local_mean(samples, mask, level.stride)
        for samples in (centre, (right - left) * 0.5, (below - above) * 0.5)
    )
    moments = compute_line_moments(
        slip_size, (dx, dx), (dx, dy), (dy, dy), (dx, page), (dy, page), (page, page)
    )
    xx, xy, yy, _, y_page, _ = moments
    line_weights = (yy - xy * xy / (xx + 1)) / (0.3 * xx + yy + 4 * HALF_WEIGHT_STRUCTURE)
    cell_moments = average_rows(np.stack(moments), row_count)
    return PageTerms(denoise_image(level.scan), mask, dx, dy, page, yy, y_page, line_weights, cell_moments)


@kernel
def measure_residuals(terms: PageTerms, warp: WarpArrays, width_px: int, stride: int) -> list[Array]:
    """Compare the page with the warped scan. `width_px` is the level's width.

    Return each cell's (x, y) right-hand side, correlation and confidence, and each line cell's y shift and
    weight.
    """
    height, sample_count = terms.page.shape
    columns, row_offsets = build_sample_lattice((width_px, height), sample_count)
    positions = compute_positions(
        warp, *(stride * axis.astype(np.float32) for axis in (columns, np.arange(height), row_offsets))
    )
    scan = subtract_local_mean(ops.remap(terms.denoised_scan, positions), terms.mask, stride)
    slip_size = warp.slip.shape[::-1]
    line_moments = compute_line_moments(
        slip_size, (terms.dx, scan), (terms.dy, scan), (terms.page, scan), (scan, scan)
    )
    moments = average_rows(np.stack(line_moments), len(warp.field))
    page_page, page_scan, scan_scan = terms.cell_moments[..., 5], moments[..., 2], moments[..., 3]
    gain = np.sqrt((scan_scan + 0.5) / (page_page + 0.5))
    right_hand_side = terms.cell_moments[..., 3:5] - moments[..., :2] / gain[..., None]
    correlation = page_scan / np.sqrt(page_page * scan_scan + 1e-6)
    confidence = MIN_CONFIDENCE + np.square(np.square(np.maximum(correlation, 0)))
    line_residuals = terms.line_y_page - line_moments[1] / ops.resize(gain, slip_size)
    line_weights = terms.line_weights * np.sqrt(ops.resize(confidence, slip_size))
    return [right_hand_side, correlation, confidence, line_residuals / (terms.line_yy + 1e-3), line_weights]


def refine_warp(level: PyramidLevel, warp: Warp, contour: np.ndarray) -> Registration:
    """Update the field and then the slip, until they converge. Each step synchronises once.

    `contour` is the paper's border in the scan. The similarity is measured before the last update.
    """
    stride = level.stride
    column_count, row_count = warp.grid_size
    slip_size = column_count, len(warp.slip)
    sample_count = column_count * -(-warp.page_size[0] // (column_count * COLUMN_STEP_PX))
    on_paper = build_sample_mask(warp, contour, (sample_count, level.size[1]), PAPER_INSET_PX * stride)
    terms = compute_page_terms(level, on_paper, slip_size, row_count)
    for step_index in range(MAX_STEP_COUNT):
        cell_moments, right_hand_side, correlation, confidence, line_shifts, line_weights = all_to_host(
            terms.cell_moments, *measure_residuals(terms, warp.get_arrays(stride), level.size[0], stride)
        )
        if step_index == 0:
            structure = saturate_structure(cell_moments[..., :3])
            weights = np.minimum(1, 2 * (structure[..., 0] + structure[..., 2]))
        shifts = solve_cell_shifts(cell_moments[..., :3], right_hand_side)
        is_initial_step = stride > 1 and step_index == 0
        previous = warp
        warp = fit_field(
            warp,
            structure * confidence[..., None],
            stride * shifts.clip(-MAX_FIELD_STEP_PX, MAX_FIELD_STEP_PX),
            RIGIDITY * stride,
            OUTLIER_SCALE_PX * stride,
            is_converged=not is_initial_step,
            is_coarse=is_initial_step,
        )
        # The residual may be slip: too abrupt for the field, but consistent along each scan line.
        step_x, step_y = ((warp.field - previous.field) / stride).transpose(2, 0, 1)
        slip_step = (line_shifts - cv2.resize(step_y, slip_size)).clip(-MAX_SLIP_STEP_PX, MAX_SLIP_STEP_PX)
        warp = fit_slip(warp, line_weights / stride, stride * slip_step)
        field_change_px = (np.hypot(step_x, step_y) * weights).max()
        slip_change_px = cv2.norm(warp.slip, previous.slip, cv2.NORM_INF) / stride
        if max(field_change_px, slip_change_px) < CONVERGENCE_PX:
            break
    similarity = float(((weights**2 * correlation).sum() + 1) / ((weights**2).sum() + 1))
    return Registration(warp, similarity, weights)
