"""A background model that classifies each scan line as bare belt or sheet.

A brightness threshold would miss sheets that are darker than the belt. A line is background if it matches the
belt's profile across the scanner, stripes included, at some lateral shift.
"""

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from engines.imaging.raster import MM_PER_INCH

CELL_MM = 0.5
MAX_SHIFT_CELLS = 8
# Fewer mismatched cells in a line are treated as dirt.
MIN_SHEET_WIDTH_CELLS = 20
LINES_PER_PROFILE = 10
# A cell's tolerance is the sum of these three terms. Levels are on a scale of 0 to 255.
TOLERANCE_LEVELS = 1
TOLERANCE_FRACTION = 0.03
TOLERANCE_SIGMAS = 3

# Limits for learning the belt without `belt_scan`.
SIDE_CELLS = 6
MAX_BELT_LEVEL = 175
# Vignetting darkens the sides, which may also show only a dark stripe.
MAX_MIDDLE_TO_SIDE_RATIO = 1.6
MIN_MIDDLE_TO_SIDE_RATIO = 0.85
SIDE_TOLERANCE_LEVELS = 2
MAX_RELATIVE_NOISE = 0.12


def downsample_to_cells(lines: np.ndarray, dpi: float) -> np.ndarray:
    """Average (height, width, channels) integer lines to (height, cells, channels) float32 in [0, 255]."""
    cell_count = max(1, min(lines.shape[1], round(lines.shape[1] * MM_PER_INCH / dpi / CELL_MM)))
    levels = lines.astype(np.float32) * np.float32(255 / np.iinfo(lines.dtype).max)
    cells = cv2.resize(levels, (cell_count, len(lines)), interpolation=cv2.INTER_AREA)
    return cells.reshape(len(lines), cell_count, -1)


class BackgroundModel:
    def __init__(self, belt_cells: np.ndarray) -> None:
        """`belt_cells` is some lines of bare belt, from `downsample_to_cells`."""
        self._noise_sigma = float(np.median(belt_cells.std(0)))
        self._update_lines: list[np.ndarray] = []
        self._fit_profile(belt_cells)

    @classmethod
    def fit_if_plausible(cls, cells: np.ndarray) -> "BackgroundModel | None":
        """None unless the lines are dark, consistent, and about as bright in the middle as at the sides."""
        model = cls(cells)
        grey = model.profile.mean(1)
        middle = grey[len(grey) // 4 : len(grey) - len(grey) // 4]
        sides = np.r_[grey[:SIDE_CELLS], grey[-SIDE_CELLS:]]
        is_plausible = (
            np.median(middle) <= MAX_BELT_LEVEL
            and np.percentile(middle, 20) <= MAX_MIDDLE_TO_SIDE_RATIO * sides.max() + SIDE_TOLERANCE_LEVELS
            and np.percentile(middle, 80) >= MIN_MIDDLE_TO_SIDE_RATIO * sides.min() - SIDE_TOLERANCE_LEVELS
            and model._noise_sigma <= MAX_RELATIVE_NOISE * np.median(grey) + TOLERANCE_LEVELS
        )
        return model if is_plausible and all(map(model.match_line, cells)) else None

    def match_line(self, line: np.ndarray) -> bool:
        """Return whether `line`, (cells, channels), is bare belt. A close match also updates the profile."""
        planes = line.T[:, None]
        mismatch_count = ((planes < self._lower_limits) | (planes > self._upper_limits)).any(0).sum(1).min()
        mismatch_limit = min(MIN_SHEET_WIDTH_CELLS, len(line) / 4)
        # The profile drifts as the lamp warms and the belt soils.
        if mismatch_count < mismatch_limit / 4:
            self._update_lines.append(line)
            if len(self._update_lines) == LINES_PER_PROFILE:
                self._fit_profile(np.stack(self._update_lines))
                self._update_lines.clear()
        return bool(mismatch_count < mismatch_limit)

    def _fit_profile(self, belt_cells: np.ndarray) -> None:
        """Set `profile`, (cells, channels), and the limits, (channels, shifts, cells)."""
        self.profile = np.median(belt_cells, 0)
        padded = np.pad(self.profile.T, ((0, 0), (MAX_SHIFT_CELLS + 1,) * 2), mode="edge")
        level = padded[:, 1:-1]
        # The belt may also be shifted by half a cell to either side.
        subcell_levels = [level, (level + padded[:, :-2]) / 2, (level + padded[:, 2:]) / 2]
        tolerance = TOLERANCE_LEVELS + TOLERANCE_FRACTION * level + TOLERANCE_SIGMAS * self._noise_sigma
        cell_count = len(self.profile)
        self._lower_limits = sliding_window_view(np.min(subcell_levels, 0) - tolerance, cell_count, axis=1)
        self._upper_limits = sliding_window_view(np.max(subcell_levels, 0) + tolerance, cell_count, axis=1)
