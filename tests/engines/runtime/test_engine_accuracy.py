"""Engines avoid the two TensorRT behaviours that change results: CumSum's shared axis, and TF32."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import engines
from engines.runtime import engine_builder, open_runtime
from engines.runtime.base import EngineError
from engines.runtime.manifest import load_manifest
from engines.training.export import write_onnx
from engines.training.networks.flownet2 import warp
from tests.support.fake_tensorrt_builder import BuilderConfig

# A TensorRT version with the CumSum defect: JetPack 7.2's.
JETPACK_7_TENSORRT = "10.16.0"
MAX_FLOAT_ERROR = 2e-3


def get_op_types(file):
    return {node.op_type for node in onnx.load(file).graph.node}


def assert_coordinates(runtime, cumsum_graph):
    graph = runtime.load(*cumsum_graph)
    for shape in ((1, 5, 7), (1, 64, 1)):
        outputs = graph.run(x=np.zeros(shape, np.float32))
        np.testing.assert_array_equal([outputs["rows"], outputs["columns"]], np.indices(shape)[1:] + 1)


def measure_max_error(runtime, graph_name):
    """The largest absolute difference from ONNX Runtime, over all outputs of a shipped float graph."""
    rng = np.random.default_rng(0)
    entry = load_manifest().graphs[graph_name]
    *_, channel_count = entry.shapes["page"][0]
    page = rng.integers(0, 256, (1, 24, 24, channel_count), np.uint8).repeat(8, 1).repeat(8, 2)
    scan = rng.normal(0.8 * page + 20, 2).clip(0, 255).astype(np.uint8)
    inputs = {"page": page, "scan": scan}
    if graph_name == "referee":
        inputs = {name: image[0, :184, :46].reshape(4, 46, 46, 3).copy() for name, image in inputs.items()}
    expected = entry.load(open_runtime("onnxruntime", threads=1)).run(**inputs)
    actual = entry.load(runtime).run(**inputs)
    return max(np.abs(actual[name] - expected[name]).max() for name in expected)


def test_no_shipped_graph_contains_cumsum():
    files = sorted(Path(engines.__file__).parent.rglob("*.onnx"))
    assert len(files) >= 13
    assert [file for file in files if "CumSum" in get_op_types(file)] == []


def test_warp_exports_without_cumsum_and_runs_at_any_size(tmp_path):
    class Warp(torch.nn.Module):
        forward = staticmethod(warp)

    file = tmp_path / "warp.onnx"
    input_names = ("image", "flow")
    shapes = dict.fromkeys(input_names, ((1, 2, 4, 4), (1, 2, 8, 8), (1, 2, 64, 64)))
    write_onnx(Warp(), {name: torch.zeros(1, 2, 8, 8) for name in input_names}, ["warped"], shapes, file)
    assert "Range" in get_op_types(file) and "CumSum" not in get_op_types(file)
    image = np.random.default_rng(0).random((1, 2, 12, 20), np.float32)
    flow = np.zeros_like(image) + np.float32([3, -2])[:, None, None]
    warped = open_runtime("onnxruntime").load(file, shapes).run(image=image, flow=flow)["warped"]
    np.testing.assert_allclose(warped[..., 2:, :-3], image[..., :-2, 3:], atol=1e-5)


def test_cumsum_coordinates_are_correct(open_gpu, cumsum_graph):
    assert_coordinates(open_gpu(), cumsum_graph)


def test_cumsum_coordinates_are_correct_on_jetpack_7_only_when_rewritten(
    trt, open_gpu, cumsum_graph, monkeypatch
):
    trt.__version__ = JETPACK_7_TENSORRT
    assert_coordinates(open_gpu(), cumsum_graph)
    monkeypatch.setattr(engine_builder, "_read_without_cumsum", Path.read_bytes)
    monkeypatch.setattr(engine_builder, "BUILD_VERSION", 0)
    with pytest.raises(AssertionError, match="not equal"):
        assert_coordinates(open_gpu(), cumsum_graph)


@pytest.mark.parametrize(
    "modify_node",
    [
        lambda node: node.input.__setitem__(0, "x"),
        lambda node: node.attribute.append(onnx.helper.make_attribute("reverse", 1)),
    ],
)
def test_any_other_cumsum_is_refused(open_gpu, cumsum_graph, modify_node):
    model = onnx.load(cumsum_graph[0])
    modify_node(next(node for node in model.graph.node if node.op_type == "CumSum"))
    onnx.save(model, cumsum_graph[0])
    with pytest.raises(EngineError, match=r"coordinates\.onnx.*'column_numbers'.*Export the models again"):
        open_gpu().load(*cumsum_graph)


def test_the_error_for_a_truncated_cumsum_graph_names_its_file(open_gpu, cumsum_graph):
    file, shapes = cumsum_graph
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(EngineError, match=r"coordinates\.onnx"):
        open_gpu().load(file, shapes)


@pytest.mark.parametrize("graph_name", ["flow", "detector", "referee"])
def test_float_graphs_match_the_cpu(open_gpu, graph_name):
    assert measure_max_error(open_gpu("float"), graph_name) < MAX_FLOAT_ERROR


def test_tf32_exceeds_the_float_tolerance(open_gpu, monkeypatch):
    monkeypatch.setattr(BuilderConfig, "clear_flag", lambda config, flag: None)
    assert measure_max_error(open_gpu("float"), "referee") > 5 * MAX_FLOAT_ERROR
