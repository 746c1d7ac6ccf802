"""Segmentation of a line stream into sheets. Line n crosses the scanner at n milliseconds."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge.formats.images import write_image
from edge.scanners.aravis import AravisConfig
from edge.scanners.base import LINES_LOST, NO_BUFFER, BufferPool, ScannerError
from edge.scanners.line_blocks import LineBlock
from edge.scanners.sheet_segmenter import NO_LEADING_BELT, TOO_LONG, SheetSegmenter
from simulator.line import Line
from simulator.pages import Page, compose_page
from tests.support.line_streams import (
    DPI,
    PAPER_COLUMNS,
    assert_contains_sheet,
    generate_belt_lines,
    generate_stream,
)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def segment_lines(lines, block_lines=16, lost_indices=(), buffer_count=20, **overrides):
    config = AravisConfig(
        **{"type": "aravis", "camera": "any", "dpi": DPI, "longest_sheet_mm": 150, **overrides}
    )
    segmenter = SheetSegmenter(config, BufferPool(buffer_count))
    captures = []
    for index, start in enumerate(range(0, len(lines), block_lines)):
        block = lines[start : start + block_lines].copy()
        times_s = start / 1000, (start + len(block)) / 1000
        captures += segmenter.add_block(
            LineBlock(*times_s, len(block), None if index in lost_indices else block)
        )
        block[:] = 0  # as a camera reuses its memory
    return captures


@settings(derandomize=True, deadline=None, max_examples=25)
@given(
    lengths=st.lists(st.integers(64, 296), min_size=1, max_size=5),
    gap=st.integers(34, 150),
    block_lines=st.sampled_from([1, 7, 64, 333, 5000]),
    channels=st.sampled_from([1, 3]),
    is_16_bit=st.booleans(),
    grey_level=st.sampled_from([None, 20, 60, 250]),
)
def test_segmentation_is_independent_of_block_boundaries(
    lengths, gap, block_lines, channels, is_16_bit, grey_level
):
    lines, spans = generate_stream(lengths, np.random.default_rng(gap), gap, channels, grey_level)
    lines = lines.astype(np.uint16) * 257 if is_16_bit else lines
    for capture, span in zip(segment_lines(lines, block_lines), spans, strict=True):
        assert_contains_sheet(capture, lines, span)
        assert capture.started_s == pytest.approx(span[0] / 1000, abs=0.0021)


@pytest.mark.parametrize("seed", range(4))
def test_simulated_sheets_are_segmented_completely(seed):
    rng = np.random.default_rng(seed)
    line = Line.draw(seed)
    dark = Page(np.full((300, 300, 3), (20, 25, 70), np.uint8), 100)
    sheets = [line.run(page, rng) for page in (compose_page(rng, (300, 300)), dark, dark)]
    # Each scan has its own belt margins, which are extended by mirroring.
    scans = [np.vstack([s.scan[:24], s.scan[23::-1], s.scan, s.scan[:-25:-1]]) for s in sheets]
    captures = segment_lines(np.vstack(scans), 64, dpi=100)
    for index, (capture, sheet) in enumerate(zip(captures, sheets, strict=True)):
        rows = sheet.passage.scan_positions()[..., 1] + 48 + index * len(scans[0])
        assert capture.started_s * 1000 == pytest.approx(rows.min(), abs=8)
        assert len(capture.scan.pixels) >= np.ptp(rows) + 2 * 40


def test_the_background_model_follows_lateral_and_brightness_drift(rng):
    lines, spans = generate_stream([150] * 10, rng, lateral_drift_px=12)
    lines = (lines * np.linspace(1, 0.9, len(lines))[:, None, None]).astype(np.uint8)
    for capture, span in zip(segment_lines(lines), spans, strict=True):
        assert_contains_sheet(capture, lines, span)


def test_a_seam_and_a_speck_on_the_belt_are_not_sheets(rng):
    lines = generate_belt_lines(600, rng)
    lines[100:110] = 150
    lines[300:500, 80:86] = 220
    assert segment_lines(lines) == []


def test_a_lost_block_invalidates_only_the_scan_that_contains_it(rng):
    lines, spans = generate_stream([150] * 3, rng)
    for block in range(3, len(lines) // 16 - 1):
        captures = segment_lines(lines, lost_indices=[block])
        for capture, (start, stop) in zip(captures, spans, strict=True):
            distance = max(start - 16 * (block + 1), 16 * block - stop)
            if distance < 20:
                assert (capture.scan, capture.fault) == (None, LINES_LOST)
            elif distance > 30:
                assert_contains_sheet(capture, lines, (start, stop))


def test_a_loss_longer_than_the_shortest_sheet_is_reported_as_a_sheet(rng):
    lines, spans = generate_stream([100] * 3, rng, gap=100)
    before, hidden, after = segment_lines(lines, lost_indices=range(18, 26))
    assert_contains_sheet(before, lines, spans[0])
    assert (hidden.scan, hidden.fault) == (None, LINES_LOST)
    assert_contains_sheet(after, lines, spans[2])


@pytest.mark.parametrize("grey_level", [None, 20, 150, 250])
def test_a_stream_that_starts_within_a_sheet_invalidates_only_that_sheet(rng, grey_level):
    lines, spans = generate_stream([150] * 2, rng, grey_level=grey_level)
    partial, whole = segment_lines(lines[120:])
    assert (partial.scan, partial.fault) == (None, NO_LEADING_BELT)
    assert_contains_sheet(whole, lines, spans[1])


def test_a_background_fitted_to_a_sheet_is_relearnt(rng):
    lines, spans = generate_stream([150] * 5, rng)
    lines[slice(*spans[0]), PAPER_COLUMNS] = 90
    captures = segment_lines(lines[120:])
    assert captures[0].fault == TOO_LONG
    for capture, span in zip(captures[-2:], spans[-2:], strict=True):
        assert_contains_sheet(capture, lines, span)


def test_overlapping_sheets_are_one_fault(rng):
    lines, spans = generate_stream([700, 150], rng)
    overlapping, single = segment_lines(lines)
    assert (overlapping.scan, overlapping.fault) == (None, TOO_LONG)
    assert_contains_sheet(single, lines, spans[1])


def test_a_stream_without_bare_belt_raises(rng):
    with pytest.raises(ScannerError, match="No bare belt"):
        segment_lines(generate_stream([2000], rng)[0])


def test_belt_scan_provides_the_background_of_a_light_belt(rng, tmp_path):
    lines, spans = generate_stream([150], rng, grey_level=20)
    write_image(tmp_path / "belt.png", ~generate_belt_lines(30, rng))
    (capture,) = segment_lines(~lines, belt_scan=tmp_path / "belt.png")
    assert_contains_sheet(capture, ~lines, spans[0])
    with pytest.raises(ScannerError, match=r"belt\.png: its width"):
        segment_lines(lines[:, :200], belt_scan=tmp_path / "belt.png")


def test_a_sheet_with_no_buffer_is_reported_and_overwrites_no_other(rng):
    lines, spans = generate_stream([150] * 2, rng)
    held, dropped = segment_lines(lines, buffer_count=1)
    assert_contains_sheet(held, lines, spans[0])
    assert (dropped.scan, dropped.fault) == (None, NO_BUFFER)
