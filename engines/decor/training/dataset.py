"""A decor's training data: tiles of its good scans, and its artwork in the scanner's colours and scale."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import product

import cv2
import numpy as np

from calibration.colour_table import (
    NODES_BY_CHANNELS,
    ColourTable,
    build_lattice,
    fit_colour_table,
    group_by_colour,
)
from calibration.errors import InputError
from calibration.store import Calibration
from engines.decor.board_ends import Belt, estimate_belt, fill_gaps
from engines.decor.network import MIN_SIDE_PX, TILE_PX, copy_as_rgb, is_same_dpi
from engines.decor.pattern_matching import PatternMatch, PatternMatcher
from engines.imaging.raster import Raster, convert_to_rgb
from engines.imaging.tiling import TILE_ALIGNMENT_PX, plan_equal_tiles
from simulator.random_fields import Rng

# Beyond this, tiles are reservoir-sampled, which bounds training time and memory.
MAX_SAMPLED_PX = 20_000_000
# One tile to hold out, and two to train on.
MIN_TILE_COUNT = 3
MAX_MATCHED_TILES = 24
MAX_COLOUR_COUNT = 600
COLOUR_BIN_LEVELS = 4
COLOUR_RIDGE_WEIGHT = 4
STRIP_LINES = 256


@dataclass
class Tile:
    """`pixels` is (height, width, 3) uint8 RGB. `source` names its scan, and is empty if it is synthetic.

    `corner` is its (top, left) in that scan.
    """

    source: str
    pixels: np.ndarray
    corner: tuple[int, int] = (0, 0)
    match: PatternMatch | None = None


@dataclass
class ScanDataset:
    """Sampled tiles. `scan_count` and `total_px` cover all the scans."""

    tiles: list[Tile] = field(default_factory=list)
    scan_count: int = 0
    total_px: int = 0
    dpi: float | None = None
    is_grey: bool = False

    @classmethod
    def sample_tiles(cls, rng: Rng, scans: Iterable[tuple[str, Raster]]) -> "ScanDataset":
        """`scans` yields (name, corrected scan). They must share one resolution and colour mode."""
        dataset = cls()
        tile_count = 0
        for name, scan in scans:
            is_grey = scan.pixels.shape[2] == 1
            if dataset.scan_count and (is_grey != dataset.is_grey or not is_same_dpi(scan.dpi, dataset.dpi)):
                raise InputError(
                    f"{name}: the scan is {_describe_format(is_grey, scan.dpi)}, but the previous scans are "
                    f"{_describe_format(dataset.is_grey, dataset.dpi)}. Use scans from one scanner set-up."
                )
            dataset.scan_count += 1
            dataset.total_px += scan.pixels[..., 0].size
            dataset.dpi = dataset.dpi or scan.dpi
            dataset.is_grey = is_grey
            for corner, pixels in split_into_tiles(scan.pixels):
                tile_count += 1
                tile = Tile(name, copy_as_rgb(pixels), corner)
                if len(dataset.tiles) * pixels[..., 0].size < MAX_SAMPLED_PX:
                    dataset.tiles.append(tile)
                elif (index := rng.integers(tile_count)) < len(dataset.tiles):
                    dataset.tiles[index] = tile
        return dataset


def _describe_format(is_grey: bool, dpi: float | None) -> str:
    return ("grey" if is_grey else "colour") + (f" at {dpi:g} dpi" if dpi else "")


def split_into_tiles(image: np.ndarray) -> Iterator[tuple[tuple[int, int], np.ndarray]]:
    """Corners and views of the tiles that inspection uses, cropped to multiples of TILE_ALIGNMENT_PX."""
    for (rows, _), (columns, _) in product(*(plan_equal_tiles(side, TILE_PX) for side in image.shape[:2])):
        tile = image[rows, columns]
        yield (
            (rows.start, columns.start),
            tile[
                : len(tile) // TILE_ALIGNMENT_PX * TILE_ALIGNMENT_PX,
                : tile.shape[1] // TILE_ALIGNMENT_PX * TILE_ALIGNMENT_PX,
            ],
        )


def ensure_min_tile_count(tiles: list[Tile]) -> list[Tile]:
    """Halve tiles, modifying the list, until there are MIN_TILE_COUNT. An empty list stays empty."""
    while 0 < len(tiles) < MIN_TILE_COUNT:
        tile = tiles.pop(0)
        axis = int(tile.pixels.shape[1] > len(tile.pixels))
        half_px = tile.pixels.shape[axis] // (2 * TILE_ALIGNMENT_PX) * TILE_ALIGNMENT_PX
        if half_px < MIN_SIDE_PX:
            raise InputError(
                f"{tile.source}: the scan is too small to split into {MIN_TILE_COUNT} tiles of at least "
                f"{MIN_SIDE_PX} pixels a side. Give more scans, or larger ones."
            )
        top, left = tile.corner
        corners = (tile.corner, (top, left + half_px) if axis else (top + half_px, left))
        halves = np.split(tile.pixels, [half_px], axis)
        tiles += [
            Tile(tile.source, half.copy(), corner) for half, corner in zip(halves, corners, strict=True)
        ]
    return tiles


def fill_board_ends(tiles: list[Tile]) -> tuple[Belt | None, list[str]]:
    """Fill the gaps in `tiles`, if they show boards on a belt. Returns it, and the scans that had a gap."""
    lefts = [tile.corner[1] for tile in tiles]
    border_columns = [
        np.concatenate([tile.pixels[:, column] for tile in tiles if tile.corner[1] == left])
        for left, column in ((min(lefts), 0), (max(lefts), -1))
    ]
    belt = estimate_belt([tile.pixels for tile in tiles], border_columns)
    sources = set()
    for tile in tiles:
        if belt and (filled := fill_gaps(tile.pixels, belt)):
            tile.pixels = filled[0]
            sources.add(tile.source)
    return belt if sources else None, sorted(sources)


def convert_to_scanner_space(
    artwork: Raster, dataset: ScanDataset, calibration: Calibration | None
) -> tuple[np.ndarray, bool]:
    """`artwork` as uint8 RGB at the scans' resolution, and whether a calibrated colour table was applied."""
    table = calibration and calibration.tables.get(max(3, artwork.pixels.shape[2]))
    pixels = copy_as_rgb(_apply_colour_table(table, artwork.pixels) if table else convert_to_rgb(artwork))
    if dataset.is_grey:
        pixels = copy_as_rgb(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)[..., None])
    if dataset.dpi and artwork.dpi and not is_same_dpi(dataset.dpi, artwork.dpi):
        scale = dataset.dpi / artwork.dpi
        interpolation = cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC
        pixels = cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=interpolation)
    return pixels, bool(table)


