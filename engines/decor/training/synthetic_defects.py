"""Synthetic defects for training: ink, water and dirt, rendered on a good scan as changes of density."""

from typing import NamedTuple

import cv2
import numpy as np

from calibration.colour_space import WHITE_LEVEL
from engines.decor.network import CELL_PX
from simulator.press import TYPICAL_INKS
from simulator.random_fields import (
    GAMMA,
    Rng,
    blur_image,
    draw_blob,
    draw_log_uniform,
    draw_smooth_noise,
    draw_stroke,
)

RELATIVE_FREQUENCIES = {
    "dust": 5,
    "fibre": 2,
    "small_drip": 2,
    "stray_ink": 2,
    "excess_ink": 2,
    "water": 2,
    "void": 1.5,
    "nozzle": 2,
}
DEFECT_KINDS = tuple(RELATIVE_FREQUENCIES)
DIAMETERS_PX = {
    "small_drip": (3, 10),
    "stray_ink": (8, 60),
    "excess_ink": (10, 90),
    "water": (6, 60),
    "void": (3, 30),
}
# A cell's label is 0 if it is good, its defect's index in DEFECT_KINDS plus 1, or IGNORE_LABEL.
IGNORE_LABEL = 255
# A defect is kept only if it changes MIN_DEFECT_PIXELS pixels by more than MIN_DELTA_E.
MIN_DEFECT_PIXELS = 7
MIN_DELTA_E = 8
PIXELS_PER_ATTEMPT = 2500
# Cells whose mean ΔE exceeds this, and their neighbours, do not count as good.
MAX_GOOD_CELL_DELTA_E = 0.7
# A defect labels at most MAX_LABELLED_CELLS cells, among those with this fraction of its peak ΔE.
MIN_PEAK_FRACTION = 0.6
MAX_LABELLED_CELLS = 8
BLUR_MARGIN_PX = 4
# (4, 3): each ink's RGB density in gamma-encoded levels, relative to its strongest channel.
INK_DENSITIES = (np.log(TYPICAL_INKS) / np.log(TYPICAL_INKS).min(1, keepdims=True)).astype(np.float32)


class SyntheticSample(NamedTuple):
    """`pixels` is uint8 RGB. `labels` (uint8) and `contrasts` (float32, ΔE76) have one value per cell."""

    pixels: np.ndarray
    labels: np.ndarray
    contrasts: np.ndarray


