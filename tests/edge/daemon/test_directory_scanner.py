"""The daemon with a directory scanner, a tagged gate and the journal."""

import json
import os
import resource
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from edge.daemon.inspection.scan_store import ScanStore
from edge.formats.images import write_image
from edge.scanners.directory import DirectoryWatcher
from simulator.controller import Controller
from tests.support.daemon_harness import create_page, simulate_print, wait_until

FAKETIME_LIBRARIES = list(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"))


def list_frames(harness, *prefixes):
    return [body for _, body in harness.device.heard if body.startswith(prefixes)]


def test_each_file_gets_one_verdict_and_one_record(directory_line, sheetgate):
    directory_line.configure(console={"port": 0}, engines={"trusted_keys": ["release.pub"]})
    (directory_line.directory / "references/p5.png").write_bytes(b"\x89PNG\r\n\x1a\n torn")
    directory_line.drop_scans(
        create_page(1),
        simulate_print(create_page(2), "spot"),
        create_page(3),
        create_page(4),
        create_page(5),
        *map(create_page, range(6, 13)),
        create_page(12),
    )
    third_path = directory_line.directory / "incoming/s3.png"
    third_path.write_bytes(third_path.read_bytes()[:100])
    directory_line.start()

    reasons = directory_line.wait_for_reasons(13)
    assert reasons[:12] == ["ok", "defect", "unreadable", "ok", "no_page"] + ["ok"] * 7
    assert reasons[12] == "duplicate"
    assert directory_line.list_delivered_numbers() == [1, 4, *range(6, 13)]
    assert list_frames(directory_line, "")[0] == "HELLO,1"
    assert directory_line.list_reprints() == [(2, "defect"), (3, "unreadable"), (5, "no_page")]
    assert len(list((directory_line.directory / "incoming").iterdir())) == 13
    directory_line.wait_for_beat()
    assert list_frames(directory_line, "BEAT")[-1] == "BEAT,14"

    records = [json.loads(text) for text in sheetgate("report", "--json").splitlines()]
    assert [(record["number"], record["sheet"]) for record in records] == [(n, f"s{n}") for n in range(1, 14)]
    assert (records[1]["verdict"], records[1]["defects"][0]["box"]) == ("reject", [10, 40, 14, 44])
    assert (records[0]["engine"], records[0]["reference"], records[0]["outcome"]) == (
        "pixels",
        "p1",
        "delivered",
    )
    assert "s3.png" in records[2]["detail"] and "p5.png" in records[4]["detail"]
    assert "Sheets: 13, 9 delivered, 4 diverted" in sheetgate("report")
    directory_line.stop()
    assert not directory_line.count_log_lines("Traceback")


def test_files_are_read_once_and_only_when_complete(directory_line):
    directory_line.configure(
        scanner={"type": "folder", "path": "incoming", "framing": "cropped", "give_up_s": 30}
    )
    directory_line.start()
    write_image(directory_line.directory / "whole.png", create_page(1), 100)
    contents = (directory_line.directory / "whole.png").read_bytes()
    first_path = directory_line.directory / "incoming/a.png"
    first_path.write_bytes(contents[:80])
    write_image(directory_line.directory / "incoming" / os.fsdecode(b"b\xe9.png"), create_page(2), 100)
    time.sleep(0.8)
    first_path.write_bytes(contents)
    assert directory_line.wait_for_reasons(2) == ["ok", "ok"]

    directory_line.kill()
    os.utime(first_path, (1, 1))
    directory_line.start()
    directory_line.drop_scans(create_page(3))
    directory_line.wait_for_records(3)
    write_image(first_path, create_page(4), 100)
    assert [(record["sheet"][0], record["page"]) for record in directory_line.wait_for_records(4)] == list(
        zip("absa", (1, 2, 3, 4), strict=True)
    )
    assert directory_line.list_delivered_numbers() == [1, 2, 3, 4]
    assert set(list_frames(directory_line, "HELLO")) == {"HELLO,1", "HELLO,3"}


def test_no_file_is_read_before_hello_is_acknowledged(directory_line):
    send_frame = directory_line.device.send
    directory_line.device.send = lambda body: directory_line.device.say(b"boot\xff\r\n$ACK,HELLO,1*00\r\n")
    directory_line.drop_scans(create_page(1))
    directory_line.start()
    hello_count = len(list_frames(directory_line, "HELLO"))
    wait_until(lambda: len(list_frames(directory_line, "HELLO")) > hello_count + 3)
    assert set(list_frames(directory_line, "")) == {"HELLO,1"}
    directory_line.device.send = send_frame
    assert directory_line.wait_for_reasons(1) == ["ok"]


def test_a_verdict_is_repeated_until_its_own_valid_ack_arrives(directory_line):
    directory_line.configure(gate={"deadline_ms": 2000})
    send_frame = directory_line.device.send
    dropped = []

    def send_unreliably(body):
        if body == "ACK,PASS,1" and len(dropped) < 2:
            dropped.append(body)
            directory_line.device.say(b"$ACK,PASS,1*7F\r\n")
        else:
            # Sheet 2's ACK replaces sheet 3's, and must not confirm sheet 3.
            send_frame({"ACK,PASS,3": "ACK,PASS,2"}.get(body, body))

    directory_line.device.send = send_unreliably
    directory_line.drop_scans(*map(create_page, range(1, 5)))
    directory_line.start()
    expected_outcomes = ["delivered", "delivered", "unconfirmed", "delivered"]
    assert [record["outcome"] for record in directory_line.wait_for_records(4)] == expected_outcomes
    assert len(list_frames(directory_line, "PASS,1")) >= 3
    repeat_count = len(list_frames(directory_line, "PASS,3"))
    directory_line.wait_for_beat()
    assert len(list_frames(directory_line, "PASS,3")) == repeat_count > 1
    assert directory_line.list_reprints() == [(3, "unconfirmed")]


def test_no_verdict_is_repeated_after_a_reconnection(directory_line):
    send_frame = directory_line.device.send
    directory_line.device.send = lambda body: (
        directory_line.device.unplug() if body == "ACK,PASS,2" else send_frame(body)
    )
    directory_line.drop_scans(create_page(1), create_page(2))
    directory_line.start()
    assert directory_line.wait_for_records(2)[1]["outcome"] == "unconfirmed"
    directory_line.drop_scans(create_page(3))
    directory_line.device.heard.clear()
    directory_line.device.plug_in()
    assert directory_line.wait_for_reasons(3)[2] == "ok"
    assert list_frames(directory_line, "")[0] == "HELLO,3" and set(list_frames(directory_line, "PASS")) == {
        "PASS,3"
    }
    assert any(
        text.startswith("gate") for text in directory_line.list_events("alarm")
    ) and "gate" in directory_line.list_events("cleared")


def test_an_engine_fault_rejects_only_its_sheet(directory_line):
    directory_line.configure(gate={"deadline_ms": 2000}, engines={"hang_s": 3})
    faults = ["nan", None, "raise", None, "crash", None, "hang", None]
    directory_line.drop_scans(
        *(simulate_print(create_page(number), fault) for number, fault in enumerate(faults, 1))
    )
    directory_line.start()
    assert directory_line.wait_for_reasons(8) == ["engine_fault", "ok"] * 3 + ["late", "ok"]
    assert directory_line.list_delivered_numbers() == [2, 4, 6, 8]
    assert directory_line.count_log_lines("hung for 3 s") == 1


def test_a_full_disk_passes_no_sheet_and_loses_no_record(directory_line):
    directory_line.drop_scans(create_page(1))
    directory_line.start()
    directory_line.wait_for_records(1)
    directory_line.drop_scans(simulate_print(create_page(2), "slow"), create_page(3))
    wait_until(lambda: len(directory_line.query_journal("SELECT 1 FROM sheets")) == 2)
    unlimited = resource.prlimit(
        directory_line.daemon.pid, resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY)
    )
    wait_until(
        lambda: list_frames(directory_line, "REJECT,2") and directory_line.count_log_lines("alarm: journal")
    )
    resource.prlimit(directory_line.daemon.pid, resource.RLIMIT_FSIZE, unlimited)
    assert directory_line.wait_for_reasons(3) == ["ok", "journal_fault", "ok"]
    assert directory_line.list_delivered_numbers() == [1, 3]
    assert directory_line.list_reprints() == [(2, "journal_fault")]