def _apply_colour_table(table: ColourTable, pixels: np.ndarray) -> np.ndarray:
    return np.concatenate(
        [table.apply(pixels[top : top + STRIP_LINES]) for top in range(0, len(pixels), STRIP_LINES)]
    )


def fit_artwork_to_scans(pixels: np.ndarray, tiles: list[Tile]) -> PatternMatcher | None:
    """A matcher for the artwork `pixels` (uint8 RGB), in the orientation and colours of `tiles`.

    Returns None if no tile matches in any of the eight orientations.
    """
    subset = tiles[:: -(-len(tiles) // MAX_MATCHED_TILES)]
    for is_mirrored, quarter_turns in product((False, True), range(4)):
        oriented = np.rot90(pixels[:, ::-1] if is_mirrored else pixels, quarter_turns)
        matcher = PatternMatcher(np.ascontiguousarray(oriented))
        if pairs := [
            (match.appearance.artwork, tile.pixels)
            for tile in subset
            if (match := matcher.match_tile(tile.pixels))
        ]:
            return PatternMatcher(_apply_colour_table(_fit_colour_table(pairs), matcher.pixels))
    return None


def _fit_colour_table(pairs: list[tuple[np.ndarray, np.ndarray]]) -> ColourTable:
    """Fit artwork to scan colours. Each pair is (warped artwork, scan tile)."""
    artwork_samples, scan_samples = (
        np.concatenate([cv2.blur(image, (3, 3))[::5, ::5].reshape(-1, 3) for image in images])
        for images in zip(*pairs, strict=True)
    )
    colours, measured, counts = group_by_colour(
        artwork_samples, scan_samples, COLOUR_BIN_LEVELS, MAX_COLOUR_COUNT
    )
    # A decor covers little of the gamut. Anchors from a ridge-regularised affine fit constrain the rest.
    mean_colour = colours.mean(0)
    centred = colours - mean_colour
    offsets = measured - colours
    ridge = COLOUR_RIDGE_WEIGHT * len(colours) * np.eye(3)
    slope = np.linalg.solve(centred.T @ centred + ridge, centred.T @ offsets)
    anchors = build_lattice(3, 3)
    anchor_targets = anchors + offsets.mean(0) + (anchors - mean_colour) @ slope
    smoothing = np.concatenate([2e-3 + 0.3 / counts, np.ones(len(anchors))])
    return fit_colour_table(
        np.vstack([colours, anchors]), np.vstack([measured, anchor_targets]), smoothing, NODES_BY_CHANNELS[3]
    )
