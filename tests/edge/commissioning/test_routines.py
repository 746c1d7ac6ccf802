"""Each routine's results from scan files against the simulator's parameters, and inspection with them."""

import json
import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest

from benchmarks.calibration import TARGETS, measure_line
from calibration import store, targets
from calibration.ciede2000 import compute_delta_e_2000
from calibration.colour_space import convert_to_light
from calibration.errors import InputError
from calibration.focus import measure_focus
from calibration.geometry import Geometry
from calibration.geometry_estimation import estimate_geometry
from calibration.linearity import DEFAULT_DENSITIES, find_steps
from calibration.versions import CalibrationHistory
from edge.formats.images import read_page, read_scan
from engines.preprocessing.flat_field import FlatFieldCorrector
from engines.preprocessing.rectification import Rectification, rectify_scan
from tests.support.calibration_harness import (
    SIZE_MM,
    create_job_page,
    create_source,
    run_sheetgate,
    save_image,
)
from tests.support.inspection_harness import box_contains_point, paint_spot


def test_sensor_metrics_match_the_simulated_parameters(tmp_path):
    source = create_source(gain_spread=0.02, dark_level=0.012, noise=0.01, flicker=0.008, vignetting=0.3)
    dark, white = (
        save_image(tmp_path / f"{name}.tif", source.acquire_scan(name, 256).raster.pixels)
        for name in ("dark", "white")
    )
    run_sheetgate("calibrate", "flat-field", "--dark", dark, "--white", white, "--output", tmp_path / "a.cal")
    history = CalibrationHistory(tmp_path / "a.cal")
    measured = {
        key: figure.value
        for key, figure in history.load_measurements(history.get_active_version())[
            "flat-field"
        ].figures.items()
    }
    gain = source.line.scanner.compute_gain_and_offset(int(measured["columns"]))[0]
    signal = 0.95 * gain.mean()
    assert measured["prnu"] == pytest.approx(2, rel=0.06) and measured["dsnu"] == pytest.approx(0.12, rel=0.1)
    assert measured["dark_offset"] == pytest.approx(1.2, rel=0.03)
    assert measured["read_noise"] == pytest.approx(0.1, rel=0.08)
    assert measured["snr"] == pytest.approx(20 * np.log10(signal / 0.01 / np.sqrt(signal + 0.01)), abs=0.5)
    assert 30 <= measured["vignetting"] < 38 and measured["dead"] == measured["hot"] == 0


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_corrected_greys_are_uniform_and_linear(flawed_line, dtype):
    flat = flawed_line.calibration.flat_field
    reflectances = np.array([0.1, 0.3, 0.6, 0.95])
    assert np.flatnonzero(flat.bad_pixels.all(1)).tolist() == [200, 330] and flat.bad_pixels.sum() == 6
    scale = np.iinfo(dtype).max // 255
    raws = [
        flawed_line.source.scan_uniform(reflectance, 96).astype(dtype) * dtype(scale)
        for reflectance in reflectances
    ]

    def compute_max_error(flat):
        greys = [convert_to_light(FlatFieldCorrector(flat).correct(raw)).mean((0, 2)) for raw in raws]
        assert all(np.ptp(grey) < 0.08 * grey.mean() for grey in greys[1:])
        return np.abs(np.mean(greys, 1) / np.mean(greys[-1]) / (reflectances / 0.95) - 1).max()

    # The lamp's intensity varies by up to 2% between scans.
    assert compute_max_error(flat) < 0.05 < 0.1 < compute_max_error(replace(flat, response=None))
    figures = flawed_line.measurements["linearity"].figures
    assert figures["after"].value < 0.4 < 1 < figures["before"].value


def test_8_bit_and_16_bit_scans_give_the_same_levels(flawed_line):
    corrector = FlatFieldCorrector(flawed_line.calibration.flat_field)
    raw = np.random.default_rng(0).integers(256, size=(300, 594, 3), dtype=np.uint8)[::-2]
    assert np.array_equal(corrector.correct(raw), corrector.correct(raw * np.uint16(257)))


def test_simulated_line_meets_the_accuracy_targets():
    figures = measure_line(0)
    assert not {name: figures[name] for name, limit in TARGETS.items() if not figures[name] < limit}


