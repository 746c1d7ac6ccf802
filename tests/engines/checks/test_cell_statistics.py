"""The cell statistics of the colour and content checks, against direct computations and on the fake GPU."""

import cv2
import numpy as np
import pytest

from calibration.colour_space import convert_to_light
from engines.checks.bilevel_tints import find_solid_marks
from engines.checks.cell_pooling import average_light, find_cell_maxima
from engines.checks.colour_cells import compute_colour_cells
from engines.checks.colour_regions import average_spans
from engines.checks.content import find_bilevel_cells
from engines.checks.content_cells import Sampling, compare_cells, compare_with_shifts
from engines.checks.coverage import find_uncovered_print, mask_strokes
from engines.checks.tone import sample_tones
from engines.imaging.order_statistics import compute_quantile, find_runs
from engines.runtime.kernel import kernel
from tests.engines.runtime.conftest import open_gpu, trt  # noqa: F401
from tests.support.kernel_checks import assert_kernel_parity

# Neither side is a multiple of a cell. Each level is a multiple of 12, so that no mean of 12 is rounded.
BLOCKS = np.random.default_rng(0).integers(0, 22, (11, 9, 3), np.uint8) * 12
PAGE = cv2.resize(BLOCKS, (83, 101), interpolation=cv2.INTER_NEAREST)
SCAN = np.roll(PAGE, 1, 0)
VALID_MASK = np.pad(np.full((90, 70), 255, np.uint8), ((6, 5), (4, 9)))


@kernel
def compare_all_cells(reference, scan, valid_mask, sampling):
    planes, *statistics = compare_cells(reference, scan, valid_mask, sampling)
    return statistics, [compare_with_shifts(planes, sampling, weight) for weight in ("spread", "thinned")]


@pytest.mark.parametrize("cell_px", [6, 9])
def test_cells_hold_the_mean_light_and_the_maximum(cell_px):
    rows, columns = 101 // cell_px, 83 // cell_px
    blocks = PAGE[: rows * cell_px, : columns * cell_px].reshape(rows, cell_px, columns, cell_px, 3)
    expected = convert_to_light(blocks.ravel()).reshape(blocks.shape).mean((1, 3))
    np.testing.assert_allclose(average_light(PAGE, cell_px), expected, atol=1e-5)
    np.testing.assert_array_equal(find_cell_maxima(PAGE, cell_px, cell_px), blocks.max((1, 3)))


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (compute_colour_cells, (PAGE, SCAN, VALID_MASK, 6)),
        (compute_colour_cells, (PAGE[..., :1].copy(), SCAN[..., :1].copy(), VALID_MASK, 9)),
        (compare_all_cells, (PAGE, SCAN, VALID_MASK, Sampling.from_resolution(3.9))),
        (compare_all_cells, (PAGE, SCAN, VALID_MASK, Sampling.from_resolution(5.9))),
        (sample_tones, (PAGE, SCAN, VALID_MASK)),
        (find_bilevel_cells, (PAGE, 6)),
        (find_solid_marks, (PAGE, SCAN[..., :1].copy(), VALID_MASK > 0, 3)),
        (mask_strokes, (PAGE, 5.9)),
        (find_uncovered_print, (PAGE, VALID_MASK, 2)),
    ],
)
def test_the_gpu_gives_the_same_statistics(open_gpu, function, arguments):  # noqa: F811
    assert_kernel_parity(open_gpu(), function, *arguments)


@pytest.mark.parametrize("fraction", [0, 0.5, 0.9, 1])
def test_quantiles_are_those_of_numpy(fraction):
    values = np.random.default_rng(0).normal(size=(3, 20))
    np.testing.assert_allclose(compute_quantile(values, fraction), np.quantile(values, fraction, 1))


def test_runs_are_averaged_whether_or_not_they_are_adjacent():
    starts, counts = find_runs(np.array([3, 3, 5, 7, 7, 7]))
    values = np.arange(6.0)[None]
    assert average_spans(values, starts, counts).ravel().tolist() == [0.5, 2, 4]
    assert average_spans(values, starts[::2], counts[::2]).ravel().tolist() == [0.5, 4]
    assert [len(array) for array in find_runs(np.empty(0))] == [0, 0]
