"""PDF files: pages, rendered with only the content that prints, and scans."""

import io
import os
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pypdfium2 as pdfium
import pypdfium2.raw as raw

from calibration.errors import InputError
from edge.formats.base import DecodedImage, check_size, translate_decoder_errors
from edge.formats.pdf_fonts import install_font_mapper
from edge.formats.pdf_forms import enable_forms
from edge.formats.pdf_rendering import (
    PDFIUM_LOCK,
    POINTS_PER_INCH,
    compute_render_size,
    downsample_pixels,
    draw_annotations,
    render_content,
)
from edge.formats.pdf_scans import collapse_grey, extract_scan, find_scan_dpi
from edge.formats.pdf_separations import PageSeparator
from edge.formats.pdf_structure import PdfStructure
from edge.formats.pdf_text import convert_to_pixels, read_text_layer

SIGNATURE = b"%PDF-"
# A print driver may put a job header before the signature.
SIGNATURE_SEARCH_BYTES = 1024
DEFAULT_DPI = 300.0
# PDFium and qpdf cache every parsed object until the document is closed, so reopening bounds the memory.
# It takes time in proportion to the page count, so it waits until the cache is estimated at MAX_CACHE_BYTES.
MAX_CACHE_BYTES = 200 << 20
PAGE_OVERHEAD_BYTES = 8 << 10
MIN_REOPEN_INTERVAL_PAGES = 200
END_SEARCH_BYTES = 4096


class PdfReader:
    """`non_printing` holds a recipe's names of spot colours and layers that are not drawn."""

    def __init__(
        self, path: Path, dpi: float | None, trimmed: bool, non_printing: Collection[str] = ()
    ) -> None:
        self._path = path
        self._dpi = dpi or DEFAULT_DPI
        self._trimmed = trimmed
        self._non_printing = non_printing
        self._structure: PdfStructure | None = None
        self._render_count = 0
        with PDFIUM_LOCK, translate_decoder_errors(path):
            install_font_mapper()
            # Held open, so that a job keeps its pages when the file is replaced or moved.
            self._file = path.open("rb")
            # PDFium and qpdf read a path faster than a Python file.
            self._descriptor_path = Path(f"/proc/self/fd/{self._file.fileno()}")
            try:
                self._open_document()
            except Exception:
                self._file.close()
                raise
            self._page_count = len(self._document)
            page_bytes = (
                os.fstat(self._file.fileno()).st_size // max(1, self._page_count) + PAGE_OVERHEAD_BYTES
            )
            self._reopen_interval_pages = max(MIN_REOPEN_INTERVAL_PAGES, MAX_CACHE_BYTES // page_bytes)

    def __len__(self) -> int:
        return self._page_count

    def decode(self, index: int, dpi: float | None = None, trimmed: bool = False) -> DecodedImage:
        """Render a page. `dpi` and `trimmed` override the constructor's."""
        dpi = dpi or self._dpi
        with (
            self._load_page(index, trimmed) as page,
            closing(self._create_separator(index, page)) as separator,
        ):
            size_px = self._compute_size(index, page, dpi)
            content = separator.render_page(compute_render_size(size_px, dpi))
            text_layer = read_text_layer(content.page, size_px, page)
            draw_annotations(page, content.pixels)
            trim_box = page.get_trimbox(fallback_ok=False)
            return DecodedImage(
                downsample_pixels(content.pixels, size_px),
                (dpi, dpi),
                text_layer=text_layer,
                trim_box=trim_box and tuple(convert_to_pixels(page, size_px, [trim_box])[0]),
                notices=content.notices,
            )

    def decode_scan(self, index: int) -> DecodedImage:
        """Return the page's image. Several objects, or a masked one, are rendered at their resolution."""
        with self._load_page(index) as page:
            mask_sizes = self._open_structure().find_mask_sizes(index)
            if scan := extract_scan(self._get_page_name(index), page, mask_sizes):
                return scan
            dpi = find_scan_dpi(page, mask_sizes) or self._dpi
            pixels = render_content(page, self._compute_size(index, page, dpi))
        return DecodedImage(collapse_grey(pixels), (dpi, dpi))

    def render_die_lines(self, index: int) -> np.ndarray | None:
        """Return a (height, width) bool mask of the page's cutting lines, or None if it has none."""
        with self._load_page(index) as page, closing(self._create_separator(index, page)) as separator:
            return separator.render_die_lines(self._compute_size(index, page, self._dpi))

    def close(self) -> None:
        with PDFIUM_LOCK:
            self._close_document()
            self._file.close()

    def _get_page_name(self, index: int) -> str:
        return f"{self._path}, page {index + 1}"

    def _compute_size(self, index: int, page: pdfium.PdfPage, dpi: float) -> tuple[int, int]:
        width, height = (round(side * dpi / POINTS_PER_INCH) for side in page.get_size())
        check_size(self._get_page_name(index), width, height)
        return width, height

    @contextmanager
    def _load_page(self, index: int, trimmed: bool = False) -> Iterator[pdfium.PdfPage]:
        with PDFIUM_LOCK, translate_decoder_errors(self._get_page_name(index)):
            self._render_count += 1
            if self._render_count % self._reopen_interval_pages == 0:
                self._close_document()
                self._open_document()
            with closing(self._document[index]) as page:
                crop_box = page.get_bbox()
                if trim_box := (trimmed or self._trimmed) and page.get_trimbox(fallback_ok=False):
                    page.set_cropbox(*trim_box)
                try:
                    yield page
                finally:
                    if trim_box:
                        page.set_cropbox(*crop_box)

    def _create_separator(self, index: int, page: pdfium.PdfPage) -> PageSeparator:
        return PageSeparator(self._open_structure(), index, page)

    def _open_structure(self) -> PdfStructure:
        # Opened on demand, since a page count doesn't need it.
        self._structure = self._structure or PdfStructure(self._descriptor_path, self._non_printing)
        return self._structure

    def _open_document(self) -> None:
        # PDFium would repair a truncated file, and render the missing content as blank.
        self._file.seek(max(0, self._file.seek(0, io.SEEK_END) - END_SEARCH_BYTES))
        if b"%%EOF" not in self._file.read():
            raise EOFError("no end-of-file marker")
        # `PdfDocument` would resolve the path's link, to a file that may have been replaced.
        handle = raw.FPDF_LoadDocument(os.fsencode(self._descriptor_path), None)
        if raw.FPDF_GetPageCount(handle) < 1:
            raw.FPDF_CloseDocument(handle)
            if not handle and raw.FPDF_GetLastError() == raw.FPDF_ERR_PASSWORD:
                raise InputError(f"{self._path}: it needs a password. Export it without one.")
            raise pdfium.PdfiumError("PDFium finds no pages in it")
        self._document = pdfium.PdfDocument(handle)
        enable_forms(self._document)

    def _close_document(self) -> None:
        self._document.close()
        if self._structure:
            self._structure.close()
            self._structure = None
