"""The contract of both runtimes, and runtime selection."""

import sys

import numpy as np
import pytest

from engines.runtime import open_runtime
from engines.runtime.base import EngineError


@pytest.fixture(params=["onnxruntime", "tensorrt"])
def runtime(request, open_gpu):
    return open_gpu() if request.param == "tensorrt" else open_runtime("onnxruntime")


def test_a_graph_runs_at_each_size_in_its_range(runtime, doubling_graph):
    graph = runtime.load(*doubling_graph)
    for row_count in (4, 100, 1):
        x = np.random.default_rng(row_count).random((row_count, 64), np.float32)
        np.testing.assert_array_equal(graph.run(x=x)["y"], 2 * x)


@pytest.mark.parametrize(
    "inputs",
    [
        {"x": np.zeros((101, 64), np.float32)},
        {"x": np.zeros(64, np.float32)},
        {"x": np.zeros((4, 64), np.float64)},
        {"z": np.zeros((4, 64), np.float32)},
    ],
)
def test_wrong_inputs_are_refused(runtime, doubling_graph, inputs):
    with pytest.raises(EngineError, match=r"doubler\.onnx"):
        runtime.load(*doubling_graph).run(**inputs)


def test_the_error_for_a_missing_graph_names_its_file(runtime, tmp_path):
    with pytest.raises(EngineError, match=r"absent\.onnx.*Install"):
        runtime.load(tmp_path / "absent.onnx", {})


def test_auto_selects_the_cpu_only_without_tensorrt(trt, tmp_path, monkeypatch):
    runtime = open_runtime(cache_dir=tmp_path)
    assert (runtime.name, runtime.precision) == ("tensorrt", "int8")
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    runtime = open_runtime()
    assert (runtime.name, runtime.precision) == ("onnxruntime", "float")
    with pytest.raises(EngineError, match="choose the onnxruntime runtime"):
        open_runtime("tensorrt")


def test_auto_refuses_a_tensorrt_that_fails_to_import(tmp_path, monkeypatch):
    (tmp_path / "tensorrt.py").write_text("raise ImportError('libnvinfer.so.10: cannot open shared object')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "tensorrt", raising=False)
    with pytest.raises(EngineError, match="libnvinfer"):
        open_runtime()


def test_auto_refuses_a_tensorrt_without_a_gpu(trt):
    trt.driver.gpu = None
    with pytest.raises(EngineError, match="no CUDA-capable device"):
        open_runtime()


def test_an_old_tensorrt_is_refused(trt):
    trt.__version__ = "8.5.2.2"
    with pytest.raises(EngineError, match="too old"):
        open_runtime()
