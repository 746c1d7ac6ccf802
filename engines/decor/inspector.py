"""Inspects one scan, or one band of a web, with a decor model."""

from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import numpy as np

from calibration.errors import InputError
from calibration.store import Calibration
from engines.decor.board_ends import fill_gaps
from engines.decor.correction import ScanCorrector
from engines.decor.descriptors import compute_descriptors, compute_novelty
from engines.decor.model_file import DecorModel
from engines.decor.network import (
    CELL_PX,
    TILE_PX,
    PaddingMode,
    check_size,
    copy_as_rgb,
    is_same_dpi,
    load_graph,
    run_graph_on_device,
)
from engines.decor.pattern_matching import PatternMatch, PatternMatcher, has_detail
from engines.decor.postprocessing import (
    OUTLINE_FRACTION,
    DecorDefect,
    convert_heat_to_score,
    convert_score_to_heat,
    find_defects,
    pool_channel_peaks,
)
from engines.decor.tile_scores import (
    ScoredTile,
    make_slices,
    read_channel_peaks,
    score_tile,
    stitch_heat_maps,
    stitch_network_inputs,
)
from engines.imaging.raster import Raster
from engines.imaging.tiling import plan_equal_tiles
from engines.results import InspectionResult, Reason
from engines.runtime.base import Runtime
from engines.runtime.device_array import Array, to_host
from engines.runtime.manifest import SHIPPED_MODELS
from engines.settings import Sensitivity

DEFAULT_SCORE_THRESHOLD = 0.5


@dataclass(frozen=True)
class DecorResult:
    inspection: InspectionResult
    tiles: list[ScoredTile]

    @property
    def heat(self) -> np.ndarray:
        """float32, with one value per 4 × 4 pixel cell. It is 1 at the trained threshold."""
        return stitch_heat_maps(self.tiles).max(0)


@dataclass
class TileStatistics:
    """Counts and maxima over a scan's tiles."""

    tile_count: int = 0
    # A partly matched tile counts by its coverage.
    matched_count: float = 0.0
    # Tiles that were not found in the artwork although they have enough detail.
    mismatch_count: int = 0
    max_novelty: float = 0.0
    max_colour_delta_e: float = 0.0


def check_decor_compatibility(
    decor: DecorModel, calibration: Calibration | None, sensitivity: Sensitivity
) -> None:
    """Raise InputError if `calibration` or `sensitivity` cannot be used with `decor`."""
    if decor.metadata.flat_field not in (None, bool(calibration and calibration.flat_field)):
        problem = (
            "with a calibration, but no flat field is given. Give the scanner's calibration"
            if decor.metadata.flat_field
            else "without a calibration, but a flat field is given. Omit the calibration"
        )
        raise InputError(f"the decor was taught {problem}, or teach the decor again.")
    if sensitivity != Sensitivity(threshold=sensitivity.threshold):
        raise InputError("of the sensitivity's keys, only `threshold` applies to a decor. Remove the others.")


