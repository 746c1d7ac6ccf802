"""Synthetic line streams with sheets at known positions. One pixel is half a millimetre."""

import numpy as np

DPI = 50.8
WIDTH = 256
PAPER_COLUMNS = slice(24, 232)
MIN_MARGIN_LINES = 20
MAX_MARGIN_LINES = 30


def generate_belt_lines(count, rng, channels=1, lateral_drift_px=0):
    columns = np.arange(WIDTH) + np.linspace(0, lateral_drift_px, count)[:, None]
    levels = 60 + 14 * np.tanh(3 * np.sin(columns * 2 * np.pi / 11))
    return (levels[..., None] + rng.normal(0, 1.5, (count, WIDTH, channels))).astype(np.uint8)


def generate_stream(lengths, rng, gap=80, channels=1, grey_level=None, lateral_drift_px=0):
    """Return the uint8 lines and each sheet's (start, stop). Sheets are noise, or one `grey_level`."""
    lines = generate_belt_lines(sum(lengths) + gap * (len(lengths) + 1), rng, channels, lateral_drift_px)
    spans = []
    start = gap
    for length in lengths:
        paper = lines[start : start + length, PAPER_COLUMNS]
        paper[:] = rng.integers(120, 240, paper.shape) if grey_level is None else grey_level
        spans.append((start, start + length))
        start += length + gap
    return lines, spans


def assert_contains_sheet(capture, lines, span):
    """The scan is a contiguous slice of `lines`, with the sheet and at least 10 mm of belt at each end."""
    assert capture.fault == ""
    scan = capture.scan.pixels
    (start,) = np.flatnonzero((lines == scan[0]).all((1, 2)))
    np.testing.assert_array_equal(scan, lines[start : start + len(scan)])
    assert MIN_MARGIN_LINES <= span[0] - start <= MAX_MARGIN_LINES
    assert MIN_MARGIN_LINES <= start + len(scan) - span[1] <= MAX_MARGIN_LINES
