"""Blocks of scan lines, which cameras produce and segmenters consume."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class LineBlock:
    """`line_count` lines that crossed the scan line between `started_s` and `ended_s`.

    `lines` is (height, width, channels), uint8 or uint16, or None if the block was lost. A truncated frame
    has fewer than `line_count` rows. The array is valid until the camera's next read or, if `is_intact` is
    given, for as long as that returns True.
    """

    started_s: float
    ended_s: float
    line_count: int
    lines: np.ndarray | None
    is_intact: Callable[[], bool] | None = None

    @property
    def stream_length(self) -> int:
        """The number of lines by which the block advances a continuous stream."""
        return self.line_count if self.lines is None else len(self.lines)


def create_lost_blocks(
    frame_count: int, lines_per_frame: int, start_s: float, end_s: float
) -> list[LineBlock]:
    """Placeholders for lost frames, spaced evenly from `start_s` to `end_s`."""
    edges_s = np.linspace(start_s, end_s, frame_count + 1).tolist()
    return [
        LineBlock(edges_s[index], edges_s[index + 1], lines_per_frame, None) for index in range(frame_count)
    ]
