import pytest

from edge.daemon.sheets.recurring_defects import WINDOW_SHEET_COUNT, Footprint
from tests.support.daemon_harness import create_page

SPOT = slice(40, 44), slice(10, 14)
OTHER_SPOT = slice(8, 12), slice(50, 54)


def print_page(number, window=None, levels=0):
    """Return a scan whose pixels in `window` differ from the page by `levels`, up to 127."""
    pixels = create_page(number)
    if window:
        pixels[window] += (levels * (1 - 2 * (pixels[window] > 127))).astype(pixels.dtype)
    return pixels


def test_a_near_miss_is_rejected_only_where_and_while_a_defect_is_recent(harness):
    marks = [(SPOT, 20), (SPOT, 120), (OTHER_SPOT, 20), (None, 0), *[(SPOT, 20)] * (WINDOW_SHEET_COUNT - 1)]
    harness.write_pages(map(create_page, range(1, len(marks) + 1)))
    job = {"references": "references", "recipe": {"sensitivity": {"threshold": 0.3}}}
    alarms = {"rejects_in_a_row": 50}
    harness.configure(gate=None, watch_only=True, job=job, alarms=alarms)
    harness.drop_scans(*(print_page(number, *mark) for number, mark in enumerate(marks, 1)))
    harness.start()
    records = harness.wait_for_records(len(marks))
    reasons = [record["reason"] for record in records]
    assert reasons == ["ok", "defect", "ok", "ok", *["defect"] * (WINDOW_SHEET_COUNT - 2), "ok"]
    assert records[4]["detail"] == "A faint mark lies where a defect rejected sheet 2."
    assert [defect["box"] for defect in records[4]["defects"]] == [[10, 40, 14, 44]]
    assert "near_misses" not in records[4]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        pytest.param(((50, 51), (10, 200)), ((51, 52), (220, 240)), True, id="two parts of a nozzle line"),
        pytest.param(((50, 51), (10, 200)), ((60, 61), (10, 200)), False, id="two nozzles"),
        pytest.param(((0, 200), (80, 84)), ((120, 160), (81, 84)), True, id="two parts of a band"),
        pytest.param(((0, 200), (0, 300)), ((50, 54), (80, 84)), False, id="a spot under a flood"),
        pytest.param(((50, 51), (10, 200)), ((50, 52), (80, 82)), False, id="a spot on a line"),
    ],
)
def test_lines_match_by_their_position_alone(first, second, expected):
    assert Footprint(*first).matches(Footprint(*second)) == expected
    assert Footprint(*second).matches(Footprint(*first)) == expected
