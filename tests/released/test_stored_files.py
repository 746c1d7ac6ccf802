"""Files that the released commit f66cff4 wrote must open without loss.

`f66cff4.tar.xz` is an installation made with that commit's commands and daemon, and must never be regenerated
with later code. Its line inspected a faulty and a good sheet with bundle 7. `expected/` holds what that
commit's commands and API returned for it. To keep the archive small, the sheets are small, the colour tables
have 13 nodes per axis, and the bundle's graphs have coarsely rounded weights (zeros in the flow network).
"""

import json
import shutil
import socket
import subprocess
import sys
import tarfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest
import yaml
from typer.testing import CliRunner

from edge.cli.app import app

ARCHIVE = Path(__file__).parent / "f66cff4.tar.xz"
REPOSITORY_ROOT = Path(__file__).parents[2]
CREDENTIALS = ("Quality", "released password")
TIMEOUT_S = 120
LISTING_COMMANDS = {
    "report": ("report",),
    "events": ("report", "--events"),
    "jobs": ("job", "list"),
    "bundles": ("engines", "list"),
    "calibrations": ("calibrate", "list"),
}
# Their values are absolute paths within the installation, which has moved.
PATH_KEYS = ("evidence", "report")


@pytest.fixture
def installation(tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path / "line", filter="data")
    return tmp_path / "line"


def run_command(*arguments, expected_status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == expected_status, result.output
    return result.stdout


def parse_records(text):
    return [json.loads(line) for line in text.splitlines()]


def read_expected_records(installation, name):
    return parse_records((installation / "expected" / f"{name}.jsonl").read_text())


def assert_contains(actual, expected):
    """Compare JSON values, allowing `actual` further keys at any depth."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            if key in PATH_KEYS and value:
                assert Path(actual[key]).name == Path(value).name
            else:
                assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    else:
        assert actual == expected


def assert_same_verdicts(output, expected_records):
    """Scores may change with the pipeline, so only the reasons and the defects' boxes are compared."""
    assert [record["reason"] for record in expected_records] == ["ok", "defect"]
    for actual, expected in zip(parse_records(output), expected_records, strict=True):
        assert (actual["sheet"], actual["reason"]) == (expected["sheet"], expected["reason"])
        expected_boxes = [pytest.approx(defect["box"], abs=4) for defect in expected["defects"]]
        assert [defect["box"] for defect in actual["defects"]] == expected_boxes


def wait_until(get_result):
    deadline_s = time.monotonic() + TIMEOUT_S
    while time.monotonic() < deadline_s:
        with suppress(httpx.ConnectError):
            if result := get_result():
                return result
        time.sleep(0.1)
    pytest.fail(f"The condition was still false after {TIMEOUT_S} s.")


@contextmanager
def run_daemon(config_file):
    """Yield a client of the daemon's console, with no credentials."""
    config = yaml.safe_load(config_file.read_text())
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = config["console"]["port"] = server.getsockname()[1]
    config_file.write_text(yaml.safe_dump(config))
    command = [sys.executable, "-m", "edge", "run", "--config", config_file]
    with (
        subprocess.Popen(command, cwd=REPOSITORY_ROOT) as daemon,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=TIMEOUT_S, trust_env=False) as client,
    ):
        try:
            wait_until(lambda: daemon.poll() is not None or client.get("/healthz"))
            assert daemon.poll() is None
            yield client
        finally:
            daemon.terminate()


@pytest.mark.parametrize("name", LISTING_COMMANDS)
def test_commands_list_the_same_records(installation, name):
    expected = read_expected_records(installation, name)
    output = run_command(*LISTING_COMMANDS[name], "--config", installation / "sheetgate.yaml", "--json")
    assert expected
    assert_contains(parse_records(output), expected)


def test_the_daemon_serves_the_stored_state_and_continues_from_it(installation):
    config_file = installation / "sheetgate.yaml"
    expected = json.loads((installation / "expected/api.json").read_text())
    with run_daemon(config_file) as client:
        assert client.get("/api/sheets/1").status_code == 401
        name, password = CREDENTIALS
        client.post("/api/session", json={"name": name, "password": password}).raise_for_status()
        sheet = client.get("/api/sheets/1").json()
        assert_contains(sheet, expected["/api/sheets/1"])
        assert sheet["mark"]["label"] == "false_alarm"
        for image_name in sheet["pictures"]:
            assert client.get(f"/api/sheets/1/{image_name}.jpg").content.startswith(b"\xff\xd8")
        assert client.get("/api/jobs/1/sensitivity").json()["in_force"]["threshold"] == 0.97
        audit_entries = client.get("/api/audit").json()
        assert_contains(audit_entries[-len(expected["/api/audit"]) :], expected["/api/audit"])

        run_command("job", "load", installation / "references", "--config", config_file)
        shutil.copy(installation / "scans/good.png", installation / "incoming/next.png")
        wait_until(lambda: client.get("/api/sheets/3").is_success)
        new_sheet = client.get("/api/sheets/3").json()
    assert (new_sheet["sheet"], new_sheet["reason"], new_sheet["bundle"]) == ("next", "ok", 7)
    assert new_sheet["calibration"] == sheet["calibration"]


def test_the_bundle_installs_and_runs_on_the_stored_recent_sheet(installation):
    # In a subprocess, because the command lowers its process's priority.
    arguments = ["engines", "install", installation / "7.bundle", "--config", installation / "sheetgate.yaml"]
    process = subprocess.run(
        [sys.executable, "-m", "edge", *arguments], cwd=REPOSITORY_ROOT, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert "0 of 1 recent sheets changed" in process.stdout


def test_the_calibration_and_the_installed_models_give_the_same_verdicts(installation):
    models_directory = run_command("engines", "path", "--config", installation / "sheetgate.yaml").strip()
    assert Path(models_directory).is_relative_to(installation)
    options = ["--calibration", installation / "line.cal", "--models", models_directory, "--json"]
    page_file = installation / "references/p1.png"
    output = run_command("inspect", page_file, installation / "scans", *options, expected_status=1)
    assert_same_verdicts(output, read_expected_records(installation, "inspect"))


def test_the_decor_gives_the_same_verdicts(installation):
    directory = installation / "decor"
    options = ["--calibration", directory / "scanner.cal", "--json"]
    output = run_command(
        "inspect", directory / "granite.decor", directory / "scans", *options, expected_status=1
    )
    expected = read_expected_records(installation, "decor")
    assert_same_verdicts(output, expected)
    assert [record["measures"]["in_artwork"] for record in parse_records(output)] == [1, 1]


def test_the_backup_restores_every_file(installation, tmp_path):
    spare_directory = tmp_path / "spare"
    config_file = spare_directory / "sheetgate.yaml"
    run_command("backup", "restore", installation / "backup.zip", "--config", config_file, "--yes")
    version_files = [f"line.cal.versions/{number}.cal" for number in (1, 2)]
    for name in ("sheetgate.yaml", "release.pub", "line.cal", "state/accounts.json", *version_files):
        assert (spare_directory / name).read_bytes() == (installation / name).read_bytes()
    for name in ("jobs", "calibrations"):
        output = run_command(*LISTING_COMMANDS[name], "--config", config_file, "--json")
        assert_contains(parse_records(output), read_expected_records(installation, name))
    # A backup holds no evidence.
    expected = [record | {"evidence": None} for record in read_expected_records(installation, "report")]
    assert_contains(parse_records(run_command("report", "--config", config_file, "--json")), expected)
