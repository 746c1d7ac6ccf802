"""The detector's fine-tuning task: a plant's own classes and boxes, on crops of its labelled sheets."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from engines.detection import multibox
from engines.detection.box_regression import EDGE_STRIDE, EDGE_UNIT_PX, OUTWARD_SIGNS, get_cell_centres
from engines.detection.cells import MAP_STRIDE
from engines.evaluation.metrics import pad_boxes
from engines.training.datasets.labelled import CachedSheet
from engines.training.networks.cdssd import CDSSD, SHIPPED, Block, Conv
from simulator.random_fields import Rng

# The shipped layers, so that their weights can be fine-tuned, with an edge map instead of the multibox head.
FINE_TUNING_CONFIG = replace(
    SHIPPED, blocks=tuple(Block(block.layers) for block in SHIPPED.blocks), edge_map=True
)
# Training from scratch allows more layers, which cost a tenth more time per sheet.
DEEPER_CONFIG = replace(
    FINE_TUNING_CONFIG,
    blocks=(
        FINE_TUNING_CONFIG.blocks[0],
        *(
            Block((Conv(width, 3, 2), *[Conv(width)] * repeat_count))
            for width, repeat_count in ((32, 2), (64, 2), (80, 1), (80, 1))
        ),
    ),
)
CROP_PX = 96
# Crops are tiled into one image. Otherwise the deepest layers would always see a border, unlike on a sheet.
MOSAIC_SIDE = 4
BATCH_SIZE = MOSAIC_SIDE**2
# The fractions of crops around a defect, and around an unlabelled difference. The rest are uniformly random.
DEFECT_FRACTION = 0.7
HARD_NEGATIVE_FRACTION = 0.25

SCALING_PROBABILITY = 0.6
MAX_SCALE_FACTOR = 1.35
AXIS_SCALE_RANGE = (0.92, 1.08)
# The largest offset of a crop's centre from its target, as a fraction of the crop.
MAX_CENTRE_OFFSET = 0.25
# Random shifts of the page against the scan. Registration can't follow a seam, and few sheets show one.
MAX_SHIFTS_PX = (0, 1, 4)
SHIFT_PROBABILITIES = (0.55, 0.25, 0.2)
GAIN_RANGE = (0.9, 1.08)

# A box's core is inset by this fraction of its size, up to MAX_INSET_PX. Cells to half that are ignored.
CORE_INSET = 0.3
MAX_INSET_PX = 16
# The visible fractions of a box above which its rim counts as clean, and its peak logit has a loss.
MIN_FRACTION_FOR_CLEAN_RIM = 0.8
MIN_FRACTION_FOR_PEAK = 0.9
# Box edges further than this from a cell are not regressed.
MAX_EDGE_DISTANCE_PX = 56
HARDEST_CELL_COUNT = 64
MASKED_LOGIT = -20
CLEAN_LOSS_WEIGHT = 4
HARDEST_LOSS_WEIGHT = 0.25
CLEAN_PEAK_LOSS_WEIGHT = 0.5
KIND_LOSS_WEIGHT = 2
MAP_CENTRES = (np.arange(CROP_PX // MAP_STRIDE) + 0.5) * MAP_STRIDE
EDGE_CENTRES = get_cell_centres(np.moveaxis(np.indices((CROP_PX // EDGE_STRIDE,) * 2), 0, 2))


class CropTargets(NamedTuple):
    # On the defect map: the negative cells, the positive cells' weights, and the most visible box's core.
    clean_mask: np.ndarray
    core_weights: np.ndarray
    peak_mask: np.ndarray
    # On the edge map: loss weights, kind indices, and the distances to the box's four edges in EDGE_UNIT_PX.
    weights: np.ndarray
    kinds: np.ndarray
    edges: np.ndarray


def rasterise_box(box: np.ndarray, inset: float = 0) -> np.ndarray:
    """Return the mask of the map cells whose centres are in `box`, inset by that fraction of its size."""
    box = pad_boxes([tuple(box)])[0]
    inset_px = inset * np.minimum(box[2:] - box[:2], MAX_INSET_PX / CORE_INSET)
    inside = (box[:2] + inset_px <= MAP_CENTRES[:, None]) & (box[2:] - inset_px >= MAP_CENTRES[:, None])
    columns, rows = inside.T
    return rows[:, None] & columns


def encode_targets(boxes: np.ndarray, kinds: Sequence[int], ignored: np.ndarray) -> CropTargets:
    """Encode one crop's labels. `boxes` and `ignored` are (box_count, 4), in the crop's pixels."""
    map_shape = (len(MAP_CENTRES),) * 2
    edge_shape = EDGE_CENTRES.shape[:2]
    result = CropTargets(
        np.ones(map_shape, bool), np.zeros(map_shape, np.float32), np.zeros(map_shape, bool),
        np.zeros(edge_shape, np.float32), np.zeros(edge_shape, np.int64),
        np.zeros((*edge_shape, 4), np.float32),
    )  # fmt: skip
    for box in ignored:
        result.clean_mask[rasterise_box(box)] = False
    sizes = (boxes[:, 2:] - boxes[:, :2]).clip(1, CROP_PX / 2)
    clipped = boxes.clip(0, CROP_PX)
    visible_fractions = ((clipped[:, 2:] - clipped[:, :2]) / sizes).clip(0, 1).prod(1)
    # The smallest box comes last, so that it keeps its cells where boxes overlap.
    for index in np.argsort(-multibox.compute_areas(boxes)):
        box = boxes[index]
        fraction = visible_fractions[index]
        if not fraction:
            continue
        core = rasterise_box(box, CORE_INSET)
        not_clean = rasterise_box(box, CORE_INSET / 2 * (fraction > MIN_FRACTION_FOR_CLEAN_RIM))
        result.clean_mask[not_clean] = False
        if core.any():
            # A truncated defect may not show its class or its centre, so it has little weight.
            weight = fraction**3
            result.core_weights[core] = weight / core.sum()
            if fraction > MIN_FRACTION_FOR_PEAK and fraction == visible_fractions.max():
                result.peak_mask[:] = core
            edge_cells = core.reshape(edge_shape[0], 2, edge_shape[1], 2).any((1, 3))
            result.weights[edge_cells] = weight / edge_cells.sum()
            result.kinds[edge_cells] = kinds[index]
            result.edges[edge_cells] = (box - EDGE_CENTRES[edge_cells]) * OUTWARD_SIGNS / EDGE_UNIT_PX
    return result


def build_mosaic(crops: Tensor) -> Tensor:
    """Tile (BATCH_SIZE, channels, CROP_PX, CROP_PX) into one square image, with a batch size of 1."""
    rows = crops.unflatten(0, (MOSAIC_SIDE, MOSAIC_SIDE)).permute(0, 3, 1, 4, 2)
    return rows.reshape(1, MOSAIC_SIDE * CROP_PX, MOSAIC_SIDE * CROP_PX, -1).permute(0, 3, 1, 2)


def split_mosaic(output: Tensor) -> Tensor:
    """Invert `build_mosaic`, for an output map of any stride."""
    tiles = output[0].unflatten(2, (MOSAIC_SIDE, -1)).unflatten(1, (MOSAIC_SIDE, -1))
    return tiles.permute(1, 3, 0, 2, 4).flatten(0, 1)


def transform_boxes(boxes: np.ndarray, matrix: np.ndarray, translation: np.ndarray) -> np.ndarray:
    return np.sort(boxes.reshape(-1, 2, 2) @ matrix.T + translation, 1).reshape(-1, 4)


class FineTuningTask:
    """`quarter_turns` adds rotations by 90°, which is wrong for classes such as streak and band."""

    def __init__(
        self, sheets: Sequence[CachedSheet], kinds: Sequence[str], quarter_turns: bool, deeper: bool = False
    ):
        self.sheets = sheets
        self.kinds = kinds
        self.quarter_turns = quarter_turns
        self.network: nn.Module = CDSSD(DEEPER_CONFIG if deeper else FINE_TUNING_CONFIG, len(kinds))
        self.resume_state: list[Any] = []
        self.defects = [(sheet, box) for sheet in sheets for box in sheet.boxes]

    def choose_point(self, rng: Rng) -> tuple[CachedSheet, np.ndarray | None]:
        """Return a sheet and the (x, y) to crop around, or None for anywhere."""
        strategy = rng.random()
        sheet = self.sheets[int(rng.integers(len(self.sheets)))]
        if strategy < DEFECT_FRACTION:
            sheet, box = self.defects[rng.integers(len(self.defects))]
            inset_px = np.minimum((box[2:] - box[:2]) / 2, MAX_INSET_PX)
            return sheet, box[:2] + inset_px + rng.random(2) * (box[2:] - box[:2] - 2 * inset_px)
        if strategy < DEFECT_FRACTION + HARD_NEGATIVE_FRACTION:
            return sheet, rng.choice(sheet.hard_negatives)
        return sheet, None

    def sample_crop(self, rng: Rng) -> tuple[np.ndarray, CropTargets]:
        """Return an augmented crop of page and scan, uint8 (2, CROP_PX, CROP_PX, 3), and its targets."""
        sheet, point = self.choose_point(rng)
        pair = sheet.load_pixels()
        size = np.array(pair.shape[2:0:-1])
        scales = np.ones(2)
        if rng.random() < SCALING_PROBABILITY:
            scales = MAX_SCALE_FACTOR ** rng.uniform(-1, 1) * rng.uniform(*AXIS_SCALE_RANGE, 2)
        if point is None:
            centre = rng.uniform(0, size)
        else:
            centre = point + rng.uniform(-MAX_CENTRE_OFFSET, MAX_CENTRE_OFFSET, 2) * CROP_PX / scales
        centre = centre.clip(CROP_PX / 2 / scales, size - CROP_PX / 2 / scales).round()
        matrix = np.diag(scales * rng.choice([-1, 1], 2))
        if self.quarter_turns and rng.random() < 0.5:
            matrix = matrix[::-1]
        translation = CROP_PX / 2 - matrix @ centre
        page_shift_px = rng.uniform(-1, 1, 2) * rng.choice(MAX_SHIFTS_PX, p=SHIFT_PROBABILITIES)
        # Box coordinates start at a pixel's corner, and OpenCV's at its centre.
        pixel_translation = translation + matrix.sum(1) / 2 - 0.5
        affines = (np.column_stack([matrix, pixel_translation + shift]) for shift in (page_shift_px, 0))
        images = [
            np.atleast_3d(cv2.warpAffine(image, affine, (CROP_PX,) * 2, borderMode=cv2.BORDER_REPLICATE))
            for image, affine in zip(pair, affines, strict=True)
        ]
        boxes = transform_boxes(sheet.boxes, matrix, translation)
        ignored = transform_boxes(sheet.ignored, matrix, translation)
        kind_indices = [self.kinds.index(kind) for kind in sheet.kinds]
        return np.repeat(images, 3 // pair.shape[3], 3), encode_targets(boxes, kind_indices, ignored)

    def compute_loss(self, rng: Rng, device: torch.device) -> Tensor:
        """Return the sum of the defect map's, the kind map's and the edge map's losses."""

        def to_tensor(arrays: Any) -> Tensor:
            return torch.from_numpy(np.stack(arrays)).to(device)

        pairs, crop_targets = zip(*(self.sample_crop(rng) for _ in range(BATCH_SIZE)), strict=True)
        clean, core_weights, peak_mask, weights, kinds, edges = map(
            to_tensor, zip(*crop_targets, strict=True)
        )
        gains = to_tensor(rng.uniform(*GAIN_RANGE, (BATCH_SIZE, 1, 1, 1)).astype(np.float32) / 255)
        page, scan = (
            (to_tensor(images).permute(0, 3, 1, 2) * gains).clamp_(max=1)
            for images in zip(*pairs, strict=True)
        )
        outputs = self.network(build_mosaic(page), build_mosaic(scan))
        predicted_edges, defect_map, kind_logits = map(split_mosaic, outputs)
        logits = defect_map[:, 0]
        clean_losses = F.softplus(logits) * clean
        map_loss = (F.softplus(-logits) * core_weights).sum()
        map_loss += CLEAN_LOSS_WEIGHT * BATCH_SIZE * clean_losses.mean()
        hardest_losses = clean_losses.flatten().topk(HARDEST_CELL_COUNT).values
        map_loss += HARDEST_LOSS_WEIGHT * BATCH_SIZE * hardest_losses.mean()
        # A verdict depends on each defect's peak logit, and on the peak over the clean cells.
        peaks = logits.masked_fill(~peak_mask, MASKED_LOGIT).amax((1, 2))[peak_mask.flatten(1).any(1)]
        map_loss += F.softplus(-peaks).sum() + CLEAN_PEAK_LOSS_WEIGHT * clean_losses.amax((1, 2)).sum()
        kind_losses = F.cross_entropy(kind_logits, kinds, reduction="none", label_smoothing=0.01)
        edge_losses = F.smooth_l1_loss(predicted_edges.permute(0, 2, 3, 1), edges, reduction="none", beta=0.2)
        edge_losses = (edge_losses * (edges < MAX_EDGE_DISTANCE_PX / EDGE_UNIT_PX)).mean(3)
        return (map_loss + ((KIND_LOSS_WEIGHT * kind_losses + edge_losses) * weights).sum()) / BATCH_SIZE
