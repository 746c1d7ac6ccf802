"""The main flows in real Chromium, against the real daemon."""

import json
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pypdfium2
import pytest
from playwright.sync_api import expect

from edge.formats.images import write_image
from engines.bundle.keys import generate_key_pair
from tests.edge.console.browser_steps import click_control, download_file, drag_across
from tests.edge.console.conftest import (
    FAINT_CONTRAST,
    FAINT_POSITION,
    add_user,
    configure_line,
    create_blotted_page,
    get_console_url,
)
from tests.support.daemon_harness import create_page, wait_until

MARKUP = "<img src=x onerror=alert(1)>"


def test_an_operator_signs_in_reviews_sheets_changes_sensitivity_and_reports(harness, tab):
    configure_line(harness, console={"login": True})
    add_user(harness, "Night shift", "operator")
    add_user(harness, "Quality", "supervisor")
    harness.start()
    tab.goto(get_console_url(harness))
    tab.get_by_label("Your name").fill("Night shift")
    for password in ("mistaken", "Night shift's password"):
        tab.get_by_label("Password").fill(password)
        click_control(tab, "Sign in")
        if password == "mistaken":
            expect(tab.get_by_role("alert")).to_contain_text("don't match")
    state = tab.locator(".banner h1")
    advice = tab.locator(".advice")
    expect(advice).to_contain_text("Ready for job 1")

    harness.drop_scans(
        create_page(1),
        create_blotted_page(2),
        create_blotted_page(3, FAINT_CONTRAST, FAINT_POSITION),
        create_page(4),
    )
    expect(state).to_have_text("Inspecting")
    expect(tab.locator(".figures")).to_contain_text("75.0%")
    assert tab.evaluate("view.scrollHeight <= view.clientHeight"), "the live view must fit a small panel"
    tab.locator(".reject", has_text="Page 2").click()
    expect(tab.locator(".finding")).to_contain_text("Spots1.0 × 1.0 mm")
    scan = tab.get_by_alt_text("Scan")
    expect(scan).to_have_js_property("naturalWidth", 64)
    fitted_width = scan.bounding_box()["width"]
    tab.locator(".finding").click()
    assert (
        scan.bounding_box()["width"] == tab.get_by_alt_text("Page").bounding_box()["width"] > 3 * fitted_width
    )
    click_control(tab, "Blink")
    for opacity in "010":
        tab.wait_for_function(
            f"() => getComputedStyle(document.querySelector('img.scan')).opacity == {opacity}"
        )
    click_control(tab, "Overlay")
    expect(tab.get_by_alt_text("Overlay")).to_have_js_property("naturalWidth", 64)
    click_control(tab, "Mark as a false alarm")
    click_control(tab, "Save the mark")
    expect(tab.locator(".marking")).to_contain_text("False alarm by Night shift")

    click_control(tab, "Sheets", "link")
    tab.get_by_label("Page", exact=True).fill("4")
    click_control(tab, "Search")
    expect(tab.locator("tbody tr")).to_have_count(1)
    tab.locator("tbody tr").click()
    click_control(tab, "Mark as faulty")
    drag_across(tab, tab.get_by_alt_text("Overlay"), 0.26, 0.51, 0.49, 0.74)
    click_control(tab, "Done")
    click_control(tab, "Save the mark")
    expect(tab.locator(".marking")).to_contain_text("Marked faulty")

    click_control(tab, "Sensitivity", "link")
    tab.get_by_label("Threshold").press("End")
    expect(tab.locator(".change")).to_contain_text(["Sheet 2Would passFalse alarm"])
    click_control(tab, "Back to the recipe")
    expect(tab.locator(".result")).to_contain_text("which of the last 4 sheets")
    click_control(tab, "Ignored")
    drag_across(tab, tab.get_by_alt_text("Page 1"), 0.1, 0.5, 0.4, 0.8)
    expect(tab.locator(".change")).to_contain_text(["Sheet 2Would pass"])
    click_control(tab, "Apply, with a supervisor")
    for name in ("Night shift", "Quality"):
        tab.get_by_label("Supervisor's name").fill(name)
        tab.get_by_label("Password").fill(f"{name}'s password")
        click_control(tab, "Loosen it")
        if name == "Night shift":
            expect(tab.get_by_role("alert")).to_contain_text("not a supervisor")
    expect(tab.locator("#toast")).to_contain_text("Applied")
    (zone,) = json.loads(harness.query_journal("SELECT sensitivity FROM settings ORDER BY id DESC")[0][0])[
        "zones"
    ]
    assert list(zone.values()) == pytest.approx([1.6, 8.1, 4.9, 4.9, "ignored"], abs=0.15)

    click_control(tab, "Live", "link")
    expect(tab.locator(".figures")).to_contain_text("Sensitivity changed")
    # On pages this small, fewer defects at one position would not be significant.
    harness.drop_scans(*map(create_blotted_page, range(5, 13)))
    expect(state).to_have_text("Needs attention")
    expect(advice).to_contain_text("Clean the blanket")
    click_control(tab, "Trends", "link")
    expect(tab.locator(".blot")).to_have_count(8)
    expect(tab.locator(".repeat")).to_contain_text("3 mm across, 11 mm down")

    click_control(tab, "Reports", "link")
    expect(tab.locator(".ranges")).to_have_text("Pages 2, 5-12")
    expect(
        tab.get_by_role("row").filter(has_text="Added an ignored zone of 4.9 × 4.9 mm, 1.6 mm from the left")
    ).to_contain_text("with Quality")
    assert len(pypdfium2.PdfDocument(download_file(tab, "PDF of 9 sheets", harness.directory))) == 9
    assert len(download_file(tab, "Sheets as CSV", harness.directory).read_text().splitlines()) == 13
    with zipfile.ZipFile(download_file(tab, "Export for training", harness.directory)) as archive:
        labels = json.loads(archive.read("truth.json"))["sheets"]
    assert labels["sheet-000000004"]["defects"] == [{"box": [16, 32, 32, 48], "kind": "defect"}]
    with tab.expect_popup() as popup:
        click_control(tab, "Printable report", "link")
    expect(popup.value.get_by_alt_text("Sheet 5")).to_have_js_property("complete", True)
    assert popup.value.get_by_alt_text("Sheet 5").evaluate("image => image.naturalWidth") > 0
    popup.value.close()

    click_control(tab, "Live", "link")
    harness.device.close()
    harness.device = None
    expect(state).to_have_text("Fault")
    expect(advice).to_contain_text("The gate is not answering")
    harness.kill()
    expect(advice).to_contain_text("No contact with the appliance")


