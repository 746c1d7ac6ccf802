"""Comparing one sheet's glyphs with their reference tiles."""

from dataclasses import dataclass

import cv2
import numpy as np

from engines.checks import glyph_kernels as kernels
from engines.checks.base import CheckInput
from engines.checks.glyph_kernels import GlyphMeasures, TilePlacement, TileStack
from engines.checks.glyph_model import fit_style_models
from engines.checks.glyph_tiles import GlyphTiles, choose_pyramid_levels
from engines.checks.sampling import pad_to_bucket, read_finite
from engines.registration.aligner import AlignedScan
from engines.runtime.device_array import Array

MAX_TILES_PER_FIT = 20
BUCKET_STEP_TILE_COUNT = 32
# Screening builds one pair of filter matrices for this many tiles of a style.
GROUP_TILE_COUNT = 4
# Suspects are measured in batches of one of these sizes.
SUSPECT_BATCH_SIZES = (8, 64)
# Of the scan's pyramid, which type of up to 25 pt at 300 dpi needs. A fixed count keeps to one graph.
MIN_SCAN_LEVEL_COUNT = 3
MIN_RENDERING_LEVEL_COUNT = 2
# The area of one paper speck that is subtracted in a tile, as a fraction of `smallest_defect_mm2`.
SPECK_FRACTION = 1 / 12
MAX_SPECK_MM2 = 0.025
# Up to about 175 dpi, a rasteriser's snapping of glyphs to its pixels brings a neighbour this much closer.
MAX_SNAPPING_PX_PER_MM = 7.0
SNAPPING_PX = 2
# A black-and-white scanner turns a faint fold or speck solid black, so added ink counts for less.
BILEVEL_DARK_WEIGHT = 0.4


@dataclass(frozen=True)
class StyleSamples:
    """An entry for each of the tiles on which the styles were fitted. Values are as in `GlyphMeasures`."""

    indices: np.ndarray
    residuals: np.ndarray
    contrasts: np.ndarray
    # As the colour table predicts them.
    expected_contrasts: np.ndarray
    # Positive where the glyph is lighter than its ground.
    signed_inks: np.ndarray


def find_good_columns(aligned: AlignedScan) -> np.ndarray | None:
    """Return uint8 for each column of the corrected scan: 0 on or beside a bad sensor pixel, else 1."""
    if aligned.blind_mask is None or not aligned.blind_mask.any():
        return None
    columns = np.arange(len(aligned.blind_mask))
    if aligned.geometry:
        columns = (
            aligned.geometry.convert_to_raw(np.column_stack([columns, columns]))[:, 0].round().astype(int)
        )
    bad_counts = np.convolve(aligned.blind_mask.any(1).take(columns, mode="clip"), np.ones(3), "same")
    return (bad_counts == 0).astype(np.uint8)


