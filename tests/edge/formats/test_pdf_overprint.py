"""Overprint is rendered as the equivalent knock-out of the inks that the press leaves on each plate."""

import io

import numpy as np
import pytest
from PIL import Image

from edge.formats import pdf_separations
from edge.formats.images import read_page
from tests.support.pdf_writer import build_spot_colour, build_stream, write_pdf

PAGE = "0 0 144 72 re f "
PATCH = "36 18 72 36 re f "
TEXT = "BT /F 40 Tf 20 20 Td (Total) Tj ET "
FORM = "/Subtype /Form /BBox [0 0 144 72]"
IMAGE = "/Subtype /Image /Width 1 /Height 1 /BitsPerComponent 8 /Filter /ASCIIHexDecode"
FULL_PAGE = "q 144 0 0 72 0 0 cm {} Q "
CMYK_FUNCTION = "<< /FunctionType 2 /Domain [0 1] /C0 [1 0.6 0 0] /C1 [1 0.6 0 0] /N 1 >>"


def encode_cmyk_jpeg(cmyk):
    output = io.BytesIO()
    Image.new("CMYK", (8, 8), cmyk).save(output, "JPEG", quality=100)
    return output.getvalue().hex() + ">"


OBJECTS = {
    "Inherits": build_stream(PATCH, FORM),
    "Sets": build_stream(f"/Over gs 0 0 1 0 k {PATCH}", f"{FORM} /Group << /S /Transparency >>"),
    "Isolated": build_stream(f"/Over gs 0 0 1 0 k {PATCH}", f"{FORM} /Group << /S /Transparency /I true >>"),
    "Recursive": build_stream(f"{PATCH} /Recursive Do", FORM),
    "Cmyk": build_stream("ff990000>", f"{IMAGE} /ColorSpace /DeviceCMYK"),
    "Indexed": build_stream("01>", f"{IMAGE} /ColorSpace [/Indexed /DeviceCMYK 1 <00000000ff990000>]"),
    "Jpeg": build_stream(
        encode_cmyk_jpeg((255, 153, 0, 0)),
        "/Subtype /Image /Width 8 /Height 8 /BitsPerComponent 8 /ColorSpace /DeviceCMYK "
        "/Filter [/ASCIIHexDecode /DCTDecode] /Decode [1 0 1 0 1 0 1 0]",
    ),
    "Stencil": build_stream(
        "00>", "/Subtype /Image /Width 1 /Height 1 /ImageMask true /Filter /ASCIIHexDecode"
    ),
    "Partial": build_stream(FULL_PAGE.format("/Stencil Do"), f"{FORM} /Resources << /ProcSet [/PDF] >>"),
    "Tiles": build_stream(
        "1 0.6 0 0 k 0 0 36 36 re f",
        "/PatternType 1 /PaintType 1 /TilingType 1 /BBox [0 0 36 36] /XStep 36 /YStep 36",
    ),
}
NAMES = " ".join(f"/{name} {number} 0 R" for number, name in enumerate(OBJECTS, 3))
SHADING = f"<< /ShadingType 2 /ColorSpace /DeviceCMYK /Coords [0 0 144 0] /Function {CMYK_FUNCTION} >>"
SPOT_COLOURS = {"Lemon": "0 0 1 0", "Sky": "1 0 0 0", "Cyan": "1 0 0 0", "White": "0 0.3 0 0"}
RESOURCES = (
    "/ExtGState << /Over << /OP true /OPM 1 >> /Mode0 << /OP true /OPM 0 >> "
    "/Strokes << /OP true /op false /OPM 1 >> >> "
    f"/XObject << {NAMES} >> /Pattern << {NAMES} /Gradient << /PatternType 2 /Shading {SHADING} >> >> "
    f"/Shading << /Gradient {SHADING} >> /ColorSpace << "
    + " ".join(f"/{name} {build_spot_colour(name, cmyk)}" for name, cmyk in SPOT_COLOURS.items())
    + " >>"
)


