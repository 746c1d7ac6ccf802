"""CD-SSD's training task, on crops around defects, at random, and at earlier false alarms."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from engines.detection import multibox
from engines.detection.cells import MAP_STRIDE
from engines.training.datasets.simulated import IGNORE_LABEL, DetectorSample
from engines.training.networks.cdssd import CDSSD, SHIPPED
from simulator.defects import KINDS
from simulator.random_fields import Rng

# In a smaller crop the deepest layers would always see the border, which they seldom do on a whole sheet.
CROP_CELLS = 48
CROP_PX = CROP_CELLS * MAP_STRIDE
CROP_MARGIN_CELLS = 3
BATCH_SIZE = 8
# The fractions of crops around a defect, and around a mined false alarm. The others are uniformly random.
DEFECT_FRACTION = 0.55
HARD_NEGATIVE_FRACTION = 0.25
CHANNEL_SHUFFLE_PROBABILITY = 0.15
GAIN_RANGE = (0.9, 1.08)

MIN_HARD_NEGATIVES = 150
MAX_HARD_NEGATIVES = 1500
MIN_HARD_NEGATIVE_LOGIT = -1.5
# A crop that is still a false alarm after this many replays is more likely mislabelled than hard.
MAX_REPLAYS = 4

# A cell's weight is its defect's cell count to this power: 100 cells weigh about three times as much as one.
SIZE_WEIGHT_EXPONENT = -0.75
# A defect counts as visible if the crop holds this many of its cells, or this fraction of them.
MIN_VISIBLE_CELLS = 40
MIN_VISIBLE_FRACTION = 0.8
HARDEST_CELL_COUNT = 256
# Added to the sum of the weights, which is 0 in a batch without defects.
WEIGHT_SUM_OFFSET = 4
MASKED_LOGIT = -20
PEAK_MARGIN = 1
CLEAN_LOSS_WEIGHT = 4
KIND_LOSS_WEIGHT = 0.25
MULTIBOX_LOSS_WEIGHT = 0.1

POSITIVE_IOU = 0.45
NEGATIVE_IOU = 0.3
# A box's best default box is positive whatever POSITIVE_IOU says, if it overlaps by more than this.
BEST_MATCH_IOU = 0.15
NEGATIVES_PER_POSITIVE = 3
LOCALISATION_LOSS_WEIGHT = 0.5
DEFAULT_BOXES = np.vstack(
    [
        multibox.generate_anchors(CROP_PX // stride, CROP_PX // stride, stride)
        for stride in multibox.HEAD_STRIDES.values()
    ]
)


class CropPosition(NamedTuple):
    """The top-left map cell of a crop, and how often it has been replayed as a hard negative."""

    sample_index: int
    row: int
    column: int
    replay_count: int


def extract_crop(sample: DetectorSample, row: int, column: int, rng: Rng) -> tuple[np.ndarray, np.ndarray]:
    """Return page and scan as uint8 (CROP_PX, CROP_PX, 6), and the labels, from map cell (row, column)."""
    cells = np.s_[row : row + CROP_CELLS, column : column + CROP_CELLS]
    top = row * MAP_STRIDE
    left = column * MAP_STRIDE
    pixels = np.s_[top : top + CROP_PX, left : left + CROP_PX]
    channels = rng.permutation(3) if rng.random() < CHANNEL_SHUFFLE_PROBABILITY else np.s_[:]
    pair = np.dstack([sample.page[pixels][..., channels], sample.scan[pixels][..., channels]])
    return pair, sample.labels[cells]


def compute_label_boxes(labels: np.ndarray, defect_ids: np.ndarray) -> np.ndarray:
    """Return the box around each defect's cells, in pixels: float32 (defect_count, 4)."""
    defect_cells = [np.argwhere(labels == defect_id)[:, ::-1] for defect_id in defect_ids]
    boxes = np.array([[*cells.min(0), *cells.max(0) + 1] for cells in defect_cells], np.float32)
    return MAP_STRIDE * boxes.reshape(-1, 4)


