"""Training the affinity model, the perceptron that groups the fragments of the defect map into defects.

Its examples come from growing each simulated defect from its strongest fragment, as inspection does.
"""

from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from calibration.atomic_write import open_atomic
from engines.detection import multibox
from engines.detection.detector import SEED_LOGIT, DetectorOutput
from engines.detection.grouping import LINE_DIRECTIONS, Candidate
from engines.evaluation.metrics import pad_boxes
from engines.training.datasets.simulated import DetectorSample
from simulator.defects import KINDS
from simulator.random_fields import Rng, draw_log_uniform

HIDDEN_WIDTHS = (96, 48)
BATCH_SIZE = 512
PEAK_LEARNING_RATE = 5e-3
FINE_TUNING_LEARNING_RATE = 2e-4
# Training sheets are inspected at 100 to 150 dpi, most of them at 100.
PX_PER_MM = 4.2
MIN_CONTAINED_FRACTION = 0.7
REPEAT_PROBABILITY = 0.25
REPEAT_GAP_RANGE_MM = (4, 40)
REPEAT_JITTER_PX = 8
# Added to boxes so that, as in evaluation, a pixel or two matters little to a thin one.
BOX_PADDING_MM = np.array([0, 0, 3, 3])
# An example's weight is the minimum plus the log of the factor by which it would grow the box's area.
MIN_WEIGHT = 0.1
MAX_LOG_GROWTH = 1.5
MAX_ITERATIONS = 6
MAX_EXAMPLES_PER_ITERATION = 40


def find_defect_id(fragment: Candidate, sample: DetectorSample) -> int:
    """Return the ID of the defect whose cells `fragment` covers, or else whose box contains it, or 0."""
    labels = sample.labels[tuple(np.minimum(fragment.cells, np.array(sample.labels.shape) - 1).T)]
    if (labels > 0).any():
        return int(np.bincount(labels[labels > 0]).argmax())
    intersections = multibox.compute_intersections(fragment.box[None], pad_boxes(sample.boxes.tolist()))[0]
    fractions = intersections / multibox.compute_areas(fragment.box)
    return int(fractions.argmax()) + 1 if fractions.max(initial=0) > MIN_CONTAINED_FRACTION else 0


def add_repeated_defects(
    fragments: list[Candidate], sample: DetectorSample, rng: Rng
) -> tuple[list[Candidate], np.ndarray]:
    """Copy some defects nearby, as a roller repeats a mark. Returns all fragments and their defect IDs."""
    defect_ids = [find_defect_id(fragment, sample) for fragment in fragments]
    for defect_id, (box, kind) in enumerate(zip(sample.boxes, sample.kinds, strict=True), 1):
        if KINDS[kind] not in LINE_DIRECTIONS and rng.random() < REPEAT_PROBABILITY:
            shift = rng.normal(0, REPEAT_JITTER_PX, 2) * rng.integers(2)
            axis = rng.integers(2)
            gap_px = PX_PER_MM * draw_log_uniform(rng, *REPEAT_GAP_RANGE_MM)
            shift[axis] = rng.choice([-1, 1]) * (box[axis + 2] - box[axis] + gap_px)
            copies = [
                replace(fragment, box=fragment.box + np.tile(shift.round(), 2))
                for fragment, fragment_defect_id in zip(fragments, defect_ids, strict=True)
                if fragment_defect_id == defect_id
            ]
            fragments = fragments + copies
            defect_ids += [len(sample.boxes) + defect_id] * len(copies)
    return fragments, np.array(defect_ids)


def compute_example_weights(group_box_mm: np.ndarray, fragment_boxes_mm: np.ndarray) -> np.ndarray:
    merged = np.minimum(fragment_boxes_mm, group_box_mm)
    merged[:, 2:] = np.maximum(fragment_boxes_mm, group_box_mm)[:, 2:]
    growth = multibox.compute_areas(merged + BOX_PADDING_MM) / multibox.compute_areas(
        group_box_mm + BOX_PADDING_MM
    )
    return MIN_WEIGHT + np.log(growth).clip(0, MAX_LOG_GROWTH)


def collect_examples(sample: DetectorSample, maps: DetectorOutput, rng: Rng) -> list[np.ndarray]:
    """Return a float32 array for each growth step. A row is the features, the 0-or-1 target and a weight."""
    fragments, defect_ids = add_repeated_defects(maps.extract_fragments(SEED_LOGIT), sample, rng)
    if not fragments:
        return []
    grouper = maps.create_grouper(fragments, KINDS, PX_PER_MM)
    examples = []
    for seed_index in np.flatnonzero(grouper.logits > 0):
        defect_id = defect_ids[seed_index]
        members = added = np.array([seed_index])
        for iteration in range(MAX_ITERATIONS if grouper.is_unassigned[seed_index] else 0):
            grouper.is_unassigned[added] = False
            neighbours, features = grouper.compute_pair_features(members)
            if not defect_id:
                # How false alarms are grouped doesn't matter, so long as they absorb no defect.
                on_defect = defect_ids[neighbours] > 0
                neighbours = neighbours[on_defect]
                features = features[on_defect]
            same_defect = defect_ids[neighbours] == defect_id
            weights = compute_example_weights(grouper.get_bounds_mm(members), grouper.boxes_mm[neighbours])
            rows = np.c_[features, same_defect, weights].astype(np.float32)
            examples.append(rng.permutation(rows)[:MAX_EXAMPLES_PER_ITERATION])
            if not same_defect.any():
                break
            # Roughly nearest first, which is the order in which the perceptron adds them.
            noisy_weights = weights[same_defect] + rng.normal(0, 0.1, same_defect.sum())
            added = neighbours[same_defect][np.argsort(noisy_weights)]
            if iteration < MAX_ITERATIONS - 2:
                added = added[: rng.integers(len(added)) + 1]
            members = np.r_[members, added]
        if defect_id:
            grouper.is_unassigned[defect_ids == defect_id] = False
    return examples


def train_affinity_model(
    examples: np.ndarray, step_count: int, file: Path, seed: int = 0, initial_file: Path | None = None
) -> None:
    """Fit the perceptron to rows of `collect_examples`, from `initial_file` if given, and write `file`."""
    torch.manual_seed(seed)
    features, targets, weights = torch.from_numpy(examples).split([examples.shape[1] - 2, 1, 1], 1)
    widths = (features.shape[1], *HIDDEN_WIDTHS, 1)
    layers = [nn.Linear(*pair) for pair in pairwise(widths)]
    if initial_file:
        with np.load(initial_file) as initial:
            for index, layer in enumerate(layers):
                state = {"weight": initial[f"weights_{index}"].T, "bias": initial[f"bias_{index}"]}
                layer.load_state_dict({name: torch.from_numpy(array) for name, array in state.items()})
    network = nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2])
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
    peak_rate = FINE_TUNING_LEARNING_RATE if initial_file else PEAK_LEARNING_RATE
    for step in range(step_count):
        optimiser.param_groups[0]["lr"] = peak_rate * (1 - step / step_count)
        rows = torch.randint(len(features), (BATCH_SIZE,))
        optimiser.zero_grad()
        F.binary_cross_entropy_with_logits(network(features[rows]), targets[rows], weights[rows]).backward()
        optimiser.step()
    arrays: dict[str, Any] = {}
    for index, layer in enumerate(layers):
        arrays[f"weights_{index}"] = layer.weight.data.T.numpy()
        arrays[f"bias_{index}"] = layer.bias.data.numpy()
    with open_atomic(file) as stream:
        np.savez(stream, kinds=KINDS, **arrays)
