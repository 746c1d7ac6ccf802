"""Reprints and serial numbers follow the files that the job was opened with."""

import pytest
import yaml

from calibration.errors import InputError
from edge.inspection.golden import save_golden
from engines.imaging.raster import Raster
from tests.support.daemon_harness import create_page, wait_until
from tests.support.label_line import write_serials

FIELD = {"name": "serial", "left_mm": 1, "top_mm": 1, "width_mm": 5, "height_mm": 2}


def load_template(harness, sheetgate, **recipe):
    (harness.directory / "recipes").mkdir()
    harness.configure(job=None, gate=None, watch_only=True, recipes="recipes")
    save_recipe(harness, **recipe)
    sheetgate("job", "load", harness.write_pages([create_page(1)]) / "p1.png", "--recipe", "labels")


def save_recipe(harness, **recipe):
    (harness.directory / "recipes" / "labels.yaml").write_text(yaml.safe_dump({"fields": [FIELD], **recipe}))


def test_a_template_with_a_saved_recipe_is_not_written_as_a_reprint(harness, sheetgate):
    load_template(harness, sheetgate)
    sheetgate("job", "end", 1)
    with pytest.raises(InputError, match="it is a template"):
        sheetgate("report", "--job", 1, "--reprint-pdf", harness.directory / "reprints.pdf")


def test_a_golden_reference_is_not_written_as_a_reprint(harness, sheetgate):
    harness.configure(job=None)
    save_golden(Raster(create_page(1), 100, golden_levels="raw"), harness.directory / "golden.png")
    sheetgate("job", "load", harness.directory / "golden.png")
    sheetgate("job", "end", 1)
    with pytest.raises(InputError, match="golden: it is a golden reference"):
        sheetgate("report", "--job", 1, "--reprint-pdf", harness.directory / "reprints.pdf")
    assert not (harness.directory / "reprints.pdf").exists()


def test_a_job_never_takes_the_serial_numbers_of_the_next(harness, sheetgate):
    data_path = harness.directory / "serials.csv"
    data = write_serials(data_path, ["A1", "A2"])
    load_template(harness, sheetgate, data=data)
    harness.start()
    sheetgate("job", "end", 1)
    wait_until(lambda: harness.list_job_states() == ["reprinting"])
    expected_reprints = "page 1, serial 'A1': missing\npage 2, serial 'A2': missing\n"

    save_recipe(harness, data=write_serials(harness.directory / "next.csv", ["B1", "B2"]))
    assert sheetgate("items", "--job", 1, "--reprints") == expected_reprints
    save_recipe(harness, data=write_serials(data_path, ["B1", "B2"]))
    with pytest.raises(InputError, match=r"serials\.csv: it has changed since job 1"):
        sheetgate("items", "--job", 1, "--reprints")

    sheetgate("job", "cancel", 1)
    sheetgate("job", "resume", 1)
    wait_until(lambda: harness.list_job_states() == ["failed"])
    assert "serials.csv: this file, or the recipe's `data`, has changed" in sheetgate("job", "list")
    write_serials(data_path, ["A1", "A2"])
    sheetgate("job", "resume", 1)
    wait_until(lambda: harness.list_job_states() == ["reprinting"])
