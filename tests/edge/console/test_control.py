"""Changing a running line through the API, and the daemon's behaviour when the console fails."""

import json
import os
import signal
import socket
from urllib.parse import quote

import numpy as np
import pytest
import zxingcpp

from edge.formats.images import write_image
from simulator.pages import compose_page
from tests.edge.console.conftest import (
    FAINT_CONTRAST,
    FAINT_POSITION,
    THRESHOLD,
    add_user,
    configure_line,
    create_blotted_page,
    create_client,
)
from tests.support.daemon_harness import create_page, wait_until

SENSITIVITY_URL = "/api/jobs/1/sensitivity"


def fetch_audit_entries(api, subject):
    return [entry for entry in api.get("/api/audit").json() if entry["subject"] == subject][::-1]


def test_a_sensitivity_change_is_previewed_approved_audited_and_ends_with_its_job(harness, sheetgate):
    configure_line(harness, page_count=4)
    harness.drop_scans(create_blotted_page(1), create_blotted_page(2, FAINT_CONTRAST, FAINT_POSITION))
    harness.start()
    assert harness.wait_for_reasons(2) == ["defect", "ok"]
    with create_client(harness) as api:
        for threshold, loosens, changes in ((0.5, True, [(1, "pass")]), (0.2, False, [(2, "reject")])):
            preview = api.post(f"{SENSITIVITY_URL}/preview", json={"threshold": threshold}).json()
            assert preview["loosens"] is loosens
            assert [(change["number"], change["would_be"]) for change in preview["changes"]] == changes
        refused_response = api.patch(SENSITIVITY_URL, json={"threshold": 0.5})
        assert (refused_response.status_code, api.get(SENSITIVITY_URL).json()["in_force"]["threshold"]) == (
            403,
            THRESHOLD,
        )
        approval = {"x-supervisor": quote("Zoë:Zoë's password", safe=":")}
        for role in ("operator", "supervisor"):
            for method, path in (
                ("PATCH", SENSITIVITY_URL),
                ("POST", "/api/engines/rollback"),
                ("POST", "/api/engines/install"),
            ):
                refused_response = api.request(method, path, json={"threshold": 0.5}, headers=approval)
                assert (
                    refused_response.status_code == 403
                    and "user add NAME --role supervisor" in refused_response.text
                )
            add_user(harness, "Zoë", role)
        assert (
            api.patch(
                SENSITIVITY_URL, json={"threshold": 0.5}, headers={"x-supervisor": "Zo%C3%AB:"}
            ).status_code
            == 401
        )
        assert api.patch(SENSITIVITY_URL, json={"threshold": 0.5}, headers=approval).is_success
        (entry,) = fetch_audit_entries(api, "sensitivity")
        assert (entry["supervisor"], entry["text"]) == ("Zoë", "Threshold: 0.3 → 0.5")
        # Sheet 1 was rejected at 0.3, passes at 0.5, and is rejected again only below 0.43.
        for threshold, expected_changes in ((0.5, []), (0.45, []), (0.4, [(1, "reject")])):
            preview = api.post(f"{SENSITIVITY_URL}/preview", json={"threshold": threshold}).json()
            assert [
                (change["number"], change["would_be"]) for change in preview["changes"]
            ] == expected_changes
    harness.drop_scans(create_blotted_page(3))
    assert harness.wait_for_reasons(3)[2] == "ok"

    harness.stop()
    harness.config_path.write_text(
        harness.config_path.read_text().replace("evidence_mb: 50", "evidence_mb: 60")
    )
    harness.start()
    harness.drop_scans(create_blotted_page(4), create_page(1))
    assert harness.wait_for_reasons(5)[3:] == ["ok", "ok"]
    wait_until(lambda: harness.list_job_states() == ["done"], "the job's end")
    sheetgate("job", "load", harness.directory / "references")
    harness.drop_scans(create_blotted_page(1))
    assert harness.wait_for_reasons(6)[5] == "defect"
    with create_client(harness) as api:
        assert "is not open" in api.patch(SENSITIVITY_URL, json={"threshold": 0.1}).json()["detail"]
        assert fetch_audit_entries(api, "configuration")[-1]["text"] == "evidence_mb: 50.0 → 60.0"
        assert fetch_audit_entries(api, "job")[-1]["who"].endswith("(shell)")
        assert [entry["text"] for entry in fetch_audit_entries(api, "engine")] == [
            "From sheet 1: models: pixels"
        ]


