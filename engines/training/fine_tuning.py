"""Fine-tuning on a plant's labelled sheets. Only the detector is trained; the flow network is copied."""

import hashlib
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

from calibration.errors import InputError
from engines.detection.box_regression import OUTPUT_NAMES
from engines.imaging.tiling import TILE_ALIGNMENT_PX
from engines.runtime.manifest import Manifest, load_manifest
from engines.training.datasets.labelled import CachedSheet
from engines.training.export import export_network
from engines.training.loop import train_network
from engines.training.tasks.labelled_detector import FineTuningTask

INT8_CALIBRATION_PAIR_COUNT = 32
INT8_CALIBRATION_CROP_PX = 640


@dataclass(frozen=True)
class FineTuningConfig:
    """The field names are stored in manifest.json."""

    detector_steps: int
    seed: int
    quarter_turns: bool
    from_scratch: bool


def load_matching_weights(network: nn.Module, file: Path, excluded_prefixes: tuple[str, ...] = ()) -> None:
    """Load each tensor in `file` that has the same name and shape in `network`, unless it is excluded."""
    current = network.state_dict()
    matching = {
        name: weights
        for name, weights in torch.load(file).items()
        if name in current and current[name].shape == weights.shape and not name.startswith(excluded_prefixes)
    }
    network.load_state_dict(matching, strict=False)


def extract_calibration_pair(sheet: CachedSheet) -> tuple[np.ndarray, np.ndarray]:
    """Crop page and scan around the first defect, since the INT8 ranges must cover defects' activations."""
    pair = sheet.load_pixels()
    size = np.array(pair.shape[2:0:-1])
    width, height = np.minimum(size, INT8_CALIBRATION_CROP_PX) // TILE_ALIGNMENT_PX * TILE_ALIGNMENT_PX
    origin = sheet.boxes[0, :2].astype(int) - INT8_CALIBRATION_CROP_PX // 2
    left, top = origin.clip(0, size - (width, height))
    page, scan = np.repeat(pair[:, top : top + height, left : left + width], 3 // pair.shape[3], 3)
    return page, scan


def fine_tune_detector(
    sheets: Sequence[CachedSheet],
    config: FineTuningConfig,
    initial_models: Path,
    run_directory: Path,
    output_directory: Path,
) -> Manifest:
    """`initial_models` supplies the flow network, and the detector's weights unless `from_scratch`."""
    kinds = tuple(sorted({str(kind) for sheet in sheets for kind in sheet.kinds}))
    if not kinds:
        raise InputError(f"none of the {len(sheets)} training sheets has a box. Label more faulty sheets.")
    initial_manifest = load_manifest(initial_models)
    torch.manual_seed(config.seed)
    deeper = config.from_scratch or initial_manifest.graphs["detector"].made.get("deeper", False)
    task = FineTuningTask(sheets, kinds, config.quarter_turns, deeper)
    if not config.from_scratch:
        excluded_prefixes = () if kinds == initial_manifest.kinds else ("map.kind",)
        load_matching_weights(task.network, initial_models / "detector.pt", excluded_prefixes)
    # The checkpoint's name is a digest of the inputs, so that other sheets or settings don't resume from it.
    inputs = ([sheet.file.name for sheet in sheets], config.seed, config.quarter_turns)
    initialisation = config.from_scratch or initial_manifest.identity
    fingerprint = hashlib.sha256(repr((inputs, initialisation)).encode()).hexdigest()[:8]
    network = train_network(
        task, run_directory / f"detector-{fingerprint}.pt", config.detector_steps, config.seed
    )

    output_directory.mkdir(parents=True, exist_ok=True)
    graphs = {
        name: graph for name, graph in initial_manifest.graphs.items() if name not in ("detector", "referee")
    }
    for file_name in {file_name for graph in graphs.values() for file_name in graph.files.values()}:
        shutil.copyfile(initial_models / file_name, output_directory / file_name)
    provenance = {
        **asdict(config),
        "deeper": deeper,
        "labelled_sheets": len(sheets),
        "boxes": len(task.defects),
    }
    faulty_sheets = [sheet for sheet in sheets if len(sheet.boxes)]
    pairs = list(map(extract_calibration_pair, faulty_sheets[:INT8_CALIBRATION_PAIR_COUNT]))
    graphs["detector"] = export_network(
        network, OUTPUT_NAMES, pairs, output_directory / "detector", provenance
    )
    manifest = Manifest(graphs=graphs, kinds=kinds)
    manifest.save(output_directory)
    return manifest
