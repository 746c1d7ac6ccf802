from dataclasses import replace

import numpy as np
import pytest
import zxingcpp

from engines.imaging.raster import Raster
from engines.preprocessing.reference import prepare_page
from engines.registration.pyramid import convert_to_grey
from engines.results import Reason
from engines.settings import Sensitivity, Zone
from simulator.documents import Barcode, Document


def replace_barcode(document, index, **changes):
    codes = list(document.barcodes)
    codes[index] = replace(codes[index], **changes)
    return replace(document, barcodes=tuple(codes))


def list_statuses(inspection):
    return {result.symbology: result.status for result in inspection.barcode_results}


def find_barcodes_at_300_dpi(pixels):
    return prepare_page(Raster(pixels[..., None], 300), None, Sensitivity()).features.barcodes


def test_a_good_sheets_codes_are_verified(inspect_print, statement):
    inspection = inspect_print(statement)
    assert list_statuses(inspection) == {"Code128": "verified", "QRCode": "verified"}
    assert {(result.expected, result.read) for result in inspection.barcode_results} == {
        (statement.barcodes[0].text,) * 2
    }


@pytest.mark.parametrize("index", [0, 1])
def test_other_data_is_recorded_apart_from_the_expected(inspect_print, statement, index):
    inspection = inspect_print(statement, replace_barcode(statement, index, text="0000000001"))
    (result,) = (result for result in inspection.barcode_results if result.status != "verified")
    assert (result.status, result.expected, result.read) == (
        "wrong",
        statement.barcodes[index].text,
        "0000000001",
    )
    assert not inspection.passed
    assert "0000000001" in [defect.read for defect in inspection.defects]
    assert "0000000001" not in inspection.detail


def test_bars_that_have_filled_their_spaces_are_rejected(inspect_print, statement):
    inspection = inspect_print(statement, replace_barcode(statement, 0, bar_growth_mm=0.3))
    assert not inspection.passed
    assert list_statuses(inspection) == {"Code128": "undecodable", "QRCode": "verified"}


def test_a_code_in_an_ignored_zone_is_not_read(inspect_print, statement):
    zone = Zone(left_mm=78, top_mm=123, width_mm=22, height_mm=20, treat="ignored")
    inspection = inspect_print(statement, replace_barcode(statement, 1, text="1"), zones=[zone])
    assert (inspection.reason, list_statuses(inspection)) == (Reason.OK, {"Code128": "verified"})


def test_a_code_that_is_too_fine_is_unverified_and_still_compared(harness, inspect_print, statement):
    fine = replace_barcode(statement, 0, rectangle=(10, 127, 22.86, 12))
    blurred = replace(harness.line, scanner=replace(harness.line.scanner, blur_px=1.5))
    inspection = inspect_print(fine, line=blurred)
    assert (inspection.reason, list_statuses(inspection)["Code128"]) == (Reason.OK, "unverified")
    assert any("barcodes that are too fine" in notice for notice in inspection.notices)
    assert not inspect_print(fine, replace_barcode(fine, 0, text="1234512345"), line=blurred).passed


@pytest.mark.parametrize(("symbology", "size_mm"), [("Code128", (16, 5)), ("DataMatrix", (6, 6))])
@pytest.mark.parametrize("distinct", [True, False])
def test_all_of_300_codes_are_found(symbology, size_mm, distinct):
    codes = tuple(
        Barcode(
            (6 + 20 * (index % 10), 5 + 9.6 * (index // 10), *size_mm), f"{index * distinct:06}", symbology
        )
        for index in range(300)
    )
    decoded = find_barcodes_at_300_dpi(
        convert_to_grey(Document((210, 297), barcodes=codes).rasterise(300).artwork)
    )
    assert sorted(code.text for code in decoded) == [code.text for code in codes]


@pytest.mark.parametrize(
    "symbology", ["Code128", "Code39", "ITF", "EAN13", "DataBar", "QRCode", "DataMatrix", "Aztec", "PDF417"]
)
def test_every_code_is_found_that_a_search_of_the_whole_page_finds(symbology):
    rng = np.random.default_rng(0)
    symbol = zxingcpp.create_barcode("401234567890", getattr(zxingcpp.BarcodeFormat, symbology))
    modules = np.asarray(zxingcpp.write_barcode_to_image(symbol, add_quiet_zones=False))
    decodable_count = 0
    for module_px in (2, 3, 4, 6, 8, 20, 40):
        code = np.rot90(modules.repeat(module_px, 0).repeat(module_px, 1), rng.integers(4))
        if max(code.shape) > 1500:
            continue
        page = np.pad(code, rng.integers(100, 300, (2, 2)), constant_values=255)
        page = np.maximum(page, rng.choice([0, 100]).astype(np.uint8))
        expected = [symbol.text for symbol in zxingcpp.read_barcodes(page)]
        assert [code.text for code in find_barcodes_at_300_dpi(page)] == expected, module_px
        decodable_count += len(expected)
    assert decodable_count >= 4
