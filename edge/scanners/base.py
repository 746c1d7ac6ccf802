"""The interface between the daemon and a live scanner.

One thread of the inspection process opens the scanner, reads it in a loop and closes it.
"""

import threading
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Literal, Protocol

import numpy as np
from numpy.typing import DTypeLike
from pydantic import BaseModel, ConfigDict, Field

from engines.imaging.raster import MM_PER_INCH, Raster

Side = Literal["front", "back"]
# The length of belt that is kept before and after each segmented sheet.
SHEET_MARGIN_MM = 13
# Values of `Capture.fault`.
NO_BUFFER = "Inspection had fallen behind, and no buffer was free for the scan."
LINES_LOST = "Some of the sheet's lines did not arrive from the scanner."


class ScannerError(Exception):
    """The scanner can't be opened or has failed. The daemon raises an alarm and opens it again."""


@dataclass(frozen=True)
class Capture:
    """One sheet. A sheet that was detected but not completely scanned has a `fault` and no `scan`."""

    # time.monotonic() when the sheet's leading edge crossed the scan line, however much later it is read.
    started_s: float
    scan: Raster | None
    fault: str = ""
    # For pixels in a driver's ring buffer. Called after inspection; False if they were overwritten.
    is_intact: Callable[[], bool] | None = None
    # From the leading to the trailing edge at the scan line, where the scanner measures it.
    duration_s: float | None = None
    # The sheet exceeded `longest_sheet_mm`, as it does when the belt stops under a free-running scanner.
    is_too_long: bool = False


class BufferPool:
    """A fixed number of scan buffers. An acquired buffer is not reused until it has been released."""

    def __init__(
        self, count: int, allocate: Callable[[tuple[int, ...], DTypeLike], np.ndarray] = np.empty
    ) -> None:
        self._allocate = allocate
        self._free = [np.empty(0, np.uint8) for _ in range(count)]
        self._in_use: list[np.ndarray] = []
        self._lock = threading.Lock()

    def acquire(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray | None:
        """Return an uninitialised array, or None if every buffer is in use."""
        byte_count = prod(shape) * np.dtype(dtype).itemsize
        with self._lock:
            if not self._free:
                return None
            if self._free[-1].size < byte_count:
                self._free[-1] = self._allocate((byte_count,), np.uint8)
            self._in_use.append(self._free.pop())
            return self._in_use[-1][:byte_count].view(dtype).reshape(shape)

    def release(self, pixels: np.ndarray) -> None:
        """Release the buffer of which `pixels` is a view. Other arrays are ignored.

        The consumer of a Capture releases its scan. A scanner releases only the buffers that it discards.
        """
        with self._lock:
            for index, buffer in enumerate(self._in_use):
                if np.may_share_memory(buffer, pixels):
                    self._free.append(self._in_use.pop(index))
                    return


def copy_to_capture(buffers: BufferPool, started_s: float, dpi: float | None, *parts: np.ndarray) -> Capture:
    """Concatenate `parts`, each (lines, width, channels), into a pooled buffer of their dtype."""
    pixels = buffers.acquire((sum(map(len, parts)), *parts[0].shape[1:]), parts[0].dtype)
    if pixels is None:
        return Capture(started_s, None, NO_BUFFER)
    return Capture(started_s, Raster(np.concatenate(parts, out=pixels), dpi))


class Scanner(Protocol):
    def read(self, timeout_s: float) -> Capture | None:
        """Return the next sheet, or None on timeout. A stopped belt is not a fault."""

    def close(self) -> None: ...


class ScannerConfig(BaseModel):
    """The `scanner` keys that every type has. Each subclass adds `type: Literal["its name"]`.

    Fields of type Path are made relative to the configuration file when it is loaded.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    framing: Literal["belt", "cropped", "web"] = "belt"
    dpi: float | None = Field(default=None, gt=0)

    @property
    def band_lines(self) -> int:
        """The number of lines in a band of a web, or 0 if the scanner does not segment a web."""
        return 0

    @property
    def nominal_band_mm(self) -> float:
        """The length of `band_lines`, or 0 if it is unknown."""
        return self.band_lines * MM_PER_INCH / self.dpi if self.dpi else 0.0


class BandedConfig(ScannerConfig):
    band_mm: float = Field(100, ge=10, le=2000)

    @property
    def band_lines(self) -> int:
        return round(self.band_mm * (self.dpi or 0) / MM_PER_INCH) if self.framing == "web" else 0


class LiveScannerConfig(ScannerConfig):
    @abstractmethod
    def open(self, buffers: BufferPool) -> Scanner:
        """Start acquiring, or raise ScannerError with the cause and the remedy."""


class SegmentationConfig(BandedConfig, LiveScannerConfig):
    """The keys that control how a camera's lines are divided into sheets or bands."""

    dpi: float = Field(ge=25, le=4800)
    sheet_per_frame: bool = False
    shortest_sheet_mm: float = Field(30, ge=5)
    longest_sheet_mm: float = Field(520, le=3000)
    least_gap_mm: float = Field(15, ge=SHEET_MARGIN_MM, le=500)
    belt_scan: Path | None = None

    @property
    def band_lines(self) -> int:
        return 0 if self.sheet_per_frame else super().band_lines
