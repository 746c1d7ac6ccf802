"""The self-test's simulated sheets: small, and simple enough for any working model to get right."""

import cv2
import numpy as np

from calibration import store
from engines.bundle.contents import Bundle, KnownAnswer
from engines.calibrators.simulated_line import calibrate_line
from simulator.line import Line
from simulator.pages import Page

SIZE_PX = (224, 256)
DPI = 100
LINE_SEED = 1
# Each colour differs between its channels, so that an engine that swaps two channels rejects the good sheet.
PATCH_COLOURS = ((200, 30, 40), (240, 210, 20), (30, 90, 170), (40, 150, 70))
TEXT_LINES = ("Known answers", "for this engine", "Total 1380.50")
# For each defective sheet: the defect's box (left, top, right, bottom) and its level.
DEFECTS = {"blot": ((140, 205, 156, 221), 0), "void": ((30, 42, 46, 58), 255)}


def draw_test_page() -> np.ndarray:
    """Return the test page as uint8 RGB of `SIZE_PX`, which is width and height."""
    pixels = np.full((SIZE_PX[1], SIZE_PX[0], 3), 255, np.uint8)
    for index, colour in enumerate(PATCH_COLOURS):
        pixels[25:75, 18 + 49 * index : 59 + 49 * index] = colour
    for index, text in enumerate(TEXT_LINES):
        origin = 18, 110 + 32 * index
        cv2.putText(pixels, text, origin, cv2.FONT_HERSHEY_SIMPLEX, 0.7, (0, 0, 0), 2, cv2.LINE_AA)
    cv2.circle(pixels, (50, 213), 18, PATCH_COLOURS[2], -1, cv2.LINE_AA)
    return pixels


def write_test_vectors(bundle: Bundle) -> list[KnownAnswer]:
    """Write the scans and their calibration. The answers are the ground truth, not any model's output."""
    line = Line.draw(LINE_SEED, DPI)
    prints = {"good": draw_test_page()}
    for name, ((left, top, right, bottom), level) in DEFECTS.items():
        prints[name] = draw_test_page()
        prints[name][top:bottom, left:right] = level
    scans = {
        name: line.run(Page(pixels, DPI), np.random.default_rng(seed), dusty=False).scan
        for seed, (name, pixels) in enumerate(prints.items())
    }
    # One scan is converted to 16 bits, which exercises the separate 16-bit flat-field correction.
    scans["void"] = scans["void"].astype(np.uint16) * (65535 // np.iinfo(scans["void"].dtype).max)
    bundle.test_vectors_path.parent.mkdir()
    np.savez_compressed(bundle.test_vectors_path, page=draw_test_page(), **scans)  # type: ignore[arg-type]
    store.write_calibration_file(calibrate_line(line, SIZE_PX), bundle.calibration_path)
    return [KnownAnswer(name=name, defect=DEFECTS[name][0] if name in DEFECTS else None) for name in scans]
