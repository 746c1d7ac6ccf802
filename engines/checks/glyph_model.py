"""A model of how a reference glyph prints and scans, and the residuals of scanned glyphs under it.

Tiles are float32 (tile_count, rows, columns), in linear light with the white tile at 1. Masks are 0 or 1.
All functions but `fit_style_models` and the builders of constants work inside kernels.
"""

from collections.abc import Sequence

import numpy as np

from engines.checks.glyph_tiles import INTERIOR, KERNEL_RADIUS_PX, TILE_SHAPE
from engines.checks.sampling import take_rows
from engines.imaging import ops
from engines.runtime.device_array import Array

KERNEL_SIZE = 2 * KERNEL_RADIUS_PX + 1
KERNEL_RANK = 2
KERNEL_DAMPING = 0.001
# For `remove_crossing_lines`: the border that is measured, the darkest usable ground, and the largest loss.
LINE_END_PX = 2
MIN_LINE_GROUND_LIGHT = 0.25
MAX_LINE_LOSS = 0.6
# Physical ranges of one glyph's deviation from the other glyphs of its style.
GAIN_RANGE = (-0.3, 0.7)
MAX_LINEAR_SHIFT_PX = 0.7
MAX_WEIGHT_CHANGE = 0.25
# Alignment moves a tile by at most this much in each axis, in steps of `SHIFT_STEP_PX`.
MAX_SHIFT_PX = 2
SHIFT_STEP_PX = 1 / 16
# A style's model is fitted on these rows of its tiles.
FIT_ROWS = np.s_[::2]
# Gaussian sigmas.
SPECK_BLUR_PX = 0.8
RESIDUAL_BLUR_PX = 0.8


def build_gaussian(sigma_px: float) -> np.ndarray:
    taps = np.exp(-0.5 * (np.arange(-KERNEL_RADIUS_PX, KERNEL_RADIUS_PX + 1) / sigma_px) ** 2)
    return (taps / taps.sum()).astype(np.float32)


def build_kernel_factors() -> np.ndarray:
    """Return (2, term_count, KERNEL_SIZE): the y and x taps of Gaussians and their derivatives."""
    x = np.arange(-KERNEL_RADIUS_PX, KERNEL_RADIUS_PX + 1, dtype=np.float32)
    factors = [(build_gaussian(sigma_px),) * 2 for sigma_px in (1.0, 0.5, 1.9)]
    for sigma_px in (1.0, 1.9):
        taps = build_gaussian(sigma_px)
        slope = taps * x / sigma_px
        curvature = slope * x / sigma_px
        factors += [(taps, slope), (slope, taps), (slope, slope), (taps, curvature), (curvature, taps)]
    return np.array(factors).swapaxes(0, 1)


def build_term_mixing() -> np.ndarray:
    """Return the matrix from the filtered tiles, the spread term and the scan to the fit's terms.

    The first term carries the gain. The others are differences, which the fit damps towards 0.
    """
    mixing = np.eye(KERNEL_FACTORS.shape[1] + 2, dtype=np.float32)
    mixing[[1, 2, -2], 0] = -1
    # Only the difference of two curvatures is a term: their sum would repeat a Gaussian's width.
    mixing[[6, 11], [7, 12]] = -1
    return np.delete(mixing, [7, 12], 0)


def build_filter_matrices(taps: np.ndarray, length: int) -> np.ndarray:
    """Return for each row of `taps` the (length, length + KERNEL_SIZE - 1) matrix that filters by it."""
    matrices = np.zeros((*taps.shape[:-1], length, length + KERNEL_SIZE - 1), np.float32)
    rows = np.arange(length)[:, None]
    matrices[..., rows, rows + np.arange(KERNEL_SIZE)] = taps[..., None, :]
    return matrices


def build_tap_bases() -> tuple[np.ndarray, np.ndarray]:
    """Return the maps from a point spread function's taps to its left and its right filter matrix."""
    unit_taps = np.eye(KERNEL_RANK * KERNEL_SIZE).reshape(-1, KERNEL_RANK, KERNEL_SIZE)
    vertical, horizontal = (build_filter_matrices(unit_taps, length) for length in TILE_SHAPE)
    return (
        vertical.transpose(0, 2, 3, 1).reshape(len(unit_taps), -1),
        horizontal.transpose(0, 3, 1, 2).reshape(len(unit_taps), -1),
    )


