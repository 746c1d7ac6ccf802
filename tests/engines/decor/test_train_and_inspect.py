import platform

import cv2
import numpy as np
import onnx
import pytest

from calibration.errors import InputError
from edge.formats.images import read_scan, write_image
from engines.decor import model_file
from engines.decor.inspector import DecorInspector
from engines.decor.network import INPUT_SHAPES
from engines.evaluation.metrics import DetectionMetrics
from engines.imaging.raster import Raster
from engines.results import Reason
from engines.runtime import open_runtime
from engines.runtime.engine_builder import build_engine
from simulator.web import KINDS
from tests.engines.decor.conftest import run_cli, run_inspect
from tests.support.decor_harness import DPI, DecorHarness, make_trial


def create_inspector(granite, precision="float", use_artwork=True) -> DecorInspector:
    decor = model_file.load_decor(granite.model_path)
    if not use_artwork:
        metadata = decor.metadata.model_copy(update={"all_in_artwork": False})
        decor = model_file.DecorModel(metadata, decor.networks, decor.descriptors, artwork=None)
    return DecorInspector(open_runtime("onnxruntime", precision), decor, granite.harness.calibration)


@pytest.fixture(autouse=True)
def reset_rng(granite):
    """Make each test's scans independent of the test order."""
    granite.harness.rng = np.random.default_rng(1)


def test_teach_warns_of_outlier_scan_and_insufficient_data(granite):
    assert "outlier.tif looks like another decor" in granite.teach_output
    assert "Too little good material: this decor was taught from 5 good scan(s)" in granite.teach_output


def test_every_defect_kind_is_detected_on_high_contrast_decor_and_good_scans_pass(granite):
    inspector = create_inspector(granite)
    windows = [granite.harness.scan_window(*kinds) for kinds in [[kind] for kind in KINDS] + [[]] * 8]
    metrics = DetectionMetrics(
        [
            make_trial(window, inspector.inspect_scan(Raster(window.scan, DPI)).inspection)
            for window in windows
        ]
    )
    assert len(metrics.labels) == len(KINDS) and not metrics.get_missed_mask(0.5).any()
    assert not metrics.false_positive_scores and not metrics.find_false_rejects(0.5)


@pytest.fixture(scope="module", params=["float", "int8"])
def texture_reasons(request, granite):
    """Without the artwork: the reasons for ten windows with a void, a good window and another decor."""
    inspector = create_inspector(granite, request.param, use_artwork=False)
    harness = granite.harness
    rng = np.random.default_rng(0)
    windows = [harness.web.scan_random_region(rng, harness.window_px, ["void"]) for _ in range(10)]
    windows += [harness.scan_window(), granite.other_decor.scan_window()]
    return [inspector.inspect_scan(Raster(window.scan, DPI)).inspection.reason for window in windows]


def test_texture_network_detects_most_voids_and_rejects_other_decor(texture_reasons):
    assert texture_reasons[:10].count(Reason.DEFECT) >= 5
    assert texture_reasons[10:] == [Reason.OK, Reason.WRONG_PAGE]


@pytest.mark.xfail(
    reason="Granite's light crystals mask about a third of voids.", raises=AssertionError, strict=True
)
def test_texture_network_detects_every_void(texture_reasons):
    assert texture_reasons[:10] == [Reason.DEFECT] * 10


def test_int8_heat_matches_float_on_good_scans(granite):
    scans = [Raster(granite.harness.scan_window().scan, DPI) for _ in range(4)]
    float_heat, int8_heat = (
        [inspector.inspect_scan(scan).heat for scan in scans]
        for inspector in (
            create_inspector(granite, precision, use_artwork=False) for precision in ("float", "int8")
        )
    )
    # Every cell is compared, since an error below a scan's peak would be hidden by it.
    np.testing.assert_allclose(int8_heat, float_heat, atol=0.1)


def test_inspect_directory_writes_record_and_heat_map_per_scan(granite, tmp_path):
    harness = granite.harness
    # The same style with a different pattern.
    same_style = DecorHarness("granite", (768, 704), (384, 384), seed=1)
    same_style.web.scanner = harness.web.scanner
    same_style.web.press = harness.web.press
    nozzle = harness.scan_window("nozzle")
    good = harness.scan_window().scan
    scans = {
        "good": good,
        "nozzle": nozzle.scan,
        "same_style": same_style.scan_window().scan,
        "narrow": good[:, :300],
    }
    scans |= {"16-bit": good.astype(np.uint16) * 257, "tinted": (good * [1, 1, 0.75]).astype(np.uint8)}
    (tmp_path / "scans").mkdir()
    for name, pixels in scans.items():
        write_image(tmp_path / "scans" / f"{name}.tif", pixels, DPI)
    write_image(tmp_path / "scans" / "300-dpi.tif", good, 300)
    records = run_inspect(
        granite.model_path, tmp_path / "scans", *granite.calibration_options, "--annotate", tmp_path / "maps"
    )
    assert {name: record["reason"] for name, record in records.items()} == {
        "good": "ok", "16-bit": "ok", "nozzle": "defect", "same_style": "wrong_page", "tinted": "colour",
        "narrow": "unreadable", "300-dpi": "unreadable",
    }  # fmt: skip
    (defect,) = records["nozzle"]["defects"]
    ((_, (left, top, right, bottom)),) = nozzle.defects
    assert defect["kind"] == "nozzle"
    assert left <= defect["column"] < right
    heat = read_scan(tmp_path / "maps" / "nozzle.png").pixels[-384:, 4:388, 0]
    assert heat[top + 40 : bottom - 40, defect["column"]].mean() > 2 * np.median(heat)


