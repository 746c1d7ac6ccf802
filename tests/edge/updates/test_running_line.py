"""Updates while the real daemon runs, with a controller that records each sheet's tray."""

import json
import os
import re
import shutil
import threading
from contextlib import contextmanager

import numpy as np
import pytest

from calibration.errors import InputError
from edge.updates.store import BundleStore
from engines.bundle.test_vectors import draw_test_page
from engines.runtime.manifest import load_manifest
from simulator.controller import Controller
from tests.support.bundle_builder import (
    get_active_version,
    get_version_in_use,
    list_bundle_audit,
    read_bundle_state,
    run_install,
    swap_channels,
)
from tests.support.daemon_harness import create_page, simulate_print, wait_until

ENDLESS_JOB = {"references": "references", "copies": "endless"}
# Long, so that a busy test machine makes no sheet late.
DEADLINE_S = 30
PERIOD_S = 0.05
# The installer runs at a low priority.
INSTALL_TIMEOUT_S = 400
TEST_PAGE = draw_test_page()[:128, :128]


def start_line(harness, vendor, pages, engines=(), networks=False, deadline_s=DEADLINE_S, **settings):
    harness.write_pages(pages)
    gate = {"deadline_ms": 1000 * deadline_s}
    harness.configure(
        **{"engines": vendor.engines_config | dict(engines), "job": ENDLESS_JOB, "gate": gate} | settings
    )
    harness.device = Controller(harness.directory / "gate")
    harness.start(networks=networks)


@pytest.fixture
def two_bundles(harness, vendor):
    """Install bundles 1 and 2."""
    harness.configure(engines=vendor.engines_config)
    run_install(harness, vendor.first_bundle_path)
    run_install(harness, vendor.create_bundle(2))


def switch_to_bundle(harness, vendor, version):
    run_install(harness, vendor.create_bundle(version), at_once=True)
    wait_until(lambda: get_version_in_use(harness) == version, f"bundle {version}")


def add_blot(pixels):
    pixels = pixels.copy()
    pixels[80:94, 60:74] = 0
    return pixels


@contextmanager
def print_continuously(harness, send):
    """Call `send` with each sheet number, at most three ahead of the verdicts. Yield the list of numbers."""
    numbers = []
    done = threading.Event()

    def send_until_done():
        while not done.wait(PERIOD_S):
            if len(numbers) - harness.query_journal("SELECT COUNT(*) FROM sheets WHERE decided")[0][0] < 3:
                send(len(numbers) + 1)
                numbers.append(len(numbers) + 1)

    thread = threading.Thread(target=send_until_done)
    thread.start()
    try:
        yield numbers
    finally:
        done.set()
        thread.join()


def test_each_invalid_bundle_is_refused_with_its_cause_while_the_line_runs(harness, vendor):
    start_line(harness, vendor, [create_page(1)], {"shadow_sheets": 0})
    switch_to_bundle(harness, vendor, 1)
    with print_continuously(harness, lambda number: harness.drop_scans(create_page(1))) as numbers:
        for cause, file in vendor.create_invalid_bundles():
            with pytest.raises(InputError, match=f"{re.escape(str(file))} is refused: {cause}: "):
                run_install(harness, file, at_once=True)
            file.unlink(missing_ok=True)
        sent_count = len(numbers)
        wait_until(lambda: len(numbers) > sent_count)
    assert {(record["reason"], record["bundle"]) for record in harness.wait_for_records(len(numbers))} == {
        ("ok", 1)
    }
    assert harness.list_delivered_numbers() == numbers
    assert (
        get_active_version(harness) == 1
        and len(list(BundleStore(harness.state_dir).bundles_directory.iterdir())) == 1
    )
    expected_results = ["Installed"] + ["Not installed"] * 20
    assert [text.partition(".")[0] for text in list_bundle_audit(harness)] == expected_results
    assert not [*harness.directory.rglob("escaped"), *vendor.directory.rglob("escaped")]


def alternate_bundles(harness, swap_count):
    """Alternate between bundles 1 and 2. Each inspects at least one sheet before the next swap."""
    latest_bundle_query = (
        "SELECT json_extract(line, '$.bundle') FROM sheets WHERE decided ORDER BY number DESC LIMIT 1"
    )
    second_bundle = read_bundle_state(harness).bundles[1].model_copy(update={"rolled_back": None})
    for swap_index in range(swap_count + 1):
        if swap_index % 2:
            # The last step of `install --now`, without repeating the self-test.
            with BundleStore(harness.state_dir).edit_state() as state:
                state.add_bundle(second_bundle, at_once=True)
        elif swap_index:
            with BundleStore(harness.state_dir).edit_state() as state:
                state.roll_back(second_bundle.folder, "by command")
        wait_until(
            lambda version=1 + swap_index % 2: (
                [row[0] for row in harness.query_journal(latest_bundle_query)] == [version]
            ),
            "the swap",
        )


