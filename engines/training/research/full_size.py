"""The paper's training procedure (its section 5.3): SSD512 on an ImageNet VGG16, frozen and then unfrozen."""

import math
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from calibration.errors import InputError
from engines.detection import multibox
from engines.training.datasets.labelled import CachedSheet
from engines.training.networks.cdssd import CDSSD, DetectorSize
from engines.training.tasks.detector import compute_multibox_loss
from simulator.random_fields import Rng

IMAGENET_REPOSITORY = "timm/vgg16.tv_in1k"
IMAGENET_MEAN = torch.tensor([0.485, 0.456, 0.406]).view(1, 3, 1, 1)
IMAGENET_STD = torch.tensor([0.229, 0.224, 0.225]).view(1, 3, 1, 1)
BACKBONE_BLOCK_COUNT = 5
SIDE_PX = 512
# The map side of each of SSD512's seven heads. A head uses its anchor scale, as for MS COCO, and the next.
HEAD_CELLS = (64, 32, 16, 8, 4, 2, 1)
ANCHOR_SCALES = (0.04, 0.1, 0.26, 0.42, 0.58, 0.74, 0.9, 1.06)
ASPECT_RATIOS = (1, 2, 1 / 2, 3, 1 / 3)
MATCH_IOU = 0.5
CONTRAST_RANGE = (0.5, 1.5)
BRIGHTNESS_RANGE = (-0.125, 0.125)


def build_default_boxes(architecture: DetectorSize) -> np.ndarray:
    """Return (centre x, centre y, width, height) of every anchor, in pixels: float32 (anchor_count, 4)."""
    anchor_counts = [block.anchors for block in architecture.blocks if block.anchors]
    boxes = []
    for count, cells, (scale, next_scale) in zip(
        anchor_counts, HEAD_CELLS, pairwise(ANCHOR_SCALES), strict=True
    ):
        shapes = [((scale * next_scale) ** 0.5,) * 2]
        shapes += [(scale * ratio**0.5, scale / ratio**0.5) for ratio in ASPECT_RATIOS]
        boxes.append(
            multibox.generate_anchors(cells, cells, SIDE_PX // cells, cells * np.array(shapes[:count]))
        )
    return np.vstack(boxes)


def match_default_boxes(boxes: np.ndarray, anchor_boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each anchor's class and offsets. As in SSD, every box gets its best anchor, whatever the IoU."""
    if not len(boxes):
        return np.zeros(len(anchor_boxes), np.int64), np.zeros_like(anchor_boxes)
    ious = multibox.compute_iou(multibox.convert_to_corners(anchor_boxes), boxes)
    ious[ious.argmax(0), np.arange(len(boxes))] += 1
    classes = (ious.max(1) > MATCH_IOU).astype(np.int64)
    return classes, multibox.encode_boxes(boxes[ious.argmax(1)], anchor_boxes)


def load_imagenet_weights(file: Path | None) -> dict[str, Tensor]:
    """Load VGG16's convolutions from a safetensors file, or from Hugging Face if `file` is None."""
    from huggingface_hub import hf_hub_download
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(file or hf_hub_download(IMAGENET_REPOSITORY, "model.safetensors"), "pt") as weights:
            names = weights.keys()
            return {name: weights.get_tensor(name) for name in names if name.startswith("features.")}
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"{file or IMAGENET_REPOSITORY} can't be read ({error}). "
            f"Give --vgg16 the model.safetensors of {IMAGENET_REPOSITORY}."
        ) from None


def initialise_weights(network: CDSSD, imagenet: dict[str, Tensor]) -> None:
    """Load the backbone from `imagenet`, and give the other layers Xavier initialisation."""
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d) and layer.bias is not None:
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
    backbone = network.blocks[:BACKBONE_BLOCK_COUNT]
    convolutions = [layer for layer in backbone.modules() if isinstance(layer, nn.Conv2d)]
    layer_indices = sorted({int(name.split(".")[1]) for name in imagenet})
    states = [
        {part: imagenet[f"features.{index}.{part}"] for part in ("weight", "bias")} for index in layer_indices
    ]
    widths = [len(state["bias"]) for state in states]
    if widths != [layer.out_channels for layer in convolutions]:
        raise InputError(
            f"the --vgg16 weights are not VGG16's: their layers have widths {widths}. "
            f"Use those of {IMAGENET_REPOSITORY}."
        )
    # Inputs are from 0 to 1 here, so ImageNet's normalisation is folded into the first layer.
    weight = states[0]["weight"] / IMAGENET_STD
    image_count = convolutions[0].in_channels // 3
    mean = 0 if network.size.early_fusion == "difference" else IMAGENET_MEAN
    states[0] = {
        "weight": weight.repeat(1, image_count, 1, 1) / image_count,
        "bias": states[0]["bias"] - (weight * mean).sum((1, 2, 3)),
    }
    for layer, state in zip(convolutions, states, strict=True):
        layer.load_state_dict(state)


