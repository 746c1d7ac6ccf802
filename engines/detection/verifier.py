"""The verifier: a second network that rescores each uncertain candidate from a few patches of it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from engines.decision.rule import blend_logits, is_verified
from engines.detection.cells import concatenate_cells, crop_patches, pad_cells
from engines.detection.detector import DetectorOutput
from engines.detection.grouping import Candidate
from engines.runtime.base import Graph, ShapeRanges
from engines.runtime.device_array import Array, DeviceArray, all_to_host
from engines.runtime.finite import require_finite
from engines.runtime.kernel import kernel

PATCH_SIZE_PX = 46
MAX_PATCHES = 6
PATCH_SHAPE = (PATCH_SIZE_PX, PATCH_SIZE_PX, 3)
# The minimum, typical and maximum batch. Each patch is run in two orientations.
PATCH_SHAPE_RANGES: ShapeRanges = dict.fromkeys(
    ("page", "scan"), ((2, *PATCH_SHAPE), (4, *PATCH_SHAPE), (2 * MAX_PATCHES, *PATCH_SHAPE))
)
MIN_SPACING_CELLS = 4
MIN_PATCH_LOGIT = -1
# This many candidates are verified with one synchronisation. The inspector may stop before it reads the rest.
CANDIDATE_BATCH_SIZE = 16


def select_patch_cells(candidate: Candidate, logits: np.ndarray) -> np.ndarray:
    """Return up to `MAX_PATCHES` cells of `candidate`, as (n, 2): the strongest in `logits`, spaced apart."""
    cells = candidate.cells[np.argsort(-logits[tuple(candidate.cells.T)])]
    spacing = max(MIN_SPACING_CELLS, np.ptp(cells, axis=0).max() // 10)
    selected = [cells[0]]
    cells = cells[logits[tuple(cells.T)] > MIN_PATCH_LOGIT]
    while len(selected) < MAX_PATCHES:
        cells = cells[np.abs(cells - selected[-1]).max(1) > spacing]
        if not len(cells):
            break
        selected.append(cells[0])
    return np.array(selected)


def append_rotations(patches: Array) -> Array:
    """Return the (n, *PATCH_SHAPE) `patches`, followed by their rotations by 180°."""
    return np.concatenate([patches, patches[:, ::-1, ::-1]])


@kernel
def crop_patch_batch(expected: Array, scan: Array, cells: Array) -> list[Array]:
    return [append_rotations(crop_patches(image, cells, PATCH_SIZE_PX)) for image in (expected, scan)]


def run_batches(verifier: Graph, batches: Sequence[Sequence[Array]]) -> np.ndarray:
    """Return a logit for each pair of patches in `batches`, which are from `append_rotations`.

    It is the mean over the pair and its rotation, whose errors partly cancel.
    """
    outputs = all_to_host(*(verifier.run_on_device(page=page, scan=scan)["logits"] for page, scan in batches))
    logits = np.concatenate([output.reshape(2, -1).mean(0) for output in outputs])
    require_finite({"logits": logits})
    return logits


def predict_patch_logits(verifier: Graph, page_patches: np.ndarray, scan_patches: np.ndarray) -> np.ndarray:
    """Return a logit for each of up to `MAX_PATCHES` pairs of (n, *PATCH_SHAPE) uint8 patches."""
    return run_batches(verifier, [(append_rotations(page_patches), append_rotations(scan_patches))])


def predict_cell_logits(verifier: Graph, output: DetectorOutput, cells: np.ndarray) -> np.ndarray:
    """Return the logit of the patch at each of `cells`."""
    cell_batches = [cells[start : start + MAX_PATCHES] for start in range(0, len(cells), MAX_PATCHES)]
    if isinstance(output.scan, DeviceArray):
        cell_batches = [pad_cells(batch, MAX_PATCHES) for batch in cell_batches]
    batches = [crop_patch_batch(output.expected, output.scan, batch) for batch in cell_batches]
    return run_batches(verifier, batches)[: len(cells)]


def verify_candidates(
    verifier: Graph, candidates: Iterator[Candidate], output: DetectorOutput
) -> Iterator[Candidate]:
    """Yield each candidate with a logit that combines the detector's, the verifier's and its area."""
    while batch := list(islice(candidates, CANDIDATE_BATCH_SIZE)):
        if uncertain := [index for index, candidate in enumerate(batch) if is_verified(candidate.logit)]:
            cells, start_indices = concatenate_cells(
                [select_patch_cells(batch[index], output.logits) for index in uncertain]
            )
            patch_logits = np.split(predict_cell_logits(verifier, output, cells), start_indices[1:])
            for index, logits in zip(uncertain, patch_logits, strict=True):
                candidate = batch[index]
                # The mean, not the maximum, because one patch of a long edge may resemble a defect by chance.
                logit = blend_logits(candidate.logit, logits.mean(), len(candidate.cells))
                batch[index] = replace(candidate, logit=logit)
        yield from batch
