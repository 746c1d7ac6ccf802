"""Visualisation of an inspection result."""

import cv2
import numpy as np

from engines.imaging.raster import Raster, convert_to_rgb
from engines.results import InspectionResult

# Lines, text and margins are scaled by one step for each this many pixels of the page's longer side.
PX_PER_THICKNESS_STEP = 1200
CAPTION_HEIGHT_PX = 28
LABEL_WIDTH_PX = 110
LABEL_HEIGHT_PX = 14
MARGIN_PX = 4
BACKGROUND_LEVEL = 225
RED = (220, 20, 20)
GREEN = (20, 130, 40)
SCAN_BLUR_SIGMA_PX = 0.7
TONE_SAMPLE_COUNT = 20_000
# Ridge term of the tone fit: a page of two colours leaves most coefficients undetermined.
TONE_REGULARISATION = 1e-3


def draw_result(page: Raster, scan: Raster, inspection: InspectionResult) -> np.ndarray:
    """Return a uint8 RGB image: the page beside its scan, each defect boxed on both, under the verdict."""
    page_rgb = convert_to_rgb(page)
    scan_rgb = convert_to_rgb(scan)
    thickness = max(1, round(max(page_rgb.shape) / PX_PER_THICKNESS_STEP))
    box_margins = np.array([-1, -1, 1, 1]) * MARGIN_PX * thickness
    for defect in inspection.defects:
        for image, box in ((page_rgb, defect.box), (scan_rgb, defect.scan_box)):
            left, top, right, bottom = np.add(box or defect.box, box_margins).tolist()
            cv2.rectangle(image, (left, top), (right, bottom), RED, thickness)
            label_x = min(max(left, 0), image.shape[1] - LABEL_WIDTH_PX * thickness)
            label_y = max(top - MARGIN_PX, LABEL_HEIGHT_PX * thickness)
            _draw_text(image, defect.kind, (label_x, label_y), 0.5, RED, thickness)
    scale_factor = len(page_rgb) / len(scan_rgb)
    if not 0.7 < scale_factor < 1.1:
        scan_size = (max(1, round(scan_rgb.shape[1] * scale_factor)), len(page_rgb))
        scan_rgb = cv2.resize(scan_rgb, scan_size, interpolation=cv2.INTER_AREA)
    height = max(len(page_rgb), len(scan_rgb))
    caption_px = CAPTION_HEIGHT_PX * thickness
    panels = []
    for image in (page_rgb, scan_rgb):
        padding = ((caption_px, height - len(image)), (MARGIN_PX, MARGIN_PX), (0, 0))
        panels.append(np.pad(image, padding, constant_values=BACKGROUND_LEVEL))
    canvas = np.hstack(panels)
    caption = "PASS" if inspection.passed else f"REJECT: {inspection.reason.value}"
    _draw_text(canvas, caption, (6, caption_px * 3 // 4), 0.7, GREEN if inspection.passed else RED, thickness)
    return canvas


def draw_overlay(page: np.ndarray, scan: np.ndarray) -> np.ndarray:
    """Return an image that is grey where two aligned images agree, green for added ink, magenta for missing.

    All three are (height, width, 3) uint8 RGB. The page becomes the green channel and the scan the other
    two. The page is first matched to the scan's tones and blur, or all of it would be tinted.
    """
    scan_grey = cv2.cvtColor(scan, cv2.COLOR_RGB2GRAY)
    blurred_page = cv2.GaussianBlur(page, (0, 0), SCAN_BLUR_SIGMA_PX)
    step = max(1, round((scan_grey.size / TONE_SAMPLE_COUNT) ** 0.5))
    page_samples = blurred_page[::step, ::step].reshape(-1, 3).T / 255
    scan_samples = scan_grey[::step, ::step].ravel()
    features = np.column_stack(_expand_quadratic(*page_samples))
    normal_matrix = features.T @ features + TONE_REGULARISATION * np.eye(features.shape[1])
    coefficients = np.linalg.solve(normal_matrix, features.T @ scan_samples)
    # A look-up table from RGB, at 6 bits per channel, to the scan's grey level.
    grid = np.ix_(*[np.arange(2, 256, 4) / 255] * 3)
    tones = sum(weight * term for weight, term in zip(coefficients, _expand_quadratic(*grid), strict=True))
    table = np.clip(tones, 0, 255).astype(np.uint8)
    page_grey = table[tuple(cv2.split(blurred_page >> 2))]
    return cv2.merge([scan_grey, page_grey, scan_grey])


def _draw_text(
    image: np.ndarray,
    text: str,
    origin: tuple[int, int],
    font_scale: float,
    colour: tuple[int, int, int],
    thickness: int,
) -> None:
    font = cv2.FONT_HERSHEY_SIMPLEX
    cv2.putText(image, text, origin, font, font_scale * thickness, colour, thickness, cv2.LINE_AA)


def _expand_quadratic(r: np.ndarray, g: np.ndarray, b: np.ndarray) -> list[np.ndarray]:
    return [np.ones_like(r), r, g, b, r * r, g * g, b * b, r * g, g * b, b * r]
