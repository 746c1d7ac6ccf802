"""K-fold cross-validation of the paper's training procedure."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from calibration.errors import InputError
from engines.detection import multibox
from engines.evaluation.metrics import DetectionMetrics, EvaluatedSheet, Label
from engines.results import Defect, Reason
from engines.training.datasets.labelled import CachedSheet
from engines.training.loop import train_network
from engines.training.networks.cdssd import CDSSD, DetectorSize
from engines.training.research.full_size import SIDE_PX, FullSizeTask, initialise_weights, resize_sheet

LEARNING_RATE = 1e-4
# SSD's defaults for non-maximum suppression, and the probability from which a box is reported.
MIN_PROBABILITY = 0.01
SUPPRESSION_IOU = 0.45
MAX_BOXES = 200
THRESHOLD = 0.5


@dataclass(frozen=True)
class CrossValidationConfig:
    fold_count: int
    epoch_count: int
    batch_size: int
    seed: int


def evaluate_sheet(network: nn.Module, default_boxes: np.ndarray, sheet: CachedSheet) -> EvaluatedSheet:
    """Run the detector on the resized sheet, and scale its boxes back to the sheet's own pixels."""
    pair, _ = resize_sheet(sheet)
    device = next(network.parameters()).device
    page, scan = torch.from_numpy(pair).to(device).permute(0, 3, 1, 2)
    with torch.no_grad():
        predicted = torch.cat([head.reshape(6, -1) for head in network(page[None], scan[None])], 1).T.cpu()
    probabilities = predicted[:, 4:].softmax(1)[:, 1].numpy()
    sheet_size = sheet.load_pixels().shape[2:0:-1]
    boxes = multibox.decode_boxes(predicted[:, :4].numpy(), default_boxes) * np.tile(sheet_size, 2) / SIDE_PX
    kept = multibox.suppress_non_maxima(boxes, probabilities, MIN_PROBABILITY, SUPPRESSION_IOU, MAX_BOXES)
    detections = [
        Defect(tuple(boxes[index].round()), "defect", float(probabilities[index])) for index in kept
    ]
    labels = [Label("defect", tuple(box), 0) for box in sheet.boxes]
    return EvaluatedSheet(
        sheet.file.stem, labels, bool(labels), Reason.OK, detections, sheet.ignored.tolist()
    )


def cross_validate(
    architecture: DetectorSize,
    imagenet: dict[str, Tensor],
    sheets: Sequence[CachedSheet],
    config: CrossValidationConfig,
    run_directory: Path,
) -> Iterator[dict[str, Any]]:
    """Yield the metrics on each fold of a network that was trained on all the other folds."""
    fold_count = config.fold_count
    if len(sheets) < fold_count:
        raise InputError(
            f"--folds is {fold_count}, but only {len(sheets)} sheets are usable. Label more sheets."
        )
    inputs = repr((architecture, astuple(config), [sheet.file.name for sheet in sheets]))
    fingerprint = hashlib.sha256(inputs.encode()).hexdigest()[:8]
    for fold in range(fold_count):
        torch.manual_seed(config.seed)
        network = CDSSD(architecture)
        initialise_weights(network, imagenet)
        training_sheets = [sheet for index, sheet in enumerate(sheets) if index % fold_count != fold]
        task = FullSizeTask(network, training_sheets, config.epoch_count, config.batch_size, config.seed)
        checkpoint = run_directory / f"paper-{fingerprint}-fold-{fold + 1}.pt"
        train_network(task, checkpoint, task.step_count, config.seed, LEARNING_RATE)
        network.to("cuda" if torch.cuda.is_available() else "cpu")
        results = [evaluate_sheet(network, task.anchor_boxes, sheet) for sheet in sheets[fold::fold_count]]
        yield DetectionMetrics(results).build_summary(THRESHOLD)
