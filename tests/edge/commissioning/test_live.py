"""Interactive calibration, with virtual, folder and replay scanners, and gates on pseudo-terminals."""

import json
import threading
import time
from contextlib import closing

import pytest

from calibration.versions import CalibrationHistory
from edge.commissioning.calibration.scan_sources import CameraSource
from edge.formats.images import read_scan
from edge.journal.database import hold_daemon_lock
from edge.scanners.aravis import AravisConfig
from edge.scanners.base import Capture
from edge.scanners.bindings import libaravis
from edge.scanners.recording import Recorder
from simulator.controller import Controller
from simulator.relays import LcusRelays, WaveshareRelays
from tests.support.calibration_harness import (
    create_job_page,
    create_source,
    run_interactively,
    run_sheetgate,
    save_image,
)
from tests.support.daemon_harness import create_page, wait_until

PRESS_ENTER = (r"Enter: (begin|ready)|lock it, and press Enter", "")
RELAY_TIMING = {"belt_speed_mm_s": 500, "sheet_pitch_mm": 2000, "lead_ms": 800, "pulse_ms": 1500}


def load_measurements(harness):
    history = CalibrationHistory(harness.directory / "line.cal")
    return history.load_measurements(history.get_active_version())


def test_wizard_calibrates_a_virtual_line(harness):
    harness.write_pages([create_job_page().artwork])
    scanner = {"type": "virtual", "pages": "references", "seed": 3}
    gate = {"deadline_ms": 20_000, "confirm_ms": 500}
    harness.configure(scanner=scanner, calibration="line.cal", gate=gate, engines={"threads": 1})
    harness.device = controller = Controller(harness.directory / "gate", deadline_s=1)
    controller.confirms = True

    def feed_sheet():
        controller.sense()
        # The first sheet is diverted after 1 s. The second has 30 s, which tolerates a loaded machine.
        controller._deadline_s = 30

    status, output = run_interactively(
        ["--config", harness.config_path, "--passes", 1, "--sheets", 5],
        ("CMYK pages", "s"),
        PRESS_ENTER,
        ("Feed one blank sheet", feed_sheet),
        ("Was the sheet", "Yes"),
    )
    assert status == 0, output
    measurements = load_measurements(harness)
    assert list(measurements) == [
        "focus",
        "flat-field",
        "linearity",
        "geometry",
        "colour (RGB)",
        "variation",
        "gate",
    ]
    assert len(CalibrationHistory(harness.directory / "line.cal").list_versions()) == 1
    assert [sheet.tray for sheet in controller.sheets] == ["reject bin", "stack"]
    assert [(line["number"], line["outcome"]) for line in harness.wait_for_records()] == [
        (1, "diverted"),
        (2, "delivered"),
    ]
    assert (
        measurements["gate"].figures["reject_sensor_ms"].value > 500
        and "Set gate.deadline_ms well under" in output
    )
    scan = save_image(
        harness.directory / "sheet.tif", create_source().print_and_scan(create_job_page().artwork)
    )
    run_sheetgate(
        "inspect",
        harness.directory / "references" / "p1.png",
        scan,
        "--calibration",
        harness.directory / "line.cal",
    )
    doctor_output = run_sheetgate("doctor", "--config", harness.config_path, "--json", status=1)
    failures = [line for line in map(json.loads, doctor_output.splitlines()) if line["state"] == "fail"]
    assert {line["check"] for line in failures} == {"gate"} and "Set gate.deadline_ms" in str(failures)


def test_folder_scanner_targets_can_be_retried_and_are_not_inspected_as_sheets(harness, flawed_line):
    harness.write_pages([create_page(1), create_page(2)])
    harness.configure(calibration="line.cal")
    harness.device = Controller(harness.directory / "gate")
    harness.drop_scans(create_page(1))
    dark, white = (read_scan(file).pixels for file in (flawed_line.dark, flawed_line.white))
    scans = iter([white, dark, dark, white, create_page(7), create_page(8)])
    steps = iter(["s", "", "f"])
    status, output = run_interactively(
        ["--config", harness.config_path],
        ("Step", lambda: next(steps)),
        ("Enter: (ready|try again)", ""),
        ("Waiting for the scan", lambda: harness.drop_scans(next(scans))),
    )
    assert (
        status == 0 and "Are they swapped?" in output and list(load_measurements(harness)) == ["flat-field"]
    )
    harness.configure(calibration="line.cal", gate={"deadline_ms": 2500})
    status, output = run_interactively(
        ["gate", "--config", harness.config_path],
        ("Feed one", lambda: harness.drop_scans(next(scans))),
        ("Was the sheet", "y"),
    )
    assert status == 0, output
    harness.configure()
    harness.start()
    harness.drop_scans(create_page(2))
    assert [line["sheet"] for line in harness.wait_for_records(4)] == ["gate test", "gate test", "s1", "s8"]
    assert harness.list_delivered_numbers() == [2, 3, 4]


