"""Boards on a dark belt: their ends pass only if a good scan showed one."""

import cv2
import numpy as np
import pytest

from engines.decor.board_ends import END_MARGIN_PX, Belt, fill_gaps
from engines.decor.inspector import DecorInspector
from engines.decor.model_file import load_decor, save_decor
from engines.decor.training.dataset import Tile, fill_board_ends
from engines.decor.training.pipeline import TrainingConfig, train_decor
from engines.imaging.raster import Raster
from engines.runtime import open_runtime

SIDE_PX = 192
BELT_LEVEL = 20
BELT = Belt(level=BELT_LEVEL, min_board_level=100)


def draw_boards(rng, gap=(0, 0), slope=0.0, side_belt_px=10, gap_level=BELT_LEVEL):
    """`gap` is the first and last row of the belt at the scan's middle column."""
    rows, columns = np.mgrid[:SIDE_PX, :SIDE_PX]
    skewed_rows = rows - slope * (columns - SIDE_PX / 2)
    levels = np.where(columns < side_belt_px, BELT_LEVEL, 180.0)
    levels[(gap[0] <= skewed_rows) & (skewed_rows < gap[1])] = gap_level
    levels = cv2.GaussianBlur(levels, (5, 5), 0.8)[..., None] + rng.normal(0, 2, (SIDE_PX, SIDE_PX, 3))
    return levels.clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize("seed", range(12))
def test_gap_is_filled_and_the_boards_are_unchanged(seed):
    rng = np.random.default_rng(seed)
    row = int(rng.integers(50, 100))
    gap = [(-50, row), (row, 300), (row, row + 55)][seed % 3]
    slope = rng.uniform(-0.08, 0.08)
    scan = draw_boards(rng, gap, slope)
    filled, gap_cells = fill_gaps(scan, BELT)
    assert filled[:, 14:].min() > 160
    rows, columns = np.mgrid[:SIDE_PX, :SIDE_PX]
    skewed_rows = rows - slope * (columns - SIDE_PX / 2)
    is_board = np.maximum(gap[0] - skewed_rows, skewed_rows - gap[1]) > END_MARGIN_PX + 3
    np.testing.assert_array_equal(filled[is_board], scan[is_board])
    assert gap_cells.any() and not gap_cells.repeat(4, 0).repeat(4, 1)[is_board].any()


@pytest.mark.parametrize(
    "options",
    [{}, {"gap": (-50, 300)}, {"gap": (80, 100)}, {"gap": (100, 300), "gap_level": 0}],
    ids=["no gap", "no board", "crack", "unlit lines"],
)
def test_other_dark_rows_are_not_filled(options):
    assert fill_gaps(draw_boards(np.random.default_rng(0), **options), BELT) is None


def test_broken_end_is_not_filled():
    scan = draw_boards(np.random.default_rng(0), (120, 300))
    scan[108:120, 60:110] = BELT_LEVEL
    assert fill_gaps(scan, BELT) is None


@pytest.mark.parametrize(("gap", "side_belt_px"), [((0, 0), 10), ((120, 300), 0)])
def test_belt_needs_both_an_end_and_a_visible_side(gap, side_belt_px):
    rng = np.random.default_rng(0)
    images = [draw_boards(rng, each, side_belt_px=side_belt_px) for each in (gap, (0, 0), (0, 0))]
    assert fill_board_ends([Tile(str(index), image) for index, image in enumerate(images)]) == (None, [])


def test_taught_end_passes_and_defects_beside_it_are_rejected(tmp_path):
    rng = np.random.default_rng(0)
    scans = [(str(index), Raster(draw_boards(rng), None)) for index in range(5)]
    scans.append(("end", Raster(draw_boards(rng, (90, 300), 0.03), None)))
    result = train_decor(None, scans, None, TrainingConfig(use_heads=False))
    assert result.warnings == ["end shows a board's end, so gaps between boards are not rejected."]
    save_decor(result.decor, tmp_path / "boards.decor")
    inspector = DecorInspector(open_runtime("onnxruntime"), load_decor(tmp_path / "boards.decor"), None)
    scan = draw_boards(rng, (-50, 70), -0.05)
    assert inspector.inspect_scan(Raster(scan, None)).inspection.passed
    notched = scan.copy()
    notched[60:90, 90:100] = BELT_LEVEL
    result = inspector.inspect_scan(Raster(notched, None))
    assert not result.inspection.passed and result.heat[17:24, 21:26].max() > 1
    scan[100:106, 90:96] = 90
    (defect,) = inspector.inspect_scan(Raster(scan, None)).inspection.defects
    assert defect.box == pytest.approx((90, 100, 96, 106), abs=2)
    assert not inspector.inspect_scan(Raster(draw_boards(rng, (-50, 300)), None)).inspection.passed
