"""The real daemon on a web."""

import json
import shutil

import numpy as np
import pytest

from edge.formats.images import write_image
from simulator.controller import Controller
from simulator.relays import WaveshareRelays
from tests.support.daemon_harness import wait_until
from tests.support.decor_harness import DPI

BAND_LINES = 256
MM_PER_PX = 25.4 / DPI


def test_roll_map_merges_defects_across_bands_and_survives_restart(granite, harness, sheetgate):
    web = granite.harness.web.scan_lines(np.random.default_rng(2), 0, (384, 8 * BAND_LINES)).scan
    web[BAND_LINES - 1 : BAND_LINES + 2, 100:103] = 20
    web[3 * BAND_LINES + 100 : 5 * BAND_LINES - 100, 300] += np.array([25, 0, 0], np.uint8)
    bands = np.split(web, 8)
    bands[6] = granite.other_decor.scan_window().scan[:BAND_LINES]
    scanner = {"type": "folder", "path": "incoming", "framing": "web", "settle_ms": 20}
    job = {"references": str(granite.model_path)}
    calibration = granite.calibration_options[1]
    harness.configure(
        scanner=scanner, job=job, calibration=calibration, evidence_mb=50, gate={"deadline_ms": 60_000}
    )
    harness.device = Controller(harness.directory / "gate")
    for start_index, stop_index in ((0, 6), (6, 8)):
        harness.start(real=True)
        for index in range(start_index, stop_index):
            write_image(harness.directory / "incoming" / f"{index}.tif", bands[index], DPI)
        records = harness.wait_for_records(stop_index)
        harness.stop()
    reasons = " ".join(record["reason"] for record in records[1:])
    assert reasons == "defect ok defect defect ok wrong_page ok"
    assert [record["measures"]["joined"] for record in records] == [0, 1, 1, 1, 1, 1, 0, 0]
    assert set(harness.list_delivered_numbers()) - {1} == {3, 6, 8}
    assert any("nozzle has failed at column 300" in text for text in harness.list_events("notice"))
    assert (harness.state_dir / "evidence" / "000000002.jpg").exists()

    roll = json.loads(sheetgate("job", "roll", 1, "--json"))
    speck, nozzle = roll["defects"]
    assert roll["length_m"] == pytest.approx(len(web) * MM_PER_PX / 1000, abs=1e-5)
    assert (1000 * speck["from_m"], speck["left_mm"]) == pytest.approx(
        (255 * MM_PER_PX, 100 * MM_PER_PX), abs=0.1
    )
    assert (nozzle["kind"], nozzle["column"]) == ("nozzle", 300)
    assert (1000 * nozzle["from_m"], 1000 * nozzle["to_m"]) == pytest.approx(
        (868 * MM_PER_PX, 1180 * MM_PER_PX), abs=1.5
    )
    assert [stretch["reason"] for stretch in roll["diverted"]] == ["wrong_page"]
    assert "nozzle, 12.7 to 12.7 mm across, column 300" in sheetgate("job", "roll", 1)


def test_marker_is_pulsed_for_each_rejected_band(granite, harness):
    shutil.copy(granite.model_path.with_name("artwork.tif"), harness.directory)
    scanner = {"type": "virtual", "framing": "web", "pages": "artwork.tif", "dpi": DPI, "band_mm": 10}
    gate = {"type": "modbus", "pulse": "waveshare", "belt_speed_mm_s": 10, "sheet_pitch_mm": 10}
    gate |= {"deliver": {"channel": 0, "distance_mm": 15}, "marker": {"channel": 1, "distance_mm": 16}}
    # This scanner is wider than the calibrated one, so every band is rejected.
    harness.configure(
        scanner=scanner | {"copies": 3, "sheets_per_minute": 60}, gate=gate,
        job={"references": str(granite.model_path)}, calibration=granite.calibration_options[1],
    )  # fmt: skip
    harness.device = WaveshareRelays(harness.directory / "gate")
    harness.start(real=True)
    records = harness.wait_for_records(3)
    assert [record["web_m"][1] for record in records] == pytest.approx([0.01, 0.02, 0.03], abs=1e-4)

    def get_pulsed_channels():
        return [channel for _, channel, closed in harness.device.contacts.moves if closed]

    wait_until(lambda: len(get_pulsed_channels()) >= 2, "the marker")
    assert set(get_pulsed_channels()) == {1}
