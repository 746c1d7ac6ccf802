"""A PDF's form fields, which PDFium draws separately from the page."""

from collections.abc import Iterator

import pypdfium2 as pdfium
import pypdfium2.raw as raw


def enable_forms(document: pdfium.PdfDocument) -> None:
    """Call before the first page is loaded.

    Unlike pypdfium2's `init_forms`, this also covers merged files that have widgets but no AcroForm.
    """
    config = raw.FPDF_FORMFILLINFO(version=2)
    document.formenv = pdfium.PdfFormEnv(raw.FPDFDOC_InitFormFillEnvironment(document, config), config)


def iterate_fields(page: pdfium.PdfPage) -> Iterator[raw.FPDF_ANNOTATION]:
    """Yield the page's widget annotations. Each handle is closed when the iterator advances."""
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        if raw.FPDFAnnot_GetSubtype(annotation) == raw.FPDF_ANNOT_WIDGET:
            yield annotation
        raw.FPDFPage_CloseAnnot(annotation)


def read_rectangle(field: raw.FPDF_ANNOTATION) -> tuple[float, ...]:
    """Return left, bottom, right and top in PDF space."""
    rectangle = raw.FS_RECTF()
    raw.FPDFAnnot_GetRect(field, rectangle)
    return rectangle.left, rectangle.bottom, rectangle.right, rectangle.top


def draw_form_fields(
    page: pdfium.PdfPage, bitmap: raw.FPDF_BITMAP, size_px: tuple[int, int], flags: int
) -> None:
    """Draw the fields that print. PDFium applies the screen's visibility flags, so these are set to match."""
    for field in iterate_fields(page):
        visibility = raw.FPDFAnnot_GetFlags(field) & ~raw.FPDF_ANNOT_FLAG_NOVIEW
        if not visibility & raw.FPDF_ANNOT_FLAG_PRINT:
            visibility |= raw.FPDF_ANNOT_FLAG_HIDDEN
        raw.FPDFAnnot_SetFlags(field, visibility)
    raw.FPDF_FFLDraw(page.formenv, bitmap, page, 0, 0, *size_px, 0, flags)
