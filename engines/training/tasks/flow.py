"""FlowNet2's training task: sheets are registered by their true flow, then warped by a known one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from engines.evaluation.assets import AssetSet, draw_training_line
from engines.training.networks.flownet2 import SHIPPED, FlowNet2, compute_magnitude
from simulator.defects import KINDS
from simulator.random_fields import Rng, draw_log_uniform, draw_smooth_noise
from simulator.transport import build_pixel_grid

RNG_STREAM = 1
SHEET_PX = 512
DEFECTS_PER_SHEET = 3
CALIBRATED_PROBABILITY = 0.7
CROP_PX = 64
BATCH_SIZE = 24
# The pyramid scales at which registration runs, repeated to weight them.
DOWNSCALE_FACTORS = (2, 2, 4, 4, 7)
FLOW_AMPLITUDE_RANGE_PX = (0.25, 3)
FLOW_STRIDE = 4
EDGE_WEIGHT_RANGE = (0.005, 0.15)
EARLY_STAGE_WEIGHT = 0.5


class FlowSample(NamedTuple):
    """A page and its registered scan: grey uint8 (SHEET_PX, SHEET_PX)."""

    page: np.ndarray
    scan: np.ndarray


def generate_flow_sample(assets: AssetSet, seed: int, sheet_index: int) -> FlowSample:
    rng = np.random.default_rng([seed, RNG_STREAM, sheet_index])
    line = draw_training_line(rng)
    page = assets.generate_page(rng, (SHEET_PX, SHEET_PX), line.dpi)
    sheet = line.run(page, rng, rng.choice(KINDS, DEFECTS_PER_SHEET).tolist())
    scan = cv2.remap(sheet.scan.mean(2, np.float32), sheet.passage.scan_positions(), None, cv2.INTER_CUBIC)
    artwork = page.artwork.mean(2, np.float32)
    if not line.transport.cropped and rng.random() < CALIBRATED_PROBABILITY:
        # Approximates the reference that a calibrated line renders: gamma 2.2, with white at level 240.
        response = line.scanner.compute_response(
            line.press.compute_reflectance(line.press.separate_inks(page.artwork))
        )
        artwork = 240 * (response ** (1 / 2.2)).mean(0)
    return FlowSample(*cv2.split(cv2.convertScaleAbs(cv2.merge([artwork, scan]))))


def extract_warped_crop(sample: FlowSample, rng: Rng) -> tuple[np.ndarray, np.ndarray]:
    """Return a downscaled crop of page and scan, uint8, and their (x, y) flow in pixels, float32.

    Both arrays are (2, CROP_PX, CROP_PX).
    """
    factor = int(rng.choice(DOWNSCALE_FACTORS))
    size = (CROP_PX, CROP_PX)
    amplitude_px = draw_log_uniform(rng, *FLOW_AMPLITUDE_RANGE_PX)
    distortion = np.dstack([draw_smooth_noise(rng, size, rng.uniform(40, 200)) for _ in range(2)])
    translation = rng.standard_normal(2, np.float32)
    flow = amplitude_px * (0.35 * distortion + 0.8 * translation)
    source_px = CROP_PX * factor
    origin = rng.integers(SHEET_PX - source_px, size=2)
    # The page is warped, not the scan, so that the flow is exact at the page's pixels.
    oversampled_size = (2 * CROP_PX, 2 * CROP_PX)
    positions = (build_pixel_grid(oversampled_size) + 0.5) * factor / 2 - 0.5 + origin.astype(np.float32)
    positions += factor * cv2.resize(flow, oversampled_size)
    artwork = sample.page if factor == 2 else cv2.blur(sample.page, (3, 3))
    page = cv2.remap(artwork, positions, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    left, top = origin
    scan = sample.scan[top : top + source_px, left : left + source_px]
    pair = np.stack([cv2.resize(image, size, interpolation=cv2.INTER_AREA) for image in (page, scan)])
    flow = flow.transpose(2, 0, 1)
    if rng.random() < 0.5:
        return pair.swapaxes(1, 2), flow[::-1].swapaxes(1, 2)
    return pair, flow


class FlowTask:
    def __init__(self, samples: Sequence[FlowSample]):
        self.samples = samples
        self.network: nn.Module = FlowNet2(SHIPPED)
        self.resume_state: list[Any] = []

    def compute_loss(self, rng: Rng, device: torch.device) -> Tensor:
        """Return the end-point error of every stage, weighted by the page's local contrast."""
        sample_indices = rng.integers(len(self.samples), size=BATCH_SIZE)
        crops = [extract_warped_crop(self.samples[index], rng) for index in sample_indices.tolist()]
        pairs, flows = (torch.from_numpy(np.stack(part)).to(device) for part in zip(*crops, strict=True))
        page, scan = (pairs / 255).split(1, 1)
        target = F.avg_pool2d(flows, FLOW_STRIDE)
        # Flow matters, and is observable, only where the page has edges.
        contrast = F.max_pool2d(page, FLOW_STRIDE) + F.max_pool2d(-page, FLOW_STRIDE)
        weights = contrast.clamp(*EDGE_WEIGHT_RANGE)
        errors = [
            (compute_magnitude(flow - target) * weights).sum() / weights.sum()
            for flow in self.network(page, scan)
        ]
        return errors[-1] + EARLY_STAGE_WEIGHT * sum(errors[:-1])
