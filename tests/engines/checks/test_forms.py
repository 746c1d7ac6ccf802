"""Frames, hairlines and hatching, which a press and a scanner reproduce with another contrast than type."""

import cv2
import numpy as np
import pytest

from engines.checks.glyph_boxes import find_components
from simulator.pages import Page
from tests.support.inspection_harness import InspectionHarness, create_letter_page, paint_page


@pytest.mark.parametrize("label_radius_px", [8, 14], ids=["separate label", "label touches the frame"])
def test_a_frame_around_a_character_is_not_a_glyph(label_radius_px):
    ink = np.zeros((200, 500), np.uint8)
    for left in range(40, 460, 70):
        cv2.ellipse(ink, (left, 50), (20, 14), 0, 0, 360, 1, 2)
        cv2.line(ink, (left - 3, 50 - label_radius_px), (left + 3, 50 + label_radius_px), 1, 2)
    boxes, _ = find_components(ink, px_per_mm=8)
    assert (boxes[:, 2] - boxes[:, 0] < 20).all()


def test_a_bold_letter_that_resembles_a_frame_is_a_glyph():
    ink = np.zeros((100, 300), np.uint8)
    for left in (20, 50, 115, 145):
        cv2.polylines(ink, [np.array([(left, 36), (left, 60), (left + 16, 60)])], False, 1, 5)
    cv2.circle(ink, (92, 50), 8, 1, 7)
    boxes, _ = find_components(ink, px_per_mm=8)
    assert len(boxes) == 5


@pytest.fixture(scope="module")
def inspect_pages():
    harness = InspectionHarness(3)
    return lambda reference, printed: harness.inspect(reference, harness.simulate_scan(printed))


def add_rule(level, top, height_px):
    return paint_page(
        create_letter_page(), lambda artwork: artwork[top : top + height_px, 40:320].fill(level)
    )


def add_hatching(dark_level):
    artwork = create_letter_page().artwork.copy()
    artwork[350:410, 80:280] = np.where(np.arange(60) % 4 < 2, dark_level, 255)[:, None, None]
    return Page(artwork, 100)


@pytest.mark.parametrize("top", range(378, 384))
def test_a_missing_hairline_is_rejected_at_any_position_in_a_cell(inspect_pages, top):
    assert not inspect_pages(add_rule(0, top, 1), create_letter_page()).passed


@pytest.mark.parametrize(("height_px", "printed_level", "passed"), [(1, 205, True), (2, 220, False)])
def test_only_a_hairline_may_print_much_lighter(inspect_pages, height_px, printed_level, passed):
    pages = (add_rule(level, 380, height_px) for level in (0, printed_level))
    assert inspect_pages(*pages).passed == passed


def test_the_contrast_of_fine_hatching_is_not_extra_content(inspect_pages):
    assert inspect_pages(add_hatching(235), add_hatching(0)).measures["mismatch_mm2"] < 40


def test_fine_hatching_on_bare_paper_is_extra_content(inspect_pages):
    assert inspect_pages(create_letter_page(), add_hatching(0)).measures["mismatch_mm2"] > 600