def match_anchors(boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each default box's class (1 defect, 0 background, -1 ignored) and its four offsets."""
    if not len(boxes):
        return np.zeros(len(DEFAULT_BOXES), np.int64), np.zeros_like(DEFAULT_BOXES)
    ious = multibox.compute_iou(multibox.convert_to_corners(DEFAULT_BOXES), boxes)
    ious[ious.argmax(0), np.arange(len(boxes))] += ious.max(0) > BEST_MATCH_IOU
    best_ious = ious.max(1)
    classes = np.where(best_ious > POSITIVE_IOU, 1, np.where(best_ious > NEGATIVE_IOU, -1, 0))
    return classes, multibox.encode_boxes(boxes[ious.argmax(1)], DEFAULT_BOXES)


def compute_multibox_loss(heads: list[Tensor], classes: Tensor, offsets: Tensor) -> Tensor:
    """Return SSD's loss. `classes` is (batch, anchor_count), and `offsets` (batch, anchor_count, 4)."""
    predicted = torch.cat([head.unflatten(1, (6, -1)).flatten(2) for head in heads], 2).transpose(1, 2)
    class_losses = F.cross_entropy(
        predicted[..., 4:].flatten(0, 1), classes.flatten().clamp(min=0), reduction="none"
    )
    positive = classes == 1
    positive_count = max(1, int(positive.sum()))
    hardest = class_losses[classes.flatten() == 0].topk(NEGATIVES_PER_POSITIVE * positive_count).values
    localisation_loss = F.smooth_l1_loss(predicted[positive][:, :4], offsets[positive], reduction="sum")
    confidence_loss = class_losses[positive.flatten()].sum() + hardest.sum()
    return (confidence_loss + LOCALISATION_LOSS_WEIGHT * localisation_loss) / positive_count


class DetectorTask:
    """`resume_state` is the pool of hard negatives: CropPosition's fields, for the false alarm's own cell."""

    def __init__(self, samples: list[DetectorSample], network: nn.Module | None = None):
        self.samples = samples
        self.network: nn.Module = network or CDSSD(SHIPPED, len(KINDS))
        self.resume_state: list[Any] = []
        self.defects = [
            (index, int(label))
            for index, sample in enumerate(samples)
            for label in np.unique(sample.labels)
            if label > 0
        ]

    def choose_crop(self, rng: Rng) -> CropPosition:
        strategy = rng.random()
        index = int(rng.integers(len(self.samples)))
        cell = rng.integers(self.samples[index].labels.shape)
        replay_count = 0
        if strategy < DEFECT_FRACTION and self.defects:
            index, defect_id = self.defects[rng.integers(len(self.defects))]
            cell = rng.choice(np.argwhere(self.samples[index].labels == defect_id))
        elif (
            strategy < DEFECT_FRACTION + HARD_NEGATIVE_FRACTION
            and len(self.resume_state) > MIN_HARD_NEGATIVES
        ):
            index, *cell, replay_count = self.resume_state.pop(rng.integers(len(self.resume_state)))
            # A run may be resumed with fewer sheets.
            index %= len(self.samples)
        offset = rng.integers(CROP_MARGIN_CELLS, CROP_CELLS - CROP_MARGIN_CELLS, 2)
        row, column = np.clip(cell - offset, 0, np.array(self.samples[index].labels.shape) - CROP_CELLS)
        return CropPosition(index, int(row), int(column), replay_count)

    def compute_loss(self, rng: Rng, device: torch.device) -> Tensor:
        """Return the sum of the defect map's, the kind map's and the multibox head's losses."""

        def to_tensor(array: Any) -> Tensor:
            return torch.from_numpy(np.ascontiguousarray(array)).to(device)

        positions = [self.choose_crop(rng) for _ in range(BATCH_SIZE)]
        flipped_axes = tuple(axis for axis in (1, 2) if rng.random() < 0.5)
        crops = [extract_crop(self.samples[index], row, column, rng) for index, row, column, _ in positions]
        pairs, labels = (np.flip(np.stack(part), flipped_axes) for part in zip(*crops, strict=True))

        cell_weights = np.zeros(labels.shape, np.float32)
        cell_kinds = np.zeros(labels.shape, np.int64)
        visible_crop_indices = []
        visible_masks = []
        matches = []
        for crop_index, position in enumerate(positions):
            sample = self.samples[position.sample_index]
            defect_ids = np.setdiff1d(labels[crop_index], [0, IGNORE_LABEL])
            for defect_id in defect_ids:
                mask = labels[crop_index] == defect_id
                cell_weights[crop_index][mask] = mask.sum() ** SIZE_WEIGHT_EXPONENT
                cell_kinds[crop_index][mask] = sample.kinds[defect_id - 1]
                total_cell_count = (sample.labels == defect_id).sum()
                if mask.sum() >= min(MIN_VISIBLE_CELLS, MIN_VISIBLE_FRACTION * total_cell_count):
                    visible_crop_indices.append(crop_index)
                    visible_masks.append(mask)
            matches.append(match_anchors(compute_label_boxes(labels[crop_index], defect_ids)))

        gains = to_tensor(rng.uniform(*GAIN_RANGE, (BATCH_SIZE, 1, 1, 1)).astype(np.float32) / 255)
        page, scan = (
            (to_tensor(images).permute(0, 3, 1, 2) * gains).clamp_(max=1) for images in np.split(pairs, 2, 3)
        )
        *heads, defect_map, kind_logits = self.network(page, scan)
        logits = defect_map[:, 0]
        weights = to_tensor(cell_weights)
        clean = to_tensor(labels == 0)
        weight_sum = weights.sum() + WEIGHT_SUM_OFFSET

        clean_losses = F.softplus(logits) * clean
        total = (F.softplus(-logits) * weights).sum() / weight_sum
        total = total + clean_losses.flatten().topk(HARDEST_CELL_COUNT).values.mean()
        total = total + CLEAN_LOSS_WEIGHT * clean_losses.mean()
        # A verdict depends on each defect's peak logit, and on the peak over the clean cells.
        clean_peaks, clean_peak_indices = logits.masked_fill(~clean, MASKED_LOGIT).flatten(1).max(1)
        total = total + F.softplus(clean_peaks + PEAK_MARGIN).mean()
        if visible_masks:
            defect_logits = logits[visible_crop_indices].masked_fill(~to_tensor(visible_masks), MASKED_LOGIT)
            total = total + F.softplus(PEAK_MARGIN - defect_logits.amax((1, 2))).sum() / BATCH_SIZE
        kind_losses = F.cross_entropy(
            F.interpolate(kind_logits, scale_factor=2.0), to_tensor(cell_kinds), reduction="none"
        )
        total = total + KIND_LOSS_WEIGHT * (kind_losses * weights).sum() / weight_sum
        self.mine_hard_negatives(positions, clean_peaks.tolist(), clean_peak_indices.tolist(), flipped_axes)
        classes, offsets = (to_tensor(np.stack(part)) for part in zip(*matches, strict=True))
        return total + MULTIBOX_LOSS_WEIGHT * compute_multibox_loss(heads, classes, offsets)

    def mine_hard_negatives(
        self,
        positions: list[CropPosition],
        peak_logits: list[float],
        peak_indices: list[int],
        flipped_axes: tuple[int, ...],
    ) -> None:
        """Add each crop's strongest clean cell to the pool. `peak_indices` are flat, in the flipped crops."""
        for position, logit, peak_index in zip(positions, peak_logits, peak_indices, strict=True):
            index, row, column, replay_count = position
            if logit > MIN_HARD_NEGATIVE_LOGIT and replay_count < MAX_REPLAYS:
                row_offset, column_offset = (
                    CROP_CELLS - 1 - offset if axis in flipped_axes else offset
                    for axis, offset in enumerate(divmod(peak_index, CROP_CELLS), 1)
                )
                self.resume_state.append((index, row + row_offset, column + column_offset, replay_count + 1))
        del self.resume_state[:-MAX_HARD_NEGATIVES]
