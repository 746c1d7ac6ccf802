import json

import pytest
from typer.testing import CliRunner

from calibration import store
from edge.cli.app import app
from edge.formats.images import write_image
from tests.support.inspection_harness import create_letter_page, paint_page

# The row of the painted defects, in the margin below the text.
DEFECT_Y = 385


def run_sheetgate(*arguments):
    """Run a command in this process, since importing torch again would take longer than most commands."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def parse_json_lines(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def create_faulty_page(blot_x, bar_x):
    """Return a letter with a red blot and a black bar, and loose boxes around them."""

    def draw_defects(artwork):
        artwork[DEFECT_Y - 4 : DEFECT_Y + 4, blot_x - 4 : blot_x + 4] = (220, 20, 20)
        artwork[DEFECT_Y - 2 : DEFECT_Y + 2, bar_x - 12 : bar_x + 12] = 0

    boxes = {"blot": (blot_x, 16), "bar": (bar_x, 22)}
    return paint_page(create_letter_page(), draw_defects), [
        {"kind": kind, "box": [x - half_width, DEFECT_Y - 16, x + half_width, DEFECT_Y + 16]}
        for kind, (x, half_width) in boxes.items()
    ]


@pytest.fixture(scope="session")
def plant(inspection_harness, tmp_path_factory):
    """A labelled dataset of four faulty sheets and a good one, with the line's calibration."""
    directory = tmp_path_factory.mktemp("plant")
    defect_xs = {"a": (60, 200), "b": (250, 90), "c": (150, 290), "d": (290, 170)}
    sheets = {name: create_faulty_page(*xs) for name, xs in defect_xs.items()} | {
        "good": (create_letter_page(), [])
    }
    for subdirectory in ("references", "scans"):
        (directory / subdirectory).mkdir()
    for seed, (name, (printed, _)) in enumerate(sheets.items()):
        write_image(directory / "references" / f"{name}.png", create_letter_page().artwork, 100)
        write_image(directory / "scans" / f"{name}.png", inspection_harness.simulate_scan(printed, seed), 100)
    store.write_calibration_file(inspection_harness.calibration, directory / "line.cal")
    truth = {"dpi": 100, "sheets": {name: {"defects": defects} for name, (_, defects) in sheets.items()}}
    (directory / "truth.json").write_text(json.dumps(truth))
    return directory
