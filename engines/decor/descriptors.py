"""Block descriptors that detect a different decor: mean colour, and gradients by scale and direction."""

import math

import cv2
import numpy as np
from scipy.spatial.distance import cdist

from engines.decor.alignment import compute_gradients
from engines.imaging import ops
from engines.registration.filters import halve_image
from engines.runtime.device_array import Array
from engines.runtime.kernel import kernel

BLOCK_PX = 128
OCTAVE_COUNT = 3
# Each of these differences is a distance of 1 between descriptors.
UNIT_GREY_LEVELS = 16
UNIT_CHROMA_LEVELS = 6
UNIT_GRADIENT_RATIO = 1.35
RGB_TO_OPPONENT = np.array([[1 / 3, 1 / 3, 1 / 3], [1, -1, 0], [0.5, 0.5, -1]], np.float32)
OPPONENT_UNITS = np.array([UNIT_GREY_LEVELS, UNIT_CHROMA_LEVELS, UNIT_CHROMA_LEVELS], np.float32)


@kernel
def compute_descriptors(tile: Array) -> Array:
    """From uint8 RGB to (block_count, 9) float32: 3 opponent colours, then x and y gradients by octave."""
    grid_size = (max(1, tile.shape[1] // BLOCK_PX), max(1, len(tile) // BLOCK_PX))
    half_size = ops.resize(tile, (tile.shape[1] // 2, len(tile) // 2), cv2.INTER_AREA).astype(np.float32)
    colours = ops.resize(half_size, grid_size, cv2.INTER_AREA).reshape(-1, 3)
    grey = ops.transform(half_size, RGB_TO_OPPONENT[:1])[..., 0]
    magnitudes = []
    for _ in range(OCTAVE_COUNT):
        grey = halve_image(grey)
        magnitudes += [
            ops.resize(np.abs(gradient), grid_size, cv2.INTER_AREA).ravel()
            for gradient in compute_gradients(grey)
        ]
    gradient_features = np.log(2 * np.stack(magnitudes, 1) + 1) / math.log(UNIT_GRADIENT_RATIO)
    return np.concatenate([colours @ RGB_TO_OPPONENT.T / OPPONENT_UNITS, gradient_features], 1)


def compute_novelty(descriptors: np.ndarray, references: np.ndarray, colour_weight: float) -> float:
    """The median distance from a descriptor to its nearest reference. A defect affects too few to move it."""
    weights = np.where(np.arange(descriptors.shape[1]) < 3, colour_weight, 1)
    return float(np.median(cdist(descriptors * weights, references * weights).min(1)))
