"""Primitives for belt segmentation. A mask is (height, width) uint8, 0 or 255."""

import cv2
import numpy as np

from engines.imaging import ops
from engines.runtime.device_array import Array
from engines.runtime.tracing import INT, TracedArray

# `cv2.inRange` needs limits of the image's shape, which stay in the cache at this height.
BAND_LINES = 32


def _convert_to_mask(condition: Array) -> Array:
    return np.where(condition, np.uint8(255), np.uint8(0))


def _trace_range_mask(image: Array, low: Array, high: Array, size: Array, border: int) -> Array:
    height, width, _ = image.shape
    is_outside, *other_channels = ops.split_channels((image < low) | (image > high))
    for channel in other_channels:
        is_outside = is_outside | channel
    is_within_size = (size[0] > np.arange(width)) & (size[1] > np.arange(height)[:, None])
    return np.pad(_convert_to_mask(is_outside & is_within_size), border)


@ops.primitive(_trace_range_mask)
def mask_out_of_range(image: Array, low: Array, high: Array, size: Array, border: int) -> Array:
    """Mask the pixels of `image` that have a channel outside the (width, channels) uint8 `low` and `high`.

    The mask is 0 beyond `size`, an array of (width, height), and has `border` more zeros on each side.
    """
    width, height = size
    mask = np.zeros(np.add(image.shape[:2], 2 * border), np.uint8)
    low, high = (np.tile(limit[:width], (BAND_LINES, 1, 1)) for limit in (low, high))
    for start in range(0, height, BAND_LINES):
        band = image[:height][start : start + BAND_LINES, :width]
        is_inside = cv2.inRange(band, low[: len(band)], high[: len(band)])
        np.invert(is_inside, out=mask[border + start :, border:][: len(band), :width])
    return mask


def _trace_majority(mask: TracedArray) -> TracedArray:
    means = mask.reshape(1, 1, *mask.shape).apply(
        "AveragePool", kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1
    )
    return _convert_to_mask(means.reshape(mask.shape) > 255 / 2)


@ops.primitive(_trace_majority)
def filter_majority(mask: Array) -> Array:
    """The 3 × 3 median of a `mask` that has a border of zeros."""
    return cv2.medianBlur(mask, 3)


def _trace_extents(mask: Array, axis: int) -> list[Array]:
    length = mask.shape[axis]
    indices = np.expand_dims(np.arange(length, dtype=np.float32), 1 - axis)
    is_set = mask > 0
    first, last = np.where(is_set, indices, length).min(axis), np.where(is_set, indices, -1).max(axis)
    return [values.astype(INT) for values in (first, last, is_set.astype(np.float32).sum(axis))]


@ops.primitive(_trace_extents)
def measure_extents(mask: Array, axis: int) -> list[Array]:
    """Return the first index, the last index and the count of the set pixels along `axis`.

    A line without one has its length as the first index, and -1 as the last.
    """
    lines = mask if axis == 1 else cv2.transpose(mask)
    length = lines.shape[1]
    counts = cv2.reduce(lines, 1, cv2.REDUCE_SUM, dtype=cv2.CV_32S).ravel() // 255
    first, reversed_last = (np.where(counts, view.argmax(1), length) for view in (lines, cv2.flip(lines, 1)))
    return [first, length - 1 - reversed_last, counts]
