"""A live scanner and a counting controller: no fault may apply a verdict to a neighbouring sheet."""

import os
import random
import signal
import time

import pytest

from simulator.controller import Controller, encode_tagged_frame
from tests.support.daemon_harness import create_page, simulate_print, wait_until

PERIOD_S = 0.35
MATCH_WITHIN_MS = 100
DEADLINE_S = 1.5


class LivePress:
    """Prints pages in order, whether or not the daemon is running."""

    def __init__(self, harness, page_count=60, gate=(), **settings):
        self.harness = harness
        self.page_number = 0
        self.sheets = []
        harness.write_pages(map(create_page, range(1, page_count + 1)))
        gate = {"deadline_ms": 1000 * DEADLINE_S, "match_within_ms": MATCH_WITHIN_MS, **dict(gate)}
        harness.configure(live=True, gate=gate, **{"engines": {"hang_s": 2}, **settings})
        # The controller's deadline is the true one; the daemon's begins when it reads the frame.
        harness.device = Controller(harness.directory / "gate", DEADLINE_S)
        harness.start()
        harness.wait_for_beat()

    def print_sheet(self, fault=None, scanner_fault="", has_timestamp=True, period_s=PERIOD_S):
        self.page_number += 1
        sheet = self.harness.device.sense()
        # Not the current time: the SHEET frame wakes the daemon, which may preempt this thread.
        sensed_s = sheet.deadline_s - DEADLINE_S
        if scanner_fault != "withheld":
            self.harness.send_scan(
                simulate_print(create_page(self.page_number), fault),
                sensed_s if has_timestamp else None,
                scanner_fault,
            )
        self.sheets.append((sheet, self.page_number, fault in (None, "slow") and not scanner_fault))
        time.sleep(period_s)
        return sheet

    def print_until_delivery(self):
        """Print good sheets until one is delivered."""
        self.harness.wait_for_beat()
        wait_until(lambda: self.print_sheet().tray == "stack", "a delivery")

    def verify_trays(self):
        """Return the records, after checking each against the tray that its physical sheet went to."""
        last_number = self.sheets[-1][0].number
        records = self.harness.wait_for_records(last_number)
        assert [record["number"] for record in records] == list(range(1, last_number + 1))
        for sheet, page_number, is_good in self.sheets:
            record = records[sheet.number - 1]
            if sheet.tray == "stack":
                assert is_good and record["page"] == page_number, record
                assert record["verdict"] == "pass" and record["outcome"] != "diverted", record
            else:
                assert record["outcome"] != "delivered", record
        return records


def test_lost_scans_and_lost_lines_reject_only_their_sheets(harness):
    press = LivePress(harness)
    for fault, scanner_fault in [
        (None, ""),
        (None, "withheld"),
        ("spot", ""),
        (None, "lost lines"),
        (None, ""),
    ]:
        press.print_sheet(fault, scanner_fault)
    # A corrupted SHEET frame, and then a scan without a sensor event.
    send_frame = harness.device.send
    harness.device.send = lambda body: harness.device.say(
        encode_tagged_frame(body).replace(b"SHEET", b"SHE3T")
    )
    press.print_sheet()
    harness.device.send = send_frame
    press.print_sheet()
    harness.send_scan(create_page(8), time.monotonic())
    time.sleep(PERIOD_S)
    press.print_sheet("spot")
    press.print_sheet()
    records = press.verify_trays()
    expected = ["ok", "no_scan", "defect", "incomplete", "ok", "interrupted", "ok", "defect", "ok"]
    assert [record["reason"] for record in records] == expected
    assert [record["page"] for record in records] == list(range(1, 10))
    assert len(harness.list_events("unsensed")) == 2


def test_sheets_too_close_to_tell_apart_are_both_diverted(harness):
    press = LivePress(harness)
    press.print_sheet("spot", "withheld", period_s=0)
    press.print_sheet()
    press.print_sheet()
    assert [record["reason"] for record in press.verify_trays()] == ["no_scan", "no_scan", "ok"]


def test_overload_makes_sheets_late_but_moves_no_verdict(harness):
    press = LivePress(harness)
    for fault in ["slow", "slow", "slow", "spot", "slow", None, "spot"]:
        press.print_sheet(fault)
    press.print_until_delivery()
    assert "late" in [record["reason"] for record in press.verify_trays()]


