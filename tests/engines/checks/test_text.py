from dataclasses import replace

import numpy as np
import pytest

from engines.results import Reason
from engines.settings import Zone
from simulator.document_faults import replace_text
from simulator.documents import TextRun, measure_width_mm
from simulator.pages import Page
from simulator.statements import DEFAULT_FONT, STATEMENT_SIZE_MM, compose_text_page
from tests.support.inspection_harness import InspectionHarness, box_contains_point

FIELD = TextRun("Herr Müller owes -1386.50 EUR", 20, 134, 9, DEFAULT_FONT)
PX_PER_MM = 200 / 25.4


def build_letter(*runs):
    body = compose_text_page(np.random.default_rng(0), size_mm=STATEMENT_SIZE_MM, size_pt=9)
    return replace(body, runs=(*body.runs, *runs))


def replace_character(old, new):
    """Return the runs of `FIELD` with one character replaced in place, and a point where they differ."""
    before, _, after = FIELD.text.partition(old)
    left_mm, right_mm = (
        FIELD.left_mm + measure_width_mm(replace(FIELD, text=text)) for text in (before, before + old)
    )
    runs = [
        replace(FIELD, text=before),
        replace(FIELD, text=new, left_mm=left_mm),
        replace(FIELD, text=after, left_mm=right_mm),
    ]
    height_mm = 2.2 if old == "ü" else 0.5
    return runs, np.array([(left_mm + right_mm) / 2, FIELD.baseline_mm - height_mm]) * PX_PER_MM


def test_every_glyph_of_a_good_letter_is_verified(inspect_print):
    letter = build_letter(FIELD)
    inspection = inspect_print(letter)
    assert (inspection.reason, inspection.notices) == (Reason.OK, ())
    assert inspection.measures["verified_glyphs"] >= sum(
        len(run.text.replace(" ", "")) for run in letter.runs
    )


@pytest.mark.parametrize(
    ("old", "new", "word"),
    [
        ("3", "8", "-1386.50"),
        ("6", "5", "-1386.50"),
        (".", "", "-1386.50"),
        ("-", "", "-1386.50"),
        ("ü", "u", "Müller"),
        ("w", "n", "owes"),
    ],
)
def test_one_wrong_character_is_found_and_named(inspect_print, old, new, word):
    runs, centre = replace_character(old, new)
    inspection = inspect_print(build_letter(FIELD), build_letter(*runs))
    (defect,) = inspection.defects
    assert (inspection.passed, defect.check, defect.expected) == (False, "text", word)
    assert defect.value > defect.limit
    assert box_contains_point(np.add(defect.box, (-8, -8, 8, 8)), centre)
    assert word not in inspection.detail


def test_an_added_minus_sign_is_found(inspect_print):
    runs, _ = replace_character("-", "")
    (defect,) = inspect_print(build_letter(*runs), build_letter(FIELD)).defects
    assert (defect.check, defect.expected) == ("text", "owes 1386.50")


def test_a_wrong_amount_is_still_found_when_the_body_is_wrong_too(inspect_print):
    body = replace_text(build_letter(), 0.4, np.random.default_rng(0))
    runs, centre = replace_character("3", "8")
    inspection = inspect_print(build_letter(FIELD), replace(body, runs=(*body.runs, *runs)))
    assert any(
        box_contains_point(np.add(defect.box, (-4, -4, 4, 4)), centre) for defect in inspection.defects
    )


def test_an_ignored_zone_hides_a_wrong_character_only_inside_it(inspect_print):
    printed = build_letter(*replace_character(".", "")[0])
    for top_mm, passed in ((130, True), (100, False)):
        zone = Zone(left_mm=10, top_mm=top_mm, width_mm=90, height_mm=8, treat="ignored")
        assert inspect_print(build_letter(FIELD), printed, zones=[zone]).passed == passed


def test_a_raster_page_is_verified_by_its_connected_components():
    harness = InspectionHarness(3, (827, 1165), dpi=200)
    page = Page(build_letter(FIELD).rasterise(200).artwork, 200)
    assert harness.inspect(page, harness.simulate_scan(page)).passed
    runs, centre = replace_character(".", "")
    (defect,) = harness.inspect(page, harness.simulate_scan(build_letter(*runs).rasterise(200))).defects
    assert (defect.check, defect.expected) == ("text", None)
    assert box_contains_point(np.add(defect.box, (-4, -4, 4, 4)), centre)


def test_type_that_is_too_small_for_the_scan_gives_a_notice(inspect_print):
    inspection = inspect_print(build_letter(replace(FIELD, size_pt=4)))
    assert inspection.passed
    assert inspection.notices == (
        "type under 5.8 pt is too small for this scan, so one wrong character in it may pass: "
        "scan at 300 dpi or more",
    )
