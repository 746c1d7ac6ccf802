"""The anti-aliasing of PDF pages at low resolutions."""

import numpy as np
import pytest

from edge.formats.images import read_page
from edge.formats.pdf_rendering import compute_render_size
from tests.support.pdf_writer import write_pdf


@pytest.mark.parametrize("dpi", [72, 100, 150, 200, 300])
def test_bar_widths_are_within_one_pixel_at_250_dpi(tmp_path, dpi):
    widths_pt = np.random.default_rng(0).uniform(0.7, 3, 24)
    bars = " ".join(f"{6.0 * index + 1.3:.3f} 0 {width:.3f} 72 re f" for index, width in enumerate(widths_pt))
    page = read_page(write_pdf(tmp_path / "bars.pdf", [bars]), 0, dpi)
    assert page.pixels.shape[:2] == (dpi, 2 * dpi)
    coverage = 1 - page.pixels[dpi // 2, :, 0] / 255
    bar_indices = ((np.arange(2 * dpi) + 0.5) * 72 / dpi // 6).astype(int)
    measured_pt = np.bincount(bar_indices, coverage) * 72 / dpi
    assert np.abs(measured_pt - widths_pt).max() < 72 / 250


def test_supersampling_is_limited_by_the_pixel_count():
    assert compute_render_size((800, 1100), 100) == (2400, 3300)
    assert compute_render_size((4000, 5500), 100) == (8000, 11_000)
    assert compute_render_size((12_000, 12_000), 100) == (12_000, 12_000)