def configure_replay(harness, scans, **keys):
    recorder = Recorder(harness.directory / "recording")
    for scan in scans:
        recorder.add_capture(Capture(0, read_scan(scan)))
    harness.configure(scanner={"type": "replay", "path": "recording"}, calibration="line.cal", **keys)


def test_focus_updates_until_enter_and_is_refused_while_a_daemon_runs(harness, flawed_line):
    configure_replay(harness, [flawed_line.white, flawed_line.bars])
    with hold_daemon_lock(harness.state_dir):
        status, output = run_interactively(["focus", "--config", harness.config_path])
    assert status == 2 and "Stop that one first" in output
    status, output = run_interactively(
        ["focus", "--config", harness.config_path], ("ready", ""), (r"pixels: left \d", "")
    )
    assert (
        status == 0
        and "left -" in output
        and 1 < load_measurements(harness)["focus"].figures["middle"].value < 4
    )


def test_a_relay_gate_is_timed_by_its_sensor_and_fired(harness, flawed_line):
    gate = {"type": "modbus", "pulse": "waveshare", "confirm_input": 0, "confirm_ms": 200, **RELAY_TIMING}
    configure_replay(
        harness, [flawed_line.dark] * 2, gate=gate | {"deliver": {"channel": 1, "distance_mm": 1500}}
    )
    harness.device = board = WaveshareRelays(harness.directory / "gate")
    arrival = threading.Timer(1.5, setattr, (board, "input", True))
    status, output = run_interactively(
        ["gate", "--config", harness.config_path],
        ("should be diverted", arrival.start),
        ("Was the sheet", "y"),
    )
    assert status == 0 and "gate.deliver.distance_mm is near" in output, output
    assert 0 < load_measurements(harness)["gate"].figures["reject_sensor_ms"].value < 2200
    assert [channel for _, channel, on in board.contacts.moves if on] == [1]


def test_a_gate_that_delivers_at_rest_is_refused(harness, flawed_line):
    gate = {"type": "lcus", "heartbeat": {"channel": 2, "timeout_ms": 900}, **RELAY_TIMING}
    configure_replay(
        harness, [flawed_line.dark], gate=gate | {"deliver": {"channel": 1, "distance_mm": 1500}}
    )
    harness.device = board = LcusRelays(harness.directory / "gate")
    status, output = run_interactively(
        ["gate", "--config", harness.config_path], ("Press Enter", ""), ("Was the sheet", "n")
    )
    assert (
        status == 2 and "at rest it must divert" in output and not (harness.directory / "line.cal").exists()
    )
    wait_until(lambda: not board.contacts.closed(2, time.monotonic()), "the heartbeat to be released")
    assert not any(on for _, channel, on in board.contacts.moves if channel == 1)


@pytest.mark.parametrize("line_count", [16, 100])
def test_camera_source_returns_raw_lines_without_a_sheet(line_count):
    """Uses Aravis's fake camera, in this process."""
    library = libaravis.load_aravis()
    for interface in (b"GigEVision", b"USB3Vision"):
        library.arv_disable_interface(interface)
    library.arv_enable_interface(b"Fake")
    camera = {
        "camera": "Fake_1",
        "width_px": 128,
        "lines_per_frame": 16,
        "features": ["AcquisitionFrameRate=200"],
    }
    with closing(CameraSource(AravisConfig(type="aravis", dpi=100, **camera))) as source:
        pixels = source.acquire_scan("dark", line_count).raster.pixels
    assert len(pixels) >= line_count and pixels.shape[1] == 128 and pixels.any()
