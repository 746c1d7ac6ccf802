"""A raw scan after flat-field and geometric correction, at full and at the inspection resolution."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from calibration.geometry import check_sensor_shape
from calibration.store import Calibration
from engines.imaging import ops
from engines.imaging.warp import Size
from engines.preprocessing.dust import brighten_columns, find_dust
from engines.preprocessing.flat_field import FlatFieldArrays, FlatFieldCorrector, apply_flat_field
from engines.preprocessing.level_ops import average_blocks
from engines.preprocessing.rectification import Rectification, rectify_scan
from engines.preprocessing.reference import MAX_DOWNSCALE_FACTOR
from engines.preprocessing.scan_bands import get_padded_size, split_into_bands
from engines.preprocessing.sheet_localisation import SheetOutline
from engines.results import Reason, SheetRejectedError
from engines.runtime.device_array import Array
from engines.runtime.kernel import kernel, map_leaves
from engines.runtime.manifest import ModelSet

# A reduction within this fraction of an integer factor is done by averaging blocks, which is faster.
MAX_BLOCK_FACTOR_ERROR = 0.002


@dataclass(frozen=True)
class CorrectedScan:
    """Both images are (height, width, channels) uint8, on the runtime, and are one array unless downscaled.

    They may be padded at the bottom and the right by replication, so that a job's scans share one shape.
    """

    full: Array
    reduced: Array
    # Of `reduced`, without its padding.
    size: Size
    # Pixels of `reduced` per raw pixel.
    scale: float
    # Pixels of `full` per pixel of `reduced`, in x and y.
    reduction_factors: np.ndarray


def find_block_side(scale_factor: float, size: Size) -> int | None:
    """Return the integer factor by which `scale_factor` reduces an image of `size`, if there is one."""
    side = 1 if scale_factor > MAX_DOWNSCALE_FACTOR else round(1 / scale_factor)
    is_integer = scale_factor > MAX_DOWNSCALE_FACTOR or abs(side * scale_factor - 1) < MAX_BLOCK_FACTOR_ERROR
    return side if is_integer and side <= min(size) else None


@kernel
def correct_bands(
    bands: list[Array],
    flat_field: FlatFieldArrays | None,
    rectification: Rectification | None,
    block_side: int | None,
    reduced_size: Size,
) -> list[Array]:
    """Return the corrected scan and, unless `block_side` is 1, its downscaled copy."""
    full = apply_flat_field(bands, flat_field)
    if rectification:
        full = rectify_scan(full, rectification)
    if block_side == 1:
        return [full]
    reduced = (
        average_blocks(full, block_side) if block_side else ops.resize(full, reduced_size, cv2.INTER_AREA)
    )
    return [full, reduced]


class ScanCorrector:
    def __init__(self, engine: ModelSet, calibration: Calibration | None):
        self.runtime = engine.runtime
        self.flat_field_corrector = FlatFieldCorrector(calibration.flat_field if calibration else None)
        self.geometry = calibration.geometry if calibration else None
        self._flat_field, self._rectification = map_leaves(
            lambda leaf: self.runtime.upload(leaf) if isinstance(leaf, np.ndarray) else leaf,
            (self.flat_field_corrector.arrays, self.geometry and Rectification.from_geometry(self.geometry)),
        )

    def correct_scan(self, raw: np.ndarray, scale_factor: float, allow_padding: bool = True) -> CorrectedScan:
        """Correct the (lines, columns, channels) uint8 or uint16 `raw`, and downscale it by `scale_factor`.

        A mapped `raw` must not change until the runtime next synchronises.
        """
        self.flat_field_corrector.check_scan_shape(raw)
        if self.geometry:
            check_sensor_shape(raw, self.geometry.sensor_shape)
        has_fixed_width = bool(self._flat_field or self.geometry)
        alignment_px = self.runtime.scan_alignment_px if allow_padding else 1
        padded_size = get_padded_size(raw, alignment_px, has_fixed_width)
        line_ratio = self.geometry.line_ratio if self.geometry else 1
        full_size = padded_size[0], round(padded_size[1] / line_ratio)
        block_side = find_block_side(scale_factor, full_size)
        reduced_size = np.maximum(1, np.round(np.multiply(full_size, scale_factor))).astype(int)
        factors = np.full(2, block_side) if block_side else full_size / reduced_size

        bands = split_into_bands(raw, self.runtime, padded_size, alignment_px)
        images = correct_bands(
            bands, self._flat_field, self._rectification, block_side, tuple(reduced_size.tolist())
        )
        # The offset absorbs rounding errors where the quotient is an integer.
        width, height = np.maximum(1, (raw.shape[1], round(len(raw) / line_ratio)) / factors + 1e-6)
        return CorrectedScan(
            images[0],
            images[-1],
            (int(width), int(height)),
            float(1 / factors[0]),
            factors.astype(np.float32),
        )

    def correct_dust(
        self, scan: CorrectedScan, outline: SheetOutline, px_per_mm: float
    ) -> tuple[CorrectedScan, tuple[str, ...]]:
        """Return `scan` without dust streaks, and the notices. Reject it if dust hides print."""
        notices = []
        column_losses, reported_dust = find_dust(scan.reduced, scan.size, outline, px_per_mm)
        for dust in reported_dust:
            notices.append(
                f"dust on the glass at column {round(dust.column / scan.scale)}: clean the scanner"
            )
            if dust.hides_print:
                raise SheetRejectedError(Reason.SCANNER_DIRTY, notices[-1])
        reduced = brighten_columns(scan.reduced, column_losses)
        full = reduced if scan.full is scan.reduced else scan.full
        return replace(scan, full=full, reduced=reduced), tuple(notices)
