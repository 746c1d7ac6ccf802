"""Cropped and black-and-white scans."""

import cv2
import numpy as np
import pytest

from engines.imaging.raster import Raster
from engines.inspector import Inspector
from engines.preprocessing.reference import prepare_page
from engines.results import Reason
from engines.runtime import open_runtime
from engines.settings import Handling, Sensitivity, Zone
from simulator.statements import compose_text_page
from tests.support.inspection_harness import box_contains_point

DPI = 150
PX_PER_MM = DPI / 25.4
ARTWORK = compose_text_page(np.random.default_rng(0), size_mm=(105, 148), size_pt=11).rasterise(DPI).artwork


def draw_box(artwork, left_mm, top_mm, right_mm, bottom_mm, level=0):
    left, top, right, bottom = (round(edge * PX_PER_MM) for edge in (left_mm, top_mm, right_mm, bottom_mm))
    artwork = artwork.copy()
    artwork[top:bottom, left:right] = level
    return artwork


def draw_text(artwork, text):
    """Write `text` between 1.2 and 3 mm from the top edge."""
    return cv2.putText(
        artwork.copy(), text, (200, 17), cv2.FONT_HERSHEY_SIMPLEX, 0.5, (0, 0, 0), 1, cv2.LINE_AA
    )


def scan_page(artwork, cropped_mm=0):
    """Return a soft scan that lacks `cropped_mm` of the page's left side."""
    return cv2.GaussianBlur(artwork, (0, 0), 0.6)[:, round(cropped_mm * PX_PER_MM) :] // 8 * 7 + 15


def inspect_scan(artwork, scan, trim_box=None, **settings):
    sensitivity = Sensitivity(**settings)
    inspector = Inspector(
        open_runtime("onnxruntime", threads=1), None, sensitivity, Handling(framing="cropped")
    )
    page = prepare_page(Raster(artwork, DPI, trim_box=trim_box), None, sensitivity)
    return inspector.inspect(page, Raster(np.ascontiguousarray(np.atleast_3d(scan)), DPI))


@pytest.mark.parametrize(
    ("cropped_mm", "reason"), [(10, Reason.OK), (18, Reason.OK), (23, Reason.INCOMPLETE)]
)
def test_a_scan_may_lack_blank_margin_but_no_text(cropped_mm, reason):
    assert inspect_scan(ARTWORK, scan_page(ARTWORK, cropped_mm)).reason is reason


def test_a_scan_that_lacks_margin_is_still_inspected():
    marked = draw_box(ARTWORK, 50, 135, 53, 138)
    assert inspect_scan(ARTWORK, scan_page(marked, 18)).reason is Reason.DEFECT


def test_a_scan_may_lack_crop_marks_but_no_logo():
    crop_mark = draw_box(ARTWORK, 2, 10, 9, 10.3)
    logo = draw_box(ARTWORK, 4.5, 10, 6.5, 14)
    assert inspect_scan(crop_mark, scan_page(crop_mark, 12)).passed
    assert inspect_scan(logo, scan_page(logo, 6.5)).reason is Reason.INCOMPLETE
    assert inspect_scan(logo, scan_page(logo, 8), trim_box=(50, 0, 620, 874)).passed
    zone = Zone(left_mm=0, top_mm=0, width_mm=10, height_mm=20, treat="ignored")
    assert inspect_scan(logo, scan_page(logo, 8), zones=[zone]).passed


def test_text_at_the_edge_is_inspected_and_must_show():
    page = draw_text(ARTWORK, "Record 13579 of 24680")
    assert inspect_scan(page, scan_page(page)).passed
    assert not inspect_scan(page, scan_page(draw_text(ARTWORK, "Record 80402 of 24680"))).passed
    assert inspect_scan(page, scan_page(page)[20:]).reason is Reason.INCOMPLETE


@pytest.mark.parametrize("dithered", [False, True])
def test_a_black_and_white_scan_shows_a_solid_mark_on_a_light_tint(dithered):
    page = draw_box(ARTWORK, 20, 132, 80, 143, level=200)

    def binarise_page(artwork):
        tone = artwork[..., 0]
        screen = (np.indices(tone.shape) % 2 == 0).all(0) & dithered
        return np.where((tone < 128) | (screen & (tone == 200)), 0, 255).astype(np.uint8)

    assert inspect_scan(page, binarise_page(page)).passed
    (defect,) = inspect_scan(page, binarise_page(draw_box(page, 40, 136, 43, 139))).defects
    assert (defect.kind, defect.value) == ("stray_ink", pytest.approx(9, abs=2.5))
    assert box_contains_point(defect.box, (41.5 * PX_PER_MM, 137.5 * PX_PER_MM))
