"""Sheets printed in a font that their PDF names but does not embed."""

from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest
from PIL import ImageFont

from edge.formats.images import read_page
from engines.imaging.raster import Raster
from engines.inspector import Inspector
from engines.preprocessing.reference import prepare_page
from engines.settings import Handling, Sensitivity
from simulator.pages import Page
from tests.support.inspection_harness import InspectionHarness
from tests.support.pdf_writer import build_stream, write_pdf

DPI = 200
# The font that the press prints for each name.
PRESS_FONTS = {
    "Frutiger": str(files("reportlab") / "fonts" / "Vera.ttf"),
    "Helvetica": ImageFont.truetype("LiberationSans-Regular.ttf").path,
    "Courier": ImageFont.truetype("LiberationMono-Regular.ttf").path,
}
LINES = [
    "Dear jones@example.com (50%)",
    "Gross Quantity Rate 1.15%",
    "Please retain this statement",
    "Total 1,386.50",
]


def render_letter(directory, font_name, is_embedded, lines=LINES, marks=""):
    font_file = PRESS_FONTS[font_name]
    font = ImageFont.truetype(font_file, 1000)
    widths = " ".join(str(round(font.getlength(chr(code)))) for code in range(32, 127))
    objects = [
        f"<< /Type /Font /Subtype /TrueType /BaseFont /{font_name} /Encoding /WinAnsiEncoding /FirstChar 32 "
        f"/LastChar 126 /Widths [{widths}] /FontDescriptor << /FontName /{font_name} /Flags 32 /StemV 80 "
        f"/ItalicAngle 0 /Ascent 900 /Descent -220 /CapHeight 700 {'/FontFile2 4 0 R' * is_embedded} >> >>",
        build_stream(Path(font_file).read_bytes().hex() + ">", "/Filter /ASCIIHexDecode"),
    ]
    content = "0.2 0.4 0.8 rg 20 140 176 12 re f 0 g BT /G 24 Tf 20 110 Td (Statement 2027) Tj /G 12 Tf "
    content += "".join(f"0 -20 Td ({line}) Tj " for line in lines) + f"ET {marks}"
    path = write_pdf(
        directory / "a.pdf", [content], "/Font << /G 3 0 R >>", extra=objects, size_pt=(240, 170)
    )
    return read_page(path, dpi=DPI)


@pytest.fixture(scope="module", params=PRESS_FONTS)
def inspect_print(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("fonts")
    harness = InspectionHarness(1, cropped=True, dpi=DPI)
    inspector = Inspector(harness.runtime, None, Sensitivity(), Handling(framing="auto"))
    page = prepare_page(render_letter(directory, request.param, False), None, Sensitivity())

    def inspect_letter(**changes):
        artwork = render_letter(directory, request.param, True, **changes).pixels
        scan = np.ascontiguousarray(harness.simulate_scan(Page(artwork, DPI)))
        result = inspector.inspect(page, Raster(scan, DPI))
        assert any(f"does not embed {request.param}" in notice for notice in result.notices)
        return result

    return inspect_letter


def test_other_outlines_pass(inspect_print):
    assert inspect_print().passed


@pytest.mark.parametrize(
    "changes",
    [
        {"lines": [*LINES[:3], "Total 9,741.20"]},
        {"lines": [*LINES[:2], "Please retain this", LINES[3]]},
        {"marks": "60 69 7 7 re f"},
        {"marks": "0.5 g 54 69 12 9 re f 0 g BT /G 12 Tf 20 70 Td (Gross Quantity) Tj ET"},
        {"marks": "1 g 20 108 14 22 re f"},
    ],
    ids=["wrong-amount", "missing-word", "blot", "grey-smudge", "missing-capital"],
)
def test_a_fault_in_the_text_is_rejected(inspect_print, changes):
    assert not inspect_print(**changes).passed
