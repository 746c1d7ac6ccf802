"""Sets of cells of the defect map, and the pixels under them.

A cell is one element of the map, `MAP_STRIDE` pixels square; `cells` is an (n, 2) array of (row, column).
"""

from itertools import pairwise

import cv2
import numpy as np

from engines.runtime.device_array import Array

MAP_STRIDE = 4


def crop_patches(image: Array, cells: Array, side_px: int) -> Array:
    """Return (cell_count, side_px, side_px, channels) patches centred on `cells`, replicating the border."""
    height, width, channel_count = image.shape
    coordinates = MAP_STRIDE * cells[..., None] + ((MAP_STRIDE - side_px) // 2 + np.arange(side_px))
    rows = coordinates[:, 0, :, None].clip(0, height - 1)
    columns = coordinates[:, 1, None].clip(0, width - 1)
    return image.reshape(-1, channel_count).take(rows * width + columns, 0)


def crop_cell_pixels(expected: Array, scan: Array, cells: Array) -> Array:
    """Return both images' pixels in `cells`, as (cell_count, 2, `MAP_STRIDE`, `MAP_STRIDE`, channels)."""
    return np.stack([crop_patches(image, cells, MAP_STRIDE) for image in (expected, scan)], 1)


def pad_cells(cells: np.ndarray, cell_count: int) -> np.ndarray:
    """Return `cells` as int32, followed by (0, 0) up to `cell_count`."""
    padded = np.zeros((cell_count, 2), np.int32)
    padded[: len(cells)] = cells
    return padded


def convert_to_cells(flat_indices: np.ndarray, column_count: int) -> np.ndarray:
    return np.column_stack(np.divmod(flat_indices, column_count))


def concatenate_cells(cell_sets: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the cells of all sets, and the index at which each set starts, for `reduceat`."""
    return np.concatenate(cell_sets), np.cumsum([0, *map(len, cell_sets[:-1])])


def rasterise_cells(cells: np.ndarray) -> np.ndarray:
    """Return the smallest bool mask, with its origin at (0, 0), that is set on `cells`."""
    mask = np.zeros(cells.max(0) + 1, bool)
    mask[tuple(cells.T)] = True
    return mask


def find_connected_components(mask: np.ndarray) -> list[np.ndarray]:
    """Return the cells of each 8-connected component of a 2-D bool `mask`, in raster order."""
    label_count, labels = cv2.connectedComponentsWithAlgorithm(mask.view(np.uint8), 8, cv2.CV_32S, cv2.CCL_WU)
    indices = np.flatnonzero(mask)
    cell_labels = labels.take(indices)
    cells = convert_to_cells(indices[cell_labels.argsort(kind="stable")], mask.shape[1])
    edges = np.bincount(cell_labels, minlength=label_count).cumsum().tolist()
    return [cells[start:stop] for start, stop in pairwise(edges)]
