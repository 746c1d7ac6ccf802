"""A small image of each glyph, at a scale that depends on its type size, so that all are compared at once.

Stacks of tiles are (rows, columns, tile_count): with that index last, a per-tile value broadcasts cheaply.
"""

from dataclasses import dataclass

import numpy as np

from engines.checks.glyph_boxes import GlyphBoxes

# Type whose em is larger than this is reduced to it. Smaller type keeps the page's full resolution.
TILE_EM_PX = 20
TILE_SHAPE = (round(TILE_EM_PX * 1.1), round(TILE_EM_PX * 0.8))
# Reference tiles have this border, for the point spread function.
KERNEL_RADIUS_PX = 3
PADDED_SHAPE = (TILE_SHAPE[0] + 2 * KERNEL_RADIUS_PX, TILE_SHAPE[1] + 2 * KERNEL_RADIUS_PX)
INTERIOR = np.s_[KERNEL_RADIUS_PX:-KERNEL_RADIUS_PX, KERNEL_RADIUS_PX:-KERNEL_RADIUS_PX]
EXCLUDED, SURROUNDING, GLYPH = range(3)


@dataclass(frozen=True)
class GlyphTiles:
    """Arrays with an entry for each tile, sorted by style. Lengths are in page pixels."""

    # Reference grey levels minus the ground's level, int16, of `PADDED_SHAPE`.
    pixels: np.ndarray
    # Of `TILE_SHAPE`: `EXCLUDED` on the neighbouring glyphs, which may be displaced differently.
    regions: np.ndarray
    centres: np.ndarray
    # Page pixels per tile pixel.
    pitches: np.ndarray
    # Tiles of one style have the same ink, ground and type size.
    styles: np.ndarray
    # True for the empty tiles beyond the ends of words, which detect an added sign or point.
    guards: np.ndarray
    glyphs: GlyphBoxes


def choose_pyramid_levels(pitches: np.ndarray) -> np.ndarray:
    """Return how many times an image is halved for tiles of `pitches` image pixels per tile pixel."""
    return np.log2(np.maximum(pitches / 0.85, 1)).astype(int)


def get_tile_axes(shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Return the offsets from a tile's centre: x as (1, columns, 1) and y as (rows, 1, 1)."""
    y, x = (np.arange(length, dtype=np.float32) - (length - 1) / 2 for length in shape)
    return x[None, :, None], y[:, None, None]
