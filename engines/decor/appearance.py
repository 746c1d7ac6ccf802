"""Predicts a tile's scan from the aligned artwork, and weights the residual.

One linear model for the whole tile covers ink density, blur and plate register. It cannot fit a defect.
"""

from typing import NamedTuple

import cv2
import numpy as np

from engines.decor.alignment import compute_gradients, warp_crop
from engines.decor.network import CELL_PX, MID_GREY
from engines.imaging import ops
from engines.imaging.order_statistics import compute_median, compute_quantile
from engines.registration.pyramid import convert_to_grey
from engines.runtime.device_array import Array, to_host
from engines.runtime.kernel import kernel

# Below this level, gamma encoding amplifies sensor noise.
DARK_LEVEL = 60
# Residuals at edges are attenuated for a misregistration of up to this much.
MAX_MISREGISTRATION_PX = 0.6
# Chroma counts four times in an edge's gradient: misregistered plates leave a fringe between two hues.
GRADIENT_METRIC = (4 * np.eye(3) - 1).astype(np.float32)
# The terms are filtered with this much artwork from beyond the tile, so that they hold at its border.
PADDING_PX = 4
# The weight of the outermost pixels in a decor without `full_border`.
BORDER_WEIGHT = 0.15
# Optical blur takes at most this fraction of an outermost pixel from beyond the tile.
MAX_BORDER_MIXING = 0.6
# The model is a ridge regression, fitted by IRLS on every 7th row and column.
FIT_SAMPLES = np.s_[1::7, 1::7]
IRLS_ITERATIONS = 3
RIDGE_WEIGHT = 0.02
INTERCEPT_FEATURE = 100.0
BORDER_LINES: tuple[tuple[int | slice, ...], ...] = (np.s_[0, :], np.s_[-1, :], np.s_[:, 0], np.s_[:, -1])


class Appearance(NamedTuple):
    """All are arrays of the runtime."""

    # (height, width, 3) uint8: the artwork, warped onto the tile.
    artwork: Array
    # (height, width, 3) float32: its predicted scan.
    expected: Array
    # (height, width) float32, below 1 at strong edges, and 0 where the repeat is not known.
    edge_weights: Array
    # (2, 3) float32: the mean levels of `artwork` and `expected`.
    mean_colours: Array


@ops.primitive(lambda image: image.mean((0, 1)))
def average_colour(image: Array) -> Array:
    return np.array(cv2.mean(image)[:3], np.float32)


def subtract_colour(image: Array, colour: Array) -> Array:
    """Return `image` minus one `colour`, as float32. NumPy broadcasts a whole row faster than a pixel."""
    values = image.astype(np.float32)
    values -= np.broadcast_to(colour, image.shape[1:]).copy()
    return values


@kernel
def compute_terms(
    crop: Array, flow: Array, tile: Array
) -> tuple[Array, Array, list[Array], Array, Array, list[Array]]:
    """Return the warped artwork, its mean colour, the terms, the gradient energy, samples and border steps.

    The samples are (19, sample_count): the channels of each term and of `tile`, then the gradient energy.
    A border step is the artwork's line just outside the tile, minus the line that a scanner reflects there.
    """
    padded = warp_crop(crop, flow, tile.shape, 1, PADDING_PX)
    interior = slice(PADDING_PX, -PADDING_PX)
    artwork = padded[interior, interior]
    border_steps = [
        lines[outer].astype(np.float32) - lines[inner]
        for lines in (padded[:, interior], padded[interior].swapaxes(0, 1))
        for outer, inner in ((PADDING_PX - 1, PADDING_PX + 1), (-PADDING_PX, -PADDING_PX - 2))
    ]
    mean_colour = average_colour(artwork)
    centred = subtract_colour(padded, mean_colour)
    blurred = ops.blur_gaussian(centred, 7, 1.4)
    dx, dy = compute_gradients(blurred)
    padded_terms = (blurred, centred, dx, dy, ops.multiply(blurred, blurred, 1 / 64))
    terms = [term[interior, interior] for term in padded_terms]
    squares, vertical = (ops.transform(gradient, GRADIENT_METRIC) for gradient in (dx, dy))
    squares *= squares
    squares += vertical * vertical
    gradient_energy = ops.blur_box(convert_to_grey(squares), (3, 3))[interior, interior]
    samples = np.concatenate(
        [image[FIT_SAMPLES].transpose(2, 0, 1) for image in (*terms, tile, gradient_energy[..., None])]
    )
    return artwork, mean_colour, terms, gradient_energy, samples.reshape(len(samples), -1), border_steps


