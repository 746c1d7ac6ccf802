from dataclasses import replace

import numpy as np
import pytest

from engines.checks.plate_model import PLATES
from engines.results import Reason
from engines.settings import Zone
from simulator.press import Press
from tests.support.inspection_harness import (
    InspectionHarness,
    box_contains_point,
    create_letter_page,
    paint_page,
)

PX_PER_MM = 200 / 25.4


def lighten_first_panel(document, levels):
    first, *others = document.panels
    return replace(
        document, panels=(replace(first, colour=tuple(np.add(first.colour, levels).tolist())), *others)
    )


def displace_plate(line, plate, offset_mm):
    offsets = tuple(offset_mm if name == plate else (0, 0) for name in PLATES)
    return replace(line, press=replace(line.press, max_register_mm=0, plate_offsets_mm=offsets))


def test_one_panel_of_three_in_another_shade_is_boxed(inspect_print, statement):
    printed = lighten_first_panel(statement, 22)
    inspection = inspect_print(statement, printed)
    defect = next(defect for defect in inspection.defects if defect.check == "colour")
    assert defect.value > defect.limit >= 4.5
    assert box_contains_point(defect.box, (16 * PX_PER_MM, 20 * PX_PER_MM))
    assert defect.box[2] < 26 * PX_PER_MM


def test_the_colour_limit_and_zones_apply(inspect_print, statement):
    printed = lighten_first_panel(statement, 8)
    measured = inspect_print(statement, printed)
    assert measured.passed
    limit = 0.8 * measured.measures["colour_delta_e2000"]
    assert inspect_print(statement, printed, max_delta_e2000=limit).reason is Reason.COLOUR
    zone = Zone(left_mm=0, top_mm=0, width_mm=105, height_mm=148, treat="looser")
    assert inspect_print(statement, printed, max_delta_e2000=limit, zones=[zone]).passed


@pytest.mark.parametrize(
    ("colour", "passed"), [((200, 30, 40), True), ((255, 160, 0), False), ((140, 140, 140), False)]
)
def test_without_a_colour_table_a_gross_change_of_hue_is_found(colour, passed):
    office_harness = InspectionHarness(8, cropped=True)
    printed = paint_page(
        create_letter_page(), lambda artwork: np.copyto(artwork[30:100, 30:100], np.uint8(colour))
    )
    inspection = office_harness.inspect(create_letter_page(), office_harness.simulate_scan(printed))
    assert inspection.passed == passed
    assert [defect.check for defect in inspection.defects][:1] == ([] if passed else ["colour"])


@pytest.mark.parametrize("plate", PLATES)
def test_a_displaced_plate_is_measured_and_named(harness, inspect_print, statement, plate):
    inspection = inspect_print(statement, line=displace_plate(harness.line, plate, (0.36, -0.48)))
    assert not inspection.passed
    assert f"the {plate} plate is" in inspection.detail
    assert inspection.measures[f"register_{plate}_mm"] == pytest.approx(0.55, abs=0.17)


def test_the_register_limit_applies(harness, inspect_print, statement):
    line = displace_plate(harness.line, "cyan", (0.22, 0))
    assert inspect_print(statement, line=line).passed
    assert inspect_print(statement, line=line, max_register_mm=0.1).reason is Reason.REGISTER


def test_the_simulators_good_sheets_are_within_the_default_limit():
    rng = np.random.default_rng(0)
    offsets_mm = np.array([Press.draw(rng).draw_plate_offsets(rng) for _ in range(500)])
    distances_mm = np.linalg.norm(offsets_mm[:, :, None] - offsets_mm[:, None], axis=3).max((1, 2))
    assert distances_mm.max() == pytest.approx(0.2)


def test_a_page_that_is_wholly_ignored_has_nothing_to_check(inspect_print, statement):
    zone = Zone(left_mm=0, top_mm=0, width_mm=105, height_mm=148, treat="ignored")
    inspection = inspect_print(statement, lighten_first_panel(statement, 50), zones=[zone])
    assert (inspection.reason, inspection.barcode_results) == (Reason.OK, ())
