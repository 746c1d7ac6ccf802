"""Finding a scan's page among pages that differ only in a name."""

import numpy as np
import pytest

from edge.jobs.page_index import PageDescriptor, PageIndex, compute_page_descriptor
from edge.jobs.region_sketch import compute_region_sketch
from simulator import text
from simulator.pages import Page
from tests.support.inspection_harness import InspectionHarness, create_letter_page, paint_spot

PAGE_COUNT = 200
NAME_STYLE = text.Glyph(" ", text.BUILT_IN_FONT, 14, 30, 380, (0, 0, 0))


@pytest.fixture(scope="module")
def letters():
    rng = np.random.default_rng(0)
    template = create_letter_page().artwork
    names = [text.generate_prose(rng, 12).title() for _ in range(PAGE_COUNT // 2)]
    names += [f"Customer {4100 + number}" for number in range(PAGE_COUNT // 2)]
    return [
        Page(text.render_glyphs(template, text.typeset_line(name, NAME_STYLE, 330)), 100) for name in names
    ]


@pytest.fixture(scope="module")
def index(letters):
    index = PageIndex()
    for page_index, page in enumerate(letters):
        index.add(1, page_index, PageDescriptor(b"", frozenset(), compute_region_sketch(page.artwork)))
    return index


@pytest.mark.parametrize("line_options", [{}, {"mode": "grey", "cropped": True}])
def test_a_scan_registered_to_another_letter_finds_its_own(letters, index, line_options):
    harness = InspectionHarness(3, **line_options)
    for page_index in (17, 88, 131, 199):
        scan = harness.simulate_scan(paint_spot(letters[page_index], (300, 400)), seed=page_index)
        aligned = harness.run_inspector(letters[0], scan).aligned
        ranking = index.search_sketch(compute_region_sketch(aligned.scan))
        assert ranking[0] == (1, page_index)


def test_a_removed_job_is_not_found(letters):
    index = PageIndex()
    descriptor = PageDescriptor(b"", frozenset(), compute_region_sketch(letters[0].artwork))
    index.add(1, 0, descriptor)
    index.add(2, 5, descriptor)
    index.remove_job(1)
    assert index.search_sketch(descriptor.region_sketch) == [(2, 5)]


@pytest.mark.parametrize("quarter_turns", range(4))
def test_a_thumbnail_resembles_its_page_in_every_orientation(letters, quarter_turns):
    artwork = letters[0].artwork
    scan = compute_page_descriptor(np.ascontiguousarray(np.rot90(artwork, quarter_turns)))
    assert compute_page_descriptor(artwork).compute_similarity(scan) > 0.95
    assert compute_page_descriptor(np.roll(artwork, 150, 0)).compute_similarity(scan) < 0.6