def test_a_kill_in_mid_inspection_leaves_a_record_and_no_orphans(directory_line):
    directory_line.drop_scans(create_page(1), simulate_print(create_page(2), "hang"), create_page(3))
    directory_line.start()
    wait_until(lambda: len(directory_line.query_journal("SELECT 1 FROM sheets")) == 2)
    children = directory_line.get_pids()
    assert len(children) == 4
    directory_line.daemon.kill()
    directory_line.daemon.wait()
    wait_until(lambda: not any(map(is_process_alive, children.values())), "the child processes to exit")
    assert directory_line.wait_for_reasons(2) == ["ok", "interrupted"]
    directory_line.start()
    assert directory_line.wait_for_reasons(3) == ["ok", "interrupted", "ok"]
    assert directory_line.list_delivered_numbers() == [1, 3]


def is_process_alive(pid):
    try:
        return bool(Path(f"/proc/{pid}/cmdline").read_bytes())
    except OSError:
        return False


def test_systemd_gets_ready_and_watchdog_notifications_only_from_a_running_daemon(directory_line):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(directory_line.directory / "notify"))
        manager.settimeout(60)
        directory_line.start(env={"NOTIFY_SOCKET": str(directory_line.directory / "notify")}, wait=False)
        while b"READY=1" not in (message := manager.recv(4096)):
            assert b"EXTEND_TIMEOUT_USEC" in message
        assert b"WATCHDOG=1" in manager.recv(4096)

        second = subprocess.run(
            [sys.executable, "-m", "edge", "run", "--config", directory_line.config_path],
            capture_output=True,
            text=True,
        )
        assert second.returncode == 2 and "another daemon" in second.stderr

        # A frozen daemon's gate process keeps running, but must stop sending BEAT frames.
        directory_line.daemon.send_signal(signal.SIGSTOP)
        time.sleep(1.5)
        beat_count = len(list_frames(directory_line, "BEAT"))
        time.sleep(1)
        assert len(list_frames(directory_line, "BEAT")) == beat_count > 0
        directory_line.daemon.send_signal(signal.SIGCONT)
        directory_line.wait_for_beat()
        directory_line.stop()


