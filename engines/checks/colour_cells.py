"""The reference and the scan as the mean light of small cells, which blur leaves unchanged."""

from dataclasses import dataclass

import numpy as np

from calibration.colour_space import GAMMA, LIGHT_OF_LEVEL, WHITE_LEVEL
from engines.checks.cell_pooling import average_light, find_cell_maxima, find_cell_minima
from engines.imaging import ops
from engines.registration.aligner import AlignedScan
from engines.runtime.device_array import Array, all_to_host
from engines.runtime.kernel import kernel

CELL_MM = 1.5
# A cell's extremes are taken in a window that is this much wider than the cell.
WINDOW_EXCESS_PX = 3
MIN_LIGHT = 1e-6


@dataclass(frozen=True)
class ColourCells:
    cell_px: int
    # (channels, rows, columns) float32, in linear light. `lightest` is the reference's maximum.
    expected: np.ndarray
    scan: np.ndarray
    lightest: np.ndarray
    # `expected` as uint8 levels, and `scan` as float32 levels.
    expected_levels: np.ndarray
    scan_levels: np.ndarray
    # (rows, columns) float32: the means over the channels.
    expected_grey: np.ndarray
    scan_grey: np.ndarray
    lightest_grey: np.ndarray
    # (rows, columns) uint8: the reference's range of levels in and just around each cell.
    contrast: np.ndarray
    # (rows, columns) bool.
    valid_mask: np.ndarray


def encode_levels(light: Array) -> Array:
    """Convert linear light to levels, as float32 without rounding."""
    return WHITE_LEVEL * np.exp(np.log(np.maximum(light, MIN_LIGHT)) / GAMMA)


def move_channels_first(image: Array) -> Array:
    return image.transpose(2, 0, 1).copy()


@kernel
def compute_colour_cells(rendered: Array, scan: Array, valid_mask: Array, cell_px: int) -> list[Array]:
    """Return the arrays of `ColourCells`, in the order of its fields."""
    window_px = cell_px + WINDOW_EXCESS_PX
    maxima = move_channels_first(find_cell_maxima(rendered, cell_px, window_px))
    minima = move_channels_first(find_cell_minima(rendered, cell_px, window_px))
    expected_light, scan_light = (
        move_channels_first(average_light(image, cell_px)) for image in (rendered, scan)
    )
    lightest = ops.look_up(maxima.ravel(), LIGHT_OF_LEVEL).reshape(maxima.shape)
    return [
        expected_light,
        scan_light,
        lightest,
        ops.saturate(encode_levels(expected_light).reshape(len(maxima), -1)).reshape(maxima.shape),
        encode_levels(scan_light),
        *(light.mean(0) for light in (expected_light, scan_light, lightest)),
        (maxima - minima).max(0),
        find_cell_minima(valid_mask, cell_px, window_px) > 0,
    ]


def measure_cells(aligned: AlignedScan) -> ColourCells:
    cell_px = round(CELL_MM * aligned.px_per_mm)
    arrays = compute_colour_cells(aligned.page.rendered, aligned.scan, aligned.valid_mask, cell_px)
    return ColourCells(cell_px, *all_to_host(*arrays))


def bin_colours(levels: np.ndarray, bin_levels: int) -> np.ndarray:
    """Return the uint16 index of each colour's bin, for uint8 `levels` with channels first."""
    first, *others = levels // bin_levels
    bins = first.astype(np.uint16)
    for channel in others:
        bins = bins * (255 // bin_levels + 1) + channel
    return bins
