"""Trains a decor model from artwork, good scans or both."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import compress, cycle, islice

import numpy as np

from calibration.store import Calibration
from engines.decor.descriptors import compute_descriptors, compute_novelty
from engines.decor.model_file import DecorMetadata, DecorModel
from engines.decor.pattern_matching import MIN_RELIABLE_SIMILARITY, PatternMatcher, has_detail
from engines.decor.training.augmentation import DENSITY_DRIFT, simulate_scan
from engines.decor.training.dataset import (
    ScanDataset,
    Tile,
    convert_to_scanner_space,
    ensure_min_tile_count,
    fill_board_ends,
    fit_artwork_to_scans,
    split_into_tiles,
)
from engines.decor.training.fitting import TrainingTile, fit_network
from engines.decor.training.heads import FOLD_COUNT
from engines.decor.training.pretrained import PretrainedBackbone
from engines.decor.training.repeat import build_repeat
from engines.imaging.raster import Raster
from simulator.random_fields import Rng

MIN_RECOMMENDED_SCANS = 6
MIN_RECOMMENDED_PX = 2_000_000
SYNTHETIC_PX = 4_000_000
NOMINAL_SCAN_PX = 512 * 512
# Wide colour tolerances, for training with neither scans nor a colour table.
UNCALIBRATED_DRIFT = 0.2
UNCALIBRATED_COLOUR_WEIGHT = 0.2
UNCALIBRATED_COLOUR_LIMIT_DELTA_E = 35.0
# A limit is LIMIT_MARGIN times the largest value in the training data, and at least its minimum.
LIMIT_MARGIN = 1.5
MIN_NOVELTY_LIMIT = 2.5
MIN_COLOUR_LIMIT_DELTA_E = 8.0
# An outlier scan's novelty exceeds both this value and this multiple of the median scan's.
MIN_OUTLIER_NOVELTY = 4.0
MIN_OUTLIER_TO_MEDIAN = 4
# If this fraction of scans match the artwork, a detailed scan that does not is also an outlier.
MIN_MATCHED_FRACTION = 0.75


@dataclass(frozen=True)
class TrainingConfig:
    """`false_reject_rate` is the fraction of good scans, of the training scans' size, that may be rejected.

    `dpi` is the scanner's resolution, for training without scans.
    """

    false_reject_rate: float = 0.001
    pretrained: PretrainedBackbone | None = None
    dpi: float | None = None
    use_heads: bool = True


@dataclass(frozen=True)
class TrainingResult:
    """`recall_by_kind` is for synthetic defects, and both it and `repeat_coverage` are of held-out material.

    `repeat_coverage` is the fraction that a repeat built from the scans predicts, or None without one.
    """

    decor: DecorModel
    recall_by_kind: dict[str, float]
    repeat_coverage: float | None
    warnings: list[str]


def train_decor(
    artwork: Raster | None,
    scans: Iterable[tuple[str, Raster]],
    calibration: Calibration | None,
    config: TrainingConfig,
) -> TrainingResult:
    """`scans` yields (name, corrected scan). Training is deterministic."""
    rng = np.random.default_rng(0)
    warnings = []
    dataset = ScanDataset.sample_tiles(rng, scans)
    dataset.dpi = dataset.dpi or config.dpi
    tiles = ensure_min_tile_count(dataset.tiles)
    matcher = None
    colours_known = bool(dataset.scan_count)
    if artwork:
        pixels, has_colour_table = convert_to_scanner_space(artwork, dataset, calibration)
        colours_known = colours_known or has_colour_table
        matcher = fit_artwork_to_scans(pixels, tiles) if tiles else PatternMatcher(pixels)
        if matcher is None:
            warnings.append(
                "No good scan matches the artwork, so it is not used. Check its file and its dpi."
            )
    belt, end_sources = (None, []) if artwork else fill_board_ends(tiles)
    drift = DENSITY_DRIFT if colours_known else UNCALIBRATED_DRIFT
    synthetic_tiles = _synthesise_tiles(rng, matcher.pixels, drift) if matcher else []
    for tile in tiles + synthetic_tiles:
        tile.match = matcher.match_tile(tile.pixels) if matcher else None
    outliers = _find_outlier_sources(tiles)
    warnings += [f"{source} looks like another decor, and is left out." for source in outliers]
    tiles = ensure_min_tile_count([tile for tile in tiles if tile.source not in outliers])
    all_tiles = tiles + synthetic_tiles

    scan_px = dataset.total_px / dataset.scan_count if dataset.scan_count else NOMINAL_SCAN_PX
    false_alarm_rate = config.false_reject_rate / scan_px
    training_sets = _build_training_sets(all_tiles)
    networks = {}
    for name, training_tiles in training_sets.items():
        # A residual is mostly noise, in which heads detect no more than matched filters do.
        use_heads = config.use_heads and name == "texture"
        networks[name] = fit_network(rng, training_tiles, false_alarm_rate, use_heads, config.pretrained)
    primary_name = "remainder" if "remainder" in networks else "texture"
    recall_by_kind = networks[primary_name].recall_by_kind
    suspect_sources = {
        training_sets[primary_name][index].source for index in networks[primary_name].suspect_cells
    }
    repeat_pixels = matcher.pixels if matcher and "remainder" in networks else None
    repeat = (
        None
        if matcher
        else build_repeat(rng, training_sets["texture"], false_alarm_rate, networks["texture"])
    )
    if repeat:
        networks["remainder"] = repeat.network
        repeat_pixels, recall_by_kind, suspect_sources = (
            repeat.pixels,
            repeat.recall_by_kind,
            repeat.suspect_sources,
        )
        # A reflected board would not match the repeat.
        belt = None
    if belt:
        warnings.append(f"{end_sources[0]} shows a board's end, so gaps between boards are not rejected.")
    warnings += [
        f"{source} has a spot that would be rejected. If that is a defect, teach without the scan."
        for source in sorted(suspect_sources)
        if source
    ]

    colour_weight = 1.0 if colours_known else UNCALIBRATED_COLOUR_WEIGHT
    max_novelty = max(_compute_held_out_novelty(all_tiles, colour_weight))
    matches = repeat.matches if repeat else [tile.match for tile in tiles if tile.match]
    colour_shifts = [match.colour_delta_e for match in matches]
    is_complete = (
        repeat.is_complete if repeat else all(tile.match or not has_detail(tile.pixels) for tile in tiles)
    )
    colour_limit = max([MIN_COLOUR_LIMIT_DELTA_E, *np.multiply(colour_shifts, LIMIT_MARGIN)])
    metadata = DecorMetadata(
        dpi=dataset.dpi or (artwork.dpi if artwork and not dataset.scan_count else None),
        grey=dataset.is_grey,
        flat_field=bool(calibration and calibration.flat_field) if dataset.scan_count else None,
        backbone=config.pretrained.name if config.pretrained else "filters",
        strangeness_limit=max(MIN_NOVELTY_LIMIT, LIMIT_MARGIN * max_novelty),
        colour_weight=colour_weight,
        colour_limit_delta_e=colour_limit if colours_known else UNCALIBRATED_COLOUR_LIMIT_DELTA_E,
        all_in_artwork=len(colour_shifts) >= FOLD_COUNT and is_complete,
        full_border=True,
        belt=belt,
        cautions=_list_cautions(
            dataset.scan_count - len(outliers), sum(tile.pixels.size // 3 for tile in tiles)
        ),
    )
    decor = DecorModel(
        metadata,
        {name: fitted.network for name, fitted in networks.items()},
        np.concatenate([compute_descriptors(tile.pixels) for tile in all_tiles]),
        repeat_pixels,
        repeat.coverage if repeat else None,
    )
    return TrainingResult(decor, recall_by_kind, repeat.held_out_coverage if repeat else None, warnings)


def _synthesise_tiles(rng: Rng, artwork: np.ndarray, drift: float) -> list[Tile]:
    """Simulated scans of `artwork`, which cover the parts of the repeat that no good scan does."""
    crops = [crop for _, crop in split_into_tiles(artwork)]
    count = int(SYNTHETIC_PX / crops[0][..., 0].size)
    indices = islice(cycle(rng.permutation(len(crops))), count)
    return [Tile("", simulate_scan(rng, np.ascontiguousarray(crops[index]), drift)) for index in indices]


def _assign_groups(tiles: list[Tile]) -> list[int]:
    """Each tile's cross-validation group.

    A scan's tiles share ink density and illumination, so they form one group if there are FOLD_COUNT scans.
    """
    sources = dict.fromkeys(tile.source for tile in tiles if tile.source)
    source_indices = {source: index for index, source in enumerate(sources)}
    return [
        source_indices[tile.source] if tile.source and len(sources) >= FOLD_COUNT else index
        for index, tile in enumerate(tiles)
    ]


def _assign_folds(tiles: list[Tile], subtract_artwork: bool) -> list[TrainingTile]:
    return [
        TrainingTile(
            tile.pixels,
            tile.source,
            group % FOLD_COUNT,
            tile.match if subtract_artwork else None,
            tile.corner,
        )
        for tile, group in zip(tiles, _assign_groups(tiles), strict=True)
    ]


def _build_training_sets(tiles: list[Tile]) -> dict[str, list[TrainingTile]]:
    """The tiles for the `texture` network and, if enough match the artwork, for the `remainder` network."""
    # Low-detail areas cannot be matched, and must not inherit the thresholds of high-detail ones.
    unreliable = [tile for tile in tiles if not tile.match or tile.match.similarity < MIN_RELIABLE_SIMILARITY]
    covers_all_folds = len({group % FOLD_COUNT for group in _assign_groups(unreliable)}) == FOLD_COUNT
    texture_tiles = unreliable if covers_all_folds and len(unreliable) >= 2 * FOLD_COUNT else tiles
    training_sets = {"texture": _assign_folds(texture_tiles, subtract_artwork=False)}
    matched = [tile for tile in tiles if tile.match]
    if len(matched) >= FOLD_COUNT:
        training_sets["remainder"] = _assign_folds(matched, subtract_artwork=True)
    return training_sets


def _compute_held_out_novelty(tiles: list[Tile], colour_weight: float) -> list[float]:
    """Each tile's novelty against the tiles of all other groups."""
    descriptors_by_tile = [compute_descriptors(tile.pixels) for tile in tiles]
    groups = _assign_groups(tiles)
    references = np.concatenate(descriptors_by_tile)
    reference_groups = np.repeat(groups, [len(descriptors) for descriptors in descriptors_by_tile])
    return [
        compute_novelty(descriptors, references[reference_groups != group], colour_weight)
        for descriptors, group in zip(descriptors_by_tile, groups, strict=True)
    ]