def synthesise_defects(rng: Rng, scan: np.ndarray) -> SyntheticSample:
    """Draw non-overlapping defects on a copy of `scan`, which is (height, width, 3) uint8 RGB."""
    height, width = scan.shape[:2]
    labels = np.zeros((height // CELL_PX, width // CELL_PX), np.uint8)
    sample = SyntheticSample(scan.copy(), labels, np.zeros(labels.shape, np.float32))
    frequencies = np.array(list(RELATIVE_FREQUENCIES.values()))
    is_grey = not np.ptp(scan[::16, ::16], axis=2).any()
    attempt_count = height * width // PIXELS_PER_ATTEMPT
    for kind_index in rng.choice(len(DEFECT_KINDS), attempt_count, p=frequencies / frequencies.sum()):
        kind = DEFECT_KINDS[kind_index]
        coverage = _draw_coverage(rng, kind)
        # The centre is uniform over the scan, so that its edges clip some defects.
        top, left = (rng.integers((height, width)) - np.array(coverage.shape) // 2).tolist()
        region = np.s_[max(top, 0) : top + len(coverage), max(left, 0) : left + coverage.shape[1]]
        before = scan[region]
        coverage = coverage[max(-top, 0) :, max(-left, 0) :][: len(before), : before.shape[1]]
        corner = np.maximum((top, left), 0)
        if labels[_get_cell_slices(corner, coverage.shape)].any():
            continue
        change = coverage[..., None] * (_render_defect(rng, kind, before) - before)
        after = np.clip(before + _apply_scanner_blur(rng, change, is_grey) + 0.5, 0, 255).astype(np.uint8)
        lab = [cv2.cvtColor(pixels.astype(np.float32) / 255, cv2.COLOR_RGB2Lab) for pixels in (before, after)]
        delta_e = np.linalg.norm(lab[1] - lab[0], axis=2)
        if (delta_e > MIN_DELTA_E).sum() >= MIN_DEFECT_PIXELS:
            sample.pixels[region] = after
            _label_cells(rng, sample, corner, delta_e, kind_index + 1)
    return sample


def _get_cell_slices(corner: np.ndarray, shape: tuple[int, ...]) -> tuple[slice, ...]:
    """The cells that overlap the pixel region of `shape` at `corner` (row, column)."""
    return tuple(map(slice, corner // CELL_PX, -(-(corner + shape) // CELL_PX)))


def _label_cells(
    rng: Rng, sample: SyntheticSample, corner: np.ndarray, delta_e: np.ndarray, label: int
) -> None:
    region = _get_cell_slices(corner, delta_e.shape)
    labels = sample.labels[region]
    grid_aligned = np.pad(delta_e, np.column_stack([corner % CELL_PX, -(corner + delta_e.shape) % CELL_PX]))
    cell_delta_e = cv2.resize(grid_aligned, labels.shape[::-1], interpolation=cv2.INTER_AREA)
    labels[cv2.dilate((cell_delta_e > MAX_GOOD_CELL_DELTA_E).astype(np.uint8), None) > 0] = IGNORE_LABEL
    strong_cells = np.argwhere(cell_delta_e >= MIN_PEAK_FRACTION * cell_delta_e.max())
    selected = tuple(rng.permutation(strong_cells)[:MAX_LABELLED_CELLS].T)
    labels[selected] = label
    sample.contrasts[region][selected] = np.sort(delta_e, None)[-MIN_DEFECT_PIXELS:].mean()


def _draw_coverage(rng: Rng, kind: str) -> np.ndarray:
    """The fraction of each pixel that the defect covers, padded by BLUR_MARGIN_PX."""
    if kind == "dust":
        coverage = np.ones(rng.choice([2, 3, 3, 3, 4], 2).tolist(), np.float32)
    elif kind == "nozzle":
        coverage = np.ones((rng.integers(80, 300), rng.choice([1, 1, 1, 2, 3])), np.float32)
    elif kind == "fibre":
        points = rng.normal(0, draw_log_uniform(rng, 4, 20), (rng.integers(2, 5), 2)).cumsum(0)
        points -= points.min(0) - 2
        coverage = draw_stroke(
            tuple((points.max(0) + 3).astype(int).tolist()), points, draw_log_uniform(rng, 0.8, 2.5)
        )
    else:
        side_px = 1.4 * draw_log_uniform(rng, *DIAMETERS_PX[kind])
        aspect = draw_log_uniform(rng, 0.7, 1.4)
        edge_px = draw_log_uniform(rng, 0.7, max(1, side_px / 6))
        coverage = draw_blob(rng, (int(side_px * aspect) + 2, int(side_px / aspect) + 2), edge_px)
    return np.pad(coverage, BLUR_MARGIN_PX)


def _render_defect(rng: Rng, kind: str, pixels: np.ndarray) -> np.ndarray:
    """The levels of `pixels` at full coverage by the defect."""
    paper_level = WHITE_LEVEL * rng.uniform(0.88, 1)
    density = np.log(paper_level / np.maximum(pixels, 4, dtype=np.float32))
    ink = INK_DENSITIES[rng.integers(4)] * rng.uniform(0.8, 1.2, 3).astype(np.float32)
    if kind in ("dust", "fibre"):
        is_pale = rng.random() < 0.15
        density = density * rng.uniform(0, 0.3) if is_pale else density + draw_log_uniform(rng, 0.3, 2)
    elif kind in ("small_drip", "stray_ink") or (kind == "nozzle" and rng.random() < 0.15):
        ink = ink + INK_DENSITIES[rng.integers(4)] * rng.uniform(0, 1) * (rng.random() < 0.3)
        density = density + ink * draw_log_uniform(rng, 0.2, 1.3)
    elif kind == "excess_ink":
        density = density * draw_log_uniform(rng, 1.2, 2.4) + rng.uniform(0, 0.1)
    elif kind == "water":
        density = blur_image(density, rng.uniform(0, 2.5)) * rng.uniform(0.25, 0.8)
    elif kind == "void":
        density = density * rng.uniform(0, 0.25)
    else:
        # A blocked nozzle. Removing more than `ink_amount` would make a channel's density negative.
        ink_amount = np.maximum((density / ink).min(2, keepdims=True), 0)
        density = density - ink * ink_amount * rng.uniform(0.3, 1)
    if min(pixels.shape[:2]) > 20 and rng.random() < 0.3:
        mottle = draw_smooth_noise(rng, pixels.shape[1::-1], rng.uniform(2, 8))
        density = density * (1 + 0.15 * mottle[..., None])
    return paper_level * np.exp(-density)


def _apply_scanner_blur(rng: Rng, change: np.ndarray, is_grey: bool) -> np.ndarray:
    """Lens blur acts on linear light, which lowers a dark spot's contrast. JPEG also blurs chroma."""
    change = blur_image(change.astype(np.float32), rng.uniform(0.3, 0.9)) * rng.uniform(1 / GAMMA + 0.3, 1)
    luma = change.mean(2, keepdims=True)
    return luma if is_grey else luma + blur_image(change - luma, rng.choice([0, 0.9]))
