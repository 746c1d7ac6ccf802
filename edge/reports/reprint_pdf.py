"""Writes a job's pending reprints as a PDF for the press."""

import sqlite3
import zlib
from collections.abc import Iterable
from contextlib import closing
from itertools import chain, islice
from pathlib import Path

import pypdfium2 as pdfium

from calibration.atomic_write import open_atomic
from calibration.errors import InputError
from edge.formats.base import translate_decoder_errors
from edge.formats.images import open_document
from edge.formats.page_sources import PageSource, open_pages
from edge.formats.pdf import POINTS_PER_INCH, PdfReader
from edge.jobs.content_pin import ContentPin
from edge.jobs.recipe import Recipe
from edge.journal.jobs import get_pagination, read_opened_spec
from edge.reports.pdf_writer import PdfWriter
from edge.reports.reprints import iterate_pending_pages

MAX_PAGES = 20_000
COLOUR_SPACES = {1: "DeviceGray", 3: "DeviceRGB", 4: "DeviceCMYK"}


def write_reprint_pdf(
    database: sqlite3.Connection,
    job: sqlite3.Row,
    scanner_dpi: float | None,
    output_path: Path,
    items: Iterable[int] | None = None,
) -> int:
    """Write `items`, or else all that are pending, and return the page count.

    PDF pages are copied, and images are embedded losslessly.
    """
    spec = read_opened_spec(database, job)
    if isinstance(spec.recipe, Recipe) and spec.recipe.fields:
        raise InputError(
            f"{spec.references}: it is a template, and lacks the recipe's variable `fields`. "
            "Print the reprints from the job's data: `sheetgate items` lists them."
        )
    pagination = get_pagination(job)
    # A duplex document's odd last page gets a blank back, so that the next copy starts on a front.
    padded_copies = (
        [page - 1 for page in pages] + [None] * (len(pages) % pagination.pages_per_sheet)
        for pages in iterate_pending_pages(database, job, items)
    )
    indices: list[int | None] = list(islice(chain.from_iterable(padded_copies), MAX_PAGES + 1))
    if not indices:
        raise InputError(f"Job {job['id']} has nothing to reprint.")
    if len(indices) > MAX_PAGES:
        raise InputError(f"Job {job['id']} lacks over {MAX_PAGES:,} pages. Print its page ranges instead.")
    if output_path.resolve() == spec.references.resolve():
        raise InputError(f"{output_path}: that is the job's own file. Choose another name.")
    pin = ContentPin.load(database, job["id"], spec.references)
    if pin.files:
        pin.verify_all()
    with closing(open_pages(spec.references, spec.dpi)) as pages, open_atomic(output_path) as file:
        if len(pages) != pagination.page_count:
            raise InputError(
                f"{spec.references}: it has {len(pages)} pages, and the job {pagination.page_count}. "
                "Put the old file back or, if it is a template, print the page ranges from its data."
            )
        if _is_pdf(spec.references):
            with translate_decoder_errors(spec.references), pdfium.PdfDocument(spec.references) as source:
                reprints = pdfium.PdfDocument.new()
                reprints.import_pages(source, [index for index in indices if index is not None])
                for position in (position for position, index in enumerate(indices) if index is None):
                    reprints.new_page(*source.get_page_size(len(source) - 1), index=position)
                reprints.save(file)
        else:
            _write_raster_pages(PdfWriter(file), pages, indices, scanner_dpi)
    return len(indices)


def _is_pdf(path: Path) -> bool:
    if path.is_dir():
        return False
    with closing(open_document(path)) as document:
        return isinstance(document, PdfReader)


def _write_raster_pages(
    writer: PdfWriter, pages: PageSource, indices: list[int | None], scanner_dpi: float | None
) -> None:
    """Lossless, so that a reprint matches its reference. An index of None is a blank back.

    PDFium cannot embed CMYK images, and Pillow embeds them only as JPEG.
    """
    entries = {
        index: _write_page_image(writer, pages, index, scanner_dpi)
        for index in dict.fromkeys(indices)
        if index is not None
    }
    writer.finish(
        [
            entries[len(pages) - 1][0] + " /Resources << >>" if index is None else " ".join(entries[index])
            for index in indices
        ]
    )


def _write_page_image(
    writer: PdfWriter, pages: PageSource, index: int, scanner_dpi: float | None
) -> tuple[str, str]:
    """Write a page's image and content stream. Return its dictionary's MediaBox, and its other entries."""
    raster = pages.read(index)
    if raster.golden_levels:
        raise InputError(
            f"{pages.get_page_name(index)}: it is a golden reference, which is a scan and not artwork. "
            "Print the reprints from the press's own file: `sheetgate job reprints` lists them."
        )
    if not (dpi := raster.dpi or scanner_dpi):
        raise InputError(
            f"{pages.get_page_name(index)}: it has no resolution, and so no size. Set `scanner.dpi`."
        )
    height_px, width_px, channels = raster.pixels.shape
    width_pt, height_pt = (f"{side * POINTS_PER_INCH / dpi:.3f}" for side in (width_px, height_px))
    image_id = writer.write_object(
        f"/Subtype /Image /Width {width_px} /Height {height_px} /BitsPerComponent 8 "
        f"/ColorSpace /{COLOUR_SPACES[channels]} /Filter /FlateDecode",
        zlib.compress(raster.pixels.tobytes(), 3),
    )
    contents_id = writer.write_object("", f"{width_pt} 0 0 {height_pt} 0 0 cm /Page Do".encode())
    resources = f"<< /XObject << /Page {image_id} 0 R >> >>"
    return f"/MediaBox [0 0 {width_pt} {height_pt}]", f"/Contents {contents_id} 0 R /Resources {resources}"
