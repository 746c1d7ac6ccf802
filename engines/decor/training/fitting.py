"""Fits one network: its matched filters, its regression heads, and a threshold for each output channel."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, cycle, islice
from pathlib import Path

import numpy as np
from scipy import ndimage

from engines.decor.network import CELL_PX, COLOUR_CHANNEL, Network, load_graph, run_graph
from engines.decor.pattern_matching import PatternMatch
from engines.decor.training.augmentation import DENSITY_DRIFT, apply_colour_drift
from engines.decor.training.backbone import write_backbone
from engines.decor.training.colour_bank import COLOUR_THRESHOLD_MARGIN, write_colour_distance
from engines.decor.training.graph_builder import GraphWriter
from engines.decor.training.heads import DEFECT_GROUPS, FOLD_COUNT, CellSamples, RegressionHead, write_heads
from engines.decor.training.matched_filters import FILTER_SPECS, write_long_streak, write_matched_filters
from engines.decor.training.memory_bank import BANK_COUNT, build_memory_bank, write_darkness
from engines.decor.training.pretrained import PretrainedBackbone
from engines.decor.training.synthetic_defects import (
    DEFECT_KINDS,
    IGNORE_LABEL,
    SyntheticSample,
    synthesise_defects,
)
from engines.decor.training.threshold import TAIL_FRACTION, compute_block_peaks, estimate_threshold
from engines.runtime import open_runtime
from engines.runtime.base import Graph
from engines.runtime.quantisation import quantise_model
from simulator.random_fields import Rng

# Pixels sampled for synthetic defects, for each mining round and the matched filters, and to measure recall.
PAINTED_PX = 10_000_000
MINED_PX = 5_000_000
VALIDATION_PX = 1_500_000
MINING_ROUNDS = 2
# The fractions of an image's good cells that are trained on: a random sample, and the highest-scoring.
RANDOM_NEGATIVE_FRACTION = 0.03
HARD_NEGATIVE_FRACTION = 0.02
MAX_BASELINE_TO_THRESHOLD = 0.8
QUANTISATION_IMAGE_COUNT = 12


@dataclass(frozen=True)
class TrainingTile:
    """A good tile, uint8 RGB. `source` is empty if synthetic. With a `match`, the input is the residual."""

    pixels: np.ndarray
    source: str
    fold: int
    match: PatternMatch | None
    # (top, left) in its scan.
    corner: tuple[int, int]

    def prepare_input(self, pixels: np.ndarray) -> np.ndarray:
        """The network's input for `pixels`, which is this tile with or without synthetic defects."""
        return self.match.compute_residual(pixels) if self.match else pixels

    @property
    def scored_cells(self) -> np.ndarray:
        """The cells that the network scores: all, except where the repeat of a `match` is not known."""
        if self.match and self.match.covered_cells is not None:
            return self.match.covered_cells
        return np.ones(np.array(self.pixels.shape[:2]) // CELL_PX, bool)


@dataclass(frozen=True)
class FittedNetwork:
    """`recall_by_kind` is for synthetic defects on held-out tiles.

    `suspect_cells` has a mask of the cells above a threshold, by the index of each good tile that has one.
    """

    network: Network
    recall_by_kind: dict[str, float]
    suspect_cells: dict[int, np.ndarray]

    @property
    def mean_recall(self) -> float:
        return sum(self.recall_by_kind.values()) / max(1, len(self.recall_by_kind))


def fit_network(
    rng: Rng,
    tiles: Sequence[TrainingTile],
    false_alarm_rate: float,
    use_heads: bool,
    pretrained: PretrainedBackbone | None,
) -> FittedNetwork:
    """`false_alarm_rate` is the probability of a false alarm per pixel of good material."""
    calibration_indices = _select_calibration_indices(tiles)
    calibration_tiles = [tiles[index] for index in calibration_indices]
    writer = GraphWriter("constant" if tiles[0].match else "edge")
    good_images = [
        tile.prepare_input(tile.pixels) for tile in _sample_tiles(rng, calibration_tiles, MINED_PX)
    ]
    filter_outputs, nozzle_response = write_matched_filters(rng, writer, good_images)
    source_tiles = _sample_tiles(rng, tiles, PAINTED_PX) if use_heads else []
    samples = [synthesise_defects(rng, tile.pixels) for tile in source_tiles]
    samples = [
        sample._replace(pixels=apply_colour_drift(rng, sample.pixels, DENSITY_DRIFT)) for sample in samples
    ]
    backbone_outputs = write_backbone(rng, writer, samples, pretrained) if use_heads else []
    streak_outputs = [write_long_streak(writer, nozzle_response)] if use_heads else []
    features = writer.add_node("Concat", *filter_outputs, *backbone_outputs, *streak_outputs, axis=1)
    graph = load_graph(open_runtime("onnxruntime"), writer.serialise_model(cells=features))
    head_groups = _train_heads(rng, graph, tiles, source_tiles, samples) if use_heads else []
    bank_graphs = [_load_bank_graph(rng, tiles, fold) for fold in range(FOLD_COUNT if use_heads else 0)]

    def score_held_out(tile: TrainingTile, pixels: np.ndarray) -> np.ndarray:
        """(channel_count, rows, columns): the network's outputs, from the parts that held out `tile.fold`."""
        feature_map = run_graph(graph, tile.prepare_input(pixels))
        channels = list(feature_map[: len(FILTER_SPECS)])
        if use_heads:
            channels += [group[tile.fold].predict_contrast(feature_map) for group in head_groups]
            channels += [*run_graph(bank_graphs[tile.fold], pixels), feature_map[-1]]
        return np.stack(channels)

    peaks_by_tile = [
        compute_block_peaks(score_held_out(tile, tile.pixels), tile.scored_cells)
        for tile in calibration_tiles
    ]
    all_peaks = np.hstack(peaks_by_tile)
    channel_rate = false_alarm_rate / len(all_peaks)
    thresholds = np.array([estimate_threshold(peaks, channel_rate) for peaks in all_peaks], np.float32)
    if use_heads:
        thresholds[COLOUR_CHANNEL] *= COLOUR_THRESHOLD_MARGIN

    def detect_cells(tile: TrainingTile, pixels: np.ndarray) -> np.ndarray:
        return (score_held_out(tile, pixels) > thresholds[:, None, None]).max(0)

    suspect_cells = {
        index: detect_cells(tiles[index], tiles[index].pixels)
        for index, peaks in zip(calibration_indices, peaks_by_tile, strict=True)
        if (peaks > thresholds[:, None]).any()
    }
    recall_by_kind = _measure_recall(rng, calibration_tiles, detect_cells)
    outputs = list(filter_outputs)
    quantisation_images = [sample.pixels for sample in samples[:QUANTISATION_IMAGE_COUNT]]
    if use_heads:
        feature_maps = (run_graph(graph, image) for image in quantisation_images)
        feature_samples = np.hstack([maps.reshape(len(maps), -1) for maps in feature_maps]).T
        outputs.append(write_heads(writer, features, head_groups, feature_samples))
        outputs += [_write_banks(rng, writer, tiles), *streak_outputs]
    # Each channel is scaled to 0 where its tail starts and 1 at its threshold, so that they are comparable.
    tail_starts = np.quantile(all_peaks, 1 - TAIL_FRACTION, axis=1)
    baselines = np.minimum(tail_starts, MAX_BASELINE_TO_THRESHOLD * thresholds).astype(np.float32)
    excess = writer.add_node("Sub", writer.add_node("Concat", *outputs, axis=1), baselines[:, None, None])
    float_onnx = writer.serialise_model(
        cells=writer.add_node("Div", excess, (thresholds - baselines)[:, None, None])
    )
    # Input convolutions cancel the decor's colour, which rounded weights would not, so they stay in float.
    # A network without heads has no other weights.
    int8_onnx = float_onnx
    if use_heads:
        int8_onnx = _quantise_network(float_onnx, writer.input_conv_names, quantisation_images)
    return FittedNetwork({"float": float_onnx, "int8": int8_onnx}, recall_by_kind, suspect_cells)


def _sample_tiles(rng: Rng, tiles: Sequence[TrainingTile], total_px: int) -> list[TrainingTile]:
    """About `total_px` pixels of `tiles`, cycling through one random permutation."""
    count = int(total_px / np.mean([tile.pixels.size / 3 for tile in tiles]))
    return [tiles[index] for index in islice(cycle(rng.permutation(len(tiles)).tolist()), count)]


def _select_calibration_indices(tiles: Sequence[TrainingTile]) -> Sequence[int]:
    """The tiles that set the thresholds: the scanned ones, or all if under a third are scanned."""
    scanned = [index for index, tile in enumerate(tiles) if tile.source]
    return scanned if len(scanned) >= len(tiles) / 3 else range(len(tiles))


def _write_banks(rng: Rng, writer: GraphWriter, tiles: Sequence[TrainingTile]) -> str:
    """Add two channels: the darkness and the colour distance from the nearest neighbours in `tiles`."""
    images = [tile.pixels for tile in _sample_tiles(rng, tiles, MINED_PX)]
    darkness = writer.add_node(
        "Min", *(write_darkness(writer, build_memory_bank(rng, images)) for _ in range(BANK_COUNT))
    )
    return writer.add_node("Concat", darkness, write_colour_distance(rng, writer, images), axis=1)


def _load_bank_graph(rng: Rng, tiles: Sequence[TrainingTile], held_out_fold: int) -> Graph:
    writer = GraphWriter()
    output = _write_banks(rng, writer, [tile for tile in tiles if tile.fold != held_out_fold])
    return load_graph(open_runtime("onnxruntime"), writer.serialise_model(cells=output))


def _train_heads(
    rng: Rng,
    graph: Graph,
    tiles: Sequence[TrainingTile],
    source_tiles: list[TrainingTile],
    samples: list[SyntheticSample],
) -> list[list[RegressionHead]]:
    """Returns heads by defect group, then by held-out fold. `samples[i]` was made from `source_tiles[i]`."""
    dataset = []
    for tile, (image, labels, contrasts) in zip(source_tiles, samples, strict=True):
        mask = (labels != IGNORE_LABEL) & (
            (labels > 0) | (rng.random(labels.shape) < RANDOM_NEGATIVE_FRACTION)
        )
        dataset.append(
            CellSamples(run_graph(graph, image)[:, mask].T, labels[mask], contrasts[mask], tile.fold)
        )
    head_groups = [
        [RegressionHead(rng, kinds, fold, dataset) for fold in range(FOLD_COUNT)] for kinds in DEFECT_GROUPS
    ]
    for remaining_rounds in range(MINING_ROUNDS, -1, -1):
        for head in chain(*head_groups):
            head.fit()
        for tile in _sample_tiles(rng, tiles, MINED_PX) if remaining_rounds else ():
            feature_map = run_graph(graph, apply_colour_drift(rng, tile.pixels, DENSITY_DRIFT))
            for head in (
                group[fold] for group in head_groups for fold in range(FOLD_COUNT) if fold != tile.fold
            ):
                head.mine_hard_negatives(feature_map, HARD_NEGATIVE_FRACTION)
    return head_groups


def _measure_recall(
    rng: Rng, tiles: Sequence[TrainingTile], detect_cells: Callable[[TrainingTile, np.ndarray], np.ndarray]
) -> dict[str, float]:
    """By kind, the fraction of new synthetic defects in which `detect_cells` flags a labelled cell."""
    hits_by_kind: dict[str, list[bool]] = {kind: [] for kind in DEFECT_KINDS}
    for tile in _sample_tiles(rng, tiles, VALIDATION_PX):
        pixels, labels, _ = synthesise_defects(rng, tile.pixels)
        detected = detect_cells(tile, pixels)
        components, _ = ndimage.label(labels)
        is_labelled = (labels % IGNORE_LABEL > 0) & tile.scored_cells
        defects = np.unique(np.column_stack([components[is_labelled], labels[is_labelled]]), axis=0)
        for component, label in defects:
            hits_by_kind[DEFECT_KINDS[label - 1]].append(
                detected[is_labelled & (components == component)].any()
            )
    return {kind: round(float(np.mean(hits)), 3) for kind, hits in hits_by_kind.items() if hits}


def _quantise_network(onnx: bytes, float_node_names: Sequence[str], images: Sequence[np.ndarray]) -> bytes:
    with tempfile.TemporaryDirectory() as directory:
        float_path = Path(directory, "float.onnx")
        int8_path = Path(directory, "int8.onnx")
        float_path.write_bytes(onnx)
        quantise_model(float_path, int8_path, ({"pixels": image[None]} for image in images), float_node_names)
        return int8_path.read_bytes()
