"""Colour spaces: the 8-bit levels of corrected scans and rendered pages, linear light, and CIELAB."""

import cv2
import numpy as np

GAMMA = 2.2
# The white tile's level is below 255, which leaves headroom for paper that is brighter than the tile.
WHITE_LEVEL = 235
LIGHT_OF_LEVEL = (np.arange(256, dtype=np.float32) / WHITE_LEVEL) ** GAMMA


def convert_to_light(levels: np.ndarray) -> np.ndarray:
    """Convert uint8 `levels` to float32 linear reflectance of the same shape, with the white tile at 1."""
    return cv2.LUT(levels, LIGHT_OF_LEVEL).reshape(levels.shape)


def convert_to_levels(light: np.ndarray) -> np.ndarray:
    """Convert linear reflectance to uint8 levels of the same shape, saturating at 255."""
    encoded = cv2.pow(np.maximum(light, 1e-6), 1 / GAMMA)
    return cv2.convertScaleAbs(encoded, alpha=WHITE_LEVEL).reshape(light.shape)


def convert_to_lab(light: np.ndarray) -> np.ndarray:
    """Convert (rows, columns, 1 or 3) linear reflectance to float32 CIELAB, assuming sRGB primaries."""
    rgb = np.repeat(light, 3 // light.shape[2], 2).astype(np.float32)
    # OpenCV clips its input at 1, so the input is divided by `headroom` and the result is scaled back.
    headroom = float(LIGHT_OF_LEVEL[-1])
    lab = cv2.cvtColor(rgb / headroom, cv2.COLOR_LRGB2Lab)
    origin = np.array([-16, 0, 0], np.float32)
    return (lab - origin) * headroom ** (1 / 3) + origin


def compute_delta_e(light: np.ndarray, other_light: np.ndarray) -> np.ndarray:
    """Return ΔE76, (rows, columns), between two images in linear reflectance."""
    return np.linalg.norm(convert_to_lab(light) - convert_to_lab(other_light), axis=2)
