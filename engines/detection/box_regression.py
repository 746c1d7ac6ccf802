"""Box regression for detectors trained on a plant's own labels, whose boxes may be loose and span fragments.

Such a detector marks the core of each box in its `defects` map. Its `edges` map holds the distance
from each cell to the box's four sides. Cells are (n, 2) arrays of (row, column).
"""

from collections.abc import Iterator

import cv2
import numpy as np
from scipy import special

from engines.detection import multibox
from engines.detection.cells import MAP_STRIDE, crop_patches, find_connected_components
from engines.detection.detector import DetectorOutput, select_strongest
from engines.detection.grouping import Candidate
from engines.runtime.device_array import all_to_host

OUTPUT_NAMES = ("edges", "defects", "kinds")
EDGE_STRIDE = 2 * MAP_STRIDE
EDGE_UNIT_PX = 16
# Each side of a box is estimated only from the cells within this distance of that end of the core.
SIDE_VOTE_RANGE_PX = 16
# The outward direction of the left, top, right and bottom sides.
OUTWARD_SIGNS = np.array([-1, -1, 1, 1])
# Cells below this fraction of the local peak are a core's halo, which would join it to its neighbours.
CORE_FRACTION = 0.5
PEAK_KERNEL = np.ones((9, 9), np.uint8)
DUPLICATE_IOU = 0.3
MIN_REPORTED_PROBABILITY = 0.01
# A class with a lower probability is averaged with predictions on mirrored views of `VIEW_SIZE_PX`.
CONFIDENT_PROBABILITY = 0.95
VIEW_SIZE_PX = 96
VIEW_CENTRE_CELLS = np.argwhere(np.ones((4, 4))) + VIEW_SIZE_PX // MAP_STRIDE // 2 - 2


def get_cell_centres(cells: np.ndarray) -> np.ndarray:
    """Return (..., 4) pixel coordinates x, y, x, y for the (..., 2) `cells` of the `edges` map."""
    return np.tile((cells[..., ::-1] + 0.5) * EDGE_STRIDE, 2)


def regress_box(output: DetectorOutput, core: np.ndarray) -> np.ndarray:
    """Return the integer (left, top, right, bottom) in pixels that the cells of `core` predict."""
    centres = get_cell_centres(core // 2)
    distances = output.read_head("edges")[:, core[:, 0] // 2, core[:, 1] // 2].T
    sides = centres + OUTWARD_SIGNS * EDGE_UNIT_PX * distances
    outward_positions = centres * OUTWARD_SIGNS
    near_side = outward_positions >= outward_positions.max(0) - SIDE_VOTE_RANGE_PX
    weights = special.expit(output.logits[tuple(core.T)])[:, None] * near_side
    box = (sides * weights).sum(0) / weights.sum(0)
    # The box contains the centre of its core, however wrong the predicted sides are.
    core_centre = (np.median(core, 0)[::-1] + 0.5) * MAP_STRIDE
    box = np.r_[np.minimum(box[:2], core_centre - 1), np.maximum(box[2:], core_centre + 1)]
    return box.clip(0, np.tile(output.logits.shape[::-1], 2) * MAP_STRIDE).round().astype(int)


def pool_kind_probabilities(output: DetectorOutput, cells: np.ndarray) -> np.ndarray:
    """Return the (kind_count,) mean over `cells`, weighted by the softmax of their defect logits."""
    return special.softmax(output.logits[tuple(cells.T)]) @ output.compute_kind_probabilities(cells)


def classify_mirrored_views(
    output: DetectorOutput, core: np.ndarray, quarter_turns: bool
) -> list[np.ndarray]:
    """Return the kind probabilities for each flip and rotation that training used as an augmentation.

    The errors of these views partly cancel.
    """
    centre_cell = (special.softmax(output.logits[tuple(core.T)]) @ core).round().astype(int)

    def stack_views(image: np.ndarray) -> np.ndarray:
        (patch,) = crop_patches(image, centre_cell[None], VIEW_SIZE_PX)
        orientations = (patch, patch.swapaxes(0, 1)) if quarter_turns else (patch,)
        return np.vstack([np.flip(view, axes) for view in orientations for axes in ((), 0, 1, (0, 1))])

    view_output = DetectorOutput(
        output.detector, output.kinds, *map(stack_views, all_to_host(output.expected, output.scan))
    )
    top_rows = range(0, len(view_output.logits), VIEW_SIZE_PX // MAP_STRIDE)
    return [pool_kind_probabilities(view_output, VIEW_CENTRE_CELLS + np.array([top, 0])) for top in top_rows]


def extract_boxed_candidates(
    output: DetectorOutput, min_logit: float, quarter_turns: bool
) -> Iterator[Candidate]:
    """Yield the candidates above `min_logit`, strongest first. Each has all cells under its regressed box."""
    if output.logits.max() <= min_logit:
        return
    margins = output.logits - min_logit
    cores = find_connected_components(
        margins > np.maximum(0, CORE_FRACTION * cv2.dilate(margins, PEAK_KERNEL))
    )
    accepted_boxes = np.empty((0, 4))
    for core in select_strongest(cores, output.logits):
        box = regress_box(output, core)
        if (multibox.compute_iou(box[None], accepted_boxes) > DUPLICATE_IOU).any():
            continue
        accepted_boxes = np.vstack([accepted_boxes, box])
        start = box[:2] // MAP_STRIDE
        stop = -(-box[2:] // MAP_STRIDE)
        cells = np.argwhere(np.ones((stop - start)[::-1], bool)) + start[::-1]
        logit = float(output.logits[tuple(core.T)].max())
        predictions = [pool_kind_probabilities(output, core)]
        fits_in_view = (box[2:] - box[:2]).max() < VIEW_SIZE_PX
        if predictions[0].max() < CONFIDENT_PROBABILITY and fits_in_view:
            predictions += classify_mirrored_views(output, core, quarter_turns)
        probabilities = dict(zip(output.kinds, np.mean(predictions, 0), strict=True))
        kind = max(probabilities, key=probabilities.__getitem__)
        reported_probabilities = {
            name: round(float(probability), 4)
            for name, probability in probabilities.items()
            if probability > MIN_REPORTED_PROBABILITY
        }
        yield Candidate(MAP_STRIDE * np.r_[start, stop], cells, logit, kind, box, reported_probabilities)
