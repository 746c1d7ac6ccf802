"""Reading variable text fields with RapidOCR, and checking them for blots."""

import importlib.resources
from collections.abc import Sequence
from functools import cache
from typing import Any

import cv2
import numpy as np

from engines.checks.base import CheckInput, CheckResult, Violation
from engines.checks.variable_fields import get_page_box, get_working_box, sample_box
from engines.results import FieldResult

# In RapidOCR's wheel. With an explicit path, the library downloads nothing.
MODEL_PATH = "models/PP-OCRv6_rec_small.onnx"
# Channels, height and minimum width. RapidOCR's default width of 320 would mostly be padding.
INPUT_SHAPE = [3, 48, 96]
MIN_CONFIDENCE = 0.8
MIN_CONTRAST_LEVELS = 50
# Around the ink, as a fraction of the line's height.
MARGIN_FRACTION = 0.25
# Ink is a blot if it holds a disc of this diameter, and of this multiple of the median stroke's width.
MIN_BLOT_MM = 0.7
MAX_STROKE_RATIO = 2.2
# The line is cropped to the components that have this fraction of the median one's area.
MIN_AREA_FRACTION = 0.3


@cache
def load_recogniser() -> Any:
    # Deferred: only recipes with text fields need it.
    from rapidocr import RapidOCR

    parameters = {
        "Global.log_level": "error",
        "EngineConfig.onnxruntime.intra_op_num_threads": 1,
        "Rec.model_path": str(importlib.resources.files("rapidocr") / MODEL_PATH),
        "Rec.rec_img_shape": INPUT_SHAPE,
    }
    recogniser = RapidOCR(params=parameters)
    # The first call loads the model.
    recogniser.recognize_txt([np.zeros((*INPUT_SHAPE[1:], 3), np.uint8)])
    return recogniser


def recognise_lines(images: Sequence[np.ndarray]) -> list[str | None]:
    """Return the text of each uint8 grey image of one line, or None if it is not read confidently."""
    # Loaded even without `images`, so that a job's speed trial, whose fields are blank, bears that delay.
    recogniser = load_recogniser()
    if not images:
        return []
    output = recogniser.recognize_txt([cv2.cvtColor(image, cv2.COLOR_GRAY2BGR) for image in images])
    return [
        text.strip() or None if score >= MIN_CONFIDENCE else None
        for text, score in zip(output.txts, output.scores, strict=True)
    ]


def normalise_field(image: np.ndarray) -> np.ndarray | None:
    """Return `image` as full-range dark text on a light ground, or None if it is blank."""
    darkest, lightest = cv2.minMaxLoc(cv2.blur(image, (2, 2)))[:2]
    if lightest - darkest < MIN_CONTRAST_LEVELS:
        return None
    ground = np.median(np.concatenate([image[0], image[-1], image[:, 0], image[:, -1]]))
    ink = darkest if 2 * ground > darkest + lightest else lightest
    return (255 * (image.astype(np.float32) - ink) / (ground - ink)).clip(0, 255).astype(np.uint8)


def crop_line(image: np.ndarray) -> np.ndarray:
    """Return the rows of the normalised `image` that hold its characters, with a margin."""
    statistics = cv2.connectedComponentsWithStats((image < 128).view(np.uint8))[2][1:]
    areas = statistics[:, cv2.CC_STAT_AREA]
    characters = statistics[areas >= MIN_AREA_FRACTION * np.median(areas[areas >= areas.mean() / 2])]
    left, top = characters[:, :2].min(0)
    right, bottom = (characters[:, :2] + characters[:, 2:4]).max(0)
    margin = round(MARGIN_FRACTION * (bottom - top))
    # A point or a sign beside the outer characters is within one line height.
    side_margin = bottom - top
    padded = np.pad(image, ((margin, margin), (margin, margin)), constant_values=255)
    return padded[
        top : bottom + 2 * margin, max(0, left + margin - side_margin) : right + margin + side_margin
    ]


def measure_blot_px(image: np.ndarray) -> tuple[float, float]:
    """Return the width of the thickest ink in the normalised `image`, and that of its median stroke."""
    depths = cv2.distanceTransform(np.pad(image < 128, 1).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    ridges = depths[(depths > 0) & (depths >= cv2.dilate(depths, None))]
    return 2 * float(ridges.max()) - 1, 2 * float(np.median(ridges))


def check_text_fields(pair: CheckInput) -> CheckResult:
    """Read each text field. `field_comparison` compares the results with the data."""
    placed_fields = [placed for placed in pair.fields if placed.field.kind == "text"]
    if not placed_fields:
        return CheckResult()
    violations = []
    lines = {}
    for index, placed in enumerate(placed_fields):
        image = sample_box(pair, np.array(get_page_box(pair, placed), float), 1 / pair.scan_scale)
        normalised = normalise_field(np.ascontiguousarray(np.rot90(image, placed.field.rotation // 90)))
        if normalised is None:
            continue
        lines[index] = crop_line(normalised)
        blot_mm, stroke_mm = np.divide(measure_blot_px(normalised), pair.scan_px_per_mm)
        if blot_mm > (limit_mm := max(MIN_BLOT_MM, MAX_STROKE_RATIO * stroke_mm)):
            detail = f"field {placed.field.name} has a blot of {blot_mm:.1f} mm"
            violations.append(
                Violation("stray_ink", get_working_box(pair, placed), blot_mm, limit_mm, detail)
            )
    texts = dict(zip(lines, recognise_lines(list(lines.values())), strict=True))
    results = []
    for index, placed in enumerate(placed_fields):
        name, text = placed.field.name, texts.get(index)
        results.append(FieldResult(get_page_box(pair, placed), name, text))
        if text is None:
            kind, problem = (
                ("unreadable_text", "can't be read") if index in lines else ("missing_text", "is blank")
            )
            violations.append(Violation(kind, get_working_box(pair, placed), 1, 0, f"field {name} {problem}"))
    return CheckResult(violations, fields=tuple(results))
