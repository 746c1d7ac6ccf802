"""Defect candidates from the detector's output maps.

A fragment is a connected set of cells, and a candidate is a group of fragments.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import compress
from typing import NamedTuple

import cv2
import numpy as np
from scipy import special

from engines.detection import multibox
from engines.detection.cells import (
    MAP_STRIDE,
    concatenate_cells,
    convert_to_cells,
    crop_cell_pixels,
    find_connected_components,
    pad_cells,
    rasterise_cells,
)
from engines.detection.grouping import (
    ACROSS,
    DOWN,
    LINE_DIRECTIONS,
    OTHER,
    Candidate,
    FragmentGrouper,
    load_affinity_model,
)
from engines.imaging.tiling import download_finite, run_on_pair_on_device
from engines.runtime.base import Graph
from engines.runtime.device_array import Array, DeviceArray, all_to_host
from engines.runtime.finite import require_finite
from engines.runtime.kernel import kernel

OUTPUT_NAMES = (*multibox.HEAD_STRIDES, "defects", "kinds")
# A line is separated from its component if it is longer than twice its width plus this.
MIN_LINE_LENGTH_CELLS = 12
# Hysteresis: a fragment with no cell above `SEED_LOGIT` cannot start a defect,
# but above `WEAK_LOGIT` it may extend a line or a spray.
SEED_LOGIT = -0.7
WEAK_LOGIT = -2.5
# A strong defect has a halo of a few cells. To exclude it, the threshold rises by this times the local peak.
CORE_FRACTION = 0.4
PEAK_KERNEL = np.ones((7, 7), np.uint8)
MAX_FRAGMENTS = 2000
NMS_MAX_IOU = 0.3
NMS_MAX_BOXES = 500
# Up to this many cells are gathered on a GPU. For more, the whole images are downloaded.
CELL_BATCH_SIZE = 2048


def find_peaks(cell_sets: list[np.ndarray], logits: np.ndarray) -> np.ndarray:
    """Return the highest of the (rows, columns) `logits` in each of `cell_sets`."""
    if not cell_sets:
        return np.empty(0)
    cells, start_indices = concatenate_cells(cell_sets)
    return np.maximum.reduceat(logits[tuple(cells.T)], start_indices)


def select_strongest(cell_sets: list[np.ndarray], logits: np.ndarray) -> list[np.ndarray]:
    """Return up to `MAX_FRAGMENTS` of `cell_sets`, by descending peak in `logits`."""
    order = np.argsort(-find_peaks(cell_sets, logits), kind="stable")
    return [cell_sets[index] for index in order[:MAX_FRAGMENTS]]


def decode_detections(outputs: dict[str, np.ndarray]) -> np.ndarray:
    """Return the multibox heads' (n, 4) positive boxes in pixels, after non-maximum suppression."""
    head_boxes = []
    head_scores = []
    for name, stride in multibox.HEAD_STRIDES.items():
        # Per anchor: four box offsets, the background logit and the defect logit.
        predictions = outputs[name].reshape(6, -1).T
        positive = np.flatnonzero(predictions[:, 5] > predictions[:, 4])
        _, rows, columns = outputs[name].shape
        default_boxes = multibox.generate_anchors(rows, columns, stride, indices=positive)
        head_boxes.append(multibox.decode_boxes(predictions[positive, :4], default_boxes))
        head_scores.append(predictions[positive, 5] - predictions[positive, 4])
    boxes = np.vstack(head_boxes)
    return boxes[
        multibox.suppress_non_maxima(boxes, np.concatenate(head_scores), 0, NMS_MAX_IOU, NMS_MAX_BOXES)
    ]


@kernel
def gather_cells(
    expected: Array, scan: Array, kind_logits: Array, cells: Array, kind_indices: Array
) -> list[Array]:
    """Return `crop_cell_pixels`, and the (cell_count, kind_count) logits at the flat `kind_indices`."""
    return [
        crop_cell_pixels(expected, scan, cells),
        kind_logits.reshape(len(kind_logits), -1).take(kind_indices, 1).T,
    ]


