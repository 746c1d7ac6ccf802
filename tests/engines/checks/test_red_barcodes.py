"""Coloured barcodes, which a verifier reads in red light."""

import numpy as np
import pytest

from engines.imaging.raster import Raster
from engines.preprocessing.reference import prepare_page
from engines.settings import Sensitivity
from simulator.documents import Barcode, Document
from simulator.pages import Page
from tests.support.inspection_harness import InspectionHarness

DPI = 200
CODES = (
    Barcode((4, 4, 14, 14), "SN4815162342", "DataMatrix"),
    Barcode((24, 4, 16, 16), "SN48151623", "QRCode"),
)


def compose_codes(ink):
    artwork = Document((44, 24), barcodes=CODES).rasterise(DPI).artwork
    return (ink + artwork / 255 * np.subtract(255, ink)).round().astype(np.uint8)


@pytest.mark.parametrize(
    ("ink", "expected_contrast"),
    [((0, 0, 0), 1), ((0, 60, 160), 1), ((120, 120, 120), 1), ((237, 28, 36), 0.15), ((150, 0, 0), 0.69)],
)
def test_only_an_ink_that_reflects_red_limits_the_contrast(ink, expected_contrast):
    codes = prepare_page(Raster(compose_codes(ink), DPI), None, Sensitivity()).features.barcodes
    assert [code.max_red_contrast for code in codes] == pytest.approx([expected_contrast] * 2, abs=0.02)


@pytest.mark.parametrize(("ink", "expected_grades"), [((237, 28, 36), "F"), ((0, 0, 0), "AB")])
def test_a_red_code_fails_on_a_grey_scan(ink, expected_grades):
    harness = InspectionHarness(1, mode="grey", cropped=True, dpi=DPI)
    page = Page(compose_codes(ink), DPI)
    codes = harness.inspect(page, harness.simulate_scan(page)).barcode_results
    assert len(codes) == 2 and all(code.grade in expected_grades for code in codes)
