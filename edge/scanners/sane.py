"""Sheet-fed document scanners, through SANE."""

import ctypes
import time
from contextlib import ExitStack
from typing import Any, Literal

import numpy as np
from pydantic import Field

from edge.formats.base import MAX_PIXELS
from edge.scanners.base import (
    LINES_LOST,
    BufferPool,
    Capture,
    LiveScannerConfig,
    Scanner,
    ScannerError,
    copy_to_capture,
)
from edge.scanners.bindings import libsane
from edge.scanners.bindings.libsane import Parameters, Status

CHUNK_BYTES = 1 << 18
JAM_REMEDY = "Clear the paper path, close the cover and check the cable."
OptionValue = bool | int | float | str


class SaneConfig(LiveScannerConfig):
    type: Literal["sane"]
    framing: Literal["belt", "cropped", "web"] = "cropped"
    device: str = Field(min_length=1)
    # Required, because the usual default is the flatbed, which would scan the same sheet repeatedly.
    source: str
    dpi: float = Field(gt=0, le=4800)
    mode: str = "Color"
    options: dict[str, OptionValue] = Field(default_factory=dict)

    def open(self, buffers: BufferPool) -> Scanner:
        return SaneScanner(self, buffers)


class SaneScanner:
    def __init__(self, config: SaneConfig, buffers: BufferPool) -> None:
        self._config = config
        self._buffers = buffers
        self._sane = libsane.load_sane()
        self._handle = ctypes.c_void_p()
        self._failure_status = int(Status.GOOD)
        with ExitStack() as cleanup:
            cleanup.callback(libsane.ignore_sigpipe)
            # Backends enumerate devices only in sane_init, so each open calls it to find a replugged one.
            self._check_status(
                self._sane.sane_init(None, None), "can't start SANE", "Check SANE's installation."
            )
            cleanup.callback(self._sane.sane_exit)
            status = self._sane.sane_open(config.device.encode(), self._handle)
            self._check_status(status, "can't be opened", "`scanimage -L` lists the scanners' names.")
            cleanup.callback(self._sane.sane_close, self._handle)
            cleanup.callback(self._sane.sane_cancel, self._handle)
            for name, value in {"source": config.source, "mode": config.mode, **config.options}.items():
                self._set_option(name, value)
            # A backend rounds to its nearest supported resolution.
            if (dpi := self._set_option("resolution", config.dpi)) != config.dpi:
                raise ScannerError(f"{config.device}: {config.dpi:g} dpi is unsupported. Set dpi to {dpi:g}.")
            self._cleanup = cleanup.pop_all()

    def read(self, timeout_s: float) -> Capture | None:
        """Once a sheet is feeding, this blocks until its scan is complete, regardless of `timeout_s`."""
        try:
            return self._scan_sheet(timeout_s)
        finally:
            libsane.ignore_sigpipe()

    def close(self) -> None:
        self._cleanup.close()

    def _scan_sheet(self, timeout_s: float) -> Capture | None:
        self._check_status(self._failure_status, "stopped", JAM_REMEDY)
        data = bytearray()
        parameters = Parameters()
        status = self._sane.sane_start(self._handle)
        started_s = time.monotonic()
        if status != Status.NO_DOCS:
            self._check_status(
                status or self._sane.sane_get_parameters(self._handle, parameters), "stopped", JAM_REMEDY
            )
            status = self._read_page(parameters, data)
        if status == Status.NO_DOCS and not data:
            self._sane.sane_cancel(self._handle)
            time.sleep(timeout_s)
            return None
        if status != Status.EOF:
            # The sheet is reported first, and the alarm is raised by the next read.
            self._failure_status = status
            return Capture(
                started_s, None, f"The scanner stopped during the scan: {self._describe_status(status)}."
            )
        # `lines` is -1 if the scanner detects the sheet's length.
        if (
            not data
            or len(data) % parameters.bytes_per_line
            or len(data) < parameters.lines * parameters.bytes_per_line
        ):
            return Capture(started_s, None, LINES_LOST)
        channels = 3 if parameters.format == libsane.FRAME_RGB else 1
        rows = np.frombuffer(data, np.uint8).reshape(-1, parameters.bytes_per_line)
        samples = rows[:, : parameters.pixels_per_line * channels * parameters.depth // 8].view(
            f"u{parameters.depth // 8}"
        )
        return copy_to_capture(
            self._buffers, started_s, self._config.dpi, samples.reshape(len(rows), -1, channels)
        )

    def _read_page(self, parameters: Parameters, data: bytearray) -> int:
        if parameters.format not in (libsane.FRAME_GREY, libsane.FRAME_RGB) or parameters.depth not in (
            8,
            16,
        ):
            raise ScannerError(
                f"{self._config.device}: choose a one-pass grey or colour mode of 8 or 16 bits."
            )
        chunk = ctypes.create_string_buffer(CHUNK_BYTES)
        length = ctypes.c_int()
        while (status := self._sane.sane_read(self._handle, chunk, CHUNK_BYTES, length)) == Status.GOOD:
            data += memoryview(chunk)[: length.value]
            if len(data) // parameters.bytes_per_line * parameters.pixels_per_line > MAX_PIXELS:
                raise ScannerError(f"{self._config.device}: a scan exceeds {MAX_PIXELS:,} pixels. Lower dpi.")
        return status

    def _set_option(self, name: str, value: OptionValue) -> Any:
        """Return the value that the backend applied, which may be rounded."""
        remedy = f"`scanimage -A -d {self._config.device}` lists its options and their values."
        index, option = self._find_option(name, remedy)
        is_text = option.type == libsane.TYPE_STRING
        scale = 1
        if is_text != isinstance(value, str) or not (is_text or option.size == ctypes.sizeof(ctypes.c_int)):
            raise ScannerError(f"{self._config.device}: {name} can't be {value!r}. {remedy}")
        c_value: Any
        if isinstance(value, str):
            c_value = ctypes.create_string_buffer(value.encode(), max(option.size, len(value.encode()) + 1))
        else:
            scale = libsane.FIXED_ONE if option.type == libsane.TYPE_FIXED else 1
            c_value = ctypes.c_int(round(value * scale))
        for action in (libsane.SET_VALUE, libsane.GET_VALUE):
            # Setting a value may invalidate the descriptors, and some backends require a reload.
            self._sane.sane_get_option_descriptor(self._handle, index)
            status = self._sane.sane_control_option(self._handle, index, action, ctypes.byref(c_value), None)
            self._check_status(status, f"refused {name}: {value}", remedy)
        return c_value.value.decode() if is_text else c_value.value / scale

    def _find_option(self, name: str, remedy: str) -> tuple[int, libsane.Option]:
        index = 1
        while option := self._sane.sane_get_option_descriptor(self._handle, index):
            if option.contents.name == name.encode():
                return index, option.contents
            index += 1
        raise ScannerError(f"{self._config.device}: it has no option {name}. {remedy}")

    def _check_status(self, status: int, failure: str, remedy: str) -> None:
        if status != Status.GOOD:
            raise ScannerError(
                f"{self._config.device}: {failure} ({self._describe_status(status)}). {remedy}"
            )

    def _describe_status(self, status: int) -> str:
        return self._sane.sane_strstatus(status).decode()
