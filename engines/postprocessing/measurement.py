"""Measurement of a defect's bounding box, area and contrast, on the pixels of its candidate's cells."""

from dataclasses import dataclass

import numpy as np

from calibration.colour_space import compute_delta_e, convert_to_light
from engines.detection.cells import MAP_STRIDE
from engines.imaging.warp import Size

NOTICEABLE_DELTA_E = 4.0
# Pixels above this fraction of the defect's contrast count towards its area: about where its true edge is.
AREA_CONTRAST_FRACTION = 0.3
# The same for its bounding box.
BOX_CONTRAST_FRACTION = 0.2
# The (x, y) of each pixel of a cell, in raster order.
CELL_PIXEL_OFFSETS = np.argwhere(np.ones((MAP_STRIDE, MAP_STRIDE)))[:, ::-1]


@dataclass(frozen=True)
class DefectMeasurement:
    # Left, top, right and bottom, in pixels.
    box: np.ndarray
    area_px: int
    # The mean ΔE76 of the 5% of pixels that differ most, and of at least two.
    contrast_delta_e: float


def measure_defect(cells: np.ndarray, pixels: np.ndarray, image_size: Size) -> DefectMeasurement:
    """Measure the difference of the expected image and the scan in `cells`, from their `crop_cell_pixels`."""
    points = MAP_STRIDE * cells[:, None, ::-1] + CELL_PIXEL_OFFSETS
    in_image = (points[..., 0] < image_size[0]) & (points[..., 1] < image_size[1])
    levels = (pixels[:, index].reshape(1, -1, 3) for index in range(2))
    differences = compute_delta_e(*map(convert_to_light, levels))[0, in_image.ravel()]
    top_count = max(2, len(differences) // 20)
    contrast = float(np.sort(differences)[-top_count:].mean())
    area_px = int((differences > max(NOTICEABLE_DELTA_E, AREA_CONTRAST_FRACTION * contrast)).sum())
    box_threshold = min(max(NOTICEABLE_DELTA_E, BOX_CONTRAST_FRACTION * contrast), contrast / 2)
    x, y = points[in_image][differences >= box_threshold].T
    box = np.array([x.min(), y.min(), x.max() + 1, y.max() + 1])
    return DefectMeasurement(box, area_px, contrast)
