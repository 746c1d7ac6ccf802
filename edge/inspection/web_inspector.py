"""Inspects a decor in the inspection process. On a web, each band is prefixed with the previous one's end."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from calibration.errors import InputError
from edge.jobs.reference_source import InspectionSetup
from engines.decor import model_file
from engines.decor.inspector import DecorInspector
from engines.imaging.raster import MM_PER_INCH, Raster
from engines.inspector import InspectionDetails
from engines.runtime.base import Runtime

OVERLAP_LINES = 64
# Bands are contiguous if the line-to-line difference at the seam is at most this multiple of those near it.
MAX_SEAM_RATIO = 1.6
SEAM_LINES = 8
SEAM_BLUR_COLUMNS = 8


def are_contiguous(before: np.ndarray, after: np.ndarray) -> bool:
    """Decide from the pixels, since lines may have been lost and files need not be of one web.

    `before` and `after` are (lines, width) or (lines, width, channels), in the scanner's dtype.
    """
    if before.shape[1:] != after.shape[1:] or before.dtype != after.dtype or len(after) < SEAM_LINES:
        return False
    lines = np.concatenate([before[-SEAM_LINES:], after[:SEAM_LINES]]).astype(np.float32)
    differences = np.diff(cv2.blur(lines, (SEAM_BLUR_COLUMNS, 1)), axis=0).reshape(len(lines) - 1, -1)
    # Each difference's mean is lamp flicker, and is removed.
    magnitudes = np.abs(differences - differences.mean(1, keepdims=True)).mean(1)
    return bool(magnitudes[SEAM_LINES - 1] <= MAX_SEAM_RATIO * np.delete(magnitudes, SEAM_LINES - 1).max())


class WebInspector:
    def __init__(self, runtime: Runtime, setup: InspectionSetup, model_directory: Path) -> None:
        assert setup.decor
        decor = model_file.load_decor(setup.decor)
        geometry = setup.calibration and setup.calibration.geometry
        threshold = setup.sensitivity.threshold
        self._inspector = DecorInspector(runtime, decor, setup.calibration, threshold, model_directory)
        self.engine_identity = self._inspector.engine_identity
        self._on_web = setup.on_web
        self._dpi = decor.metadata.dpi
        self._geometry = geometry
        self._tail: np.ndarray | None = None

    def inspect_with_details(self, prepared: Any, scan: Raster) -> InspectionDetails:
        return (
            self._examine_band(scan)
            if self._on_web
            else InspectionDetails(self._inspector.inspect_scan(scan).inspection)
        )

    def _examine_band(self, band: Raster) -> InspectionDetails:
        geometry = self._geometry
        dpi = band.dpi or self._dpi
        axis_dpis = (geometry.dpi, geometry.along_dpi) if geometry else dpi and (dpi, dpi)
        if not axis_dpis:
            raise InputError("a web's resolution is needed to measure it. Set scanner.dpi.")
        across_mm_per_px, along_mm_per_px = (MM_PER_INCH / axis_dpi for axis_dpi in axis_dpis)
        pixels = band.pixels
        tail = self._tail
        if tail is not None and are_contiguous(tail, pixels):
            pixels = np.concatenate([tail, pixels])
        overlap_lines = len(pixels) - len(band.pixels)
        self._tail = pixels[-OVERLAP_LINES:].copy()
        # The first half of the overlap was reported with the previous band, which had context on both sides.
        inspection = self._inspector.inspect_scan(replace(band, pixels=pixels), overlap_lines // 2).inspection
        defects = []
        notices = list(inspection.notices)
        for defect in inspection.defects:
            left, top, right, bottom = np.subtract(defect.box, (0, overlap_lines) * 2).tolist()
            on_roll = {"from_m": top * along_mm_per_px / 1000, "to_m": bottom * along_mm_per_px / 1000}
            on_roll |= {
                "left_mm": round(left * across_mm_per_px, 2),
                "right_mm": round(right * across_mm_per_px, 2),
            }
            box = (left, max(top, 0), right, max(bottom, 1))
            defects.append(replace(defect, box=box, scan_box=box, on_roll=on_roll))  # type: ignore[call-arg]
            if (column := getattr(defect, "column", None)) is not None:
                notices.append(
                    f"a nozzle has failed at column {column}, {column * across_mm_per_px:.1f} mm across"
                )
        size = {
            "band_mm": len(band.pixels) * along_mm_per_px,
            "width_mm": round(pixels.shape[1] * across_mm_per_px, 2),
        }
        measures = inspection.measures | size | {"joined": float(overlap_lines > 0)}
        return InspectionDetails(
            replace(inspection, defects=tuple(defects), measures=measures, notices=tuple(notices))
        )
