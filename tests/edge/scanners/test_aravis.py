"""Against Aravis's own fake camera, in this process. No network or USB interface is enabled."""

import ctypes
import time
from contextlib import closing

import numpy as np
import pytest
from pydantic import ValidationError

from edge.scanners import aravis
from edge.scanners.aravis import AravisConfig, count_missing_frames
from edge.scanners.base import LINES_LOST, BufferPool, ScannerError
from edge.scanners.bindings import libaravis
from tests.support.line_streams import DPI, WIDTH, assert_contains_sheet, generate_stream

HEIGHT = 16


@pytest.fixture(autouse=True)
def arv():
    library = libaravis.load_aravis()
    library.arv_disable_interface(b"GigEVision")
    library.arv_disable_interface(b"USB3Vision")
    library.arv_enable_interface(b"Fake")
    return library


def create_config(features=(), **overrides):
    defaults = {
        "type": "aravis",
        "camera": "Fake_1",
        "dpi": DPI,
        "width_px": WIDTH,
        "lines_per_frame": HEIGHT,
    }
    return AravisConfig(**{**defaults, **overrides}, features=("AcquisitionFrameRate=500", *features))


def inject_lines(arv, monkeypatch, lines, dropped=()):
    """Replace the fake camera's test pattern with `lines`, and drop the frames indexed by `dropped`."""
    pop = arv.arv_stream_timeout_pop_buffer
    blocks = enumerate(lines.reshape(-1, HEIGHT * lines[0].size))

    def pop_injected_buffer(stream, timeout_us):
        while buffer := pop(stream, timeout_us):
            index, block = next(blocks, (None, None))
            if index is not None and index not in dropped:
                ctypes.memmove(arv.arv_buffer_get_data(buffer, None), block.ctypes.data, block.nbytes)
                return buffer
            arv.arv_stream_push_buffer(stream, buffer)
            if index is None:
                break
        return None

    monkeypatch.setattr(arv, "arv_stream_timeout_pop_buffer", pop_injected_buffer)


def read_until(scanner, predicate):
    deadline_s = time.monotonic() + 30
    while time.monotonic() < deadline_s:
        if (capture := scanner.read(0.2)) and predicate(capture):
            return capture
    pytest.fail("no matching capture within 30 s")


def read_capture(scanner):
    return read_until(scanner, bool)


@pytest.mark.parametrize(("pixel_format", "channels"), [("Mono8", 1), ("Mono16", 1), ("RGB8", 3)])
def test_sheets_are_segmented_across_a_frame_id_wraparound(arv, monkeypatch, pixel_format, channels):
    # The fake camera's frame IDs wrap after 135 frames.
    lines, spans = generate_stream([160] * 10, np.random.default_rng(0), channels=channels)
    lines = lines.astype(np.uint16) * 257 if pixel_format == "Mono16" else lines
    inject_lines(arv, monkeypatch, lines, dropped=[25])
    opened_s = time.monotonic()
    with closing(create_config(pixel_format=pixel_format).open(BufferPool(10))) as scanner:
        captures = [read_capture(scanner) for _ in spans]
    times_s = [opened_s, *(capture.started_s for capture in captures), time.monotonic()]
    assert times_s == sorted(times_s)
    assert (captures.pop(1).fault, spans.pop(1)) == (LINES_LOST, (320, 480))
    for capture, span in zip(captures, spans, strict=True):
        assert_contains_sheet(capture, lines, span)


def test_a_captures_timestamp_is_independent_of_the_read_time():
    with closing(create_config(sheet_per_frame=True).open(BufferPool(2))) as scanner:
        time.sleep(1)
        assert read_capture(scanner).started_s < time.monotonic() - 0.5


@pytest.mark.parametrize("height", [HEIGHT // 2, HEIGHT * 2])
def test_a_short_or_damaged_frame_is_never_a_scan(arv, height):
    buffers = BufferPool(1)

    def is_lost(capture):
        if capture.scan:
            assert capture.scan.pixels.shape == (HEIGHT, WIDTH, 1)
            buffers.release(capture.scan.pixels)
        return capture.scan is None

    with closing(create_config(sheet_per_frame=True).open(buffers)) as scanner:
        assert not is_lost(read_capture(scanner))
        setting = f"Height={height}".encode()
        libaravis.call_checked(arv.arv_device_set_features_from_string, scanner._camera._device, setting)
        assert read_until(scanner, is_lost).fault == LINES_LOST


def test_a_stopped_belt_times_out_and_a_disconnected_camera_raises(arv, monkeypatch):
    monkeypatch.setattr(aravis, "LINK_CHECK_INTERVAL_S", 0)
    inject_lines(arv, monkeypatch, generate_stream([160], np.random.default_rng(0))[0][:160])
    with closing(create_config().open(BufferPool(2))) as scanner:
        assert scanner.read(0.3) is None

        def raise_timeout(*arguments):
            raise libaravis.AravisError("timeout")

        monkeypatch.setattr(arv, "arv_device_read_register", raise_timeout)
        with pytest.raises(ScannerError, match="does not answer"):
            read_capture(scanner)


def test_frame_trigger_sets_the_cameras_trigger_features(arv):
    arv.arv_camera_get_string.restype = ctypes.c_char_p
    with closing(
        create_config(sheet_per_frame=True, frame_trigger="Software").open(BufferPool(2))
    ) as scanner:
        camera = ctypes.c_void_p(scanner._camera._camera)
        values = [
            arv.arv_camera_get_string(camera, name, None) for name in (b"TriggerSource", b"TriggerMode")
        ]
    assert values == [b"Software", b"On"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"camera": "Absent"}, "'Absent' can't be opened"),
        ({"encoder": {"divider": 4}}, "refused EncoderSelector=Encoder0"),
        ({"features": ["TriggerMode=Sideways"]}, "refused TriggerMode=Sideways"),
    ],
)
def test_errors_name_the_camera_or_the_refused_setting(overrides, message):
    with pytest.raises(ScannerError, match=message):
        create_config(**overrides).open(BufferPool(2))


@pytest.mark.parametrize(
    "overrides", [{"encoder": {}, "line_rate_hz": 1000}, {"frame_trigger": "Line3"}, {"framing": "cropped"}]
)
def test_conflicting_settings_fail_validation(overrides):
    with pytest.raises(ValidationError, match=r"Remove|Set"):
        create_config(**overrides)


@pytest.mark.parametrize(
    ("earlier_id", "later_id", "expected"),
    [
        (5000, 5001, 0),
        (65_535, 1, 0),
        (65_534, 1, 1),
        (65_535, 65_536, 0),
        (70_000, 70_003, 2),
        (70_000, 1, 1000),
    ],
)
def test_missing_frames_are_counted_from_frame_ids(earlier_id, later_id, expected):
    assert count_missing_frames(earlier_id, later_id) == expected
