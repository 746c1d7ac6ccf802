"""Full inspections on the TensorRT runtime: the CPU's verdicts, with the pixels staying on the device."""

from dataclasses import replace
from functools import cache
from math import prod
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from edge.formats.images import read_single_page
from engines.calibrators.simulated_line import calibrate_line
from engines.decision.scores import convert_score_to_logit
from engines.imaging.raster import MM_PER_INCH, Raster
from engines.inspector import Inspector
from engines.preprocessing.reference import prepare_page
from engines.runtime import kernel_runner, open_runtime
from engines.runtime.base import copy_to_buffer
from engines.runtime.cuda import get_device_address
from engines.runtime.kernel_graph import trace_kernel
from engines.settings import Handling, Sensitivity
from simulator.document_faults import SHIFTED_PLATE, FaultySheet, grow_fault, replace_text
from simulator.line import Line
from simulator.pages import compose_page
from simulator.statements import STATEMENT_SIZE_MM, compose_statement
from tests.support.kernel_checks import TENSORRT_OPERATORS, build_graph_with_tensorrt_rtx
from tests.support.torch_execution_context import OPERATORS

SIZE_PX = (320, 384)
STATEMENT_DPI = 200
MAX_LOGIT_ERRORS = {"float": 0.25, "int8": 0.5}
# Scores have five decimals, which resolve a logit to 0.01 only up to about this.
MAX_RESOLVED_LOGIT = 15
MAX_SYNCHRONISATION_COUNT = 18


def clip_logit(score):
    return min(convert_score_to_logit(score), MAX_RESOLVED_LOGIT)


def create_job(calibration, sheets):
    """`sheets` holds each page and scan. The first sheet is good, and the others are faulty."""
    return SimpleNamespace(
        sheets=[(prepare_page(page, calibration, Sensitivity()), scan) for page, scan in sheets],
        create_inspector=lambda runtime: Inspector(
            runtime, calibration, Sensitivity(), Handling(framing="auto")
        ),
    )


@cache
def simulate_blot_job(cropped=False):
    """The blots have different sizes, so that the candidates' arrays vary between sheets."""
    rng = np.random.default_rng(1)
    line = Line.draw(1, cropped=cropped)
    sheets = []
    for blot_px in (0, 30, 8, 70):
        page = compose_page(rng, SIZE_PX)
        scan = line.run(page, rng, dusty=False).scan
        scan[200 : 200 + blot_px, 150 : 150 + blot_px] ^= 128
        sheets.append((Raster(page.artwork, 100), Raster(scan, 100)))
    return create_job(None if cropped else calibrate_line(line, SIZE_PX), sheets)


@pytest.fixture(scope="module")
def statement_job(tmp_path_factory):
    line = Line.draw(3, STATEMENT_DPI)
    rng = np.random.default_rng(1)
    statement = compose_statement(rng)
    file = tmp_path_factory.mktemp("statement") / "page.pdf"
    sheets = []
    for sheet in (
        FaultySheet(statement, statement, line),
        FaultySheet(statement, replace_text(statement, 0.25, rng), line),
        grow_fault(SHIFTED_PLATE, line, 1)[1],
    ):
        file.write_bytes(sheet.reference.write_pdf())
        scan = sheet.line.run(sheet.printed.rasterise(STATEMENT_DPI), rng).scan
        sheets.append((read_single_page(file, STATEMENT_DPI), Raster(scan, STATEMENT_DPI)))
    size_px = tuple(round(side * STATEMENT_DPI / MM_PER_INCH) for side in STATEMENT_SIZE_MM)
    return create_job(calibrate_line(line, size_px), sheets)


def inspect_on_both_runtimes(gpu, job, sheet_count):
    """Return the CPU's and the GPU's result of each sheet, whose reasons are equal."""
    inspectors = [
        job.create_inspector(runtime) for runtime in (open_runtime("onnxruntime", gpu.precision), gpu)
    ]
    with gpu.wait_for_builds():
        results = [
            [inspector.inspect(*sheet) for inspector in inspectors] for sheet in job.sheets[:sheet_count]
        ]
    assert not gpu.kernels.host_run_counts
    for index, (on_cpu, on_gpu) in enumerate(results):
        assert on_cpu.passed == (index == 0)
        assert on_gpu.reason is on_cpu.reason
    return results


@pytest.mark.parametrize(("precision", "cropped"), [("float", False), ("int8", False), ("float", True)])
def test_both_runtimes_give_the_same_verdicts(open_gpu, precision, cropped):
    results = inspect_on_both_runtimes(open_gpu(precision), simulate_blot_job(cropped), 2)
    for on_cpu, on_gpu in results:
        # Kernels differ by one grey level at some pixels, which INT8 amplifies to a third of a logit.
        max_error = MAX_LOGIT_ERRORS[precision]
        assert clip_logit(on_gpu.score) == pytest.approx(clip_logit(on_cpu.score), abs=max_error)
    boxes = [max(result.defects, key=lambda defect: defect.area_mm2 or 0).box for result in results[-1]]
    assert boxes[1] == pytest.approx(boxes[0], abs=4)


