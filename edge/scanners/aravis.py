"""GigE Vision and USB3 Vision line-scan cameras, through Aravis."""

import ctypes
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Literal

import numpy as np
from pydantic import Field, model_validator

from edge.formats.base import expand_bit_depth
from edge.formats.typed_yaml import FrozenModel
from edge.scanners.aravis_stream import AravisStream
from edge.scanners.base import ScannerError
from edge.scanners.bindings.libaravis import AravisError, call_checked, load_aravis
from edge.scanners.camera import Camera, CameraConfig
from edge.scanners.line_blocks import LineBlock, create_lost_blocks

PixelFormat = Literal[
    "Mono8", "Mono10", "Mono12", "Mono14", "Mono16", "RGB8", "RGB8Packed", "RGB10", "RGB12", "RGB16", "BGR8"
]
MAX_16_BIT_FRAME_ID = 65_535
# A larger jump in the frame IDs indicates a camera restart, and is counted as this many frames.
MAX_LOST_FRAMES = 1000
LINK_CHECK_INTERVAL_S = 1.0
LINK_REMEDY = "Check its power and cable, and that no other program has it open."


class Encoder(FrozenModel):
    source_a: str = "Line1"
    source_b: str = "Line2"
    divider: int = Field(1, ge=1)


class AravisConfig(CameraConfig):
    type: Literal["aravis"]
    camera: str = Field(min_length=1)
    pixel_format: PixelFormat = "Mono8"
    width_px: int | None = Field(None, ge=16)
    lines_per_frame: int = Field(64, ge=1, le=65_535)
    exposure_us: float | None = Field(None, gt=0)
    encoder: Encoder | None = None
    line_rate_hz: float | None = Field(None, gt=0)
    frame_trigger: str | None = None
    features: tuple[str, ...] = ()
    queued_frames: int = Field(64, ge=2, le=4096)

    @model_validator(mode="after")
    def _validate_triggers(self) -> "AravisConfig":
        if self.encoder and self.line_rate_hz:
            raise ValueError("encoder and line_rate_hz are mutually exclusive. Remove one of them.")
        if self.frame_trigger and not self.sheet_per_frame:
            raise ValueError("frame_trigger leaves gaps between frames. Set `sheet_per_frame: true`.")
        return self

    def generate_settings(self) -> Iterator[str]:
        """Yield `Name=Value` for the standard GenICam features, selectors first, and then `features`."""
        values = {
            "AcquisitionMode": "Continuous",
            "PixelFormat": self.pixel_format,
            "Width": self.width_px,
            "Height": self.lines_per_frame,
            "ExposureTime": self.exposure_us,
            "AcquisitionLineRate": self.line_rate_hz,
        }
        yield from (f"{name}={value}" for name, value in values.items() if value is not None)
        if self.encoder:
            yield from ("EncoderSelector=Encoder0", f"EncoderSourceA={self.encoder.source_a}")
            yield from (f"EncoderSourceB={self.encoder.source_b}", f"EncoderDivider={self.encoder.divider}")
            # Suppresses lines while the belt rolls back and returns to its previous position.
            yield "EncoderOutputMode=PositionUp"
            yield from ("TriggerSelector=LineStart", "TriggerSource=Encoder0", "TriggerMode=On")
        if self.frame_trigger:
            yield from ("TriggerSelector=FrameStart", f"TriggerSource={self.frame_trigger}", "TriggerMode=On")
        yield from self.features

    def open_camera(self) -> Camera:
        return AravisCamera(self)


def count_missing_frames(earlier_id: int, later_id: int) -> int:
    """GigE Vision's 16-bit frame IDs wrap from 65535 to 1. Other cameras' IDs have 64 bits."""
    if later_id <= earlier_id <= MAX_16_BIT_FRAME_ID:
        later_id += MAX_16_BIT_FRAME_ID
    return min(later_id - earlier_id - 1, MAX_LOST_FRAMES) if later_id > earlier_id else MAX_LOST_FRAMES


