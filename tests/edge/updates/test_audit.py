"""Each install, refusal and rollback is in the audit trail once, whether or not the daemon runs."""

import json

import pytest

from calibration.errors import InputError
from edge.journal.audit import get_shell_user
from edge.journal.database import open_journal
from edge.updates import install
from edge.updates.audit_outbox import Requester, insert_entries
from edge.updates.store import BundleStore
from tests.edge.updates.test_running_line import start_line
from tests.support.bundle_builder import read_bundle_state
from tests.support.daemon_harness import create_page, wait_until


@pytest.mark.parametrize("daemon_runs", [True, False])
def test_commands_after_the_latest_sheet_are_in_the_jobs_audit_trail(
    harness, vendor, sheetgate, monkeypatch, daemon_runs
):
    # The test process must keep its priority.
    monkeypatch.setattr(install, "NICENESS", 0)
    start_line(harness, vendor, [create_page(1)], {"shadow_sheets": 0})
    harness.drop_scans(create_page(1))
    harness.wait_for_records(1)
    if not daemon_runs:
        harness.stop()
    with pytest.raises(InputError, match="truncated"):
        sheetgate("engines", "install", truncated := vendor.write_file(b""))
    sheetgate("engines", "install", vendor.first_bundle_path)
    sheetgate("engines", "rollback")
    audit_entries = map(json.loads, sheetgate("report", "--job", 1, "--audit", "--json").splitlines())
    refusal, installation, rollback = (entry for entry in audit_entries if entry["subject"] == "bundle")
    assert {entry["who"] for entry in (refusal, installation, rollback)} == {get_shell_user()}
    assert refusal["text"].startswith(f"Not installed. {truncated} is refused: truncated")
    assert installation["text"].startswith("Installed. Bundle 1, signed by the key")
    assert "There was no shadow run" in installation["text"]
    assert rollback["text"] == "Rolled back from bundle 1 to the shipped models."
    sheetgate("report", "--job", 1, "--html", report_path := harness.directory / "job.html")
    assert rollback["text"] in report_path.read_text()


def test_the_daemon_writes_once_what_a_killed_command_left_pending(harness, vendor):
    entries = [Requester("technician").create_entry(text) for text in ("written", "not yet written")]
    with open_journal(harness.state_dir) as database:
        insert_entries(database, entries[:1])
    with BundleStore(harness.state_dir).edit_state() as state:
        state.audit_outbox = entries
    start_line(harness, vendor, [create_page(1)])
    wait_until(lambda: not read_bundle_state(harness).audit_outbox, "the outbox to empty")
    rows = harness.query_journal("SELECT time, text FROM audit WHERE subject = 'bundle' ORDER BY id")
    assert list(map(tuple, rows)) == [(entry.time, entry.text) for entry in entries]
