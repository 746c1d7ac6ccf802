"""V4L2 and CSI cameras, through jetson-utils' videoSource."""

import stat
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import Field, model_validator

from edge.scanners.base import ScannerError
from edge.scanners.camera import Camera, CameraConfig
from edge.scanners.line_blocks import LineBlock, create_lost_blocks
from edge.scanners.video_controls import configure_argus_source, get_argus_properties, set_v4l2_controls
from engines.runtime.cuda import MappedMemory

ARGUS_SOCKET = Path("/tmp/argus_socket")
DEFAULT_CSI_EXPOSURE_US = 5000.0
FIRST_FRAME_TIMEOUT_S = 10.0
# A free-running camera has failed after the longer of these without a frame.
MIN_FRAME_TIMEOUT_S = 1.0
FRAME_TIMEOUT_PERIODS = 10
# jetson-utils increments its frame count after it wakes the reader.
COUNT_DELAY_S = 0.001


class VideoConfig(CameraConfig):
    type: Literal["video"]
    uri: str = Field(pattern=r"^(csi://|v4l2://|/dev/)")
    width_px: int = Field(ge=16)
    lines_per_frame: int = Field(ge=1)
    frame_rate_hz: float = Field(30, gt=0)
    queued_frames: int = Field(16, ge=2, le=256)
    triggered: bool = False
    rotate_180: bool = False
    exposure_us: float | None = Field(None, gt=0, le=10_000_000)
    gain: float | None = Field(None, ge=1)

    @model_validator(mode="after")
    def _check_gain(self) -> "VideoConfig":
        if self.gain is not None and not self.is_csi:
            raise ValueError("gain applies only to csi:// cameras. Remove it, and set it with `v4l2-ctl`.")
        return self

    @property
    def is_csi(self) -> bool:
        return self.uri.startswith("csi://")

    @property
    def is_free_running(self) -> bool:
        return not (self.triggered or self.sheet_per_frame)

    def open_camera(self) -> Camera:
        return VideoCamera(self)


