"""From the aligned scan to defects: the GPU's results are the CPU's, with few synchronisations."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from engines.decision import zones
from engines.decision.zone_cache import ZoneCache
from engines.detection import detector
from engines.detection.cells import crop_cell_pixels
from engines.detection.verifier import MAX_PATCHES, verify_candidates
from engines.imaging.tiling import crop_tiles, run_on_pair
from engines.imaging.warp import Warp
from engines.photometric.appearance_model import apply_optical_blur
from engines.photometric.detector_input import prepare_detector_input
from engines.preprocessing import uncalibrated
from engines.preprocessing.reference import PreparedReference
from engines.registration.aligner import AlignedScan
from engines.runtime import open_runtime
from engines.runtime.base import EngineError
from engines.runtime.device_array import all_to_host, to_host
from engines.runtime.manifest import ModelSet, load_manifest
from engines.settings import Sensitivity
from tests.support.kernel_checks import assert_kernel_parity

SIZE_PX = (150, 130)
PX_PER_MM = 4.0
BLOT = np.s_[60:72, 60:72]


def create_page(channel_count=3):
    rng = np.random.default_rng(0)
    page = np.full((*SIZE_PX[::-1], 3), 230, np.uint8)
    for top in range(20, 130, 25):
        cv2.putText(page, "Sheetgate", (5, top), 0, 0.8, rng.integers(30, 160, 3).tolist(), 2, cv2.LINE_AA)
    return np.ascontiguousarray(page[..., :channel_count])


def create_aligned_scan(page, scan, calibrated=True):
    """The pair is already registered, and valid except for a border of 4 pixels."""
    valid_mask = np.pad(np.full(np.subtract(page.shape[:2], 8), 255, np.uint8), 4)
    warp = Warp.from_affine(SIZE_PX, np.eye(2, 3), PX_PER_MM)
    reference = PreparedReference(page, calibrated, SIZE_PX, None)
    return AlignedScan(reference, scan, valid_mask, warp, PX_PER_MM, {}, (), 1.0)


def simulate_scan(page):
    """Defocus, darken and add noise."""
    levels = np.atleast_3d(cv2.GaussianBlur(page.astype(np.float32), (0, 0), 0.9))
    return (0.93 * levels + np.random.default_rng(1).normal(0, 1, page.shape)).round().astype(np.uint8)


def test_the_appearance_model_predicts_a_shifted_plate_but_not_a_blot():
    page = create_page()
    scan = simulate_scan(page)
    scan[:, 1:, 0] = cv2.addWeighted(scan[:, 1:, 0], 0.5, scan[:, :-1, 0], 0.5, 0)
    clean = scan.copy()
    scan[BLOT] = 0
    expected, _ = prepare_detector_input(create_aligned_scan(page, scan))
    errors = cv2.absdiff(expected, clean)[4:-4, 4:-4]
    assert errors.mean() < 0.15 * cv2.absdiff(page, clean).mean()
    assert cv2.absdiff(expected, clean)[BLOT].mean() < 3


def test_without_valid_pixels_the_scan_equals_the_expected_image():
    page = create_page()
    aligned = create_aligned_scan(page, 255 - page)
    expected, scan = prepare_detector_input(replace(aligned, valid_mask=0 * aligned.valid_mask))
    np.testing.assert_array_equal(scan, expected)
    assert expected.mean() == pytest.approx(apply_optical_blur(page).mean(), abs=1)


def test_the_expected_image_is_interpolated_across_a_blind_column():
    page = create_page()
    aligned = create_aligned_scan(page, page)
    blind_mask = np.zeros((SIZE_PX[0], 3), bool)
    blind_mask[70, 1] = True
    expected, _ = prepare_detector_input(aligned)
    interpolated, _ = prepare_detector_input(replace(aligned, blind_mask=blind_mask))
    assert np.ptp(interpolated[:, 70, 1] - expected[:, 70, 1].astype(int)) > 10
    expected[:, 70, 1] = expected[:, [69, 71], 1].mean(1).round()
    np.testing.assert_allclose(interpolated, expected.astype(int), atol=1)


def test_shading_is_removed_in_both_directions():
    rendered = np.full((300, 400, 3), 200, np.uint8)
    gain = np.outer(np.linspace(0.95, 1.05, 300), np.linspace(1.1, 0.9, 400))
    scan = (rendered * gain[..., None]).round().astype(np.uint8)
    valid_mask = np.full(gain.shape, 255, np.uint8)
    scan[100:200, :60] = valid_mask[100:200, :60] = 0
    corrected = uncalibrated.remove_shading(scan, rendered, valid_mask, PX_PER_MM)
    np.testing.assert_allclose(corrected[40:-40, 60:-40], 200, atol=2)


@pytest.mark.parametrize(("channel_count", "calibrated"), [(3, True), (3, False), (1, False)])
def test_the_detector_input_is_the_same_on_the_gpu(open_gpu, channel_count, calibrated):
    page = create_page(channel_count)
    blind_mask = np.tile(np.arange(SIZE_PX[0])[:, None] == 70, channel_count)
    aligned = replace(create_aligned_scan(page, simulate_scan(page), calibrated), blind_mask=blind_mask)
    runtime = open_gpu()
    uploaded = replace(
        aligned,
        page=replace(aligned.page, rendered=runtime.upload(page)),
        scan=runtime.upload(aligned.scan),
        valid_mask=runtime.upload(aligned.valid_mask),
    )
    with runtime.wait_for_builds():
        images = all_to_host(*prepare_detector_input(uploaded))
    assert not runtime.kernels.host_run_counts
    for image, expected in zip(images, prepare_detector_input(aligned), strict=True):
        differences = cv2.absdiff(image, expected)
        assert differences.mean() < 0.3
        assert differences.max() <= 3


def test_the_kernels_for_bilevel_scans_and_tiles_match_their_graphs(open_gpu):
    runtime = open_gpu()
    page = create_page()
    page[20:50, 30:80] = 140
    assert_kernel_parity(runtime, uncalibrated.count_levels, page[..., :1].copy())
    assert_kernel_parity(runtime, uncalibrated.find_midtone_areas, page[..., :1].copy())
    assert_kernel_parity(runtime, uncalibrated.find_midtone_areas, page // 64 * 64)
    assert_kernel_parity(runtime, crop_tiles, np.tile(page, (2, 2, 1)), np.tile(~page, (2, 2, 1)), 224)


def test_stitched_tiles_equal_the_whole_image():
    class SubsamplingGraph:
        def run_on_device(self, page, scan):
            return {"fine": page.transpose(0, 3, 1, 2), "coarse": scan[:, ::32, ::32].transpose(0, 3, 1, 2)}

    page, scan = np.random.default_rng(0).integers(256, size=(2, 450, 290, 3), dtype=np.uint8)
    whole = run_on_pair(SubsamplingGraph(), page, scan)
    for name, stitched in run_on_pair(SubsamplingGraph(), page, scan, 224).items():
        np.testing.assert_array_equal(stitched, whole[name])


def run_detector(runtime):
    """Return the models and the detector's output, for paper with nine faint dots."""
    expected = np.full((256, 256, 3), 230, np.uint8)
    scan = expected.copy()
    for row, column in np.ndindex(3, 3):
        cv2.circle(scan, (40 + 80 * column, 40 + 80 * row), 3, (195, 195, 195), -1, cv2.LINE_AA)
    models = ModelSet(runtime, load_manifest())
    images = map(runtime.upload, (expected, scan))
    return models, detector.DetectorOutput(models.get_graph("detector"), models.manifest.kinds, *images)


