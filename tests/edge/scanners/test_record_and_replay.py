"""The virtual press, `sheetgate record`, and replay."""

import subprocess
import sys
import time
from contextlib import closing

import numpy as np
import pytest

from edge.formats.images import list_images, write_image
from edge.scanners.base import BufferPool, Capture, ScannerError
from edge.scanners.recording import INDEX_FILENAME, Recorder, ReplayConfig
from edge.scanners.virtual import VirtualConfig
from engines.imaging.raster import Raster

GREY_LEVELS = (250, 60, 160)
VIRTUAL_CONFIG = {"type": "virtual", "sheets_per_minute": 6000, "faulty_share": 0}


@pytest.fixture
def pages_directory(tmp_path):
    (tmp_path / "pages").mkdir()
    for number, grey in enumerate(GREY_LEVELS):
        write_image(tmp_path / "pages" / f"{number}.png", np.full((400, 300), grey, np.uint8), 200)
    return tmp_path / "pages"


def read_captures(config, count):
    with closing(config.open(BufferPool(count))) as scanner:
        captures = [scanner.read(30) for _ in range(count)]
        assert scanner.read(0.01) is None
    return captures


def run_record_command(tmp_path, scanner):
    (tmp_path / "line.yaml").write_text(f"state_dir: state\nwatch_only: true\nscanner: {scanner}\n")
    command = ["record", "--config", "line.yaml", "--output", "tape", "--sheets", "3"]
    return subprocess.run(
        [sys.executable, "-m", "edge", *command], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )


def test_the_virtual_press_prints_each_copy_in_order_at_the_scanners_resolution(pages_directory):
    scans = [
        capture.scan
        for capture in read_captures(
            VirtualConfig(**VIRTUAL_CONFIG, pages=pages_directory, copies=2, framing="cropped"), 6
        )
    ]
    assert {(scan.dpi, scan.pixels.shape) for scan in scans} == {(100, (200, 150, 3))}
    levels = np.reshape([scan.pixels.mean() for scan in scans], (2, 3))
    assert (levels.argsort() == np.argsort(GREY_LEVELS)).all()


def test_faulty_share_adds_defects(pages_directory):
    clean, faulty = (
        read_captures(VirtualConfig(**VIRTUAL_CONFIG | {"faulty_share": s}, pages=pages_directory), 3)
        for s in (0, 1)
    )
    # The same seed would give the same pixels.
    assert not np.array_equal(clean[0].scan.pixels, faulty[0].scan.pixels)


def test_replayed_scans_equal_the_recorded_scans(tmp_path, pages_directory):
    result = run_record_command(tmp_path, VIRTUAL_CONFIG | {"pages": "pages"})
    assert (result.returncode, result.stdout.splitlines()[-1]) == (
        0,
        "tape: 3 sheets, 0 of them without a scan",
    )
    assert len(list_images(tmp_path / "tape")) == 3
    replayed = read_captures(ReplayConfig(type="replay", path=tmp_path / "tape", speed=100), 3)
    for replayed_capture, original in zip(
        replayed, read_captures(VirtualConfig(**VIRTUAL_CONFIG, pages=pages_directory), 3), strict=True
    ):
        np.testing.assert_array_equal(replayed_capture.scan.pixels, original.scan.pixels)
    result = run_record_command(tmp_path, VIRTUAL_CONFIG | {"pages": "pages"})
    assert result.returncode == 2
    assert "tape: it exists" in result.stderr


def test_record_names_a_scanner_that_cannot_be_opened(tmp_path):
    result = run_record_command(tmp_path, VIRTUAL_CONFIG | {"pages": "absent"})
    assert result.returncode == 2
    assert "absent: no such file" in result.stderr
    assert not (tmp_path / "tape").exists()


def test_replay_preserves_timing_and_faults_of_a_damaged_recording(tmp_path):
    recorder, scan = Recorder(tmp_path), Raster(np.full((8, 8, 1), 40_000, np.uint16), 96)
    recorder.add_capture(Capture(50.0, scan))
    recorder.add_capture(Capture(50.2, None, "jammed"))
    recorder.add_capture(Capture(50.4, scan, is_intact=lambda: False))
    recorder.add_capture(Capture(50.6, scan))
    (tmp_path / "000004.tif").unlink()
    with (tmp_path / INDEX_FILENAME).open("a") as index:
        index.write('{"at_s": 0.')
    complete, jammed, overwritten, missing = read_captures(
        ReplayConfig(type="replay", path=tmp_path, speed=2), 4
    )
    assert (complete.scan.dpi, complete.scan.pixels.max()) == (96, 40_000)
    assert (jammed.fault, overwritten.scan, missing.scan) == ("jammed", None, None)
    assert "000004.tif" in missing.fault
    assert complete.started_s + 0.299 <= missing.started_s <= time.monotonic()


@pytest.mark.parametrize(
    "corrupt_index", [lambda text: text.replace("1", "2", 1), lambda text: text + "oops\n"]
)
def test_an_index_that_is_newer_or_damaged_is_refused(tmp_path, corrupt_index):
    Recorder(tmp_path)
    (tmp_path / INDEX_FILENAME).write_text(corrupt_index((tmp_path / INDEX_FILENAME).read_text()))
    with pytest.raises(ScannerError, match=INDEX_FILENAME):
        ReplayConfig(type="replay", path=tmp_path).open(BufferPool(1))
