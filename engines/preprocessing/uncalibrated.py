"""Colour and shading estimated from the sheet itself. They absorb more faults than a calibration would.

Images are (height, width, channels) uint8, and `valid_mask` is (height, width) uint8. All are on the runtime.
"""

from functools import lru_cache

import cv2
import numpy as np
from scipy import ndimage

from calibration.colour_table import build_lattice, fit_colour_table, group_by_colour
from engines.imaging import ops
from engines.preprocessing.reference import apply_colour_table
from engines.runtime.device_array import Array, all_to_host, to_host
from engines.runtime.kernel import kernel

SAMPLE_COUNT = 30_000
MAX_COLOURS = 160
# A colour that is more levels than this from the linear model is a fault, and is left out of the fit.
MAX_LIGHTER_LEVELS = 70
MAX_DARKER_LEVELS = 140
# The linear model's black is the darkest colour in the scan, but no lighter than print usually is.
MAX_BLACK_LEVEL = 40.0
ANCHOR_SMOOTHING = 2.0
MIDTONE_RANGE = (75, 215)
# Shading is measured on cells of this size, and median-filtered over this window.
SHADING_CELL_MM = 2
SHADING_WINDOW_MM = 24
SHADING_GAIN_RANGE = (0.75, 1.25)


@kernel
def count_levels(scan: Array) -> Array:
    """Return the numbers of inked, of black and of flat grey pixels among one in nine of a grey `scan`."""
    plane = scan[..., 0]
    is_flat = ops.dilate(plane, (3, 3))[::3, ::3] - ops.erode(plane, (3, 3))[::3, ::3] < 16
    levels = plane[::3, ::3]
    return np.stack([levels < 200, levels < 16, is_flat & (levels > 24) & (levels < 232)]).sum((1, 2))


def is_bilevel(scan: Array) -> bool:
    """Return whether the scanner gave only black and white. Warping would turn a dither into flat grey."""
    if scan.shape[2] != 1:
        return False
    inked_count, black_count, flat_grey_count = to_host(count_levels(scan))
    return bool(black_count > 0.35 * inked_count and flat_grey_count < 0.01 * inked_count)


@kernel
def find_midtone_areas(artwork: Array) -> Array:
    """Return a bool mask of the midtone areas, which a bilevel scanner may turn black, white or speckled."""
    tone = ops.convert_to_luma(artwork) if artwork.shape[2] == 3 else artwork[..., 0]
    mask = ((tone >= MIDTONE_RANGE[0]) & (tone <= MIDTONE_RANGE[1])).astype(np.uint8)
    # An opening of 3 × 3, and a margin of 2 pixels.
    return ops.dilate(ops.erode(mask, (3, 3)), (7, 7)) > 0


@lru_cache(maxsize=4)
def draw_sample_indices(pixel_count: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).integers(pixel_count, size=SAMPLE_COUNT))


@kernel
def sample_colours(artwork: Array, scan: Array, valid_mask: Array) -> tuple[Array, list[Array]]:
    """Return the blurred `artwork`, and (`SAMPLE_COUNT`, channels) pixels of it, `scan` and `valid_mask`."""
    # In float32, since OpenCV's 8-bit weights would give the runtimes different colours to fit.
    blurred = ops.saturate(ops.blur_gaussian(artwork.astype(np.float32), 5, 0.55))
    indices = draw_sample_indices(valid_mask.size)
    return blurred, [
        image.reshape(valid_mask.size, -1).take(indices, 0) for image in (blurred, scan, valid_mask)
    ]


@kernel
def apply_tone_curves(artwork: Array, curves: Array) -> Array:
    """Map grey `artwork` through each of the (channels, 256) uint8 `curves`."""
    return ops.merge_channels([ops.look_up(artwork[..., 0], curve) for curve in curves])


