"""Cutting a page's glyphs into tiles, before the page is printed."""

import cv2
import numpy as np
from scipy.spatial import KDTree

from engines.checks.glyph_boxes import GlyphBoxes
from engines.checks.glyph_tiles import (
    EXCLUDED,
    GLYPH,
    INTERIOR,
    PADDED_SHAPE,
    SURROUNDING,
    TILE_EM_PX,
    TILE_SHAPE,
    GlyphTiles,
    choose_pyramid_levels,
    get_tile_axes,
)
from engines.imaging.ops import MAX_REMAP_SIDE_PX

# A wider or taller glyph is split over several tiles.
MAX_GLYPH_SIZE_PX = np.array([0.65, 1.0]) * TILE_EM_PX
MIN_CONTRAST_LEVELS = 50
GROUND_TOLERANCE_LEVELS = 10
MAX_TOUCHING_FRACTION = 0.3
MAX_OPPOSED_FRACTION = 0.25
MIN_USABLE_FRACTION = 0.6
MAX_TEXTURED_FRACTION = 0.2
UNIFORM_GROUND_LEVELS = 4
MIN_GROUND_FRACTION = 0.3
# Rarer styles of component are parts of drawings and photographs.
MIN_COMPONENTS_PER_STYLE = 6
# An empty tile this far beyond each end of a word shows an added sign or point.
GUARD_DISTANCE_EM = 0.45
GUARD_CLEARANCE_EM = 0.5
# The coordinates and pixels of this many tiles stay in the CPU's cache.
SAMPLING_BATCH_SIZE = 128


def select_glyphs(glyphs: GlyphBoxes, indices: np.ndarray, boxes: np.ndarray | None = None) -> GlyphBoxes:
    boxes = glyphs.boxes[indices] if boxes is None else boxes
    return GlyphBoxes(boxes, glyphs.em_px[indices], glyphs.offsets[indices], glyphs.substituted[indices])


def get_pitches(glyphs: GlyphBoxes) -> np.ndarray:
    return np.maximum(1, glyphs.em_px / TILE_EM_PX).astype(np.float32)


def get_centres(boxes: np.ndarray) -> np.ndarray:
    """Pixel centres are at integers. Tiles are on that grid, so that a pitch of 1 does not blur."""
    return (np.round((boxes[:, :2] + boxes[:, 2:]) / 2) - 0.5).astype(np.float32)


def split_glyphs(glyphs: GlyphBoxes) -> GlyphBoxes:
    """Divide each box into equal parts that fit a tile."""
    sizes = glyphs.boxes[:, 2:] - glyphs.boxes[:, :2]
    counts = np.ceil(sizes / get_pitches(glyphs)[:, None] / MAX_GLYPH_SIZE_PX).astype(int).clip(1)
    totals = counts.prod(1)
    indices = np.repeat(np.arange(len(sizes)), totals)
    rows, columns = np.divmod(
        np.arange(len(indices)) - (np.cumsum(totals) - totals)[indices], counts[indices, 0]
    )
    part_sizes = (sizes / counts)[indices]
    corners = glyphs.boxes[indices, :2] + np.column_stack([columns, rows]) * part_sizes
    return select_glyphs(glyphs, indices, np.hstack([corners, corners + part_sizes]))


