"""Segments a stream of lines into sheets, independently of the block boundaries."""

from collections import deque
from dataclasses import dataclass, replace
from math import ceil

import numpy as np

from calibration.errors import InputError
from edge.formats.images import read_scan
from edge.scanners.background_model import LINES_PER_PROFILE, BackgroundModel, downsample_to_cells
from edge.scanners.base import (
    LINES_LOST,
    SHEET_MARGIN_MM,
    BufferPool,
    Capture,
    ScannerError,
    SegmentationConfig,
    copy_to_capture,
)
from edge.scanners.line_blocks import LineBlock
from engines.imaging.raster import MM_PER_INCH

# The spacing of the lines that are compared with the background model.
SAMPLE_STEP_MM = 1
CHUNK_LINES = 256
MAX_RING_BYTES = 4 << 30
# In multiples of `longest_sheet_mm`.
MAX_LENGTHS_WITHOUT_BELT = 4
NO_LEADING_BELT = "The sheet reached the scanner before any bare belt had been detected."
TOO_LONG = "The sheet is longer than longest_sheet_mm. Sheets may be overlapping."


@dataclass
class SheetSpan:
    """The sheet under the scanner. Line indices count from the start of the stream, and are inclusive."""

    started_s: float
    first_index: int
    last_index: int
    fault: str = ""
    has_trailing_belt: bool = False
    ended_s: float = 0.0