def build_shifters(length: int) -> tuple[np.ndarray, np.ndarray]:
    """Return for each shift a Lanczos interpolation matrix, and 1 where the source is inside the tile."""
    shifts = np.arange(-MAX_SHIFT_PX, MAX_SHIFT_PX + SHIFT_STEP_PX, SHIFT_STEP_PX)
    sources = np.arange(length) + shifts[:, None]
    distances = sources.clip(0, length - 1)[..., None] - np.arange(length)
    weights = np.sinc(distances) * np.sinc(distances / 3) * (np.abs(distances) < 3)
    inside = np.abs(sources - (length - 1) / 2) <= length / 2
    return (weights / weights.sum(2, keepdims=True)).astype(np.float32), inside.astype(np.float32)


KERNEL_FACTORS = build_kernel_factors()
KERNEL_BASIS = np.einsum("ki,kj->kij", *KERNEL_FACTORS)
TERM_MIXING = build_term_mixing()
BASIS_ROW_FILTERS = np.vstack(list(build_filter_matrices(KERNEL_FACTORS[0], TILE_SHAPE[0])[:, FIT_ROWS]))
BASIS_COLUMN_FILTERS = build_filter_matrices(KERNEL_FACTORS[1], TILE_SHAPE[1]).swapaxes(1, 2).copy()
VERTICAL_TAP_BASIS, HORIZONTAL_TAP_BASIS = build_tap_bases()
DEFAULT_TAPS = KERNEL_FACTORS[0, 0]
SMOOTHING_TAPS = build_gaussian(RESIDUAL_BLUR_PX)
ROW_DERIVATIVE, COLUMN_DERIVATIVE = (
    np.gradient(np.eye(length, dtype=np.float32), axis=axis) for axis, length in enumerate(TILE_SHAPE)
)
(ROW_SHIFTERS, ROWS_INSIDE), (COLUMN_SHIFTERS, COLUMNS_INSIDE) = map(build_shifters, TILE_SHAPE)
ROW_INDICES, COLUMN_INDICES = (np.arange(length, dtype=np.float32) for length in TILE_SHAPE)


def filter_columns(tiles: Array, matrix: np.ndarray) -> Array:
    """`tiles @ matrix`, as one product."""
    return (tiles.reshape(-1, len(matrix)) @ matrix).reshape(*tiles.shape[:2], -1)


def build_filter_pair(taps: np.ndarray, columns: slice) -> tuple[np.ndarray, np.ndarray]:
    """Return the left and right matrices that filter by `taps`, on the `columns` of a padded axis."""
    vertical, horizontal = (build_filter_matrices(taps, length)[:, columns] for length in TILE_SHAPE)
    return vertical.copy(), horizontal.T.copy()


DEFAULT_FILTERS = build_filter_pair(DEFAULT_TAPS, np.s_[:])
SMOOTHERS = build_filter_pair(SMOOTHING_TAPS, INTERIOR[0])


def blur_reference(reference: Array) -> Array:
    """Filter tiles of `PADDED_SHAPE` to `TILE_SHAPE` with the default point spread function."""
    return DEFAULT_FILTERS[0] @ filter_columns(reference, DEFAULT_FILTERS[1])


def smooth_tiles(tiles: Array) -> Array:
    return SMOOTHERS[0] @ filter_columns(tiles, SMOOTHERS[1])


def compute_slopes(tiles: Array) -> tuple[Array, Array]:
    """Return the derivatives in x and y."""
    return filter_columns(tiles, COLUMN_DERIVATIVE), ROW_DERIVATIVE @ tiles


def sum_products(first: Array, second: Array) -> Array:
    """Return (tile_count, 1, 1)."""
    return first.reshape(len(first), 1, -1) @ second.reshape(len(second), -1, 1)


def compute_maxima(tiles: Array) -> Array:
    return tiles.reshape(len(tiles), -1).max(1)