class VideoCamera:
    def __init__(self, config: VideoConfig) -> None:
        self._config = config
        try:
            self._utils = import_module("jetson_utils")
            # Version 2 imports without its extension, and then lacks this.
            self._source_class = self._utils.videoSource
        except (ImportError, AttributeError) as error:
            raise ScannerError(
                f"jetson-utils can't be loaded ({error}). Build it from source; PyPI's is unrelated."
            ) from error
        self._device = ARGUS_SOCKET if config.is_csi else Path(config.uri.removeprefix("v4l2://"))
        self._device_identity = self._get_device_identity()
        # Frames returned as blocks, lost ones included; and images taken from jetson-utils' ring.
        self._frame_count = self._capture_count = 0
        self._last_frame_s = time.monotonic()
        self._source = self._create_source()
        # The daemon clears its alarm once a scanner opens, so a dead camera must not open.
        if config.is_free_running:
            with ExitStack() as cleanup:
                cleanup.callback(self.close)
                if not self._capture_new_blocks(FIRST_FRAME_TIMEOUT_S):
                    raise self._create_error(
                        f"no frame arrived within {FIRST_FRAME_TIMEOUT_S:g} s of opening"
                    )
                cleanup.pop_all()

    def read_blocks(self, timeout_s: float) -> list[LineBlock]:
        blocks = self._capture_new_blocks(timeout_s)
        if not blocks:
            self._check_camera()
        return blocks

    def close(self) -> None:
        self._source.Close()

    def _create_source(self) -> Any:
        config = self._config
        options = {
            "width": config.width_px,
            "height": config.lines_per_frame,
            "framerate": config.frame_rate_hz,
            "numBuffers": config.queued_frames,
            "zeroCopy": True,
            # For CSI cameras jetson-utils swaps these two values.
            "flipMethod": "rotate-180" if config.rotate_180 != config.is_csi else "none",
        }
        # `videoSource.Open` fails without the GIL, so the first `Capture` opens the stream.
        with self._translate_errors():
            if not config.is_csi:
                set_v4l2_controls(self._device, config.exposure_us)
                return self._source_class(config.uri, options=options)
            properties = get_argus_properties(config.exposure_us or DEFAULT_CSI_EXPOSURE_US, config.gain or 1)
            with configure_argus_source(properties):
                return self._source_class(config.uri, options=options)

    def _capture_new_blocks(self, timeout_s: float) -> list[LineBlock]:
        """`Capture` returns the newest frame, and only the frame count shows that it skipped some."""
        if (block := self._capture_block(timeout_s, self._last_frame_s)) is None:
            return []
        blocks = [block]
        new_count = self._count_new_frames()
        # The count may include a frame that arrived after the capture, and is still available.
        if new_count > 1 and (block := self._capture_block(0, block.ended_s)):
            blocks.append(block)
            new_count = self._count_new_frames()
        previous_frame_s = self._last_frame_s
        last = blocks[-1]
        # A count that still lags catches up at the next frame, and must not read as a loss there.
        self._frame_count += max(new_count, len(blocks))
        self._last_frame_s = last.ended_s
        if new_count <= len(blocks):
            return blocks
        # Only the last image's position among the new frames is known.
        lost_count = new_count - 1
        started_s = previous_frame_s + (last.ended_s - previous_frame_s) * lost_count / new_count
        placeholders = create_lost_blocks(lost_count, last.line_count, previous_frame_s, started_s)
        return [*placeholders, replace(last, started_s=started_s)]

    def _capture_block(self, timeout_s: float, started_s: float) -> LineBlock | None:
        with self._translate_errors():
            image = self._source.Capture(format="rgb8", timeout=round(timeout_s * 1000))
            if image is None:
                return None
            arrived_s = time.monotonic()
            # The conversion to RGB is still running on the GPU.
            self._utils.cudaDeviceSynchronize()
        shape = (self._config.lines_per_frame, self._config.width_px, 3)
        if tuple(image.shape) != shape:
            # jetson-utils silently selects the nearest mode, for which `dpi` would be wrong.
            raise ScannerError(
                f"{self._config.uri} gives {image.shape[1]} × {image.shape[0]} pixels. "
                "Set width_px and lines_per_frame to one of its modes."
            )
        self._capture_count += 1
        # Each capture takes the next slot of a ring, and the capture in progress may already be writing.
        overwritten_at = self._capture_count + self._config.queued_frames - 1
        lines = np.asarray(MappedMemory(image.ptr, image.ptr, image.size, (image, self._source))).reshape(
            shape
        )
        return LineBlock(
            started_s, arrived_s, len(lines), lines, lambda: self._capture_count < overwritten_at
        )

    def _count_new_frames(self) -> int:
        time.sleep(COUNT_DELAY_S)
        return int(self._source.GetFrameCount()) - self._frame_count

    def _check_camera(self) -> None:
        """`Capture` reports a GStreamer error or end of stream only as a timeout."""
        if self._get_device_identity() != self._device_identity:
            raise self._create_error(f"{self._device} was recreated, which ended the stream")
        timeout_s = max(MIN_FRAME_TIMEOUT_S, FRAME_TIMEOUT_PERIODS / self._config.frame_rate_hz)
        if self._config.is_free_running and time.monotonic() - self._last_frame_s > timeout_s:
            raise self._create_error(
                f"no frame arrived for {timeout_s:g} s (if an encoder paces it, set `triggered: true`)"
            )

    def _get_device_identity(self) -> tuple[int, int]:
        try:
            status = self._device.stat()
        except OSError as error:
            remedy = (
                "Run `systemctl restart nvargus-daemon`. A service that uses it must not have PrivateTmp."
                if self._config.is_csi
                else "Check the camera's cable and scanner.uri."
            )
            raise ScannerError(f"{self._config.uri}: {self._device}: {error.strerror}. {remedy}") from error
        # A recreated socket may reuse its inode number.
        return status.st_ino, status.st_mtime_ns if stat.S_ISSOCK(status.st_mode) else status.st_rdev

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """jetson-utils raises bare Exceptions."""
        try:
            yield
        except ScannerError:
            raise
        except Exception as error:
            raise self._create_error(str(error)) from error

    def _create_error(self, cause: str) -> ScannerError:
        return ScannerError(f"{self._config.uri}: {cause}. Check the cable, and try it with `video-viewer`.")
