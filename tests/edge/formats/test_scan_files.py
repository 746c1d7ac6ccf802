"""Scans as office scanners save them: in PDFs, and in TIFFs with old-style JPEG compression."""

import io
import struct

import numpy as np
import pytest
from PIL import Image, ImageCms

from calibration.errors import InputError
from edge.formats.images import open_document, read_page, read_scan
from tests.support.pdf_writer import build_stream, write_pdf

NOISE = np.random.default_rng(0).integers(0, 256, (200, 400, 3), np.uint8)
FULL_PAGE = "q 144 0 0 72 0 0 cm /Scan Do Q "
SHORT, LONG = 3, 4


def encode_jpeg(pixels):
    """Return the file's bytes, and its decoded pixels."""
    output = io.BytesIO()
    Image.fromarray(pixels).save(output, "JPEG")
    return output.getvalue(), np.atleast_3d(np.array(Image.open(output)))


def write_scan_pdf(tmp_path, data, entries, content=FULL_PAGE, filters="", **options):
    image = f"/Subtype /Image /Width 400 /Height 200 /Filter [/ASCIIHexDecode {filters}] {entries}"
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    # Swapping two primaries makes a profile that visibly changes the colours.
    profile = profile.replace(b"rXYZ", b"TEMP").replace(b"gXYZ", b"rXYZ").replace(b"TEMP", b"gXYZ")
    objects = [
        build_stream(data.hex() + ">", image),
        build_stream(profile.hex() + ">", "/N 3 /Filter /ASCIIHexDecode"),
        build_stream("/Scan Do", "/Subtype /Form /BBox [0 0 1 1] /Matrix [2 0 0 2 0 0]"),
    ]
    resources = "/XObject << /Scan 3 0 R /Form 5 0 R >>"
    return write_pdf(tmp_path / "scan.pdf", [content], resources, extra=objects, **options)


def write_rgb_pdf(tmp_path, content=FULL_PAGE, pixels=NOISE, **options):
    entries = "/ColorSpace /DeviceRGB /BitsPerComponent 8"
    return write_scan_pdf(tmp_path, pixels.tobytes(), entries, content, **options)


@pytest.mark.parametrize("is_jpeg", [False, True])
@pytest.mark.parametrize("space", ["/DeviceRGB", "/DeviceGray", "[/ICCBased 4 0 R]"])
def test_a_pdf_scan_has_the_samples_of_its_image(tmp_path, space, is_jpeg):
    pixels = NOISE[..., 0] if space == "/DeviceGray" else NOISE
    data, expected = encode_jpeg(pixels) if is_jpeg else (pixels.tobytes(), np.atleast_3d(pixels))
    entries = f"/ColorSpace {space} /BitsPerComponent 8"
    scan = read_scan(write_scan_pdf(tmp_path, data, entries, filters="/DCTDecode" * is_jpeg))
    assert scan.dpi == 200
    np.testing.assert_array_equal(scan.pixels, expected)


@pytest.mark.parametrize(
    ("entries", "is_inverted"),
    [
        ("/ColorSpace /DeviceGray /BitsPerComponent 1", False),
        ("/ColorSpace /DeviceGray /BitsPerComponent 1 /Decode [1 0]", True),
        ("/ColorSpace [/Indexed /DeviceRGB 1 <ffffff000000>] /BitsPerComponent 1", True),
        ("/ImageMask true", False),
    ],
)
def test_a_bilevel_pdf_scan_is_grey(tmp_path, entries, is_inverted):
    bits = NOISE[..., :1] > 127
    scan = read_scan(write_scan_pdf(tmp_path, np.packbits(bits).tobytes(), entries))
    np.testing.assert_array_equal(scan.pixels, 255 * (bits != is_inverted))


@pytest.mark.parametrize(
    ("content", "size_pt"),
    [
        (FULL_PAGE + "BT 3 Tr /F 20 Tf 10 10 Td (Recognised text) Tj ET", (144, 72)),
        ("144.3 0 0 71.9 0 0 cm /Scan Do", (144.3, 71.9)),
        ("144 0 0 72 10 10 cm /Scan Do", (170, 100)),
        ("72 0 0 36 0 0 cm /Form Do", (144, 72)),
    ],
    ids=["searchable", "rounded-size", "margins", "form"],
)
def test_a_pdf_scan_is_not_resampled(tmp_path, content, size_pt):
    scan = read_scan(write_rgb_pdf(tmp_path, content, size_pt=size_pt))
    assert scan.dpi == 200
    np.testing.assert_array_equal(scan.pixels, NOISE)