class CellTable(NamedTuple):
    """What the host knows of some cells. Each array has a row for each."""

    # Flat indices in the defect map.
    indices: np.ndarray
    # See `crop_cell_pixels`.
    pixels: np.ndarray
    kind_probabilities: np.ndarray


class DetectorOutput:
    """Runs the detector on a pair of (height, width, 3) uint8 images, and holds its outputs.

    `logits` is the (rows, columns) float32 defect map, without the cells that cover only padding.
    The images and the other heads stay on the runtime until they are read.
    """

    def __init__(self, detector: Graph, kinds: tuple[str, ...], expected: Array, scan: Array):
        self.detector = detector
        self.kinds = kinds
        self.expected = expected
        self.scan = scan
        self.tensors = run_on_pair_on_device(detector, expected, scan)
        rows, columns = (-(-length_px // MAP_STRIDE) for length_px in scan.shape[:2])
        self._preloaded: CellTable | None = None
        self._host_heads: dict[str, np.ndarray] = {}
        self.logits = self.read_head("defects")[0, :rows, :columns].copy()

    @cached_property
    def direction_one_hot(self) -> np.ndarray:
        return np.eye(3)[[LINE_DIRECTIONS.get(kind, OTHER) for kind in self.kinds]]

    def read_head(self, name: str) -> np.ndarray:
        """Return a whole output on the host. Raise `EngineError` if it is not finite."""
        if name not in self._host_heads:
            self._host_heads |= download_finite({name: self.tensors[name]})
        return self._host_heads[name]

    def read_cells(self, cells: np.ndarray) -> CellTable:
        """Return a row for each of `cells`. If they were not preloaded, this downloads the whole images."""
        indices = cells @ (self.logits.shape[1], 1)
        if table := self._preloaded:
            rows = table.indices.searchsorted(indices)
            if (table.indices.take(rows, mode="clip") == indices).all():
                return CellTable(indices, table.pixels[rows], table.kind_probabilities[rows])
        return self._gather_cells(indices, is_batched=False)

    def preload_cells(self, indices: np.ndarray) -> None:
        """Download the cells at the ascending flat `indices` and the multibox heads in one batch."""
        is_batched = isinstance(self.scan, DeviceArray) and len(indices) <= CELL_BATCH_SIZE
        self._preloaded = self._gather_cells(
            indices, is_batched, *map(self.tensors.get, multibox.HEAD_STRIDES)
        )

    def _gather_cells(self, indices: np.ndarray, is_batched: bool, *also_downloaded: Array) -> CellTable:
        cells = convert_to_cells(indices, self.logits.shape[1])
        expected, scan, kinds = self.expected, self.scan, self.tensors["kinds"]
        if is_batched:
            cells = pad_cells(cells, CELL_BATCH_SIZE)
        else:
            expected, scan, kinds, *_ = all_to_host(expected, scan, kinds, *also_downloaded)
        # The `kinds` map has twice the stride of `logits`.
        kind_indices = cells // 2 @ np.array([kinds.shape[2], 1], np.int32)
        gathered = gather_cells(expected, scan, kinds, cells, kind_indices)
        pixels, kind_logits, *_ = all_to_host(*gathered, *also_downloaded)
        kind_logits = kind_logits[: len(indices)]
        require_finite({"kinds": kind_logits})
        return CellTable(indices, pixels[: len(indices)], special.softmax(kind_logits, 1))

    def compute_kind_probabilities(self, cells: np.ndarray) -> np.ndarray:
        """Return (cell_count, kind_count) probabilities."""
        return self.read_cells(cells).kind_probabilities

    def create_candidates(self, cell_sets: list[np.ndarray]) -> list[Candidate]:
        cells, start_indices = concatenate_cells(cell_sets)
        logits = self.logits[tuple(cells.T)]
        points = cells[:, ::-1]
        boxes = MAP_STRIDE * np.hstack(
            [np.minimum.reduceat(points, start_indices), np.maximum.reduceat(points, start_indices) + 1]
        )
        votes = special.expit(logits)[:, None] * self.compute_kind_probabilities(cells)
        kinds = [self.kinds[index] for index in np.add.reduceat(votes, start_indices).argmax(1)]
        peaks = np.maximum.reduceat(logits, start_indices).tolist()
        return list(map(Candidate, boxes, cell_sets, peaks, kinds))

    def split_lines(self, cells: np.ndarray) -> list[np.ndarray]:
        """Split a component into fragments, so that a line defect that crosses it becomes a separate one."""
        if len(cells) <= MIN_LINE_LENGTH_CELLS or np.ptp(cells, 0).max() <= MIN_LINE_LENGTH_CELLS:
            return [cells]
        lines = []
        directions = (self.compute_kind_probabilities(cells) @ self.direction_one_hot).argmax(1)
        for direction in (DOWN, ACROSS):
            on_line = directions == direction
            line = cells[on_line]
            width = len(np.unique(line[:, 1 - direction]))
            if len(line) and np.ptp(line[:, direction]) > MIN_LINE_LENGTH_CELLS + 2 * width:
                lines.append(line)
                cells = cells[~on_line]
                directions = directions[~on_line]
        if not lines:
            return [cells]
        return [
            component + part.min(0)
            for part in (*lines, cells)
            if len(part)
            for component in find_connected_components(rasterise_cells(part - part.min(0)))
        ]

    def extract_fragments(self, seed_logit: float) -> list[Candidate]:
        """Return the fragments, strongest first, including the weak ones with no cell above `seed_logit`."""
        indices = np.flatnonzero(self.logits > min(WEAK_LOGIT, seed_logit))
        if not len(indices):
            return []
        self.preload_cells(indices)
        weak = find_connected_components(self.logits > WEAK_LOGIT)
        weak = list(compress(weak, find_peaks(weak, self.logits) <= seed_logit))
        local_peaks = cv2.dilate(self.logits, PEAK_KERNEL).take(indices)
        core_mask = np.zeros(self.logits.shape, bool)
        # `seed_logit` affects only weak peaks, so that a defect's extent and score don't depend on it.
        core_logits = SEED_LOGIT + CORE_FRACTION * local_peaks.clip(0)
        core_logits[local_peaks <= SEED_LOGIT] = seed_logit
        core_mask.put(indices, self.logits.take(indices) > core_logits)
        components = select_strongest(find_connected_components(core_mask) + weak, self.logits)
        fragments = [fragment for cells in components for fragment in self.split_lines(cells)]
        return self.create_candidates(select_strongest(fragments, self.logits))

    def create_grouper(
        self, fragments: list[Candidate], kinds: Sequence[str], px_per_mm: float
    ) -> FragmentGrouper:
        """Return a grouper for `fragments`, with the kind probabilities in the order of `kinds`."""
        cells, start_indices = concatenate_cells([fragment.cells for fragment in fragments])
        _, pixels, kind_probabilities = self.read_cells(cells)
        differences = (pixels[:, 1].astype(np.float32) - pixels[:, 0]).reshape(len(cells), -1, 3)
        mean_differences = np.full(MAP_STRIDE**2, MAP_STRIDE**-2, np.float32) @ differences
        cell_features = np.column_stack(
            [np.ones(len(cells)), mean_differences, kind_probabilities @ np.equal.outer(self.kinds, kinds)]
        )
        weighted_features = special.expit(self.logits[tuple(cells.T)])[:, None] * cell_features
        feature_sums = np.add.reduceat(weighted_features, start_indices)
        detector_boxes = decode_detections({name: self.read_head(name) for name in multibox.HEAD_STRIDES})
        return FragmentGrouper(fragments, feature_sums, detector_boxes, px_per_mm)

    def extract_candidates(self, min_logit: float, px_per_mm: float) -> Iterator[Candidate]:
        """Yield every candidate with a cell above `min_logit`. Fragments are grouped strongest first."""
        if self.logits.max() <= min_logit:
            return
        fragments = self.extract_fragments(min(SEED_LOGIT, min_logit))
        grouper = self.create_grouper(fragments, load_affinity_model()["kinds"].tolist(), px_per_mm)
        for index, fragment in enumerate(fragments):
            if fragment.logit > min_logit and grouper.is_unassigned[index]:
                members = grouper.grow_group(index)
                if len(members) == 1:
                    yield fragment
                else:
                    yield from self.create_candidates(
                        [np.vstack([fragments[member].cells for member in members])]
                    )