def _find_outlier_sources(tiles: list[Tile]) -> list[str]:
    """The names of scans that differ from the majority and do not match the artwork."""
    tiles_by_source: dict[str, list[Tile]] = {}
    for tile in tiles:
        tiles_by_source.setdefault(tile.source, []).append(tile)
    if len(tiles_by_source) < FOLD_COUNT:
        return []
    scans = list(tiles_by_source.values())
    descriptors = [np.concatenate([compute_descriptors(tile.pixels) for tile in scan]) for scan in scans]
    novelty = np.array(
        [
            np.median([compute_novelty(query, reference, 1) for reference in descriptors])
            for query in descriptors
        ]
    )
    is_matched = np.array([any(tile.match for tile in scan) for scan in scans])
    is_outlier = novelty > max(MIN_OUTLIER_NOVELTY, MIN_OUTLIER_TO_MEDIAN * np.median(novelty))
    if is_matched.mean() >= MIN_MATCHED_FRACTION:
        is_outlier |= [all(has_detail(tile.pixels) for tile in scan) for scan in scans]
    return list(compress(tiles_by_source, is_outlier & ~is_matched))


def _list_cautions(scan_count: int, sampled_px: int) -> tuple[str, ...]:
    if scan_count >= MIN_RECOMMENDED_SCANS and sampled_px >= MIN_RECOMMENDED_PX:
        return ()
    training_data = "artwork alone"
    if scan_count:
        training_data = f"{scan_count} good scan(s) of {sampled_px / 1e6:.1f} megapixels in all"
    return (
        f"Too little good material: this decor was taught from {training_data}, which is insufficient to "
        f"promise a rate of false rejects. Teach it again from at least {MIN_RECOMMENDED_SCANS} scans "
        f"and {MIN_RECOMMENDED_PX / 1e6:g} megapixels.",
    )
