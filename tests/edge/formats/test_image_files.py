"""Single pages and scans: layouts, resolution, colour, damage and directories."""

import os
import struct
import zlib

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms, ImageOps

from calibration.errors import InputError
from edge.formats.images import get_natural_sort_key, list_images, read_page, read_scan, write_image


def generate_noise(channel_count, dtype=np.uint8):
    return np.random.default_rng(0).integers(0, np.iinfo(dtype).max + 1, (40, 50, channel_count), dtype)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_scan_round_trips(tmp_path, suffix, channel_count, dtype):
    write_image(path := tmp_path / f"a{suffix}", pixels := generate_noise(channel_count, dtype), 300)
    scan = read_scan(path)
    assert (scan.dpi, scan.pixels.dtype) == (300, dtype)
    np.testing.assert_array_equal(scan.pixels, pixels)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("photometric", ["rgb", "separated"])
@pytest.mark.parametrize("is_16_bit", [False, True])
@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("options", [{"compression": "lzw"}, {"tile": (16, 16)}, {"byteorder": ">"}])
def test_all_tiff_layouts_decode_to_the_same_pixels(tmp_path, photometric, is_16_bit, planar, options):
    pixels = generate_noise(3 if photometric == "rgb" else 4)
    stored = (pixels.astype(np.uint16) * 257 ^ 1) if is_16_bit else pixels
    stored, layout = (np.moveaxis(stored, 2, 0), "separate") if planar else (stored, "contig")
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric=photometric, planarconfig=layout, **options)
    np.testing.assert_array_equal(read_page(tmp_path / "a.tif").pixels, pixels)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".bmp"])
@pytest.mark.parametrize(("mode", "expected_mode"), [("1", "L"), ("P", "RGB")])
def test_bilevel_and_palette_images_are_decoded(tmp_path, suffix, mode, expected_mode):
    image = Image.fromarray(generate_noise(3)).convert(mode)
    image.save(path := tmp_path / f"a{suffix}")
    np.testing.assert_array_equal(read_page(path).pixels, np.atleast_3d(image.convert(expected_mode)))


def test_a_min_is_white_tiff_is_inverted(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.array([[True, False]]), photometric="miniswhite")
    assert read_scan(tmp_path / "a.tif").pixels.ravel().tolist() == [0, 255]


