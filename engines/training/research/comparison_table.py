"""The paper's Table 1, on simulated sheets."""

import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from calibration.store import Calibration
from engines.baselines.classical.inspector import ClassicalInspector
from engines.baselines.classical.matching import TemplateAligner
from engines.evaluation.assets import AssetSet
from engines.evaluation.metrics import DetectionMetrics, EvaluatedSheet
from engines.imaging.raster import Raster
from engines.inspector import Inspector
from engines.preprocessing.reference import PreparedReference
from engines.registration.aligner import AlignedScan, Aligner
from engines.runtime.manifest import SHIPPED_MODELS
from engines.settings import Handling, Sensitivity
from engines.training.datasets.simulated import load_cached_models
from engines.training.networks.cdssd import SHIPPED
from engines.training.research.pipeline import BaselineTrainer
from engines.training.research.samples import SimulatedSample, simulate_sample
from engines.training.research.variants import THIN

RNG_STREAM = 6
DEFECTS_PER_FAULTY_SHEET = 3


class Row(NamedTuple):
    """A method, with the figures that the paper reports for it."""

    title: str
    false_box_percent: float | None = None
    missed_percent: float | None = None


ROWS = {
    "legacy": Row("Legacy", 0.5, 30),
    "legacy_classifier": Row("Legacy and classifier", 0.05, 32),
    "pseudo_colour": Row("Pseudo-colour SSD", 0.01, 15),
    "cd_ssd": Row("CD-SSD", 0.005, 10),
    "concatenate": Row("Concatenation", 0.02, 35),
    "multi_spectral": Row("Multi-spectral SSD", 0.015, 23),
    "difference": Row("Difference", 30, 22),
    "scan_only": Row("Scan only", 55, 48),
    "shipped": Row("CD-SSD, joined as shipped"),
}


class CachingAligner(Aligner):
    """Registers one sheet once, for all the methods that use the same aligner."""

    def __init__(self, aligner: Aligner):
        self.aligner = aligner
        self.cpu_time_s = 0.0
        self.aligned: AlignedScan | None = None

    def align_on_device(self, page: PreparedReference, raw: Raster) -> AlignedScan:
        if self.aligned is None:
            start_s = time.process_time()
            self.aligned = self.aligner.align(page, raw)
            self.cpu_time_s = time.process_time() - start_s
        return self.aligned


def generate_test_samples(assets: AssetSet, count: int, seed: int) -> Iterator[SimulatedSample]:
    """Yield `count` sheets, of which every third is good."""
    for index in range(count):
        rng = np.random.default_rng([seed, RNG_STREAM, index])
        yield simulate_sample(assets, rng, DEFECTS_PER_FAULTY_SHEET if index % 3 else 0)


class MethodComparison:
    def __init__(self, trainer: BaselineTrainer):
        """Train every row's network."""
        self.engine = load_cached_models(SHIPPED_MODELS)
        arguments = (self.engine.runtime, None, Sensitivity(), Handling(), SHIPPED_MODELS)
        self.inspectors: dict[str, Inspector] = {"legacy": ClassicalInspector(*arguments)}
        self.parameter_counts = {"legacy": 0}
        for name in list(ROWS)[1:]:
            directory = trainer.run_directory / "table" / name
            if name == "legacy_classifier":
                manifest = trainer.train_classifier(directory)
                self.inspectors[name] = ClassicalInspector(*arguments, directory)
            else:
                manifest = trainer.train_detector(name, THIN.get(name, SHIPPED), directory)
                self.inspectors[name] = Inspector(*arguments, directory)
            self.parameter_counts[name] = manifest.graphs["detector"].made["parameters"]

    def create_aligners(self, calibration: Calibration) -> dict[str, CachingAligner]:
        arguments = (self.engine, calibration, Sensitivity(), Handling())
        flow_aligner = CachingAligner(Aligner(*arguments))
        template_aligner = CachingAligner(TemplateAligner(*arguments))
        return {name: template_aligner if name.startswith("legacy") else flow_aligner for name in ROWS}

    def evaluate_methods(self, sheets: Iterable[SimulatedSample]) -> list[dict[str, Any]]:
        """Inspect `sheets` with every method, and return each method's metrics."""
        results: dict[str, list[EvaluatedSheet]] = {name: [] for name in ROWS}
        cpu_times_s = dict.fromkeys(ROWS, 0.0)
        for index, (calibration, page, scan, labels) in enumerate(sheets):
            for name, aligner in self.create_aligners(calibration).items():
                self.inspectors[name].aligner = aligner
                # The time of a cached registration counts for every method that uses it.
                start_s = time.process_time() - aligner.cpu_time_s
                output = self.inspectors[name].inspect_with_details(page, scan)
                cpu_times_s[name] += time.process_time() - start_s
                results[name].append(
                    EvaluatedSheet(
                        str(index), labels, bool(labels), output.inspection.reason, output.detections
                    )
                )
        return [
            {
                "method": row.title,
                "paper": {
                    "boxes_false_percent": row.false_box_percent,
                    "defects_missed_percent": row.missed_percent,
                },
                "parameters": self.parameter_counts[name],
                "cpu_ms_a_sheet": 1000 * cpu_times_s[name] / len(results[name]),
                **DetectionMetrics(results[name]).build_summary(self.inspectors[name].threshold),
            }
            for name, row in ROWS.items()
        ]
