"""The TensorRT runtime's buffers, threads and engine cache, against the fake driver."""

from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256

import numpy as np
import pytest

from engines.runtime import open_runtime
from engines.runtime.base import EngineError
from engines.runtime.cuda import SLAB_BYTES, get_device_address
from engines.runtime.engine_builder import EngineCache
from tests.support.fake_cuda_driver import DEVICE_ADDRESS_OFFSET
from tests.support.fake_tensorrt_builder import WORKSPACE


@pytest.fixture
def runtime(open_gpu):
    return open_gpu()


def is_bound_without_copy(trt, graph, x):
    np.testing.assert_array_equal(graph.run(x=x)["y"], 2 * x)
    return trt.run_bindings[-1]["x"][0] == x.ctypes.data + DEVICE_ADDRESS_OFFSET


def test_mapped_inputs_are_bound_in_place(trt, runtime, doubling_graph):
    graph = runtime.load(*doubling_graph)
    x = runtime.allocate_buffer((8, 64), np.float32)
    x[:] = np.arange(x.size).reshape(x.shape)
    assert is_bound_without_copy(trt, graph, x)
    assert is_bound_without_copy(trt, graph, x[2:5])
    assert is_bound_without_copy(trt, graph, graph.run(x=x)["y"])
    assert runtime.cuda.copied_bytes == 0


def test_unmapped_strided_or_misaligned_inputs_are_copied(trt, runtime, doubling_graph):
    graph = runtime.load(*doubling_graph)
    x = runtime.allocate_buffer((8, 64), np.float32)
    x[:] = np.arange(x.size).reshape(x.shape)
    assert not is_bound_without_copy(trt, graph, x.copy())
    assert not is_bound_without_copy(trt, graph, x[::2])
    assert not is_bound_without_copy(trt, graph, x.ravel()[1:65].reshape(1, 64))
    assert runtime.cuda.copied_bytes == (8 + 4 + 1) * x[0].nbytes


def test_memory_is_reused_only_after_its_last_view_is_freed(trt, runtime, doubling_graph):
    graph = runtime.load(*doubling_graph)
    view = graph.run(x=np.ones((90, 64), np.float32))["y"][3]
    for row_count in np.random.default_rng(0).integers(80, 100, 200):
        graph.run(x=np.zeros((row_count, 64), np.float32))
    assert (view == 2).all()
    assert len(trt.driver.pinned) == 1


def test_buffers_are_aligned_disjoint_and_reclaimed(trt, runtime):
    rng = np.random.default_rng(0)
    buffers = {}
    for key in rng.integers(0, 12, 400):
        buffers[key] = runtime.allocate_buffer((int(2 ** rng.uniform(0, 24)),), np.uint8)
        assert get_device_address(buffers[key]) is not None
        assert sum(np.may_share_memory(buffers[key], other) for other in buffers.values()) == 1
    buffers.clear()
    allocation_count = trt.driver.allocation_count
    full_slabs = [runtime.allocate_buffer((SLAB_BYTES,), np.uint8) for _ in trt.driver.pinned]
    assert trt.driver.allocation_count == allocation_count == len(full_slabs) <= 2


def test_buffer_allocation_does_not_wait_for_a_running_graph(trt, runtime, doubling_graph):
    graph = runtime.load(*doubling_graph)
    buffers = []
    with ThreadPoolExecutor(1) as scanner:
        trt.on_busy = lambda: buffers.append(
            scanner.submit(runtime.allocate_buffer, (1000, 1000), np.uint8).result(30)
        )
        graph.run(x=np.ones((4, 64), np.float32))
    assert len(buffers) == 1


def test_inference_continues_while_an_engine_builds(trt, runtime, doubling_graph):
    graph = runtime.load(*doubling_graph)
    results = []

    def run_inference():
        trt.on_busy = lambda: None
        results.append(executor.submit(graph.run, x=np.ones((1, 64), np.float32)).result(30)["y"].mean())

    with ThreadPoolExecutor(1) as executor:
        trt.on_busy = run_inference
        runtime.load(doubling_graph[0], {"x": ((1, 64), (2, 64), (3, 64))})
    assert results == [2]


