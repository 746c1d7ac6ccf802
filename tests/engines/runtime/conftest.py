import sys

import onnx.parser
import pytest

from engines.runtime import open_runtime
from tests.support import fake_tensorrt


@pytest.fixture
def trt(monkeypatch):
    """Installs the fake `tensorrt` and `pycuda.driver` modules."""
    module = fake_tensorrt.TensorRt(fake_tensorrt.Driver())
    monkeypatch.setitem(sys.modules, "tensorrt", module)
    monkeypatch.setitem(sys.modules, "pycuda.driver", module.driver)
    yield module
    assert not module.driver.context_depth, "a context was left on a thread's stack"


@pytest.fixture
def open_gpu(trt, tmp_path):
    """Opens the TensorRT runtime at a precision. `hardware.py` replaces this with the real one."""
    return lambda precision=None: open_runtime("tensorrt", precision, tmp_path / "cache")


@pytest.fixture
def doubling_graph(tmp_path):
    """A graph's file and shapes: y = 2x, for rows of 64 floats."""
    source = (
        '<ir_version: 8, opset_import: ["" : 17]> g (float[N, 64] x) => (float[N, 64] y) { y = Add(x, x) }'
    )
    file = tmp_path / "doubler.onnx"
    file.write_bytes(onnx.parser.parse_model(source).SerializeToString())
    return file, {"x": ((1, 64), (4, 64), (100, 64))}


@pytest.fixture
def cumsum_graph(tmp_path):
    """A graph's file and shapes: pixel coordinates, computed as the flow graphs of release 0.3 do."""
    source = """
    <ir_version: 8, opset_import: ["" : 17]>
    g (float[1, H, W] x) => (float[1, H, W] columns, float[1, H, W] rows) {
        shape = Shape(x)
        ones = ConstantOfShape<value = float[1] {1}>(shape)
        column_axis = Constant<value = int32 {2}>()
        row_axis = Constant<value = int32 {1}>()
        column_numbers = CumSum(ones, column_axis)
        row_numbers = CumSum(ones, row_axis)
        columns = Add(x, column_numbers)
        rows = Add(x, row_numbers)
    }"""
    file = tmp_path / "coordinates.onnx"
    file.write_bytes(onnx.parser.parse_model(source).SerializeToString())
    return file, {"x": ((1, 1, 1), (1, 32, 32), (1, 64, 64))}
