"""Alarms report a failing line, and stay latched where an operator must act."""

import json
import sqlite3
from contextlib import closing

import pytest

from calibration.errors import InputError
from edge.config import AlarmConfig
from edge.daemon.monitoring.reject_monitor import REMEDIES, RejectMonitor
from edge.journal import schema
from edge.journal.alarms import Alarm, read_alarms
from edge.journal.database import get_journal_path, open_journal
from engines.results import Reason
from simulator.controller import Controller
from tests.support.daemon_harness import create_page, simulate_print, wait_until


def list_alarms(sheetgate):
    records = map(json.loads, sheetgate("alarm", "list", "--json").splitlines())
    return {alarm["name"]: alarm["text"] for alarm in records}


def replay_reasons(reasons):
    """Return the active alarms after each sheet."""
    monitor = RejectMonitor(AlarmConfig())
    active = {}
    history = []
    for reason in reasons:
        active = {name: text for name, text in (active | dict(monitor.add_verdict(reason))).items() if text}
        history.append(active)
    return history


@pytest.mark.parametrize("reason", [reason for reason in Reason if reason is not Reason.OK])
def test_a_run_of_any_reason_raises_one_alarm_with_its_count_and_remedy(reason):
    history = replay_reasons([reason] * 19)
    assert not history[1] and history[4]
    (text,) = history[-1].values()
    assert text.startswith("19 sheets in a row were rejected") and text.endswith(REMEDIES[reason])


def test_a_high_rate_raises_an_alarm_that_clears_after_recovery():
    cycle = [Reason.DEFECT, Reason.OK, Reason.TEXT, Reason.OK, Reason.DEFECT, Reason.OK]
    history = replay_reasons(cycle * 4 + [Reason.OK] * 19)
    assert not any(history[:18]) and all(history[18:-1]) and not history[-1]
    assert history[22]["rejects"].startswith("12 of the last 23 sheets were rejected, 8 as `defect`")
    assert not any(replay_reasons(([Reason.DEFECT] + [Reason.OK] * 9) * 20))


def test_the_daemon_raises_clears_and_latches_alarms(harness, sheetgate):
    references = harness.write_pages(map(create_page, range(1, 21)))
    harness.configure(job=None, gate={"deadline_ms": 2000})
    harness.device = Controller(harness.directory / "gate")
    harness.start()
    harness.drop_scans(*[create_page(1)] * 6)
    harness.wait_for_records(6)
    assert "6 sheets in a row" in list_alarms(sheetgate)["no_page"]
    sheetgate("job", "load", references)
    wait_until(lambda: not list_alarms(sheetgate))

    harness.drop_scans(*(simulate_print(create_page(number), "spot") for number in range(1, 7)))
    harness.wait_for_records(12)
    assert list_alarms(sheetgate)["rejects"].startswith("6 sheets in a row were rejected, 6 as `defect`")
    with pytest.raises(InputError, match="needs no acknowledgement"):
        sheetgate("alarm", "acknowledge", "rejects")

    send = harness.device.send
    harness.device.send = lambda body: None if body == "ACK,PASS,13" else send(body)
    # The controller sends no SHEET frames, so page 9 may have been skipped, or its scan lost.
    harness.drop_scans(create_page(7), create_page(8), create_page(10), create_page(11))
    harness.wait_for_records(16)
    harness.stop()
    harness.start()
    alarms = list_alarms(sheetgate)
    assert alarms.keys() == {"unconfirmed", "sequence"}
    assert "sheet 13." in alarms["unconfirmed"] and "sheet 15 " in alarms["sequence"]
    sheetgate("alarm", "acknowledge", "unconfirmed")
    assert list_alarms(sheetgate).keys() == {"sequence"}
    assert (
        "Acknowledged unconfirmed"
        in harness.query_journal("SELECT text FROM audit WHERE subject = 'alarm'")[0][0]
    )


def test_a_format_2_journal_keeps_its_alarms_and_files(tmp_path):
    events = [
        ("alarm", "gate: unplugged"),
        ("cleared", "gate"),
        ("alarm", "unconfirmed: Check sheet 3: it may be in the stack."),
        ("alarm", "Job 3 failed: no pages"),
        ("alarm", "rollback: bundle 2"),
        ("cleared", "lamp"),
        ("alarm", "lamp: dim"),
    ]
    with closing(sqlite3.connect(get_journal_path(tmp_path))) as database, database:
        database.create_function("strict_json", 1, schema.convert_to_strict_json)
        for statement in (
            *schema.FORMAT_1_STATEMENTS,
            *schema.FORMAT_2_STATEMENTS,
            "PRAGMA user_version = 2",
        ):
            database.execute(statement)
        database.executemany("INSERT INTO events (time, kind, text) VALUES ('', ?, ?)", events)
        database.execute("INSERT INTO files VALUES (?, 10, 20, 'abc')", (b"s1.png",))
    with open_journal(tmp_path) as database:
        assert read_alarms(database) == {
            "unconfirmed": Alarm("unconfirmed", "Check sheet 3: it may be in the stack.", latched=True),
            "lamp": Alarm("lamp", "dim"),
        }
        file_row = database.execute("SELECT * FROM files").fetchone()
        assert tuple(file_row) == (1, b"s1.png", 10, 20, "abc", 0, 0)
