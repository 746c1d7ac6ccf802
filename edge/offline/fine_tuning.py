"""Training on a labelled dataset: registering its sheets, and setting the threshold on a held-out part."""

import hashlib
import logging
import math
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from calibration import store
from calibration.errors import InputError
from edge.offline.batch import BatchInspector, read_pair
from edge.offline.evaluation import format_class_report
from edge.offline.labelled_dataset import LabelledDataset
from edge.offline.pairing import ScanPairing
from edge.progress import track_progress
from engines.evaluation.class_metrics import ClassMetrics
from engines.preprocessing.reference import render_page
from engines.registration.aligner import Aligner
from engines.results import SheetRejectedError
from engines.runtime import open_runtime
from engines.runtime.manifest import SHIPPED_MODELS, Manifest, ModelSet, load_manifest
from engines.settings import Handling, Sensitivity
from engines.training.datasets.labelled import CachedSheet, map_boxes_to_page, write_cached_sheet
from engines.training.fine_tuning import FineTuningConfig, fine_tune_detector

# Held-out sheets are inspected once, at the lowest threshold, which reports every box that the others would.
CANDIDATE_THRESHOLDS = np.arange(40, 96) / 100
log = logging.getLogger(__name__)


def shuffle_by_name(pairs: Sequence[ScanPairing]) -> list[ScanPairing]:
    """Sort by a hash of the name, which is deterministic but mixes days and jobs."""
    return sorted(pairs, key=lambda pair: hashlib.sha256(os.fsencode(pair.name)).digest())


class FineTuner:
    def __init__(
        self,
        dataset: LabelledDataset,
        calibration_file: Path | None,
        sensitivity: Sensitivity,
        initial_models: Path | None,
    ):
        self.dataset = dataset
        self.sensitivity = sensitivity
        self.initial_models = initial_models or SHIPPED_MODELS
        engine = ModelSet(open_runtime("onnxruntime"), load_manifest(self.initial_models))
        self.calibration = (
            store.read_calibration_file(calibration_file)
            if calibration_file
            else dataset.load_calibration(engine)
        )
        self.aligner = Aligner(engine, self.calibration, sensitivity, Handling(framing="auto"))
        calibration_id = self.calibration and self.calibration.identity
        self.settings_key = repr((calibration_id, sensitivity, dataset.truth.dpi, dataset.drawn_on_scan))

    def prepare_sheet(self, pair: ScanPairing, cache_directory: Path) -> CachedSheet:
        """Register a sheet, unless it is cached. The cache key is a digest of images, labels and settings."""
        if len(pair.pages) != 1:
            raise InputError(
                f"{pair.scan}: references/ needs exactly one page of the same stem, got {len(pair.pages)}."
            )
        labels = self.dataset.truth.sheets[pair.name]
        cache_key = hashlib.sha256((self.settings_key + labels.model_dump_json()).encode())
        for image_file in (pair.pages[0], pair.scan):
            cache_key.update(image_file.read_bytes())
        file = cache_directory / f"{cache_key.hexdigest()[:24]}.npz"
        if not file.exists():
            self.register_sheet(pair, file)
        return CachedSheet.load(file)

    def register_sheet(self, pair: ScanPairing, cache_file: Path) -> None:
        labels = self.dataset.truth.sheets[pair.name]
        page, scan = read_pair(pair.pages[0], pair.scan, self.dataset.truth.dpi)
        on_scan = self.dataset.drawn_on_scan
        boxes = [defect.box for defect in labels.defects]
        height, width = (scan if on_scan else page).pixels.shape[:2]
        any_box_outside = any(box[0] >= width or box[1] >= height or min(box[2:]) <= 0 for box in boxes)
        if labels.size not in (None, (width, height)) or any_box_outside:
            raise InputError(
                f"{pair.scan if on_scan else pair.pages[0]}: its labels were drawn on an image "
                f"of another size than {width} × {height} pixels. Label this file itself."
            )
        try:
            aligned = self.aligner.align(render_page(page, self.calibration, self.sensitivity), scan)
        except InputError as error:
            raise InputError(f"{pair.scan}: {error}") from None
        kinds = [defect.kind for defect in labels.defects]
        ignored = map_boxes_to_page(labels.ignore, aligned, on_scan)
        write_cached_sheet(cache_file, aligned, map_boxes_to_page(boxes, aligned, on_scan), kinds, ignored)

    def prepare_sheets(self, pairs: Sequence[ScanPairing], cache_directory: Path) -> list[CachedSheet]:
        """Prepare each sheet, skipping faulty ones without boxes and those that fail registration."""
        cache_directory.mkdir(parents=True, exist_ok=True)
        sheets = []
        for pair in track_progress(pairs, len(pairs), "Registering"):
            labels = self.dataset.truth.sheets[pair.name]
            if labels.verdict == "reject" and not labels.defects:
                log.warning('%s is skipped: its verdict is "reject", but it has no defect box', pair.scan)
                continue
            try:
                sheets.append(self.prepare_sheet(pair, cache_directory))
            except SheetRejectedError as error:
                log.warning("%s is skipped: %s", pair.scan, error)
        return sheets

    def train_models(
        self,
        config: FineTuningConfig,
        held_out_fraction: float,
        min_iou: float,
        run_directory: Path,
        output_directory: Path,
    ) -> Manifest:
        """Train the detector, then set the threshold for the best F-score on the held-out sheets."""
        if output_directory.resolve() in (self.initial_models.resolve(), SHIPPED_MODELS.resolve()):
            raise InputError(
                f"{output_directory} holds the shipped or the --start-from models, which must be kept. "
                "Give --output another directory."
            )
        if not (config.from_scratch or (self.initial_models / "detector.pt").exists()):
            raise InputError(f"{self.initial_models} has no detector.pt to start from. Use --from-scratch.")
        pairs = shuffle_by_name(self.dataset.pairs)
        held_out_count = math.ceil(held_out_fraction * len(pairs) - 1e-9)
        held_out = pairs[:held_out_count]
        sheets = self.prepare_sheets(pairs[held_out_count:], run_directory / "sheets")
        manifest = fine_tune_detector(sheets, config, self.initial_models, run_directory, output_directory)

        sensitivity = self.sensitivity.model_copy(update={"threshold": float(CANDIDATE_THRESHOLDS[0])})
        batch = BatchInspector(
            self.calibration, sensitivity, output_directory, "onnxruntime", dpi=self.dataset.truth.dpi
        )
        metrics = ClassMetrics(self.dataset.inspect_sheets(batch, held_out) if held_out else [], min_iou)
        if metrics.label_counts:
            manifest.threshold = metrics.find_best_threshold(CANDIDATE_THRESHOLDS)
            manifest.threshold_from = f"the best F-score on {len(held_out)} held-out sheets, at IoU {min_iou}"
            manifest.save(output_directory)
            log.info(
                "held-out sheets:%s",
                "\n".join(format_class_report(metrics.build_summary(manifest.threshold))),
            )
        else:
            log.warning("no held-out sheet has a box, so the threshold is not set. Run `sheetgate tune`.")
        return manifest
