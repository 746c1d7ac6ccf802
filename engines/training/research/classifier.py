"""The legacy system's VGG16 classifier, which separates its true candidates from its false ones."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from calibration.errors import InputError
from engines.baselines.classical.candidates import (
    PATCH_PX,
    compute_dissimilarity_logits,
    crop_patches,
    find_changed_cells,
    grow_regions,
)
from engines.baselines.classical.matching import TemplateAligner
from engines.baselines.classical.similarity import match_pair_histograms
from engines.detection import multibox
from engines.evaluation.assets import AssetSet
from engines.evaluation.metrics import pad_boxes
from engines.results import SheetRejectedError
from engines.runtime.manifest import SHIPPED_MODELS
from engines.settings import Handling, Sensitivity
from engines.training.datasets.simulated import load_cached_models
from engines.training.networks.cdssd import PAPER, Conv, Pool, build_layers, fuse_pseudo_colour
from engines.training.research.samples import simulate_sample
from simulator.random_fields import Rng

RNG_STREAM = 5
DEFECTS_PER_FAULTY_SHEET = 6
# Well below the legacy system's threshold, which gives too few false candidates to train on.
MIN_LOGIT = -6.0
MAX_CANDIDATES_PER_SHEET = 40
# A candidate is true if defects cover this fraction of its box.
MIN_DEFECT_COVERAGE = 0.2
BATCH_SIZE = 64
GAIN_RANGE = (0.8, 1.1)
VGG_DENSE_WIDTH = 4096
VGG_STRIDE = 32


class Classifier(nn.Module):
    """Its dense layers are convolutions, so that it runs like a detector with a map of one cell."""

    def __init__(self, width_divisor: int = 8, patch_px: int = PATCH_PX):
        super().__init__()
        vgg_layers = [layer for block in PAPER.blocks[:5] for layer in block.layers][:-1]
        thin_layers = [
            Conv(layer.width // width_divisor) if isinstance(layer, Conv) else layer for layer in vgg_layers
        ]
        dense_width = VGG_DENSE_WIDTH // width_divisor**2
        dense_layers = (Conv(dense_width, patch_px // VGG_STRIDE, 1, 0), Conv(dense_width, 1, 1, 0))
        self.layers, _ = build_layers((*thin_layers, Pool(), *dense_layers), 3, batch_norm=width_divisor > 1)
        self.verdict = nn.Conv2d(dense_width, 1, 1)

    def forward(self, page: Tensor, scan: Tensor) -> list[Tensor]:
        return [self.verdict(self.layers(fuse_pseudo_colour(page, scan)))]


class ClassifierSample(NamedTuple):
    """One sheet's candidates."""

    # Page and scan: uint8 (candidate_count, 2, PATCH_PX, PATCH_PX, 3).
    pairs: np.ndarray
    is_defect: np.ndarray


def generate_classifier_sample(assets: AssetSet, seed: int, sheet_index: int) -> ClassifierSample | None:
    """Return a simulated sheet's candidates, or None if it has none. Even-numbered sheets are good."""
    rng = np.random.default_rng([seed, RNG_STREAM, sheet_index])
    sheet = simulate_sample(assets, rng, DEFECTS_PER_FAULTY_SHEET * (sheet_index % 2))
    aligner = TemplateAligner(
        load_cached_models(SHIPPED_MODELS), sheet.calibration, Sensitivity(), Handling()
    )
    try:
        page, scan = match_pair_histograms(aligner.align(sheet.page, sheet.scan))
    except SheetRejectedError:
        return None
    logits = compute_dissimilarity_logits(page, scan)
    true_boxes = pad_boxes([label.box for label in sheet.labels], 4)
    pairs = []
    is_defect = []
    for region in grow_regions(logits, find_changed_cells(page, scan), MIN_LOGIT)[:MAX_CANDIDATES_PER_SHEET]:
        coverage = multibox.compute_intersections(
            region.box[None], true_boxes
        ).sum() / multibox.compute_areas(region.box)
        pairs.append(crop_patches(region, logits, page, scan))
        is_defect.append(coverage >= MIN_DEFECT_COVERAGE)
    return ClassifierSample(np.array(pairs), np.array(is_defect)) if pairs else None


class ClassifierTask:
    """The first half of each batch is false candidates, and the second half true ones."""

    def __init__(self, samples: Sequence[ClassifierSample]):
        self.network: nn.Module = Classifier()
        self.resume_state: list[Any] = []
        self.pairs_by_class = [
            np.array([pair for sample in samples for pair in sample.pairs[sample.is_defect == target]])
            for target in (False, True)
        ]
        false_count, true_count = map(len, self.pairs_by_class)
        if not (false_count and true_count):
            raise InputError(
                f"the classifier needs both true and false candidates, got {true_count} and {false_count}. "
                "Increase --sheets."
            )

    def compute_loss(self, rng: Rng, device: torch.device) -> Tensor:
        pairs = np.vstack(
            [pool[rng.integers(len(pool), size=BATCH_SIZE // 2)] for pool in self.pairs_by_class]
        )
        pairs = np.rot90(pairs, int(rng.integers(4)), (2, 3))
        if rng.integers(2):
            pairs = np.flip(pairs, 2)
        pairs = pairs[..., rng.permutation(3)]
        gains = rng.uniform(*GAIN_RANGE, (BATCH_SIZE, 1, 1, 1, 1)).astype(np.float32) / 255
        page, scan = torch.from_numpy(np.ascontiguousarray(pairs * gains)).to(device).permute(1, 0, 4, 2, 3)
        targets = (torch.arange(BATCH_SIZE, device=device) >= BATCH_SIZE // 2).float()
        return F.binary_cross_entropy_with_logits(self.network(page, scan)[0].flatten(), targets)
