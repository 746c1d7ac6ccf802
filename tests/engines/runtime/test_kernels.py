"""Each primitive and each traced NumPy operation gives on the GPU runtime what it gives on the host."""

import threading
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import onnx
import pytest

from engines.imaging import ops
from engines.runtime import cuda, open_runtime, tensorrt_backend
from engines.runtime.base import EngineError
from engines.runtime.device_array import all_to_host, to_host
from engines.runtime.kernel import KernelCall, kernel
from engines.runtime.kernel_graph import trace_kernel
from tests.support.kernel_checks import assert_kernel_parity, build_with_tensorrt_rtx

RNG = np.random.default_rng(0)
COLOUR = RNG.integers(0, 256, (37, 45, 3), np.uint8)
GREY = COLOUR[..., 0].copy()
FLOATS = RNG.normal(0, 30, (37, 45)).astype(np.float32)
MASK = np.uint8(255) * (GREY > 100)
# Some lie outside the image.
POSITIONS = RNG.uniform(-3, 48, (20, 30, 2)).astype(np.float32)
WEIGHTS = RNG.normal(0, 0.3, (3, 3)).astype(np.float32)
INDICES = RNG.integers(0, 37, (4, 5))
CASES = {
    "saturate": (lambda x: ops.saturate(9 * x), FLOATS),
    "gaussian": (lambda x: [ops.blur_gaussian(x, 5, 0.9), ops.blur_gaussian(x, 3, 0)], COLOUR),
    "gaussian of any size": (lambda x, y: [ops.blur_gaussian(z, 0, 1.5) for z in (x, y)], FLOATS, GREY),
    "box": (lambda x: [ops.blur_box(x, (9, 4)), ops.blur_box(x, (3, 3), np.float32)], GREY),
    "correlate": (lambda x, w: [ops.correlate(x, w), ops.correlate(x, WEIGHTS, np.float32)], COLOUR, WEIGHTS),
    "morphology": (
        lambda x: [
            apply(x, window) for apply in (ops.dilate, ops.erode) for window in (ops.CROSS, (6, 3), (1, 5))
        ],
        COLOUR,
    ),
    "linear resize": (lambda x: [ops.resize(x, size) for size in ((100, 80), (20, 17))], COLOUR),
    "cubic resize": (lambda x: ops.resize(x, (100, 80), cv2.INTER_CUBIC), FLOATS),
    "area resize": (
        lambda x: [ops.resize(x, size, cv2.INTER_AREA) for size in ((22, 18), (4, 5), (15, 37))],
        COLOUR,
    ),
    "remap": (
        lambda x, p: [ops.remap(x, p, mode) for mode in (cv2.INTER_LINEAR, cv2.INTER_CUBIC)],
        COLOUR,
        POSITIONS,
    ),
    "look-up": (lambda x: ops.look_up(x, np.sqrt(np.arange(256, dtype=np.float32))), COLOUR),
    "transform": (lambda p, m: ops.transform(p, m), POSITIONS, WEIGHTS[:2]),
    "arithmetic": (
        lambda x, w: [ops.add_weighted(x, w, ~x, 0.6, 3), ops.multiply(x, ~x, 1 / 255)],
        GREY,
        np.float32(0.4),
    ),
    "masks": (lambda m, x: [ops.select_by_mask(m, x, ~x), m & ~m, (m > 0) | (x[..., 0] < 9)], MASK, COLOUR),
    "channels": (
        lambda x: ops.extend_edges(ops.merge_channels(ops.split_channels(x)[::-1]), (64, 40)),
        COLOUR,
    ),
    "indexing": (
        lambda x, i: [x[::-2, 3:-4, 1], x[None, ..., 0], x[i], x[:, INDICES], x.take(i)],
        COLOUR,
        INDICES,
    ),
    "padding": (
        lambda x: [
            np.pad(x, widths, mode) for mode in ("edge", "reflect") for widths in (((1, 5), (3, 0)), 50)
        ],
        FLOATS,
    ),
    "reductions": (
        lambda x: [
            x.sum(),
            x.mean(0),
            x.max(1, keepdims=True),
            (x > 70).any(1),
            (x > 0).argmax(1),
            (x > 0).sum(0),
        ],
        FLOATS,
    ),
    "numpy": (
        lambda x: [
            np.where(x > 0, np.sqrt(abs(x)), x**2 / 100).clip(1, 9),
            np.stack([x, -x], -1).reshape(-1, 2).T @ np.ones((37 * 45, 3), np.float32),
            np.pad(x, ((1, 2), (0, 3))),
            np.moveaxis(np.dstack([x, np.exp(x / 99)]), 2, 0),
            abs(x).astype(np.uint8),
        ],
        FLOATS,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_graph_agrees_with_the_host(open_gpu, name):
    function, *arguments = CASES[name]
    assert_kernel_parity(open_gpu(), kernel(function), *arguments)


@pytest.mark.parametrize("name", CASES)
def test_the_graph_builds(name):
    function, *arguments = CASES[name]
    assert len(build_with_tensorrt_rtx(function, *arguments)) > 1000


@kernel
def double_values(values):
    return 2 * values


def test_levels_are_moved_as_float16_and_coordinates_stay_float32():
    def shift_and_sample(image, positions):
        return ops.remap(ops.dilate(image, (3, 3))[::3], positions[::2] + 0.5), image[::-1]

    model = onnx.load_from_string(trace_kernel(KernelCall(shift_and_sample, ((GREY, POSITIONS), ()))).model)
    graph = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph
    types = {tensor.name: tensor.type.tensor_type.elem_type for tensor in graph.value_info}
    for operator, expected in (("MaxPool", "FLOAT16"), ("GridSample", "FLOAT"), ("Add", "FLOAT")):
        actual = {types[node.output[0]] for node in graph.node if node.op_type == operator}
        assert actual == {getattr(onnx.TensorProto, expected)}


def test_chained_kernels_cross_to_the_host_only_once(trt, open_gpu):
    runtime = open_gpu()
    with runtime.wait_for_builds():
        doubled = double_values(runtime.upload(FLOATS))
        to_host(double_values(doubled))
        trt.driver.synchronisation_count = trt.driver.bytes_to_host = trt.driver.bytes_to_device = 0
        first, second = all_to_host(double_values(doubled), double_values(double_values(doubled)))
    assert np.array_equal(first, 4 * FLOATS) and np.array_equal(second, 8 * FLOATS)
    assert trt.driver.synchronisation_count == 1
    assert (trt.driver.bytes_to_device, trt.driver.bytes_to_host) == (0, 2 * FLOATS.nbytes)


def test_a_kernel_runs_on_the_host_until_its_engine_is_built(trt, open_gpu):
    runtime = open_gpu()
    may_build = threading.Event()
    trt.on_busy = may_build.wait
    for _ in range(3):
        assert np.array_equal(to_host(double_values(runtime.upload(FLOATS))), 2 * FLOATS)
    may_build.set()
    with runtime.wait_for_builds():
        assert np.array_equal(to_host(double_values(runtime.upload(FLOATS))), 2 * FLOATS)
    assert runtime.kernels.host_run_counts == {"double_values": 3}


def test_a_kernel_that_cannot_be_built_runs_on_the_host_with_one_warning(trt, open_gpu, caplog):
    def fail_build():
        raise EngineError("out of memory")

    runtime = open_gpu()
    trt.on_busy = fail_build
    with runtime.wait_for_builds():
        for _ in range(2):
            assert np.array_equal(to_host(double_values(runtime.upload(FLOATS))), 2 * FLOATS)
    assert caplog.text.count("double_values will run on the CPU") == 1


def test_a_failed_run_raises_at_its_own_threads_download_and_no_other(trt, open_gpu):
    runtime = open_gpu()
    with runtime.wait_for_builds(), ThreadPoolExecutor(1) as other_thread:
        good = double_values(runtime.upload(FLOATS))
        to_host(double_values(good))
        trt.run_succeeds = False
        failed = double_values(good)
        assert np.array_equal(other_thread.submit(to_host, good).result(), 2 * FLOATS)
        with pytest.raises(EngineError, match="could not run"):
            to_host(failed)


def test_queueing_a_kernel_does_not_wait_for_another_threads_synchronisation(trt, open_gpu):
    runtime = open_gpu()
    is_running = threading.Event()
    may_finish = threading.Event()
    with runtime.wait_for_builds(), ThreadPoolExecutor(1) as other_thread:
        doubled = double_values(runtime.upload(FLOATS))
        to_host(double_values(doubled))
        trt.on_busy = lambda: (is_running.set(), may_finish.wait(20))
        download = other_thread.submit(to_host, double_values(doubled))
        assert is_running.wait(20)
        queued = double_values(doubled)
        assert not download.done()
        may_finish.set()
        assert np.array_equal(to_host(queued), download.result())


def test_runtimes_share_their_kernels_and_the_disk_keeps_the_most_recently_used(trt, tmp_path, monkeypatch):
    monkeypatch.setattr(tensorrt_backend, "MAX_CACHED_KERNEL_COUNT", 2)
    for bundle in ("first", "second"):
        runtime = open_runtime("tensorrt", cache_dir=tmp_path / bundle, kernel_cache_dir=tmp_path)
        with runtime.wait_for_builds():
            for row_count in (1, 2, 3):
                to_host(double_values(runtime.upload(FLOATS[:row_count])))
    assert trt.builds == 3
    assert len(list(tmp_path.rglob("*.engine"))) == 2


def test_a_kernel_that_cannot_be_traced_still_serves_a_sheet(open_gpu, caplog):
    sort_values = kernel(lambda x: np.sort(x))
    values = open_gpu().upload(FLOATS)
    for _ in range(3):
        assert np.array_equal(to_host(sort_values(values)), np.sort(FLOATS))
    assert caplog.text.count("can't be traced") == 1


def test_nan_is_never_downloaded(open_gpu):
    runtime = open_gpu()
    with runtime.wait_for_builds(), pytest.raises(EngineError, match="not a number"):
        to_host(kernel(lambda x: np.sqrt(x))(runtime.upload(FLOATS)))


def test_runs_whose_results_are_never_read_hold_bounded_memory(trt, open_gpu, monkeypatch):
    values = np.ones((512, 512), np.float32)
    monkeypatch.setattr(cuda, "MAX_IN_FLIGHT_BYTES", 4 * values.nbytes)
    monkeypatch.setattr(cuda, "SLAB_BYTES", 8 * values.nbytes)
    runtime = open_gpu()
    with runtime.wait_for_builds():
        for _ in range(30):
            double_values(runtime.upload(values))
            runtime.cuda.call(lambda: None)
    assert len(trt.driver.pinned) == 1


def test_a_kernel_cannot_branch_on_values_or_read_them_implicitly(open_gpu):
    runtime = open_gpu()
    with runtime.wait_for_builds(), pytest.raises(TypeError, match="can't branch"):
        kernel(lambda x: x if x.max() > 0 else -x)(runtime.upload(FLOATS))
    with pytest.raises(TypeError, match="to_host"):
        np.asarray(runtime.upload(FLOATS))