def test_a_job_is_uploaded_and_markup_in_its_name_is_escaped(running_line, tab):
    write_image(file := running_line.directory / f"{MARKUP}.png", create_page(50), 100)
    tab.goto(f"{get_console_url(running_line)}/#jobs")
    tab.get_by_label("A PDF, TIFF or picture").set_input_files(file)
    tab.get_by_label("Copies").fill("3")
    click_control(tab, "Check and load")
    row = tab.get_by_role("row").filter(has_text=MARKUP)
    expect(row).to_contain_text("0 / 3")
    ((sha256,),) = running_line.query_journal("SELECT sha256 FROM jobs WHERE id = 1")
    expect(tab.get_by_role("row").filter(has_text="references")).to_contain_text(f"SHA-256 {sha256[:12]}")
    row.get_by_role("link", name="Report").click()
    expect(tab.locator("main.reports")).to_contain_text(f"{MARKUP}.png; copies: 3")
    assert not tab.locator("img[src=x]").count()
    tab.goto(f"{get_console_url(running_line)}/#reports?job=1")
    expect(tab.locator(".sha256")).to_have_text(sha256)
    tab.goto(f"{get_console_url(running_line)}/api/report.html?job=2")
    expect(tab.locator("header")).to_contain_text(MARKUP)


def test_another_website_can_neither_read_nor_change_anything(running_line, tab):
    class OtherSiteHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("content-type", "text/html")
            self.end_headers()

    cross_site_script = """async (url) => {
      const succeeds = (promise) => promise.then(() => true, () => false);
      const frame = document.body.appendChild(Object.assign(document.createElement("iframe"), { src: url }));
      await new Promise((done) => (frame.onload = done));
      await succeeds(fetch(`${url}/api/jobs/1/cancel`, { method: "POST", mode: "no-cors" }));
      const image = Object.assign(new Image(), { src: `${url}/api/sheets/2/scan.jpg` });
      return [await succeeds(fetch(`${url}/api/sheets`)), await succeeds(image.decode())];
    }"""
    with ThreadingHTTPServer(("127.0.0.1", 0), OtherSiteHandler) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        other_tab = tab.context.new_page()
        other_tab.goto(f"http://127.0.0.1:{site.server_port}/")
        assert other_tab.evaluate(cross_site_script, get_console_url(running_line)) == [False, False]
        assert not other_tab.frames[1].locator("nav").count()
        site.shutdown()
    assert running_line.list_job_states()[0] == "running"
    assert running_line.api.get("/api/sheets/2/scan.jpg").is_success


