"""`sheetgate golden`, and jobs that use its reference."""

import json
import re
import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest
import zxingcpp
from typer.testing import CliRunner

from calibration.errors import InputError
from calibration.store import write_calibration_file
from edge.cli.app import app
from edge.config import load_config
from edge.evidence.encoding import SideImages, save_evidence
from edge.evidence.store import EvidenceStore
from edge.formats.golden_tag import parse_golden_tag
from edge.formats.images import read_page, read_scan, write_image
from edge.inspection.golden import write_golden
from edge.jobs.recipe import Recipe
from edge.journal.database import open_journal
from edge.offline.golden import refuse_scans_of_one_page
from edge.reports.golden_samples import approve_sheets
from engines.imaging.raster import Raster
from engines.preprocessing.reference import prepare_page
from engines.results import InspectionResult, Reason
from engines.settings import Sensitivity
from simulator.labels import Label, LabelPage
from simulator.line import Line
from simulator.pages import compose_page
from tests.support.inspection_harness import (
    SIZE_PX,
    box_contains_point,
    create_letter_page,
    create_uniform_page,
    paint_page,
    paint_spot,
)

SPECK_CENTRE = (280, 390)
ONE_MM_PX = 4
BLOT_CENTRE = (200, 385)


def run_command(directory, command):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(directory)
        return CliRunner().invoke(app, command.split(), catch_exceptions=False)


@pytest.fixture(scope="module")
def directory(inspection_harness, tmp_path_factory):
    directory = tmp_path_factory.mktemp("golden")
    page = create_letter_page()
    pages = {
        "speck": paint_spot(page, SPECK_CENTRE, 3),
        **dict.fromkeys(("dusty", "turned", "plain", "good"), page),
        "blot": paint_spot(page, BLOT_CENTRE, 4),
        "amount2": create_letter_page("2457.19"),
        "amount3": create_letter_page("9916.84"),
        "orange": paint_page(
            page, lambda artwork: np.copyto(artwork[30:100, 30:100], np.uint8([240, 130, 30]))
        ),
        "other": compose_page(np.random.default_rng(1), SIZE_PX),
    }
    for seed, (name, printed) in enumerate(pages.items()):
        if name == "turned":
            printed = paint_page(printed, lambda artwork: np.copyto(artwork, artwork[::-1, ::-1].copy()))
        scan = inspection_harness.simulate_scan(printed, seed, dusty=name == "dusty")
        write_image(directory / f"{name}.png", scan, 100)
    write_calibration_file(inspection_harness.calibration, directory / "line.cal")
    command = "golden speck.png dusty.png turned.png plain.png --calibration line.cal --output golden.png"
    result = run_command(directory, command)
    assert "Scans: 4, on a belt" in result.stdout
    # The print lies up to 0.5 mm off its position on the paper.
    assert re.search(
        r"speck.png: its mark at 7[12] mm from the left and (99|100) mm from the top", result.stderr
    )
    return directory


def test_the_reference_is_the_paper_without_the_speck(directory):
    pixels = read_page(directory / "golden.png").pixels
    assert pixels.shape[1::-1] == pytest.approx(SIZE_PX, abs=ONE_MM_PX)
    assert pixels[360:430, 240:350].min() > 0.9 * np.median(pixels[360:430, 240:350])


def test_a_job_passes_good_sheets_and_the_console_approves_them(directory, harness):
    job = {"references": str(directory / "golden.png"), "copies": "endless"}
    scanner = {"type": "folder", "path": "incoming", "settle_ms": 20, "framing": "belt"}
    harness.configure(
        gate=None, watch_only=True, scanner=scanner, job=job, calibration=str(directory / "line.cal")
    )
    harness.start(real=True)
    names = ["good", "plain", "dusty", "blot"]
    for number, name in enumerate(names, 1):
        shutil.copy(directory / f"{name}.png", harness.directory / "incoming" / f"{number}.png")
        records = harness.wait_for_records(number)
    harness.stop()
    assert [record["reason"] for record in records] == ["ok", "ok", "ok", "defect"]
    assert box_contains_point(records[3]["defects"][0]["box"], BLOT_CENTRE)

    evidence = EvidenceStore(harness.state_dir, 100, 1, has_console=True)
    for number, name in enumerate(names[:3], 1):
        scan = read_scan(directory / f"{name}.png")
        save_evidence(
            evidence, number, [SideImages(scan, scan, None, InspectionResult(Reason.OK))], has_console=True
        )
    config, output = load_config(harness.config_path), harness.directory / "approved.png"
    with open_journal(harness.state_dir) as database:
        for numbers, message in (
            ([1, 2, 2], "at least 3"),
            ([1, 2, 4], "no longer kept"),
            ([1, 2, 9], "sheet 9"),
        ):
            with pytest.raises(InputError, match=message):
                approve_sheets(database, config, numbers, output)
        assert approve_sheets(database, config, [1, 2, 3], output).notices == ()
    assert read_page(output).golden_levels == "corrected"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("good.png plain.png other.png", "other.png: it disagrees with good.png"),
        ("good.png plain.png orange.png", "orange.png: it disagrees with the other scans"),
        ("good.png amount2.png amount3.png", "no majority at .* from the left"),
        ("good.png plain.png absent.png", "absent.png: no such file"),
    ],
)
def test_scans_that_disagree_are_refused(directory, arguments, message):
    with pytest.raises(InputError, match=message):
        run_command(directory, f"golden {arguments} --calibration line.cal --output refused.png")
    assert not (directory / "refused.png").exists()