class AravisCamera:
    def __init__(self, config: AravisConfig) -> None:
        self._config = config
        self._arv = load_aravis()
        self._bit_depth = int(re.sub(r"\D", "", config.pixel_format))
        self._held_buffer: int | None = None
        self._last_frame_id: int | None = None
        self._damaged_count = 0
        with ExitStack() as cleanup:
            self._start_acquisition(cleanup)
            self._cleanup = cleanup.pop_all()
        self._last_frame_s = self._last_contact_s = time.monotonic()

    def read_blocks(self, timeout_s: float) -> list[LineBlock]:
        self._requeue_buffer()
        frame = self._stream.pop_frame(timeout_s)
        if frame is None:
            self._check_link()
            return []
        buffer = self._held_buffer = frame.buffer
        previous_frame_s = self._last_frame_s
        self._last_contact_s = time.monotonic()
        self._last_frame_s = max(previous_frame_s, frame.ended_s)
        if not frame.is_complete:
            self._damaged_count += 1
            return create_lost_blocks(1, self._height, previous_frame_s, self._last_frame_s)
        frame_id = self._arv.arv_buffer_get_frame_id(buffer)
        lost_count = 0
        if self._last_frame_id is not None:
            # Damaged frames have been reported already.
            lost_count = max(0, count_missing_frames(self._last_frame_id, frame_id) - self._damaged_count)
        self._last_frame_id = frame_id
        self._damaged_count = 0
        started_s = previous_frame_s + (self._last_frame_s - previous_frame_s) * lost_count / (lost_count + 1)
        block = LineBlock(started_s, self._last_frame_s, self._height, self._get_lines(buffer))
        return [*create_lost_blocks(lost_count, self._height, previous_frame_s, started_s), block]

    def close(self) -> None:
        self._cleanup.close()

    def _start_acquisition(self, cleanup: ExitStack) -> None:
        arv = self._arv
        with self._translate_errors(
            "can't be opened", f"{LINK_REMEDY} `arv-tool-0.8` lists the cameras' names."
        ):
            self._camera = call_checked(arv.arv_camera_new, self._config.camera.encode())
        cleanup.callback(arv.g_object_unref, self._camera)
        self._device = arv.arv_camera_get_device(self._camera)
        for setting in self._config.generate_settings():
            with self._translate_errors(
                f"refused {setting}", "Set it in `features`, as its manual names it."
            ):
                call_checked(arv.arv_device_set_features_from_string, self._device, setting.encode())
        with self._translate_errors("can't be started", LINK_REMEDY):
            self._height = call_checked(arv.arv_camera_get_integer, self._camera, b"Height")
            self._stream = AravisStream(self._camera, self._config.queued_frames)
            cleanup.callback(self._stream.close)
            cleanup.callback(self._requeue_buffer)
            call_checked(arv.arv_camera_start_acquisition, self._camera)
            cleanup.callback(self._stop_acquisition)

    def _stop_acquisition(self) -> None:
        # The call fails if the camera is disconnected.
        with suppress(AravisError):
            call_checked(self._arv.arv_camera_stop_acquisition, self._camera)

    def _requeue_buffer(self) -> None:
        if self._held_buffer:
            self._stream.push_buffer(self._held_buffer)
        self._held_buffer = None

    def _get_lines(self, buffer: int) -> np.ndarray:
        """Only the received lines: after a line timeout, the rest of `buffer` holds an earlier frame."""
        arv = self._arv
        size = ctypes.c_size_t()
        address = arv.arv_buffer_get_data(buffer, ctypes.byref(size))
        dtype = np.dtype(np.uint8 if self._bit_depth == 8 else np.uint16)
        width = arv.arv_buffer_get_image_width(buffer)
        channels = 1 if self._config.pixel_format.startswith("Mono") else 3
        height = min(
            arv.arv_buffer_get_image_height(buffer), size.value // (width * channels * dtype.itemsize)
        )
        data = memoryview((ctypes.c_ubyte * size.value).from_address(address))
        lines = np.ndarray((height, width, channels), dtype, data)
        return expand_bit_depth(
            lines[..., ::-1] if self._config.pixel_format == "BGR8" else lines, self._bit_depth
        )

    def _check_link(self) -> None:
        """Read a register, which distinguishes a stopped belt from a disconnected camera."""
        if time.monotonic() - self._last_contact_s >= LINK_CHECK_INTERVAL_S:
            with self._translate_errors("does not answer", LINK_REMEDY):
                call_checked(self._arv.arv_device_read_register, self._device, 0, ctypes.c_uint32())
            self._last_contact_s = time.monotonic()

    @contextmanager
    def _translate_errors(self, failure: str, remedy: str) -> Iterator[None]:
        try:
            yield
        except AravisError as error:
            raise ScannerError(f"Camera '{self._config.camera}' {failure} ({error}). {remedy}") from error