@pytest.fixture
def render(tmp_path):
    def render_content(content, page=""):
        path = write_pdf(tmp_path / "a.pdf", [content], RESOURCES, extra=OBJECTS.values(), page=page)
        return read_page(path, dpi=72)

    return render_content


def assert_same_colours(actual, expected, tolerance=3):
    assert np.abs(actual.pixels.astype(int) - expected.pixels).max() <= tolerance


@pytest.mark.parametrize("shape", [PATCH, TEXT, "/Inherits Do", FULL_PAGE.format("/Stencil Do")])
@pytest.mark.parametrize("colour", ["0 0 0 0 k", "/White cs 1 scn"])
def test_overprinting_white_leaves_the_backdrop(render, colour, shape):
    backdrop = f"0.5 0 0.2 0 k {PAGE}"
    assert_same_colours(render(f"{backdrop} /Over gs {colour} {shape}"), render(backdrop), 0)


@pytest.mark.parametrize(
    ("backdrop", "overprint", "expected"),
    [
        ("1 0 0 0 k", "/Over gs 0 0 1 0 k", "1 0 1 0 k"),
        # A nonzero component replaces its plate's tint, even with a lighter one.
        ("0 0 0 0.8 k", "/Over gs 0 0 0 0.2 k", "0 0 0 0.2 k"),
        ("1 1 0 0 k", "/Over gs 0.4 0 0 0 k", "0.4 1 0 0 k"),
        ("1 1 0 0 k", "/Over gs /Cyan cs 0 scn", "0 1 0 0 k"),
        ("0 g", "/Over gs 0 0 1 0 k", "0 0 1 1 k"),
        ("/Sky cs 1 scn", "/Over gs 0.2 scn", "/Sky cs 0.2 scn"),
        # These knock out the process inks.
        ("1 0 0 0 k", "/Mode0 gs 0 0 1 0 k", "0 0 1 0 k"),
        ("1 0 0 0 k", "/Strokes gs 0 0 1 0 k", "0 0 1 0 k"),
        ("1 0 0 0 k", "q /Over gs Q 0 0 1 0 k", "0 0 1 0 k"),
        ("1 0 0 0 k", "/Over gs 1 g", "1 g"),
        ("1 0 0 0 k", "/White cs 1 scn", "1 g"),
        # But not a spot colour.
        ("/Sky cs 1 scn", "/Mode0 gs 1 g", "/Sky cs 1 scn"),
    ],
)
def test_an_overprint_changes_only_its_own_plates(render, backdrop, overprint, expected):
    page = render(f"{backdrop} {PAGE} {overprint} {PATCH}")
    assert_same_colours(page, render(f"{backdrop} {PAGE} {expected} {PATCH}"))
    assert page.notices == ()


def test_random_process_overprints_match_their_plates(render):
    rng = np.random.default_rng(0)
    for _ in range(10):
        tints = rng.integers(1, 5, (3, 4)) * rng.integers(0, 2, (3, 4)) / 5
        plates = np.where(tints[2], tints[2], np.where(tints[1], tints[1], tints[0]))
        first, second, third, expected = (" ".join(map(str, cmyk)) + " k" for cmyk in (*tints, plates))
        page = render(f"{first} {PAGE} /Over gs {second} {PAGE} {third} {PAGE}")
        assert_same_colours(page, render(f"{expected} {PAGE}"))


@pytest.mark.parametrize(
    "backdrop",
    [
        *(FULL_PAGE.format(f"/{name} Do") for name in ("Cmyk", "Indexed", "Jpeg")),
        FULL_PAGE.format("BI /W 1 /H 1 /BPC 8 /CS /CMYK /F /AHx ID ff990000> EI"),
        "/Gradient sh",
        f"/Pattern cs /Gradient scn {PAGE}",
        f"/Pattern cs /Tiles scn {PAGE}",
    ],
)
def test_images_gradients_and_patterns_are_separated(render, backdrop):
    page = render(f"{backdrop} /Over gs 0.2 0 0 0 k {PATCH}")
    assert_same_colours(page, render(f"1 0.6 0 0 k {PAGE} 0.2 0.6 0 0 k {PATCH}"))


