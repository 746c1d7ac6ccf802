import json
import shutil
import sqlite3
import sys
import zipfile
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from calibration.errors import InputError
from calibration.versions import CalibrationHistory
from edge.commissioning.diagnostics import system_checks
from simulator.controller import Controller
from tests.edge.updates.test_running_line import ENDLESS_JOB, print_continuously
from tests.support.calibration_harness import run_sheetgate
from tests.support.daemon_harness import create_page, simulate_print, wait_until


def get_doctor_failures(harness, *arguments):
    output = run_sheetgate("doctor", "--config", harness.config_path, "--json", *arguments, status=1)
    lines = [line for line in map(json.loads, output.splitlines()) if line["state"] == "fail"]
    return {line["check"]: f"{line['detail']} {line['remedy']}" for line in lines}


def test_doctor_passes_a_valid_line_and_reports_each_failure_of_a_broken_one(harness, monkeypatch):
    harness.write_pages([create_page(1).repeat(2, 0).repeat(2, 1)])
    harness.configure(engines={"runtime": "onnxruntime"})
    harness.device = Controller(harness.directory / "gate")
    assert "answers" in run_sheetgate("doctor", "--config", harness.config_path, "--sheets-per-minute", 1)
    assert {body for _, body in harness.device.heard} == {"HELLO,1"} and not harness.state_dir.exists()
    assert "Slow the line" in get_doctor_failures(harness, "--sheets-per-minute", 1e6)["speed"]

    harness.device.unplug()
    (harness.directory / "line.cal").write_text("torn")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1e6))
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    monkeypatch.setitem(sys.modules, "pycuda.driver", None)
    harness.configure(
        calibration="line.cal", scanner={"type": "replay", "path": "x"}, engines={"runtime": "tensorrt"}
    )
    failures = get_doctor_failures(harness, "--support", harness.directory / "support.zip")
    assert set(failures) == {
        "configuration",
        "TensorRT",
        "CUDA",
        "disk",
        "scanner",
        "gate",
        "calibration",
        "speed",
    }
    assert (
        "nvidia-jetpack" in failures["TensorRT"]
        and "cable" in failures["gate"]
        and "damaged" in failures["calibration"]
    )
    assert {"doctor.json", "configuration.yaml"} < set(
        zipfile.ZipFile(harness.directory / "support.zip").namelist()
    )
    harness.config_path.write_text("gate: [")
    assert (
        "line 1"
        in get_doctor_failures(harness, "--support", harness.directory / "support.zip")["configuration"]
    )


@pytest.mark.parametrize(
    ("text", "state"),
    [
        ("# R36 (release), REVISION: 4.3, GCID: 1", "ok"),
        ("# R35 (release), REVISION: 6.0", "fail"),
        ("", "fail"),
    ],
)
def test_check_jetpack_requires_jetson_linux_36(tmp_path, text, state):
    (tmp_path / "release").write_text(text)
    assert [finding.state for finding in system_checks.check_jetpack(tmp_path / "release")] == [state]


def test_doctor_reports_daemon_alarms_and_support_archive_excludes_pages(harness):
    harness.write_pages([create_page(1)])
    harness.configure(job=ENDLESS_JOB, evidence_mb=5)
    harness.device = Controller(harness.directory / "gate")
    harness.start()
    harness.drop_scans(simulate_print(create_page(1), "spot"))
    wait_until(lambda: list((harness.state_dir / "evidence").glob("*.jpg")), "the evidence image")
    harness.device.unplug()
    wait_until(lambda: any(text.startswith("gate: ") for text in harness.list_events("alarm")), "the alarm")
    assert list(get_doctor_failures(harness, "--support", harness.directory / "plain.zip")) == ["gate"]
    get_doctor_failures(harness, "--support", harness.directory / "pages.zip", "--with-pages")
    plain, pages = (zipfile.ZipFile(harness.directory / name) for name in ("plain.zip", "pages.zip"))
    assert set(plain.namelist()) == {"doctor.json", "configuration.yaml", "events.jsonl", "sheets.jsonl"}
    sheet = json.loads(plain.read("sheets.jsonl"))
    assert sheet["reason"] == "defect" and not {"sheet", "reference"} & set(sheet)
    assert "evidence/000000001.jpg" in pages.namelist() and b'"s1"' in pages.read("sheets.jsonl")