def test_invalid_gs1_data_on_every_scan_is_no_disagreement(tmp_path):
    symbol = zxingcpp.create_barcode("5901234123457", zxingcpp.BarcodeFormat.EAN13)
    modules = np.array(zxingcpp.write_barcode_to_image(symbol, scale=1, add_quiet_zones=False))[0]
    # Repeating the check digit in the preceding position invalidates it.
    modules[78:85] = modules[85:92]
    artwork = LabelPage(columns=1, rows=1).compose_labels([Label(None)]).rasterise(300).artwork
    artwork[220:340, 150:530] = modules.repeat(4)[:, None]
    page = Raster(artwork, 300)
    assert [code.is_decodable for code in prepare_page(page, None, Sensitivity()).features.barcodes] == [
        False
    ]
    scans = [(name, page) for name in "abc"]
    assert write_golden(scans, None, Recipe(), "cropped", tmp_path / "golden.png").notices == ()


def test_a_copy_and_an_overwritten_scan_are_refused(directory):
    shutil.copy(directory / "speck.png", directory / "copy.png")
    with pytest.raises(InputError, match=r"a copy of speck\.png"):
        run_command(directory, "golden speck.png copy.png good.png --output refused.png")
    with pytest.raises(InputError, match="one of the scans"):
        run_command(directory, "golden copy.png good.png --output copy.png")


def test_scans_may_differ_in_a_recipes_fields(directory):
    field = "{name: total, left_mm: 22, top_mm: 76, width_mm: 32, height_mm: 11}"
    (directory / "recipe.yaml").write_text(f"calibration: line.cal\nfields: [{field}]")
    result = run_command(
        directory, "golden good.png amount2.png amount3.png --recipe recipe.yaml --output f.png"
    )
    assert (result.exit_code, result.stderr) == (0, "")


def test_a_reference_needs_its_calibration_and_a_known_format(directory):
    with pytest.raises(InputError, match=r"golden\.png: .* made with a flat-field"):
        run_command(directory, "inspect golden.png good.png")
    with pytest.raises(InputError, match="unknown format"):
        parse_golden_tag(directory, "sheetgate golden reference, format 2, raw levels")


@pytest.mark.parametrize("mode", ["colour", "grey"])
def test_cropped_scans_need_no_calibration(tmp_path, mode):
    line, rng = Line.draw(2, mode=mode, cropped=True), np.random.default_rng(0)
    line = replace(line, press=replace(line.press, crease_probability=0))
    for name in ("approved", "sheets"):
        (tmp_path / name).mkdir()
    for name in ("approved/1", "approved/2", "approved/3", "sheets/good", "sheets/blot"):
        page = paint_spot(create_letter_page(), radius_px=4) if "blot" in name else create_letter_page()
        write_image(tmp_path / f"{name}.png", line.run(page, rng).scan, 100)
    assert "Scans: 3, cropped" in run_command(tmp_path, "golden approved --output golden.tif").stdout
    records = map(json.loads, run_command(tmp_path, "inspect golden.tif sheets --json").stdout.splitlines())
    assert {record["sheet"]: record["reason"] for record in records} == {"good": "ok", "blot": "defect"}


def test_teach_refuses_scans_of_one_page_only(directory, inspection_harness):
    with pytest.raises(InputError, match="sheetgate golden"):
        run_command(
            directory, "teach --good good.png --good plain.png --calibration line.cal --output x.decor"
        )
    refuse_scans_of_one_page(
        [directory / "good.png", directory / "other.png"], inspection_harness.calibration, None
    )


def test_light_print_on_a_dark_page_is_not_taken_for_a_sheet_on_a_belt(tmp_path):
    page = create_uniform_page((30, 40, 70))
    cv2.fillPoly(page.artwork, [np.array([[30, 30], [330, 50], [250, 400], [40, 410]])], (255, 255, 255))
    page.artwork[120:300, 50:250] = create_letter_page().artwork[120:300, 30:230]
    line, rng = Line.draw(2, cropped=True), np.random.default_rng(0)
    write_image(tmp_path / "scan.png", line.run(page, rng).scan, 100)
    result = run_command(tmp_path, "golden scan.png --output golden.png")
    assert "cropped" in result.stdout and "Give more scans" in result.stderr