def test_both_runtimes_give_the_same_checks(request, open_gpu, statement_job):
    results = inspect_on_both_runtimes(open_gpu("float"), statement_job, 3)
    for (_, on_gpu), check in zip(results[1:], ("text", "register"), strict=True):
        assert any(defect.check == check for defect in on_gpu.defects)
    on_cpu, on_gpu = results[0]
    assert any(result.parameters for result in on_cpu.barcode_results)
    for gpu_result, cpu_result in zip(on_gpu.barcode_results, on_cpu.barcode_results, strict=True):
        assert replace(gpu_result, parameters=cpu_result.parameters) == cpu_result
        # The runtimes' samples differ by a grey level, and each parameter is rounded to 0.1.
        assert (gpu_result.parameters or {}) == pytest.approx(cpu_result.parameters or {}, abs=0.25)
    expected_measures = pytest.approx(on_cpu.measures, rel=0.05, abs=0.05)
    assert on_gpu.measures | {"mismatch_mm2": on_cpu.measures["mismatch_mm2"]} == expected_measures
    # Applied last, so that it excuses none of the assertions above.
    reason = "`mismatch_mm2` is one cell, 1.8, on the GPU and 0 on the CPU."
    request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
    assert on_gpu.measures == expected_measures


def test_every_kernel_of_an_inspection_builds(open_gpu, statement_job, monkeypatch):
    graphs = {}

    def record_graph(call):
        graph = trace_kernel(call)
        graphs.setdefault(graph.name, graph)
        return graph

    monkeypatch.setattr(kernel_runner, "trace_kernel", record_graph)
    gpu = open_gpu("float")
    with gpu.wait_for_builds():
        for job in (statement_job, simulate_blot_job(cropped=True)):
            inspector = job.create_inspector(gpu)
            for sheet in job.sheets[:3]:
                inspector.inspect(*sheet)
    operators = {
        node.op_type for graph in graphs.values() for node in onnx.load_from_string(graph.model).graph.node
    }
    assert "GridSample" in operators and operators <= TENSORRT_OPERATORS & OPERATORS.keys()
    for graph in graphs.values():
        assert len(build_graph_with_tensorrt_rtx(graph)) > 1000, graph.name


def test_a_good_sheets_images_cross_to_the_device_once_and_never_return(trt, open_gpu, statement_job):
    runtime = open_gpu()
    inspector = statement_job.create_inspector(runtime)
    page, scan = statement_job.sheets[0]
    mapped_scan = Raster(copy_to_buffer(runtime, scan.pixels), scan.dpi)
    driver = trt.driver
    with runtime.wait_for_builds():
        inspector.inspect(page, mapped_scan)
        build_count = trt.builds
        driver.bytes_to_device = driver.bytes_to_host = driver.synchronisation_count = 0
        driver.download_sizes.clear()
        assert inspector.inspect(page, mapped_scan).passed
    assert trt.builds == build_count
    # Besides the scan and the page: the valid mask, glyph tiles and the warp's parameters.
    assert driver.bytes_to_device < 1.4 * (scan.pixels.nbytes + page.rendered.nbytes)
    assert driver.bytes_to_host < 0.6 * scan.pixels.nbytes
    # The largest holds the appearance fit's samples, whose number is fixed.
    assert max(driver.download_sizes) < min(600_000, page.rendered.nbytes / 2)
    assert driver.synchronisation_count <= MAX_SYNCHRONISATION_COUNT


def test_the_scan_is_read_once_in_place_and_later_sheets_allocate_nothing(trt, open_gpu):
    runtime = open_gpu()
    allocation_counts = []
    job = simulate_blot_job()
    inspector = job.create_inspector(runtime)
    for page, raster in job.sheets:
        scan = copy_to_buffer(runtime, raster.pixels)
        read_counts = np.zeros(scan.nbytes, int)
        trt.run_bindings.clear()
        with runtime.wait_for_builds():
            inspector.inspect(page, Raster(scan, 100))
        for address, shape, dtype in (binding for run in trt.run_bindings for binding in run.values()):
            if (offset := address - get_device_address(scan)) >= 0:
                read_counts[offset : offset + prod(shape) * dtype.itemsize] += 1
        # The host pads the last band.
        last_band_bytes = ((len(scan) - 1) % runtime.scan_alignment_px + 1) * scan[0].nbytes
        assert (read_counts[:-last_band_bytes] == 1).all() and not read_counts[-last_band_bytes:].any()
        allocation_counts.append(trt.driver.allocation_count)
    assert len(set(allocation_counts)) == 1
