"""`inspect` on one directory with the page and scan formats that print shops use."""

import cv2
import numpy as np
import pytest
from PIL import Image
from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas

from calibration import store
from calibration.errors import InputError
from edge.formats.base import translate_decoder_errors
from edge.formats.images import write_image
from engines.imaging.raster import Raster
from engines.preprocessing.reference import prepare_page
from engines.settings import Sensitivity
from tests.edge.cli.test_commands import parse_records, run_sheetgate
from tests.support.inspection_harness import box_contains_point, create_letter_page, paint_spot

PAGE = create_letter_page().artwork
PT_PER_PX = 0.72
EXIF_ORIENTATION = 0x0112


def save_image(path, pixels, dpi=100, **options):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(path, dpi=(dpi, dpi), **options)


def save_pdf(path, bleed_px=0, turned=False, password=None):
    pixels = np.pad(np.rot90(PAGE) if turned else PAGE, ((bleed_px,) * 2, (bleed_px,) * 2, (0, 0)), "edge")
    height, width = np.multiply(pixels.shape[:2], PT_PER_PX).tolist()
    bleed_pt = bleed_px * PT_PER_PX
    trim_box = (bleed_pt, bleed_pt, width - bleed_pt, height - bleed_pt)
    # ReportLab takes the size of a page as it is after turning.
    canvas = Canvas(
        str(path), (height, width) if turned else (width, height), trimBox=trim_box, encrypt=password
    )
    canvas.setPageRotation(90 * turned)
    canvas.drawImage(ImageReader(Image.fromarray(pixels)), 0, 0, width, height)
    canvas.save()


def create_transparent_page():
    inked = (PAGE < 255).any(2, keepdims=True)
    return np.dstack([PAGE * inked, 255 * inked]).astype(np.uint8)


def save_with_exif_rotation(path, scan):
    exif = Image.Exif()
    exif[EXIF_ORIENTATION] = 6
    save_image(path, np.rot90(scan), exif=exif, quality=95)


PAGE_WRITERS = {
    "Brief für Zoë.PNG": lambda path: save_image(path, PAGE),
    "alpha.png": lambda path: save_image(path, create_transparent_page()),
    "palette.png": lambda path: save_image(path, Image.fromarray(PAGE).quantize(256)),
    "deep.tif": lambda path: write_image(path, PAGE * np.uint16(257), 100),
    "fine.TIF": lambda path: save_image(path, cv2.resize(PAGE, None, fx=3, fy=3, interpolation=0), 300),
    "page2.pdf": save_pdf,
    "page10.PDF": lambda path: save_pdf(path, bleed_px=12),
    "turned.pdf": lambda path: save_pdf(path, turned=True),
}


@pytest.mark.parametrize("faulty", [False, True])
def test_every_page_format_gives_the_same_verdict(inspection_harness, tmp_path, faulty):
    pages, scans = tmp_path / "pages", tmp_path / "scans"
    for directory in (pages, scans):
        directory.mkdir()
        (directory / "Thumbs.db").write_bytes(b"\xd0\xcf\x11\xe0")
    store.write_calibration_file(inspection_harness.calibration, tmp_path / "line.cal")
    scan = inspection_harness.simulate_scan(
        paint_spot(create_letter_page()) if faulty else create_letter_page()
    )
    for name, write in PAGE_WRITERS.items():
        write(pages / name)
        stem = name.rpartition(".")[0]
        if stem == "deep":
            write_image(scans / "deep.tif", scan * np.uint16(257), 100)
        else:
            save_with_exif_rotation(scans / f"{stem}.JPG", scan)
    save_pdf(pages / "locked.pdf", password="secret")
    save_image(scans / "locked.png", scan)

    records = parse_records(run_sheetgate(tmp_path, "inspect pages scans --calibration line.cal --json"))

    locked = records.pop("locked")
    assert locked["reason"] == "unreadable" and "password" in locked["detail"]
    assert list(records) == ["alpha", "Brief für Zoë", "deep", "fine", "page2", "page10", "palette", "turned"]
    assert {record["reason"] for record in records.values()} == {"defect" if faulty else "ok"}, records
    for name, record in records.items():
        scale_factor = 3 if name == "fine" else 1
        spot_centre = (200 * scale_factor, 385 * scale_factor)
        assert [box_contains_point(defect["box"], spot_centre) for defect in record["defects"]] == [
            True
        ] * faulty


def test_a_page_over_the_pixel_limit_raises_an_error_before_rendering():
    pixels = np.broadcast_to(np.uint8(255), (12_000, 9000, 3))
    with pytest.raises(InputError, match="over 100 million"):
        prepare_page(Raster(pixels), None, Sensitivity())


def test_a_memory_error_is_not_reported_as_a_corrupt_file():
    with (
        pytest.raises(InputError, match=r"big\.tif: there is too little memory"),
        translate_decoder_errors("big.tif"),
    ):
        np.empty(1 << 60, np.uint8)
