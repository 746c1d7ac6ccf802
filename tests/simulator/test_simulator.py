"""The simulated press and scanner."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from PIL import Image

from engines.evaluation.assets import AssetSet
from simulator.defects import KINDS
from simulator.line import Line
from simulator.pages import compose_page
from tests.support.inspection_harness import create_letter_page, create_uniform_page


def simulate_seeded_sheet(seed):
    rng = np.random.default_rng(seed)
    return Line.draw(seed).run(compose_page(rng, (200, 240)), rng, ["streak", "void"])


def test_the_seed_determines_the_sheet():
    assert np.array_equal(simulate_seeded_sheet(1).scan, simulate_seeded_sheet(1).scan)
    assert np.abs(simulate_seeded_sheet(1).scan.astype(int) - simulate_seeded_sheet(2).scan).mean() > 5


@pytest.mark.parametrize("cropped", [False, True])
def test_the_true_flow_inverts_the_transport(cropped):
    passage = Line.draw(4, cropped=cropped).run(create_letter_page(), np.random.default_rng(0)).passage
    round_trip = cv2.remap(passage.page_positions(), passage.scan_positions(), None, cv2.INTER_LINEAR)
    rows, columns = np.mgrid[30:410, 30:330]
    assert np.abs(round_trip[rows, columns] - np.dstack([columns, rows])).max() < 0.1


@pytest.mark.parametrize("kind", KINDS)
def test_each_defect_changes_the_scan_within_its_mask(kind):
    line = Line.draw(3)
    page = create_letter_page()
    line = replace(
        line, press=replace(line.press, drift=0), scanner=replace(line.scanner, dust_probability=0)
    )
    faulty, good = (line.run(page, np.random.default_rng(1), kinds) for kinds in ([kind], []))
    (defect,) = faulty.defects
    rectified = [
        cv2.remap(sheet.scan, sheet.passage.scan_positions(), None, cv2.INTER_CUBIC).astype(np.float32)
        for sheet in (faulty, good)
    ]
    difference = np.abs(
        cv2.blur(rectified[0] / rectified[0].mean() - rectified[1] / rectified[1].mean(), (3, 3))
    ).max(2)
    left, top, right, bottom = defect.box
    assert difference[top:bottom, left:right][defect.mask].mean() > 2 * difference[10:-10, 10:-10].mean()


def test_a_blank_page_can_have_no_wrong_text():
    blank = create_uniform_page(255)
    assert Line.draw(0).run(blank, np.random.default_rng(0), ["wrong_text", "void"]).defects == []


def test_grey_and_bilevel_scanners_give_one_channel():
    grey, two_tone = (
        Line.draw(0, mode=mode, cropped=True).run(create_letter_page(), np.random.default_rng(0)).scan
        for mode in ("grey", "two_tone")
    )
    assert grey.shape[2] == two_tone.shape[2] == 1
    assert np.mean((two_tone < 30) | (two_tone > 225)) > 0.9


def test_evaluation_shares_no_photograph_or_font_file_with_training(tmp_path):
    for index in range(30):
        Image.new("RGB", (40, 30), (8 * index, 0, 255)).save(tmp_path / f"{index}.jpg")
    training_assets, evaluation_assets = (
        AssetSet.load_split(tmp_path, held_out) for held_out in (False, True)
    )
    assert training_assets.photos and evaluation_assets.photos
    assert (
        len({*training_assets.photos, *evaluation_assets.photos})
        == len(training_assets.photos) + len(evaluation_assets.photos)
        == 30
    )
    assert set(training_assets.fonts) & set(evaluation_assets.fonts) <= {""}