@pytest.mark.parametrize("cell_batch_size", [detector.CELL_BATCH_SIZE, 1])
def test_candidates_are_verified_and_read_with_two_synchronisations(open_gpu, monkeypatch, cell_batch_size):
    def find_candidates(models, output):
        candidates = output.extract_candidates(0, PX_PER_MM)
        return list(verify_candidates(models.get_graph("referee"), candidates, output))

    monkeypatch.setattr(detector, "CELL_BATCH_SIZE", cell_batch_size)
    cpu_models, cpu_output = run_detector(open_runtime("onnxruntime", "float", threads=1))
    expected_logits = [candidate.logit for candidate in find_candidates(cpu_models, cpu_output)]
    assert len(expected_logits) > MAX_PATCHES
    runtime = open_gpu("float")
    with runtime.wait_for_builds():
        # The first run allocates scratch memory, which synchronises.
        find_candidates(*run_detector(runtime))
        models, output = run_detector(runtime)
        models.get_graph("referee")
        initial_count = runtime.cuda.synchronisation_count
        candidates = find_candidates(models, output)
    for candidate in candidates:
        np.testing.assert_array_equal(
            output.read_cells(candidate.cells).pixels,
            crop_cell_pixels(cpu_output.expected, cpu_output.scan, candidate.cells),
        )
    assert runtime.cuda.synchronisation_count - initial_count == 2
    assert [candidate.logit for candidate in candidates] == pytest.approx(expected_logits, abs=0.05)


@pytest.mark.parametrize("head", ["kinds", "boxes_16"])
def test_a_head_that_is_not_finite_raises_an_engine_error_when_it_is_read(head):
    _, output = run_detector(open_runtime("onnxruntime", threads=1))
    output.tensors[head][:] = np.nan
    with pytest.raises(EngineError, match=f"'{head}' is not finite"):
        list(output.extract_candidates(0, PX_PER_MM))


def test_zones_are_rebuilt_only_for_another_mask_or_size(open_gpu):
    cache = ZoneCache(open_gpu(), Sensitivity())
    assert cache.get_zones(None, SIZE_PX, PX_PER_MM) is None
    mask = np.array([[0, 170]], np.uint8)
    page_zones = cache.get_zones(mask, SIZE_PX, PX_PER_MM)
    assert page_zones.zone_map[0, [0, -1]].tolist() == [zones.IGNORED, zones.NORMAL]
    assert to_host(page_zones.ignored_mask).mean() == 0.5
    assert cache.get_zones(mask.copy(), SIZE_PX, PX_PER_MM) is page_zones
    assert cache.get_zones(mask, (64, 80), PX_PER_MM).zone_map.shape == (80, 64)
    assert cache.get_zones(mask + 80, (64, 80), PX_PER_MM).ignored_mask is None
