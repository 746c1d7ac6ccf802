"""The detector's input: the expected image and the aligned scan, photometrically matched."""

from typing import NamedTuple

import numpy as np

from engines.imaging import ops
from engines.imaging.parallel import DEFAULT_THREAD_COUNT
from engines.imaging.warp import get_pixel_centres
from engines.photometric.appearance_model import Appearance, fit_appearance, predict_appearance
from engines.preprocessing.uncalibrated import estimate_rendering, remove_shading
from engines.registration.aligner import AlignedScan
from engines.runtime.device_array import Array
from engines.runtime.kernel import kernel

# The warp is smooth, so it is evaluated on a grid of this spacing and interpolated.
GRID_SPACING_PX = 8
# The mean of a pixel's left and right neighbours, minus the pixel.
NEIGHBOUR_DIFFERENCE_KERNEL = np.array([[0.5, -1, 0.5]], np.float32)


class BlindPixels(NamedTuple):
    # (1, raw columns, channels) float32: nonzero on the sensor's blind pixels.
    column_weights: np.ndarray
    # (rows, columns) float32: the raw scan's x, on a grid that spans the page.
    raw_columns: np.ndarray


def locate_blind_pixels(aligned: AlignedScan) -> BlindPixels | None:
    if aligned.blind_mask is None:
        return None
    width, height = size = aligned.page.rendered_size
    grid = get_pixel_centres((width // GRID_SPACING_PX, height // GRID_SPACING_PX), size)
    raw_columns = aligned.map_to_raw_scan(grid.reshape(-1, 2))[:, 0].astype(np.float32)
    # Downscaling narrows the column (one power of the scale) and the step to its neighbours (two more).
    column_weights = aligned.blind_mask[None] * np.float32(aligned.scan_scale**3)
    return BlindPixels(column_weights, raw_columns.reshape(grid.shape[:2]))


def simulate_blind_pixels(expected: Array, blind_pixels: BlindPixels) -> Array:
    """Interpolate `expected` across blind pixels, as the scan was, or type there looks streaked."""
    raw_columns = ops.resize(blind_pixels.raw_columns, expected.shape[1::-1])
    weights = ops.remap(blind_pixels.column_weights, ops.merge_channels([raw_columns, 0 * raw_columns]))
    correction = weights * ops.correlate(expected, NEIGHBOUR_DIFFERENCE_KERNEL, np.float32)
    return ops.add_weighted(expected, 1, correction, 1, dtype=np.uint8)


def match_levels(aligned: AlignedScan) -> tuple[Array, Array]:
    """Return the reference and the scan, (height, width, channels) uint8, in the same levels.

    Without a colour table, the levels are estimated from the scan.
    """
    if aligned.page.calibrated:
        return aligned.page.rendered, aligned.scan
    is_bilevel = aligned.bilevel_grey_mask is not None
    rendered = estimate_rendering(aligned.page.rendered, aligned.scan, aligned.valid_mask, is_bilevel)
    return rendered, remove_shading(aligned.scan, rendered, aligned.valid_mask, aligned.px_per_mm)


@kernel
def render_detector_input(
    rendered: Array,
    scan: Array,
    valid_mask: Array,
    appearance: Appearance,
    blind_pixels: BlindPixels | None,
    thread_count: int,
) -> tuple[Array, Array]:
    expected = predict_appearance(rendered, appearance, thread_count)
    if blind_pixels:
        expected = simulate_blind_pixels(expected, blind_pixels)
    scan = ops.select_by_mask(valid_mask, scan, expected)
    if scan.shape[2] == 1:
        return ops.merge_channels([expected[..., 0]] * 3), ops.merge_channels([scan[..., 0]] * 3)
    return expected, scan


def prepare_detector_input(
    aligned: AlignedScan,
    matched_levels: tuple[Array, Array] | None = None,
    thread_count: int = DEFAULT_THREAD_COUNT,
) -> tuple[Array, Array]:
    """Return the expected image and the scan, (height, width, 3) uint8 and equal outside `valid_mask`.

    They are on the same runtime as the arrays of `aligned`.
    """
    rendered, scan = matched_levels or match_levels(aligned)
    appearance = fit_appearance(rendered, scan, aligned.valid_mask)
    return render_detector_input(
        rendered, scan, aligned.valid_mask, appearance, locate_blind_pixels(aligned), thread_count
    )
