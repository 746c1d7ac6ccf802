"""Aravis's real GigE Vision receiver, against a camera on the loopback interface."""

import os
import socket
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import numpy as np
import pytest

from edge.scanners.aravis import AravisConfig
from edge.scanners.base import LINES_LOST, BufferPool
from edge.scanners.bindings import libaravis
from tests.support.fake_gige_camera import GigeCamera
from tests.support.line_streams import DPI, WIDTH

HEIGHT = 16
FRAMES = np.random.default_rng(0).integers(0, 256, (4, HEIGHT, WIDTH, 1), np.uint8)
PACKETS = [GigeCamera.encode_frame(index + 1, lines) for index, lines in enumerate(FRAMES)]
# Longer than Aravis's default frame retention of 0.1 s.
PAUSE_S = 0.4
READ_TIMEOUT_S = 5


@pytest.fixture
def open_scanner(monkeypatch):
    with ExitStack() as cleanup:

        def open_scanner(supports_resend=True, sheet_per_frame=True):
            camera = cleanup.enter_context(closing(GigeCamera(WIDTH, supports_resend)))
            monkeypatch.setattr(libaravis.load_aravis(), "arv_camera_new", camera.create_arv_camera)
            config = AravisConfig(
                type="aravis",
                camera="T1",
                dpi=DPI,
                width_px=WIDTH,
                lines_per_frame=HEIGHT,
                sheet_per_frame=sheet_per_frame,
            )
            scanner = config.open(BufferPool(4)) if sheet_per_frame else config.open_camera()
            return camera, cleanup.enter_context(closing(scanner))

        yield open_scanner


def send_with_pause(camera, packets):
    """Returns a time just before the frame's last packet."""
    camera.send_packets(packets[:8])
    time.sleep(PAUSE_S)
    resumed_s = time.monotonic()
    camera.send_packets(packets[8:])
    return resumed_s


def assert_scan_equal(capture, lines):
    assert capture.fault == ""
    np.testing.assert_array_equal(capture.scan.pixels, lines)


@pytest.mark.parametrize("supports_resend", [True, False])
def test_a_frame_survives_a_belt_stop_also_after_a_damaged_frame(open_scanner, supports_resend):
    camera, scanner = open_scanner(supports_resend)
    send_with_pause(camera, PACKETS[0])
    assert_scan_equal(scanner.read(READ_TIMEOUT_S), FRAMES[0])
    camera.send_packets(PACKETS[1][:5] + PACKETS[1][6:] + PACKETS[2])
    assert scanner.read(READ_TIMEOUT_S).fault == LINES_LOST
    assert_scan_equal(scanner.read(READ_TIMEOUT_S), FRAMES[2])
    time.sleep(0.1)
    send_with_pause(camera, PACKETS[3])
    assert_scan_equal(scanner.read(READ_TIMEOUT_S), FRAMES[3])


def test_a_packet_resent_after_the_next_frame_began_completes_its_frame(open_scanner):
    camera, scanner = open_scanner()
    camera.send_packets(PACKETS[0][:5] + PACKETS[0][6:] + PACKETS[1] + PACKETS[0][5:6])
    for lines in FRAMES[:2]:
        assert_scan_equal(scanner.read(READ_TIMEOUT_S), lines)


def test_a_captures_timestamp_is_the_end_of_its_frame(open_scanner):
    camera, scanner = open_scanner()
    # Within the default retention, so that only the timing is tested.
    for packet in PACKETS[0]:
        time.sleep(0.02)
        last_packet_s = time.monotonic()
        camera.send_packets([packet])
    time.sleep(PAUSE_S)
    read_s = time.monotonic()
    assert last_packet_s <= scanner.read(READ_TIMEOUT_S).started_s < read_s - PAUSE_S / 2


def test_a_damaged_frame_does_not_get_the_next_sheets_timestamp(open_scanner):
    camera, scanner = open_scanner()
    camera.send_packets(PACKETS[0][:-1])
    time.sleep(PAUSE_S)
    next_sheet_s = time.monotonic()
    camera.send_packets(PACKETS[1])
    damaged = scanner.read(READ_TIMEOUT_S)
    assert damaged.fault == LINES_LOST and damaged.started_s < next_sheet_s - PAUSE_S / 2
    assert scanner.read(READ_TIMEOUT_S).started_s >= next_sheet_s


def test_a_frame_truncated_by_a_line_timeout_returns_the_received_lines(open_scanner):
    if libaravis.get_version() < libaravis.MIN_SHORT_FRAME_VERSION:
        pytest.skip("needs Aravis 0.8.23")
    camera, driver = open_scanner(sheet_per_frame=False)
    camera.send_packets(PACKETS[0][:1] + GigeCamera.encode_frame(1, FRAMES[0][:5])[1:])
    (block,) = driver.read_blocks(READ_TIMEOUT_S)
    np.testing.assert_array_equal(block.lines, FRAMES[0][:5])


def test_the_stream_socket_gets_the_largest_permitted_receive_buffer(open_scanner):
    camera, scanner = open_scanner()
    camera.send_packets(PACKETS[0])
    assert_scan_equal(scanner.read(READ_TIMEOUT_S), FRAMES[0])
    sizes = []
    for path in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if path.is_socket():
                with socket.socket(fileno=os.dup(int(path.name))) as udp:
                    if udp.family == socket.AF_INET and udp.getsockname()[1] == camera.get_stream_port():
                        sizes.append(udp.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF))
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as reference:
        reference.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 32 << 20)
        assert sizes == [reference.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF)]
