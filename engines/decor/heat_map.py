"""Renders a scan's heat map for display."""

import cv2
import numpy as np

from engines.imaging.raster import Raster, convert_to_rgb

# The ends of the colour map.
MIN_HEAT = -0.3
MAX_HEAT = 1.4
HEAT_WEIGHT = 0.85
SCAN_WEIGHT = 0.3


def render_heat_map(scan: Raster, heat: np.ndarray) -> Raster:
    """Overlay per-cell `heat` on the scan: dark on good material, through violet, to orange at 1."""
    normalised = np.clip((heat - MIN_HEAT) / (MAX_HEAT - MIN_HEAT), 0, 1)
    levels = cv2.resize((255 * normalised).astype(np.uint8), scan.pixels.shape[1::-1])
    colours = cv2.cvtColor(cv2.applyColorMap(levels, cv2.COLORMAP_INFERNO), cv2.COLOR_BGR2RGB)
    grey = cv2.cvtColor(cv2.cvtColor(convert_to_rgb(scan), cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    return Raster(cv2.addWeighted(colours, HEAT_WEIGHT, grey, SCAN_WEIGHT, 0), scan.dpi)
