"""Golden samples that are approved before the line has any job."""

import numpy as np
import yaml

from edge.formats.images import read_page
from simulator.line import Line
from simulator.pages import compose_page
from tests.edge.console.conftest import create_client
from tests.support.daemon_harness import wait_until

FIELD = {"name": "serial", "left_mm": 20, "top_mm": 20, "width_mm": 20, "height_mm": 20}


def test_sheets_without_a_job_become_a_reference_with_the_new_job_s_recipe(harness):
    page = compose_page(np.random.default_rng(1), (240, 240))
    line = Line.draw(1, 100, cropped=True)
    scans = [line.run(page, np.random.default_rng(seed), dusty=False).scan.copy() for seed in range(3)]
    for index, scan in enumerate(scans):
        scan[100:140, 100:140] = 110 * index
    (harness.directory / "recipes").mkdir()
    (harness.directory / "recipes" / "tickets.yaml").write_text(yaml.safe_dump({"fields": [FIELD]}))
    settings = {"console": {"port": 0}, "evidence_mb": 50, "recipes": "recipes"}
    harness.configure(gate=None, watch_only=True, job=None, **settings)
    harness.drop_scans(*scans)
    harness.start()
    assert harness.wait_for_reasons(3) == ["no_page"] * 3
    with create_client(harness) as api:
        assert wait_until(lambda: api.get("/api/sheets/3").json()["pictures"]) == ["scan", "thumbnail"]
        assert api.put("/api/sheets/3/mark", json={"label": "false_alarm"}).json() == {"exportable": False}
        response = api.post("/api/jobs/golden", json={"sheets": [1, 2, 3], "recipe": "tickets"})
        assert response.status_code == 201, response.text
        assert read_page(harness.directory / api.get("/api/jobs/1").json()["references"]).golden_levels
