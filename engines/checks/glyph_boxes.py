"""A page's glyph boxes: from the PDF's text layer, and otherwise from connected components."""

from dataclasses import dataclass

import cv2
import numpy as np
from scipy.spatial import KDTree

from engines.imaging import ops
from engines.imaging.components import measure_components, merge_boxes
from engines.imaging.raster import TextLayer
from engines.runtime.device_array import Array, to_host
from engines.runtime.kernel import kernel

# Larger type has defects that are large enough for the detector and the content check.
MAX_EM_MM = 9.0
MIN_EM_MM = 1.0
# With fewer scan pixels per em, similar characters cannot be told apart.
MIN_EM_SCAN_PX = 16
MAX_GLYPH_HEIGHT_EM = 1.3
MAX_STEM_WIDTH_EM = 0.25
# The other components of a line of text are punctuation; a screen of dots has nothing else.
MIN_LETTER_HEIGHT_EM = 0.4
MIN_LETTER_FRACTION = 0.4
MAX_GLYPH_FILL = 0.85
MAX_GLYPH_ASPECT = 7
MAX_BLOCK_HEIGHT_EM = 4
MIN_INK_LEVELS = 60
GROUND_WINDOW_SAMPLES = 11
GROUND_SAMPLE_MM = 0.7
MIN_RULE_LENGTH_MM = 8.0
WORD_GAP_MM = 2.5
ACCENT_GAP_MM = 0.3
MEAN_GLYPH_HEIGHT_EM = 0.68
# A frame, such as a form's bubble, is a convex outline around other ink. Its aspect is width over height.
MIN_FRAME_HEIGHT_MM = 2.0
MIN_FRAME_ASPECT = 0.9
MIN_FRAME_SOLIDITY = 0.96
MIN_FRAME_LINE_FRACTION = 0.4


@dataclass(frozen=True)
class GlyphBoxes:
    """A row for each glyph. `boxes` is left, top, right and bottom in page pixels."""

    boxes: np.ndarray
    em_px: np.ndarray
    # The index in `TextLayer.text`, or -1 for a connected component.
    offsets: np.ndarray
    substituted: np.ndarray


def find_glyph_boxes(
    grey: Array, scale_factor: float, px_per_mm: float, layer: TextLayer | None
) -> GlyphBoxes:
    """`grey` is the artwork reduced by `scale_factor`, at `px_per_mm`."""
    ink = segment_ink(grey, px_per_mm)
    parts = []
    if layer is not None:
        kept = (layer.em_px > 0) & (layer.em_px * scale_factor <= MAX_EM_MM * px_per_mm)
        known = kept & layer.known_outlines
        parts.append((layer.boxes[known], layer.em_px[known], layer.offsets[known], layer.substituted[known]))
        covered = (layer.boxes[kept] * scale_factor + (-1, -1, 2, 2)).clip(0, max(grey.shape)).astype(int)
        ink = ink.copy()
        for left, top, right, bottom in covered.tolist():
            ink[top:bottom, left:right] = 0
    boxes, em_px = find_components(ink, px_per_mm)
    boxes /= scale_factor
    if layer is not None and len(boxes) and len(layer.boxes):
        # A frame around one of the layer's glyphs would be compared together with that glyph.
        layer_centres = KDTree(layer.boxes.reshape(-1, 2, 2).mean(1))
        clear = layer_centres.query(boxes.reshape(-1, 2, 2).mean(1))[0] > em_px / scale_factor / 2
        boxes, em_px = boxes[clear], em_px[clear]
    fields = np.empty((0, 4)) if layer is None else layer.field_boxes
    centres = (boxes[:, None, :2] + boxes[:, None, 2:]) / 2
    in_field = ((centres > fields[:, :2]) & (centres < fields[:, 2:])).all(2).any(1)
    parts.append((boxes, em_px / scale_factor, np.full(len(boxes), -1), in_field))
    return GlyphBoxes(*map(np.concatenate, zip(*parts, strict=True)))


@ops.primitive(lambda first, second: np.abs(first - second))
def subtract_absolute(first: Array, second: Array) -> Array:
    return cv2.absdiff(first, second)


@kernel
def mask_ink(grey: Array, ground: Array, rule_length_px: int) -> Array:
    """Return a uint8 mask: 1 where `grey` differs from the enlarged `ground`, except on rules."""
    ground = ops.resize(ground, grey.shape[::-1], cv2.INTER_NEAREST)
    ink = (subtract_absolute(grey, ground) >= MIN_INK_LEVELS).astype(np.uint8)
    windows = (rule_length_px, 1), (1, rule_length_px)
    return ink - np.maximum(*(ops.dilate(ops.erode(ink, window), window) for window in windows))


