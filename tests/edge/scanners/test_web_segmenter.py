import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from edge.scanners.base import NO_BUFFER, BufferPool
from edge.scanners.line_blocks import LineBlock
from edge.scanners.web_segmenter import WebSegmenter

BAND_LINES = 100


def create_numbered_lines(start, count):
    return np.arange(start, start + count, dtype=np.uint16).reshape(-1, 1, 1)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.tuples(st.integers(1, 260), st.integers(0, 4).map(bool)), max_size=12))
def test_line_positions_are_independent_of_block_sizes_and_losses(blocks):
    buffers = BufferPool(4)
    bands = []
    received_mask = []
    segmenter = WebSegmenter(BAND_LINES, 600, buffers)
    for count, is_received in blocks:
        start = len(received_mask)
        for band in segmenter.add_block(
            LineBlock(
                start, start + count, count, create_numbered_lines(start, count) if is_received else None
            )
        ):
            bands.append((round(band.started_s), band.scan and band.scan.pixels.ravel().tolist()))
            if band.scan:
                buffers.release(band.scan.pixels)
        received_mask += [is_received] * count
    starts = range(0, len(received_mask) - BAND_LINES + 1, BAND_LINES)
    assert bands == [
        (
            start,
            list(range(start, start + BAND_LINES))
            if all(received_mask[start : start + BAND_LINES])
            else None,
        )
        for start in starts
    ]


def test_a_partial_band_is_flushed_after_the_web_stops():
    segmenter = WebSegmenter(BAND_LINES, 600, BufferPool(2))
    segmenter.add_block(LineBlock(0, 1, 170, create_numbered_lines(0, 170)))
    assert segmenter.flush_if_stopped(1.1) == []
    (last_band,) = segmenter.flush_if_stopped(3)
    assert (
        last_band.scan.pixels.ravel().tolist() == list(range(100, 170))
        and segmenter.flush_if_stopped(4) == []
    )


def test_a_band_without_a_buffer_is_a_fault():
    bands = WebSegmenter(BAND_LINES, 600, BufferPool(1)).add_block(
        LineBlock(0, 1, 200, create_numbered_lines(0, 200))
    )
    assert [band.fault for band in bands] == ["", NO_BUFFER]
