"""The verdicts of labels, through the real engine on a simulated line."""

from dataclasses import replace

import numpy as np
import pytest

from engines import inspector
from engines.checks import suite, text
from engines.detection import detector
from engines.results import Reason
from simulator.documents import Panel
from simulator.labels import BARCODE_MM, Label, LabelPage
from tests.support.label_line import DPI, LabelLine, get_rejects, write_serials

GRID = LabelPage(columns=2, rows=2)
BLOT_MM = (38, 24, 1.5, 1.5)
BAND_PATCH = {"name": "red", "left_mm": 30, "top_mm": 2, "width_mm": 12, "height_mm": 5}


@pytest.fixture(scope="module")
def line(tmp_path_factory):
    return LabelLine(GRID, tmp_path_factory.mktemp("labels"))


@pytest.fixture(scope="module")
def good_scan(line):
    return line.simulate_scan(GRID.compose_page())


def compose_lot(serials):
    """Return a page whose only variable print is its barcodes. A serial of None is a blank position."""
    return GRID.compose_labels([Label(serial, "LOT 7", is_missing=serial is None) for serial in serials])


def test_a_good_sheet_has_a_passing_record_for_each_item_in_reading_order(line, good_scan):
    record = line.inspect(good_scan).to_json_dict("sheet")
    assert record["verdict"] == "pass"
    assert [
        (item["row"], item["column"], item["verdict"], item["serial"], item["barcodes"][0]["read"])
        for item in record["items"]
    ] == [
        (index // 2 + 1, index % 2 + 1, "pass", serial, serial)
        for index, serial in enumerate(GRID.list_serials(0))
    ]


def test_each_fault_rejects_only_its_own_item(line):
    faults = {0: {"blots": (BLOT_MM,)}, 1: {"is_missing": True}, 3: {"serial": "SN100001"}}
    inspection = line.inspect(line.simulate_scan(GRID.compose_page(0, faults)), layout={"die_line": True})
    assert get_rejects(inspection) == {0: "defect", 1: "defect", 3: "barcode"}
    blot, missing, _, misnumbered = inspection.items
    blot_corner_mm = np.array(blot.defects[0].box[:2]) * 25.4 / DPI - GRID.get_origin_mm(0)
    assert blot_corner_mm == pytest.approx(BLOT_MM[:2], abs=0.5)
    assert [defect.kind for defect in missing.defects] == ["missing_item"]
    assert (misnumbered.serial, misnumbered.read_serial) == ("SN100004", "SN100001")


def test_waste_is_ignored_unless_the_grid_is_even(line):
    page = GRID.compose_page()
    scan = line.simulate_scan(replace(page, panels=(*page.panels, Panel((53.7, 10, 2.6, 10)))))
    assert line.inspect(scan).passed
    assert set(get_rejects(line.inspect(scan, layout={"columns": 2, "rows": 2}))) == {0, 1}


def test_caps_on_findings_let_no_faulty_item_pass(line, monkeypatch):
    for module, name in (
        (inspector, "MAX_DEFECTS"),
        (detector, "MAX_FRAGMENTS"),
        (suite, "MAX_VIOLATIONS_PER_CHECK"),
        (text, "MAX_FAILED_TILE_COUNT"),
        (text, "CHUNK_TILE_COUNT"),
    ):
        monkeypatch.setattr(module, name, 1)
    blots = {index: {"blots": (BLOT_MM,)} for index in (0, 1, 3)}
    assert set(get_rejects(line.inspect(line.simulate_scan(GRID.compose_page(0, blots))))) == {0, 1, 3}
    numbers = {index: {"printed_text": "SN777777"} for index in (0, 2, 3)}
    inspection = line.inspect(line.simulate_scan(GRID.compose_page(0, numbers)))
    assert get_rejects(inspection) == dict.fromkeys((0, 2, 3), "text")


def test_type_beside_the_cut_edge_is_verified(line):
    scan = line.simulate_scan(GRID.compose_page(0, {2: {"printed_text": "SN100008"}}))
    inspection = line.inspect(scan, layout=GRID.get_layout_keys() | {"size_mm": [48, 25.4]})
    assert get_rejects(inspection) == {2: "text"}


def test_one_item_s_faded_ink_is_not_averaged_over_the_sheet(line):
    page = GRID.compose_page().rasterise(DPI)
    left, top = (np.add(GRID.get_origin_mm(3), (0, 10)) * DPI / 25.4).astype(int)
    page.artwork[top:, left:] = page.artwork[top:, left:].clip(min=200)
    inspection = line.inspect(line.line.run(page, np.random.default_rng(0), dusty=False).scan)
    assert set(get_rejects(inspection)) == {3}
    assert "of its ink" in inspection.items[3].detail


def test_a_fault_of_the_whole_sheet_rejects_every_item(line, good_scan):
    inspection = line.inspect(good_scan[: len(good_scan) * 3 // 4])
    assert get_rejects(inspection) == dict.fromkeys(range(4), inspection.reason.value)
    assert [item.serial for item in inspection.items] == GRID.list_serials(0)


def test_an_item_with_no_inspected_pixel_does_not_pass(line, good_scan):
    zone = {"left_mm": 0, "top_mm": 0, "width_mm": 55, "height_mm": 35, "treat": "ignored"}
    inspection = line.inspect(good_scan, sensitivity={"zones": [zone]})
    assert get_rejects(inspection) == {0: "incomplete"}
    assert inspection.reason is Reason.INCOMPLETE


def test_the_data_file_overrides_the_artwork(line, good_scan, tmp_path):
    serials = GRID.list_serials(0)
    data = write_serials(tmp_path / "serials.csv", [serials[0], "SN900000", serials[2]])
    inspection = line.inspect(good_scan, data=data)
    assert get_rejects(inspection) == {1: "barcode", 3: "barcode"}
    (code,) = inspection.items[1].barcodes
    assert (code.expected, code.read, code.status) == ("SN900000", serials[1], "wrong")
    assert inspection.items[3].detail == "the data file has no row for this item"


@pytest.mark.parametrize("has_placeholder", [True, False])
def test_a_template_is_verified_against_the_rows_of_its_sheet(line, tmp_path, has_placeholder):
    serials = [*GRID.list_serials(0), *GRID.list_serials(1)[:3]]
    keys = {
        "data": write_serials(tmp_path / "serials.csv", serials),
        "artwork": compose_lot(["SN000000"] * 4),
    }
    if not has_placeholder:
        left, top, width, height = BARCODE_MM
        box = {"left_mm": left - 1, "top_mm": top - 1, "width_mm": width + 2, "height_mm": height + 2}
        keys |= {"fields": [{"name": "code", "kind": "barcode", **box}]}
        keys["artwork"] = replace(keys["artwork"], barcodes=())
    scan = line.simulate_scan(compose_lot([*serials[4:], None]))
    last_sheet = line.inspect(scan, page_index=1, **keys)
    assert last_sheet.passed, last_sheet.detail
    assert [(item.data_index, item.read_serial) for item in last_sheet.items] == list(enumerate(serials))[4:]
    assert line.inspect(scan, page_index=0, **keys).reason is Reason.WRONG_PAGE


def test_a_patch_has_its_own_target_and_limit(line, good_scan):
    scan = line.simulate_scan(GRID.compose_page(0, {index: {"colour": (200, 52, 40)} for index in (1, 3)}))
    whole_band = BAND_PATCH | {"left_mm": 0, "top_mm": 0, "width_mm": 48, "height_mm": 9}
    assert get_rejects(line.inspect(scan)) == {1: "colour", 3: "colour"}
    assert line.inspect(scan, patches=[whole_band | {"max_delta_e2000": 10}]).passed
    drifted_lab = line.inspect(scan, patches=[BAND_PATCH]).items[1].patches[0].lab
    for target, rejects in (({}, {}), ({"lab": drifted_lab}, dict.fromkeys(range(4), "colour"))):
        inspection = line.inspect(good_scan, patches=[BAND_PATCH | target])
        assert get_rejects(inspection) == rejects
    assert "patch red" in inspection.items[1].detail


@pytest.mark.parametrize("has_drift", [False, True])
def test_one_item_s_wrong_colour_neither_hides_nor_imitates_a_drift_of_the_sheet(line, has_drift):
    faults = {index: {"colour": (185, 55, 62)} for index in range(4) if has_drift}
    scan = line.simulate_scan(GRID.compose_page(0, faults | {1: {"colour": (200, 110, 40)}}))
    inspection = line.inspect(scan, sensitivity={"max_delta_e2000": 10})
    assert set(get_rejects(inspection)) == ({0, 1, 2, 3} if has_drift else {1})