def test_a_passed_sheet_that_the_controller_diverted_reopens_the_job(harness):
    harness.write_pages([create_page(1)])
    harness.configure()
    harness.device = Controller(harness.directory / "gate")
    harness.drop_scans(create_page(1))
    harness.start()
    wait_until(lambda: harness.count_log_lines("Job 1 is done"))
    harness.device.send("DIVERTED,1")
    wait_until(lambda: harness.list_job_states() == ["reprinting"])
    harness.drop_scans(create_page(1))
    assert harness.wait_for_reasons(2) == ["late", "ok"]


@pytest.mark.skipif(not FAKETIME_LIBRARIES, reason="needs libfaketime")
def test_a_step_of_the_clock_changes_only_the_recorded_times(directory_line):
    offset = directory_line.directory / "offset"
    offset.write_text("+0")
    clock = {"FAKETIME_TIMESTAMP_FILE": str(offset), "FAKETIME_NO_CACHE": "1", "NO_FAKE_STAT": "1"}
    directory_line.start(
        env={"LD_PRELOAD": str(FAKETIME_LIBRARIES[0]), "FAKETIME_DONT_FAKE_MONOTONIC": "1", **clock}
    )
    for number, step in enumerate(["+400d", "-400d", "+0"], 1):
        directory_line.drop_scans(simulate_print(create_page(number), "slow"))
        wait_until(lambda number=number: len(directory_line.query_journal("SELECT 1 FROM sheets")) == number)
        offset.write_text(step)
        directory_line.wait_for_records(number)
    first, ahead, behind = (record["time"][:4] for record in directory_line.wait_for_records(3))
    assert behind < first < ahead
    assert directory_line.list_delivered_numbers() == [1, 2, 3] and not directory_line.list_events("alarm")


def test_a_scan_that_is_replaced_after_it_was_read_ahead_is_read_again(harness):
    harness.drop_scans(create_page(1), create_page(2))
    watched_directory = DirectoryWatcher(harness.directory / "incoming", bool)
    scans = ScanStore(None)
    scans.read_file(watched_directory.get_first_file(), ahead := watched_directory.get_second_file())
    assert (scans.get_raster(scans.find_following(scans.find_following(0))).pixels == create_page(2)).all()
    write_image(ahead.path, create_page(3), 100)
    scan_id = scans.read_file(watched_directory.refresh_file(ahead.path.name), None)
    assert (scans.get_raster(scan_id).pixels == create_page(3)).all()
