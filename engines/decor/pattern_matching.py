"""Locates a scan tile in the periodic artwork, and subtracts the pattern from it.

The residual holds only noise and defects, so a high-contrast pattern cannot mask them.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import cv2
import numpy as np
from scipy import fft

from calibration.colour_space import compute_delta_e, convert_to_light
from engines.decor.alignment import (
    MARGIN_PX,
    SEARCH_FACTOR,
    TileLevel,
    align_crop,
    build_tile_pyramid,
    extract_detail,
    invert_normal_matrix,
    mask_pyramid,
    warp_crop,
)
from engines.decor.appearance import Appearance, compute_residual, fit_appearance, merge_predictions
from engines.decor.network import CELL_PX, TILE_PX
from engines.imaging import ops
from engines.runtime.device_array import Array, all_to_host, to_host
from engines.runtime.kernel import kernel

PADDED_TILE_PX = TILE_PX + 2 * MARGIN_PX
MIN_SIMILARITY = 0.7
MIN_RELIABLE_SIMILARITY = 0.8
MIN_DETAIL_ENERGY = 0.65
HINT_SIMILARITY_TOLERANCE = 0.05
# Correlation peaks of at least this fraction of the highest are candidate positions.
MIN_PEAK_FRACTION = 0.85
MAX_CANDIDATES = 5
SUPPRESSION_RADIUS = 3
# In a partly covered tile, alignment ignores the cells near a hole, and needs MIN_COVERED_CELLS others.
MASK_EROSION_CELLS = (5, 5)
MIN_COVERED_CELLS = 600
MIN_CELL_COVERAGE = 0.75
MIN_STRIP_CELLS = 9
MAX_TILE_SHAPES = 8


@dataclass(frozen=True)
class PatternMatch:
    """A tile's position in the artwork. `corner` is (row, column) in artwork pixels.

    `covered_cells` is a boolean for each of the tile's cells, or None if the repeat covers them all.
    """

    corner: np.ndarray
    similarity: float
    appearance: Appearance
    covered_cells: np.ndarray | None

    @property
    def coverage(self) -> float:
        return 1.0 if self.covered_cells is None else float(self.covered_cells.mean())

    def covers_cells(self, region: tuple[slice, ...]) -> bool:
        return self.covered_cells is None or bool(self.covered_cells[region].all())

    @property
    def colour_delta_e(self) -> float:
        """The ΔE between the mean colours of the artwork and of its predicted scan."""
        levels = to_host(self.appearance.mean_colours).clip(0, 255).round().astype(np.uint8)
        return float(compute_delta_e(*map(convert_to_light, levels[:, None, None])).item())

    def compute_residual(self, tile: Array) -> Array:
        """The weighted difference of `tile` from its prediction, as uint8 RGB centred on mid-grey."""
        return compute_residual(tile, self.appearance.expected, self.appearance.edge_weights)


class _Pyramid(NamedTuple):
    levels: list[TileLevel]
    inverse_hessians: list[np.ndarray]
    mask: np.ndarray | None


class _Alignment(NamedTuple):
    corner: np.ndarray
    crop: Array
    # The cells of the repeat's coverage under `crop`, and the fraction of the tile that they cover.
    covered_crop: np.ndarray | None
    coverage: float
    similarity: float
    flow: np.ndarray


@kernel
def measure_detail_energy(tile: Array) -> Array:
    return (extract_detail(ops.convert_to_luma(tile), SEARCH_FACTOR, relative_floor=0) ** 2).mean()


def has_detail(tile: Array) -> bool:
    """Whether `tile` (uint8 RGB) has enough texture to be matched, if it is in the artwork."""
    return bool(to_host(measure_detail_energy(tile)) > MIN_DETAIL_ENERGY)


class PatternMatcher:
    """`pixels` is one repeat: (height, width, 3) uint8 RGB, in the scanner's colours and resolution.

    It stays on the host, and each crop of it goes through `upload`, which is the runtime's. With `coverage`,
    as in `DecorModel`, it does not wrap around, and a tile may match in part.
    """

    def __init__(
        self,
        pixels: np.ndarray,
        coverage: np.ndarray | None = None,
        upload: Callable[[np.ndarray], Array] = np.asarray,
        full_border: bool = True,
    ) -> None:
        self._upload = upload
        self._full_border = full_border
        self._coverage = None
        if coverage is None:
            # The search is circular, like the print, so the image must hold a whole tile with its margins.
            repeats = -(-PADDED_TILE_PX // np.array(pixels.shape[:2]))
            self.pixels = pixels if repeats.max() == 1 else np.tile(pixels, (*repeats, 1))
        else:
            # An uncovered gap keeps the circular search from joining opposite edges.
            row_count, column_count = (
                fft.next_fast_len(side + PADDED_TILE_PX // CELL_PX, real=True) for side in coverage.shape
            )
            self.pixels = ops.extend_edges(pixels, (column_count * CELL_PX, row_count * CELL_PX))
            self._coverage = np.zeros((row_count, column_count), np.uint8)
            self._coverage[: len(coverage), : coverage.shape[1]] = coverage
        self._get_search_weights = lru_cache(MAX_TILE_SHAPES)(self._compute_search_weights)

    def match_tile(
        self, tile: Array, hint_corner: np.ndarray | None = None, hint_similarity: float = 1.0
    ) -> PatternMatch | None:
        """Match `tile` (uint8 RGB). Returns None if no position reaches MIN_SIMILARITY.

        The hints come from a neighbouring tile. The global search is skipped if `hint_corner` is wholly
        covered, with a similarity of at least `hint_similarity - HINT_SIMILARITY_TOLERANCE`.
        """
        pyramid = _prepare_pyramid(build_tile_pyramid(tile))
        candidates = [] if hint_corner is None else self._align_candidates(tile, pyramid, [hint_corner])
        if (
            not candidates
            or candidates[0].coverage < 1
            or candidates[0].similarity < hint_similarity - HINT_SIMILARITY_TOLERANCE
        ):
            corners = list(self._search_corners(to_host(pyramid.levels[0].detail)))
            candidates += self._align_candidates(tile, pyramid, corners)
        match = self._fit_best_candidate(tile, candidates)
        return match and self._match_uncovered_cells(tile, pyramid, match)

    def _match_uncovered_cells(self, tile: Array, pyramid: _Pyramid, match: PatternMatch) -> PatternMatch:
        """Extend `match` with a second position: a tile may span parts of the repeat that no scan joined."""
        if match.covered_cells is None or (~match.covered_cells).sum() < MIN_COVERED_CELLS:
            return match
        detail = to_host(pyramid.levels[0].detail)
        is_uncovered = ~match.covered_cells
        corner = next(self._search_corners(detail * is_uncovered[: len(detail), : detail.shape[1]]))
        second = self._fit_best_candidate(tile, self._align_candidates(tile, pyramid, [corner], is_uncovered))
        if second is None or second.covered_cells is None:
            return match
        expected, edge_weights = merge_predictions(
            [match.appearance.expected, match.appearance.edge_weights],
            [second.appearance.expected, second.appearance.edge_weights],
            match.covered_cells,
        )
        return replace(
            match,
            appearance=match.appearance._replace(expected=expected, edge_weights=edge_weights),
            covered_cells=match.covered_cells | second.covered_cells,
        )

    def match_tile_at(self, tile: Array, corner: np.ndarray) -> PatternMatch | None:
        """`match_tile`, for a position that is known to within a few pixels."""
        return self._fit_best_candidate(
            tile, self._align_candidates(tile, _prepare_pyramid(build_tile_pyramid(tile)), [corner])
        )

    def _align_candidates(
        self, tile: Array, pyramid: _Pyramid, corners: list[np.ndarray], cell_mask: np.ndarray | None = None
    ) -> list[_Alignment]:
        """Align `tile`, or its cells in `cell_mask`, at each of `corners` that covers enough of it.

        `pyramid` is the tile's, unmasked.
        """
        fields = []
        outputs: list[Array] = []
        for corner in corners:
            coverage, cells, masked_pyramid = 1.0, None, pyramid
            if self._coverage is not None:
                corner = np.round(corner / CELL_PX).astype(int) * CELL_PX
                cells = _crop_with_margin(self._coverage, corner, tile.shape, CELL_PX)
                if cell_mask is not None:
                    cells = cells * np.pad(cell_mask, MARGIN_PX // CELL_PX, "edge")
                interior = (slice(MARGIN_PX // CELL_PX, -MARGIN_PX // CELL_PX),) * 2
                coverage = float(cells[interior].mean())
                if coverage < 1:
                    mask = ops.erode(cells, MASK_EROSION_CELLS)[interior].astype(np.float32)
                    if mask.sum() < MIN_COVERED_CELLS:
                        continue
                    masked_pyramid = _prepare_pyramid(mask_pyramid(pyramid.levels, mask), mask)
            crop = self._upload(_crop_with_margin(self.pixels, corner, tile.shape, 1))
            fields.append((corner, crop, cells, coverage))
            outputs += align_crop(crop, *masked_pyramid)
        results = all_to_host(*outputs)
        return [
            _Alignment(*known, float(similarity), flow)
            for known, similarity, flow in zip(fields, results[::2], results[1::2], strict=True)
        ]

    def _fit_best_candidate(self, tile: Array, candidates: list[_Alignment]) -> PatternMatch | None:
        # A part of a tile matches by chance more easily than the whole.
        matches = [
            candidate
            for candidate in candidates
            if candidate.similarity
            >= (MIN_SIMILARITY if candidate.coverage > 0.5 else MIN_RELIABLE_SIMILARITY)
        ]
        if not matches:
            return None
        best = max(matches, key=lambda match: match.similarity * np.sqrt(match.coverage))
        covered_cells = None
        if best.covered_crop is not None:
            shape = tuple(-(-side // CELL_PX) for side in tile.shape[:2])
            warped = warp_crop(best.covered_crop.astype(np.float32), best.flow, shape, CELL_PX)
            mask = _remove_slivers(warped >= MIN_CELL_COVERAGE)
            if mask.sum() < MIN_COVERED_CELLS:
                return None
            covered_cells = None if mask.all() else mask
        translation = best.flow[::-1, 0, 0].round().astype(int)
        appearance = fit_appearance(best.crop, best.flow, tile, covered_cells, self._full_border)
        return PatternMatch(best.corner + translation, best.similarity, appearance, covered_cells)

    @cached_property
    def _spectrum(self) -> np.ndarray:
        detail = extract_detail(ops.convert_to_luma(self.pixels), SEARCH_FACTOR)
        return fft.rfft2(detail if self._coverage is None else detail * self._coverage)

    def _compute_search_weights(self, tile_shape: tuple[int, int]) -> np.ndarray:
        """By corner, 1 / √(covered cells under the tile), which equalises the correlation's noise."""
        padded = np.pad(self._coverage, [(0, side) for side in tile_shape], "wrap")  # type: ignore[call-overload]
        counts = cv2.boxFilter(padded, cv2.CV_32F, tile_shape[::-1], anchor=(0, 0), normalize=False)
        return np.maximum(counts[: -tile_shape[0], : -tile_shape[1]], MIN_COVERED_CELLS) ** -0.5

    def _search_corners(self, detail: np.ndarray) -> Iterator[np.ndarray]:
        """The peaks of the circular cross-correlation, highest first, as (row, column) in artwork pixels."""
        shape = tuple(side // SEARCH_FACTOR for side in self.pixels.shape[:2])
        # The rows are transformed before the zero rows are appended, and the large arrays in place.
        spectrum = fft.fft(fft.rfft(detail, shape[1]), shape[0], axis=0)
        np.conjugate(spectrum, out=spectrum)
        spectrum *= self._spectrum
        correlation = fft.irfft(fft.ifft(spectrum, axis=0, overwrite_x=True), shape[1])
        if self._coverage is not None:
            correlation *= self._get_search_weights(detail.shape)
        highest_peak = correlation.max()
        offsets = np.arange(-SUPPRESSION_RADIUS, SUPPRESSION_RADIUS + 1)
        for _ in range(MAX_CANDIDATES):
            y, x = np.unravel_index(correlation.argmax(), shape)
            if correlation[y, x] < min(MIN_PEAK_FRACTION * highest_peak, highest_peak):
                return
            yield np.array([y, x]) * SEARCH_FACTOR
            correlation[np.ix_((y + offsets) % shape[0], (x + offsets) % shape[1])] = -np.inf


def _remove_slivers(mask: np.ndarray) -> np.ndarray:
    """Nothing constrains the flow in a narrow strip of covered cells, so its residual is unreliable."""
    window = np.ones((MIN_STRIP_CELLS,) * 2, np.uint8)
    options = {"borderType": cv2.BORDER_CONSTANT, "borderValue": 0}
    return cv2.morphologyEx(mask.astype(np.uint8), cv2.MORPH_OPEN, window, **options).astype(bool)


def _prepare_pyramid(levels: list[TileLevel], mask: np.ndarray | None = None) -> _Pyramid:
    gradient_products = all_to_host(*(level.gradient_products for level in levels))
    return _Pyramid(levels, list(map(invert_normal_matrix, gradient_products)), mask)


def _crop_with_margin(
    image: np.ndarray, corner: np.ndarray, shape: tuple[int, ...], factor: int
) -> np.ndarray:
    """The region of `shape` at `corner`, plus MARGIN_PX on each side, wrapped at the edges of `image`.

    `image` and the result are downsampled by `factor`.
    """
    periods = image.shape[:2]
    starts = (corner - MARGIN_PX) // factor % periods
    lengths = -(-np.add(shape[:2], 2 * MARGIN_PX) // factor)
    row_slices, column_slices = (
        (slice(start, start + length), slice(max(0, start + length - period)))
        for start, length, period in zip(starts, lengths, periods, strict=True)
    )
    return np.vstack([np.hstack([image[rows, columns] for columns in column_slices]) for rows in row_slices])
