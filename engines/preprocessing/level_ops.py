"""Primitives on whole uint8 scans."""

import cv2
import numpy as np

from engines.imaging import ops
from engines.runtime.device_array import Array
from engines.runtime.tracing import FLOAT, INT, TracedArray, convert_operand

# OpenCV's maximum channel count. `cv2.LUT` applies a separate table to each channel.
BLOCK_COLUMNS = 128
# A block of this height stays in the cache.
BLOCK_LINES = 512


def stack_bands(bands: list[Array]) -> Array:
    """Concatenate along axis 0. A single band is not copied."""
    return np.concatenate(bands) if len(bands) > 1 else bands[0]


def _trace_column_look_up(samples: TracedArray, tables: TracedArray) -> TracedArray:
    return tables.apply("GatherElements", samples.astype(INT), shape=samples.shape, axis=0)


@ops.primitive(_trace_column_look_up)
def look_up_by_column(samples: Array, tables: Array) -> Array:
    """Map each column of the (lines, columns) `samples` through its column of the (256, columns) `tables`."""
    levels = np.empty(samples.shape, np.uint8)
    for left in range(0, samples.shape[1], BLOCK_COLUMNS):
        columns = np.s_[left : left + BLOCK_COLUMNS]
        table = tables[:, None, columns].copy()
        for top in range(0, len(samples), BLOCK_LINES):
            block = samples[top : top + BLOCK_LINES, None, columns].copy()
            levels[top : top + BLOCK_LINES, columns] = cv2.LUT(block, table, block)[:, 0]
    return levels


def _trace_column_replacement(samples: TracedArray, columns: Array, values: TracedArray) -> TracedArray:
    indices = convert_operand(np.broadcast_to(columns, values.shape), INT)
    return samples.apply("ScatterElements", indices, values, axis=1)


@ops.primitive(_trace_column_replacement)
def replace_columns(samples: Array, columns: Array, values: Array) -> Array:
    """Return a copy of the 2-D `samples` whose (n,) `columns` hold the (lines, n) `values`."""
    replaced = samples.copy()
    replaced[:, columns] = values
    return replaced


def _trace_block_means(image: TracedArray, side: int) -> TracedArray:
    height, width, channel_count = image.shape[0] // side, image.shape[1] // side, image.shape[2]
    blocks = image[: height * side, : width * side].reshape(height, side, width, side, -1)
    means = blocks.apply("ReduceMean", shape=(height, width, channel_count), axes=[1, 3], keepdims=0)
    return means.apply("Add", np.array(0.5, FLOAT)).apply("Floor")


@ops.primitive(_trace_block_means)
def average_blocks(image: Array, side: int) -> Array:
    """Return the rounded mean of each whole `side` × `side` block of a 3-D `image`."""
    height, width = image.shape[0] // side, image.shape[1] // side
    return ops.resize(image[: height * side, : width * side], (width, height), cv2.INTER_AREA)
