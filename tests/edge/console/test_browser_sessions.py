"""Several users at once, and a touch panel, in Chromium. All tests share one daemon."""

import os
import signal
from contextlib import closing

import pytest
from playwright.sync_api import expect

from edge.formats.images import write_image
from edge.journal.database import open_journal
from edge.updates.store import BundleStore, InstalledBundle
from engines.bundle.keys import generate_key_pair
from tests.edge.console.browser_steps import (
    click_control,
    drag_across,
    drag_fingers,
    get_image_bounds,
    get_point,
    tap_control,
)
from tests.edge.console.conftest import (
    add_user,
    configure_line,
    create_blotted_page,
    create_client,
    get_console_url,
)
from tests.support.daemon_harness import DaemonHarness, create_page, wait_until

SENSITIVITY_URL = "/api/jobs/1/sensitivity"
ROLES = {"Ana": "supervisor", "Ben": "operator", "Cy": "viewer"}


@pytest.fixture(scope="module")
def line(tmp_path_factory):
    """Sheets 2, 3 and 4 of 5 have the same defect."""
    with closing(DaemonHarness(tmp_path_factory.mktemp("harness"))) as harness:
        _, public_key = generate_key_pair(harness.directory / "release")
        configure_line(harness, engines={"trusted_keys": [str(public_key)]})
        for name, role in ROLES.items():
            add_user(harness, name, role)
        harness.drop_scans(create_page(1), *map(create_blotted_page, (2, 3, 4)), create_page(5))
        harness.start()
        harness.wait_for_records(5)
        with create_client(harness) as harness.api:
            wait_until(lambda: harness.api.get("/api/sheets/4").json()["pictures"], "the evidence")
            yield harness
    print("".join(harness.log))


@pytest.fixture
def open_view(line, open_tab):
    """Return a function that opens a view in a new browser context, signed in as the user `name`."""

    def open_as_user(name, fragment, has_touch=False):
        tab = open_tab(has_touch)
        credentials = {"name": name, "password": f"{name}'s password"}
        assert tab.request.post(f"{get_console_url(line)}/api/session", data=credentials).ok
        tab.goto(f"{get_console_url(line)}/#{fragment}")
        return tab

    return open_as_user


def list_zone_treatments(line):
    return [zone["treat"] for zone in line.api.get(SENSITIVITY_URL).json()["in_force"]["zones"]]


def test_a_stale_screen_does_not_erase_another_users_zone(line, open_view):
    ana, ben = open_view("Ana", "sensitivity"), open_view("Ben", "sensitivity")
    click_control(ana, "Ignored")
    drag_across(ana, ana.get_by_alt_text("Page 1"), 0.6, 0.6, 0.9, 0.9)
    expect(ana.locator(".box.pending")).to_have_text("Ignored, not applied ×")
    click_control(ana, "Apply, with a supervisor")
    expect(ana.get_by_role("dialog")).to_be_visible()

    drag_across(ben, ben.get_by_alt_text("Page 1"), 0.1, 0.1, 0.4, 0.4)
    click_control(ben, "Apply")
    expect(ben.locator(".box.applied")).to_have_text("Stricter ×")
    click_control(ana, "Loosen it")
    expect(ana.locator("#toast")).to_contain_text("nothing was applied")
    assert list_zone_treatments(line) == ["stricter"]

    expect(ana.locator(".box")).to_have_text(["Stricter ×", "Ignored, not applied ×"])
    click_control(ana, "Apply, with a supervisor")
    click_control(ana, "Loosen it")
    expect(ben.locator(".box.applied")).to_have_text(["Stricter ×", "Ignored ×"])
    assert list_zone_treatments(line) == ["stricter", "ignored"]

    click_control(ben, "Remove the ignored zone")
    expect(ben.locator(".box.removed")).to_contain_text("Removal not applied")
    click_control(ben, "Keep the ignored zone")
    expect(ben.get_by_role("button", name="Apply", exact=True)).to_be_disabled()

    # A stale screen does not replace another user's mark either.
    for tab in (ana, ben):
        tab.goto(f"{get_console_url(line)}/#sheet?number=2")
        click_control(tab, "Mark as a false alarm")
    click_control(ana, "Save the mark")
    expect(ana.locator(".marking")).to_contain_text("by Ana")
    click_control(ben, "Save the mark")
    expect(ben.locator("#toast")).to_contain_text("Ana has marked sheet 2")
    expect(ben.locator(".marking")).to_contain_text("by Ana")


