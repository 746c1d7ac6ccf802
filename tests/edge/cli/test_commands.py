"""The command line, as a user runs it."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from calibration import store
from edge.formats.images import read_page, write_image
from engines.runtime.manifest import SHIPPED_MODELS
from simulator.pages import compose_colour_chart
from tests.support.inspection_harness import SIZE_PX, box_contains_point, create_letter_page, paint_spot


def run_sheetgate(directory, command):
    process = subprocess.run(
        [sys.executable, "-m", "edge", *command.split()], cwd=directory, capture_output=True, text=True
    )
    assert "Traceback" not in process.stderr
    return process


def parse_records(process):
    return {record["sheet"]: record for record in map(json.loads, process.stdout.splitlines())}


@pytest.fixture(scope="module")
def dataset_directory(inspection_harness, tmp_path_factory):
    """A labelled dataset of one good and one faulty sheet, with a calibration from `sheetgate calibrate`."""
    directory = tmp_path_factory.mktemp("dataset")
    chart = compose_colour_chart(np.random.default_rng(0), (SIZE_PX[0], 900))
    images = {
        "dark": inspection_harness.line.scan_dark(SIZE_PX),
        "white": inspection_harness.line.scan_white(SIZE_PX),
        "chart-artwork": chart.artwork,
        "chart-scan": inspection_harness.simulate_scan(chart),
        "references/good": create_letter_page().artwork,
        "references/spot": create_letter_page().artwork,
        "scans/good": inspection_harness.simulate_scan(create_letter_page()),
        "scans/spot": inspection_harness.simulate_scan(paint_spot(create_letter_page())),
    }
    for name, pixels in images.items():
        (directory / name).parent.mkdir(exist_ok=True)
        write_image(directory / f"{name}.png", pixels, 100)
    sheets = {"good": {}, "spot": {"defects": [{"kind": "drip", "box": [194, 379, 207, 392]}]}}
    (directory / "truth.json").write_text(json.dumps({"dpi": 100, "sheets": sheets}))
    for command in (
        "flat-field --dark dark.png --white white.png --output line.cal",
        "colour --artwork chart-artwork.png --scan chart-scan.png --calibration line.cal",
    ):
        assert run_sheetgate(directory, f"calibrate {command}").returncode == 0
    return directory


@pytest.fixture
def dataset_copy(dataset_directory, tmp_path):
    return shutil.copytree(dataset_directory, tmp_path / "dataset")


def test_a_good_pair_exits_0_and_a_faulty_one_1(dataset_directory):
    good, spot = (
        run_sheetgate(
            dataset_directory, f"inspect references/{name}.png scans/{name}.png --calibration line.cal"
        )
        for name in ("good", "spot")
    )
    assert (good.returncode, spot.returncode) == (0, 1)
    assert good.stdout.startswith("good: pass")
    assert spot.stdout.startswith("spot: REJECT (defect)") and " mm " in spot.stdout


def test_an_invalid_file_rejects_only_its_own_sheet(dataset_copy, inspection_harness):
    scan = (dataset_copy / "scans/good.png").read_bytes()
    invalid_files = {
        "empty": b"",
        "text": b"not an image",
        "truncated": scan[: len(scan) // 2],
        "unpaired": scan,
        "twice": scan,
    }
    for name, contents in invalid_files.items():
        (dataset_copy / f"scans/{name}.png").write_bytes(contents)
    write_image(
        dataset_copy / "scans/narrow.png", inspection_harness.simulate_scan(create_letter_page())[:, 50:], 100
    )
    for name in ("empty.png", "text.png", "truncated.png", "narrow.png", "twice.png", "twice.tif"):
        shutil.copy(dataset_copy / "references/good.png", dataset_copy / "references" / name)
    process = run_sheetgate(
        dataset_copy, "inspect references scans --calibration line.cal --json --annotate annotated"
    )
    records = parse_records(process)
    assert process.returncode == 1
    assert {name: record["reason"] for name, record in records.items()} == {
        "good": "ok", "spot": "defect", "unpaired": "no_page", "twice": "no_page",
        **dict.fromkeys(["empty", "text", "truncated", "narrow"], "unreadable"),
    }  # fmt: skip
    assert all(
        f"{name}.png" in records[name]["detail"] and f"{name}.png" in process.stderr
        for name in [*invalid_files, "narrow"]
    )
    assert records["good"]["defects"] == [] and records["good"]["score"] < records["spot"]["score"]
    assert box_contains_point(records["spot"]["defects"][0]["box"], (200, 385))
    has_red_box = [
        (read_page(dataset_copy / f"annotated/{name}.png").pixels[380:] == (220, 20, 20)).all(2).any()
        for name in ("good", "spot")
    ]
    assert has_red_box == [False, True]


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ("references/good.png nothing.png", "nothing.png"),
        ("references/good.png truth.json", "truth.json"),
        ("references scans --calibration dark.png", "dark.png"),
        ("references scans --annotate scans", "overwrite"),
        ("references scans --runtime tensorrt", "TensorRT"),
        ("references scans --models scans", "manifest.json"),
    ],
)
def test_invalid_arguments_exit_with_status_2(dataset_directory, arguments, expected_text):
    process = run_sheetgate(dataset_directory, f"inspect {arguments}")
    assert (process.returncode, process.stdout) == (2, "")
    assert expected_text in process.stderr


def test_a_model_file_with_a_wrong_digest_is_an_error(dataset_copy):
    shutil.copytree(SHIPPED_MODELS, dataset_copy / "models")
    shutil.copy(dataset_copy / "models/detector.int8.onnx", dataset_copy / "models/detector.onnx")
    process = run_sheetgate(dataset_copy, "inspect references scans --models models")
    assert process.returncode == 2 and "detector.onnx" in process.stderr


def test_without_a_resolution_sizes_are_in_pixels(dataset_copy, inspection_harness):
    write_image(dataset_copy / "page.png", create_letter_page().artwork)
    write_image(dataset_copy / "scan.png", inspection_harness.simulate_scan(paint_spot(create_letter_page())))
    (defect,) = parse_records(run_sheetgate(dataset_copy, "inspect page.png scan.png --json"))["scan"][
        "defects"
    ]
    assert box_contains_point(defect["box"], (200, 385)) and defect["size_mm"] is None


def test_recalibration_keeps_the_colour_table_and_an_invalid_target_changes_nothing(dataset_copy):
    original_identity = store.read_calibration_file(dataset_copy / "line.cal").identity
    assert (
        run_sheetgate(
            dataset_copy, "calibrate flat-field --dark white.png --white dark.png --output line.cal"
        ).returncode
        == 2
    )
    assert (
        run_sheetgate(
            dataset_copy, "calibrate flat-field --dark dark.png --white white.png --output line.cal"
        ).returncode
        == 0
    )
    assert store.read_calibration_file(dataset_copy / "line.cal").identity == original_identity


def test_tune_sets_only_the_threshold_and_needs_enough_good_sheets(dataset_copy, inspection_harness):
    (dataset_copy / "run").mkdir()
    for seed in range(5):
        write_image(
            dataset_copy / f"run/{seed}.png",
            inspection_harness.simulate_scan(create_letter_page(), seed),
            100,
        )
    settings_file = dataset_copy / "job.yaml"
    tune_command = "tune references/good.png run --calibration line.cal --sensitivity job.yaml"
    settings_file.write_text("# Invoices\nthreshold: 0.99  # old\nplacement_mm: 3\n")
    assert "give at least 2,995" in run_sheetgate(dataset_copy, tune_command).stderr
    assert run_sheetgate(dataset_copy, f"{tune_command} --false-rejects-percent 50").returncode == 0
    comment, threshold, placement = settings_file.read_text().splitlines()
    assert (comment, placement) == ("# Invoices", "placement_mm: 3") and float(threshold.split()[1]) < 0.95
    assert (
        run_sheetgate(
            dataset_copy, "inspect references/good.png run --calibration line.cal --sensitivity job.yaml"
        ).returncode
        == 0
    )
    shutil.copy(dataset_copy / "scans/spot.png", dataset_copy / "run")
    assert (
        "spot: passing these"
        in run_sheetgate(dataset_copy, f"{tune_command} --false-rejects-percent 50").stderr
    )


def test_evaluate_scores_a_labelled_dataset(dataset_copy):
    summary = json.loads(run_sheetgate(dataset_copy, "evaluate . --json --plot misses.svg").stdout)
    assert [summary[key]["count"] for key in ("defects_missed", "good_sheets_rejected")] == [0, 0]
    assert summary["missed_by_kind"]["drip"]["of"] == summary["average_precision"] == 1
    assert b"<svg" in (dataset_copy / "misses.svg").read_bytes()


def test_evaluate_scores_simulated_sheets(tmp_path):
    process = run_sheetgate(
        tmp_path, "evaluate --good 2 --faulty 2 --lines 1 --size-mm 90 110 --both-precisions --registration"
    )
    assert process.returncode == 0
    assert all(
        title in process.stdout for title in ("Defects missed", "Float and INT8 agree", "Registration, DIS")
    )
