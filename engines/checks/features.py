"""The features of a page that the checks need, extracted before the page is printed."""

from dataclasses import dataclass

import cv2
import numpy as np

from engines.checks.barcode_reference import ReferenceBarcode, find_barcodes
from engines.checks.glyph_boxes import find_glyph_boxes
from engines.checks.glyph_tile_builder import build_glyph_tiles
from engines.checks.glyph_tiles import GlyphTiles
from engines.checks.grading.red_contrast import add_red_contrast
from engines.checks.plate_sites import RegisterSites, select_register_sites
from engines.checks.substituted_fonts import SubstitutedGlyphs, select_substituted_glyphs
from engines.imaging import ops
from engines.imaging.raster import TextLayer
from engines.imaging.warp import Size
from engines.registration.pyramid import convert_to_grey
from engines.runtime.device_array import Array, to_host
from engines.runtime.kernel import kernel

STRIP_ROW_COUNT = 64


@dataclass(frozen=True)
class ReferenceFeatures:
    """Positions are in page pixels. `text` is the PDF's, which the glyphs' offsets index."""

    glyph_tiles: GlyphTiles | None
    text: str
    substituted_fonts: tuple[str, ...]
    barcodes: tuple[ReferenceBarcode, ...]
    register_sites: RegisterSites | None
    substituted_glyphs: SubstitutedGlyphs | None = None


@ops.primitive(convert_to_grey)
def convert_in_strips(artwork: Array) -> Array:
    """`convert_to_grey`, without its temporary image of the page's size."""
    grey = np.empty(artwork.shape[:2], artwork.dtype)
    for top in range(0, len(grey), STRIP_ROW_COUNT):
        grey[top : top + STRIP_ROW_COUNT] = convert_to_grey(artwork[top : top + STRIP_ROW_COUNT])
    return grey


@kernel
def convert_artwork(artwork: Array, working_size: Size) -> tuple[Array, Array]:
    """Return the uint8 grey image of `artwork`, and its reduction to `working_size`."""
    grey = convert_in_strips(artwork)
    return grey, ops.resize(grey, working_size, cv2.INTER_AREA)


def extract_features(
    artwork: Array, rendered: Array, px_per_mm: float, text_layer: TextLayer | None = None
) -> ReferenceFeatures:
    """`artwork` is the grey or RGB page at its own resolution. `rendered` is reduced to `px_per_mm`."""
    full_grey, working_grey = convert_artwork(artwork, rendered.shape[1::-1])
    scale_factor = rendered.shape[1] / artwork.shape[1]
    glyphs = find_glyph_boxes(working_grey, scale_factor, px_per_mm, text_layer)
    tiles = build_glyph_tiles(to_host(artwork), to_host(full_grey), glyphs)
    glyph_boxes = tiles.glyphs.boxes[~tiles.guards] if tiles else np.empty((0, 4))
    barcodes = find_barcodes(to_host(full_grey), working_grey, px_per_mm, glyph_boxes)
    return ReferenceFeatures(
        glyph_tiles=tiles,
        text=text_layer.text if text_layer else "",
        substituted_fonts=text_layer.substituted_fonts if text_layer else (),
        barcodes=tuple(add_red_contrast(code, to_host(artwork), to_host(full_grey)) for code in barcodes),
        substituted_glyphs=select_substituted_glyphs(text_layer),
        register_sites=select_register_sites(rendered, px_per_mm),
    )
