"""Drift alarms, driven by real inspection results of a simulated ageing scanner."""

from dataclasses import replace

import numpy as np
import pytest

from edge.config import AlarmConfig
from edge.daemon.monitoring.alarms import AlarmManager
from edge.daemon.monitoring.drift import WINDOW_SHEETS
from edge.journal.alarms import read_alarms
from edge.journal.database import open_journal
from edge.journal.writer import JournalWriter
from tests.support.inspection_harness import create_letter_page, create_uniform_page


def compute_dust_gain(columns):
    return 1 - 0.35 * np.exp(-(((columns - 250) / 1.2) ** 2))


@pytest.mark.parametrize(
    ("name", "compute_gain", "expected_text"),
    [
        ("lamp", lambda columns: 0.86 + 0 * columns, "as bright as when calibrated"),
        ("shading", lambda columns: 1.07 - 0.18 * columns / columns.max(), "across the sheets"),
        ("colour_drift", lambda columns: (1, 1, 0.925) + 0 * columns, "of the way to being rejected"),
        ("dust", compute_dust_gain, "64 mm from the scan's left edge (column 250)"),
    ],
)
def test_drift_alarm_is_raised_while_sheets_pass_and_clears_afterwards(
    inspection_harness, tmp_path, name, compute_gain, expected_text
):
    scan = inspection_harness.simulate_scan(create_letter_page())
    drifted_scan = (
        (scan * compute_gain(np.arange(scan.shape[1])[:, None]) ** (1 / 2.2)).round().astype(np.uint8)
    )
    baseline, drifted = (
        inspection_harness.inspect(create_letter_page(), pixels) for pixels in (scan, drifted_scan)
    )
    assert baseline.passed and drifted.passed
    with open_journal(tmp_path) as database:
        alarms = AlarmManager(journal := JournalWriter(database), AlarmConfig())
        for verdict in [baseline] * 5 + [drifted] + [baseline] * WINDOW_SHEETS:
            alarms.add_inspection(verdict)
            assert not alarms.active
        for _ in range(WINDOW_SHEETS):
            alarms.add_inspection(drifted, scan_dpi=100)
        assert (
            journal.commit()
            and expected_text in alarms.active[name]
            and read_alarms(database).keys() == alarms.active.keys()
        )
        for _ in range(WINDOW_SHEETS):
            alarms.add_inspection(baseline)
        assert journal.commit() and not alarms.active and not read_alarms(database)


def test_restart_clears_the_previous_runs_alarms(tmp_path):
    with open_journal(tmp_path) as database:
        AlarmManager(journal := JournalWriter(database), AlarmConfig()).set_alarm("gate", "It is unplugged.")
        journal.log_event("alarm", "Job 3 failed: it has no pages.")
        assert journal.commit() and list(read_alarms(database)) == ["gate"]
        AlarmManager(journal, AlarmConfig())
        assert journal.commit() and not read_alarms(database)


def test_a_deep_black_page_on_a_dark_belt_gives_no_dust_notice(inspection_harness, monkeypatch):
    line = inspection_harness.line
    black = create_uniform_page((0, 0, 0))
    dark_belt = replace(line.transport, belt_colour=np.full(3, 0.03))
    deep_black = replace(line.press, gloss=0.003)
    monkeypatch.setattr(inspection_harness, "line", replace(line, transport=dark_belt, press=deep_black))
    scans = [inspection_harness.simulate_scan(black, seed) for seed in (1, 7)]
    assert not any(inspection_harness.inspect(black, scan).notices for scan in scans)
    monkeypatch.setattr("engines.preprocessing.dust.NOTICE_INTENSITY", 0)
    assert any(inspection_harness.inspect(black, scan).notices for scan in scans)
