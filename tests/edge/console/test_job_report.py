"""What belongs to a job's report: its stray sheets, the changes within its period, and its SHA-256."""

import csv
import io

import zxingcpp

from tests.edge.console.conftest import add_user, configure_line, create_client
from tests.support.daemon_harness import create_page, wait_until


def create_barcoded_page(number, text):
    pixels = create_page(number)
    barcode = zxingcpp.create_barcode(text, zxingcpp.QRCode)
    pixels[:58, :58, 0] = zxingcpp.write_barcode_to_image(barcode, scale=2)
    return pixels


def test_a_sheet_with_a_foreign_barcode_is_in_its_jobs_report(harness, sheetgate):
    pages = [create_barcoded_page(number, f"OURS {number}") for number in (1, 2)]
    configure_line(harness, job={"references": "letters"})
    harness.write_pages(pages, "letters")
    harness.drop_scans(pages[0], create_barcoded_page(9, "FOREIGN"), pages[1])
    harness.start()
    assert harness.wait_for_reasons(3) == ["ok", "wrong_page", "ok"]
    with create_client(harness) as api:
        report = api.get("/api/report?job=1").json()
        assert (report["sheets"], report["in_the_stack"], report["reasons"]) == (3, 2, {"wrong_page": 1})
        job = api.get("/api/jobs/1").json()
        assert [job[key] for key in ("sheets", "rejected", "delivered", "to_reprint")] == [3, 1, 2, 0]
        rows = csv.DictReader(io.StringIO(api.get("/api/sheets.csv?job=1").content.decode("utf-8-sig")))
        assert [(row["job"], row["page"], row["barcodes"]) for row in rows] == [
            ("1", "1", "OURS 1"),
            ("1", "", "FOREIGN"),
            ("1", "2", "OURS 2"),
        ]
        for filters in ("barcode=FOREIGN", "reason=reject", "reason=wrong_page"):
            assert [sheet["number"] for sheet in api.get(f"/api/sheets?job=1&{filters}").json()] == [2]
        assert api.get("/api/jobs/1/reprints").json() == []
        assert api.get("/api/trends?job=1").json()["spots"] == []
        assert api.post("/api/jobs/1/sensitivity/preview", json={"threshold": 0.9}).json()["changes"] == []
        assert "Sheet 2, matches no page: diverted" in api.get("/api/report.html?job=1").text
    assert "Rejected: 1 wrong_page" in sheetgate("report", "--job", 1)


def test_a_jobs_audit_trail_has_the_lines_changes_until_the_next_jobs_first_sheet(harness, sheetgate):
    def list_added_users(job):
        entries = api.get(f"/api/audit?job={job}").json()[::-1]
        return [entry["text"].split()[0] for entry in entries if entry["subject"] == "user"]

    configure_line(harness, page_count=2)
    add_user(harness, "before_loading", "viewer")
    harness.start()
    with create_client(harness) as api:
        add_user(harness, "before_first_sheet", "viewer")
        assert list_added_users(1) == ["before_first_sheet"]
        harness.drop_scans(create_page(1))
        harness.wait_for_records(1)
        sheetgate("job", "load", harness.write_pages([create_page(3)], "next"))
        add_user(harness, "after_latest_sheet", "viewer")
        assert list_added_users(1) == ["before_first_sheet", "after_latest_sheet"]
        harness.drop_scans(create_page(2))
        wait_until(lambda: harness.list_job_states()[0] == "done", "the end of job 1")
        add_user(harness, "between_jobs", "viewer")
        harness.drop_scans(create_page(3))
        harness.wait_for_records(3)
        add_user(harness, "after_job_2", "viewer")
        assert list_added_users(1) == ["before_first_sheet", "after_latest_sheet", "between_jobs"]
        assert list_added_users(2) == ["between_jobs", "after_job_2"]


def test_a_jobs_sha256_is_in_the_api_and_the_report(running_line):
    ((sha256,),) = running_line.query_journal("SELECT sha256 FROM jobs WHERE id = 1")
    assert len(sha256) == 64
    assert (
        running_line.api.get("/api/jobs/1").json()["sha256"]
        == running_line.api.get("/api/jobs").json()[0]["sha256"]
        == sha256
    )
    assert f"SHA-256 {sha256}" in running_line.api.get("/api/report.html?job=1").text
