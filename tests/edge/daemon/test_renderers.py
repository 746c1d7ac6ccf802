"""Several renderer processes, and the reports that rasterising limits a job."""

import os
import signal
import time

import pytest

from edge.config import load_config
from simulator.controller import Controller
from tests.edge.console.conftest import create_client
from tests.support.daemon_harness import create_page, wait_until
from tests.support.fake_daemon import RENDERING_MESSAGE


@pytest.mark.parametrize(
    ("core_count", "memory_gb", "expected_count"),
    [(1, 8, 1), (2, 64, 1), (6, 3.6, 1), (6, 8, 3), (64, 64, 4)],
)
def test_the_default_renderer_count_follows_cores_and_memory(
    harness, monkeypatch, core_count, memory_gb, expected_count
):
    harness.configure(renderers=None)
    config = load_config(harness.config_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(core_count))
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": int(memory_gb * 1e6), "SC_PAGE_SIZE": 1000}.get)
    assert config.renderer_count == expected_count


def test_renderers_share_the_pages_and_one_index(harness):
    harness.write_pages(map(create_page, range(1, 41)))
    harness.configure(renderers=2)
    harness.device = Controller(harness.directory / "gate")
    harness.start(env={"RENDERING_S": "0.03"})
    pids = harness.get_pids()
    # The jump back to page 5 is beyond the neighbours, so it needs the index.
    page_numbers = [1, 2, 3, 4, *range(6, 25), 5]
    harness.drop_scans(*map(create_page, page_numbers))
    records = harness.wait_for_records(len(page_numbers))
    assert [(record["page"], record["reason"]) for record in records] == [(n, "ok") for n in page_numbers]
    for name in ("renderer", "renderer-2"):
        assert harness.count_log_lines(f"{RENDERING_MESSAGE}{pids[name]}") >= 4

    os.kill(pids["renderer-2"], signal.SIGKILL)
    wait_until(lambda: harness.count_log_lines("The renderer-2 process died"))
    harness.drop_scans(*map(create_page, range(25, 33)))
    assert set(harness.wait_for_reasons(len(page_numbers) + 8)) == {"ok"}


def test_a_job_reports_that_rasterising_limits_it(harness):
    harness.write_pages(map(create_page, range(1, 21)))
    harness.configure(live=True, gate={"deadline_ms": 500, "match_within_ms": 20}, console={"port": 0})
    harness.device = Controller(harness.directory / "gate", 0.5)
    harness.start(env={"RENDERING_S": "0.4"})
    harness.wait_for_beat()
    assert any("Rasterising limits job 1 to 1" in text for text in harness.list_events("job"))
    for number in range(1, 13):
        harness.device.sense()
        harness.send_scan(create_page(number), time.monotonic())
        time.sleep(0.1)
    details = [record["detail"] for record in harness.wait_for_records(12) if record["reason"] == "late"]
    assert any("for pages to be rasterised. Raise `renderers`" in detail for detail in details)
    with create_client(harness) as api:
        wait_until(lambda: "Pages are rasterised too slowly" in api.get("/api/live").text, "the alarm")
        assert "Rasterising limits job 1" in api.get("/api/live").text