def compute_means(tiles: Array, weights: Array) -> Array:
    """Return each tile's mean under its mask `weights`, as (tile_count, 1, 1)."""
    return sum_products(tiles, weights) / (sum_products(weights, weights) + 1e-6)


def subtract_mean(tiles: Array, masks: Array) -> Array:
    """Return each tile minus its mean under its mask, and 0 outside the mask."""
    centred = tiles - compute_means(tiles, masks)
    centred *= masks
    return centred


def build_design(terms: Sequence[Array], masks: Array) -> Array:
    """Return `subtract_mean` of all `terms`, as (tile_count, term_count, pixel_count)."""
    masks = masks.reshape(len(masks), 1, -1)
    design = np.concatenate([term.reshape(len(masks), -1, masks.shape[2]) for term in terms], 1)
    design -= design @ masks.reshape(len(masks), -1, 1) / (sum_products(masks, masks) + 1e-6)
    design *= masks
    return design


def compute_grams(design: Array) -> Array:
    return design @ design.swapaxes(1, 2)


def compute_spread_term(reference: Array) -> Array:
    """Return the model's non-linear term, for ink that spreads and saturates."""
    blurred = blur_reference(reference)
    blurred *= np.abs(blurred)
    return blurred


def compute_style_grams(reference: Array, scan: Array, masks: Array) -> Array:
    """Return each tile's Gram matrix of the terms of `fit_style_models`, with the scan last."""
    rows = (BASIS_ROW_FILTERS @ reference).reshape(len(reference), len(KERNEL_BASIS), -1, reference.shape[2])
    terms = [term[:, FIT_ROWS] for term in (compute_spread_term(reference), scan)]
    design = build_design([rows @ BASIS_COLUMN_FILTERS, *terms], masks[:, FIT_ROWS])
    return TERM_MIXING @ compute_grams(design) @ TERM_MIXING.T


def fit_style_models(grams: np.ndarray, sample_counts: np.ndarray) -> np.ndarray:
    """Fit a model to each run of `sample_counts` tiles, by least squares that gives outliers less weight.

    Returns a float32 row for each: the point spread function's vertical and horizontal taps, and the
    amount of the spread term.
    """
    members = np.repeat(np.arange(len(sample_counts)), sample_counts)
    membership = (members == np.arange(len(sample_counts))[:, None]).astype(np.float32)
    damping = np.diag([1e-6, *[KERNEL_DAMPING] * (len(TERM_MIXING) - 2)])
    flat_grams = grams.reshape(len(grams), -1)
    weights = np.ones(len(grams), np.float32)
    vectors = np.full((len(sample_counts), len(TERM_MIXING)), -1, np.float32)
    for iteration in range(3):
        if iteration:
            errors = (sum_products(vectors[members], grams @ vectors[members, :, None])).ravel().clip(
                0
            ) + 1e-6
            # Cauchy weights, with a scale of twice the geometric mean of the style's errors.
            scales = 2 * np.exp(membership @ np.log(errors) / sample_counts).astype(np.float32)
            weights = 1 / (1 + (errors / scales[members]) ** 2)
        sums = ((membership * weights) @ flat_grams).reshape(-1, *grams.shape[1:])
        # A style with few glyphs stays near the default, so that it cannot learn a wrong glyph.
        strength = (sums[:, 0, 0] + 1e-6) * (1 + 30 / sample_counts)
        damped = sums[:, :-1, :-1] + strength[:, None, None] * damping
        vectors[:, :-1] = np.linalg.solve(damped, sums[:, :-1, -1:])[..., 0]
    amounts = vectors[:, :-1] @ TERM_MIXING[:-1, :-1]
    vertical, singular_values, horizontal = np.linalg.svd(np.tensordot(amounts[:, :-1], KERNEL_BASIS, 1))
    factors = vertical.swapaxes(1, 2) * singular_values[..., None], horizontal
    return np.hstack(
        [*(taps[:, :KERNEL_RANK].reshape(len(amounts), -1) for taps in factors), amounts[:, -1:]]
    )


