"""The training pipeline of the shipped models. A stage's samples pass through the earlier models."""

import hashlib
import logging
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from calibration.errors import InputError
from engines.detection.detector import OUTPUT_NAMES
from engines.detection.grouping import AFFINITY_MODEL_FILE
from engines.evaluation.assets import AssetSet
from engines.evaluation.simulation import EvaluationPlan, run_plan
from engines.factory import Method
from engines.runtime.manifest import GraphEntry, Manifest, load_manifest
from engines.training.datasets.simulated import DetectorSample, generate_detector_sample
from engines.training.export import export_network, export_verifier
from engines.training.loop import TrainingTask, train_network
from engines.training.sample_cache import SampleGenerator, load_or_generate_samples
from engines.training.tasks.affinity import collect_examples, train_affinity_model
from engines.training.tasks.detector import DetectorTask
from engines.training.tasks.flow import FlowSample, FlowTask, extract_warped_crop, generate_flow_sample
from engines.training.tasks.verifier import (
    VerifierSample,
    VerifierTask,
    extract_verifier_sample,
    generate_hard_sheet,
)
from simulator.defects import KINDS

INT8_CALIBRATION_PAIR_COUNT = 64
HARD_SHEET_STREAM = 5
PEAK_LEARNING_RATE = 3e-3
# False candidates are scarce, so the verifier overfits sooner than the other networks.
FINE_TUNING_LEARNING_RATES = {"flow": 1e-3, "detector": 1e-3, "referee": 5e-4}
# The affinity model shares the verifier's sheets, and has this fraction of its steps.
AFFINITY_STEP_FRACTION = 0.5
# Differs from evaluation's default seed, so that the threshold is not set on evaluation's sheets or lines.
THRESHOLD_SEED_OFFSET = 1000
THRESHOLD_SHEETS_PER_LINE = 20
MIN_THRESHOLD = 0.6
MAX_THRESHOLD = 0.99
# The aim is one false reject in 10,000 good sheets.
THRESHOLD_QUANTILE = 0.9999
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingBudget:
    """Sheet and step counts. The field names are stored in manifest.json."""

    flow_sheets: int
    flow_steps: int
    detector_sheets: int
    detector_steps: int
    referee_sheets: int
    referee_steps: int
    threshold_sheets: int
    seed: int


def initialise_run_directory(run_directory: Path, seed: int, assets: AssetSet) -> None:
    """Create the run directory, or check that its cached sheets come from the same `seed` and `assets`."""
    names = [file.name for file in (*assets.photos, *map(Path, assets.fonts))]
    fingerprint = hashlib.sha256(repr((seed, names)).encode()).hexdigest()
    fingerprint_file = run_directory / "source.txt"
    run_directory.mkdir(parents=True, exist_ok=True)
    if fingerprint_file.exists() and fingerprint_file.read_text(encoding="ascii") != fingerprint:
        raise InputError(
            f"{run_directory} was started with another seed, other photographs or other fonts. "
            "Give --run a new directory."
        )
    fingerprint_file.write_text(fingerprint, encoding="ascii")


def create_threshold_plan(
    assets: AssetSet, sheet_count: int, seed: int, models_directory: Path, method: Method = "cd-ssd"
) -> EvaluationPlan:
    line_count = math.ceil(sheet_count / THRESHOLD_SHEETS_PER_LINE)
    return EvaluationPlan(
        assets, sheet_count, 0, line_count, seed=THRESHOLD_SEED_OFFSET + seed,
        models=models_directory, runtime="onnxruntime", method=method,
    )  # fmt: skip


def set_threshold(manifest: Manifest, plan: EvaluationPlan, worker_count: int) -> None:
    """Set `manifest.threshold` to THRESHOLD_QUANTILE of the scores of the plan's good sheets."""
    # A sheet that is rejected before detection scores 1, and no threshold would pass it.
    scores = [outcome.score for outcome in run_plan(plan, worker_count) if outcome.score < 1]
    scores = scores or [MIN_THRESHOLD]
    quantile = np.quantile(scores, THRESHOLD_QUANTILE)
    manifest.threshold = round(float(np.clip(quantile, MIN_THRESHOLD, MAX_THRESHOLD)), 3)
    manifest.threshold_from = (
        f"{len(scores)} good simulated sheets from {plan.line_count} lines, seed {plan.seed}"
    )


def generate_hard_sample(
    assets: AssetSet, models_directory: Path, seed: int, sheet_index: int
) -> list[np.ndarray] | None:
    """Return the three arrays of one sheet's VerifierSample, and then its affinity examples if it has any."""
    rng = np.random.default_rng([seed, HARD_SHEET_STREAM, sheet_index])
    if not (sheet := generate_hard_sheet(assets, models_directory, rng)):
        return None
    patches = extract_verifier_sample(*sheet, rng)
    examples = collect_examples(*sheet, rng)
    return [*patches, *([np.vstack(examples)] if any(map(len, examples)) else [])]


