"""Geometric correction of a scan: its channels' line offsets, its aspect ratio and the lens's distortion."""

from typing import NamedTuple

import cv2
import numpy as np

from calibration.geometry import Geometry
from engines.imaging import ops
from engines.runtime.device_array import Array
from engines.runtime.tracing import TracedArray, make_constant

# A smaller offset is not corrected, since resampling blurs the scan.
MIN_OFFSET_LINES = 0.1
LANCZOS_RADIUS_LINES = 2
BAND_LINES = 1024


class Rectification(NamedTuple):
    """A `Geometry` as kernel arguments."""

    # Empty if the channels need no shift.
    channel_offsets_lines: tuple[float, ...]
    line_ratio: float
    # (columns,) float32: the raw x of each rectified column. None if the distortion is negligible.
    raw_columns: Array | None

    @classmethod
    def from_geometry(cls, geometry: Geometry) -> "Rectification":
        offsets_lines = geometry.channel_offsets_lines
        raw_columns = np.arange(len(geometry.distortion_px)) + geometry.distortion_px
        return cls(
            tuple(offsets_lines.tolist()) if np.abs(offsets_lines).max() > MIN_OFFSET_LINES else (),
            float(geometry.line_ratio),
            raw_columns.astype(np.float32) if geometry.has_distortion else None,
        )


def shift_lines(plane: Array, offset_lines: float) -> Array:
    """Return `plane` resampled so that its line y is the input's line y + `offset_lines`."""
    integer_offset = round(offset_lines)
    fractional_offset = offset_lines - integer_offset
    radius = LANCZOS_RADIUS_LINES if abs(fractional_offset) > MIN_OFFSET_LINES else 0
    if radius or integer_offset:
        lines = np.arange(-radius, len(plane) + radius) + integer_offset
        plane = plane.take(lines.clip(0, len(plane) - 1), 0)
    if not radius:
        return plane
    taps = np.arange(-radius, radius + 1) - fractional_offset
    lanczos = np.sinc(taps) * np.sinc(taps / (radius + 0.5))
    return ops.correlate(plane, (lanczos / lanczos.sum())[:, None])[radius:-radius]


def compute_raw_lines(raw_line_count: int, line_ratio: float) -> np.ndarray:
    """Return the raw y of each rectified line."""
    return (np.arange(round(raw_line_count / line_ratio)) + 0.5) * line_ratio - 0.5


def _trace_resampling(levels: TracedArray, line_ratio: float, raw_columns: Array | None) -> Array:
    if raw_columns is None:
        raw_columns = make_constant(levels.trace, np.arange(levels.shape[1], dtype=np.float32))
    raw_lines = compute_raw_lines(len(levels), line_ratio)
    positions = raw_columns[:, None] * np.array([1, 0]) + raw_lines[:, None, None] * np.array([0, 1])
    return ops.remap(levels, positions, cv2.INTER_CUBIC)


@ops.primitive(_trace_resampling)
def resample_scan(levels: Array, line_ratio: float, raw_columns: Array | None) -> Array:
    """Bicubic. See `Rectification` for the arguments."""
    if raw_columns is None:
        return np.atleast_3d(cv2.resize(levels, None, fx=1, fy=1 / line_ratio, interpolation=cv2.INTER_CUBIC))
    raw_lines = compute_raw_lines(len(levels), line_ratio)
    rectified = np.empty((len(raw_lines), *levels.shape[1:]), levels.dtype)
    # In bands, since `cv2.remap` takes under 32,767 lines and its maps need more memory than the scan.
    for start in range(0, len(rectified), BAND_LINES):
        band = np.s_[start : start + BAND_LINES]
        y = raw_lines[band]
        # The margins cover the support of the cubic kernel.
        first_line = max(0, int(y[0]) - 2)
        maps = np.meshgrid(raw_columns, (y - first_line).astype(np.float32))
        source = levels[first_line : int(y[-1]) + 4]
        cv2.remap(source, *maps, cv2.INTER_CUBIC, rectified[band], cv2.BORDER_REPLICATE)
    return rectified


def rectify_scan(levels: Array, rectification: Rectification) -> Array:
    """Rectify a (lines, columns, channels) uint8 scan. Return `levels` itself if it needs no correction."""
    offsets_lines, line_ratio, raw_columns = rectification
    if offsets_lines:
        levels = ops.merge_channels(list(map(shift_lines, ops.split_channels(levels), offsets_lines)))
    return (
        levels if line_ratio == 1 and raw_columns is None else resample_scan(levels, line_ratio, raw_columns)
    )
