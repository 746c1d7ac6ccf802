"""Applies flat-field and geometric correction to a raw scan, and maps defects back to raw pixels."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from calibration.store import Calibration
from engines.decor.postprocessing import DecorDefect
from engines.imaging.raster import Raster
from engines.imaging.warp import compute_bounding_box
from engines.preprocessing import corrected_scan
from engines.runtime.base import Runtime
from engines.runtime.device_array import to_host
from engines.runtime.manifest import SHIPPED_MODELS, ModelSet, load_manifest


class ScanCorrector:
    def __init__(
        self, runtime: Runtime, calibration: Calibration | None, models: Path = SHIPPED_MODELS
    ) -> None:
        self._corrector = corrected_scan.ScanCorrector(ModelSet(runtime, load_manifest(models)), calibration)
        self._geometry = self._corrector.geometry

    def correct_scan(self, scan: Raster) -> Raster:
        """Return the corrected `scan` on the host, as uint8."""
        # The tiles' kernels are built for the scan's exact size, so padding would save no build.
        pixels = to_host(self._corrector.correct_scan(scan.pixels, 1, allow_padding=False).full)
        return Raster(pixels, self._geometry.dpi if self._geometry else scan.dpi)

    def map_to_raw_scan(self, defect: DecorDefect) -> DecorDefect:
        to_raw: Callable[[np.ndarray], np.ndarray] = np.asarray
        if self._geometry:
            to_raw = self._geometry.convert_to_raw
        box = compute_bounding_box(to_raw(np.reshape(defect.box, (2, 2))))
        column = defect.column and round(to_raw(np.array([defect.column, 0]))[0])
        return replace(defect, box=box, scan_box=box, column=column)
