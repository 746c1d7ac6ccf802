"""Banded least-squares fits of a warp's field and slip. These small solves run on the host.

`structure` is (rows, columns, 3): the xx, xy and yy of the tensor that weights each cell's residual.
"""

from dataclasses import replace
from functools import lru_cache

import cv2
import numpy as np
from scipy import linalg, sparse

from engines.imaging.warp import SLIP_ROW_PX, Warp

# The weight of each squared finite difference of the field, by its order in (y, x).
# Slip moves whole scan lines, so bending along the sheet is penalised least.
SMOOTHNESS_WEIGHTS = {(0, 2): 1.0, (1, 1): 1.5, (2, 0): 0.12, (0, 1): 0.01, (1, 0): 0.01}
# The penalty on the field's magnitude, which keeps a blank page's system positive definite.
FIELD_DECAY = 1e-5
# Above this rigidity, float32 rounding of the smoothness penalty is comparable to `FIELD_DECAY`.
MAX_FLOAT32_RIGIDITY = 1
# A coarse cell is this many cells wide and high.
COARSE_CELL_SPACING = 2
MIN_COARSE_CELL_COUNT = 3
# Penalties on the slip's change from row to row, and on its magnitude.
SLIP_STIFFNESS = 2.0
SLIP_DECAY = 0.02


def solve_banded(bands: np.ndarray, right_hand_side: np.ndarray) -> np.ndarray:
    """Solve a positive definite system in LAPACK's lower banded form. `bands` is overwritten."""
    solve = linalg.lapack.spbsv if bands.dtype == np.float32 else linalg.lapack.dpbsv
    _, solution, status = solve(bands, right_hand_side, lower=True, overwrite_ab=True)
    if status:
        raise linalg.LinAlgError(f"The banded system is not positive definite (LAPACK status {status}).")
    return solution


@lru_cache(maxsize=16)
def build_stiffness_bands(rows: int, columns: int, spacing: int, dtype: type) -> np.ndarray:
    """Return the smoothness penalty's quadratic form in banded form, for cells that are `spacing` apart.

    The unknowns are each cell's x and y, with the cells indexed along the shorter side first.
    """

    def build_difference_penalty(count: int, order: int) -> sparse.csr_matrix:
        differences = np.diff(np.eye(count), order, axis=0) / spacing**order
        return sparse.csr_matrix(differences.T @ differences)

    stiffness = sum(
        weight
        * sparse.kron(build_difference_penalty(rows, y_order), build_difference_penalty(columns, x_order))
        for (y_order, x_order), weight in SMOOTHNESS_WEIGHTS.items()
    )
    indices = np.arange(rows * columns).reshape(rows, columns)
    order = (indices.T if columns > rows else indices).ravel()
    matrix = sparse.kron(sparse.csr_matrix(stiffness)[order][:, order], sparse.eye(2)).tocsr()
    band_count = min(4 * min(rows, columns) + 1, matrix.shape[0])
    return np.asfortranarray([np.pad(matrix.diagonal(-band), (0, band)) for band in range(band_count)], dtype)


def build_normal_equations(structure: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return (rows, columns, 5): each cell's `structure`, and its product with the cell's `target`."""
    xx, xy, yy = structure.transpose(2, 0, 1)
    x, y = target.transpose(2, 0, 1)
    return np.dstack([structure, xx * x + xy * y, xy * x + yy * y])


def solve_field(equations: np.ndarray, rigidity: float, spacing: int = 1) -> np.ndarray:
    rows, columns = equations.shape[:2]
    axes = (1, 0, 2) if columns > rows else (0, 1, 2)
    ordered = equations.transpose(axes)
    cells = ordered.reshape(-1, 5)
    dtype = np.float32 if rigidity <= MAX_FLOAT32_RIGIDITY else np.float64
    bands = rigidity * build_stiffness_bands(rows, columns, spacing, dtype)
    bands[0] += cells[:, 0:3:2].ravel() + FIELD_DECAY
    bands[1, ::2] += cells[:, 1]
    field = solve_banded(bands, cells[:, 3:].ravel())
    return np.ascontiguousarray(field.reshape(*ordered.shape[:2], 2).transpose(axes), np.float32)


def fit_smooth_field(structure: np.ndarray, target: np.ndarray, rigidity: float) -> np.ndarray:
    """Fit a float32 field to the (rows, columns, 2) `target`. `rigidity` scales the smoothness penalty."""
    return solve_field(build_normal_equations(structure, target), rigidity)


def fit_coarse_field(structure: np.ndarray, target: np.ndarray, rigidity: float) -> np.ndarray:
    """Approximate `fit_smooth_field` on a coarser grid, in a fraction of its time."""
    grid_size = target.shape[1], target.shape[0]
    columns, rows = (-(-count // COARSE_CELL_SPACING) for count in grid_size)
    if min(columns, rows) < MIN_COARSE_CELL_COUNT:
        return fit_smooth_field(structure, target, rigidity)
    equations = build_normal_equations(structure, target)
    # OpenCV's area interpolation takes at most four channels.
    coarse_equations = np.dstack([
        cv2.resize(part, (columns, rows), interpolation=cv2.INTER_AREA)
        for part in (equations[..., :3], equations[..., 3:])
    ])  # fmt: skip
    field = solve_field(coarse_equations, rigidity, COARSE_CELL_SPACING)
    return cv2.resize(field, grid_size, interpolation=cv2.INTER_CUBIC)


def fit_slip(warp: Warp, weights: np.ndarray, shifts: np.ndarray) -> Warp:
    """Return `warp` with an offset and a tilt per scan line, fitted to `warp.slip` + `shifts`.

    `weights` and `shifts` are float32, with the shape of `warp.slip`.
    """
    rows, columns = warp.slip.shape
    yx, yy, _ = warp.affine[1]
    relative_x = (np.arange(columns, dtype=np.float32) + 0.5) / columns
    # On a skewed sheet, a scan line crosses several rows of the page.
    row_offsets = relative_x * (warp.page_size[0] / SLIP_ROW_PX * yx / yy)
    row_offsets = (row_offsets - row_offsets.min()).round().astype(int).clip(0, rows)
    line_count = rows + row_offsets.max()
    # The flat index of each element of the slip in a (line_count, columns) array.
    indices = np.arange(rows * columns).reshape(rows, columns) + row_offsets * columns
    line_weights, line_targets = np.zeros((2, line_count, columns), np.float32)
    line_weights.ravel()[indices] = weights
    line_targets.ravel()[indices] = weights * (warp.slip + shifts)
    tilt_basis = 2 * relative_x - 1
    moments = np.vander(tilt_basis, 3, increasing=True).astype(np.float32) / columns
    weight_moments, target_moments = (line_weights @ moments).T, (line_targets @ moments).T

    def solve_lines(diagonal: np.ndarray, right_hand_side: np.ndarray, penalty: int) -> np.ndarray:
        bands = np.full((2, line_count), -penalty * SLIP_STIFFNESS, np.float32, order="F")
        bands[0] = diagonal + penalty * (2 * SLIP_STIFFNESS + SLIP_DECAY)
        return solve_banded(bands, right_hand_side)

    # The offset is fitted first, and then the tilt, with twice the penalty.
    offsets = solve_lines(weight_moments[0], target_moments[0], 1)
    tilts = solve_lines(weight_moments[2], target_moments[1] - weight_moments[1] * offsets, 2)
    return replace(warp, slip=(offsets[:, None] + tilts[:, None] * tilt_basis).take(indices))