def estimate_rendering(artwork: Array, scan: Array, valid_mask: Array, is_scan_bilevel: bool) -> Array:
    """Return `artwork` mapped through a colour table that is fitted to the aligned `scan`."""
    blurred, samples = sample_colours(artwork, scan, valid_mask)
    artwork_samples, scan_samples, valid_samples = all_to_host(*samples)
    is_valid = valid_samples[:, 0] > 0
    colours, measured, counts = group_by_colour(
        artwork_samples[is_valid], scan_samples[is_valid], 12, MAX_COLOURS
    )

    def convert_to_scan_channels(colours: np.ndarray) -> np.ndarray:
        return colours if colours.shape[1] == scan.shape[2] else colours.mean(1, keepdims=True)

    # A linear model, measured = black + gain × tone, whose gain is fitted mainly to the lightest colours.
    tones = np.broadcast_to(convert_to_scan_channels(colours), measured.shape) / 255
    weights = (counts[:, None] ** 0.5 * tones**4).clip(1e-9)
    black = min(MAX_BLACK_LEVEL, measured.min())
    gain = (weights * (measured - black)).sum(0) / (weights * tones).sum(0).clip(1e-6)
    residuals = measured - black - gain * tones
    is_inlier = is_scan_bilevel | ((residuals < MAX_LIGHTER_LEVELS) & (residuals > -MAX_DARKER_LEVELS)).all(1)
    # Anchors from the linear model constrain the table where the page has no colours.
    anchors = build_lattice(3, artwork.shape[2])
    colours = np.vstack([colours[is_inlier], anchors + 0.01])
    measured = np.vstack([measured[is_inlier], black + gain * convert_to_scan_channels(anchors) / 255])
    smoothing = np.r_[1e-3 + 0.3 / counts[is_inlier], np.full(len(anchors), ANCHOR_SMOOTHING)]
    if artwork.shape[2] == 3:
        return apply_colour_table(blurred, fit_colour_table(colours, measured, smoothing, 13).mosaic)
    curves = fit_colour_table(colours, measured, smoothing, 256).nodes.T
    return apply_tone_curves(blurred, cv2.convertScaleAbs(curves))


@kernel
def average_cells(images: tuple[Array, ...], cell_px: int) -> list[Array]:
    """Return each image's (rows, columns) float32 means over all channels, on whole cells only."""
    rows, columns = (side // cell_px for side in images[0].shape[:2])
    crops = (np.atleast_3d(image[: rows * cell_px, : columns * cell_px]) for image in images)
    return [ops.resize(crop, (columns, rows), cv2.INTER_AREA).astype(np.float32).mean(2) for crop in crops]


@kernel
def scale_levels(scan: Array, row_factors: Array, column_factors: Array) -> Array:
    """Multiply `scan` by the (height,) and (width,) float32 factors."""
    height, width, channel_count = scan.shape
    element_factors = column_factors.take(np.arange(width).repeat(channel_count))
    factors = row_factors[:, None] * element_factors
    return ops.multiply(scan.reshape(height, -1), factors, dtype=np.uint8).reshape(scan.shape)


def estimate_gain_profile(ratios: np.ndarray) -> np.ndarray:
    """Return the smoothed median of each column of `ratios`, which is NaN where it is unknown."""
    counts = np.count_nonzero(~np.isnan(ratios), 0)
    known_columns = np.flatnonzero(counts)
    if not len(known_columns):
        return np.ones(len(counts))
    # NaN sorts last.
    medians = np.take_along_axis(np.sort(ratios, 0), np.stack([(counts - 1) // 2, counts // 2]), 0).mean(0)
    filled = np.interp(np.arange(len(counts)), known_columns, medians[known_columns])
    filtered = ndimage.median_filter(filled, SHADING_WINDOW_MM // SHADING_CELL_MM + 1, mode="reflect")
    return ndimage.uniform_filter1d(filtered, 3).clip(*SHADING_GAIN_RANGE)


def remove_shading(scan: Array, rendered: Array, valid_mask: Array, px_per_mm: float) -> Array:
    """Return `scan` without its smooth gain, across and along the sheet, relative to `rendered`."""
    cell_px = max(1, min(round(SHADING_CELL_MM * px_per_mm), min(valid_mask.shape) // 2))
    measured, expected, coverage = all_to_host(*average_cells((scan, rendered, valid_mask), cell_px))
    is_unusable = (coverage < 254.5) | (expected < 0.5 * expected.max())
    ratios = np.where(is_unusable, np.nan, (measured + 1) / (expected + 1))
    column_gains = estimate_gain_profile(ratios)
    row_gains = estimate_gain_profile((ratios / column_gains).T)
    row_factors, column_factors = (
        np.interp((np.arange(length_px) + 0.5) / cell_px - 0.5, np.arange(len(gains)), 1 / gains).astype(
            np.float32
        )
        for length_px, gains in zip(valid_mask.shape, (row_gains, column_gains), strict=True)
    )
    return scale_levels(scan, row_factors, column_factors)
