"""Rasterises with PDFium. The caller must hold `PDFIUM_LOCK`."""

import math
import mmap
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import cv2
import numpy as np
import pypdfium2 as pdfium
import pypdfium2.raw as raw

from edge.formats.pdf_forms import draw_form_fields

POINTS_PER_INCH = 72
# FPDF_PRINTING omits screen-only layers and annotations.
RENDER_FLAGS = raw.FPDF_PRINTING | raw.FPDF_REVERSE_BYTE_ORDER
# PDFium is not thread-safe, even between documents.
PDFIUM_LOCK = threading.RLock()
# PDFium snaps filled rectangles, such as bars, to whole pixels, and has no flag to anti-alias them.
# Below this resolution the displacement resembles a defect, so the page is supersampled.
MIN_RENDER_DPI = 250
MAX_SUPERSAMPLED_PIXELS = 100_000_000


def compute_render_size(size_px: tuple[int, int], dpi: float) -> tuple[int, int]:
    """Return the multiple of `size_px` that reaches MIN_RENDER_DPI, within MAX_SUPERSAMPLED_PIXELS."""
    width, height = size_px
    max_factor = max(1, math.isqrt(MAX_SUPERSAMPLED_PIXELS // (width * height)))
    factor = min(math.ceil(MIN_RENDER_DPI / dpi), max_factor)
    return width * factor, height * factor


def downsample_pixels(pixels: np.ndarray, size_px: tuple[int, int]) -> np.ndarray:
    """Reduce a rendering from `compute_render_size` to `size_px`."""
    is_supersampled = pixels.shape[1] > size_px[0]
    return cv2.resize(pixels, size_px, interpolation=cv2.INTER_AREA) if is_supersampled else pixels


def render_content(
    page: pdfium.PdfPage, size_px: tuple[int, int], region: tuple[int, int, int, int] | None = None
) -> np.ndarray:
    """Return the uint8 RGB `region` (left, top, width, height) of the page, scaled to `size_px`.

    pypdfium2's `render` rounds the size up, stretching the page by up to a pixel.
    """
    left, top, width, height = region or (0, 0, *size_px)
    # `malloc` would retain a supersampled page's memory in every rendering process.
    memory = mmap.mmap(-1, 3 * width * height, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
    pixels = np.frombuffer(memory, np.uint8).reshape(height, width, 3)
    pixels.fill(255)
    with _wrap_pixels(pixels) as bitmap:
        raw.FPDF_RenderPageBitmap(bitmap, page, -left, -top, *size_px, 0, RENDER_FLAGS)
    return pixels


def draw_annotations(page: pdfium.PdfPage, pixels: np.ndarray) -> None:
    """Draw the page's annotations and form fields on its rendered `pixels`. This hides the page's content."""
    if not raw.FPDFPage_GetAnnotCount(page):
        return
    for index in range(raw.FPDFPage_CountObjects(page)):
        raw.FPDFPageObj_SetIsActive(raw.FPDFPage_GetObject(page, index), False)
    size_px = pixels.shape[1], pixels.shape[0]
    with _wrap_pixels(pixels) as bitmap:
        raw.FPDF_RenderPageBitmap(bitmap, page, 0, 0, *size_px, 0, RENDER_FLAGS | raw.FPDF_ANNOT)
        draw_form_fields(page, bitmap, size_px, RENDER_FLAGS | raw.FPDF_ANNOT)


@contextmanager
def _wrap_pixels(pixels: np.ndarray) -> Iterator[raw.FPDF_BITMAP]:
    height, width = pixels.shape[:2]
    bitmap = raw.FPDFBitmap_CreateEx(width, height, raw.FPDFBitmap_BGR, pixels.ctypes.data, 3 * width)
    if not bitmap:
        raise MemoryError("the page is too large to render")
    try:
        yield bitmap
    finally:
        raw.FPDFBitmap_Destroy(bitmap)
