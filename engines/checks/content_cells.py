"""The band-passed reference and scan, as the mean energies and products of small cells.

The band-pass removes tone and halftone screens. All results are (rows, columns) float32, in squared levels.
"""

from functools import reduce
from itertools import product
from math import ceil
from typing import Literal, NamedTuple

import cv2
import numpy as np

from engines.checks.cell_pooling import average_cells, average_grey, find_cell_minima
from engines.imaging import ops
from engines.runtime.device_array import Array
from engines.runtime.kernel import kernel

MAX_PX_PER_MM = 5.5
NOISE_BLUR_MM = 0.22
TONE_WINDOW_MM = 1.3
CELL_MM = 1.5
OPTICAL_BLUR_PX = 0.7
FURTHER_BLUR_MM = 0.3
WINDOW_CELLS = 3
# How far ink may spread into a neighbouring pixel.
MAX_SPREAD_FRACTION = 0.6
# A rasteriser draws a hairline a whole pixel wide, so the print may lack this fraction of its contrast.
MAX_THINNING_FRACTION = 0.65

StrokeWeight = Literal["normal", "spread", "thinned"]


class Sampling(NamedTuple):
    """The images are reduced by the factor `reduction`. `px_per_mm` and `cell_px` apply to the result."""

    reduction: int
    px_per_mm: float
    cell_px: int

    @classmethod
    def from_resolution(cls, working_px_per_mm: float) -> "Sampling":
        reduction = ceil(working_px_per_mm / MAX_PX_PER_MM)
        px_per_mm = working_px_per_mm / reduction
        return cls(reduction, px_per_mm, round(CELL_MM * px_per_mm))

    @property
    def tone_window_px(self) -> int:
        return max(3, round(TONE_WINDOW_MM * self.px_per_mm) | 1)


class Planes(NamedTuple):
    """Reduced float32 images: the grey reference, the band-passed scan, and 1 where that is inspected."""

    sharp_reference: Array
    scan: Array
    inside: Array


class Comparison(NamedTuple):
    """The reference's `energy` and its `products` with the scan, in each cell and in the window around it."""

    energy: Array
    products: Array
    window_energy: Array
    window_products: Array


def pool_cells(cells: Array) -> Array:
    return np.maximum(ops.blur_box(cells, (WINDOW_CELLS, WINDOW_CELLS)), 0)


def _trace_blur_difference(image: Array, sigma_px: float, window_px: int) -> Array:
    weights = cv2.getGaussianKernel(3, sigma_px)
    return ops.correlate(image, np.pad(weights * weights.T, window_px // 2 - 1) - 1 / window_px**2)


@ops.primitive(_trace_blur_difference)
def subtract_blurs(image: Array, sigma_px: float, window_px: int) -> Array:
    """Return a float32 `image` under a 3 × 3 Gaussian blur, minus its mean in a square of `window_px`."""
    weights = np.full(window_px, 1 / window_px, np.float32)
    difference = cv2.GaussianBlur(image, (3, 3), sigma_px)
    difference -= cv2.sepFilter2D(image, -1, weights, weights)
    return difference


def apply_band_pass(image: Array, inside: Array, sampling: Sampling) -> Array:
    filtered = subtract_blurs(image, NOISE_BLUR_MM * sampling.px_per_mm, sampling.tone_window_px)
    filtered *= inside
    return filtered


def filter_reference(sharp_reference: Array, inside: Array, sampling: Sampling) -> Array:
    """Blur as the optics do, in linear intensity with a gamma of 2, and apply the band-pass."""
    blurred = np.sqrt(ops.blur_gaussian(sharp_reference * sharp_reference, 5, OPTICAL_BLUR_PX))
    return apply_band_pass(blurred, inside, sampling)


@kernel
def compare_cells(
    reference: Array, scan: Array, valid_mask: Array, sampling: Sampling
) -> tuple[Planes, Comparison, Array, Array]:
    """Also return the scan's energy in each cell and in the window around it."""
    window_px = sampling.reduction * sampling.tone_window_px
    inside = (find_cell_minima(valid_mask, sampling.reduction, window_px) > 0).astype(np.float32)
    sharp_reference = average_grey(reference, sampling.reduction)
    filtered_scan = apply_band_pass(average_grey(scan, sampling.reduction), inside, sampling)
    filtered = filter_reference(sharp_reference, inside, sampling)
    energy, products, scan_energy = (
        average_cells(first * second, sampling.cell_px)
        for first, second in ((filtered, filtered), (filtered, filtered_scan), (filtered_scan, filtered_scan))
    )
    comparison = Comparison(energy, products, pool_cells(energy), pool_cells(products))
    return Planes(sharp_reference, filtered_scan, inside), comparison, scan_energy, pool_cells(scan_energy)


def thin_hairlines(image: Array) -> Array:
    """Lighten the pixels of a float32 `image` that are darker than both neighbours on either axis."""
    padded = np.pad(image, 1, "reflect")
    across = np.minimum(padded[1:-1, :-2], padded[1:-1, 2:])
    down = np.minimum(padded[:-2, 1:-1], padded[2:, 1:-1])
    return image + MAX_THINNING_FRACTION * np.maximum(np.maximum(across, down) - image, 0)


@kernel
def compare_with_shifts(planes: Planes, sampling: Sampling, weight: StrokeWeight) -> tuple[Comparison, Array]:
    """Compare at the best 1 px shift, unless thinned. Also return the energy under further blur."""
    sharp = planes.sharp_reference
    if weight == "thinned":
        sharp = thin_hairlines(sharp)
    elif weight == "spread":
        sharp = ops.add_weighted(
            sharp, 1 - MAX_SPREAD_FRACTION, ops.erode(sharp, ops.CROSS), MAX_SPREAD_FRACTION
        )
    reference = filter_reference(sharp, planes.inside, sampling)
    blurred = ops.blur_gaussian(reference, 0, FURTHER_BLUR_MM * sampling.px_per_mm)
    height, width = reference.shape
    padded = np.pad(planes.scan, 1)
    # A thinned line has so little energy that a shift would let a neighbour's edge imitate it.
    shifts = [(1, 1)] if weight == "thinned" else product(range(3), repeat=2)
    products = [
        average_cells(reference * padded[y : y + height, x : x + width], sampling.cell_px) for y, x in shifts
    ]
    energy = average_cells(reference * reference, sampling.cell_px)
    comparison = Comparison(
        energy,
        reduce(np.maximum, products),
        pool_cells(energy),
        reduce(np.maximum, map(pool_cells, products)),
    )
    return comparison, average_cells(blurred * blurred, sampling.cell_px)
