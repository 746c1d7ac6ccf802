"""Connected components' boxes and areas, from the runs of a mask.

`cv2.connectedComponentsWithStats` updates its statistics at every pixel, which takes five times as long as
the labelling.
"""

import cv2
import numpy as np


def merge_boxes(boxes: np.ndarray, labels: np.ndarray, label_count: int) -> np.ndarray:
    """Return the (label_count, 4) union of each label's (n, 4) integer `boxes`, or zeros if it has none."""
    merged = np.zeros((4, label_count), boxes.dtype)
    for bounds, values, ufunc in zip(merged, boxes.T, [np.minimum] * 2 + [np.maximum] * 2, strict=True):
        bounds[labels] = values
        ufunc.at(bounds, labels, values)
    return merged.T


def measure_components(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray, tuple[np.ndarray, np.ndarray]]:
    """Return the boxes (n, 4), the areas (n,) and the (rows, columns) of one pixel of each component.

    `mask` is 2-D uint8, of zero and one other value. Boxes are left, top, right and bottom, in pixels.
    """
    label_count, label_image = cv2.connectedComponents(mask)
    padded = cv2.copyMakeBorder(mask, 0, 0, 1, 1, cv2.BORDER_CONSTANT).ravel()
    starts, stops = np.flatnonzero(padded[1:] != padded[:-1]).reshape(-1, 2).T
    rows = starts // (mask.shape[1] + 2)
    columns = starts - rows * (mask.shape[1] + 2)
    lengths = stops - starts
    labels = label_image[rows, columns].astype(np.intp) - 1
    runs = np.stack([columns, rows, columns + lengths, rows + 1]).T
    run_indices = np.empty(label_count - 1, np.intp)
    run_indices[labels] = np.arange(len(labels))
    pixels = rows[run_indices], columns[run_indices]
    return merge_boxes(runs, labels, label_count - 1), np.bincount(labels, lengths), pixels
