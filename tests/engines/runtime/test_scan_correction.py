"""Scan correction, sheet localisation and dust removal give the CPU's results on a padded scan on the GPU."""

import numpy as np
import pytest

from calibration.colour_space import GAMMA, WHITE_LEVEL
from calibration.flat_field import FlatField, interpolate_bad_pixels
from calibration.geometry import Geometry
from calibration.store import Calibration
from engines.preprocessing.corrected_scan import ScanCorrector
from engines.preprocessing.float_ops import EXCLUDED_VALUE, compute_median
from engines.preprocessing.sheet_localisation import find_sheet
from engines.runtime import open_runtime
from engines.runtime.base import copy_to_buffer
from engines.runtime.device_array import to_host
from engines.runtime.kernel import kernel
from engines.runtime.manifest import Manifest, ModelSet
from tests.support.kernel_checks import assert_kernel_parity

RNG = np.random.default_rng(0)
SENSOR_SHAPE = (70, 3)
RAW_8_BIT = RNG.integers(0, 256, (150, *SENSOR_SHAPE), np.uint8)
RAW_16_BIT = RNG.integers(0, 65536, RAW_8_BIT.shape, np.uint16)
FLAT_FIELD = FlatField(
    RNG.uniform(0.004, 0.008, SENSOR_SHAPE).astype(np.float32),
    RNG.uniform(0.6, 0.8, SENSOR_SHAPE).astype(np.float32),
    bad_pixels=np.arange(210).reshape(SENSOR_SHAPE) % 104 == 0,
    response=np.array([[1.02, 1, 0.98], [0.05, 0, 0.02], [0.01, 0.02, 0]]),
)
GEOMETRY = Geometry(100, 104, np.linspace(-2, 2, SENSOR_SHAPE[0]), np.array([-2.4, 0, 2]))
STRETCH_ONLY_GEOMETRY = Geometry(100, 96, np.zeros(SENSOR_SHAPE[0]), np.zeros(3))
PX_PER_MM = 4
DUST_COLUMN = 100


def create_corrector(runtime, calibration=None):
    return ScanCorrector(ModelSet(runtime, Manifest()), calibration)


@pytest.fixture
def gpu(open_gpu):
    runtime = open_gpu()
    with runtime.wait_for_builds():
        yield runtime
    assert not runtime.kernels.host_run_counts


def download_reduced(scan):
    width, height = scan.size
    return to_host(scan.reduced)[:height, :width].astype(int)


def create_belt_scan(line_count=250, channel_count=3):
    """A sheet covers rows 30 to 219 and columns 25 to 174 of a striped belt."""
    rng = np.random.default_rng(1)
    levels = np.tile(np.where(np.arange(200) % 16 < 8, 60.0, 90)[:, None], (250, 1, channel_count))
    levels[30:220, 25:175] = 225
    return (levels + rng.normal(0, 1, levels.shape)).round().astype(np.uint8)[:line_count]


@pytest.mark.parametrize("raw", [RAW_8_BIT, RAW_16_BIT], ids=["8-bit", "16-bit"])
def test_flat_field_levels_match_the_calibrated_reflectance(raw):
    reflectance = FLAT_FIELD.compute_reflectance((raw / np.iinfo(raw.dtype).max) ** FLAT_FIELD.gamma)
    expected = (WHITE_LEVEL * reflectance.clip(0) ** (1 / GAMMA)).clip(0, 255).round().astype(np.uint8)
    corrected = create_corrector(open_runtime("onnxruntime"), Calibration(FLAT_FIELD)).correct_scan(raw, 1)
    errors = np.abs(download_reduced(corrected) - interpolate_bad_pixels(expected, FLAT_FIELD.bad_pixels))
    assert errors.max() <= 1 and errors.mean() < 0.001


@pytest.mark.parametrize(
    ("raw", "calibration", "scale_factor", "max_error"),
    [
        (RAW_8_BIT, Calibration(FLAT_FIELD), 0.5, 0),
        (RAW_16_BIT, Calibration(FLAT_FIELD), 1, 1),
        (RAW_8_BIT[..., :1], None, 0.3334, 0),
        (RAW_16_BIT, None, 1, 0),
        (RAW_8_BIT, Calibration(geometry=GEOMETRY), 1, 2),
        (RAW_8_BIT, Calibration(geometry=STRETCH_ONLY_GEOMETRY), 0.25, 1),
    ],
)
def test_both_runtimes_give_the_same_levels(gpu, raw, calibration, scale_factor, max_error):
    on_cpu, on_gpu = (
        create_corrector(runtime, calibration).correct_scan(raw, scale_factor)
        for runtime in (open_runtime("onnxruntime"), gpu)
    )
    assert (on_gpu.size, on_gpu.scale) == (on_cpu.size, on_cpu.scale)
    assert on_cpu.reduced.shape[1::-1] == on_cpu.size
    # The last lines of a rectified scan interpolate the padding.
    lines = np.s_[: -2 if calibration and calibration.geometry else None]
    assert np.abs(download_reduced(on_gpu) - download_reduced(on_cpu))[lines].max() <= max_error