@kernel
def subsample_image(image: Array, step: int) -> Array:
    return image[step // 2 :: step, step // 2 :: step].copy()


def segment_ink(grey: Array, px_per_mm: float) -> np.ndarray:
    """Return 1 where `grey` differs from its local median, except on horizontal and vertical rules."""
    samples = subsample_image(grey, max(1, round(GROUND_SAMPLE_MM * px_per_mm)))
    ground = cv2.medianBlur(to_host(samples), GROUND_WINDOW_SAMPLES)
    return to_host(mask_ink(grey, ground, round(MIN_RULE_LENGTH_MM * px_per_mm) | 1))


def is_frame(crop: np.ndarray) -> bool:
    """Whether the ink in a component's box is a convex outline with more ink in its middle."""
    height, width = crop.shape
    if not crop[height // 3 : height - height // 3, width // 3 : width - width // 3].any():
        return False
    contours = cv2.findContours(crop, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    outline = max(contours, key=cv2.contourArea)
    return cv2.contourArea(outline) > MIN_FRAME_SOLIDITY * cv2.contourArea(cv2.convexHull(outline))


def find_frames(ink: np.ndarray, boxes: np.ndarray, lines: np.ndarray, px_per_mm: float) -> np.ndarray:
    """Return a bool for each of the components' `boxes`. `lines` has the label of each one's line of text.

    A RIP draws a thin stroke and the character inside it with different weights, so no one model fits both.
    """
    width, height = (boxes[:, 2:] - boxes[:, :2]).T
    mask = (height >= MIN_FRAME_HEIGHT_MM * px_per_mm) & (height <= MAX_EM_MM * px_per_mm)
    mask &= width >= MIN_FRAME_ASPECT * height

    def keep_dominant(mask: np.ndarray) -> np.ndarray:
        # A bold "o" or "e" resembles a frame, but the other letters of its line do not.
        areas = width * height
        return (
            mask
            & (np.bincount(lines, areas * mask) > MIN_FRAME_LINE_FRACTION * np.bincount(lines, areas))[lines]
        )

    mask = keep_dominant(mask)
    mask[mask] = [is_frame(ink[top:bottom, left:right]) for left, top, right, bottom in boxes[mask].tolist()]
    return keep_dominant(mask)


def find_components(ink: np.ndarray, px_per_mm: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the boxes (n, 4) and estimated em sizes (n,) of the glyph-sized components of `ink`."""
    if not cv2.countNonZero(ink):
        return np.empty((0, 4)), np.empty(0)
    accent_kernel = np.ones((round(ACCENT_GAP_MM * px_per_mm) | 1, 1), np.uint8)
    ink = cv2.morphologyEx(ink, cv2.MORPH_CLOSE, accent_kernel)
    boxes, area, pixels = measure_components(ink)
    left, top = boxes[:, :2].T
    width, height = (boxes[:, 2:] - boxes[:, :2]).T
    joined = cv2.dilate(ink, np.ones((1, round(WORD_GAP_MM * px_per_mm) | 1), np.uint8))
    line_count, line_labels = cv2.connectedComponents(joined)
    line_boxes = merge_boxes(boxes, line_labels[pixels], line_count)
    lines = line_labels[top + height // 2, left + width // 2]
    frames = find_frames(ink, boxes, line_labels[pixels], px_per_mm)
    area *= ~frames
    line_areas = np.bincount(lines, area, line_count).clip(1)
    line_em_px = np.bincount(lines, area * height, line_count) / line_areas / MEAN_GLYPH_HEIGHT_EM
    em_px = line_em_px[lines]
    # Barcodes, matrix codes and hatching are not text: most of their ink is in bars, blocks or long strokes.
    atypical = (area > MAX_GLYPH_FILL * width * height) | (height > MAX_GLYPH_ASPECT * width)
    atypical_area = np.bincount(lines, area * atypical, line_count) / line_areas
    single_line = line_boxes[:, 3] - line_boxes[:, 1] <= MAX_BLOCK_HEIGHT_EM * line_em_px
    letter_counts = np.bincount(lines, height >= MIN_LETTER_HEIGHT_EM * em_px, line_count)
    is_text = (
        single_line
        & (atypical_area < 0.5)
        & (letter_counts >= MIN_LETTER_FRACTION * np.bincount(lines, None, line_count))
    )
    blocks = (area > MAX_GLYPH_FILL * width * height) & (
        np.minimum(width, height) > MAX_STEM_WIDTH_EM * em_px
    )
    kept = (
        ~blocks
        & ~frames
        & is_text[lines]
        & (lines > 0)
        & (height <= MAX_GLYPH_HEIGHT_EM * em_px)
        & (em_px <= MAX_EM_MM * px_per_mm)
        & (em_px >= MIN_EM_MM * px_per_mm)
    )
    return boxes[kept].astype(float), em_px[kept]