def resize_sheet(sheet: CachedSheet) -> tuple[np.ndarray, np.ndarray]:
    """Return page and scan as float32 (2, 512, 512, 3) from 0 to 1, and the boxes in those pixels."""
    pair = sheet.load_pixels()
    images = [
        np.atleast_3d(cv2.resize(image, (SIDE_PX,) * 2, interpolation=cv2.INTER_AREA)) for image in pair
    ]
    boxes = sheet.boxes * np.tile(SIDE_PX / np.array(pair.shape[2:0:-1], np.float32), 2)
    return np.repeat(images, 3 // pair.shape[3], 3) / np.float32(255), boxes


def augment_pair(pair: np.ndarray, boxes: np.ndarray, rng: Rng) -> tuple[np.ndarray, np.ndarray]:
    """Apply two flips, a channel shuffle, and contrast and brightness jitter, each with probability 0.5."""
    boxes = boxes.copy()
    for axis, columns in ((2, [0, 2]), (1, [1, 3])):
        if rng.random() < 0.5:
            pair = np.flip(pair, axis)
            boxes[:, columns] = SIDE_PX - boxes[:, columns[::-1]]
    if rng.random() < 0.5:
        pair = pair[..., rng.permutation(3)]
    if rng.random() < 0.5:
        pair = ((pair - 0.5) * rng.uniform(*CONTRAST_RANGE) + 0.5 + rng.uniform(*BRIGHTNESS_RANGE)).clip(0, 1)
    return pair, boxes


class FullSizeTask:
    """The backbone is frozen for the first half of the epochs. `resume_state` holds the step number."""

    def __init__(
        self, network: CDSSD, sheets: Sequence[CachedSheet], epoch_count: int, batch_size: int, seed: int
    ):
        self.network: nn.Module = network
        self.backbone = network.blocks[:BACKBONE_BLOCK_COUNT]
        self.anchor_boxes = build_default_boxes(network.size)
        self.sheets = sheets
        self.batch_size = batch_size
        self.seed = seed
        self.steps_per_epoch = math.ceil(len(sheets) / batch_size)
        self.step_count = epoch_count * self.steps_per_epoch
        self.resume_state: list[Any] = [0]

    def compute_loss(self, rng: Rng, device: torch.device) -> Tensor:
        step = self.resume_state[0]
        self.resume_state[0] += 1
        self.backbone.requires_grad_(step >= self.step_count / 2)
        epoch, batch_index = divmod(step, self.steps_per_epoch)
        order = np.random.default_rng([self.seed, epoch, 0]).permutation(len(self.sheets))
        indices = order[batch_index * self.batch_size : (batch_index + 1) * self.batch_size]
        pairs, boxes = zip(
            *(augment_pair(*resize_sheet(self.sheets[index]), rng) for index in indices), strict=True
        )
        page, scan = torch.from_numpy(np.stack(pairs, 1)).to(device).permute(0, 1, 4, 2, 3)
        matches = zip(
            *(match_default_boxes(sheet_boxes, self.anchor_boxes) for sheet_boxes in boxes), strict=True
        )
        classes, offsets = (torch.from_numpy(np.stack(part)).to(device) for part in matches)
        return compute_multibox_loss(self.network(page, scan), classes, offsets)
