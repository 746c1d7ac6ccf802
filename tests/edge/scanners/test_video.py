"""Against a fake of jetson-utils, which can only be built with CUDA."""

import errno
import fcntl
import os
import struct
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
from pydantic import ValidationError

from edge.scanners import video
from edge.scanners.base import LINES_LOST, BufferPool, ScannerError
from edge.scanners.video import VideoConfig
from engines.runtime.cuda import get_device_address
from tests.support.fake_jetson_utils import HEIGHT, FakeJetsonUtils, argus_values
from tests.support.line_streams import DPI, WIDTH, assert_contains_sheet, generate_stream

READ_TIMEOUT_S = 0.01
AUTO_EXPOSURE, EXPOSURE_TIME, AUTO_WHITE_BALANCE = 0x009A0901, 0x009A0902, 0x0098090C


@pytest.fixture
def jetson_utils(monkeypatch):
    monkeypatch.setitem(sys.modules, "jetson_utils", FakeJetsonUtils())
    return sys.modules["jetson_utils"]


@pytest.fixture(autouse=True)
def device(tmp_path, monkeypatch):
    """Serves as the Argus socket, or as a V4L2 node without controls."""
    path = tmp_path / "device"
    path.touch()
    monkeypatch.setattr(video, "ARGUS_SOCKET", path, raising=False)
    return path


@pytest.fixture(params=["csi://0", "v4l2://{}"])
def uri(request, device):
    return request.param.format(device)


@pytest.fixture
def v4l2_controls(monkeypatch):
    """A UVC camera's defaults. It has no automatic gain, and refuses an exposure time in automatic mode."""
    controls = {AUTO_EXPOSURE: 3, EXPOSURE_TIME: 156, AUTO_WHITE_BALANCE: 1}

    def handle_ioctl(descriptor, request, argument):
        control_id, value = struct.unpack("Ii", argument)
        if control_id not in controls:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        if request == 0xC008561C:
            if control_id == EXPOSURE_TIME and controls[AUTO_EXPOSURE] != 1:
                raise OSError(errno.EACCES, os.strerror(errno.EACCES))
            controls[control_id] = value
        return struct.pack("Ii", control_id, controls[control_id])

    monkeypatch.setattr(fcntl, "ioctl", handle_ioctl)
    return controls


def open_scanner(**overrides):
    defaults = {"type": "video", "uri": "csi://0", "dpi": DPI, "width_px": WIDTH, "lines_per_frame": HEIGHT}
    return VideoConfig(**{**defaults, **overrides}).open(BufferPool(4))


def read_levels(scanner):
    captures = iter(lambda: scanner.read(READ_TIMEOUT_S), None)
    return [capture.fault or capture.scan.pixels.max() for capture in captures]


def test_a_frame_is_not_copied_and_overwriting_is_detected(jetson_utils):
    scanner = open_scanner(sheet_per_frame=True, queued_frames=4)
    jetson_utils.arrivals.extend([level] for level in range(1, 7))
    first = scanner.read(1)
    assert first.is_intact()
    assert get_device_address(first.scan.pixels) == jetson_utils.ring.ctypes.data
    while scanner.read(READ_TIMEOUT_S):
        assert (first.scan.pixels == 1).all() or not first.is_intact()
    assert not first.is_intact()


@pytest.mark.parametrize(
    ("arrivals", "lagging", "leading", "expected"),
    [
        ([[1], [2, 3, 4], [5]], [], [], [1, LINES_LOST, LINES_LOST, 4, 5]),
        ([[1], [2], [3], [4]], [1, 3], [], [1, 2, 3, 4]),
        ([[1], [2], [3], [4]], [], [2], [1, 2, 3, 4]),
        ([[1], [2], [3, 4], [5]], [2], [], [1, 2, LINES_LOST, 4, 5]),
        ([[1], [2, 3], [4], [5]], [], [2], [1, LINES_LOST, LINES_LOST, 4, 5]),
    ],
)
def test_each_frame_is_one_sheet_though_the_frame_count_races(
    jetson_utils, arrivals, lagging, leading, expected
):
    scanner = open_scanner(sheet_per_frame=True)
    jetson_utils.arrivals.extend(arrivals)
    jetson_utils.lagging_captures, jetson_utils.leading_captures = lagging, leading
    assert read_levels(scanner) == expected


