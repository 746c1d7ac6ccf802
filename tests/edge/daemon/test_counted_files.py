"""The directory scanner with a counting controller, which records the tray of each physical sheet."""

import os
import random
import shutil
import time

import pytest

from edge.formats.images import write_image
from simulator.controller import Controller
from tests.support.daemon_harness import create_page, simulate_print, wait_until

DEADLINE_S = 2.0
PERIOD_S = 0.6
LATENCY_S = 0.15
FILE_FAULTS = ("lost", "empty", "renamed", "reordered", "extra", "job replaced")


class FilePress:
    """Prints pages in order. Its scanner writes each sheet's file `LATENCY_S` after the SHEET frame."""

    def __init__(self, harness, page_count=60, is_static=False):
        self.harness = harness
        self.is_static = is_static
        self.sheets = []
        self._delayed_paths = []
        harness.write_pages(map(create_page, range(1, 2 if is_static else page_count + 1)))
        harness.configure(
            gate={"deadline_ms": 1000 * DEADLINE_S, "match_within_ms": 80},
            job={"references": "references", "copies": "endless" if is_static else 1},
        )
        harness.device = Controller(harness.directory / "gate", DEADLINE_S)
        self.start_daemon()

    def start_daemon(self):
        self.harness.start()
        self.harness.wait_for_beat()

    def print_sheet(self, defect=None, file_fault=None):
        number = len(self.sheets) + 1
        pixels = simulate_print(create_page(1 if self.is_static else number), defect)
        path = self.harness.directory / "incoming" / f"s{number}.png"
        staged_path = self.harness.directory / path.name
        write_image(staged_path, pixels, 100)
        sheet = self.harness.device.sense()
        is_inspectable = file_fault not in ("lost", "empty")
        self.sheets.append((sheet, 1 if self.is_static else number, defect is None and is_inspectable))
        time.sleep(LATENCY_S)
        if file_fault == "empty":
            path.touch()
        elif file_fault not in ("lost", "reordered"):
            staged_path.rename(path)
        for delayed_path in self._delayed_paths:
            delayed_path.rename(path.with_name(delayed_path.name))
        self._delayed_paths = [staged_path] if file_fault == "reordered" else []
        if file_fault == "extra":
            write_image(
                path.with_name(f"extra{number}.png"), create_page(1 if self.is_static else number + 1), 100
            )
        time.sleep(PERIOD_S - LATENCY_S)
        if file_fault == "renamed":
            path.rename(path.with_name(f"t{number}.png"))
        return sheet

    def print_until_delivery(self):
        wait_until(lambda: self.print_sheet().tray == "stack", "a delivery")

    def verify_trays(self):
        """Return the records, after checking each against the tray that its physical sheet went to."""
        records = self.harness.wait_for_records(self.sheets[-1][0].number)
        assert [record["number"] for record in records] == [sheet.number for sheet, _, _ in self.sheets]
        for (sheet, page_number, is_good), record in zip(self.sheets, records, strict=True):
            if sheet.tray == "stack":
                assert is_good and record["verdict"] == "pass", record
                assert (record["sheet"][1:], record["page"]) == (str(sheet.number), page_number), record
            else:
                assert record["outcome"] != "delivered", record
        return records


def test_a_lost_file_rejects_only_its_sheet(harness):
    press = FilePress(harness)
    faults = [(None, None), (None, None), ("spot", "lost"), (None, None), ("spot", None), (None, None)]
    for defect, file_fault in faults:
        press.print_sheet(defect, file_fault)
    reasons = [record["reason"] for record in press.verify_trays()]
    assert reasons == ["ok", "ok", "no_scan", "ok", "defect", "ok"]
    assert harness.list_delivered_numbers() == [1, 2, 4, 6]
    assert harness.list_reprints() == [(3, "no_scan"), (5, "defect")]


def test_among_identical_pages_the_counter_in_the_names_confirms_a_lost_file(harness):
    press = FilePress(harness, is_static=True)
    for file_fault in [None, None, "lost", None, None]:
        press.print_sheet(file_fault=file_fault)
    press.verify_trays()
    assert harness.list_delivered_numbers() == [1, 2, 4, 5]


@pytest.mark.parametrize("is_static", [False, True], ids=["distinct pages", "identical pages"])
def test_a_late_file_does_not_deliver_the_next_sheet(harness, is_static):
    press = FilePress(harness, is_static=is_static)
    press.print_sheet()
    press.print_sheet(file_fault="reordered")
    # Only the good sheet's file arrives, exactly when this sheet's file is due.
    press.print_sheet("spot", "lost")
    press.print_until_delivery()
    press.verify_trays()
    assert not {2, 3} & set(harness.list_delivered_numbers())


def test_files_from_the_downtime_are_not_counted_after_a_restart(harness):
    press = FilePress(harness)
    press.print_sheet()
    harness.wait_for_records(1)
    harness.kill()
    press.print_sheet()
    press.print_sheet()
    press.start_daemon()
    press.print_sheet("spot")
    press.print_sheet()
    reasons = [record["reason"] for record in press.verify_trays()]
    assert reasons == ["ok", "interrupted", "interrupted", "defect", "ok"]
    assert {body for _, body in harness.device.heard if body.startswith("PASS")} == {"PASS,1", "PASS,5"}


def test_files_without_frames_raise_an_alarm_until_counting_is_switched_off(harness):
    press = FilePress(harness)
    press.print_sheet()
    harness.wait_for_records(1)
    harness.drop_scans(*map(create_page, range(1, 5)))
    wait_until(lambda: any("counts_sheets: false" in text for text in harness.list_events("alarm")))
    assert len(harness.wait_for_records()) == 1
    harness.stop()
    harness.device.close()
    harness.device = Controller(harness.directory / "gate")
    harness.configure(gate={"counts_sheets": False})
    harness.start()
    harness.drop_scans(create_page(2))
    assert harness.wait_for_reasons(2) == ["ok", "ok"]


@pytest.mark.parametrize("seed", range(int(os.environ.get("FAULT_SEEDS", 2))))
def test_seeded_file_faults_deliver_no_wrong_sheet(harness, sheetgate, seed):
    """Each seed has every fault in random order, among faulty sheets. Odd seeds have identical pages."""
    rng = random.Random(seed)
    press = FilePress(harness, page_count=200, is_static=bool(seed % 2))
    press.print_until_delivery()
    for fault in rng.sample(FILE_FAULTS, len(FILE_FAULTS)):
        if fault == "job replaced":
            replace_job_file(press, sheetgate)
        else:
            press.print_sheet(rng.choice([None, "spot"]), fault)
        for _ in range(rng.randint(1, 2)):
            press.print_sheet(rng.choice([None, "spot"]))
        press.print_until_delivery()
    press.verify_trays()
    assert not harness.count_log_lines("Traceback")


def replace_job_file(press, sheetgate):
    """Replace a page of the job with one that has the same spot as the sheet that is printed from it."""
    harness = press.harness
    number = 1 if press.is_static else len(press.sheets) + 7
    path = harness.directory / "references" / f"p{number}.png"
    original = shutil.copy(path, harness.directory / "original.png")
    write_image(path, simulate_print(create_page(number), "spot"), 100)
    if press.is_static:
        harness.stop()
        press.start_daemon()
    wait_until(
        lambda: press.print_sheet("spot") and harness.list_job_states() == ["failed"], "the job to fail"
    )
    press.print_sheet("spot")
    shutil.copy(original, path)
    loaded_count = harness.count_log_lines("is loaded")
    sheetgate("job", "resume", 1)
    wait_until(lambda: harness.count_log_lines("is loaded") > loaded_count)