def test_a_bundle_is_uploaded_and_rolled_back(harness, tab):
    from tests.support.bundle_builder import get_version_in_use, run_engines_command

    key, public = generate_key_pair(harness.directory / "release")
    run_engines_command(
        "pack", "--key", key, "--version", 7, "--output", bundle := harness.directory / "7.bundle"
    )
    (truncated := harness.directory / "torn.bundle").write_bytes(bundle.read_bytes()[:-9])
    engines = {"trusted_keys": [str(public)], "runtime": "onnxruntime", "threads": 1}
    configure_line(harness, engines=engines, gate={"deadline_ms": 30_000})
    harness.start()
    tab.goto(f"{get_console_url(harness)}/#equipment")
    assert (
        tab.request.post(f"{get_console_url(harness)}/api/engines/install", data=bundle.read_bytes()).status
        == 403
    )
    tab.get_by_label("A signed bundle").set_input_files(bundle)
    click_control(tab, "Install")
    expect(tab.get_by_role("dialog")).to_contain_text("sheetgate user add NAME --role supervisor")
    click_control(tab, "Close")
    add_user(harness, "Quality", "supervisor")
    for file in (truncated, bundle):
        tab.get_by_label("A signed bundle").set_input_files(file)
        click_control(tab, "Install")
        tab.get_by_label("Supervisor's name").fill("Quality")
        tab.get_by_label("Password").fill("Quality's password")
        click_control(tab, "Install it")
        if file == truncated:
            expect(tab.get_by_role("alert")).to_contain_text("The bundle is refused: truncated")
            click_control(tab, "Back")
    expect(tab.locator("dl").last).to_contain_text("Bundle 7")
    tab.reload()
    expect(tab.locator(".history-entry").first).to_contain_text("shadow run")
    click_control(tab, "Roll back bundle 7")
    tab.get_by_label("Supervisor's name").fill("Quality")
    tab.get_by_label("Password").fill("Quality's password")
    click_control(tab, "Roll back")
    expect(tab.locator("dl").last).to_contain_text("The shipped models")
    wait_until(lambda: get_version_in_use(harness) is None, "the rollback")
    audit_rows = harness.query_journal("SELECT text, supervisor FROM audit WHERE subject = 'bundle'")
    prefixes = "Not installed. ", "Installed. Bundle 7", "Rolled back from bundle 7"
    for (text, supervisor), prefix in zip(audit_rows, prefixes, strict=True):
        assert text.startswith(prefix) and supervisor == "Quality"


def test_live_shows_a_run_of_rejects_and_an_alarm_until_it_is_acknowledged(harness, tab):
    configure_line(harness)
    harness.drop_scans(create_page(1), *map(create_blotted_page, range(3, 9)))
    harness.start()
    tab.goto(get_console_url(harness))
    banner = tab.get_by_role("status").first
    expect(banner).to_contain_text("Needs attention")
    expect(tab.get_by_role("alert").first).to_contain_text("The scan of sheet 2 is out of sequence")
    assert tab.locator(".reject .picture").first.bounding_box()["height"] > 30, (
        "the alarm must not hide the rejects"
    )
    click_control(tab, "Acknowledge")
    expect(tab.get_by_role("button", name="Acknowledge")).to_have_count(0)
    expect(banner.locator(".advice > p").nth(1)).to_contain_text(
        "6 sheets in a row were rejected, 6 as `defect`"
    )
