"""A fault of the whole sheet rejects every layout item."""

import pytest

from simulator.documents import Document, Panel, TextRun
from simulator.labels import Label, LabelPage
from simulator.statements import DEFAULT_FONT
from tests.engines.checks.test_colour_and_register import displace_plate
from tests.support.label_line import LabelLine, get_rejects

GRID = LabelPage(columns=2, rows=2)


@pytest.fixture(scope="module")
def line(tmp_path_factory):
    return LabelLine(GRID, tmp_path_factory.mktemp("labels"))


def test_a_wrong_page_rejects_the_item_that_has_no_serial_number(line):
    artwork, printed = (
        GRID.compose_labels([*map(Label, GRID.list_serials(page_index)[:3]), Label(None)])
        for page_index in (0, 1)
    )
    inspection = line.inspect(line.simulate_scan(printed), artwork)
    assert get_rejects(inspection) == {0: "barcode", 1: "barcode", 2: "barcode", 3: "wrong_page"}


@pytest.mark.parametrize("offset_mm", [0, 0.6])
def test_register_is_measured_on_small_labels_whose_strongest_edges_are_in_the_waste(
    line, monkeypatch, offset_mm
):
    origins = [(8 + 33 * column, 5 + 21 * row) for row in range(3) for column in range(3)]
    bleeds = [Panel((x - 1, y - 1, 28, 18), (250, 220, 60)) for x, y in origins]
    bands = [Panel((x + 2, y + 2, 22, 5), (200, 30, 40)) for x, y in origins]
    runs = [TextRun("Elder Tonic", x + 3, y + 12, 9, DEFAULT_FONT, (20, 60, 160)) for x, y in origins]
    page = Document(GRID.size_mm, panels=(*bleeds, *bands), runs=tuple(runs))
    layout = {"columns": 3, "rows": 3, "origin_mm": origins[0], "pitch_mm": (33, 21), "size_mm": (26, 16)}
    monkeypatch.setattr(line, "line", displace_plate(line.line, "magenta", (offset_mm, 0)))
    inspection = line.inspect(line.simulate_scan(page), page, layout=layout)
    assert get_rejects(inspection) == dict.fromkeys(range(9) if offset_mm else (), "register")
