"""Substitutes for the fonts that a PDF does not embed."""

import ctypes
import re
from functools import cache
from typing import Any

import pypdfium2 as pdfium

# A press has the standard PostScript fonts. URW's have the same outlines, whereas PDFium's own follow Arial.
URW_FAMILIES = {b"Helvetica": b"Nimbus Sans", b"Times": b"Nimbus Roman", b"Courier": b"Nimbus Mono PS"}
# For these, every substitute has the same widths and nearly the same outlines.
STANDARD_FONT = re.compile(
    r"(Helvetica|Arial|Times(NewRoman)?|Courier(New)?)(PS)?(MT)?([-,](Roman|(Bold)?(Italic|Oblique)?)(MT)?)?"
)


class StandardFontMapper(pdfium.PdfSysfontBase):
    """Maps the standard fonts to URW's where those are installed, and leaves all others to PDFium."""

    def MapFont(
        self, handle: Any, weight: int, italic: int, charset: int, pitch: int, face: Any, exact: Any
    ) -> Any:
        family, _, style = ctypes.string_at(face).partition(b"-")
        if family in URW_FAMILIES:
            words = [URW_FAMILIES[family], *re.findall(b"Bold|Italic", style.replace(b"Oblique", b"Italic"))]
            if font := self.GetFont(handle, b" ".join(words)):
                return font
        return super().MapFont(handle, weight, italic, charset, pitch, face, exact)


@cache
def install_font_mapper() -> None:
    """Call before the first document is opened."""
    StandardFontMapper().setup()