def predict_tiles(reference: Array, models: Array) -> Array:
    """`reference` is of `PADDED_SHAPE` and 0 on the ground; so is the result, of `TILE_SHAPE`.

    `models` has a row of `fit_style_models` for each tile, or for each of equal groups of tiles.
    """
    count, (_, height, width) = len(models), reference.shape
    tap_count = KERNEL_RANK * KERNEL_SIZE
    vertical = (models[:, :tap_count] @ VERTICAL_TAP_BASIS).reshape(count, 1, TILE_SHAPE[0], -1)
    horizontal = (models[:, tap_count:-1] @ HORIZONTAL_TAP_BASIS).reshape(count, width, -1)
    rows = reference.reshape(count, -1, width) @ horizontal
    predicted = compute_spread_term(reference).reshape(count, -1, *TILE_SHAPE)
    predicted *= models[:, -1, None, None, None]
    predicted += vertical @ rows.reshape(count, -1, KERNEL_RANK * height, TILE_SHAPE[1])
    return predicted.reshape(-1, *TILE_SHAPE)


def solve_ridge(grams: Array, damping: Sequence[float]) -> Array:
    """Regress the last term of `grams` on the others, and return (tile_count, term_count) coefficients.

    `damping` is relative to the first term. The matrices are positive definite, so no pivoting is needed.
    """
    identity = np.eye(len(damping), len(damping) + 1, dtype=np.float32)
    system = grams[:, :-1] + (grams[:, :1, :1] + 0.05) * (identity * np.float32(damping)[:, None])
    for index in range(len(damping)):
        pivot = np.s_[index : index + 1]
        row = system[:, pivot] / system[:, pivot, pivot]
        system -= (system[..., pivot] - identity[:, pivot]) * row
    return system[..., -1]


def estimate_shifts(expected: Array, scan: Array, masks: Array) -> Array:
    """Return (tile_count, 2): the displacement of `scan` from `expected` in pixels, whatever its gain."""
    design = build_design([expected, *compute_slopes(expected), scan], masks)
    coefficients = solve_ridge(compute_grams(design), [1e-4, 5e-3, 5e-3])
    return (coefficients[:, 1:] / -np.maximum(np.abs(coefficients[:, :1]), 0.1)).clip(-1, 1)


def shift_tiles(tiles: Array, shifts: Array) -> tuple[Array, Array]:
    """Return `tiles` sampled `shifts` (x, y) further on, and the masks of the samples inside them."""
    indices = (shifts / SHIFT_STEP_PX + (MAX_SHIFT_PX / SHIFT_STEP_PX + 0.5)).astype(np.int32)
    columns, rows = indices[:, 0], indices[:, 1]
    shifted = take_rows(ROW_SHIFTERS, rows) @ tiles @ take_rows(COLUMN_SHIFTERS.swapaxes(1, 2), columns)
    return shifted, take_rows(ROWS_INSIDE, rows)[..., None] * take_rows(COLUMNS_INSIDE, columns)[:, None]


def align_tiles(expected: Array, scan: Array, masks: Array, step_count: int) -> tuple[Array, Array]:
    """Move each tile of `scan` onto `expected` by at most `step_count` pixels. Returns as `shift_tiles`."""
    shifts = estimate_shifts(expected, scan, masks)
    for _ in range(step_count - 1):
        shifted, inside = shift_tiles(scan, shifts)
        shifts += estimate_shifts(expected, shifted, masks * inside)
    return shift_tiles(scan, shifts)


def compute_residuals(expected: Array, scan: Array, masks: Array) -> Array:
    """Return `scan` minus `expected`, after a bounded change of each tile's gain, position and weight."""
    across, down = compute_slopes(expected)
    design = build_design([expected, across, down, np.sqrt(across**2 + down**2), scan - expected], masks)
    coefficients = solve_ridge(compute_grams(design), [1e-3, 2e-3, 2e-3, 2e-3])
    ranges = [
        GAIN_RANGE,
        *[(-MAX_LINEAR_SHIFT_PX, MAX_LINEAR_SHIFT_PX)] * 2,
        (-MAX_WEIGHT_CHANGE, MAX_WEIGHT_CHANGE),
    ]
    bounded = coefficients.clip(*np.array(ranges, np.float32).T)
    weights = np.concatenate([-bounded, np.ones((len(scan), 1), np.float32)], 1)
    return (weights[:, None] @ design).reshape(scan.shape)


