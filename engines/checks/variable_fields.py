"""Sampling a recipe's variable fields from the scan, and decoding those that hold a barcode."""

from dataclasses import replace

import numpy as np

from engines.checks.barcode_crops import sample_frames
from engines.checks.barcode_reading import sharpen_image
from engines.checks.barcode_reference import ReferenceBarcode, decode_regions
from engines.checks.base import CheckInput
from engines.imaging.warp import compute_bounding_box
from engines.results import Box
from engines.variable_settings import PlacedField

# A field that is drawn tightly around its barcode lacks the quiet zone.
BARCODE_MARGIN_MM = 4.0
# The sampling step in scan pixels, and the unsharp mask's amount.
BARCODE_ATTEMPTS = ((1.0, 0.0), (0.5, 1.0))
SHARPENING_SIGMA_SCAN_PX = 2.0


def get_working_box(pair: CheckInput, placed: PlacedField) -> np.ndarray:
    return np.multiply(placed.box_mm, pair.aligned.px_per_mm)


def get_page_box(pair: CheckInput, placed: PlacedField) -> Box:
    return compute_bounding_box(get_working_box(pair, placed).reshape(2, 2) / pair.page_to_working)


def sample_box(pair: CheckInput, box: np.ndarray, step_px: float) -> np.ndarray:
    """Return the scan's uint8 grey image of `box`, at `step_px` per pixel. Both are in page pixels."""
    size = ((box[2:] - box[:2]) / step_px).round().astype(int).clip(2)
    frame = np.vstack([pair.convert_to_working(box[:2]), np.diag(step_px * pair.page_to_working)])
    return np.ascontiguousarray(next(sample_frames(pair.scan_mapping, size[None], frame[None])))


def read_barcode_field(pair: CheckInput, placed: PlacedField) -> ReferenceBarcode | None:
    """Return the code that is centred in the field, located and measured in page pixels."""
    box = np.array(get_page_box(pair, placed), float)
    margin_px = BARCODE_MARGIN_MM * pair.scan_px_per_mm / pair.scan_scale
    search_box = box + margin_px * np.array([-1, -1, 1, 1])
    for scan_step_px, sharpening in BARCODE_ATTEMPTS:
        step_px = scan_step_px / pair.scan_scale
        image = sample_box(pair, search_box, step_px)
        if sharpening:
            image = sharpen_image(image, SHARPENING_SIGMA_SCAN_PX / scan_step_px, sharpening)
        for code in decode_regions(image, np.array([[0, 0, *image.shape[::-1]]])):
            corners = search_box[:2] + step_px * code.corners
            is_inside = (box[:2] <= corners.mean(0)).all() and (corners.mean(0) < box[2:]).all()
            if is_inside and (code.is_decodable or pair.barcode_settings.gs1):
                return replace(code, corners=corners, module_px=step_px * code.module_px)
    return None