@pytest.mark.parametrize("quarter_turns", [1, 2])
def test_wedge_is_found_in_any_orientation(flawed_line, quarter_turns):
    light = np.rot90(convert_to_light(read_scan(flawed_line.wedge).pixels)[::2, ::2, 1], quarter_turns).copy()
    step_medians = [np.median(light[step]) for step in find_steps(light, len(DEFAULT_DENSITIES), 0.23)]
    assert len(step_medians) == 20 and (np.diff(step_medians[:16]) < 0).all()


def apply_geometry(geometry, levels):
    return rectify_scan(levels, Rectification.from_geometry(geometry))


def test_geometry_of_an_exact_target_is_measured_and_corrected():
    artwork = targets.build_geometry_chart(SIZE_MM).render_artwork(400)
    grid = np.mgrid[:900, :600].astype(np.float32)
    page = 230 - 0.8 * cv2.GaussianBlur(artwork[..., 3], (0, 0), 2.5)
    across = (grid[1] - 300) / 300
    distortion_shift_px = 10 * across**3
    x, y = (grid[1] - 50 + distortion_shift_px) * 400 / 101, (grid[0] - 40) * 400 / 98
    x, y = x - 0.012 * y, y + 0.012 * x
    planes = [
        cv2.remap(page, x, y - 400 / 98 * lines, cv2.INTER_LINEAR, borderValue=230)
        for lines in (-2.4, 0, 2.4)
    ]
    levels = np.dstack(planes).round().astype(np.uint8)
    measured, _ = estimate_geometry([("grid", levels, None)])
    spanned = np.abs(across[0]) < 0.7
    assert measured.dpi == pytest.approx(
        101 / (1 + np.polyfit(grid[1, 0, spanned], distortion_shift_px[0, spanned], 1)[0]), rel=1e-3
    )
    assert measured.along_dpi == pytest.approx(98, rel=1e-3)
    assert measured.channel_offsets_lines == pytest.approx([-2.4, 0, 2.4], abs=0.05)
    residual, _ = estimate_geometry([("grid", apply_geometry(measured, levels), None)])
    assert residual.along_dpi == pytest.approx(residual.dpi, rel=5e-4) and residual.dpi == pytest.approx(
        measured.dpi, rel=5e-4
    )
    assert residual.distortion_mm < 0.05 < 0.3 < measured.distortion_mm
    assert np.abs(residual.channel_offsets_lines).max() < 0.08


def test_accurate_geometry_skips_resampling_and_a_long_scan_has_no_seams():
    levels = np.random.default_rng(0).integers(256, size=(2500, 40, 1), dtype=np.uint8)
    assert apply_geometry(Geometry(100, 100.1, np.full(40, 0.2), np.zeros(1)), levels) is levels
    stretched, distorted = (
        apply_geometry(Geometry(100, 104, np.full(40, px), np.zeros(1)), levels) for px in (0, 3)
    )
    assert len(distorted) == 2404 and np.abs(distorted[:, :-3].astype(int) - stretched[:, 3:]).max() < 10


