"""SSD's default boxes (anchors), the coding of boxes relative to them, and box geometry.

Boxes are (n, 4) arrays of x0, y0, x1, y1. Default boxes are (n, 4) arrays of centre x, y, width, height.
"""

import cv2
import numpy as np

# Width and height, in strides of the head that carries them.
ANCHOR_SHAPES = np.array([[1.6, 1.6], [2.4, 2.4], [2.8, 1.4], [1.4, 2.8]], np.float32)
HEAD_STRIDES = {"boxes_16": 16, "boxes_32": 32}
VARIANCES = np.array([0.1, 0.1, 0.2, 0.2], np.float32)
MAX_LOG_SCALE = 4


def generate_anchors(
    rows: int,
    columns: int,
    stride: int,
    shapes: np.ndarray = ANCHOR_SHAPES,
    indices: np.ndarray | None = None,
) -> np.ndarray:
    """Return the float32 default boxes in pixels, in the order of a head's output: shape, row, column.

    With `indices`, return only those.
    """
    indices = np.arange(len(shapes) * rows * columns) if indices is None else indices
    shape_index, y, x = np.unravel_index(indices, (len(shapes), rows, columns))
    return (stride * np.column_stack([x + 0.5, y + 0.5, shapes[shape_index]])).astype(np.float32)


def convert_to_corners(centred: np.ndarray) -> np.ndarray:
    """Convert (n, 4) boxes from centre and size to corners."""
    return np.hstack([centred[:, :2] - centred[:, 2:] / 2, centred[:, :2] + centred[:, 2:] / 2])


def encode_boxes(boxes: np.ndarray, default_boxes: np.ndarray) -> np.ndarray:
    """Return the (n, 4) regression targets of `boxes`, each relative to its default box."""
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    sizes = boxes[:, 2:] - boxes[:, :2]
    shifts = (centres - default_boxes[:, :2]) / default_boxes[:, 2:]
    log_scales = np.log(sizes / default_boxes[:, 2:])
    return np.hstack([shifts, log_scales]) / VARIANCES


def decode_boxes(offsets: np.ndarray, default_boxes: np.ndarray) -> np.ndarray:
    """Return the boxes that the (n, 4) predicted `offsets` encode."""
    shifts, log_scales = np.hsplit(offsets * VARIANCES, 2)
    centres = default_boxes[:, :2] + shifts * default_boxes[:, 2:]
    sizes = np.exp(log_scales.clip(-MAX_LOG_SCALE, MAX_LOG_SCALE)) * default_boxes[:, 2:]
    return convert_to_corners(np.hstack([centres, sizes]))


def compute_areas(boxes: np.ndarray) -> np.ndarray:
    """Return the areas of (..., 4) `boxes`. An inverted box has area 0."""
    return (boxes[..., 2:] - boxes[..., :2]).clip(0).prod(-1)


def compute_intersections(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the (len(first), len(second)) areas of intersection."""
    starts = np.maximum(first[:, None], second)[..., :2]
    stops = np.minimum(first[:, None], second)[..., 2:]
    return compute_areas(np.dstack([starts, stops]))


def measure_gaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the (x, y) gaps between boxes that broadcast together. An overlap is a negative gap."""
    before = first[..., :2] - second[..., 2:]
    after = second[..., :2] - first[..., 2:]
    return np.maximum(before, after)


def compute_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the (len(first), len(second)) intersections over union."""
    intersections = compute_intersections(first, second)
    return intersections / (compute_areas(first)[:, None] + compute_areas(second) - intersections)


def suppress_non_maxima(
    boxes: np.ndarray, scores: np.ndarray, min_score: float, max_iou: float, max_count: int
) -> list[int]:
    """Return the indices that non-maximum suppression keeps, of the top `max_count` above `min_score`."""
    boxes_xywh = boxes.copy()
    boxes_xywh[:, 2:] -= boxes[:, :2]
    return list(cv2.dnn.NMSBoxes(boxes_xywh.tolist(), scores.tolist(), min_score, max_iou, top_k=max_count))