def narrow_masks(masks: Array, radius_px: int) -> Array:
    """Erode each mask sideways by `radius_px`, away from the neighbouring glyphs."""
    return ops.erode(masks.reshape(-1, TILE_SHAPE[1]), (2 * radius_px + 1, 1)).reshape(masks.shape)


def remove_crossing_lines(expected: Array, scan: Array) -> Array:
    """Brighten the rows and columns that are dark at both ends of a tile: a fold, or dust on the glass."""
    magnitudes = np.abs(expected)
    ground = (magnitudes < 0.05 + 0.1 * compute_maxima(magnitudes)[:, None, None]).astype(np.float32)
    differences = scan - expected
    levels = compute_means(differences, ground)
    # On a dark ground the loss of light is too small to measure, and to matter.
    losses = (
        ground
        * (1 - differences / np.maximum(levels, MIN_LINE_GROUND_LIGHT))
        * (levels > MIN_LINE_GROUND_LIGHT)
    )
    for axis, length in enumerate(TILE_SHAPE, 1):
        ends = np.array([range(LINE_END_PX), range(length - LINE_END_PX, length)])
        counts, sums = (values.take(ends, axis).sum(axis + 1) for values in (ground, losses))
        # An end without ground defers to the other: no loss is over 2.
        loss = np.where(counts > 0, sums / np.maximum(counts, 1), 2).min(axis, keepdims=True)
        scan = scan / (1 - loss.clip(0, MAX_LINE_LOSS) * (counts.max(axis, keepdims=True) > 0))
    return scan


def screen_residuals(expected: Array, scan: Array, masks: Array) -> Array:
    """Return each tile's largest smoothed residual after a linearised shift, with the style's own gain."""
    residuals = subtract_mean(scan - expected, masks)
    for slope in compute_slopes(expected):
        slope *= masks
        shifts = sum_products(slope, residuals) / (sum_products(slope, slope) + 1e-4)
        slope *= shifts.clip(-MAX_LINEAR_SHIFT_PX, MAX_LINEAR_SHIFT_PX)
        residuals -= slope
    return measure_contrasts(residuals)


def measure_contrasts(tiles: Array) -> Array:
    """Return each tile's largest magnitude after smoothing."""
    return compute_maxima(np.abs(smooth_tiles(tiles)))


def measure_ink_fractions(expected: Array, scan: Array, masks: Array) -> Array:
    """Return how much of each tile's expected contrast the scan has, under `masks`."""
    centred = subtract_mean(expected, masks)
    return (sum_products(centred, scan) / (sum_products(centred, centred) + 1e-6)).ravel()


def measure_peaks(residuals: Array, speck_px2: Array, dark_weight: float) -> Array:
    """Return each tile's largest smoothed residual, without one paper speck that absorbs `speck_px2`.

    Residuals that are darker than expected are multiplied by `dark_weight`.
    """
    smooth = smooth_tiles(residuals)
    darkness = -smooth
    darkest = darkness.reshape(len(smooth), -1).argmax(1).astype(np.float32)[:, None]
    rows = np.floor((darkest + 0.5) / TILE_SHAPE[1])
    spread = speck_px2 / (2 * np.pi)
    variance = spread + (RESIDUAL_BLUR_PX**2 + SPECK_BLUR_PX**2)
    depths = np.minimum(compute_maxima(darkness), spread / variance)
    decay = -0.5 / variance[:, None]
    down = depths[:, None] * np.exp((ROW_INDICES - rows) ** 2 * decay)
    across = np.exp((COLUMN_INDICES - (darkest - rows * TILE_SHAPE[1])) ** 2 * decay)
    dark_peaks = compute_maxima(darkness - down[..., None] * across[:, None])
    return np.maximum(dark_weight * dark_peaks, compute_maxima(smooth))
