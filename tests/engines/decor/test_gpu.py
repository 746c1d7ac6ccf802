"""Decor inspection on the TensorRT runtime, with the fake GPU."""

import numpy as np
import pytest

from engines.decor.inspector import DecorInspector
from engines.decor.model_file import load_decor
from engines.imaging.raster import Raster
from engines.results import Reason
from engines.runtime import open_runtime
from tests.engines.runtime.conftest import open_gpu, trt  # noqa: F401
from tests.support.decor_harness import DPI


def test_the_gpu_gives_the_cpus_results_and_keeps_a_good_scans_maps(granite, open_gpu, trt):  # noqa: F811
    harness = granite.harness
    harness.rng = np.random.default_rng(1)
    windows = {
        Reason.DEFECT: harness.scan_window("void"),
        Reason.WRONG_PAGE: granite.other_decor.scan_window(),
        Reason.OK: harness.scan_window(),
    }
    decor = load_decor(granite.model_path)
    gpu = open_gpu("float")
    cpu_inspector, gpu_inspector = (
        DecorInspector(runtime, decor, harness.calibration) for runtime in (open_runtime("onnxruntime"), gpu)
    )
    for reason, window in windows.items():
        # The height is no multiple of a cell.
        scan = Raster(window.scan[:301], DPI)
        expected = cpu_inspector.inspect_scan(scan)
        initial_bytes = trt.driver.bytes_to_host
        with gpu.wait_for_builds():
            result = gpu_inspector.inspect_scan(scan)
        downloaded_bytes = trt.driver.bytes_to_host - initial_bytes
        assert result.inspection.reason is expected.inspection.reason is reason
        assert result.inspection.measures == pytest.approx(expected.inspection.measures, abs=0.02)
        assert [defect.box for defect in result.inspection.defects] == [
            defect.box for defect in expected.inspection.defects
        ]
        np.testing.assert_allclose(result.heat, expected.heat, atol=0.1)
    # The corrected scan, and the samples for the appearance fit.
    assert downloaded_bytes < 1.7 * scan.pixels.nbytes
    assert not gpu.kernels.host_run_counts