@pytest.mark.parametrize("rotation", [0, 90, 180, 270])
@pytest.mark.parametrize(
    ("matrix", "size_pt"),
    [("144 0 0 72 0 0", (144, 72)), ("144 0 0 -72 0 72", (144, 72)), ("0 144 -72 0 72 0", (72, 144))],
)
def test_a_pdf_scan_is_oriented_as_it_is_displayed(tmp_path, matrix, size_pt, rotation):
    path = write_rgb_pdf(tmp_path, f"{matrix} cm /Scan Do", size_pt=size_pt, page=f"/Rotate {rotation}")
    difference = read_scan(path).pixels.astype(int) - read_page(path, dpi=200).pixels
    # Rendering interpolates, but unrelated noise would differ by 85 levels.
    assert np.abs(difference).mean() < 40


def test_a_pdf_scan_of_several_objects_is_rendered_at_the_resolution_of_its_image(tmp_path):
    scan = read_scan(write_rgb_pdf(tmp_path, FULL_PAGE + "0 0 72 72 re f", np.full_like(NOISE, 200)))
    assert (scan.dpi, scan.pixels.shape) == (200, (200, 400, 1))
    assert scan.pixels[100, [100, 300], 0].tolist() == [0, 200]


@pytest.mark.parametrize("background", ["", "q 144 0 0 72 0 0 cm /Paper Do Q "])
@pytest.mark.parametrize(
    ("key", "mask_entries"), [("Mask", "/ImageMask true"), ("SMask", "/ColorSpace /DeviceGray /Decode [1 0]")]
)
def test_a_compact_pdf_scan_has_the_resolution_of_its_mask(tmp_path, background, key, mask_entries):
    is_paper = NOISE[..., :1] > 127
    image = "/Subtype /Image /Filter /ASCIIHexDecode"
    grey = f"{image} /Width 2 /Height 1 /BitsPerComponent 8 /ColorSpace /DeviceGray"
    mask = f"{image} /Width 400 /Height 200 /BitsPerComponent 1 {mask_entries}"
    objects = [
        build_stream("ffff>", grey),
        build_stream("0000>", f"{grey} /{key} 5 0 R"),
        build_stream(np.packbits(is_paper).tobytes().hex() + ">", mask),
    ]
    resources = "/XObject << /Paper 3 0 R /Scan 4 0 R >>"
    scan = read_scan(write_pdf(tmp_path / "scan.pdf", [background + FULL_PAGE], resources, extra=objects))
    assert scan.dpi == 200
    np.testing.assert_array_equal(scan.pixels, 255 * is_paper)


def write_old_jpeg_tiff(path, pages, orientation=1):
    """Each page is an interchange stream, whose entropy-coded data is also its strip."""
    data = bytearray(b"II*\0\0\0\0\0")
    link_offset = 4
    for pixels in pages:
        jpeg, start = encode_jpeg(pixels)[0], len(data)
        marker = jpeg.index(b"\xff\xda")
        header_size = marker + 2 + int.from_bytes(jpeg[marker + 2 : marker + 4], "big")
        data += jpeg + b"\0" * (len(jpeg) % 2)
        tags = {256: pixels.shape[1], 257: len(pixels), 258: 8, 259: 6, 262: 6 if pixels.ndim == 3 else 1}
        tags |= {273: start + header_size, 274: orientation, 277: np.atleast_3d(pixels).shape[2]}
        tags |= {278: len(pixels), 279: len(jpeg) - header_size, 512: 1, 513: start, 514: len(jpeg)}
        struct.pack_into("<I", data, link_offset, len(data))
        data += struct.pack("<H", len(tags))
        for code, value in tags.items():
            data += struct.pack("<HHII", code, LONG if code in (273, 279, 513, 514) else SHORT, 1, value)
        link_offset = len(data)
        data += bytes(4)
    path.write_bytes(data)
    return path


def test_old_style_jpeg_pages_are_decoded_in_any_order(tmp_path):
    ramp = np.broadcast_to(np.arange(200, dtype=np.uint8)[:, None], (200, 96))
    pages = [ramp.copy(), np.dstack([ramp, ramp[::-1], ramp // 2]), ramp[::-1].copy()]
    document = open_document(write_old_jpeg_tiff(tmp_path / "a.tif", pages))
    for index in (1, 0, 2, 2, 1):
        np.testing.assert_allclose(document.decode(index).pixels, np.atleast_3d(pages[index]), atol=6)
    document.close()
    rotated = read_scan(write_old_jpeg_tiff(tmp_path / "b.tif", pages[:1], orientation=6))
    np.testing.assert_allclose(rotated.pixels[..., 0], np.rot90(ramp, -1), atol=3)


def test_a_truncated_old_style_jpeg_tiff_is_rejected(tmp_path):
    path = write_old_jpeg_tiff(tmp_path / "a.tif", [NOISE])
    path.write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(InputError, match="cut short"):
        read_scan(path)