def test_a_fractional_reduction_keeps_the_sheets_position(gpu):
    corrected = create_corrector(gpu).correct_scan(create_belt_scan(), 0.7)
    corners = find_sheet(corrected.reduced, PX_PER_MM * corrected.scale, corrected.size).corners
    assert ((corners + 0.5) * corrected.reduction_factors)[[0, 2]].ravel() == pytest.approx(
        [25, 30, 175, 220], abs=1.5
    )


@pytest.mark.parametrize("channel_count", [1, 3])
def test_padding_changes_no_outline_and_a_new_scan_length_needs_no_build(trt, gpu, channel_count):
    corrector = create_corrector(gpu)
    build_counts = set()
    for line_count, is_truncated in ((250, False), (226, False), (220, True), (200, True)):
        scan = create_belt_scan(line_count, channel_count)
        # A faulty last line, which the padding replicates.
        scan[-1] = 255
        corrected = corrector.correct_scan(copy_to_buffer(gpu, scan), 1)
        on_cpu, on_gpu = find_sheet(scan, PX_PER_MM), find_sheet(corrected.reduced, PX_PER_MM, corrected.size)
        assert np.array_equal(on_gpu.contour, on_cpu.contour)
        assert on_gpu.is_truncated == on_cpu.is_truncated == is_truncated
        assert on_gpu.uncertainty_mm == 0
        assert on_gpu.corners[0] == pytest.approx((24.5, 29.5))
        build_counts.add(trt.builds)
    assert len(build_counts) == 1


def test_a_sheet_is_found_on_a_belt_with_transverse_stripes(gpu):
    scan = create_belt_scan()
    scan[:, np.r_[:25, 175:200]] = np.where(np.arange(250) % 30 < 15, 70, 120)[:, None, None]
    corrected = create_corrector(gpu).correct_scan(scan, 1)
    for outline in find_sheet(scan, PX_PER_MM), find_sheet(corrected.reduced, PX_PER_MM, corrected.size):
        assert outline.corners[[0, 2]].ravel() == pytest.approx([24.5, 29.5, 174.5, 219.5])


def test_dust_is_removed_from_both_images_within_three_synchronisations(trt, gpu):
    clean = create_belt_scan()
    dusty = clean.copy()
    # The strips of the two specks overlap, so they are corrected and reported once.
    for column, gain in ((DUST_COLUMN, 0.75), (DUST_COLUMN + 3, 0.85)):
        dusty[:, column] = (dusty[:, column] * gain).round()
    for runtime in open_runtime("onnxruntime"), gpu, gpu:
        corrector = create_corrector(runtime)
        trt.driver.synchronisation_count = 0
        scan = corrector.correct_scan(dusty, 1)
        outline = find_sheet(scan.reduced, PX_PER_MM, scan.size)
        brightened, notices = corrector.correct_dust(scan, outline, PX_PER_MM)
        synchronisation_count = trt.driver.synchronisation_count
        assert notices == (f"dust on the glass at column {DUST_COLUMN}: clean the scanner",)
        assert brightened.full is brightened.reduced
        assert np.abs(download_reduced(brightened) - clean)[30:220].mean(0).max() < 2
        assert np.array_equal(download_reduced(scan), dusty)
    assert synchronisation_count == 3


def test_the_median_of_the_lowest_values_agrees_with_numpy(open_gpu):
    counts = np.arange(1, 11)
    values = np.where(np.arange(10)[:, None] < counts, RNG.integers(0, 5, (10, 10)), EXCLUDED_VALUE)
    values = values.astype(np.float32)
    expected = [np.median(column[:count]) for column, count in zip(values.T, counts, strict=True)]
    assert compute_median(values, counts).tolist() == expected
    assert_kernel_parity(open_gpu(), kernel(compute_median), values, counts)