class DecorInspector:
    def __init__(
        self,
        runtime: Runtime,
        decor: DecorModel,
        calibration: Calibration | None,
        threshold: float | None = None,
        models: Path = SHIPPED_MODELS,
    ) -> None:
        self.decor = decor
        self._runtime = runtime
        self.engine_identity = f"decor {decor.identity} on {runtime.name} ({runtime.precision})"
        self._heat_threshold = convert_score_to_heat(threshold or DEFAULT_SCORE_THRESHOLD)
        self._corrector = ScanCorrector(runtime, calibration, models)
        self._graphs = {
            name: load_graph(runtime, network[runtime.precision]) for name, network in decor.networks.items()
        }
        self._residual_padding_mode: PaddingMode = "constant" if decor.metadata.full_border else "edge"
        self._matcher = None
        if decor.artwork is not None:
            self._matcher = PatternMatcher(
                decor.artwork, decor.coverage, runtime.upload, decor.metadata.full_border
            )

    def inspect_scan(self, raw_scan: Raster, context_lines: int = 0) -> DecorResult:
        """Boxes are in pixels of `raw_scan`. Defects in its first `context_lines` rows are not reported."""
        scan = self._corrector.correct_scan(raw_scan)
        self._validate_scan(scan)
        tiles, statistics = self._score_tiles(scan.pixels, context_lines)
        channel_peaks = read_channel_peaks(tiles)
        metadata = self.decor.metadata
        defects: tuple[DecorDefect, ...] = ()
        if channel_peaks.max() > self._heat_threshold:
            detections = find_defects(
                stitch_heat_maps(tiles),
                stitch_network_inputs(tiles, OUTLINE_FRACTION * self._heat_threshold),
                self._heat_threshold,
                scan.dpi or metadata.dpi,
            )
            defects = tuple(map(self._corrector.map_to_raw_scan, detections))
        if statistics.max_novelty > metadata.strangeness_limit:
            verdict = InspectionResult(
                Reason.WRONG_PAGE, detail="Its colours and grain are not this decor's."
            )
        elif metadata.all_in_artwork and statistics.mismatch_count and not statistics.matched_count:
            verdict = InspectionResult(
                Reason.WRONG_PAGE, detail="Its pattern is not in this decor's artwork."
            )
        elif statistics.max_colour_delta_e > metadata.colour_limit_delta_e and not defects:
            detail = f"It is ΔE {statistics.max_colour_delta_e:.0f} from the taught colours."
            verdict = InspectionResult(Reason.COLOUR, detail=detail)
        else:
            score = convert_heat_to_score(pool_channel_peaks(channel_peaks, self._heat_threshold))
            verdict = InspectionResult(Reason.DEFECT if defects else Reason.OK, score, defects)
        measures = {
            "in_artwork": round(statistics.matched_count / statistics.tile_count, 3),
            "strangeness": round(statistics.max_novelty / metadata.strangeness_limit, 3),
            "colour_delta_e": round(statistics.max_colour_delta_e, 3),
        }
        return DecorResult(replace(verdict, measures=measures, notices=metadata.cautions), tiles)

    def _validate_scan(self, scan: Raster) -> None:
        metadata = self.decor.metadata
        check_size(scan.pixels)
        if not is_same_dpi(scan.dpi, metadata.dpi):
            raise InputError(
                f"it is at {scan.dpi:.0f} dpi, and the decor was taught at {metadata.dpi:.0f}. "
                "Teach it from scans like this one."
            )
        if metadata.flat_field is not None and metadata.grey != (scan.pixels.shape[2] == 1):
            colour_mode = "grey" if metadata.grey else "colour"
            raise InputError(
                f"the decor was taught from {colour_mode} scans, and this is not one. Teach it again."
            )

    def _score_tiles(self, pixels: np.ndarray, context_lines: int) -> tuple[list[ScoredTile], TileStatistics]:
        gap_cells = None
        if (belt := self.decor.metadata.belt) and (filled := fill_gaps(pixels, belt)):
            pixels, gap_cells = filled
        tiles = []
        statistics = TileStatistics()
        # From scan to artwork coordinates, and the similarity, at the last tile that matched.
        artwork_offset: np.ndarray | None = None
        last_similarity = 1.0
        tile_spans = product(*(plan_equal_tiles(side, TILE_PX) for side in pixels.shape[:2]))
        for (rows, core_rows), (columns, core_columns) in tile_spans:
            tile = self._runtime.upload(copy_as_rgb(pixels[rows, columns]))
            corner = np.array([rows.start, columns.start])
            hint_corner = None if artwork_offset is None else corner + artwork_offset
            match = self._matcher.match_tile(tile, hint_corner, last_similarity) if self._matcher else None
            self._update_statistics(statistics, tile, match)
            core = np.array([[core_rows.start, core_columns.start], [core_rows.stop, core_columns.stop]])
            placement = (corner, np.minimum(core, pixels.shape[:2]), context_lines, gap_cells)
            if match:
                artwork_offset = match.corner - corner
                last_similarity = match.similarity
                residual = match.compute_residual(tile)
                cells = run_graph_on_device(self._graphs["remainder"], residual, self._residual_padding_mode)
                tiles.append(score_tile(cells, residual, *placement))
            # The halo's cells are scored with the neighbouring tile.
            if not match or not match.covers_cells(make_slices(core - corner, CELL_PX)):
                cells = run_graph_on_device(self._graphs["texture"], tile)
                tiles.append(score_tile(cells, tile, *placement, match.covered_cells if match else None))
        return tiles, statistics

    def _update_statistics(self, statistics: TileStatistics, tile: Array, match: PatternMatch | None) -> None:
        statistics.tile_count += 1
        if match:
            statistics.matched_count += match.coverage
            statistics.max_colour_delta_e = max(statistics.max_colour_delta_e, match.colour_delta_e)
            if match.coverage == 1:
                return
        else:
            statistics.mismatch_count += self.decor.metadata.all_in_artwork and has_detail(tile)
        novelty = compute_novelty(
            to_host(compute_descriptors(tile)), self.decor.descriptors, self.decor.metadata.colour_weight
        )
        statistics.max_novelty = max(statistics.max_novelty, novelty)