def test_any_thread_may_load_and_run(runtime, doubling_graph):
    shared_graph = runtime.load(*doubling_graph)

    def run_graph(value):
        graph = shared_graph if value % 4 else runtime.load(*doubling_graph)
        return graph.run(x=np.full((1 + value, 64), value, np.float32))["y"].mean()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run_graph, range(40))) == list(range(0, 80, 2))


def test_a_failed_run_raises_engine_error(trt, runtime, doubling_graph):
    graph = runtime.load(*doubling_graph)
    trt.run_succeeds = False
    with pytest.raises(EngineError, match="could not run"):
        graph.run(x=np.ones((4, 64), np.float32))


def test_a_driver_error_is_an_engine_error(trt, runtime, doubling_graph):
    graph = runtime.load(*doubling_graph)
    graph.run(x=np.ones((4, 64), np.float32))
    trt.driver.pinned.clear()
    with pytest.raises(EngineError, match="illegal memory access"):
        graph.run(x=np.ones((4, 64), np.float32))


def test_an_engine_is_built_once_for_each_graph_shapes_version_and_gpu(trt, doubling_graph, tmp_path):
    file, shapes = doubling_graph

    def count_builds(shapes=shapes, gpu="Orin"):
        before = trt.builds
        EngineCache(tmp_path / "cache", trt, gpu, bytes).load_or_build(file, shapes)
        return trt.builds - before

    assert [count_builds(), count_builds()] == [1, 0]
    assert count_builds(shapes={"x": ((1, 64), (4, 64), (200, 64))}) == 1
    assert count_builds(gpu="Thor") == 1
    trt.__version__ = "10.16.0"
    assert count_builds() == 1
    file.write_bytes(file.read_bytes().replace(b"Add", b"Mul"))
    assert [count_builds(), count_builds()] == [1, 0]


def test_an_engine_cached_by_release_0_3_is_not_loaded(trt, doubling_graph, tmp_path):
    """Those engines were built with TF32 and CumSum."""
    file, shapes = doubling_graph
    ranges = [("x", [list(shape) for shape in shapes["x"]])]
    key = sha256(file.read_bytes() + repr((ranges, trt.__version__, "Orin")).encode()).hexdigest()[:24]
    old_plan = b"built with TF32"
    stored = b"sheetgate engine 1\n" + sha256(old_plan).digest() + old_plan
    (tmp_path / f"doubler-{key}.engine").write_bytes(stored)
    assert EngineCache(tmp_path, trt, "Orin", bytes).load_or_build(file, shapes) != old_plan
    assert trt.builds == 1


def test_the_builders_workspace_is_limited(trt, runtime, doubling_graph):
    runtime.load(*doubling_graph)
    assert [config.memory_pool_limits[WORKSPACE] for config in trt.builder_configs] == [1 << 30]


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-5], lambda b: b.replace(b"Add", b"Sub")])
def test_a_corrupt_cached_engine_is_rebuilt(runtime, doubling_graph, tmp_path, damage):
    runtime.load(*doubling_graph)
    (stored,) = (tmp_path / "cache").glob("doubler-*.engine")
    stored.write_bytes(damage(stored.read_bytes()))
    assert (runtime.load(*doubling_graph).run(x=np.ones((1, 64), np.float32))["y"] == 2).all()


def test_an_unwritable_cache_only_logs_a_warning(trt, doubling_graph, caplog):
    runtime = open_runtime("tensorrt", cache_dir=doubling_graph[0] / "cache")
    assert (runtime.load(*doubling_graph).run(x=np.ones((1, 64), np.float32))["y"] == 2).all()
    assert "can't cache the engine" in caplog.text
