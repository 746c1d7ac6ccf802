"""Flat-field and colour calibration, and the calibration file."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.interpolate import RegularGridInterpolator

from calibration import store
from calibration.colour_space import compute_delta_e, convert_to_light
from calibration.colour_table import ColourTable
from calibration.errors import InputError
from calibration.flat_field import estimate_flat_field
from engines.calibrators.colour_chart import calibrate_colour
from engines.imaging.raster import Raster
from engines.preprocessing.flat_field import FlatFieldCorrector
from engines.runtime.manifest import ModelSet, load_manifest
from simulator.line import WHITE_TILE_REFLECTANCE, Line
from simulator.pages import compose_colour_chart
from tests.support.inspection_harness import SIZE_PX, create_letter_page


@pytest.fixture(scope="module")
def engine(inspection_harness):
    return ModelSet(inspection_harness.runtime, load_manifest())


def test_flat_field_makes_a_grey_sheet_uniform():
    line = Line.draw(1)
    line = replace(
        line, scanner=replace(line.scanner, vignetting=0.35, gain_spread=0.03, streakiness=0, noise=0.004)
    )
    flat_field = estimate_flat_field(line.scan_dark(SIZE_PX), line.scan_white(SIZE_PX))
    assert flat_field.pixel_gain_spread_percent == pytest.approx(3, abs=0.3)
    assert 35 < flat_field.vignetting_percent < 43
    columns = convert_to_light(FlatFieldCorrector(flat_field).correct(line.scan_uniform(SIZE_PX, 0.4))).mean(
        0
    )
    assert (columns.std(0) / columns.mean(0)).max() < 0.004


def set_columns(scan, columns, level):
    scan = scan.copy()
    scan[:, columns] = level
    return scan


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda dark, white: (white, dark), "swapped"),
        (lambda dark, white: (white - 20, white), "lamp off"),
        (lambda dark, white: (dark, set_columns(white, np.s_[200:210], 255)), "clipped at columns 200-209"),
        (lambda dark, white: (dark, set_columns(white, np.s_[50:53], 120)), "dark line at columns 50-52"),
        (lambda dark, white: (dark // 4, white // 4), "too dark"),
        (lambda dark, white: (dark[:, 1:], white), "same scanner"),
        (lambda dark, white: (dark[:3], white), "too small"),
    ],
)
def test_an_invalid_target_raises_an_error_with_its_cause(inspection_harness, corrupt, message):
    with pytest.raises(InputError, match=message):
        estimate_flat_field(
            *corrupt(inspection_harness.line.scan_dark(SIZE_PX), inspection_harness.line.scan_white(SIZE_PX))
        )


@pytest.mark.parametrize(("input_channels", "output_channels"), [(3, 3), (3, 1), (4, 3), (4, 1)])
def test_colour_table_interpolation_matches_scipy(input_channels, output_channels):
    rng = np.random.default_rng(input_channels + output_channels)
    nodes = rng.uniform(100, 150, [5] * input_channels + [output_channels]).astype(np.float32)
    artwork = rng.choice([0, 255, *range(256)], (40, 50, input_channels)).astype(np.uint8)
    expected = RegularGridInterpolator([np.linspace(0, 255, 5)] * input_channels, nodes)(artwork)
    assert np.abs(ColourTable(nodes).apply(artwork) - expected).max() < 2


@pytest.mark.parametrize(("node_count", "input_channels"), [(33, 3), (13, 4)])
def test_a_stored_table_is_within_one_level_of_exact_interpolation(node_count, input_channels):
    rng = np.random.default_rng(0)
    axes = [np.linspace(0, 255, node_count)] * input_channels
    mixing = rng.dirichlet(np.ones(input_channels), 3).T
    nodes = 255 * (np.stack(np.meshgrid(*axes, indexing="ij"), -1) @ mixing / 255) ** 1.5
    artwork = rng.choice([0, 255] * 20 + list(range(256)), (100, 100, input_channels)).astype(np.uint8)
    expected = RegularGridInterpolator(axes, nodes)(artwork).round()
    assert np.abs(ColourTable(nodes.astype(np.float32)).apply(artwork) - expected).max() <= 1


def test_grey_artwork_maps_like_neutral_rgb(inspection_harness):
    table = inspection_harness.calibration.tables[3]
    greys = np.arange(256, dtype=np.uint8).reshape(16, 16, 1)
    assert np.array_equal(table.apply(greys), table.apply(greys.repeat(3, 2)))


@pytest.mark.parametrize("channels", [3, 4])
def test_a_chart_predicts_colours_that_are_not_on_it(inspection_harness, engine, channels):
    rng = np.random.default_rng(0)
    line = replace(inspection_harness.line, press=replace(inspection_harness.line.press, drift=0))
    chart = compose_colour_chart(rng, (SIZE_PX[0], 1500), channels=channels)
    flat_only = store.Calibration(inspection_harness.calibration.flat_field)
    scan = line.run(chart, rng, dusty=False).scan
    calibrated, _ = calibrate_colour(engine, flat_only, Raster(chart.artwork, 100), Raster(scan, 100))
    colours = rng.integers(256, size=(1, 500, channels), dtype=np.uint8)
    expected_light = (
        line.scanner.compute_response(line.press.compute_reflectance(line.press.separate_inks(colours)))
        / WHITE_TILE_REFLECTANCE
    )
    assert (
        compute_delta_e(
            convert_to_light(calibrated.tables[channels].apply(colours)), expected_light.transpose(1, 2, 0)
        ).mean()
        < 1.5
    )


def test_a_chart_of_odd_size_calibrates_after_downscaling(engine):
    line = Line.draw(3, dpi=200)
    rng = np.random.default_rng(0)
    chart = compose_colour_chart(rng, (611, 1403), 200)
    pair = Raster(chart.artwork, 200), Raster(line.run(chart, rng).scan, 200)
    flat_field = estimate_flat_field(line.scan_dark(chart.size_px), line.scan_white(chart.size_px))
    assert calibrate_colour(engine, store.Calibration(flat_field), *pair)[1].mean_delta_e < 1.5


def test_a_narrow_gamut_or_a_mismatched_scan_raises_an_error(inspection_harness, engine):
    chart = compose_colour_chart(np.random.default_rng(0), SIZE_PX)
    scan = Raster(inspection_harness.simulate_scan(create_letter_page()), 100)
    with pytest.raises(InputError, match="too narrow a range"):
        calibrate_colour(
            engine, inspection_harness.calibration, Raster(create_letter_page().artwork, 100), scan
        )
    with pytest.raises(InputError, match="can't be laid over its artwork"):
        calibrate_colour(engine, inspection_harness.calibration, Raster(chart.artwork, 100), scan)


def test_a_calibration_survives_a_round_trip(inspection_harness, tmp_path):
    store.write_calibration_file(inspection_harness.calibration, tmp_path / "line.cal")
    loaded = store.read_calibration_file(tmp_path / "line.cal")
    assert (
        loaded.identity
        == inspection_harness.calibration.identity
        != store.Calibration(loaded.flat_field).identity
    )
    assert np.array_equal(loaded.tables[3].nodes, inspection_harness.calibration.tables[3].nodes)
    assert [file.name for file in tmp_path.iterdir()] == ["line.cal"]


def test_format_1_loads(tmp_path):
    """The file is written with NumPy, so that it does not depend on the current writer."""
    with (tmp_path / "old.cal").open("wb") as file:
        columns = np.ones((20, 3), np.float32)
        table = np.full((2, 2, 2, 3), 9, np.float32)
        np.savez(file, format_version=1, dark=columns / 100, white=columns / 2, gamma=2.2, rgb_table=table)
    loaded = store.read_calibration_file(tmp_path / "old.cal")
    assert (loaded.flat_field.white[0, 0], loaded.flat_field.gamma) == (0.5, 2.2)
    assert loaded.tables[3].apply(np.zeros((1, 1, 3), np.uint8)).tolist() == [[[9, 9, 9]]]


def test_a_corrupt_or_newer_file_raises_an_error(inspection_harness, tmp_path):
    file = tmp_path / "line.cal"
    store.write_calibration_file(inspection_harness.calibration, file)
    contents = file.read_bytes()
    for corrupt_contents in (
        b"",
        b"gain: 1\n",
        contents[: len(contents) // 2],
        contents[:900] + bytes(200) + contents[1100:],
    ):
        file.write_bytes(corrupt_contents)
        with pytest.raises(InputError, match=r"line\.cal is not a calibration"):
            store.read_calibration_file(file)
    with file.open("wb") as stream:
        np.savez(stream, format_version=store.FORMAT_VERSION + 1)
    with pytest.raises(InputError, match="later sheetgate"):
        store.read_calibration_file(file)