def test_the_preview_predicts_the_real_inspectors_verdict(harness):
    artwork = compose_page(np.random.default_rng(0), (128, 128)).artwork
    scan = artwork.copy()
    scan[24:44, 24:44] = np.where(scan[24:44, 24:44] < 128, 255, 0)
    configure_line(harness, job={"references": "static", "copies": "endless"}, gate={"deadline_ms": 50_000})
    harness.write_pages([artwork], "static")
    add_user(harness, "Quality", "supervisor")
    harness.drop_scans(scan)
    harness.start(networks=True)
    assert harness.wait_for_reasons(1) == ["defect"]
    zone = {"left_mm": 3, "top_mm": 3, "width_mm": 12, "height_mm": 12, "treat": "ignored"}
    with create_client(harness) as api:
        for number, (settings, reason) in enumerate(
            (
                ({"zones": [zone]}, "ok"),
                ({"zones": [zone | {"left_mm": 16}]}, "defect"),
                ({"zones": [], "smallest_defect_mm2": 100}, "ok"),
            ),
            2,
        ):
            predictions = {
                change["number"]: change["would_be"]
                for change in api.post(f"{SENSITIVITY_URL}/preview", json=settings).json()["changes"]
            }
            # Each step reverses the verdict of the settings in force.
            assert predictions[1] == ("pass" if reason == "ok" else "reject")
            api.patch(
                SENSITIVITY_URL, json=settings, headers={"x-supervisor": "Quality:Quality's password"}
            ).raise_for_status()
            harness.drop_scans(scan)
            assert harness.wait_for_reasons(number)[-1] == reason
        api.patch(SENSITIVITY_URL, json={"threshold": 0.6}).raise_for_status()
        *_, zone_entry, size_entry, threshold_entry = fetch_audit_entries(api, "sensitivity")
        position = "an ignored zone of 12 × 12 mm, {} mm from the left and 3 mm from the top".format
        assert zone_entry["text"] == f"Removed {position(3)}; Added {position(16)}"
        assert size_entry["text"] == f"Smallest defect: 0.3 mm² → 100.0 mm²; Removed {position(16)}"
        default_threshold = api.get(SENSITIVITY_URL).json()["models_threshold"]
        assert threshold_entry["text"] == f"Threshold: {default_threshold:.3f} (the models' own) → 0.6"


def test_no_console_failure_delays_a_sheet(harness):
    with socket.create_server(("127.0.0.1", 0)) as port_holder:
        configure_line(harness, console={"port": port_holder.getsockname()[1]})
        harness.start()
        wait_until(lambda: harness.count_log_lines("Free the port"), "the alarm")
        harness.drop_scans(create_page(1))
        assert harness.wait_for_reasons(1) == ["ok"]
    with create_client(harness) as api:
        wait_until(lambda: api.get("/healthz").status_code == 200, "health")
        console_pid = harness.get_pids()["console"]
        assert os.getpriority(os.PRIO_PROCESS, console_pid) > os.getpriority(
            os.PRIO_PROCESS, harness.daemon.pid
        )
        os.kill(console_pid, signal.SIGSTOP)
        harness.drop_scans(create_page(2), create_blotted_page(3))
        assert harness.wait_for_reasons(3) == ["ok", "ok", "defect"]
        os.kill(console_pid, signal.SIGKILL)
        harness.drop_scans(create_page(4))
        wait_until(lambda: harness.count_log_lines("The console is at") == 2, "a new console")
        assert harness.wait_for_records(4) and harness.list_delivered_numbers() == [1, 2, 4]

        # Conversely, the console reports a frozen daemon.
        os.kill(harness.daemon.pid, signal.SIGSTOP)
        wait_until(lambda: api.get("/healthz").status_code == 503, "status 503")
        assert api.get("/api/live").json()["standing"]["title"] == "The daemon is not answering"