@pytest.mark.parametrize(
    ("networks", "swap_count"), [(False, 50), (True, int(os.environ.get("REAL_SWAPS", 2)))]
)
def test_swaps_under_load_lose_no_sheet(harness, two_bundles, vendor, sheetgate, networks, swap_count):
    sheetgate("engines", "rollback")
    start_line(harness, vendor, [TEST_PAGE], {"shadow_sheets": 0}, networks)
    with print_continuously(
        harness, lambda n: harness.drop_scans(TEST_PAGE if n % 4 else add_blot(TEST_PAGE))
    ) as numbers:
        alternate_bundles(harness, swap_count)
    records = harness.wait_for_records(len(numbers))
    assert [(record["number"], record["sheet"]) for record in records] == [(n, f"s{n}") for n in numbers]
    assert [record["reason"] for record in records] == ["ok" if n % 4 else "defect" for n in numbers]
    assert harness.list_delivered_numbers() == [n for n in numbers if n % 4]
    assert np.count_nonzero(np.diff([record["bundle"] for record in records])) == swap_count
    assert harness.count_log_lines("Inspecting with") == 1 and not harness.count_log_lines("rollback")


def test_a_live_scanner_keeps_scanning_during_swaps(harness, two_bundles, vendor, sheetgate):
    sheetgate("engines", "rollback")
    start_line(harness, vendor, [create_page(1)], {"shadow_sheets": 0}, live=True, gate=None, watch_only=True)
    wait_until((harness.directory / "scanner").exists, "the scanner")
    with print_continuously(harness, lambda number: harness.send_scan(create_page(1))) as numbers:
        alternate_bundles(harness, 6)
    assert harness.wait_for_reasons(len(numbers)) == ["ok"] * len(numbers)


def test_by_default_the_change_waits_for_the_next_job(harness, vendor, sheetgate):
    pages = [create_page(number) for number in range(1, 7)]
    start_line(harness, vendor, pages[:4], {"shadow_sheets": 0}, job={"references": "references"})
    sheetgate("job", "load", harness.write_pages(pages[4:], "next"))
    harness.drop_scans(pages[0])
    harness.wait_for_records(1)
    run_install(harness, vendor.first_bundle_path)
    wait_until(lambda: harness.count_log_lines("standing by"), "the bundle to load")
    assert "active, waiting for the daemon" in sheetgate("engines", "list")
    harness.drop_scans(*pages[1:])
    assert [(record["job"], record.get("bundle")) for record in harness.wait_for_records(6)] == [
        (1, None)
    ] * 4 + [(2, 1)] * 2
    wait_until(lambda: json.loads(sheetgate("engines", "list", "--json"))["in_use"])


def test_each_file_in_the_drop_directory_is_processed_once(harness, vendor, sheetgate):
    (drop_directory := harness.directory / "updates").mkdir()
    start_line(harness, vendor, [TEST_PAGE], {"drop_folder": "updates"}, networks=True)
    for number, scan in enumerate((TEST_PAGE, add_blot(TEST_PAGE)), 1):
        harness.drop_scans(scan)
        recent_directory = BundleStore(harness.state_dir).recent_directory
        wait_until(lambda: len(list(recent_directory.glob("*.sheet"))) == number)  # noqa: B023
    (drop_directory / "1.bundle").write_bytes(vendor.first_bundle_path.read_bytes()[:-9])
    shutil.copy(vendor.create_bundle(2), drop_directory / "2.bundle")
    wait_until(lambda: len(read_bundle_state(harness).dropped) == 2, "the install", INSTALL_TIMEOUT_S)
    wait_until(lambda: any("1.bundle is refused: truncated" in text for text in harness.list_events("alarm")))
    assert get_active_version(harness) == 2
    wait_until(lambda: any("0 of 2 recent sheets changed" in text for text in harness.list_events("update")))
    wait_until(lambda: harness.count_log_lines("standing by"), "the bundle to load")

    sheetgate("engines", "rollback")
    harness.stop()
    (drop_directory / "3.bundle").write_bytes(b"")
    harness.start()
    wait_until(lambda: harness.count_log_lines("3.bundle is refused"), "the last file", INSTALL_TIMEOUT_S)
    assert get_active_version(harness) is None and harness.count_log_lines("1.bundle is refused") == 1
    rows = harness.query_journal("SELECT text FROM audit WHERE who = 'sheetgate (drop folder)' ORDER BY id")
    expected = "1.bundle is refused", "0 of 2 recent sheets changed", "3.bundle is refused"
    assert all(text in row["text"] for text, row in zip(expected, rows, strict=True))


