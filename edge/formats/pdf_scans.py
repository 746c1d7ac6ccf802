"""The scans that a scanner saves as the pages of a PDF."""

import io
import math
from collections.abc import Mapping

import numpy as np
import pypdfium2 as pdfium
import pypdfium2.raw as raw
from PIL import Image

from edge.formats.base import DecodedImage, Resolution, check_size, normalise_dpi_tags
from edge.formats.pdf_rendering import POINTS_PER_INCH
from engines.imaging.warp import Size

# The Orientation tag, by the directions (x, y) on the displayed page of an image's columns and of its rows.
ORIENTATIONS = {
    (1, 0, 0, 1): 1,
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}
# Scanners round the page's size, often to whole points, so the resolution that it implies is inexact.
DPI_RELATIVE_TOLERANCE = 0.004
DPI_STEP = 25
# Images that cover less of the page are not a scan of it.
MIN_COVERED_FRACTION = 0.25
MAX_SKEW = 1e-3


def list_visible_objects(page: pdfium.PdfPage) -> list[pdfium.PdfObject]:
    """Return the page's objects, including those in forms, without a searchable PDF's invisible text."""
    return [
        item
        for item in page.get_objects()
        if item.type != raw.FPDF_PAGEOBJ_FORM
        and raw.FPDFTextObj_GetTextRenderMode(item) != raw.FPDF_TEXTRENDERMODE_INVISIBLE
    ]


def get_page_matrix(item: pdfium.PdfObject) -> pdfium.PdfMatrix:
    matrix = item.get_matrix()
    return matrix.multiply(get_page_matrix(item.container)) if item.container else matrix


def measure_resolution(image: pdfium.PdfImage, size_px: Size) -> Resolution:
    """`size_px` is that of `image`, or of its mask."""
    matrix = get_page_matrix(image)
    sides_pt = math.hypot(matrix.a, matrix.b), math.hypot(matrix.c, matrix.d)
    x_dpi, y_dpi = (
        POINTS_PER_INCH * side_px / max(side_pt, 1e-6)
        for side_px, side_pt in zip(size_px, sides_pt, strict=True)
    )
    if math.isclose(x_dpi, y_dpi, rel_tol=DPI_RELATIVE_TOLERANCE):
        x_dpi = y_dpi = (x_dpi + y_dpi) / 2
    return _round_dpi(x_dpi), _round_dpi(y_dpi)


def find_scan_dpi(page: pdfium.PdfPage, mask_sizes: Mapping[Size, Size]) -> float | None:
    """Return the highest resolution of the page's images and masks, or None if they are no scan."""
    images = [item for item in page.get_objects() if isinstance(item, pdfium.PdfImage)]
    area_pt2 = sum(abs(m.a * m.d - m.b * m.c) for m in map(get_page_matrix, images))
    if area_pt2 < MIN_COVERED_FRACTION * math.prod(page.get_size()):
        return None
    return max(
        max(measure_resolution(image, size_px))
        for image in images
        for size_px in (image.get_px_size(), mask_sizes.get(image.get_px_size()))
        if size_px
    )


def extract_scan(name: str, page: pdfium.PdfPage, mask_sizes: Mapping[Size, Size]) -> DecodedImage | None:
    """Return the samples of the page's image. Return None unless that image is all that the page shows."""
    objects = list_visible_objects(page)
    if len(objects) != 1 or not isinstance(image := objects[0], pdfium.PdfImage):
        return None
    if image.get_px_size() in mask_sizes or not find_scan_dpi(page, mask_sizes):
        return None
    check_size(name, *image.get_px_size())
    colour_space = image.get_metadata().colorspace
    orientation = _find_orientation(image, page)
    # A stencil mask has no colour space, and paints the page's fill colour.
    if orientation is None or (
        colour_space == raw.FPDF_COLORSPACE_UNKNOWN and "JPXDecode" not in image.get_filters()
    ):
        return None
    pixels = _read_uncalibrated_samples(image) if colour_space == raw.FPDF_COLORSPACE_ICCBASED else None
    if pixels is None:
        # The bitmap is grey, BGR or BGRA.
        bitmap = image.get_bitmap()
        pixels = np.atleast_3d(bitmap.to_numpy())[..., :3][..., ::-1].copy()
        if colour_space != raw.FPDF_COLORSPACE_DEVICERGB:
            pixels = collapse_grey(pixels)
    dpi_xy = normalise_dpi_tags(*measure_resolution(image, image.get_px_size()))
    return DecodedImage(pixels, dpi_xy, orientation=orientation)


def collapse_grey(pixels: np.ndarray) -> np.ndarray:
    """Return the first channel of (height, width, channels) `pixels` if all are equal, else `pixels`."""
    return pixels[..., :1] if (pixels[..., 1:] == pixels[..., :1]).all() else pixels


def _round_dpi(dpi: float) -> float:
    nominal_dpi = DPI_STEP * round(dpi / DPI_STEP)
    return nominal_dpi if math.isclose(dpi, nominal_dpi, rel_tol=DPI_RELATIVE_TOLERANCE) else round(dpi)


def _find_orientation(image: pdfium.PdfImage, page: pdfium.PdfPage) -> int | None:
    """Return the Orientation tag that displays `image` as the page does, or None if it is skewed."""
    matrix = get_page_matrix(image).rotate(page.get_rotation())
    # PDF's y axis points up, and an image's first row is at the top of its unit square.
    axes = np.array([(matrix.a, -matrix.b), (-matrix.c, matrix.d)])
    directions = np.sign(axes) * (abs(axes) > MAX_SKEW * abs(axes).max())
    return ORIENTATIONS.get(tuple(directions.astype(int).flat))


def _read_uncalibrated_samples(image: pdfium.PdfImage) -> np.ndarray | None:
    """Return the samples of a JPEG or an 8-bit image, to which PDFium would apply the ICC profile."""
    width, height = image.get_px_size()
    filters = image.get_filters(skip_simple=True)
    data = image.get_data(decode_simple=True)
    if filters == ["DCTDecode"]:
        return np.atleast_3d(np.array(Image.open(io.BytesIO(data), formats=["JPEG"])))
    if not filters and len(data) in (width * height, 3 * width * height):
        return np.frombuffer(data, np.uint8).reshape(height, width, -1)
    return None