@pytest.fixture
def line_with_recipes(harness, flawed_line, tmp_path):
    """A line whose recipes are outside the configuration's directory."""
    harness.write_pages([create_page(1)])
    (recipes := tmp_path / "recipes").mkdir()
    (recipes / "gloss.yaml").write_text("calibration: gloss.cal  # coated")
    CalibrationHistory(recipes / "gloss.cal").add_version(flawed_line.calibration, flawed_line.measurements)
    (harness.directory / "oak.decor").write_bytes(b"oak")
    harness.configure(job=ENDLESS_JOB, recipes=str(recipes))
    return harness


def test_backup_of_a_running_line_restores_and_continues_sheet_numbers(line_with_recipes, tmp_path):
    harness = line_with_recipes
    archive = tmp_path / "line.zip"
    harness.device = Controller(harness.directory / "gate")
    harness.start()
    with print_continuously(harness, lambda number: harness.drop_scans(create_page(1))):
        harness.wait_for_records(3)
        run_sheetgate("backup", "create", "--config", harness.config_path, "--output", archive)
    with pytest.raises(InputError, match="a daemon is using it"):
        run_sheetgate("backup", "restore", archive, "--yes")
    harness.kill()
    assert not any(name.endswith(".png") for name in zipfile.ZipFile(archive).namelist())
    assert archive.stat().st_mode & 0o077 == 0
    files = [
        harness.config_path,
        harness.directory / "oak.decor",
        *filter(Path.is_file, (tmp_path / "recipes").rglob("*.*")),
    ]
    contents = [file.read_bytes() for file in files]
    for directory in (harness.state_dir, harness.directory / "incoming", tmp_path / "recipes"):
        shutil.rmtree(directory)
    harness.config_path.unlink()
    (harness.directory / "oak.decor").unlink()

    with pytest.raises(InputError, match="Answer yes"):
        run_sheetgate("backup", "restore", archive, "--config", harness.config_path, input="n\n")
    assert not harness.config_path.exists()
    run_sheetgate("backup", "restore", archive, input="y\n")
    assert [file.read_bytes() for file in files] == contents
    assert (
        harness.query_journal("PRAGMA integrity_check")[0][0] == "ok"
        and (sheet_count := len(harness.wait_for_records())) >= 3
    )
    harness.device.close()
    harness.device = Controller(harness.directory / "gate")
    harness.start()
    harness.drop_scans(create_page(1))
    assert harness.wait_for_records(sheet_count + 1)[-1][
        "reason"
    ] == "ok" and harness.list_delivered_numbers() == [sheet_count + 1]


def test_restore_keeps_replaced_files_and_rejects_damaged_archives(line_with_recipes, tmp_path):
    harness = line_with_recipes
    archive = tmp_path / "line.zip"
    spare = tmp_path / "spare" / "line.yaml"
    harness.wait_for_records()
    run_sheetgate("backup", "create", "--config", harness.config_path, "--output", archive)
    archive_bytes = archive.read_bytes()
    middle = len(archive_bytes) // 2
    for damaged in (
        b"",
        archive_bytes[:middle],
        archive_bytes[:middle] + bytes(50) + archive_bytes[middle + 50 :],
    ):
        (tmp_path / "bad.zip").write_bytes(damaged)
        with pytest.raises(InputError, match=r"bad\.zip is not a backup, or is damaged"):
            run_sheetgate("backup", "restore", tmp_path / "bad.zip", "--config", spare, "--yes")
        assert not spare.parent.exists() and not list(tmp_path.rglob("*.partial"))
    assert "Remaining configuration errors" in run_sheetgate(
        "backup", "restore", archive, "--config", spare, "--yes"
    )
    assert spare.read_bytes() == harness.config_path.read_bytes() and (spare.parent / "incoming").is_dir()

    # Simulate use of the spare host, and then a power cut with commits still in the write-ahead log.
    journal = spare.parent / "state" / "journal.sqlite"
    with closing(sqlite3.connect(journal)) as database:
        database.executescript("INSERT INTO events (time, kind, text) VALUES ('', 'job', 'on the spare')")
        journal_files = {path: path.read_bytes() for path in journal.parent.glob("journal.sqlite*")}
    for path, contents in journal_files.items():
        path.write_bytes(contents)
    with pytest.raises(InputError, match=r"journal\.sqlite: already exists"):
        run_sheetgate("backup", "restore", archive, "--config", spare, "--yes")
    run_sheetgate("backup", "restore", archive, "--config", spare, "--yes", "--replace")
    for path, events in ((journal, 0), (f"{journal}.before-restore", 1)):
        with closing(sqlite3.connect(path)) as database:
            assert database.execute("SELECT COUNT(*) FROM events").fetchone()[0] == events
