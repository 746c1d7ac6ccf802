"""Flat-field correction of raw scans: linearisation, dark offset, gain, and blind-pixel fill.

Scans are (lines, columns, channels). A sample is one channel of one column.
"""

from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np

from calibration.flat_field import FlatField, find_bad_pixel_neighbours
from calibration.geometry import check_sensor_shape
from engines.imaging import ops
from engines.preprocessing.float_ops import encode_light
from engines.preprocessing.level_ops import look_up_by_column, replace_columns, stack_bands
from engines.preprocessing.scan_bands import view_as_bytes
from engines.runtime.device_array import Array
from engines.runtime.tracing import INT

MAX_16_BIT_VALUE = 65535
# The 8-bit value v equals the 16-bit value 257 × v.
BIT_DEPTH_RATIO = 257
BYTE_WEIGHTS = np.array([1, 256], np.float32)
# On a CPU, the float32 temporaries of a 16-bit scan have this many lines.
CHUNK_LINES = 32


class FlatFieldArrays(NamedTuple):
    """A calibration as kernel inputs, so that recalibrating needs no new engine."""

    # (256, samples) uint8: the corrected level of each 8-bit raw value.
    tables: Array
    # (65536, channels) float32: the linearised signal of each 16-bit raw value.
    curves: Array
    # (columns, channels) float32: reflectance = signal × gain + offset.
    gain: Array
    offset: Array
    # (3, n) int32: the index of each blind sample, and of its left and right neighbour.
    blind_samples: Array | None


def compute_flat_field_arrays(flat_field: FlatField) -> FlatFieldArrays:
    channel_count = flat_field.dark.shape[1]
    signals = flat_field.linearise(np.linspace(0, 1, MAX_16_BIT_VALUE + 1)[:, None] ** flat_field.gamma)
    curves = np.broadcast_to(signals.clip(0, 1), (len(signals), channel_count)).astype(np.float32, "C")
    linear_field = flat_field.linear_field
    gain = 1 / linear_field.white
    offset = -linear_field.dark * gain
    tables = encode_light(curves[::BIT_DEPTH_RATIO, None] * gain + offset).reshape(256, -1)
    blind_samples = None
    if flat_field.bad_pixels is not None and flat_field.bad_pixels.any():
        *columns, channels = find_bad_pixel_neighbours(flat_field.bad_pixels)
        blind_samples = (np.array(columns) * channel_count + channels).astype(np.int32)
    return FlatFieldArrays(tables, curves, gain, offset, blind_samples)


def _view_as_uint16(raw_bytes: np.ndarray) -> np.ndarray:
    return raw_bytes.view(np.uint16)[..., 0]


@ops.primitive(lambda raw_bytes: ops.saturate(raw_bytes @ (BYTE_WEIGHTS / BIT_DEPTH_RATIO)))
def reduce_bit_depth(raw_bytes: Array) -> Array:
    return cv2.convertScaleAbs(_view_as_uint16(raw_bytes), alpha=1 / BIT_DEPTH_RATIO).reshape(
        raw_bytes.shape[:3]
    )


def _trace_signal_look_up(raw_bytes: Array, curves: Array) -> Array:
    values = (raw_bytes @ BYTE_WEIGHTS).astype(INT).reshape(-1, curves.shape[1])
    return curves.apply("GatherElements", values, shape=values.shape, axis=0).reshape(raw_bytes.shape[:3])


@ops.primitive(_trace_signal_look_up)
def look_up_signal(raw_bytes: Array, curves: Array) -> Array:
    channel_count = curves.shape[1]
    # Tiled, since NumPy broadcasts slowly over a short last axis.
    channels = np.tile(np.arange(channel_count), (raw_bytes.shape[1], 1))
    return curves.take(_view_as_uint16(raw_bytes) * np.intp(channel_count) + channels)


@ops.primitive(lambda function, lines: function(lines))
def map_lines(function: Callable[[Array], Array], lines: Array) -> Array:
    """Return `function` of `lines`, which must treat each line separately."""
    return np.concatenate(
        [function(lines[start:][:CHUNK_LINES]) for start in range(0, len(lines), CHUNK_LINES)]
    )


def apply_flat_field(bands: list[Array], arrays: FlatFieldArrays | None) -> Array:
    """Return the corrected levels of the `bands` of `split_into_bands`, as one new uint8 image."""
    raw = stack_bands(bands)
    is_16_bit = raw.ndim == 4
    if arrays is None:
        return reduce_bit_depth(raw) if is_16_bit else raw.copy()

    def correct_16_bit_lines(lines: Array) -> Array:
        return encode_light(look_up_signal(lines, arrays.curves) * arrays.gain + arrays.offset)

    if is_16_bit:
        samples = map_lines(correct_16_bit_lines, raw).reshape(len(raw), -1)
    else:
        samples = look_up_by_column(raw.reshape(len(raw), -1), arrays.tables)
    if arrays.blind_samples is not None:
        blind, *neighbours = arrays.blind_samples
        left, right = (samples.take(indices, 1).astype(np.float32) for indices in neighbours)
        samples = replace_columns(samples, blind, ((left + right) / 2).astype(np.uint8))
    return samples.reshape(raw.shape[:3])


class FlatFieldCorrector:
    def __init__(self, flat_field: FlatField | None):
        self.flat_field = flat_field
        self.arrays = compute_flat_field_arrays(flat_field) if flat_field else None

    def check_scan_shape(self, raw: np.ndarray) -> None:
        """Raise `InputError` unless `raw` has the calibrated columns and channels."""
        if self.flat_field:
            check_sensor_shape(raw, self.flat_field.dark.shape)

    def correct(self, raw: np.ndarray) -> np.ndarray:
        """Correct the uint8 or uint16 `raw` on the host, as calibration does. Return new uint8 levels."""
        self.check_scan_shape(raw)
        return apply_flat_field([view_as_bytes(raw)], self.arrays)