def gather_tiles(tiles: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return the (rows, columns, tile_count) `tiles` at `indices`, with the tiles on the first axis."""
    return cv2.transpose(tiles.reshape(-1, tiles.shape[2])).take(indices, 0).reshape(-1, *tiles.shape[:2])


def pad_styles(indices: np.ndarray, styles: np.ndarray) -> np.ndarray:
    """Repeat the last of `indices` in each of the sorted `styles`, up to a multiple of `GROUP_TILE_COUNT`."""
    ends = np.flatnonzero(np.diff(styles, append=-1))
    repeats = np.ones(len(indices), int)
    repeats[ends] += -np.diff(ends, prepend=-1) % GROUP_TILE_COUNT
    return indices.repeat(repeats)


class GlyphComparison:
    """One sheet's tiles at `indices`, which ascend. They must include a glyph of each of their styles."""

    def __init__(self, pair: CheckInput, tiles: GlyphTiles, indices: np.ndarray):
        self._pair = pair
        self._tiles = tiles
        self._indices = indices
        self._padded_indices = padded = pad_to_bucket(
            pad_styles(indices, tiles.styles[indices]), BUCKET_STEP_TILE_COUNT
        )
        page_px_per_mm = pair.aligned.px_per_mm / float(pair.page_to_working[0])
        self.snapped = page_px_per_mm < MAX_SNAPPING_PX_PER_MM
        speck_mm2 = min(MAX_SPECK_MM2, SPECK_FRACTION * pair.sensitivity.smallest_defect_mm2)
        self._speck_px2 = (speck_mm2 * (page_px_per_mm / tiles.pitches) ** 2).astype(np.float32)
        self._dark_weight = 1.0 if pair.aligned.bilevel_grey_mask is None else BILEVEL_DARK_WEIGHT
        # A tile spans at most 255 levels, and uint8 is a quarter of the upload of int32.
        minima = tiles.pixels.min((0, 1))
        pixels = (tiles.pixels - minima).astype(np.uint8)
        self._stack = kernels.sample_glyphs(
            pair.scan_mapping,
            self._compute_tile_placement(padded, pair.scan_jacobian[:, 0], MIN_SCAN_LEVEL_COUNT),
            gather_tiles(pixels, padded),
            minima[padded].astype(np.float32),
            gather_tiles(tiles.regions, padded),
            find_good_columns(pair.aligned),
        )
        self._models = np.empty(0, np.float32)

    def _compute_tile_placement(
        self, indices: np.ndarray, step: np.ndarray, min_level_count: int
    ) -> TilePlacement:
        """`step` is the (x, y) in the sampled image of one page pixel to the right."""
        pitches = self._tiles.pitches[indices]
        columns = np.zeros((len(indices), 4), np.float32)
        columns[:, :2] = self._pair.convert_to_working(self._tiles.centres[indices])
        columns[:, 3] = pitches * self._pair.page_to_working[1]
        levels = choose_pyramid_levels(pitches * np.hypot(*step)).astype(np.int32)
        level_count = max(min_level_count, int(levels.max()) + 1)
        return TilePlacement(columns, pitches[:, None] * step, levels, level_count)

    def _select_tiles(self, indices: np.ndarray) -> tuple[TileStack, Array]:
        """Return the tiles at `indices`, and their rendering."""
        stack = kernels.select_tiles(
            self._stack, np.searchsorted(self._padded_indices, indices).astype(np.int32)
        )
        step = np.array([self._pair.page_to_working[0], 0], np.float32)
        placement = self._compute_tile_placement(indices, step, MIN_RENDERING_LEVEL_COUNT)
        return stack, kernels.sample_rendering(self._pair.reference, placement)

    def _get_models(self, indices: np.ndarray) -> np.ndarray:
        return self._models.take(self._tiles.styles[indices], 0)

    def screen_tiles(self) -> tuple[StyleSamples, np.ndarray]:
        """Fit each style's model on a sample of its glyphs, and screen all tiles with those models.

        Returns the samples, and an overestimate of each tile's residual.
        """
        glyph_indices = self._indices[~self._tiles.guards[self._indices]]
        styles, starts, counts = np.unique(
            self._tiles.styles[glyph_indices], return_index=True, return_counts=True
        )
        sample_counts = np.minimum(counts, MAX_TILES_PER_FIT)
        members, ranks = np.nonzero(np.arange(MAX_TILES_PER_FIT) < sample_counts[:, None])
        samples = glyph_indices[starts[members] + ranks * counts[members] // sample_counts[members]]
        padded = pad_to_bucket(samples, BUCKET_STEP_TILE_COUNT)
        stack, rendering = self._select_tiles(padded)
        scan, regions, *summaries = kernels.summarise_samples(stack, rendering)
        grams, expected_contrasts, signed_inks = (
            values[: len(samples)] for values in read_finite(*summaries)
        )
        models = fit_style_models(grams, sample_counts)
        self._models = np.zeros((styles[-1] + 1, models.shape[1]), np.float32)
        self._models[styles] = models
        aligned_stack = TileStack(stack.reference, scan, regions)
        residuals, contrasts, screened = read_finite(
            *kernels.measure_samples(
                aligned_stack, self._get_models(padded), self._speck_px2[padded], self._dark_weight
            ),
            kernels.screen_glyphs(self._stack, self._get_models(self._padded_indices[::GROUP_TILE_COUNT])),
        )
        count = len(samples)
        return (
            StyleSamples(samples, residuals[:count], contrasts[:count], expected_contrasts, signed_inks),
            screened[np.searchsorted(self._padded_indices, self._indices)],
        )

    def measure_tiles(self, indices: np.ndarray) -> GlyphMeasures:
        """Measure the tiles at `indices` with the full fit, after `screen_tiles`."""
        batch_size = SUSPECT_BATCH_SIZES[len(indices) > SUSPECT_BATCH_SIZES[0]]
        padded = indices.take(np.arange(-(-len(indices) // batch_size) * batch_size), mode="clip")
        arrays: list[Array] = []
        for batch in padded.reshape(-1, batch_size):
            arrays += kernels.measure_suspects(
                *self._select_tiles(batch),
                self._tiles.guards[batch],
                self._get_models(batch),
                self._speck_px2[batch],
                self._dark_weight,
                SNAPPING_PX if self.snapped else 0,
            )
        batches = np.reshape(read_finite(*arrays), (-1, len(GlyphMeasures._fields), batch_size))
        return GlyphMeasures(*np.hstack(list(batches))[:, : len(indices)])
