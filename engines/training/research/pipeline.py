"""Training the paper's other networks on simulated sheets, each into a directory with its own manifest."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from engines.baselines.classical.candidates import DEFECT_KIND
from engines.detection.detector import OUTPUT_NAMES
from engines.evaluation.assets import AssetSet
from engines.runtime.manifest import SHIPPED_MODELS, Manifest, compute_file_sha256
from engines.training.datasets.simulated import DetectorSample, generate_detector_sample
from engines.training.export import ImagePair, export_network
from engines.training.fine_tuning import load_matching_weights
from engines.training.loop import TrainingTask, train_network
from engines.training.networks.cdssd import CDSSD, DetectorSize
from engines.training.pipeline import create_threshold_plan, initialise_run_directory, set_threshold
from engines.training.research.classifier import ClassifierSample, ClassifierTask, generate_classifier_sample
from engines.training.research.variants import THIN
from engines.training.sample_cache import load_or_generate_samples
from engines.training.tasks.detector import DetectorTask
from simulator.defects import KINDS

INT8_CALIBRATION_PAIR_COUNT = 16
INT8_CALIBRATION_PATCH_COUNT = 320
# The classifier needs fewer sheets, since each gives several candidates.
CLASSIFIER_SHEET_DIVISOR = 3


def convert_to_pseudo_colour(weights_file: Path) -> nn.Module:
    """Reuse a CD-SSD's deeper layers, under a first layer that imitates its three branches in grey."""
    network = CDSSD(THIN["pseudo_colour"], len(KINDS))
    load_matching_weights(network, weights_file)
    trained = torch.load(weights_file)
    branch = trained["blocks.0.0.weight"].sum(1)
    difference = trained["difference.0.weight"].sum(1)
    zeros = torch.zeros_like(branch)
    page_weights = torch.cat([branch, zeros, -difference])
    scan_weights = torch.cat([zeros, branch, difference])
    first_block = {"0.weight": torch.stack([page_weights / 2, scan_weights, page_weights / 2], 1)}
    for name in ("1.weight", "1.bias"):
        first_block[name] = torch.cat(
            [trained[f"{layer}.{name}"] for layer in ("blocks.0", "blocks.0", "difference")]
        )
    network.blocks[0].load_state_dict(first_block, strict=False)
    return network


@dataclass
class BaselineTrainer:
    """Trains every detector on the same sheets, for the same number of steps."""

    assets: AssetSet
    sheet_count: int
    step_count: int
    seed: int
    run_directory: Path
    worker_count: int

    def __post_init__(self) -> None:
        initialise_run_directory(self.run_directory, self.seed, self.assets)

    @cached_property
    def samples(self) -> list[DetectorSample]:
        generate = partial(generate_detector_sample, self.assets, SHIPPED_MODELS, self.seed)
        cached = load_or_generate_samples(
            generate, self.run_directory / "detector", self.sheet_count, self.worker_count
        )
        return [DetectorSample(*arrays) for arrays in cached]

    def train_and_export(
        self,
        name: str,
        task: TrainingTask,
        outputs: Sequence[str],
        calibration_pairs: Sequence[ImagePair],
        directory: Path,
        provenance: dict[str, Any],
    ) -> Manifest:
        # The name has the budget in it, or a short run would resume from a longer run's checkpoint.
        checkpoint = self.run_directory / f"{name}-{self.sheet_count}-{self.step_count}.pt"
        network = train_network(task, checkpoint, self.step_count, self.seed)
        directory.mkdir(parents=True, exist_ok=True)
        budget = {"steps": self.step_count, "seed": self.seed, "photographs": len(self.assets.photos)}
        stem = directory / "detector"
        graph = export_network(network, outputs, calibration_pairs, stem, provenance | budget)
        manifest = Manifest(graphs={"detector": graph}, kinds=KINDS if "kinds" in outputs else (DEFECT_KIND,))
        manifest.save(directory)
        return manifest

    def train_detector(self, name: str, initial: DetectorSize | nn.Module, directory: Path) -> Manifest:
        """`initial` is an architecture to train from scratch, or a network to fine-tune."""
        torch.manual_seed(self.seed)
        network = CDSSD(initial, len(KINDS)) if isinstance(initial, DetectorSize) else initial
        pairs = [(sample.page, sample.scan) for sample in self.samples[:INT8_CALIBRATION_PAIR_COUNT]]
        task = DetectorTask(self.samples, network)
        provenance = {"sheets": self.sheet_count, "from_scratch": isinstance(initial, DetectorSize)}
        return self.train_and_export(name, task, OUTPUT_NAMES, pairs, directory, provenance)

    def train_pseudo_colour(self, directory: Path, threshold_sheet_count: int) -> Manifest:
        """Start from the CD-SSD in `directory.parent`, which saves most of the training."""
        weights_file = directory.parent / "detector.pt"
        name = f"pseudo_colour-{compute_file_sha256(weights_file)[:8]}"
        manifest = self.train_detector(name, convert_to_pseudo_colour(weights_file), directory)
        if threshold_sheet_count:
            plan = create_threshold_plan(
                self.assets, threshold_sheet_count, self.seed, directory.parent, "pseudo-colour"
            )
            set_threshold(manifest, plan, self.worker_count)
            manifest.save(directory)
        return manifest

    def train_classifier(self, directory: Path) -> Manifest:
        sheet_count = math.ceil(self.sheet_count / CLASSIFIER_SHEET_DIVISOR)
        generate = partial(generate_classifier_sample, self.assets, self.seed)
        cached = load_or_generate_samples(
            generate, self.run_directory / "legacy", sheet_count, self.worker_count
        )
        samples = [ClassifierSample(*arrays) for arrays in cached]
        torch.manual_seed(self.seed)
        pairs = [(page, scan) for sample in samples for page, scan in sample.pairs]
        pairs = pairs[:INT8_CALIBRATION_PATCH_COUNT]
        task = ClassifierTask(samples)
        provenance = {"sheets": sheet_count}
        return self.train_and_export("classifier", task, ["defects"], pairs, directory, provenance)
