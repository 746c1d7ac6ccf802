"""Counts the operations and the memory traffic of ONNX graphs, for `benchmarks.orin`.

Each function returns (launch_count, 2): the operations and the bytes of each GPU kernel.
"""

import json
import tempfile
from collections import defaultdict
from math import prod
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from engines.runtime.base import Arrays

# These launch no kernel: they only describe tensors, or are fused into the preceding convolution.
NETWORK_FREE_OPERATORS = {
    "Constant",
    "Shape",
    "Gather",
    "Unsqueeze",
    "Reshape",
    "Flatten",
    "Relu",
    "LeakyRelu",
}
VIEW_OPERATORS = {"Reshape", "Identity"}
# TensorRT's pointwise fusion merges connected nodes of these types.
POINTWISE_OPERATORS = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Min", "Max", "Neg", "Abs", "Sign", "Sqrt", "Exp", "Log"),
    *("Floor", "Ceil", "Round", "Sin", "Cos", "Tanh", "Clip", "Cast", "Where", "And", "Or", "Not"),
    *("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"),
}
# These read only as many elements of their first input as they write.
SAMPLING_OPERATORS = {"Gather", "Slice", "GridSample"}


def count_network(model: bytes, inputs: Arrays) -> np.ndarray:
    """Convolutions move INT8; other nodes, unfused float32."""
    with tempfile.TemporaryDirectory() as directory:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_profiling = True
        options.profile_file_prefix = f"{directory}/profile"
        # The profile omits prepacked weights.
        options.add_session_config_entry("session.disable_prepacking", "1")
        session = onnxruntime.InferenceSession(model, options)
        session.run(None, inputs)
        events = json.loads(Path(session.end_profiling()).read_text())
    counts = []
    for node in (event["args"] for event in events if event["cat"] == "Node"):
        input_shapes, output_shapes = (
            [shape for tensor in node[side] for kind, shape in tensor.items() if kind != "int64"]
            for side in ("input_type_shape", "output_type_shape")
        )
        element_count = sum(map(prod, input_shapes + output_shapes))
        if node["op_name"].startswith("Conv"):
            swept_shape = output_shapes[0] if node["op_name"] == "Conv" else input_shapes[0]
            counts.append((2 * prod(swept_shape) * prod(input_shapes[1][1:]), element_count))
        elif output_shapes and node["op_name"] not in NETWORK_FREE_OPERATORS:
            counts.append((0, 4 * element_count))
    return np.array(counts)


class StaticGraph:
    """A traced kernel, whose tensors all have known shapes and dtypes."""

    def __init__(self, model: bytes) -> None:
        graph = onnx.shape_inference.infer_shapes(onnx.load_from_string(model), data_prop=True).graph
        self.shapes = {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
        data_types = {tensor.name: tensor.data_type for tensor in graph.initializer}
        for tensor in (*graph.input, *graph.value_info, *graph.output):
            self.shapes[tensor.name] = tuple(axis.dim_value for axis in tensor.type.tensor_type.shape.dim)
            data_types[tensor.name] = tensor.type.tensor_type.elem_type
        self.sizes_bytes = {
            name: prod(shape) * onnx.helper.tensor_dtype_to_np_dtype(data_types[name]).itemsize
            for name, shape in self.shapes.items()
        }
        # The tensor whose memory each view shares.
        self.bases: dict[str, str] = {}
        self.nodes = []
        for node in graph.node:
            if node.op_type in VIEW_OPERATORS:
                self.bases[node.output[0]] = self.get_base(node.input[0])
            else:
                self.nodes.append(node)
        self.outputs = {self.get_base(tensor.name) for tensor in graph.output}

    def get_base(self, name: str) -> str:
        return self.bases.get(name, name)

    def count_operations(self, node: onnx.NodeProto) -> int:
        output_count = prod(self.shapes[node.output[0]])
        if node.op_type == "Conv":
            return 2 * output_count * prod(self.shapes[node.input[1]][1:])
        return 2 * output_count * self.shapes[node.input[0]][-1] if node.op_type == "MatMul" else 0

    def group_nodes(self, is_fused: bool) -> list[list[onnx.NodeProto]]:
        """A pointwise node joins the latest group that it depends on, if that group is pointwise."""
        groups: list[list[onnx.NodeProto]] = []
        group_indices: dict[str, int] = {}
        for node in self.nodes:
            index = max(group_indices.get(self.get_base(name), -1) for name in node.input)
            is_joined = index >= 0 and {node.op_type, groups[index][0].op_type} <= POINTWISE_OPERATORS
            if not (is_fused and is_joined):
                index = len(groups)
                groups.append([])
            groups[index].append(node)
            group_indices[node.output[0]] = index
        return groups

    def count(self, is_fused: bool) -> np.ndarray:
        groups = self.group_nodes(is_fused)
        readers = defaultdict(set)
        for index, group in enumerate(groups):
            for name in (name for node in group for name in node.input):
                readers[self.get_base(name)].add(index)
        counts = []
        for index, group in enumerate(groups):
            produced = {node.output[0] for node in group}
            read_bytes = {
                self.get_base(name): self.sizes_bytes[name] for node in group for name in node.input
            }
            if group[0].op_type in SAMPLING_OPERATORS:
                source = self.get_base(group[0].input[0])
                read_bytes[source] = min(read_bytes[source], self.sizes_bytes[group[0].output[0]])
            moved_bytes = sum(size for name, size in read_bytes.items() if name not in produced) + sum(
                self.sizes_bytes[name] for name in produced if name in self.outputs or readers[name] - {index}
            )
            counts.append((sum(map(self.count_operations, group)), moved_bytes))
        return np.array(counts).reshape(-1, 2)

    def estimate_scratch_bytes(self) -> int:
        """The peak size of the intermediate tensors, unfused, if each is freed after its last reader."""
        last_reads = {
            self.get_base(name): index for index, node in enumerate(self.nodes) for name in node.input
        }
        changes = np.zeros(len(self.nodes) + 1, np.int64)
        for index, node in enumerate(self.nodes):
            if (name := node.output[0]) not in self.outputs:
                changes[[index, last_reads[name] + 1]] += [self.sizes_bytes[name], -self.sizes_bytes[name]]
        return int(changes.cumsum().max())
