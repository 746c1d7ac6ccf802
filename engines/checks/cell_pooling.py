"""Primitives that reduce an image to square cells. Rows and columns beyond the last whole cell are dropped.

Each reduces the rows first, which needs no transpose or crop of the whole image.
"""

from typing import Any

import cv2
import numpy as np

from calibration.colour_space import GAMMA, WHITE_LEVEL, convert_to_light
from engines.checks.base import get_cell_centres
from engines.imaging import ops
from engines.registration.pyramid import convert_to_grey
from engines.runtime.device_array import Array
from engines.runtime.tracing import FLOAT, TracedArray

# Rows of cells that are converted to light at once, so that the float32 values stay in the CPU's cache.
STRIP_CELLS = 8


def _trace_pooling(
    image: TracedArray, operator: str, shape: tuple[int, int], **attributes: Any
) -> TracedArray:
    """Pool `image` to `shape`, as one plane in which the channels are interleaved."""
    return image.reshape(1, 1, len(image), -1).apply(operator, shape=(1, 1, *shape), **attributes)[0, 0]


def _trace_block_means(image: TracedArray, height: int, width: int) -> TracedArray:
    shape = len(image) // height, image.size // len(image) // width
    window = [height, width]
    return _trace_pooling(image.astype(FLOAT), "AveragePool", shape, kernel_shape=window, strides=window)


def _trace_cell_means(image: TracedArray, cell_px: int) -> TracedArray:
    if image.ndim == 2:
        return _trace_block_means(image, cell_px, cell_px)
    rows, columns = len(image) // cell_px, image.shape[1] // cell_px
    strips = _trace_block_means(image, cell_px, 1)[:, : columns * cell_px * image.shape[2]]
    return strips.reshape(rows, columns, cell_px, -1).mean(2)


def _average_rows(image: np.ndarray, cell_px: int) -> np.ndarray:
    rows = len(image) // cell_px
    weights = np.full(cell_px, 1 / cell_px, np.float32)
    return (weights @ image[: rows * cell_px].reshape(rows, cell_px, -1)).reshape(rows, *image.shape[1:])


def _average_columns(image: np.ndarray, cell_px: int) -> np.ndarray:
    columns = image.shape[1] // cell_px
    return ops.resize(image[:, : columns * cell_px], (columns, len(image)), cv2.INTER_AREA)


@ops.primitive(_trace_cell_means)
def average_cells(image: Array, cell_px: int) -> Array:
    """Return the mean of each cell of a float32 `image`."""
    return _average_columns(_average_rows(image, cell_px), cell_px)


@ops.primitive(lambda image, cell_px: average_cells(image**GAMMA, cell_px) * WHITE_LEVEL**-GAMMA)
def average_light(image: Array, cell_px: int) -> Array:
    """Return the float32 mean linear light of each cell of a uint8 `image`."""
    strip_px = STRIP_CELLS * cell_px
    strips = (image[top : top + strip_px] for top in range(0, len(image) - cell_px + 1, strip_px))
    row_means = np.concatenate([_average_rows(convert_to_light(strip), cell_px) for strip in strips])
    return _average_columns(row_means, cell_px)


@ops.primitive(lambda image, cell_px: _trace_block_means(image, cell_px, cell_px * image.shape[2]))
def average_grey(image: Array, cell_px: int) -> Array:
    """Return each cell's float32 mean level, to within rounding, of a 3-D uint8 `image`."""
    rows, columns = len(image) // cell_px, image.shape[1] // cell_px
    cropped = convert_to_grey(image)[: rows * cell_px, : columns * cell_px]
    grey = cropped if cell_px == 1 else ops.resize(cropped, (columns, rows), cv2.INTER_AREA)
    return grey.astype(np.float32)


def _trace_cell_maxima(image: TracedArray, cell_px: int, window_px: int) -> TracedArray:
    def pool_rows(array: TracedArray) -> TracedArray:
        row_count = len(array) // cell_px
        pads = [window_px // 2 - cell_px // 2, 0, (window_px - 1) // 2 - (cell_px - 1) // 2, 0]
        shape = row_count, array.size // len(array)
        maxima = _trace_pooling(
            array, "MaxPool", shape, kernel_shape=[window_px, 1], strides=[cell_px, 1], pads=pads
        )
        return maxima.reshape(row_count, *array.shape[1:]).swapaxes(0, 1)

    return pool_rows(pool_rows(image))


def _filter_at_cell_centres(operation: Any, image: np.ndarray, cell_px: int, window_px: int) -> np.ndarray:
    rows, columns = get_cell_centres(cell_px, (len(image) // cell_px, image.shape[1] // cell_px))
    return operation(operation(image, (1, window_px))[rows], (window_px, 1))[:, columns]


@ops.primitive(_trace_cell_maxima)
def find_cell_maxima(image: Array, cell_px: int, window_px: int) -> Array:
    """Return the maximum of a uint8 `image` in a square of `window_px` ≥ `cell_px` around each cell."""
    return _filter_at_cell_centres(ops.dilate, image, cell_px, window_px)


@ops.primitive(lambda image, *sizes: _trace_cell_maxima(image.apply("Neg"), *sizes).apply("Neg"))
def find_cell_minima(image: Array, cell_px: int, window_px: int) -> Array:
    return _filter_at_cell_centres(ops.erode, image, cell_px, window_px)