def find_guards(glyphs: GlyphBoxes) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of each glyph that ends a word, and the box of the empty space beside it."""
    tree = KDTree(get_centres(glyphs.boxes))
    indices = np.tile(np.arange(len(glyphs.boxes)), 2)
    em_px = glyphs.em_px[indices]
    distances_px = GUARD_DISTANCE_EM * glyphs.em_px
    x = np.concatenate([glyphs.boxes[:, 0] - distances_px, glyphs.boxes[:, 2] + distances_px])
    centres = np.column_stack([x, tree.data[indices, 1]])
    clearances_px = GUARD_CLEARANCE_EM * em_px
    clear = tree.query(centres, distance_upper_bound=clearances_px.max() + 1)[0] > clearances_px
    half_sizes = em_px[:, None] * (0.25, 0.35)
    return indices[clear], np.hstack([centres - half_sizes, centres + half_sizes])[clear]


class TileSampler:
    """Samples a grey image, from the level of its pyramid that suits each tile's pitch."""

    def __init__(self, grey: np.ndarray):
        self._levels = [grey]
        self._min_level = int(np.ceil(np.log2(max(grey.shape) / MAX_REMAP_SIDE_PX)))

    def sample_tiles(self, glyphs: GlyphBoxes) -> np.ndarray:
        """Return the uint8 (rows, columns, tile_count) tiles of `PADDED_SHAPE` around `glyphs`."""
        pitches, centres = get_pitches(glyphs), get_centres(glyphs.boxes)
        levels = choose_pyramid_levels(pitches).clip(self._min_level)
        order = np.argsort(levels, kind="stable")
        parts = [np.empty((*PADDED_SHAPE, 0), np.uint8)]
        for level in np.unique(levels).tolist():
            indices = np.flatnonzero(levels == level)
            for batch in np.array_split(indices, -(-len(indices) // SAMPLING_BATCH_SIZE)):
                parts.append(self._sample_level(level, centres[batch], pitches[batch]))
        tiles = np.concatenate(parts, 2)
        return tiles if (np.diff(order) > 0).all() else tiles.take(np.argsort(order), 2)

    def _sample_level(self, level: int, centres: np.ndarray, pitches: np.ndarray) -> np.ndarray:
        while len(self._levels) <= level:
            last = self._levels[-1]
            cropped = last[: len(last) & ~1, : last.shape[1] & ~1]
            self._levels.append(cv2.resize(cropped, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA))
        shape = (*PADDED_SHAPE, len(pitches))
        maps = (
            np.broadcast_to((offsets * pitches + centre + 0.5) / 2**level - 0.5, shape).reshape(-1, shape[2])
            for offsets, centre in zip(get_tile_axes(PADDED_SHAPE), centres.T, strict=True)
        )
        tiles = cv2.remap(self._levels[level], *maps, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        return tiles.reshape(shape)


def mask_own_box(glyphs: GlyphBoxes, margin_px: float) -> np.ndarray:
    """Return True, as (rows, columns, tile_count), within `margin_px` tile pixels of each glyph's box."""
    x, y = get_tile_axes(TILE_SHAPE)
    centres = get_centres(glyphs.boxes)
    left, top, right, bottom = ((glyphs.boxes - 0.5 - np.tile(centres, 2)) / get_pitches(glyphs)[:, None]).T
    return ((x >= left - margin_px) & (x <= right + margin_px)) & (
        (y >= top - margin_px) & (y <= bottom + margin_px)
    )


def dilate_tiles(masks: np.ndarray, radius_px: int) -> np.ndarray:
    """Dilate each boolean tile by a diamond of `radius_px`."""
    for _ in range(radius_px):
        grown = masks.copy()
        grown[1:] |= masks[:-1]
        grown[:-1] |= masks[1:]
        grown[:, 1:] |= masks[:, :-1]
        grown[:, :-1] |= masks[:, 1:]
        masks = grown
    return masks


def assign_styles(glyphs: GlyphBoxes, colours: np.ndarray) -> np.ndarray:
    """Number the combinations of ground colour, ink hue, ink strength and type size."""
    ground, ink = colours.astype(np.float32).swapaxes(0, 1)
    difference = ink - ground
    strength = np.abs(difference).max(1).clip(1)
    direction = difference / strength[:, None]
    # Thin strokes never reach the ink's level, so a glyph takes the strength of its neighbours.
    centres = get_centres(glyphs.boxes)
    neighbours = (
        KDTree(centres * (1, 4)).query(centres * (1, 4), k=[1, 2, 3, 4, 5])[1].clip(0, len(centres) - 1)
    )
    keys = np.column_stack([
        np.log2(get_pitches(glyphs) / 0.85) // 1,
        np.round(2 * np.log2(glyphs.em_px)),
        np.round(ground / 43),
        np.round(3 * direction) + 3,
        strength[neighbours].max(1) // 90,
        glyphs.substituted,
    ])  # fmt: skip
    return np.unique(
        np.ravel_multi_index(keys.T.astype(int), (32,) * keys.shape[1], mode="clip"), return_inverse=True
    )[1]


def estimate_grounds(interiors: np.ndarray) -> np.ndarray:
    """Return each tile's ground level: that of its darker or its lighter half, whichever varies less."""
    samples = interiors.reshape(-1, interiors.shape[2])[::3]
    ranked = np.sort(np.ascontiguousarray(samples.T), axis=1, kind="stable")
    quantiles = (np.array([0.05, 0.35, 0.5, 0.65, 0.95]) * len(samples)).astype(int)
    darkest, dark, median, light, lightest = ranked[:, quantiles].T.astype(np.int16)
    return np.where(lightest - median <= median - darkest, light, dark)


def sample_colours(artwork: np.ndarray, glyphs: GlyphBoxes, flat_indices: np.ndarray) -> np.ndarray:
    """Return the RGB of `artwork` at `flat_indices` (tile_count, n) of each tile, as (tile_count, n, 3)."""
    rows, columns = np.divmod(flat_indices, TILE_SHAPE[1])
    x, y = get_tile_axes(TILE_SHAPE)
    offsets = np.dstack([x.ravel()[columns], y.ravel()[rows]]) * get_pitches(glyphs)[:, None, None]
    points = (offsets + get_centres(glyphs.boxes)[:, None]).round().astype(int)
    points = points.clip(0, np.array(artwork.shape[1::-1]) - 1)
    return np.broadcast_to(artwork[points[..., 1], points[..., 0]], (*flat_indices.shape, 3)).astype(np.int16)


def count_pixels(masks: np.ndarray) -> np.ndarray:
    return np.add.reduce(masks.view(np.uint8).reshape(-1, masks.shape[-1]), dtype=np.uint16)


def find_verifiable(
    artwork: np.ndarray, glyphs: GlyphBoxes, pixels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the tiles that show ink on a plain ground, and their ground's and ink's RGB."""
    interiors = np.ascontiguousarray(pixels[INTERIOR])
    area = TILE_SHAPE[0] * TILE_SHAPE[1]
    distances = np.abs(interiors)
    own = mask_own_box(glyphs, 0.5)
    # The pixel's index is in the low bits, which is faster than argmax along this axis.
    pixel_indices = np.arange(area, dtype=np.int32).reshape(*TILE_SHAPE, 1)
    keys = distances.astype(np.int32) * area
    contrasts, ink_indices = np.divmod((keys * own + pixel_indices).max((0, 1)), area)
    ground_indices = (keys + pixel_indices).min((0, 1)) % area
    colours = sample_colours(artwork, glyphs, np.column_stack([ground_indices, ink_indices]))
    # Where channels differ in opposite directions, a plate's offset changes the glyph's shape in grey.
    differences = colours[:, 1] - colours[:, 0]
    opposed_levels = np.minimum(differences.max(1), -differences.min(1))
    opposed = opposed_levels > MAX_OPPOSED_FRACTION * np.abs(differences).max(1)
    plain = count_pixels(distances <= GROUND_TOLERANCE_LEVELS) >= MIN_GROUND_FRACTION * area
    # A component must also be on a uniform ground, and end at its box, unlike a panel's corner or a pattern.
    uniform = count_pixels(distances <= UNIFORM_GROUND_LEVELS) >= MIN_GROUND_FRACTION * area
    uniform &= np.minimum(interiors.max((0, 1)), -interiors.min((0, 1))) <= MIN_CONTRAST_LEVELS
    ring = mask_own_box(glyphs, 1.5) & ~own
    touching = ring & (distances > (contrasts // 2).astype(np.int16))
    for ring_half, touching_half in zip(np.split(ring, 2), np.split(touching, 2), strict=True):
        uniform &= count_pixels(touching_half) <= MAX_TOUCHING_FRACTION * count_pixels(ring_half)
    indices = np.flatnonzero(
        (contrasts >= MIN_CONTRAST_LEVELS) & ~opposed & np.where(glyphs.offsets >= 0, plain, uniform)
    )
    return indices, colours[indices]


def assign_regions(
    glyphs: GlyphBoxes, pixels: np.ndarray, guards: np.ndarray, inks: np.ndarray
) -> np.ndarray:
    """Return `GlyphTiles.regions`. `inks` is the signed contrast of each tile's style, in levels."""
    foreign = np.abs(pixels) > 2 * GROUND_TOLERANCE_LEVELS
    foreign[INTERIOR] &= ~(mask_own_box(glyphs, 1.5) & ~guards)
    included = (mask_own_box(glyphs, 0.5) & ~guards) | ~dilate_tiles(foreign, 2)[INTERIOR]
    # Edges that are stronger than the ink, or of the other polarity, would dominate the glyph's own residual.
    signed = pixels * np.sign(inks).astype(np.int16)
    dominant = (signed > (1.5 * np.abs(inks) + 20).astype(np.int16)) | (signed < -MIN_CONTRAST_LEVELS)
    included &= ~dilate_tiles(dominant, 3)[INTERIOR]
    return included * (np.uint8(SURROUNDING) + mask_own_box(glyphs, 2.5))


def build_glyph_tiles(artwork: np.ndarray, grey: np.ndarray, glyphs: GlyphBoxes) -> GlyphTiles | None:
    """`artwork` and its `grey` version are at the page's resolution. Returns None if no glyph is usable."""
    if not len(glyphs.boxes):
        return None
    glyphs = split_glyphs(glyphs)
    sampler = TileSampler(grey)
    levels = sampler.sample_tiles(glyphs)
    grounds = estimate_grounds(levels[INTERIOR])
    kept, colours = find_verifiable(artwork, glyphs, levels - grounds)
    if not len(kept):
        return None
    glyphs = select_glyphs(glyphs, kept)
    styles = assign_styles(glyphs, colours)
    inks = np.bincount(styles, (colours[:, 1] - colours[:, 0]).mean(1)) / np.bincount(styles)
    common = (np.bincount(styles)[styles] >= MIN_COMPONENTS_PER_STYLE) | (glyphs.offsets >= 0)

    guard_owners, guard_boxes = find_guards(glyphs)
    guard_levels = sampler.sample_tiles(select_glyphs(glyphs, guard_owners, guard_boxes))
    owners = np.concatenate([np.arange(len(kept)), guard_owners])
    guards = np.arange(len(owners)) >= len(kept)
    glyphs = select_glyphs(glyphs, owners, np.vstack([glyphs.boxes, guard_boxes]))
    pixels = np.concatenate([levels.take(kept, 2), guard_levels], 2) - grounds[kept][owners]
    regions = assign_regions(glyphs, pixels, guards, inks[styles[owners]])

    own = mask_own_box(glyphs, 0.5)
    usable = count_pixels(
        own & (regions > EXCLUDED) & ~(guards & (np.abs(pixels[INTERIOR]) > GROUND_TOLERANCE_LEVELS))
    )
    # On an image, only the PDF's text layer distinguishes a glyph from the image's own detail.
    surrounding = (regions == SURROUNDING) | (guards & (regions == GLYPH))
    textured_counts = count_pixels(surrounding & (np.abs(pixels[INTERIOR]) > UNIFORM_GROUND_LEVELS))
    textured = textured_counts > MAX_TEXTURED_FRACTION * count_pixels(surrounding)
    textured &= guards | (glyphs.offsets < 0)
    order = np.flatnonzero(common[owners] & ~textured & (usable >= MIN_USABLE_FRACTION * count_pixels(own)))
    if guards[order].all():
        return None
    order = order[np.argsort(styles[owners[order]], kind="stable")]
    glyphs = select_glyphs(glyphs, order)
    return GlyphTiles(
        pixels=pixels.take(order, 2),
        regions=regions.take(order, 2),
        centres=get_centres(glyphs.boxes),
        pitches=get_pitches(glyphs),
        styles=styles[owners[order]],
        guards=guards[order],
        glyphs=glyphs,
    )