def test_flawed_scanner_passes_sheets_only_with_geometry_correction(flawed_line, tmp_path):
    page = create_job_page()
    source = flawed_line.source
    reference = save_image(tmp_path / "page.png", page.artwork)
    (scans := tmp_path / "scans").mkdir()
    save_image(scans / "good.tif", source.print_and_scan(page.artwork))
    spotted = save_image(scans / "spot.tif", source.print_and_scan(paint_spot(page, (250, 700)).artwork))
    output = run_sheetgate("inspect", reference, scans, "--calibration", flawed_line.file, "--json", status=1)
    good, spot = map(json.loads, output.splitlines())
    assert good["verdict"] == "pass" and good["measures"]["colour_delta_e"] < 4
    assert not [notice for notice in good["notices"] if notice.startswith("dust")]
    (defect,) = spot["defects"]
    left, top, right, bottom = defect["scan_box"]
    assert box_contains_point(defect["box"], (250, 700))
    assert read_scan(spotted).pixels[(top + bottom) // 2, (left + right) // 2].max() < 90
    store.write_calibration_file(replace(flawed_line.calibration, geometry=None), tmp_path / "bare.cal")
    output = run_sheetgate(
        "inspect", reference, scans / "good.tif", "--calibration", tmp_path / "bare.cal", status=1
    )
    assert "wrong_size" in output


def test_edges_widen_with_blur():
    artwork = targets.build_focus_chart(SIZE_MM).render_artwork(100)[300:340]
    light = np.broadcast_to(0.8 - 0.75 * artwork[..., 3] / np.float32(255), (3, *artwork.shape[:2]))
    for blur_px in (0.8, 1.6):
        scanner = create_source(blur_px=blur_px, dead_columns=(250,), hot_columns=(100,)).line.scanner
        widths_px = measure_focus(scanner.capture_scan(light.copy(), np.random.default_rng(0)), 2.2)
        assert widths_px == pytest.approx([2.56 * np.hypot(blur_px, 0.29)] * 3, rel=0.15)


def test_good_sheets_set_the_colour_limit(flawed_line, tmp_path):
    page = create_job_page()
    file = shutil.copy(flawed_line.file, tmp_path / "gloss.cal")
    reference = save_image(tmp_path / "page.png", page.artwork)
    (good := tmp_path / "good").mkdir()
    for number in range(5):
        save_image(good / f"{number}.tif", flawed_line.source.print_and_scan(page.artwork))
    run_sheetgate("calibrate", "variation", "--reference", reference, "--good", good, "--calibration", file)
    limit = store.read_calibration_file(file).variation.max_delta_e
    output = run_sheetgate("inspect", reference, good / "0.tif", "--calibration", file, "--json")
    measures = json.loads(output)["measures"]
    assert 6 <= limit < 8
    assert measures["colour_limit_percent"] == pytest.approx(
        100 * measures["colour_delta_e"] / limit, abs=0.1
    )
    save_image(good / "0.tif", (read_scan(good / "0.tif").pixels * (1, 0.8, 1)).astype(np.uint8))
    with pytest.raises(InputError, match=r"0\.tif is no good sheet of this paper"):
        run_sheetgate(
            "calibrate", "variation", "--reference", reference, "--good", good, "--calibration", file
        )


def test_the_pdf_prints_the_artwork_that_the_routines_expect(tmp_path):
    run_sheetgate("calibrate", "targets", "--output", tmp_path / "t.pdf", "--size", "127 × 203.2 mm")
    size_mm = 127, 203.2
    rgb = targets.build_colour_chart(size_mm, 3)
    grid = targets.build_geometry_chart(size_mm)
    rendered = read_page(tmp_path / "t.pdf", 2, 100).pixels
    x, y = ((rgb.boxes_mm[:, :2] + rgb.boxes_mm[:, 2:] / 2) * 100 / 25.4).astype(int).T
    assert np.abs(rendered[y, x] - rgb.colours).max() <= 1
    assert np.array_equal(rgb.render_artwork(100)[y, x], rgb.colours)
    measured, _ = estimate_geometry([("page 2", read_page(tmp_path / "t.pdf", 1, 200).pixels, 200)])
    assert (measured.dpi, measured.along_dpi) == pytest.approx((200, 200), rel=1e-3) and len(
        grid.colours[0]
    ) == 4


@pytest.mark.parametrize(
    ("lab", "other", "published"),
    [
        ((50, 2.6772, -79.7751), (50, 0, -82.7485), 2.0425),
        ((50, 0, 0), (50, -1, 2), 2.3669),
        ((50, 2.49, -0.001), (50, -2.49, 0.0009), 7.1792),
        ((50, 2.49, -0.001), (50, -2.49, 0.0011), 7.2195),
        ((50, 2.5, 0), (73, 25, -18), 27.1492),
        ((60.2574, -34.0099, 36.2677), (60.4626, -34.1751, 39.4387), 1.2644),
    ],
)
def test_delta_e_2000_gives_sharma_wu_and_dalals_values(lab, other, published):
    assert compute_delta_e_2000(np.array([lab, other]), np.array([other, lab])) == pytest.approx(
        published, abs=1e-4
    )
