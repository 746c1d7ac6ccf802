"""Against SANE's own test backend, the only one that these tests let it load."""

import signal
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from edge.scanners.base import BufferPool, ScannerError
from edge.scanners.bindings import libsane
from edge.scanners.sane import SaneConfig

SHEETS_IN_FEEDER = 10


@pytest.fixture(autouse=True, scope="module")
def restrict_to_test_backend(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sane")
    (directory / "dll.conf").write_text("test\n")
    (directory / "test.conf").write_text("number_of_devices 1\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SANE_CONFIG_DIR", str(directory))
        yield


@pytest.fixture(autouse=True)
def wait_for_backend_thread(monkeypatch):
    """The backend cancels its reader thread asynchronously, which occasionally deadlocks in malloc.

    Every page here fits in its pipe, so the thread can end by itself before the first read.
    """
    sane = libsane.load_sane()
    threads = Path("/proc/self/task")
    start = sane.sane_start

    def start_and_wait(handle):
        existing_threads = set(threads.iterdir())
        deadline_s = time.monotonic() + 5
        status = start(handle)
        while set(threads.iterdir()) - existing_threads and time.monotonic() < deadline_s:
            time.sleep(0.001)
        return status

    monkeypatch.setattr(sane, "sane_start", start_and_wait)


def open_scanner(options=None, **overrides):
    defaults = {"type": "sane", "device": "test:0", "source": "Automatic Document Feeder", "dpi": 25}
    options = {"test-picture": "Grid", "br-x": 50.8, "br-y": 100, **(options or {})}
    return closing(
        SaneConfig(**{**defaults, **overrides}, options=options).open(BufferPool(SHEETS_IN_FEEDER))
    )


def assert_is_grid(pixels):
    """The backend's test image is a chequerboard of 10 mm squares."""
    white = np.iinfo(pixels.dtype).max
    squares = pixels[5::10, 5::10][:4, :4]
    assert (squares == white * (np.indices((4, 4)).sum(0) % 2 == 0)[..., None]).all()


@pytest.mark.parametrize(("mode", "channels"), [("Gray", 1), ("Color", 3)])
@pytest.mark.parametrize("depth", [8, 16])
def test_a_sheet_is_scanned_as_configured(mode, channels, depth):
    with open_scanner({"depth": depth}, mode=mode) as scanner:
        scan = scanner.read(0).scan
    assert (scan.dpi, scan.pixels.shape[2], scan.pixels.itemsize * 8) == (25, channels, depth)
    assert scan.pixels.shape[:2] == pytest.approx((98, 50), abs=2)
    assert_is_grid(scan.pixels)


@pytest.mark.parametrize("options", [{"hand-scanner": True}, {"ppl-loss": 7}, {"read-limit": True}])
def test_unknown_length_padded_lines_and_small_reads_are_decoded(options):
    with open_scanner(options, mode="Gray") as scanner:
        assert_is_grid(scanner.read(0).scan.pixels)


def test_an_empty_feeder_is_idle():
    with open_scanner() as scanner:
        captures = [scanner.read(0) for _ in range(SHEETS_IN_FEEDER + 1)]
    assert all(capture.scan for capture in captures[:-1])
    assert captures[-1] is None


def test_a_jam_is_reported_as_a_fault_and_the_next_read_raises():
    with open_scanner({"read-return-value": "SANE_STATUS_JAMMED"}) as scanner:
        capture = scanner.read(0)
        assert capture.scan is None
        assert "jammed" in capture.fault
        with pytest.raises(ScannerError, match=r"jammed.*Clear the paper path"):
            scanner.read(0)


def test_a_truncated_page_is_reported_as_a_fault():
    with open_scanner({"read-return-value": "SANE_STATUS_EOF"}) as scanner:
        capture = scanner.read(0)
    assert capture.scan is None
    assert "did not arrive" in capture.fault


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"device": "test:9"}, "can't be opened"),
        ({"mode": "Sepia"}, "refused mode: Sepia"),
        ({"dpi": 2400}, "Set dpi to 1200"),
        ({"options": {"sparkle": 1}}, "no option sparkle"),
        ({"options": {"depth": "deep"}}, "depth can't be 'deep'"),
        ({"options": {"depth": 1}, "mode": "Gray"}, "8 or 16 bits"),
    ],
)
def test_errors_name_the_unsupported_setting(overrides, message):
    with pytest.raises(ScannerError, match=message), open_scanner(**overrides) as scanner:
        scanner.read(0)


def is_sigpipe_ignored():
    """`signal.getsignal` does not see a change that a C library made."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return bool(int(status["SigIgn"], 16) >> (signal.SIGPIPE - 1) & 1)


def test_a_broken_pipe_does_not_become_fatal():
    with open_scanner() as scanner:
        assert scanner.read(0) is not None
        assert is_sigpipe_ignored()
    assert is_sigpipe_ignored()
