"""Writes the paper-size graphs that `sheetgate bench` times: `python -m engines.training.paper_size`.

Real weights would take 770 MB. Each tensor is instead a short random pattern, tiled by nodes that a runtime
folds into a constant when it loads the graph.
"""

from math import prod
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import nn

from engines.benchmark.paper_size import INPUT_SIZES, PAPER_MODELS
from engines.imaging.tiling import get_pair_shape_ranges
from engines.imaging.warp import Size
from engines.runtime.base import Precision
from engines.runtime.manifest import GraphEntry, Manifest
from engines.runtime.quantisation import CONVOLUTIONS
from engines.training.export import Uint8InputWrapper, create_graph_entry, write_onnx
from engines.training.networks import cdssd, flownet2

# A prime, so that neighbouring filters differ.
PATTERN_LENGTH = 1021
# The smallest input that SSD512's last layer accepts.
TRACED_PX = 320
# Speed doesn't depend on the INT8 scales, so they are not calibrated.
ACTIVATION_SCALE = 0.05
WEIGHT_SCALE = 0.002


def add_constant(graph: onnx.GraphProto, name: str, value: object, dtype: type) -> str:
    graph.initializer.append(numpy_helper.from_array(np.array(value, dtype), name))
    return name


def replace_nodes(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> None:
    del graph.node[:]
    graph.node.extend(nodes)


def replace_weights_with_pattern(graph: onnx.GraphProto) -> None:
    """Weights have He scaling, so that activations neither overflow nor become slow denormal numbers."""
    initialisers = {tensor.name: tensor for tensor in graph.initializer}
    values = np.random.default_rng(0).permutation(np.linspace(-1, 1, PATTERN_LENGTH))
    pattern = add_constant(graph, "seed", values / values.std(), np.float32)
    start = add_constant(graph, "start", [0], np.int64)
    nodes = []
    for node in graph.node:
        if node.op_type in CONVOLUTIONS and (tensor := initialisers.pop(node.input[1], None)):
            name = tensor.name
            shape = list(tensor.dims)
            count = prod(shape)
            # A transposed convolution of stride 2 reaches each output with a quarter of its kernel.
            fan_in = count / shape[0] if node.op_type == "Conv" else count / shape[1] / 4
            graph.initializer.remove(tensor)
            source = pattern
            for op_type, arguments in (
                ("Mul", [add_constant(graph, f"{name}.spread", (2 / fan_in) ** 0.5, np.float32)]),
                ("Tile", [add_constant(graph, f"{name}.repeats", [-(-count // PATTERN_LENGTH)], np.int64)]),
                ("Slice", [start, add_constant(graph, f"{name}.count", [count], np.int64)]),
                ("Reshape", [add_constant(graph, f"{name}.shape", shape, np.int64)]),
            ):
                result = name if op_type == "Reshape" else f"{name}.{op_type}"
                nodes.append(helper.make_node(op_type, [source, *arguments], [result]))
                source = result
    replace_nodes(graph, [*nodes, *graph.node])


def insert_qdq_nodes(graph: onnx.GraphProto) -> None:
    """Insert an INT8 Q/DQ pair on the input and on the weights of every convolution."""
    zero = add_constant(graph, "zero", 0, np.int8)
    scales = (
        add_constant(graph, "activation_step", ACTIVATION_SCALE, np.float32),
        add_constant(graph, "step", WEIGHT_SCALE, np.float32),
    )
    nodes = []
    for node in graph.node:
        for index, scale in enumerate(scales if node.op_type in CONVOLUTIONS else ()):
            quantised = f"{node.name}.{index}.q"
            dequantised = f"{node.name}.{index}.dq"
            nodes.append(helper.make_node("QuantizeLinear", [node.input[index], scale, zero], [quantised]))
            nodes.append(helper.make_node("DequantizeLinear", [quantised, scale, zero], [dequantised]))
            node.input[index] = dequantised
        nodes.append(node)
    replace_nodes(graph, nodes)


def write_graph(network: nn.Module, outputs: list[str], size: Size, stem: Path) -> GraphEntry:
    files: dict[Precision, Path] = {
        "float": stem.with_suffix(".onnx"),
        "int8": stem.with_suffix(".int8.onnx"),
    }
    shapes = get_pair_shape_ranges(3)
    inputs = {name: torch.zeros(1, TRACED_PX, TRACED_PX, 3, dtype=torch.uint8) for name in shapes}
    with torch.no_grad():
        for name, parameter in network.named_parameters():
            if name.endswith("bias"):
                parameter.zero_()
        write_onnx(
            Uint8InputWrapper(network, slice(-len(outputs), None)), inputs, outputs, shapes, files["float"]
        )
    model = onnx.load(files["float"])
    # With a fixed input size, a runtime also folds what depends only on the size, such as the warps' grids.
    for tensor in model.graph.input:
        for axis, length in zip(tensor.type.tensor_type.shape.dim[1:3], size[::-1], strict=True):
            axis.dim_value = length
    replace_weights_with_pattern(model.graph)
    onnx.save(model, files["float"])
    insert_qdq_nodes(model.graph)
    onnx.save(model, files["int8"])
    return create_graph_entry(
        files, {}, {"parameters": sum(parameter.numel() for parameter in network.parameters())}
    )


def write_models(directory: Path) -> None:
    heads = [f"head_{index}" for index, block in enumerate(cdssd.PAPER.blocks) if block.anchors]
    networks = {
        "flow": (flownet2.FlowNet2(flownet2.FULL), ["flow"]),
        "detector": (cdssd.CDSSD(cdssd.PAPER), heads),
    }
    directory.mkdir(exist_ok=True)
    graphs = {
        name: write_graph(*networks[name], size, directory / name) for name, size in INPUT_SIZES.items()
    }
    Manifest(graphs=graphs).save(directory)


if __name__ == "__main__":
    write_models(PAPER_MODELS)
