"""Finds the gaps between boards on a dark belt, and fills them so that a board's end is not scored as a mark.

Only a straight end that spans the scan is filled. A notch, a hole or a broken corner remains.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from pydantic import BaseModel, ConfigDict
from scipy import ndimage, stats

from engines.decor.network import CELL_PX

SAMPLED_COLUMN_COUNT = 64
# The belt must fill this fraction of an outermost column, and have under this fraction of the boards' level.
MIN_BELT_FRACTION = 0.75
MAX_BELT_TO_BOARD = 0.3
# Rows under this fraction of the belt's level are unlit or lost lines, not a gap.
MIN_GAP_TO_BELT = 0.5
# Between two boards, a narrower gap is a crack.
MIN_GAP_ROWS = 32
# The fraction of a gap's row that may be lighter than the belt, and of an end that may deviate from a line.
MAX_OUTLIER_FRACTION = 0.1
MAX_END_SLOPE = 0.1
# An end is blurred and rough within this distance of its line, so these rows are filled too.
END_MARGIN_PX = 4


class Belt(BaseModel):
    """Grey levels: the belt's median, and the level above which a pixel is part of a board."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    level: float
    min_board_level: float


def estimate_belt(images: Sequence[np.ndarray], border_columns: Sequence[np.ndarray]) -> Belt | None:
    """Returns None unless one of `border_columns` shows a belt that is much darker than `images`.

    Each border column is (row_count, channel_count), concatenated over the scans. All are uint8.
    """
    board_level = np.median(np.concatenate([_sample_columns(image)[1].ravel() for image in images]))
    for column in border_columns:
        levels = column.mean(1)
        if np.mean(levels < MAX_BELT_TO_BOARD * board_level) >= MIN_BELT_FRACTION:
            level = np.median(levels)
            return Belt(level=level, min_board_level=(level + board_level) / 2)
    return None


def fill_gaps(pixels: np.ndarray, belt: Belt) -> tuple[np.ndarray, np.ndarray] | None:
    """Return `pixels` with each board reflected about its ends, and a mask of the cells outside the boards.

    Returns None if there is no gap or no board, or if an end is not straight.
    """
    height, width = pixels.shape[:2]
    columns, levels = _sample_columns(pixels)
    is_board = levels > belt.min_board_level
    is_empty = np.pad(is_board.mean(1) < MAX_OUTLIER_FRACTION, MIN_GAP_ROWS, "edge")
    is_gap = ndimage.binary_opening(is_empty, np.ones(MIN_GAP_ROWS))[MIN_GAP_ROWS:-MIN_GAP_ROWS]
    if not 0 < is_gap.sum() < height or np.median(levels[is_gap]) < MIN_GAP_TO_BELT * belt.level:
        return None
    spans = [rows for (rows,) in ndimage.find_objects(ndimage.label(~is_gap)[0])]
    boundaries = [0, *((above.stop + below.start) // 2 for above, below in pairwise(spans)), height]
    filled = np.empty_like(pixels)
    is_filled = np.empty((height, width), bool)
    for span, (start, stop) in zip(spans, pairwise(boundaries), strict=True):
        top_inset, bottom_inset = (
            _fit_end(rows, columns, width) if has_end else np.zeros(width, int)
            for rows, has_end in (
                (is_board[span], span.start > 0),
                (is_board[span][::-1], span.stop < height),
            )
        )
        if top_inset is None or bottom_inset is None:
            return None
        top = np.clip(span.start + top_inset, 0, height - 1)
        length = np.clip(span.stop - bottom_inset - top, 1, height - top)
        target_rows = np.arange(start, stop)[:, None]
        phase = (target_rows - top) % (2 * length)
        source_rows = top + np.minimum(phase, 2 * length - 1 - phase)
        filled[start:stop] = pixels[source_rows, np.arange(width)]
        is_filled[start:stop] = source_rows != target_rows
    for axis, side in enumerate((height, width)):
        is_filled = np.logical_and.reduceat(is_filled, np.arange(0, side, CELL_PX), axis)
    return filled, is_filled


def _sample_columns(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The indices of SAMPLED_COLUMN_COUNT columns, and their grey levels."""
    columns = np.linspace(0, pixels.shape[1] - 1, SAMPLED_COLUMN_COUNT).round().astype(int)
    return columns, pixels[:, columns].mean(2)


def _fit_end(is_board: np.ndarray, columns: np.ndarray, width: int) -> np.ndarray | None:
    """For each of `width` columns, the number of rows to fill from the first row of `is_board`.

    `is_board` is sampled at `columns`. Returns None if the end is not straight.
    """
    window = is_board[: int(MAX_END_SLOPE * width) + END_MARGIN_PX]
    has_board = window.any(0)
    if has_board.sum() < max(2, (1 - MAX_OUTLIER_FRACTION) * is_board.any(0).sum()):
        return None
    insets = window.argmax(0)[has_board]
    slope, intercept = stats.siegelslopes(insets, columns[has_board])
    line = slope * np.arange(width) + intercept
    if np.mean(np.abs(line[columns[has_board]] - insets) > END_MARGIN_PX) > MAX_OUTLIER_FRACTION:
        return None
    return np.ceil(line).astype(int) + END_MARGIN_PX
