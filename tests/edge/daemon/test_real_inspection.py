"""`sheetgate run` as shipped: the real inspector, on simulated print."""

import re
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
from PIL import Image

from calibration import store
from engines.calibrators.simulated_line import calibrate_line
from simulator.line import Line
from simulator.pages import compose_page
from tests.support.daemon_harness import DEFAULT_TIMEOUT_S, create_page


def test_the_demo_diverts_faults_and_delivers_good_sheets(tmp_path):
    command = [sys.executable, "-m", "edge", "demo", "--sheets", "4", "--keep", tmp_path]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert re.search(r"page 4, again +page 4: duplicate +reject bin", output)
    assert re.search(r"page 3, another record +page 3: .*wrong_text.* reject bin", output)
    assert "Faulty sheets: 3 diverted, 0 delivered." in output and "Pages still owed: 0." in output
    with Image.open(tmp_path / "state/evidence/000000002.jpg") as image:
        assert min(image.size) >= 500


def test_the_virtual_scanner_feeds_a_watch_only_line(harness):
    rng = np.random.default_rng(1)
    size_px = (400, 400)
    harness.write_pages(compose_page(rng, size_px).artwork for _ in range(3))
    store.write_calibration_file(calibrate_line(Line.draw(1), size_px), harness.directory / "scanner.cal")
    scanner = {
        "type": "virtual",
        "pages": "references",
        "seed": 1,
        "faulty_share": 0,
        "sheets_per_minute": 120,
    }
    harness.configure(gate=None, watch_only=True, scanner=scanner, calibration="scanner.cal")
    harness.start(real=True)
    records = harness.wait_for_records(3)
    assert [(record["page"], record["reason"], record["outcome"]) for record in records] == [
        (number, "ok", "ungated") for number in (1, 2, 3)
    ]
    assert (
        records[0]["calibration"] == store.read_calibration_file(harness.directory / "scanner.cal").identity
    )
    harness.stop()


@pytest.mark.skipif(find_spec("tensorrt") is not None, reason="needs a machine without TensorRT")
def test_a_line_configured_for_tensorrt_does_not_fall_back_to_the_cpu(harness):
    harness.write_pages([create_page(1)])
    harness.configure(engines={"runtime": "tensorrt"})
    harness.start(real=True, wait=False)
    assert harness.daemon.wait(DEFAULT_TIMEOUT_S) == 2
    harness.close()
    assert harness.count_log_lines("TensorRT") and not harness.count_log_lines("Traceback")