def test_continuous_frames_are_segmented_into_sheets(jetson_utils, uri):
    lines, spans = generate_stream([160] * 2, np.random.default_rng(0), channels=3)
    arrivals = [[frame] for frame in np.split(lines, len(lines) // HEIGHT)]
    arrivals[8:10] = [arrivals[8] + arrivals[9]]
    jetson_utils.arrivals.extend(arrivals)
    scanner = open_scanner(uri=uri)
    assert scanner.read(30).fault == LINES_LOST
    assert_contains_sheet(scanner.read(30), lines, spans[1])


@pytest.mark.parametrize("overrides", [{}, {"rotate_180": True}])
def test_a_frame_is_rotated_only_on_request(jetson_utils, uri, overrides):
    frame = np.random.default_rng(0).integers(0, 256, (HEIGHT, WIDTH, 3), np.uint8)
    jetson_utils.arrivals.append([frame])
    pixels = open_scanner(uri=uri, sheet_per_frame=True, **overrides).read(1).scan.pixels
    np.testing.assert_array_equal(pixels, frame[::-1, ::-1] if overrides else frame)


@pytest.mark.parametrize(
    ("overrides", "exposure_range", "gain_range"),
    [({}, "5000000 5000000", "1 1"), ({"exposure_us": 250, "gain": 2.5}, "250000 250000", "2.5 2.5")],
)
def test_a_csi_camera_has_fixed_exposure_and_white_balance(
    jetson_utils, overrides, exposure_range, gain_range
):
    open_scanner(sheet_per_frame=True, **overrides)
    assert argus_values == {
        "sensor-id": "0",
        "exposuretimerange": exposure_range,
        "gainrange": gain_range,
        "ispdigitalgainrange": "1 1",
        "wbmode": "0",
    }


@pytest.mark.parametrize(("overrides", "exposure_time"), [({}, 156), ({"exposure_us": 2000}, 20)])
def test_a_v4l2_camera_has_fixed_exposure_and_white_balance(
    jetson_utils, device, v4l2_controls, overrides, exposure_time
):
    open_scanner(uri=f"v4l2://{device}", sheet_per_frame=True, **overrides)
    assert v4l2_controls == {AUTO_EXPOSURE: 1, EXPOSURE_TIME: exposure_time, AUTO_WHITE_BALANCE: 0}


def test_an_exposure_that_cannot_be_set_is_an_error(jetson_utils, device, monkeypatch):
    with pytest.raises(ScannerError, match="refused the control exposure_time_absolute=20"):
        open_scanner(uri=f"v4l2://{device}", exposure_us=2000)
    with pytest.raises(ValidationError, match="gain applies only to csi://"):
        open_scanner(uri=f"v4l2://{device}", gain=2)
    monkeypatch.setattr(jetson_utils, "videoSource", lambda uri, options: jetson_utils)
    with pytest.raises(ScannerError, match="without nvarguscamerasrc"):
        open_scanner()


def test_a_triggered_camera_is_idle_until_its_device_is_recreated_or_removed(jetson_utils, uri, device):
    scanner = open_scanner(uri=uri, sheet_per_frame=True)
    assert scanner.read(0) is None
    device.with_name("new").touch()
    device.with_name("new").replace(device)
    with pytest.raises(ScannerError, match="device was recreated"):
        scanner.read(0)
    device.unlink()
    remedy = "nvargus-daemon" if uri == "csi://0" else "cable"
    for action in (lambda: scanner.read(0), lambda: open_scanner(uri=uri, sheet_per_frame=True)):
        with pytest.raises(ScannerError, match=f"No such file.*{remedy}"):
            action()


def test_only_a_free_running_camera_fails_when_its_frames_stop(jetson_utils, monkeypatch):
    jetson_utils.arrivals.append([1])
    free_running = open_scanner()
    triggered = [open_scanner(triggered=True), open_scanner(sheet_per_frame=True)]
    assert free_running.read(0) is None
    later_s = time.monotonic() + 2
    monkeypatch.setattr(time, "monotonic", lambda: later_s)
    assert [scanner.read(0) for scanner in triggered] == [None, None]
    with pytest.raises(ScannerError, match="no frame arrived for 1 s"):
        free_running.read(0)


def test_a_free_running_camera_that_sends_nothing_does_not_open(jetson_utils):
    with pytest.raises(ScannerError, match="no frame arrived within 10 s"):
        open_scanner()
    assert jetson_utils.is_closed


def test_errors_name_their_cause(jetson_utils, monkeypatch):
    jetson_utils.arrivals.extend([Exception("videoSource failed to capture image"), [1]])
    with pytest.raises(ScannerError, match="csi://0: videoSource failed"):
        open_scanner().read(1)
    with pytest.raises(ScannerError, match="gives 256 × 16 pixels"):
        open_scanner(width_px=300).read(1)
    monkeypatch.setitem(sys.modules, "jetson_utils", SimpleNamespace())
    with pytest.raises(ScannerError, match="Build it from source"):
        open_scanner()
