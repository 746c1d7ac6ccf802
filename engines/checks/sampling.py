"""Sampling many small patches of an image inside kernels, and padding their number to a few sizes."""

from typing import NamedTuple

import cv2
import numpy as np

from calibration.colour_space import GAMMA, WHITE_LEVEL, convert_to_light
from engines.imaging import ops
from engines.registration.pyramid import convert_to_grey
from engines.runtime.device_array import Array, all_to_host
from engines.runtime.finite import require_finite
from engines.runtime.tracing import FLOAT, TracedArray, make_constant

# OpenCV converts about this many pixels to grey in the extra time that it needs for one RGB sample.
GREY_PIXELS_PER_RGB_SAMPLE = 9
INTERPOLATION_MARGIN_PX = 3


def pad_to_bucket(values: np.ndarray, min_step: int) -> np.ndarray:
    """Repeat the last row up to a multiple of `min_step` (a power of two), with up to 4 sizes an octave."""
    count = len(values)
    step = max(min_step, (1 << count.bit_length()) // 8)
    return values.take(np.arange(-(-count // step) * step), 0, mode="clip")


def read_finite(*arrays: Array) -> list[np.ndarray]:
    """`all_to_host` for statistics, in which NaN would be within every limit."""
    results = all_to_host(*arrays)
    for result in results:
        require_finite({"check statistics": result}, "Restart the appliance.")
    return results


def build_line_basis(offsets: np.ndarray) -> np.ndarray:
    """Return the matrix from a line (x, y, x step, y step) to its (x, y) at each of `offsets`, flattened."""
    return np.kron(np.stack([np.ones(len(offsets)), offsets]), np.eye(2)).astype(np.float32)


@ops.primitive(lambda table, indices: make_constant(indices.trace, table).take(indices, 0))
def take_rows(table: np.ndarray, indices: Array) -> Array:
    """Index the first axis of a constant `table`."""
    return table.take(indices, 0)


@ops.primitive(ops.remap)
def remap_patches(image: Array, positions: Array, interpolation: int = cv2.INTER_LINEAR) -> Array:
    """`ops.remap` without its size limit, for `positions` in which each row covers a small patch."""
    if max(*image.shape, len(positions)) <= ops.MAX_REMAP_SIDE_PX:
        return ops.remap(image, positions, interpolation)
    if max(image.shape) > ops.MAX_REMAP_SIDE_PX:
        last = np.array(image.shape[1::-1]) - 1
        left, top = (positions.min(0).min(0) - INTERPOLATION_MARGIN_PX).astype(int).clip(0, last)
        right, bottom = (positions.max(0).max(0) + INTERPOLATION_MARGIN_PX).astype(int).clip(0, last) + 1
        image, positions = image[top:bottom, left:right], positions - np.array([left, top], np.float32)
    parts = np.array_split(positions, min(2, len(positions)))
    return np.concatenate([remap_patches(image, part, interpolation) for part in parts])


class ScanMapping(NamedTuple):
    """What a kernel needs to sample the full-resolution scan at points of the page. See `AlignedScan`."""

    full_scan: Array
    positions: Array
    # (2, 3) float32: from the reduced scan's pixels to those of `full_scan`.
    reduced_to_full: Array

    def locate_points(self, points: Array) -> Array:
        """Map float32 (patch_count, point_count, 2) working pixels (x, y) into `full_scan`."""
        return ops.transform(remap_patches(self.positions, points), self.reduced_to_full)


def _convert_if_dense(image: np.ndarray, sample_count: int) -> np.ndarray:
    """Return `image` with one channel, if that is faster than taking `sample_count` samples of all three."""
    is_dense = sample_count * GREY_PIXELS_PER_RGB_SAMPLE > image.shape[0] * image.shape[1]
    return convert_to_grey(image)[..., None] if is_dense and image.shape[2] > 1 else image


def _average_channels(image: TracedArray) -> TracedArray:
    return image.mean(2) if image.shape[2] > 1 else image[..., 0].astype(FLOAT)


def _trace_grey_samples(image: TracedArray, positions: Array, interpolation: int = cv2.INTER_LINEAR) -> Array:
    return ops.saturate(ops.remap(_average_channels(image), positions, interpolation))


@ops.primitive(_trace_grey_samples)
def sample_grey(image: Array, positions: Array, interpolation: int = cv2.INTER_LINEAR) -> Array:
    """Return the uint8 grey levels of a (height, width, channels) uint8 `image`. See `remap_patches`."""
    samples = remap_patches(_convert_if_dense(image, positions.size // 2), positions, interpolation)
    return convert_to_grey(samples) if samples.shape[2] > 1 else samples[..., 0]


def expand_lines(lines: Array, basis: np.ndarray) -> Array:
    """Return the (patch_count, n, 2) points of `lines` (patch_count, ..., 4). See `build_line_basis`."""
    return (lines.reshape(-1, 4) @ basis).reshape(len(lines), -1, 2)


def _transform_lines(lines: Array, levels: Array, scales: np.ndarray, origin: float) -> Array:
    """Scale `lines` by their levels' (x, y) `scales`, with the image's outer corner at `origin`."""
    offsets = np.hstack([scales / 2 + origin, np.zeros_like(scales)])
    # A row for each patch, since NumPy broadcasts slowly over a short last axis.
    factors, offsets = (
        take_rows(np.tile(table, lines.shape[1]).astype(np.float32), levels)
        for table in (np.tile(scales, 2), offsets)
    )
    return (lines.reshape(factors.shape) * factors + offsets).reshape(lines.shape)


def _trace_light_samples(
    image: TracedArray, lines: Array, basis: np.ndarray, levels: Array, level_count: int
) -> Array:
    planes = [_average_channels(image)[None, None]]
    for _ in range(level_count - 1):
        halved = (1, 1, planes[-1].shape[2] // 2, planes[-1].shape[3] // 2)
        planes.append(planes[-1].apply("AveragePool", shape=halved, kernel_shape=[2, 2], strides=[2, 2]))
    # GridSample's coordinates run from -1 to 1 between the outer edges, so all levels can share one grid.
    scales = np.array([2 / np.array(plane.shape[:1:-1]) / 2**level for level, plane in enumerate(planes)])
    grid = expand_lines(_transform_lines(lines, levels, scales, -1), basis)[None]
    shape = (1, 1, *grid.shape[1:3])
    samples: Array
    samples, *others = (
        plane.apply("GridSample", grid, shape=shape, padding_mode="border") for plane in planes
    )
    for level, other in enumerate(others, 1):
        samples = np.where(levels[:, None] == level, other, samples)
    return (samples.reshape(shape[2:]) / WHITE_LEVEL) ** GAMMA


@ops.primitive(_trace_light_samples)
def sample_light(image: Array, lines: Array, basis: np.ndarray, levels: Array, level_count: int) -> Array:
    """Return the linear light of a uint8 `image`'s grey at `expand_lines`, as (patch_count, point_count).

    For each patch, `image` is halved as often as its entry of `levels`, which is below `level_count`.
    """
    scales = 0.5 ** np.arange(level_count)[:, None].repeat(2, 1)
    lines = _transform_lines(lines, levels, scales, -0.5)
    samples = np.empty((len(lines), lines.shape[1] * basis.shape[1] // 2), np.uint8)
    for level in range(levels.max() + 1):
        if level:
            height, width = image.shape[0] // 2, image.shape[1] // 2
            image = ops.resize(image[: 2 * height, : 2 * width], (width, height), cv2.INTER_AREA)
        if len(rows := np.flatnonzero(levels == level)):
            image = _convert_if_dense(image, len(rows) * samples.shape[1])
            samples[rows] = sample_grey(image, expand_lines(lines[rows], basis))
    return convert_to_light(samples)
