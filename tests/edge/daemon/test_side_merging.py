"""The layout items of a duplex sheet, whose sides are merged into one verdict."""

from types import SimpleNamespace

import numpy as np
import pytest

from edge.daemon.sheets.side_matching import SideMatch
from edge.daemon.sheets.side_merging import SideResult, merge_sides
from edge.daemon.sheets.sources import IncomingSheet
from edge.jobs.page_matching import PageMatch
from edge.jobs.recipe import Recipe
from edge.journal.sheets import Sheet
from engines.results import InspectionResult, LayoutItemResult, Reason

JOB_ITEM = SimpleNamespace(key=0, job=SimpleNamespace(spec=SimpleNamespace(recipe=Recipe())))


def create_side(side, verdict, offset_mm):
    comparison = SimpleNamespace(
        page_number=1,
        page_px=(210, 297),
        page_descriptor=SimpleNamespace(is_blank=False),
        corner_offsets_mm=np.tile((0, offset_mm), (4, 1)),
    )
    incoming = IncomingSheet(Sheet(1, "1", 0, 0, None), side=side)
    comparator = SimpleNamespace(comparisons={JOB_ITEM.key: comparison})
    return SideResult(SideMatch(incoming, comparator, PageMatch(JOB_ITEM, verdict)), verdict)


@pytest.mark.parametrize("first_reason", [Reason.OK, Reason.DEFECT])
@pytest.mark.parametrize(("offset_mm", "expected"), [(1, Reason.OK), (5, Reason.REGISTER)])
def test_the_back_register_applies_whether_or_not_another_item_has_a_fault(first_reason, offset_mm, expected):
    items = tuple(
        LayoutItemResult(1, column, (0, 0, 1, 1), reason)
        for column, reason in enumerate((first_reason, Reason.OK), 1)
    )
    front = create_side("front", InspectionResult(first_reason, items=items), 0)
    back = create_side("back", InspectionResult(Reason.OK), offset_mm)
    verdict = merge_sides(front.side.incoming.sheet, [front, back], JOB_ITEM)
    assert verdict.items[1].reason is expected
    assert verdict.passed == (first_reason is expected is Reason.OK)
