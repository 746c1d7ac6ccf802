"""Nearest-neighbour colours: how far a cell's mean colour is from those of good material.

A busy decor masks a defect's shape, but has few colours, so ink or bare paper of another colour stands out.
"""

from collections.abc import Sequence

import cv2
import numpy as np

from engines.decor.network import CELL_PX
from engines.decor.training.augmentation import DENSITY_DRIFT, apply_colour_drift
from engines.decor.training.graph_builder import GraphWriter
from engines.decor.training.memory_bank import SAMPLE_COUNT, select_coreset, write_neighbour_offsets
from simulator.random_fields import Rng

COLOUR_COUNT = 128
DRIFTED_COPY_COUNT = 2
# Distances are in levels along axes in which good colours vary by less than this, and shrink along others.
RIDGE_LEVELS = 10.0
# The held-out tiles of a repeating decor show the bank's own colours, so their tail underestimates new ones.
COLOUR_THRESHOLD_MARGIN = 1.3


def write_colour_distance(rng: Rng, writer: GraphWriter, good_images: Sequence[np.ndarray]) -> str:
    """Fit to `good_images` (uint8 RGB) with ink drift, and add each cell's distance to its nearest colour."""
    cell_images = [
        cv2.resize(image, None, fx=1 / CELL_PX, fy=1 / CELL_PX, interpolation=cv2.INTER_AREA)
        for image in good_images
    ]
    cell_images += [
        apply_colour_drift(rng, image, DENSITY_DRIFT) for image in cell_images * DRIFTED_COPY_COUNT
    ]
    colours = rng.choice(np.concatenate([image.reshape(-1, 3) for image in cell_images]), SAMPLE_COUNT)
    mean_colour = colours.mean(0)
    whitening = np.linalg.cholesky(np.linalg.inv(np.cov(colours.T) + RIDGE_LEVELS**2 * np.eye(3)))
    bank = select_coreset(((colours - mean_colour) @ whitening).astype(np.float32), COLOUR_COUNT)

    cells = writer.add_pooling(writer.image, "Average", (CELL_PX, CELL_PX))
    whitened = writer.add_conv(cells, whitening.T[..., None, None], -mean_colour @ whitening)
    distance = writer.add_node("ReduceL2", write_neighbour_offsets(writer, whitened, bank), axes=[1])
    return writer.add_node("Mul", distance, np.array(RIDGE_LEVELS, np.float32))