def test_a_viewer_sees_its_name_and_role_and_no_control_that_changes_the_line(open_view):
    tab = open_view("Cy", "jobs")
    expect(tab.locator("#user")).to_contain_text("CyViewer")
    scale_button_labels = ["\N{MINUS SIGN}", "1.0×", "+"]
    for fragment, expected_buttons in {
        "jobs": [],
        "equipment": [],
        "sensitivity": scale_button_labels,
        "sheet?number=1": ["Side by side", "Blink", "Overlay", *scale_button_labels],
    }.items():
        tab.evaluate("fragment => location.hash = fragment", fragment)
        expect(tab.locator(f"main.{fragment.split('?')[0]} .card").first).to_be_visible()
        expect(tab.locator("main button")).to_have_text(expected_buttons)
        expect(tab.locator("main input:enabled:not([type=number])")).to_have_count(0)
    assert tab.evaluate(
        "() => { const nav = document.querySelector('nav'); return nav.scrollWidth <= nav.clientWidth }"
    )


def test_touch_pans_pinches_draws_and_removes_boxes(line, open_view):
    tab = open_view("Ben", "sheet?number=5", has_touch=True)
    tap_control(tab, "Overlay")
    tap_control(tab, "Mark as faulty")
    image = tab.get_by_alt_text("Overlay")
    fitted = get_image_bounds(image)
    x, y = get_point(fitted, 0.4, 0.4)
    drag_fingers(tab, ((x - 30, y), (x - 90, y)), ((x + 30, y), (x + 90, y)))
    expect(tab.get_by_title("Fit")).to_have_text("3.0×")
    assert get_point(image.bounding_box(), 0.4, 0.4) == pytest.approx((x, y), abs=1)
    drag_fingers(tab, ((x, y), (x + 60, y + 45)))
    assert get_point(image.bounding_box(), 0.4, 0.4) == pytest.approx((x + 60, y + 45), abs=1)
    expect(tab.locator(".box")).to_have_count(0)

    tap_control(tab, "Draw")
    drag_fingers(tab, ((x - 90, y), (x - 30, y)), ((x + 90, y + 30), (x + 30, y + 10)))
    expect(tab.get_by_title("Fit")).to_have_text("1.0×")
    expect(tab.locator(".box")).to_have_count(0)
    for start, end in (((0.1, 0.1), (0.2, 0.2)), ((0.51, 0.51), (0.74, 0.74))):
        drag_fingers(tab, (get_point(fitted, *start), get_point(fitted, *end)))
    expect(tab.locator(".box")).to_have_count(2)
    tab.get_by_role("button", name="Remove the box").first.tap()
    tap_control(tab, "Done")
    tap_control(tab, "Save the mark")
    expect(tab.locator(".marking")).to_contain_text("Marked faulty")
    assert [defect["box"] for defect in line.api.get("/api/sheets/5").json()["mark"]["defects"]] == [
        [32, 32, 48, 48]
    ]

    tap_control(tab, "Sensitivity", "link")
    x, y = get_point(get_image_bounds(tab.get_by_alt_text("Page 1")), 0.5, 0.5)
    drag_fingers(tab, ((x - 20, y), (x - 40, y)), ((x + 20, y), (x + 40, y)))
    expect(tab.get_by_title("Fit")).to_have_text("2.0×")
    drag_fingers(tab, ((x, y), (x + 40, y + 40)))
    expect(tab.locator(".box.pending")).to_have_count(0)
    tap_control(tab, "Draw")
    drag_fingers(tab, ((x, y), (x + 30, y + 30)))
    expect(tab.locator(".box.pending")).to_have_count(1)

    # The tap is beside the overlapping markers of sheets 2 to 4.
    tap_control(tab, "Trends", "link")
    marker = tab.locator(".blot").last
    expect(marker).to_be_visible()
    x, y = get_point(marker.bounding_box(), 1, 0.5)
    tab.touchscreen.tap(x + 6, y)
    expect(tab.locator("aside h1")).to_have_text("Sheet 4")
    tap_control(tab, "← Trends", "link")
    expect(marker).to_be_visible()


def test_a_search_by_number_uses_the_other_fields_and_is_kept(open_view):
    tab = open_view("Ben", "sheets")
    tab.get_by_label("Sheet", exact=True).fill("3")
    tab.get_by_label("Reason").select_option("ok")
    click_control(tab, "Search")
    expect(tab.locator(".empty")).to_have_text("No sheet matches.")
    tab.get_by_label("Reason").select_option("reject")
    click_control(tab, "Search")
    click_control(tab, "3", "link")
    expect(tab.locator("aside h1")).to_have_text("Sheet 3")
    tab.go_back()
    expect(tab.get_by_label("Sheet", exact=True)).to_have_value("3")
    click_control(tab, "3", "link")
    click_control(tab, "Later reject", "link")
    expect(tab.locator("aside h1")).to_have_text("Sheet 4")
    click_control(tab, "← Results", "link")
    expect(tab.get_by_label("Reason")).to_have_value("reject")
    expect(tab.locator("tbody tr")).to_have_count(1)


