"""`sheetgate doctor`'s checks of ONNX Runtime, the CH340 driver and Aravis."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from edge.commissioning.diagnostics import driver_checks, line_checks
from edge.scanners.base import ScannerError
from edge.scanners.bindings import libaravis
from edge.scanners.bindings.library_loader import load_shared_library

ABORT = "import os, resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); os.abort()"
LCUS_GATE = {
    "type": "lcus",
    "port": "gate",
    "belt_speed_mm_s": 500,
    "sheet_pitch_mm": 400,
    "deliver": {"channel": 1, "distance_mm": 1000},
    "heartbeat": {"channel": 2, "timeout_ms": 200},
}


def write_config(directory, **keys):
    (directory / "incoming").mkdir()
    config = {"state_dir": "state", "scanner": {"type": "folder", "path": "incoming"}, **keys}
    (directory / "line.yaml").write_text(yaml.safe_dump(config))
    return directory / "line.yaml"


def install_onnxruntime_stub(directory, monkeypatch, source):
    (directory / "onnxruntime").mkdir()
    (directory / "onnxruntime/__init__.py").write_text(source)
    (directory / "onnxruntime/datasets.py").write_text("get_example = str")
    monkeypatch.setenv("PYTHONPATH", str(directory), prepend=os.pathsep)


def test_doctor_survives_and_reports_an_onnxruntime_that_aborts_at_import(tmp_path, monkeypatch):
    install_onnxruntime_stub(tmp_path, monkeypatch, ABORT)
    config = write_config(tmp_path, watch_only=True, engines={"runtime": "onnxruntime"})
    command = [sys.executable, "-m", "edge", "doctor", "--json", "--config", config]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[3])
    assert result.returncode == 1, result.stderr
    findings = {finding["check"]: finding for finding in map(json.loads, result.stdout.splitlines())}
    assert findings["ONNX Runtime"]["state"] == "fail" and "nvpmodel" in findings["ONNX Runtime"]["remedy"]
    assert findings["speed"]["detail"] == "it was not measured"


@pytest.mark.parametrize(
    ("source", "detail"),
    [
        (f"class SessionOptions: pass\ndef InferenceSession(*arguments): {ABORT}", "it crashed: Aborted"),
        ("raise ImportError('_ARRAY_API not found')", "_ARRAY_API not found"),
    ],
)
def test_a_broken_onnxruntime_is_a_failure(tmp_path, monkeypatch, source, detail):
    install_onnxruntime_stub(tmp_path, monkeypatch, source)
    finding = driver_checks.check_onnxruntime()
    assert finding.state == "fail" and detail in finding.detail


def test_the_installed_onnxruntime_passes():
    assert driver_checks.check_onnxruntime().state == "ok"


@pytest.mark.parametrize(
    ("file_name", "text", "gate", "state"),
    [
        ("modules.dep", "kernel/drivers/usb/serial/ch341.ko.zst: usbserial.ko.zst", LCUS_GATE, "ok"),
        ("modules.builtin", "kernel/drivers/usb/serial/ch341.ko", LCUS_GATE, "ok"),
        ("ch34x", "", LCUS_GATE, "ok"),
        ("modules.dep", "kernel/drivers/spi/spi-ch341.ko:", LCUS_GATE, "fail"),
        ("modules.dep", "kernel/drivers/usb/serial/cp210x.ko:", LCUS_GATE, "fail"),
        ("gate", "", LCUS_GATE, "note"),
        ("modules.dep", "", {"type": "tagged", "port": "gate"}, "note"),
    ],
)
def test_a_missing_ch341_module_fails_an_lcus_gate_without_a_port(
    tmp_path, monkeypatch, file_name, text, gate, state
):
    (tmp_path / file_name).write_text(text)
    monkeypatch.setattr(driver_checks, "MODULE_DIRECTORY", tmp_path)
    monkeypatch.setattr(driver_checks, "USB_SERIAL_DRIVERS", tmp_path)
    monkeypatch.setattr(driver_checks, "ONNXRUNTIME_PROBE", "")
    config = write_config(tmp_path, gate=gate, scanner={"type": "replay", "path": "incoming"})
    findings = line_checks.run_diagnostics(config, None)
    assert next(finding for finding in findings if finding.check == "CH340 driver").state == state


@pytest.mark.parametrize(
    ("micro_version", "rmem_max", "notes"),
    [(23, 32 << 20, []), (20, 32 << 20, ["0.8.20 discards"]), (23, 212_992, ["net.core.rmem_max is 212992"])],
)
def test_an_old_aravis_and_a_small_socket_buffer_are_noted(
    tmp_path, monkeypatch, micro_version, rmem_max, notes
):
    (tmp_path / "rmem_max").write_text(f"{rmem_max}\n")
    monkeypatch.setattr(driver_checks, "RMEM_MAX_FILE", tmp_path / "rmem_max")
    monkeypatch.setattr(driver_checks, "ONNXRUNTIME_PROBE", "")
    monkeypatch.setattr(libaravis.load_aravis(), "arv_get_micro_version", lambda: micro_version)
    # The remaining checks would open the camera.
    monkeypatch.setattr(line_checks.LineDiagnostics, "run_checks", lambda self: [])
    config = write_config(tmp_path, watch_only=True, scanner={"type": "aravis", "camera": "T1", "dpi": 100})
    findings = [finding for finding in line_checks.run_diagnostics(config, None) if finding.check == "Aravis"]
    details = [finding.detail for finding in findings if finding.state != "ok"]
    assert findings and all(map(str.startswith, details, notes)) and len(details) == len(notes)


def test_a_library_without_a_required_function_is_too_old():
    with pytest.raises(ScannerError, match=r"too old: it has no arv_absent\. Upgrade the package libaravis"):
        load_shared_library("libaravis-0.8.so.0", "libaravis-0.8-0", {"arv_absent": (None,)})
