"""The network's scores for each tile of a scan. Of a good scan, only the peaks are copied to the host."""

from dataclasses import dataclass
from itertools import chain

import cv2
import numpy as np

from engines.decor.appearance import average_colour, upsample_cells
from engines.decor.network import (
    CELL_PX,
    MAX_OUTPUT_CHANNELS,
    MID_GREY,
    NOZZLE_CHANNELS,
    require_finite_total,
)
from engines.imaging import ops
from engines.runtime.device_array import Array, all_to_host, to_host
from engines.runtime.kernel import kernel

UNREPORTED_HEAT = -1.0
CONTEXT_WINDOW_CELLS = (7, 7)
DEFECT_WINDOW_CELLS = (21, 21)


@dataclass(frozen=True)
class ScoredTile:
    """Tiles overlap, and each contributes only its core. Each `Array` is on the runtime."""

    # The tile's (top, left), and its core's [[top, left], [bottom, right]], in scan pixels.
    corner: np.ndarray
    core: np.ndarray
    # (height, width, 3) uint8.
    network_input: Array
    # (2, cell_rows, cell_columns) float32: spots, then nozzles.
    heat_maps: Array
    # (channels,) float32: the maxima in the core.
    peaks: Array
    # The sum of the network's whole output.
    total: Array
    # For the `texture` scores of a partly matched tile: the cells that its `remainder` scores cover.
    skipped_cells: np.ndarray | None


@kernel
def reduce_channels(cells: Array, reported_mask: Array) -> tuple[Array, Array, Array]:
    """Return `heat_maps`, `peaks` and `total` of a `ScoredTile`."""
    heat = np.where(reported_mask, cells, UNREPORTED_HEAT)
    is_nozzle = np.isin(np.arange(len(cells)), NOZZLE_CHANNELS)
    heat_maps = [heat.take(np.flatnonzero(mask), 0).max(0) for mask in (~is_nozzle, is_nozzle)]
    return np.stack(heat_maps), heat.max((1, 2)), cells.sum()


def score_tile(
    cells: Array,
    network_input: Array,
    corner: np.ndarray,
    core: np.ndarray,
    context_lines: int,
    gap_cells: np.ndarray | None,
    skipped_cells: np.ndarray | None = None,
) -> ScoredTile:
    """Of the network's `cells`, these go unreported: the scan's first `context_lines` rows, the scan's
    `gap_cells`, and the tile's `skipped_cells`.
    """
    reported_mask = np.zeros(cells.shape[1:], bool)
    reported_mask[make_slices(core - corner, CELL_PX)] = True
    reported_mask[: max(0, context_lines - corner[0]) // CELL_PX] = False
    if gap_cells is not None:
        core_gap_cells = gap_cells[make_slices(core, CELL_PX)]
        reported_mask[make_slices(core - corner, CELL_PX)] &= ~core_gap_cells
    if skipped_cells is not None:
        reported_mask[: len(skipped_cells), : skipped_cells.shape[1]] &= ~skipped_cells
    return ScoredTile(corner, core, network_input, *reduce_channels(cells, reported_mask), skipped_cells)


def read_channel_peaks(tiles: list[ScoredTile]) -> np.ndarray:
    """Return the maximum of each output channel over `tiles`. Raise `EngineError` if one is not finite."""
    arrays = all_to_host(*chain.from_iterable((tile.peaks, tile.total) for tile in tiles))
    channel_peaks = np.full(MAX_OUTPUT_CHANNELS, -np.inf)
    for peaks, total in zip(arrays[::2], arrays[1::2], strict=True):
        require_finite_total(total)
        target: np.ndarray = channel_peaks[: len(peaks)]
        np.maximum(target, peaks, out=target)
    return channel_peaks


def stitch_heat_maps(tiles: list[ScoredTile]) -> np.ndarray:
    """Return (2, cell_rows, cell_columns) float32 for the whole scan."""
    heat_maps = np.full((2, *-(-tiles[-1].core[1] // CELL_PX)), -np.inf, np.float32)
    for tile, maps in zip(tiles, all_to_host(*(tile.heat_maps for tile in tiles)), strict=True):
        rows, columns = make_slices(tile.core - tile.corner, CELL_PX)
        source: np.ndarray = maps[:, rows, columns]
        rows, columns = make_slices(tile.core, CELL_PX)
        target: np.ndarray = heat_maps[:, rows, columns]
        np.maximum(target, source, out=target)
    return heat_maps


def stitch_network_inputs(tiles: list[ScoredTile], min_heat: float) -> np.ndarray:
    """Return (height, width, 3) uint8 for the whole scan.

    A partly matched tile shows its residual, and its texture only around cells whose heat exceeds both
    `min_heat` and that of the residual nearby.
    """
    image = np.empty((*tiles[-1].core[1], 3), np.uint8)
    network_inputs = all_to_host(*(tile.network_input for tile in tiles))
    for index, (tile, pixels) in enumerate(zip(tiles, network_inputs, strict=True)):
        core_pixels = make_slices(tile.core - tile.corner)
        if tile.skipped_cells is None:
            image[make_slices(tile.core)] = pixels[core_pixels]
        else:
            # The residual of the same tile precedes it. Centring on its grey avoids a step between the two.
            centred = cv2.add(pixels[core_pixels], (*(MID_GREY - average_colour(pixels)).tolist(), 0))
            residual_heat, heat = (to_host(each.heat_maps).max(0) for each in (tiles[index - 1], tile))
            is_hot = heat > np.maximum(min_heat, ops.dilate(residual_heat, DEFECT_WINDOW_CELLS))
            is_shown = ops.dilate(is_hot.astype(np.uint8), CONTEXT_WINDOW_CELLS).astype(bool)
            mask = upsample_cells(is_shown, pixels.shape) & ~upsample_cells(tile.skipped_cells, pixels.shape)
            np.copyto(image[make_slices(tile.core)], centred, where=mask[core_pixels][..., None])
    return image


def make_slices(corners: np.ndarray, unit_px: int = 1) -> tuple[slice, ...]:
    """Row and column slices for `corners`, [[top, left], [bottom, right]], in `unit_px` and rounded up."""
    return tuple(map(slice, *(-(-corners // unit_px))))
