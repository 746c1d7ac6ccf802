"""`build_engine` against NVIDIA's real parser and builder, from tensorrt-rtx, which needs no GPU."""

import platform

import onnx
import pytest

from engines.runtime.base import EngineError
from engines.runtime.engine_builder import build_engine, get_logger
from engines.runtime.manifest import load_manifest
from tests.support.fake_tensorrt_builder import TF32, BuilderConfig

if platform.machine() != "x86_64":
    pytest.skip("tensorrt-rtx is installed on x86-64 only", allow_module_level=True)

import tensorrt_rtx

SHAPES_BY_FILE = {
    entry.get_path(precision): entry.shapes
    for entry in load_manifest().graphs.values()
    for precision in ("int8", "float")
}


@pytest.mark.parametrize("file", SHAPES_BY_FILE, ids=lambda file: file.name)
def test_every_shipped_graph_builds(file):
    assert len(build_engine(tensorrt_rtx, file, SHAPES_BY_FILE[file])) > 1000


def test_a_graph_with_cumsum_coordinates_builds(cumsum_graph):
    assert len(build_engine(tensorrt_rtx, *cumsum_graph)) > 1000


def test_the_fake_builder_has_the_real_tf32_default():
    config = tensorrt_rtx.Builder(get_logger(tensorrt_rtx)).create_builder_config()
    assert config.get_flag(tensorrt_rtx.BuilderFlag.TF32) == (TF32 in BuilderConfig().flags)


def test_the_error_for_a_corrupt_graph_names_its_file(doubling_graph):
    file, shapes = doubling_graph
    file.write_bytes(file.read_bytes()[:40])
    with pytest.raises(EngineError, match=r"doubler\.onnx: TensorRT can't parse it"):
        build_engine(tensorrt_rtx, file, shapes)


@pytest.mark.parametrize("shapes", [{}, {"x": ((8, 64), (4, 64), (2, 64))}])
def test_a_dynamic_axis_requires_a_valid_shape_range(doubling_graph, shapes):
    with pytest.raises(EngineError, match=r"doubler\.onnx"):
        build_engine(tensorrt_rtx, doubling_graph[0], shapes)


@pytest.mark.parametrize("name", ["flow", "detector"])
def test_exactly_the_convolutions_are_quantised(name):
    nodes = onnx.load(load_manifest().graphs[name].get_path("int8")).graph.node
    quantised = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    for node in nodes:
        expected = node.input[:2] if node.op_type in ("Conv", "ConvTranspose") else []
        assert [tensor for tensor in node.input if tensor in quantised] == list(expected), node.name
