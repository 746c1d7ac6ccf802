"""A plant's labelled sheets, preprocessed and registered as at inspection, and cached on disk."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from calibration.atomic_write import open_atomic
from engines.photometric.detector_input import prepare_detector_input
from engines.registration.aligner import AlignedScan
from engines.results import Box

HARD_NEGATIVE_CELL_PX = 16
HARD_NEGATIVES_PER_SHEET = 24
# Lens distortion is so smooth that this many fixed-point iterations invert it.
UNDISTORT_ITERATIONS = 2


@dataclass(frozen=True)
class CachedSheet:
    """A cached sheet. Coordinates are in the pixels of the registered pair."""

    file: Path
    # (left, top, right, bottom) and the kind's name for each defect, and the boxes of the ignored regions.
    boxes: np.ndarray
    kinds: np.ndarray
    ignored: np.ndarray
    # (x, y) of the unlabelled points where page and scan differ most.
    hard_negatives: np.ndarray

    def load_pixels(self) -> np.ndarray:
        """Memory-map page and scan, uint8 (2, height, width, 1 or 3), so that memory use stays constant."""
        return np.load(self.file, mmap_mode="r")

    @classmethod
    def load(cls, labels_file: Path) -> "CachedSheet":
        with np.load(labels_file) as labels:
            arrays = [labels[key] for key in ("boxes", "kinds", "ignored", "lures")]
        return cls(labels_file.with_suffix(".npy"), *arrays)


def map_scan_points_to_page(points: np.ndarray, aligned: AlignedScan) -> np.ndarray:
    """Map (point_count, 2) pixel positions (x, y) from the raw scan to the rendered page."""
    undistorted = points
    if geometry := aligned.geometry:
        axis_scales = (1, geometry.dpi / geometry.along_dpi)
        for _ in range(UNDISTORT_ITERATIONS):
            undistorted = undistorted + (points - geometry.convert_to_raw(undistorted)) * axis_scales
    return aligned.warp.map_to_page(undistorted * aligned.scan_scale)


def map_boxes_to_page(boxes: Sequence[Box], aligned: AlignedScan, drawn_on_scan: bool) -> np.ndarray:
    """Map boxes from the scan's or the page's pixels to the rendered page's: float32 (box_count, 4)."""
    corners = np.array(boxes, float).reshape(-1, 4)[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]
    if drawn_on_scan and len(corners):
        corners = map_scan_points_to_page(corners.reshape(-1, 2), aligned).reshape(-1, 4, 2)
    else:
        corners *= aligned.page.scale_factor
    limits = np.tile(aligned.page.rendered_size, 2)
    return np.hstack([corners.min(1), corners.max(1)]).clip(0, limits).astype(np.float32)


def find_hard_negatives(page: np.ndarray, scan: np.ndarray, labelled_boxes: np.ndarray) -> np.ndarray:
    """Return the (x, y) of the largest differences outside `labelled_boxes`."""
    differences = cv2.blur(cv2.absdiff(page, scan), (5, 5)).max(2)
    for left, top, right, bottom in labelled_boxes.astype(int):
        differences[top:bottom, left:right] = 0
    cell_px = HARD_NEGATIVE_CELL_PX
    peaks = cv2.dilate(differences, np.ones((cell_px, cell_px), np.uint8))[::cell_px, ::cell_px]
    strongest = np.argsort(peaks, None)[-HARD_NEGATIVES_PER_SHEET:]
    return cell_px * np.column_stack(np.unravel_index(strongest, peaks.shape)[::-1])


def write_cached_sheet(
    labels_file: Path, aligned: AlignedScan, boxes: np.ndarray, kinds: Sequence[str], ignored: np.ndarray
) -> None:
    """Write the pixels beside `labels_file`, which is written last and so marks a complete entry."""
    pair = np.stack(prepare_detector_input(aligned))
    with open_atomic(labels_file.with_suffix(".npy")) as stream:
        np.save(stream, pair[..., : aligned.scan.shape[2]])
    points = find_hard_negatives(pair[0], pair[1], np.vstack([boxes, ignored]))
    with open_atomic(labels_file) as stream:
        np.savez(stream, boxes=boxes, kinds=np.array(kinds, str), ignored=ignored, lures=points)
