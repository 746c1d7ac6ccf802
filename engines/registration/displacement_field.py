"""Lucas-Kanade displacements on a grid of cells, and the robust fit of a smooth field to them.

`structure` is each cell's structure tensor, (rows, columns, 3): the mean gradient products xx, xy and yy.
It gives the directions in which the cell constrains a shift.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache

import numpy as np

from engines.imaging import ops
from engines.imaging.warp import Size, Warp
from engines.registration.solvers import fit_coarse_field, fit_smooth_field
from engines.runtime.device_array import Array

# The squared gradient, in (levels per pixel)², at which a cell gets half its full weight.
HALF_WEIGHT_STRUCTURE = 4.0
# Rasterised lines are jagged: about half this fraction of their squared gradient lies along them.
ALIASING_RATIO = 0.07
# Outliers are measured against a first fit that is this many times stiffer.
INITIAL_RIGIDITY_FACTOR = 4
CENTRAL_DIFFERENCE = np.array([[-0.5, 0, 0.5]], np.float32)


def compute_gradients(image: Array) -> tuple[Array, Array]:
    """Return the central differences of a float32 `image` in x and y, in levels per pixel."""
    return ops.correlate(image, CENTRAL_DIFFERENCE), ops.correlate(image, CENTRAL_DIFFERENCE.T)


@lru_cache(maxsize=32)
def build_averaging_matrix(length_px: int, cell_count: int) -> np.ndarray:
    """Return the (length_px, cell_count) float32 weight of each pixel in each cell's mean."""
    bounds = np.linspace(0, length_px, cell_count + 1)
    pixels = np.arange(length_px)[:, None]
    overlap = np.minimum(pixels + 1, bounds[1:]) - np.maximum(pixels, bounds[:-1])
    return (overlap.clip(0) * cell_count / length_px).astype(np.float32)


def average_rows(images: Array, row_count: int) -> Array:
    """Average (image_count, height, columns) float32 `images` to (row_count, columns, image_count)."""
    return (build_averaging_matrix(images.shape[1], row_count).T @ images).transpose(1, 2, 0)


def compute_cell_means(images: Iterable[Array], grid_size: Size) -> Array:
    """Average 2-D float32 `images` over a (columns, rows) grid. Return (rows, columns, image_count)."""
    columns, rows = grid_size
    return average_rows(
        np.stack([image @ build_averaging_matrix(image.shape[1], columns) for image in images]), rows
    )


def compute_product_means(grid_size: Size, *pairs: tuple[Array, Array]) -> Array:
    """Return the (rows, columns, pair_count) cell means of each pair's product."""
    # A generator, so that each product is averaged while it is still in the CPU cache.
    return compute_cell_means((first * second for first, second in pairs), grid_size)


def solve_cell_shifts(structure: np.ndarray, right_hand_side: np.ndarray) -> np.ndarray:
    """Solve each cell's 2 × 2 system for its (x, y) shift, which is damped to 0 along a single edge.

    `right_hand_side` and the result are (rows, columns, 2).
    """
    damping = 1e-3 * (structure[..., 0] + structure[..., 2]) + 1e-6
    xx = structure[..., 0] + damping
    xy = structure[..., 1]
    yy = structure[..., 2] + damping
    x, y = right_hand_side.transpose(2, 0, 1)
    determinant = xx * yy - xy * xy
    return np.dstack([yy * x - xy * y, xx * y - xy * x]) / determinant[..., None]


def fit_field(
    warp: Warp,
    structure: np.ndarray,
    shifts: np.ndarray,
    rigidity: float,
    outlier_scale_px: float,
    is_converged: bool = False,
    is_coarse: bool = False,
) -> Warp:
    """Return `warp` with its field refitted to follow `shifts`, which is (rows, columns, 2) in page pixels.

    A cell that disagrees with its neighbours contains a defect, not a displacement: a residual of
    `outlier_scale_px` halves its weight. If `warp` is nearly converged, residuals are measured against it.
    If `is_coarse`, the field is fitted at half the grid's resolution.
    """
    target = warp.field + shifts
    field = (
        warp.field
        if is_converged
        else fit_coarse_field(structure, target, INITIAL_RIGIDITY_FACTOR * rigidity)
    )
    x, y = (field - target).transpose(2, 0, 1)
    xx, xy, yy = structure.transpose(2, 0, 1)
    squared_residuals = (xx * x * x + 2 * xy * x * y + yy * y * y) / (xx + yy + 1e-6)
    robust_structure = structure / (1 + squared_residuals / outlier_scale_px**2)[..., None]
    fit = fit_coarse_field if is_coarse else fit_smooth_field
    return replace(warp, field=fit(robust_structure, target, rigidity))


def saturate_structure(structure: np.ndarray) -> np.ndarray:
    """Return `structure` with each eigenvalue saturating at 0.5, so that no cell dominates the fit.

    The ends of bars keep their weight along the bars; aliasing along a line gets none.
    """
    xx, xy, yy = structure.transpose(2, 0, 1)
    radius = np.hypot((xx - yy) / 2, xy) + 1e-6
    major_eigenvalue = (xx + yy) / 2 + radius
    minor_eigenvalue = np.maximum((xx + yy) / 2 - radius, 0)
    aliasing_penalty = 1 + (ALIASING_RATIO * major_eigenvalue / (minor_eigenvalue + 1e-3)) ** 4
    major_weight = major_eigenvalue / (major_eigenvalue + HALF_WEIGHT_STRUCTURE)
    minor_weight = minor_eigenvalue / (minor_eigenvalue + HALF_WEIGHT_STRUCTURE) / aliasing_penalty
    mean_weight = (major_weight + minor_weight) / 2
    anisotropy = (major_weight - minor_weight) / 2 / radius
    diagonal_offset = anisotropy * (xx - yy) / 2
    return np.dstack([mean_weight + diagonal_offset, anisotropy * xy, mean_weight - diagonal_offset]) / 2