def test_12_bit_samples_are_scaled_to_the_uint16_range(tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5 2 1 4095\n" + struct.pack(">HH", 0, 4095))
    assert read_scan(tmp_path / "a.pgm").pixels.ravel().tolist() == [0, 65535]


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("channel_count", [2, 4])
def test_alpha_is_composited_on_white(tmp_path, name, channel_count):
    pixels = np.zeros((1, 3, channel_count), np.uint8)
    pixels[..., -1] = (0, 102, 255)
    Image.fromarray(pixels).save(tmp_path / name)
    assert read_page(tmp_path / name).pixels.tolist() == [[[v] * (channel_count - 1) for v in (255, 153, 0)]]


def test_a_transparent_palette_entry_is_composited_on_white(tmp_path):
    Image.new("RGB", (4, 4)).convert("P").save(tmp_path / "a.png", transparency=0)
    assert (read_page(tmp_path / "a.png").pixels == 255).all()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_the_orientation_tag_is_applied(tmp_path, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(generate_noise(3)).save(path := tmp_path / "a.jpg", exif=exif)
    with Image.open(path) as image:
        np.testing.assert_array_equal(read_scan(path).pixels, ImageOps.exif_transpose(image))


@pytest.mark.parametrize("suffix", [".png", ".tif", ".jpg"])
@pytest.mark.parametrize(
    ("tag_dpi", "expected_dpi"), [(None, None), (72, None), (96, None), (1, None), (100, 100)]
)
def test_resolution_tags_are_used_unless_placeholders_or_overridden(tmp_path, suffix, tag_dpi, expected_dpi):
    write_image(path := tmp_path / f"a{suffix}", generate_noise(3), tag_dpi)
    assert read_page(path).dpi == expected_dpi
    assert read_scan(path, dpi=96).dpi == 96


def test_non_square_pixels_are_resampled(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", generate_noise(1)[..., 0], resolution=(200, 100))
    scan = read_scan(tmp_path / "a.tif")
    assert (scan.dpi, scan.pixels.shape) == (200, (80, 50, 1))


def build_press_profile():
    """An ICC profile of a press on which cyan ink prints as L* 50 grey, and the other inks not at all."""
    ramp = bytes(range(256))
    table = bytes([255, 128, 128] * 8 + [128, 128, 128] * 8)
    identity = struct.pack(">9i", *(np.eye(3, dtype=int).ravel() << 16))
    lut = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + identity + ramp * 4 + table + ramp * 3
    header = struct.pack(">I4xI4s4s4s12x4s", 144 + len(lut), 0x02100000, b"scnr", b"CMYK", b"Lab ", b"acsp")
    return header.ljust(128, b"\0") + struct.pack(">I4sII", 1, b"A2B0", 144, len(lut)) + lut


@pytest.mark.parametrize("name", ["a.tif", "a.jpg"])
def test_cmyk_is_proofed_through_its_profile(tmp_path, name):
    cyan = Image.new("CMYK", (8, 8), (255, 0, 0, 0))
    cyan.save(tmp_path / name)
    page = read_page(tmp_path / name)
    assert page.pixels[0, 0].tolist() == [255, 0, 0, 0]
    red, green, blue = page.proof[0, 0]
    assert red < 30 < green < blue
    cyan.save(tmp_path / name, icc_profile=build_press_profile())
    assert np.ptp(read_page(tmp_path / name).proof) < 4
    with pytest.raises(InputError, match="CMYK"):
        read_scan(tmp_path / name)


def test_a_profile_for_another_colour_space_is_rejected(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.new("CMYK", (8, 8)).save(tmp_path / "a.tif", icc_profile=srgb)
    with pytest.raises(InputError, match=r"a\.tif: its colour profile"):
        read_page(tmp_path / "a.tif")


@pytest.mark.parametrize("suffix", [".png", ".tif", ".jpg", ".bmp", ".ppm", ".webp"])
def test_a_file_truncated_at_any_length_is_rejected(tmp_path, suffix, capfd):
    Image.fromarray(generate_noise(3)).save(path := tmp_path / f"a{suffix}")
    contents = path.read_bytes()
    for length in [0, 1, 4, 9, *np.random.default_rng(0).integers(10, len(contents) - 20, 25)]:
        path.write_bytes(contents[:length])
        with pytest.raises(InputError, match=path.name):
            read_scan(path)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
def test_a_file_with_a_zero_filled_end_is_rejected(tmp_path, suffix):
    write_image(path := tmp_path / f"a{suffix}", generate_noise(3))
    contents = path.read_bytes()
    path.write_bytes(contents[:-400] + bytes(400))
    with pytest.raises(InputError, match="cut short"):
        read_scan(path)


def test_an_oversized_image_is_rejected_from_its_header(tmp_path):
    write_image(path := tmp_path / "a.png", generate_noise(1))
    png = bytearray(path.read_bytes())
    png[16:24] = struct.pack(">II", 60_000, 60_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    path.write_bytes(png)
    with pytest.raises(InputError, match="60000 × 60000 pixels is outside the limit"):
        read_page(path)


def test_unsupported_and_missing_files_raise_an_error_that_names_them(tmp_path):
    (tmp_path / "words.png").write_text("not an image")
    os.mkfifo(tmp_path / "pipe.png")
    tifffile.imwrite(tmp_path / "float.tif", np.zeros((4, 5), np.float32))
    for name in ("words.png", "pipe.png", "float.tif", "absent.png"):
        with pytest.raises(InputError, match=name):
            read_page(tmp_path / name)
    with pytest.raises(InputError, match="absent"):
        write_image(tmp_path / "absent" / "a.png", generate_noise(3))


def test_list_images_skips_only_hidden_files_ignored_suffixes_and_directories(tmp_path):
    expected_names = ["p1.png", "P2.TIF", "p3", "p10.heic"]
    for name in [*expected_names, ".p0.png", "Thumbs.db", "desktop.ini", "ticket.xml", "p11.png.part"]:
        (tmp_path / name).touch()
    (tmp_path / "done").mkdir()
    (tmp_path / "p12.png").symlink_to("gone")
    assert [path.name for path in list_images(tmp_path)] == [*expected_names, "p12.png"]
    with pytest.raises(InputError, match="absent"):
        list_images(tmp_path / "absent")


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.tuples(st.integers(0, 10**12), st.integers(0, 99), st.integers(0, 6))))
def test_natural_order_is_numeric_order(numbers):
    ordered = sorted(numbers, key=lambda n: get_natural_sort_key(f"job{n[0]:0{n[2]}}_page{n[1]}.png"))
    assert [n[:2] for n in ordered] == sorted(n[:2] for n in numbers)
