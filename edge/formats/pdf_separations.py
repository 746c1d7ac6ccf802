"""Renders a page as a press prints it: without technical inks, and with overprint.

PDFium draws every object as a knock-out. So the area under overprinting objects is rendered once per plate,
and the plates are combined. RGB objects, whose inks only the press knows, form an additional colour layer.
"""

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np
import pypdfium2 as pdfium
from pikepdf import Dictionary, Name, Object

from edge.formats.pdf_colours import ALL_INKS, NO_INK, PROCESS_INKS, ColourSpace, Paint
from edge.formats.pdf_content import ContentParser
from edge.formats.pdf_copy import PageCopy
from edge.formats.pdf_recolouring import PAPER, SOLID, GreyMapping
from edge.formats.pdf_rendering import render_content
from edge.formats.pdf_rewriting import Action, ContentRewriter, GraphicsState, PaintRule
from edge.formats.pdf_structure import PdfStructure
from edge.formats.technical_inks import InkRole

# Black ink per unit of darkness, at which PDFium renders a tint like the grey that it replaces.
BLACK_PER_GREY = 1.16
SAMPLE_IMAGE_WIDTH_PX = 2048
# A smaller overlap of process inks with an RGB object is anti-aliasing.
MIN_OVERLAP_WINDOW = np.ones((3, 3), np.uint8)
OVERPRINT_REMEDY = "so a good sheet may be rejected: export it as PDF/X-1a, or use the RIP's TIFFs"
BLENDED_OVERPRINT_NOTICE = f"overprint combined with transparency is only approximated, {OVERPRINT_REMEDY}"
RGB_OVERPRINT_NOTICE = f"process ink that overprints an RGB object is only approximated, {OVERPRINT_REMEDY}"
MIXED_INK_NOTICE = (
    "an image or gradient mixes printing and non-printing inks, and is drawn with both, so a good sheet may "
    "be rejected: put the non-printing ink in an object of its own"
)


class RenderedContent(NamedTuple):
    # (height, width, 3) uint8 RGB.
    pixels: np.ndarray
    notices: tuple[str, ...]
    # The page that was rendered, for its text.
    page: pdfium.PdfPage


def select_composite_action(paint: Paint) -> Action | GreyMapping:
    """Solid black is the usual overprint, and the Darken blend mode draws it without any plates."""
    if paint.is_invisible:
        return Action.OMIT
    if paint.role is InkRole.WHITE:
        return PAPER
    return Action.DARKEN if paint.is_black_overprint else Action.KEEP


def needs_plates(paint: Paint, page_inks: Iterable[str]) -> bool:
    """Return whether `paint` leaves one of `page_inks` unchanged, so that a knock-out would be wrong."""
    if paint.painted_inks is None or paint.is_invisible or paint.is_black_overprint:
        return False
    return not paint.painted_inks.issuperset(page_inks)


def select_mask_action(page_inks: Iterable[str], paint: Paint) -> Action | GreyMapping:
    if needs_plates(paint, page_inks):
        return SOLID
    return Action.OMIT if paint.is_invisible or paint.is_black_overprint else PAPER


def select_plate_action(ink: str, paint: Paint) -> Action | GreyMapping:
    space = paint.space
    if paint.is_invisible or (paint.painted_inks is not None and ink not in paint.painted_inks):
        return Action.OMIT
    if space.is_grey and ink == "Black":
        return GreyMapping(1 - BLACK_PER_GREY, BLACK_PER_GREY)
    indices = [index for index, name in enumerate(space.inks) if name in (ink, ALL_INKS)]
    return GreyMapping(1, -1, indices[0]) if indices else PAPER


def select_rgb_action(paint: Paint) -> Action | GreyMapping:
    if paint.is_invisible or needs_plates(paint, PROCESS_INKS) or paint.is_black_overprint:
        return Action.OMIT
    return Action.KEEP if paint.space.is_rgb else PAPER


def select_die_action(paint: Paint) -> Action | GreyMapping:
    return SOLID if paint.role is InkRole.DIE else Action.OMIT


def find_spot_inks(paints: Iterable[Paint]) -> dict[str, ColourSpace]:
    """Return each printing spot colour's name, with a colour space that defines it."""
    return {
        ink: paint.space
        for paint in sorted(paints, key=lambda paint: -paint.space.component_count)
        for ink, role in zip(paint.space.inks, paint.space.roles, strict=True)
        if role is InkRole.PRINTING
        and ink not in (*PROCESS_INKS, ALL_INKS, NO_INK)
        and not paint.is_invisible
    }


