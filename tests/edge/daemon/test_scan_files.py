"""Each scan file is one sheet, however it is written, renamed or left behind by a lost journal."""

import io
import shutil
import time

import numpy as np
import pytest
from PIL import Image

from calibration.errors import InputError
from edge.evidence.store import get_evidence_path
from edge.formats.images import write_image
from edge.journal.database import get_journal_path, open_journal
from edge.journal.scan_files import ScanFileHistory
from edge.journal.writer import JournalWriter
from edge.scanners.file_identity import describe_file, read_stamp
from tests.support.calibration_harness import run_sheetgate as run_command
from tests.support.daemon_harness import create_page, simulate_print, wait_until


def encode_bmp(pixels):
    encoded = io.BytesIO()
    Image.fromarray(pixels[..., 0]).save(encoded, "BMP")
    return encoded.getvalue()


def list_passes(harness):
    return sorted({int(body[5:]) for _, body in harness.device.heard if body.startswith("PASS,")})


def test_empty_renamed_and_preallocated_files_are_one_sheet_each(directory_line):
    incoming = directory_line.directory / "incoming"
    directory_line.start()
    (incoming / "scan.png").touch()
    assert directory_line.wait_for_reasons(1) == ["unreadable"]
    write_image(incoming / "scan.png", create_page(2), 100)
    assert directory_line.wait_for_reasons(2)[1] == "ok"

    (incoming / "scan.png").rename(incoming / "archived.png")
    contents = encode_bmp(create_page(3))
    with (incoming / "slow.bmp").open("wb", buffering=0) as file:
        file.truncate(len(contents))
        for start in range(0, len(contents), 1500):
            file.write(contents[start : start + 1500])
            time.sleep(0.3)
    assert directory_line.wait_for_reasons(3)[2] == "ok"

    directory_line.stop()
    (incoming / "slow.bmp").rename(incoming / "renamed-while-stopped.bmp")
    directory_line.start()
    directory_line.drop_scans(create_page(4))
    assert [record["sheet"] for record in directory_line.wait_for_records(4)] == [
        "scan",
        "scan",
        "slow",
        "s1",
    ]
    assert directory_line.list_delivered_numbers() == [2, 3, 4]


@pytest.mark.parametrize(
    ("get_partial_contents", "is_same_scan"),
    [
        (lambda contents: b"", False),
        (lambda contents: contents[:1078], False),
        (lambda contents: contents[:1078].ljust(len(contents), b"\0"), False),
        (lambda contents: contents[:40_000], True),
        (lambda contents: contents[:40_000].ljust(len(contents), b"\0"), True),
        (lambda contents: contents[:1078] + contents[40_000:].rjust(len(contents) - 1078, b"\0"), True),
    ],
    ids=["empty", "header", "preallocated", "truncated", "half filled", "half filled from the end"],
)
def test_an_abandoned_file_is_recognised_when_completed_and_never_hides_a_later_scan(
    tmp_path, get_partial_contents, is_same_scan
):
    rng = np.random.default_rng(0)
    first, second = (encode_bmp(rng.integers(1, 256, (300, 300, 1), np.uint8)) for _ in range(2))
    path = tmp_path / "scan.bmp"
    with open_journal(tmp_path / "state") as database:
        journal = JournalWriter(database)
        history = ScanFileHistory(journal)
        for completed, expected in ((first, is_same_scan), (second, False)):
            path.write_bytes(get_partial_contents(first))
            size, mtime_ns = read_stamp(path)
            history.add(describe_file(path, (size, mtime_ns - 1)).mark_incomplete())
            assert journal.commit()
            path.write_bytes(completed)
            assert history.contains(path, (len(completed), mtime_ns + 1)) == expected


def test_a_copy_that_keeps_its_original_is_another_sheet(directory_line):
    directory_line.start()
    directory_line.drop_scans(create_page(1))
    directory_line.wait_for_records(1)
    shutil.copy2(directory_line.directory / "incoming/s1.png", directory_line.directory / "incoming/s2.png")
    assert directory_line.wait_for_reasons(2) == ["ok", "duplicate"]


def test_a_lost_journal_reuses_no_scan_and_no_number(directory_line, sheetgate):
    directory_line.drop_scans(create_page(1), create_page(2))
    directory_line.start()
    directory_line.wait_for_records(2)
    directory_line.kill()
    journal = get_journal_path(directory_line.state_dir)
    journal.write_bytes(b"")
    with pytest.raises(InputError, match=r"journal\.sqlite: the file is empty.*move the file aside"):
        sheetgate("run")
    journal.unlink()
    directory_line.device.heard.clear()
    directory_line.start()
    wait_until(lambda: directory_line.list_events("skipped"))
    directory_line.drop_scans(create_page(3))
    assert [(record["number"], record["sheet"]) for record in directory_line.wait_for_records(1)] == [
        (3, "s3")
    ]
    assert list_passes(directory_line) == [3]
    assert "records_lost: The journal has no records of sheets 1 to 2" in sheetgate("alarm", "list")


def test_a_restore_on_the_same_machine_reuses_no_scan_number_or_evidence(directory_line, tmp_path):
    directory_line.configure(evidence_mb=10)
    directory_line.drop_scans(create_page(1))
    directory_line.start()
    directory_line.wait_for_records(1)
    run_command("backup", "create", "--config", directory_line.config_path, "--output", tmp_path / "line.zip")
    directory_line.drop_scans(create_page(2), simulate_print(create_page(3), "spot"))
    wait_until(get_evidence_path(directory_line.state_dir, 3).exists)
    directory_line.stop()
    # Simulate the state of a release that had no sheet counter.
    (directory_line.state_dir / "sheet-counter").unlink()
    run_command("backup", "restore", tmp_path / "line.zip", "--yes", "--replace")
    time.sleep(0.05)
    directory_line.drop_scans(create_page(4))
    directory_line.device.heard.clear()
    directory_line.start()
    assert [(record["number"], record["sheet"]) for record in directory_line.wait_for_records(2)] == [
        (1, "s1"),
        (4, "s4"),
    ]
    assert list_passes(directory_line) == [4]
    assert any("no records of sheets 2 to 3" in text for text in directory_line.list_events("alarm"))