@pytest.mark.parametrize(
    "form", ["/Sets Do", "/Over gs 0 0 1 0 k /Inherits Do", "/Over gs 0 0 1 0 k /Recursive Do"]
)
@pytest.mark.parametrize("page", ["", "/Rotate 90 /CropBox [12 6 140 70]"])
def test_overprint_applies_inside_forms(render, form, page):
    actual = render(f"1 0 0 0 k {PAGE} {form}", page)
    assert_same_colours(actual, render(f"1 0 0 0 k {PAGE} 1 0 1 0 k {PATCH}", page))


def test_only_the_stroke_overprints_where_the_fill_does_not(render):
    page = render(f"1 0 0 0 k {PAGE} /Strokes gs 0 0 0 0 k 0 0 0 0 K 8 w 36 18 72 36 re B")
    assert_same_colours(page, render(f"1 0 0 0 k {PAGE} 1 g {PATCH}"))


def test_a_later_object_covers_an_overprint(render):
    content = f"1 0 0 0 k {PAGE} q /Over gs 0 0 1 0 k {PATCH} Q 1 0 0 rg {PATCH}"
    assert render(content).pixels[36, 72].tolist() == [255, 0, 0]


@pytest.mark.parametrize("backdrop", ["1 0 0 0 k", "/Sky cs 1 scn", "0 0.68 0.94 rg"])
def test_a_spot_colour_adds_to_the_backdrop(render, backdrop):
    page = render(f"{backdrop} {PAGE} /Over gs /Lemon cs 1 scn {PATCH}")
    assert page.pixels[36, 72].tolist() == pytest.approx([0, 165, 0], abs=4)
    assert page.notices == ()


def test_the_backdrop_shows_through_solid_black(render):
    page = render(f"0 0 1 0 k {PAGE} /Over gs 0 0 0 1 k {PATCH}")
    assert_same_colours(page, render(f"0 0 1 0 k {PAGE} 0 0 1 1 k {PATCH}"), 10)


def test_overprinting_text_keeps_its_text_layer(render):
    page, expected = (
        render(f"1 0 0 0 k {PAGE} {colour} k {TEXT}") for colour in ("/Over gs 0 0 1 0", "1 0 1 0")
    )
    assert_same_colours(page, expected, 16)
    assert page.text_layer.text == "Total"
    np.testing.assert_allclose(page.text_layer.boxes, expected.text_layer.boxes)


@pytest.mark.parametrize(
    ("content", "notice"),
    [
        (f"1 0 0 0 k {PAGE} /Isolated Do", pdf_separations.BLENDED_OVERPRINT_NOTICE),
        (f"0 0 1 rg {PAGE} /Sets Do", pdf_separations.RGB_OVERPRINT_NOTICE),
    ],
)
def test_an_approximated_overprint_gives_a_notice(render, content, notice):
    assert render(content).notices == (notice,)


@pytest.mark.parametrize("content", ["/Partial Do", "BT /Bitmap 200 Tf (a) Tj ET"])
def test_rewriting_keeps_content_that_uses_the_resources_of_its_page(tmp_path, content):
    glyph = build_stream("1000 0 0 0 1000 1000 d1 1000 0 0 1000 0 0 cm /Stencil Do")
    font = (
        "/Type /Font /Subtype /Type3 /FontBBox [0 0 1000 1000] /FontMatrix [.001 0 0 .001 0 0] /FirstChar 97 "
        "/LastChar 97 /Widths [1000] /Encoding << /Differences [97 /a] >> "
        f"/CharProcs << /a {len(OBJECTS) + 3} 0 R >>"
    )
    resources = f"{RESOURCES} /Font << /Bitmap << {font} >> >>"
    path = write_pdf(tmp_path / "a.pdf", [content], resources, extra=[*OBJECTS.values(), glyph])
    assert read_page(path, dpi=72).pixels.max() == 0