def test_a_stalled_scanner_is_restarted_and_a_stopped_belt_is_not(harness):
    press = LivePress(harness)
    time.sleep(2 * DEADLINE_S)
    assert not harness.list_events("alarm")
    for scanner_fault in ("stall", "withheld", "withheld"):
        press.print_sheet(scanner_fault=scanner_fault)
    wait_until(lambda: harness.count_log_lines("Inspecting with") == 2)
    press.print_until_delivery()
    press.print_sheet(scanner_fault="unplug")
    wait_until(lambda: "scanner" in harness.list_events("cleared"))
    press.print_until_delivery()
    assert [record["reason"] for record in press.verify_trays()][:3] == ["no_scan"] * 3


def test_stale_scans_and_frames_after_a_freeze_match_nothing(harness):
    press = LivePress(harness)
    press.print_until_delivery()
    harness.signal_process_group(signal.SIGSTOP)
    press.print_sheet(has_timestamp=False, period_s=1)
    # The good sheet's scan is read just as the next sheet, which is faulty, reaches the sensor.
    harness.signal_process_group(signal.SIGCONT)
    time.sleep(0.03)
    press.print_sheet("spot", "withheld")
    press.print_until_delivery()
    press.verify_trays()


def test_a_restarted_controller_gets_a_new_hello(harness):
    press = LivePress(harness)
    press.print_until_delivery()
    harness.device.restart()
    wait_until(lambda: harness.device.greeted)
    press.print_until_delivery()
    press.verify_trays()


def test_sheets_are_confirmed_and_sampled_and_the_press_is_stopped(harness):
    gate = {"confirm_ms": 700, "sample_every": 2, "stop": {"repeats_in_place": 2, "unconfirmed": True}}
    press = LivePress(harness, gate=gate)
    harness.device.confirms = True
    sheets = [press.print_sheet(fault) for fault in (None, None, "spot", "spot", None)]
    harness.wait_for_records(5)
    harness.device.confirms = False
    press.print_sheet("spot")
    outcomes = [record["outcome"] for record in press.verify_trays()]
    assert outcomes == ["delivered", "sampled", "diverted", "diverted", "delivered", "unconfirmed"]
    assert sheets[1].tray == "sample tray"
    wait_until(lambda: {body for _, body in harness.device.heard if "STOP" in body} == {"STOP,4", "STOP,6"})
    assert harness.list_reprints() == [(2, "sampled"), (3, "defect"), (4, "defect"), (6, "defect")]


def test_watch_only_diverts_nothing(harness):
    press = LivePress(harness, watch_only=True)
    for fault, scanner_fault in [(None, ""), ("spot", ""), (None, "withheld")]:
        press.print_sheet(fault, scanner_fault)
    assert [(record["reason"], record["outcome"]) for record in harness.wait_for_records(3)] == [
        (reason, "ungated") for reason in ("ok", "defect", "no_scan")
    ]
    assert harness.list_delivered_numbers() == [1, 2, 3]


@pytest.mark.parametrize("seed", range(int(os.environ.get("FAULT_SEEDS", 3))))
def test_seeded_faults_deliver_no_wrong_sheet(harness, seed):
    """Kills, freezes and unplugs at random moments, with faulty sheets on the belt throughout."""
    rng = random.Random(seed)
    press = LivePress(harness, page_count=200)
    injections = [
        (action, process_name)
        for action in ("kill", "freeze")
        for process_name in ("all", *harness.get_pids())
    ]
    injections.append(("unplug", ""))
    # Any three consecutive seeds cover every injection.
    for action, process_name in sorted(injections)[seed % 3 :: 3]:
        press.print_sheet(rng.choice([None, "spot"]), period_s=rng.uniform(0, PERIOD_S))
        pid = -harness.daemon.pid if process_name == "all" else harness.get_pids().get(process_name)
        if action == "unplug":
            harness.device.unplug()
        else:
            os.kill(pid, signal.SIGKILL if action == "kill" else signal.SIGSTOP)
        time.sleep(PERIOD_S)
        for _ in range(rng.randint(1, 4)):
            press.print_sheet(rng.choice([None, "spot", "nan"]), rng.choice(["", "", "withheld"]))
        if action == "unplug":
            harness.device.plug_in()
        elif action == "kill" and process_name in ("all", "daemon"):
            # As systemd would.
            harness.kill()
            harness.start()
        elif action == "freeze" and process_name != "gate":
            harness.signal_process_group(signal.SIGCONT)
        press.print_until_delivery()
    press.verify_trays()
    assert not harness.count_log_lines("Traceback")
