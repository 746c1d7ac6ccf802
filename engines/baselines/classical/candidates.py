"""Defect candidates by region growing on the dissimilarity map, and their patches for the classifier."""

import cv2
import numpy as np
from scipy import ndimage

from engines.baselines.classical.similarity import compute_dissimilarity
from engines.detection.cells import MAP_STRIDE
from engines.detection.detector import MAX_FRAGMENTS
from engines.detection.grouping import Candidate

DEFECT_KIND = "defect"
# The empirical threshold on 1 - SSIM, which maps to a logit of 0. Each doubling adds about 3 to the logit.
DISSIMILARITY_THRESHOLD = 0.5
LOGITS_PER_LOG_UNIT = 4.0
MIN_DISSIMILARITY = 1e-3
# A region grows over cells above this logit, which is a sixth of the threshold, that also have a pixel more
# than CHANGE_TOLERANCE_LEVELS outside the range of the page's 3 × 3 neighbourhood.
MIN_GROWTH_LOGIT = -7.3
CHANGE_TOLERANCE_LEVELS = 8
MAX_GAP_CELLS = 2
PATCH_PX = 32
# A patch is cropped at this multiple of the candidate's shorter side, from PATCH_PX to MAX_CROP_PX.
CROP_SCALE = 1.5
MAX_CROP_PX = 96


def find_changed_cells(page: np.ndarray, scan: np.ndarray) -> np.ndarray:
    """Return True for each `MAP_STRIDE` cell where two uint8 RGB images differ by more than a 1 px shift."""
    excess = cv2.max(cv2.subtract(scan, cv2.dilate(page, None)), cv2.subtract(cv2.erode(page, None), scan))
    unchanged = cv2.inRange(excess, (0, 0, 0), (CHANGE_TOLERANCE_LEVELS,) * 3)
    cell_kernel = np.ones((MAP_STRIDE, MAP_STRIDE), np.uint8)
    return cv2.erode(unchanged, cell_kernel, anchor=(0, 0))[::MAP_STRIDE, ::MAP_STRIDE] == 0


def compute_dissimilarity_logits(page: np.ndarray, scan: np.ndarray) -> np.ndarray:
    """Return a float32 logit for each `MAP_STRIDE` cell of two registered uint8 images."""
    dissimilarity = compute_dissimilarity(page, scan).clip(MIN_DISSIMILARITY)
    return LOGITS_PER_LOG_UNIT * np.log(dissimilarity / DISSIMILARITY_THRESHOLD)


def grow_regions(logits: np.ndarray, changed: np.ndarray, seed_logit: float) -> list[Candidate]:
    """Return the regions of `changed` cells that have a cell above `seed_logit`, by descending logit."""
    changed = changed & (logits > min(MIN_GROWTH_LOGIT, seed_logit))
    dilated = cv2.dilate(changed.astype(np.uint8), np.ones((MAX_GAP_CELLS + 1,) * 2, np.uint8))
    labels = ndimage.label(dilated, np.ones((3, 3)))[0] * changed
    seeded_labels = labels * np.isin(labels, labels[logits > seed_logit])
    candidates = []
    for indices in ndimage.value_indices(seeded_labels, ignore_value=0).values():
        cells = np.column_stack(indices)
        box = MAP_STRIDE * np.r_[cells.min(0)[::-1], cells.max(0)[::-1] + 1]
        candidates.append(Candidate(box, cells, float(logits[indices].max()), DEFECT_KIND))
    return sorted(candidates, key=lambda candidate: -candidate.logit)[:MAX_FRAGMENTS]


def crop_patches(
    candidate: Candidate, logits: np.ndarray, page: np.ndarray, scan: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return uint8 (PATCH_PX, PATCH_PX, 3) patches of `page` and `scan` at the candidate's peak logit."""
    peak_cell = candidate.cells[logits[tuple(candidate.cells.T)].argmax()]
    centre = np.minimum((peak_cell[::-1] + 0.5) * MAP_STRIDE, np.array(page.shape[1::-1]) - 1) - 0.5
    short_side_px = (candidate.box[2:] - candidate.box[:2]).min()
    crop_px = int(np.clip(CROP_SCALE * short_side_px, PATCH_PX, MAX_CROP_PX))
    crops = (cv2.getRectSubPix(image, (crop_px, crop_px), centre.tolist()) for image in (page, scan))
    page, scan = (cv2.resize(crop, (PATCH_PX, PATCH_PX), interpolation=cv2.INTER_AREA) for crop in crops)
    return page, scan