def test_a_recent_good_sheet_can_be_viewed_and_marks_are_validated(running_line):
    api = running_line.api
    assert api.get("/api/sheets/4").json()["pictures"] == []
    assert api.post("/api/sheets/4/keep").is_success
    assert api.get("/api/sheets/4").json()["pictures"] == ["overlay", "page", "scan", "thumbnail"]
    for number, mark in (
        (4, {"label": "false_alarm"}),
        (2, {"label": "faulty"}),
        (99, {"label": "faulty"}),
        (4, {"label": "faulty", "defects": [{"box": [5, 5, 5, 9]}]}),
    ):
        assert api.put(f"/api/sheets/{number}/mark", json=mark).is_client_error
    assert api.put("/api/sheets/1/mark", json={"label": "faulty"}).json() == {"exportable": True}
    assert [record["number"] for record in api.get("/api/sheets?marked=true").json()] == [1]
    assert api.delete("/api/sheets/1/mark").is_success
    assert api.get("/api/sheets/1").json()["mark"] is None
    assert not list((running_line.state_dir / "evidence/marked").iterdir())


def test_jobs_are_validated_loaded_and_cancelled_and_sheets_are_found_by_barcode(running_line):
    api = running_line.api
    pixels = create_page(40)
    for name, body, expected_detail in (
        ("a.pdf", b"torn", "a.pdf: not a picture"),
        ("../a.pdf", b"", "not a valid file name"),
    ):
        assert (
            expected_detail
            in api.post("/api/jobs/upload", params={"name": name}, content=body).json()["detail"]
        )
    assert not list((running_line.state_dir / "uploads").iterdir())
    assert "not in the library" in api.post("/api/jobs", json={"name": "../references"}).json()["detail"]

    code = zxingcpp.write_barcode_to_image(zxingcpp.create_barcode("AB 17", zxingcpp.QRCode), scale=2)
    pixels[:58, :58, 0] = code
    write_image(running_line.directory / "library/coded.png", pixels, 100)
    assert api.get("/api/library").json()["pages"] == ["coded.png"]
    assert api.post("/api/jobs", json={"name": "coded.png", "copies": 2}).json() == {"id": 2}
    assert api.post("/api/jobs/1/cancel").is_success
    running_line.drop_scans(pixels)
    assert running_line.wait_for_reasons(6)[5] == "ok"
    assert [record["number"] for record in api.get("/api/sheets", params={"barcode": "AB 17"}).json()] == [6]
    assert "cancelled already" in api.post("/api/jobs/1/end").json()["detail"]
    assert [entry["text"] for entry in fetch_audit_entries(api, "job")][-1] == "It was cancelled."


@pytest.mark.parametrize(
    "path",
    [
        "/api/sheets?job=9",
        "/api/sheets/99999999999999999999999",
        "/api/report?since=0001-01-01T00:00%2B14:00",
    ],
)
def test_an_invalid_query_gets_a_client_error_with_a_message(running_line, path):
    response = running_line.api.get(path)
    assert response.is_client_error and isinstance(json.loads(response.text)["detail"], str)


@pytest.mark.parametrize(
    ("method", "path", "body", "expected_detail"),
    [
        (
            "PUT",
            "sheets/1/mark",
            {"label": "faulty", "defects": [{"box": [0, 0, 1, 1]}] * 21},
            "The marked boxes are limited to 20, and 21 were given.",
        ),
        ("PUT", "sheets/1/mark", {"label": "odd"}, "The label must be 'false_alarm' or 'faulty'."),
        (
            "PATCH",
            "jobs/1/sensitivity",
            {"zones": [{"left_mm": 1, "top_mm": 1, "width_mm": 0, "treat": "looser"}]},
            "The width of zone 1 must be more than 0. The height of zone 1 is missing.",
        ),
        (
            "PATCH",
            "jobs/1/sensitivity",
            {"treshold": 0.5},
            '"treshold" is not a known key. Check its spelling.',
        ),
        ("PATCH", "jobs/1/sensitivity", [], "The request's body must be a JSON object."),
        (
            "POST",
            "jobs",
            {"name": "a.pdf", "copies": 0},
            "The number of copies must be at least 1, or must be 'endless'.",
        ),
        ("GET", "sheets?page=one", None, "The page must be a whole number."),
        ("GET", "sheets?page=1" + "0" * 20, None, "The page must be at most 9007199254740992."),
        (
            "GET",
            "report?since=today",
            None,
            "The start time must be a date and time, such as 2027-01-31T14:00.",
        ),
    ],
)
def test_a_validation_message_names_the_field_and_its_limit(
    running_line, method, path, body, expected_detail
):
    response = running_line.api.request(method, f"/api/{path}", json=body)
    assert (response.status_code, response.json()["detail"]) == (422, expected_detail)
