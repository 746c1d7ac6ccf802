"""Nonlinear renderings of a page's strokes, which the appearance model blends."""

import cv2
import numpy as np

from engines.imaging import ops
from engines.registration.pyramid import convert_to_grey
from engines.runtime.device_array import Array

VARIANT_COUNT = 8
# Twice the log of each level, whose `exp` is an intensity. The offset limits the density of black.
LOG_INTENSITIES = 2 * np.log(np.arange(256, dtype=np.float32) + 6)


def create_gaussian_filter(sigma: float) -> np.ndarray:
    """Return (3, 3) float32 weights that sum to 1."""
    weights = cv2.getGaussianKernel(3, sigma, cv2.CV_32F)
    return weights @ weights.T


OPTICAL_FILTER = create_gaussian_filter(0.7)
BLEED_FILTER = create_gaussian_filter(0.6)


@ops.primitive(np.sqrt)
def compute_square_root(image: Array) -> Array:
    return cv2.sqrt(image).reshape(image.shape)


def decode_gamma(image: Array) -> Array:
    """Convert uint8 levels to float32 intensity with gamma 2, which is close to the true one and faster."""
    return ops.multiply(image, image, dtype=np.float32)


def build_stroke_variants(rendered: Array) -> list[Array]:
    """Return `VARIANT_COUNT` float32 planes from the (height, width, channels) uint8 `rendered`.

    All channels share them. The first is the page's grey under the optics' blur.
    """
    grey = convert_to_grey(rendered)
    # Optics blur in linear intensity, which lightens thin dark strokes.
    intensity = ops.correlate(decode_gamma(grey), OPTICAL_FILTER)
    blurred = compute_square_root(intensity)
    # Ink bleed is a blur of density, which darkens them.
    bleed_intensity = np.exp(ops.correlate(ops.look_up(grey, LOG_INTENSITIES), BLEED_FILTER))
    ink_bleed = compute_square_root(ops.correlate(bleed_intensity, OPTICAL_FILTER))
    ink_spread = compute_square_root(ops.correlate(decode_gamma(ops.erode(grey, ops.CROSS)), OPTICAL_FILTER))
    # Small type may print heavier than large type, so thin strokes need a term of their own.
    closed = ops.erode(ops.dilate(grey, ops.CROSS), ops.CROSS)
    without_hairlines = ops.correlate(closed.astype(np.float32), OPTICAL_FILTER)
    defocus = ops.blur_gaussian(blurred, 7, 1.5)
    flare = compute_square_root(ops.blur_box(intensity, (9, 9)))
    # Inks overlap at an edge between two hues too, where the grey may be flat.
    planes = ops.split_channels(rendered)
    red_minus_green = planes[0].astype(np.float32) - planes[len(planes) // 2]
    hue_edges = ops.dilate(red_minus_green, (3, 3))
    return [blurred, ink_bleed, ink_spread, without_hairlines, defocus, flare, hue_edges, intensity]


def subtract_flat_responses(variants: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Return (`VARIANT_COUNT`, n) differences, in levels, of `variants` from the (channels, n) page `levels`.

    The first is the optics' nonlinearity. On a flat colour each is constant, except the last: the midtones.
    """
    blurred, *grey_variants, hue_edges, intensity = variants
    red_minus_green = levels[0] - levels[len(levels) // 2]
    return np.vstack(
        [
            blurred - levels.mean(0),
            grey_variants - blurred,
            hue_edges - red_minus_green,
            intensity / 255 - blurred,
        ]
    )
