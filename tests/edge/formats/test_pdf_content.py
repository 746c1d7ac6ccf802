"""Form fields and the text layer of PDF pages."""

import numpy as np
import pytest

from edge.formats.images import read_single_page
from tests.support.pdf_writer import FONT, build_stream, write_pdf

APPEARANCE = build_stream("1 0 0 rg 0 0 40 20 re f", "/Subtype /Form /BBox [0 0 40 20]")
FIELD = "/Type /Annot /Subtype /Widget /FT /Tx /T (name) /V (Anna) /DA (/F 14 Tf 0 g) /Rect [10 10 50 30]"
ACROFORM = f"/AcroForm << /Fields [3 0 R] /NeedAppearances false /DR << {FONT} >> >>"
PRINT, HIDDEN, NO_VIEW = 4, 2, 32


def render_field(tmp_path, entries, catalog=ACROFORM):
    objects = [f"<< {FIELD} {entries} >>", APPEARANCE]
    path = write_pdf(tmp_path / "form.pdf", [""], catalog=catalog, extra=objects, page="/Annots [3 0 R]")
    return read_single_page(path, 72).pixels


@pytest.mark.parametrize("catalog", [ACROFORM, ""], ids=["acroform", "merged-file"])
@pytest.mark.parametrize(
    ("flags", "printed"), [(PRINT, True), (PRINT | NO_VIEW, True), (0, False), (PRINT | HIDDEN, False)]
)
def test_a_form_field_is_drawn_only_if_it_prints(tmp_path, catalog, flags, printed):
    pixels = render_field(tmp_path, f"/F {flags} /AP << /N 4 0 R >>", catalog)
    assert pixels[52, 30].tolist() == ([255, 0, 0] if printed else [255, 255, 255])


def test_a_field_without_a_stored_appearance_shows_its_value(tmp_path):
    pixels = render_field(tmp_path, f"/F {PRINT}")
    assert (pixels[42:62, 10:50] < 128).all(2).sum() > 40
    assert (pixels[:40] == 255).all()


@pytest.mark.parametrize("rotation", [0, 90, 180, 270])
@pytest.mark.parametrize("crop_box", ["", "/CropBox [12 6 140 70]"])
def test_character_boxes_enclose_the_rendered_ink(tmp_path, rotation, crop_box):
    content = "2 0 0 2 0 0 cm BT /F 6 Tf 10 10 Td (Pay 1.50) Tj ET"
    page = read_single_page(
        write_pdf(tmp_path / "a.pdf", [content], page=f"/Rotate {rotation} {crop_box}"), 288
    )
    layer = page.text_layer
    rows, columns = np.nonzero(page.pixels[..., 0] < 128)
    extent = [*layer.boxes[:, :2].min(0), *layer.boxes[:, 2:].max(0)]
    assert extent == pytest.approx([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], abs=2)
    assert "".join(layer.text[offset] for offset in layer.offsets) == "Pay1.50"
    assert layer.em_px == pytest.approx([48] * 7)
    assert layer.substituted_fonts == ("Helvetica",)
