"""The text check's kernels. Each array has the tiles on its first axis, unless it says otherwise."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from calibration.colour_space import LIGHT_OF_LEVEL
from engines.checks import glyph_model as model
from engines.checks.glyph_tiles import GLYPH, INTERIOR, SURROUNDING, TILE_SHAPE, get_tile_axes
from engines.checks.sampling import ScanMapping, build_line_basis, expand_lines, sample_light
from engines.imaging import ops
from engines.runtime.device_array import Array
from engines.runtime.kernel import kernel

ALIGNMENT_STEP_COUNT = 2
# In linear light, with the white tile at 1.
MAX_GROUND_DEVIATION = 0.04
CENTRE_WEIGHTS = np.exp(-sum(axis[..., 0] ** 2 for axis in get_tile_axes(TILE_SHAPE)) / 18)
COLUMN_BASIS, ROW_BASIS = (build_line_basis(axis.ravel()) for axis in get_tile_axes(TILE_SHAPE))
# Bounds the size of the temporaries on the CPU.
CHUNK_TILE_COUNT = 256


class TileStack(NamedTuple):
    # float32 of `PADDED_SHAPE`: the reference minus its ground, with 255 levels at 1.
    reference: Array
    # float32 of `TILE_SHAPE`, in linear light.
    scan: Array
    # uint8 of `TILE_SHAPE`, as `GlyphTiles.regions`.
    regions: Array

    def get_masks(self, region: int = SURROUNDING) -> Array:
        return (self.regions >= region).astype(np.float32)


class TilePlacement(NamedTuple):
    """Where tiles are sampled in the pyramid of an image. The arrays but `levels` are float32."""

    # (tile_count, 4): the middle column, as its centre (x, y) and its step per row, in working pixels.
    columns: np.ndarray
    # (tile_count, 2): the step along a row, in the image's pixels.
    steps: np.ndarray
    # int32: the number of times that the image is halved for each tile, which is below `level_count`.
    levels: np.ndarray
    level_count: int

    def get_row_centres(self) -> Array:
        return expand_lines(self.columns, ROW_BASIS)

    def build_rows(self, row_centres: Array) -> Array:
        """Return the (tile_count, rows, 4) lines through `row_centres`, which are in the image's pixels."""
        return np.concatenate([row_centres, np.broadcast_to(self.steps[:, None], row_centres.shape)], 2)

    def sample_tiles(self, image: Array, rows: Array) -> Array:
        """Return tiles of the uint8 (height, width, channels) `image` in linear light."""
        return sample_light(image, rows, COLUMN_BASIS, self.levels, self.level_count).reshape(-1, *TILE_SHAPE)


class GlyphMeasures(NamedTuple):
    """An entry for each tile, in linear light after smoothing."""

    residuals: Array
    contrasts: Array
    ink_fractions: Array


