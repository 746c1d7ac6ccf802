"""The scanner's true resolution, its lens distortion, and the line offset between its colour channels."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from calibration.errors import InputError

MM_PER_INCH = 25.4
# Smaller errors are not corrected: registration absorbs them, whereas resampling is slow and blurs the scan.
MIN_DISTORTION_MM = 0.25
MIN_ASPECT_ERROR = 0.0025


@dataclass(frozen=True)
class Geometry:
    """`dpi` is across the belt. A rectified scan has it in both axes, and as many columns as a raw scan."""

    dpi: float
    along_dpi: float
    # (columns,): the raw x minus the rectified x of each rectified column.
    distortion_px: np.ndarray
    # (channels,): the delay of each channel, relative to the middle channel.
    channel_offsets_lines: np.ndarray

    @property
    def sensor_shape(self) -> tuple[int, int]:
        """The column count and the channel count."""
        return len(self.distortion_px), len(self.channel_offsets_lines)

    @cached_property
    def distortion_mm(self) -> float:
        return float(np.abs(self.distortion_px).max() * MM_PER_INCH / self.dpi)

    @property
    def has_distortion(self) -> bool:
        return self.distortion_mm > MIN_DISTORTION_MM

    @property
    def line_ratio(self) -> float:
        """Raw lines per rectified line."""
        ratio = self.along_dpi / self.dpi
        return ratio if self.has_distortion or abs(ratio - 1) > MIN_ASPECT_ERROR else 1

    def convert_to_raw(self, points: np.ndarray) -> np.ndarray:
        """Map (..., 2) pixel coordinates (x, y) from the rectified scan to the raw scan."""
        x, y = np.moveaxis(points, -1, 0)
        x_offsets = np.interp(x, np.arange(len(self.distortion_px)), self.distortion_px) * self.has_distortion
        return np.stack([x + x_offsets, (y + 0.5) * self.line_ratio - 0.5], -1)


def check_sensor_shape(scan: np.ndarray, sensor_shape: tuple[int, ...], scan_name: str = "the scan") -> None:
    """Raise `InputError` unless `scan` has the calibrated `sensor_shape`, (columns, channels)."""
    if scan.shape[1:] != sensor_shape:
        raise InputError(
            f"{scan_name} has {scan.shape[1]} columns of {scan.shape[2]} channel(s), but the calibration is "
            f"for {sensor_shape[0]} of {sensor_shape[1]}. Use the raw, uncropped scan, or calibrate this "
            "scanner."
        )