def test_crashes_roll_back_but_more_rejects_only_raise_an_alarm(harness, vendor):
    start_line(harness, vendor, [create_page(1)], {"shadow_sheets": 0})
    switch_to_bundle(harness, vendor, 1)
    harness.drop_scans(*[create_page(1)] * 5)
    harness.wait_for_records(5)
    switch_to_bundle(harness, vendor, 2)
    harness.drop_scans(*[simulate_print(create_page(1), "spot")] * 5)
    wait_until(
        lambda: any("more_rejects: With bundle 2" in text for text in harness.list_events("alarm")),
        "the alarm",
    )
    assert get_active_version(harness) == 2
    harness.drop_scans(
        *(simulate_print(create_page(1), fault) for fault in ("nan", None, "crash", "crash", None))
    )
    assert [(record["reason"], record["bundle"]) for record in harness.wait_for_records(15)[10:]] == [
        ("engine_fault", 2),
        ("ok", 2),
        ("engine_fault", 2),
        ("engine_fault", 2),
        ("ok", 1),
    ]
    wait_until(lambda: get_active_version(harness) == 1)
    assert "3 crashes" in read_bundle_state(harness).bundles[1].rolled_back
    assert list_bundle_audit(harness)[2:] == [
        "Rolled back bundle 2 automatically after 3 crashes, hangs or engine faults. Now active: bundle 1."
    ]


def test_lateness_rolls_back_to_a_bundle_that_is_then_not_on_trial(harness, two_bundles, vendor):
    start_line(harness, vendor, [create_page(1)], deadline_s=0.5)
    harness.drop_scans(*[simulate_print(create_page(1), "slow")] * 5)
    wait_until(lambda: get_version_in_use(harness) == 1, "the rollback")
    assert (
        "for lateness" in read_bundle_state(harness).bundles[1].rolled_back
        and not read_bundle_state(harness).active.on_trial
    )


def test_faults_after_the_trial_cause_no_rollback(harness, vendor):
    start_line(harness, vendor, [create_page(1)], {"trial_sheets": 2, "shadow_sheets": 0})
    switch_to_bundle(harness, vendor, 1)
    harness.drop_scans(
        create_page(1), create_page(1), *[simulate_print(create_page(1), "nan"), create_page(1)] * 3
    )
    assert harness.wait_for_reasons(8).count("engine_fault") == 3
    harness.stop()
    assert get_active_version(harness) == 1 and not read_bundle_state(harness).active.on_trial


def test_a_bundle_that_fails_its_self_test_on_loading_is_rolled_back(harness, two_bundles, vendor):
    """A JetPack upgrade, for example, can change an installed bundle's results."""
    swap_channels(
        BundleStore(harness.state_dir).bundles_directory / read_bundle_state(harness).active.folder / "models"
    )
    start_line(harness, vendor, [TEST_PAGE], networks=True)
    harness.drop_scans(TEST_PAGE)
    (record,) = harness.wait_for_records(1)
    assert (record["reason"], record["bundle"]) == ("ok", 1) and load_manifest().identity in record["engine"]
    wait_until(lambda: get_active_version(harness) == 1)
    assert "wrong answer" in read_bundle_state(harness).bundles[1].rolled_back

    # The line also keeps a valid bundle when the staged one fails its self-test.
    with BundleStore(harness.state_dir).edit_state() as state:
        state.add_bundle(state.bundles[1].model_copy(update={"rolled_back": None}), at_once=True)
    wait_until(lambda: get_active_version(harness) == 1, "the second rollback")
    # A damaged holdings.json raises an alarm, but does not stop the line.
    (BundleStore(harness.state_dir).directory / "holdings.json").write_text("torn")
    wait_until(
        lambda: any("holdings.json: damaged" in text for text in harness.list_events("alarm")), "the alarm"
    )
    harness.drop_scans(TEST_PAGE)
    assert [(record["reason"], record["bundle"]) for record in harness.wait_for_records(2)] == [("ok", 1)] * 2
    assert harness.count_log_lines("was rolled back on loading: wrong answer") == 2