@ops.primitive(lambda function, *arrays: function(*arrays))
def map_chunks(function: Callable[..., Sequence[Array]], *arrays: Array) -> Sequence[Array]:
    """Return `function(*arrays)`, which treats each tile alone. The CPU takes a chunk of tiles at a time.

    The first array may have one entry for each group of tiles.
    """
    chunk_count = -(-len(arrays[-1]) // CHUNK_TILE_COUNT)
    bounds = np.arange(chunk_count + 1) * len(arrays[0]) // chunk_count
    parts = [np.split(array, bounds[1:-1] * (len(array) // len(arrays[0]))) for array in arrays]
    results = [function(*chunk) for chunk in zip(*parts, strict=True)]
    return [np.concatenate(result) for result in zip(*results, strict=True)]


@kernel
def sample_glyphs(
    mapping: ScanMapping,
    placement: TilePlacement,
    pixels: Array,
    minima: Array,
    regions: Array,
    good_columns: Array | None,
) -> TileStack:
    """The uint8 `pixels` are those of `GlyphTiles` minus each tile's float32 `minima`.

    `good_columns` is uint8, with 0 for each column of the scan that is to be excluded and 1 for the others.
    """
    # Slip moves whole scan lines, so each row of a tile is located. Its columns follow the affine map.
    rows = placement.build_rows(mapping.locate_points(placement.get_row_centres()))
    if good_columns is not None:
        columns = model.filter_columns(rows + np.float32([0.5, 0, 0, 0]), COLUMN_BASIS[:, ::2])
        regions = regions * good_columns.take(columns.clip(0, len(good_columns) - 1).astype(np.int32))
    reference = pixels + minima[:, None, None]
    reference *= 1 / 255
    return TileStack(reference, placement.sample_tiles(mapping.full_scan, rows), regions)


@kernel
def select_tiles(tiles: TileStack, indices: Array) -> TileStack:
    return TileStack(*(array.take(indices, 0) for array in tiles))


@kernel
def sample_rendering(reference: Array, placement: TilePlacement) -> Array:
    """Return the tiles as the colour table predicts them, in linear light."""
    return placement.sample_tiles(reference, placement.build_rows(placement.get_row_centres()))


@kernel
def summarise_samples(tiles: TileStack, rendering: Array) -> Sequence[Array]:
    """Return the aligned scan and regions, the style fit's grams, expected contrasts and signed inks."""

    def summarise_chunk(rendering: Array, *arrays: Array) -> Sequence[Array]:
        chunk = TileStack(*arrays)
        masks = chunk.get_masks()
        scan, inside = model.align_tiles(model.blur_reference(chunk.reference), chunk.scan, masks, 1)
        return (
            scan,
            chunk.regions * (inside > 0),
            model.compute_style_grams(chunk.reference, scan, masks * inside),
            model.measure_contrasts(model.subtract_mean(rendering, masks)),
            model.sum_products(chunk.reference[:, INTERIOR[0], INTERIOR[1]], masks).ravel(),
        )

    return map_chunks(summarise_chunk, rendering, *tiles)


@kernel
def measure_samples(tiles: TileStack, models: Array, speck_px2: Array, dark_weight: float) -> Sequence[Array]:
    """Return the residuals and contrasts of `GlyphMeasures`, for aligned `tiles`."""

    def measure_chunk(models: Array, speck_px2: Array, *arrays: Array) -> Sequence[Array]:
        chunk = TileStack(*arrays)
        expected = model.predict_tiles(chunk.reference, models)
        residuals = model.compute_residuals(expected, chunk.scan, chunk.get_masks())
        return (
            model.measure_peaks(residuals, speck_px2, dark_weight),
            model.measure_contrasts(expected * chunk.get_masks(GLYPH)),
        )

    return map_chunks(measure_chunk, models, speck_px2, *tiles)


@kernel
def screen_glyphs(tiles: TileStack, models: Array) -> Array:
    """Return each tile's largest residual under a cheaper fit, an overestimate of `measure_suspects`."""

    def screen_chunk(models: Array, *arrays: Array) -> Sequence[Array]:
        chunk = TileStack(*arrays)
        return [
            model.screen_residuals(
                model.predict_tiles(chunk.reference, models), chunk.scan, chunk.get_masks()
            )
        ]

    return map_chunks(screen_chunk, models, *tiles)[0]


def mask_colour_edges(reference: Array, rendering: Array) -> Array:
    """Return 0 near a neighbouring colour that is the ground's grey in the artwork, but not in print."""
    ground = model.blur_reference(np.abs(reference)) < MAX_GROUND_DEVIATION
    lightest = model.compute_maxima(np.where(ground, rendering, 0))
    darkest = -model.compute_maxima(np.where(ground, -rendering, -LIGHT_OF_LEVEL[-1]))
    # The tile's middle holds its own ground.
    weights = ground * CENTRE_WEIGHTS
    own = model.sum_products(weights, rendering) / (weights.sum((1, 2), keepdims=True) + 1e-9)
    is_varied = (lightest - darkest > 2 * MAX_GROUND_DEVIATION)[:, None, None]
    other = ground & (np.abs(rendering - own) > MAX_GROUND_DEVIATION) & is_varied
    return (model.smooth_tiles(other.astype(np.float32)) < 0.05).astype(np.float32)


@kernel
def measure_suspects(
    tiles: TileStack,
    rendering: Array,
    guards: Array,
    models: Array,
    speck_px2: Array,
    dark_weight: float,
    narrowing_px: int,
) -> GlyphMeasures:
    """Tiles are aligned further than the samples, and a fold or dust line across one is allowed for."""
    expected = model.predict_tiles(tiles.reference, models)
    glyph_masks = tiles.get_masks(GLYPH)
    own_masks = glyph_masks * ~guards[:, None, None]
    masks = tiles.get_masks() * np.maximum(mask_colour_edges(tiles.reference, rendering), own_masks)
    scan, inside = model.align_tiles(expected, tiles.scan, masks, ALIGNMENT_STEP_COUNT)
    # Both versions of the scan form one batch, which halves the number of GPU launches.
    versions = np.concatenate([scan, model.remove_crossing_lines(expected, scan)])
    residuals = model.compute_residuals(
        np.concatenate([expected] * 2), versions, np.concatenate([masks * inside] * 2)
    )
    if narrowing_px:
        residuals *= np.concatenate([model.narrow_masks(masks, narrowing_px)] * 2)
    peaks = model.measure_peaks(residuals, np.concatenate([speck_px2] * 2), dark_weight)
    return GlyphMeasures(
        residuals=peaks.reshape(2, -1).min(0),
        contrasts=model.measure_contrasts(expected * glyph_masks),
        ink_fractions=model.measure_ink_fractions(expected, scan, glyph_masks * inside),
    )
