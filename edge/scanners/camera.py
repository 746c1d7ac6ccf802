"""The common part of camera drivers: line blocks are segmented into sheets or bands, or are whole sheets."""

import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable
from typing import Protocol

from pydantic import model_validator

from edge.scanners.base import LINES_LOST, BufferPool, Capture, Scanner, SegmentationConfig, copy_to_capture
from edge.scanners.line_blocks import LineBlock
from edge.scanners.web_segmenter import WebSegmenter
from engines.imaging.raster import Raster


class Camera(Protocol):
    def read_blocks(self, timeout_s: float) -> list[LineBlock]:
        """The next block, preceded by any lost ones. Empty on timeout."""

    def close(self) -> None: ...


class CameraConfig(SegmentationConfig):
    @model_validator(mode="after")
    def _validate_segmentation(self) -> "CameraConfig":
        if self.framing == "cropped" and not self.sheet_per_frame:
            raise ValueError(
                "with `framing: cropped` there is no belt between sheets to segment the lines at. "
                "Set `sheet_per_frame: true`."
            )
        if self.shortest_sheet_mm >= self.longest_sheet_mm:
            raise ValueError("shortest_sheet_mm must be less than longest_sheet_mm.")
        return self

    @abstractmethod
    def open_camera(self) -> Camera: ...

    def open(self, buffers: BufferPool) -> Scanner:
        # Imported here so that reading a configuration doesn't load the image libraries.
        from edge.scanners.sheet_segmenter import SheetSegmenter

        if self.sheet_per_frame:
            return CameraScanner(self.open_camera(), lambda block: [_capture_frame(block, self.dpi, buffers)])
        if self.band_lines:
            web_segmenter = WebSegmenter(self.band_lines, self.dpi, buffers)
            return CameraScanner(self.open_camera(), web_segmenter.add_block, web_segmenter.flush_if_stopped)
        sheet_segmenter = SheetSegmenter(self, buffers)
        return CameraScanner(self.open_camera(), sheet_segmenter.add_block)


class CameraScanner:
    """`on_block` and `on_idle` return the captures that a block, or a read without one, completes."""

    def __init__(
        self,
        camera: Camera,
        on_block: Callable[[LineBlock], list[Capture]],
        on_idle: Callable[[float], list[Capture]] = lambda now_s: [],
    ) -> None:
        self._camera = camera
        self._on_block = on_block
        self._on_idle = on_idle
        self._captures: deque[Capture] = deque()

    def read(self, timeout_s: float) -> Capture | None:
        deadline_s = time.monotonic() + timeout_s
        while not self._captures:
            blocks = self._camera.read_blocks(max(0.0, deadline_s - time.monotonic()))
            for block in blocks:
                self._captures.extend(self._on_block(block))
            if not blocks:
                self._captures.extend(self._on_idle(time.monotonic()))
            if time.monotonic() >= deadline_s:
                break
        return self._captures.popleft() if self._captures else None

    def close(self) -> None:
        self._camera.close()


def _capture_frame(block: LineBlock, dpi: float, buffers: BufferPool) -> Capture:
    # `started_s` includes the pause before a triggered frame, so the sheet is timed by `ended_s`.
    if block.lines is None or len(block.lines) < block.line_count:
        return Capture(block.ended_s, None, LINES_LOST)
    if block.is_intact:
        return Capture(block.ended_s, Raster(block.lines, dpi), is_intact=block.is_intact)
    return copy_to_capture(buffers, block.ended_s, dpi, block.lines)