@pytest.mark.parametrize("corner", [(0, 0), (381, 0), (190, 638), (200, 511), (381, 997)])
def test_three_pixel_defect_is_detected_at_edges_and_tile_boundaries(granite, corner):
    x, y = corner
    harness = granite.harness
    scan = harness.web.scan_lines(harness.rng, 0, (384, 1000)).scan
    scan[y : y + 3, x : x + 3] = 20
    (defect,) = create_inspector(granite).inspect_scan(Raster(scan, DPI)).inspection.defects
    assert np.abs(np.subtract(defect.box, (x, y, x + 3, y + 3))).max() <= 2


@pytest.mark.parametrize("height", [384, 370])
def test_outermost_lines_count_in_full(granite, height):
    inspector = create_inspector(granite)
    scan = granite.harness.scan_window().scan[:height]
    assert inspector.inspect_scan(Raster(scan, DPI)).inspection.passed
    for lines in (np.s_[:, 0], np.s_[:, 192], np.s_[:, -1]), (np.s_[0], np.s_[185], np.s_[-1]):
        peaks = []
        for line in lines:
            faulty = scan.copy()
            faulty[line] = faulty[line] * np.array([1, 1, 0.7])
            peaks.append(inspector.inspect_scan(Raster(faulty, DPI)).heat.max())
        first, interior, last = peaks
        assert min(first, last) > max(1, 0.8 * interior)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="tensorrt-rtx is installed on x86-64 only")
def test_tensorrt_builds_the_int8_graphs(granite, tmp_path):
    import tensorrt_rtx

    for name, network in model_file.load_decor(granite.model_path).networks.items():
        (file := tmp_path / f"{name}.onnx").write_bytes(network["int8"])
        assert len(build_engine(tensorrt_rtx, file, INPUT_SHAPES)) > 1000
    assert "QuantizeLinear" in {node.op_type for node in onnx.load(tmp_path / "texture.onnx").graph.node}


def test_load_rejects_corrupt_newer_or_pickled_file(granite, tmp_path):
    original = granite.model_path.read_bytes()
    file = tmp_path / "other.decor"
    for corrupt in (b"", original[:-100], original[:5000] + bytes([original[5000] ^ 1]) + original[5001:]):
        file.write_bytes(corrupt)
        with pytest.raises(InputError, match=r"other\.decor is not a decor, or is damaged"):
            model_file.load_decor(file)
    for version, message in (
        (model_file.FORMAT_VERSION + 1, "from a later sheetgate"),
        (np.array([{}]), "not a decor"),
    ):
        with file.open("wb") as stream:
            np.savez(stream, decor_format=version)
        with pytest.raises(InputError, match=message):
            model_file.load_decor(file)


def test_invalid_arguments_raise_input_error_and_write_no_model(granite, tmp_path):
    cv2.imwrite(str(tmp_path / "tiny.png"), np.zeros((40, 400), np.uint8))
    cv2.imwrite(str(tmp_path / "small.png"), np.zeros((100, 100), np.uint8))
    (tmp_path / "size.yaml").write_text("smallest_defect_mm2: 1")
    output = ["--output", tmp_path / "a.decor"]
    scan = tmp_path / "small.png"
    for arguments, message in (
        (["teach", *output], "nothing to teach from"),
        (["teach", "--good", scan, "--output", tmp_path / "a.png"], r"ends in \.decor"),
        (["teach", "--good", tmp_path / "tiny.png", *output], r"tiny\.png: it is under 64 pixels"),
        (["teach", "--good", scan, *output], r"small\.png: the scan is too small"),
        (["teach", "--good", scan, "--false-rejects", "nan", *output], "Give a fraction"),
        (["teach", "--good", scan, "--weights", tmp_path, *output], r"model\.safetensors"),
        (["inspect", granite.model_path, scan], "taught with a calibration"),
        (
            [
                "inspect",
                granite.model_path,
                scan,
                *granite.calibration_options,
                "--sensitivity",
                tmp_path / "size.yaml",
            ],
            "only `thr",
        ),
    ):
        with pytest.raises(InputError, match=message):
            run_cli(*arguments)
    assert not (tmp_path / "a.decor").exists()