@dataclass(frozen=True)
class TrainingStages:
    """One method for each model. A stage reads the earlier stages' models from `output_directory`."""

    config: TrainingBudget
    assets: AssetSet
    run_directory: Path
    output_directory: Path
    initial_models: Path | None
    worker_count: int

    def format_command(self) -> str:
        """Return the command that repeats this run. It names initial models by identity, and has no paths."""
        options = asdict(self.config)
        if self.assets.photos:
            options["photos"] = "PHOTOS"
        if self.initial_models:
            options["start_from"] = load_manifest(self.initial_models).identity
        return "sheetgate train" + "".join(
            f" --{name.replace('_', '-')} {value}" for name, value in options.items()
        )

    @property
    def provenance(self) -> dict[str, Any]:
        return {
            "command": self.format_command(),
            **asdict(self.config),
            "photographs": len(self.assets.photos),
            "fonts": len(self.assets.fonts),
            "from_scratch": self.initial_models is None,
            "torch": torch.__version__,
            "device": torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU",
        }

    def load_samples(
        self, name: str, generate: SampleGenerator, sheet_count: int
    ) -> Sequence[list[np.ndarray]]:
        return load_or_generate_samples(generate, self.run_directory / name, sheet_count, self.worker_count)

    def fit_network(self, name: str, task: TrainingTask, step_count: int) -> nn.Module:
        peak_rate = PEAK_LEARNING_RATE
        # Models of format 1 have no verifier to start from.
        if self.initial_models and (name != "referee" or name in load_manifest(self.initial_models).graphs):
            task.network.load_state_dict(torch.load(self.initial_models / f"{name}.pt"))
            peak_rate = FINE_TUNING_LEARNING_RATES[name]
        return train_network(task, self.run_directory / f"{name}.pt", step_count, self.config.seed, peak_rate)

    def train_flow(self) -> GraphEntry:
        generate = partial(generate_flow_sample, self.assets, self.config.seed)
        samples = [
            FlowSample(*arrays) for arrays in self.load_samples("flow", generate, self.config.flow_sheets)
        ]
        network = self.fit_network("flow", FlowTask(samples), self.config.flow_steps)
        rng = np.random.default_rng(self.config.seed)
        crops = [
            extract_warped_crop(sample, rng)[0][..., None].copy()
            for sample in samples[:INT8_CALIBRATION_PAIR_COUNT]
        ]
        pairs = [(page, scan) for page, scan in crops]
        return export_network(network, ["flow"], pairs, self.output_directory / "flow", self.provenance)

    def train_detector(self) -> GraphEntry:
        generate = partial(generate_detector_sample, self.assets, self.output_directory, self.config.seed)
        samples = [
            DetectorSample(*arrays)
            for arrays in self.load_samples("detector", generate, self.config.detector_sheets)
        ]
        if not samples:
            raise InputError(
                "the flow network registered none of the detector's sheets. Increase --flow-steps, "
                f"and delete {self.run_directory / 'detector'}."
            )
        network = self.fit_network("detector", DetectorTask(samples), self.config.detector_steps)
        pairs = [(sample.page, sample.scan) for sample in samples[:INT8_CALIBRATION_PAIR_COUNT]]
        return export_network(
            network, OUTPUT_NAMES, pairs, self.output_directory / "detector", self.provenance
        )

    def load_hard_sheets(self) -> Sequence[list[np.ndarray]]:
        generate = partial(generate_hard_sample, self.assets, self.output_directory, self.config.seed)
        return self.load_samples("candidates", generate, self.config.referee_sheets)

    def train_verifier(self, sheets: Sequence[list[np.ndarray]]) -> GraphEntry:
        task = VerifierTask([VerifierSample(*arrays[:3]) for arrays in sheets])
        network = self.fit_network("referee", task, self.config.referee_steps)
        return export_verifier(network, self.output_directory / "referee", self.provenance)

    def train_affinity(self, sheets: Sequence[list[np.ndarray]]) -> None:
        """Write the affinity model. It serves every detector, so the manifest does not list it."""
        file = self.output_directory / AFFINITY_MODEL_FILE.name
        example_arrays = [rows for arrays in sheets for rows in arrays[3:]]
        if not example_arrays:
            log.warning(
                "%s is not written: %d sheets (--referee-sheets) gave no fragments to group",
                file,
                self.config.referee_sheets,
            )
            return
        initial_file = self.initial_models / file.name if self.initial_models else None
        if initial_file and not initial_file.exists():
            # Models that lack one of their own were used with the shipped one.
            initial_file = AFFINITY_MODEL_FILE
        examples = np.vstack(example_arrays)
        step_count = math.ceil(AFFINITY_STEP_FRACTION * self.config.referee_steps)
        log.info("%s: %d steps on %d examples", file.name, step_count, len(examples))
        train_affinity_model(examples, step_count, file, self.config.seed, initial_file)


def train_models(
    config: TrainingBudget,
    run_directory: Path,
    output_directory: Path,
    photo_directory: Path | None,
    initial_models: Path | None,
    worker_count: int,
) -> Manifest:
    """Run every stage. Weights start from the directory `initial_models`, or at random if it is None."""
    assets = AssetSet.load_split(photo_directory, held_out=False)
    initialise_run_directory(run_directory, config.seed, assets)
    output_directory.mkdir(parents=True, exist_ok=True)
    stages = TrainingStages(config, assets, run_directory, output_directory, initial_models, worker_count)
    manifest = Manifest(kinds=KINDS)

    torch.manual_seed(config.seed)
    manifest.graphs["flow"] = stages.train_flow()
    manifest.save(output_directory)

    manifest.graphs["detector"] = stages.train_detector()
    manifest.threshold = MIN_THRESHOLD
    manifest.save(output_directory)

    if hard_sheets := stages.load_hard_sheets():
        manifest.graphs["referee"] = stages.train_verifier(hard_sheets)
        manifest.format_version = 2
        manifest.save(output_directory)
        stages.train_affinity(hard_sheets)

    if config.threshold_sheets:
        log.info("setting the threshold from %d good sheets", config.threshold_sheets)
        plan = create_threshold_plan(assets, config.threshold_sheets, config.seed, output_directory)
        set_threshold(manifest, plan, worker_count)
        manifest.save(output_directory)
    return manifest
