"""Marked sheets are kept until their export, and for `evidence_days` after it."""

import os
import time

from edge.evidence import store
from tests.edge.console.conftest import configure_line, create_blotted_page, create_client
from tests.support.daemon_harness import wait_until


def restart_after_days(harness, days):
    """Age the evidence by `days`, and wait for the sweep that follows a start."""
    harness.stop()
    sentinel_path = store.get_evidence_path(harness.state_dir, 999)
    sentinel_path.touch()
    for path in (harness.state_dir / "evidence").rglob("*.*"):
        os.utime(path, (0, path.stat().st_mtime - days * store.DAY_S))
    os.utime(sentinel_path, (0, 0))
    harness.start()
    wait_until(lambda: not sentinel_path.exists(), "the sweep")


def list_exportable(harness):
    return [
        number for number in (1, 2, 3, 4) if "scan.tif" in store.list_member_names(harness.state_dir, number)
    ]


def test_a_marked_sheet_expires_only_after_its_export(harness, sheetgate):
    configure_line(harness)
    harness.drop_scans(*map(create_blotted_page, (1, 2, 3, 4)))
    harness.start()
    times = [record["time"] for record in harness.wait_for_records(4)]
    wait_until(lambda: list_exportable(harness) == [1, 2, 3, 4], "the evidence")
    false_alarm = {"label": "false_alarm"}
    with create_client(harness) as api:
        for number in (1, 2, 3):
            assert api.put(f"/api/sheets/{number}/mark", json=false_alarm).json() == {"exportable": True}
    restart_after_days(harness, 400)
    wait_until(lambda: list_exportable(harness) == [1, 2, 3], "the unmarked sheet's expiry")

    assert "1 good" in sheetgate("report", "--until", times[1], "--labelled", harness.directory / "first")
    with create_client(harness) as api:
        assert api.get("/api/marks/unexported").json()["sheets"] == 2
        api.get("/api/marks.zip", params={"since": times[1]}).raise_for_status()
        assert api.get("/api/marks/unexported").json() == {"sheets": 0, "bytes": 0}
        # A new mark needs a new export.
        api.put("/api/sheets/3/mark", json=false_alarm | {"note": "Checked twice"}).raise_for_status()
    store.EvidenceStore(harness.state_dir, 50, retention_days=30).delete_expired()
    assert list_exportable(harness) == [1, 2, 3]
    restart_after_days(harness, 31)
    wait_until(lambda: list_exportable(harness) == [3], "the exported sheets' expiry")


def test_a_sheet_marked_during_an_export_still_awaits_one(tmp_path):
    started_s = time.time() - 10
    path = store.get_evidence_path(tmp_path, 1, store.MARKED_DIRECTORY, ".zip")
    store.write_private(path, store.pack_archive({}))
    store.record_export(tmp_path, [1], started_s)
    assert store.list_unexported(tmp_path) == [path]