class SheetSegmenter:
    def __init__(self, config: SegmentationConfig, buffers: BufferPool) -> None:
        def convert_to_lines(length_mm: float) -> int:
            return ceil(length_mm * config.dpi / MM_PER_INCH)

        self._dpi = config.dpi
        self._buffers = buffers
        self._step_lines = convert_to_lines(SAMPLE_STEP_MM)
        self._margin_lines = convert_to_lines(SHEET_MARGIN_MM)
        self._min_gap_lines = convert_to_lines(config.least_gap_mm)
        self._min_sheet_lines = convert_to_lines(config.shortest_sheet_mm)
        self._max_sheet_lines = convert_to_lines(config.longest_sheet_mm)
        self._ring_lines = (
            self._margin_lines
            + self._max_sheet_lines
            + self._min_gap_lines
            + 2 * self._step_lines
            + CHUNK_LINES
        )
        # A ring buffer of the latest lines, and which of them were received rather than lost.
        self._ring: np.ndarray | None = None
        self._received_mask = np.zeros(self._ring_lines, bool)
        self._line_count = 0
        self._consecutive_lost_count = 0
        self._sheet: SheetSpan | None = None
        self._completed: list[Capture] = []
        self._belt_scan = config.belt_scan
        self._background = self._load_background()
        self._background_candidates: deque[np.ndarray] = deque(maxlen=LINES_PER_PROFILE)
        self._last_belt_index = 0

    def add_block(self, block: LineBlock) -> list[Capture]:
        """Return the sheets that `block` completes."""
        times_s = np.linspace(block.started_s, block.ended_s, block.stream_length, endpoint=False)
        for start in range(0, block.stream_length, CHUNK_LINES):
            chunk = slice(start, start + CHUNK_LINES)
            if block.lines is None:
                self._add_lost_lines(times_s[chunk])
            else:
                self._add_lines(block.lines[chunk], times_s[chunk])
        completed, self._completed = self._completed, []
        return completed

    def _add_lines(self, lines: np.ndarray, times_s: np.ndarray) -> None:
        indices = self._line_count + np.arange(len(lines))
        self._ensure_ring(lines)[indices % self._ring_lines] = lines
        self._received_mask[indices % self._ring_lines] = True
        self._line_count += len(lines)
        self._consecutive_lost_count = 0
        (sampled_rows,) = np.nonzero(indices % self._step_lines == 0)
        if len(sampled_rows):
            cells = downsample_to_cells(lines[sampled_rows], self._dpi)
            for row, line in zip(sampled_rows, cells, strict=True):
                self._classify_line(line, int(indices[row]), float(times_s[row]))

    def _add_lost_lines(self, times_s: np.ndarray) -> None:
        self._received_mask[(self._line_count + np.arange(len(times_s))) % self._ring_lines] = False
        self._line_count += len(times_s)
        self._consecutive_lost_count += len(times_s)
        self._background_candidates.clear()
        # A short loss invalidates only the scans that contain it. A long one may contain a whole sheet.
        if self._consecutive_lost_count > self._min_sheet_lines:
            first_lost_index = self._line_count - self._consecutive_lost_count
            self._finish_sheet_after_gap(first_lost_index)
            self._sheet = self._sheet or SheetSpan(float(times_s[0]), first_lost_index, 0)
            self._sheet.last_index = self._line_count - 1
            self._sheet.has_trailing_belt = False
            self._sheet.fault = self._sheet.fault or LINES_LOST

    def _classify_line(self, line: np.ndarray, index: int, time_s: float) -> None:
        is_belt = (
            self._background.match_line(line) if self._background else self._learn_background(line, index)
        )
        if is_belt:
            self._last_belt_index = index
            if self._sheet:
                self._sheet.has_trailing_belt = True
        elif index - self._last_belt_index > MAX_LENGTHS_WITHOUT_BELT * self._max_sheet_lines:
            raise ScannerError(
                f"No bare belt was detected for {MAX_LENGTHS_WITHOUT_BELT} times longest_sheet_mm. Check the "
                "lamp, the gaps and longest_sheet_mm. A light or patterned belt needs a new belt_scan."
            )
        self._finish_sheet_after_gap(index)
        if not is_belt:
            self._extend_sheet(index, time_s)

    def _learn_background(self, line: np.ndarray, index: int) -> bool:
        """Return whether `line` completed a background model."""
        self._background_candidates.append(line)
        if len(self._background_candidates) == LINES_PER_PROFILE:
            self._background = BackgroundModel.fit_if_plausible(np.stack(self._background_candidates))
        if self._background and self._sheet:
            # The candidate lines were counted as part of the sheet.
            self._sheet.last_index = index - LINES_PER_PROFILE * self._step_lines
            if self._sheet.last_index < self._sheet.first_index:
                self._sheet = None
        return self._background is not None

    def _extend_sheet(self, index: int, time_s: float) -> None:
        sheet = self._sheet = self._sheet or SheetSpan(time_s, index, index)
        sheet.last_index = index
        sheet.has_trailing_belt = False
        sheet.ended_s = time_s
        if not sheet.fault and self._background is None:
            sheet.fault = NO_LEADING_BELT
        elif sheet.fault != TOO_LONG and index - sheet.first_index > self._max_sheet_lines:
            sheet.fault = TOO_LONG
            # A learnt background may have been fitted to a sheet, so it is learnt again.
            if not self._belt_scan:
                self._background = None
            self._background_candidates.clear()

    def _finish_sheet_after_gap(self, index: int) -> None:
        sheet = self._sheet
        if sheet is None or not sheet.has_trailing_belt or index - sheet.last_index < self._min_gap_lines:
            return
        self._sheet = None
        # A shorter span is a belt seam or a scrap. One with a fault may be the end of a sheet.
        if sheet.fault or sheet.last_index - sheet.first_index + self._step_lines >= self._min_sheet_lines:
            duration_s = None if sheet.fault else sheet.ended_s - sheet.started_s
            capture = self._extract_capture(sheet)
            self._completed.append(
                replace(capture, duration_s=duration_s, is_too_long=sheet.fault == TOO_LONG)
            )

    def _extract_capture(self, sheet: SheetSpan) -> Capture:
        start = sheet.first_index - self._margin_lines
        stop = sheet.last_index + self._margin_lines + 1
        if sheet.fault or start < 0 or self._ring is None:
            return Capture(sheet.started_s, None, sheet.fault or NO_LEADING_BELT)
        is_overwritten = start < self._line_count - self._ring_lines
        if is_overwritten or not self._received_mask[np.arange(start, stop) % self._ring_lines].all():
            return Capture(sheet.started_s, None, LINES_LOST)
        head = self._ring[start % self._ring_lines :][: stop - start]
        wrapped_tail = self._ring[: stop - start - len(head)]
        return copy_to_capture(self._buffers, sheet.started_s, self._dpi, head, wrapped_tail)

    def _ensure_ring(self, lines: np.ndarray) -> np.ndarray:
        """Allocate the ring buffer on the first call, and check that `lines` has its format."""
        if self._ring is None:
            if self._ring_lines * lines[0].nbytes > MAX_RING_BYTES:
                raise ScannerError("One scan would take over 4 GiB. Lower longest_sheet_mm or the dpi.")
            background = self._background
            if background and background.profile.shape != downsample_to_cells(lines[:1], self._dpi)[0].shape:
                raise ScannerError(
                    f"{self._belt_scan}: its width or channel count differs from the camera's. "
                    "Scan the belt again."
                )
            self._ring = np.empty((self._ring_lines, *lines.shape[1:]), lines.dtype)
        if (lines.shape[1:], lines.dtype) != (self._ring.shape[1:], self._ring.dtype):
            raise ScannerError(
                "The camera's width or pixel format changed. Close other programs that use it."
            )
        return self._ring

    def _load_background(self) -> BackgroundModel | None:
        if not self._belt_scan:
            return None
        try:
            return BackgroundModel(downsample_to_cells(read_scan(self._belt_scan).pixels, self._dpi))
        except InputError as error:
            raise ScannerError(str(error)) from error