def fit_coefficients(term_samples: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return (3, 16) float32 coefficients, the last being the offsets, and each sample's squared error."""
    features = np.vstack([term_samples, np.full(targets.shape[1], INTERCEPT_FEATURE, np.float32)])
    ridge = RIDGE_WEIGHT * features.shape[1] * np.eye(len(features))
    sample_weights = np.ones(features.shape[1], np.float32)
    for _ in range(IRLS_ITERATIONS):
        weighted = features * sample_weights
        coefficients = np.linalg.solve(weighted @ features.T + ridge, weighted @ targets.T).T.astype(
            np.float32
        )
        squared_errors = ((targets - coefficients @ features) ** 2).mean(0)
        outlier_scale = 6 * compute_median(squared_errors) + 1
        sample_weights = 1 / (1 + (squared_errors / outlier_scale) ** 2)
    coefficients[:, -1] *= INTERCEPT_FEATURE
    return coefficients, squared_errors


def fit_edge_variance_ratio(gradient_energy: np.ndarray, squared_errors: np.ndarray) -> np.float32:
    """Return misregistration² / noise, where the residual's variance is noise + misregistration² × energy."""
    flat_energy, edge_energy = (compute_quantile(gradient_energy, fraction) for fraction in (0.3, 0.9))
    noise_variance = compute_median(squared_errors[gradient_energy <= flat_energy]) + 1
    edge_variance = np.mean(squared_errors[gradient_energy >= edge_energy].clip(0, 50 * noise_variance))
    shift_variance = np.clip(
        (edge_variance - noise_variance) / (edge_energy + 1), 0, MAX_MISREGISTRATION_PX**2
    )
    return np.float32(shift_variance / noise_variance)


@kernel
def predict_scan(
    terms: list[Array], coefficients: Array, gradient_energy: Array, variance_ratio: Array, mean_colour: Array
) -> tuple[Array, Array, Array]:
    """Return `expected`, `edge_weights` and `mean_colours` of an `Appearance`."""
    expected = ops.transform(terms[-1], coefficients[:, -4:])
    for index, term in enumerate(terms[:-1]):
        expected += ops.transform(term, coefficients[:, 3 * index : 3 * index + 3])
    edge_weights = 1 / np.sqrt(1 + gradient_energy * variance_ratio)
    return expected, edge_weights, np.stack([mean_colour, average_colour(expected)])


@kernel
def predict_border(expected: Array, tile: Array, border_steps: list[Array]) -> Array:
    """Add what optical blur mixes into the outermost lines of `expected` from beyond the tile.

    The fraction is fitted per side and channel, since it is 0 where a scanner reflects its own border.
    """

    def predict_line(index: tuple[int | slice, ...], step: Array) -> Array:
        mixing = ((tile[index] - expected[index]) * step).sum(0) / ((step * step).sum(0) + len(step))
        return expected[index] + mixing.clip(-MAX_BORDER_MIXING, MAX_BORDER_MIXING) * step

    top, bottom, left, right = map(predict_line, BORDER_LINES, border_steps)
    rows = np.concatenate([left[1:-1, None], expected[1:-1, 1:-1], right[1:-1, None]], 1)
    return np.concatenate([top[None], rows, bottom[None]])


@kernel
def attenuate_border(edge_weights: Array) -> Array:
    row_weights, column_weights = (
        np.r_[BORDER_WEIGHT, np.ones(side - 2), BORDER_WEIGHT].astype(np.float32)
        for side in edge_weights.shape
    )
    return row_weights[:, None] * edge_weights * column_weights


def upsample_cells(cells: Array, shape: tuple[int, ...]) -> Array:
    """From a 2-D map with a value per cell to one with a value per pixel of `shape`."""
    return cells.take(np.arange(shape[1]) // CELL_PX, 1).take(np.arange(shape[0]) // CELL_PX, 0)


@kernel
def mask_weights(edge_weights: Array, covered_cells: Array) -> Array:
    return edge_weights * upsample_cells(covered_cells, edge_weights.shape)


def fit_appearance(
    crop: Array, flow: Array, tile: Array, covered_cells: np.ndarray | None, full_border: bool
) -> Appearance:
    """`crop` and `tile` are uint8 RGB, and `flow` aligns them. `covered_cells` is that of `PatternMatch`."""
    artwork, mean_colour, terms, gradient_energy, samples, border_steps = compute_terms(crop, flow, tile)
    samples = to_host(samples)
    if covered_cells is not None:
        samples = samples[:, upsample_cells(covered_cells, tile.shape)[FIT_SAMPLES].ravel()]
    coefficients, squared_errors = fit_coefficients(samples[:-4], samples[-4:-1])
    variance_ratio = fit_edge_variance_ratio(samples[-1], squared_errors)
    expected, edge_weights, mean_colours = predict_scan(
        terms, coefficients, gradient_energy, variance_ratio, mean_colour
    )
    if full_border:
        expected = predict_border(expected, tile, border_steps)
    else:
        edge_weights = attenuate_border(edge_weights)
    if covered_cells is not None:
        edge_weights = mask_weights(edge_weights, covered_cells)
    return Appearance(artwork, expected, edge_weights, mean_colours)


@kernel
def merge_predictions(first: list[Array], second: list[Array], first_cells: Array) -> tuple[Array, Array]:
    """Each list is `expected` and `edge_weights`. Uses `first` in `first_cells`, and `second` elsewhere."""
    mask = upsample_cells(first_cells, first[1].shape)
    return np.where(mask[..., None], first[0], second[0]), np.where(mask, first[1], second[1])


@kernel
def compute_residual(tile: Array, expected: Array, edge_weights: Array) -> Array:
    """`tile - expected`, attenuated at edges and in dark areas, as uint8 RGB centred on MID_GREY."""
    residual = np.minimum(expected, DARK_LEVEL)
    residual *= ops.merge_channels([edge_weights] * 3)
    residual *= tile - expected
    return ops.add_weighted(residual, 1 / DARK_LEVEL, residual, 0, MID_GREY, np.uint8)