def test_reports_refresh_without_disturbing_a_date_that_is_being_typed(line, open_view):
    tab = open_view("Ben", "reports?job=1&since=2020-03-04T05:06:00Z")
    inspected = tab.locator(".figure").first
    expect(inspected).to_have_text("Inspected5")
    since = tab.get_by_label("From")
    since.focus()
    tab.keyboard.type("11")
    tab.keyboard.type("2")
    tab.wait_for_function("() => location.hash.includes('since=2020-11-02')")
    line.drop_scans(create_page(6))
    expect(inspected).to_have_text("Inspected6")
    # Chromium discards a partly typed field after a delay, so the day is typed again.
    tab.keyboard.press("ArrowRight")
    tab.keyboard.press("ArrowLeft")
    tab.keyboard.type("252099")
    expect(since).to_have_value("2099-11-25T05:06")
    expect(inspected).to_have_text("Inspected0")
    assert "since=2099-11-25" in tab.get_by_role("link", name="Sheets as CSV").get_attribute("href")


def test_an_installation_shows_progress_and_can_be_cancelled(line, open_view):
    (bundle := line.directory / "7.bundle").write_bytes(b"not a bundle")
    ana, ben = open_view("Ana", "equipment"), open_view("Ben", "equipment")
    ana.get_by_label("A signed bundle").set_input_files(bundle)
    click_control(ana, "Install")
    # While this lock is held, the installer waits as it does for another installation.
    with BundleStore(line.state_dir).acquire_lock("install"):
        for cancel in (lambda: ana.keyboard.press("Escape"), lambda: click_control(ben, "Cancel it")):
            click_control(ana, "Install it")
            expect(ana.locator("dialog .progress")).to_have_text("Starting the installer…")
            expect(ben.locator(".installing")).to_contain_text("Ana is installing a bundle")
            cancel()
            expect(ana.get_by_role("alert")).to_contain_text("The installation was cancelled")
            expect(ben.locator(".installing")).to_have_count(0)
    click_control(ana, "Install it")
    expect(ana.get_by_role("alert")).to_contain_text("The bundle is refused")
    click_control(ana, "Back")
    expected_history = ["The bundle is refused", "cancelled by Ben", "cancelled by Ana"]
    for tab in (ana, ben):
        expect(tab.locator(".history-entry .problem")).to_contain_text(expected_history)


def test_roll_back_applies_only_to_the_bundle_that_it_names(line, open_view):
    store = BundleStore(line.state_dir)

    def add_bundle(version):
        values = {"folder": f"v{version}", "sha256": "", "signer": "", "installed": "2027-01-01T00:00Z"}
        with store.edit_state() as state:
            state.add_bundle(InstalledBundle(version=version, **values), at_once=False)

    # The daemon is suspended, since it would roll back these bundles, which have no files.
    tab = open_view("Ana", "equipment")
    expect(tab.locator("dl").last).to_contain_text("The shipped models")
    os.kill(line.daemon.pid, signal.SIGSTOP)
    try:
        add_bundle(7)
        click_control(tab, "Roll back bundle 7")
        expect(tab.get_by_role("dialog")).to_contain_text("changes to the shipped models")
        add_bundle(8)
        click_control(tab, "Roll back")
        expect(tab.locator("#toast")).to_contain_text("Bundle 7 is no longer active")
        click_control(tab, "Roll back bundle 8")
        expect(tab.get_by_role("dialog")).to_contain_text("changes to bundle 7")
        assert [bundle.version for bundle in store.read_state().eligible_bundles] == [7, 8]
    finally:
        with store.edit_state() as state:
            state.bundles = []
        os.kill(line.daemon.pid, signal.SIGCONT)


def test_jobs_shows_upload_progress_and_keeps_the_running_job_and_updates_during_a_fault(line, open_view):
    tab = open_view("Ben", "jobs")
    write_image(path := line.directory / "large.png", create_page(1), 100)
    path.write_bytes(path.read_bytes() + bytes(2_000_000))
    tab.get_by_label("A PDF, TIFF or picture").set_input_files(path)
    devtools = tab.context.new_cdp_session(tab)
    conditions = {"offline": False, "latency": 0, "downloadThroughput": -1, "uploadThroughput": 100_000}
    devtools.send("Network.emulateNetworkConditions", conditions)
    click_control(tab, "Check and load")
    tab.wait_for_function("() => document.querySelector('progress')?.value > 0")
    tab.locator("form").get_by_role("button", name="Cancel").click()
    expect(tab.locator("#toast")).to_have_text("The upload was cancelled.")
    wait_until(lambda: not list((line.state_dir / "uploads").iterdir()), "the partial upload's removal")

    line.device.close()
    line.device = None
    expect(tab.locator("#lamp")).to_have_text("Fault")
    with open_journal(line.state_dir) as database, database:
        statement = """INSERT INTO jobs (origin, stamp, spec, state)
            SELECT 'command', '', spec, 'cancelled' FROM jobs WHERE id = 1"""
        for _ in range(60):
            database.execute(statement)
    expect(tab.locator("tbody tr")).to_have_count(31)
    expect(tab.locator("tbody tr").first).to_contain_text("Running")
    assert line.api.get("/api/job-names").json()[0]["id"] == 1
