"""The tone check of a line without a colour table: paper must read light, and solid black dark."""

from functools import reduce

import numpy as np

from engines.checks.base import Violation
from engines.checks.sheet_colour import MIN_AREA_MM2
from engines.imaging import ops
from engines.registration.aligner import AlignedScan
from engines.runtime.device_array import Array, all_to_host, to_host
from engines.runtime.kernel import kernel

MIN_PAPER_LEVEL = 110
MAX_BLACK_LEVEL = 130
# The artwork levels that count as bare paper and as solid black.
MIN_WHITE_ARTWORK_LEVEL = 230
MAX_BLACK_ARTWORK_LEVEL = 40
SAMPLE_STRIDE_PX = 3


@kernel
def sample_tones(rendered: Array, scan: Array, valid_mask: Array) -> list[Array]:
    """Return counts, the scan's uint8 samples with channels first, and the bool masks of paper and black.

    The counts are (2, 2): for paper and for black, the samples, and the most that any channel has off limits.
    """
    samples = np.s_[::SAMPLE_STRIDE_PX, ::SAMPLE_STRIDE_PX]
    artwork = ops.split_channels(rendered[samples])
    levels = np.stack(ops.split_channels(scan[samples]))
    valid = valid_mask[samples] > 0
    paper = valid & (ops.erode(reduce(np.minimum, artwork), (3, 3)) > MIN_WHITE_ARTWORK_LEVEL)
    black = valid & (ops.dilate(reduce(np.maximum, artwork), (3, 3)) < MAX_BLACK_ARTWORK_LEVEL)
    counts = [
        np.stack([mask.sum(), (mask & is_off_limits).sum((1, 2)).max()])
        for mask, is_off_limits in ((paper, levels < MIN_PAPER_LEVEL), (black, levels > MAX_BLACK_LEVEL))
    ]
    return [np.stack(counts), levels, paper, black]


def find_tone_fault(aligned: AlignedScan) -> list[Violation]:
    """Return a violation over the whole page if the median of paper or of solid black is off limits."""
    counts, *samples = sample_tones(aligned.page.rendered, aligned.scan, aligned.valid_mask)
    sample_counts, off_limit_counts = to_host(counts).T
    min_sample_count = MIN_AREA_MM2 * (aligned.px_per_mm / SAMPLE_STRIDE_PX) ** 2
    is_paper_dark, is_black_light = (sample_counts > min_sample_count) & (
        2 * off_limit_counts > sample_counts
    )
    if not (is_paper_dark or is_black_light):
        return []
    levels, paper, black = all_to_host(*samples)
    box = np.array([0, 0, *aligned.page.rendered_size])
    if is_paper_dark:
        detail = "bare paper reads dark: check the paper and the lamp, or calibrate colour"
        return [Violation("wrong_colour", box, np.median(levels[:, paper], 1).min(), MIN_PAPER_LEVEL, detail)]
    detail = "solid black reads light: check the inks"
    return [Violation("faded_ink", box, np.median(levels[:, black], 1).max(), MAX_BLACK_LEVEL, detail)]