class PageSeparator:
    """`page` is page `index` of `structure`, as PDFium loaded it."""

    def __init__(self, structure: PdfStructure, index: int, page: pdfium.PdfPage) -> None:
        self._structure = structure
        self._page = page
        self._dictionary, self._resources, self._needs_rewriting = structure.find_page(index)
        self._documents: list[pdfium.PdfDocument] = []

    def close(self) -> None:
        for document in self._documents:
            document.close()

    def render_page(self, size_px: tuple[int, int]) -> RenderedContent:
        if not self._needs_rewriting:
            return RenderedContent(render_content(self._page, size_px), (), self._page)
        copy = PageCopy(self._structure)
        parser = ContentParser(copy, self._resources)
        composite = self._add_version(copy, parser, select_composite_action)
        paints = [paint for paint in composite.paints if not paint.is_invisible]
        spot_inks = find_spot_inks(paints)
        inks = (*PROCESS_INKS, *spot_inks)
        notices = []
        if any(paint.values is None and len(set(paint.space.roles)) > 1 for paint in paints):
            notices.append(MIXED_INK_NOTICE)
        if any(needs_plates(paint, inks) for paint in composite.blended_overprints):
            notices.append(BLENDED_OVERPRINT_NOTICE)
        if any(needs_plates(paint, inks) for paint in paints):
            rules: list[PaintRule] = [partial(select_mask_action, inks), select_rgb_action]
            for rule in rules + [partial(select_plate_action, ink) for ink in inks]:
                self._add_version(copy, parser, rule)
        composite_page, *plate_pages = self._open_copy(copy)
        pixels = render_content(composite_page, size_px)
        if plate_pages:
            notices += self._draw_overprint(pixels, plate_pages, spot_inks)
        return RenderedContent(pixels, tuple(notices), composite_page)

    def render_die_lines(self, size_px: tuple[int, int]) -> np.ndarray | None:
        """Return a (height, width) bool mask, or None if the page has no die line."""
        if not self._needs_rewriting:
            return None
        copy = PageCopy(self._structure)
        self._add_version(
            copy, ContentParser(copy, self._resources), select_die_action, shows_hidden_layers=True
        )
        mask = render_content(self._open_copy(copy)[0], size_px)[..., 0] < 255
        return mask if mask.any() else None

    def _add_version(
        self, copy: PageCopy, parser: ContentParser, rule: PaintRule, shows_hidden_layers: bool = False
    ) -> ContentRewriter:
        rewriter = ContentRewriter(copy, parser, rule, shows_hidden_layers)
        content = rewriter.rewrite_content(self._dictionary, self._resources, GraphicsState())
        copy.add_page(
            content, self._page.get_bbox(), self._page.get_rotation(), self._dictionary.get("/Group")
        )
        return rewriter

    def _open_copy(self, copy: PageCopy) -> list[pdfium.PdfPage]:
        self._documents.append(pdfium.PdfDocument(copy.serialise()))
        return list(self._documents[-1])

    def _draw_overprint(
        self, pixels: np.ndarray, pages: list[pdfium.PdfPage], spot_inks: dict[str, ColourSpace]
    ) -> list[str]:
        """Replace the `pixels` under overprinting objects, and return the notices.

        `pages` are the mask, the RGB layer, the process plates and the plates of `spot_inks`.
        """
        size_px = pixels.shape[1], pixels.shape[0]
        mask = ~cv2.extractChannel(render_content(pages[0], size_px), 0)
        left, top, width, height = region = cv2.boundingRect(mask)
        if not width:
            return []
        window = np.s_[top : top + height, left : left + width]
        indices = np.flatnonzero(mask[window])

        def render_plate(page: pdfium.PdfPage) -> np.ndarray:
            tints = ~cv2.extractChannel(render_content(page, size_px, region), 0).take(indices)
            # Frees the page's decoded images.
            page.close()
            return tints

        rgb_layer = render_content(pages[1], size_px, region)
        colours = rgb_layer.reshape(-1, 3).take(indices, 0)
        cyan, magenta, yellow, black = plates = [render_plate(page) for page in pages[2:6]]
        overlap = np.zeros((height, width), np.uint8)
        overlap.ravel()[indices] = ((cyan | magenta | yellow | black) > 0) & (black < 255)
        overlap &= ~cv2.inRange(rgb_layer, (255, 255, 255), (255, 255, 255))
        layers = [self._convert_to_rgb(cv2.merge(plates).reshape(-1, 4), Name.DeviceCMYK)]
        for (ink, space), page in zip(spot_inks.items(), pages[6:], strict=True):
            ramp = np.zeros((256, space.component_count), np.uint8)
            ramp[:, space.inks.index(ink)] = np.arange(256)
            layers.append(self._convert_to_rgb(ramp, space.definition).take(render_plate(page), 0))
        for layer in layers:
            # Inks are subtractive, so the reflectances multiply.
            colours = cv2.multiply(colours.reshape(1, -1), layer.reshape(1, -1), scale=1 / 255)
        # NumPy scatters three-byte elements several times faster than rows of three bytes.
        rgb_layer.view("V3").ravel()[indices] = colours.view("V3").ravel()
        cv2.copyTo(rgb_layer, mask[window], pixels[window])
        return [RGB_OVERPRINT_NOTICE] if cv2.erode(overlap, MIN_OVERLAP_WINDOW).any() else []

    def _convert_to_rgb(self, samples: np.ndarray, definition: Object) -> np.ndarray:
        """Convert (n, components) uint8 `samples` in a source colour space to (n, 3), as PDFium does."""
        width = min(len(samples), SAMPLE_IMAGE_WIDTH_PX)
        height = -(-len(samples) // width)
        copy = PageCopy(self._structure)
        entries = Dictionary(Subtype=Name.Image, Width=width, Height=height, BitsPerComponent=8)
        entries.ColorSpace = copy.copy_object(definition)
        image = copy.create_stream(samples.tobytes().ljust(width * height * samples.shape[1], b"\0"), entries)
        content = b"%d 0 0 %d 0 0 cm %b Do" % (width, height, copy.add_resource("/XObject", image))
        copy.add_page(content, (0, 0, width, height))
        return render_content(self._open_copy(copy)[0], (width, height)).reshape(-1, 3)[: len(samples)]
