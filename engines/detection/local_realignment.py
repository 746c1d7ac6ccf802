"""Rescoring after local realignment, for candidates that are only an edge of one plate out of register.

Each channel is translated by at most `MAX_SHIFT_PX`, which cannot hide a missing dot or a damaged character.
"""

from dataclasses import replace

import cv2
import numpy as np

from engines.detection.cells import MAP_STRIDE
from engines.detection.grouping import Candidate
from engines.imaging.tiling import run_on_pair
from engines.registration.displacement_field import compute_gradients
from engines.runtime.base import Graph

MAX_SHIFT_PX = 2.5
CONVERGENCE_PX = 0.1
MAX_ITERATIONS = 3
# The margins around a candidate that are realigned, and that the detector gets as context.
MARGIN_PX = 4
CONTEXT_PX = 32
# The detector runs again only if realignment leaves at most this fraction of the squared difference.
MAX_RESIDUAL_FRACTION = 0.9
MAX_WINDOW_AREA_PX = 100_000


def translate_plane(plane: np.ndarray, shift_px: np.ndarray) -> np.ndarray:
    transform = np.column_stack([np.eye(2), -shift_px])
    return cv2.warpAffine(
        plane, transform, plane.shape[::-1], flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE
    )


def realign_plane(expected: np.ndarray, scan: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return `expected` translated to fit `scan` by weighted Lucas-Kanade. All are 2-D float32."""
    realigned = expected
    shift_px = np.zeros(2)
    for _ in range(MAX_ITERATIONS):
        jacobian = np.stack(compute_gradients((realigned + scan) / 2)).reshape(2, -1)
        weighted = jacobian * weights.ravel()
        normal_matrix = weighted @ jacobian.T
        # Prevents movement along a single edge, or on noise.
        damping = 0.01 * np.trace(normal_matrix) + weights.sum()
        step = np.linalg.solve(normal_matrix + damping * np.eye(2), weighted @ (scan - realigned).ravel())
        if np.abs(step).max() < CONVERGENCE_PX:
            break
        shift_px = (shift_px + step).clip(-MAX_SHIFT_PX, MAX_SHIFT_PX)
        realigned = translate_plane(expected, shift_px)
    return realigned


def rescore_after_realignment(
    detector: Graph, candidate: Candidate, expected: np.ndarray, scan: np.ndarray
) -> Candidate:
    """Return `candidate` with its logit lowered by as much as local realignment lowers the detector's.

    `expected` and `scan` are (height, width, 3) uint8.
    """
    left, top, right, bottom = (candidate.box + CONTEXT_PX * np.array([-1, -1, 1, 1])).clip(0)
    page_window = expected[top:bottom, left:right].astype(np.float32)
    scan_window = scan[top:bottom, left:right].astype(np.float32)
    height, width = page_window.shape[:2]
    if height * width > MAX_WINDOW_AREA_PX:
        return candidate
    cells = tuple((candidate.cells - np.array([top, left]) // MAP_STRIDE).T)
    cell_mask = np.zeros(-(-np.array([height, width]) // MAP_STRIDE), np.float32)
    cell_mask[cells] = 1
    pixel_mask = cell_mask.repeat(MAP_STRIDE, 0).repeat(MAP_STRIDE, 1)[:height, :width]
    kernel_size = (2 * MARGIN_PX + 1,) * 2
    weights = cv2.blur(cv2.dilate(pixel_mask, np.ones(kernel_size, np.uint8)), kernel_size)
    plane_pairs = zip(cv2.split(page_window), cv2.split(scan_window), strict=True)
    realigned = cv2.merge([realign_plane(*planes, weights) for planes in plane_pairs])
    error_before, error_after = (
        (weights.ravel() @ np.square(image - scan_window).reshape(-1, 3)).sum()
        for image in (page_window, realigned)
    )
    if error_after > MAX_RESIDUAL_FRACTION * error_before:
        return candidate
    blended = cv2.convertScaleAbs(cv2.blendLinear(realigned, page_window, weights, 1 - weights).clip(0))
    logit_before, logit_after = (
        run_on_pair(detector, image, scan_window.astype(np.uint8))["defects"][0][cells].max()
        for image in (page_window.astype(np.uint8), blended)
    )
    return replace(candidate, logit=candidate.logit - max(0, float(logit_before - logit_after)))
